"""Convolution, with weights as torch holds them or as ttnn has prepared them."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from opvary.data.tensor import BLOCK_FLOATS, TILE, round_up
from opvary.ops.block_floats import to_block_float
from opvary.ops.call import Unjudged
from opvary.ops.placement import requested_dtype
from opvary.ops.record import Args, Product
from opvary.ops.ttnn.activations import apply_activations
from opvary.ops.ttnn.declare import X, consumes_input_if, is_sharded, like, taking, ttnn
from opvary.ops.ttnn.pooling import as_rows, channels_first, four_sides

_WEIGHT = "weight_tensor"
_ARGUMENTS = """input_tensor weight_tensor bias_tensor in_channels out_channels batch_size input_height input_width
    input_length kernel_size stride padding output_padding dilation groups conv_config specs""".split()  # noqa: SIM905
_MAX_CORES_ACROSS = 13
_CHANNEL_ALIGNMENTS = (8, 16, 32)


def _in_two_dimensions(args: Args) -> Args:
    """Convert a conv1d's arguments to those of a conv2d on an image of height 1."""
    if args.get("input_length") is None:
        return args
    ends = [args["padding"]] * 2 if isinstance(args["padding"], int) else args["padding"]
    pairs = {name: [1, args[name]] for name in ("kernel_size", "stride", "dilation")}
    return args | pairs | {"input_height": 1, "input_width": args["input_length"], "padding": [0, 0, *ends]}


def _is_prepared(specs: Args) -> bool:
    """Return whether the weight is already the tiled matrix that ttnn prepares."""
    weight = specs[_WEIGHT]
    return bool(weight.layout == "tile" and len(weight.shape) == 4 and weight.shape[:2] == (1, 1))


def _packings(specs: Args) -> list[Tensor]:
    """Return each packing that ttnn may expect of this call's prepared weight. Raises `Unjudged` if none fits.

    A packing gives the weight's row for each [channel, window row, window column].
    """
    specs = _in_two_dimensions(specs)
    config, scheme = specs["conv_config"] or {}, _sharding_scheme(specs)
    if scheme in ("HEIGHT_SHARDED", "WIDTH_SHARDED"):
        core_counts: Iterable[int] = [1]
    elif _keeps_input_shards(specs) and "shard_shape" in specs[X].memory:
        core_counts = [math.ceil(specs["in_channels"] / specs[X].memory["shard_shape"][-1])]
    else:
        core_counts = _all_core_counts(specs)
    if config.get("full_inner_dim") and scheme == "BLOCK_SHARDED":
        pads_each_row = [False]
    elif config.get("enable_activation_reuse") or (config.get("full_inner_dim") and scheme is None):
        pads_each_row = [True, False]
    else:
        pads_each_row = [True]
    found = _fitting_packings(specs, product(core_counts, _CHANNEL_ALIGNMENTS, pads_each_row))
    if _may_fold_stride(specs):  # the convolution is then a matmul, whose weight has no gaps
        folded = _fitting_packings(specs, [(1, 1, False)])
        found = folded + [packing for packing in found if not _is_among(packing, folded)]
    if not found:
        raise Unjudged(_WEIGHT, "it is prepared in a way that is not known")
    return found


def _fitting_packings(specs: Args, choices: Iterable[tuple[int, int, bool]]) -> list[Tensor]:
    """Return the distinct packings, among these choices, that have as many rows as the prepared weight.

    The channels are split over some cores, and padded to an alignment. Each core's rows follow the window,
    and are padded to whole tiles either after each row of the window or only at its end.
    """
    (height, width), channels, weight = specs["kernel_size"], specs["in_channels"], specs[_WEIGHT]
    rows = weight.padded_shape[2] if weight.padded_shape else round_up(weight.shape[2], TILE)
    channel, row, column = torch.meshgrid(*map(torch.arange, (channels, height, width)), indexing="ij")
    found: list[Tensor] = []
    for cores, alignment, pads_each_row in choices:
        per_core = round_up(channels, cores * alignment) // cores
        line = round_up(per_core * width, TILE) if pads_each_row else per_core * width
        block = round_up(line * height, TILE)
        if block * cores == rows:
            packing = channel // per_core * block + row * line + column * per_core + channel % per_core
            if not _is_among(packing, found):
                found.append(packing)
    return found


def _is_among(packing: Tensor, others: list[Tensor]) -> bool:
    return any(torch.equal(packing, other) for other in others)


def _keeps_input_shards(specs: Args) -> bool:
    return is_sharded(specs[X]) and not (specs["conv_config"] or {}).get("reshard_if_not_optimal")


def _sharding_scheme(specs: Args) -> str | None:
    """Return the convolution's sharding scheme, or None if ttnn chooses it."""
    if not _keeps_input_shards(specs):
        return (specs["conv_config"] or {}).get("shard_layout")
    memory = specs[X].memory
    return memory.upper() if isinstance(memory, str) else memory["memory_layout"]


