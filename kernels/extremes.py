"""Maximum and minimum, their indices, and `any` and `all`."""

from typing import Any

import torch
import ttnn

from opvary import Meta, kernel

from ._copying import clone_aliased_results
from ._movement import cast, permuted, reshaped, rows
from ._reducing import Dims, reduce, reduced_size


def _extreme(name: str, x: ttnn.Tensor, meta: Meta, config: Any) -> ttnn.Tensor:
    """Reduce `x` with `ttnn.max` or `ttnn.min`, as `name` says."""
    x = cast(x, ttnn.int32) if x.dtype == ttnn.uint8 else x
    return reduce(getattr(ttnn, name), x, meta.args.get("dim"), meta.args.get("keepdim", False), config)


def _extreme_index(name: str, x: ttnn.Tensor, meta: Meta) -> ttnn.Tensor:
    """Return the index of the maximum or the minimum, as `name` says.

    ttnn has no argmin, and its argmax supports every dtype only along the last dimension of a row-major
    tensor.
    """
    dim, rank = meta.args["dim"], len(x.shape)
    x = cast(x, ttnn.int32) if x.dtype == ttnn.uint8 else x
    if name == "min":
        x = ttnn.bitwise_not(x) if x.dtype == ttnn.int32 else ttnn.neg(x)  # -x overflows at the least integer
    if dim is None or rank == 0:
        x = reshaped(rows(x), [1, reduced_size(x, None)])
    else:
        x = permuted(rows(x), [*(axis for axis in range(rank) if axis != dim % rank), dim])
    return reshaped(ttnn.argmax(x, -1), meta.shape)


def _register(name: str) -> None:
    """Register the kernels for the values, the indices and both, where `name` is "max" or "min"."""

    @kernel(f"aten.a{name}.default", f"aten.{name}.default")
    def values(x: ttnn.Tensor, *_: Any, meta: Meta, compute_config: Any) -> ttnn.Tensor:
        return _extreme(name, x, meta, compute_config)

    @kernel(f"aten.arg{name}.default")
    def indices(x: ttnn.Tensor, *_: Any, meta: Meta) -> ttnn.Tensor:
        return _extreme_index(name, x, meta)

    @kernel(f"aten.{name}.dim")
    def both(x: ttnn.Tensor, *_: Any, meta: Meta, compute_config: Any) -> tuple[ttnn.Tensor, ttnn.Tensor]:
        return _extreme(name, x, meta, compute_config), _extreme_index(name, x, meta)


_register("max")
_register("min")


@kernel("aten.aminmax.default")
def aminmax(x: ttnn.Tensor, *_: Any, meta: Meta, compute_config: Any) -> list[ttnn.Tensor]:
    return [_extreme(name, x, meta, compute_config) for name in ("min", "max")]


@kernel(*(f"aten.{name}.{overload}" for name in ("any", "all") for overload in ("default", "dim", "dims")))
@clone_aliased_results
def any_or_all(
    x: ttnn.Tensor, dim: Dims = None, keepdim: bool = False, *, meta: Meta, device: Any
) -> ttnn.Tensor:
    is_all = meta.op.startswith("aten.all")
    if reduced_size(x, None) == 0:
        return ttnn.full(meta.shape, float(is_all), dtype=meta.dtype, layout=ttnn.TILE_LAYOUT, device=device)
    if meta.args["self"].dtype != torch.bool:
        x = cast(ttnn.nez(cast(x, ttnn.int32) if x.dtype == ttnn.uint8 else x), ttnn.bfloat16)
    reduction = ttnn.min if is_all else ttnn.max
    # Here, unlike in other reductions, an empty list of dimensions means none.
    y = x if dim == [] else reduce(reduction, x, dim, keepdim, None)
    return cast(y, meta.dtype)
