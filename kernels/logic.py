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
    final_call,
    is_float,
    promoting_call,
    to_bool,
)
from ._writing import Output

_COMPARISONS = "eq ne gt ge lt le"
# By op: its result for any integer input.
_FLOAT_TESTS = {"isnan": 0, "isinf": 0, "isposinf": 0, "isneginf": 0, "isfinite": 1}
_LOGICAL_OPS = "and or xor"
_SHIFTS = {
    "bitwise_left_shift.Tensor bitwise_left_shift.Tensor_Scalar": ttnn.bitwise_left_shift,
    "bitwise_right_shift.Tensor bitwise_right_shift.Tensor_Scalar": ttnn.bitwise_right_shift,
}


def _comparison_kernel(function: Callable[..., Any]) -> Callable[..., ttnn.Tensor]:
    """Return a kernel that compares its operands in the dtype that torch would use."""

    def run(x: ttnn.Tensor, y: Operand, *, meta: Meta, output_tensor: Output = None) -> ttnn.Tensor:
        dtype = common_dtype(meta)
        if dtype.is_floating_point and not isinstance(y, ttnn.Tensor):
            y = torch.tensor(y, dtype=dtype).item()  # torch compares with the rounded scalar
        dtype = computing_dtype(meta, dtype)
        if dtype == ttnn.bfloat8_b and any(getattr(operand, "dtype", dtype) != dtype for operand in (x, y)):
            dtype = ttnn.bfloat16  # as a block float, the other operand would lose its small values
        # torch rounds a float32 scalar tensor before it compares it with bfloat16.
        allow_mixed = dtype == ttnn.float32 or all(
            getattr(operand, "dtype", None) != ttnn.float32 for operand in (x, y)
        )
        return promoting_call(function, meta, output_tensor, dtype, x, y, allow_mixed=allow_mixed)

    return run


def _float_test_kernel(function: Callable[..., Any], integer_result: int) -> Callable[..., ttnn.Tensor]:
    """Return a kernel for a test such as `isnan`, which is constant for integer inputs."""

    def run(x: ttnn.Tensor, *, meta: Meta, output_tensor: Output = None) -> ttnn.Tensor:
        if is_float(x.dtype):
            return final_call(function, meta, output_tensor, x.dtype, x)
        return ttnn.full_like(x, float(integer_result), dtype=meta.dtype)

    return run


def _logical_kernel(function: Callable[..., Any]) -> Callable[..., ttnn.Tensor]:
    """Return a kernel that converts its operands to bool and calls `function`."""

    def run(*operands: ttnn.Tensor, meta: Meta, output_tensor: Output = None) -> ttnn.Tensor:
        bools = [to_bool(x, arg.dtype) for x, arg in zip(operands, meta.args.values(), strict=True)]
        return promoting_call(function, meta, output_tensor, ttnn.bfloat16, *bools)

    return run


def _bitwise_kernel(
    integer_function: Callable[..., Any], bool_function: Callable[..., Any]
) -> Callable[..., ttnn.Tensor]:
    """Return a kernel that calls one function for integers and another for bools."""

    def run(x: Operand, y: Operand, *, device: Any, meta: Meta, output_tensor: Output = None) -> ttnn.Tensor:
        function = bool_function if meta.outputs[0].dtype == torch.bool else integer_function
        return binary(function, meta, device, x, y, output_tensor)

    return run


for _name in _COMPARISONS.split():
    kernel(f"aten.{_name}.Tensor", f"aten.{_name}.Scalar")(_comparison_kernel(getattr(ttnn, _name)))
for _name, _answer in _FLOAT_TESTS.items():
    kernel(f"aten.{_name}.default")(_float_test_kernel(getattr(ttnn, _name), _answer))
for _name in _LOGICAL_OPS.split():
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
        return final_call(ttnn.logical_not, meta, output_tensor, x.dtype, x)
    return final_call(ttnn.bitwise_not, meta, output_tensor, ttnn.int32, cast(x, ttnn.int32))


@kernel("aten.signbit.default")
def signbit(x: ttnn.Tensor, *, meta: Meta, output_tensor: Output = None) -> ttnn.Tensor:
    x = cast(x, computing_dtype(meta, meta.args["self"].dtype))
    return final_call(ttnn.signbit, meta, output_tensor, x.dtype, x)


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
        value = to_bool(value, meta.args["value"].dtype) if isinstance(value, ttnn.Tensor) else bool(value)
    return where(mask, value, x, meta=meta, output_tensor=output_tensor)


decomposed("aten.isin.Tensor_Tensor")
