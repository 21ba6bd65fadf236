"""What changed between two runs, by variation id. Either may be an imported page."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from opvary.data.failures import FailureSize, summarize_results
from opvary.data.result import FAILING, RIGHT, Outcome, Result
from opvary.data.series import difference_lines, differences
from opvary.data.store import INFO_FILE, RESULTS_FILE, Run, RunInfo, load_run
from opvary.data.variation import Variation, merge
from opvary.errors import UserError
from opvary.groups import group_by
from opvary.reports.formatting import finite_or_none
from opvary.words import truncated_list

SOUND = RIGHT | {"accepted"}
# Failures that `accepted` on dry says nothing about.
_NEEDS_EXECUTION = frozenset({"wrong", "crash", "hang", "sim_limit", "error"})

_SLOWDOWN_FACTOR = 1.3
_MIN_SLOWDOWN_SECONDS = {"host": 0.0005, "device": 0.000002}
_NOISE_SIGMAS = 5
_MIN_CASES_FOR_NOISE = 10
_MIN_L1_GROWTH = 1024  # bytes, above which it is more than alignment

_MAX_OPS = 3
PAGE = "page"  # the target of a run that stands for an imported page
STANDING = "standing"  # failures that are the same in both runs
TITLES = {
    "regressions": "Regressions",
    "new_probes": "Shown only by a new probe",
    STANDING: "Still failing",
    "drift": "Drift",
    "slowdowns": "Slowdowns",
    "more_l1": "More L1",
    "fixes": "Fixes",
    "improved": "More accurate",
    "changed": "Neither better nor worse",
    "not_run": "Not run",
    "missing": "Missing",
    "added": "Added",
}
_CHANGE_KINDS = tuple(kind for kind in TITLES if kind != STANDING)
_WORST_FIRST = (
    "regressions",
    "new_probes",
    STANDING,
    "drift",
)  # the other lists have the largest group first
# From the mildest. A hang or a crash stops a whole program, and only wrong values go unnoticed.
_FAILURE_ORDER = ("error", "out_of_memory", "rejected", "wrong", "crash", "hang")
_PHASES = ("compile", "reference", "host", "device")
# These options say what is being tested, so they may differ between the two ends of a bisection.
_SUBJECT_OPTIONS = ("kernel", "variation", "known")
_PAGE_MIN_PCC = 0.99  # a page's Done says only that the op ran
_ISOLATED_OUTCOMES: dict[str, Outcome] = {"fallback": "fallback", "failed": "rejected"}


@dataclass(frozen=True)
class _Margin:
    """How far metrics must move to count. An error must grow by both its factor and its amount."""

    gain: float
    error_factor: float
    error: float
    decorrelation_factor: float  # of 1 - PCC, which goes as the square of the error
    decorrelation: float


# With the same inputs nothing is random. With other inputs, small tensors scatter.
_SAME_INPUTS = _Margin(0.001, 1.02, 1e-6, 1.04, 1e-7)
_OTHER_INPUTS = _Margin(0.004, 1.5, 0.003, 2.0, 2e-5)


def outcome_change(old: Result, new: Result) -> str | None:
    """Classify how a case's outcome changed, or return None if it did not.

    The kinds are `regressions`, `new_probes`, `fixes` and `changed`, which is neither better nor worse.
    """
    before, after = old.outcome, new.outcome
    if before == after:
        return _failure_change(old, new) if after in FAILING else None
    if before in RIGHT and _only_a_new_probe_shows(old, new):
        return "new_probes"
    if after in RIGHT and not _repeats_what_decided(old, new):
        return "changed"
    if "unjudged" in (before, after) and (after in SOUND or before == "accepted"):
        return "changed"  # gaining a verdict is not a fix, and `accepted` had no verdict to lose
    if before in SOUND:
        if after not in SOUND or (before, after) == ("pass", "imprecise"):
            return "regressions"
        return "fixes" if (before, after) == ("imprecise", "pass") else None
    if after in SOUND:
        unproved = after == "accepted" and before in _NEEDS_EXECUTION and old.target != new.target
        return "changed" if unproved or before == "not_run" else "fixes"
    if after in FAILING and before not in FAILING and new.known is None:
        return "regressions"
    return "changed"


def _failure_change(old: Result, new: Result) -> str | None:
    """Classify the change in a case that fails with the same outcome in both runs."""
    if old.context_reason and not new.context_reason:
        return "regressions"  # it was right alone
    if new.context_reason and not new.is_hazard and old.signature_parts == new.signature_without_trigger:
        return None  # the old run did not try the call without the context that its variation gives
    size = FailureSize.of([old])
    if old.probe.get("name") == new.probe.get("name") and not size.matches(new):
        return "regressions" if size.is_exceeded_by(new) else "changed"
    if old.signature != new.signature:
        return "changed"
    both_checked = old.side_effects_checked and new.side_effects_checked
    return "changed" if both_checked and old.further_side_effects != new.further_side_effects else None


def _only_a_new_probe_shows(old: Result, new: Result) -> bool:
    """Return whether the case got worse only on a probe that the old run did not try."""
    is_worse = new.outcome not in RIGHT or old.outcome == "pass"
    if not is_worse or _repeats_what_decided(new, old):
        return False
    # A context failure is right alone, and its first probe's metrics may be those after its prelude.
    return bool(new.context_reason) or not _is_less_accurate(old, new, _margin(old, new))


def _repeats_what_decided(result: Result, other: Result) -> bool:
    """Return whether `other` ran the probe, or the captured prelude, that decided the outcome of `result`."""
    # A recapture keeps a call's id, though it may have seen other calls before it.
    has_other_prelude = result.source.get("prelude") != other.source.get("prelude")
    if result.context_reason and not result.is_hazard and has_other_prelude:
        return False
    # A context probe is left out only where it could find nothing, as for a kernel that kept no state.
    if result.is_hazard and other.had_context_probes and other.target == result.target:
        return True
    return not result.probe or result.probe.get("name") in other.probes


def _margin(old: Result, new: Result) -> _Margin:
    same_inputs = old.input_digest == new.input_digest and (old.target == "page") == (new.target == "page")
    return _SAME_INPUTS if same_inputs else _OTHER_INPUTS


def accuracy_change(old: Result, new: Result) -> str | None:
    """Return `drift`, `improved` or None for a case that is right in both runs."""
    if old.outcome not in RIGHT or new.outcome not in RIGHT:
        return None
    margin = _margin(old, new)
    if _is_less_accurate(old, new, margin):
        return "drift"
    has_more_error = old.rel_l2 is not None and (new.rel_l2 or 0) > old.rel_l2  # PCC does not see a gain
    if _is_less_accurate(new, old, margin) and not has_more_error:
        return "improved"
    # A gain that moved from one side of 1 to the other is no nearer, but the kernel has changed.
    crossed = old.gain is not None and new.gain is not None and abs(new.gain - old.gain) > 2 * margin.gain
    return "drift" if crossed and margin is _SAME_INPUTS else None


def _is_less_accurate(old: Result, new: Result, margin: _Margin) -> bool:
    """Return whether any metric of `new` is worse than that of `old` by more than the margin."""
    if old.gain is not None and new.gain is not None:
        scatter = (old.rel_l2 or 0) / 4 if margin is _OTHER_INPUTS else 0
        if abs(new.gain - 1) - abs(old.gain - 1) > margin.gain + scatter:
            return True
    if old.rel_l2 is not None and new.rel_l2 is not None:
        if new.rel_l2 > max(old.rel_l2 * margin.error_factor, old.rel_l2 + margin.error):
            return True
        if margin is _OTHER_INPUTS:  # PCC adds nothing but its own scatter
            return False
    if old.pcc is None or new.pcc is None:
        return False
    before = 1 - old.pcc
    return 1 - new.pcc > max(before * margin.decorrelation_factor, before + margin.decorrelation)


def common_clock(old: Result, new: Result) -> str:
    """Return `device` if ttnn's profiler timed both results, and otherwise `host`."""
    return "device" if old.device_seconds and new.device_seconds else "host"


