"""A diff for people, in a terminal or in Markdown, and for programs, as JSON."""

from typing import Any

from opvary.data.failures import summarize_result
from opvary.data.messages import UNDEFINED, pcc_text
from opvary.data.result import Result
from opvary.data.series import kernel_changes
from opvary.data.store import Run
from opvary.reports import formatting
from opvary.reports.diff import PAGE, STANDING, TITLES, Change, ChangeGroup, Diff, common_clock, models_of
from opvary.reports.formatting import error_text, gain_text
from opvary.reports.layout import Document
from opvary.reports.score import total_score
from opvary.words import count, size_text, truncated_list

STYLES = {
    **dict.fromkeys(("regressions", STANDING), "bad"),
    **dict.fromkeys(("new_probes", "drift", "slowdowns", "more_l1"), "warn"),
    **dict.fromkeys(("fixes", "improved"), "good"),
}
_MAX_GROUPS = 15
_MAX_CASES = 3
_MAX_MODELS = 8
_MAX_PCC_ROWS = 40
_PHASE_NAMES = {
    "compile": "compilation",
    "reference": "reference",
    "host": "warm execution, host time",
    "device": "device time",
}


def run_name(run: Run) -> str:
    """Return a run's folder name, target and date."""
    target = "imported page" if run.info.target == PAGE else formatting.target_text(run.info)
    return ", ".join(
        filter(None, (run.path.resolve().name if run.path else "", target, formatting.date_text(run.info)))
    )


def headline(diff: Diff) -> str:
    """Return one line with the number of changes of each kind."""
    compared = f"{count(len(diff.pairs), 'variation')} compared"
    counts = [f"{TITLES[kind]}: {len(changes):,}" for kind, changes in diff.lists().items()]
    return ". ".join([*([] if diff else ["No differences"]), *counts, compared]) + "."


def cautions(diff: Diff) -> list[str]:
    """Return the caveats of both runs, marking those that apply to only one."""
    old, new = formatting.caveats(diff.old), formatting.caveats(diff.new)
    lines = [line if line in new else f"Old: {line}" for line in old]
    lines += [f"New: {line}" for line in new if line not in old]
    if diff.against_page:
        lines.append("The page's metrics come from other inputs, and its Done is judged by PCC alone.")
    return lines


def changed_metrics_text(change: Change, kind: str) -> str:
    """Format the metrics that changed, as in `gain 1.0000 → 1.0050`."""
    old, new = change.old, change.new
    if old is None or new is None:
        return ""
    if kind == "slowdowns":
        clock = common_clock(old, new)
        before, after = (result.timing_by_clock[clock] * 1000 for result in (old, new))
        return f"{clock} time {before:.4g} ms → {after:.4g} ms"
    if kind == "more_l1":
        return f"peak L1 per core {size_text(old.peak_l1 or 0)} → {size_text(new.peak_l1 or 0)}"
    metrics = (
        ("PCC", pcc_text(old.pcc), pcc_text(new.pcc)),
        ("gain", gain_text(old.gain), gain_text(new.gain)),
        ("relative L2", error_text(old.rel_l2), error_text(new.rel_l2)),
    )
    moved = [row for row in metrics if row[1] != row[2] and UNDEFINED not in row]
    return ", ".join(f"{name} {before} → {after}" for name, before, after in moved)


def write_diff(out: Document, diff: Diff, *, everything: bool = False) -> None:
    out.heading(f"From {run_name(diff.old)} to {run_name(diff.new)}", 1)
    if diff.new.info.target != PAGE:
        out.line(f"Now {total_score(diff.new.results).answer(diff.new.info.target)}.", "bold")
    out.line(headline(diff), "bad" if diff.changes["regressions"] else "bold")
    for line in cautions(diff):
        out.line(line, "warn")
    if lines := diff.what_differs():
        out.heading("What differs")
        for line in lines:
            out.item(line)
    for kind, changes in diff.lists().items():
        out.heading(f"{TITLES[kind]}: {len(changes):,}", style=STYLES.get(kind, ""))
        if models := models_of(changes):
            out.line(f"Models: {truncated_list(models, len(models) if everything else _MAX_MODELS)}")
        for group in out.first(
            diff.groups(kind), None if everything else _MAX_GROUPS, " groups; --all lists them"
        ):
            _write_group(out, group, kind, everything)
    if diff.against_page:
        _write_pcc_table(out, diff, everything)
    if (seconds := diff.seconds()) and (diff or diff.new.info.target == "card"):
        out.heading("Time of the cases in both")
        rows = [[_PHASE_NAMES[phase], f"{old:.3f}", f"{new:.3f}"] for phase, (old, new) in seconds.items()]
        out.table(["Seconds", "Old", "New"], rows)


