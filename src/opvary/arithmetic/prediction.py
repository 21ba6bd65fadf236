"""What the hardware's rounding should make of a call, from its arguments alone."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import torch

from opvary.arithmetic.convolution import Convolution
from opvary.arithmetic.matmul import is_on_one_line, matmul, tiles_per_block
from opvary.arithmetic.rounding import round_half_away
from opvary.ops import Call, record_of
from opvary.ops.compute import GRIDS, Compute

MODELLED_CHIPS = tuple(GRIDS)
_SAMPLE_OUTPUTS = 8192
_SAMPLE_CHANNELS = 32
_SAMPLE_BATCHES = 8
# Beyond this many terms, how a product is split over a grid of cores moves its gain, and grids differ.
_TERMS_ON_ANY_GRID = 4096
# ttnn deals the channels of a small image out to many cores, whose partly filled tiles add up to a
# seventh to the drift. Up to this many terms, that is less than the verdict's margin.
_SMALL_IMAGE, _TERMS_UNDER_ANY_SHARDING = 256, 4608
# How ttnn fills up a few channels varies with its layout, which tells only in a larger window than this.
_WHOLE_LANE, _SMALL_WINDOW = 16, 16


@dataclass(frozen=True)
class Prediction:
    values: torch.Tensor  # a sample of the first output
    places: torch.Tensor  # their flat indices in it


def predict(
    op_name: str,
    args: dict[str, Any],
    compute: Compute,
    *,
    outputs: int = _SAMPLE_OUTPUTS,
    anywhere: bool = False,
) -> Prediction | None:
    """None wherever the model is not known to follow ttnn closely enough to judge it: see docs/model.md.

    With `anywhere` it also predicts where it is only near, which is enough for choosing settings.
    """
    product = record_of(op_name if "." in op_name else f"aten.{op_name}").product
    if product is None or product.arithmetic is None:
        return None
    if product.arithmetic == "convolution":
        return _convolution(args, compute, outputs, anywhere)
    return _product(args[product.left], args[product.right], args, compute, outputs, anywhere)


def predict_call(
    call: Call, compute: Compute, *, outputs: int = _SAMPLE_OUTPUTS, anywhere: bool = False
) -> Prediction | None:
    """As `predict`, and for a ttnn call too."""
    product = call.record.product
    if product is None or product.as_aten is None:
        return predict(call.schema.op, call.args, compute, outputs=outputs, anywhere=anywhere)
    plain = product.as_aten(call.args, call.specs)
    found = plain and predict(call.schema.op, plain, compute, outputs=outputs, anywhere=anywhere)
    return Prediction(plain["then"](found.values), found.places) if plain and found else None


def _spread_over(size: int, count: int) -> torch.Tensor:
    """Golden-ratio steps, which fall into no rhythm with the width of an image."""
    if size <= count:
        return torch.arange(size)
    return (torch.arange(count, dtype=torch.float64) * 0.6180339887498949 % 1 * size).long().unique()


def _convolution(args: dict[str, Any], compute: Compute, outputs: int, anywhere: bool) -> Prediction | None:
    image, weight, groups = args["input"], args["weight"], args["groups"]
    if (
        image.ndim not in (3, 4)
        or (compute.packer_l1_accumulate and not anywhere)
        or image.dtype != weight.dtype
    ):
        return None
    if image.ndim == 3:
        image, weight = image.unsqueeze(2), weight.unsqueeze(2)
    if (
        image.shape[2] == weight.shape[2] == weight.shape[1] == 1
    ):  # depthwise along a line has its own kernels
        return None

    def pair(name: str, neutral: int) -> list[int]:
        sizes = list(args[name]) or [neutral]
        return [neutral, *sizes] if args["input"].ndim == 3 else (sizes * 2)[:2]

    rows, columns = pair("padding", 0)
    geometry = (pair("stride", 1), (rows, rows, columns, columns), pair("dilation", 1), groups)
    operands = (image.permute(0, 2, 3, 1), weight, args["bias"], *geometry)
    if args["transposed"]:
        convolution = Convolution.transposed(*operands, pair("output_padding", 0))
    else:
        convolution = Convolution.of(*operands)
    width, channels_each, *window = convolution.weight.shape
    terms = channels_each * math.prod(window)
    if convolution.positions < _SMALL_IMAGE and terms > _TERMS_UNDER_ANY_SHARDING:
        return None
    if groups == 1 and channels_each % _WHOLE_LANE and math.prod(window) > _SMALL_WINDOW:
        return None
    channels = _spread_over(width, max(_SAMPLE_CHANNELS, outputs // convolution.positions))
    positions = _spread_over(convolution.positions, outputs // len(channels))[:, None]
    plane = convolution.positions // len(image)
    places = (positions // plane * width + channels) * plane + positions % plane
    if args.get("channels_last"):
        places = positions * width + channels
    return Prediction(convolution.at(positions[:, 0], channels, compute).flatten(), places.flatten())


def _product(
    left: torch.Tensor,
    right: torch.Tensor,
    args: dict[str, Any],
    compute: Compute,
    outputs: int,
    anywhere: bool,
) -> Prediction | None:
    left, right = (it if it.ndim == 3 else it[None] for it in (left, right))
    (depth, height, terms), width = left.shape, right.shape[-1]
    depends_on_grid = (
        compute.packer_l1_accumulate
        and not compute.fp32_accumulate
        and not is_on_one_line(height, width, compute.chip)
        and not args.get("tiles_per_block")
    )
    if left.dtype != right.dtype or (depends_on_grid and terms > _TERMS_ON_ANY_GRID and not anywhere):
        return None
    batches = _spread_over(depth, max(_SAMPLE_BATCHES, outputs // (height * width)))
    share = outputs // len(batches)
    columns = _spread_over(width, max(_SAMPLE_CHANNELS, share // height))
    rows = _spread_over(height, max(share // len(columns), 1))
    sample = batches[:, None, None], rows[:, None], columns
    block = args.get("tiles_per_block") or tiles_per_block(height, terms, width, compute.chip)
    values = matmul(left[batches[:, None], rows], right.mT[batches[:, None], columns].mT, compute, block)
    if "beta" in args:
        values *= args["alpha"]
        if args["beta"]:
            values += args["beta"] * args["self"].expand(depth, height, width)[sample].float()
    places = (sample[0] * height + sample[1]) * width + sample[2]
    return Prediction(
        (values if left.dtype == torch.float32 else round_half_away(values)).flatten(), places.flatten()
    )
