"""Functions of two or three operands, element by element."""

from typing import Any

import torch

from opvary.targets.model.api import NotModelled, output_dtype, provide, require
from opvary.targets.model.elementwise import Function, carry_padding, require_accurate, widened_values
from opvary.targets.model.tensor import Tensor
from opvary.targets.model.types import DataType, Layout

Operand = Tensor | float

_TORCH_NAMES = """
    add subtract sub rsub remainder fmod maximum minimum eq ne gt ge lt le logical_and logical_or logical_xor
    logaddexp logaddexp2 atan2 hypot xlogy bitwise_and bitwise_or bitwise_xor bitwise_left_shift
    bitwise_right_shift
"""
_BINARY: dict[str, Function] = {name: getattr(torch, name) for name in _TORCH_NAMES.split()} | {
    "squared_difference": lambda a, b: (a - b) ** 2,
    "floor_div": torch.floor_divide,
}
_WITHOUT_OUTPUT_TENSOR = ("fmod", "atan2", "hypot", "floor_div")
_ONLY_FLOATS = ("pow", "logaddexp", "logaddexp2", "atan2", "hypot", "xlogy")
_DIVISIONS = ("divide", "floor_div", "fmod")
_COMPARISONS = ("eq", "ne", "gt", "ge", "lt", "le")


def _check_dtype(name: str, operand: Operand) -> None:
    """Refuse an operand whose dtype `ttnn.<name>` does not take."""
    if not isinstance(operand, Tensor):
        return
    refused = {
        DataType.UINT8: name not in _COMPARISONS,
        DataType.UINT16: name in (*_ONLY_FLOATS, *_DIVISIONS, "remainder", "maximum", "minimum", "addcmul"),
        DataType.UINT32: name in (*_ONLY_FLOATS, *_DIVISIONS),
        DataType.INT32: name in _ONLY_FLOATS,
    }
    is_refused = refused.get(operand.dtype, name.startswith("bitwise"))
    require(not is_refused, f"{name} does not take {operand.dtype.value}")


def _check_ternary(name: str, *operands: Operand) -> None:
    """Refuse the tensors that ttnn's ops of three operands do not take."""
    for tensor in operands:
        if isinstance(tensor, Tensor):
            require(tensor.layout == Layout.TILE, f"{name} takes only tiles")
            require(tensor.logical_volume(), f"{name} does not take a tensor with no elements")


def _combine(
    function: Function, *operands: Operand, dtype: DataType | None = None, on_padding: Function | None = None
) -> Tensor:
    """Apply `function` elementwise to tensors and scalars.

    As in ttnn, there is no type promotion: the result has the first tensor's dtype by default, and a scalar
    is converted to a float or an integer to match it. `on_padding` replaces `function` for the tile padding.
    """
    tensors = [operand for operand in operands if isinstance(operand, Tensor)]
    first = tensors[0]
    if any(tensor.dtype.is_float != first.dtype.is_float for tensor in tensors):
        raise NotModelled("the model does not mix integer and floating operands")
    scalar_dtype = torch.float32 if first.dtype.is_float else torch.int64
    values = [
        widened_values(operand) if isinstance(operand, Tensor) else torch.tensor(operand).to(scalar_dtype)
        for operand in operands
    ]
    is_tiled = any(tensor.layout == Layout.TILE for tensor in tensors)
    dtype = output_dtype.get() or dtype
    result = first.like(function(*values), dtype, Layout.TILE if is_tiled else Layout.ROW_MAJOR)
    return carry_padding(result, on_padding or function, *operands)


def _provide_binary(name: str, function: Function) -> None:
    @provide(name, into=None if name in _WITHOUT_OUTPUT_TENSOR else "output_tensor")
    def run(input_tensor_a: Tensor, input_tensor_b: Operand, *, dtype: DataType | None = None) -> Tensor:
        if not isinstance(input_tensor_a, Tensor):
            raise TypeError(f"the first operand of ttnn.{name} must be a tensor")
        _check_dtype(name, input_tensor_a)
        return _combine(function, input_tensor_a, input_tensor_b, dtype=dtype)


for _name, _function in _BINARY.items():
    _provide_binary(_name, _function)


