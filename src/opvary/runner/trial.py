"""One attempt at one case: the kernel beside the reference, and the verdict."""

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

from opvary.arithmetic.compute import HIGHEST
from opvary.arithmetic.prediction import MODELLED_CHIPS
from opvary.ops.cost import cost
from opvary.result import Outcome, Result
from opvary.runner.device import Device
from opvary.runner.limits import default_timeout
from opvary.runner.messages import KernelInfo, Reply
from opvary.runner.options import flags_for
from opvary.runner.preparation import Prepared, torch_refusal
from opvary.runner.wire import raw_bytes
from opvary.variation import Settings
from opvary.verdict import Reference, Verdict, judge, judge_shapes, reference_of

# On the host these only prepare a tensor, as for a convolution's weights, unless moving values is the op.
_REARRANGEMENTS = frozenset(
    """reshape view permute transpose t contiguous clone detach to float bfloat16 flatten squeeze unsqueeze
    getitem cpu""".split()  # noqa: SIM905
)
_WORTH_A_THREAD = 2**19  # elements


@dataclass(frozen=True)
class Trial:
    """A result, with what lies behind it."""

    result: Result
    prepared: Prepared | None = None
    reference: Reference | None = None
    reply: Reply = field(default_factory=Reply)
    verdict: Verdict | None = None


def digest(tensors: Sequence[torch.Tensor | None]) -> str:
    hashed = hashlib.blake2b(digest_size=8)
    for tensor in tensors:
        if tensor is not None:
            hashed.update(f"{tensor.dtype}{list(tensor.shape)}".encode())
            hashed.update(raw_bytes(tensor).data if tensor.numel() else b"")
    return hashed.hexdigest()


def _digest_meanwhile(tensors: Sequence[torch.Tensor | None]) -> Callable[[], str]:
    """Large outputs are hashed on the core that the waiting worker leaves idle."""
    if sum(tensor.numel() for tensor in tensors if tensor is not None) < _WORTH_A_THREAD:
        return partial(digest, tensors)
    pool = ThreadPoolExecutor(1)
    hashed = pool.submit(digest, tensors)
    pool.shutdown(wait=False)
    return hashed.result


