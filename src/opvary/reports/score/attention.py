"""What in a run needs a reader's attention: failures by cause, imprecise cases by mend, and what was not tested."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from opvary.groups import grouped
from opvary.reports.layout import Document
from opvary.reports.wording import figures_text
from opvary.result import FAILING, SKIPPING, Result
from opvary.result.gist import advice, alike, gist_of
from opvary.variation import is_native
from opvary.words import count, some

_MAX_OPS = 3
_SKIPPED = {"unjudged": "Ran, but unjudged for want of a reference"}


@dataclass(frozen=True)
class Concern:
    """Cases about which there is one thing to say."""

    label: str
    cases: list[Result]
    text: str = ""

    @property
    def subject(self) -> str:
        """One case by its id, and several by their ops."""
        if len(self.cases) == 1:
            return self.cases[0].id
        ops = Counter(_short_op(case) for case in self.cases)
        return f"{count(len(self.cases), 'case')} of {some((op for op, _ in ops.most_common()), _MAX_OPS)}"


def _short_op(case: Result) -> str:
    return case.op if is_native(case.op) else case.id.rpartition("-")[0]


def failures(results: Sequence[Result]) -> list[Concern]:
    """By cause, the largest first, and the known ones last."""
    failing = grouped((it for it in results if it.outcome in FAILING), lambda it: it.known is not None)
    return [
        Concern(cases[0].outcome + mark, cases, gist_of(cases) or "no cause was given")
        for is_known, mark in ((False, ""), (True, ", known"))
        for cases in alike(failing.get(is_known, ()))
    ]


def imprecise(results: Sequence[Result]) -> list[Concern]:
    """By mend, the largest first."""
    off = (it for it in results if it.outcome == "imprecise")
    mends = grouped(off, lambda it: (it.mend, it.has("mend_of_kernel")))
    return [
        Concern("imprecise", cases, "; ".join(filter(None, (gist_of(cases), _advice(cases)))))
        for cases in sorted(mends.values(), key=len, reverse=True)
    ]


def _advice(cases: list[Result]) -> str:
    tried = sum(it.has("passes_with") for it in cases)
    if tried in (0, len(cases)):
        return advice(cases[0])
    return f"{cases[0].mend} mends it (run for {tried:,}, predicted for {len(cases) - tried:,})"


def untested(results: Sequence[Result]) -> list[Concern]:
    """What the run does not show, though it was asked to."""
    ignored = [it for it in results if it.settings_applied is False]
    emulated = [it for it in results if it.emulated]
    skipped = grouped((it for it in results if it.outcome in SKIPPING), lambda it: it.outcome)
    concerns = [
        Concern("settings ignored", ignored, "The kernel ignored the compute settings"),
        Concern("emulated", emulated, "The spelling was emulated by the functional op"),
        *(Concern(name, cases, _SKIPPED.get(name, f"Skipped as {name}")) for name, cases in skipped.items()),
    ]
    return [it for it in concerns if it.cases]


def write_attention(out: Document, results: Sequence[Result], limit: int | None, where: str = "") -> None:
    """At most `limit` groups of each kind; `where` says where the rest are."""
    if concerns := failures(results):
        out.heading(f"Failing: {sum(len(it.cases) for it in concerns):,}", style="bad")
    for it in out.first(concerns, limit, f" causes{where}"):
        out.item(f"{it.label}, {it.subject}: {it.text}")
        if len(it.cases) > 1:
            first = it.cases[0]
            figures = figures_text(first.deciding)
            out.item(f"such as {first.id}" + (f": {figures}" if figures else ""), "dim", depth=1)
    if concerns := imprecise(results):
        out.heading("Imprecise: outside the budget, as right as these settings allow", style="warn")
    for it in out.first(concerns, limit, f" mends{where}"):
        out.item(f"{it.subject}: {it.text}")
    if concerns := untested(results):
        out.gap()
    for it in concerns:
        out.line(f"{it.text}: {it.subject}.", "warn")