def slowdowns(pairs: Sequence[tuple[Result, Result]]) -> list[tuple[Result, Result]]:
    """Return the pairs whose warm execution time on a card grew by more than the noise of its clock."""
    timed = [pair for pair in pairs if all(map(_timed_on_card, pair))]
    by_clock = group_by(timed, lambda pair: common_clock(*pair))
    return [pair for clock, group in by_clock.items() for pair in _slowdowns_by(clock, group)]


def _slowdowns_by(clock: str, timed: Sequence[tuple[Result, Result]]) -> list[tuple[Result, Result]]:
    seconds = [(old.timing_by_clock[clock], new.timing_by_clock[clock]) for old, new in timed]
    growth = [math.log(new) - math.log(old) for old, new in seconds]
    limit = math.log(_SLOWDOWN_FACTOR)
    if len(timed) >= _MIN_CASES_FOR_NOISE:
        limit = max(limit, _NOISE_SIGMAS * _timing_noise(growth))
    return [
        pair
        for pair, (old, new), grown in zip(timed, seconds, growth, strict=True)
        if grown > limit and new - old > _MIN_SLOWDOWN_SECONDS[clock]
    ]


def _timing_noise(growth: list[float]) -> float:
    """Estimate the standard deviation of the log time ratios.

    Only the faster half is used, so that real slowdowns are not mistaken for noise.
    """
    middle = min(statistics.median(growth), 0.0)
    faster = [middle - value for value in growth if value <= middle]
    return 1.4826 * statistics.median(faster) if faster else 0.0


