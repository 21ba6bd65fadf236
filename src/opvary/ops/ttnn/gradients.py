"""The `*_bw` ops. Each reference is the forward op's reference, differentiated by autograd."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from opvary.data.tensor import Values
from opvary.data.variation import tensors_in
from opvary.ops.call import Unjudged
from opvary.ops.record import Args, Op
from opvary.ops.schemas import schema_of
from opvary.ops.table import record_of
from opvary.ops.ttnn import binary, movement, reduction, unary  # noqa: F401  (they declare the forward ops)
from opvary.ops.ttnn.activations import gelu_variant
from opvary.ops.ttnn.declare import X, like, taking, ttnn
from opvary.ttnn_api.signatures import overloads_of

_A, _B, _C = "input_tensor_a", "input_tensor_b", "input_tensor_c"
_REQUIRED = "are_required_outputs"


def gradients(
    function: Callable[..., Tensor], inputs: Sequence[Tensor], grad: Tensor, argument: str
) -> list[Tensor]:
    """Return the gradient of each input, given `grad`, the gradient of `function(*inputs)`.

    `argument` is ttnn's name for `grad`.
    """
    # A program that is being checked may have turned autograd off.
    with torch.inference_mode(False), torch.enable_grad():
        leaves = [tensor.detach().to(grad.dtype, copy=True).requires_grad_() for tensor in inputs]
        output = function(*leaves)
        if output.squeeze().shape != grad.squeeze().shape:
            raise Unjudged(argument, "it does not have the shape of the forward op's output")
        if not output.requires_grad:
            return [torch.zeros_like(leaf) for leaf in leaves]
        incoming = grad.reshape(output.shape).clone()
        return list(torch.autograd.grad(output, leaves, incoming, materialize_grads=True))


def only_required(outputs: Sequence[Tensor | None], required: Sequence[bool] | None) -> list[Tensor | None]:
    """Replace each output that `are_required_outputs` does not ask for with None."""
    if required is None:
        return list(outputs)
    if len(required) < len(outputs) or not any(required):
        raise Unjudged(_REQUIRED, "it must have a flag for each output, and ask for at least one")
    return [output if is_required else None for output, is_required in zip(outputs, required, strict=False)]


@cache
def _forward_defaults(forward: str) -> Args:
    return schema_of(f"ttnn.{forward}").filled({})


def _backward(
    ops: str,
    inputs: Mapping[str, str],
    scalars: Mapping[str, str] | None = None,
    *,
    forward: str | Mapping[str, Any] | None = None,
    **facts: Any,
) -> None:
    """Declare `NAME_bw` for each name in `ops`.

    `inputs` are the arguments that get a gradient if they are tensors, and `scalars` the others. Both map the
    forward op's names to the backward op's, with spaces between the names that its overloads use.
    `forward` is the name of the forward op, by default NAME, or else the fields of a record for it.
    """
    for name in ops.split():
        _declare(f"{name}_bw", forward or name, inputs, scalars or {}, facts)


def _declare(
    op: str, forward: Any, inputs: Mapping[str, str], others: Mapping[str, str], facts: Mapping[str, Any]
) -> None:
    is_ttnn_op = isinstance(forward, str)
    record = record_of(f"ttnn.{forward}") if is_ttnn_op else Op(**forward)
    function: Any = record.reference
    parameters = list(dict.fromkeys(name for overload in overloads_of(f"ttnn.{op}") for name in overload))
    grad = parameters[0]
    aliases = {
        old: [name for name in names.split() if name in parameters]
        for old, names in {**inputs, **others}.items()
    }

    def forward_args(args: Args) -> Args:
        """Return the forward call's arguments. Those that the backward op lacks are at their defaults."""
        given = {
            old: next((args[name] for name in names if args.get(name) is not None), None)
            for old, names in aliases.items()
        }
        return (_forward_defaults(forward) | {"specs": {}} | given) if is_ttnn_op else given

    def reference(*values: Any) -> list[Tensor | None]:
        args = dict(zip(taken, values, strict=True))
        given = forward_args(args)
        tensors = {name: given[name] for name in inputs if isinstance(given[name], Tensor)}

        def run_forward(*leaves: Tensor) -> Any:
            output = function(**given | dict(zip(tensors, leaves, strict=True)))
            return output if isinstance(output, Tensor) else output[0]

        found = gradients(run_forward, list(tensors.values()), args[grad], grad)
        return only_required(found, args.get(_REQUIRED))

    def translated(rule: Any) -> Any:
        return (lambda args, *more: rule(forward_args(args), *more)) if callable(rule) else rule

    def by_alias(by_forward_name: Mapping[str, Any]) -> dict[str, Any]:
        return {name: fact for old, fact in by_forward_name.items() for name in aliases.get(old, ())}

    taken = [grad, *(name for names in aliases.values() for name in names)]
    if _REQUIRED in parameters and len(inputs) > 1:
        taken.append(_REQUIRED)
    derived = {
        "kind": "compound",
        "pointwise": record.pointwise,
        "linear": (grad,),
        "max_input": record.max_input,
        "kinks": translated(record.kinks),
        "values": {name: translated(rule) for name, rule in by_alias(record.values).items()},
        "domain": by_alias(record.domain),
        "limits": list(by_alias(dict.fromkeys(record.limits))),
        "divisor": next(iter(aliases.get(record.divisor or "", ())), None),
        "rounds_if": _mixes_operands if record.pointwise else None,
        "results": [name for name in parameters if name.endswith("_grad")],
    }
    ttnn(op, taking(reference, *taken), **derived | dict(facts))


