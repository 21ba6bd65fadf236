"""The score in the terminal: whole for a small run, and only what needs attention for a large one."""

from collections import Counter

from opvary.groups import grouped
from opvary.reports import score, wording
from opvary.reports.layout import Terminal
from opvary.reports.score import COLUMNS, COVERAGE_COLUMNS, Score
from opvary.result import FAILING, Result, Run

_MAX_WHOLE_TABLE = 40
_MAX_WORST_ROWS = 10
_MAX_LISTED = 40
_MAX_MENDS = 5


def terminal_summary(run: Run, width: int, color: bool) -> str:
    out = Terminal(width, color)
    out.heading(wording.title(run))
    for line in wording.caveats(run):
        out.line(line, "warn")
    for line in wording.facts(run):
        out.line(line, "dim")
    if run.results:
        predicted = ", predicted" if run.info.target == "model" else ""
        if len(run.results) <= _MAX_LISTED:
            _variations(out, run.results, predicted)
        _imprecise(out, run.results, predicted)
        _scores(out, "Model", score.by_model(run.results), [], predicted)
        ops = score.by_op(run.results)
        _scores(out, "Op", ops, [score.total(run.results)] if len(ops) > 1 else [], predicted)
    out.gap()
    out.line(wording.tally(run), "bold")
    return out.text()


def _scores(out: Terminal, kind: str, scores: list[Score], total: list[Score], predicted: str) -> None:
    if not scores:
        return
    heading = f"By {kind.lower()}{predicted}"
    if len(scores) > _MAX_WHOLE_TABLE:
        heading += f": the worst {_MAX_WORST_ROWS} of {len(scores):,}; score.md has all"
        scores = sorted(scores, key=lambda row: (-row.failing, row.score, -row.imprecise))[:_MAX_WORST_ROWS]
    out.heading(heading)
    header = [kind, *COLUMNS]
    rows = [row.cells() for row in scores + total]
    styles = ["bad" if row.failing else "warn" if row.imprecise else "" for row in scores]
    styles += ["bold" for _ in total]
    if out.fits(header, rows):
        out.table(header, rows, styles=styles)
        return
    cut = 1 + len(COVERAGE_COLUMNS)
    out.table(header[:cut], [row[:cut] for row in rows], styles=styles)
    if any(row.right or row.imprecise or row.failing for row in scores + total):
        out.gap()
        out.table([kind, *header[cut:]], [[row[0], *row[cut:]] for row in rows], styles=styles)


def _variations(out: Terminal, results: list[Result], predicted: str) -> None:
    results = sorted(results, key=lambda result: (result.op, result.id))
    columns: dict[str, list[str]] = {
        "Variation": [result.id for result in results],
        "Outcome": [result.outcome for result in results],
        "PCC": [wording.pcc_text(result.pcc) for result in results],
        "Baseline PCC": [wording.pcc_text(wording.baseline_pcc(result)) for result in results],
        "Gain": [wording.gain_text(result.gain) for result in results],
        "Relative L2": [wording.error_text(result.rel_l2) for result in results],
        "Shapes": [wording.shapes_text(result) for result in results],
    }
    columns = {name: cells for name, cells in columns.items() if set(cells) != {wording.UNDEFINED}}
    if not out.fits(list(columns), list(zip(*columns.values(), strict=True))):
        del columns["Shapes"]
    out.heading(f"Variations{predicted}")
    left = [place for place, name in enumerate(columns) if name in ("Variation", "Outcome", "Shapes")]
    styles = ["bad" if r.outcome in FAILING else "warn" if r.outcome == "imprecise" else "" for r in results]
    out.table(list(columns), list(zip(*columns.values(), strict=True)), left=left, styles=styles)


def _imprecise(out: Terminal, results: list[Result], predicted: str) -> None:
    by_mend = grouped((it for it in results if it.outcome == "imprecise"), lambda it: it.mend)
    if not by_mend:
        return
    groups = sorted(by_mend.items(), key=lambda group: (-len(group[1]), group[0] or ""))
    few = sum(map(len, by_mend.values())) <= _MAX_LISTED
    out.heading(f"Imprecise{predicted}: outside the budget, as right as these settings allow", style="warn")
    for mend, cases in groups if few else groups[:_MAX_MENDS]:
        remedy = f"mended by {mend}" if mend else "that no setting is known to mend"
        out.item(f"{wording.count(len(cases), 'case')} {remedy}:", "warn")
        if few:
            out.item(", ".join(sorted(result.id for result in cases)), depth=1)
        else:
            ops = Counter(result.op for result in cases).most_common()
            out.item(wording.some((f"{op} ({number:,})" for op, number in ops), 4), depth=1)
    if not few:
        out.item("score.md and index.html list each one.", "dim")