class Attempt:
    """Raises `Unrunnable` and `DeviceLost`."""

    def __init__(self, device: Device, prepared: Prepared, kernel: KernelInfo) -> None:
        self.device, self.options = device, device.options
        self.prepared, self.kernel = prepared, kernel
        self.timing: dict[str, float] = {}
        self.reference: Reference | None = None
        self._refusal: Exception | None = None
        self._input_digest: str | None = None

    def run(self, meanwhile: Callable[[], None] | None = None) -> Trial:
        """`meanwhile` is more work for the host, done if the device is still busy after the reference."""

        def on_the_host() -> None:
            if self.options.target != "dry":
                self._compute_reference()
            if meanwhile and self.device.is_working():
                meanwhile()

        reply = self._execute(self.prepared, on_the_host)
        if self._refusal:
            raise torch_refusal(self._refusal)
        if reply.failure:
            return self._trial(reply, reply.failure, reply.message)
        if self.reference is None:
            return self._accept(reply)
        return self._judge(reply, self.reference)

    def _execute(self, prepared: Prepared, meanwhile: Callable[[], None] | None = None) -> Reply:
        timeout = self.options.case_timeout or default_timeout(self.options.target, cost(prepared.variation))
        return self.device.execute(prepared.job, prepared.variation.id, timeout, meanwhile)

    def _compute_reference(self) -> None:
        started, job = time.perf_counter(), self.prepared.job
        try:
            self._input_digest = digest(self.prepared.call.tensors())
            self.reference = reference_of(
                self.prepared.call, job.operands.declared, block_floats=job.block_floats
            )
        except Exception as error:
            self._refusal = error
        self.timing["reference"] = time.perf_counter() - started

    def _accept(self, reply: Reply) -> Trial:
        if fault := judge_shapes(self.prepared.judged_outputs, reply.outputs):
            return self._trial(reply, "wrong", fault)
        if host_work := _host_work(reply, moves_values=not reply.device_ops):
            return self._trial(reply, "fallback", host_work)
        return self._trial(reply, "accepted", "", compiled=self.options.compile)

    def _judge(self, reply: Reply, reference: Reference) -> Trial:
        started = time.perf_counter()
        is_applied = self.kernel.takes_settings and self.prepared.job.compute is not None
        compute = self.prepared.job.compute if is_applied else self.prepared.defaults
        is_modelled = self.device.chip in MODELLED_CHIPS and not self.kernel.decomposed
        hashed = _digest_meanwhile(reply.outputs)
        verdict = judge(reference, reply.outputs, compute if is_modelled else None)
        self.timing["verdict"] = time.perf_counter() - started
        verdict, mend = self._explain(verdict, reference)
        outcome: Outcome = verdict.outcome
        message, figures = verdict.message, verdict.figures
        output_digest = hashed() if reference.kind != "uninitialized" else None
        if figures and figures.pcc is not None and figures.pcc < (self.options.min_pcc or -1):
            outcome, mend = "wrong", None
            message = "; ".join(
                filter(None, (f"PCC {figures.pcc:.6f} is below --min-pcc {self.options.min_pcc}", message))
            )
        if reference.kind not in ("random", "uninitialized") and (unsteady := self._repeat(output_digest)):
            outcome, message, mend = *unsteady, None
        if host_work := _host_work(reply, moves_values=reference.kind in ("exact", "fill")):
            # Wrong values fail wherever they were computed; right ones say nothing of the device.
            if outcome in ("pass", "imprecise"):
                return self._trial(reply, "fallback", host_work)
            message = f"{message}; {host_work}"
        extras: dict[str, Any] = {"worst": verdict.worst, "predicted_gain": _rounded(verdict.predicted_gain)}
        if figures:
            extras |= {name: _rounded(getattr(figures, name)) for name in ("pcc", "gain", "rel_l2")}
        if verdict.budget:
            extras["budget"] = {
                name: _rounded(getattr(verdict.budget, name)) for name in ("gain", "rel_l2", "worst")
            }
        trial = self._trial(reply, outcome, message, mend=mend, output_digest=output_digest, **extras)
        return replace(trial, verdict=verdict)

    def _explain(self, verdict: Verdict, reference: Reference) -> tuple[Verdict, str | None]:
        """A moderate error that goes away at the highest settings is `imprecise`. Also gives the mend."""
        compute = self.prepared.job.compute or self.prepared.defaults
        if verdict.outcome == "imprecise":
            fidelity = "HiFi4" if compute.fidelity != "HiFi4" else None
            mend = flags_for(Settings(fidelity, not compute.fp32_accumulate or None)) or "--dtype float32"
            return replace(verdict, message=f"{verdict.message}; {mend} mends it"), mend
        highest = self.prepared.under(HIGHEST)
        if (
            verdict.unexplained
            and self.kernel.takes_settings
            and highest.job.compute != self.prepared.job.compute
        ):
            reply = self._execute(highest)
            if not reply.failure and judge(reference, reply.outputs).outcome == "pass":
                mend = flags_for(HIGHEST)
                return replace(
                    verdict, outcome="imprecise", message=f"{verdict.message}; it passes with {mend}"
                ), mend
        return verdict, None

    def _repeat(self, first: str | None) -> tuple[Outcome, str] | None:
        for number in range(2, self.options.repeat + 1):
            reply = self._execute(self.prepared)
            if reply.failure:
                return reply.failure, f"on run {number} of {self.options.repeat}: {reply.message}"
            if digest(reply.outputs) != first:
                return "wrong", f"run {number} of {self.options.repeat} gave other bits than run 1"
        return None

    def _trial(self, reply: Reply, outcome: Outcome, message: str, **extras: Any) -> Trial:
        result = Result.of(
            self.prepared.variation,
            self.options.target,
            outcome,
            message,
            input_digest=self._input_digest,
            reduction=self.reference.terms if self.reference else None,
            settings_applied=self.kernel.takes_settings if self.prepared.settings else None,
            ttnn_calls=reply.ttnn_calls,
            device_ops=reply.device_ops,
            host_trips=reply.host_trips,
            decomposed=self.kernel.decomposed,
            timing=self.timing | reply.timing,
            host=socket.gethostname(),
            board=reply.board,
            **extras,
        )
        return Trial(result, self.prepared, self.reference, reply)


def _host_work(reply: Reply, *, moves_values: bool) -> str | None:
    work = [name for name in reply.host_work if moves_values or name not in _REARRANGEMENTS]
    return f"the kernel computed on the host: {', '.join(work[:6])}" if work else None


def _rounded(figure: float | None) -> float | None:
    """The last digits of a float64 sum depend on the number of threads."""
    return None if figure is None else float(f"{figure:.10g}")
