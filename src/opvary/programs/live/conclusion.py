"""From a program's logs to its culprit: rerun the suspects, compare with the reference, and store the run."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from opvary.data.reason import make_reason
from opvary.data.result import Result
from opvary.data.store import RunWriter
from opvary.data.variation import Variation
from opvary.programs.impact.run_folder import ResultLog
from opvary.programs.impact.substitution import DeviceCall
from opvary.programs.live.log import CallEnded, CallGroup, CallStarted, ProcessLog, SuspectCall
from opvary.programs.live.matching import compare
from opvary.programs.live.suspects import (
    Finding,
    Rerunner,
    examine,
    failure_of,
    find_hazard,
    stored_inputs,
)
from opvary.programs.live.threads import sparing_threads
from opvary.programs.live.trace import Comparison, Culprit, LiveCall, Trace
from opvary.reports.write import write_reports
from opvary.runner.options import RunOptions
from opvary.runner.provenance import describe_run

NOT_RERUN = "over budget at these settings, and not rerun at higher ones"


@dataclass(frozen=True)
class Ending:
    """How a program ended."""

    stopped: str | None = None  # why it may not have made all its calls
    is_interrupted: bool = False
    has_hung: bool = False


@dataclass(frozen=True)
class CheckedCalls:
    """Calls of one variation from one line, with their final verdict."""

    call: LiveCall  # the worst of them
    calls: int
    result: Result | None
    unchecked: str | None = None


@dataclass
class Conclusion:
    """All that a live check found."""

    trace: Trace | None = None  # of the process with the culprit, or else of the first with a reference
    comparison: Comparison = field(default_factory=Comparison)
    finding: Finding | None = None  # the culprit's
    groups: list[CheckedCalls] = field(default_factory=list)
    hazards: list[tuple[LiveCall, Result]] = field(default_factory=list)
    stopped: str | None = None
    budget_spent_at: LiveCall | None = None
    is_interrupted: bool = False
    has_kept_cache: bool = False  # no rerun was made that needs a new program
    saved_id: str | None = None  # of the culprit, in the stored run

    @property
    def culprit(self) -> Culprit | None:
        return self.finding.culprit if self.finding else None


def conclude(logs: Sequence[ProcessLog], ending: Ending, rerunner: Rerunner) -> Conclusion:
    """Decide what the logs of a program's processes show. The first process with a culprit gives it."""
    total = Conclusion(stopped=ending.stopped, is_interrupted=ending.is_interrupted)
    total.has_kept_cache = rerunner.sees_program_cache
    for log in logs:
        if not (log.calls or log.running or log.budget_spent_at):
            continue
        with sparing_threads(rerunner.options.target):
            part = _conclude_process(log, ending, rerunner)
        total.groups += part.groups
        total.hazards += part.hazards
        total.budget_spent_at = total.budget_spent_at or part.budget_spent_at
        total.stopped = part.stopped or total.stopped
        if total.trace is None or _importance(part) > _importance(total):
            total.trace, total.comparison, total.finding = part.trace, part.comparison, part.finding
    return total


def _importance(conclusion: Conclusion) -> tuple[bool, ...]:
    """Rank the processes, for the one whose comparison the answer shows."""
    if conclusion.culprit:
        return (True,)
    return False, "agrees_up_to" in conclusion.comparison.fields, conclusion.comparison.has_reference


def _conclude_process(log: ProcessLog, ending: Ending, rerunner: Rerunner) -> Conclusion:
    conclusion = Conclusion(budget_spent_at=log.budget_spent_at)
    examined = _examine_suspects(log, rerunner)
    conclusion.groups = [_final_verdict(group, examined) for group in log.groups.values()]
    conclusion.hazards = list(_hazards(log, examined, rerunner))
    findings = [finding for finding in examined.values() if finding.culprit]
    for call, finding in _failed_calls(log, ending, rerunner):
        conclusion.groups.append(
            CheckedCalls(call, 1, finding.result, None if finding.culprit else "unfinished")
        )
        if finding.culprit:
            findings.append(finding)
        else:
            cause = finding.result.message if finding.result else ending.stopped
            conclusion.stopped = f"{cause}, during {call.op} at {call.place}"

    conclusion.trace = _final_trace(log, examined, has_finished=not ending.stopped)
    if log.reference is not None and rerunner.options.target != "dry":
        try:
            conclusion.comparison = compare(
                conclusion.trace, log.reference, None if findings else rerunner.run
            )
        except Exception as error:  # the verdicts of a long run must not be lost with it
            conclusion.stopped = (
                f"opvary failed to compare it with its reference ({type(error).__name__}: {error})"
            )
    overwrites = [culprit for culprit in log.overwrites if not _is_deliberate(culprit, conclusion.comparison)]
    for culprit in filter(None, (*overwrites, conclusion.comparison.culprit)):
        findings.append(Finding(_result_of(culprit.call, conclusion.groups), culprit, culprit.call.variation))
    # Of two findings about one call, the first is the more direct.
    conclusion.finding = min(findings, key=_position, default=None)
    if not (conclusion.finding or ending.stopped):
        conclusion.stopped = conclusion.stopped or conclusion.comparison.gap
    return conclusion


