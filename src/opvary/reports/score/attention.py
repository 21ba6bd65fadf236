"""What in a run needs a reader's attention: failures by cause, imprecise cases by mend, and what was not tested."""

from collections import Counter
from collections.abc import Sequence

from opvary.groups import grouped
from opvary.reports.layout import Document
from opvary.reports.wording import probe_text
from opvary.result import FAILING, SKIPPING, Result
from opvary.result.gist import advice, alike, gist_of
from opvary.words import count, some

_MAX_OPS = 3


def failure_groups(results: Sequence[Result]) -> list[list[Result]]:
    """By cause, the largest first, and the known ones last."""
    failing = grouped((it for it in results if it.outcome in FAILING), lambda it: it.known is not None)
    return [*alike(failing.get(False, ())), *alike(failing.get(True, ()))]


def write_attention(out: Document, results: Sequence[Result], limit: int | None, where: str = "") -> None:
    """At most `limit` groups of each kind; `where` says where the rest are."""
    if groups := failure_groups(results):
        out.heading(f"Failing: {sum(map(len, groups)):,}", style="bad")
    for cases in out.first(groups, limit, f" causes{where}"):
        first = cases[0]
        outcome = first.outcome if first.known is None else f"{first.outcome}, known"
        out.item(f"{outcome}, {cases_text(cases)}: {gist_of(cases) or 'no cause was given'}")
        if len(cases) > 1 or first.probe:
            out.item(
                f"{first.id}, on {probe_text(first)}" if first.probe else f"such as {first.id}",
                "dim",
                depth=1,
            )
    mends = grouped((it for it in results if it.outcome == "imprecise"), advice)
    if mends:
        out.heading("Imprecise: outside the budget, as right as these settings allow", style="warn")
    for mend in out.first(sorted(mends, key=lambda it: -len(mends[it])), limit, f" mends{where}"):
        out.item(
            "; ".join(filter(None, (f"{cases_text(mends[mend])}: {gist_of(mends[mend])}".rstrip(": "), mend)))
        )
    if remarks := _remarks(results):
        out.gap()
    for remark in remarks:
        out.line(remark, "warn")


def _remarks(results: Sequence[Result]) -> list[str]:
    skipped = grouped((it for it in results if it.outcome in SKIPPING), lambda it: it.outcome)
    kinds = {
        "The kernel ignored the compute settings": [it for it in results if it.settings_applied is False],
        "The in-place or out spelling was emulated": [it for it in results if it.emulated],
        **{f"Skipped as {outcome}": cases for outcome, cases in skipped.items()},
    }
    return [f"{said}: {cases_text(cases)}." for said, cases in kinds.items() if cases]


def cases_text(cases: Sequence[Result]) -> str:
    """One case by its id, and several by their ops."""
    if len(cases) == 1:
        return cases[0].id
    ops = Counter(case.id.rpartition("-")[0] for case in cases)
    return f"{count(len(cases), 'case')} of {some((op for op, _ in ops.most_common()), _MAX_OPS)}"
