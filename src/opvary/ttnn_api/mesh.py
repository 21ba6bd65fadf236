"""Opening a mesh, and reading and setting how a ttnn tensor is placed on it."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import Any

from opvary.data.mesh import MeshShape, Placement, coordinates_of, placement_on
from opvary.data.tensor import InvalidVariation
from opvary.data.variation import DISPATCH_PARAM


def fabric_for(mesh: MeshShape, *, is_ring: bool) -> str:
    """Return the name of the `FabricConfig` to start. Two chips make no ring."""
    return "FABRIC_1D_RING" if is_ring and max(mesh) > 2 else "FABRIC_1D"


def open_device(
    ttnn: Any, params: Mapping[str, Any], mesh: MeshShape | None, *, is_ring: bool = False
) -> Any:
    """Open one chip, or a mesh with its fabric started."""
    if isinstance(dispatch := params.get(DISPATCH_PARAM), str):
        core_type, axis = dispatch.split()
        config = ttnn.DispatchCoreConfig(
            getattr(ttnn.DispatchCoreType, core_type), getattr(ttnn.DispatchCoreAxis, axis)
        )
        params = {**params, DISPATCH_PARAM: config}
    if mesh is None:
        return ttnn.open_device(**{"device_id": 0, **params})
    ttnn.set_fabric_config(getattr(ttnn.FabricConfig, fabric_for(mesh, is_ring=is_ring)))
    try:
        return ttnn.open_mesh_device(ttnn.MeshShape(*mesh), **params)
    except Exception:
        ttnn.set_fabric_config(ttnn.FabricConfig.DISABLED)
        raise


def param_source(value: int | str) -> str:
    """Return the Python source of a recorded device param."""
    if isinstance(value, int):
        return str(value)
    core_type, axis = value.split()
    return f"ttnn.DispatchCoreConfig(ttnn.DispatchCoreType.{core_type}, ttnn.DispatchCoreAxis.{axis})"


def close_device(ttnn: Any, device: Any) -> None:
    """Close what `open_device` opened."""
    if mesh_of_device(device) is None:
        ttnn.close_device(device)
        return
    for submesh in device.get_submeshes():
        ttnn.close_mesh_device(submesh)
    ttnn.close_mesh_device(device)
    ttnn.set_fabric_config(ttnn.FabricConfig.DISABLED)


def mesh_of_device(device: Any) -> MeshShape | None:
    """Return a device's shape, or None if it is one chip, as that of the `model` target always is."""
    has_several = hasattr(type(device), "get_num_devices") and device.get_num_devices() > 1
    return tuple(device.shape) if has_several else None


def mesh_of_call(device: Any, tensors: Iterable[Any]) -> MeshShape | None:
    """Return the mesh that a call with these tensors runs on, or None if it runs on one chip.

    That is so for the tensors that `ttnn.get_device_tensors` returns. Raises `InvalidVariation`.
    """
    mesh = mesh_of_device(device)
    if mesh is None:
        return None
    counts = {len(tensor.device_coords()) for tensor in tensors if tensor.device() is not None}
    if counts <= {math.prod(mesh)}:
        return mesh
    if counts == {1}:
        return None
    raise InvalidVariation("a tensor is on only some of the mesh's chips")


def is_distributed(tensor: Any) -> bool:
    """Return whether a tensor, on the host or the device, is laid out for several chips or is one part of such."""
    return hasattr(type(tensor), "tensor_topology") and len(tensor.tensor_topology().mesh_coords()) > 1


def mesh_of_tensor(tensor: Any) -> MeshShape:
    """Return the shape of the mesh that a tensor is laid out for. One on the host has no device to ask."""
    if (device := tensor.device()) is not None:
        return tuple(device.shape)
    coordinates = map(tuple, tensor.tensor_topology().mesh_coords())
    return tuple(max(positions) + 1 for positions in zip(*coordinates, strict=True))


def placement_of(tensor: Any) -> Placement | None:
    """Return the dimension that is sharded along each axis of the tensor's mesh."""
    if not is_distributed(tensor) or (tensor.device() is not None and len(tensor.device_coords()) == 1):
        return None
    topology = tensor.tensor_topology()
    dims = [getattr(placement, "dim", None) for placement in topology.placements()]
    return placement_on(mesh_of_tensor(tensor), dims, tuple(topology.distribution_shape()))


def set_placement(ttnn: Any, tensor: Any, placement: Placement | None, mesh: MeshShape) -> None:
    """Tell ttnn how a tensor is placed. Its values stay as they are."""
    placements = [
        ttnn.PlacementReplicate() if dim is None else ttnn.PlacementShard(dim)
        for dim in placement or [None] * len(mesh)
    ]
    coordinates = [ttnn.MeshCoordinate(*coordinates_of(chip, mesh)) for chip in range(math.prod(mesh))]
    tensor.update_tensor_topology(ttnn.TensorTopology(ttnn.MeshShape(*mesh), placements, coordinates))