def _timed_on_card(result: Result) -> bool:
    measured = result.target == "card" and not result.reused and result.outcome in RIGHT
    return measured and (result.host_seconds or 0) > 0


def needs_more_l1(old: Result, new: Result) -> bool:
    if old.peak_l1 is None or new.peak_l1 is None:
        return False
    return new.peak_l1 - old.peak_l1 >= _MIN_L1_GROWTH


def _l1_growth(change: Change) -> int:
    assert change.old and change.new
    return (change.new.peak_l1 or 0) - (change.old.peak_l1 or 0)


@dataclass(frozen=True, slots=True)
class Change:
    """One case's results in the old and the new run. None means that the run lacks the case."""

    old: Result | None
    new: Result | None

    @property
    def case(self) -> Result:
        result = self.new or self.old
        assert result is not None
        return result

    @property
    def transition(self) -> str:
        """The old and new outcome, such as `pass → wrong`."""
        return " → ".join(dict.fromkeys(_outcome_text(result) for result in (self.old, self.new) if result))

    @property
    def failure(self) -> Result | None:
        """The new result if it has a signature, or else the old one if that has."""
        results = (result for result in (self.new, self.old) if result and result.target != PAGE)
        return next((result for result in results if result.signature), None)

    @property
    def signature(self) -> str | None:
        return self.failure.signature if self.failure else None


@dataclass(frozen=True)
class ChangeGroup:
    """Changes that share a line of the report."""

    cause: str  # what happened, with the range of each number
    changes: list[Change]

    @property
    def op(self) -> str:
        """The ops of its cases, as text."""
        return truncated_list(sorted({change.case.op for change in self.changes}), _MAX_OPS)

    @property
    def transition(self) -> str:
        return ", ".join(dict.fromkeys(change.transition for change in self.changes))

    @property
    def models(self) -> list[str]:
        return models_of(self.changes)


def group_changes(changes: list[Change], *, with_causes: bool = True) -> list[ChangeGroup]:
    """Group changes by signature, the largest group first. Those without one go by op and outcomes."""

    def key(change: Change) -> tuple[str, str]:
        if with_causes and change.signature:
            return change.signature, ""
        return change.case.op, change.transition

    groups = [
        ChangeGroup(_describe_change(members) if with_causes and members[0].signature else "", members)
        for _, members in sorted(group_by(changes, key).items())
    ]
    return sorted(groups, key=lambda group: -len(group.changes))


