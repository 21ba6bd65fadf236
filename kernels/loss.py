"""Losses, and their gradients."""

import math
from collections.abc import Callable
from typing import Any

import ttnn

from opvary import Meta, kernel

from ._movement import cast, reshaped, widen_block_float
from ._reducing import reduce, scaled

_NONE, _MEAN, _SUM = range(3)  # torch's reductions
_MIN_LOG = -100.0  # torch keeps a cross entropy finite
_MIN_VARIANCE = 1e-12
Args = dict[str, Any]


def _difference(args: Args) -> ttnn.Tensor:
    return ttnn.subtract(args["self"], args["target"])


def _huber(args: Args, delta: float) -> ttnn.Tensor:
    distance = ttnn.abs(_difference(args))
    clamped = ttnn.clamp(distance, 0.0, float(delta))
    return ttnn.multiply(clamped, ttnn.subtract(distance, scaled(clamped, 0.5)))


def _smooth_l1(args: Args) -> ttnn.Tensor:
    if not args["beta"]:
        return ttnn.abs(_difference(args))
    return scaled(_huber(args, args["beta"]), 1 / args["beta"])


def _smooth_l1_gradient(args: Args) -> ttnn.Tensor:
    if not args["beta"]:
        return ttnn.sign(_difference(args))
    return ttnn.clamp(scaled(_difference(args), 1 / args["beta"]), -1.0, 1.0)


def _blend(target: ttnn.Tensor, if_true: ttnn.Tensor, if_false: ttnn.Tensor) -> ttnn.Tensor:
    """Return target * if_true + (1 - target) * if_false."""
    return ttnn.add(ttnn.multiply(target, if_true), ttnn.multiply(ttnn.rsub(target, 1.0), if_false))


def _cross_entropy(args: Args) -> ttnn.Tensor:
    logs = ttnn.log(args["self"]), ttnn.log1p(ttnn.neg(args["self"]))
    return ttnn.neg(_blend(args["target"], *(ttnn.clamp(log, _MIN_LOG, 0.0) for log in logs)))


def _cross_entropy_gradient(args: Args) -> ttnn.Tensor:
    variance = ttnn.multiply(args["self"], ttnn.rsub(args["self"], 1.0))
    return ttnn.divide(_difference(args), ttnn.clamp(variance, _MIN_VARIANCE, 1.0))


def _cross_entropy_of_logits(args: Args) -> ttnn.Tensor:
    if_true, if_false = ttnn.softplus(ttnn.neg(args["self"])), ttnn.softplus(args["self"])
    if args["pos_weight"] is not None:
        if_true = ttnn.multiply(if_true, args["pos_weight"])
    return _blend(args["target"], if_true, if_false)


# The loss of each element, or its gradient for a backward op.
_POINTWISE: dict[str, Callable[[Args], ttnn.Tensor]] = {
    "smooth_l1_loss": _smooth_l1,
    "huber_loss": lambda args: _huber(args, args["delta"]),
    "binary_cross_entropy": _cross_entropy,
    "binary_cross_entropy_with_logits": _cross_entropy_of_logits,
    "mse_loss_backward": lambda args: scaled(_difference(args), 2),
    "smooth_l1_loss_backward": _smooth_l1_gradient,
    "huber_loss_backward": lambda args: ttnn.clamp(
        _difference(args), -float(args["delta"]), float(args["delta"])
    ),
    "binary_cross_entropy_backward": _cross_entropy_gradient,
}


@kernel(*(f"aten.{name}.default" for name in _POINTWISE))
def pointwise_loss(*values: Any, meta: Meta, compute_config: Any) -> ttnn.Tensor:
    """Compute a loss from `_POINTWISE`, then apply its weight and its reduction or incoming gradient."""
    args = dict(zip(meta.args, values, strict=True))
    args |= {
        name: widen_block_float(cast(arg, meta.dtype))
        for name, arg in args.items()
        if isinstance(arg, ttnn.Tensor)
    }
    result, reduction = _POINTWISE[meta.op.split(".")[1]](args), args["reduction"]
    if args.get("weight") is not None:
        result = ttnn.multiply(result, args["weight"])
    if "grad_output" in args:
        scale = 1 / max(math.prod(args["self"].shape), 1) if reduction == _MEAN else 1
        result = ttnn.multiply(result, scaled(args["grad_output"], scale))
    elif reduction != _NONE:
        result = reduce(ttnn.mean if reduction == _MEAN else ttnn.sum, result, None, False, compute_config)
    return cast(result, meta.dtype)


