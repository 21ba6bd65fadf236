"""The context probes: making a call that is right alone under the conditions that a program gives it.

Calls run in sequences that share a program cache. A failure there is only a suspect. It counts once a variation
that brings its own context, the trigger, fails on a clean worker. docs/context.md explains the probes.
"""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from itertools import chain, islice, permutations

from opvary.data.reason import Reason, make_reason
from opvary.data.result import RIGHT, TYPICAL
from opvary.data.tensor import Number
from opvary.data.variation import MAX_PRELUDE, EarlierCall, Variation, named_tensors
from opvary.inputs import context as contexts
from opvary.inputs.build import on_device_dtypes
from opvary.inputs.context import PADDING_VALUES, Neighbour
from opvary.inputs.resizing import without_placement
from opvary.inputs.slots import element_count
from opvary.ops import differing_arguments
from opvary.ops.cost import cost, multiply_adds
from opvary.runner.context import CaseDevice, explained, verdict_of, without
from opvary.runner.preparation import PreparedCase, Unrunnable, prepare, with_each_probe
from opvary.runner.protocol import Job, Reply
from opvary.runner.trial import PendingTrial, Trial, as_hazard, deciding_trial, probe_name
from opvary.verdict.context import SUSPECT_OUTCOMES, Cause, causes_in, is_spoiled

PURPOSES = {
    "padding": "dirty tile padding",
    "buffers": "the same call on new and on reused buffers",
    "aliasing": "one tensor for two operands",
    "neighbours": "calls that differ in one thing",
}
_PROBE_OF_TRIGGER = {"dirty_padding": "padding", "same_tensor": "aliasing", "earlier_call": "neighbours"}

# Elements and multiply-adds. Beyond the first pair a small copy stands in for the call, if it has one. Beyond
# the second, the copy also gives up the call's shard specs and program configs.
_SMALL, _LARGE = (2**18, 2**25), (2**21, 2**28)
_SMALL_COST_ON_SIM = 4_000_000  # above that of an empty case: about 40 tiles, or a tenth of a second
_REPEATS, _REPEATS_WITH_STATE = 4, MAX_PRELUDE + 2
_HELD_CALLS = 2  # whose tensors stay allocated, outside the probe that is about buffers
_MAX_CONFIRMATIONS = 3  # clean workers for one suspect
_HANG_SECONDS, _HANG_FACTOR = (
    30,
    50,
)  # a neighbour hangs after these seconds plus this many times the case's own


@dataclass(frozen=True)
class SequenceCall:
    """One call of a sequence, with its values and its reference."""

    variation: Variation
    pending: PendingTrial
    reuses_buffers: bool = False
    added: Cause | None = None  # what a probe gave the call itself: dirty padding, or aliasing


@dataclass(frozen=True)
class Suspect:
    """A call that failed after these others."""

    earlier: Sequence[SequenceCall]
    step: SequenceCall
    trial: Trial


@dataclass(frozen=True)
class Hazard:
    """A confirmed context failure."""

    trial: Trial  # of the trigger
    probes: list[str] = field(default_factory=list)  # the probes that ran


def _work(variation: Variation) -> int:
    return cost(variation) - cost(Variation(variation.op, {}))


def _is_within(variation: Variation, limits: tuple[int, int]) -> bool:
    return element_count(variation) <= limits[0] and multiply_adds(variation) <= limits[1]