def _severity(change: Change) -> tuple[bool, bool, int, bool, float]:
    """Return a sort key under which the worst change is the largest: by its outcome, and then by its error."""
    case = change.case
    error = case.deciding.rel_l2
    if error is None:  # a wrong output without a metric, such as one of NaN, is worse than any with one
        error = math.inf if case.outcome == "wrong" else 0
    if case.outcome in FAILING:
        return True, not case.context_reason, _FAILURE_ORDER.index(case.outcome), True, error
    return False, False, 0, case.outcome not in SOUND, error


def _describe_change(changes: list[Change]) -> str:
    """Describe the new and the old failure, such as `gain 49.8 (was gain 0.498)`."""
    now = summarize_results(change.new for change in changes if change.new and change.new is change.failure)
    old_results = (change.old for change in changes if change.old and change.old.target != PAGE)
    before = summarize_results(result for result in old_results if result.signature)
    if not now:
        return f"was {before}" if before and changes[0].new else before
    return f"{now} (was {before})" if before and before != now else now


@dataclass(frozen=True)
class Diff:
    """Two runs, and their changed cases by kind of change."""

    old: Run
    new: Run
    pairs: list[tuple[Result, Result]]  # the cases in both
    changes: dict[str, list[Change]] = field(default_factory=lambda: {kind: [] for kind in _CHANGE_KINDS})

    def __bool__(self) -> bool:
        return any(self.changes.values())

    @property
    def against_page(self) -> bool:
        return PAGE in (self.old.info.target, self.new.info.target)

    @property
    def cut_short(self) -> bool:
        """Whether regressions may be unseen, because the new run stopped early or either run lost results."""
        has_stopped = not self.new.info.finished and bool(self.changes["missing"])
        return has_stopped or bool(self.old.lost or self.new.lost)

    def groups(self, kind: str) -> list[ChangeGroup]:
        changes = self.standing if kind == STANDING else self.changes[kind]
        groups = group_changes(changes, with_causes=kind not in ("drift", "improved", "slowdowns", "more_l1"))
        if kind == "more_l1":
            return sorted(groups, key=lambda group: -_l1_growth(group.changes[0]))
        if kind not in _WORST_FIRST:
            return groups
        return sorted(groups, key=lambda group: max(map(_severity, group.changes)), reverse=True)

    @cached_property
    def standing(self) -> list[Change]:
        """The failures that were there before, and are in no list of changes."""
        listed = {
            change.case.id
            for kind, changes in self.changes.items()
            if kind != "more_l1"
            for change in changes
        }
        return [
            Change(old, new) for old, new in self.pairs if new.outcome in FAILING and new.id not in listed
        ]

    def lists(self) -> dict[str, list[Change]]:
        """Return the lists of changes that are not empty, in the order of `TITLES`."""
        every = {**self.changes, STANDING: self.standing}
        return {kind: every[kind] for kind in TITLES if every[kind]}

    def what_differs(self) -> list[str]:
        """Return a line for each difference between the setups of the two runs."""
        return [] if self.against_page else difference_lines(self.old.info, self.new.info)

    def differences(self) -> dict[str, tuple[Any, Any]]:
        return {} if self.against_page else differences(self.old.info, self.new.info)

    def seconds(self) -> dict[str, tuple[float, float]]:
        """Return the old and new time of each phase, summed over the cases that both runs timed."""
        fresh = [
            (old.timing_by_clock, new.timing_by_clock)
            for old, new in self.pairs
            if not (old.reused or new.reused)
        ]
        by_phase = {phase: [pair for pair in fresh if all(pair)] for phase in _PHASES}
        by_phase["device"] = [(old, new) for old, new in fresh if "device" in old and "device" in new]
        return {
            phase: (sum(old.get(phase, 0) for old, _ in timed), sum(new.get(phase, 0) for _, new in timed))
            for phase, timed in by_phase.items()
            if any(phase in old or phase in new for old, new in timed)
        }

    def why_not_comparable(self) -> str | None:
        """Return why this diff cannot call a commit good or bad, or None if it can."""
        if not self.pairs:
            return "they have no variation in common"
        mismatched = [
            name
            for name in self.differences()
            if name in ("target", "chip")
            or (name.startswith("options.") and not any(word in name for word in _SUBJECT_OPTIONS))
        ]
        if mismatched:
            return f"they differ in {', '.join(mismatched)}"
        regressions = self.changes["regressions"]
        if any(change.case.outcome not in ("not_run", "error") for change in regressions):
            return None
        if regressions or any(change.case.outcome in SOUND for change in self.changes["missing"]):
            return "cases that were right or accepted have no verdict in the new run"
        if self.cut_short:
            return f"the {'old' if self.old.lost else 'new'} run is unfinished"
        return None


