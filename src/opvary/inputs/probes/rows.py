"""Probes for ops that work along rows: reductions, searches, norms and softmax."""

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
from opvary.inputs.values import (
    BEYOND_FLOAT32,
    FAR_MEANS,
    LARGE_LOGIT,
    MASKED,
    ROW_LOGITS,
    ROW_OFFSETS,
    edge_positions,
)

_LEAST_DEVIATION = 2.0**-13
_PLANES_PER_PIXEL = 8
_TIE_STARTS = (3, 0, 47)  # inside the first tile, at its start, and inside a later one


@dataclass(frozen=True)
class Rows:
    """An operand as a matrix, whose rows run along `dims`."""

    shape: tuple[int, ...]
    dims: tuple[int, ...]

    @classmethod
    def of(cls, operand: ProbeOperand, along: Sequence[int] | int | None) -> Rows:
        """View an operand as rows.

        `along` is the dimensions that a row spans (all of them, if it is empty or None), or else the number
        of consecutive elements in a row.
        """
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

    def cycled(self, items: Sequence[float] | Sequence[tuple[float, float]], first: int = 0) -> Tensor:
        """Return one item for each row, cycling through `items` from index `first`."""
        return torch.tensor(items)[(torch.arange(self.count) + first) % len(items)]

    def folded(self, matrix: Tensor) -> Tensor:
        """Rearrange a matrix of these rows into the operand's own shape."""
        order = [*(dim for dim in range(len(self.shape)) if dim not in self.dims), *self.dims]
        return matrix.reshape([self.shape[dim] for dim in order]).movedim(tuple(range(len(order))), order)


def rows_of(inputs: ProbeInputs, source: ProbeOperand) -> Rows:
    """Return the rows of `source` along which the op works."""
    args = inputs.call.args
    if inputs.record.along:
        return Rows.of(source, inputs.record.along(args))
    dims = args.get("dim", -1 if inputs.kind in ("normalization", "softmax") else None)
    return Rows.of(source, [dims] if isinstance(dims, int) else dims)


def probes(inputs: ProbeInputs) -> Iterator[Probe]:
    record, source = inputs.record, inputs.source
    if record.compares and inputs.kind == "exact":
        yield Probe("ties", "many equal values, all on one side of zero", partial(_tied_values, inputs))
    if source is None:
        return
    if record.first_index_wins or inputs.call.args.get("stable"):
        yield from _first_index_probes(inputs, source)
    if record.extreme_signs:
        yield from _search_probes(inputs, source, rows_of(inputs, source))
    elif record.compares and record.along and source.is_float:
        yield from _pooling_probes(inputs, source, rows_of(inputs, source))
    elif source.is_float and (inputs.kind == "softmax" or record.exponentiates):
        rows = rows_of(inputs, source)
        for name, first in rounds("logits", len(ROW_LOGITS), rows.count):
            yield Probe(
                name, "logits near ±100, the largest at an edge", partial(_large_logits, source, rows, first)
            )
        for name, first in rounds("towering", len(edge_positions(rows.length)), rows.count):
            yield Probe(
                name,
                "one logit far above the rest, at an edge",
                partial(_dominant_logit, source, rows, first),
            )
        yield Probe("masked", f"logits masked with {MASKED:g}", partial(_masked_logits, source, rows))
        if not inputs.has_block_floats:
            fill = partial(_infinite_masks, source, rows, 1)
            yield Probe("masked-inf", "logits masked with -inf, from either end", fill, is_finite=False)
    elif (
        source.is_float
        and inputs.kind in ("reduction", "normalization")
        and len(inputs.floats)
        and not any(operand.is_integer for operand in inputs.operands)
    ):
        rows = rows_of(inputs, source)
        yield Probe("offset", "rows with their own mean and scale", partial(_offset_rows, source, rows))
        if inputs.kind == "normalization" or record.centres or not record.is_sum:
            yield Probe(
                "peaks",
                "a few large elements: first, last and at tile edges",
                partial(_sparse_peaks, inputs, source, rows),
            )
        for name in ("eps", "epsilon"):
            if name in inputs.scalars:
                yield Probe(
                    "tiny",
                    f"a variance as small as {name}",
                    partial(_tiny_variance, inputs, source, inputs.scalars[name]),
                )
        if _centres_rows(inputs) and source.spec.dtype in FAR_MEANS and rows.length > 1:
            purpose = f"a mean of {FAR_MEANS[source.spec.dtype]:,} beside a spread of about one"
            yield Probe("far-mean", purpose, partial(_far_mean, source, rows), needs_all_bits=True)
        if _centres_rows(inputs) or record.takes_root:
            yield Probe("blank", "rows of zeros, as for padding tokens", partial(_blank_rows, source, rows))


