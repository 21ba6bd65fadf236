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
    """One case through the runs. A run that lacks it, or did not run it, says nothing about it."""

    last: Result
    last_seen: int
    first_right: Result | None = None
    outcomes: dict[int, str] = field(default_factory=dict)  # by the run's place
    turns: int = 0  # how often it went from better to worse, or back
    direction: str | None = None
    flaky: bool = False  # within one run, by its retry
    last_good: tuple[int, Result] | None = None  # set while the case stands regressed
    first_bad: int = 0
    probed: tuple[int, Result] | None = None  # the latest result on more than the first probe

    def add(self, place: int, result: Result) -> None:
        """A quick run says nothing of what only a further probe shows."""
        if self.last.probe and result.outcome in RIGHT and not result.probes:
            return
        before = (self.last_seen, self.last)
        if result.probe and self.probed and self.last.outcome in RIGHT and not self.last.probes:
            before = self.probed
        if result.probes:
            self.probed = (place, result)
        kind = outcome_change(before[1], result)
        if kind in ("regressions", "fixes") and kind != self.direction:
            self.turns += 1
            self.direction = kind
        if kind == "regressions" and self.last_good is None:
            self.last_good, self.first_bad = before, place
        elif self.last_good and outcome_change(self.last_good[1], result) != "regressions":
            self.last_good = None
        if self.first_right is None and result.outcome in RIGHT:
            self.first_right = result
        self.flaky |= result.retry == "flaky"
        self.outcomes[place] = result.outcome
        self.last, self.last_seen = result, place


@dataclass(frozen=True)
class History:
    points: list[TrendPoint]
    tracks: list[CaseHistory]

    def first_bad(self) -> dict[tuple[int, int], list[Change]]:
        """Cases that stand regressed, by the places of their last good run and their first bad one."""
        found: dict[tuple[int, int], list[Change]] = defaultdict(list)
        for track in self.tracks:
            if track.last_good:
                found[track.last_good[0], track.first_bad].append(Change(track.last_good[1], track.last))
        return dict(sorted(found.items(), reverse=True))

    def standing(self) -> list[Change]:
        """The last run's failures that no earlier run had right, on the same probes."""
        latest = (
            track for track in self.tracks if track.last_seen == len(self.points) - 1 and not track.last_good
        )
        return [Change(None, track.last) for track in latest if track.last.outcome in FAILING]

    def flips(self) -> list[CaseHistory]:
        flipping = [track for track in self.tracks if track.turns > 1 or track.flaky]
        return sorted(flipping, key=lambda track: -track.turns)

    def drift(self) -> list[Change]:
        """Since each case's first right result, which shows a slide too slow for any one night's diff."""
        changes = [Change(track.first_right, track.last) for track in self.tracks]
        return [c for c in changes if c.old and c.new and accuracy_change(c.old, c.new) == "drift"]


def history_of(runs: Iterable[Run]) -> History:
    """`runs` come oldest first, and are needed only one at a time."""
    points: list[TrendPoint] = []
    tracks: dict[str, CaseHistory] = {}
    for place, run in enumerate(runs):
        name = run.path.resolve().name if run.path else f"run {place + 1}"
        points.append(TrendPoint(name, run.info, score.total_score(run.results, name)))
        for result in run.results:
            if result.outcome != "not_run":
                tracks.setdefault(result.id, CaseHistory(result, place)).add(place, result)
    return History(points, [tracks[name] for name in sorted(tracks)])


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
_LEAST_COLUMNS = 4  # a narrow terminal drops the others, from the right
_MAX_LISTED = 10
_MAX_IDS = 3


def trend_row(point: TrendPoint) -> list[str]:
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
    targets = dict.fromkeys(formatting.target_text(point.info) for point in history.points)
    return [f"These runs are on different targets: {'; '.join(targets)}."] if len(targets) > 1 else []


def outcomes_text(track: CaseHistory) -> str:
    """Such as `pass ×3, hang, pass`."""
    streaks = [(outcome, len(list(runs))) for outcome, runs in groupby(track.outcomes.values())]
    text = ", ".join(outcome if length == 1 else f"{outcome} ×{length}" for outcome, length in streaks)
    return text + ("; flaky on a retry" if track.flaky else "")


def write_history(out: Document, history: History, *, everything: bool = False) -> None:
    limit, where = None if everything else _MAX_LISTED, "; --all lists them"
    points = history.points
    out.heading(f"{count(len(points), 'run')} on {formatting.target_text(points[-1].info)}", 1)
    out.line(f"Now {points[-1].score.answer(points[-1].info.target)}.", "bold")
    for line in cautions(history):
        out.line(line, "warn")
    header, rows = TREND_COLUMNS, [trend_row(point) for point in points]
    while len(header) > _LEAST_COLUMNS and not out.fits(header, rows):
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
        for track in out.first(flips, limit, where):
            out.item(f"{track.last.id}: {outcomes_text(track)}")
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
                "id": track.last.id,
                "op": track.last.op,
                "outcomes": [track.outcomes.get(place) for place in range(len(points))],
                "flaky": track.flaky,
            }
            for track in history.flips()
        ],
        "standing": [change_json(change) for change in history.standing()],
        "drift": [change_json(change) for change in history.drift()],
    }
