"""Reading and writing by index, and sorting."""

from collections.abc import Sequence
from typing import Any

import torch

from opvary.targets.model.api import provide, require
from opvary.targets.model.tensor import Tensor
from opvary.targets.model.types import DataType, Layout

_UNSIGNED = (DataType.UINT16, DataType.UINT32)


def _positions(index: Tensor, size: int, dtypes: Sequence[DataType]) -> torch.Tensor:
    """Check the dtype of `index`, and return its values modulo `size`.

    The device does not check bounds, so an index that is out of range reads some other element.
    """
    require(index.dtype in dtypes, f"an index must be {' or '.join(dtype.value for dtype in dtypes)}")
    return index.values.long() % size


def _index_dtype(size: int) -> DataType:
    return DataType.UINT16 if size < 2**16 else DataType.UINT32


@provide("embedding")
def embedding(
    input_tensor: Tensor,
    weight: Tensor,
    *,
    padding_idx: int | None = None,
    layout: Layout | None = None,
    dtype: DataType | None = None,
) -> Tensor:
    require(weight.dtype == DataType.BFLOAT16, "the weights must be bfloat16")
    table = weight.values.reshape(-1, weight.shape[-1])
    index = _positions(input_tensor, len(table), (DataType.UINT32, DataType.BFLOAT16))
    return weight.like(table[index if index.ndim == 1 else index.reshape(len(index), -1)], dtype, layout)


@provide("embedding_bw")
def embedding_bw(
    input_tensor: Tensor,
    weight_tensor: Tensor,
    output_gradient_tensor: Tensor,
    *,
    dtype: DataType | None = None,
) -> Tensor:
    gradient, count = output_gradient_tensor, weight_tensor.shape[-2]
    require(input_tensor.shape[-1] % 32 == gradient.shape[-1] % 32 == 0, "the operands must be whole tiles")
    index = _positions(input_tensor, count, (DataType.UINT32, DataType.BFLOAT16)).flatten()
    rows = gradient.values.reshape(len(index), -1).float()
    return gradient.like(torch.zeros(count, rows.shape[1]).index_add_(0, index, rows)[None, None], dtype)


@provide("gather", into="out")
def gather(input: Tensor, dim: int, index: Tensor) -> Tensor:
    require(input.layout == index.layout, "the input and the index must have the same layout")
    if input.layout == Layout.TILE:
        require(input.dtype != DataType.UINT8, "gather does not take uint8 in tiles")
        require(len(input.shape) != 1, "gather does not take a vector in tiles")
    return input.like(input.values.gather(dim, _positions(index, input.shape[dim], _UNSIGNED)))


@provide("scatter")
def scatter(input: Tensor, dim: int, index: Tensor, src: Tensor, *, reduce: str | None = None) -> Tensor:
    require(input.dtype == src.dtype, "input_dtype differs from src_dtype")
    require(reduce in (None, "add", "multiply"), "reduce must be either 'add' or 'multiply'")
    for tensor in (input, index, src):
        is_long = tensor.dtype in (DataType.INT32, DataType.UINT32) and tensor.shape[dim] > 256
        is_refused = tensor.layout == Layout.TILE and (is_long or tensor.dtype == DataType.FLOAT32)
        require(not is_refused, "scatter takes float32, and int32 rows beyond 256, only in rows")
    require(len(input.shape) > 0, "scatter does not take a tensor with no dimensions")
    if input.layout == Layout.TILE:
        input.require_tilizable()
    positions = _positions(index, input.shape[dim], (*_UNSIGNED, DataType.INT32, DataType.UINT8))
    if reduce is None:
        return input.like(input.values.scatter(dim, positions, src.values))
    # Values with the same index are combined in float32, and rounded once.
    base, source = (
        operand.values.float() if operand.dtype.is_float else operand.values for operand in (input, src)
    )
    return input.like(base.scatter_reduce(dim, positions, source, "sum" if reduce == "add" else "prod"))


@provide("scatter_add")
def scatter_add(input: Tensor, dim: int, index: Tensor, src: Tensor) -> Tensor:
    return scatter(input, dim, index, src, reduce="add")


@provide("index_fill")
def index_fill(input: Tensor, dim: int, index: Tensor, value: float) -> Tensor:
    require(input.layout == Layout.ROW_MAJOR and dim >= 0, "index_fill takes rows, and a dim from the front")
    require(
        input.dtype.is_float or input.dtype == DataType.INT32, f"index_fill does not take {input.dtype.value}"
    )
    return input.like(input.values.index_fill(dim, _positions(index, input.shape[dim], _UNSIGNED), value))


@provide("nonzero")
def nonzero(input_tensor: Tensor) -> list[Tensor]:
    """Return the number of nonzero elements, and a zero-padded row with four coordinates for each."""
    require(len(input_tensor.shape) == 4, "non_zero_indices: input must be rank-4")
    coordinates = input_tensor.values.nonzero()
    outputs = (
        (torch.tensor([len(coordinates)]), 8),
        (coordinates.flatten(), 4 * input_tensor.logical_volume()),
    )
    rows = (torch.nn.functional.pad(values, (0, length - len(values))) for values, length in outputs)
    return [Tensor(row.reshape(1, 1, 1, -1), DataType.UINT32, Layout.ROW_MAJOR) for row in rows]


@provide("sort")
def sort(input_tensor: Tensor, dim: int = -1, descending: bool = False) -> list[Tensor]:
    sortable = (DataType.BFLOAT16, DataType.UINT16, DataType.FLOAT32)
    require(input_tensor.dtype in sortable, "Input tensor data type must be BFLOAT16, UINT16, or FLOAT32")
    values, indices = _with_indices(input_tensor, dim, input_tensor.values.sort(dim, descending))
    return [input_tensor.alias() if input_tensor.logical_volume() == 1 else values, indices]


@provide("topk")
def topk(
    input_tensor: Tensor, k: int = 32, dim: int = -1, largest: bool = True, sorted: bool = True
) -> list[Tensor]:
    takes_dtype = input_tensor.dtype in (DataType.BFLOAT16, DataType.BFLOAT8_B)
    require(takes_dtype and input_tensor.layout == Layout.TILE, "topk takes bfloat16 or bfloat8_b in tiles")
    return _with_indices(input_tensor, dim, input_tensor.values.topk(k, dim, largest))


def _with_indices(source: Tensor, dim: int, result: Any) -> list[Tensor]:
    """Convert the result of torch's `sort` or `topk` to ttnn's values and indices."""
    return [
        source.like(result.values),
        source.like(result.indices, _index_dtype((list(source.shape) or [1])[dim])),
    ]
