"""Building a variation's arguments: with seeded values, or on the meta device."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from opvary.data.tensor import (
    BLOCK_FLOATS,
    DTYPE_BYTES,
    FLOAT_DTYPES,
    HOST_DTYPES,
    InvalidVariation,
    TensorSpec,
    Values,
    to_number,
)
from opvary.data.variation import Variation, tensors_in, with_aliases
from opvary.inputs.generator import QUANTILE_SCORES, generate, stored_shard
from opvary.ops import Call, Parameter, record_of, schema_for, schema_of
from opvary.ops.block_floats import to_block_float
from opvary.ops.mesh import MeshOperands
from opvary.ops.record import POSITIVE
from opvary.ttnn_api.arguments import with_defaults as filled_in

# Tensix has neither of these, so the reference must start from what the device is given.
_DEVICE_FLOATS = {"float16": "bfloat16", "float64": "float32"}

_INTEGER_RANGES = {"bool": (0, 1), "uint8": (0, 100), "uint16": (0, 100), "uint32": (0, 100)}
# A block float rounds its small values to zero, and cannot hold the infinity that dividing by them gives.
_FAR_FROM_ZERO = Values("choice", tuple(sign * step / 32 for sign in (-1, 1) for step in range(16, 128)))
_POSITIVE_IN_FOUR_BITS = Values("uniform", (0.5, 3.5))

_MASK_THRESHOLD = -1e30  # a value below this is a mask, since no activation is so low


def torch_dtype(name: str) -> torch.dtype:
    """Return the torch dtype that holds the values of the named dtype on the host."""
    return getattr(torch, HOST_DTYPES.get(name, name))


def on_device_dtypes(variation: Variation, override: str | None = None) -> Variation:
    """Return the variation with every floating dtype replaced by `override`, or by the device's nearest."""

    def device_dtype(name: str) -> str:
        if name not in FLOAT_DTYPES:
            return name
        return override or _DEVICE_FLOATS.get(name, name)

    def convert(value: Any) -> Any:
        if isinstance(value, TensorSpec):
            return replace(value, dtype=device_dtype(value.dtype))
        return [convert(item) for item in value] if isinstance(value, list) else value

    schema = schema_of(variation.op, variation.schema)
    args: dict[str, Any] = {}
    for name, value in variation.args.items():
        if schema.parameters[name].kind in ("ScalarType", "DataType") and isinstance(value, str):
            args[name] = device_dtype(value)
        elif name in record_of(variation.op).float32_arguments:
            args[name] = value
        else:
            args[name] = convert(value)
    old_dtypes = {tensor.dtype for tensor in tensors_in(variation.args)}
    narrowed = {tensor.dtype for tensor in tensors_in(args)} - old_dtypes
    if narrowed & {"bfloat16", *BLOCK_FLOATS}:
        args = {name: _clamp_to_bfloat16(value) for name, value in args.items()}
    if args.get("half_to_float"):  # only CUDA's float16 has it
        args["half_to_float"] = False
    return replace(variation, args=args)


def _clamp_to_bfloat16(value: Any) -> Any:
    """Clamp a float to bfloat16's range.

    float32's extremes, which are common as mask values, lie just outside it, and torch refuses them.
    """
    limit = torch.finfo(torch.bfloat16).max
    return max(-limit, min(limit, value)) if isinstance(value, float) else value


def default_values(op: str, name: str, place: int, tensor: TensorSpec, args: dict[str, Any]) -> Values:
    """Return the distribution for a tensor that gives none: from the op's record, or else by its dtype.

    `place` is the tensor's position in a list of tensors. An op with no namespace is an ATen op.
    """
    record = record_of(op if "." in op else f"aten.{op}")
    values = record.suitable_values(name, place, tensor, args)
    if tensor.dtype in BLOCK_FLOATS:
        if values is None and name == record.divisor:
            return _FAR_FROM_ZERO
        if tensor.dtype == "bfloat4_b" and values == POSITIVE:
            return _POSITIVE_IN_FOUR_BITS
    if values:
        return values
    if tensor.dtype in FLOAT_DTYPES or tensor.dtype.startswith("complex"):
        return Values("normal", (0, 1))
    if record.may_hold_indices(name):
        return Values("fill", (0,))  # it may be an index into anything
    return Values("uniform", _INTEGER_RANGES.get(tensor.dtype, (-100, 100)))


