"""The norms and softmaxes of the moreh family, with their gradients.

Each gradient is computed from the tensors that the forward pass saved, as they are given.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from opvary.ops.call import Unjudged
from opvary.ops.compute import approximate_defaults
from opvary.ops.record import Args
from opvary.ops.ttnn.declare import X, like, taking
from opvary.ops.ttnn.gradients import only_required
from opvary.ops.ttnn.moreh import moreh

_EPSILON = 1e-5  # the forward ops' default, which their gradients are not told
_SOFTMAXES: dict[str, Callable[[Tensor, int], Tensor]] = {
    "SOFTMAX": torch.softmax,
    "SOFTMIN": lambda x, dim: torch.softmax(-x, dim),
    "LOGSOFTMAX": torch.log_softmax,
}
_GRADIENTS = ("input_grad", "gamma_grad", "beta_grad")


def _softmax_backward(output_tensor: Tensor, output_grad_tensor: Tensor, dim: int, op: str) -> Tensor:
    y, grad = output_tensor, output_grad_tensor
    if op == "LOGSOFTMAX":
        return grad - y.exp() * grad.sum(dim, keepdim=True)
    gradient = y * (grad - (grad * y).sum(dim, keepdim=True))
    return -gradient if op == "SOFTMIN" else gradient


def _saved_softmax(args: Args) -> dict[str, Tensor]:
    return {"output_tensor": _SOFTMAXES[args["op"]](args["output_tensor"].double(), args["dim"])}


def _row_length(args: Args) -> int:
    """Return the number of consecutive elements that a layer norm or a group norm normalises together."""
    shape = args["input"].shape
    if "num_groups" in args:
        return int(math.prod(shape[1:]) // args["num_groups"])
    return int(math.prod(shape[-args["normalized_dims"] :]))


def _affine_shape(args: Args) -> tuple[int, ...]:
    """Return the shape in which gamma and beta broadcast over the input."""
    shape = args["input"].shape
    if "num_groups" in args:
        return (shape[1], *[1] * (len(shape) - 2))
    return tuple(shape[-args["normalized_dims"] :])


def _statistics(args: Args, epsilon: float) -> tuple[Tensor, Tensor]:
    """Return the mean and the reciprocal standard deviation of each row, as columns."""
    rows = args["input"].reshape(-1, _row_length(args))
    mean = rows.mean(1, keepdim=True)
    return mean, ((rows - mean).square().mean(1, keepdim=True) + epsilon).rsqrt()


def _standardized(x: Tensor, mean: Tensor, rstd: Tensor) -> Tensor:
    return ((x.reshape(mean.numel(), -1) - mean.reshape(-1, 1)) * rstd.reshape(-1, 1)).reshape(x.shape)


def _normalize(args: Args) -> tuple[Tensor, Tensor, Tensor]:
    """Return a norm's output, mean and reciprocal standard deviation."""
    mean, rstd = _statistics(args, args["eps"])
    output = _standardized(args["input"], mean, rstd)
    if args["gamma"] is not None:
        output = output * args["gamma"].reshape(_affine_shape(args))
    if args["beta"] is not None:
        output = output + args["beta"].reshape(_affine_shape(args))
    return output.to(args["input"].dtype), mean, rstd


def _layer_norm(args: Args) -> list[Tensor | None]:
    """Return the output, and those statistics for which the call gives a tensor."""
    output, *statistics = _normalize(args)
    given = [args["specs"][name] for name in ("mean", "rstd")]
    return [
        output,
        *(spec and value.reshape(spec.shape) for spec, value in zip(given, statistics, strict=True)),
    ]


def _group_norm(args: Args) -> list[Tensor | None]:
    """Return the output, and those statistics that are required or have a tensor, as [1, 1, batch, groups]."""
    output, *statistics = _normalize(args)
    outputs: list[Tensor | None] = [output]
    for name, value, flag in zip(("mean", "rstd"), statistics, args["are_required_outputs"][1:], strict=True):
        given = args["specs"][name]
        outputs.append(
            value.reshape(given.shape if given else (1, 1, len(output), -1)) if flag or given else None
        )
    return outputs


