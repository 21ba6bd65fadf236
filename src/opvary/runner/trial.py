"""One try of a case: asking the judge about the worker's reply, and recording the answer as a result."""

from __future__ import annotations

import socket
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from opvary.data.reason import make_reason
from opvary.data.result import RIGHT, TYPICAL, Result
from opvary.ops.compute import Compute
from opvary.ops.cost import multiply_adds
from opvary.runner.options import RunOptions
from opvary.runner.preparation import PreparedCase, Unrunnable, torch_refusal
from opvary.runner.protocol import Job, KernelInfo, Reply
from opvary.verdict import CallUnderTest, Observation, Reference, Verdict, judge
from opvary.verdict.chips import on_chip
from opvary.verdict.fixes import JudgedCall, find_fix
from opvary.verdict.judge import applied_compute
from opvary.verdict.observation import digest

Execute = Callable[[Job], Reply]
_ELEMENTS_WORTH_A_THREAD = 2**19
# Multiply-adds: about a second of the simulator. Beyond it, a fix is predicted instead of being tried.
_MAX_WORK_TO_TRY_FIXES = 6 * 10**7
_PROBE_METRICS = ("pcc", "gain", "rel_l2", "worst", "budget", "input_digest", "output_digest")


@dataclass(frozen=True)
class Trial:
    """A result, with the tensors and the verdict behind it. On a mesh, those are the worst chip's."""

    result: Result
    prepared: PreparedCase | None = None
    reference: Reference | None = None
    reply: Reply = field(default_factory=Reply)
    verdict: Verdict | None = None  # None where no values were compared
    compute: Compute | None = None  # the settings under which it was judged
    call: CallUnderTest | None = None

    @property
    def has_right_values(self) -> bool:
        """Whether the values were compared and found right, so that a further probe may still find a fault."""
        return self.result.outcome in RIGHT or self.result.has("unchecked")


@dataclass(frozen=True)
class PendingTrial:
    """A case whose reference is computed, and which waits for the worker's reply."""

    prepared: PreparedCase
    call: CallUnderTest
    options: RunOptions
    input_digest: Callable[[], str] | None = None
    timing: dict[str, float] = field(default_factory=dict)

    @classmethod
    def of(cls, prepared: PreparedCase, kernel: KernelInfo, options: RunOptions) -> PendingTrial:
        """Compute the reference, if the case is to be judged by its values. Raises `Unrunnable`."""
        if prepared.call.mesh is None:
            return cls._on_one_chip(prepared, kernel, options)
        chips = [
            cls._on_one_chip(replace(prepared, call=call), kernel, options)
            for call in prepared.call.on_each_chip()
        ]
        call = replace(chips[0].call, chips=tuple(chip.call for chip in chips))
        timing = {name: sum(chip.timing.get(name, 0) for chip in chips) for name in chips[0].timing}
        return replace(chips[0], prepared=prepared, call=call, timing=timing)

    @classmethod
    def _on_one_chip(cls, prepared: PreparedCase, kernel: KernelInfo, options: RunOptions) -> PendingTrial:
        call = CallUnderTest(
            prepared.call,
            prepared.job.operands.declared,
            prepared.defaults,
            unjudged=prepared.unjudged,
            has_values=options.target != "dry",
            block_floats=prepared.job.block_floats,
            asked=prepared.job.compute,
            takes_settings=kernel.takes_settings,
            is_decomposed=kernel.decomposed,
            is_further_probe=prepared.probe is not None,
            min_pcc=options.min_pcc,
            repeat=options.repeat,
        )
        if not call.has_values or call.unjudged or (prepared.given and not prepared.given.is_judged):
            return cls(prepared, call, options)

        started = time.perf_counter()
        try:
            input_digest = _start_digest(prepared.call.tensors())
            call = call.with_reference()
        except Exception as error:
            raise torch_refusal(error) from None
        if reference := call.reference:
            # A probe meant to be exact is not if a factor or an activation rounds after all.
            is_exact = bool(
                prepared.probe and prepared.probe.is_exact and reference.fits_its_dtypes(exactly=True)
            )
            call = replace(call, reference=replace(reference, is_real=prepared.is_real, is_exact=is_exact))
            if prepared.probe is None and call.reference and call.reference.overflows_on_drawn_inputs:
                raise Unrunnable("not_run", make_reason("too_wide"))
        return cls(prepared, call, options, input_digest, {"reference": time.perf_counter() - started})

    @property
    def is_in_range(self) -> bool:
        """Whether the probe is usable: torch itself must not reach NaN, inf or values beyond int32 on it."""
        probe = self.prepared.probe
        references = filter(None, (call.reference for call in self.call.chips or [self.call]))
        return not (probe and probe.is_finite) or all(reference.fits_its_dtypes() for reference in references)

    def finish(self, reply: Reply, execute: Execute | None) -> Trial:
        """Judge the reply. `execute` runs the jobs that the judge asks for; without it, the judge asks for none."""
        output_digest = _start_digest(reply.outputs) if self._has_meaningful_outputs(reply) else None
        rerun = _JobRerun(self.prepared.job, self.call, execute) if execute else None
        started = time.perf_counter()
        verdict = judge(self.call, reply, rerun)
        timing = dict(self.timing)
        if verdict.reference:
            timing["verdict"] = time.perf_counter() - started - (rerun.seconds if rerun else 0)

        is_fallback = verdict.outcome == "fallback"
        reference = verdict.reference or self.call.reference
        result = Result.of(
            self.prepared.variation,
            self.options.target,
            verdict.outcome,
            reasons=verdict.reasons,
            reduction=reference.terms if reference else None,
            settings_applied=self._were_settings_applied(reply),
            emulated=reply.emulated,
            ttnn_calls=reply.ttnn_calls,
            device_ops=reply.device_ops,
            host_trips=reply.host_trips,
            decomposed=self.call.is_decomposed,
            compiled=self.options.compile and verdict.outcome == "accepted",
            timing=timing | reply.timing,
            host=socket.gethostname(),
            board=reply.board,
            input_digest=self.input_digest() if self.input_digest else None,
            output_digest=output_digest() if output_digest and not is_fallback else None,
            worst=verdict.worst,
            budget=_rounded_metrics(verdict.applied, "gain", "rel_l2", "worst") if verdict.applied else {},
            **_rounded_metrics(verdict, "pcc", "gain", "rel_l2", "predicted_gain"),
        )
        compared = verdict if verdict.reference and not is_fallback else None
        compute = applied_compute(self.call, reply)
        prepared = self.prepared
        if self.call.chips:
            prepared = replace(prepared, call=prepared.call.on_chip(verdict.chip))
            reply = on_chip(reply, self.call, verdict.chip)
        return Trial(result, prepared, reference, reply, compared, compute, self.call)

    def _has_meaningful_outputs(self, reply: Reply) -> bool:
        if reply.failure or not self.call.has_values:
            return False
        if self.call.reference:
            return self.call.reference.kind != "uninitialized"
        return self.call.unjudged is not None

    def _were_settings_applied(self, reply: Reply) -> bool | None:
        if not self.prepared.settings:
            return None
        return self.call.takes_settings if reply.failure else reply.compute == self.prepared.job.compute


