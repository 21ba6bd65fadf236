"""Elementwise ops on two or three tensors."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from opvary.data.tensor import Values
from opvary.ops.call import Unjudged
from opvary.ops.record import Args, CustomProbe, ValueRule
from opvary.ops.ttnn.activations import (
    Function,
    apply_activations,
    fused_activations,
    needs_positive,
    softcap,
)
from opvary.ops.ttnn.declare import X, like, taking, ttnn

_A, _B = "input_tensor_a", "input_tensor_b"
_FUSED = ("input_tensor_a_activations", "input_tensor_b_activations", "activations")
# The operands' names differ between ops and overloads.
_LEFT, _RIGHT = (_A, "input_a"), (_B, "input_b", "value", "scalar")
_SMALL_POWERS = Values("uniform", (-4, 4))


def _as_tensor(value: Any, other: Tensor) -> Tensor:
    """Convert a scalar to a 0-d tensor that follows the other operand's dtype. Return a tensor unchanged."""
    if isinstance(value, Tensor):
        return value
    dtype = other.dtype if other.is_floating_point() or float(value).is_integer() else torch.float32
    return torch.tensor(value, dtype=torch.float64, device=other.device).to(dtype)


def _with_activations(function: Function, *more: str, is_continuous: bool = True) -> Function:
    """Make a reference that applies the fused activations before and after `function`.

    `more` names further arguments to pass on. If `function` is not continuous, an activation before it leaves
    the call unjudged.
    """

    def reference(*given: Any) -> Tensor:
        args = dict(zip((*_LEFT, *_RIGHT, *_FUSED, *more), given, strict=True))
        a, b = (next(args[name] for name in names if args[name] is not None) for names in (_LEFT, _RIGHT))
        a = _as_tensor(a, b)
        for name in _FUSED[:2]:
            if args[name] and (not is_continuous or args.get("rounding_mode")):
                raise Unjudged(name, "the activation's rounding may rightly move the result by a whole step")
        left, right = (
            apply_activations(a, args[_FUSED[0]], _FUSED[0]),
            apply_activations(_as_tensor(b, a), args[_FUSED[1]], _FUSED[1]),
        )
        result = function(left, right, **{name: args[name] for name in more})
        if args["activations"]:
            result = apply_activations(result.to(a.dtype), args["activations"], "activations")
        return result.to(a.dtype) if result.is_floating_point() and a.is_floating_point() else result

    return taking(reference, *_LEFT, *_RIGHT, *_FUSED, *more)


def _declare_binary(names: str, reference: Function, aten: str, second: Values | None = None) -> None:
    """Declare binary ops with the record of an ATen op. `second` is the distribution of the second operand.

    If a fused activation needs positive inputs, both operands are positive and the first is the larger.
    """
    for name in names.split():
        left, right = (_A, _B) if name in ("add_", "subtract_") or name[-1] != "_" else ("input_a", "input_b")
        facts = like(aten, self=left, other=" ".join([right, *_RIGHT]))
        facts["custom_probes"].pop("scaled", None)  # it has no alpha
        facts["custom_probes"] = {key: _unless_fused(probe) for key, probe in facts["custom_probes"].items()}
        rules = facts["values"] | ({right: second} if second else {})
        ranges = {left: Values("uniform", (2, 4)), right: Values("uniform", (0.5, 1.5))}
        facts["values"] = {
            key: _positive_if_needed(positive, rules.get(key)) for key, positive in ranges.items()
        }
        ttnn(name, reference, rounds_if=fused_activations, **facts)


def _unless_fused(probe: CustomProbe) -> CustomProbe:
    """Skip the probe for a call with fused activations, since its values are meant for the bare op."""
    return replace(probe, make=lambda args: {} if fused_activations(args) else probe.make(args))


def _positive_if_needed(positive: Values, otherwise: ValueRule | None) -> ValueRule:
    def rule(args: Args, place: int) -> Values | None:
        if needs_positive(args):
            return positive
        return otherwise(args, place) if callable(otherwise) else otherwise

    return rule


_declare_binary("add add_", _with_activations(torch.add), "add")
_declare_binary("subtract subtract_", _with_activations(torch.sub), "sub")
_declare_binary("rsub rsub_", _with_activations(torch.rsub), "rsub")
_declare_binary("multiply multiply_", _with_activations(torch.mul), "mul")
_declare_binary("divide_", _with_activations(torch.div), "div")
_declare_binary("div", _with_activations(torch.div, "rounding_mode"), "div")
_declare_binary("squared_difference squared_difference_", _with_activations(lambda a, b: (a - b) ** 2), "glu")
_declare_binary("bias_gelu bias_gelu_", _with_activations(lambda a, b: functional.gelu(a + b)), "glu")
_declare_binary("ldexp ldexp_", _with_activations(lambda a, b: a * b.exp2()), "exp2", _SMALL_POWERS)
for _name in ("logaddexp", "logaddexp2"):
    _declare_binary(f"{_name} {_name}_", _with_activations(getattr(torch, _name)), _name)
