"""Ops that create a tensor. `meta` holds the requested shape and dtype."""

from collections.abc import Callable
from typing import Any

import torch
import ttnn

from opvary import Decline, Meta, kernel

from ._movement import cast
from ._promotion import computing_dtype, full, to_output_dtype, to_scalar
from ._writing import Output, output_kwargs

_CONSTANTS = {0: "zeros zeros_like new_zeros zero", 1: "ones ones_like new_ones"}
# By op: the argument that holds the value.
_FILLS = {
    "full.default": "fill_value",
    "full_like.default": "fill_value",
    "new_full.default": "fill_value",
    "fill.Scalar": "value",
    "scalar_tensor.default": "s",
}
_EMPTY = (
    "empty.memory_format empty_like.default empty_strided.default new_empty.default new_empty_strided.default"
)


def _fill_kernel(source: int | str) -> Callable[..., ttnn.Tensor]:
    """Return a kernel that fills a tensor. `source` is the value, or the name of its argument."""

    def run(x: Any, *options: Any, device: Any, meta: Meta, output_tensor: Output = None) -> ttnn.Tensor:
        value = meta.args[source] if isinstance(source, str) else source
        value = bool(value) if meta.outputs[0].dtype == torch.bool else value
        if isinstance(x, ttnn.Tensor) and "size" not in meta.args:
            out_kwargs = output_kwargs(output_tensor, meta.dtype, x, keyword="optional_tensor")
            return ttnn.full_like(x, to_scalar(value, meta.dtype), dtype=meta.dtype, **out_kwargs)
        return full(meta.shape, value, meta.dtype, device, output_tensor)

    return run


for _value, _names in _CONSTANTS.items():
    kernel(*(f"aten.{name}.default" for name in _names.split()))(_fill_kernel(_value))
for _op, _argument in _FILLS.items():
    kernel(f"aten.{_op}")(_fill_kernel(_argument))


@kernel(*(f"aten.{op}" for op in _EMPTY.split()))
def empty(*options: Any, device: Any, meta: Meta) -> ttnn.Tensor:
    return ttnn.empty(meta.shape, dtype=meta.dtype, layout=ttnn.TILE_LAYOUT, device=device)


@kernel("aten.arange.default", "aten.arange.start", "aten.arange.start_step", "prims.iota.default")
def arange(*options: Any, device: Any, meta: Meta) -> ttnn.Tensor:
    start, step, (count,) = meta.args.get("start", 0), meta.args.get("step", 1), meta.shape
    placement = {"device": device, "layout": ttnn.TILE_LAYOUT}
    if not meta.outputs[0].is_floating_point() or (start == int(start) and step == int(step)):
        start, step = int(start), int(step)
        dtype = computing_dtype(meta, meta.outputs[0].dtype)
        return cast(ttnn.arange(start, start + count * step, step, dtype=dtype, **placement), meta.dtype)
    steps = ttnn.arange(0, count, 1, dtype=ttnn.float32, **placement)  # ttnn.arange takes only integers
    return cast(ttnn.add(ttnn.multiply(steps, float(step)), float(start)), meta.dtype)


# torch's decomposition counts in uint8, which ttnn cannot reshape.
@kernel("aten.eye.default", "aten.eye.m")
def eye(*options: Any, device: Any, meta: Meta) -> ttnn.Tensor:
    def positions(*shape: int) -> ttnn.Tensor:
        indices = ttnn.reshape(ttnn.arange(0, shape[0] * shape[1], 1, dtype=ttnn.int32), shape)
        return ttnn.to_device(ttnn.to_layout(indices, ttnn.TILE_LAYOUT), device)

    height, width = meta.shape
    return cast(ttnn.eq(positions(height, 1), positions(1, width)), meta.dtype)


@kernel("aten.linspace.default")
def linspace(start: float, end: float, count: int, *options: Any, device: Any, meta: Meta) -> ttnn.Tensor:
    if count < 2:
        return full(meta.shape, start if count else 0, meta.dtype, device)
    placement = {"device": device, "layout": ttnn.TILE_LAYOUT}
    if meta.outputs[0].is_floating_point():
        positions = ttnn.arange(0, count, 1, dtype=ttnn.float32, **placement)
        from_start = ttnn.multiply(ttnn.rsub(positions, count - 1.0), start / (count - 1))
        return cast(ttnn.add(from_start, ttnn.multiply(positions, end / (count - 1))), meta.dtype)
    step, remainder = divmod(int(end) - int(start), count - 1)
    if remainder:
        raise Decline("torch truncates fractional steps of integers from float64, which ttnn lacks")
    positions = ttnn.arange(0, count, 1, dtype=ttnn.int32, **placement)
    return to_output_dtype(ttnn.add(ttnn.multiply(positions, step), int(start)), meta)
