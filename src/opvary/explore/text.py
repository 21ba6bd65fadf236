"""What a search found, in words."""

from opvary.explore.findings import Discovery
from opvary.explore.search import Exploration
from opvary.reports.layout import Document
from opvary.runner.options import RunOptions
from opvary.search.patterns import pattern_of
from opvary.search.signature import UNNAMED

_MAX_REFUSALS = 8
_MAX_LINE = 400


def write_exploration(out: Document, done: Exploration, options: RunOptions) -> None:
    for number, finding in enumerate(done.findings, 1):
        out.heading(f"{number}. [{finding.rank}] {finding.title}", style="" if finding.is_known else "bad")
        for line in _details(finding):
            out.item(line[:_MAX_LINE])
    if done.imprecise:
        out.heading("Imprecise, so not counted as faults", style="warn")
    for result, change in out.first(list(done.imprecise.values()), _MAX_REFUSALS, " changes"):
        out.item(f"{change}: {result.message}"[:_MAX_LINE])
        out.item(f"such as {result.variation()}"[:_MAX_LINE], "dim", depth=1)
    if done.refusals:
        out.heading("Not computed, so not counted as faults")
    refusals = sorted(done.refusals.values(), key=lambda pair: -pair[1])
    for result, times in out.first(refusals, _MAX_REFUSALS, " causes"):
        out.item(f"{times} × {result.outcome}: {result.message}"[:_MAX_LINE])
        out.item(f"such as {result.variation()}"[:_MAX_LINE], "dim", depth=1)
    _write_summary(out, done, options.target, options.seed)


def _details(finding: Discovery) -> list[str]:
    result, seen = finding.trial.result, finding.symptom
    lines = [f"{result.id}: {finding.variation}", f"{result.outcome}: {result.message}"]
    if finding.needs and not finding.is_known:
        lines.append(f"Found with: {'; '.join(finding.needs)}")
    if seen.inputs is not None and seen.extent and seen.share < 1:
        lines.append(f"First seen in {seen.extent}")
    if (
        seen.inputs is None
        and (pattern := pattern_of(finding.trial))
        and pattern.name not in (UNNAMED, seen.name)
    ):
        lines.append(f"Pattern: {pattern}; {pattern.detail}")
    lines += [f"Also {it.title}: {it.variation}" for it in finding.also]
    if not finding.repeats:
        lines.append("It did not repeat in a fresh worker, so it is not saved: suspect the cases before it.")
    return lines


def _write_summary(out: Document, done: Exploration, target: str, seed: int) -> None:
    known = sum(finding.is_known for finding in done.findings)
    faults = len(done.findings) - known
    found = f"{faults or 'No'} distinct {'fault' if faults == 1 else 'faults'}"
    found += f", and {known} of a known kind" if known else ""
    found += " (predicted by the model)." if target == "model" else "."
    out.gap()
    out.line(found, "bad" if faults else "good")
    out.line(
        f"{done.outcomes.total():,} cases in {done.forms:,} forms on {target}, in {done.seconds:.0f} s, "
        f"with seed {seed}: {', '.join(f'{count:,} {name}' for name, count in done.outcomes.most_common())}."
    )
    varied = ", ".join(f"{kind} {done.varied[kind]:,}" for kind in done.kinds if done.varied[kind])
    missed = ", ".join(kind for kind in done.kinds if not done.varied[kind])
    out.line(f"Varied: {varied or 'nothing'}. Not varied: {missed or 'nothing'}.", "dim")
    if done.cut_short:
        out.line(f"The search was cut short: {done.cut_short}.", "warn")
