"""From a worker's reply to a result."""

from __future__ import annotations

import hashlib
import socket
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch

from opvary.arithmetic.compute import Compute
from opvary.arithmetic.prediction import MODELLED_CHIPS
from opvary.result import RIGHT, Result, because
from opvary.runner.messages import Job, KernelInfo, Reply
from opvary.runner.native import unasked_effects, unwritten, without_approximations
from opvary.runner.options import RunOptions
from opvary.runner.preparation import Prepared, torch_refusal, why_unjudged
from opvary.runner.wire import raw_bytes
from opvary.verdict import Reference, Verdict, conduct, judge, reference_of
from opvary.verdict.delivery import as_delivered, placement_fault
from opvary.verdict.effects import with_effects
from opvary.verdict.judge import WRONG, form_fault

Rerun = Callable[[Job], Reply]
_WORTH_A_THREAD = 2**19  # elements


@dataclass(frozen=True)
class Trial:
    """A result, with what lies behind it."""

    result: Result
    prepared: Prepared | None = None
    reference: Reference | None = None
    reply: Reply = field(default_factory=Reply)
    verdict: Verdict | None = None
    compute: Compute | None = None  # the settings under which it was judged


def digest(tensors: Sequence[torch.Tensor | None]) -> str:
    hashed = hashlib.blake2b(digest_size=8)
    for tensor in tensors:
        if tensor is not None:
            hashed.update(f"{tensor.dtype}{list(tensor.shape)}".encode())
            hashed.update(raw_bytes(tensor).data if tensor.numel() else b"")
    return hashed.hexdigest()


def _digest_later(tensors: Sequence[torch.Tensor | None]) -> Callable[[], str]:
    """Large outputs are hashed on the core that the waiting worker leaves idle."""
    if sum(tensor.numel() for tensor in tensors if tensor is not None) < _WORTH_A_THREAD:
        return partial(digest, tensors)
    pool = ThreadPoolExecutor(1)
    hashed = pool.submit(digest, tensors)
    pool.shutdown(wait=False)
    return hashed.result


