"""The size below which an output's error stops being measured against the output itself."""

from __future__ import annotations

import math

import torch

from opvary.ops import Call
from opvary.verdict.budgets import Floor
from opvary.verdict.figures import Figures
from opvary.verdict.reference import Reference, wide_outputs, widened

_CENTRING = ("normalization", "softmax")  # but not their gradients
_NUDGE, _COARSE_NUDGE = 2.0**-20, 2.0**-6
_MEDIAN_SAMPLE = 2**14
# A result that is a step function of its arguments has no slope to measure.
_MAX_AMPLIFICATION = 2.0**10


def plain_floor(floor: Floor, reference: Reference, expected: torch.Tensor, figures: Figures) -> float:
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
