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

_USUAL_COUNT, _SHARE_OF_WORK = 3, 0.99
_TRAITS_PER_DOUBLING = 3  # how many new traits make up for twice the cost
_SIZE_ARGUMENTS = ("size", "shape", "output_size", "input_sizes", "normalized_shape", "bias_sizes")


def sample(variations: Sequence[Variation], count: int) -> list[Variation]:
    """Up to `count` of each op, cheap, and unlike each other in rank, alignment, dtype and arguments."""
    by_op: dict[str, list[Variation]] = defaultdict(list)
    for variation in variations:
        by_op[variation.op].append(variation)
    chosen = {variation.id for group in by_op.values() for variation in _varied(group, count)}
    return [variation for variation in variations if variation.id in chosen]


def sample_by_work(variations: Sequence[Variation], count: int | None, limit: float) -> list[Variation]:
    """In each phase, each op's heaviest variation and then unlike ones, `count` in all.

    Without a `count` there are three, and also the products that do nearly all of the multiply-adds.
    One that is chosen for its weight must fit into what is left of `limit`, a sum of costs for each phase.
    """
    chosen: set[str] = set()
    for phase in by_phase(variations).values():
        complete, left = [it for it in phase if not it.incomplete], limit
        undone = sum(it.calls * multiply_adds(it) for it in complete)
        enough = undone * (1 - _SHARE_OF_WORK)
        taken: dict[str, list[str]] = defaultdict(list)
        for it in sorted(
            complete, key=lambda it: (-it.calls * multiply_adds(it), -it.calls * cost(it), it.id)
        ):
            work = it.calls * multiply_adds(it)
            is_wanted = work and (len(taken[it.op]) < count if count else undone > enough)
            if (is_wanted or not taken[it.op]) and cost(it) <= left:
                taken[it.op].append(it.id)
                undone, left = undone - work, left - cost(it)
        for op, group in group_by(phase, lambda it: it.op).items():
            rest = [it for it in group if it.id not in taken[op]]
            chosen.update(
                taken[op], (it.id for it in _varied(rest, (count or _USUAL_COUNT) - len(taken[op])))
            )
    return [variation for variation in variations if variation.id in chosen]


def _varied(group: list[Variation], count: int) -> Iterator[Variation]:
    complete = [variation for variation in group if not variation.incomplete] or group
    left = [(it, set(_traits(it.args)), _penalty(it)) for it in sorted(complete, key=lambda it: it.id)]
    seen: set[Any] = set()
    for _ in range(min(count, len(left))):
        best = max(range(len(left)), key=lambda at: min(len(left[at][1] - seen), 4) - left[at][2])
        variation, traits, _ = left.pop(best)
        seen |= traits
        yield variation


def _penalty(variation: Variation) -> float:
    """Cost, and being so small that little could go wrong."""
    sizes = [value.numel for value in variation.args.values() if isinstance(value, TensorSpec)]
    return _TRAITS_PER_DOUBLING * math.log2(cost(variation)) + (2 if max(sizes, default=32) < 32 else 0)


def _traits(args: dict[str, Any]) -> Iterator[Any]:
    for name, value in args.items():
        for item in value if isinstance(value, list) else [value]:
            if isinstance(item, TensorSpec):
                yield from (
                    (name, "rank", len(item.shape)),
                    (name, item.dtype),
                    (name, "strided", bool(item.stride)),
                )
                yield name, tuple("one" if size == 1 else size % 32 == 0 for size in item.shape[-2:])
                yield name, item.layout, _kind_of(item.memory)
                if name == "weight":
                    yield name, item.shape[2:]
        items = value if isinstance(value, list) else [value]
        if name in _SIZE_ARGUMENTS or any(isinstance(item, TensorSpec) for item in items):
            yield name, len(items)
        else:  # large numbers are all alike
            yield (
                name,
                tuple(
                    max(-8, min(item, 8)) if isinstance(item, int | float) else _kind_of(item)
                    for item in items
                ),
            )


def _kind_of(value: Any) -> str:
    """Configs that differ only in their sizes are alike."""
    if not isinstance(value, Config):
        return str(value)
    return " ".join(
        [value.type, *(_kind_of(it) for it in value.values() if isinstance(it, str | bool | Config))]
    )


def shard(variations: Sequence[Variation], index: int, total: int) -> list[Variation]:
    """Part `index` (from 1) of `total` parts of nearly equal cost. Every machine computes the same parts."""
    loads = [(0, part) for part in range(1, total + 1)]
    own = set()
    for negative_cost, name in sorted((-cost(variation), variation.id) for variation in variations):
        load, part = heapq.heappop(loads)
        heapq.heappush(loads, (load - negative_cost, part))
        if part == index:
            own.add(name)
    return [variation for variation in variations if variation.id in own]
