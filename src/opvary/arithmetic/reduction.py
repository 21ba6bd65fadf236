"""A sum as the matrix unit forms it: a product with a row of equal weights."""

from collections.abc import Sequence

import torch

from opvary.arithmetic.matrix_unit import Weights, product
from opvary.ops.compute import Compute


def total(values: torch.Tensor, dims: Sequence[int], compute: Compute) -> torch.Tensor:
    """As float32 before the final packing. The summed dimensions stay, with size 1."""
    if values.numel() == 0:
        return values.float().sum(list(dims), keepdim=True)
    for dim in sorted(dims, reverse=True):
        terms = values.movedim(dim, 0)
        sums = product(torch.ones(1, len(terms)), Weights(terms.reshape(len(terms), -1)), compute)
        values = sums.reshape(1, *terms.shape[1:]).movedim(0, dim)
    return values.float()
