"""Making a suspect call again on copies of its inputs, to tell imprecise, wrong and context-dependent apart."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeVar

import torch

from opvary.capture.ttnn_calls.preludes import prelude_for
from opvary.data.reason import Reason, make_reason
from opvary.data.result import FAILING, RIGHT, Result
from opvary.data.tensor import FLOAT_DTYPES, TILE, from_number
from opvary.data.variation import EarlierCall, Variation, named_tensors, with_operands
from opvary.errors import UserError
from opvary.ops.cost import cost
from opvary.programs.live.judging import OnDevice, judge_call, ordered_tensors, run_on_copies
from opvary.programs.live.log import SuspectCall
from opvary.programs.live.trace import Culprit, LiveCall
from opvary.runner.device import DeviceLost, WorkerDevice
from opvary.runner.limits import default_timeout
from opvary.runner.options import RunOptions
from opvary.runner.preparation import Unrunnable
from opvary.runner.protocol import Job, Reply
from opvary.runner.trial import Execute, Trial, with_fix

_Item = TypeVar("_Item")
_SAME_ERROR = 2  # a moderate error within this factor of that on copies has the same cause


class Rerunner:
    """Runs calls on copies, in a worker that starts on first use. Without a worker, every rerun is `not_run`."""

    sees_program_cache = False  # a rerun may be given a program that the user's program cached

    def __init__(self, options: RunOptions, worker: WorkerDevice | None) -> None:
        self.options, self._worker = options, worker

    def run(self, variation: Variation, tensors: Sequence[torch.Tensor]) -> Trial:
        """Make a call on fresh uploads of these tensors, and judge it."""
        execute, replies = self.executor(variation), []

        def execute_and_keep(job: Job) -> Reply:
            replies.append(execute(job))
            return replies[-1]

        try:
            trial = run_on_copies(variation, tensors, execute_and_keep, self.options)
            if trial.result.outcome == "wrong" and any(reply.failure == "not_run" for reply in replies):
                # Settings that could not be tried have not failed.
                return judge_call(variation, tensors, replies[0], options=self.options)
            return trial
        except Unrunnable as error:
            return Trial(Result.of(variation, self.options.target, error.outcome, reasons=[error.reason]))

    def executor(self, variation: Variation) -> Execute:
        timeout = self.options.case_timeout or default_timeout(self.options.target, cost(variation))

        def execute(job: Job) -> Reply:
            try:
                if self._worker is None:
                    raise DeviceLost("nothing was rerun")
                return self._worker.execute(job, variation.id, timeout)
            except (DeviceLost, UserError) as error:
                self._worker = None
                return Reply("not_run", (make_reason("device_lost", text=str(error)),))

        return execute

    def clear_cache(self) -> bool:
        """Drop the programs that the user's program cached, and return whether reruns had any to see."""
        return False


class RerunnerOnDevice(Rerunner):
    """Runs calls on copies on a device of this process that nothing else will use. No worker can open its card."""

    def __init__(self, options: RunOptions, ttnn: Any, get_device: Callable[[], Any]) -> None:
        super().__init__(options, None)
        self._ttnn, self._get_device = ttnn, get_device

    @cached_property
    def _execute(self) -> OnDevice:
        return OnDevice(self._ttnn, self._get_device())

    def executor(self, variation: Variation) -> Execute:
        def execute(job: Job) -> Reply:
            if job.prelude:  # only a culprit is given one
                self.clear_cache()
            for earlier in job.prelude:
                self._execute(earlier)
            return self._execute(job)

        return execute

    def clear_cache(self) -> bool:
        self._execute.device.clear_program_cache()
        return True


class RerunnerWithCachedPrograms(RerunnerOnDevice):
    """Runs calls on copies on a device that the program goes on using, and leaves its program cache as it is.

    ttnn cannot bypass the cache without clearing it, so a rerun that needs a new program is `not_run`.
    """

    sees_program_cache = True

    def executor(self, variation: Variation) -> Execute:
        def execute(job: Job) -> Reply:
            self._execute.device.set_program_cache_misses_allowed(False)
            try:
                reply = None if job.prelude else self._execute(job)
            finally:
                self._execute.device.set_program_cache_misses_allowed(True)
            if reply is None or reply.failure:
                return Reply("not_run", (make_reason("said", text="it would change the program cache"),))
            return reply

        return execute

    def clear_cache(self) -> bool:
        return False


