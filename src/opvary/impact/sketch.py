"""A kilobyte or four that stand for a tensor, so that a pass need not keep its activations.

Each element is added, with a fixed random sign, to one of 1,021 sums. That keeps distances, to about 2 %
and however few elements carry them, unless those lie a multiple of 1,021 apart. The number is prime so that the
columns of a real tensor do not. A smaller tensor is its own sketch.
"""

from functools import cache

import torch

from opvary.inputs.generator import generate
from opvary.variation import Values

_WIDTH, _ROWS = 1021, 128
_MASKED = 1e30  # beyond this a value only hides something from a softmax


@cache
def _signs() -> torch.Tensor:
    return generate(Values("choice", (-1, 1)), (_WIDTH * _ROWS,), torch.float32, "sketch")


def sketch(tensor: torch.Tensor) -> torch.Tensor:
    """A NaN stays, but what masks hold counts as 0."""
    flat = tensor.detach().reshape(-1).float()
    sums = _folded(flat)
    return sums if sums.abs().max() < _MASKED else _folded(flat.masked_fill(flat <= -_MASKED, 0))


def _folded(flat: torch.Tensor) -> torch.Tensor:
    if len(flat) <= _WIDTH:
        return flat.clone()
    signs, sums = _signs(), torch.zeros(_WIDTH)
    for number, piece in enumerate(flat.split(len(signs))):
        signed = piece * signs[: len(piece)]
        whole = len(signed) - len(signed) % _WIDTH
        part = signed[:whole].view(-1, _WIDTH).sum(0)
        part[: len(signed) - whole] += signed[whole:]
        sums.addcmul_(part, signs[number % _ROWS * _WIDTH :][:_WIDTH])
    return sums
