"""The distinct faults that a search has found, and their order."""

from __future__ import annotations

from dataclasses import dataclass, replace

from opvary.data.signature import op_family
from opvary.data.variation import Variation
from opvary.diagnose.explore.symptoms import (
    INACCURATE,
    INFINITE,
    NEGATIVE,
    POSITIVE,
    SMALL,
    WRONG_VALUES,
    Symptom,
)
from opvary.inputs.mutator import CONTEXTS, Mutant
from opvary.runner.trial import Trial

RANKS = ("stops the device", "ordinary values", "chosen values", "special values", "accuracy", "known kind")
_OUTCOME_TITLES = {
    "crash": "a crash",
    "hang": "a hang",
    "rejected": "an unintended refusal",
    "wrong": "wrong shape or dtype",
}
# By the kind of mutation that a fault needs.
_CONDITIONS = {
    "argument": "for some values of {}",
    "dtype": "in {}",
    "layout": "in {} layout",
    "memory": "in {} memory",
    "shards": "in {} memory",
    "grid": "for some values of {}",
    "activation": "with a function fused in {}",
    "output": "with {}",
    "settings": "under other compute settings",
    "padding": "when the tile padding is dirty",
    "prelude": "after an earlier call",
    "aliasing": "when two operands are one tensor",
}


@dataclass(frozen=True)
class Discovery:
    """A symptom, and the case that shows it."""

    symptom: Symptom
    case: Mutant  # once isolated, with only the mutations that the fault needs
    trial: Trial  # once reduced, of the smallest variation that shows it
    seconds: float  # into the search
    cases: int  # that had run when it was seen
    repeats: bool = True  # in a fresh worker
    also: tuple[Discovery, ...] = ()  # other ways in which the same fault shows

    @property
    def is_known(self) -> bool:
        return self.symptom.is_known

    @property
    def rank(self) -> str:
        symptom = self.symptom
        if symptom.signature.outcome in ("crash", "hang"):
            return "stops the device"
        if symptom.inputs is None:
            return "ordinary values"
        if symptom.is_gross:
            return "special values" if symptom.needs_special_inputs else "chosen values"
        return "known kind" if symptom.is_known else "accuracy"

    @property
    def causes(self) -> list[tuple[str, str]]:
        """The kinds and subjects of the mutations that tell this fault from others.

        Sizes are left out, since one fault shows at many. Dirty padding or a stale cache is one fault,
        whatever else lets it show.
        """
        mutations = self.case.only(*CONTEXTS).mutations or self.case.without("shape", "values").mutations
        return sorted({(mutation.kind, mutation.subject) for mutation in mutations})

    @property
    def title(self) -> str:
        symptom = self.symptom
        if symptom.is_known:
            return symptom.name
        error = _OUTCOME_TITLES.get(symptom.name, symptom.name)
        if symptom.non_finite:
            error = "inf or NaN in place of a number"
        if symptom.inputs is None:
            words = [error, ", ".join(_CONDITIONS[kind].format(subject) for kind, subject in self.causes)]
            if self.case.has("shape") and not self.case.has("padding"):
                words.append("at some sizes")
            return " ".join(filter(None, words))
        if symptom.extreme and symptom.inputs in (POSITIVE, NEGATIVE, SMALL):
            return f"{error} for inputs of extreme size"
        if symptom.magnitude >= 16 and symptom.inputs in (POSITIVE, NEGATIVE):
            return f"{error} for large {symptom.inputs}"
        return f"{error} for {symptom.inputs}"

    @property
    def needs(self) -> list[str]:
        """What the search changed in a real variation, and could not revert."""
        return [mutation.label for mutation in self.case.mutations if mutation.label]

    @property
    def variation(self) -> Variation:
        return replace(self.trial.result.variation(), notes=(f"{self.rank}: {self.title}",))

    @property
    def examples(self) -> tuple[Discovery, ...]:
        """Every way in which the fault shows, this one first."""
        return (replace(self, also=()), *self.also)

    def predicts(self, case: Mutant) -> bool:
        """Return whether `case` has all that this fault needs."""
        if not self.case.mutations:
            return case == self.case
        needed = {(mutation.kind, mutation.subject or mutation.label) for mutation in self.case.mutations}
        present = {(mutation.kind, mutation.subject or mutation.label) for mutation in case.mutations}
        return case.base.op == self.case.base.op and needed <= present

    def is_duplicate_of(self, other: Discovery) -> bool:
        """Return whether both show the same symptom. On ordinary inputs, both must have been isolated."""
        ours, theirs = self.symptom, other.symptom
        if self.is_known:
            return ours.name == theirs.name
        if not (ours.is_wrong_on_ordinary_inputs and theirs.is_wrong_on_ordinary_inputs):
            return ours.matches(theirs)
        if self.causes != other.causes or not self._has_op_of(other):
            return False
        is_of_values = {ours.name, theirs.name} <= {WRONG_VALUES, INACCURATE}
        return ours.matches(theirs) or (is_of_values and bool(self.causes))

    def shares_fault_with(self, other: Discovery) -> bool:
        """Return whether two different symptoms are likely to have one cause.

        A stray clamp shows for inputs of many kinds, as does a wrong starting value or an overflow.
        """
        ours, theirs = self.symptom, other.symptom
        if self.is_known or other.is_known or not self._has_op_of(other):
            return False
        shared_numbers = ours.stuck_at & theirs.stuck_at
        if not (ours.inputs and theirs.inputs and ours.is_gross == theirs.is_gross):
            shared_numbers -= {0}  # too many faults give zeros
        if shared_numbers:
            return bool(ours.inputs or theirs.inputs)
        is_gross = any(symptom.is_gross and symptom.inputs != INFINITE for symptom in (ours, theirs))
        are_large = ours.needs_large_inputs and theirs.needs_large_inputs
        return is_gross and are_large and ours.non_finite == theirs.non_finite

    def _has_op_of(self, other: Discovery) -> bool:
        return op_family(self.case.base.op) == op_family(other.case.base.op)


class Discoveries:
    """One discovery for each distinct fault."""

    def __init__(self) -> None:
        self.all: list[Discovery] = []

    def examples(self) -> list[Discovery]:
        return [example for finding in self.all for example in finding.examples]

    def ranked(self) -> list[Discovery]:
        return sorted(self.all, key=lambda finding: (not finding.repeats, RANKS.index(finding.rank)))

    def is_new(self, found: Discovery) -> bool:
        """Return whether it is a new symptom, or a more severe example of one that needs chosen values."""
        duplicates = [example.symptom for example in self.examples() if example.is_duplicate_of(found)]
        return all(old.inputs is not None and found.symptom.severity > old.severity for old in duplicates)

    def add(self, found: Discovery) -> bool:
        """Merge it with the findings of the same fault, and return whether it is a new fault.

        The most severe example leads the merged finding.
        """
        related, others = [], []
        for finding in self.all:
            if any(old.is_duplicate_of(found) or old.shares_fault_with(found) for old in finding.examples):
                related.append(finding)
            else:
                others.append(finding)
        examples = [old for finding in related for old in finding.examples if not old.is_duplicate_of(found)]
        examples.append(found)
        examples.sort(key=lambda example: (example.repeats, example.symptom.severity), reverse=True)
        first_seen = min(finding.seconds for finding in (found, *related))
        self.all = [*others, replace(examples[0], also=tuple(examples[1:]), seconds=first_seen)]
        return not related
