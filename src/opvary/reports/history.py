"""A series of runs: the trend, the run in which each regression began and the flaky cases, as data and as text."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from itertools import groupby
from typing import Any

from opvary.data.result import FAILING, RIGHT, Result
from opvary.data.series import difference_lines
from opvary.data.store import Run, RunInfo
from opvary.reports import formatting, score
from opvary.reports.diff import Change, accuracy_change, group_changes, models_of, outcome_change
from opvary.reports.diff_text import change_json, changed_metrics_text
from opvary.reports.layout import Document, Row
from opvary.reports.score import Score
from opvary.words import count, truncated_list


@dataclass(frozen=True)
class TrendPoint:
    """One run of the trend."""

    name: str
    info: RunInfo
    score: Score


@dataclass(slots=True)
class CaseHistory:
    """One case's outcomes over the runs. Runs that lack the case, or did not run it, are ignored."""

    last: Result
    last_seen: int
    first_right: Result | None = None
    outcomes: dict[int, str] = field(default_factory=dict)  # by the run's index
    direction_changes: int = 0  # how often it went from better to worse, or back
    direction: str | None = None
    flaky: bool = False  # within one run, by its retry
    last_good: tuple[int, Result] | None = None  # set while the case is regressed
    first_bad: int = 0
    probed: tuple[int, Result] | None = None  # the latest result on more than the first probe

    def add(self, run_index: int, result: Result) -> None:
        """Record the case's result in the next run.

        A run on the first probe alone can neither confirm nor clear a failure that only a later probe shows.
        """
        if self.last.probe and result.outcome in RIGHT and not result.probes:
            return
        before = (self.last_seen, self.last)
        if result.probe and self.probed and self.last.outcome in RIGHT and not self.last.probes:
            before = self.probed
        if result.probes:
            self.probed = (run_index, result)
        kind = outcome_change(before[1], result)
        if kind in ("regressions", "fixes") and kind != self.direction:
            self.direction_changes += 1
            self.direction = kind
        if kind == "regressions" and self.last_good is None:
            self.last_good, self.first_bad = before, run_index
        elif self.last_good and outcome_change(self.last_good[1], result) != "regressions":
            self.last_good = None
        if self.first_right is None and result.outcome in RIGHT:
            self.first_right = result
        self.flaky |= result.retry == "flaky"
        self.outcomes[run_index] = result.outcome
        self.last, self.last_seen = result, run_index


@dataclass(frozen=True)
class History:
    """A summary of each run in a series, and the history of each case."""

    points: list[TrendPoint]
    cases: list[CaseHistory]

    def first_bad(self) -> dict[tuple[int, int], list[Change]]:
        """Return the cases that are still regressed, by the indices of their last good and first bad run."""
        changes: dict[tuple[int, int], list[Change]] = defaultdict(list)
        for case in self.cases:
            if case.last_good:
                changes[case.last_good[0], case.first_bad].append(Change(case.last_good[1], case.last))
        return dict(sorted(changes.items(), reverse=True))

    def standing(self) -> list[Change]:
        """Return the last run's failures that were right in no earlier run, on the same probes."""
        latest = (
            case for case in self.cases if case.last_seen == len(self.points) - 1 and not case.last_good
        )
        return [Change(None, case.last) for case in latest if case.last.outcome in FAILING]

    def flips(self) -> list[CaseHistory]:
        """Return the cases that changed direction between runs or were flaky, the most changeable first."""
        flipping = [case for case in self.cases if case.direction_changes > 1 or case.flaky]
        return sorted(flipping, key=lambda case: -case.direction_changes)

    def drift(self) -> list[Change]:
        """Return the cases that lost accuracy since their first right result, however slowly."""
        changes = [Change(case.first_right, case.last) for case in self.cases]
        return [
            change
            for change in changes
            if change.old and change.new and accuracy_change(change.old, change.new) == "drift"
        ]


def history_of(runs: Iterable[Run]) -> History:
    """Build the history of `runs`, which come oldest first. Only one is held in memory at a time."""
    points: list[TrendPoint] = []
    cases: dict[str, CaseHistory] = {}
    for run_index, run in enumerate(runs):
        name = run.path.resolve().name if run.path else f"run {run_index + 1}"
        points.append(TrendPoint(name, run.info, score.total_score(run.results, name)))
        for result in run.results:
            if result.outcome != "not_run":
                cases.setdefault(result.id, CaseHistory(result, run_index)).add(run_index, result)
    return History(points, [cases[name] for name in sorted(cases)])


TREND_COLUMNS: Row = (
    "Run",
    "Share right",
    "Failing",
    "Cases",
    "Imprecise",
    "Lowest PCC",
    "Worst gain",
    "Score",
)
_MIN_COLUMNS = 4  # a narrow terminal drops the others, from the right
_MAX_LISTED = 10
_MAX_IDS = 3


