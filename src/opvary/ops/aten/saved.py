"""Functions for the `related` field of backward ops: they compute what the forward pass would have saved.

Random values for these tensors would not match the other inputs.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from opvary.ops.record import Args

aten = torch.ops.aten
_EPSILON = 1e-5  # torch's default, which these gradients are not told


def attention(args: Args) -> dict[str, Tensor]:
    """Return the output and the log-sum-exp of the forward pass."""
    query, key, value = (args[name].double() for name in ("query", "key", "value"))
    mask = next(
        (args[name].double() for name in ("attn_mask", "attn_bias") if args.get(name) is not None), None
    )
    out, logsumexp = aten._scaled_dot_product_flash_attention_for_cpu(
        query, key, value, 0.0, args["is_causal"], attn_mask=mask, scale=args["scale"]
    )
    padding = args["logsumexp"].shape[-1] - logsumexp.shape[-1]  # a GPU rounds its length up
    return {"out": out, "logsumexp": torch.nn.functional.pad(logsumexp, (0, padding))}


def _moments(rows: Tensor, like: Tensor, epsilon: float = _EPSILON) -> tuple[Tensor, Tensor]:
    """Return the mean and the reciprocal standard deviation of each row, in the shape of `like`."""
    if not rows.numel():
        return like, like
    variance, mean = torch.var_mean(rows.double().reshape(like.numel(), -1), 1, correction=0)
    return mean.reshape(like.shape), (variance + epsilon).rsqrt().reshape(like.shape)


def row_statistics(args: Args) -> dict[str, Tensor]:
    """Return the saved statistics of a layer norm or a group norm."""
    return dict(zip(("mean", "rstd"), _moments(args["input"], args["mean"]), strict=True))


def channel_statistics(args: Args) -> dict[str, Tensor]:
    """Return the saved statistics of a batch norm in training."""
    if args["save_mean"] is None or not args["save_mean"].numel() or args.get("train") is False:
        return {}
    names = ("save_mean", "save_invstd" if "save_invstd" in args else "save_var")
    epsilon = args["eps" if "eps" in args else "epsilon"]
    return dict(zip(names, _moments(args["input"].transpose(0, 1), args["save_mean"], epsilon), strict=True))


def softmax(args: Args) -> dict[str, Tensor]:
    """Normalise the drawn probabilities so that they sum to one."""
    drawn = args["output"].double()
    return {"output": drawn / drawn.sum(args["dim"], keepdim=True)}


def log_softmax(args: Args) -> dict[str, Tensor]:
    return {"output": args["output"].double().log_softmax(args["dim"])}


def log_sigmoid(args: Args) -> dict[str, Tensor]:
    is_kept = args["buffer"].shape == args["self"].shape  # a GPU keeps nothing
    return {"buffer": (-args["self"].double().abs()).exp()} if is_kept else {}


def pool_indices(pool: Callable[..., Any], args: Args) -> dict[str, Tensor]:
    geometry = [args[name] for name in ("kernel_size", "stride", "padding", "dilation", "ceil_mode")]
    return {"indices": pool(args["self"].float(), *geometry)[1]}


def adaptive_pool_indices(args: Args) -> dict[str, Tensor]:
    return {"indices": aten.adaptive_max_pool2d(args["self"].float(), args["indices"].shape[-2:])[1]}


def total_weight(args: Args) -> dict[str, Tensor]:
    """Return the summed class weights of the targets that are not ignored."""
    counted = args["target"][args["target"] != args["ignore_index"]]
    weights = torch.ones(len(counted)) if args["weight"] is None else args["weight"][counted]
    return {"total_weight": weights.double().sum().reshape(args["total_weight"].shape)}