@kernel("aten.mse_loss.default", "aten.l1_loss.default")
def distance_loss(x: ttnn.Tensor, target: ttnn.Tensor, reduction: int, *, meta: Meta) -> ttnn.Tensor:
    mode = getattr(ttnn.LossReductionMode, ("NONE", "MEAN", "SUM")[reduction])
    loss = getattr(ttnn, meta.op.split(".")[1])
    return reshaped(loss(cast(x, meta.dtype), cast(target, meta.dtype), reduction=mode), meta.shape)


def _class_weights(
    x: ttnn.Tensor, target: ttnn.Tensor, weight: ttnn.Tensor | None, ignore_index: int
) -> tuple[ttnn.Tensor, int]:
    """Return one-hot class weights in the shape of `x`, and the class axis.

    Each target's class holds its weight. Other classes, and ignored targets, hold zero.
    """
    shape = list(x.shape)
    axis = min(1, len(shape) - 1)
    class_shape = [size if dim == axis else 1 for dim, size in enumerate(shape)]
    classes = ttnn.arange(0, shape[axis], 1, dtype=ttnn.int32, device=x.device())
    target = reshaped(
        cast(target, ttnn.int32), [1 if dim == axis else size for dim, size in enumerate(shape)]
    )
    one_hot = cast(ttnn.eq(target, ttnn.to_layout(reshaped(classes, class_shape), ttnn.TILE_LAYOUT)), x.dtype)
    if 0 <= ignore_index < shape[axis]:
        one_hot = ttnn.multiply(one_hot, cast(ttnn.ne(target, ignore_index), x.dtype))
    return one_hot if weight is None else ttnn.multiply(one_hot, reshaped(weight, class_shape)), axis


@kernel("aten.nll_loss_forward.default", "aten.nll_loss2d_forward.default")
def nll_loss(
    x: ttnn.Tensor,
    target: ttnn.Tensor,
    weight: ttnn.Tensor | None,
    reduction: int,
    ignore_index: int,
    *,
    meta: Meta,
    compute_config: Any,
) -> tuple[ttnn.Tensor, ttnn.Tensor]:
    """Compute the negative log-likelihood loss and the total weight from simpler ops.

    ttnn's own op returns the total weight only for a mean, and takes only bfloat16.
    """
    weights, axis = _class_weights(x, target, weight, ignore_index)
    terms = ttnn.neg(ttnn.multiply(ttnn.where(weights, x, 0.0), weights))  # another class may hold -inf
    total_weight = reduce(ttnn.sum, weights, None, False, compute_config)
    if reduction == _NONE and axis:
        return reduce(ttnn.sum, terms, axis, False, compute_config), scaled(total_weight, 0)
    loss = reduce(ttnn.sum, terms, None, False, compute_config)
    return ttnn.divide(loss, total_weight) if reduction == _MEAN else loss, total_weight


@kernel("aten.nll_loss_backward.default", "aten.nll_loss2d_backward.default")
def nll_loss_backward(
    gradient: ttnn.Tensor,
    x: ttnn.Tensor,
    target: ttnn.Tensor,
    weight: ttnn.Tensor | None,
    reduction: int,
    ignore_index: int,
    total_weight: ttnn.Tensor,
) -> ttnn.Tensor:
    weights, axis = _class_weights(x, target, weight, ignore_index)
    if reduction == _MEAN:
        gradient = ttnn.divide(gradient, total_weight)
    elif reduction == _NONE and axis:
        gradient = ttnn.unsqueeze(gradient, axis)
    return ttnn.where(weights, ttnn.multiply(weights, ttnn.neg(gradient)), 0.0)
