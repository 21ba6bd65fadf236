"""The values inside torch's fused ops, which a port may compute in separate calls."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opvary.ops.record import Args


class InnerValue(NamedTuple):
    values: Tensor
    lacks: str | None = None  # the parameter that is still to be applied, if that is all that remains


def _addmm(args: Args, output: Tensor) -> Iterator[InnerValue]:
    yield InnerValue(output - args.get("beta", 1) * args["self"], "bias")


def _convolution(args: Args, output: Tensor) -> Iterator[InnerValue]:
    if args["bias"] is not None:
        yield InnerValue(output - args["bias"].reshape(-1, *[1] * (output.ndim - 2)), "bias")


def _layer_norm(args: Args, output: Tensor) -> Iterator[InnerValue]:
    x, dims = args["input"], list(range(-len(args["normalized_shape"]), 0))
    centred = x - x.mean(dims, keepdim=True)
    yield InnerValue(centred)
    if args["weight"] is not None:
        yield InnerValue(torch.layer_norm(x, args["normalized_shape"], eps=args["eps"]), "weight")
    if args["bias"] is not None:
        yield InnerValue(output - args["bias"], "bias")


def _attention(args: Args, _: Tensor) -> Iterator[InnerValue]:
    q, k, mask = args["query"], args["key"], args.get("attn_mask")
    scores = q @ k.repeat_interleave(q.shape[1] // k.shape[1], 1).mT
    yield InnerValue(scores)
    scores = scores * (args.get("scale") or q.shape[-1] ** -0.5)
    yield InnerValue(scores)
    if args.get("is_causal"):
        scores = scores.masked_fill(torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1), -math.inf)
    if mask is not None:
        scores = scores + mask
    yield InnerValue(scores)
    yield InnerValue(scores.softmax(-1))


_INNER_VALUES: dict[str, Callable[[Args, Tensor], Iterator[InnerValue]]] = {
    "addmm": _addmm,
    "convolution": _convolution,
    "native_layer_norm": _layer_norm,
    "_scaled_dot_product_flash_attention_for_cpu": _attention,
}
_MAX_SCORES = 2**24


def inner_values(op: str, args: dict[str, Any], output: Tensor) -> list[InnerValue]:
    """Return the intermediate values of an ATen call, given its name without the overload."""
    if op not in _INNER_VALUES:
        return []
    if "key" in args and args["query"].shape[:-1].numel() * args["key"].shape[-2] > _MAX_SCORES:
        return []
    return list(_INNER_VALUES[op](args, output))