def _mixes_operands(args: Args) -> bool:
    """Return whether the tensors differ in shape or dtype, so that a gradient may be summed or converted."""
    tensors = [value for value in args.values() if isinstance(value, Tensor)] or tensors_in(args)
    return len({(tuple(tensor.shape), tensor.dtype) for tensor in tensors}) > 1


def _function(reference: Callable[..., Tensor], aten: str, **names: str) -> dict[str, Any]:
    """Describe a forward op that has no reference of its own, with the valid values of an ATen op."""
    return {"reference": reference, **like(aten, **names)}


def _same(*names: str) -> dict[str, str]:
    return {name: name for name in names}


def _gelu(x: Tensor, approximate: str | None, variant: str | None) -> Tensor:
    """Compute GELU. ttnn 0.76 names its form with `approximate`, and later releases with `variant`."""
    return functional.gelu(x, approximate=approximate) if approximate else gelu_variant(x, variant)


def _divide_unless_by_zero(x: Tensor, scalar: float) -> Tensor:
    return x / scalar if scalar else torch.zeros_like(x)


def _unclamped(x: Tensor, min: Any, max: Any) -> Tensor:
    """Keep the values that a clamp leaves alone, so that the gradient passes at the limits too.

    torch did the same for years and now gives zero there, and a verdict must not depend on its version.
    """
    is_inside = (x >= (-torch.inf if min is None else min)) & (x <= (torch.inf if max is None else max))
    return torch.where(is_inside, x, 0)


def _product(x: Tensor, dim: int | None) -> Tensor:
    return x.prod() if dim is None else x.prod(dim)


def _embedding_gradient(
    input_tensor: Tensor, weight_tensor: Tensor, output_gradient_tensor: Tensor
) -> Tensor:
    """Add each token's gradient to its row. Like the incoming gradient, the result has four dimensions."""
    rows, width = weight_tensor.shape[-2:]
    incoming = output_gradient_tensor.reshape(-1, width)
    summed = incoming.new_zeros(rows, width).index_add(0, input_tensor.flatten().long(), incoming)
    return summed[None, None]


_ONE = _same(X)
_TWO = {_A: f"{X} {_A}", _B: f"other_tensor {_B} scalar"}
_TWO_REAL = _TWO | {_B: "other_tensor scalar"}  # these ops take `input_tensor_b` only as a complex tensor
_THREE = {"input_a": _A, "input_b": _B, "input_c": _C}
_FUNCTION_OF_X = {"x": X}

# The gradient is zero, or the incoming one.
_backward("ceil floor round trunc sign frac", _ONE, kind="exact")
_backward(
    "fill fill_zero", _FUNCTION_OF_X, forward=_function(lambda x: torch.zeros_like(x), "fill"), kind="exact"
)
_backward("assign", _FUNCTION_OF_X, forward=_function(lambda x: x.clone(), "clone"), kind="exact")