def _uses_running_statistics(inputs: ProbeInputs) -> bool:
    args = inputs.call.args
    return bool(inputs.record.statistic_powers) and not args.get("training", args.get("train"))


def _centres_rows(inputs: ProbeInputs) -> bool:
    """Return whether the op computes the mean of each row and subtracts it."""
    is_forward_norm = inputs.kind == "normalization" and not inputs.record.trusts_sizes
    return inputs.record.centres or (is_forward_norm and not _uses_running_statistics(inputs))


def _first_index_probes(inputs: ProbeInputs, source: ProbeOperand) -> Iterator[Probe]:
    """Yield probes in which the extreme appears many times, for an op that documents which one wins."""
    rows, sign = rows_of(inputs, source), next(iter(inputs.record.extreme_signs), 1)
    starts = [start for start in _TIE_STARTS if start < rows.length - 1]
    for name, first in rounds("first", len(starts), rows.count):
        fill = partial(_tied_extremes, source, rows, starts, first, sign)
        yield Probe(name, "equal extremes, of which the first must win", fill)


def _search_probes(inputs: ProbeInputs, source: ProbeOperand, rows: Rows) -> Iterator[Probe]:
    """Yield the probes for an op that looks for an extreme, such as `amax`, `argmin` or `any`."""
    is_logical = inputs.output.dtype == torch.bool
    if not (is_logical or source.is_float or source.dtype in (torch.int32, torch.int64)):
        return
    for sign in inputs.record.extreme_signs:
        yield from _extreme_position_probes(source, rows, sign, is_logical=is_logical)
        if source.is_float and not is_logical:
            fill = partial(_huge_extremes, source, rows, edge_positions(rows.length), sign)
            yield Probe(
                "low" if sign > 0 else "high", f"nothing but masked values, near {-sign * 1e9:g}", fill
            )
    sign = inputs.record.extreme_signs[0]
    if is_logical and source.dtype.is_signed:
        purpose = "non-zero values that are small or negative, or that add up to zero"
        yield Probe("truthy", purpose, partial(_truthy_values, source, rows, sign))
    elif source.is_float and not inputs.has_block_floats:
        purpose = f"rows that are partly or wholly masked with {-sign * math.inf}"
        yield Probe("masked-inf", purpose, partial(_masked_searches, source, rows, sign), is_finite=False)


def _pooling_probes(inputs: ProbeInputs, source: ProbeOperand, planes: Rows) -> Iterator[Probe]:
    """Yield the probes for max pooling over wide windows.

    They are not needed where planes far outnumber a window's pixels, since each pixel is then the maximum in
    some plane by chance.
    """
    if planes.count < _PLANES_PER_PIXEL * source.spec.numel / max(inputs.output.numel(), 1):
        yield from _extreme_position_probes(source, planes, 1, is_logical=False)