def _position(finding: Finding) -> int:
    assert finding.culprit is not None
    return finding.culprit.call.index


def _examine_suspects(log: ProcessLog, rerunner: Rerunner) -> dict[int, Finding]:
    """Rerun the suspects in order, up to the first culprit. Later ones may only suffer from its output."""
    examined = {}
    for index, suspect in sorted(log.suspects.items()):
        examined[index] = examine(suspect, rerunner, log.calls.get)
        if examined[index].culprit:
            break
    return examined


def _hazards(
    log: ProcessLog, examined: dict[int, Finding], rerunner: Rerunner
) -> Iterator[tuple[LiveCall, Result]]:
    """Try dirty padding on the calls that needed a rerun anyway, once for each op."""
    tried = set()
    for index, finding in examined.items():
        ended = log.suspects[index].ended
        if ended.is_moderate and finding.result and not finding.culprit and ended.call.op not in tried:
            tried.add(ended.call.op)
            if hazard := find_hazard(ended.call, rerunner):
                yield ended.call, hazard


def _failed_calls(log: ProcessLog, ending: Ending, rerunner: Rerunner) -> Iterator[tuple[LiveCall, Finding]]:
    """Yield the calls that ended the program. A refusal that the program survived is none of them."""
    if not ending.stopped:
        return
    for refusal in log.last_refusals.values():
        assert refusal.ended.result is not None
        call, result = refusal.ended.call, refusal.ended.result
        yield call, Finding(result) if result.outcome == "sim_limit" else failure_of(call, result)
    for started, _ in log.running.values():
        yield started.call, _examine_unfinished(log, started, ending, rerunner)


def _examine_unfinished(log: ProcessLog, started: CallStarted, ending: Ending, rerunner: Rerunner) -> Finding:
    call, target = started.call, rerunner.options.target
    variation = call.variation or Variation(call.op, {}, incomplete="it is no operation")
    if ending.has_hung:
        reason = make_reason("timeout", seconds=float(started.timeout))
        return failure_of(call, Result.of(variation, target, "hang", reasons=[reason]))
    if ending.is_interrupted:
        return Finding(None)
    # Only a worker's log tells a crash from a limit of the simulator.
    result = Result.of(variation, target, "crash", reasons=[make_reason("said", text=ending.stopped)])
    return examine(SuspectCall(CallEnded(call, result), log.history_of(call)), rerunner, log.calls.get)


def _final_verdict(group: CallGroup, examined: dict[int, Finding]) -> CheckedCalls:
    """Give a group of calls the outcome of the suspect that stands for them."""
    ended = group.worst
    checked = CheckedCalls(ended.call, group.calls, ended.result, ended.unchecked)
    if ended.call.represented_by is None or ended.result is None:
        return checked
    finding = examined.get(ended.call.represented_by)
    if finding and (rerun := finding.result):
        result = ended.result.changed(outcome=rerun.outcome, reasons=rerun.reasons, mend=rerun.mend)
        return replace(checked, result=result)
    return replace(checked, result=None, unchecked=NOT_RERUN) if ended.is_moderate else checked


def _final_trace(log: ProcessLog, examined: dict[int, Finding], *, has_finished: bool) -> Trace:
    trace = log.trace(has_finished=has_finished)
    calls = dict(trace.calls)
    for index, call in calls.items():
        if call.represented_by is None:
            continue
        finding, suspect = examined.get(call.represented_by), log.suspects.get(call.represented_by)
        if finding and (result := finding.result):
            calls[index] = replace(call, outcome=result.outcome, advice=result.mend)
        elif suspect and suspect.ended.is_moderate:
            calls[index] = replace(call, outcome=None)
    return replace(trace, calls=calls)


def _is_deliberate(culprit: Culprit, comparison: Comparison) -> bool:
    """Return whether the reference shows that the program meant to see a write through an alias."""
    if culprit.details["freed"] or comparison.culprit:
        return False
    reader = culprit.details["used_by"]["call"]
    return any(
        point["call"] == reader and point.get("matches") for point in comparison.fields.get("errors", ())
    )


def _result_of(call: LiveCall, groups: Sequence[CheckedCalls]) -> Result | None:
    variation_id = call.variation and call.variation.id
    return next((group.result for group in groups if group.result and group.result.id == variation_id), None)


def store_run(
    conclusion: Conclusion, model: str, options: RunOptions, folder: Path, keep: Collection[Path] = ()
) -> None:
    """Store the verdicts as a run, and the culprit as a variation with its context and its own tensors."""
    with RunWriter(folder, describe_run(options, "check"), keep=list(keep)) as writer:
        results = ResultLog(model, writer)
        for group in conclusion.groups:
            if group.result and group.call.variation:
                results.add(f"{group.call.place}:", group.result, group.calls)
        finding = conclusion.finding
        if finding and finding.culprit and finding.result and finding.variation:
            call = finding.culprit.call
            if (tensors := stored_inputs(call)) is not None:
                saved = results.save_failure(
                    f"{call.place}:", DeviceCall(finding.variation, tensors), finding.result
                )
                conclusion.saved_id = saved.id
        results.flush()
    write_reports(writer.run, folder)
