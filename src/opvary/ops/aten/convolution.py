"""Convolution and its gradients."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch.nn.functional import pad

from opvary.ops.compute import Compute, approximate_defaults
from opvary.ops.record import Args, Product
from opvary.ops.table import aten

_BAND_ELEMENTS = 2**20
_MIN_POSITIONS = 512  # fewer would read the weights more often than the windows


def _terms(args: Args) -> int:
    """Return the number of products that are summed for each output."""
    weight = args["weight"].shape
    return int((weight[0] // args["groups"] if args["transposed"] else weight[1]) * math.prod(weight[2:]))


def _summed_dims(args: Args) -> list[int]:
    return [0 if args["transposed"] else 1, *range(2, args["weight"].ndim)]


def _window(args: Args) -> list[int]:
    """Return the size of the dilated kernel."""
    return [(size - 1) * max(args["dilation"], default=1) + 1 for size in args["weight"].shape[2:]]


def _gradient_terms(args: Args) -> int:
    """Return the length of the longest sum, in the gradient of the weight or of the input."""
    gradient, weight = args["grad_output"].shape, args["weight"].shape
    return int(
        max(gradient[0] * math.prod(gradient[2:]), weight[0] * math.prod(weight[2:]) // args["groups"])
    )


def _strided_extent(args: Args, extent: Sequence[int]) -> tuple[int, ...]:
    """Return how many windows fit along each spatial axis of an image."""
    geometry = [(args[name] * len(extent))[: len(extent)] for name in ("padding", "dilation", "stride")]
    return tuple(
        (size + 2 * padding - gap * (window - 1) - 1) // step + 1
        for size, window, padding, gap, step in zip(extent, args["weight"].shape[2:], *geometry, strict=True)
    )


def _work(args: Args) -> int:
    batch, _, *extent = args["input"].shape
    positions = extent if args["transposed"] else _strided_extent(args, extent)
    return int(batch * max(math.prod(positions), 1) * args["weight"].numel)


def _fits(args: Args) -> bool:
    """Return whether the channels, groups, bias and any gradient have consistent sizes."""
    weight, groups, source = args["weight"].shape, args["groups"], args["input"].shape
    in_channels, out_channels = (
        (weight[0], weight[1] * groups) if args["transposed"] else (weight[1] * groups, weight[0])
    )
    if (
        source[1] != in_channels
        or weight[0] % groups
        or (args.get("bias") and args["bias"].shape != (out_channels,))
    ):
        return False
    if "grad_output" not in args:
        return True
    small, large = args["grad_output"].shape[2:], source[2:]
    small, large = (large, small) if args["transposed"] else (small, large)
    return args["grad_output"].shape[:2] == (source[0], out_channels) and small == _strided_extent(
        args, large
    )


def _defaults_by_rank(args: Args, compute: Compute) -> Compute:
    """Return ttnn's defaults for this convolution. Those of conv3d are lower, whatever the dtype."""
    return (
        Compute("HiFi2", approximate=True, chip=compute.chip) if len(args["weight"].shape) == 5 else compute
    )


def banded_convolution(args: Args) -> torch.Tensor | None:
    """Compute a large, plain 2-D convolution a band of output rows at a time. Return None for any other.

    In float64, torch first copies every window of the image, which takes gigabytes for a large one.
    """
    if "out" in args or args["transposed"] or args["input"].ndim != 4:
        return None
    image, weight = args["input"], args["weight"]
    # For an empty batch, torch still checks the arguments and gives the sizes.
    _, channels, height, width = torch.convolution(**args | {"input": image[:0]}).shape
    window = image.shape[1] * math.prod(weight.shape[2:])
    rows = -(-max(_BAND_ELEMENTS // max(window, 1), _MIN_POSITIONS) // max(len(image) * width, 1))
    if rows >= height:
        return None
    step, gap, top = (args[name][0] for name in ("stride", "dilation", "padding"))
    image = pad(image, (0, 0, top, top))
    output = image.new_empty(len(image), channels, height, width)
    for first in range(0, height, rows):
        band = output[:, :, first : first + rows]
        reach = (band.shape[2] - 1) * step + (weight.shape[2] - 1) * gap + 1
        part: Args = {"input": image.narrow(2, first * step, reach), "padding": [0, args["padding"][-1]]}
        band.copy_(torch.convolution(**args | part))
    return output


aten("convolution _convolution convolution_backward", "product", fits=_fits, defaults=approximate_defaults)
aten("convolution _convolution convolution_backward", filters="weight")
aten("convolution _convolution", terms=_terms, work=_work, adjusts_defaults=_defaults_by_rank)
_PRODUCT = Product("input", "weight", "bias", channels_first=True, summed=_summed_dims, window=_window)
aten("_convolution", product=_PRODUCT)
aten("convolution", product=replace(_PRODUCT, arithmetic="convolution"), fast_reference=banded_convolution)
aten("convolution_backward", terms=_gradient_terms, work=lambda args: 2 * _work(args))
