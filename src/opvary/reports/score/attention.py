"""What in a run needs a reader's attention: failures, imprecise cases, and what was not tested."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter

from opvary.groups import grouped
from opvary.reports.layout import Document
from opvary.reports.wording import figures_text
from opvary.result import SKIPPING, FailureGroup, Result, group_failures
from opvary.result.failures import advice, summarize_results
from opvary.variation.names import TTNN, namespace_of
from opvary.words import count, some

_MAX_OPS = 3
_SKIPPED = {"unjudged": "Ran, but has no reference to be judged by"}


@dataclass(frozen=True)
class Concern:
    """A group of cases that share one line of a report."""

    label: str
    cases: list[Result]
    text: str = ""

    @property
    def subject(self) -> str:
        """The id of a single case, or the number of cases and their ops."""
        if len(self.cases) == 1:
            return self.cases[0].id
        ops = Counter(_short_op(case) for case in self.cases)
        return f"{count(len(self.cases), 'case')} of {some((op for op, _ in ops.most_common()), _MAX_OPS)}"


def _short_op(case: Result) -> str:
    return case.op if namespace_of(case.op) == TTNN else case.id.rpartition("-")[0]


def failures(results: Sequence[Result]) -> list[Concern]:
    """Return one concern for each signature: the largest first, and those that are wholly known last."""
    groups = sorted(group_failures(results), key=lambda group: _count_known(group) == len(group.results))
    return [Concern(_failure_label(group), group.results, group.description) for group in groups]


def _count_known(group: FailureGroup) -> int:
    return sum(result.known is not None for result in group.results)


def _failure_label(group: FailureGroup) -> str:
    known = _count_known(group)
    if known == len(group.results):
        return f"{group.outcome}, known"
    return f"{group.outcome}, {known:,} known" if known else group.outcome


def imprecise(results: Sequence[Result]) -> list[Concern]:
    """Group the imprecise cases by the settings that they pass with, the largest group first."""
    selected = (result for result in results if result.outcome == "imprecise")
    by_fix = grouped(selected, lambda result: (result.mend, result.has("mend_of_kernel")))
    return [
        Concern("imprecise", cases, "; ".join(filter(None, (summarize_results(cases), _advice(cases)))))
        for cases in sorted(by_fix.values(), key=len, reverse=True)
    ]


def _advice(cases: list[Result]) -> str:
    tried = sum(case.has("passes_with") for case in cases)
    if tried in (0, len(cases)):
        return advice(cases[0])
    return f"they pass with {cases[0].mend} (run for {tried:,}, predicted for {len(cases) - tried:,})"


def untested(results: Sequence[Result]) -> list[Concern]:
    """Return what the run was asked to test but did not."""
    ignored = [result for result in results if result.settings_applied is False]
    emulated = [result for result in results if result.emulated]
    skipped = grouped((result for result in results if result.outcome in SKIPPING), attrgetter("outcome"))
    concerns = [
        Concern("settings ignored", ignored, "The kernel ignored the compute settings"),
        Concern("emulated", emulated, "The variant was emulated by the functional op"),
        *(Concern(name, cases, _SKIPPED.get(name, f"Skipped as {name}")) for name, cases in skipped.items()),
    ]
    return [concern for concern in concerns if concern.cases]


def write_attention(out: Document, results: Sequence[Result], limit: int | None, where: str = "") -> None:
    """Write at most `limit` groups of each kind. `where` tells the reader where to find the rest."""
    if concerns := failures(results):
        out.heading(f"Failing: {sum(len(concern.cases) for concern in concerns):,}", style="bad")
    for concern in out.first(concerns, limit, f" groups{where}"):
        out.item(f"{concern.label}, {concern.subject}: {concern.text}")
        if len(concern.cases) > 1:
            example = concern.cases[0]
            metrics = figures_text(example.deciding)
            out.item(f"such as {example.id}" + (f": {metrics}" if metrics else ""), "dim", depth=1)
    if concerns := imprecise(results):
        out.heading("Imprecise: outside the budget, but as accurate as these settings allow", style="warn")
    for concern in out.first(concerns, limit, f" groups{where}"):
        out.item(f"{concern.subject}: {concern.text}")
    if concerns := untested(results):
        out.gap()
    for concern in concerns:
        out.line(f"{concern.text}: {concern.subject}.", "warn")