def _all_core_counts(specs: Args) -> range:
    """Return the numbers of cores over which the input channels may be split."""
    return range(1, min(math.ceil(specs["in_channels"] / _CHANNEL_ALIGNMENTS[0]), _MAX_CORES_ACROSS) + 1)


def _may_fold_stride(specs: Args) -> bool:
    """Return whether ttnn may fold the stride into the channels, as it does unasked for patch embeddings."""
    folding = (specs["conv_config"] or {}).get("enable_kernel_stride_folding")
    is_patchwise = list(specs["kernel_size"]) == list(specs["stride"])
    if folding and not is_patchwise:
        raise Unjudged(_WEIGHT, "its packing under enable_kernel_stride_folding is not known")
    return is_patchwise and folding is not False and "mirror_kernel" not in specs


def _unpack_weight(matrix: Tensor, packing: Tensor, out_channels: int) -> Tensor:
    """Convert a prepared weight to torch's shape. Rows beyond its logical shape are read as zeros."""
    rows = functional.pad(
        matrix[0, 0, :, :out_channels], (0, 0, 0, max(int(packing.max()) + 1 - matrix.shape[2], 0))
    )
    return rows[packing.to(rows.device)].permute(3, 0, 1, 2)


def _zero_padding_rows(args: Args) -> dict[str, Tensor]:
    """Zero each row of a prepared weight that is padding in any packing of its size."""
    specs, matrix = _in_two_dimensions(args["specs"]), args[_WEIGHT]
    if not _is_prepared(specs):
        return {}
    core_counts = [1] if _sharding_scheme(specs) == "HEIGHT_SHARDED" else _all_core_counts(specs)
    packings = _fitting_packings(specs, product(core_counts, _CHANNEL_ALIGNMENTS, (True, False)))
    if not packings:
        return {}
    is_used = [torch.isin(torch.arange(matrix.shape[2]), packing) for packing in packings]
    return {_WEIGHT: matrix * torch.stack(is_used).all(0)[:, None]}


def _other_packings(args: Args, specs: Args) -> Iterator[Args]:
    """Yield the weight as each further packing reads it. A result that suits none of them is wrong."""
    if _is_prepared(specs):
        for packing in _packings(specs)[1:]:
            yield {_WEIGHT: _unpack_weight(args[_WEIGHT], packing, args["out_channels"])}


def _ambiguous_packing(specs: Args, _: Sequence[int]) -> tuple[str, str] | None:
    """Report a prepared weight that fits several packings: a match with one may still be the wrong reading."""
    if not _is_prepared(specs) or (count := len(_packings(specs))) == 1:
        return None
    return _WEIGHT, f"{count} packings fit it; pass the unprepared weight, or a sharded input"


def _round_as_uploaded(values: Tensor, args: Args, out_dim: int = 0) -> Tensor:
    """Round a weight or bias to `weights_dtype`, as ttnn does. Blocks run along the output channels."""
    dtype = (args["conv_config"] or {}).get("weights_dtype")
    if dtype in BLOCK_FLOATS and not values.is_meta:
        return to_block_float(values.movedim(out_dim, -1), dtype).movedim(-1, out_dim).to(values.dtype)
    return values.bfloat16().to(values.dtype) if dtype == "bfloat16" else values


def _operands(args: Args, specs: Args, out_dim: int = 0) -> tuple[Tensor, Tensor, Tensor | None]:
    """Return the image, weight and bias as torch takes them. `out_dim` is the weight's output dimension."""
    sizes = (args[name] for name in ("batch_size", "input_height", "input_width", "in_channels"))
    image, weight, bias = channels_first(args[X], *sizes), args[_WEIGHT], args["bias_tensor"]
    if _is_prepared(specs) and weight.shape[:2] == (1, 1):  # `_other_packings` gives it unpacked
        if args["groups"] > 1 and args["input_height"] == args["kernel_size"][0] == 1:
            raise Unjudged(_WEIGHT, "a depthwise line's weights are prepared in a way that is not known")
        weight = _unpack_weight(weight, _packings(specs)[0], args["out_channels"])
    elif specs[_WEIGHT].layout != "tile":
        weight = _round_as_uploaded(weight.reshape(*weight.shape[:2], *args["kernel_size"]), args, out_dim)
    if bias is not None:
        bias = bias.flatten()[: args["out_channels"]]
        bias = (bias if specs["bias_tensor"].layout == "tile" else _round_as_uploaded(bias, args)).to(
            image.dtype
        )
    return image, weight.to(image.dtype), bias


def _apply_activation(sums: Tensor, args: Args) -> Tensor:
    return apply_activations(sums, (args["conv_config"] or {}).get("activation"), "conv_config")


def _to_ttnn_result(image: Tensor, args: Args) -> Any:
    """Flatten the image and apply the activation. A returned weight and bias are None, and so not judged."""
    rows = _apply_activation(as_rows(image), args)
    return [rows, None, None] if args["specs"]["return_weights_and_bias"] else rows


