"""A run in the terminal: the answer, what needs attention, and one table that fits."""

from opvary.reports import score, wording
from opvary.reports.layout import Terminal
from opvary.reports.score import COLUMNS, Score
from opvary.reports.score.attention import write_attention
from opvary.result import FAILING, Result, Run

_MAX_WHOLE_TABLE = 20
_MAX_WORST_ROWS = 10
_MAX_GROUPS = 5
_MAX_LISTED = 500
# A narrow table drops these in turn: the counts to keep names whole, the metrics only to leave names some room.
_COUNTS = ("Completed", "Fallback", "Removed", "Converted")
_METRICS = ("Worst gain", "Lowest PCC", "Score")
_MIN_NAME = 20


def terminal_summary(run: Run, width: int, color: bool, verbosity: int = 0) -> str:
    """`verbosity` is pytest's: 1 for -v, -1 for -q."""
    out, total = Terminal(width, color), score.total(run.results)
    is_verbose = verbosity > 0
    if is_verbose and run.results:
        _variations(out, run.results)
        _scores(out, "Model", score.by_model(run.results), everything=True)
    out.heading(wording.title(run))
    out.line(total.answer(run.info.target), "bold bad" if total.failing else "bold")
    for line in wording.caveats(run):
        out.line(line, "warn")
    for line in wording.facts(run, with_options=is_verbose) if verbosity >= 0 else ():
        out.line(line, "dim")
    _scores(out, "Op", score.by_op(run.results), total, everything=is_verbose)
    write_attention(out, run.results, None if is_verbose else _MAX_GROUPS, "; -v lists them")
    return out.text()


def _scores(
    out: Terminal, kind: str, scores: list[Score], total: Score | None = None, *, everything: bool
) -> None:
    if not scores:
        return
    out.gap()
    totals = [total] if total and len(scores) > 1 else []
    if len(scores) > _MAX_WHOLE_TABLE and not everything:
        flawed = [row for row in scores if row.right + row.accepted < row.variations]
        worst = sorted(flawed, key=lambda row: (-row.failing, row.score, -row.imprecise))[:_MAX_WORST_ROWS]
        said = f"{len(flawed):,} of {len(scores):,} ops fall short"
        cut = f", these {len(worst)} the most" if len(worst) < len(flawed) else ""
        out.line(f"{said}{cut}; -v and score.md have all.", "dim")
        scores = worst
    styles = ["bad" if row.failing else "warn" if row.imprecise else "" for row in scores]
    rows = {row.name: row.by_column() for row in scores + totals}

    def table(columns: list[str], name_width: int | None = None) -> tuple[list[str], list[list[str]]]:
        header = [kind, *columns]
        if "Converted" not in columns:
            header[1] = "Cases"
        return header, [
            [name[:name_width], *(cells[column] for column in columns)] for name, cells in rows.items()
        ]

    columns = list(COLUMNS)
    for column in (*_COUNTS, *_METRICS):
        if not out.fits(*table(columns, None if column in _COUNTS else _MIN_NAME)):
            columns.remove(column)
    out.table(*table(columns), styles=[*styles, *("bold" for _ in totals)])


def _variations(out: Terminal, results: list[Result]) -> None:
    heading = "Variations"
    if len(results) > _MAX_LISTED:
        heading += f": the worst {_MAX_LISTED} of {len(results):,}; score.md has all"
        results = sorted(
            results, key=lambda result: (result.outcome not in FAILING, result.outcome == "pass")
        )
        results = results[:_MAX_LISTED]
    results = sorted(map(wording.as_listed, results), key=lambda result: (result.op, result.id))
    columns: dict[str, list[str]] = {
        "Variation": [result.id for result in results],
        "Outcome": [result.outcome for result in results],
        "PCC": [wording.case_pcc_text(result) for result in results],
        "Baseline PCC": [wording.pcc_text(wording.baseline_pcc(result)) for result in results],
        "Gain": [wording.gain_text(result.gain) for result in results],
        "Relative L2": [wording.error_text(result.rel_l2) for result in results],
        "Shapes": [wording.shapes_text(result) for result in results],
    }
    columns = {name: cells for name, cells in columns.items() if set(cells) != {wording.UNDEFINED}}
    if not out.fits(list(columns), list(zip(*columns.values(), strict=True))):
        del columns["Shapes"]
    out.heading(heading)
    left = [place for place, name in enumerate(columns) if name in ("Variation", "Outcome", "Shapes")]
    styles = ["bad" if r.outcome in FAILING else "warn" if r.outcome == "imprecise" else "" for r in results]
    out.table(list(columns), list(zip(*columns.values(), strict=True)), left=left, styles=styles)
