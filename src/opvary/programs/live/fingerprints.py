"""Finding a port's tensor among the reference's, whatever its layout.

A fingerprint is seven numbers that depend neither on the order of some values nor on zeros among them. Each
tensor has one, and so has each of its rows along every axis. Rows find a tensor that is a slice of the
reference's, is joined from several, or is padded.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import permutations
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from opvary.data.tensor import TILE
from opvary.programs.live.graph import Value
from opvary.programs.live.replay import comparable, relative_error

# float32 rounds at 2**-24, and the errors of a few thousand steps in a row stay below this.
EXACT = 2.0**-16
_SAMPLED_ROWS, _PROBED_ROWS = 256, 8
_MIN_ROW, _MAX_RANK = 4, 5
_MAX_SIZE_FOR_ALL_AXES, _MAX_WEIGHT_FOR_ROWS = 2**20, 2**16
_MAX_INDEXED_ROWS = 2**22
_COMPARED_PROBABILITIES = 8
_LOGIT_SIZE = 4  # a probability's relative error is its logit's absolute one
_RANGE, _PEAK, _SUM, _L1, _L2, _SKEW, _L4 = range(7)


class Match(NamedTuple):
    """The reference's tensors that hold a port tensor's values."""

    values: list[Value]
    distance: float  # about the relative error of the worst row
    covered: list[Value]  # those that the port's tensor holds entirely
    is_scattered: bool = False  # no single one of them holds all the rows
    has_other_rows: bool = False  # some rows are not found, and are taken for what became of padding


def _fingerprints(rows: np.ndarray) -> np.ndarray:
    """Return the fingerprint of each row that has one. A row with only one sizeable value is too common."""
    rows = rows.astype(np.float64)
    sizes = np.abs(rows)
    high, low = rows.max(1, initial=0), rows.min(1, initial=0)
    l1, l2 = sizes.sum(1), np.sqrt(np.einsum("ij,ij->i", rows, rows))
    skew = np.einsum("ij,ij->i", rows, sizes) / np.maximum(l2, 1e-300)
    # Causal attention's weights all have the same range and sum, which would leave only L2 to tell them apart.
    squares = np.square(sizes, out=sizes)
    l4 = np.einsum("ij,ij->i", squares, squares) ** 0.25
    prints = np.stack([high - low, high, rows.sum(1), l1, l2, skew, l4], 1)
    return prints[l1 > 1.05 * np.maximum(high, -low)]


def _scales(prints: np.ndarray) -> np.ndarray:
    """Return how much each number changes for a relative change of the values."""
    scales = np.abs(prints)
    scales[:, _PEAK] = prints[:, _RANGE]
    scales[:, _SUM] += prints[:, _L2]
    scales[:, _SKEW] += prints[:, _L2]
    return scales


def _rows(values: np.ndarray, axis: int) -> np.ndarray:
    return np.moveaxis(values, axis, -1).reshape(-1, values.shape[axis])


def _row_axes(shape: Sequence[int]) -> list[int]:
    axes = [axis for axis in reversed(range(len(shape))) if shape[axis] >= _MIN_ROW]
    return axes if math.prod(shape) <= _MAX_SIZE_FOR_ALL_AXES or len(axes) > 2 else axes[:1]


def _sample(rows: np.ndarray, count: int) -> np.ndarray:
    if len(rows) <= count:
        return rows
    return rows[np.sort(np.random.default_rng(0).choice(len(rows), count, replace=False))]


class _SortedPrints:
    """Fingerprints, each with the number of its owner, sorted so that a search reads only near ones."""

    def __init__(self, groups: Sequence[np.ndarray]) -> None:
        prints = np.concatenate([np.empty((0, _L4 + 1)), *groups])
        order = prints[:, _RANGE].argsort()
        self._prints, self._keys = prints[order], prints[order, _RANGE]
        self.owners = np.repeat(np.arange(len(groups)), [len(group) for group in groups])[order]

    def near(self, prints: np.ndarray, tolerance: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the pairs within the tolerance, as positions in `prints`, owners and distances."""
        first = self._keys.searchsorted(prints[:, _RANGE] * (1 - tolerance))
        counts = self._keys.searchsorted(prints[:, _RANGE] * (1 + tolerance), "right") - first
        asked = np.repeat(np.arange(len(prints)), counts)
        found = np.arange(len(asked)) + np.repeat(first - counts.cumsum() + counts, counts)
        scales = _scales(prints)
        keep = np.abs(self._prints[found, _SUM] - prints[asked, _SUM]) <= tolerance * scales[asked, _SUM]
        asked, found = asked[keep], found[keep]
        distances = (np.abs(self._prints[found] - prints[asked]) / scales[asked]).max(1, initial=0)
        keep = distances <= tolerance
        return asked[keep], self.owners[found[keep]], distances[keep]