@dataclass(frozen=True)
class Finding:
    """What a call's reruns showed."""

    result: Result | None  # None if the call could not be rerun, and low settings may explain its error
    culprit: Culprit | None = None
    variation: Variation | None = None  # the call with the context that it fails in


def stored_inputs(call: LiveCall) -> list[torch.Tensor] | None:
    """Return a call's inputs in argument order, or None if they were not all kept."""
    values = {tensor.name: tensor.values.load() for tensor in call.inputs if tensor.values}
    if call.variation is None or len(values) < len(call.inputs):
        return None
    return ordered_tensors(call.variation, values)


def examine(suspect: SuspectCall, rerunner: Rerunner, find_call: Callable[[int], LiveCall | None]) -> Finding:
    """Decide what a call is that did not pass in the program. `find_call` gives a call by its index."""
    ended, call = suspect.ended, suspect.ended.call
    live, variation, tensors = ended.result, call.variation, stored_inputs(call)
    assert live is not None
    if variation is None or tensors is None:
        return Finding(live, Culprit("wrong", call, live.message))
    if live.outcome == "imprecise":
        return Finding(_with_advice(suspect, tensors, rerunner))

    clean = rerunner.run(variation, tensors).result
    if clean.outcome in FAILING and rerunner.clear_cache():
        clean = rerunner.run(variation, tensors).result
    live = live.changed(reasons=[reason for reason in live.reasons if reason.kind != "settings_untried"])
    if clean.outcome in RIGHT:
        if ended.is_moderate and _has_like_error(live, clean):
            return Finding(
                live.changed(outcome="imprecise", reasons=clean.reasons or live.reasons, mend=clean.mend)
            )
        return _find_context(suspect, live, clean, tensors, rerunner, find_call)
    if _is_undecided(clean):
        if ended.is_moderate and _has_like_error(live, clean):
            return Finding(None)
        return _find_context(suspect, live, clean, tensors, rerunner, find_call)
    if clean.outcome == "sim_limit" and live.outcome == "crash":
        return Finding(clean)
    if ended.is_moderate and clean.outcome != "wrong":
        return Finding(None)
    result = clean if clean.outcome == live.outcome == "crash" else live
    message = _with_outcome(result)
    if rerunner.sees_program_cache and suspect.history:
        message += (
            "; an earlier call's cached program may be the cause, which `opvary check -- COMMAND` tests"
        )
        variation = replace(variation, prelude=prelude_for(variation, suspect.history))
    return Finding(result, Culprit("wrong", call, message), variation)


def _is_undecided(rerun: Result) -> bool:
    """Return whether a rerun has a moderate error, and could not be made at higher settings."""
    return rerun.outcome == "wrong" and rerun.has("settings_untried")


def _with_outcome(result: Result) -> str:
    openings = {"rejected": "ttnn refuses it: ", "out_of_memory": "it runs out of memory: "}
    openings |= {"crash": "it crashes: ", "hang": "it hangs: "}
    return openings.get(result.outcome, "") + result.message


def failure_of(call: LiveCall, result: Result) -> Finding:
    """Return the finding for a call that failed, without a rerun."""
    return Finding(result, Culprit("wrong", call, _with_outcome(result)), call.variation)


def _has_like_error(first: Result, second: Result) -> bool:
    """Return whether the first result is no worse than the second, overall and in its worst element."""
    if first.output_digest and first.output_digest == second.output_digest:
        return True
    pairs = (first.rel_l2, second.rel_l2), (first.worst.get("error"), second.worst.get("error"))
    return all(
        isinstance(one, float) and isinstance(other, float) and one <= _SAME_ERROR * other
        for one, other in pairs
    )


def _with_advice(suspect: SuspectCall, tensors: list[torch.Tensor], rerunner: Rerunner) -> Result:
    """Add the settings that it passes with to a call whose error the hardware's rounding explains."""
    ended, variation = suspect.ended, suspect.ended.call.variation
    assert variation is not None and ended.result is not None
    outputs = [tensor.values.load() for tensor in ended.call.outputs if tensor.values]
    with suppress(Unrunnable):
        observation = Reply(outputs=outputs, placements=list(ended.placements))
        trial = judge_call(variation, tensors, observation, options=rerunner.options)
        if trial.result.outcome == "imprecise":
            advised = with_fix(trial, [trial], rerunner.executor(variation)).result
            if advised.mend:
                return advised
    return ended.result