for _name in ("maximum", "minimum", "xlogy", "atan2", "hypot"):
    _declare_binary(_name, _with_activations(getattr(torch, _name)), _name)
for _name in ("eq", "ne", "lt", "le", "gt", "ge", "logical_and", "logical_or", "logical_xor"):
    _declare_binary(f"{_name} {_name}_", _with_activations(getattr(torch, _name), is_continuous=False), _name)
for _name in (
    "remainder",
    "fmod",
    *(f"bitwise_{suffix}" for suffix in ("and", "or", "xor", "left_shift", "right_shift")),
):
    _declare_binary(_name, _with_activations(getattr(torch, _name), is_continuous=False), _name)


def _power(input_tensor: Any, exponent: Any) -> Tensor:
    return torch.pow(input_tensor, exponent)


def _where(predicate: Tensor, true_value: Any, false_value: Any) -> Tensor:
    other = next(value for value in (true_value, false_value, predicate) if isinstance(value, Tensor))
    return torch.where(predicate != 0, _as_tensor(true_value, other), _as_tensor(false_value, other))


def _mac(a: Tensor, *given: Any) -> Any:
    """Compute `a * b + c`, where `b` and `c` are the two of the further arguments that the call has."""
    b, c = (value for value in given if value is not None)
    return a * b + c


def _situ_glu(gate: Tensor, up: Tensor, beta1: float, beta2: float) -> Tensor:
    return softcap(gate, beta1) * gate.sigmoid() * softcap(up, beta2)


def _clamped_silu_glu(gate: Tensor, up: Tensor, limit: float) -> Tensor:
    return functional.silu(gate.clamp_max(limit)) * up.clamp(-limit, limit)


def _broadcast(input_a: Tensor, input_b: Tensor, math_op: str, dim: str) -> Tensor:
    """Compute `ttnn.bcast`, which reads only the first row, column or element of `input_b`."""
    read = input_b[..., : 1 if "H" in dim else None, : 1 if "W" in dim else None]
    result: Tensor = getattr(torch, math_op.lower())(input_a, read)
    return result.to(input_a.dtype)


def _prelu(input_tensor_a: Tensor, weight: Any) -> Tensor:
    slopes = torch.as_tensor(weight, dtype=input_tensor_a.dtype, device=input_tensor_a.device)
    return functional.prelu(input_tensor_a, slopes.flatten())


_TERNARY_NAMES = {"self": "input_a", "tensor1": "input_b", "tensor2": "input_c"}
ttnn("pow", _power, **like("pow", self=X))
ttnn("addalpha", taking(lambda a, b, alpha: a + alpha * b, _A, _B, "alpha"), **like("add", self=_A, other=_B))
ttnn("subalpha", taking(lambda a, b, alpha: a - alpha * b, _A, _B, "alpha"), **like("sub", self=_A, other=_B))
_WHERE_NAMES = {"condition": "predicate", "self": "true_value", "other": "false_value"}
ttnn("where", _where, **like("where", **_WHERE_NAMES) | {"values": {"predicate": Values("choice", (0, 1))}})
for _name, _combine in (("addcmul", torch.mul), ("addcdiv", torch.div)):
    _reference = partial(lambda combine, a, b, c, value: a + value * combine(b, c), _combine)
    ttnn(_name, taking(_reference, *_TERNARY_NAMES.values(), "value"), **like(_name, **_TERNARY_NAMES))
ttnn(
    "lerp",
    taking(lambda a, b, weight: a + weight * (b - a), "input", "end", "weight"),
    **like("lerp", self="input"),
)
ttnn("bcast", _broadcast, **like("mul", self="input_a", other="input_b") | {"custom_probes": {}})
_MAC_NAMES = (_A, _B, "value", "input_tensor_c", "value1", "value2")
ttnn("mac", taking(_mac, *_MAC_NAMES), kind="compound", pointwise=True, is_arithmetic=True)
ttnn("situ_glu", _situ_glu, kind="compound", pointwise=True)
ttnn("clamped_silu_glu", _clamped_silu_glu, kind="compound", pointwise=True)
ttnn("prelu", _prelu, **like("_prelu_kernel"))
