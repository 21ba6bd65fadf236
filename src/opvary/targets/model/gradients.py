"""ttnn's gradients of activations."""

from typing import Any

import torch

from opvary.targets.model.api import provide
from opvary.targets.model.elementwise import Function, floats, parameter_values
from opvary.targets.model.tensor import Tensor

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
        operands = floats(grad_tensor, name), floats(input_tensor, name)
        return [grad_tensor.like(function(*operands, *parameter_values(name, defaults, args, named)))]


for _name, _row in _GRADIENTS.items():
    _provide_gradient(f"{_name}_bw", *_row)
