"""A history for people, in a terminal or in Markdown, and for programs, as JSON."""

from dataclasses import asdict
from itertools import groupby
from typing import Any

from opvary.reports import wording
from opvary.reports.layout import Document
from opvary.reports.regressions.diff import models_of
from opvary.reports.regressions.diff_text import change_json, figures_text
from opvary.reports.regressions.history import History, Point, Track
from opvary.result.series import difference_text, differences
from opvary.words import count

TREND_COLUMNS = ("Run", "Cases", "Score", "Right", "Imprecise", "Failing", "Lowest PCC", "Worst gain")
_MAX_LISTED = 10


def trend_row(point: Point) -> list[str]:
    name, variations, *_, score, right, imprecise, failing, pcc, gain = point.score.cells()
    name += "" if point.info.finished else " (unfinished)"
    return [name, variations, score, right, imprecise, failing, pcc, gain]


def cautions(history: History) -> list[str]:
    targets = dict.fromkeys(wording.target_text(point.info) for point in history.points)
    return [f"These runs are on different targets: {'; '.join(targets)}."] if len(targets) > 1 else []


def outcomes_text(track: Track) -> str:
    """Such as `pass ×3, hang, pass`."""
    streaks = [(outcome, len(list(runs))) for outcome, runs in groupby(track.outcomes.values())]
    text = ", ".join(outcome if length == 1 else f"{outcome} ×{length}" for outcome, length in streaks)
    return text + ("; flaky on a retry" if track.flaky else "")


def write_history(out: Document, history: History, *, everything: bool = False) -> None:
    limit, where = None if everything else _MAX_LISTED, "; --all lists them"
    points = history.points
    out.heading(f"{count(len(points), 'run')} on {wording.target_text(points[-1].info)}", 1)
    for line in cautions(history):
        out.line(line, "warn")
    out.table(TREND_COLUMNS, [trend_row(point) for point in points])
    first_bad, flips, drift = history.first_bad(), history.flips(), history.drift()
    for (good, bad), changes in first_bad.items():
        out.heading(f"First bad run: {points[bad].name}, for {count(len(changes), 'case')}", style="bad")
        out.line(f"Last good run: {points[good].name}")
        if models := models_of(changes):
            out.line(f"Models: {wording.some(models, limit or len(models))}")
        for name, values in differences(points[good].info, points[bad].info).items():
            out.line(difference_text(name, values))
        for change in out.first(changes, limit, where):
            out.item(f"{change.case.id}, {change.transition}{': ' if change.cause else ''}{change.cause}")
    if flips:
        out.heading(f"Cases that flip: {len(flips):,}", style="warn")
        for track in out.first(flips, limit, where):
            out.item(f"{track.last.id}: {outcomes_text(track)}")
    if drift:
        out.heading(f"Drift since each case's first right result: {len(drift):,}", style="warn")
        for change in out.first(drift, limit, where):
            out.item(f"{change.case.id}: {figures_text(change, 'drift')}")
    if not (first_bad or flips or drift):
        out.gap()
        out.line("No case has regressed, flipped or drifted.", "good")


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
        "drift": [change_json(change) for change in history.drift()],
    }