class CallSequence:
    """Calls that run one after another, with the program cache on and the last ones' tensors allocated."""

    def __init__(self, device: CaseDevice, held: int = _HELD_CALLS) -> None:
        self._device, self._held = device, held
        self.steps: list[SequenceCall] = []
        self.suspects: list[Suspect] = []

    def call(self, step: SequenceCall, *, cached_only: bool = False) -> Trial:
        """Make the call and judge it. With `cached_only`, it fails at once unless it hits the program cache."""
        job = replace(
            step.pending.prepared.job,
            follows=bool(self.steps),
            keeps=self._held,
            fresh_kernels=True,
            reuses_buffers=step.reuses_buffers,
            cached_only=cached_only,
        )
        trial = step.pending.finish(self._device.execute(job), None)
        failure = trial.reply.failure
        if cached_only and failure in ("rejected", "error"):
            return trial
        if trial.result.outcome in SUSPECT_OUTCOMES and (self.steps or step.added):
            self.suspects.append(Suspect(self.steps, step, trial))
        # After a failure the worker may be another one, or short of memory, so the sequence starts again.
        self.steps = [] if failure else [*self.steps, step]
        return trial


class ContextProbes:
    """The context probes of one case.

    The case's value probes go through `job_for` and `finish`, which gives them a context at no extra cost.
    `run` then does the rest. `small_copies` remembers what each small copy showed, since many cases share one.
    """

    def __init__(
        self, device: CaseDevice, prepared: PreparedCase, small_copies: dict[str, list[str] | Hazard]
    ) -> None:
        self._own_device, self._prepared, self._small_copies = device, prepared, small_copies
        self._device = replace(device, options=replace(device.options, repeat=1, min_pcc=None))
        self._is_off = device.options.target == "dry" or prepared.unjudged is not None
        self._case = contexts.alone(prepared.variation)
        self._paddable: list[str] = []
        if not self._is_off:
            self._paddable = contexts.paddable_operands(
                on_device_dtypes(prepared.variation, device.options.dtype)
            )
        self._untried_padding = list(PADDING_VALUES if self._paddable else ())
        self._steps: list[SequenceCall] = []
        self._suspect: Suspect | None = None
        self._keeps_state = self._hides_state = self._has_renewed = self._uses_copy = False
        self._right_alone: dict[str, bool] = {}
        self._seconds_per_call = 0.0

    # With the value probes

    def job_for(self, probed: PreparedCase) -> Job:
        """Return a value probe's job. A further probe follows the one before, and gets dirty padding."""
        job = probed.job
        if self._is_off or self._suspect:
            return job
        if not self._steps:
            return replace(job, keeps=_HELD_CALLS)
        if self._untried_padding:
            specs = contexts.with_padding(job.operands.specs, self._paddable, self._untried_padding[0])
            job = replace(job, operands=replace(job.operands, specs=specs))
        if all(call.observed for call in probed.variation.prelude):  # their programs are still in the cache
            return replace(without(job, "prelude"), keeps=_HELD_CALLS, follows=True)
        return job

    def finish(self, pending: PendingTrial, reply: Reply) -> Trial:
        """Judge the reply to `job_for`. If it fails in the context that it was given, judge the probe alone."""
        device, step = self._own_device, SequenceCall(self._case, pending)
        self._keeps_state |= reply.keeps_state
        if self._is_off or self._suspect or not self._steps:
            self._steps.append(step)
            self._seconds_per_call = max(self._seconds_per_call, reply.timing.get("device", 0))
            return pending.finish(reply, device.execute)
        if self._untried_padding:
            step = SequenceCall(self._with_padding(self._paddable, self._untried_padding.pop(0)), pending)
        earlier, self._steps = self._steps, [*self._steps, step]
        in_context = pending.finish(reply, None)
        if in_context.has_right_values:
            return in_context
        alone = device.run(pending, pending.prepared.job)
        if is_spoiled(verdict_of(in_context), verdict_of(alone)):
            self._suspect = Suspect(earlier, step, in_context)
        return alone

    # After them

    def run(self, case: Trial) -> Trial:
        """Run the remaining probes if the case is right so far, and return its trial with what they show."""
        if self._is_off or case.result.outcome not in RIGHT or not case.reference:
            return case
        started, probes = time.perf_counter(), ["prelude"] if self._prepared.job.prelude else []
        with self._noticing_hangs():
            hazard = self._find_hazard(probes) if case.reference.kind != "uninitialized" else None
        if self._has_renewed:  # the cases that follow must not inherit a neighbour's state
            self._device.start_clean_worker()
        timing = case.result.timing | {"context": time.perf_counter() - started}
        names = list(dict.fromkeys([*(case.result.probes or [TYPICAL]), *probes]))
        case = replace(case, result=case.result.changed(timing=timing, probes=names))
        if hazard:
            return self._reported(case, hazard.trial)
        if self._suspect and self._suspect.trial.result.outcome not in ("rejected", "error"):
            # The case's own call failed, and no context explains it. The retry tells why.
            failed = deciding_trial([case, self._suspect.trial])
            return replace(failed, result=failed.result.changed(probes=names))
        return case

    @contextmanager
    def _noticing_hangs(self) -> Iterator[None]:
        """Give up early on a call that hangs. ttnn hangs on some valid calls, and a neighbour may be one."""
        worker, usual = self._device.device, self._device.device.hang_timeout
        worker.hang_timeout = usual or _HANG_SECONDS + _HANG_FACTOR * self._seconds_per_call
        try:
            yield
        finally:
            worker.hang_timeout = usual

    def _find_hazard(self, probes: list[str]) -> Hazard | None:
        """Run each probe until one finds a hazard, and add their names to `probes`."""
        probes += ["padding"] if self._paddable else []
        if self._suspect and (hazard := self._confirmed(self._suspect)):
            return hazard
        if hazard := self._probe_padding():
            return hazard
        if not (self._may_remember_calls() or contexts.may_be_aliased(self._case)):
            return None
        base = self._small_enough()
        if base is None:
            return None
        self._uses_copy = base.id != self._case.id
        key = f"{base.id} {base.device.params} {self._device.options}"
        found = self._small_copies.get(key) or self._probe_sequences(base)
        if self._uses_copy:
            self._small_copies[key] = found
        probes += found.probes if isinstance(found, Hazard) else found
        return found if isinstance(found, Hazard) else None

    def _probe_padding(self) -> Hazard | None:
        """Try the padding values that no value probe had. A large case gets only the likeliest."""
        untried = self._untried_padding
        if not self._is_cheap():
            untried = [value for value in untried if value == PADDING_VALUES[0]]
        pending = self._steps[0].pending
        for value in untried:
            job = without(pending.prepared.job, "prelude")
            specs = contexts.with_padding(job.operands.specs, self._paddable, value)
            prepared = replace(
                pending.prepared, job=replace(job, operands=replace(job.operands, specs=specs))
            )
            step = SequenceCall(
                self._with_padding(self._paddable, value),
                replace(pending, prepared=prepared),
                added="padding",
            )
            if hazard := self._run_sequence([step]):
                return hazard
        return None

    def _with_padding(self, names: Sequence[str], value: Number) -> Variation:
        return replace(self._case, args=contexts.with_padding(self._case.args, names, value))

    def _may_remember_calls(self) -> bool:
        """The `model` target has no program cache, so there only a kernel or a user's op can remember a call."""
        options = self._device.options
        is_users = self._device.kernel.is_users or bool(options.definitions)
        return options.target != "model" or is_users or self._keeps_state

    def _is_cheap(self) -> bool:
        """Return whether the case itself can be run dozens of times."""
        is_slow = self._device.options.target == "sim" and _work(self._case) > _SMALL_COST_ON_SIM
        return _is_within(self._case, _SMALL) and not is_slow

    def _small_enough(self) -> Variation | None:
        """Return the case, or a small copy of it that depends on the case alone."""
        if self._is_cheap():
            return self._case
        copy = contexts.shrunken(self._case)
        if _is_within(self._case, _LARGE) and (copy is None or 2 * _work(copy) > _work(self._case)):
            return self._case
        if copy is None or not _is_within(copy, _LARGE):
            copy = contexts.shrunken(without_placement(self._case))
        return copy if copy and _is_within(copy, _LARGE) else None

    def _probe_sequences(self, base: Variation) -> list[str] | Hazard:
        """Probe buffers, aliasing and neighbours. Return a hazard, or else the names of the probes that ran."""
        aliased, hazard, ran = contexts.aliased_calls(base), None, []
        if self._may_remember_calls():
            ran.append("buffers")
            hazard = self._probe_buffers(base)
        if aliased and not hazard:
            ran.append("aliasing")
            hazard = self._probe_aliasing(base, aliased)
        if self._may_remember_calls() and not hazard:
            ran.append("neighbours")
            hazard = self._probe_neighbours(base)
        return replace(hazard, probes=ran) if hazard else ran

    def _probe_buffers(self, base: Variation) -> Hazard | None:
        """Repeat the call with new values: on new buffers, and last on the buffers of the call before."""
        count = _REPEATS_WITH_STATE if self._keeps_state else _REPEATS
        steps = [step for number in range(count) if (step := self._step(base, number))]
        steps[-1:] = [replace(step, reuses_buffers=True) for step in steps[-1:]]
        return self._run_sequence(steps, held=count)

    def _probe_aliasing(self, base: Variation, aliased: list[Variation]) -> Hazard | None:
        """Make the call with one tensor for two operands: alone, or before and after the call itself."""
        steps = [replace(step, added="aliasing") for step in map(self._step, aliased) if step]
        orders = [[step] for step in steps]
        if self._may_remember_calls() and (own := self._step(base)):
            orders = [order for step in steps for order in ([step, own], [own, step])]
        return next(filter(None, map(self._run_sequence, orders)), None)

    def _probe_neighbours(self, base: Variation) -> Hazard | None:
        """Alternate the call with each of its neighbours, and then try those that may share its programs first."""
        own = [step for number in range(2) if (step := self._step(base, number))]
        if not own or not self._is_right_alone(own[0]):
            return None
        # A neighbour that misses ttnn's program cache is not misled by it, and would have to be compiled.
        has_cache = self._device.options.target != "model"
        neighbours = [
            (each, step) for each in contexts.neighbouring_calls(base) if (step := self._step(each.variation))
        ]
        other_ops = self._steps_of_other_ops(base)
        sequence, hits = CallSequence(self._device), []
        for number, step in enumerate([*(step for _, step in neighbours), *other_ops]):
            if not sequence.steps:
                sequence.call(own[0])
            trial = sequence.call(step, cached_only=has_cache)
            self._keeps_state |= trial.reply.keeps_state
            if not trial.reply.failure:
                hits.append(step)
                sequence.call(own[number % len(own)])
        # A fault of another op is for that op's cases to show.
        suspects = [suspect for suspect in sequence.suspects if suspect.step.variation.op == base.op]
        if hazard := self._first_confirmed(suspects):
            return hazard
        orders: Iterator[list[SequenceCall]] = ([step, own[0]] for step in hits if has_cache)
        if self._keeps_state:
            orders = chain(
                ([step, own[0]] for step in other_ops), self._orders_for_kernel_state(own[0], neighbours)
            )
        return next(filter(None, map(self._run_sequence, orders)), None)

    def _steps_of_other_ops(self, base: Variation) -> list[SequenceCall]:
        """Return calls of the other ops in a kernel's file, with which it may share a cache or a scratch."""
        own = self._device.kernel
        if own.decomposed or not (own.is_users or self._keeps_state):
            return []
        ops = [
            op for op, kernel in self._device.device.kernels.items() if kernel.source_hash == own.source_hash
        ]
        return list(filter(None, map(self._step, contexts.calls_of_other_ops(base, ops))))

    def _orders_for_kernel_state(
        self, own: SequenceCall, neighbours: list[tuple[Neighbour, SequenceCall]]
    ) -> Iterator[list[SequenceCall]]:
        """Yield every pair in both orders. A stale argument may show only on the values that a probe chooses."""
        for _, step in neighbours:
            yield from ([step, own], [own, step])
        other_values = map(self._step, contexts.calls_with_other_values(own.variation))
        yield from ([step, own] for step in other_values if step)
        own_probes = self._further_probes(own)
        by_argument: dict[str, list[SequenceCall]] = {}
        for neighbour, step in neighbours:
            if neighbour.argument:
                by_argument.setdefault(neighbour.argument, []).append(step)
        for steps in by_argument.values():
            yield from map(list, permutations(steps[:3], 2))  # the call's own value may take another path
            for step in steps[:2]:
                yield from ([step, *own_probes], [own, *self._further_probes(step)])
        for calls in contexts.calls_that_fill_a_cache(own.variation):
            yield [own, *filter(None, map(self._step, calls)), own]

    # Running sequences

    def _step(self, variation: Variation, number: int = 0, probe: str = TYPICAL) -> SequenceCall | None:
        """Build a call with its `number`th draw of values. Return None if it is invalid or has no reference."""
        with suppress(Unrunnable):
            prepared = prepare(
                variation, self._device.options, f"{variation.id}/{number}" if number else None
            )
            return self._judged_step(next(with_each_probe(prepared, probe)))
        return None

    def _judged_step(self, prepared: PreparedCase) -> SequenceCall | None:
        with suppress(Unrunnable):
            pending = PendingTrial.of(prepared, self._device.kernel, self._device.options)
            if pending.call.reference and pending.is_in_range:
                return SequenceCall(prepared.variation, pending)
        return None

    def _further_probes(self, step: SequenceCall) -> list[SequenceCall]:
        probes = islice(with_each_probe(step.pending.prepared), 1, None)
        usable = (probed for probed in probes if probed.probe_applies_under(None))
        return list(filter(None, map(self._judged_step, usable)))

    def _run_sequence(self, steps: Sequence[SequenceCall], held: int = _HELD_CALLS) -> Hazard | None:
        sequence = CallSequence(self._device, held)
        for step in steps:
            if sequence.call(step).reply.failure:
                break
        return self._first_confirmed(sequence.suspects)

    def _alone(self, step: SequenceCall, *, distinct: bool = False) -> Trial:
        """Judge the step by itself and with clean padding. With `distinct`, no two operands are one tensor."""
        job = without(step.pending.prepared.job, "prelude", "padding")
        job = without(job, "aliasing") if distinct else job
        trial = self._device.run(step.pending, job)
        # A user's kernel may keep state where a fresh copy does not escape it. On `model` a worker is cheap.
        may_hide_state = self._device.kernel.is_users and self._device.options.target == "model"
        # Refusals are common, so they get a worker only once another call has been the first in this one.
        doubtful = SUSPECT_OUTCOMES if self._has_renewed else ("wrong",)
        if may_hide_state and trial.result.outcome in doubtful:
            self._has_renewed = True
            self._device.start_clean_worker()
            trial = self._device.run(step.pending, job)
            self._hides_state |= trial.result.outcome in RIGHT
        return trial

    def _is_right_alone(self, step: SequenceCall) -> bool:
        name = contexts.alone(step.variation).id
        if name not in self._right_alone:
            self._right_alone[name] = self._alone(step).result.outcome in RIGHT
        return self._right_alone[name]

    # Confirming

    def _first_confirmed(self, suspects: Sequence[Suspect]) -> Hazard | None:
        for suspect in suspects:
            alone = self._alone(suspect.step, distinct=suspect.step.added == "aliasing")
            if is_spoiled(verdict_of(suspect.trial), verdict_of(alone)) and (
                hazard := self._confirmed(suspect)
            ):
                return hazard
        return None

    def _confirmed(self, suspect: Suspect) -> Hazard | None:
        """Return the simplest trigger that fails on a clean worker, where its calls are all right alone."""
        reproducing = (
            pending
            for trigger, earlier in self._triggers(suspect)
            if (pending := self._failing_probe(trigger, probe_name(suspect.trial)))
            and all(map(self._is_right_alone, earlier))
        )
        for pending in islice(reproducing, _MAX_CONFIRMATIONS):
            self._device.start_clean_worker()
            failed = deciding_trial([self._device.run(pending, pending.prepared.job)])
            trial = explained(self._device, failed, renews_worker=self._device.kernel.is_users)
            if trial.result.context_reason:
                return Hazard(trial)
        return None

    def _failing_probe(self, trigger: Variation, probe: str) -> PendingTrial | None:
        """Return the trigger on its typical values, or else on those of `probe`, if it fails in this worker."""
        for name in dict.fromkeys((TYPICAL, probe)):
            step = self._step(trigger, probe=name)
            if self._hides_state:
                self._device.start_clean_worker()
            if (
                step
                and self._device.run(step.pending, step.pending.prepared.job).result.outcome
                in SUSPECT_OUTCOMES
            ):
                return step.pending
        return None

    def _triggers(self, suspect: Suspect) -> Iterator[tuple[Variation, Sequence[SequenceCall]]]:
        """Yield the variations that may reproduce the suspect, the simplest first, each with its earlier calls."""
        dirty, variation = suspect.step.variation, contexts.alone(suspect.step.variation)
        if "padding" in causes_in(dirty):
            paddings = [tensor.padding for tensor in named_tensors(dirty.args).values()]
            for value in dict.fromkeys(
                [PADDING_VALUES[-1], *(value for value in PADDING_VALUES if value in paddings)]
            ):
                yield from ((self._with_padding([name], value), ()) for name in self._paddable)
            yield dirty, ()
        if suspect.step.added == "aliasing":
            yield variation, ()
        if not suspect.earlier:
            return

        def after(
            steps: Sequence[SequenceCall], *, reused: bool = False
        ) -> tuple[Variation, Sequence[SequenceCall]]:
            calls = [(contexts.alone(step.variation), reused and step is steps[-1]) for step in steps]
            return contexts.after(variation, calls), steps

        distinct = {contexts.alone(step.variation).id: step for step in reversed(suspect.earlier)}
        same = distinct.pop(variation.id, None)
        if same:
            yield from (after([same]), after([same], reused=True))
        yield from (after([step]) for step in distinct.values())
        for length in range(2, min(len(suspect.earlier), MAX_PRELUDE) + 1):
            yield after(suspect.earlier[-length:])
        if len(suspect.earlier) > 1:
            yield after(suspect.earlier[-MAX_PRELUDE:], reused=True)

    def _reported(self, case: Trial, failed: Trial) -> Trial:
        """Return the case's trial as a hazard, saying how the trigger's call differs from the case's own."""
        assert failed.prepared
        trigger, (cause, *rest) = failed.prepared.variation, failed.result.reasons
        name = _PROBE_OF_TRIGGER.get(cause.kind, "buffers")
        if name not in case.result.probes:
            case = replace(case, result=case.result.changed(probes=[*case.result.probes, name]))
        reasons = [cause, *rest]
        if name != "padding":
            reasons = self._with_differences(trigger, reasons)
        return as_hazard(
            case, replace(failed, result=failed.result.changed(reasons=reasons)), name, PURPOSES[name]
        )

    def _with_differences(self, trigger: Variation, reasons: list[Reason]) -> list[Reason]:
        """Add to a trigger's reasons how its call differs from the case's own."""
        own, (cause, *rest) = self._case, reasons
        differing = differing_arguments(trigger, own)
        arguments = Variation("", differing).describe_args()
        if differing and self._uses_copy:
            return [*reasons, make_reason("small_copy", shapes=arguments)]
        if not differing or cause.kind == "same_tensor":
            return reasons
        if cause.kind == "earlier_call" and not any(
            call.op != own.op or differing_arguments(call, own) for call in trigger.earlier_calls()
        ):
            return [make_reason("later_call", call=str(EarlierCall(differing))), *rest]
        return [*reasons, make_reason("nearby_call", arguments=arguments)]
