"""Functions of one operand."""

from collections.abc import Callable
from typing import Any

import ttnn

from opvary import Meta, decomposed, kernel

from ._promotion import is_float, unary
from ._writing import Output, output_kwargs

# ttnn has these under torch's names.
_FUNCTIONS = """
    abs neg sign reciprocal sqrt rsqrt exp exp2 expm1 log log2 log10 log1p sin cos tan asin acos atan
    sinh cosh tanh asinh acosh atanh erf erfc erfinv lgamma digamma frac
    sigmoid silu mish hardsigmoid hardswish
"""
_ROUNDINGS = "floor ceil trunc round"


def _function_kernel(function: Callable[..., Any]) -> Callable[..., ttnn.Tensor]:
    """Return a kernel that calls `function` in the output's dtype."""

    def run(x: ttnn.Tensor, *, meta: Meta, output_tensor: Output = None) -> ttnn.Tensor:
        return unary(function, meta, x, output=output_tensor)

    return run


def _rounding_kernel(function: Callable[..., Any]) -> Callable[..., ttnn.Tensor]:
    """Return a kernel that rounds floats with `function`, and copies integers."""

    def run(x: ttnn.Tensor, *, output_tensor: Output = None) -> ttnn.Tensor:
        return function(x, **output_kwargs(output_tensor, x.dtype, x)) if is_float(x.dtype) else ttnn.clone(x)

    return run


for _name in _FUNCTIONS.split():
    kernel(f"aten.{_name}.default")(_function_kernel(getattr(ttnn, _name)))
for _name in _ROUNDINGS.split():
    kernel(f"aten.{_name}.default")(_rounding_kernel(getattr(ttnn, _name)))
kernel("aten.sgn.default")(_function_kernel(ttnn.sign))


@kernel("aten.round.decimals")
def round_decimals(x: ttnn.Tensor, decimals: int, *, output_tensor: Output = None) -> ttnn.Tensor:
    return ttnn.round(x, decimals=decimals, **output_kwargs(output_tensor, x.dtype, x))


@kernel("aten.logit.default")
def logit(x: ttnn.Tensor, eps: float | None, *, meta: Meta, output_tensor: Output = None) -> ttnn.Tensor:
    return unary(ttnn.logit, meta, x, output=output_tensor, eps=eps)


decomposed("aten.nan_to_num.default")
