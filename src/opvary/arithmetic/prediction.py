"""Predicting a call's output, with the hardware's rounding, from its arguments alone."""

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
# ttnn splits the channels of a small image over many cores, whose partly filled tiles raise the gain error by
# up to a seventh. Up to this many terms, that is less than the verdict's margin.
_SMALL_IMAGE, _TERMS_UNDER_ANY_SHARDING = 256, 4608
# A bfloat16 accumulator also gains a constant offset, which is not modelled. Packer accumulation does not remove
# it, and on the simulator it passes at this many terms and fails at twice as many.
_TERMS_WITH_SMALL_OFFSET = 4608
# How ttnn pads a small number of channels depends on its layout. That matters only in larger windows than this.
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
    """Predict about `outputs` elements of an ATen op's first output.

    Return None where the arithmetic model is not known to follow ttnn closely enough for a verdict: see
    docs/model.md. With `anywhere`, also predict where it is only close, which is enough for choosing
    settings.
    """
    product = record_of(op_name if "." in op_name else f"aten.{op_name}").product
    if product is None or product.arithmetic is None:
        return None
    if product.arithmetic == "convolution":
        return _predict_convolution(args, compute, outputs, anywhere)
    return _predict_matmul(args[product.left], args[product.right], args, compute, outputs, anywhere)


def predict_call(
    call: Call, compute: Compute, *, outputs: int = _SAMPLE_OUTPUTS, anywhere: bool = False
) -> Prediction | None:
    """Predict the output of an ATen or ttnn call, including any fused activation. See `predict`."""
    product = call.record.product
    if product is None or product.as_aten is None:
        return predict(call.schema.op, call.args, compute, outputs=outputs, anywhere=anywhere)
    aten_args = product.as_aten(call.args, call.specs)
    if not aten_args:
        return None
    prediction = predict(call.schema.op, aten_args, compute, outputs=outputs, anywhere=anywhere)
    if prediction is None:
        return None
    return Prediction(aten_args["activation"](prediction.values), prediction.places)


def _sample_indices(size: int, count: int) -> torch.Tensor:
    """Return up to `count` indices below `size`. Golden-ratio steps never line up with an image's width."""
    if size <= count:
        return torch.arange(size)
    return (torch.arange(count, dtype=torch.float64) * 0.6180339887498949 % 1 * size).long().unique()


def _predict_convolution(
    args: dict[str, Any], compute: Compute, outputs: int, anywhere: bool
) -> Prediction | None:
    image, weight, groups = args["input"], args["weight"], args["groups"]
    if (
        image.ndim not in (3, 4)
        or (compute.packer_l1_accumulate and not anywhere)
        or image.dtype != weight.dtype
    ):
        return None
    if image.ndim == 3:
        image, weight = image.unsqueeze(2), weight.unsqueeze(2)
    # ttnn has separate kernels for a depthwise 1-D convolution.
    if image.shape[2] == weight.shape[2] == weight.shape[1] == 1:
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
    if compute.packer_l1_accumulate and not compute.fp32_accumulate and terms > _TERMS_WITH_SMALL_OFFSET:
        return None
    if groups == 1 and channels_each % _WHOLE_LANE and math.prod(window) > _SMALL_WINDOW:
        return None
    channels = _sample_indices(width, max(_SAMPLE_CHANNELS, outputs // convolution.positions))
    positions = _sample_indices(convolution.positions, outputs // len(channels))[:, None]
    plane = convolution.positions // len(image)
    places = (positions // plane * width + channels) * plane + positions % plane
    if args.get("channels_last"):
        places = positions * width + channels
    return Prediction(convolution.at(positions[:, 0], channels, compute).flatten(), places.flatten())


def _predict_matmul(
    left: torch.Tensor,
    right: torch.Tensor,
    args: dict[str, Any],
    compute: Compute,
    outputs: int,
    anywhere: bool,
) -> Prediction | None:
    left, right = (operand if operand.ndim == 3 else operand[None] for operand in (left, right))
    (depth, height, terms), width = left.shape, right.shape[-1]
    depends_on_grid = (
        compute.packer_l1_accumulate
        and not compute.fp32_accumulate
        and not is_on_one_line(height, width, compute.chip)
        and not args.get("tiles_per_block")
    )
    if left.dtype != right.dtype or (depends_on_grid and terms > _TERMS_ON_ANY_GRID and not anywhere):
        return None
    batches = _sample_indices(depth, max(_SAMPLE_BATCHES, outputs // (height * width)))
    share = outputs // len(batches)
    columns = _sample_indices(width, max(_SAMPLE_CHANNELS, share // height))
    rows = _sample_indices(height, max(share // len(columns), 1))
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
