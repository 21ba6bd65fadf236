"""sort and top-k."""

import ttnn

from opvary import Meta, kernel

from ._copying import clone_aliased_results
from ._movement import cast, empty_result, is_empty, reshaped

Sorted = tuple[ttnn.Tensor, ttnn.Tensor]


@kernel("aten.sort.default")
@clone_aliased_results
def sort(x: ttnn.Tensor, dim: int, descending: bool, *, meta: Meta) -> Sorted:
    if is_empty(meta.shape):
        return _empty_outputs(x, meta)
    x, dim = _at_least_2d(x, dim)
    return _reshape_outputs(ttnn.sort(x, dim=dim, descending=descending), meta)


@kernel("aten.argsort.default")
def argsort(x: ttnn.Tensor, dim: int, descending: bool, *, meta: Meta) -> ttnn.Tensor:
    return sort(x, dim, descending, meta=meta)[1]


@kernel("aten.topk.default")
@clone_aliased_results
def topk(x: ttnn.Tensor, k: int, dim: int, largest: bool, in_order: bool, *, meta: Meta) -> Sorted:
    if is_empty(meta.shape):
        return _empty_outputs(x, meta)
    x, dim = _at_least_2d(x, dim)
    return _reshape_outputs(ttnn.topk(x, k=k, dim=dim, largest=largest, sorted=in_order), meta)


def _at_least_2d(x: ttnn.Tensor, dim: int) -> tuple[ttnn.Tensor, int]:
    """Return `x` with at least two dimensions, and the matching `dim`."""
    return (x, dim) if len(x.shape) > 1 else (reshaped(x, [1, 1, *x.shape][-2:]), -1)


def _reshape_outputs(outputs: Sorted, meta: Meta) -> Sorted:
    """Reshape values and indices to the op's output shape, with the indices as int32."""
    values, indices = outputs
    return reshaped(values, meta.shape), reshaped(cast(indices, ttnn.int32), meta.shape)


def _empty_outputs(x: ttnn.Tensor, meta: Meta) -> Sorted:
    return empty_result(x, meta.shape), ttnn.empty(
        meta.shape, dtype=ttnn.int32, layout=x.layout, device=x.device()
    )