@provide("multiply", "mul", into="output_tensor")
def multiply(
    input_tensor_a: Tensor,
    input_tensor_b: Operand,
    *,
    fast_and_approximate_mode: bool = False,
    dtype: DataType | None = None,
) -> Tensor:
    require_accurate("multiply", fast_and_approximate_mode)
    _check_dtype("multiply", input_tensor_a)
    return _combine(torch.mul, input_tensor_a, input_tensor_b, dtype=dtype)


@provide("divide", "div", into="output_tensor")
def divide(
    input_tensor_a: Tensor,
    input_tensor_b: Operand,
    *,
    fast_and_approximate_mode: bool = False,
    rounding_mode: str | None = None,
    dtype: DataType | None = None,
) -> Tensor:
    require_accurate("divide", fast_and_approximate_mode)
    _check_dtype("divide", input_tensor_a)
    if rounding_mode is None and not input_tensor_a.dtype.is_float:
        dtype = dtype or DataType.FLOAT32
    return _combine(
        lambda a, b: torch.div(a, b, rounding_mode=rounding_mode), input_tensor_a, input_tensor_b, dtype=dtype
    )


@provide("pow", into="output_tensor")
def power(input_tensor: Operand, exponent: Operand) -> Tensor:
    if isinstance(exponent, Tensor):
        _check_dtype("pow", exponent)
    return _combine(torch.pow, input_tensor, exponent)


@provide("addalpha", into="output_tensor")
def addalpha(input_tensor_a: Tensor, input_tensor_b: Tensor, alpha: float) -> Tensor:
    return _combine(lambda a, b: a + alpha * b, input_tensor_a, input_tensor_b)


@provide("subalpha", into="output_tensor")
def subalpha(input_tensor_a: Tensor, input_tensor_b: Tensor, alpha: float) -> Tensor:
    return addalpha(input_tensor_a, input_tensor_b, -alpha)


@provide("addcmul", into="output_tensor")
def addcmul(input_a: Tensor, input_b: Tensor, input_c: Tensor, *, value: float = 1.0) -> Tensor:
    _check_dtype("addcmul", input_a)
    _check_ternary("addcmul", input_a, input_b, input_c)
    return _combine(lambda a, b, c: a + value * b * c, input_a, input_b, input_c)


@provide("addcdiv", into="output_tensor")
def addcdiv(input_a: Tensor, input_b: Tensor, input_c: Tensor, *, value: float = 1.0) -> Tensor:
    return _combine(lambda a, b, c: a + value * b / c, input_a, input_b, input_c)


@provide("lerp", into="output_tensor")
def lerp(input: Tensor, end: Tensor, weight: Operand) -> Tensor:
    return _combine(lambda a, b, weight: a + weight * (b - a), input, end, weight)


@provide("clip")
@provide("clamp", into="output_tensor")
def clamp(input_tensor: Tensor, min: Operand | None = None, max: Operand | None = None) -> Tensor:
    bounds = {name: bound for name, bound in (("min", min), ("max", max)) if bound is not None}
    require(bounds, "clamp needs a bound")
    for bound in bounds.values():
        _check_dtype("minimum", bound)
    return _combine(
        lambda x, *limits: x.clamp(**dict(zip(bounds, limits, strict=True))), input_tensor, *bounds.values()
    )


@provide("where", into="output_tensor")
def where(predicate: Tensor, true_value: Operand, false_value: Operand) -> Tensor:
    """Select by `predicate`, in the dtype of the first value that is a tensor, or else the predicate's."""
    choices: list[Any] = [true_value, false_value]
    _check_ternary("where", predicate, *choices)
    if not any(isinstance(choice, Tensor) for choice in choices):
        choices[0] = predicate.like(torch.tensor(true_value))
    return _combine(
        lambda a, b: torch.where(predicate.values != 0, a, b),
        *choices,
        on_padding=lambda a, b: a if predicate.padding else b,
    )


@provide("prelu")
def prelu(input_tensor_a: Tensor, weight: Operand) -> Tensor:
    if isinstance(weight, Tensor):
        require(weight.logical_volume() == input_tensor_a.shape[1], "prelu needs a weight for each channel")
        weight = weight.like(weight.values.reshape(-1, *[1] * (len(input_tensor_a.shape) - 2)))
    return _combine(lambda x, slope: torch.where(x < 0, x * slope, x), input_tensor_a, weight)
