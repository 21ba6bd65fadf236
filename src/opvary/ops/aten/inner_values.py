"""The values inside torch's fused ops, which a port may compute in separate calls."""

from __future__ import annotations

import math
from collections.abc import Callable, Generator, Iterator

import torch
from torch import Tensor

from opvary.ops.record import Args, InnerValue
from opvary.ops.table import aten

_MAX_SCORES = 2**24
# Yields the values inside a part of an op, and returns that part's output.
Steps = Generator[InnerValue, None, Tensor]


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


def _linear(x: Tensor, weight: Tensor, bias: Tensor) -> Steps:
    output = x @ weight.T
    yield InnerValue(output, "bias")
    yield InnerValue(output + bias)
    return output + bias


def _multi_head_attention(args: Args, _: Tensor | None = None) -> Steps:
    """Follow the fast path of `nn.MultiheadAttention`, which is self-attention."""
    qkv = yield from _linear(args["query"], args["qkv_weight"], args["qkv_bias"])
    q, k, v = qkv.unflatten(-1, (3, args["num_head"], -1)).permute(2, 0, 3, 1, 4)
    yield from map(InnerValue, (q, k, v))
    mask = args.get("mask")
    if mask is not None:
        is_by_key = mask.ndim == 2 and args.get("mask_type") == 1
        mask = torch.where((mask[:, None, None] if is_by_key else mask) != 0, -math.inf, 0)
    *scores, weights = _attention({"query": q, "key": k, "attn_mask": mask}, q)
    heads = weights.values @ v
    joined = heads.transpose(1, 2).flatten(2)
    yield from (*scores, weights, InnerValue(heads), InnerValue(joined))
    return (yield from _linear(joined, args["proj_weight"], args["proj_bias"]))


def _encoder_layer(args: Args, _: Tensor) -> Steps:
    """Follow the fast path of `nn.TransformerEncoderLayer`."""

    def norm(x: Tensor, number: int) -> Steps:
        weight, bias = args[f"norm_weight_{number}"], args[f"norm_bias_{number}"]
        output = torch.layer_norm(x, weight.shape, weight, bias, args["eps"])
        given = {"input": x, "normalized_shape": weight.shape, "weight": weight, "bias": bias}
        yield from _layer_norm(given | {"eps": args["eps"]}, output)
        yield InnerValue(output)
        return output

    def attend(x: Tensor) -> Steps:
        return _multi_head_attention(args | {"query": x, "num_head": args["num_heads"]})

    def feed_forward(x: Tensor) -> Steps:
        hidden = yield from _linear(x, args["ffn_weight_1"], args["ffn_bias_1"])
        hidden = torch.nn.functional.gelu(hidden) if args["use_gelu"] else hidden.relu()
        yield InnerValue(hidden)
        return (yield from _linear(hidden, args["ffn_weight_2"], args["ffn_bias_2"]))

    x = args["src"]
    for number, block in enumerate((attend, feed_forward), 1):
        normed = (yield from norm(x, number)) if args["norm_first"] else x
        x = x + (yield from block(normed))
        yield InnerValue(x)
        if not args["norm_first"]:
            x = yield from norm(x, number)
    return x


def _unless_too_large(
    function: Callable[[Args, Tensor], Iterator[InnerValue]],
) -> Callable[[Args, Tensor], Iterator[InnerValue]]:
    """Wrap the values of an attention, so that there are none if its scores would take too much memory."""

    def values(args: Args, output: Tensor) -> Iterator[InnerValue]:
        if args["query"].shape[:-1].numel() * args["key"].shape[-2] <= _MAX_SCORES:
            yield from function(args, output)

    return values


aten("addmm", inner_values=_addmm)
aten("convolution", inner_values=_convolution)
aten("native_layer_norm", inner_values=_layer_norm)
aten("_scaled_dot_product_flash_attention_for_cpu", inner_values=_unless_too_large(_attention))
aten("_native_multi_head_attention", inner_values=_unless_too_large(_multi_head_attention))
aten("_transformer_encoder_layer_fwd", inner_values=_encoder_layer, hides_products=True)