class _JobRerun:
    """The judge's `rerun` for a job. It keeps count of the time that the reruns take."""

    def __init__(self, job: Job, call: CallUnderTest, execute: Execute) -> None:
        self._job, self._call, self._execute = job, call, execute
        self.seconds = 0.0

    def __call__(self, compute: Compute | None = None, *, exact: bool = False) -> Observation:
        job = replace(self._job, compute=compute) if compute else self._job
        if exact:
            given = job.operands.given | self._call.exact_arguments
            job = replace(job, operands=replace(job.operands, given=given))
        started = time.perf_counter()
        reply = self._execute(job)
        self.seconds += time.perf_counter() - started
        return reply


def _start_digest(tensors: Sequence[torch.Tensor | None]) -> Callable[[], str]:
    """Return a function that gives the digest. Large tensors are hashed in another thread meanwhile."""
    if sum(tensor.numel() for tensor in tensors if tensor is not None) < _ELEMENTS_WORTH_A_THREAD:
        known = digest(tensors)
        return lambda: known
    pool = ThreadPoolExecutor(1)
    hashed = pool.submit(digest, tensors)
    pool.shutdown(wait=False)
    return hashed.result


def _rounded_metrics(source: Any, *names: str) -> dict[str, Any]:
    """Read these metrics to ten digits: the last ones of a float64 sum depend on the number of threads."""
    metrics = {name: getattr(source, name) for name in names}
    return {name: None if value is None else float(f"{value:.10g}") for name, value in metrics.items()}


def probe_name(trial: Trial) -> str:
    return trial.prepared.probe.name if trial.prepared and trial.prepared.probe else TYPICAL


def deciding_trial(trials: Sequence[Trial]) -> Trial:
    """Return the first of a case's probes with the worst outcome. Its result keeps the first probe's metrics."""
    deciding = max(trials, key=lambda trial: (not trial.has_right_values, trial.result.outcome != "pass"))
    first, result = trials[0].result, deciding.result
    timing: Counter[str] = Counter()
    for trial in trials:
        timing.update(trial.result.timing)
    names = [probe_name(trial) for trial in trials]
    result = result.changed(timing=dict(timing), probes=names if names != [TYPICAL] else [])
    if deciding.prepared and (probe := deciding.prepared.probe):
        purpose, index = probe.purpose, result.worst.get("index")
        if probe.purpose_at and index is not None:
            purpose = probe.purpose_at(deciding.prepared.call, index) or purpose
        named = {"name": probe.name, "purpose": purpose}
        result = result.changed(
            probe=named | {name: getattr(result, name) for name in _PROBE_METRICS},
            reasons=[*result.reasons, make_reason("probe", **named)],
            **{name: getattr(first, name) for name in _PROBE_METRICS},
        )
    return replace(deciding, result=result)


def as_hazard(case: Trial, failed: Trial, name: str, purpose: str) -> Trial:
    """Return the trial of a case that is right alone, given the trial that failed in the context probe `name`."""
    assert failed.prepared
    result, first = failed.result, case.result
    probe = {"name": name, "purpose": purpose, "values": probe_name(failed)}
    hazard = first.changed(
        outcome=result.outcome,
        reasons=result.reasons,
        probe=probe | {metric: getattr(result, metric) for metric in _PROBE_METRICS},
        trigger=failed.prepared.variation.to_json(),
        retry="steady",
    )
    return replace(failed, result=hazard)


def with_fix(deciding: Trial, trials: Sequence[Trial], execute: Execute) -> Trial:
    """Add to an imprecise result the cheapest settings under which all of its probes pass."""

    def judged(trial: Trial) -> JudgedCall:
        assert trial.prepared and trial.call and trial.verdict and trial.compute
        return JudgedCall(
            trial.call, trial.verdict, trial.compute, _JobRerun(trial.prepared.job, trial.call, execute)
        )

    assert deciding.prepared
    variation, result = deciding.prepared.variation, deciding.result
    is_expensive = result.target != "card" and multiply_adds(variation) > _MAX_WORK_TO_TRY_FIXES
    fix = find_fix(judged(deciding), list(map(judged, trials)), variation.settings, is_expensive=is_expensive)
    result = result.changed(outcome=fix.outcome, reasons=[*result.reasons, fix.reason], mend=fix.options)
    return replace(deciding, result=result)
