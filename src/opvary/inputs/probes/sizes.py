"""Values far from one, and values that a narrower dtype inside the kernel would change."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from opvary.inputs.probes.sketch import NINTH_BIT, Dice, Filling, Operand, Probe, Sketch
from opvary.ops.block_floats import BLOCK

# Powers of two, which change no rounding: a language model's outliers, and gradients.
_LARGE, _SMALL = 10, -16
_OUTLIER = 8.0
# Beside the outlier, bfloat8_b has steps of an eighth. Each of these lies nearly half a step above one.
_BETWEEN_STEPS = [(step + 15 / 32) / 8 for step in range(7)]


def probes(sketch: Sketch) -> Iterator[Probe]:
    record, source, floats = sketch.record, sketch.source, sketch.floats
    if record.exponentiates or sketch.kind not in ("reduction", "normalization", "compound") or not floats:
        return
    if source in floats and sketch.kind != "compound" and not record.pointwise:
        assert source
        yield Probe("large", "values in the thousands", partial(_scaled, sketch, source, _LARGE))
        if sketch.kind == "reduction":
            yield Probe("small", "values as small as gradients", partial(_scaled, sketch, source, _SMALL))
    floats = [it for it in floats if it.name not in (record.divisor, *record.domain)]
    dtypes = {it.spec.dtype for it in floats}
    if dtypes == {"float32"}:
        fill = partial(_ninth_bits, sketch, floats)
        yield Probe("bits", "values that bfloat16 cannot hold", fill, needs_all_bits=True)
    elif dtypes == {"bfloat16"}:
        yield Probe("range", "small beside large values, which block floats lose", partial(_uneven, floats))


def _scaled(sketch: Sketch, source: Operand, power: int, _: Dice) -> Filling:
    """A norm of a high order raises them further, and float32 must still hold that."""
    order = abs(sketch.scalars.get("ord", sketch.scalars.get("p", 0)))
    factor = 2.0 ** int(power / max(order / 2, 1))
    units = {it.name: 1 for it in sketch.floats if it.shape == source.shape} | dict(sketch.record.units)
    return {it: it.typical * factor ** units[it.name] for it in sketch.operands if it.name in units}


def _ninth_bits(sketch: Sketch, operands: list[Operand], dice: Dice) -> Filling:
    """All would be rounded towards zero, which shows as a gain. A sum of one sign has no excuse."""
    sizes = [0.5, 1.0, 2.0]
    pool = sizes if sketch.kind == "reduction" else [*sizes, *(-it for it in sizes)]
    return {it: dice.pick(pool, it.shape) * NINTH_BIT for it in operands}


def _uneven(operands: list[Operand], dice: Dice) -> Filling:
    return {
        it: dice.pick(_BETWEEN_STEPS, it.shape).masked_fill(_diagonals(it, number), _OUTLIER)
        * dice.signs(it.shape)
        for number, it in enumerate(operands)
    }


def _diagonals(operand: Operand, shift: int) -> Tensor:
    """One place in every block, along whichever dimension the kernel lays its blocks."""
    total = torch.tensor(-shift % BLOCK, dtype=torch.uint8)
    for size in operand.shape:
        total = total[..., None] + (torch.arange(size) % BLOCK).to(torch.uint8)
    return total % BLOCK == 0