def _write_group(out: Document, group: ChangeGroup, kind: str, everything: bool) -> None:
    cause = f": {group.cause}" if group.cause else ""
    out.item(f"{group.op}, {count(len(group.changes), 'case')}, {group.transition}{cause}", "bold")
    for change in out.first(group.changes, None if everything else _MAX_CASES, "", depth=1):
        case = change.case
        notes = (
            changed_metrics_text(change, kind),
            f"retry: {case.retry}" if change.new and case.retry else "",
            f"known: {case.known}" if change.new and case.known else "",
        )
        out.item(
            "; ".join([f"{case.id} {formatting.shapes_text(case)}".strip(), *filter(None, notes)]), depth=1
        )


def _with_both_pccs(diff: Diff) -> list[tuple[Result, Result]]:
    return [(old, new) for old, new in diff.pairs if old.pcc is not None and new.pcc is not None]


def _write_pcc_table(out: Document, diff: Diff, everything: bool) -> None:
    """Write a table that compares a run's PCCs with those of an imported page."""
    pairs = sorted(_with_both_pccs(diff), key=lambda pair: -abs((pair[0].pcc or 0) - (pair[1].pcc or 0)))
    shown = pairs if everything else pairs[:_MAX_PCC_ROWS]
    if shown:
        out.heading(f"PCC side by side: {len(shown):,} of {len(pairs):,}, the furthest apart first")
        sides = [{"model": "predicted"}.get(run.info.target, run.info.target) for run in (diff.old, diff.new)]
        rows = [[new.id, pcc_text(old.pcc), pcc_text(new.pcc)] for old, new in shown]
        out.table(["Variation", *sides], rows)


def diff_json(diff: Diff) -> dict[str, Any]:
    """Return the diff as JSON. Only changed cases are in top-level lists, so an empty diff has empty lists."""
    about: dict[str, Any] = {
        "old": _run_json(diff.old),
        "new": _run_json(diff.new),
        "compared": len(diff.pairs),
        "cautions": cautions(diff),
        "kernel_files": kernel_changes(diff.old.info, diff.new.info),
        STANDING: [change_json(change) for change in diff.standing],
        "seconds": {phase: {"old": old, "new": new} for phase, (old, new) in diff.seconds().items()},
    }
    if diff.against_page:
        about["pcc"] = [{"id": new.id, "old": old.pcc, "new": new.pcc} for old, new in _with_both_pccs(diff)]
    return {
        "format": 1,
        **{kind: [change_json(change) for change in changes] for kind, changes in diff.changes.items()},
        "differences": {name: {"old": old, "new": new} for name, (old, new) in diff.differences().items()},
        "about": about,
    }


def change_json(change: Change) -> dict[str, Any]:
    case = change.case
    sides = {"old": _result_json(change.old), "new": _result_json(change.new)}
    cause = {
        "signature": change.signature,
        "cause": change.signature or "",
        "gist": summarize_result(change.failure) if change.failure else "",
    }
    return {"id": case.id, "op": case.op, "models": case.models, **cause, **sides}


def _result_json(result: Result | None) -> dict[str, Any] | None:
    fields = (
        "outcome",
        "pcc",
        "gain",
        "rel_l2",
        "message",
        "timing",
        "device_clock",
        "peak_l1",
        "retry",
        "known",
        "probe",
    )
    return {name: getattr(result, name) for name in fields} if result else None


def _run_json(run: Run) -> dict[str, Any]:
    facts = {name: getattr(run.info, name) for name in ("target", "chip", "started", "finished")}
    score = total_score(run.results)
    counts = {name: getattr(score, name) for name in ("variations", "right", "imprecise", "failing")}
    return {"path": str(run.path) if run.path else None, **facts, **counts}
