"""Choosing a part of the variations: a varied sample of each op, or one shard."""

from __future__ import annotations

import heapq
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from opvary.data.tensor import Config, TensorSpec
from opvary.data.variation import Variation, by_phase
from opvary.groups import group_by
from opvary.ops.cost import cost, multiply_adds

_DEFAULT_COUNT, _SHARE_OF_WORK = 3, 0.99
_TRAITS_PER_DOUBLING = 3  # how many new traits make up for twice the cost
_SIZE_ARGUMENTS = ("size", "shape", "output_size", "input_sizes", "normalized_shape", "bias_sizes")


def sample(variations: Sequence[Variation], count: int) -> list[Variation]:
    """Return up to `count` cheap variations of each op, which differ in rank, alignment, dtype and arguments."""
    by_op: dict[str, list[Variation]] = defaultdict(list)
    for variation in variations:
        by_op[variation.op].append(variation)
    chosen = {variation.id for group in by_op.values() for variation in _pick_varied(group, count)}
    return [variation for variation in variations if variation.id in chosen]


def sample_by_work(variations: Sequence[Variation], count: int | None, limit: float) -> list[Variation]:
    """Return `count` variations of each op in each phase: the most expensive first, then varied ones.

    Without a `count`, return three of each op, and also the matmuls and convolutions that do nearly all of
    the multiply-adds. `limit` caps the total cost, in each phase, of the variations that are chosen for their
    work.
    """
    chosen: set[str] = set()
    for phase in by_phase(variations).values():
        complete, cost_left = [variation for variation in phase if not variation.incomplete], limit
        uncovered_work = sum(map(_total_work, complete))
        allowed_uncovered = uncovered_work * (1 - _SHARE_OF_WORK)
        taken: dict[str, list[str]] = defaultdict(list)
        for variation in sorted(complete, key=_most_work_first):
            work, ids = _total_work(variation), taken[variation.op]
            needs_more = len(ids) < count if count else uncovered_work > allowed_uncovered
            if ((work and needs_more) or not ids) and cost(variation) <= cost_left:
                ids.append(variation.id)
                uncovered_work -= work
                cost_left -= cost(variation)
        for op, group in group_by(phase, lambda variation: variation.op).items():
            rest = [variation for variation in group if variation.id not in taken[op]]
            varied = _pick_varied(rest, (count or _DEFAULT_COUNT) - len(taken[op]))
            chosen.update(taken[op], (variation.id for variation in varied))
    return [variation for variation in variations if variation.id in chosen]


def _total_work(variation: Variation) -> int:
    return variation.calls * multiply_adds(variation)


def _most_work_first(variation: Variation) -> tuple[int, int, str]:
    return -_total_work(variation), -variation.calls * cost(variation), variation.id


def _pick_varied(group: list[Variation], count: int) -> Iterator[Variation]:
    """Yield up to `count` variations, each time the one that adds the most new traits for its cost."""
    complete = [variation for variation in group if not variation.incomplete] or group
    candidates = [
        (candidate, set(_traits(candidate.args)), _penalty(candidate))
        for candidate in sorted(complete, key=lambda candidate: candidate.id)
    ]
    seen: set[Any] = set()
    for _ in range(min(count, len(candidates))):
        best = max(
            range(len(candidates)),
            key=lambda index: min(len(candidates[index][1] - seen), 4) - candidates[index][2],
        )
        variation, traits, _ = candidates.pop(best)
        seen |= traits
        yield variation


def _penalty(variation: Variation) -> float:
    """Return a score against a variation that is expensive, or so small that little could go wrong."""
    sizes = [value.numel for value in variation.args.values() if isinstance(value, TensorSpec)]
    return _TRAITS_PER_DOUBLING * math.log2(cost(variation)) + (2 if max(sizes, default=32) < 32 else 0)


def _traits(args: dict[str, Any]) -> Iterator[Any]:
    """Yield the features of a call's arguments in which a sample should vary."""
    for name, value in args.items():
        for item in value if isinstance(value, list) else [value]:
            if isinstance(item, TensorSpec):
                yield from (
                    (name, "rank", len(item.shape)),
                    (name, item.dtype),
                    (name, "strided", bool(item.stride)),
                )
                yield name, tuple("one" if size == 1 else size % 32 == 0 for size in item.shape[-2:])
                yield name, item.layout, _without_sizes(item.memory)
                if name == "weight":
                    yield name, item.shape[2:]
        items = value if isinstance(value, list) else [value]
        if name in _SIZE_ARGUMENTS or any(isinstance(item, TensorSpec) for item in items):
            yield name, len(items)
        else:  # large numbers are all alike
            yield (
                name,
                tuple(
                    max(-8, min(item, 8)) if isinstance(item, int | float) else _without_sizes(item)
                    for item in items
                ),
            )


def _without_sizes(value: Any) -> str:
    """Describe a value so that configs that differ only in their sizes compare equal."""
    if not isinstance(value, Config):
        return str(value)
    return " ".join(
        [
            value.type,
            *(_without_sizes(field) for field in value.values() if isinstance(field, str | bool | Config)),
        ]
    )


def shard(variations: Sequence[Variation], index: int, total: int) -> list[Variation]:
    """Return part `index` (from 1) of `total` parts of nearly equal cost, the same on every machine."""
    loads = [(0, part) for part in range(1, total + 1)]
    own = set()
    for negative_cost, name in sorted((-cost(variation), variation.id) for variation in variations):
        load, part = heapq.heappop(loads)
        heapq.heappush(loads, (load - negative_cost, part))
        if part == index:
            own.add(name)
    return [variation for variation in variations if variation.id in own]
