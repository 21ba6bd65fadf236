"""ttnn's elementwise functions of one tensor, and their gradients."""

from collections.abc import Callable
from contextlib import suppress
from enum import Enum
from typing import Any

import torch
from torch.nn import functional

from opvary.targets.model.api import NotModelled, provide, require
from opvary.targets.model.tensor import Tensor
from opvary.targets.model.types import DataType

Function = Callable[..., torch.Tensor]


def widened_values(tensor: Tensor) -> torch.Tensor:
    """Return the values as float32, as the vector unit holds them, or as int64 for integers."""
    return tensor.values.float() if tensor.dtype.is_float else tensor.values.long()


def float_values(tensor: Tensor, name: str) -> torch.Tensor:
    """Return the values as float32, or raise `NotModelled` for integers.

    ttnn would either refuse integers here, or read their bits as floats.
    """
    if not tensor.dtype.is_float:
        raise NotModelled(f"the model's ttnn.{name} takes only floats")
    return widened_values(tensor)


def carry_padding(result: Tensor, function: Function, *operands: Tensor | float) -> Tensor:
    """Apply an elementwise function to its operands' padding too, since the device computes whole tiles."""
    if result.has_padding:
        is_float = next(operand for operand in operands if isinstance(operand, Tensor)).dtype.is_float
        dtype = torch.float32 if is_float else torch.int64
        paddings = [torch.tensor(_padding_of(operand, result)).to(dtype) for operand in operands]
        with suppress(RuntimeError):  # torch refuses an integer division by zero
            result.padding = function(*paddings).item()
    return result


def _padding_of(operand: Tensor | float, result: Tensor) -> float:
    """Return the value that an operand contributes to the result's padding."""
    if not isinstance(operand, Tensor):
        return operand
    is_broadcast = operand.logical_volume() == 1 < result.logical_volume()
    value: float = operand.item() if is_broadcast else operand.padding
    return value


def _apply(function: Function, tensor: Tensor, values: torch.Tensor) -> Tensor:
    """Return the result of an elementwise function of `tensor`, whose widened values are `values`."""
    return carry_padding(tensor.like(function(values)), function, tensor)


_ANY_DTYPE: dict[str, Function] = {
    "relu": torch.relu,
    "relu6": lambda x: x.clamp(0, 6),
    "abs": torch.abs,
    "neg": torch.neg,
    "sign": torch.sign,
    "signbit": torch.signbit,
    "square": torch.square,
    "identity": torch.clone,
    "logical_not": torch.logical_not,
    "eqz": lambda x: x == 0,
    "nez": lambda x: x != 0,
    "gtz": lambda x: x > 0,
    "gez": lambda x: x >= 0,
    "ltz": lambda x: x < 0,
    "lez": lambda x: x <= 0,
}
_TORCH_NAMES = """
    reciprocal exp2 expm1 sin cos tan asin acos atan sinh cosh asinh acosh atanh erfc erfinv lgamma digamma i0
    frac floor ceil trunc deg2rad rad2deg isnan isinf isfinite isposinf isneginf sigmoid
"""
_FAST_NAMES = "exp log log2 log10 log1p sqrt rsqrt tanh erf"
_FLOATS: dict[str, Function] = {name: getattr(torch, name) for name in _TORCH_NAMES.split()} | {
    "sigmoid_accurate": torch.sigmoid,
    "silu": functional.silu,
    "swish": functional.silu,
    "hardsigmoid": functional.hardsigmoid,
    "hardswish": functional.hardswish,
    "log_sigmoid": functional.logsigmoid,
    "softsign": functional.softsign,
    "tanhshrink": functional.tanhshrink,
}
# These also have a fast mode, whose error is not modelled.
_WITH_FAST_MODE: dict[str, Function] = {name: getattr(torch, name) for name in _FAST_NAMES.split()} | {
    "mish": functional.mish
}
# By name: the function, and its parameters in ttnn's order with ttnn's defaults. `...` is required.
_WITH_PARAMETERS: dict[str, tuple[Function, dict[str, Any]]] = {
    "softplus": (functional.softplus, {"beta": 1.0, "threshold": 20.0}),
    "elu": (functional.elu, {"alpha": 1.0}),
    "celu": (functional.celu, {"alpha": 1.0}),
    "selu": (lambda x, scale, alpha: scale * functional.elu(x, alpha), {"scale": 1.0507, "alpha": 1.67326}),
    "leaky_relu": (functional.leaky_relu, {"negative_slope": ...}),
    "hardtanh": (functional.hardtanh, {"min_val": -1.0, "max_val": 1.0}),
    "hardshrink": (functional.hardshrink, {"lambd": 0.5}),
    "softshrink": (functional.softshrink, {"lambd": 0.5}),
    "threshold": (functional.threshold, {"threshold": ..., "value": ...}),
    "relu_min": (torch.clamp_min, {"lower_limit": ...}),
    "relu_max": (lambda x, limit: x.clamp_max(limit).relu(), {"upper_limit": ...}),
    "rdiv": (lambda x, value: value / x, {"value": ...}),
    "rpow": (lambda x, base: base**x, {"exponent": ...}),
    "logit": (torch.logit, {"eps": None}),
    "round": (lambda x, decimals: x.round(decimals=decimals or 0), {"decimals": None}),
}


