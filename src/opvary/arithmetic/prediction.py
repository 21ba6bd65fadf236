"""What the hardware's rounding should make of a call, from its arguments alone."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from opvary.arithmetic.compute import Compute
from opvary.arithmetic.convolution import Convolution

# Silicon figures agree with the model on Wormhole, and the simulator on Blackhole.
MODELLED_CHIPS = ("blackhole", "wormhole")
_SAMPLE_OUTPUTS = 8192
_SAMPLE_CHANNELS = 32


@dataclass(frozen=True)
class Prediction:
    values: torch.Tensor  # a sample of the first output
    places: torch.Tensor  # their flat indices in it


def predict(op_name: str, args: dict[str, Any], compute: Compute) -> Prediction | None:
    """None where the op is not modelled."""
    if op_name == "convolution" and args["input"].ndim == 4 and not args["transposed"]:
        return _convolution(args, compute)
    return None


def _spread_over(size: int, count: int) -> torch.Tensor:
    """Golden-ratio steps, which fall into no rhythm with the width of an image."""
    if size <= count:
        return torch.arange(size)
    return (torch.arange(count, dtype=torch.float64) * 0.6180339887498949 % 1 * size).long().unique()


def _convolution(args: dict[str, Any], compute: Compute) -> Prediction:
    stride, (rows, columns), dilation = ((args[name] * 2)[:2] for name in ("stride", "padding", "dilation"))
    image, weight = args["input"].permute(0, 2, 3, 1), args["weight"]
    padding = (rows, rows, columns, columns)
    convolution = Convolution.of(image, weight, args["bias"], stride, padding, dilation, args["groups"])
    channels = _spread_over(len(weight), max(_SAMPLE_CHANNELS, _SAMPLE_OUTPUTS // convolution.positions))
    positions = _spread_over(convolution.positions, _SAMPLE_OUTPUTS // len(channels))[:, None]
    plane = convolution.positions // len(image)
    places = (positions // plane * len(weight) + channels) * plane + positions % plane
    return Prediction(convolution.at(positions[:, 0], channels, compute).flatten(), places.flatten())
