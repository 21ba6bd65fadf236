"""ttnn's reductions and running sums."""

import math
from collections.abc import Callable, Sequence
from enum import Enum

import torch

from opvary.arithmetic.matrix_unit import rounded_sum
from opvary.arithmetic.rounding import keep_mantissa
from opvary.ops.compute import Compute
from opvary.targets.model.api import provide, require
from opvary.targets.model.packing import packed
from opvary.targets.model.tensor import Tensor
from opvary.targets.model.types import DataType, Layout, default_compute

Reducer = Callable[[torch.Tensor, list[int], Compute, bool], torch.Tensor]


def _sum(values: torch.Tensor, dims: list[int], compute: Compute, _correction: bool) -> torch.Tensor:
    return (
        rounded_sum(values, dims, compute) if values.is_floating_point() else values.sum(dims, keepdim=True)
    )


def _mean(values: torch.Tensor, dims: list[int], compute: Compute, _correction: bool) -> torch.Tensor:
    if values.dtype == torch.float32 and compute.fp32_accumulate:  # ttnn leaves this one to the vector unit
        return values.mean(dims, keepdim=True)
    return rounded_sum(values, dims, compute) / math.prod(values.shape[dim] for dim in dims)


def _variance(values: torch.Tensor, dims: list[int], _compute: Compute, correction: bool) -> torch.Tensor:
    centred = values.float() - values.float().mean(dims, keepdim=True)
    return centred.square().sum(dims, keepdim=True) / (
        math.prod(values.shape[dim] for dim in dims) - correction
    )


def _as_matrix_unit_input(values: torch.Tensor) -> torch.Tensor:
    """Keep ten mantissa bits of a float32, which is all that the matrix unit reads."""
    return keep_mantissa(values, 10) if values.dtype == torch.float32 else values


_REDUCERS: dict[str, Reducer] = {
    "sum": _sum,
    "mean": _mean,
    "max": lambda values, dims, *_: _as_matrix_unit_input(values).amax(dims, keepdim=True),
    "min": lambda values, dims, *_: _as_matrix_unit_input(values).amin(dims, keepdim=True),
    "var": _variance,
    "std": lambda *args: _variance(*args).sqrt(),
}


def _provide_reduction(name: str, reducer: Reducer) -> None:
    @provide(name)
    def reduce(
        input_tensor: Tensor,
        dim: int | Sequence[int] | None = None,
        keepdim: bool = False,
        *,
        compute_kernel_config: Compute | None = None,
        scalar: float = 1.0,
        correction: bool = True,
    ) -> Tensor:
        dtype, values = input_tensor.dtype, input_tensor.values
        takes_integers = dtype == DataType.INT32 and name in ("sum", "max", "min")
        require(dtype.is_float or takes_integers, f"{name} does not take {dtype.value}")
        compute = compute_kernel_config or default_compute(name, dtype.value)
        if values.ndim == 0 and name in ("max", "min") and scalar == 1:  # ttnn only copies it
            return input_tensor.like(values)
        if values.ndim == 0:
            values, dim, keepdim = values[None], 0, False
        axes = [dim] if isinstance(dim, int) else dim or range(values.ndim)
        require(all(-values.ndim <= axis < values.ndim for axis in axes), "the dimension is out of range")
        dims = [axis % values.ndim for axis in axes]
        result = reducer(values if scalar == 1 else values.float() * scalar, dims, compute, correction)
        return packed(result if keepdim else result.squeeze(dims), dtype)


for _entry in _REDUCERS.items():
    _provide_reduction(*_entry)


@provide("prod")
def prod(input_tensor: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    require(input_tensor.dtype.is_float, f"prod does not take {input_tensor.dtype.value}")
    values = input_tensor.values.float()
    return packed(values.prod() if dim is None else values.prod(dim, keepdim), input_tensor.dtype)


@provide("argmax")
def argmax(input_tensor: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    require(dim is not None or input_tensor.layout == Layout.ROW_MAJOR, "without a dim, it must be row-major")
    dtype = input_tensor.dtype
    takes_integers = input_tensor.layout == Layout.ROW_MAJOR and dtype != DataType.UINT8
    require(dtype.is_float or takes_integers, f"argmax does not take {dtype.value} in this layout")
    return Tensor(input_tensor.values.argmax(dim, keepdim), DataType.UINT32, Layout.ROW_MAJOR)


def _provide_cumulative(name: str) -> None:
    @provide(name, into="out")
    def accumulate(
        input: Tensor, dim: int, *, dtype: DataType | None = None, reverse_order: bool = False
    ) -> Tensor:
        require(input.layout == Layout.TILE, "the tensor must be in the tile layout")
        dtype = dtype or input.dtype
        require(dtype != DataType.UINT8, f"{name} does not take uint8")
        values = input.values.to(torch.float32 if dtype.is_float else torch.int64)
        flipped = [dim] if reverse_order else []
        return packed(getattr(values.flip(flipped), name)(dim).flip(flipped), dtype)


_provide_cumulative("cumsum")
_provide_cumulative("cumprod")


@provide("LossReductionMode")
class LossReductionMode(Enum):
    NONE = 0
    MEAN = 1
    SUM = 2


def _provide_loss(name: str, elementwise_loss: Callable[[torch.Tensor], torch.Tensor]) -> None:
    @provide(name)
    def loss(
        input_reference: Tensor,
        input_prediction: Tensor,
        *,
        reduction: LossReductionMode = LossReductionMode.NONE,
    ) -> Tensor:
        losses = input_reference.like(
            elementwise_loss(input_reference.values.float() - input_prediction.values.float())
        )
        if reduction == LossReductionMode.NONE:
            return losses
        values = losses.values.float()
        return packed(values.mean() if reduction == LossReductionMode.MEAN else values.sum(), losses.dtype)


_provide_loss("mse_loss", torch.square)
_provide_loss("l1_loss", torch.abs)
