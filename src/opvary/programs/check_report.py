"""The answer of `opvary check`: how much is known about each of a model's calls, and what blocks it."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from opvary.data.failures import advice, group_failures
from opvary.data.result import FAILING, RIGHT, Result
from opvary.data.variation import TTNN, Variation, by_phase, namespace_of
from opvary.groups import group_by
from opvary.ops import record_of
from opvary.ops.cost import multiply_adds
from opvary.reports import formatting
from opvary.reports.layout import Document
from opvary.words import count, truncated_list

STANDINGS = {
    "verified": "real ttnn computed right values",
    "predicted": "the model computed right values",
    "accepted": "ttnn took the call; no values were checked",
    "untested": "nothing was run",
    "blocked": "it fails, or has no kernel",
}
_BLOCKING = (FAILING - {"error"}) | {"no_kernel", "fallback"}
_REPLAY = "ttnn.execute_trace"  # it repeats calls that were recorded, so it hides none
_MAX_BLOCKERS = 20
_MAX_MODULES = 3


@dataclass(frozen=True)
class Evidence:
    variation: Variation
    standing: str
    result: Result | None  # the one that decided it
    skipped: str | None = None  # the outcome of an attempt at its values that gave none

    @property
    def work(self) -> int:
        return 0 if self.variation.incomplete else self.variation.calls * multiply_adds(self.variation)

    @property
    def is_unjudged(self) -> bool:
        """Whether ttnn takes the call, but no reference can say if its values are right."""
        lacks_reference = self.standing == "accepted" and not record_of(self.variation.op).has_reference
        return self.skipped == "unjudged" or lacks_reference


def evidence_for(variation: Variation, validated: Result | None, computed: Result | None) -> Evidence:
    """Real ttnn's word counts before the model's, and values before mere acceptance."""
    is_real = computed is not None and computed.target != "model"
    if computed and is_real and computed.outcome in RIGHT:
        return Evidence(variation, "verified", computed)
    for result in (computed, validated) if is_real else (validated, computed):
        if result and result.outcome in _BLOCKING:
            return Evidence(variation, "blocked", result)
    if computed and computed.outcome in RIGHT:
        return Evidence(variation, "predicted", computed)
    skipped = computed.outcome if computed else None
    if computed and is_real and computed.outcome == "unjudged":
        return Evidence(variation, "accepted", computed, skipped)
    if computed and computed.outcome == "error":
        return Evidence(variation, "untested", computed, skipped)
    if validated and validated.outcome == "accepted":
        return Evidence(variation, "accepted", validated, skipped)
    return Evidence(variation, "untested", computed or validated, skipped)


def summary(model: str, findings: Sequence[Evidence], about: Mapping[str, Any]) -> dict[str, Any]:
    """Return the answer as plain data, which `--json` prints. `about` is the header of the capture."""
    by_id = {evidence.variation.id: evidence for evidence in findings}
    phases = {
        name: [replace(by_id[variation.id], variation=variation) for variation in variations]
        for name, variations in by_phase([evidence.variation for evidence in findings]).items()
        if name
    }
    results = [evidence.result for evidence in findings if evidence.result]
    blocked = [result for result in results if by_id[result.id].standing == "blocked"]
    imprecise = [result for result in results if result.outcome == "imprecise"]
    blockers = [
        _row(group.results, by_id, phases) | {"signature": str(group.signature), "ops": group.ops}
        for group in group_failures(blocked, _BLOCKING)
    ]
    advised = [
        _row(group, by_id, phases) | {"mend": group[0].mend or "", "advice": advice(group[0])}
        for group in group_by(imprecise, lambda result: (result.op, result.target, advice(result))).values()
    ]
    answer = {
        "model": model,
        **_standings(findings),
        "phases": {name: _standings(part) for name, part in phases.items()},
        "blockers": _most_calls_first(blockers),
        "imprecise": _most_calls_first(advised),
        "errors": [
            {"id": result.id, "message": result.message} for result in results if result.outcome == "error"
        ],
        "unjudged": sorted({evidence.variation.op for evidence in findings if evidence.is_unjudged}),
        "skipped": {
            evidence.variation.id: evidence.skipped
            for evidence in findings
            if evidence.skipped not in (None, "unjudged", "error")
        },
        "unrecorded": {name: lines for name, lines in about.get("unseen", {}).items() if name != _REPLAY},
        "stopped": _stop_reason(about),
        "partial": _why_partial(about),
        "is_ttnn": all(namespace_of(evidence.variation.op) == TTNN for evidence in findings),
    }
    return {"verdict": _verdict(answer), **answer}


def _stop_reason(about: Mapping[str, Any]) -> str | None:
    if about.get("stopped"):
        return str(about["stopped"])
    return (
        "the file was written while the program was still running" if about.get("finished") is False else None
    )


def _why_partial(about: Mapping[str, Any]) -> str | None:
    """Return why the program may make calls that the capture lacks."""
    if line := about.get("read_back"):
        return (
            f"it went on after reading a tensor at {line}, and the mock device gives only zeros, "
            "so the capture may be partial. Capture it on sim or a card"
        )
    return "it stopped during the capture, and its later calls are unknown" if _stop_reason(about) else None


def _standings(findings: Sequence[Evidence]) -> dict[str, Any]:
    products = sorted((it for it in findings if it.work), key=lambda it: -it.work)
    left = [it for it in products if it.standing in ("accepted", "untested")]
    return {
        **{name: _amounts([it for it in findings if it.standing == name]) for name in STANDINGS},
        "products": len(products),
        "products_not_computed": [
            {"id": it.variation.id, **_amounts([it]), "modules": it.variation.modules, "outcome": it.skipped}
            for it in left
        ],
    }


def _amounts(findings: Sequence[Evidence]) -> dict[str, int]:
    calls, work = sum(it.variation.calls for it in findings), sum(it.work for it in findings)
    return {"variations": len(findings), "calls": calls, "multiply_adds": work}


def _row(
    results: Sequence[Result], by_id: Mapping[str, Evidence], phases: Mapping[str, list[Evidence]]
) -> dict[str, Any]:
    """Describe a group of results. One from real ttnn speaks for the group, if there is any."""
    results = sorted(results, key=lambda result: result.target == "model")
    first, ids = results[0], [result.id for result in results]
    findings = [by_id[name] for name in ids]
    modules = sum((Counter(evidence.variation.modules) for evidence in findings), Counter[str]())
    return {
        "op": first.op,
        "outcome": first.outcome,
        "target": first.target,
        **_amounts(findings),
        "message": formatting.first_line(first.message),
        "modules": dict(modules.most_common()),
        "ids": ids,
        "phases": [
            name for name, part in phases.items() if any(evidence.variation.id in ids for evidence in part)
        ],
    }


def _most_calls_first(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return sorted(rows, key=lambda row: (-row["calls"], row["op"]))


def _total(standings: dict[str, Any], amount: str, names: Iterable[str] = STANDINGS) -> int:
    return sum(standings[name][amount] for name in names)


def _share(part: int, whole: int) -> str:
    """Only all is 100 %, and only none is 0 %."""
    share = part / (whole or 1)
    return f"{share:.0%}" if share in (0, 1) else f"{min(max(share, 0.001), 0.999):.1%}"


def _verdict(answer: dict[str, Any]) -> str:
    model, blockers = answer["model"], answer["blockers"]
    if blockers:
        ops = list(dict.fromkeys(op for row in blockers for op in row["ops"]))
        phases = [name for name, it in answer["phases"].items() if it["blocked"]["variations"]]
        is_predicted = all(row["target"] == "model" and row["outcome"] != "no_kernel" for row in blockers)
        where = f" in {' and '.join(phases)}" if phases else ""
        calls = f"{answer['blocked']['calls']:,} of its {count(_total(answer, 'calls'), 'call')}"
        return f"{model} is {'predicted to be ' if is_predicted else ''}blocked{where}: {calls}, by {truncated_list(ops, 3)}."
    if answer["partial"]:
        return f"{model} could not be checked whole: {answer['partial']}."
    total, untested = _total(answer, "variations"), answer["untested"]["variations"]
    if untested == total:
        return f"Nothing is known of {model}: none of its {count(total, 'variation')} could be run."
    standing = next((it for it in ("verified", "predicted") if answer[it]["variations"]), None)
    opening = f"Nothing blocks {model}"
    if untested or answer["unrecorded"]:
        opening = f"Nothing that was {'run' if untested else 'recorded'} blocks {model}"
    if standing is None:
        return f"{opening} from running, but no values were checked."
    said = f"{opening}: {answer[standing]['variations']:,} of its {count(total, 'variation')}"
    if work := _total(answer, "multiply_adds"):
        said += f", with {_share(answer[standing]['multiply_adds'], work)} of the multiply-adds,"
    said += (
        " gave right values on real ttnn" if standing == "verified" else " are predicted to give right values"
    )
    imprecise = sum(row["variations"] for row in answer["imprecise"])
    return said + (f", though {imprecise:,} only imprecisely." if imprecise else ".")


def write_summary(out: Document, answer: dict[str, Any]) -> None:
    is_open = (
        answer["partial"] or answer["unrecorded"] or answer["untested"]["variations"] or answer["imprecise"]
    )
    out.line(answer["verdict"], "bold bad" if answer["blockers"] else "bold warn" if is_open else "bold")
    if answer["partial"] and answer["blockers"]:
        out.line(f"More may block it: {answer['partial']}.", "warn")
    if answer["stopped"]:
        out.line(f"The capture stopped: {formatting.first_line(answer['stopped'])}", "warn")
    for phase, standings in (answer["phases"] or {"": answer}).items():
        out.heading(phase.capitalize() or f"Check of {answer['model']}")
        _write_standings(out, standings)
    if answer["blockers"]:
        out.heading("What blocks it", style="bad")
    for row in out.first(answer["blockers"], _MAX_BLOCKERS, " causes, which --json lists"):
        where = "" if row["outcome"] == "no_kernel" else f" on {row['target']}{_predicted(row)}"
        out.item(f"{truncated_list(row['ops'], 3)}: {row['outcome']}{where}, {_amounts_text(row)}", "bold")
        out.item(f"{row['ids'][0]}: {row['message']}", depth=1)
        if row["modules"]:
            named = (f"{module or 'the top module'} ({calls:,})" for module, calls in row["modules"].items())
            out.item(f"in {truncated_list(named, _MAX_MODULES)}", depth=1)
    if answer["imprecise"]:
        out.heading("Right, but imprecise at these settings", style="warn")
    for row in answer["imprecise"]:
        out.item(f"{row['op']}{_predicted(row)}: {_amounts_text(row)}; {row['advice']}")
    if answer["errors"]:
        first = answer["errors"][0]
        out.heading(f"Untested after an error: {len(answer['errors']):,}", style="warn")
        out.item(f"{first['id']}: {formatting.first_line(first['message'])}")
    out.gap()
    if answer["unjudged"]:
        out.line(f"Ran, but with no reference to judge by: {truncated_list(answer['unjudged'], 5)}.", "warn")
    if skipped := answer["skipped"]:
        outcomes = truncated_list(dict.fromkeys(skipped.values()), 3)
        out.line(f"In the sample, but not computed: {count(len(skipped), 'variation')} ({outcomes}).", "warn")
    for name, lines in answer["unrecorded"].items():
        calls = count(sum(lines.values()), "call")
        out.line(
            f"Not recorded, and so not checked: {calls} of {name}, at {truncated_list(lines, 3)}.", "warn"
        )
    if not answer["is_ttnn"]:
        out.line(
            "These are results for ATen calls. For a model that is ported by hand, check ttnn:FILE.py:FUNCTION.",
            "dim",
        )


def _write_standings(out: Document, standings: dict[str, Any]) -> None:
    calls, work = _total(standings, "calls"), _total(standings, "multiply_adds")
    rows = []
    for name, meaning in STANDINGS.items():
        own = standings[name]
        shares = [_share(own["calls"], calls), _share(own["multiply_adds"], work) if work else "-"]
        rows.append([name, f"{own['variations']:,}", f"{own['calls']:,}", *shares, meaning])
    out.table(["", "Variations", "Calls", "Of calls", "Of work", ""], rows, left=(0, 5))
    if left := standings["products_not_computed"]:
        share = _share(sum(it["multiply_adds"] for it in left), work)
        products = f"{len(left):,} of {count(standings['products'], 'product')}"
        out.line(f"No values were checked for {products}, with {share} of the work:", "warn")
    for it in out.first(left, _MAX_MODULES, ", which --json lists"):
        where = f", in {truncated_list(it['modules'], 1)}" if it["modules"] else ""
        why = it["outcome"] or "outside the sample, see --all"
        out.item(f"{it['id']}: {_share(it['multiply_adds'], work)}{where} ({why})")


def _predicted(row: dict[str, Any]) -> str:
    return " (predicted)" if row["target"] == "model" else ""


def _amounts_text(row: dict[str, Any]) -> str:
    where = f" in {' and '.join(row['phases'])}" if row["phases"] else ""
    return f"{count(row['variations'], 'variation')}, {count(row['calls'], 'call')}{where}"