def diff_runs(old: Run, new: Run) -> Diff:
    """Compare two runs case by case."""
    earlier = {result.id: result for result in old.results}
    later = {result.id: result for result in new.results}
    diff = Diff(old, new, [(earlier[name], later[name]) for name in sorted(later) if name in earlier])
    classify = _page_change if diff.against_page else outcome_change
    for before, after in diff.pairs:
        kind = classify(before, after) or accuracy_change(before, after)
        stopped = after.outcome == "not_run" != before.outcome and after.target != PAGE
        if stopped:
            diff.changes["not_run"].append(Change(before, after))
        if kind and not (stopped and kind == "changed"):
            diff.changes[kind].append(Change(before, after))
    diff.changes["slowdowns"] += [Change(*pair) for pair in slowdowns(diff.pairs)]
    grown = [Change(*pair) for pair in diff.pairs if needs_more_l1(*pair)]
    diff.changes["more_l1"] += sorted(grown, key=_l1_growth, reverse=True)
    diff.changes["missing"] += [Change(earlier[name], None) for name in sorted(earlier) if name not in later]
    diff.changes["added"] += [Change(None, later[name]) for name in sorted(later) if name not in earlier]
    return diff


def _page_change(old: Result, new: Result) -> str | None:
    """Classify a change where one side is an imported page.

    A page records less than a run: no causes, no `imprecise`, and for many rows no outcome.
    """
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


def load_run_or_page(path: Path) -> Run:
    """Load a stored run, or build one from the results that an imported page recorded."""
    if not path.is_file() or path.name in (INFO_FILE, RESULTS_FILE):
        return load_run(path)
    from opvary.interop.importing import import_file  # loads torch

    variations = merge(import_file(path).file.variations)
    if not any(variation.baseline for variation in variations):
        raise UserError(f"{path}: there is nothing to compare with: none of its variations has a baseline")
    return Run(
        RunInfo(target=PAGE, finished=True),
        [_result_from_baseline(variation) for variation in variations],
        path,
    )


def _result_from_baseline(variation: Variation) -> Result:
    """Build a result from the baseline that a page recorded for a variation.

    The page's Isolated column is used, because Status describes the op inside the whole compiled model.
    """
    isolated = str(variation.baseline.get("isolated") or "Unknown")
    pcc = finite_or_none(variation.baseline.get("pcc"))
    outcome = _ISOLATED_OUTCOMES.get(isolated.lower(), "not_run")
    if isolated.lower() in ("done", "removed"):
        outcome = "accepted"
        if pcc is not None:
            outcome = "pass" if pcc >= _PAGE_MIN_PCC else "wrong"
    label = f"{isolated} (PCC below {_PAGE_MIN_PCC})" if outcome == "wrong" else isolated
    return Result.of(variation, PAGE, outcome, label, pcc=pcc if outcome in ("pass", "wrong") else None)