def _extreme_position_probes(
    source: ProbeOperand, rows: Rows, sign: int, *, is_logical: bool
) -> Iterator[Probe]:
    """Yield probes that put each row's maximum (minimum, if `sign` is negative) at each edge position."""
    places = edge_positions(rows.length)
    for name, first in rounds("peak" if sign > 0 else "trough", len(places) + is_logical, rows.count):
        fill = partial(_deciding_flags if is_logical else _narrow_extremes, source, rows, places, first, sign)
        yield Probe(name, "the deciding element first, last and at tile edges", fill)


def _narrow_extremes(
    source: ProbeOperand, rows: Rows, places: list[int], first: int, sign: int, random: SeededRandom
) -> ProbeTensors:
    """Return rows whose extreme wins narrowly, on the side of zero where zero padding would beat it."""
    ranks = -random.below(240, rows.size) - 16
    ranks[:, places] = -torch.arange(1, len(places) + 1)
    ranks[torch.arange(rows.count), rows.cycled(places, first)] = 0
    if source.is_integer:
        return {source: rows.folded(sign * (ranks - BEYOND_FLOAT32))}
    return {source: rows.folded(sign * (ranks * (2**-6 if source.dtype == torch.bfloat16 else 2**-9) - 2))}


def _huge_extremes(
    source: ProbeOperand, rows: Rows, places: list[int], sign: int, random: SeededRandom
) -> ProbeTensors:
    """Return rows near ∓1e9, which a search that starts from a finite number never reaches."""
    return {source: _narrow_extremes(source, rows, places, 0, sign, random)[source] * 2**29}


def _deciding_flags(
    source: ProbeOperand, rows: Rows, places: list[int], first: int, sign: int, _: SeededRandom
) -> ProbeTensors:
    """Return boolean rows in which one element decides the result, or none does."""
    flags = torch.arange(rows.length) == rows.cycled([-1, *places], first)[:, None]
    return {source: rows.folded(flags if sign > 0 else ~flags)}


def _truthy_values(source: ProbeOperand, rows: Rows, sign: int, _: SeededRandom) -> ProbeTensors:
    """Return rows whose truth a maximum, a sum or a cast to an integer gets wrong."""
    unit = 2.0**-16 if source.is_float else 2**4
    values = torch.full(rows.size, 0 if sign > 0 else unit, dtype=source.dtype)
    values[:, -1] = -unit
    values[1::2, 0] = unit
    return {source: rows.folded(values)}


def _tied_extremes(
    source: ProbeOperand, rows: Rows, starts: list[int], first: int, sign: int, _: SeededRandom
) -> ProbeTensors:
    """Return rows in which every element from some position on is the extreme."""
    is_extreme = torch.arange(rows.length) >= rows.cycled(starts, first)[:, None]
    return {source: rows.folded(is_extreme if sign > 0 else ~is_extreme)}


def _tied_values(inputs: ProbeInputs, _: SeededRandom) -> ProbeTensors:
    """Round the typical values so that many are equal. A sorted operand stays sorted."""
    side = -16 * inputs.record.extreme_signs[0] if inputs.record.extreme_signs else -16
    return {operand: (operand.typical * 2).round() + side for operand in inputs.operands if operand.is_float}


def _large_logits(source: ProbeOperand, rows: Rows, first: int, random: SeededRandom) -> ProbeTensors:
    """Return rows of large logits, each with its maximum at an edge position."""
    mean, deviation = rows.cycled(ROW_LOGITS, first).T[..., None]
    values = random.normal(rows.size) * deviation + mean
    values[torch.arange(rows.count), rows.cycled(edge_positions(rows.length), first)] = values.amax(1) + 1
    return {source: rows.folded(values)}


def _dominant_logit(source: ProbeOperand, rows: Rows, first: int, random: SeededRandom) -> ProbeTensors:
    """Return rows with one logit so far above the rest that exp overflows if the kernel misses it."""
    values = random.normal(rows.size) - LARGE_LOGIT / 2
    values[torch.arange(rows.count), rows.cycled(edge_positions(rows.length), first)] = LARGE_LOGIT / 2
    return {source: rows.folded(values)}


