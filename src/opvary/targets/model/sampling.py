"""Random numbers. They have ttnn's distributions, but not its streams."""

from collections.abc import Sequence

import torch

from opvary.ops.compute import Compute
from opvary.targets.model.api import provide, require
from opvary.targets.model.elementwise import floats
from opvary.targets.model.tensor import Tensor
from opvary.targets.model.types import DataType, Device, Layout


def _generator(seed: int | None) -> torch.Generator | None:
    """As in ttnn, a seed repeats its numbers, and 0 gives new ones on each call."""
    return torch.Generator().manual_seed(seed) if seed else None


def _between(shape: Sequence[int], low: float, high: float, seed: int) -> torch.Tensor:
    require(low < high, "the lower bound must be below the upper one")
    return torch.empty(tuple(shape)).uniform_(low, high, generator=_generator(seed))


@provide("rand")
def rand(
    shape: Sequence[int],
    device: Device,
    *,
    dtype: DataType = DataType.BFLOAT16,
    layout: Layout = Layout.TILE,
    low: float = 0.0,
    high: float = 1.0,
    seed: int = 0,
) -> Tensor:
    return Tensor(_between(shape, low, high, seed), dtype, layout)


@provide("randn")
def randn(
    shape: Sequence[int],
    device: Device,
    *,
    dtype: DataType = DataType.BFLOAT16,
    layout: Layout = Layout.TILE,
    compute_kernel_config: Compute | None = None,
    seed: int | None = None,
) -> Tensor:
    return Tensor(torch.randn(tuple(shape), generator=_generator(seed)), dtype, layout)


@provide("uniform")
def uniform(input: Tensor, low: float = 0.0, high: float = 1.0, /, seed: int = 0) -> Tensor:
    return input.overwrite(_between(floats(input, "uniform").shape, low, high, seed))


@provide("bernoulli")
def bernoulli(input: Tensor, seed: int = 0, *, dtype: DataType | None = None) -> Tensor:
    drawn = _between(input.shape, 0, 1, seed) < floats(input, "bernoulli")
    return input.like(drawn, dtype or DataType.FLOAT32)


@provide("experimental.dropout")
def dropout(input_tensor: Tensor, probability: float, scale: float, seed: int) -> Tensor:
    kept = _between(input_tensor.shape, 0, 1, seed) >= probability
    return input_tensor.like(torch.where(kept, floats(input_tensor, "dropout") * scale, 0))
