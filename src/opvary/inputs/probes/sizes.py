"""Values far from one, and values that a narrower dtype inside the kernel would change."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from opvary.inputs.probes.sketch import NINTH_BIT, Dice, Filling, Operand, Probe, Sketch
from opvary.ops.block_floats import BLOCK

# Powers of two, which change no rounding: a language model's outliers, and gradients.
_LARGE, _SMALL = 10, -16
_OUTLIER = 8.0
# The limits inside a kernel do not depend on its size, so data movement of more elements is spared its probe.
_SMALL_MOVEMENT = 2**20
# Beside the outlier, bfloat8_b has steps of an eighth. Each of these lies nearly half a step above one.
_BETWEEN_STEPS = [(step + 15 / 32) / 8 for step in range(7)]


def probes(sketch: Sketch) -> Iterator[Probe]:
    record, floats = sketch.record, sketch.floats
    if sketch.kind in ("exact", "fill"):
        is_small = max([sketch.output.numel(), *(it.spec.numel for it in floats)]) <= _SMALL_MOVEMENT
        if floats and is_small and not (record.pointwise or sketch.has_block_floats):
            yield Probe(
                "sizes", "values of all sizes, from gradients to thousands", partial(_of_all_sizes, floats)
            )
    elif sketch.kind not in ("basic", "function", "activation") and floats:
        if not (record.exponentiates or record.product or sketch.kind in ("softmax", "attention")):
            yield from _together(sketch)
        yield from _linear(sketch)


def _together(sketch: Sketch) -> Iterator[Probe]:
    record, source, floats = sketch.record, sketch.source, sketch.floats
    if source in floats and sketch.kind in ("reduction", "normalization") and not record.pointwise:
        assert source
        yield Probe("large", "values in the thousands", partial(_scaled, sketch, source, _LARGE))
        if sketch.kind == "reduction":
            yield Probe("small", "values as small as gradients", partial(_scaled, sketch, source, _SMALL))
    floats = [it for it in floats if it.name not in (record.divisor, *record.domain)]
    yield from _narrow_dtypes(sketch, floats, [], named=None)


def _linear(sketch: Sketch) -> Iterator[Probe]:
    """Each is shown by itself, since the error of one is lost in the sum of all."""
    linear = sketch.linear
    is_affine = bool(sketch.record.linear) and sketch.kind == "normalization"  # whose weights stay near one
    if linear and sketch.kind != "reduction" and not is_affine:
        names = " and ".join(dict.fromkeys(it.name for it in linear))
        yield Probe("amplified", f"{names} in the thousands", partial(_times, linear, 2.0**_LARGE))
        yield Probe("damped", f"{names} as small as gradients", partial(_times, linear, 2.0**_SMALL))
    if len(sketch.floats) > 1:
        for operand in linear:
            others = [it for it in linear if it is not operand]
            yield from _narrow_dtypes(sketch, [operand], others, named=operand.name)


def _narrow_dtypes(
    sketch: Sketch, shown: list[Operand], zeroed: list[Operand], named: str | None
) -> Iterator[Probe]:
    def fill(values: Callable[[Sketch, list[Operand], Dice], Filling], dice: Dice) -> Filling:
        return values(sketch, shown, dice) | {it: torch.zeros(it.shape) for it in zeroed}

    suffix, place = (f"-{named}", f" in {named}") if named else ("", "")
    dtypes = {it.spec.dtype for it in shown}
    if dtypes == {"float32"} and sketch.kind != "attention":  # ttnn has attention in bfloat16 alone
        purpose = f"values{place} that bfloat16 cannot hold"
        yield Probe(f"bits{suffix}", purpose, partial(fill, _ninth_bits), needs_all_bits=True)
    elif dtypes == {"bfloat16"}:
        purpose = f"small beside large values{place}, which block floats lose"
        yield Probe(f"range{suffix}", purpose, partial(fill, _uneven))


def _of_all_sizes(operands: list[Operand], dice: Dice) -> Filling:
    sizes = (2.0 ** (_SMALL - 4), 2.0 ** (_LARGE + 2))
    return {it: dice.magnitudes(*sizes, it.shape) * dice.signs(it.shape) for it in operands}


def _times(operands: list[Operand], factor: float, _: Dice) -> Filling:
    return {it: it.typical * factor for it in operands}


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
    filling = {it: dice.pick(pool, it.shape) * NINTH_BIT for it in operands}
    if sketch.kind == "normalization" and (source := sketch.source) in operands:
        assert source
        filling[source] *= _OUTLIER  # under running statistics, it then outweighs the mean and the bias
    return filling


def _uneven(sketch: Sketch, operands: list[Operand], dice: Dice) -> Filling:
    """Where many are averaged, the outliers cancel and the roundings, all one way, do not."""
    filling = {}
    for number, operand in enumerate(operands):
        is_outlier, signs = _diagonals(operand, number), dice.signs(operand.shape)
        if sketch.kind in ("reduction", "attention"):
            signs = signs.masked_fill(~is_outlier, 1)
        filling[operand] = dice.pick(_BETWEEN_STEPS, operand.shape).masked_fill(is_outlier, _OUTLIER) * signs
    return filling


def _diagonals(operand: Operand, shift: int) -> Tensor:
    """One place in every block, along whichever dimension the kernel lays its blocks."""
    total = torch.tensor(-shift % BLOCK, dtype=torch.uint8)
    for size in operand.shape:
        total = total[..., None] + (torch.arange(size) % BLOCK).to(torch.uint8)
    return total % BLOCK == 0
