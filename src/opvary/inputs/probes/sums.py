"""Values whose sums are exact, so that one lost term, bias or element shows bit for bit."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from opvary.inputs.probes.rows import Rows, rows_of
from opvary.inputs.probes.sketch import NINTH_BIT, Dice, Filling, Operand, Probe, Sketch, edge_places, rounds

# So many terms of ±1 keep every partial sum eight deviations inside ±256, or bfloat8_b's ±127.
_TERMS, _TERMS_IN_BLOCKS = 1024, 200
_BIASES = (2, 4, 6, 8, -2, -4, -6, -8)
_POWERS = [sign * 2.0**power for power in range(-20, 12) for sign in (1, -1)]
# A kernel's inner dtypes do not depend on its size, so products of more elements are spared these probes.
_SMALL_PRODUCT = 2**28
_PURPOSE = "small whole numbers, whose sums do not round"


def probes(sketch: Sketch) -> Iterator[Probe]:
    if any(it.is_float and it.spec.values for it in sketch.operands):
        return  # one operand that keeps its values makes every sum round
    product, source = sketch.record.product, sketch.source
    left, right = (sketch.named(product.left), sketch.named(product.right)) if product else (None, None)
    if product and left in sketch.floats and right in sketch.floats:
        assert left and right
        weights = Rows.of(right, product.summed(sketch.call.args))
        yield from _exact(sketch, right, weights, left)
        if sketch.output.numel() * weights.length <= _SMALL_PRODUCT and not sketch.has_block_floats:
            yield from _narrow_dtypes(sketch, left, right, weights)
    elif (
        sketch.record.is_sum and source in sketch.floats and not any(it.is_integer for it in sketch.operands)
    ):
        assert source
        rows = rows_of(sketch, source)
        yield from _exact(sketch, source, rows, None)
        if source.dtype == torch.float32 and len(sketch.floats) == 1:
            purpose = f"one term in each sum of {source.name}, which bfloat16 cannot hold"
            fill = partial(_lone_terms, source, rows)
            yield Probe(f"bits-{source.name}", purpose, fill, is_exact=True, needs_all_bits=True)
    elif sketch.floats and (sketch.record.is_sum or sketch.kind == "product"):
        yield Probe("exact", _PURPOSE, partial(_sparse_anywhere, sketch), is_exact=True)


def _period(sketch: Sketch, terms: int) -> int:
    return math.ceil(terms / (_TERMS_IN_BLOCKS if sketch.has_block_floats else _TERMS))


def _exact(sketch: Sketch, sparse: Operand, rows: Rows, dense: Operand | None) -> Iterator[Probe]:
    """Each output takes one term in `period`, and `period` outputs in a row take them all."""
    period = _period(sketch, rows.length)

    def fill(first: int, dice: Dice) -> Filling:
        phases = Dice(sketch.key).below(period, [rows.length])
        taken = (phases == torch.arange(period)[:, None]).to(sparse.dtype)
        taken[:, edge_places(rows.length)] = 1
        taken[:, -1] += taken.float().sum(1) % 2 == 0  # an odd sum cannot be mistaken for a zeroed output
        weights = dice.signs(rows.size, sparse.dtype)
        weights *= taken[(torch.arange(rows.count) + first) % period]
        filling = {it: dice.pick(_BIASES, it.shape) for it in sketch.floats if it not in (sparse, dense)}
        filling[sparse] = rows.folded(weights)
        return filling | ({dense: dice.signs(dense.shape, dense.dtype)} if dense else {})

    for name, first in rounds("exact", period, rows.count):
        yield Probe(name, _PURPOSE, partial(fill, first), is_exact=True)


def _lone_terms(source: Operand, rows: Rows, dice: Dice) -> Filling:
    """A sum of a few outputs has so much room in its budget that only an exact one shows a lost bit."""
    return {source: rows.folded(_one_in_each(rows, dice) * dice.pick(_POWERS, [rows.count, 1]) * NINTH_BIT)}


def _one_in_each(rows: Rows, dice: Dice) -> Tensor:
    return torch.arange(rows.length) == dice.below(rows.length, [rows.count, 1])


def _sparse_anywhere(sketch: Sketch, dice: Dice) -> Filling:
    """For sums whose terms the record does not place: gradients, and adding at indices."""
    repeats = [int(it.typical.unique(return_counts=True)[1].max()) for it in sketch.operands if it.is_integer]
    terms = sketch.record.terms(sketch.call.args) if sketch.record.terms else max(repeats, default=1)
    filling = {it: dice.signs(it.shape) for it in sketch.floats}
    thinned = sketch.named(sketch.record.source) or sketch.floats[0]
    period = _period(sketch, terms)
    return filling | {thinned: dice.pick([-1.0, 1.0] + [0.0] * (2 * period - 2), thinned.shape)}


def _narrow_dtypes(sketch: Sketch, left: Operand, right: Operand, weights: Rows) -> Iterator[Probe]:
    """Each output is one element of an operand, which a narrower dtype inside the kernel would change."""
    biases = [(it, None) for it in sketch.floats if it not in (left, right)]
    for operand, other in ((right, left), (left, right), *biases):
        fill = partial(_one_term, sketch, operand, other, weights if other is right else None)
        purpose = f"small beside large values in {operand.name}, which block floats lose"
        yield Probe(f"range-{operand.name}", purpose, partial(fill, 1), is_exact=True)
        if left.dtype == right.dtype == operand.dtype == torch.float32:
            purpose = f"values in {operand.name} that bfloat16 cannot hold"
            yield Probe(
                f"bits-{operand.name}", purpose, partial(fill, NINTH_BIT), is_exact=True, needs_all_bits=True
            )


def _one_term(
    sketch: Sketch, dense: Operand, lone: Operand | None, weights: Rows | None, mantissa: float, dice: Dice
) -> Filling:
    filling = {it: torch.zeros(it.shape) for it in sketch.floats}
    filling[dense] = dice.pick(_POWERS, dense.shape) * mantissa
    if lone is None:
        return filling
    product = sketch.record.product
    assert product is not None
    rows = weights or Rows.of(lone, [1 if product.channels_first else -1])
    chosen = rows.folded(_one_in_each(rows, dice))
    filling[lone] = chosen if weights else _spaced(chosen, product.window(sketch.call.args))
    return filling


def _spaced(image: Tensor, window: list[int]) -> Tensor:
    """With zeros between its pixels, so that no window holds two."""
    places: tuple[Any, ...] = (..., *(slice(None, None, step) for step in window))
    spaced = torch.zeros_like(image)
    spaced[places] = image[places]
    return spaced
