"""Judging one ttnn call from its live tensors, and making it again on copies of them.

Live checks and `assert_right` share this. Reading a tensor runs no op on the device, so it changes neither
the program's results nor its program cache.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from opvary.data.mesh import MeshShape, mesh_text
from opvary.data.reason import make_reason
from opvary.data.tensor import InvalidVariation, TensorSpec
from opvary.data.variation import RecordedDevice, Variation, by_operand_name, named_tensors, with_operands
from opvary.inputs.build import torch_dtype
from opvary.ops import schema_for
from opvary.ops.call import flat_outputs
from opvary.runner.options import RunOptions
from opvary.runner.preparation import GivenTensors, prepare
from opvary.runner.protocol import Job, KernelInfo, Reply
from opvary.runner.trial import Execute, PendingTrial, Trial, with_fix
from opvary.runner.worker.failures import classify
from opvary.runner.worker.tracing import Tracer
from opvary.runner.worker.transfer import Transfer, read_back
from opvary.runner.worker.ttnn_call import TtnnReplay
from opvary.ttnn_api.convert import chip_of, encode_tensor, find_attribute
from opvary.ttnn_api.interceptor import TtnnCall, unobserved
from opvary.ttnn_api.mesh import is_distributed, mesh_of_call, mesh_of_device, mesh_of_tensor


@dataclass(frozen=True)
class Reading:
    """A ttnn tensor's values on the host."""

    values: torch.Tensor
    padding: float | None = None  # the largest value in the tile padding, unless it is all zero
    mesh: MeshShape | None = None  # if set, `values` are its shards, stacked by chip

    def on_every_chip(self, mesh: MeshShape | None) -> Reading:
        """Return the reading of an operand of a call on `mesh`. One host tensor serves all the chips."""
        if mesh is None or self.mesh:
            return self
        return Reading(torch.stack([self.values] * math.prod(mesh)), self.padding, mesh)


@dataclass(frozen=True)
class HostCopyOfCall:
    """A ttnn call as plain data, with copies of its tensors by operand name."""

    variation: Variation
    readings: dict[str, Reading]
    device: Any = None  # the one that its tensors are on

    @property
    def tensors(self) -> list[torch.Tensor]:
        """The tensors in argument order, as `GivenTensors` takes them."""
        return ordered_tensors(self.variation, {name: read.values for name, read in self.readings.items()})


def is_stand_in(ttnn: Any) -> bool:
    """Return whether this ttnn is the `model` target."""
    return "decorators" not in vars(ttnn)


def tensor_id(tensor: Any) -> int:
    """Return ttnn's id of a tensor, which its aliases share. The `model` target has none, so it gives Python's."""
    return tensor.tensor_id if hasattr(type(tensor), "tensor_id") else id(tensor)


def read_tensor(tensor: Any) -> Reading:
    """Copy a ttnn tensor to the host, and look at its tile padding."""
    is_on_device = tensor.device() is not None
    host = tensor.cpu() if is_on_device else tensor
    parts = sys.modules["ttnn"].get_device_tensors(host) if is_distributed(tensor) else [host]
    shards = [_read_shard(part, is_on_device=is_on_device) for part in parts]
    if len(shards) == 1:
        return shards[0]
    mesh = mesh_of_tensor(tensor)
    if len(shards) != math.prod(mesh):
        raise InvalidVariation("a tensor is on only some of the mesh's chips")
    paddings = [shard.padding for shard in shards if shard.padding is not None]
    padding = max(paddings, key=lambda value: math.inf if math.isnan(value) else abs(value), default=None)
    return Reading(torch.stack([shard.values for shard in shards]), padding, mesh)


def _read_shard(host: Any, *, is_on_device: bool) -> Reading:
    values = host.to_torch().as_subclass(torch.Tensor)
    if values.dtype in (torch.uint16, torch.uint32):
        values = values.long()
    elif not is_on_device:
        values = values.clone()  # it may share memory with the program's own tensor
    has_padding = host.layout.name == "TILE" and 0 < values.numel() < math.prod(host.padded_shape)
    return Reading(values, _largest_padding(host) if has_padding and is_on_device else None)


def _largest_padding(host: Any) -> float | None:
    padded = host.to_torch_with_padded_shape().as_subclass(torch.Tensor)
    padded = padded.clone() if padded.is_floating_point() else padded.double()
    padded[(..., *(slice(size) for size in (1, 1, *host.shape)[-padded.dim() :]))] = 0
    low, high = map(float, padded.aminmax())
    return (low if -low > high else high) or None


def describe_call(call: TtnnCall) -> tuple[Variation, dict[str, Any]]:
    """Return a call as a variation, and its ttnn tensors by operand name. Raises `InvalidVariation`."""
    op, _, args, schema = call.encoded
    arguments = {
        name: list(value) if isinstance(value, tuple) else value for name, value in call.arguments.items()
    }
    operands, specs = by_operand_name(arguments), named_tensors(args)
    live = {name: operands[name] for name in specs}
    first_names: dict[Any, str] = {}
    aliases = {}
    for name, tensor in live.items():
        first = first_names.setdefault((tensor_id(tensor), specs[name].shape), name)
        if first != name:
            aliases[name] = replace(specs[name], same_as=first)
    return Variation(op, with_operands(args, aliases), schema=schema), live


