"""Building a variation's arguments: with seeded values, or on the meta device."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace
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
from opvary.data.variation import Variation, tensors_in
from opvary.inputs.generator import QUANTILE_SCORES, generate
from opvary.ops import Call, Parameter, record_of, schema_for, schema_of
from opvary.ops.block_floats import to_block_float
from opvary.ops.record import POSITIVE
from opvary.ttnn_api.arguments import with_defaults as filled_in

# Tensix has neither of these, so the reference must start from what the device is given.
_DEVICE_FLOATS = {"float16": "bfloat16", "float64": "float32"}


def torch_dtype(name: str) -> torch.dtype:
    """The one that holds this dtype's values."""
    return getattr(torch, HOST_DTYPES.get(name, name))


def on_device_dtypes(variation: Variation, override: str | None = None) -> Variation:
    """The variation with every floating dtype replaced by `override`, or by the device's nearest."""

    def mapped(name: str) -> str:
        return override or _DEVICE_FLOATS.get(name, name) if name in FLOAT_DTYPES else name

    def convert(value: Any) -> Any:
        if isinstance(value, TensorSpec):
            return replace(value, dtype=mapped(value.dtype))
        return [convert(item) for item in value] if isinstance(value, list) else value

    schema = schema_of(variation.op, variation.schema)
    args = {}
    for name, value in variation.args.items():
        is_dtype = schema.parameters[name].kind in ("ScalarType", "DataType") and isinstance(value, str)
        is_kept = name in record_of(variation.op).float32_arguments
        args[name] = mapped(value) if is_dtype else value if is_kept else convert(value)
    narrowed = {tensor.dtype for tensor in tensors_in(args)} - {t.dtype for t in tensors_in(variation.args)}
    if narrowed & {"bfloat16", *BLOCK_FLOATS}:
        args = {name: _within_bfloat16(value) for name, value in args.items()}
    if args.get("half_to_float"):  # only CUDA's float16 has it
        args["half_to_float"] = False
    return replace(variation, args=args)


def _within_bfloat16(value: Any) -> Any:
    """float32's extremes, common as mask values, lie just outside bfloat16, and torch refuses them."""
    limit = torch.finfo(torch.bfloat16).max
    return max(-limit, min(limit, value)) if isinstance(value, float) else value


_INTEGERS = {"bool": (0, 1), "uint8": (0, 100), "uint16": (0, 100), "uint32": (0, 100)}
# A block rounds its small values to zero, and cannot hold the infinity that a quotient or a logarithm then is.
_FAR_FROM_ZERO = Values("choice", tuple(sign * step / 32 for sign in (-1, 1) for step in range(16, 128)))
_POSITIVE_IN_FOUR_BITS = Values("uniform", (0.5, 3.5))


def default_values(op: str, name: str, place: int, tensor: TensorSpec, args: dict[str, Any]) -> Values:
    """Those of the op's record, else its dtype's. An op with no namespace is ATen's."""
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
    return Values("uniform", _INTEGERS.get(tensor.dtype, (-100, 100)))


_MASK = -1e30  # no activation is as low


def observed_values(spec: TensorSpec) -> Values | None:
    """Of a float tensor, `uniform` holds only the extremes. Real values are rare near those."""
    seen = spec.observed
    if seen is None or seen.kind != "uniform" or spec.dtype not in FLOAT_DTYPES:
        return seen
    low, high = map(to_number, seen.params)
    if low < _MASK:
        return Values("choice", (low, high, high, high))
    return Values("quantiles", tuple(_likely(low, high, score) for score in QUANTILE_SCORES))


def _likely(low: float, high: float, score: float) -> float:
    """A bell about zero, as wide as its nearer end allows; or log-normal, if it lies on one side of zero."""
    reach = QUANTILE_SCORES[-1]
    if abs(score) == reach:
        return low if score < 0 else high
    if low * high > 0:
        return low * (high / low) ** ((score + reach) / (2 * reach))
    width = min(-low, high) or high - low  # one end is zero, as after a ReLU
    return min(max(width * score / reach, low), high)


def build(variation: Variation, seed: int = 0, *, key: str | None = None, observed: bool = False) -> Call:
    """The call with values that depend only on `seed` and `key`, by default the variation's id."""
    filled = schema_for(variation).specs

    def tensor(spec: TensorSpec, name: str, place: int) -> torch.Tensor:
        values = spec.values or (observed_values(spec) if observed else None)
        values = values or default_values(variation.op, name, place, spec, filled)
        try:
            return stored(
                spec,
                generate(
                    values,
                    spec.shape,
                    torch_dtype(spec.dtype),
                    f"{seed}/{key or variation.id}/{name}/{place}",
                ),
            )
        except InvalidVariation as error:
            raise InvalidVariation(f"argument {name!r}: {error}") from None

    return with_related(_call(variation, tensor, "cpu"), filled)


