"""Judging what is specific to a ttnn call: its output's placement, block floats and ambiguous arguments."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from opvary.data.reason import Reason, make_reason
from opvary.data.tensor import BLOCK_FLOATS, TILE, Config, TensorSpec
from opvary.data.variation import tensors_in
from opvary.ops import Call
from opvary.ops.block_floats import block_steps, to_block_float
from opvary.ops.placement import (
    expected_float_dtype,
    requested_dtype,
    requested_layout,
    requested_memory,
    requested_tile,
)
from opvary.verdict.reference import Reference, reference_of

Outputs = Sequence[torch.Tensor | None]


def placement_fault(call: Call, placements: Sequence[TensorSpec]) -> Reason | None:
    """Return how the first output differs from the dtype, layout or memory that the call asked for.

    A tensor that the call writes is already placed.
    """
    if not placements or call.record.reference is None or call.written:
        return None
    got, specs = placements[0], call.specs
    pairs = {
        "dtype": (got.dtype, requested_dtype(specs)),
        "layout": (got.layout, requested_layout(specs) or call.record.layout),
        "tile": (got.tile or (TILE, TILE), requested_tile(specs) if got.layout == "tile" else None),
        "memory": _comparable_memories(
            got.memory or "dram", requested_memory(specs), whole=call.record.places_shards
        ),
    }
    for what, (actual, asked) in pairs.items():
        if asked is not None and actual != asked and actual != "host":
            return make_reason("placement", what=what, got=str(actual), asked=str(asked))
    return None


def _comparable_memories(got: Any, asked: Any, *, whole: bool) -> tuple[Any, Any]:
    """Describe the actual and the requested memory as texts that must be equal.

    The shards count only with `whole`. Most ops take just the sharding scheme, and choose the shards
    themselves.
    """
    if not (isinstance(got, Config) and isinstance(asked, Config)):
        return _describe_scheme(got), asked and _describe_scheme(asked)
    # ttnn reports a simpler scheme where one fits, as for blocks on a single row of cores.
    if asked["memory_layout"] in ("BLOCK_SHARDED", "ND_SHARDED"):
        got = got.changed(memory_layout=asked["memory_layout"])
    if whole and "shard_shape" in asked and asked["memory_layout"] != "ND_SHARDED":
        return _describe_shards(got, with_cores="grid" in asked), _describe_shards(
            asked, with_cores="grid" in asked
        )
    return _describe_scheme(got), _describe_scheme(asked)


def _describe_scheme(memory: Any) -> str:
    if isinstance(memory, str):
        return memory
    return f"{memory['memory_layout']} in {memory['buffer_type']}".lower()


def _describe_shards(memory: Config, *, with_cores: bool) -> str:
    orientation = memory.get("orientation", "ROW_MAJOR").lower()
    text = f"{_describe_scheme(memory)}, as {list(memory.get('shard_shape', ()))} in {orientation} order"
    cores = sum((x1 - x0 + 1) * (y1 - y0 + 1) for x0, y0, x1, y1 in memory.get("grid", ()))
    return f"{text} on {cores} cores" if with_cores else text


def unchecked_reason(call: Call) -> Reason | None:
    """Return why right values do not show that this call did all that it was asked to do."""
    if call.record.unchecked is None:
        return None
    output = call.with_tensors(lambda tensor: tensor.to("meta")).outputs()[0]
    assert output is not None
    found = call.record.unchecked(call.specs, output.shape)
    return make_reason("unchecked", argument=found[0], why=found[1]) if found else None


def reference_for_outputs(
    reference: Reference, outputs: Outputs, placements: Sequence[TensorSpec] = ()
) -> Reference:
    """Adapt the reference to the output's dtype, and to the way in which ttnn read any ambiguous argument."""
    first, expected = outputs[0] if outputs else None, reference.values[0]
    if first is None or expected is None or first.shape != expected.shape:
        return reference
    nearest = _nearest_reading(reference, first)
    blocks = _block_format(nearest, placements)
    return replace(nearest, block_floats=blocks is not None, is_coarse=blocks == "bfloat4_b")


def mask_unspecified(
    reference: Reference, position: int, got: torch.Tensor, expected: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return both tensors with zeros at the elements that the op leaves unspecified."""
    rule = reference.record.unspecified_elements
    call = reference.call
    mask = rule(call.args | {"mesh": call.mesh_operands}) if rule and position == 0 else None
    return (got, expected) if mask is None else (torch.where(mask, 0, got), torch.where(mask, 0, expected))


def without_coarse_rounding(got: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    """Remove up to one bfloat4_b step from each error. That storage error alone would exceed any budget."""
    step = torch.maximum(*(block_steps(tensor, "bfloat4_b") for tensor in (got, expected))).double()
    return got.double() - (got.double() - expected).clamp(-step, step)


def _nearest_reading(reference: Reference, got: torch.Tensor) -> Reference:
    """Return the reference, among those for `alternative_arguments`, that is closest to the output."""
    call = reference.call
    if call.record.alternative_arguments is None:
        return reference
    declared = [None if dtype is None else torch.empty(0, dtype=dtype) for dtype in reference.dtypes]
    readings = call.record.alternative_arguments(call.args, call.specs)
    found = (reference_of(replace(call, args=call.args | changes), declared) for changes in readings)
    others = (replace(reference, call=other.call, values=other.values) for other in found)

    def distance(reading: Reference) -> float:
        assert reading.values[0] is not None
        return float((got - reading.values[0]).nan_to_num(0).square().sum())

    return min([reference, *others], key=distance)


def _block_format(reference: Reference, placements: Sequence[TensorSpec]) -> str | None:
    """Return the output's block-float dtype, or None if it has none or loses nothing in it.

    The reference uses the inputs as they are stored, so an input's block format excuses no error.
    """
    specs = reference.call.specs
    inputs = [spec.dtype for spec in tensors_in(specs)]
    written = [spec.dtype for spec in tensors_in([specs[name] for name in reference.call.written])]
    dtype = requested_dtype(specs) or next(
        iter([*written, *(spec.dtype for spec in placements), expected_float_dtype(specs)]), None
    )
    if dtype not in BLOCK_FLOATS or dtype not in (requested_dtype(specs), *inputs):
        return None
    floats = [value for value in reference.values if value is not None and value.is_floating_point()]
    is_lossless = reference.kind in ("exact", "fill") and all(
        torch.equal(to_block_float(value, dtype), value) for value in floats
    )
    return None if is_lossless else dtype
