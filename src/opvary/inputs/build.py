"""Building a variation's arguments: with seeded values, or on the meta device with none."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch

from opvary.inputs.dtypes import torch_dtype
from opvary.inputs.generator import generate
from opvary.inputs.hints import suitable_values
from opvary.inputs.observed import observed_values
from opvary.native import filled as filled_in
from opvary.ops import Call, Parameter, schema_for
from opvary.ops.block_floats import to_block_float
from opvary.variation import DTYPE_BYTES, FLOAT_DTYPES, Invalid, TensorSpec, Variation
from opvary.variation.tensor import BLOCK_FLOATS


def build(variation: Variation, seed: int = 0, *, key: str | None = None, observed: bool = False) -> Call:
    """The call with values that depend only on `seed` and `key`, by default the variation's id."""
    filled = schema_for(variation).specs

    def tensor(spec: TensorSpec, name: str, place: int) -> torch.Tensor:
        values = spec.values or (observed_values(spec) if observed else None)
        values = values or suitable_values(variation.op, name, place, spec, filled)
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
        except Invalid as error:
            raise Invalid(f"argument {name!r}: {error}") from None

    return with_related(_call(variation, tensor, "cpu"), filled)


def with_related(call: Call, specs: dict[str, Any]) -> Call:
    """With the tensors that the op's record makes from the others, unless the variation gives their values."""
    args = dict(call.args)
    for name, made in (
        call.record.related(call.args | {"specs": specs}) if call.record.related else {}
    ).items():
        if name not in specs:
            raise Invalid(f"the op's `related` function gives {name!r}, which is not one of its arguments")
        if isinstance(spec := specs[name], TensorSpec) and not _is_given(spec):
            if made.shape != spec.shape:
                raise Invalid(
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
        raise Invalid(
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
