"""Ops that sum, multiply, search or sort along dimensions."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from opvary.ops.call import Unjudged
from opvary.ops.record import Args
from opvary.ops.ttnn.activations import Function
from opvary.ops.ttnn.declare import X, like, taking, ttnn


def reduced_dims(x: Tensor, dim: Any) -> list[int]:
    return [dim] if isinstance(dim, int) else list(dim or range(x.ndim))


def _scaled_reduction(reduce: Function, *more: str) -> Function:
    """Make a reference that multiplies the input by `scalar` and then reduces it.

    A negative scalar thus turns a maximum into a minimum. `more` names further integer arguments.
    """

    def reference(x: Tensor, dim: Any, keepdim: bool, scalar: float, *others: Any) -> Tensor:
        scaled = x if scalar == 1 else x * scalar
        options = {name: int(value) for name, value in zip(more, others, strict=True)}
        return reduce(scaled, reduced_dims(x, dim), keepdim=keepdim, **options).to(x.dtype)

    return taking(reference, X, "dim", "keepdim", "scalar", *more)


def _cumulative(accumulate: Function, argument: str) -> Function:
    def reference(x: Tensor, dim: int, reverse_order: bool) -> Tensor:
        running = accumulate(x.flip(dim), dim).flip(dim) if reverse_order else accumulate(x, dim)
        return running.to(x.dtype)

    return taking(reference, argument, "dim", "reverse_order")


def _product(input_tensor: Tensor, dim: int | None, keepdim: bool, output_tensor: Tensor | None) -> Tensor:
    if output_tensor is not None:
        raise Unjudged("output_tensor", "this overload is not known")
    return input_tensor.prod() if dim is None else input_tensor.prod(dim, keepdim)


def _positions_along(x: Tensor, dim: int) -> Tensor:
    """Return each element's own index along `dim`."""
    return torch.arange(x.shape[dim], device=x.device).expand_as(x.movedim(dim, -1)).movedim(-1, dim)


def _topk(input_tensor: Tensor, k: int, dim: int, largest: bool, indices_tensor: Any) -> list[Tensor]:
    if indices_tensor is not None and not input_tensor.is_meta:
        places = _positions_along(input_tensor, dim)
        if indices_tensor.shape != places.shape or (indices_tensor != places).any():
            raise Unjudged("indices_tensor", "it holds other numbers than the places themselves")
    return [
        output.narrow(dim, 0, k) for output in input_tensor.sort(dim=dim, descending=largest, stable=True)
    ]


def _identity_indices(args: Args) -> dict[str, Tensor]:
    """Fill `indices_tensor` with each element's own index, the only contents that the reference understands."""
    given = args["indices_tensor"]
    return {} if given is None else {"indices_tensor": _positions_along(given, args["dim"])}


def _sort(input_tensor: Tensor, dim: int, descending: bool) -> list[Tensor]:
    return list(input_tensor.sort(dim=dim, descending=descending, stable=True))


def _is_scaled(args: Args) -> bool:
    return bool(args.get("scalar", 1) != 1)


for _name in ("sum", "mean"):
    ttnn(_name, _scaled_reduction(getattr(torch, _name)), ignores="correction", **like(_name, self=X))
for _name in ("max", "min"):
    ttnn(
        _name,
        _scaled_reduction(getattr(torch, f"a{_name}")),
        ignores="correction",
        rounds_if=_is_scaled,
        **like(f"a{_name}"),
    )
for _name in ("std", "var"):
    ttnn(_name, _scaled_reduction(getattr(torch, _name), "correction"), **like(_name, self=X))
ttnn(
    "experimental.fast_reduce_nc",
    taking(lambda x, dims: x.sum(dims, keepdim=True), "input", "dims"),
    along=lambda args: args["dims"],
    **like("sum", self="input"),
)
ttnn("prod", _product, **like("prod", self=X))
ttnn(
    "cumsum",
    _cumulative(torch.cumsum, "input"),
    **like("cumsum", self="input"),
    ignores="disable_compensated_sum",
)
ttnn("cumprod", _cumulative(torch.cumprod, X), **like("cumprod", self=X))
ttnn(
    "argmax",
    taking(torch.argmax, X, "dim", "keepdim"),
    **like("argmax", self=X),
    ignores="enable_secondary_dm",
)
# The verdict reads `sorted` and `stable`: they decide which other answers are right too.
ttnn("topk", _topk, ignores="sorted stable", related=_identity_indices, **like("topk", self=X))
ttnn("sort", _sort, ignores="stable", **like("sort", self=X))
