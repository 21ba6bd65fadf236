"""Values for ops that work along rows: reductions, searches, norms and softmax."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from opvary.inputs.probes.base import (
    Probe,
    ProbeInputs,
    ProbeOperand,
    ProbeTensors,
    SeededRandom,
    nearest_power_of_two,
    rounds,
)
from opvary.inputs.values import BEYOND_FLOAT32, LARGE_LOGIT, MASKED, ROW_LOGITS, ROW_OFFSETS, edge_positions

_LEAST_DEVIATION = 2.0**-13
_PLANES_PER_PIXEL = 8


@dataclass(frozen=True)
class Rows:
    """An operand as a matrix, whose rows run along `dims`."""

    shape: tuple[int, ...]
    dims: tuple[int, ...]

    @classmethod
    def of(cls, operand: ProbeOperand, along: Sequence[int] | int | None) -> Rows:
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


def rows_of(inputs: ProbeInputs, source: ProbeOperand) -> Rows:
    args = inputs.call.args
    if inputs.record.along:
        return Rows.of(source, inputs.record.along(args))
    dims = args.get("dim", -1 if inputs.kind in ("normalization", "softmax") else None)
    return Rows.of(source, [dims] if isinstance(dims, int) else dims)


def probes(inputs: ProbeInputs) -> Iterator[Probe]:
    record, source = inputs.record, inputs.source
    if record.compares and inputs.kind == "exact":
        yield Probe("ties", "many equal values, all on one side of zero", partial(_ties, inputs))
    if source is None:
        return
    if record.extreme_signs:
        yield from _searches(inputs, source, rows_of(inputs, source))
    elif record.compares and record.along and source.is_float:
        yield from _in_wide_windows(inputs, source, rows_of(inputs, source))
    elif source.is_float and (inputs.kind == "softmax" or record.exponentiates):
        rows = rows_of(inputs, source)
        for name, first in rounds("logits", len(ROW_LOGITS), rows.count):
            yield Probe(
                name, "logits near ±100, the largest at an edge", partial(_logits, source, rows, first)
            )
        for name, first in rounds("towering", len(edge_positions(rows.length)), rows.count):
            yield Probe(
                name, "one logit far above the rest, at an edge", partial(_towering, source, rows, first)
            )
        yield Probe("masked", f"logits masked with {MASKED:g}", partial(_masked, source, rows))
    elif (
        source.is_float
        and inputs.kind in ("reduction", "normalization")
        and len(inputs.floats)
        and not any(it.is_integer for it in inputs.operands)
    ):
        rows = rows_of(inputs, source)
        yield Probe("offset", "rows with their own mean and scale", partial(_offset, source, rows))
        if inputs.kind == "normalization" or record.centres or not record.is_sum:
            yield Probe(
                "peaks",
                "a few large elements: first, last and at tile edges",
                partial(_peaks, inputs, source, rows),
            )
        for name in ("eps", "epsilon"):
            if name in inputs.scalars:
                yield Probe(
                    "tiny",
                    f"a variance as small as {name}",
                    partial(_tiny, inputs, source, inputs.scalars[name]),
                )


def _searches(inputs: ProbeInputs, source: ProbeOperand, rows: Rows) -> Iterator[Probe]:
    is_logical = inputs.output.dtype == torch.bool
    if not (is_logical or source.is_float or source.dtype in (torch.int32, torch.int64)):
        return
    for sign in inputs.record.extreme_signs:
        yield from _deciding(source, rows, sign, is_logical=is_logical)
        if source.is_float and not is_logical:
            fill = partial(_far_winners, source, rows, edge_positions(rows.length), sign)
            yield Probe(
                "low" if sign > 0 else "high", f"nothing but masked values, near {-sign * 1e9:g}", fill
            )


def _in_wide_windows(inputs: ProbeInputs, source: ProbeOperand, planes: Rows) -> Iterator[Probe]:
    """For max pooling. Where planes far outnumber a window's pixels, each pixel wins in some by chance."""
    if planes.count < _PLANES_PER_PIXEL * source.spec.numel / max(inputs.output.numel(), 1):
        yield from _deciding(source, planes, 1, is_logical=False)


def _deciding(source: ProbeOperand, rows: Rows, sign: int, *, is_logical: bool) -> Iterator[Probe]:
    places = edge_positions(rows.length)
    for name, first in rounds("peak" if sign > 0 else "trough", len(places) + is_logical, rows.count):
        fill = partial(_flags if is_logical else _winners, source, rows, places, first, sign)
        yield Probe(name, "the deciding element first, last and at tile edges", fill)


