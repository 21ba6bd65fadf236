"""The answer of a live check, as plain data and as one screen of text."""

from __future__ import annotations

import linecache
import shlex
from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

from opvary.data.failures import advice
from opvary.data.result import FAILING, RIGHT
from opvary.groups import group_by
from opvary.programs import check_report
from opvary.programs.check_report import Evidence
from opvary.programs.impact.run_folder import severity
from opvary.programs.live.conclusion import NOT_RERUN, CheckedCalls, Conclusion
from opvary.reports.formatting import first_line
from opvary.reports.layout import Document
from opvary.words import count, truncated_list

UNNAMED = "this program"
PAGE_FILE = "check.html"
_MAX_ROWS = 3
_MAX_MESSAGE = 400
_NO_REFERENCE = "No torch reference was recorded, so porting mistakes were not checked."


def live_answer(
    model: str, conclusion: Conclusion, target: str, sample: dict[str, Any] | None = None
) -> dict[str, Any]:
    """Return what `check_report.summary` does, for the program's own calls, with the culprit and the gaps.

    `sample` is the answer for calls that were also run alone, on generated values.
    """
    answer = check_report.summary(model, _evidence(conclusion.groups), {"stopped": conclusion.stopped})
    checked = [group for group in conclusion.groups if group.result and not group.unchecked]
    outcomes: Counter[str] = Counter()
    for group in checked:
        outcomes[group.result.outcome if group.result else ""] += group.calls
    compared = dict(conclusion.comparison.fields)
    compared["call_errors"] = compared.pop("errors", [])  # `errors` lists the cases that ended in one
    compared.setdefault("agrees_up_to", None)
    answer |= compared | {
        "culprit": _culprit_fields(conclusion),
        "values_checked": bool(outcomes.keys() & {*RIGHT, "wrong"}),
        "has_reference": conclusion.comparison.has_reference,
        "checked": dict(outcomes),
        "unchecked": _unchecked_rows(conclusion.groups),
        "hazards": [
            check_report.hazard_row([result], {call.place: 1}) for call, result in conclusion.hazards
        ],
        "partial": _why_partial(conclusion, is_sampled=sample is not None),
        "sample": sample,
    }
    if sample:
        known = {row["signature"] for row in answer["hazards"]}
        answer["hazards"] += [row for row in sample["hazards"] if row["signature"] not in known]
        answer["blockers"] = answer["blockers"] + sample["blockers"]
        answer["errors"] = answer["errors"] + sample["errors"]
    verdict = _verdict_sentence(answer, conclusion, target)
    return answer | {"verdict": verdict[0].upper() + verdict[1:] if model == UNNAMED else verdict}


def _evidence(groups: list[CheckedCalls]) -> list[Evidence]:
    """Return the worst verdict of each variation."""
    evidence = []
    described = [group for group in groups if group.call.variation]
    for same in group_by(described, lambda group: group.call.variation and group.call.variation.id).values():
        lines: Counter[str] = Counter()
        for group in same:
            lines[group.call.place] += group.calls
        assert same[0].call.variation is not None
        variation = replace(same[0].call.variation, calls=lines.total(), modules=dict(lines))
        worst = max((group.result for group in same if group.result), key=severity, default=None)
        evidence.append(check_report.evidence_for(variation, None, worst))
    return evidence


def _culprit_fields(conclusion: Conclusion) -> dict[str, Any] | None:
    if (culprit := conclusion.culprit) is None:
        return None
    fields = {"kind": culprit.kind, **culprit.call.summary(), "message": culprit.message}
    callers = [{"file": file, "line": line} for file, line in culprit.call.callers]
    return culprit.details | fields | {"callers": callers, "id": conclusion.saved_id}


def _unchecked_rows(groups: list[CheckedCalls]) -> list[dict[str, Any]]:
    counted: dict[str, tuple[Counter[str], Counter[str]]] = defaultdict(lambda: (Counter(), Counter()))
    for group in groups:
        if group.unchecked:
            ops, lines = counted[group.unchecked]
            ops[group.call.op] += group.calls
            lines[group.call.place] += group.calls
    return [
        {"why": why, "calls": ops.total(), "ops": dict(ops.most_common()), "lines": dict(lines.most_common())}
        for why, (ops, lines) in counted.items()
    ]


def _why_partial(conclusion: Conclusion, *, is_sampled: bool) -> str | None:
    if call := conclusion.budget_spent_at:
        rest = "only sampled, on generated values" if is_sampled else "not checked"
        return (
            f"the simulator's budget ran out at {call.op} at {call.place}. The calls from there on were {rest}; "
            "--all checks them all"
        )
    return conclusion.stopped and first_line(conclusion.stopped).rstrip(".")


