"""The one table of accuracy budgets, and the floors below which an error is not measured against the output."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal

import torch

from opvary.ops import Call
from opvary.ops.record import Kind
from opvary.verdict.metrics import Metrics
from opvary.verdict.reference import Reference, wide_outputs, widened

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


_CENTRING = ("normalization", "softmax")  # but not their gradients
_NUDGE, _COARSE_NUDGE = 2.0**-20, 2.0**-6
_MEDIAN_SAMPLE = 2**14
# A result that is a step function of its arguments has no slope to measure.
_MAX_AMPLIFICATION = 2.0**10


def plain_floor(floor: Floor, reference: Reference, expected: torch.Tensor, figures: Metrics) -> float:
    """From the output alone. `expected` is finite."""
    if reference.block_floats or floor == "rms":
        return figures.rms
    if floor == "mean":
        return float(expected.abs().mean())
    if floor in ("none", "terms"):
        return 0.0
    flat = expected.reshape(-1)
    median = float(flat[:: len(flat) // _MEDIAN_SAMPLE + 1].abs().median()) / 16
    if floor == "median":
        return median
    largest = max(
        (float(t.double().nan_to_num().abs().max()) for t in reference.call.tensors() if t.numel()), default=1
    )
    return max(median, min(largest, 1) / 128)


def cancellation_floor(floor: Floor, reference: Reference, position: int) -> torch.Tensor | float:
    """The size of the terms behind each output, found by nudging the inputs and running torch again.

    A sum of large terms may be tiny by chance, and is then allowed the rounding error of its terms.
    """
    if floor not in ("terms", "rms") and not reference.record.cancels:
        return 0.0
    call = widened(reference.call, torch.float64)
    expected = reference.values[position]
    assert expected is not None
    operands = [tensor for tensor in call.tensors() if tensor.is_floating_point() and tensor.numel()]
    if not operands or expected.dtype != torch.float64:
        return 0.0
    limit = _MAX_AMPLIFICATION * max(float(t.nan_to_num(0, 0, 0).abs().max()) for t in operands)

    def response(nudged: Call, nudge: float = _NUDGE) -> torch.Tensor:
        try:
            moved = wide_outputs(nudged)[position]
        except RuntimeError:  # nudged out of the op's domain, as a probability of one is
            return torch.zeros_like(expected)
        assert moved is not None
        change = (moved - expected).abs().nan_to_num(0, 0, 0) / nudge
        return torch.where(change > limit + _MAX_AMPLIFICATION * expected.abs(), 0, change)

    if floor == "terms":
        each = (
            call.with_tensors(lambda t, it=operand: t * (1 + _NUDGE) if t is it else t)
            for operand in operands
        )
        return torch.stack([response(nudged) for nudged in each]).sum(0) / 4
    generator = torch.Generator().manual_seed(0)

    def size_at(nudge: float) -> float:
        def jitter(tensor: torch.Tensor) -> torch.Tensor:
            if not tensor.is_floating_point():
                return tensor
            return tensor * (
                1 + nudge * (2 * torch.randint(2, tensor.shape, generator=generator).double() - 1)
            )

        tries = 8 if expected.numel() < 8 else 1
        squares = (float(response(call.with_tensors(jitter), nudge).square().mean()) for _ in range(tries))
        return math.sqrt(sum(squares) / tries)

    size = size_at(_NUDGE)
    if call.record.reference_rounds_operands:  # a tiny nudge would tip every tie
        size = min(size, size_at(_COARSE_NUDGE))
    return min(size, 1.0) if centres(reference) else size


def centres(reference: Reference) -> bool:
    """Subtracting a common offset is the op's job, so that is no excuse for error."""
    return reference.record.centres or (reference.kind in _CENTRING and not reference.record.trusts_sizes)