def with_related(call: Call, specs: dict[str, Any]) -> Call:
    """With the tensors that the op's record makes from the others, unless the variation gives their values."""
    args = dict(call.args)
    for name, made in (
        call.record.related(call.args | {"specs": specs}) if call.record.related else {}
    ).items():
        if name not in specs:
            raise InvalidVariation(
                f"the op's `related` function gives {name!r}, which is not one of its arguments"
            )
        if isinstance(spec := specs[name], TensorSpec) and not _is_given(spec):
            if made.shape != spec.shape:
                raise InvalidVariation(
                    f"the op's `related` function gives {name!r} the shape {list(made.shape)}, not {list(spec.shape)}"
                )
            args[name] = stored(spec, made)
    twins = {
        name: args[it.same_as] for name, it in specs.items() if isinstance(it, TensorSpec) and it.same_as
    }
    return Call(call.schema, args | twins)


def _is_given(spec: TensorSpec) -> bool:
    """The range of an index only says which are valid."""
    return spec.values is not None and (spec.dtype in FLOAT_DTYPES or spec.values.kind != "uniform")


def build_meta(variation: Variation) -> Call:
    """The call on tensors that have shapes and strides but no memory."""

    def tensor(spec: TensorSpec, name: str, place: int) -> torch.Tensor:
        if spec.stride is None:
            return torch.empty(spec.shape, dtype=torch_dtype(spec.dtype), device="meta")
        return torch.empty_strided(spec.shape, spec.stride, dtype=torch_dtype(spec.dtype), device="meta")

    return _call(variation, tensor, "meta")


def build_on(variation: Variation, tensors: Iterable[torch.Tensor]) -> Call:
    """The call on these tensors, which are in the order of its arguments."""
    given = iter(tensors)
    return _call(variation, lambda *_: next(given), "cpu")


def torch_value(parameter: Parameter, value: Any, device: str = "cpu") -> Any:
    """An argument that holds no tensor, as torch takes it."""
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


def _call(variation: Variation, tensor: Callable[[TensorSpec, str, int], torch.Tensor], device: str) -> Call:
    def convert(parameter: Parameter, value: Any, place: int = 0) -> Any:
        if isinstance(value, list):
            return [convert(parameter, item, index) for index, item in enumerate(value)]
        if isinstance(value, TensorSpec):
            return tensor(value, parameter.name, place)
        return torch_value(parameter, value, device)

    schema = schema_for(variation)
    return Call(
        schema, {name: convert(schema.parameters[name], value) for name, value in schema.specs.items()}
    )


def stored(spec: TensorSpec, values: torch.Tensor) -> torch.Tensor:
    """The values as this tensor holds them: rounded to its dtype, and with its strides."""
    logical = values.to(torch_dtype(spec.dtype)).contiguous()
    if spec.dtype in ("uint16", "uint32") and (logical >> 8 * DTYPE_BYTES[spec.dtype]).any():
        raise InvalidVariation(
            f"{int(logical.min() if logical.min() < 0 else logical.max())} is not a value of {spec.dtype}"
        )
    held = _strided(spec, logical)
    if spec.dtype not in BLOCK_FLOATS:
        return held
    # An element that lies in several blocks gets a step that suits them all.
    if spec.stride is not None and held.numel() and _overlaps(_unexpanded(spec), spec.stride):
        largest = held.nan_to_num(0, 0, 0).abs().amax().expand(held.shape)
        return _strided(spec, to_block_float(torch.stack([held, largest], -1), spec.dtype)[..., 0])
    return _strided(spec, to_block_float(held, spec.dtype))


def _unexpanded(spec: TensorSpec) -> tuple[int, ...]:
    return tuple(size if step else 1 for size, step in zip(spec.shape, spec.stride or (), strict=True))


def _strided(spec: TensorSpec, logical: torch.Tensor) -> torch.Tensor:
    if spec.stride is None:
        return logical
    # Elements that share a place, as in an expanded tensor, all take the first one's value.
    storage = torch.zeros(spec.storage_size, dtype=logical.dtype)
    own = _unexpanded(spec)
    logical = logical[tuple(slice(size) for size in own)]
    if _overlaps(own, spec.stride):
        places = torch.arange(spec.storage_size).as_strided(own, spec.stride).flatten()
        first = torch.full((spec.storage_size,), len(places) - 1)
        storage = logical.flatten()[first.scatter_reduce(0, places, torch.arange(len(places)), "amin")]
    else:
        storage.as_strided(own, spec.stride).copy_(logical)
    return storage.as_strided(spec.shape, spec.stride)


def _overlaps(shape: tuple[int, ...], stride: tuple[int, ...]) -> bool:
    reach = 0
    for step, size in sorted(zip(stride, shape, strict=True)):
        if size > 1 and step <= reach:
            return True
        reach += step * (size - 1)
    return False