class ValueIndex:
    """The reference's tensors, by their fingerprints."""

    def __init__(self, values: Sequence[Value]) -> None:
        self._values = values
        self._whole_prints = [_fingerprints(_array(value.load()).reshape(1, -1)) for value in values]
        self._whole = _SortedPrints(self._whole_prints)
        self._row_owners: list[tuple[list[Value], int]] = []  # tensors with the same rows, and how many

    @cached_property
    def _by_row(self) -> _SortedPrints:
        alike: dict[object, list[Value]] = {}
        for value, prints in zip(self._values, self._whole_prints, strict=True):
            if len(prints) and (value.node or value.size <= _MAX_WEIGHT_FOR_ROWS):
                sizes = tuple(size for size in value.shape if size > 1)
                alike.setdefault((value.node, sizes, prints.tobytes()), []).append(value)
        groups, total = [], 0
        for values in alike.values():
            array = _array(values[0].load())
            for axis in _row_axes(array.shape)[: None if total < _MAX_INDEXED_ROWS else 1]:
                groups.append(_fingerprints(_rows(array, axis)))
                self._row_owners.append((values, len(groups[-1])))
                total += len(groups[-1])
        return _SortedPrints(groups)

    def twins(self, tensor: Tensor, tolerance: float = EXACT) -> list[Value]:
        """Return the tensors with the same values, in any order."""
        _, owners, _ = self._whole.near(_fingerprints(_array(tensor).reshape(1, -1)), tolerance)
        return [self._values[owner] for owner in np.sort(owners)]

    def find(self, tensor: Tensor, tolerance: float) -> Match | None:
        """Return the tensors that hold this one's values, but for padding."""
        if twins := self.twins(tensor):
            return Match(twins, 0.0, twins)
        array = _array(tensor)
        matches = (self._find_rows(array, axis, tolerance) for axis in _row_axes(array.shape))
        return next(filter(None, matches), None)

    def _find_rows(self, array: np.ndarray, axis: int, tolerance: float) -> Match | None:
        all_prints = _fingerprints(_rows(array, axis))
        prints = _sample(all_prints, _SAMPLED_ROWS)
        probes = np.concatenate([prints[:1], _sample(prints, _PROBED_ROWS)])
        if not len(self._by_row.near(probes, tolerance)[0]):
            return None
        asked, owners, distances = self._by_row.near(prints, EXACT)
        if len(np.unique(asked)) < len(prints):
            asked, owners, distances = self._by_row.near(prints, tolerance)
        if not len(asked):
            return None
        nearest = np.full(len(prints), np.inf)
        np.minimum.at(nearest, asked, distances)
        is_found = np.isfinite(nearest)

        hits = Counter(owner for owner, _ in set(zip(owners.tolist(), asked.tolist(), strict=True)))
        ranked = sorted(hits, key=lambda owner: (-hits[owner], -self._row_owners[owner][1]))
        weight = 1.0 if len(prints) == len(all_prints) else 1.2 * len(all_prints) / len(prints)
        covered = [
            owner
            for owner in ranked
            if min(hits[owner] * weight, len(all_prints)) >= self._row_owners[owner][1]
        ]
        has_other_rows = False
        if not is_found.all():
            # Rows of padding are all alike, or else fill up a tile around a whole tensor of the reference.
            missing = prints[~is_found]
            are_alike = len(missing) > 1 and np.allclose(missing, missing[0], rtol=1e-4)
            may_be_padded = any(size % TILE == 0 for dim, size in enumerate(array.shape) if dim != axis)
            if not (may_be_padded and (are_alike or ranked[0] in covered)):
                return None
            has_other_rows = not are_alike
        distance, is_scattered = float(nearest[is_found].max()), hits[ranked[0]] < is_found.sum()
        return Match(
            self._owned_by(ranked), distance, self._owned_by(covered), bool(is_scattered), has_other_rows
        )

    def _owned_by(self, owners: Sequence[int]) -> list[Value]:
        return list(dict.fromkeys(value for owner in owners for value in self._row_owners[owner][0]))


