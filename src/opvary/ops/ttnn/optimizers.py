"""The optimizer steps and gradient clipping of the moreh family, as `torch.optim` defines them."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from opvary.ops.call import Unjudged
from opvary.ops.record import POSITIVE, Args, CustomProbe
from opvary.ops.ttnn.moreh import moreh

_CLIP_EPSILON = 1e-6  # from ttnn's documentation
_SECOND_MOMENTS = ("exp_avg_sq_in", "max_exp_avg_sq_in")


def _adam(
    is_decoupled: bool,
    param_in: Tensor,
    grad: Tensor,
    exp_avg_in: Tensor,
    exp_avg_sq_in: Tensor,
    max_exp_avg_sq_in: Tensor | None,
    lr: float,
    beta1: float,
    beta2: float,
    eps: float,
    weight_decay: float,
    step: int | None,
    amsgrad: bool | None,
) -> list[Tensor | None]:
    """Take one step of Adam, or of AdamW if the weight decay `is_decoupled` from the gradient."""
    if not step:
        raise Unjudged("step", "steps count from 1, and the bias correction of step 0 divides by zero")
    if is_decoupled:
        param_in = param_in * (1 - lr * weight_decay)
    else:
        grad = grad + weight_decay * param_in
    first = beta1 * exp_avg_in + (1 - beta1) * grad
    second = beta2 * exp_avg_sq_in + (1 - beta2) * grad.square()
    largest = second.maximum(max_exp_avg_sq_in) if amsgrad else None  # type: ignore[arg-type]
    denominator = ((second if largest is None else largest) / (1 - beta2**step)).sqrt() + eps
    return [param_in - lr / (1 - beta1**step) * first / denominator, first, second, largest]


def _sgd(
    param_in: Tensor,
    grad: Tensor,
    momentum_buffer_in: Tensor,
    lr: float,
    momentum: float,
    dampening: float,
    weight_decay: float,
    nesterov: bool,
    momentum_initialized: bool,
) -> list[Tensor | None]:
    grad = grad + weight_decay * param_in
    if not momentum:
        return [param_in - lr * grad, None]
    buffer = momentum * momentum_buffer_in + (1 - dampening) * grad if momentum_initialized else grad
    return [param_in - lr * (grad + momentum * buffer if nesterov else buffer), buffer]


def _clip_grad_norm(
    inputs: list[Tensor], max_norm: float, norm_type: float, total_norm: Tensor | None
) -> list[Tensor | list[Tensor]]:
    total = torch.linalg.vector_norm(torch.cat([tensor.flatten() for tensor in inputs]), norm_type)
    factor = (max_norm / (total + _CLIP_EPSILON)).clamp_max(1)
    return [
        total.reshape(1 if total_norm is None else total_norm.shape),
        [tensor * factor for tensor in inputs],
    ]


def _small_parameters(step: Callable[..., Any], args: Args) -> dict[str, Tensor]:
    """Shrink the parameters to the size of one step. Beside larger ones, a lost step is within the budget.

    Each gets the sign of its step, since a sum that cancels would magnify the step's ordinary error.
    """
    if not args["lr"] or args.get("step") == 0:
        return {}
    from_zero = args | {"param_in": torch.zeros_like(args["param_in"])}
    change = step(**{name: from_zero[name] for name in inspect.signature(step).parameters})[0]
    return {"param_in": (args["param_in"] * args["lr"]).copysign(change)}


def _first_step(step: Callable[..., Any], args: Args) -> dict[str, Tensor]:
    """Zero the moments. Beside earlier ones, the new gradient's share of 1 - beta is within the budget."""
    names = [name for name in ("exp_avg_in", *_SECOND_MOMENTS) if args[name] is not None]
    moments = {name: torch.zeros_like(args[name]) for name in names}
    return moments | _small_parameters(step, args | moments)


def _update_probe(step: Callable[..., Any]) -> dict[str, CustomProbe]:
    return {"update": CustomProbe("parameters as small as one step", partial(_small_parameters, step))}


for _name in ("adam", "adamw"):
    _step = partial(_adam, _name == "adamw")
    _first = CustomProbe("moments of zero, as in the first step", partial(_first_step, _step))
    moreh(
        _name,
        _step,
        kind="compound",
        results=("param_out", "exp_avg_out", "exp_avg_sq_out", "max_exp_avg_sq_out"),
        values=dict.fromkeys(_SECOND_MOMENTS, POSITIVE),
        custom_probes=_update_probe(_step) | {"first": _first},
    )
moreh(
    "sgd",
    _sgd,
    kind="compound",
    results=("param_out", "momentum_buffer_out"),
    ignores="param_out_memory_config momentum_buffer_out_memory_config",
    custom_probes=_update_probe(_sgd),
)
moreh(
    "clip_grad_norm",
    _clip_grad_norm,
    kind="compound",
    results=("total_norm", "inputs"),
    mutates=("inputs",),
    ignores="error_if_nonfinite",
    linear=("inputs",),  # only their norm is, but the rescaled gradients fall on both sides of `max_norm`
)