def _masked_logits(source: ProbeOperand, rows: Rows, random: SeededRandom) -> ProbeTensors:
    """Return rows that keep only their first elements, as under a causal mask."""
    kept = random.below(rows.length, [rows.count, 1])
    return {
        source: rows.folded(random.normal(rows.size).masked_fill(torch.arange(rows.length) > kept, MASKED))
    }


def _infinite_masks(source: ProbeOperand, rows: Rows, sign: int, random: SeededRandom) -> ProbeTensors:
    """Return rows that keep only their last elements or their first, as under left padding or a causal mask."""
    kept = random.below(rows.length, [rows.count, 1])
    kept[0] = 0
    is_masked = torch.arange(rows.length) > kept
    is_masked[::2] = is_masked[::2].flip(1)
    return {source: rows.folded(random.normal(rows.size).masked_fill(is_masked, -sign * math.inf))}


def _masked_searches(source: ProbeOperand, rows: Rows, sign: int, random: SeededRandom) -> ProbeTensors:
    """Return masked rows, of which the first has nothing left, so that it ties with any padding."""
    values = _infinite_masks(source, rows, sign, random)[source]
    is_first = rows.folded((torch.arange(rows.count) == 0)[:, None].expand(rows.size))
    return {source: values.masked_fill(is_first, -sign * math.inf)}


def _far_mean(source: ProbeOperand, rows: Rows, random: SeededRandom) -> ProbeTensors:
    """Return whole numbers close to a large mean.

    Their deviations cancel in pairs, so the mean is exact and a kernel is not blamed for rounding it.
    """
    half = random.pick([-2.0, -1.0, -1.0, 0.0, 0.0, 0.0, 1.0, 1.0, 2.0], [rows.count, rows.length // 2])
    half[:, 0] = 1
    deviations = torch.cat([half, torch.zeros(rows.count, rows.length % 2), -half], 1)
    return {source: rows.folded(deviations + FAR_MEANS[source.spec.dtype])}


def _blank_rows(source: ProbeOperand, rows: Rows, random: SeededRandom) -> ProbeTensors:
    """Return rows of which every other one is zero, so that dividing by its size gives NaN."""
    values = random.normal(rows.size)
    values[::2] = 0
    return {source: rows.folded(values)}


def _offset_rows(source: ProbeOperand, rows: Rows, random: SeededRandom) -> ProbeTensors:
    """Return rows with different means and scales.

    bfloat16 holds each mean exactly, so a kernel is not blamed for rounding it.
    """
    mean, scale = rows.cycled(ROW_OFFSETS).T[..., None]
    values = (random.normal(rows.size) * random.uniform(0.7, 1.1, [rows.count, 1])).double()
    return {source: rows.folded((values - values.mean(1, keepdim=True) + mean) * scale)}


def _sparse_peaks(
    inputs: ProbeInputs, source: ProbeOperand, rows: Rows, random: SeededRandom
) -> ProbeTensors:
    """Return rows with a few large elements, so that losing one shows however long the row is.

    A loss function sums differences, so its second operand is set to zero.
    """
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
    partner = next(
        (operand for operand in inputs.floats if operand is not source and operand.shape == source.shape),
        None,
    )
    return {source: values} if partner is None else {source: values, partner: torch.zeros(source.shape)}


def _tiny_variance(
    inputs: ProbeInputs, source: ProbeOperand, epsilon: float, random: SeededRandom
) -> ProbeTensors:
    """Return values whose variance is about `epsilon`, with any running statistics scaled to match."""
    scale = nearest_power_of_two(max(math.sqrt(abs(epsilon)), _LEAST_DEVIATION))
    powers = inputs.record.statistic_powers
    scaled = {
        operand: operand.typical * scale ** powers[operand.name]
        for operand in inputs.operands
        if operand.name in powers
    }
    return {source: random.normal(source.shape) * scale, **scaled}
