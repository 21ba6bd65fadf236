"""The distinct faults found so far, and their order."""

from __future__ import annotations

from dataclasses import dataclass, replace

from opvary.explore.cases import Case
from opvary.explore.symptom import Symptom
from opvary.runner.trial import Trial
from opvary.search import signature as names
from opvary.search.signature import subject_of
from opvary.variation import Variation

_STOPS = {"crash": "a crash", "hang": "a hang", "rejected": "an unintended refusal"}
_TITLES = _STOPS | {"wrong": "wrong shape or dtype"}
_BLOWN = "inf or NaN in place of a number"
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
    "before": "on a second call",
}
RANKS = ("stops the device", "ordinary values", "chosen values", "special values", "accuracy", "known kind")


@dataclass(frozen=True)
class Discovery:
    symptom: Symptom
    case: Case  # with only the edits that the fault needs
    trial: Trial  # of the smallest variation that shows it, under its own id
    elementwise: bool
    seconds: float  # into the search
    repeats: bool = True  # in a fresh worker
    also: tuple[Discovery, ...] = ()  # other ways in which the same fault shows
    cases: int = 0  # that had run when it was seen

    @property
    def is_known(self) -> bool:
        return self.symptom.is_known

    @property
    def rank(self) -> str:
        seen = self.symptom
        stops, is_plain = seen.name in ("crash", "hang"), seen.is_gross and not seen.is_special
        return RANKS[
            [stops, seen.inputs is None, is_plain, seen.is_gross, not seen.is_known, True].index(True)
        ]

    @property
    def causes(self) -> list[tuple[str, str]]:
        """Not sizes, since one fault shows at many. Stale padding or a stale cache is one, whatever lets it show."""
        edits = self.case.only("padding", "before").edits or self.case.without("shape", "values").edits
        return sorted({(edit.kind, edit.subject) for edit in edits})

    @property
    def title(self) -> str:
        seen = self.symptom
        what = _BLOWN if seen.blown else _TITLES.get(seen.name, seen.name)
        if seen.is_known:
            return seen.name
        if seen.inputs is None:
            causes = ", ".join(_CONDITIONS[kind].format(it) for kind, it in self.causes)
            sizes = "at some sizes" if self.case.has("shape") and not self.case.has("padding") else ""
            return " ".join(filter(None, (what, causes, sizes)))
        is_signed = seen.inputs in (names.POSITIVE, names.NEGATIVE)
        if seen.extreme and (is_signed or seen.inputs == names.SMALL):
            return f"{what} for inputs of extreme size"
        return f"{what} for {'large ' if is_signed and seen.size >= 16 else ''}{seen.inputs}"

    @property
    def needs(self) -> list[str]:
        """What the search changed in a real variation, and could not take back."""
        return [edit.label for edit in self.case.edits if edit.label]

    @property
    def variation(self) -> Variation:
        return replace(self.trial.result.variation(), notes=(f"{self.rank}: {self.title}",))

    @property
    def ways(self) -> tuple[Discovery, ...]:
        return (replace(self, also=()), *self.also)

    def foretells(self, case: Case) -> bool:
        """The case has all that this fault needs."""
        needs = [(edit.kind, edit.subject or edit.label) for edit in self.case.edits]
        has = [(edit.kind, edit.subject or edit.label) for edit in case.edits]
        return case.base.op == self.case.base.op and (set(needs) <= set(has) if needs else case == self.case)

    def is_like(self, other: Discovery) -> bool:
        """The same signature in the same op. For ordinary values, only reduced cases can be compared."""
        old, new = self.symptom, other.symptom
        if self.is_known or subject_of(self.case.base.op) != subject_of(other.case.base.op):
            return self.is_known and old.name == new.name
        if not (old.is_of_form and new.is_of_form):
            return old.signature == new.signature
        is_of_values = {old.name, new.name} <= {names.UNNAMED, names.INACCURATE} and self.causes != []
        return self.causes == other.causes and (is_of_values or old.signature == new.signature)

    def has_the_fault_of(self, other: Discovery) -> bool:
        """A limit shows for inputs of many kinds, as does a wrong starting value or an overflow."""
        old, new = self.symptom, other.symptom
        if self.is_known or other.is_known or subject_of(self.case.base.op) != subject_of(other.case.base.op):
            return False
        is_chosen = bool(old.inputs and new.inputs)
        if (old.stuck & new.stuck) - (set() if is_chosen and old.is_gross == new.is_gross else {0}):
            return bool(old.inputs or new.inputs)
        is_gross = any(it.is_gross and it.inputs != names.INFINITE for it in (old, new))
        return is_gross and old.is_of_size and new.is_of_size and old.blown == new.blown


class Discoveries:
    def __init__(self) -> None:
        self.all: list[Discovery] = []

    def ranked(self) -> list[Discovery]:
        return sorted(self.all, key=lambda it: (not it.repeats, RANKS.index(it.rank)))

    def is_news(self, new: Discovery) -> bool:
        """Also where it is a starker example of a fault that needs chosen values."""
        alike = [way.symptom for it in self.all for way in it.ways if way.is_like(new)]
        return all(it.inputs is not None and new.symptom.severity > it.severity for it in alike)

    def add(self, new: Discovery) -> bool:
        """It joins the findings of the same fault, and their starkest example leads. Whether there were none."""
        same = [
            it for it in self.all if any(way.is_like(new) or way.has_the_fault_of(new) for way in it.ways)
        ]
        ways = [way for it in same for way in it.ways if not way.is_like(new)] + [new]
        first, *rest = sorted(ways, key=lambda it: (it.repeats, it.symptom.severity), reverse=True)
        joined = replace(first, also=tuple(rest), seconds=min(it.seconds for it in (new, *same)))
        self.all = [it for it in self.all if not any(it is old for old in same)] + [joined]
        return not same
