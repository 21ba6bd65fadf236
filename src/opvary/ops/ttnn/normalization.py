"""Layer, RMS, batch and group norm, and softmax."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from opvary.data.tensor import TILE, Config, reshaped
from opvary.ops.call import Unjudged
from opvary.ops.record import Args, CustomProbe
from opvary.ops.ttnn.activations import Function
from opvary.ops.ttnn.declare import X, consumes_input_if, like, taking, ttnn

# (mean in units of the scale, scale) for successive groups, in the probe "groups".
_GROUP_OFFSETS = ((3, 1), (-3, 4), (0, 0.25))


def unfold_vector(vector: Tensor, width: int) -> Tensor:
    """Return a weight or bias as one vector.

    A row-major one is folded into rows of one tile's width. A tiled one has its values in the first row.
    """
    is_folded = vector.shape[-1] < width
    return (vector.flatten() if is_folded else vector.reshape(-1, vector.shape[-1])[0])[:width]


def apply_affine(x: Tensor, weight: Tensor | None, bias: Tensor | None, unfold: Function) -> Tensor:
    """Multiply by the weight and add the bias, each converted by `unfold`."""
    result = x if weight is None else x * unfold(weight)
    return (result if bias is None else result + unfold(bias)).to(x.dtype)


def _standardize(x: Tensor, dims: Any, epsilon: float, *, is_centred: bool = True) -> Tensor:
    x = x - x.mean(dims, keepdim=True) if is_centred else x
    return x * (x.square().mean(dims, keepdim=True) + epsilon).rsqrt()


def _row_norm(*, is_centred: bool) -> Function:
    """Make the reference for layer norm, or for RMS norm if not `is_centred`."""

    def reference(
        input_tensor: Tensor, epsilon: float, weight: Any, bias: Any, residual_input_tensor: Any
    ) -> Tensor:
        x = input_tensor if residual_input_tensor is None else input_tensor + residual_input_tensor
        x = _standardize(x.to(input_tensor.dtype), -1, epsilon, is_centred=is_centred)
        return apply_affine(x, weight, bias, lambda vector: unfold_vector(vector, x.shape[-1]))

    return reference


def _batch_norm(
    input: Tensor, running_mean: Any, running_var: Any, training: bool, eps: float, weight: Any, bias: Any
) -> Tensor:
    if training:
        if running_mean is not None or running_var is not None:
            raise Unjudged("training", "the update of the running statistics is not checked")
        x = _standardize(input, (0, 2, 3), eps)
    else:
        x = ((input - running_mean) * (running_var + eps).rsqrt()).to(input.dtype)
    return apply_affine(x, weight, bias, lambda vector: vector)


def _group_norm(
    input_tensor: Tensor,
    num_groups: int,
    epsilon: float,
    weight: Any,
    bias: Any,
    input_mask: Any,
    specs: Args,
) -> Tensor:
    channels = input_tensor.shape[-1]
    groups = _by_group(input_tensor, num_groups)
    if input_mask is not None and not input_mask.is_meta:
        masks = (_group_mask(input_mask, channels, num_groups, cores) for cores in _divisors(num_groups))
        if not any(torch.equal(input_mask != 0, mask) for mask in masks):
            raise Unjudged("input_mask", "it does not mark the groups")

    def unfold(vector: Tensor) -> Tensor:
        cores = _cores_across(specs)
        return vector.reshape(cores, -1)[:, : channels // cores].flatten()

    return apply_affine(
        _standardize(groups, (1, 3), epsilon).reshape(input_tensor.shape), weight, bias, unfold
    )


def _divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]


def _cores_across(specs: Args) -> int:
    """Return the number of cores that share the channels.

    In the weight and the bias, each core's share is padded to whole tiles.
    """
    channels, memory, vector = specs[X].shape[-1], specs[X].memory, specs["weight"] or specs["bias"]
    if isinstance(memory, Config) and "shard_shape" in memory:
        return max(int(channels // memory["shard_shape"][-1]), 1)
    if vector is None or vector.numel == channels:
        return 1
    fitting = [
        cores
        for cores in _divisors(specs["num_groups"])
        if cores * TILE * math.ceil(channels / cores / TILE) == vector.numel
    ]
    if len(fitting) != 1:
        raise Unjudged("weight", "its shape does not tell how the channels are dealt to the cores")
    return fitting[0]


def _group_mask(given: Tensor, channels: int, groups: int, cores: int) -> Tensor:
    """Build `input_mask`: ones over each group's channels, counted from the tile in which the group begins."""
    size = channels // groups
    starts = (torch.arange(groups) % (groups // cores) * size % TILE)[:, None, None]
    columns = torch.arange(given.shape[-1])
    return ((columns >= starts) & (columns < starts + size)).expand(1, -1, given.shape[-2], -1)


def _valid_input_mask(args: Args) -> dict[str, Tensor]:
    if args.get("input_mask") is None:
        return {}
    channels, groups = args[X].shape[-1], args["num_groups"]
    try:
        cores = _cores_across(args["specs"])
    except Unjudged:
        cores = 1
    return {"input_mask": _group_mask(args["input_mask"], channels, groups, cores)}


def _masked_softmax(
    input_tensor: Tensor, scale: float | None, mask: Tensor | None, is_causal_mask: bool
) -> Tensor:
    """Compute softmax(input * scale + mask). Unless it is causal, the mask has one row for each batch."""
    x = input_tensor * (1 if scale is None else scale)
    if mask is None:
        return x.softmax(-1)
    if not is_causal_mask:
        if mask.shape[-1] == x.shape[-1] and mask.shape[-2] != 1:
            raise Unjudged("mask", "it has several rows, and is not called causal")
        mask = mask.reshape(len(mask), *[1] * (x.ndim - 2), -1)
    return (x + mask).softmax(-1).to(x.dtype)


def _by_group(image: Tensor, groups: int) -> Tensor:
    return image.reshape(len(image), -1, groups, image.shape[-1] // groups)


def _separate_groups(args: Args) -> dict[str, Tensor]:
    """Give each group its own mean and scale. The standard probes vary only whole dimensions."""
    groups = _by_group(args[X], args["num_groups"])
    choices = torch.arange(len(groups) * groups.shape[2]).reshape(len(groups), 1, -1, 1) % len(_GROUP_OFFSETS)
    mean, scale = torch.tensor(_GROUP_OFFSETS)[choices].unbind(-1)
    return {X: (groups - groups.double().mean((1, 3), keepdim=True) + mean) * scale}


def _attention_softmax(
    tensor: Tensor, head_size: int | None, attention_mask: Any, causal_mask: bool
) -> Tensor:
    return _masked_softmax(tensor, head_size and head_size**-0.5, attention_mask, causal_mask)


def _resized_affine(old: Args, new: Args) -> Args:
    """Return the weight and the bias in the shape that ttnn needs for their layout and the input's width."""
    width, shapes = new[X].shape[-1], {}
    for name in {"weight", "bias"} & old.keys() & new.keys():
        if new[name].layout == "row_major":
            shapes[name] = (1, 1, math.ceil(width / TILE), TILE)
        elif old[name].layout == "row_major":
            shapes[name] = (1, 1, 1, width)
    return {name: reshaped(new[name], shape) for name, shape in shapes.items()}


_ROW_NORM = {
    "ignores": "program_config",
    "consumes": consumes_input_if("inplace", "program_config"),
    "follows": _resized_affine,
}
ttnn("layer_norm", _row_norm(is_centred=True), **_ROW_NORM, **like("native_layer_norm"))
ttnn("rms_norm", _row_norm(is_centred=False), **_ROW_NORM, **like("rms_norm"))
ttnn(
    "batch_norm",
    _batch_norm,
    ignores="momentum",
    kind="normalization",
    along=lambda _: (0, 2, 3),
    statistic_powers={"running_mean": 1, "running_var": 2},
)
ttnn(
    "group_norm",
    _group_norm,
    ignores="core_grid inplace num_out_blocks use_welford",
    related=_valid_input_mask,
    consumes=consumes_input_if("inplace"),
    along=lambda args: range(1, args[X].ndim),
    **like("native_group_norm")
    | {"custom_probes": {"groups": CustomProbe("groups with their own mean and scale", _separate_groups)}},
)
_SOFTMAX = {"ignores": "numeric_stable program_config", **like("_softmax")}
ttnn("softmax", taking(torch.softmax, X, "dim"), **_SOFTMAX)
ttnn("softmax_in_place", taking(torch.softmax, X, "dim"), mutates=(X,), **_SOFTMAX)
ttnn("scale_mask_softmax", _masked_softmax, **_SOFTMAX)
ttnn("scale_mask_softmax_in_place", _masked_softmax, mutates=(X,), **_SOFTMAX)
ttnn("transformer.attention_softmax_", _attention_softmax, **_SOFTMAX)
