"""Arithmetic on two or three operands."""

from collections.abc import Callable
from typing import Any

import torch
import ttnn

from opvary import Meta, kernel

from ._promotion import (
    Operand,
    binary,
    computing_dtype,
    is_float,
    promoting_call,
    to_scalar,
)
from ._writing import Output

# By op: its overloads, and ttnn's function.
_BINARY = {
    "mul": ("Tensor Scalar", ttnn.multiply),
    "remainder": ("Tensor Scalar Scalar_Tensor", ttnn.remainder),
    "fmod": ("Tensor Scalar", ttnn.fmod),
    "maximum": ("default", ttnn.maximum),
    "minimum": ("default", ttnn.minimum),
    "logaddexp": ("default", ttnn.logaddexp),
    "logaddexp2": ("default", ttnn.logaddexp2),
    "atan2": ("default", ttnn.atan2),
    "hypot": ("default", ttnn.hypot),
    "xlogy": ("Tensor", ttnn.xlogy),
}


def _binary_kernel(function: Callable[..., Any]) -> Callable[..., ttnn.Tensor]:
    """Return a kernel that calls the binary ttnn `function` with torch's type promotion."""

    def run(x: Operand, y: Operand, *, device: Any, meta: Meta, output_tensor: Output = None) -> ttnn.Tensor:
        return binary(function, meta, device, x, y, output_tensor, allow_mixed=function is ttnn.multiply)

    return run


for _name, (_overloads, _function) in _BINARY.items():
    kernel(*(f"aten.{_name}.{overload}" for overload in _overloads.split()))(_binary_kernel(_function))


def _scaled(operand: Operand, alpha: float) -> Operand:
    if alpha == 1:
        return operand
    if isinstance(operand, ttnn.Tensor):
        return ttnn.multiply(operand, to_scalar(alpha, operand.dtype))
    return operand * alpha


def _with_alpha(plain: Callable[..., Any], fused: Callable[..., Any], alpha: float) -> Callable[..., Any]:
    """Return a function that scales its second operand by `alpha`, using the `fused` op if possible."""

    def run(x: ttnn.Tensor, y: Operand, **options: Any) -> ttnn.Tensor:
        if alpha != 1 and isinstance(y, ttnn.Tensor) and is_float(y.dtype):
            return fused(x, y, float(alpha), **options)
        return plain(x, _scaled(y, alpha), **options)

    return run


@kernel("aten.add.Tensor", "aten.add.Scalar")
def add(
    x: Operand, y: Operand, alpha: float, *, device: Any, meta: Meta, output_tensor: Output = None
) -> ttnn.Tensor:
    plain = ttnn.logical_or if meta.outputs[0].dtype == torch.bool else ttnn.add
    return binary(
        _with_alpha(plain, ttnn.addalpha, alpha), meta, device, x, y, output_tensor, allow_mixed=True
    )


@kernel("aten.sub.Tensor", "aten.sub.Scalar")
def sub(
    x: Operand, y: Operand, alpha: float, *, device: Any, meta: Meta, output_tensor: Output = None
) -> ttnn.Tensor:
    return binary(
        _with_alpha(ttnn.subtract, ttnn.subalpha, alpha), meta, device, x, y, output_tensor, allow_mixed=True
    )


@kernel("aten.rsub.Tensor", "aten.rsub.Scalar")
def rsub(
    x: Operand, y: Operand, alpha: float, *, device: Any, meta: Meta, output_tensor: Output = None
) -> ttnn.Tensor:
    def run(x: ttnn.Tensor, y: Operand, **options: Any) -> ttnn.Tensor:
        return ttnn.rsub(_scaled(x, alpha), y, **options)

    return binary(run, meta, device, x, y, output_tensor, allow_mixed=alpha == 1)


@kernel("aten.div.Tensor", "aten.div.Scalar", "aten.div.Tensor_mode", "aten.div.Scalar_mode")
def div(
    x: Operand,
    y: Operand,
    rounding_mode: str | None = None,
    *,
    device: Any,
    meta: Meta,
    output_tensor: Output = None,
) -> ttnn.Tensor:
    allow_mixed = rounding_mode is None  # rounding needs the full-precision quotient
    return binary(
        ttnn.div, meta, device, x, y, output_tensor, allow_mixed=allow_mixed, rounding_mode=rounding_mode
    )


@kernel("aten.floor_divide.default", "aten.floor_divide.Scalar")
def floor_divide(
    x: Operand, y: Operand, *, device: Any, meta: Meta, output_tensor: Output = None
) -> ttnn.Tensor:
    return div(x, y, "floor", device=device, meta=meta, output_tensor=output_tensor)


@kernel("aten.pow.Tensor_Scalar", "aten.pow.Tensor_Tensor", "aten.pow.Scalar")
def power(
    x: Operand, exponent: Operand, *, device: Any, meta: Meta, output_tensor: Output = None
) -> ttnn.Tensor:
    if meta.outputs[0].is_floating_point() or isinstance(exponent, ttnn.Tensor):
        return binary(ttnn.pow, meta, device, x, exponent, output_tensor)
    return binary(_integer_power, meta, device, x, exponent)


def _integer_power(x: ttnn.Tensor, exponent: int) -> ttnn.Tensor:
    """Raise `x` to a power by repeated squaring, because `ttnn.pow` supports only floats."""
    if exponent < 2:
        return ttnn.clone(x) if exponent else ttnn.ones_like(x)
    even_power = _integer_power(ttnn.multiply(x, x), exponent // 2)
    return ttnn.multiply(even_power, x) if exponent % 2 else even_power


@kernel("aten.lerp.Scalar", "aten.lerp.Tensor")
def lerp(
    start: ttnn.Tensor, end: ttnn.Tensor, weight: Operand, *, meta: Meta, output_tensor: Output = None
) -> ttnn.Tensor:
    return promoting_call(ttnn.lerp, meta, output_tensor, meta.dtype, start, end, weight, allow_mixed=True)


@kernel("aten.addcmul.default")
def addcmul(
    x: ttnn.Tensor, y: ttnn.Tensor, z: ttnn.Tensor, value: float, *, meta: Meta, output_tensor: Output = None
) -> ttnn.Tensor:
    return promoting_call(
        ttnn.addcmul, meta, output_tensor, meta.dtype, x, y, z, value=to_scalar(value, meta.dtype)
    )


@kernel("aten.addcdiv.default")
def addcdiv(
    x: ttnn.Tensor, y: ttnn.Tensor, z: ttnn.Tensor, value: float, *, meta: Meta, output_tensor: Output = None
) -> ttnn.Tensor:
    return promoting_call(
        ttnn.addcdiv, meta, output_tensor, meta.dtype, x, y, z, allow_mixed=True, value=float(value)
    )


@kernel("aten.clamp.default", "aten.clamp.Tensor", "aten.clamp_min.default", "aten.clamp_min.Tensor")
def clamp(
    x: ttnn.Tensor, low: Operand, high: Operand = None, *, meta: Meta, output_tensor: Output = None
) -> ttnn.Tensor:
    dtype = computing_dtype(meta, meta.outputs[0].dtype)
    return promoting_call(ttnn.clamp, meta, output_tensor, dtype, x, low, high)


@kernel("aten.clamp_max.default", "aten.clamp_max.Tensor")
def clamp_max(x: ttnn.Tensor, high: Operand, *, meta: Meta, output_tensor: Output = None) -> ttnn.Tensor:
    return clamp(x, None, high, meta=meta, output_tensor=output_tensor)