def read_call(ttnn: Any, op: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> HostCopyOfCall:
    """Copy a call with ttnn's own arguments to the host. Raises `InvalidVariation`.

    Its tensors must be ttnn's. Do this before an in-place call is made.
    """
    try:
        function = find_attribute(ttnn, op.removeprefix("ttnn."))
    except AttributeError:
        function = None  # the table of signatures may still know it
    variation, live = describe_call(TtnnCall(ttnn, op, function, tuple(args), dict(kwargs)))
    if freed := [name for name, tensor in live.items() if not tensor.is_allocated()]:
        raise InvalidVariation(f"argument {freed[0]!r} has been deallocated")
    device = next(filter(None, (tensor.device() for tensor in live.values())), None)
    if device is not None:
        recorded = RecordedDevice(chip_of(device), mesh=mesh_of_call(device, live.values()))
        variation = replace(variation, device=recorded)
    mesh = variation.device.mesh
    return HostCopyOfCall(
        variation, {name: read_tensor(tensor).on_every_chip(mesh) for name, tensor in live.items()}, device
    )


def ordered_tensors(variation: Variation, values: Mapping[str, torch.Tensor]) -> list[torch.Tensor]:
    """Return a call's tensors in argument order, in the dtypes that its reference takes."""
    specs = named_tensors(schema_for(variation).specs)
    return [values[name].to(torch_dtype(spec.dtype)) for name, spec in specs.items()]


def placements_of(ttnn: Any, outputs: Sequence[Any]) -> list[TensorSpec]:
    """Return the dtype, layout and memory of each output, or nothing where they are not all known."""
    if is_stand_in(ttnn) or not all(isinstance(output, ttnn.Tensor) for output in outputs):
        return []
    return [encode_tensor(output) for output in outputs]


def observe(ttnn: Any, returned: Any) -> Reply:
    """Return the observation of a call from what it returned: ttnn tensors, or torch copies of them."""
    tensors = [item for item in flat_outputs(returned) if isinstance(item, ttnn.Tensor | torch.Tensor)]
    outputs = [item if isinstance(item, torch.Tensor) else read_tensor(item).values for item in tensors]
    return Reply(outputs=outputs, placements=placements_of(ttnn, tensors))


def _start_trial(variation: Variation, tensors: Sequence[torch.Tensor], options: RunOptions) -> PendingTrial:
    chip, mesh = variation.device.chip, variation.device.mesh
    options = replace(options, arch=chip or options.arch, mesh=mesh_text(mesh) if mesh else None)
    with torch.random.fork_rng(devices=[]):  # the program's own random numbers must not change
        prepared = prepare(variation, options, given=GivenTensors(tensors))
        return PendingTrial.of(prepared, KernelInfo.of_ttnn_op(variation.op), options)


def judge_call(
    variation: Variation,
    tensors: Sequence[torch.Tensor],
    observation: Reply,
    *,
    execute: Execute | None = None,
    options: RunOptions | None = None,
) -> Trial:
    """Judge what a call produced from these inputs. Raises `Unrunnable` if they are too large or invalid.

    With `execute`, the judge may rerun the call on copies to tell `imprecise` from `wrong`.
    """
    return _start_trial(variation, tensors, options or RunOptions()).finish(observation, execute)


def run_on_copies(
    variation: Variation, tensors: Sequence[torch.Tensor], execute: Execute, options: RunOptions
) -> Trial:
    """Make a call on fresh uploads of these inputs, and judge it as a run would. Raises `Unrunnable`."""
    pending = _start_trial(variation, tensors, options)
    trial = pending.finish(execute(pending.prepared.job), execute)
    return with_fix(trial, [trial], execute) if trial.result.outcome == "imprecise" else trial


class _NoTracer(Tracer):
    """Leaves ttnn unpatched. Only kernels need tracing."""

    def __init__(self) -> None:
        self.reset()

    def traced(self, name: str, function: Any) -> Callable[..., Any]:
        return function


@dataclass(frozen=True)
class OnDevice:
    """Runs jobs on a device that the caller has open. Its program cache gains their programs, and loses none."""

    ttnn: Any
    device: Any

    def __call__(self, job: Job) -> Reply:
        if job.origin.mesh != mesh_of_device(self.device):
            return Reply(
                "not_run", (make_reason("said", text="the program's device has other chips than the call"),)
            )
        try:
            with unobserved():
                return self._call(job)
        except Exception as error:
            failure, reason = classify(error, in_ttnn=True)
            return Reply(failure, (reason,))

    def _call(self, job: Job) -> Reply:
        transfer = Transfer(
            self.ttnn, self.device, _NoTracer(), job.block_floats, job.dtypes, job.origin.mesh
        )
        replay = TtnnReplay(transfer, job, job.operands, is_model=is_stand_in(self.ttnn))
        placed = replay.upload().placed
        returned = replay.invoke(placed)
        effects = read_back(
            transfer,
            job.operands.args,
            placed,
            returned,
            written=job.operands.written,
            place_again=lambda: replay.upload().placed,
        )
        return replace(observe(self.ttnn, returned), effects=effects, compute=job.compute)
