"""Values for ops that work along rows: reductions, searches, norms and softmax."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from opvary.inputs.probes.sketch import (
    MASKED,
    Dice,
    Filling,
    Operand,
    Probe,
    Sketch,
    edge_places,
    nearest_power_of_two,
    rounds,
)

# Of successive rows: the mean in units of the scale, and the scale.
_OFFSETS = ((6, 1), (-6, 16), (3, 0.25), (-6, 4), (0, 1))
# Of successive rows of logits: the mean and the deviation. exp overflows beyond 88.
_LOGITS = ((100, 4), (-100, 2), (0, 10))
_TOWER = 100.0
_LEAST_DEVIATION = 2.0**-13
_BEYOND_FLOAT32 = 2**25
_PLANES_PER_PIXEL = 8


@dataclass(frozen=True)
class Rows:
    """An operand as a matrix, whose rows run along `dims`."""

    shape: tuple[int, ...]
    dims: tuple[int, ...]

    @classmethod
    def of(cls, operand: Operand, along: Sequence[int] | int | None) -> Rows:
        """`along` lists dimensions, none meaning all; or it is the length of runs of neighbours."""
        if isinstance(along, int):
            return cls((operand.spec.numel // along, along), (1,))
        shape = operand.shape or (1,)
        return cls(shape, tuple(sorted({dim % len(shape) for dim in along or range(len(shape))})))

    @property
    def length(self) -> int:
        return math.prod(self.shape[dim] for dim in self.dims)

    @property
    def count(self) -> int:
        return math.prod(self.shape) // self.length

    @property
    def size(self) -> tuple[int, int]:
        return self.count, self.length

    def cycled(self, things: Sequence[float] | Sequence[tuple[float, float]], first: int = 0) -> Tensor:
        """One of the things for each row."""
        return torch.tensor(things)[(torch.arange(self.count) + first) % len(things)]

    def folded(self, matrix: Tensor) -> Tensor:
        order = [*(dim for dim in range(len(self.shape)) if dim not in self.dims), *self.dims]
        return matrix.reshape([self.shape[dim] for dim in order]).movedim(tuple(range(len(order))), order)


def rows_of(sketch: Sketch, source: Operand) -> Rows:
    args = sketch.call.args
    if sketch.record.along:
        return Rows.of(source, sketch.record.along(args))
    dims = args.get("dim", -1 if sketch.kind in ("normalization", "softmax") else None)
    return Rows.of(source, [dims] if isinstance(dims, int) else dims)


def probes(sketch: Sketch) -> Iterator[Probe]:
    record, source = sketch.record, sketch.source
    if record.compares and sketch.kind == "exact":
        yield Probe("ties", "many equal values, all on one side of zero", partial(_ties, sketch))
    if source is None:
        return
    if record.seeks:
        yield from _searches(sketch, source, rows_of(sketch, source))
    elif record.compares and record.along and source.is_float:
        yield from _in_wide_windows(sketch, source, rows_of(sketch, source))
    elif source.is_float and (sketch.kind == "softmax" or record.exponentiates):
        rows = rows_of(sketch, source)
        for name, first in rounds("logits", len(_LOGITS), rows.count):
            yield Probe(
                name, "logits near ±100, the largest at an edge", partial(_logits, source, rows, first)
            )
        for name, first in rounds("towering", len(edge_places(rows.length)), rows.count):
            yield Probe(
                name, "one logit far above the rest, at an edge", partial(_towering, source, rows, first)
            )
        yield Probe("masked", f"logits masked with {MASKED:g}", partial(_masked, source, rows))
    elif (
        source.is_float
        and sketch.kind in ("reduction", "normalization")
        and len(sketch.floats)
        and not any(it.is_integer for it in sketch.operands)
    ):
        rows = rows_of(sketch, source)
        yield Probe("offset", "rows with their own mean and scale", partial(_offset, source, rows))
        if sketch.kind == "normalization" or record.centres or not record.is_sum:
            yield Probe(
                "peaks",
                "a few large elements: first, last and at tile edges",
                partial(_peaks, sketch, source, rows),
            )
        for name in ("eps", "epsilon"):
            if name in sketch.scalars:
                yield Probe(
                    "tiny",
                    f"a variance as small as {name}",
                    partial(_tiny, sketch, source, sketch.scalars[name]),
                )


def _searches(sketch: Sketch, source: Operand, rows: Rows) -> Iterator[Probe]:
    is_logical = sketch.output.dtype == torch.bool
    if not (is_logical or source.is_float or source.dtype in (torch.int32, torch.int64)):
        return
    for sign in sketch.record.seeks:
        yield from _deciding(source, rows, sign, is_logical=is_logical)
        if source.is_float and not is_logical:
            fill = partial(_far_winners, source, rows, edge_places(rows.length), sign)
            yield Probe(
                "low" if sign > 0 else "high", f"nothing but masked values, near {-sign * 1e9:g}", fill
            )


def _in_wide_windows(sketch: Sketch, source: Operand, planes: Rows) -> Iterator[Probe]:
    """For max pooling. Where planes far outnumber a window's pixels, each pixel wins in some by chance."""
    if planes.count < _PLANES_PER_PIXEL * source.spec.numel / max(sketch.output.numel(), 1):
        yield from _deciding(source, planes, 1, is_logical=False)


