"""What changed between two runs, by variation id."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from opvary.groups import grouped
from opvary.reports.regressions.compare import SOUND, accuracy_change, outcome_change, slowdowns
from opvary.result import FAILING, RIGHT, Result, Run
from opvary.result.failures import summarize_results
from opvary.result.series import differences, what_differs
from opvary.words import some

_MAX_OPS = 3
PAGE = "page"  # the target of a run that stands for an imported page
STANDING = "standing"
TITLES = {
    "regressions": "Regressions",
    "new_probes": "Shown only by a new probe",
    STANDING: "Still failing",
    "drift": "Drift",
    "slowdowns": "Slowdowns",
    "fixes": "Fixes",
    "improved": "More accurate",
    "changed": "Neither better nor worse",
    "not_run": "Not run",
    "missing": "Missing",
    "added": "Added",
}
KINDS = {kind: title for kind, title in TITLES.items() if kind != STANDING}  # of change
PHASES = ("compile", "reference", "device")
# These options say what is being tested, so they may differ between the two ends of a bisection.
_SUBJECT_OPTIONS = ("kernel", "variation", "known")


@dataclass(frozen=True, slots=True)
class Change:
    old: Result | None
    new: Result | None

    @property
    def case(self) -> Result:
        result = self.new or self.old
        assert result is not None
        return result

    @property
    def transition(self) -> str:
        """Such as `pass → wrong`."""
        return " → ".join(dict.fromkeys(_outcome_text(result) for result in (self.old, self.new) if result))

    @property
    def unsound(self) -> Result | None:
        """The new result if it is not sound, or else the old one if that was not."""
        results = (result for result in (self.new, self.old) if result and result.target != PAGE)
        return next((result for result in results if result.signature), None)

    @property
    def signature(self) -> str | None:
        return self.unsound.signature if self.unsound else None


@dataclass(frozen=True)
class Group:
    """Changes that share a line of the report."""

    cause: str  # what happened, with the range of each number
    changes: list[Change]

    @property
    def op(self) -> str:
        """The ops of its cases, as text."""
        return some(sorted({change.case.op for change in self.changes}), _MAX_OPS)

    @property
    def transition(self) -> str:
        return ", ".join(dict.fromkeys(change.transition for change in self.changes))

    @property
    def models(self) -> list[str]:
        return models_of(self.changes)


def by_cause(changes: list[Change], *, with_causes: bool = True) -> list[Group]:
    """Group changes by signature, the largest group first. Those without one go by op and outcomes."""

    def key(change: Change) -> tuple[str, str]:
        if with_causes and change.signature:
            return change.signature, ""
        return change.case.op, change.transition

    groups = [
        Group(_what_happened(members) if with_causes and members[0].signature else "", members)
        for _, members in sorted(grouped(changes, key).items())
    ]
    return sorted(groups, key=lambda group: -len(group.changes))


def _what_happened(changes: list[Change]) -> str:
    """Describe the new and the old failure, such as `gain 49.8 (was gain 0.498)`."""
    now = summarize_results(change.new for change in changes if change.new and change.new is change.unsound)
    old_results = (change.old for change in changes if change.old and change.old.target != PAGE)
    before = summarize_results(result for result in old_results if result.signature)
    if not now:
        return f"was {before}" if before and changes[0].new else before
    return f"{now} (was {before})" if before and before != now else now


@dataclass(frozen=True)
class Diff:
    old: Run
    new: Run
    pairs: list[tuple[Result, Result]]  # the cases in both
    changes: dict[str, list[Change]] = field(default_factory=lambda: {kind: [] for kind in KINDS})

    def __bool__(self) -> bool:
        return any(self.changes.values())

    @property
    def against_page(self) -> bool:
        return PAGE in (self.old.info.target, self.new.info.target)

    @property
    def cut_short(self) -> bool:
        """The new run stopped before cases that the old one has, or either has lost results.

        Regressions would then be unseen.
        """
        has_stopped = not self.new.info.finished and bool(self.changes["missing"])
        return has_stopped or bool(self.old.lost or self.new.lost)

    def groups(self, kind: str) -> list[Group]:
        changes = self.standing if kind == STANDING else self.changes[kind]
        return by_cause(changes, with_causes=kind not in ("drift", "improved", "slowdowns"))

    @cached_property
    def standing(self) -> list[Change]:
        """The failures that were there before, and are in no list of changes."""
        listed = {change.case.id for changes in self.changes.values() for change in changes}
        return [
            Change(old, new) for old, new in self.pairs if new.outcome in FAILING and new.id not in listed
        ]

    def lists(self) -> dict[str, list[Change]]:
        """Those that are not empty, in the order of TITLES."""
        every = {**self.changes, STANDING: self.standing}
        return {kind: every[kind] for kind in TITLES if every[kind]}

    def what_differs(self) -> list[str]:
        return [] if self.against_page else what_differs(self.old.info, self.new.info)

    def differences(self) -> dict[str, tuple[Any, Any]]:
        return {} if self.against_page else differences(self.old.info, self.new.info)

    def seconds(self) -> dict[str, tuple[float, float]]:
        """Time by phase, summed over the cases that both runs timed."""
        fresh = [(old.timing, new.timing) for old, new in self.pairs if not (old.reused or new.reused)]
        timed = [(old, new) for old, new in fresh if old and new]
        return {
            phase: (sum(old.get(phase, 0) for old, _ in timed), sum(new.get(phase, 0) for _, new in timed))
            for phase in PHASES
            if any(phase in old or phase in new for old, new in timed)
        }

    def obstacle(self) -> str | None:
        """Why this diff cannot call a commit good or bad."""
        if not self.pairs:
            return "they have no variation in common"
        unlike = [
            name
            for name in self.differences()
            if name in ("target", "chip")
            or (name.startswith("options.") and not any(word in name for word in _SUBJECT_OPTIONS))
        ]
        if unlike:
            return f"they differ in {', '.join(unlike)}"
        regressions = self.changes["regressions"]
        if any(change.case.outcome not in ("not_run", "error") for change in regressions):
            return None
        if regressions or any(change.case.outcome in SOUND for change in self.changes["missing"]):
            return "cases that were sound have no verdict in the new run"
        return f"the {'old' if self.old.lost else 'new'} run is unfinished" if self.cut_short else None


def diff_runs(old: Run, new: Run) -> Diff:
    earlier = {result.id: result for result in old.results}
    later = {result.id: result for result in new.results}
    diff = Diff(old, new, [(earlier[name], later[name]) for name in sorted(later) if name in earlier])
    judge = _page_change if diff.against_page else outcome_change
    for before, after in diff.pairs:
        kind = judge(before, after) or accuracy_change(before, after)
        stopped = after.outcome == "not_run" != before.outcome and after.target != PAGE
        if stopped:
            diff.changes["not_run"].append(Change(before, after))
        if kind and not (stopped and kind == "changed"):
            diff.changes[kind].append(Change(before, after))
    diff.changes["slowdowns"] += [Change(*pair) for pair in slowdowns(diff.pairs)]
    diff.changes["missing"] += [Change(earlier[name], None) for name in sorted(earlier) if name not in later]
    diff.changes["added"] += [Change(None, later[name]) for name in sorted(later) if name not in earlier]
    return diff


def _page_change(old: Result, new: Result) -> str | None:
    """A page records less than a run: no causes, no `imprecise`, and for many rows nothing at all."""
    outcomes = {old.outcome, new.outcome}
    if any(result.target == PAGE and result.outcome == "not_run" for result in (old, new)):
        return None
    if len(outcomes) == 1 or outcomes <= RIGHT or outcomes == {"fallback", "no_kernel"}:
        return None
    return "changed" if "incomplete" in outcomes else outcome_change(old, new)


def _outcome_text(result: Result) -> str:
    return result.message if result.target == PAGE else result.outcome


def models_of(changes: list[Change]) -> list[str]:
    return sorted({model for change in changes for model in change.case.models})
