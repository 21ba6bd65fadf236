"""A history for people, in a terminal or in Markdown, and for programs, as JSON."""

from dataclasses import asdict
from itertools import groupby
from typing import Any

from opvary.reports import wording
from opvary.reports.layout import Document, Row
from opvary.reports.regressions.diff import Change, by_cause, models_of
from opvary.reports.regressions.diff_text import change_json, figures_text
from opvary.reports.regressions.history import History, Point, Track
from opvary.result.series import what_differs
from opvary.words import count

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


def trend_row(point: Point) -> list[str]:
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
            out.line(f"Models: {wording.some(models, limit or len(models))}")
        for line in what_differs(points[good].info, points[bad].info):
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
            out.item(f"{change.case.id}: {figures_text(change, 'drift')}")
    if not (first_bad or flips or drift):
        out.gap()
        out.line("No case has regressed, flipped or drifted.", "good")


def _write_groups(out: Document, changes: list[Change], limit: int | None) -> None:
    for group in out.first(by_cause(changes), limit, " groups; --all lists them"):
        ids = [change.case.id for change in group.changes]
        cause = f": {group.cause}" if group.cause else ""
        out.item(f"{wording.some(ids, _MAX_IDS if limit else len(ids))}, {group.transition}{cause}")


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
