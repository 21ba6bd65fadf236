"""The statistics that torch's normalisations return beside their output, and ttnn's do not."""

from typing import Any, TypeAlias

import ttnn

from opvary import helper

from ._reducing import Dims, reduce

OptionalTensor: TypeAlias = "ttnn.Tensor | None"


@helper()
def inverse_root(variance: ttnn.Tensor, eps: float) -> ttnn.Tensor:
    """Return 1 / sqrt(variance + eps)."""
    return ttnn.rsqrt(ttnn.add(variance, float(eps)))


@helper()
def moments(x: ttnn.Tensor, dim: Dims, config: Any) -> tuple[ttnn.Tensor, ttnn.Tensor]:
    """Return the mean and the biased variance over `dim`, keeping the reduced dimensions."""
    variance = reduce(ttnn.var, x, dim, True, config, correction=False)
    return reduce(ttnn.mean, x, dim, True, config), variance


def mean_and_rstd(x: ttnn.Tensor, dim: Dims, eps: float, config: Any) -> tuple[ttnn.Tensor, ttnn.Tensor]:
    """Return the mean and the reciprocal of the standard deviation over `dim`."""
    mean, variance = moments(x, dim, config)
    return mean, inverse_root(variance, eps)
