"""Elementwise ops."""

from functools import partial
from math import inf, nan

from opvary.data.tensor import FLOAT_DTYPES, Values
from opvary.ops import table
from opvary.ops.aten import saved
from opvary.ops.probes import (
    discarded,
    far_limit,
    members,
    nearly_equal,
    non_finite,
    scaled,
    small_divisor,
    sprinkled,
)
from opvary.ops.record import INSIDE_ONE, POSITIVE, PROBABILITY, Args, CustomProbe, ValueRule

aten = partial(table.aten, pointwise=True)


def _if_integer(name: str, low: int, high: int) -> ValueRule:
    """Return a rule that draws an integer tensor from `low` to `high`, and leaves floats unconstrained."""
    return lambda args, _: None if args[name].dtype in FLOAT_DTYPES else Values("uniform", (low, high))


def _max_integer_factor(args: Args) -> int:
    """Return the largest factor whose product still fits int32."""
    other = args.get("other")
    return 2**30 // max(abs(other), 1) if isinstance(other, int) else 2**15


def _rounding_boundaries(args: Args) -> list[float]:
    """Return ties and whole numbers, at which rounding ops change their result."""
    return [value * 10.0 ** -args.get("decimals", 0) for value in (0.5, 2.5, -0.5, -1.5, 2, -2)]


def _power_base(args: Args, _: int) -> Values | None:
    """Return valid bases for `pow`: small for integers, and positive if the exponent may be fractional."""
    exponent = args["exponent"]
    if args["self"].dtype not in FLOAT_DTYPES:
        return Values("uniform", (-5, 6))
    return None if isinstance(exponent, int | float) and float(exponent).is_integer() else POSITIVE


def _whole_powers(args: Args) -> Args:
    """Return bases of both signs and zero, with exponents from 0 to 3. exp(y * log(x)) fails on these."""
    base, exponent = args["self"], args["exponent"]
    if not (base.is_floating_point() and exponent.is_floating_point()):
        return {}
    return {"self": (base * 2).round() / 2 - 2, "exponent": (exponent * 2).round().abs() % 4}


table.aten("equal isin", "exact", compares=True)
aten("eq ne lt le gt ge isnan isinf isfinite isposinf isneginf signbit sign sgn", "exact")
aten("logical_and logical_or logical_xor logical_not", "exact")
aten("bitwise_and bitwise_or bitwise_xor bitwise_not __and__ __or__ __xor__", "exact")
aten("floor ceil trunc round.default", "exact")
aten(
    "bitwise_left_shift bitwise_right_shift __lshift__ __rshift__",
    "exact",
    values={"other": Values("uniform", (0, 8))},
    choices={"other": (0, 1, 7, 31)},
)
aten("gcd lcm", "exact", values={"other": _if_integer("other", 1, 20)})

aten("_to_copy convert_element_type", "fill", is_cast=True)
aten("copy masked_fill where nan_to_num", "fill")

aten("add sub rsub mul true_divide reciprocal square neg abs copysign frac", "basic")
aten("maximum minimum fmax fmin clamp clamp_min clamp_max", "basic")
aten("relu relu6 hardtanh threshold leaky_relu _prelu_kernel hardshrink", "basic")
aten("threshold_backward hardtanh_backward leaky_relu_backward native_dropout_backward", "basic")
aten(
    "div floor_divide remainder fmod",
    "basic",
    values={"other": _if_integer("other", 1, 20)},
    divisor="other",
    choices={"other": (3, -2, 7, 96)},  # torch divides the least integer by -1 and crashes
)

aten("exp exp2 expm1 sin cos atan atan2 sinh cosh tanh asinh erf hypot", "function")
aten("log log2 log10 log1p sqrt rsqrt", "function", values={"self": POSITIVE})
aten("asin acos atanh erfinv", "function", values={"self": INSIDE_ONE})
aten("acosh", "function", values={"self": Values("uniform", (1.05, 8))})
aten("tan", "function", values={"self": Values("uniform", (-1.4, 1.4))})
aten("pow", "function", values={"self": _power_base, "exponent": _if_integer("exponent", 0, 4)})

aten("sigmoid silu gelu mish softplus elu celu selu erfc hardsigmoid hardswish softshrink", "activation")
aten("log_sigmoid_forward", "activation", unspecified={1})
aten("lgamma digamma", "activation", values={"self": POSITIVE})

aten("addcmul addcdiv lerp", "compound", is_arithmetic=True)
aten("glu round _thnn_fused_lstm_cell", "compound")
aten("polygamma", "compound", values={"self": POSITIVE})
aten("xlogy", "compound", values={"other": POSITIVE})
# The logarithm of a rounded sum or quotient: where that is near 1, its rounding is all of the result.
aten("logaddexp logaddexp2", "compound")
aten("logit", "compound", values={"self": PROBABILITY})

