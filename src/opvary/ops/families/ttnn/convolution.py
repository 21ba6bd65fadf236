"""Convolution, with weights as torch holds them or as ttnn has prepared them."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import product
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn import functional

from opvary.ops.block_floats import to_block_float
from opvary.ops.families.ttnn.declaring import X, given_up_if, is_sharded, like, taking, ttnn
from opvary.ops.families.ttnn.functions import activated
from opvary.ops.families.ttnn.pooling import as_rows, channels_first, four_sides
from opvary.ops.native import Unjudged
from opvary.ops.placement import asked_dtype
from opvary.ops.record import Args, Product
from opvary.variation.tensor import BLOCK_FLOATS, TILE

if TYPE_CHECKING:
    from opvary.ops.call import Call

_WEIGHT = "weight_tensor"
_ARGUMENTS = """input_tensor weight_tensor bias_tensor in_channels out_channels batch_size input_height input_width
    input_length kernel_size stride padding output_padding dilation groups conv_config specs""".split()  # noqa: SIM905
_MAX_CORES_ACROSS = 13
_CHANNEL_ALIGNMENTS = (8, 16, 32)


def _in_two_dimensions(args: Args) -> Args:
    """A line is an image of height 1."""
    if args.get("input_length") is None:
        return args
    ends = [args["padding"]] * 2 if isinstance(args["padding"], int) else args["padding"]
    pairs = {name: [1, args[name]] for name in ("kernel_size", "stride", "dilation")}
    return args | pairs | {"input_height": 1, "input_width": args["input_length"], "padding": [0, 0, *ends]}


def _is_prepared(args: Args, specs: Args) -> bool:
    return bool(
        specs[_WEIGHT].layout == "tile" and args[_WEIGHT].shape[:2] == (1, 1) and args[_WEIGHT].ndim == 4
    )


def _packings(args: Args, specs: Args) -> list[Tensor]:
    """The row of each [channel, window row, window column], in each packing that fits a prepared weight.

    Channels are dealt to one or several cores, and filled up to an alignment. Each core's rows follow
    the window, and are filled up to whole tiles after each row of the window or only at its end.
    """
    (height, width), channels, spec = args["kernel_size"], args["in_channels"], specs[_WEIGHT]
    rows = (spec.padded_shape or (0, 0, _whole(spec.shape[2], TILE), 0))[2]
    channel, row, column = torch.meshgrid(*map(torch.arange, (channels, height, width)), indexing="ij")
    found: list[Tensor] = []
    for cores, alignment, by_row in product(_cores_across(args, specs), _CHANNEL_ALIGNMENTS, (True, False)):
        each = _whole(channels, cores * alignment) // cores
        line = _whole(each * width, TILE) if by_row else each * width
        block = _whole(line * height, TILE)
        places = channel // each * block + row * line + column * each + channel % each
        if block * cores == rows and not any(torch.equal(places, it) for it in found):
            found.append(places)
    if not found:
        raise Unjudged(_WEIGHT, "it is prepared in a way that is not known")
    return found


def _cores_across(args: Args, specs: Args) -> range:
    config, image = args["conv_config"] or {}, specs[X]
    scheme = config.get("shard_layout")
    if is_sharded(image) and not config.get("reshard_if_not_optimal"):
        scheme = image.memory.upper() if isinstance(image.memory, str) else image.memory["memory_layout"]
    if scheme == "HEIGHT_SHARDED":
        return range(1, 2)
    return range(1, min(math.ceil(args["in_channels"] / _CHANNEL_ALIGNMENTS[0]), _MAX_CORES_ACROSS) + 1)


def _whole(size: int, step: int) -> int:
    return size + -size % step


def _unpacked(matrix: Tensor, places: Tensor, made: int) -> Tensor:
    """Rows beyond the logical shape lie in the padding, and are sent as zeros."""
    rows = functional.pad(matrix[0, 0, :, :made], (0, 0, 0, max(int(places.max()) + 1 - matrix.shape[2], 0)))
    return rows[places.to(rows.device)].permute(3, 0, 1, 2)


def _with_zero_filling(args: Args) -> dict[str, Tensor]:
    """In a prepared weight, the rows that only fill up are zero."""
    specs, matrix = args["specs"], args[_WEIGHT]
    if not _is_prepared(args, specs):
        return {}
    rows = torch.arange(matrix.shape[2])
    try:
        is_used = [torch.isin(rows, places) for places in _packings(_in_two_dimensions(args), specs)]
    except Unjudged:
        return {}
    return {_WEIGHT: matrix * torch.stack(is_used).all(0)[:, None]}


def _readings(call: Call) -> Iterator[Args]:
    """Where ttnn chooses the sharding itself, the call does not say which packing it will expect."""
    args = _in_two_dimensions(call.args)
    if _is_prepared(args, call.specs):
        for places in _packings(args, call.specs)[1:]:
            yield {_WEIGHT: _unpacked(args[_WEIGHT], places, args["out_channels"])}


def _as_sent(values: Tensor, args: Args, made: int = 0) -> Tensor:
    """Weights that ttnn prepares itself are rounded on the way, in blocks along the output channels."""
    dtype = (args["conv_config"] or {}).get("weights_dtype")
    if dtype in BLOCK_FLOATS and not values.is_meta:
        return to_block_float(values.movedim(made, -1), dtype).movedim(-1, made).to(values.dtype)
    return values.bfloat16().to(values.dtype) if dtype == "bfloat16" else values


def _operands(args: Args, specs: Args, made: int = 0) -> tuple[Tensor, Tensor, Tensor | None]:
    sizes = (args[name] for name in ("batch_size", "input_height", "input_width", "in_channels"))
    image, weight, bias = channels_first(args[X], *sizes), args[_WEIGHT], args["bias_tensor"]
    if _is_prepared(args, specs):
        if args["groups"] > 1 and args["input_height"] == args["kernel_size"][0] == 1:
            raise Unjudged(_WEIGHT, "a depthwise line's weights are prepared in a way that is not known")
        weight = _unpacked(weight, _packings(args, specs)[0], args["out_channels"])
    elif specs[_WEIGHT].layout != "tile":
        weight = _as_sent(weight.reshape(*weight.shape[:2], *args["kernel_size"]), args, made)
    if bias is not None:
        bias = bias.flatten()[: args["out_channels"]]
        bias = (bias if specs["bias_tensor"].layout == "tile" else _as_sent(bias, args)).to(image.dtype)
    return image, weight.to(image.dtype), bias


def _activated(sums: Tensor, args: Args) -> Tensor:
    return activated(sums, (args["conv_config"] or {}).get("activation"), "conv_config")


def _finished(image: Tensor, args: Args) -> Any:
    """The prepared weight and bias, which may come back too, are not judged."""
    rows = _activated(as_rows(image), args)
    return [rows, None, None] if args["specs"]["return_weights_and_bias"] else rows


def _padded(image: Tensor, args: Args) -> Tensor:
    mode = (args["conv_config"] or {}).get("padding_mode", "Zeros")
    if mode not in ("Zeros", "Replicate"):
        raise Unjudged("conv_config", f"the padding mode {mode} is not known")
    return functional.pad(image, four_sides(args["padding"]), "constant" if mode == "Zeros" else "replicate")


def _convolution(*given: Any) -> Any:
    """A prepared weight has its groups spread among zeros, and is applied whole."""
    args = _in_two_dimensions(dict(zip(_ARGUMENTS, given, strict=True)))
    image, weight, bias = _operands(args, args["specs"])
    groups = 1 if args["specs"][_WEIGHT].layout == "tile" else args["groups"]
    return _finished(
        functional.conv2d(_padded(image, args), weight, bias, args["stride"], 0, args["dilation"], groups),
        args,
    )


def _transposed(*given: Any) -> Any:
    args = dict(zip((*_ARGUMENTS, "mirror_kernel"), given, strict=True))
    image, weight, bias = _operands(args, args["specs"], made=1)
    groups = args["groups"]
    if args["specs"][_WEIGHT].layout == "tile":  # prepared for the plain convolution that ttnn runs
        weight, groups = weight.transpose(0, 1).flip(2, 3), 1
    elif not args["mirror_kernel"]:
        weight = weight.flip(2, 3)
    whole = functional.conv_transpose2d(image, weight, None, args["stride"], 0, 0, groups, args["dilation"])
    left, right, top, bottom = four_sides(args["padding"])
    rows, columns = args["output_padding"]
    cut = functional.pad(whole, (-left, columns - right, -top, rows - bottom))
    return _finished(cut if bias is None else cut + bias[:, None, None], args)


def _as_atens(call: Call) -> Args | None:
    args = _in_two_dimensions(call.args)
    if "float32" in (asked_dtype(call.specs), call.specs[X].dtype):
        return None
    image, weight, bias = _operands(args, call.specs)
    geometry = {
        "stride": args["stride"],
        "dilation": args["dilation"],
        "padding": [0, 0],
        "transposed": False,
        "channels_last": True,
    }
    groups = image.shape[1] // weight.shape[1]
    return {
        "input": _padded(image, args),
        "weight": weight,
        "bias": bias,
        "groups": groups,
        "then": partial(_activated, args=args),
        **geometry,
    }


def _terms(args: Args) -> int:
    window = math.prod(_in_two_dimensions(args)["kernel_size"])
    return int(args["in_channels"] // args.get("groups", 1) * window)


def _work(args: Args) -> int:
    """Groups are no saving."""
    args = (
        _in_two_dimensions({"stride": 1, "dilation": 1, "padding": 0} | args)
        if "input_length" in args
        else args
    )
    places = (
        args["batch_size"] * args["input_height"] * args["input_width"] // math.prod(args.get("stride", [1]))
    )
    return int(max(places, 1) * args["in_channels"] * args["out_channels"] * math.prod(args["kernel_size"]))


def _summed(made: int, args: Args) -> list[int]:
    """A prepared weight is a matrix, with a column for each output channel."""
    weight = args[_WEIGHT]
    is_matrix = weight.shape[:2] == (1, 1) and weight.shape[-1] >= args["out_channels"] > 1
    return [-2] if is_matrix else [dim for dim in range(weight.ndim) if dim != made]


def _window(args: Args) -> list[int]:
    """In an image of any shape, pixels that lie this far apart are in no window together."""
    args = _in_two_dimensions(args)
    height, width = (
        (size - 1) * gap + 1 for size, gap in zip(args["kernel_size"], args["dilation"], strict=True)
    )
    is_planar = args[X].ndim > 2 and args[X].shape[-2] == args["input_width"]
    return [height, width, 1] if is_planar else [(height - 1) * args["input_width"] + width, 1]


_FACTS: dict[str, Any] = {
    "kind": "product",
    "ignores": "slice_config dram_slice_config return_output_dim return_weights_and_bias",
    "defaults": like("convolution")["defaults"],
    "terms": _terms,
    "work": _work,
    "related": _with_zero_filling,
    "readings": _readings,
    "consumes": given_up_if("deallocate_activation", "conv_config"),
}
_PRODUCT = Product(X, _WEIGHT, "bias_tensor", summed=partial(_summed, 0), window=_window)
ttnn(
    "conv2d conv1d",
    taking(_convolution, *_ARGUMENTS),
    product=replace(_PRODUCT, arithmetic="convolution", plain=_as_atens),
    **_FACTS,
)
ttnn(
    "conv_transpose2d",
    taking(_transposed, *_ARGUMENTS, "mirror_kernel"),
    product=replace(_PRODUCT, summed=partial(_summed, 1)),
    **_FACTS,
)