# The gradient is the incoming one, selected or times one factor.
_backward("abs neg relu relu6 square deg2rad rad2deg", _ONE, kind="basic")
_backward("leaky_relu", _ONE, _same("negative_slope"), kind="basic")
_backward("hardshrink softshrink", _ONE, _same("lambd"), kind="basic")
_backward("hardtanh", _ONE, {"min_val": "min", "max_val": "max"}, kind="basic")
_backward(
    "clamp clip",
    _FUNCTION_OF_X,
    _same("min", "max"),
    forward=_function(_unclamped, "clamp", self="x"),
    kind="basic",
)
_backward(  # its `min` is the threshold, and its `max` the value that replaces smaller inputs
    "threshold",
    _FUNCTION_OF_X,
    {"threshold": "min"},
    forward=_function(lambda x, threshold: functional.threshold(x, threshold, 0), "threshold", self="x"),
    kind="basic",
    ignores="max",
)
_backward("add", _TWO_REAL, kind="basic", ignores="scalar")
_backward("sub", _TWO_REAL, forward="subtract", kind="basic", ignores="scalar")
_backward("rsub", _TWO, kind="basic")
_backward("mul", _TWO_REAL, forward="multiply", kind="basic")
_backward("max", _TWO, forward="maximum", kind="basic")
_backward("min", _TWO, forward="minimum", kind="basic")
_backward("addalpha subalpha", _TWO, _same("alpha"), kind="basic")
_backward("where", {"true_value": _B, "false_value": _C}, {"predicate": _A}, kind="basic")
_backward(
    "div_no_nan",
    _FUNCTION_OF_X,
    _same("scalar"),
    forward=_function(_divide_unless_by_zero, "mul"),
    kind="basic",
)

# The gradient takes several rounded steps.
_backward("exp exp2 expm1 log log2 log10 log1p rsqrt reciprocal erf erfc erfinv i0 lgamma digamma", _ONE)
_backward("sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh", _ONE)
_backward("sigmoid log_sigmoid logit silu selu softsign tanhshrink hardsigmoid hardswish", _ONE)
_backward("sqrt", _ONE, domain={})  # unlike the root, its slope is not finite at zero
_backward("elu celu", _ONE, _same("alpha"))
_backward("softplus", _ONE, _same("beta", "threshold"))
_backward("logiteps", _ONE, _same("eps"), forward="logit")
_backward("pow", _ONE, _same("exponent"))
_backward("rdiv", _ONE, {"value": "scalar", "rounding_mode": "rounding_mode"})
_backward("rpow", _FUNCTION_OF_X, {"base": "exponent"}, forward=_function(lambda x, base: base**x, "exp2"))
_backward(
    "polygamma",
    _FUNCTION_OF_X,
    _same("n"),
    forward=_function(lambda x, n: x.polygamma(n), "polygamma", self="x"),
)
_backward(
    "multigammaln",
    _FUNCTION_OF_X,
    forward=_function(lambda x: x.mvlgamma(4), "lgamma"),
    values={X: Values("uniform", (2.6, 10))},  # it is documented for four dimensions and inputs above 2.5
)
_backward(
    "gelu experimental.gelu",
    _FUNCTION_OF_X,
    _same("approximate", "variant"),
    forward=_function(_gelu, "gelu"),
)
_backward(
    "bias_gelu",
    {"x": f"{X} {_A}", "bias": f"{_B} bias"},
    _same("approximate", "variant"),
    forward=_function(lambda x, bias, approximate, variant: _gelu(x + bias, approximate, variant), "gelu"),
)
_backward("div", _TWO_REAL, _same("rounding_mode"))
_backward("fmod remainder", _TWO, ignores="scalar")
_backward("ldexp logaddexp logaddexp2 squared_difference xlogy", _TWO)
_backward("atan2 hypot", _TWO, divisor=_B)  # they have no gradient at the origin
_backward("addcmul addcdiv", _THREE, {"value": "alpha"})
_backward("lerp", {"input": _A, "end": _B, "weight": f"{_C} scalar"})

# The gradient has another shape than the incoming one.
_backward(
    "concat",
    {"a": _A, "b": _B},
    _same("dim"),
    forward=_function(lambda a, b, dim: torch.cat([a, b], dim), "cat"),
    kind="exact",
)
_backward("repeat", _ONE, {"repeat_dims": "shape"}, kind="reduction")
_backward(
    "prod",
    _FUNCTION_OF_X,
    _same("dim"),
    forward=_function(_product, "prod", self="x"),
    custom_probes=like("prod", self=X)["custom_probes"],
)
ttnn(
    "embedding_bw",
    _embedding_gradient,
    kind="reduction",
    is_sum=True,
    source="output_gradient_tensor",
    values={X: lambda args, _: Values("uniform", (0, args["weight_tensor"].shape[-2]))},
)
