"""The one table of accuracy budgets. There is no tolerance per case."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal

from opvary.ops.record import Kind

# An element's error is measured against its own size plus a floor, which is:
#   none     nothing: the op has no excuse near zero
#   terms    the size of the operands that cancelled in that element
#   median   a sixteenth of the median output: functions cross zero at arguments that they round
#   tails    the same, and a little in absolute terms: a tail of 1e-9 may be flushed to zero
#   mean     the mean size of an output
#   rms      the outputs' root mean square, or that of the terms summed, if they cancelled
Floor = Literal["none", "terms", "median", "tails", "mean", "rms"]


@dataclass(frozen=True)
class Budget:
    gain: float  # how far the least-squares slope may be from 1
    rel_l2: float
    worst: float
    floor: Floor


@dataclass(frozen=True)
class _Row:
    """`rel_l2` and `worst` are in units of the dtype's rounding error."""

    rel_l2: float
    worst: float
    floor: Floor
    float32_unit: float
    grows: bool = False  # with the square root of the number of terms, as rounded partial sums do


_BUDGETS: dict[Kind, _Row] = {
    # One rounding, which the hardware may do by truncation.
    "fill": _Row(2, 2, "none", 2**-24),
    # One rounding of the result, and one of a scalar or a reciprocal.
    "basic": _Row(3, 5, "terms", 2**-21),
    # Polynomials that are made to be right to a few ulps of bfloat16, and to 12 bits in float32.
    "function": _Row(4, 8, "median", 2**-14),
    "activation": _Row(4, 8, "tails", 2**-14),
    # From here on the matrix unit may be involved, which reads 10 bits of a float32.
    # Up to about ten rounded steps.
    "compound": _Row(4, 12, "rms", 2**-10),
    # Partial sums are stored in the output's dtype between blocks. The worst of millions of
    # elements lies six deviations out.
    "reduction": _Row(2, 12, "rms", 2**-10, grows=True),
    "product": _Row(2, 12, "rms", 2**-10, grows=True),
    # A mean, a variance and a reciprocal root, then scale and shift.
    "normalization": _Row(4, 16, "rms", 2**-10),
    # Rounding x - max(x) costs its size in relative error, most for the smallest outputs.
    "softmax": _Row(5, 24, "mean", 2**-10),
    # A softmax between two products.
    "attention": _Row(8, 32, "rms", 2**-10),
}
_UNITS = {"bfloat16": 2**-8, "bfloat8_b": 2**-7}
# Rounding averages out and gain does not: 1 % in each of 50 layers is 64 %.
_GAIN_UNITS, _MAX_GAIN = 2.56, 0.01
_TERMS_PER_DOUBLING, _MAX_GROWTH = 48**2, 4


def unit_for(kind: Kind, dtype: str) -> float:
    """The relative error of one rounding in such an op."""
    return _UNITS.get(dtype, _BUDGETS[kind].float32_unit)


def budget_for(kind: Kind, dtype: str, terms: int | None, is_arithmetic: bool = False) -> Budget:
    row = _BUDGETS[kind]
    unit = unit_for("basic" if is_arithmetic else kind, dtype)
    growth = min(1 + math.sqrt((terms or 0) / _TERMS_PER_DOUBLING), _MAX_GROWTH) if row.grows else 1
    gain = min(_GAIN_UNITS * unit, _MAX_GAIN)
    return Budget(gain, row.rel_l2 * unit * growth, row.worst * unit * growth, row.floor)
