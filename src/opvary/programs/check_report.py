"""The answer of `opvary check`: how much is known about each of a model's calls, and what blocks it."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from opvary.data.failures import advice, group_failures, summarize_result
from opvary.data.result import FAILING, RIGHT, Result
from opvary.data.variation import TTNN, Variation, by_phase, namespace_of
from opvary.groups import group_by
from opvary.ops import record_of
from opvary.ops.cost import multiply_adds
from opvary.reports import formatting
from opvary.reports.layout import Document
from opvary.words import count, truncated_list

_STATUSES = {
    "verified": "real ttnn computed right values",
    "predicted": "the `model` target computed right values",
    "accepted": "ttnn took the call; no values were checked",
    "untested": "nothing was run",
    "blocked": "it fails, or has no kernel",
}
_BLOCKING = (FAILING - {"error"}) | {"no_kernel", "fallback"}
_TRACE_REPLAY = "ttnn.execute_trace"  # it repeats calls that were recorded, so it hides none
_MAX_BLOCKERS = 20
_MAX_MODULES = 3


@dataclass(frozen=True)
class Evidence:
    """What is known about one variation. `status` is a key of `_STATUSES`."""

    variation: Variation
    status: str
    result: Result | None  # the result that decided the status
    skipped: str | None = None  # the outcome, if it was chosen to be computed but no values were checked

    @property
    def work(self) -> int:
        """The multiply-adds of all its calls."""
        return 0 if self.variation.incomplete else self.variation.calls * multiply_adds(self.variation)

    @property
    def is_unjudged(self) -> bool:
        """Whether ttnn takes the call, but no reference can say if its values are right."""
        lacks_reference = self.status == "accepted" and not record_of(self.variation.op).has_reference
        return self.skipped == "unjudged" or lacks_reference


def evidence_for(variation: Variation, validated: Result | None, computed: Result | None) -> Evidence:
    """Combine a variation's results from the mock device and from the computing target.

    Real ttnn takes precedence over the `model` target, and checked values over mere acceptance. A hazard
    is right in the context that the model gives it.
    """
    is_real = computed is not None and computed.target != "model"
    is_right = computed is not None and (computed.outcome in RIGHT or _is_untriggered(variation, computed))
    if is_real and is_right:
        return Evidence(variation, "verified", computed)
    by_precedence = (computed, validated) if is_real else (validated, computed)
    for result in by_precedence:
        if result and result.outcome in _BLOCKING and not _is_untriggered(variation, result):
            return Evidence(variation, "blocked", result)
    if is_right:
        return Evidence(variation, "predicted", computed)
    skipped = computed.outcome if computed else None
    if computed and is_real and computed.outcome == "unjudged":
        return Evidence(variation, "accepted", computed, skipped)
    if computed and computed.outcome == "error":
        return Evidence(variation, "untested", computed, skipped)
    if validated and validated.outcome == "accepted":
        return Evidence(variation, "accepted", validated, skipped)
    return Evidence(variation, "untested", computed or validated, skipped)


def _is_untriggered(variation: Variation, result: Result) -> bool:
    """Return whether a failure is only a hazard. A model that repeats the call triggers a fault of repeats."""
    return result.is_hazard and not (variation.calls > 1 and result.has("repeated_call"))


def summary(model: str, evidence_list: Sequence[Evidence], about: Mapping[str, Any]) -> dict[str, Any]:
    """Return the answer as plain data, which `--json` prints. `about` is the header of the capture."""
    by_id = {evidence.variation.id: evidence for evidence in evidence_list}
    phases = {
        name: [replace(by_id[variation.id], variation=variation) for variation in variations]
        for name, variations in by_phase([evidence.variation for evidence in evidence_list]).items()
        if name
    }
    results = [evidence.result for evidence in evidence_list if evidence.result]
    blocked = [result for result in results if by_id[result.id].status == "blocked"]
    imprecise = [
        result for result in results if result.outcome == "imprecise" or (result.is_hazard and result.mend)
    ]
    blockers = [
        _group_row(group.results, by_id, phases) | {"signature": str(group.signature), "ops": group.ops}
        for group in group_failures(blocked, _BLOCKING)
    ]
    advised = [
        _group_row(group, by_id, phases) | {"mend": group[0].mend or "", "advice": advice(group[0])}
        for group in group_by(imprecise, lambda result: (result.op, result.target, advice(result))).values()
    ]
    hazards = [
        hazard_row(group.results, _modules_of([by_id[result.id] for result in group.results]))
        for group in group_failures(
            result for result in results if result.is_hazard and by_id[result.id].status != "blocked"
        )
    ]
    answer = {
        "model": model,
        **_totals_by_status(evidence_list),
        "phases": {name: _totals_by_status(part) for name, part in phases.items()},
        "blockers": _most_calls_first(blockers),
        "imprecise": _most_calls_first(advised),
        "hazards": hazards,
        "culprit": None,
        "values_checked": False,
        "errors": [
            {"id": result.id, "message": result.message} for result in results if result.outcome == "error"
        ],
        "unjudged": sorted({evidence.variation.op for evidence in evidence_list if evidence.is_unjudged}),
        "skipped": {
            evidence.variation.id: evidence.skipped
            for evidence in evidence_list
            if evidence.skipped not in (None, "unjudged", "error")
        },
        "unrecorded": {
            name: lines for name, lines in about.get("unseen", {}).items() if name != _TRACE_REPLAY
        },
        "stopped": _stop_reason(about),
        "partial": _why_partial(about),
        "is_ttnn": all(namespace_of(evidence.variation.op) == TTNN for evidence in evidence_list),
    }
    if answer["is_ttnn"]:
        answer["culprit"] = _first_refusal([by_id[result.id] for result in blocked])
    return {"verdict": _verdict_sentence(answer), **answer}


def hazard_row(results: Sequence[Result], modules: Mapping[str, int]) -> dict[str, Any]:
    """Describe a fault that needs a context which the model was not seen to give it."""
    first = results[0]
    return {
        "op": first.op,
        "signature": first.signature,
        "target": first.target,
        "message": summarize_result(first),
        "modules": dict(modules),
        "ids": [result.id for result in results],
    }


def hazard_text(row: dict[str, Any]) -> str:
    where = f" in {truncated_list(filter(None, row['modules']), 2)}" if any(row["modules"]) else ""
    return f"{row['op']}{_predicted_suffix(row)}{where}: {row['message']}"


def counts_text(answer: dict[str, Any]) -> str:
    """Return how many variations have each status, as in `3 verified, 1 blocked`."""
    return ", ".join(
        f"{answer[name]['variations']:,} {name}" for name in _STATUSES if answer[name]["variations"]
    )


def _first_refusal(blocked: Sequence[Evidence]) -> dict[str, Any] | None:
    """Return the first call of a ttnn program that ttnn does not run, which no values could change."""
    for evidence in blocked:
        file, _, line = next(iter(evidence.variation.modules), "").rpartition(":")
        if evidence.result and evidence.result.outcome != "wrong" and line.isdecimal():
            message = formatting.first_line(evidence.result.message)
            return {
                "kind": "wrong",
                "op": evidence.result.op,
                "file": file,
                "line": int(line),
                "message": message,
            }
    return None


def _modules_of(evidence_list: Sequence[Evidence]) -> dict[str, int]:
    modules = sum((Counter(evidence.variation.modules) for evidence in evidence_list), Counter[str]())
    return dict(modules.most_common())


def _stop_reason(about: Mapping[str, Any]) -> str | None:
    """Return why the capture ended before the program did, or None."""
    if about.get("stopped"):
        return str(about["stopped"])
    if about.get("finished") is False:
        return "the file was written while the program was still running"
    return None


def _why_partial(about: Mapping[str, Any]) -> str | None:
    """Return why the program may make calls that the capture lacks."""
    if line := about.get("read_back"):
        return (
            f"it went on after reading a tensor at {line}, and the mock device gives only zeros, "
            "so the capture may be partial. Capture it on sim or a card"
        )
    return "it stopped during the capture, and its later calls are unknown" if _stop_reason(about) else None


def _totals_by_status(evidence_list: Sequence[Evidence]) -> dict[str, Any]:
    """Return the amounts for each status, and the products whose values were not checked."""
    products = sorted(
        (evidence for evidence in evidence_list if evidence.work), key=lambda evidence: -evidence.work
    )
    unchecked = [evidence for evidence in products if evidence.status in ("accepted", "untested")]
    return {
        **{
            name: _amounts([evidence for evidence in evidence_list if evidence.status == name])
            for name in _STATUSES
        },
        "products": len(products),
        "products_not_computed": [
            {
                "id": evidence.variation.id,
                **_amounts([evidence]),
                "modules": evidence.variation.modules,
                "outcome": evidence.skipped,
            }
            for evidence in unchecked
        ],
    }


def _amounts(evidence_list: Sequence[Evidence]) -> dict[str, int]:
    calls, work = (
        sum(evidence.variation.calls for evidence in evidence_list),
        sum(evidence.work for evidence in evidence_list),
    )
    return {"variations": len(evidence_list), "calls": calls, "multiply_adds": work}


def _group_row(
    results: Sequence[Result], by_id: Mapping[str, Evidence], phases: Mapping[str, list[Evidence]]
) -> dict[str, Any]:
    """Describe a group of results by its first one, preferring one from real ttnn."""
    results = sorted(results, key=lambda result: result.target == "model")
    first, ids = results[0], [result.id for result in results]
    evidence_list = [by_id[name] for name in ids]
    return {
        "op": first.op,
        "outcome": first.outcome,
        "target": first.target,
        **_amounts(evidence_list),
        "message": formatting.first_line(first.message),
        "modules": _modules_of(evidence_list),
        "ids": ids,
        "phases": [
            name for name, part in phases.items() if any(evidence.variation.id in ids for evidence in part)
        ],
    }


def _most_calls_first(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return sorted(rows, key=lambda row: (-row["calls"], row["op"]))


def _total(totals: dict[str, Any], amount: str, names: Iterable[str] = _STATUSES) -> int:
    return sum(totals[name][amount] for name in names)


def _percent(part: int, whole: int) -> str:
    """Format a share, which is rounded to 100% or 0% only if it is exactly that."""
    share = part / (whole or 1)
    return f"{share:.0%}" if share in (0, 1) else f"{min(max(share, 0.001), 0.999):.1%}"


def _verdict_sentence(answer: dict[str, Any]) -> str:
    """Return the answer in one sentence."""
    model, blockers = answer["model"], answer["blockers"]
    if blockers:
        ops = list(dict.fromkeys(op for row in blockers for op in row["ops"]))
        phases = [name for name, totals in answer["phases"].items() if totals["blocked"]["variations"]]
        is_predicted = all(row["target"] == "model" and row["outcome"] != "no_kernel" for row in blockers)
        where = f" in {' and '.join(phases)}" if phases else ""
        calls = f"{answer['blocked']['calls']:,} of its {count(_total(answer, 'calls'), 'call')}"
        blocked = "predicted to be blocked" if is_predicted else "blocked"
        return f"{model} is {blocked}{where}: {calls}, by {truncated_list(ops, 3)}."
    if answer["partial"]:
        return f"{model} could not be checked whole: {answer['partial']}."
    total, untested = _total(answer, "variations"), answer["untested"]["variations"]
    if untested == total:
        return f"Nothing is known of {model}: none of its {count(total, 'variation')} could be run."
    status = next((name for name in ("verified", "predicted") if answer[name]["variations"]), None)
    if untested:
        opening = f"Nothing that was run blocks {model}"
    elif answer["unrecorded"]:
        opening = f"Nothing that was recorded blocks {model}"
    else:
        opening = f"Nothing blocks {model}"
    if status is None:
        return f"{opening} from running, but no values were checked."
    sentence = f"{opening}: {answer[status]['variations']:,} of its {count(total, 'variation')}"
    if work := _total(answer, "multiply_adds"):
        sentence += f", with {_percent(answer[status]['multiply_adds'], work)} of the multiply-adds,"
    if status == "verified":
        sentence += " gave right values on real ttnn"
    else:
        sentence += " are predicted to give right values"
    imprecise = sum(row["variations"] for row in answer["imprecise"])
    return sentence + (f", though {imprecise:,} only imprecisely." if imprecise else ".")


def _verdict_style(answer: dict[str, Any]) -> str:
    if answer["blockers"]:
        return "bold bad"
    if answer["partial"] or answer["unrecorded"] or answer["untested"]["variations"] or answer["imprecise"]:
        return "bold warn"
    return "bold"


def write_summary(out: Document, answer: dict[str, Any]) -> None:
    """Write the answer that `summary` returned, for people to read."""
    out.line(answer["verdict"], _verdict_style(answer))
    if answer["partial"] and answer["blockers"]:
        out.line(f"More may block it: {answer['partial']}.", "warn")
    if answer["stopped"]:
        out.line(f"The capture stopped: {formatting.first_line(answer['stopped'])}", "warn")
    for phase, totals in (answer["phases"] or {"": answer}).items():
        out.heading(phase.capitalize() or f"Check of {answer['model']}")
        _write_totals(out, totals)
    if answer["blockers"]:
        out.heading("What blocks it", style="bad")
    for row in out.first(answer["blockers"], _MAX_BLOCKERS, " causes, which --json lists"):
        where = "" if row["outcome"] == "no_kernel" else f" on {row['target']}{_predicted_suffix(row)}"
        out.item(f"{truncated_list(row['ops'], 3)}: {row['outcome']}{where}, {_amounts_text(row)}", "bold")
        out.item(f"{row['ids'][0]}: {row['message']}", depth=1)
        if row["modules"]:
            named = (f"{module or 'the top module'} ({calls:,})" for module, calls in row["modules"].items())
            out.item(f"in {truncated_list(named, _MAX_MODULES)}", depth=1)
    if answer["imprecise"]:
        out.heading("Right, but imprecise at these settings", style="warn")
    for row in answer["imprecise"]:
        out.item(f"{row['op']}{_predicted_suffix(row)}: {_amounts_text(row)}; {row['advice']}")
    if answer["hazards"]:
        out.heading("Hazards: right here, but wrong in another context", style="warn")
    for row in out.first(answer["hazards"], _MAX_BLOCKERS, ", which --json lists"):
        out.item(hazard_text(row))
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
    if answer["is_ttnn"]:
        out.line(
            "The program's own values were not checked, and neither were porting mistakes. For that, check the "
            "program itself on sim or a card.",
            "warn",
        )
    else:
        out.line(
            "These are results for ATen calls. For a model that is ported by hand, check ttnn:FILE.py:FUNCTION.",
            "dim",
        )


def _write_totals(out: Document, totals: dict[str, Any]) -> None:
    calls, work = _total(totals, "calls"), _total(totals, "multiply_adds")
    rows = []
    for name, meaning in _STATUSES.items():
        amounts = totals[name]
        shares = [
            _percent(amounts["calls"], calls),
            _percent(amounts["multiply_adds"], work) if work else "-",
        ]
        rows.append([name, f"{amounts['variations']:,}", f"{amounts['calls']:,}", *shares, meaning])
    out.table(["", "Variations", "Calls", "Of calls", "Of work", ""], rows, left=(0, 5))
    if unchecked := totals["products_not_computed"]:
        share = _percent(sum(product["multiply_adds"] for product in unchecked), work)
        products = f"{len(unchecked):,} of {count(totals['products'], 'product')}"
        out.line(f"No values were checked for {products}, with {share} of the work:", "warn")
    has_values = totals["verified"]["variations"] or totals["predicted"]["variations"]  # not so on `dry`
    not_chosen = "outside the sample, see --all" if has_values else "not computed"
    for product in out.first(unchecked, _MAX_MODULES, ", which --json lists"):
        where = f", in {truncated_list(product['modules'], 1)}" if product["modules"] else ""
        why = product["outcome"] or not_chosen
        out.item(f"{product['id']}: {_percent(product['multiply_adds'], work)}{where} ({why})")


def _predicted_suffix(row: dict[str, Any]) -> str:
    return " (predicted)" if row["target"] == "model" else ""


def _amounts_text(row: dict[str, Any]) -> str:
    where = f" in {' and '.join(row['phases'])}" if row["phases"] else ""
    return f"{count(row['variations'], 'variation')}, {count(row['calls'], 'call')}{where}"
