"""Judging a result that the caller has computed, with reruns on copies of its device tensors.

A rerun speaks for the caller's result only if it gives the same values. Otherwise a call that passes at higher
settings would excuse any moderate error.
"""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, cast

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from opvary.data.tensor import InvalidVariation
from opvary.data.variation import Variation
from opvary.kernel_api.loading import bundled_kernels
from opvary.kernel_api.registry import buffer_of
from opvary.ops import record_of, schema_for
from opvary.ops.call import flat_outputs
from opvary.ops.compute import Compute
from opvary.programs.live.judging import OnDevice, judge_call, observe, read_call, run_on_copies
from opvary.runner.options import RunOptions
from opvary.runner.preparation import GivenTensors, Unrunnable, prepare
from opvary.runner.worker.failures import classify
from opvary.runner.worker.kernel_call import Invoker, takes_settings
from opvary.runner.worker.tracing import Tracer
from opvary.runner.worker.transfer import Transfer, Uploader
from opvary.ttnn_api.interceptor import TtnnCall
from opvary.verdict import CallUnderTest, Observation, Verdict, judge
from opvary.verdict.metrics import differs


def judge_ttnn_result(
    op: str, got: Any, args: Sequence[Any], kwargs: Mapping[str, Any], options: RunOptions
) -> Verdict:
    """Judge what a ttnn op returned for these arguments. Raises `InvalidVariation` if that cannot be done."""
    ttnn = sys.modules.get("ttnn")
    if ttnn is None:
        raise InvalidVariation("ttnn is not imported; import it, or name torch's op, as in 'aten.mm.default'")
    has_torch_tensors = any(isinstance(leaf, torch.Tensor) for leaf in tree_leaves((args, kwargs)))
    args, kwargs = tree_map_only(torch.Tensor, lambda tensor: _host_tensor(ttnn, tensor), (args, kwargs))
    call = read_call(ttnn, op, args, kwargs)
    results = [item for item in flat_outputs(got) if isinstance(item, ttnn.Tensor)]
    if not all(result.is_allocated() for result in results):
        raise InvalidVariation("the result has been deallocated")
    _refuse_overwritten_inputs(TtnnCall(ttnn, op, None, tuple(args), dict(kwargs)), call.variation, results)
    observation = observe(ttnn, got)
    if not observation.outputs:
        raise InvalidVariation(f"the result must be a torch or ttnn tensor, not {type(got).__name__}")
    try:
        trial = judge_call(call.variation, call.tensors, observation, options=options)
        if trial.result.outcome in ("wrong", "imprecise") and call.device and not has_torch_tensors:
            rerun = run_on_copies(call.variation, call.tensors, OnDevice(ttnn, call.device), options)
            if _have_same_values(rerun.reply, observation):
                trial = rerun
    except Unrunnable as error:
        raise InvalidVariation(f"the call cannot be judged: {error}") from None
    if trial.verdict is None:
        raise InvalidVariation(f"the call cannot be judged: {trial.result.message}")
    return trial.verdict.with_reasons(*trial.result.reasons, outcome=trial.result.outcome)


def judge_with_kernel_reruns(
    variation: Variation, tested: CallUnderTest, observation: Observation, device: Any
) -> Verdict | None:
    """Judge the result of a torch op with reruns of its bundled kernel, or return None if that gives another."""
    ttnn = sys.modules["ttnn"]
    kernels = bundled_kernels(ttnn)
    kernel = kernels.get(variation.op)
    if kernel is None or not takes_settings(kernel):
        return None
    try:
        job = prepare(variation, RunOptions(), given=GivenTensors(tested.call.tensors())).job
    except Unrunnable:
        return None
    transfer = Transfer(ttnn, device, cast(Tracer, None), job.block_floats, job.dtypes)  # nothing is traced

    def rerun(compute: Compute | None = None, *, exact: bool = False) -> Observation:
        invoker = Invoker(kernels, transfer, compute)
        try:
            bound = invoker.prepare(kernel, job, Uploader(transfer))
            returned = flat_outputs(invoker.invoke(kernel, bound.args, bound.meta))
            return Observation(outputs=[transfer.download(output) for output in returned])
        except Exception as error:
            failure, reason = classify(error, in_ttnn=True)
            return Observation(failure, (reason,))

    # Without a config, ttnn may choose another algorithm than it does with one that spells out its defaults.
    if not any(_have_same_values(rerun(compute), observation) for compute in (None, tested.defaults)):
        return None
    return judge(replace(tested, takes_settings=True), observation, rerun)


def _have_same_values(first: Observation, second: Observation) -> bool:
    if first.failure or len(first.outputs) != len(second.outputs):
        return False
    return all(
        one.shape == other.shape and not differs(one.double(), other.double()).any()
        for one, other in zip(first.outputs, second.outputs, strict=True)
        if one is not None and other is not None
    )


def _host_tensor(ttnn: Any, tensor: torch.Tensor) -> Any:
    """Convert a torch tensor that stands for one of the call's ttnn tensors."""
    dtypes = {torch.bfloat16: "bfloat16", torch.float32: "float32", torch.uint8: "uint8"}
    if tensor.is_floating_point() and tensor.dtype not in dtypes:
        raise InvalidVariation(f"the device has no {tensor.dtype}; give the tensors that it was given")
    name = dtypes.get(tensor.dtype, "int32")
    values = tensor.detach().cpu().to(getattr(torch, name))
    return ttnn.from_torch(values, dtype=getattr(ttnn, name), layout=ttnn.TILE_LAYOUT)


def _refuse_overwritten_inputs(call: TtnnCall, variation: Variation, results: Sequence[Any]) -> None:
    """Raise if an in-place call was given an input as it is after the call."""
    schema = schema_for(variation)
    written = [
        name for name in call.arguments if name in schema.parameters and schema.parameters[name].mutated
    ]
    mutates = record_of(variation.op).mutates
    if not (mutates or any(call.arguments[name] is not None for name in written)):
        return
    buffers = set(filter(None, map(buffer_of, results)))
    for name, value in call.arguments.items():
        is_destination = name in written and schema.parameters[name].optional
        if isinstance(value, call.ttnn.Tensor) and not is_destination and buffer_of(value) in buffers:
            raise InvalidVariation(
                f"the call has overwritten {name!r}; give a copy from before the call, such as ttnn.clone makes"
            )