def is_chance_match(tensor: Tensor, match: Match, tolerance: float) -> bool:
    """Return whether a few rows of probabilities only resemble the reference's.

    Their fingerprints depend on little but the largest value, so a long decode has many that are alike. The smaller
    values tell them apart, by their ratios.
    """
    if not (tensor.ndim and tensor.is_floating_point()):
        return False
    rows = tensor.reshape(-1, tensor.shape[-1])
    rows = rows[rows.any(1)]
    if not 0 < len(rows) <= _PROBED_ROWS or rows.min() < 0 or (rows.sum(1) - 1).abs().max() > 0.01:
        return False
    positive = (rows > 0).sum(1)
    count = min(int(positive.max()), _COMPARED_PROBABILITIES)
    if positive.sum() - len(rows) < _MIN_ROW - 1:  # too few values are free to differ
        return True
    ours = rows[positive.argmax()].topk(count).values.log()
    for other in (value.load() for value in match.values):
        for axis in (axis for axis, size in enumerate(other.shape) if size >= count):
            theirs = comparable(other).movedim(axis, -1).topk(count).values.log()
            if ((theirs - ours).abs() <= _LOGIT_SIZE * tolerance).all(-1).any():
                return False
    return True


def _array(tensor: Tensor) -> np.ndarray:
    return comparable(tensor).numpy()


def arrangements(tensor: Tensor) -> Iterator[Tensor]:
    """Yield a tensor without its dimensions of size one, in every order of the others."""
    tensor = tensor.squeeze()
    if tensor.ndim > _MAX_RANK:
        yield tensor
    else:
        yield from (tensor.permute(order) for order in permutations(range(tensor.ndim)))


def plain_arrangements(tensor: Tensor) -> Iterator[Tensor]:
    """Yield the arrangements that move at most one dimension, as from NCHW to NHWC."""
    tensor = tensor.squeeze()
    yield tensor
    yield from (tensor.movedim(*move) for move in permutations(range(tensor.ndim), 2))


def aligned(port: Tensor, reference: Tensor) -> tuple[Tensor, Tensor] | None:
    """Return the corresponding elements of two tensors, in the arrangement in which they agree best."""
    port, reference = comparable(port), comparable(reference)
    if port.numel() == reference.numel():
        pairs = [(port, other) for other in arrangements(reference)]
        pairs += [(other, reference) for other in list(arrangements(port))[1:]]
    else:
        pairs = [*_cropped(port.squeeze(), reference), *_nearest_rows(port, reference)]
        if min(port.ndim, reference.ndim) > 1:  # a shard of the columns
            pairs += _nearest_rows(port.flatten(0, -2).T, reference.flatten(0, -2))
    best = min(pairs, key=lambda pair: relative_error(*pair), default=None)
    return best and (best[0].flatten(), best[1].flatten())


def _cropped(port: Tensor, reference: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield the pairs in which the port's tensor is the reference's with padding."""
    for other in arrangements(reference):
        other = other[None] if other.ndim + 1 == port.ndim else other
        if other.ndim == port.ndim and all(
            size == own or (size > own and size % (TILE // 2) == 0)
            for size, own in zip(port.shape, other.shape, strict=True)
        ):
            yield port[tuple(map(slice, other.shape))], other


def _nearest_rows(port: Tensor, reference: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield the pairs in which the tensor with fewer rows is a part of the other."""
    width = port.shape[-1] if port.ndim else 0
    if width < _MIN_ROW or width not in reference.shape or not port.numel() or not reference.numel():
        return
    axis = max(axis for axis, size in enumerate(reference.shape) if size == width)
    ours, theirs = port.reshape(-1, width), reference.movedim(axis, -1).reshape(-1, width)
    fewer, more = sorted((ours, theirs), key=len)
    fewer = fewer[:: len(fewer) // _SAMPLED_ROWS + 1]
    nearest = more[torch.cdist(fewer, more).argmin(1)]
    yield (fewer, nearest) if len(ours) <= len(theirs) else (nearest, fewer)


def aligned_error(port: Tensor, reference: Tensor) -> float:
    """Return the relative error between two tensors in any layout, or infinity if their shapes do not fit."""
    pair = aligned(port, reference)
    return relative_error(*pair) if pair and pair[1].any() else math.inf
