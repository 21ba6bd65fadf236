"""Helpers shared by the kernels that reduce over dimensions."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import ttnn

Dims = int | Sequence[int] | None


def _reduced_axes(x: ttnn.Tensor, dim: Dims) -> list[int]:
    """Return the axes in `dim`, sorted and non-negative. As in torch, an empty `dim` means all."""
    rank = len(x.shape)
    dims = [dim] if isinstance(dim, int) else list(dim or range(rank))
    return sorted(axis % rank for axis in dims) if rank else []


def reduced_size(x: ttnn.Tensor, dim: Dims) -> int:
    """Return the number of elements that a reduction over `dim` combines into each output."""
    return math.prod(x.shape[axis] for axis in _reduced_axes(x, dim))


def scaled(x: ttnn.Tensor, factor: float) -> ttnn.Tensor:
    """Multiply `x` by `factor`, with no ttnn call if that is 1."""
    return x if factor == 1 else ttnn.multiply(x, float(factor))


def reduce(
    function: Callable[..., ttnn.Tensor],
    x: ttnn.Tensor,
    dim: Dims,
    keepdim: bool,
    config: Any,
    **options: Any,
) -> ttnn.Tensor:
    """Call the ttnn reduction `function` with torch's meaning of `dim`."""
    return function(x, _reduced_axes(x, dim) or None, keepdim, compute_kernel_config=config, **options)


def log_sum_exp(x: ttnn.Tensor, dim: Dims, config: Any) -> ttnn.Tensor:
    """Return log(sum(exp(x))) over `dim`, keeping the reduced dimensions.

    The maximum that is subtracted for stability is clamped to a finite value, because inf - inf is NaN.
    `ttnn.max` keeps only 11 of a float32's 24 bits, so it takes three rounds to subtract all of them.
    """
    shifts = []
    for _ in range(3 if x.dtype == ttnn.float32 else 1):
        shifts.append(ttnn.clamp(reduce(ttnn.max, x, dim, True, config), -3e38, 3e38))
        x = ttnn.subtract(x, shifts[-1])
    result = ttnn.log(reduce(ttnn.sum, ttnn.exp(x), dim, True, config))
    for shift in reversed(shifts):
        result = ttnn.add(result, shift)
    return result
