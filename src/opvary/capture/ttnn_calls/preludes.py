"""Choosing the earlier calls that a captured ttnn call is replayed after.

Calls of one op may share a cached program, and a capture on the mock device cannot see which do. So a call is
replayed after the earlier calls of its op that are most like it, within a limit on their cost.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

from opvary.capture.thinning import count_elements
from opvary.data.tensor import TILE, Config, TensorSpec
from opvary.data.variation import EarlierCall, Variation, by_operand_name, named_tensors

_MAX_CALLS = 8
_CHEAP_ELEMENTS = 2**17  # a prelude of up to this size may hold any call of the op
_MAX_SIZE_RATIO = 2  # of a larger prelude to its own call
# Of a long history, only the two ends are considered: the calls that built programs, and those that last ran.
_CONSIDERED_AT_EACH_END = 16


def prelude_for(variation: Variation, history: Sequence[Variation]) -> tuple[EarlierCall, ...]:
    """Return the calls of `history` that may share a cached program with this call, in their original order.

    `history` has the distinct earlier calls of the same op on the same device, in order of first use.
    """
    if len(history) > 2 * _CONSIDERED_AT_EACH_END:
        history = [*history[:_CONSIDERED_AT_EACH_END], *history[-_CONSIDERED_AT_EACH_END:]]
    is_close = [_has_like_sizes(earlier, variation) for earlier in history]
    ranked = sorted(
        range(len(history)),
        key=lambda index: (not is_close[index], _count_differences(history[index], variation)),
    )
    close_limit = max(_CHEAP_ELEMENTS, _MAX_SIZE_RATIO * count_elements(variation))
    chosen: list[int] = []
    elements = 0
    for index in ranked:
        size = count_elements(history[index])
        if len(chosen) < _MAX_CALLS and elements + size <= (
            close_limit if is_close[index] else _CHEAP_ELEMENTS
        ):
            chosen.append(index)
            elements += size
    return tuple(_as_earlier_call(history[index], variation) for index in sorted(chosen))


def _count_differences(earlier: Variation, later: Variation) -> int:
    first, second = by_operand_name(earlier.args), by_operand_name(later.args)
    return sum(first.get(name) != second.get(name) for name in first.keys() | second.keys())


def _has_like_sizes(earlier: Variation, later: Variation) -> bool:
    """Return whether two calls have the same broadcast shape, or tensors of the same tiles or shards."""
    first, second = named_tensors(earlier.args), named_tensors(later.args)
    if _largest_sizes(first) == _largest_sizes(second):
        return True
    return all(_size_key(first[name]) == _size_key(second[name]) for name in first.keys() & second.keys())


def _largest_sizes(tensors: dict[str, TensorSpec]) -> list[int]:
    """Return the largest size in each dimension, counted from the last."""
    shapes = [tensor.shape[::-1] for tensor in tensors.values()]
    return [max(sizes) for sizes in zip_longest(*shapes, fillvalue=1)]


def _size_key(tensor: TensorSpec) -> Any:
    """Return a sharded tensor's memory config, and any other tensor's number of tiles."""
    if isinstance(tensor.memory, Config):
        return tensor.memory
    return math.prod(tensor.shape[:-2]) * math.prod(math.ceil(size / TILE) for size in tensor.shape[-2:])


def _as_earlier_call(earlier: Variation, later: Variation) -> EarlierCall:
    """Return the earlier call as the arguments that differ, or in full if it lacks some of the later call's."""
    if earlier.schema != later.schema or not earlier.args.keys() >= later.args.keys():
        return EarlierCall(earlier.args, earlier.op, schema=earlier.schema, observed=True)
    changes = {
        name: value
        for name, value in earlier.args.items()
        if name not in later.args or value != later.args[name]
    }
    return EarlierCall(changes, observed=True)
