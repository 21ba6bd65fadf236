"""The answer of `opvary check`: how much is known about each of a model's calls, and what blocks it."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from opvary.reports import wording
from opvary.reports.layout import Document
from opvary.result import FAILING, RIGHT, Result
from opvary.result.cause import cause_of
from opvary.variation import Variation

STANDINGS = {
    "verified": "real ttnn computed right values",
    "predicted": "the model computed right values",
    "accepted": "ttnn took the call; no values were checked",
    "untested": "nothing was run",
    "blocked": "it fails, or has no kernel",
}
_BLOCKING = (FAILING - {"error"}) | {"no_kernel", "fallback"}
_MAX_BLOCKERS = 20
_MAX_MODULES = 3


@dataclass(frozen=True)
class Evidence:
    variation: Variation
    standing: str
    result: Result | None  # the one that decided it


def finding(variation: Variation, validated: Result | None, computed: Result | None) -> Evidence:
    """Real ttnn's word counts before the model's, and values before mere acceptance."""
    is_real = computed is not None and computed.target != "model"
    if computed and is_real and computed.outcome in RIGHT:
        return Evidence(variation, "verified", computed)
    for result in (computed, validated) if is_real else (validated, computed):
        if result and result.outcome in _BLOCKING:
            return Evidence(variation, "blocked", result)
    if computed and computed.outcome in RIGHT:
        return Evidence(variation, "predicted", computed)
    if computed and is_real and computed.outcome == "unjudged":
        return Evidence(variation, "accepted", computed)
    if validated and validated.outcome == "accepted":
        return Evidence(variation, "accepted", validated)
    return Evidence(variation, "untested", computed or validated)


def summary(model: str, findings: Sequence[Evidence]) -> dict[str, Any]:
    """As plain data, which is also what `--json` prints."""
    standings = {name: _amounts([it for it in findings if it.standing == name]) for name in STANDINGS}
    blockers: dict[tuple[str, ...], list[Evidence]] = defaultdict(list)
    imprecise: dict[tuple[str, ...], list[Evidence]] = defaultdict(list)
    errors = []
    for it in findings:
        if it.result and it.standing == "blocked":
            blockers[it.result.op, it.result.outcome, it.result.target, cause_of(it.result).text].append(it)
        elif it.result and it.result.outcome == "imprecise":
            imprecise[it.result.op, it.result.mend or "", it.result.target].append(it)
        elif it.result and it.result.outcome == "error":
            errors.append({"id": it.result.id, "message": it.result.message})
    return {
        "model": model,
        **standings,
        "blockers": _ranked(blockers, ("op", "outcome", "target")),
        "imprecise": _ranked(imprecise, ("op", "mend", "target")),
        "errors": errors,
        "unjudged": sorted(
            {it.variation.op for it in findings if it.result and it.result.outcome == "unjudged"}
        ),
        "is_ttnn": all(it.variation.is_native for it in findings),
    }


def _amounts(findings: Sequence[Evidence]) -> dict[str, int]:
    return {"variations": len(findings), "calls": sum(it.variation.calls for it in findings)}


def _ranked(groups: dict[tuple[str, ...], list[Evidence]], keys: tuple[str, ...]) -> list[dict[str, Any]]:
    rows = []
    for key, findings in groups.items():
        modules: Counter[str] = Counter()
        for it in findings:
            modules.update(it.variation.modules)
        message = wording.first_line(findings[0].result.message) if findings[0].result else ""
        row = {**dict(zip(keys, key, strict=False)), **_amounts(findings), "message": message}
        rows.append(
            {**row, "modules": dict(modules.most_common()), "ids": [it.variation.id for it in findings]}
        )
    return sorted(rows, key=lambda row: (-row["calls"], row["op"]))


def write_summary(out: Document, answer: dict[str, Any]) -> None:
    total = sum(answer[name]["calls"] for name in STANDINGS) or 1
    out.heading(f"Check of {answer['model']}")
    rows = []
    for name, meaning in STANDINGS.items():
        variations, calls = answer[name]["variations"], answer[name]["calls"]
        rows.append([name, f"{variations:,}", f"{calls:,}", f"{calls / total:.1%}", meaning])
    out.table(["", "Variations", "Calls", "Of calls", ""], rows, left=(0, 4))
    if answer["blockers"]:
        out.heading("What blocks it", style="bad")
    for row in out.first(answer["blockers"], _MAX_BLOCKERS, " causes, which --json lists"):
        where = "" if row["outcome"] == "no_kernel" else f" on {row['target']}{_predicted(row)}"
        out.item(f"{row['op']}: {row['outcome']}{where}, {_amounts_text(row)}", "bold")
        out.item(f"{row['ids'][0]}: {row['message']}", depth=1)
        if row["modules"]:
            named = (f"{module or 'the top module'} ({calls:,})" for module, calls in row["modules"].items())
            out.item(f"in {wording.some(named, _MAX_MODULES)}", depth=1)
    if answer["imprecise"]:
        out.heading("Right, but imprecise at these settings", style="warn")
    for row in answer["imprecise"]:
        out.item(f"{row['op']}{_predicted(row)}: {_amounts_text(row)}; mended by {row['mend']}")
    if answer["errors"]:
        first = answer["errors"][0]
        out.heading(f"Untested after an error: {len(answer['errors']):,}", style="warn")
        out.item(f"{first['id']}: {wording.first_line(first['message'])}")
    out.gap()
    if answer["unjudged"]:
        out.line(f"Ran, but with no reference to judge by: {wording.some(answer['unjudged'], 5)}.", "warn")
    if not answer["is_ttnn"]:
        out.line(
            "These are results for ATen calls. For a model that is ported by hand, check ttnn:FILE.py:FUNCTION.",
            "dim",
        )


def _predicted(row: dict[str, Any]) -> str:
    return " (predicted)" if row["target"] == "model" else ""


def _amounts_text(row: dict[str, Any]) -> str:
    return f"{wording.count(row['variations'], 'variation')}, {wording.count(row['calls'], 'call')}"