def observed_values(spec: TensorSpec) -> Values | None:
    """Return a distribution like the values that a capture observed, or None if it observed none.

    For a float tensor, `uniform` records only the extremes. Real values are rare near those, so the quantiles
    between them are estimated.
    """
    observed = spec.observed
    if observed is None or observed.kind != "uniform" or spec.dtype not in FLOAT_DTYPES:
        return observed
    low, high = map(to_number, observed.params)
    if low < _MASK_THRESHOLD:
        return Values("choice", (low, high, high, high))
    return Values("quantiles", tuple(_estimate_quantile(low, high, score) for score in QUANTILE_SCORES))


def _estimate_quantile(low: float, high: float, score: float) -> float:
    """Estimate the quantile at a normal `score` from the extremes alone.

    The values are taken to be normal about zero, or log-normal if they all lie on one side of it.
    """
    reach = QUANTILE_SCORES[-1]
    if abs(score) == reach:
        return low if score < 0 else high
    if low * high > 0:
        return low * (high / low) ** ((score + reach) / (2 * reach))
    width = min(-low, high) or high - low  # one end is zero, as after a ReLU
    return min(max(width * score / reach, low), high)


def build(variation: Variation, seed: int = 0, *, key: str | None = None, observed: bool = False) -> Call:
    """Return the call with values that depend only on `seed` and `key`, by default the variation's id.

    With `observed`, the values resemble those that the capture saw. On a mesh, each chip draws its own values
    whatever a tensor's placement, so that a chip that reads another's shard is wrong.
    """
    specs = schema_for(variation).specs

    def make_tensor(chip: int, spec: TensorSpec, name: str, place: int) -> torch.Tensor:
        values = spec.values or (observed_values(spec) if observed else None)
        values = values or default_values(variation.op, name, place, spec, specs)
        tensor_key = chip_key(f"{seed}/{key or variation.id}/{name}/{place}", chip)
        try:
            if values.source and variation.device.mesh:
                return round_to_spec(spec, stored_shard(values.source, spec.shape, chip))
            return round_to_spec(spec, generate(values, spec.shape, torch_dtype(spec.dtype), tensor_key))
        except InvalidVariation as error:
            raise InvalidVariation(f"argument {name!r}: {error}") from None

    return _on_every_chip(
        variation,
        lambda chip: with_related(_assemble_call(variation, partial(make_tensor, chip), "cpu"), specs),
    )


def chip_key(key: str, chip: int) -> str:
    """Return what seeds one chip's values."""
    return f"{key}/chip{chip}" if chip else key


def _on_every_chip(variation: Variation, call_of: Callable[[int], Call]) -> Call:
    """Return the call of the first chip, with the arguments of all the chips if the variation has a mesh."""
    first, mesh = call_of(0), variation.device.mesh
    if mesh is None:
        return first
    others = (call_of(chip).args for chip in range(1, math.prod(mesh)))
    return replace(first, mesh=MeshOperands(mesh, (first.args, *others)))


def with_related(call: Call, specs: dict[str, Any]) -> Call:
    """Return the call with the tensors that the op's record derives from its other arguments.

    A tensor keeps any values that the variation gives it. One with `same_as` becomes the tensor that it
    names.
    """
    args = dict(call.args)
    related = call.record.related(call.args | {"specs": specs}) if call.record.related else {}
    for name, derived in related.items():
        if name not in specs:
            raise InvalidVariation(
                f"the op's `related` function gives {name!r}, which is not one of its arguments"
            )
        if isinstance(spec := specs[name], TensorSpec) and not _has_given_values(spec):
            if derived.shape != spec.shape:
                raise InvalidVariation(
                    f"the op's `related` function gives {name!r} the shape {list(derived.shape)}, not {list(spec.shape)}"
                )
            args[name] = round_to_spec(spec, derived)
    return Call(call.schema, with_aliases(args, specs))


def _has_given_values(spec: TensorSpec) -> bool:
    """Return whether the variation chooses the tensor's values. A range of integers only limits them."""
    return spec.values is not None and (spec.dtype in FLOAT_DTYPES or spec.values.kind != "uniform")


def build_meta(variation: Variation) -> Call:
    """Return the call on meta tensors, which have shapes and strides but no memory."""

    def make_tensor(spec: TensorSpec, name: str, place: int) -> torch.Tensor:
        if spec.stride is None:
            return torch.empty(spec.shape, dtype=torch_dtype(spec.dtype), device="meta")
        return torch.empty_strided(spec.shape, spec.stride, dtype=torch_dtype(spec.dtype), device="meta")

    call = _assemble_call(variation, make_tensor, "meta")
    return _on_every_chip(variation, lambda _: call)


