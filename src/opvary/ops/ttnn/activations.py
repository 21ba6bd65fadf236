"""The functions of one element, which ttnn has both as ops and as activations fused into other ops."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from opvary.ops.call import Unjudged
from opvary.ops.compute import FAST_FLAG
from opvary.ops.record import Args

Function = Callable[..., Tensor]


def _functions_from(names: str, source: Any = torch) -> dict[str, Function]:
    return {name: getattr(source, name) for name in names.split()}


def _selu(x: Tensor, scale: float = 1.0507009873554805, alpha: float = 1.6732632423543772) -> Tensor:
    return scale * functional.elu(x, alpha)


def _softplus(x: Tensor, beta: float = 1, threshold: float = 20) -> Tensor:
    return functional.softplus(x, beta, threshold)


def softcap(x: Tensor, beta: float) -> Tensor:
    return beta * (x / beta).tanh()


def gelu_variant(x: Tensor, variant: str | None) -> Tensor:
    """Compute the GELU that a member of ttnn's `GeluVariant` names. FastLut approximates the accurate one."""
    return functional.gelu(x, approximate="tanh" if variant == "Tanh" else "none")


# A small change of the input moves these only a little, so they can follow a rounded step.
CONTINUOUS: dict[str, Function] = {
    **_functions_from(
        "abs neg square reciprocal sqrt rsqrt exp exp2 expm1 log log2 log10 log1p erf erfc erfinv"
    ),
    **_functions_from("sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh lgamma digamma i0"),
    **_functions_from("sigmoid relu deg2rad rad2deg"),
    **_functions_from("relu6 gelu silu mish hardsigmoid hardswish softsign tanhshrink", functional),
    **_functions_from("elu celu leaky_relu hardtanh softshrink", functional),
    "selu": _selu,
    "softplus": _softplus,
    "identity": torch.clone,
    "log_sigmoid": functional.logsigmoid,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "hardmish": lambda x: x * (x + 2).clamp(0, 2) / 2,
    "cbrt": lambda x: x.sign() * x.abs() ** (1 / 3),
    "relu_max": lambda x, limit: x.clamp_max(limit).relu(),
    "relu_min": torch.clamp_min,
    "power": torch.pow,
    "add_unary_sfpu": torch.add,
    "sub_unary_sfpu": torch.sub,
    "mul_unary_sfpu": torch.mul,
    "div_unary_sfpu": torch.div,
}
# Those that networks put between their layers, the most usual first.
COMMON_ACTIVATIONS = (
    *("relu", "gelu", "gelu_tanh", "silu", "sigmoid", "tanh"),
    *("relu6", "leaky_relu", "hardswish", "hardsigmoid", "mish", "elu"),
)
# How many parameters a fused function takes, at least and at most.
_PARAMETER_COUNTS = {
    **dict.fromkeys(("elu", "celu", "leaky_relu", "softshrink", "relu_max", "relu_min", "power"), (1, 1)),
    **dict.fromkeys(("add_unary_sfpu", "sub_unary_sfpu", "mul_unary_sfpu", "div_unary_sfpu"), (1, 1)),
    **dict.fromkeys(("hardtanh", "selu", "softplus"), (0, 2)),
}
ALL_FACES = 4
_ALIASES = {"recip": "reciprocal", "logsigmoid": "log_sigmoid"}
_NEED_POSITIVE = ("sqrt", "rsqrt", "log", "log2", "log10", "log1p", "power", "reciprocal")
_ACTIVATION_ARGUMENTS = (
    "activation",
    "fused_activation",
    "activations",
    "input_tensor_a_activations",
    "input_tensor_b_activations",
    "ops_chain",
)


def _parse_activations(activations: Any) -> Iterator[tuple[str, list[float]]]:
    """Yield each activation's name and parameters. Accept a name, a `UnaryWithParam` or a list of them."""
    for step in activations if isinstance(activations, list | tuple) else [activations]:
        if step is not None:
            name, params = (step, []) if isinstance(step, str) else (step["op_type"], step.get("params", []))
            name = name.lower().removesuffix("_approx")
            yield _ALIASES.get(name, name), [float(param) for param in params]


def apply_activations(x: Tensor, activations: Any, argument: str) -> Tensor:
    """Apply fused activations in order. Raise `Unjudged`, naming `argument`, for one that is not understood."""
    for name, params in _parse_activations(activations):
        if name == "sigmoid" and params[:1] not in ([], [ALL_FACES]):
            raise Unjudged(argument, "this sigmoid works on only a part of each tile")
        params = params[FAST_FLAG.get(name, -1) + 1 :]
        least, most = _PARAMETER_COUNTS.get(name, (0, 0))
        if name not in CONTINUOUS or not least <= len(params) <= most:
            raise Unjudged(
                argument, f"{name.upper()} with {len(params)} parameters is not known as an activation"
            )
        if not x.is_floating_point() and name not in ("relu", "abs", "neg", "square"):
            raise Unjudged(argument, f"{name.upper()} of integers is not known")
        x = CONTINUOUS[name](x, *params)
    return x


def fused_activations(args: Args) -> list[str]:
    """Return the names of a call's fused activations, including those in its configs."""
    configs = [args.get("program_config") or {}, args.get("conv_config") or {}]
    return [
        name
        for source in (args, *configs)
        for key in _ACTIVATION_ARGUMENTS
        for name, _ in _parse_activations(source.get(key))
    ]


def needs_positive(args: Args) -> bool:
    """Return whether a fused activation needs positive inputs."""
    return any(name in _NEED_POSITIVE for name in fused_activations(args))
