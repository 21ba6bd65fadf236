"""`score.md`: the score by op and by model, and under them each variation with its metrics."""

from opvary.groups import grouped
from opvary.reports import score, wording
from opvary.reports.layout import Markdown
from opvary.reports.score.attention import write_attention
from opvary.result import Result, Run
from opvary.result.failures import advice

_MAX_GROUPS = 30
_LEGEND = (
    "Score is (Converted + Removed) / Input Variations, whether or not the values were right. "
    "Right, Imprecise and Failing say how they were. Each case ran alone."
)


def score_markdown(run: Run, *, tables_only: bool = False) -> str:
    out = Markdown()
    out.heading(wording.title(run), 1)
    out.line(score.total(run.results).answer(run.info.target), "bold")
    for line in wording.caveats(run):
        out.line(line, "warn")
    for line in (*wording.facts(run), wording.tally(run)):
        out.item(line)
    write_attention(out, run.results, _MAX_GROUPS)
    predicted = " (predicted)" if run.info.target == "model" else ""
    ops = [*score.by_op(run.results), score.total(run.results)]
    out.heading(f"By op{predicted}")
    out.table(["Operations", *score.COLUMNS], [row.cells() for row in ops])
    out.line(_LEGEND)
    if models := score.by_model(run.results):
        out.heading(f"By model{predicted}")
        out.table(["Model", *score.COLUMNS], [row.cells() for row in models])
    if run.results and not tables_only:
        out.heading(f"Variations{predicted}")
        for op, cases in sorted(grouped(run.results, lambda result: result.op).items()):
            out.heading(op + predicted, 3)
            _variations(out, sorted(cases, key=lambda result: result.id))
    return out.text()


def _variations(out: Markdown, results: list[Result]) -> None:
    baseline = ["Baseline PCC"] if any(wording.baseline_pcc(r) is not None for r in results) else []
    header = ["Id", "Arguments", "Outcome", "PCC", *baseline, "Gain", "Relative L2", "Host", "Note"]
    rows = [
        [
            result.id,
            wording.arguments_text(result),
            result.outcome,
            wording.case_pcc_text(result),
            *([wording.pcc_text(wording.baseline_pcc(result))] if baseline else []),
            wording.gain_text(result.gain),
            wording.error_text(result.rel_l2),
            str(result.host_trips),
            _note(result),
        ]
        for result in results
    ]
    out.table(header, rows, left=(0, 1, 2, len(header) - 1))


def _note(result: Result) -> str:
    message = wording.first_line(result.message)
    notes = (
        message,
        result.probe and f"probe {wording.probe_text(result)}",
        result.outcome == "imprecise" and advice(result) not in message and advice(result),
        result.emulated and "emulated variant",
        result.known and f"known: {result.known}",
        result.retry and f"retry: {result.retry}",
        result.settings_applied is False and "settings not applied",
        result.decomposed and "decomposed",
        result.reused and "reused",
    )
    return "; ".join(str(note) for note in notes if note)
