"""torch's convolution, a band of output rows at a time.

In float64, torch first copies every window of the image: gigabytes for a large one. A band's copy stays in
the cache.
"""

import math

import torch
from torch.nn.functional import pad

from opvary.ops.record import Args

_BAND_ELEMENTS = 2**20
_MIN_POSITIONS = 512  # fewer would read the weights more often than the windows


def banded_convolution(args: Args) -> torch.Tensor | None:
    """The output of `aten.convolution`, or None if the call is not a large, plain one in two dimensions."""
    if "out" in args or args["transposed"] or args["input"].ndim != 4:
        return None
    image, weight = args["input"], args["weight"]
    # Of an empty batch, torch still checks the arguments and gives the sizes.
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
        part = {"input": image.narrow(2, first * step, reach), "padding": [0, args["padding"][-1]]}
        band.copy_(torch.convolution(**args | part))
    return output
