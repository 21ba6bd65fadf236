"""The metrics that compare one output with its reference."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from opvary.data.tensor import from_number

SMALLEST_NORMAL = 2.0**-126  # Tensix flushes anything below it to zero
_CHUNK = 2**16  # the passes over one chunk stay in the cache


@dataclass(frozen=True)
class Metrics:
    """Sums over all elements, and the metrics that follow from them. An undefined metric is None."""

    count: int
    expected_energy: float  # the sum of squares
    error_energy: float
    error_along_expected: float  # the dot product of the error and the reference
    expected_sum: float
    error_sum: float
    pcc: float | None

    @property
    def gain(self) -> float | None:
        """The least-squares slope of the output against the reference."""
        return 1 + self.error_along_expected / self.expected_energy if self.expected_energy else None

    @property
    def rel_l2(self) -> float | None:
        return math.sqrt(self.error_energy / self.expected_energy) if self.expected_energy else None

    @property
    def rms(self) -> float:
        return math.sqrt(self.expected_energy / max(self.count, 1))

    @property
    def spread(self) -> float:
        """The root mean square of the error that remains after the gain is removed."""
        along = self.error_along_expected**2 / self.expected_energy if self.expected_energy else 0
        return math.sqrt(max(self.error_energy - along, 0) / max(self.count, 1))

    @property
    def offset(self) -> float:
        """The mean of the error that remains after the gain is removed."""
        return (self.error_sum - ((self.gain or 1) - 1) * self.expected_sum) / max(self.count, 1)


def measure(got: torch.Tensor, expected: torch.Tensor) -> Metrics:
    """Compute the metrics of an output against its reference. Both must be finite."""
    got, expected = got.reshape(-1), expected.reshape(-1)
    count = len(got)
    if count == 0:
        return Metrics(0, 0, 0, 0, 0, 0, None)
    # Sums are taken about the first element, so a constant has a variance of exactly zero.
    origin = (float(got[0]), float(expected[0]))
    sums = np.zeros(10)
    # The rows are reused for each chunk. Most of the time of a pass is spent on bringing memory to the cache.
    rows = torch.empty(3, min(count, _CHUNK), dtype=torch.float64)
    for got_chunk, expected_chunk in zip(got.split(_CHUNK), expected.split(_CHUNK), strict=True):
        x, error, dy = rows[:, : len(got_chunk)].unbind()
        y = expected_chunk.double()
        torch.sub(x.copy_(got_chunk), y, out=error)
        plain = (y.dot(y), error.dot(error), error.dot(y), y.sum(), error.sum())
        dx, dy = x.sub_(origin[0]), torch.sub(y, origin[1], out=dy)
        sums += torch.stack((*plain, dx.sum(), dy.sum(), dx.dot(dx), dy.dot(dy), dx.dot(dy))).numpy()
    *totals, sum_x, sum_y, xx, yy, xy = sums.tolist()
    variances = max(xx - sum_x**2 / count, 0) * max(yy - sum_y**2 / count, 0)
    pcc = max(-1.0, min(1.0, (xy - sum_x * sum_y / count) / math.sqrt(variances))) if variances else None
    return Metrics(count, totals[0], totals[1], totals[2], totals[3], totals[4], pcc)


def same_bits(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Return whether two tensors are identical. For floats this is many times faster than `torch.equal`."""
    if (first.dtype, first.shape) != (second.dtype, second.shape):
        return False
    return not first.numel() or np.array_equal(raw_bytes(first), raw_bytes(second))


def raw_bytes(tensor: torch.Tensor) -> np.ndarray:
    """Return the bytes of the elements, in logical order."""
    flat = tensor.resolve_conj().resolve_neg().contiguous().reshape(-1)
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy()


def differs(got: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    """Return a mask of the unequal elements. NaN equals NaN."""
    return (got != expected) & ~(got.isnan() & expected.isnan())


def element(got: torch.Tensor, expected: torch.Tensor, flat_index: int) -> dict[str, Any]:
    """Describe one element, for a result's `worst`: its index, its value and the expected value."""
    index = tuple(int(part) for part in np.unravel_index(flat_index, got.shape)) if got.ndim else ()
    values = {"got": got[index].item(), "expected": expected[index].item()}
    return {"index": list(index), **{name: from_number(value) for name, value in values.items()}}


def tile_sums(values: torch.Tensor) -> torch.Tensor:
    """Sum each 32×32 tile of the last two dimensions, giving [planes, tile rows, tile columns]."""
    *_, height, width = (1, 1, *values.shape)
    planes = values.reshape(-1, height, width)
    return torch.nn.functional.avg_pool2d(
        planes, (min(height, 32), min(width, 32)), ceil_mode=True, divisor_override=1
    )


def tile_sizes(shape: torch.Size) -> torch.Tensor:
    """Return the number of elements in each tile of one plane."""
    *_, height, width = (1, 1, *shape)
    rows, columns = ((size - torch.arange(0, size, 32)).clamp(max=32) for size in (height, width))
    return (rows[:, None] * columns).double()


def ulp_errors(got: torch.Tensor, exact: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Return each error in ulps of `dtype`, for float64 tensors.

    The error is inf where a NaN or an infinity is misplaced, and NaN where the reference is NaN.
    """
    rounded = exact.to(dtype).double()
    ulp = exact.abs().clamp_min(SMALLEST_NORMAL).log2().floor().exp2() * torch.finfo(dtype).eps
    errors = ((got - exact).abs() / ulp).masked_fill((exact.abs() < SMALLEST_NORMAL) & (got == 0), 0)
    misplaced = torch.where(differs(got, rounded), torch.inf, 0.0).double()
    errors = torch.where(got.isfinite() & rounded.isfinite(), errors, misplaced)
    return errors.masked_fill(rounded.isnan(), torch.nan)