class Examination:
    """The host's side of one case. Making it computes the reference, and raises `Unrunnable`."""

    def __init__(self, prepared: Prepared, kernel: KernelInfo, options: RunOptions) -> None:
        self.prepared, self.kernel, self.options = prepared, kernel, options
        self.timing: dict[str, float] = {}
        self.reference: Reference | None = None
        self._digests: dict[str, str] = {}
        self.unjudged = prepared.unjudged
        if options.target == "dry" or self.unjudged or (prepared.given and not prepared.given.is_judged):
            return
        started, job = time.perf_counter(), prepared.job
        try:
            self._digests["input_digest"] = digest(prepared.call.tensors())
            self.reference = reference_of(prepared.call, job.operands.declared, block_floats=job.block_floats)
        except Exception as error:
            if not prepared.variation.is_native:
                raise torch_refusal(error) from None
            self.unjudged = why_unjudged(error)
            return
        self.reference = replace(self.reference, is_real=prepared.is_real)
        if prepared.probe and prepared.probe.is_exact:  # unless a factor or an activation rounds after all
            self.reference = replace(self.reference, is_exact=self.reference.fits_its_dtypes(exactly=True))
        self.timing["reference"] = time.perf_counter() - started

    @property
    def is_in_range(self) -> bool:
        """A probe that takes torch itself to NaN, inf or beyond int32 has left what real models reach."""
        probe = self.prepared.probe
        return not (probe and probe.is_finite and self.reference) or self.reference.fits_its_dtypes()

    def conclude(self, reply: Reply, chip: str | None, rerun: Rerun) -> Trial:
        if reply.failure:
            return self._trial(reply, Verdict(reply.failure).because(*reply.reasons), is_judged=False)
        if self.unjudged and self.options.target != "dry":
            self._digests["output_digest"] = digest(reply.outputs)
            return self._trial(reply, Verdict("unjudged").because(self.unjudged), is_judged=False)
        if self.reference is None:
            if not self.unjudged and (fault := form_fault(self.prepared.judged_outputs, reply.outputs)):
                return self._trial(reply, WRONG.because(fault), is_judged=False)
            verdict = self._with_effects(Verdict("accepted"), reply)
            verdict = conduct.with_host_work(verdict, reply.host_work, moves_values=not reply.device_ops)
            return self._trial(reply, verdict, is_judged=False)
        if self.prepared.variation.is_native:
            self.reference = as_delivered(self.reference, reply.outputs, reply.placements)
        kind, hashed = self.reference.kind, _digest_later(reply.outputs)
        verdict = self._explained(self._judged(self.reference, reply, chip), self.reference, reply, rerun)
        output_digest = hashed()
        if reply.warm and verdict.outcome in RIGHT and kind != "uninitialized":
            verdict = self._with_warm_call(
                verdict, self.reference, replace(reply.warm, compute=reply.compute), chip
            )
        if self.prepared.probe is None:
            verdict = conduct.held_to_pcc(verdict, self.options.min_pcc)
        if self.prepared.probe is None and kind not in ("random", "uninitialized"):
            verdict = self._repeated(verdict, output_digest, rerun)
        verdict = conduct.with_host_work(verdict, reply.host_work, moves_values=kind in ("exact", "fill"))
        if verdict.outcome != "fallback" and kind != "uninitialized":
            self._digests["output_digest"] = output_digest
        return self._trial(reply, verdict, is_judged=verdict.outcome != "fallback")

    def _compute(self, reply: Reply) -> Compute:
        """What the kernel really ran under, whatever was asked of it."""
        defaults = self.prepared.defaults
        return reply.compute.on(defaults.chip) if reply.compute else defaults

    def _with_effects(self, verdict: Verdict, reply: Reply) -> Verdict:
        call, declared = self.prepared.call, self.prepared.judged_outputs
        effects = reply.effects
        if self.prepared.variation.is_native and effects:
            effects = unasked_effects(call, effects)
            if verdict.outcome == "wrong" and (idle := list(unwritten(call, reply.outputs))):
                verdict = verdict.because(*verdict.reasons, *idle, outcome="wrong", unexplained=False)
            if fault := placement_fault(call, reply.placements):
                known = verdict.reasons if verdict.outcome == "wrong" else ()
                verdict = verdict.because(*known, fault, outcome="wrong", unexplained=False)
        return with_effects(verdict, call, declared, effects, block_floats=self.prepared.job.block_floats)

    def _judged(self, reference: Reference, reply: Reply, chip: str | None) -> Verdict:
        started = time.perf_counter()
        is_modelled = chip in MODELLED_CHIPS and not self.kernel.decomposed
        verdict = judge(reference, reply.outputs, self._compute(reply) if is_modelled else None)
        verdict = self._with_effects(verdict, reply)
        self.timing["verdict"] = time.perf_counter() - started
        return verdict

    def _explained(self, verdict: Verdict, reference: Reference, first: Reply, rerun: Rerun) -> Verdict:
        """A moderate error that goes away at the highest settings is `imprecise`. Corruption never is."""
        job, compute = self.prepared.job, self._compute(first)
        exact = without_approximations(job)
        if verdict.outcome != "wrong" or not (self.kernel.takes_settings or exact is not job):
            return verdict

        def passes_under(other: Compute, job: Job = job) -> bool:
            reply = rerun(replace(job, compute=other))
            again = None if reply.failure else self._with_effects(judge(reference, reply.outputs), reply)
            return again is not None and again.outcome == "pass"

        if compute.corrupts and passes_under(compute.sound()):
            return verdict.because(*verdict.reasons, because("corrupting_settings"))
        highest = compute.under(compute.highest)
        if (
            verdict.unexplained
            and self.kernel.takes_settings
            and highest != job.compute
            and passes_under(highest)
        ):
            return replace(verdict, outcome="imprecise")
        # An approximation is made for ordinary values, and a further probe may well leave their range.
        if exact is not job and (verdict.unexplained or self.prepared.probe) and passes_under(highest, exact):
            return replace(verdict, outcome="imprecise")
        return verdict

    def _with_warm_call(self, first: Verdict, reference: Reference, warm: Reply, chip: str | None) -> Verdict:
        """Its outputs have other bits than the first call's."""
        second = self._judged(reference, warm, chip)
        if second.outcome == "wrong" and not (second.unexplained and first.unexplained):
            return second.because(because("warm_call"), *second.reasons)
        return first if reference.kind == "random" else first.because(*first.reasons, because("warm_bits"))

    def _repeated(self, verdict: Verdict, first: str, rerun: Rerun) -> Verdict:
        runs = self.options.repeat
        for run in range(2, runs + 1):
            reply = rerun(self.prepared.job)
            if reply.failure:
                when = because("on_repeat", run=run, runs=runs)
                return verdict.because(when, *reply.reasons, outcome=reply.failure)
            if digest(reply.outputs) != first:
                return verdict.because(because("unsteady", run=run, runs=runs), outcome="wrong")
        return verdict

    def _were_applied(self, reply: Reply) -> bool:
        return self.kernel.takes_settings if reply.failure else reply.compute == self.prepared.job.compute

    def _trial(self, reply: Reply, verdict: Verdict, *, is_judged: bool) -> Trial:
        result = Result.of(
            self.prepared.variation,
            self.options.target,
            verdict.outcome,
            reasons=verdict.reasons,
            reduction=self.reference.terms if self.reference else None,
            settings_applied=self._were_applied(reply) if self.prepared.settings else None,
            emulated=reply.emulated,
            ttnn_calls=reply.ttnn_calls,
            device_ops=reply.device_ops,
            host_trips=reply.host_trips,
            decomposed=self.kernel.decomposed,
            compiled=self.options.compile and verdict.outcome == "accepted",
            timing=self.timing | reply.timing,
            host=socket.gethostname(),
            board=reply.board,
            **self._digests,
            **_figures_of(verdict),
        )
        return Trial(
            result, self.prepared, self.reference, reply, verdict if is_judged else None, self._compute(reply)
        )


def _figures_of(verdict: Verdict) -> dict[str, Any]:
    def rounded(source: Any, *names: str) -> dict[str, float | None]:
        """The last digits of a float64 sum depend on the number of threads."""
        figures = {name: getattr(source, name) for name in names}
        return {name: None if it is None else float(f"{it:.10g}") for name, it in figures.items()}

    budget = rounded(verdict.applied, "gain", "rel_l2", "worst") if verdict.applied else {}
    figures = rounded(verdict, "pcc", "gain", "rel_l2", "predicted_gain")
    return {"worst": verdict.worst, "budget": budget, **figures}