def _verdict_sentence(answer: dict[str, Any], conclusion: Conclusion, target: str) -> str:
    model, checked = answer["model"], sum(answer["checked"].values())
    if culprit := conclusion.culprit:
        result = conclusion.finding and conclusion.finding.result
        verb = "blocked" if result and result.outcome in FAILING - {"wrong"} else "spoiled"
        verb = f"predicted to be {verb}" if target == "model" else verb
        return f"{model} is {verb} by {culprit.call.op} at {culprit.call.place} ({culprit.kind})."
    if answer["partial"]:
        return f"{model} could not be checked whole: {answer['partial']}."
    if answer["blockers"]:
        ops = truncated_list(dict.fromkeys(op for row in answer["blockers"] for op in row["ops"]), _MAX_ROWS)
        return f"{model} has no culprit on its own tensors, but on generated values it is blocked by {ops}."
    if not answer["values_checked"]:
        return f"None of the values of {model} were checked."
    if extent := answer["agrees_up_to"]:
        return f"{model} agrees with its torch reference up to {extent['op']} at {extent['place']}; {extent['then']}."
    are_right = "are predicted to be right" if target == "model" else "gave right values"
    if unchecked := sum(row["calls"] for row in answer["unchecked"]):
        total = count(checked + unchecked, "call")
        return f"No culprit was found in {model}, but only {checked:,} of its {total} could be checked."
    calls = f"its {count(checked, 'call')} {are_right} on the program's own tensors"
    if imprecise := answer["checked"].get("imprecise"):
        calls += f" ({imprecise:,} only imprecisely)"
    if not answer["has_reference"]:
        return f"No culprit was found in {model}: {calls}, but porting mistakes were not checked."
    return f"Nothing blocks {model}: {calls}."


def is_complete(answer: dict[str, Any]) -> bool:
    """Return whether every call was judged, and a reference, if there is one, was compared to the end."""
    return answer["values_checked"] and not any(
        answer[key] for key in ("partial", "unchecked", "agrees_up_to")
    )


def write_live_answer(
    out: Document, answer: dict[str, Any], conclusion: Conclusion, folder: Path | None = None
) -> None:
    """Write the answer for people to read, the culprit first. `folder` holds the stored run, if there is one."""
    if conclusion.culprit or answer["blockers"]:
        out.line(answer["verdict"], "bold bad")
    else:
        out.line(answer["verdict"], "bold" if is_complete(answer) else "bold warn")
    if culprit := conclusion.culprit:
        call = culprit.call
        if source := linecache.getline(call.file, call.line).strip():
            out.item(f"{call.line}: {source}", "bold")
        out.item(first_line(culprit.message, _MAX_MESSAGE))
        if callers := [replace(call, file=file, line=line).place for file, line in call.callers]:
            out.item(f"called from {', '.join(callers)}", "dim")
    out.gap()
    # After any other culprit, the comparison only shows its damage.
    if culprit is None or culprit.kind == "diverges":
        if not (conclusion.comparison.lines or answer["has_reference"]):
            out.line(_NO_REFERENCE)
        for line in conclusion.comparison.lines:
            (out.item if line.startswith(" ") else out.line)(line.strip())
    out.gap()
    _write_coverage(out, answer, conclusion)
    if folder is None:
        return
    out.line(f"The error along the program: {folder / PAGE_FILE}", "dim")
    if commands := next_commands(conclusion, folder):
        out.gap()
        out.line("The culprit is saved with its tensors and its context. Continue with:")
        for command in commands.values():
            out.command(command)


def next_commands(conclusion: Conclusion, folder: Path) -> dict[str, str]:
    """Return the commands that continue from a saved culprit that fails, by their label."""
    result = conclusion.finding and conclusion.finding.result
    if not (conclusion.saved_id and result and result.outcome in FAILING):
        return {}
    return {
        "Triage": shlex.join(["opvary", "triage", str(folder)]),
        "Repro": shlex.join(["opvary", "repro", str(folder), conclusion.saved_id]),
    }


def _write_coverage(out: Document, answer: dict[str, Any], conclusion: Conclusion) -> None:
    if checked := answer["checked"]:
        outcomes = ", ".join(f"{calls:,} {outcome}" for outcome, calls in checked.items())
        out.line(f"Checked {count(sum(checked.values()), 'call')} in place: {outcomes}.")
    if answer["partial"] and (extent := answer["agrees_up_to"]) and not conclusion.culprit:
        out.line(f"It agrees with its torch reference up to {extent['op']} at {extent['place']}.")
    if answer["partial"] and conclusion.culprit:
        out.line(f"Only part of it was checked: {answer['partial']}.", "warn")
    for row in out.first(answer["unchecked"], _MAX_ROWS, " reasons, which --json lists"):
        where = f"{truncated_list(row['ops'], 2)} at {truncated_list(row['lines'], 2)}"
        out.item(f"Unchecked, {count(row['calls'], 'call')}: {row['why']} ({where})", "warn")
    if any(row["why"] == NOT_RERUN for row in answer["unchecked"]) and conclusion.has_kept_cache:
        out.item(
            "Rerunning them would change the program cache. Use `opvary check -- COMMAND`, or keep_program_cache=False."
        )
    imprecise = [group for group in conclusion.groups if group.result and group.result.outcome == "imprecise"]
    by_advice = group_by(imprecise, lambda group: (group.call.op, group.result and advice(group.result)))
    for (op, text), groups in out.first(list(by_advice.items()), _MAX_ROWS, ", which --json lists"):
        places = truncated_list(dict.fromkeys(group.call.place for group in groups), 2)
        out.item(f"Imprecise: {op} at {places}; {text}")
    for row in out.first(answer["hazards"], _MAX_ROWS, " hazards, which --json lists"):
        out.item(f"Hazard, not triggered here: {check_report.hazard_text(row)}")
    if sample := answer["sample"]:
        out.line(f"Alone, on generated values: {check_report.counts_text(sample)}.")
        for row in out.first(sample["blockers"], _MAX_ROWS, " causes, which --json lists"):
            out.item(
                f"{row['op']} at {truncated_list(row['modules'], 2)}: {row['outcome']}: {row['message']}",
                "bad",
            )