def _pad_image(image: Tensor, args: Args) -> Tensor:
    mode = (args["conv_config"] or {}).get("padding_mode", "Zeros")
    if mode not in ("Zeros", "Replicate"):
        raise Unjudged("conv_config", f"the padding mode {mode} is not known")
    return functional.pad(image, four_sides(args["padding"]), "constant" if mode == "Zeros" else "replicate")


def _convolution(*given: Any) -> Any:
    """Compute conv1d or conv2d. A prepared weight has its groups expanded with zeros, so it runs ungrouped."""
    args = _in_two_dimensions(dict(zip(_ARGUMENTS, given, strict=True)))
    image, weight, bias = _operands(args, args["specs"])
    groups = 1 if args["specs"][_WEIGHT].layout == "tile" else args["groups"]
    return _to_ttnn_result(
        functional.conv2d(_pad_image(image, args), weight, bias, args["stride"], 0, args["dilation"], groups),
        args,
    )


def _transposed(*given: Any) -> Any:
    args = dict(zip((*_ARGUMENTS, "mirror_kernel"), given, strict=True))
    image, weight, bias = _operands(args, args["specs"], out_dim=1)
    groups = args["groups"]
    if args["specs"][_WEIGHT].layout == "tile":  # prepared for the plain convolution that ttnn runs
        weight, groups = weight.transpose(0, 1).flip(2, 3), 1
    elif not args["mirror_kernel"]:
        weight = weight.flip(2, 3)
    whole = functional.conv_transpose2d(image, weight, None, args["stride"], 0, 0, groups, args["dilation"])
    left, right, top, bottom = four_sides(args["padding"])
    rows, columns = args["output_padding"]
    cut = functional.pad(whole, (-left, columns - right, -top, rows - bottom))
    return _to_ttnn_result(cut if bias is None else cut + bias[:, None, None], args)


def _as_aten(args: Args, specs: Args) -> Args | None:
    """Return the ATen arguments for the arithmetic model, or None for float32."""
    args = _in_two_dimensions(args)
    if "float32" in (requested_dtype(specs), specs[X].dtype):
        return None
    image, weight, bias = _operands(args, specs)
    geometry = {
        "stride": args["stride"],
        "dilation": args["dilation"],
        "padding": [0, 0],
        "transposed": False,
        "channels_last": True,
    }
    groups = image.shape[1] // weight.shape[1]
    return {
        "input": _pad_image(image, args),
        "weight": weight,
        "bias": bias,
        "groups": groups,
        "activation": partial(_apply_activation, args=args),
        **geometry,
    }


def _terms(args: Args) -> int:
    window = math.prod(_in_two_dimensions(args)["kernel_size"])
    return int(args["in_channels"] // args.get("groups", 1) * window)


def _work(args: Args) -> int:
    """Count the multiply-adds. Groups save none, since ttnn expands them with zeros."""
    if "input_length" in args:
        args = _in_two_dimensions({"stride": 1, "dilation": 1, "padding": 0} | args)
    places = (
        args["batch_size"] * args["input_height"] * args["input_width"] // math.prod(args.get("stride", [1]))
    )
    return int(max(places, 1) * args["in_channels"] * args["out_channels"] * math.prod(args["kernel_size"]))


def _summed_dims(out_dim: int, args: Args) -> list[int]:
    """Return the weight's summed dimensions. A prepared weight has one column for each output channel."""
    weight = args[_WEIGHT]
    is_matrix = weight.shape[:2] == (1, 1) and weight.shape[-1] >= args["out_channels"] > 1
    return [-2] if is_matrix else [dim for dim in range(weight.ndim) if dim != out_dim]


def _window(args: Args) -> list[int]:
    """Return how far apart two pixels must be, in the input's own shape, to share no window."""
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
    # These repeat the weight's sizes, so no call that changes one of them alone is valid.
    "choices": dict.fromkeys(("in_channels", "out_channels", "kernel_size"), ()),
    "work": _work,
    "filters": _WEIGHT,
    "related": _zero_padding_rows,
    "alternative_arguments": _other_packings,
    "unchecked": _ambiguous_packing,
    "consumes": consumes_input_if("deallocate_activation", "conv_config"),
}
_PRODUCT = Product(X, _WEIGHT, "bias_tensor", summed=partial(_summed_dims, 0), window=_window)
ttnn(
    "conv2d conv1d",
    taking(_convolution, *_ARGUMENTS),
    product=replace(_PRODUCT, arithmetic="convolution", as_aten=_as_aten),
    **_FACTS,
)
ttnn(
    "conv_transpose2d",
    taking(_transposed, *_ARGUMENTS, "mirror_kernel"),
    product=replace(_PRODUCT, summed=partial(_summed_dims, 1)),
    **_FACTS,
)
