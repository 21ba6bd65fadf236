"""The distinct faults found so far, and their order."""

from __future__ import annotations

from dataclasses import dataclass, replace

from opvary.explore import symptom as kinds
from opvary.explore.cases import Case
from opvary.explore.symptom import Symptom
from opvary.ops import functional_form
from opvary.runner.trial import Trial
from opvary.variation import Variation

_STOPS = {"crash": "a crash", "hang": "a hang", "rejected": "an unintended refusal"}
_CONDITIONS = {
    "argument": "for some values of {}",
    "dtype": "in {}",
    "layout": "in {} layout",
    "memory": "in {} memory",
    "settings": "under other compute settings",
    "padding": "when the tile padding is dirty",
    "before": "on a second call",
}
RANKS = ("stops the device", "ordinary values", "chosen values", "special values", "accuracy", "known kind")
_LARGE = 16
_MIRRORED = 4  # a fault that starts at such like sizes on both sides of zero is one fault
Cause = frozenset[tuple[str, str]]


def causes_of(case: Case) -> Cause:
    """Sizes are left out, since one fault shows at many. Chosen values are told apart by the symptom."""
    return frozenset((edit.kind, edit.subject) for edit in case.without("shape", "values").edits)


@dataclass(frozen=True)
class Finding:
    symptom: Symptom
    case: Case  # with only the edits that the fault needs
    trial: Trial  # of the smallest variation that shows it, under its own id
    elementwise: bool
    seconds: float  # into the search
    repeats: bool = True  # in a fresh worker

    @property
    def is_known(self) -> bool:
        """One of Tensix's limits, which most ops show."""
        return self.symptom.group in kinds.KNOWN

    @property
    def rank(self) -> str:
        symptom = self.symptom
        tests = (
            symptom.group in ("crash", "hang"),
            symptom.region is None,
            symptom.group == kinds.WRONG
            and symptom.region not in (kinds.INFINITE, kinds.UNDEFINED)
            and not symptom.extreme,
            symptom.group == kinds.WRONG,
            not self.is_known,
        )
        return next((rank for rank, holds in zip(RANKS, tests, strict=False) if holds), RANKS[-1])

    @property
    def title(self) -> str:
        symptom = self.symptom
        if self.is_known:
            return symptom.group
        what = (
            "inf or NaN in place of a number" if symptom.blown else _STOPS.get(symptom.group, symptom.group)
        )
        if symptom.region is None:
            causes = [_CONDITIONS[kind].format(it) for kind, it in sorted(_roots(causes_of(self.case)))]
            causes = causes or ["at some sizes"] * self.case.has("shape")
            return " ".join([what, ", ".join(causes)]).strip()
        if symptom.extreme and symptom.region in (kinds.LARGE, kinds.SMALL):
            return f"{what} for inputs of extreme size"
        if symptom.region == kinds.LARGE and symptom.cause:
            return f"{what} for {'large ' * (symptom.size >= _LARGE)}{symptom.cause} inputs"
        return f"{symptom.cause or what} for {symptom.region}"

    @property
    def needs(self) -> list[str]:
        """What the search changed in a real variation, and could not take back."""
        is_pinned = self.elementwise and self.symptom.region is not None
        return [
            edit.label for edit in self.case.edits if not (is_pinned and edit.label == "the shape [1, 32]")
        ]

    @property
    def variation(self) -> Variation:
        return replace(self.trial.result.variation(), notes=(f"{self.rank}: {self.title}",))


class Findings:
    def __init__(self) -> None:
        self.all: list[Finding] = []

    def ranked(self) -> list[Finding]:
        return sorted(self.all, key=lambda finding: (not finding.repeats, RANKS.index(finding.rank)))

    def twin(self, symptom: Symptom, case: Case, *, is_reduced: bool) -> Finding | None:
        """The finding of the same fault. A case that is not yet reduced may have edits that do not matter."""
        return next((it for it in self.all if _is_same(it, symptom, case, is_reduced)), None)

    def is_news(self, symptom: Symptom, case: Case, *, is_reduced: bool) -> bool:
        twin = self.twin(symptom, case, is_reduced=is_reduced)
        return twin is None or (symptom.region is not None and symptom.severity > twin.symptom.severity)

    def may_explain(self, case: Case) -> bool:
        return any(it.symptom.region is None and causes_of(it.case) <= causes_of(case) for it in self.all)

    def add(self, finding: Finding) -> None:
        """A starker example of a fault takes the place of the first."""
        twin = self.twin(finding.symptom, finding.case, is_reduced=True)
        self.all = [finding if it is twin else it for it in self.all] + [finding] * (twin is None)


def _is_same(finding: Finding, symptom: Symptom, case: Case, is_reduced: bool) -> bool:
    old = finding.symptom
    if symptom.group in kinds.KNOWN:
        return old.group == symptom.group
    if functional_form(finding.case.base.op) != functional_form(case.base.op):
        return False
    if symptom.group in _STOPS or finding.is_known:
        return old == symptom
    if symptom.region is not None:
        is_mirror = 0 < old.size / _MIRRORED <= symptom.size <= old.size * _MIRRORED
        if old == symptom or (is_mirror and replace(old, cause=symptom.cause) == symptom):
            return True
        if old.group == symptom.group == kinds.WRONG and old.extreme and symptom.extreme:
            return True
        if old.group == symptom.group == kinds.INACCURATE:
            return causes_of(finding.case) <= causes_of(case)
        # A limit or a wrong starting value gives the same number for inputs of several kinds.
        is_alike = old.region is not None and (old.group == symptom.group or symptom.stuck != 0)
        return is_alike and symptom.stuck is not None and old.stuck == symptom.stuck
    if old.region is not None or not is_reduced:
        return False
    causes, old_causes = _roots(causes_of(case)), _roots(causes_of(finding.case))
    is_of_values = {old.group, symptom.group} <= {kinds.WRONG, kinds.INACCURATE}
    return causes == old_causes and (old.group == symptom.group or (is_of_values and bool(causes)))


def _roots(causes: Cause) -> Cause:
    """Stale padding or a stale cache is one fault, whatever else lets it show."""
    return frozenset(cause for cause in causes if cause[0] in ("padding", "before")) or causes
