"""Batch normalisation under all its names, and its gradients."""

import math
from collections.abc import Sequence
from typing import Any

import ttnn

from opvary import Meta, helper, kernel

from ._empty import if_empty
from ._movement import cast, permuted, reshaped
from ._normalizing import OptionalTensor, inverse_root, moments
from ._reducing import reduce, reduced_size, scaled

_ALL_BUT_CHANNELS = (0, 2, 3)


def _as_image(x: ttnn.Tensor) -> ttnn.Tensor:
    """Reshape [N, C, ...] to the four dimensions that `ttnn.batch_norm` takes."""
    batch, channels, *extent = x.shape
    if not extent:  # as [N, C, 1, 1], every value would fill a tile
        return reshaped(permuted(x, (1, 0)), [1, channels, 1, batch])
    return reshaped(x, [batch, channels, math.prod(extent[:-1]), extent[-1]])


def _from_image(y: ttnn.Tensor, shape: Sequence[int]) -> ttnn.Tensor:
    """Undo `_as_image`, giving a tensor of `shape`."""
    return permuted(reshaped(y, shape[::-1]), (1, 0)) if len(shape) == 2 else reshaped(y, shape)


def _per_channel(x: OptionalTensor) -> OptionalTensor:
    """Reshape [C] to [1, C, 1, 1]."""
    return x if x is None else reshaped(x, [1, x.shape[0], 1, 1])


def _as_vector(x: ttnn.Tensor) -> ttnn.Tensor:
    """Reshape [1, C, 1, 1] to [C]."""
    return reshaped(x, [x.shape[1]])


@kernel(
    "aten.native_batch_norm.default",
    "aten.cudnn_batch_norm.default",
    "aten._native_batch_norm_legit.default",
    "aten._native_batch_norm_legit.no_stats",
    "aten._native_batch_norm_legit_functional.default",
    "aten._native_batch_norm_legit_no_training.default",
)
def batch_norm(*values: Any, meta: Meta, compute_config: Any) -> list[OptionalTensor]:
    args = dict(zip(meta.args, values, strict=True))
    x, training = _as_image(args["input"]), args.get("training", False)
    eps = args["eps" if "eps" in args else "epsilon"]
    is_functional = "functional" in meta.op
    running = {name: _per_channel(args.get(name)) for name in ("running_mean", "running_var")}
    if is_functional:  # ttnn updates them in place
        running = {name: ttnn.clone(statistic) for name, statistic in running.items()}
    momentum = args.get("momentum", args.get("exponential_average_factor"))
    y = ttnn.batch_norm(
        x,
        **running,
        training=training,
        eps=eps,
        momentum=momentum,
        weight=_per_channel(args["weight"]),
        bias=_per_channel(args["bias"]),
        compute_kernel_config=compute_config,
    )
    results = [_from_image(y, meta.shape), None, None]
    if training:
        mean, variance = moments(x, _ALL_BUT_CHANNELS, compute_config)
        results[1:] = _as_vector(mean), _as_vector(inverse_root(variance, eps))
        # torch's running variance has Bessel's correction, and ttnn's does not.
        if (running_var := running["running_var"]) is not None:
            correction = (momentum or 0) / max(reduced_size(x, _ALL_BUT_CHANNELS) - 1, 1)
            with helper():
                running["running_var"] = ttnn.add(
                    running_var, scaled(cast(variance, running_var.dtype), correction)
                )
    if is_functional:
        return [*results, *map(_as_vector, running.values())]
    for name, updated in running.items():
        if training and updated is not None:
            ttnn.copy(ttnn.to_layout(_as_vector(updated), args[name].layout), args[name])
    return results


@kernel("aten.native_batch_norm_backward.default", "aten.cudnn_batch_norm_backward.default")
@if_empty(0)
def batch_norm_backward(*values: Any, meta: Meta, compute_config: Any) -> list[OptionalTensor]:
    args = dict(zip(meta.args, values, strict=True))
    x, gradient = _as_image(args["input"]), _as_image(args.get("grad_out", args.get("grad_output")))
    training = args.get("train", True)
    if training:  # cuDNN's `save_var` is the reciprocal of the deviation too
        mean, rstd = args["save_mean"], args.get("save_invstd", args.get("save_var"))
    else:
        mean, rstd = args["running_mean"], inverse_root(args["running_var"], args["eps"])
    factor = rstd if args["weight"] is None else ttnn.multiply(rstd, args["weight"])
    mean, rstd, factor = (_per_channel(cast(vector, x.dtype)) for vector in (mean, rstd, factor))
    normalized = ttnn.multiply(ttnn.subtract(x, mean), rstd)
    grad_weight, grad_bias = (
        reduce(ttnn.sum, terms, _ALL_BUT_CHANNELS, True, compute_config)
        for terms in (ttnn.multiply(gradient, normalized), gradient)
    )
    if training:  # the statistics depend on the input as well
        inverse_count = 1 / reduced_size(x, _ALL_BUT_CHANNELS)
        via_statistics = ttnn.add(
            ttnn.multiply(normalized, scaled(grad_weight, inverse_count)), scaled(grad_bias, inverse_count)
        )
        gradient = ttnn.subtract(gradient, via_statistics)
    grad_input = _from_image(ttnn.multiply(gradient, factor), list(args["input"].shape))
    results = (grad_input, _as_vector(grad_weight), _as_vector(grad_bias))
    return [None if output is None else result for result, output in zip(results, meta.outputs, strict=True)]
