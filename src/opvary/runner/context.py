"""Running a call with and without its context, to learn whether the context is why it fails."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from opvary.data.reason import Reason, make_reason
from opvary.data.variation import named_tensors, with_operands
from opvary.runner.device import WorkerDevice
from opvary.runner.options import RunOptions
from opvary.runner.preparation import PreparedCase
from opvary.runner.protocol import Job, KernelInfo, Reply
from opvary.runner.trial import PendingTrial, Trial
from opvary.verdict import Verdict
from opvary.verdict.context import (
    SUSPECT_OUTCOMES,
    Cause,
    can_be_blamed,
    causes_in,
    context_outcome,
    is_spoiled,
    trigger_reason,
)

_TENSOR_FIELDS = {"padding": "padding", "aliasing": "same_as"}


@dataclass(frozen=True)
class CaseDevice:
    """A device, as one case uses it."""

    device: WorkerDevice
    options: RunOptions
    kernel: KernelInfo
    case: str
    timeout: float

    def submit(self, job: Job) -> None:
        self.device.submit(job, self.case, self.timeout)

    def execute(self, job: Job) -> Reply:
        return self.device.execute(job, self.case, self.timeout)

    def run(self, pending: PendingTrial, job: Job) -> Trial:
        """Judge `job`, which must have the values of `pending`, on kernels that hold no state."""
        job = replace(job, fresh_kernels=True)
        return replace(pending, prepared=replace(pending.prepared, job=job)).finish(
            self.execute(job), self.execute
        )

    def start_clean_worker(self) -> None:
        if not self.options.in_process:  # where a test may hold the device
            self.device.renew()


def verdict_of(trial: Trial) -> Verdict:
    """Return the trial's verdict, which is its bare outcome if no values were compared."""
    return trial.verdict or Verdict(trial.result.outcome)


def without(job: Job, *causes: Cause) -> Job:
    """Return the job without these kinds of context. Its values stay the same."""
    if "prelude" in causes:
        job = replace(job, prelude=(), reuses_buffers=False)
    fields: dict[str, Any] = dict.fromkeys(
        _TENSOR_FIELDS[cause] for cause in causes if cause in _TENSOR_FIELDS
    )

    def cleaned(specs: dict[str, Any]) -> dict[str, Any]:
        tensors = named_tensors(specs)
        return with_operands(specs, {name: replace(tensor, **fields) for name, tensor in tensors.items()})

    operands = replace(job.operands, specs=cleaned(job.operands.specs), given=cleaned(job.operands.given))
    return replace(job, operands=operands)


def explained(device: CaseDevice, failed: Trial, *, renews_worker: bool = False) -> Trial:
    """Return the trial with its trigger as the first reason, if it fails only in its variation's own context.

    With `renews_worker`, a call that is wrong alone too gets another try on a clean worker, in case the kernel
    keeps state where a copy of it does not escape that.
    """
    prepared, outcome = failed.prepared, failed.result.outcome
    if (
        outcome not in SUSPECT_OUTCOMES
        or prepared is None
        or failed.call is None
        or not failed.call.reference
    ):
        return failed
    variation, job = prepared.variation, prepared.job
    causes = [cause for cause in causes_in(variation) if cause != "prelude" or job.prelude]
    if not causes:
        return failed
    pending = PendingTrial(prepared, failed.call, device.options)

    def is_right(changed: Job) -> bool:
        return is_spoiled(verdict_of(failed), verdict_of(device.run(pending, changed)))

    if not is_right(without(job, *causes)):
        if not renews_worker:
            return failed
        device.start_clean_worker()
        if not is_right(without(job, *causes)):
            return failed
    cause = next((cause for cause in causes[:-1] if is_right(without(job, cause))), causes[-1])
    if not can_be_blamed(cause, outcome):
        return failed
    reasons = [trigger_reason(variation, cause, failed.result.reasons)]
    if cause == "prelude" and device.options.target != "model":  # which has no program cache
        reasons.append(
            make_reason("cache_cleared" if is_right(replace(job, clears_cache=True)) else "cache_not_cause")
        )
    result = failed.result.changed(
        outcome=context_outcome(outcome), reasons=[*reasons, *failed.result.reasons]
    )
    return replace(failed, result=result)


class Pruned(NamedTuple):
    prepared: PreparedCase
    reason: Reason


def without_failing_earlier_call(device: CaseDevice, prepared: PreparedCase, trial: Trial) -> Pruned | None:
    """If the trial failed because a call of its prelude did, return the case without that call."""
    job, failure = prepared.job, trial.reply.failure
    if not (job.prelude and failure) or device.execute(without(job, "prelude")).failure == failure:
        return None
    prelude = [replace(earlier, shares={}, fresh_kernels=True) for earlier in job.prelude]
    for index, earlier in enumerate(prelude):
        if outcome := device.execute(replace(earlier, prelude=tuple(prelude[:index]))).failure:
            rest = job.prelude[:index] + job.prelude[index + 1 :]
            reason = make_reason("prelude_failed", op=earlier.op, outcome=outcome)
            return Pruned(replace(prepared, job=replace(job, prelude=rest)), reason)
    if failure not in SUSPECT_OUTCOMES:  # the earlier calls' tensors leave no room for this one's
        reason = make_reason("prelude_failed", op=prelude[-1].op, outcome=failure)
        return Pruned(replace(prepared, job=without(job, "prelude")), reason)
    return None