def _norm_gradients(args: Args) -> list[Tensor]:
    """Return the gradients of a norm's input, gamma and beta."""
    x, grad, affine_shape = args["input"], args["output_grad"], _affine_shape(args)
    length = _row_length(args)
    if not args["mean"].numel() == args["rstd"].numel() == x.numel() // length:
        raise Unjudged("mean", "it must hold one value for each row or group, as must rstd")
    standardized = _standardized(x, args["mean"], args["rstd"])
    scaled = grad if args["gamma"] is None else grad * args["gamma"].reshape(affine_shape)
    rows, unit = scaled.reshape(-1, length), standardized.reshape(-1, length)
    centred = rows - rows.mean(1, keepdim=True) - unit * (rows * unit).mean(1, keepdim=True)
    gradients = [
        (centred * args["rstd"].reshape(-1, 1)).reshape(x.shape),
        (grad * standardized).sum_to_size(affine_shape),
        grad.sum_to_size(affine_shape),
    ]
    return [gradient.to(x.dtype) for gradient in gradients]


def _layer_norm_backward(args: Args) -> list[Tensor | None]:
    """Return those gradients for which the call gives a tensor."""
    given = [args["specs"][name] for name in _GRADIENTS]
    if not any(given):
        raise Unjudged("input_grad", "no gradient is asked for")
    return [
        spec and value.reshape(spec.shape) for spec, value in zip(given, _norm_gradients(args), strict=True)
    ]


def _group_norm_backward(args: Args) -> list[Tensor | None]:
    """Return the required gradients. Those of gamma and beta are [1, 1, 1, channels]."""
    input_grad, *vectors = _norm_gradients(args)
    shapes = [(args["specs"][name] and args["specs"][name].shape) or (1, 1, 1, -1) for name in _GRADIENTS[1:]]
    reshaped = [vector.reshape(shape) for vector, shape in zip(vectors, shapes, strict=True)]
    return only_required([input_grad, *reshaped], args["are_required_outputs"])


def _saved_statistics(args: Args) -> dict[str, Tensor]:
    mean, rstd = _statistics(args | {"input": args["input"].double()}, _EPSILON)
    return {"mean": mean.reshape(args["mean"].shape), "rstd": rstd.reshape(args["rstd"].shape)}


def _reading(function: Callable[[Args], Any], names: str) -> Callable[..., Any]:
    """Wrap a function of a dict as a reference that reads these arguments, and the specs."""
    taken = [*names.split(), "specs"]
    return taking(lambda *values: function(dict(zip(taken, values, strict=True))), *taken)


for _name, _aten in {"softmax": "_softmax", "softmin": "_softmax", "logsoftmax": "_log_softmax"}.items():
    moreh(
        _name,
        taking(lambda x, dim, op: _SOFTMAXES[op](x, dim), X, "dim", "op"),
        ignores="strategy",
        compute=approximate_defaults,
        **like(_aten),
    )
    moreh(
        f"{_name}_backward",
        _softmax_backward,
        kind="compound",
        ignores="strategy",
        results=("input_grad_tensor",),
        related=_saved_softmax,
        linear=("output_grad_tensor",),
    )

_NORM = {"kind": "normalization", "source": "input", "along": _row_length}
_FORWARD: dict[str, Any] = {**_NORM, "results": ("output", "mean", "rstd"), "linear": ("gamma", "beta")}
_BACKWARD: dict[str, Any] = {**_NORM, "results": _GRADIENTS, "related": _saved_statistics}
moreh("layer_norm", _reading(_layer_norm, "input normalized_dims eps gamma beta"), **_FORWARD)
moreh(
    "group_norm",
    _reading(_group_norm, "input num_groups eps gamma beta are_required_outputs"),
    ignores="mean_memory_config rstd_memory_config",
    **_FORWARD,
)
moreh(
    "layer_norm_backward",
    _reading(_layer_norm_backward, "output_grad input mean rstd gamma normalized_dims"),
    **_BACKWARD,
)
moreh(
    "group_norm_backward",
    _reading(_group_norm_backward, "output_grad input mean rstd gamma num_groups are_required_outputs"),
    ignores=" ".join(f"{name}_memory_config" for name in _GRADIENTS),
    **_BACKWARD,
)
