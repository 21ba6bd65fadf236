"""Reading meshes, placements and semaphores from tt-metal's traces and graph captures."""

from __future__ import annotations

import json
import re
from dataclasses import replace
from typing import Any

from opvary.data.mesh import MeshShape, Placement, placement_on
from opvary.data.tensor import Config, InvalidVariation
from opvary.data.variation import Variation, named_tensors, with_operands
from opvary.ttnn_api.signatures import SEMAPHORE, SUB_DEVICE, Overload, overloads_of

_MESH = re.compile(
    r'(?:"mesh_device_shape": "?|mesh_shape=MeshShape\()\[(\d{1,9}), ?(\d{1,9})\]'
    r'|"shape": \[(\d{1,9}), (\d{1,9})\], "device_ids"|MeshDevice\((\d{1,9})x(\d{1,9}) grid'
)
_PLACEMENTS = re.compile(r"PlacementReplicate|PlacementShard[^-\d]{0,20}(-?\d{1,2})")
_PRINTED_SEMAPHORE = re.compile(r"global_semaphore object|GlobalSemaphore\\?\"?:")
# Master files leave out semaphores. These ops need lists of these lengths, by the end of the op's name.
_SEMAPHORE_COUNTS = {
    "all_gather_async": {"multi_device_global_semaphore": 2},
    "all_gather_async_reversed": {"multi_device_global_semaphore": 2},
    "all_gather_matmul_async": {"multi_device_global_semaphore": 2},
    "reduce_scatter_minimal_async": {"multi_device_global_semaphore": 3},
    "matmul_reduce_scatter_async": {"multi_device_global_semaphore": 3},
    "all_reduce_async": {"barrier_semaphores": 2, "rs_global_semaphores": 3, "ag_global_semaphores": 2},
}


def needs_mesh(op: str, schema: str | None = None) -> bool:
    """Return whether what an op computes on a chip depends on the other chips, or on that chip's position."""
    try:
        return any(overload.keys() & {"topology", "cluster_axis"} for overload in overloads_of(op, schema))
    except InvalidVariation:
        return False


def mesh_in(text: str) -> MeshShape | None:
    """Return the first mesh shape in the JSON of a call or of its executions, even if it has one chip."""
    found = _MESH.search(text)
    return tuple(int(size) for size in found.groups() if size) if found else None


def placement_in(tensor: dict[str, Any]) -> Placement | None:
    """Return a printed tensor's placement. Master files, call files and graphs each have their own keys."""
    fields = tensor.get("tensor_placement") or tensor.get("mesh_device") or tensor
    shape = "shape" if fields is tensor.get("mesh_device") else "mesh_shape"

    def sizes(key: str) -> tuple[int, ...]:
        return tuple(map(int, re.findall(r"\d{1,9}", str(fields.get(key) or ""))))

    printed = str(fields.get("placement") or fields.get("placements"))
    dims = [int(dim) if dim else None for dim in _PLACEMENTS.findall(printed)]
    mesh = sizes("mesh_device_shape") or sizes(shape)
    return placement_on(mesh, dims, sizes("distribution_shape") or mesh) if mesh else None


def printed_semaphores(printed: Any) -> Any:
    """Return new semaphores for an argument that holds some, or else None. Only their addresses are printed."""
    text = printed if isinstance(printed, str) else json.dumps(printed)
    count = len(_PRINTED_SEMAPHORE.findall(text))
    if not count:
        return None
    is_list = count > 1 or text.startswith(("[", "("))
    return [Config(SEMAPHORE)] * count if is_list else Config(SEMAPHORE)


def required_semaphores(op: str, overload: Overload) -> dict[str, Any]:
    """Return new semaphores for the parameters that cannot do without, where their number is known."""
    counts = _SEMAPHORE_COUNTS.get(op.rpartition(".")[2], {})
    semaphores: dict[str, Any] = {}
    for name, parameter in overload.items():
        if parameter.is_required and name in counts:
            semaphores[name] = [Config(SEMAPHORE)] * counts[name]
        elif parameter.is_required and parameter.takes(SEMAPHORE) and not parameter.takes("list"):
            semaphores[name] = Config(SEMAPHORE)
    return semaphores


def substitution_notes(args: dict[str, Any]) -> list[str]:
    """Say what stands in for the call's semaphores and sub-devices."""
    notes = []
    for name, value in args.items():
        first = value[0] if isinstance(value, list) and value else value
        if isinstance(first, Config) and first.type == SEMAPHORE:
            notes.append(f"the trace lost {name}; new semaphores, zero on every core, stand in")
        elif isinstance(first, Config) and first.type == SUB_DEVICE:
            notes.append(f"the trace lost the cores of {name}; the whole grid stands in")
    return notes


def on_one_chip(variation: Variation) -> Variation:
    """Drop the variation's mesh, unless its op needs one. A trace gives each chip's own shapes."""
    if needs_mesh(variation.op, variation.schema):
        return variation
    shards = {name: replace(spec, placement=None) for name, spec in named_tensors(variation.args).items()}
    return replace(
        variation, args=with_operands(variation.args, shards), device=replace(variation.device, mesh=None)
    )
