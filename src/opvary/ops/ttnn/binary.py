"""Functions of the elements at one place of two or three tensors."""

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
from opvary.ops.ttnn.activations import Function, activated, fused_in, needs_positive
from opvary.ops.ttnn.declare import X, like, taking, ttnn

_A, _B = "input_tensor_a", "input_tensor_b"
_FUSED = ("input_tensor_a_activations", "input_tensor_b_activations", "activations")
# ttnn names the operands otherwise from one op or overload to the next.
_LEFT, _RIGHT = (_A, "input_a"), (_B, "input_b", "value", "scalar")
_SMALL_POWERS = Values("uniform", (-4, 4))


def _operand(value: Any, beside: Tensor) -> Tensor:
    """A scalar as a tensor of no dimensions, which leaves the choice of dtype to the other operand."""
    if isinstance(value, Tensor):
        return value
    dtype = beside.dtype if beside.is_floating_point() or float(value).is_integer() else torch.float32
    return torch.tensor(value, dtype=torch.float64, device=beside.device).to(dtype)


def _fused(function: Function, *more: str, is_continuous: bool = True) -> Function:
    def reference(*given: Any) -> Tensor:
        args = dict(zip((*_LEFT, *_RIGHT, *_FUSED, *more), given, strict=True))
        a, b = (next(args[name] for name in names if args[name] is not None) for names in (_LEFT, _RIGHT))
        for name in _FUSED[:2]:
            if args[name] and (not is_continuous or args.get("rounding_mode")):
                raise Unjudged(name, "the activation's rounding may rightly move the result by a whole step")
        left, right = (
            activated(a, args[_FUSED[0]], _FUSED[0]),
            activated(_operand(b, a), args[_FUSED[1]], _FUSED[1]),
        )
        result = function(left, right, **{name: args[name] for name in more})
        if args["activations"]:
            result = activated(result.to(a.dtype), args["activations"], "activations")
        return result.to(a.dtype) if result.is_floating_point() and a.is_floating_point() else result

    return taking(reference, *_LEFT, *_RIGHT, *_FUSED, *more)


def _binary(names: str, reference: Function, aten: str, second: Values | None = None) -> None:
    """Operands stay positive, and the first the larger, where a fused function needs that."""
    for name in names.split():
        left, right = (_A, _B) if name in ("add_", "subtract_") or name[-1] != "_" else ("input_a", "input_b")
        facts = like(aten, self=left, other=" ".join([right, *_RIGHT]))
        facts["custom_probes"].pop("scaled", None)  # it has no alpha
        facts["custom_probes"] = {key: _unless_fused(it) for key, it in facts["custom_probes"].items()}
        rules = facts["values"] | ({right: second} if second else {})
        ranges = {left: Values("uniform", (2, 4)), right: Values("uniform", (0.5, 1.5))}
        facts["values"] = {key: _positive_if_needed(it, rules.get(key)) for key, it in ranges.items()}
        ttnn(name, reference, rounds_if=fused_in, **facts)


def _unless_fused(probe: CustomProbe) -> CustomProbe:
    """Its values are meant for the op itself, not for a function before or after it."""
    return replace(probe, make=lambda args: {} if fused_in(args) else probe.make(args))


def _positive_if_needed(positive: Values, otherwise: ValueRule | None) -> ValueRule:
    def rule(args: Args, place: int) -> Values | None:
        if needs_positive(args):
            return positive
        return otherwise(args, place) if callable(otherwise) else otherwise

    return rule


_binary("add add_", _fused(torch.add), "add")
_binary("subtract subtract_", _fused(torch.sub), "sub")
_binary("rsub rsub_", _fused(torch.rsub), "rsub")
_binary("multiply multiply_", _fused(torch.mul), "mul")
_binary("divide_", _fused(torch.div), "div")
_binary("div", _fused(torch.div, "rounding_mode"), "div")
_binary("squared_difference squared_difference_", _fused(lambda a, b: (a - b) ** 2), "glu")
_binary("bias_gelu bias_gelu_", _fused(lambda a, b: functional.gelu(a + b)), "glu")
_binary("ldexp ldexp_", _fused(lambda a, b: a * b.exp2()), "exp2", _SMALL_POWERS)
for _name in ("logaddexp", "logaddexp2"):
    _binary(f"{_name} {_name}_", _fused(getattr(torch, _name)), _name)
for _name in ("maximum", "minimum", "xlogy", "atan2", "hypot"):
    _binary(_name, _fused(getattr(torch, _name)), _name)
for _name in ("eq", "ne", "lt", "le", "gt", "ge", "logical_and", "logical_or", "logical_xor"):
    _binary(f"{_name} {_name}_", _fused(getattr(torch, _name), is_continuous=False), _name)
for _name in (
    "remainder",
    "fmod",
    *(f"bitwise_{it}" for it in ("and", "or", "xor", "left_shift", "right_shift")),
):
    _binary(_name, _fused(getattr(torch, _name), is_continuous=False), _name)


def _power(input_tensor: Any, exponent: Any) -> Tensor:
    return torch.pow(input_tensor, exponent)


def _where(predicate: Tensor, true_value: Any, false_value: Any) -> Tensor:
    beside = next(it for it in (true_value, false_value, predicate) if isinstance(it, Tensor))
    return torch.where(predicate != 0, _operand(true_value, beside), _operand(false_value, beside))


def _mac(input_tensor_a: Tensor, input_tensor_b: Any, input_tensor_c: Any, value1: Any, value2: Any) -> Any:
    return (
        input_tensor_a * value1 + value2
        if input_tensor_b is None
        else input_tensor_a * input_tensor_b + input_tensor_c
    )


def _broadcast(input_a: Tensor, input_b: Tensor, math_op: str, dim: str) -> Tensor:
    """Only the first row, column or element of `input_b` is read."""
    read = input_b[..., : 1 if "H" in dim else None, : 1 if "W" in dim else None]
    result: Tensor = getattr(torch, math_op.lower())(input_a, read)
    return result.to(input_a.dtype)


def _prelu(input_tensor_a: Tensor, weight: Any) -> Tensor:
    slopes = torch.as_tensor(weight, dtype=input_tensor_a.dtype, device=input_tensor_a.device)
    return functional.prelu(input_tensor_a, slopes.flatten())


_THREE = {"self": "input_a", "tensor1": "input_b", "tensor2": "input_c"}
ttnn("pow", _power, **like("pow", self=X))
ttnn("addalpha", taking(lambda a, b, alpha: a + alpha * b, _A, _B, "alpha"), **like("add", self=_A, other=_B))
ttnn("subalpha", taking(lambda a, b, alpha: a - alpha * b, _A, _B, "alpha"), **like("sub", self=_A, other=_B))
_BRANCHES = {"condition": "predicate", "self": "true_value", "other": "false_value"}
ttnn("where", _where, **like("where", **_BRANCHES) | {"values": {"predicate": Values("choice", (0, 1))}})
for _name, _combine in (("addcmul", torch.mul), ("addcdiv", torch.div)):
    _reference = partial(lambda combine, a, b, c, value: a + value * combine(b, c), _combine)
    ttnn(_name, taking(_reference, *_THREE.values(), "value"), **like(_name, **_THREE))
ttnn(
    "lerp",
    taking(lambda a, b, weight: a + weight * (b - a), "input", "end", "weight"),
    **like("lerp", self="input"),
)
ttnn("bcast", _broadcast, **like("mul", self="input_a", other="input_b") | {"custom_probes": {}})
ttnn("mac", _mac, kind="compound", pointwise=True, is_arithmetic=True)
ttnn("prelu", _prelu, **like("_prelu_kernel"))