aten("elu_backward gelu_backward silu_backward mish_backward softplus_backward glu_backward", "compound")
aten("hardsigmoid_backward hardswish_backward log_sigmoid_backward _prelu_kernel_backward", "compound")
aten("sigmoid_backward", "compound", values={"output": PROBABILITY})
aten("tanh_backward", "compound", values={"output": INSIDE_ONE})

# The fields that guide the probes.
aten("eq ne lt le gt ge", limits=("other",), custom_probes=far_limit("self", "other"))
table.aten("isin", custom_probes=members("elements", "test_elements"))
aten("clamp clamp_min clamp_max", limits=("min", "max"))
aten("hardtanh hardtanh_backward", limits=("min_val", "max_val"))
aten("threshold threshold_backward", limits=("threshold",))
aten("hardshrink softshrink", limits=("lambd",))
aten("floor ceil trunc round frac _to_copy convert_element_type", kinks=_rounding_boundaries, max_input=2**17)
aten("relu6", kinks=lambda _: (6,))
aten("hardsigmoid hardswish hardsigmoid_backward hardswish_backward", kinks=lambda _: (3, -3))
aten("softplus softplus_backward", kinks=lambda args: (args["threshold"] / (args["beta"] or 1),))
aten("logit", kinks=lambda args: (1 - args["eps"],) if args["eps"] else ())
aten("exp exp2 expm1 sinh cosh", max_input=80)  # beyond 88, float32 overflows
aten(
    """eq ne lt le gt ge copy masked_fill where add sub rsub mul square neg abs pow maximum minimum fmax fmin clamp
    clamp_min clamp_max relu threshold leaky_relu _prelu_kernel hardshrink softshrink threshold_backward
    hardtanh_backward leaky_relu_backward native_dropout_backward silu gelu mish softplus elu celu selu hardswish""",
    max_input=4096,  # a language model's outliers pass through these
)
aten("sin cos", max_input=4096)  # positions, in rotary embeddings
aten("reciprocal", divisor="self", custom_probes=small_divisor("self"))
aten("div true_divide", custom_probes=small_divisor("self", "other"))
aten("addcdiv", divisor="tensor2")
aten("sqrt", domain={"self": (0, 2.0**14)})
aten("log1p", domain={"self": (2**-8 - 1, 2.0**14)})
_TINY_VALUES = CustomProbe(
    "values that vanish beside 1, even in float32", lambda args: {"self": args["self"] * 2**-24}
)
aten("expm1 log1p", custom_probes={"minute": _TINY_VALUES})
aten("pow", domain={"exponent": (-4, 4)})
aten("lgamma digamma polygamma", domain={"self": (2.0**-6, 128)})
aten("sigmoid_backward", domain={"output": (0, 1)})
aten("tanh_backward", domain={"output": (-1, 1)})
aten("mul square lcm", max_integer_input=_max_integer_factor)
aten("bitwise_left_shift __lshift__", max_integer_input=lambda _: 2**22)
aten("log_sigmoid_backward", related=saved.log_sigmoid)
aten("add sub", custom_probes=scaled("alpha", "other"))
aten("rsub", custom_probes=scaled("alpha", "self"))
aten("addcmul", custom_probes=scaled("value", "tensor1"))
aten("addcdiv", custom_probes=scaled("value", "tensor1") | small_divisor("tensor1", "tensor2"))
aten("addcmul addcdiv", linear=("self", "tensor1"))
aten("lerp", linear=("self", "end"))
aten("xlogy", custom_probes=sprinkled("zeros", "probabilities of zero, as in an entropy", "self other", [0]))
aten(
    "logaddexp logaddexp2",
    custom_probes=sprinkled("impossible", "log-probabilities that are both -inf", "self other", [-inf]),
)
aten("masked_fill", custom_probes=discarded("mask", if_set="self"))
aten("where", custom_probes=discarded("condition", if_set="other", if_clear="self"))
aten("lerp", custom_probes=scaled("weight", "end", rest="self"))
aten("isnan isinf isfinite isposinf isneginf nan_to_num", custom_probes=non_finite(nan, inf, -inf))
aten("_thnn_fused_lstm_cell", max_input=8)
aten("copy", rounds_to_nearest=True)
aten("maximum minimum fmax fmin clamp clamp_min clamp_max relu hardtanh threshold abs neg", selects=True)
table.aten("equal", custom_probes=nearly_equal("self", "other"))
aten("signbit", custom_probes=sprinkled("signed-zeros", "zeros of both signs", "self", [-0.0, 0.0]))
aten("copysign", custom_probes=sprinkled("signed-zeros", "zeros of both signs", "other", [-0.0, 0.0]))
aten(
    "pow.Tensor_Tensor",
    custom_probes={"whole": CustomProbe("whole powers of negative bases and of zero", _whole_powers)},
)
table.aten("add relu gelu silu", ends_layers=True)
