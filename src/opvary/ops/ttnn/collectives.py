"""Collectives, which move and combine values between the chips of a mesh.

Each reference returns the outputs of one chip, `mesh.chip`, from the operands of all the chips of its group.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from opvary.data.mesh import coordinates_of
from opvary.ops.call import Unjudged
from opvary.ops.mesh import MeshOperands
from opvary.ops.record import Args, Kind
from opvary.ops.ttnn.declare import X, ttnn

# These choose the route, the cores and the memory that carry the values, and how the chips wait for each other.
_TRANSPORT = """subdevice_id num_links topology chunks_per_sync num_workers_per_link num_buffers_per_channel
use_l1_small_for_semaphores use_optimal_ccl_for_llama use_broadcast use_noc1_only intermediate_memory_config
multi_device_global_semaphore barrier_semaphore barrier_semaphores rs_global_semaphores ag_global_semaphores
""".split()  # noqa: SIM905
_REDUCTIONS: dict[str, Callable[[Tensor, int], Tensor]] = {
    "Sum": torch.sum,
    "Mean": torch.mean,
    "Max": torch.amax,
    "Min": torch.amin,
}
# A partial sum is rounded to the tensor's dtype on each chip that it passes through.
_SUM: Kind = "compound"


def collective(names: str, reference: Callable[..., Any], kind: Kind, **facts: Any) -> None:
    """Declare collectives. The contents of the buffers in `mutates` do not affect the result."""
    ignores = [*_TRANSPORT, *facts.get("mutates", ()), *facts.pop("ignores", ())]
    ttnn(names, reference, kind=kind, is_collective=True, ignores=ignores, **facts)


def own_part(whole: Tensor, dim: int, mesh: MeshOperands, cluster_axis: int | None) -> Tensor:
    """Return this chip's share of a tensor that is split evenly over its group."""
    chips = len(mesh.group(cluster_axis))
    if whole.shape[dim] % chips:
        raise Unjudged("dim", f"its size, {whole.shape[dim]}, does not divide among {chips} chips")
    return whole.tensor_split(chips, dim)[mesh.rank(cluster_axis)]


def _chip_at(mesh: MeshOperands, coordinates: list[int], argument: str) -> int:
    for chip in range(len(mesh.args)):
        if list(coordinates_of(chip, mesh.shape)) == coordinates:
            return chip
    raise Unjudged(argument, "the mesh has no such chip")


def _all_gather(mesh: MeshOperands, dim: int, cluster_axis: int | None) -> Tensor:
    return torch.cat(mesh.along(X, cluster_axis), dim)


def _all_gather_reversed(mesh: MeshOperands, dim: int, cluster_axis: int | None) -> Tensor:
    return torch.cat(mesh.along(X, cluster_axis)[::-1], dim)


def _all_broadcast(mesh: MeshOperands, cluster_axis: int | None) -> list[Tensor]:
    return mesh.along(X, cluster_axis)


def _mesh_partition(mesh: MeshOperands, input_tensor: Tensor, dim: int, cluster_axis: int | None) -> Tensor:
    return own_part(input_tensor, dim, mesh, cluster_axis)


def _all_reduce(mesh: MeshOperands, cluster_axis: int | None, math_op: str | None = None) -> Tensor:
    reduction = _REDUCTIONS.get(math_op or "Sum")
    if reduction is None:
        raise Unjudged("math_op")
    shards = torch.stack(mesh.along(X, cluster_axis))
    return reduction(shards, 0).to(shards.dtype)


def _all_reduce_async(
    mesh: MeshOperands,
    cluster_axis: int | None,
    math_op: str | None,
    num_devices: int | None,
    buffer_tensor: Any,
) -> list[Any]:
    if num_devices not in (None, len(mesh.args)):
        raise Unjudged("num_devices", "it is not the number of chips")
    return [_all_reduce(mesh, cluster_axis, math_op), buffer_tensor]


def _reduce_scatter(mesh: MeshOperands, dim: int, cluster_axis: int | None) -> Tensor:
    return own_part(_all_reduce(mesh, cluster_axis), dim, mesh, cluster_axis)