def build_on(variation: Variation, tensors: Iterable[torch.Tensor]) -> Call:
    """Return the call on these tensors, which are in the order of its arguments and, on a mesh, stacked by chip."""
    given = list(tensors)

    def call_of(chip: int) -> Call:
        shards = (tensor[chip] if variation.device.mesh else tensor for tensor in given)
        return _assemble_call(variation, lambda *_: next(shards), "cpu")

    return _on_every_chip(variation, call_of)


def torch_value(parameter: Parameter, value: Any, device: str = "cpu") -> Any:
    """Convert an argument that holds no tensor to the form that torch takes."""
    if parameter.kind == "Device":
        return torch.device(device)
    if value is None:
        return False if parameter.is_placement and not parameter.optional else None
    if isinstance(value, list):
        return [torch_value(parameter, item) for item in value]
    if parameter.kind == "ScalarType":
        return torch_dtype(value)
    if parameter.kind in ("MemoryFormat", "Layout"):
        return getattr(torch, value)
    return value if parameter.kind == "str" else filled_in(value)


def _assemble_call(
    variation: Variation, make_tensor: Callable[[TensorSpec, str, int], torch.Tensor], device: str
) -> Call:
    """Return the call, with `make_tensor(spec, name, place)` in the place of each tensor."""

    def convert(parameter: Parameter, value: Any, place: int = 0) -> Any:
        if isinstance(value, list):
            return [convert(parameter, item, index) for index, item in enumerate(value)]
        if isinstance(value, TensorSpec):
            return make_tensor(value, parameter.name, place)
        return torch_value(parameter, value, device)

    schema = schema_for(variation)
    return Call(
        schema, {name: convert(schema.parameters[name], value) for name, value in schema.specs.items()}
    )


def round_to_spec(spec: TensorSpec, values: torch.Tensor) -> torch.Tensor:
    """Return the values as the tensor `spec` holds them: rounded to its dtype, and with its strides."""
    logical = values.to(torch_dtype(spec.dtype)).contiguous()
    if spec.dtype in ("uint16", "uint32") and (logical >> 8 * DTYPE_BYTES[spec.dtype]).any():
        invalid = logical.min() if logical.min() < 0 else logical.max()
        raise InvalidVariation(f"{int(invalid)} is not a value of {spec.dtype}")
    held = _with_strides(spec, logical)
    if spec.dtype not in BLOCK_FLOATS:
        return held
    # An element that lies in several blocks gets a step that suits them all.
    if spec.stride is not None and held.numel() and _overlaps(_unexpanded_shape(spec), spec.stride):
        largest = held.nan_to_num(0, 0, 0).abs().amax().expand(held.shape)
        return _with_strides(spec, to_block_float(torch.stack([held, largest], -1), spec.dtype)[..., 0])
    return _with_strides(spec, to_block_float(held, spec.dtype))


def _unexpanded_shape(spec: TensorSpec) -> tuple[int, ...]:
    """Return the shape with 1 for each dimension whose stride is 0."""
    return tuple(size if step else 1 for size, step in zip(spec.shape, spec.stride or (), strict=True))


def _with_strides(spec: TensorSpec, logical: torch.Tensor) -> torch.Tensor:
    if spec.stride is None:
        return logical
    # Elements that share a place, as in an expanded tensor, all take the first one's value.
    storage = torch.zeros(spec.storage_size, dtype=logical.dtype)
    own_shape = _unexpanded_shape(spec)
    logical = logical[tuple(slice(size) for size in own_shape)]
    if _overlaps(own_shape, spec.stride):
        places = torch.arange(spec.storage_size).as_strided(own_shape, spec.stride).flatten()
        first = torch.full((spec.storage_size,), len(places) - 1)
        storage = logical.flatten()[first.scatter_reduce(0, places, torch.arange(len(places)), "amin")]
    else:
        storage.as_strided(own_shape, spec.stride).copy_(logical)
    return storage.as_strided(spec.shape, spec.stride)


def _overlaps(shape: tuple[int, ...], stride: tuple[int, ...]) -> bool:
    """Return whether two elements may share a place in the storage."""
    reach = 0
    for step, size in sorted(zip(stride, shape, strict=True)):
        if size > 1 and step <= reach:
            return True
        reach += step * (size - 1)
    return False
