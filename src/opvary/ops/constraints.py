"""What torch's meta functions do not say about an op's sizes: those that follow, and those left unchecked."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from opvary.variation import Variation, tensors_in
from opvary.variation.tensor import reshaped

Args = dict[str, Any]
_MISFITS = (AttributeError, IndexError, KeyError, TypeError, ZeroDivisionError)


def _view(old: Args, new: Args) -> Args:
    """The size that covers the changed elements takes up the change."""
    name = "size" if "size" in new else "shape"
    wanted, source = list(new[name]), new["self"]
    if -1 in wanted or source.shape == old["self"].shape or wanted != old[name]:
        return {}
    last = max(dim for dim, size in enumerate(source.shape) if size != old["self"].shape[dim])
    inner = math.prod(old["self"].shape[last + 1 :])
    order = sorted(range(len(wanted)), key=lambda dim: (math.prod(wanted[dim:]) <= inner, -dim))
    for dim in order:
        rest = math.prod(wanted) // wanted[dim]
        if source.numel % rest == 0:
            return {name: [*wanted[:dim], source.numel // rest, *wanted[dim + 1 :]]}
    return {name: [source.numel]}


def _split(old: Args, new: Args) -> Args:
    total, parts = new["self"].shape[new.get("dim", 0)], new["split_sizes"]
    scaled = [max(part * total // sum(parts), 1) for part in parts[:-1]]
    return {"split_sizes": [*scaled, total - sum(scaled)]}


def _within(name: str, dim: int, spare: int) -> Callable[[Args, Args], Args]:
    def rule(old: Args, new: Args) -> Args:
        size = new["self"].shape[new.get("dim", dim)]
        return {name: max(-size, min(new[name], size - spare))}

    return rule


def _group_norm(old: Args, new: Args) -> Args:
    batch, channels, *plane = new["input"].shape
    statistics: Args = {
        name: reshaped(new[name], (batch, new["group"])) for name in ("mean", "rstd") if name in new
    }
    return {"N": batch, "C": channels, "HxW": math.prod(plane), **statistics}


_FOLLOWERS: dict[str, Callable[[Args, Args], Args]] = {
    **dict.fromkeys(("view", "_unsafe_view", "reshape", "view_copy"), _view),
    **dict.fromkeys(("split_with_sizes", "unsafe_split_with_sizes", "split_with_sizes_copy"), _split),
    **dict.fromkeys(("native_group_norm", "native_group_norm_backward"), _group_norm),
    "select": _within("index", 0, 1),
    "slice": _within("start", 0, 1),
    "topk": _within("k", -1, 0),
}


def repaired(old: Variation, new: Variation) -> Variation:
    """`new`, which is `old` resized, with the arguments that follow from its sizes."""
    try:
        return replace(new, args=new.args | _FOLLOWERS[new.name](old.args, new.args))
    except _MISFITS:
        return new


def _one_for_each_channel(args: Args) -> bool:
    vectors = [tensor for tensor in tensors_in(args) if len(tensor.shape) == 1]
    return all(tensor.numel in (0, args["input"].shape[1]) for tensor in vectors)


def _layer_norm(args: Args) -> bool:
    shape = tuple(args["normalized_shape"])
    affine = tensors_in([args.get("weight"), args.get("bias")])
    return args["input"].shape[-len(shape) :] == shape and all(tensor.shape == shape for tensor in affine)


def _convolution(args: Args) -> bool:
    weight, groups, source = args["weight"].shape, args["groups"], args["input"].shape
    taken, made = (weight[0], weight[1] * groups) if args["transposed"] else (weight[1] * groups, weight[0])
    if source[1] != taken or weight[0] % groups or (args.get("bias") and args["bias"].shape != (made,)):
        return False
    if "grad_output" not in args:
        return True
    small, large = args["grad_output"].shape[2:], source[2:]
    small, large = (large, small) if args["transposed"] else (small, large)
    geometry = [(args[name] * len(small))[: len(small)] for name in ("padding", "dilation", "stride")]
    return args["grad_output"].shape[:2] == (source[0], made) and small == tuple(
        (size + 2 * padding - gap * (window - 1) - 1) // step + 1
        for size, window, padding, gap, step in zip(large, weight[2:], *geometry, strict=True)
    )


def _attention(args: Args) -> bool:
    query, key, value = (args[name].shape for name in ("query", "key", "value"))
    if key != value or (query[0], query[-1]) != (key[0], key[-1]) or query[-3] % key[-3]:
        return False
    scores = (*query[:-1], key[-2])
    masks = tensors_in([args.get("attn_mask"), args.get("attn_bias")])
    return all(size in (1, scores[dim - len(it.shape)]) for it in masks for dim, size in enumerate(it.shape))


_CHECKS: dict[str, Callable[[Args], bool]] = {
    "batch_norm": _one_for_each_channel,
    "group_norm": lambda args: _one_for_each_channel(args) and args["C"] % args["group"] == 0,
    "layer_norm": _layer_norm,
    "convolution": _convolution,
    "scaled_dot_product": _attention,
}


def is_consistent(variation: Variation) -> bool:
    """False for a call that the meta device would take, and on which the CPU may read out of bounds."""
    if not variation.op.startswith("aten."):
        return True
    try:
        return all(check(variation.args) for part, check in _CHECKS.items() if part in variation.name)
    except (*_MISFITS, ValueError):
        return False
