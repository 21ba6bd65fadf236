"""sort and top-k."""

import ttnn

from opvary import Meta, kernel

from ._movement import cast, is_empty, nothing, reshaped

Sorted = tuple[ttnn.Tensor, ttnn.Tensor]


@kernel("aten.sort.default")
def sort(x: ttnn.Tensor, dim: int, descending: bool, *, meta: Meta) -> Sorted:
    if is_empty(meta.shape):
        return _empty(x, meta)
    x, dim = _in_2d(x, dim)
    return _shaped(ttnn.sort(x, dim=dim, descending=descending), meta)


@kernel("aten.argsort.default")
def argsort(x: ttnn.Tensor, dim: int, descending: bool, *, meta: Meta) -> ttnn.Tensor:
    return sort(x, dim, descending, meta=meta)[1]


@kernel("aten.topk.default")
def topk(x: ttnn.Tensor, k: int, dim: int, largest: bool, in_order: bool, *, meta: Meta) -> Sorted:
    if is_empty(meta.shape):
        return _empty(x, meta)
    x, dim = _in_2d(x, dim)
    return _shaped(ttnn.topk(x, k=k, dim=dim, largest=largest, sorted=in_order), meta)


def _in_2d(x: ttnn.Tensor, dim: int) -> tuple[ttnn.Tensor, int]:
    return (x, dim) if len(x.shape) > 1 else (reshaped(x, [1, 1, *x.shape][-2:]), -1)


def _shaped(found: Sorted, meta: Meta) -> Sorted:
    values, indices = found
    return reshaped(values, meta.shape), reshaped(cast(indices, ttnn.int32), meta.shape)


def _empty(x: ttnn.Tensor, meta: Meta) -> Sorted:
    return nothing(x, meta.shape), ttnn.empty(
        meta.shape, dtype=ttnn.int32, layout=x.layout, device=x.device()
    )