def _bind_parameters(
    name: str, defaults: dict[str, Any], args: tuple[Any, ...], named: dict[str, Any]
) -> list[Any]:
    """Return the value of each parameter in `defaults`, in order, from a call's arguments."""
    given = defaults | dict(zip(defaults, args, strict=False)) | named
    if len(args) > len(defaults) or given.keys() != defaults.keys() or ... in given.values():
        raise NotModelled(
            f"the model's ttnn.{name} takes only these parameters: {', '.join(defaults) or 'none'}"
        )
    return list(given.values())


def require_accurate(name: str, fast: bool | None) -> None:
    """Raise `NotModelled` if the fast and approximate mode was requested."""
    if fast:
        raise NotModelled(f"the model has no fast and approximate mode of ttnn.{name}")


def _provide_unary(name: str, function: Function, defaults: dict[str, Any]) -> None:
    @provide(name, into="output_tensor")
    def run(input_tensor: Tensor, *args: Any, **named: Any) -> Tensor:
        if name in _WITH_FAST_MODE:
            require_accurate(name, named.pop("fast_and_approximate_mode", False))
        require(name != "logical_not" or input_tensor.dtype != DataType.UINT8, f"{name} does not take uint8")
        values = widened_values(input_tensor) if name in _ANY_DTYPE else float_values(input_tensor, name)
        parameters = _bind_parameters(name, defaults, args, named)
        return _apply(lambda x: function(x, *parameters), input_tensor, values)


for _name, _function in (_ANY_DTYPE | _FLOATS | _WITH_FAST_MODE).items():
    _provide_unary(_name, _function, {})
for _name, (_function, _defaults) in _WITH_PARAMETERS.items():
    _provide_unary(_name, _function, _defaults)


@provide("GeluVariant")
class GeluVariant(Enum):
    Accurate = "none"
    Tanh = "tanh"


@provide("gelu", into="output_tensor")
def gelu(
    input_tensor: Tensor,
    *,
    variant: GeluVariant = GeluVariant.Accurate,
    fast_and_approximate_mode: bool = False,
) -> Tensor:
    require_accurate("gelu", fast_and_approximate_mode)
    values = float_values(input_tensor, "gelu")
    return _apply(lambda x: functional.gelu(x, approximate=variant.value), input_tensor, values)


@provide("glu")
def glu(input_tensor: Tensor, dim: int = -1) -> Tensor:
    require(len(input_tensor.shape) == 4 and dim in (-1, 3), "glu splits the last of four dimensions")
    return input_tensor.like(functional.glu(float_values(input_tensor, "glu")))


@provide("bitwise_not", into="output_tensor")
def bitwise_not(input_tensor: Tensor) -> Tensor:
    require(input_tensor.dtype == DataType.INT32, "bitwise_not takes only int32")
    return _apply(torch.bitwise_not, input_tensor, input_tensor.values)


@provide("typecast", into="output_tensor")
def typecast(input_tensor: Tensor, dtype: DataType) -> Tensor:
    values = input_tensor.host_values
    if input_tensor.dtype.is_float and dtype == DataType.INT32:  # it saturates, where torch wraps
        values = values.double().clamp(-(2**31), 2**31 - 1)
    return input_tensor.like(values, dtype).with_padding(input_tensor.padding)


_aten = torch.ops.aten
# By name: a function of the gradient and the forward input, and its parameters with ttnn's defaults.
_GRADIENTS: dict[str, tuple[Function, dict[str, Any]]] = {
    "relu": (lambda grad, x: grad * (x > 0), {}),
    "threshold": (lambda grad, x, limit, _: grad * (x > limit), {"min": ..., "max": ...}),
    "sigmoid": (lambda grad, x: _aten.sigmoid_backward(grad, x.sigmoid()), {}),
    "tanh": (lambda grad, x: _aten.tanh_backward(grad, x.tanh()), {}),
    "silu": (_aten.silu_backward, {}),
    "gelu": (lambda grad, x, form: _aten.gelu_backward(grad, x, approximate=form), {"approximate": "none"}),
    "hardsigmoid": (_aten.hardsigmoid_backward, {}),
    "hardswish": (_aten.hardswish_backward, {}),
    "hardtanh": (_aten.hardtanh_backward, {"min": -1.0, "max": 1.0}),
    "leaky_relu": (lambda grad, x, slope: torch.where(x > 0, grad, grad * slope), {"negative_slope": 0.01}),
    "elu": (lambda grad, x, alpha: _aten.elu_backward(grad, alpha, 1, 1, False, x), {"alpha": 1.0}),
    "softplus": (_aten.softplus_backward, {"beta": 1.0, "threshold": 20.0}),
}


def _provide_gradient(name: str, function: Function, defaults: dict[str, Any]) -> None:
    @provide(name, into="input_grad" if name in ("gelu_bw", "silu_bw") else None)
    def run(grad_tensor: Tensor, input_tensor: Tensor, *args: Any, **named: Any) -> list[Tensor]:
        operands = float_values(grad_tensor, name), float_values(input_tensor, name)
        return [grad_tensor.like(function(*operands, *_bind_parameters(name, defaults, args, named)))]


for _name, _row in _GRADIENTS.items():
    _provide_gradient(f"{_name}_bw", *_row)
