"""Comparisons, logical and bitwise ops, and choosing by a mask."""

from collections.abc import Callable
from typing import Any

import torch
import ttnn

from opvary import Meta, decomposed, kernel

from ._movement import cast
from ._promotion import (
    Operand,
    binary,
    common_dtype,
    computing_dtype,
    is_float,
    last_call,
    promoting_call,
    truth,
)
from ._writing import Output

_COMPARISONS = "eq ne gt ge lt le"
# By op: what it says of any integer.
_FLOAT_TESTS = {"isnan": 0, "isinf": 0, "isposinf": 0, "isneginf": 0, "isfinite": 1}
_CONNECTIVES = "and or xor"
_SHIFTS = {
    "bitwise_left_shift.Tensor bitwise_left_shift.Tensor_Scalar": ttnn.bitwise_left_shift,
    "bitwise_right_shift.Tensor bitwise_right_shift.Tensor_Scalar": ttnn.bitwise_right_shift,
}


def _comparison_kernel(function: Callable[..., Any]) -> Callable[..., ttnn.Tensor]:
    def run(x: ttnn.Tensor, y: Operand, *, meta: Meta, output_tensor: Output = None) -> ttnn.Tensor:
        dtype = common_dtype(meta)
        if dtype.is_floating_point and not isinstance(y, ttnn.Tensor):
            y = torch.tensor(y, dtype=dtype).item()  # torch compares with the rounded scalar
        dtype = computing_dtype(meta, dtype)
        if dtype == ttnn.bfloat8_b and any(getattr(it, "dtype", dtype) != dtype for it in (x, y)):
            dtype = ttnn.bfloat16  # in blocks, the other operand would lose its small values
        # torch rounds a float32 scalar tensor before it compares it with bfloat16.
        mixes = dtype == ttnn.float32 or all(getattr(it, "dtype", None) != ttnn.float32 for it in (x, y))
        return promoting_call(function, meta, output_tensor, dtype, x, y, mixes=mixes)

    return run


def _test_kernel(function: Callable[..., Any], of_integers: int) -> Callable[..., ttnn.Tensor]:
    def run(x: ttnn.Tensor, *, meta: Meta, output_tensor: Output = None) -> ttnn.Tensor:
        if is_float(x.dtype):
            return last_call(function, meta, output_tensor, x.dtype, x)
        return ttnn.full_like(x, float(of_integers), dtype=meta.dtype)

    return run


def _logical_kernel(function: Callable[..., Any]) -> Callable[..., ttnn.Tensor]:
    def run(*operands: ttnn.Tensor, meta: Meta, output_tensor: Output = None) -> ttnn.Tensor:
        truths = [truth(x, it.dtype) for x, it in zip(operands, meta.args.values(), strict=True)]
        return promoting_call(function, meta, output_tensor, ttnn.bfloat16, *truths)

    return run


def _bitwise_kernel(
    of_integers: Callable[..., Any], of_bools: Callable[..., Any]
) -> Callable[..., ttnn.Tensor]:
    def run(x: Operand, y: Operand, *, device: Any, meta: Meta, output_tensor: Output = None) -> ttnn.Tensor:
        function = of_bools if meta.outputs[0].dtype == torch.bool else of_integers
        return binary(function, meta, device, x, y, output_tensor)

    return run


for _name in _COMPARISONS.split():
    kernel(f"aten.{_name}.Tensor", f"aten.{_name}.Scalar")(_comparison_kernel(getattr(ttnn, _name)))
for _name, _answer in _FLOAT_TESTS.items():
    kernel(f"aten.{_name}.default")(_test_kernel(getattr(ttnn, _name), _answer))
for _name in _CONNECTIVES.split():
    _logical = getattr(ttnn, f"logical_{_name}")
    kernel(f"aten.logical_{_name}.default")(_logical_kernel(_logical))
    kernel(f"aten.bitwise_{_name}.Tensor", f"aten.bitwise_{_name}.Scalar")(
        _bitwise_kernel(getattr(ttnn, f"bitwise_{_name}"), _logical)
    )
for _ops, _shift in _SHIFTS.items():
    kernel(*(f"aten.{op}" for op in _ops.split()))(_bitwise_kernel(_shift, _shift))
kernel("aten.logical_not.default")(_logical_kernel(ttnn.logical_not))


@kernel("aten.bitwise_not.default")
def bitwise_not(x: ttnn.Tensor, *, meta: Meta, output_tensor: Output = None) -> ttnn.Tensor:
    if meta.outputs[0].dtype == torch.bool:
        return last_call(ttnn.logical_not, meta, output_tensor, x.dtype, x)
    return last_call(ttnn.bitwise_not, meta, output_tensor, ttnn.int32, cast(x, ttnn.int32))


@kernel("aten.signbit.default")
def signbit(x: ttnn.Tensor, *, meta: Meta, output_tensor: Output = None) -> ttnn.Tensor:
    x = cast(x, computing_dtype(meta, meta.args["self"].dtype))
    return last_call(ttnn.signbit, meta, output_tensor, x.dtype, x)


@kernel("aten.where.self")
def where(
    condition: ttnn.Tensor, x: Operand, y: Operand, *, meta: Meta, output_tensor: Output = None
) -> ttnn.Tensor:
    dtype = computing_dtype(meta, meta.outputs[0].dtype)
    return promoting_call(ttnn.where, meta, output_tensor, dtype, condition, x, y)


@kernel("aten.masked_fill.Scalar", "aten.masked_fill.Tensor")
def masked_fill(
    x: ttnn.Tensor, mask: ttnn.Tensor, value: Operand, *, meta: Meta, output_tensor: Output = None
) -> ttnn.Tensor:
    if meta.outputs[0].dtype == torch.bool:
        value = truth(value, meta.args["value"].dtype) if isinstance(value, ttnn.Tensor) else bool(value)
    return where(mask, value, x, meta=meta, output_tensor=output_tensor)


decomposed("aten.isin.Tensor_Tensor")