def _reduce_scatter_async(
    mesh: MeshOperands, dim: int, cluster_axis: int | None, persistent_output_buffers: list[Tensor] | None
) -> Any:
    """The second of the persistent buffers receives the result, and the others hold partial sums."""
    result, buffers = _reduce_scatter(mesh, dim, cluster_axis), persistent_output_buffers
    if buffers is None:
        return result
    if len(buffers) < 2:
        raise Unjudged("persistent_output_buffers", "it has no buffer for the output")
    return [buffers[0], result, *buffers[2:]]


def _all_to_all(mesh: MeshOperands, in_dim: int, out_dim: int, cluster_axis: int | None) -> Tensor:
    """Turn a tensor that is sharded on `in_dim` into the same tensor sharded on `out_dim`.

    The generic op's documentation says so in its example, and the opposite in its list of arguments.
    """
    return own_part(_all_gather(mesh, in_dim, cluster_axis), out_dim, mesh, cluster_axis)


def _all_to_all_staged(
    mesh: MeshOperands, in_dim: int, out_dim: int, persistent_intermediate_buffer: Tensor
) -> list[Tensor]:
    return [persistent_intermediate_buffer, _all_to_all(mesh, in_dim, out_dim, None)]


def _broadcast(mesh: MeshOperands, sender_coord: list[int]) -> Tensor:
    return mesh.args[_chip_at(mesh, sender_coord, "sender_coord")][X]


def _outside_senders_group(args: Args) -> Tensor:
    mesh = args["mesh"]
    return torch.tensor(
        _chip_at(mesh, args["sender_coord"], "sender_coord") not in mesh.group(args["cluster_axis"])
    )


def _point_to_point(
    mesh: MeshOperands,
    sender_coord: list[int],
    receiver_coord: list[int],
    output_tensor: Tensor | None,
    intermediate_tensor: Tensor | None,
) -> list[Any]:
    """The receiver gets the sender's shard. On the other chips, a preallocated output keeps its values."""
    sent = _broadcast(mesh, sender_coord)
    is_receiver = mesh.chip == _chip_at(mesh, receiver_coord, "receiver_coord")
    return [sent if is_receiver or output_tensor is None else output_tensor, intermediate_tensor]


def _is_never_written(args: Args) -> Tensor:
    """Return whether this chip's output of `point_to_point` is a new buffer that receives nothing."""
    is_receiver = args["mesh"].chip == _chip_at(args["mesh"], args["receiver_coord"], "receiver_coord")
    return torch.tensor(not is_receiver and args["output_tensor"] is None)


def _intermediate_position(args: Args) -> list[int]:
    """Written arguments come first among the outputs, in the order of the parameters."""
    if args["intermediate_tensor"] is None:
        return []
    return [0 if args["output_tensor"] is None else 1]


_GATHERED = ("persistent_output_buffer", "persistent_output_tensor")

collective("all_gather", _all_gather, "exact")
collective("experimental.all_gather_async", _all_gather, "exact", mutates=_GATHERED)
collective("experimental.all_gather_async_reversed", _all_gather_reversed, "exact", mutates=_GATHERED)
collective("all_broadcast", _all_broadcast, "exact")
collective("mesh_partition", _mesh_partition, "exact")
collective("all_reduce", _all_reduce, _SUM)
collective(
    "experimental.all_reduce_async",
    _all_reduce_async,
    _SUM,
    ignores=["fp32_dest_acc"],
    results=("output_tensor", "buffer_tensor"),
    mutates=("buffer_tensor",),
    unspecified=lambda args: () if args["buffer_tensor"] is None else (0,),
)
collective("reduce_scatter", _reduce_scatter, _SUM)
collective(
    "experimental.reduce_scatter_minimal_async",
    _reduce_scatter_async,
    _SUM,
    mutates=("persistent_output_buffers",),
    unspecified=lambda args: () if args["persistent_output_buffers"] is None else (0, 2),
)
collective("experimental.all_to_all_async_generic", _all_to_all, "exact", mutates=_GATHERED[:1])
collective(
    "experimental.all_to_all_async",
    _all_to_all_staged,
    "exact",
    mutates=("persistent_intermediate_buffer", "persistent_output_buffer"),
    unspecified=(0,),
)
collective(
    "broadcast", _broadcast, "exact", ignores=["cluster_axis"], unspecified_elements=_outside_senders_group
)
collective(
    "point_to_point",
    _point_to_point,
    "exact",
    results=("output_tensor", "intermediate_tensor"),
    mutates=("intermediate_tensor",),
    unspecified=_intermediate_position,
    unspecified_elements=_is_never_written,
)