def trend_row(point: TrendPoint) -> list[str]:
    """Return a run's cell for each of `TREND_COLUMNS`."""
    score = point.score
    good, word = score.good(point.info.target)
    marks = {
        " (unfinished)": not point.info.finished,
        " (quick)": point.info.options.get("quick"),
        " (sample)": point.info.invocation.get("sample"),
        " (selection)": point.info.invocation.get("keyword"),
    }
    cells = {
        "Run": point.name + "".join(mark for mark, applies in marks.items() if applies),
        "Cases": str(score.variations),
        "Share right": score.share_text(good) + ("" if word == "right" else f" {word}"),
        **score.by_column(),
    }
    return [cells[name] for name in TREND_COLUMNS]


def cautions(history: History) -> list[str]:
    """Return a warning if the runs are on different targets."""
    targets = dict.fromkeys(formatting.target_text(point.info) for point in history.points)
    return [f"These runs are on different targets: {'; '.join(targets)}."] if len(targets) > 1 else []


def _outcomes_text(case: CaseHistory) -> str:
    """Format a case's outcomes over the runs, as in `pass ×3, hang, pass`."""
    streaks = [(outcome, len(list(runs))) for outcome, runs in groupby(case.outcomes.values())]
    text = ", ".join(outcome if length == 1 else f"{outcome} ×{length}" for outcome, length in streaks)
    return text + ("; flaky on a retry" if case.flaky else "")


def write_history(out: Document, history: History, *, everything: bool = False) -> None:
    limit, where = None if everything else _MAX_LISTED, "; --all lists them"
    points = history.points
    out.heading(f"{count(len(points), 'run')} on {formatting.target_text(points[-1].info)}", 1)
    out.line(f"Now {points[-1].score.answer(points[-1].info.target)}.", "bold")
    for line in cautions(history):
        out.line(line, "warn")
    header, rows = TREND_COLUMNS, [trend_row(point) for point in points]
    while len(header) > _MIN_COLUMNS and not out.fits(header, rows):
        header, rows = header[:-1], [row[:-1] for row in rows]
    out.table(header, rows)
    first_bad, flips, drift = history.first_bad(), history.flips(), history.drift()
    for (good, bad), changes in first_bad.items():
        out.heading(f"First bad run: {points[bad].name}, for {count(len(changes), 'case')}", style="bad")
        out.line(f"Last good run: {points[good].name}")
        if models := models_of(changes):
            out.line(f"Models: {truncated_list(models, limit or len(models))}")
        for line in difference_lines(points[good].info, points[bad].info):
            out.line(line)
        _write_groups(out, changes, limit)
    if standing := history.standing():
        out.heading(f"Failing, with no good run to compare: {len(standing):,}", style="bad")
        _write_groups(out, standing, limit)
    if flips:
        out.heading(f"Cases that flip: {len(flips):,}", style="warn")
        for case in out.first(flips, limit, where):
            out.item(f"{case.last.id}: {_outcomes_text(case)}")
    if drift:
        out.heading(f"Drift since each case's first right result: {len(drift):,}", style="warn")
        for change in out.first(drift, limit, where):
            out.item(f"{change.case.id}: {changed_metrics_text(change, 'drift')}")
    if not (first_bad or flips or drift):
        out.gap()
        out.line("No case has regressed, flipped or drifted.", "good")


def _write_groups(out: Document, changes: list[Change], limit: int | None) -> None:
    for group in out.first(group_changes(changes), limit, " groups; --all lists them"):
        ids = [change.case.id for change in group.changes]
        cause = f": {group.cause}" if group.cause else ""
        out.item(f"{truncated_list(ids, _MAX_IDS if limit else len(ids))}, {group.transition}{cause}")


def history_json(history: History) -> dict[str, Any]:
    points = history.points
    return {
        "format": 1,
        "runs": [
            {
                **asdict(point.score),
                "score": point.score.score,
                **{name: getattr(point.info, name) for name in ("target", "started", "finished", "versions")},
            }
            for point in points
        ],
        "first_bad": [
            {**change_json(change), "last_good": points[good].name, "first_bad": points[bad].name}
            for (good, bad), changes in history.first_bad().items()
            for change in changes
        ],
        "flips": [
            {
                "id": case.last.id,
                "op": case.last.op,
                "outcomes": [case.outcomes.get(run_index) for run_index in range(len(points))],
                "flaky": case.flaky,
            }
            for case in history.flips()
        ],
        "standing": [change_json(change) for change in history.standing()],
        "drift": [change_json(change) for change in history.drift()],
    }