def _winners(
    source: ProbeOperand, rows: Rows, places: list[int], first: int, sign: int, random: SeededRandom
) -> ProbeTensors:
    """Each wins narrowly, and lies on the side of zero where padding would beat it."""
    ranks = -random.below(240, rows.size) - 16
    ranks[:, places] = -torch.arange(1, len(places) + 1)
    ranks[torch.arange(rows.count), rows.cycled(places, first)] = 0
    if source.is_integer:
        return {source: rows.folded(sign * (ranks - BEYOND_FLOAT32))}
    return {source: rows.folded(sign * (ranks * (2**-6 if source.dtype == torch.bfloat16 else 2**-9) - 2))}


def _far_winners(
    source: ProbeOperand, rows: Rows, places: list[int], sign: int, random: SeededRandom
) -> ProbeTensors:
    """A search that starts from a finite number never gets down to these."""
    return {source: _winners(source, rows, places, 0, sign, random)[source] * 2**29}


def _flags(
    source: ProbeOperand, rows: Rows, places: list[int], first: int, sign: int, _: SeededRandom
) -> ProbeTensors:
    """One element decides each row, and in some rows there is none."""
    flags = torch.arange(rows.length) == rows.cycled([-1, *places], first)[:, None]
    return {source: rows.folded(flags if sign > 0 else ~flags)}


def _ties(inputs: ProbeInputs, _: SeededRandom) -> ProbeTensors:
    """Rounding keeps a sorted operand sorted."""
    side = -16 * inputs.record.extreme_signs[0] if inputs.record.extreme_signs else -16
    return {it: (it.typical * 2).round() + side for it in inputs.operands if it.is_float}


def _logits(source: ProbeOperand, rows: Rows, first: int, random: SeededRandom) -> ProbeTensors:
    mean, deviation = rows.cycled(ROW_LOGITS, first).T[..., None]
    values = random.normal(rows.size) * deviation + mean
    values[torch.arange(rows.count), rows.cycled(edge_positions(rows.length), first)] = values.amax(1) + 1
    return {source: rows.folded(values)}


def _towering(source: ProbeOperand, rows: Rows, first: int, random: SeededRandom) -> ProbeTensors:
    """Any other element will do as the maximum until one lies so far above it that exp overflows."""
    values = random.normal(rows.size) - LARGE_LOGIT / 2
    values[torch.arange(rows.count), rows.cycled(edge_positions(rows.length), first)] = LARGE_LOGIT / 2
    return {source: rows.folded(values)}


def _masked(source: ProbeOperand, rows: Rows, random: SeededRandom) -> ProbeTensors:
    """As under a causal mask: each row keeps its first elements."""
    kept = random.below(rows.length, [rows.count, 1])
    return {
        source: rows.folded(random.normal(rows.size).masked_fill(torch.arange(rows.length) > kept, MASKED))
    }


def _offset(source: ProbeOperand, rows: Rows, random: SeededRandom) -> ProbeTensors:
    """Each mean is a number that bfloat16 holds, so a kernel is not blamed for rounding it."""
    mean, scale = rows.cycled(ROW_OFFSETS).T[..., None]
    values = (random.normal(rows.size) * random.uniform(0.7, 1.1, [rows.count, 1])).double()
    return {source: rows.folded((values - values.mean(1, keepdim=True) + mean) * scale)}


def _peaks(inputs: ProbeInputs, source: ProbeOperand, rows: Rows, random: SeededRandom) -> ProbeTensors:
    """One lost element is then a tenth of the answer, however long the row. A loss sums differences."""
    places = edge_positions(rows.length)
    peaks = torch.zeros(rows.size)
    peaks[torch.arange(rows.count), random.below(rows.length, [rows.count])] = 1
    peaks[:, places] = random.uniform(1, 2, [rows.count, len(places)])
    peaks[torch.arange(rows.count), rows.cycled(places)] = 2.25  # where only the largest counts
    values = rows.folded(peaks).reshape(source.shape)
    if inputs.kind == "normalization":  # as in language models, whose few outliers carry the variance
        return {
            source: values * math.sqrt(rows.length) / 4 * random.signs(source.shape)
            + random.normal(source.shape)
        }
    partner = next((it for it in inputs.floats if it is not source and it.shape == source.shape), None)
    return {source: values} if partner is None else {source: values, partner: torch.zeros(source.shape)}


def _tiny(inputs: ProbeInputs, source: ProbeOperand, epsilon: float, random: SeededRandom) -> ProbeTensors:
    size = nearest_power_of_two(max(math.sqrt(abs(epsilon)), _LEAST_DEVIATION))
    units = inputs.record.statistic_powers
    scaled = {it: it.typical * size ** units[it.name] for it in inputs.operands if it.name in units}
    return {source: random.normal(source.shape) * size, **scaled}
