"""Probes whose sums are exact, so that one lost term, bias or element shows bit for bit."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from opvary.inputs.probes.base import Probe, ProbeInputs, ProbeOperand, ProbeTensors, SeededRandom, rounds
from opvary.inputs.probes.rows import Rows, rows_of
from opvary.inputs.values import EXACT_BIASES, NINTH_BIT, POWERS_OF_TWO, edge_positions

# With this many terms of ±1, a partial sum stays eight standard deviations inside ±256 (±127 in bfloat8_b).
_TERMS, _TERMS_IN_BLOCKS = 1024, 200
# A kernel's inner dtypes do not depend on the size, so larger products skip the probes for narrow dtypes.
_SMALL_PRODUCT = 2**28
_EXACT_PURPOSE = "small whole numbers, whose sums do not round"


def probes(inputs: ProbeInputs) -> Iterator[Probe]:
    if any(operand.is_float and operand.spec.values for operand in inputs.operands):
        return  # if one operand keeps its given values, the sums cannot be exact
    product, source = inputs.record.product, inputs.source
    left, right = (inputs.named(product.left), inputs.named(product.right)) if product else (None, None)
    if product and left in inputs.floats and right in inputs.floats:
        assert left and right
        weights = Rows.of(right, product.summed(inputs.call.args))
        yield from _exact_sum_probes(inputs, right, weights, left)
        if inputs.output.numel() * weights.length <= _SMALL_PRODUCT and not inputs.has_block_floats:
            yield from _narrow_dtype_probes(inputs, left, right, weights)
    elif (
        inputs.record.is_sum
        and source in inputs.floats
        and not any(operand.is_integer for operand in inputs.operands)
    ):
        assert source
        rows = rows_of(inputs, source)
        yield from _exact_sum_probes(inputs, source, rows, None)
        if source.dtype == torch.float32 and len(inputs.floats) == 1:
            purpose = f"one term in each sum of {source.name}, which bfloat16 cannot hold"
            fill = partial(_single_term_rows, source, rows)
            yield Probe(f"bits-{source.name}", purpose, fill, is_exact=True, needs_all_bits=True)
    elif inputs.floats and (inputs.record.is_sum or inputs.kind == "product"):
        yield Probe("exact", _EXACT_PURPOSE, partial(_sparse_anywhere, inputs), is_exact=True)


def _sparsity_period(inputs: ProbeInputs, terms: int) -> int:
    """Return the n such that a sum of `terms` stays exact if only one term in n is non-zero."""
    return math.ceil(terms / (_TERMS_IN_BLOCKS if inputs.has_block_floats else _TERMS))


def _exact_sum_probes(
    inputs: ProbeInputs, sparse: ProbeOperand, rows: Rows, dense: ProbeOperand | None
) -> Iterator[Probe]:
    """Yield probes whose sums of ±1 are exact.

    Each output takes one term in `period`, and `period` consecutive outputs take all the terms between them.
    """
    period = _sparsity_period(inputs, rows.length)

    def fill(first: int, random: SeededRandom) -> ProbeTensors:
        phases = SeededRandom(inputs.key).below(period, [rows.length])
        taken = (phases == torch.arange(period)[:, None]).to(sparse.dtype)
        taken[:, edge_positions(rows.length)] = 1
        taken[:, -1] += taken.float().sum(1) % 2 == 0  # an odd sum cannot be mistaken for a zeroed output
        weights = random.signs(rows.size, sparse.dtype)
        weights *= taken[(torch.arange(rows.count) + first) % period]
        tensors = {
            operand: random.pick(EXACT_BIASES, operand.shape)
            for operand in inputs.floats
            if operand not in (sparse, dense)
        }
        tensors[sparse] = rows.folded(weights)
        return tensors | ({dense: random.signs(dense.shape, dense.dtype)} if dense else {})

    for name, first in rounds("exact", period, rows.count):
        yield Probe(name, _EXACT_PURPOSE, partial(fill, first), is_exact=True)


def _single_term_rows(source: ProbeOperand, rows: Rows, random: SeededRandom) -> ProbeTensors:
    """Return rows with one non-zero term each, which bfloat16 cannot hold.

    The budget of a long sum is so wide that only an exact result shows a lost bit.
    """
    return {
        source: rows.folded(
            _one_hot_rows(rows, random) * random.pick(POWERS_OF_TWO, [rows.count, 1]) * NINTH_BIT
        )
    }


def _one_hot_rows(rows: Rows, random: SeededRandom) -> Tensor:
    return torch.arange(rows.length) == random.below(rows.length, [rows.count, 1])


def _sparse_anywhere(inputs: ProbeInputs, random: SeededRandom) -> ProbeTensors:
    """Return sparse ±1 values for sums whose layout the record lacks: gradients, and adding at indices."""
    repeats = [
        int(operand.typical.unique(return_counts=True)[1].max())
        for operand in inputs.operands
        if operand.is_integer
    ]
    terms = inputs.record.terms(inputs.call.args) if inputs.record.terms else max(repeats, default=1)
    tensors = {operand: random.signs(operand.shape) for operand in inputs.floats}
    thinned = inputs.named(inputs.record.source) or inputs.floats[0]
    period = _sparsity_period(inputs, terms)
    return tensors | {thinned: random.pick([-1.0, 1.0] + [0.0] * (2 * period - 2), thinned.shape)}


def _narrow_dtype_probes(
    inputs: ProbeInputs, left: ProbeOperand, right: ProbeOperand, weights: Rows
) -> Iterator[Probe]:
    """Yield probes in which each output equals one element of an operand, which a narrower dtype changes."""
    biases = [(operand, None) for operand in inputs.floats if operand not in (left, right)]
    for operand, other in ((right, left), (left, right), *biases):
        fill = partial(_single_term_product, inputs, operand, other, weights if other is right else None)
        purpose = f"small beside large values in {operand.name}, which block floats lose"
        yield Probe(f"range-{operand.name}", purpose, partial(fill, 1), is_exact=True)
        if left.dtype == right.dtype == operand.dtype == torch.float32:
            purpose = f"values in {operand.name} that bfloat16 cannot hold"
            yield Probe(
                f"bits-{operand.name}", purpose, partial(fill, NINTH_BIT), is_exact=True, needs_all_bits=True
            )


def _single_term_product(
    inputs: ProbeInputs,
    dense: ProbeOperand,
    lone: ProbeOperand | None,
    weights: Rows | None,
    mantissa: float,
    random: SeededRandom,
) -> ProbeTensors:
    """Fill `dense` with powers of two times `mantissa`, and `lone` so that each sum has only one term."""
    tensors = {operand: torch.zeros(operand.shape) for operand in inputs.floats}
    tensors[dense] = random.pick(POWERS_OF_TWO, dense.shape) * mantissa
    if lone is None:
        return tensors
    product = inputs.record.product
    assert product is not None
    rows = weights or Rows.of(lone, [1 if product.channels_first else -1])
    chosen = rows.folded(_one_hot_rows(rows, random))
    tensors[lone] = chosen if weights else _space_out_pixels(chosen, product.window(inputs.call.args))
    return tensors


def _space_out_pixels(image: Tensor, window: list[int]) -> Tensor:
    """Return the image with zeros between its pixels, so that no window holds two of them."""
    places: tuple[Any, ...] = (..., *(slice(None, None, step) for step in window))
    spaced = torch.zeros_like(image)
    spaced[places] = image[places]
    return spaced