def _deciding(source: Operand, rows: Rows, sign: int, *, is_logical: bool) -> Iterator[Probe]:
    places = edge_places(rows.length)
    for name, first in rounds("peak" if sign > 0 else "trough", len(places) + is_logical, rows.count):
        fill = partial(_flags if is_logical else _winners, source, rows, places, first, sign)
        yield Probe(name, "the deciding element first, last and at tile edges", fill)


def _winners(source: Operand, rows: Rows, places: list[int], first: int, sign: int, dice: Dice) -> Filling:
    """Each wins narrowly, and lies on the side of zero where padding would beat it."""
    ranks = -dice.below(240, rows.size) - 16
    ranks[:, places] = -torch.arange(1, len(places) + 1)
    ranks[torch.arange(rows.count), rows.cycled(places, first)] = 0
    if source.is_integer:
        return {source: rows.folded(sign * (ranks - _BEYOND_FLOAT32))}
    return {source: rows.folded(sign * (ranks * (2**-6 if source.dtype == torch.bfloat16 else 2**-9) - 2))}


def _far_winners(source: Operand, rows: Rows, places: list[int], sign: int, dice: Dice) -> Filling:
    """A search that starts from a finite number never gets down to these."""
    return {source: _winners(source, rows, places, 0, sign, dice)[source] * 2**29}


def _flags(source: Operand, rows: Rows, places: list[int], first: int, sign: int, _: Dice) -> Filling:
    """One element decides each row, and in some rows there is none."""
    flags = torch.arange(rows.length) == rows.cycled([-1, *places], first)[:, None]
    return {source: rows.folded(flags if sign > 0 else ~flags)}


def _ties(sketch: Sketch, _: Dice) -> Filling:
    """Rounding keeps a sorted operand sorted."""
    side = -16 * sketch.record.seeks[0] if sketch.record.seeks else -16
    return {it: (it.typical * 2).round() + side for it in sketch.operands if it.is_float}


def _logits(source: Operand, rows: Rows, first: int, dice: Dice) -> Filling:
    mean, deviation = rows.cycled(_LOGITS, first).T[..., None]
    values = dice.normal(rows.size) * deviation + mean
    values[torch.arange(rows.count), rows.cycled(edge_places(rows.length), first)] = values.amax(1) + 1
    return {source: rows.folded(values)}


def _towering(source: Operand, rows: Rows, first: int, dice: Dice) -> Filling:
    """Any other element will do as the maximum until one lies so far above it that exp overflows."""
    values = dice.normal(rows.size) - _TOWER / 2
    values[torch.arange(rows.count), rows.cycled(edge_places(rows.length), first)] = _TOWER / 2
    return {source: rows.folded(values)}


def _masked(source: Operand, rows: Rows, dice: Dice) -> Filling:
    """As under a causal mask: each row keeps its first elements."""
    kept = dice.below(rows.length, [rows.count, 1])
    return {source: rows.folded(dice.normal(rows.size).masked_fill(torch.arange(rows.length) > kept, MASKED))}


def _offset(source: Operand, rows: Rows, dice: Dice) -> Filling:
    """Each mean is a number that bfloat16 holds, so a kernel is not blamed for rounding it."""
    mean, scale = rows.cycled(_OFFSETS).T[..., None]
    values = (dice.normal(rows.size) * dice.uniform(0.7, 1.1, [rows.count, 1])).double()
    return {source: rows.folded((values - values.mean(1, keepdim=True) + mean) * scale)}


def _peaks(sketch: Sketch, source: Operand, rows: Rows, dice: Dice) -> Filling:
    """One lost element is then a tenth of the answer, however long the row. A loss sums differences."""
    places = edge_places(rows.length)
    peaks = torch.zeros(rows.size)
    peaks[torch.arange(rows.count), dice.below(rows.length, [rows.count])] = 1
    peaks[:, places] = dice.uniform(1, 2, [rows.count, len(places)])
    peaks[torch.arange(rows.count), rows.cycled(places)] = 2.25  # where only the largest counts
    values = rows.folded(peaks).reshape(source.shape)
    if sketch.kind == "normalization":  # as in language models, whose few outliers carry the variance
        return {
            source: values * math.sqrt(rows.length) / 4 * dice.signs(source.shape) + dice.normal(source.shape)
        }
    partner = next((it for it in sketch.floats if it is not source and it.shape == source.shape), None)
    return {source: values} if partner is None else {source: values, partner: torch.zeros(source.shape)}


def _tiny(sketch: Sketch, source: Operand, epsilon: float, dice: Dice) -> Filling:
    size = nearest_power_of_two(max(math.sqrt(abs(epsilon)), _LEAST_DEVIATION))
    units = sketch.record.units
    scaled = {it: it.typical * size ** units[it.name] for it in sketch.operands if it.name in units}
    return {source: dice.normal(source.shape) * size, **scaled}
