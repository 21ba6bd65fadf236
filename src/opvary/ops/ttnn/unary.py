"""Functions of each element of one tensor."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from opvary.data.tensor import Values
from opvary.ops.call import Unjudged
from opvary.ops.probes import small_divisor
from opvary.ops.record import POSITIVE
from opvary.ops.ttnn.activations import (
    ALL_FACES,
    CONTINUOUS,
    Function,
    apply_activations,
    gelu_variant,
    needs_positive,
    softcap,
)
from opvary.ops.ttnn.declare import X, like, taking, ttnn

_DISCONTINUOUS: dict[str, Function] = {
    "eqz": lambda x: x == 0,
    "nez": lambda x: x != 0,
    "gtz": lambda x: x > 0,
    "gez": lambda x: x >= 0,
    "ltz": lambda x: x < 0,
    "lez": lambda x: x <= 0,
    "heaviside": lambda x, value: torch.where(x == 0, value, (x > 0).to(x.dtype)),
    "threshold": functional.threshold,
    "fill": torch.full_like,
}
# Each op's scalar arguments, in the order in which its function takes them.
_PARAMETERS = {
    "elu": "alpha",
    "celu": "alpha",
    "selu": "scale alpha",
    "leaky_relu": "negative_slope",
    "hardtanh": "min_val max_val",
    "softshrink": "lambd",
    "hardshrink": "lambd",
    "softplus": "beta threshold",
    "threshold": "threshold value",
    "relu_max": "upper_limit",
    "relu_min": "lower_limit",
    "heaviside": "value",
    "logit": "eps",
    "fill": "fill_value",
}
# The ATen op whose record applies, if it has another name.
_LIKE = {
    **dict.fromkeys(("eqz", "nez", "gtz", "gez", "ltz", "lez"), "signbit"),
    **dict.fromkeys(("relu_max", "relu_min", "deg2rad", "rad2deg"), "relu"),
    **dict.fromkeys(("hardmish", "softsign", "tanhshrink", "log_sigmoid"), "sigmoid"),
    **dict.fromkeys(("cbrt", "i0"), "exp"),
    "identity": "clone",
    "heaviside": "where",
}
# Fields for the probes of ops that ATen lacks, or whose arguments differ from ATen's.
_OWN_FACTS: dict[str, dict[str, Any]] = {
    "relu_max": {"limits": ("upper_limit",)},
    "relu_min": {"limits": ("lower_limit",)},
    "hardmish": {"kinks": lambda _: (-2,)},
    "i0": {"max_input": 8},  # ttnn documents it for inputs up to 10
    "cbrt": {"max_input": 128},
}
_OPS = """abs neg square reciprocal sqrt rsqrt exp exp2 expm1 log log2 log10 log1p erf erfc erfinv cbrt i0
    sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh lgamma digamma deg2rad rad2deg identity
    relu relu6 relu_max relu_min leaky_relu elu celu selu silu mish softplus softsign log_sigmoid logit
    hardsigmoid hardswish hardmish hardtanh hardshrink softshrink tanhshrink threshold heaviside fill
    floor ceil trunc frac sign signbit isnan isinf isfinite isposinf isneginf logical_not bitwise_not
    eqz nez gtz gez ltz lez"""

for _name in _OPS.split():
    _function = CONTINUOUS.get(_name) or _DISCONTINUOUS.get(_name) or getattr(torch, _name)
    _arguments = _PARAMETERS.get(_name, "").split()
    ttnn(
        _name,
        taking(_function, X, *_arguments),
        **like(_LIKE.get(_name, _name), self=X) | _OWN_FACTS.get(_name, {}),
    )


def _geglu(input_tensor: Tensor, dim: int, variant: str | None) -> Tensor:
    first, second = input_tensor.chunk(2, dim)
    return first * gelu_variant(second, variant)


def _sigmoid(input_tensor: Tensor, vector_mode: int) -> Tensor:
    if vector_mode != ALL_FACES:
        raise Unjudged("vector_mode", "it works on only a part of each tile")
    return input_tensor.sigmoid()


def _round(input_tensor: Tensor, decimals: int | None) -> Tensor:
    if decimals:
        raise Unjudged("decimals", "a value near a tie may rightly go either way")
    return input_tensor.round()


def _clamp(input_tensor: Tensor, min: Any, max: Any) -> Tensor:
    low = input_tensor if min is None else input_tensor.clamp(min=min)
    return low if max is None else low.clamp(max=max)


def _rdiv(input_tensor: Tensor, value: float, rounding_mode: str | None) -> Tensor:
    return torch.div(torch.full_like(input_tensor, value), input_tensor, rounding_mode=rounding_mode)


def _chain(input_tensor: Tensor, ops_chain: list[Any]) -> Tensor:
    return apply_activations(input_tensor, ops_chain, "ops_chain")


def _gated(gate: str) -> Function:
    """Make a reference that multiplies the first half of the input by `gate` of the second half."""

    def gated(input_tensor: Tensor, dim: int) -> Tensor:
        first, second = input_tensor.chunk(2, dim)
        return first * CONTINUOUS[gate](second)

    return gated


def _plus_one(input_tensor: Tensor, skip_negative_entries: bool) -> Tensor:
    if skip_negative_entries:
        return input_tensor + ((input_tensor >= 0) & (input_tensor < torch.iinfo(torch.int32).max))
    return input_tensor + 1


ttnn("gelu", taking(gelu_variant, X, "variant"), **like("gelu", self=X))
ttnn("geglu", _geglu, **like("glu", self=X))
ttnn("softcap", taking(softcap, X, "beta"), kind="compound", pointwise=True)
ttnn("sigmoid", _sigmoid, ignores="mode", gives_probabilities=True, **like("sigmoid", self=X))
ttnn("sigmoid_accurate", taking(torch.sigmoid, X), gives_probabilities=True, **like("sigmoid", self=X))
ttnn("swish", taking(functional.silu, X), **like("silu", self=X))
ttnn("round", _round, **like("floor", self=X))
ttnn("clamp clip", _clamp, **like("clamp", self=X))
ttnn("rdiv", _rdiv, **like("div", other=X) | {"custom_probes": small_divisor(X)})
ttnn(
    "unary_chain",
    _chain,
    kind="compound",
    pointwise=True,
    values={X: lambda args, _: POSITIVE if needs_positive(args) else None},
)
for _name, _gate in {"glu": "sigmoid", "reglu": "relu", "swiglu": "silu"}.items():
    ttnn(_name, _gated(_gate), **like("glu", self=X))
ttnn(
    "plus_one",
    _plus_one,
    kind="exact",
    mutates=(X,),
    values={X: lambda args, _: Values("uniform", (-2 if args[X].dtype == "int32" else 0, 6))},
)