def _find_context(
    suspect: SuspectCall,
    live: Result,
    clean: Result,
    tensors: list[torch.Tensor],
    rerunner: Rerunner,
    find_call: Callable[[int], LiveCall | None],
) -> Finding:
    """Find the padding or the earlier calls with which a call that is right on copies fails there too."""
    call = suspect.ended.call
    assert call.variation is not None
    for variation, reason, cause in _contexts(suspect):
        again = rerunner.run(variation, tensors).result
        is_no_worse = _is_undecided(again) and _has_like_error(again, clean)
        if again.outcome in ("wrong", "crash", "hang", "rejected") and not is_no_worse:
            result = live.changed(reasons=[reason, *live.reasons])
            message, details = f"{reason}", {}
            if earlier := find_call(cause) if cause is not None else None:
                message += f", which {earlier.op} at {earlier.place} left there"
                details["cause"] = earlier.summary()
            return Finding(
                result, Culprit("context", call, f"{message}: {_errors(live, clean)}", details), variation
            )
    message = (
        "right on fresh copies of its inputs; no padding or earlier call of this op reproduces the failure"
    )
    variation = replace(call.variation, prelude=prelude_for(call.variation, suspect.history))
    return Finding(live, Culprit("context", call, f"{message}: {_errors(live, clean)}"), variation)


def _errors(live: Result, clean: Result) -> str:
    if live.rel_l2 is None or clean.rel_l2 is None or live.rel_l2 <= _SAME_ERROR * clean.rel_l2:
        return _with_outcome(live)
    return f"relative L2 error {live.rel_l2:.2g} here, and {clean.rel_l2:.2g} on copies"


def _contexts(suspect: SuspectCall) -> Iterator[tuple[Variation, Reason, int | None]]:
    """Yield the call in each part of its context, likeliest first, with the reason and the call behind it."""
    call, variation = suspect.ended.call, suspect.ended.call.variation
    assert variation is not None
    dirty = [tensor for tensor in call.inputs if tensor.padding is not None]
    dirty.sort(key=lambda tensor: -math.inf if math.isnan(tensor.padding or 0) else -abs(tensor.padding or 0))
    for tensors in _each_and_then_all(dirty):
        padded = _with_padding(variation, {tensor.name: tensor.padding or 0 for tensor in tensors})
        names = " and ".join(tensor.name for tensor in tensors)
        yield (
            padded,
            make_reason("dirty_padding", name=names, value=f"{tensors[0].padding:.4g}"),
            tensors[0].padded_by,
        )

    others = [earlier for earlier in suspect.history if earlier.id != variation.id]
    if len(others) < len(suspect.history):
        reason = make_reason("repeated_call", calls="the same call")
        yield replace(variation, prelude=(EarlierCall(),)), reason, None
    prelude = tuple(replace(earlier, observed=False) for earlier in prelude_for(variation, others))
    for calls in _each_and_then_all(prelude):
        described = str(calls[0]) if len(calls) == 1 else f"{len(calls)} earlier calls of this op"
        yield replace(variation, prelude=calls), make_reason("earlier_call", call=described), None


def _each_and_then_all(items: Sequence[_Item]) -> Iterator[tuple[_Item, ...]]:
    yield from ((item,) for item in items)
    if len(items) > 1:
        yield tuple(items)


def _with_padding(variation: Variation, values: dict[str, float]) -> Variation:
    specs = named_tensors(variation.args)
    padded = {name: replace(specs[name], padding=from_number(value)) for name, value in values.items()}
    return replace(variation, args=with_operands(variation.args, padded))


def find_hazard(call: LiveCall, rerunner: Rerunner) -> Result | None:
    """Return the failure of a call that was right in the program, if inf in its padding makes it wrong."""
    variation, tensors = call.variation, stored_inputs(call)
    if variation is None or tensors is None:
        return None
    names = [
        name
        for name, spec in named_tensors(variation.args).items()
        if spec.layout == "tile" and spec.dtype in FLOAT_DTYPES and spec.memory != "host"
        if any(size % TILE for size in spec.shape[-2:])
    ]
    if not names:
        return None
    trigger = _with_padding(variation, dict.fromkeys(names, math.inf))
    result = rerunner.run(trigger, tensors).result
    if result.outcome != "wrong" or _is_undecided(result):
        return None
    reasons = [make_reason("dirty_padding", name=" and ".join(names), value="inf"), *result.reasons]
    return Result.of(variation, result.target, "wrong", reasons=reasons, trigger=trigger.to_json())
