"""What a search found, in words."""

from opvary.explore.explorer import Exploration
from opvary.explore.findings import Discovery
from opvary.reports.layout import Document
from opvary.result import group_failures
from opvary.runner.options import RunOptions
from opvary.search.patterns import UNNAMED, pattern_of
from opvary.words import count

_MAX_LISTED = 8
_MAX_LINE = 400


def write_exploration(out: Document, done: Exploration, options: RunOptions) -> None:
    """Write the findings, the cases that were imprecise or not computed, and a summary."""
    for number, finding in enumerate(done.findings, 1):
        out.heading(f"{number}. [{finding.rank}] {finding.title}", style="" if finding.is_known else "bad")
        for line in _details(finding):
            out.item(line[:_MAX_LINE])
    if done.imprecise:
        out.heading("Imprecise, so not counted as faults", style="warn")
    for result, change in out.first(list(done.imprecise.values()), _MAX_LISTED, " changes"):
        out.item(f"{change}: {result.message}"[:_MAX_LINE])
        out.item(f"such as {result.variation()}"[:_MAX_LINE], "dim", depth=1)
    if done.not_computed:
        out.heading("Not computed, so not counted as faults")
    groups = group_failures(done.not_computed, {result.outcome for result in done.not_computed})
    for group in out.first(groups, _MAX_LISTED, " causes"):
        example = group.results[0]
        out.item(f"{len(group.results)} × {group.outcome}: {example.message}"[:_MAX_LINE])
        out.item(f"such as {example.variation()}"[:_MAX_LINE], "dim", depth=1)
    _write_summary(out, done, options.target, options.seed)


def _details(finding: Discovery) -> list[str]:
    result, symptom = finding.trial.result, finding.symptom
    lines = [f"{result.id}: {finding.variation}", f"{result.outcome}: {result.message}"]
    if finding.needs and not finding.is_known:
        lines.append(f"Found with: {'; '.join(finding.needs)}")
    if symptom.inputs is None:
        pattern = pattern_of(finding.trial)
        if pattern and pattern.name not in (UNNAMED, symptom.name):
            lines.append(f"Pattern: {pattern}; {pattern.detail}")
    elif symptom.extent and symptom.share < 1:
        lines.append(f"First seen in {symptom.extent}")
    lines += [f"Also {example.title}: {example.variation}" for example in finding.also]
    if not finding.repeats:
        lines.append("It did not repeat in a fresh worker, so it is not saved: suspect the cases before it.")
    return lines


def _write_summary(out: Document, done: Exploration, target: str, seed: int) -> None:
    known = sum(finding.is_known for finding in done.findings)
    faults = len(done.findings) - known
    headline = count(faults, "distinct fault") if faults else "No distinct faults"
    if known:
        headline += f", and {known} of a known kind"
    if target == "model":
        headline += " (predicted by the `model` target)"
    out.gap()
    out.line(f"{headline}.", "bad" if faults else "good")
    outcomes = ", ".join(f"{number:,} {outcome}" for outcome, number in done.outcomes.most_common())
    out.line(
        f"{done.outcomes.total():,} cases in {done.forms:,} forms on {target}, in {done.seconds:.0f} s, "
        f"with seed {seed}: {outcomes}."
    )
    varied = ", ".join(f"{kind} {done.varied[kind]:,}" for kind in done.kinds if done.varied[kind])
    missed = ", ".join(kind for kind in done.kinds if not done.varied[kind])
    out.line(f"Varied: {varied or 'nothing'}. Not varied: {missed or 'nothing'}.", "dim")
    if done.cut_short:
        out.line(f"The search was cut short: {done.cut_short}.", "warn")
