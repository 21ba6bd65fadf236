"""The table of accuracy budgets, and the floors that keep a relative error meaningful near zero."""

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
    """The relative errors that an output may have."""

    gain: float  # how far the least-squares slope may be from 1
    rel_l2: float  # the L2 norm of the error, over that of the reference
    worst: float  # one element's error, over its size plus the floor
    floor: Floor


@dataclass(frozen=True)
class _BudgetRow:
    """The budget for one kind of op. `rel_l2` and `worst` are in units of the dtype's rounding error."""

    rel_l2: float
    worst: float
    floor: Floor
    float32_unit: float  # that unit for float32, which the hardware does not compute to all its bits
    grows: bool = False  # with the square root of the number of terms, as rounded partial sums do


_BUDGETS: dict[Kind, _BudgetRow] = {
    # One rounding, which the hardware may do by truncation.
    "fill": _BudgetRow(2, 2, "none", 2**-24),
    # One rounding of the result, and one of a scalar or a reciprocal.
    "basic": _BudgetRow(3, 5, "terms", 2**-21),
    # Polynomials that are made to be right to a few ulps of bfloat16, and to 12 bits in float32.
    "function": _BudgetRow(4, 8, "median", 2**-14),
    "activation": _BudgetRow(4, 8, "tails", 2**-14),
    # From here on the matrix unit may be involved, which reads 10 bits of a float32.
    # Up to about ten rounded steps.
    "compound": _BudgetRow(4, 12, "rms", 2**-10),
    # Partial sums are stored in the output's dtype between blocks. The worst of millions of
    # elements lies six deviations out.
    "reduction": _BudgetRow(2, 12, "rms", 2**-10, grows=True),
    "product": _BudgetRow(2, 12, "rms", 2**-10, grows=True),
    # A mean, a variance and a reciprocal root, then scale and shift.
    "normalization": _BudgetRow(4, 16, "rms", 2**-10),
    # Rounding x - max(x) costs its size in relative error, most for the smallest outputs.
    "softmax": _BudgetRow(5, 24, "mean", 2**-10),
    # A softmax between two products.
    "attention": _BudgetRow(8, 32, "rms", 2**-10),
}
_UNITS = {"bfloat16": 2**-8, "bfloat8_b": 2**-7}
# Rounding averages out and gain does not: 1 % in each of 50 layers is 64 %.
_GAIN_UNITS, _MAX_GAIN = 2.56, 0.01
_TERMS_PER_DOUBLING, _MAX_GROWTH = 48**2, 4

_CENTRING_KINDS = ("normalization", "softmax")  # but not their gradients
_PERTURBATION, _COARSE_PERTURBATION = 2.0**-20, 2.0**-6
_MEDIAN_SAMPLE = 2**14
# A larger slope than this is taken for a step in the function, which excuses no error.
_MAX_AMPLIFICATION = 2.0**10


def unit_for(kind: Kind, dtype: str) -> float:
    """Return the relative error of one rounding, for this kind of op and dtype."""
    return _UNITS.get(dtype, _BUDGETS[kind].float32_unit)


def budget_for(kind: Kind, dtype: str, terms: int | None, is_arithmetic: bool = False) -> Budget:
    """Return the budget for an output. `terms` is the number of values summed for each element."""
    row = _BUDGETS[kind]
    unit = unit_for("basic" if is_arithmetic else kind, dtype)
    growth = min(1 + math.sqrt((terms or 0) / _TERMS_PER_DOUBLING), _MAX_GROWTH) if row.grows else 1
    gain = min(_GAIN_UNITS * unit, _MAX_GAIN)
    return Budget(gain, row.rel_l2 * unit * growth, row.worst * unit * growth, row.floor)


def plain_floor(floor: Floor, reference: Reference, expected: torch.Tensor, metrics: Metrics) -> float:
    """Return the floor that needs no second run of the reference. `expected` must be finite."""
    if reference.block_floats or floor == "rms":
        return metrics.rms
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
    """Estimate the size of the terms behind each output, by perturbing the inputs and running torch again.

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

    def sensitivity(perturbed: Call, step: float = _PERTURBATION) -> torch.Tensor:
        try:
            moved = wide_outputs(perturbed)[position]
        except RuntimeError:  # an input left the op's domain, as a probability of 1 does
            return torch.zeros_like(expected)
        assert moved is not None
        change = (moved - expected).abs().nan_to_num(0, 0, 0) / step
        return torch.where(change > limit + _MAX_AMPLIFICATION * expected.abs(), 0, change)

    if floor == "terms":
        perturbed_calls = (
            call.with_tensors(lambda t, chosen=operand: t * (1 + _PERTURBATION) if t is chosen else t)
            for operand in operands
        )
        return torch.stack([sensitivity(perturbed) for perturbed in perturbed_calls]).sum(0) / 4
    generator = torch.Generator().manual_seed(0)

    def size_at(step: float) -> float:
        def jitter(tensor: torch.Tensor) -> torch.Tensor:
            if not tensor.is_floating_point():
                return tensor
            return tensor * (
                1 + step * (2 * torch.randint(2, tensor.shape, generator=generator).double() - 1)
            )

        tries = 8 if expected.numel() < 8 else 1
        squares = (float(sensitivity(call.with_tensors(jitter), step).square().mean()) for _ in range(tries))
        return math.sqrt(sum(squares) / tries)

    size = size_at(_PERTURBATION)
    if call.record.reference_rounds_operands:  # a tiny step would flip the rounding of every tie
        size = min(size, size_at(_COARSE_PERTURBATION))
    return min(size, 1.0) if subtracts_mean(reference) else size


def subtracts_mean(reference: Reference) -> bool:
    """Return whether the op must subtract a common offset, so that a large one does not excuse an error."""
    return reference.record.centres or (
        reference.kind in _CENTRING_KINDS and not reference.record.trusts_sizes
    )
