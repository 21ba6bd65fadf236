"""Choosing the earlier calls that a captured ttnn call is replayed after.

Calls of one op may share a cached program, and a capture on the mock device cannot see which do. So a call is
replayed after the earlier calls of its op that are most like it, within a limit on their cost.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice, zip_longest
from typing import Any

from opvary.capture.thinning import count_elements
from opvary.data.tensor import TILE, Config, TensorSpec
from opvary.data.variation import EarlierCall, Variation, by_operand_name, named_tensors

_MAX_CALLS = 8
_CHEAP_ELEMENTS = 2**17  # a prelude of up to this size may hold any call of the op
_MAX_SIZE_RATIO = 2  # of a larger prelude to its own call
# Of a long history, only the two ends are considered: the calls that built programs, and those that last ran.
_CONSIDERED_AT_EACH_END = 16


class CallHistory:
    """The ids of the distinct calls that one process has made on its open device, in order of first use."""

    def __init__(self, program_cache: int) -> None:
        self.program_cache = program_cache
        self._ids: dict[str, dict[str, None]] = defaultdict(dict)  # by op

    def __contains__(self, variation: Variation) -> bool:
        return variation.id in self._ids[variation.op]

    def add(self, variation: Variation) -> None:
        self._ids[variation.op][variation.id] = None

    def candidates_for(self, variation: Variation) -> list[str]:
        """Return the calls of the same op that are considered for its prelude."""
        ids = self._ids[variation.op]
        latest = list(islice(reversed(ids), _CONSIDERED_AT_EACH_END))
        return list(dict.fromkeys([*islice(ids, _CONSIDERED_AT_EACH_END), *reversed(latest)]))


def prelude_for(variation: Variation, history: Sequence[Variation]) -> tuple[EarlierCall, ...]:
    """Return the calls of `history` that may share a cached program with this call, in their original order.

    `history` has the distinct earlier calls of the same op on the same device, in order of first use.
    """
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
    return tuple(replace(variation.earlier_call(history[index]), observed=True) for index in sorted(chosen))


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
