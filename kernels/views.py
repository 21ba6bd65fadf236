"""Ops that give the same elements another shape or order."""

from typing import Any

import ttnn

from opvary import Decline, Meta, kernel

from ._movement import empty_result, expanded, is_empty, permuted, reshaped


@kernel(
    "aten.view.default",
    "aten._unsafe_view.default",
    "aten.reshape.default",
    "aten.flatten.using_ints",
    "aten.unflatten.int",
)
def view(x: ttnn.Tensor, *sizes: Any, meta: Meta) -> ttnn.Tensor:
    return empty_result(x, meta.shape) if is_empty(meta.shape) else ttnn.reshape(x, meta.shape)


@kernel("aten._reshape_alias.default")
def reshape_alias(x: ttnn.Tensor, size: list[int], stride: list[int], *, meta: Meta) -> ttnn.Tensor:
    """Reshape `x`, or decline if the given strides would select other elements than a view does."""
    try:
        steps = zip(size, stride, meta.args["self"].view(size).stride(), strict=True)
        is_view = all(length == 1 or given == expected for length, given, expected in steps)
    except RuntimeError:
        is_view = False
    if not is_view and not is_empty(size):
        raise Decline("the strides are not those of a reshape")
    return view(x, meta=meta)


@kernel("aten.squeeze.default", "aten.squeeze.dim", "aten.squeeze.dims")
def squeeze(x: ttnn.Tensor, dim: int | list[int] | None = None, *, meta: Meta) -> ttnn.Tensor:
    if is_empty(x.shape) or len(x.shape) == len(meta.shape):
        return reshaped(x, meta.shape)
    return ttnn.squeeze(x) if dim is None else ttnn.squeeze(x, dim)


@kernel("aten.unsqueeze.default")
def unsqueeze(x: ttnn.Tensor, dim: int, *, meta: Meta) -> ttnn.Tensor:
    return empty_result(x, meta.shape) if is_empty(x.shape) else ttnn.unsqueeze(x, dim)


@kernel("aten.alias.default", "aten.detach.default", "aten.lift.default", "aten.lift_fresh.default")
def alias(x: ttnn.Tensor) -> ttnn.Tensor:
    return x


@kernel("aten.clone.default")
def clone(x: ttnn.Tensor) -> ttnn.Tensor:
    return x if is_empty(x.shape) else ttnn.clone(x)


@kernel("aten.expand.default")
def expand(x: ttnn.Tensor, size: list[int], implicit: bool, *, meta: Meta) -> ttnn.Tensor:
    return expanded(x, meta.shape)


@kernel("aten.permute.default")
def permute(x: ttnn.Tensor, dims: list[int]) -> ttnn.Tensor:
    return permuted(x, dims)


@kernel("aten.transpose.int", "aten.t.default")
def transpose(x: ttnn.Tensor, first: int = 0, second: int = -1, *, meta: Meta) -> ttnn.Tensor:
    if len(x.shape) < 2 or is_empty(x.shape):
        return reshaped(x, meta.shape)
    return ttnn.transpose(x, first, second)
