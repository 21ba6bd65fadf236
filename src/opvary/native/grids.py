"""How much of a chip a call needs."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from opvary.native.signatures import Overload, Type, fields_of
from opvary.native.values import matched
from opvary.variation import Config, TensorSpec

DRAM_BANKS = {"blackhole": 8, "wormhole": 12}


@dataclass(frozen=True)
class Extent:
    """How many columns and rows a grid reaches. In DRAM, a column is a bank."""

    x: int
    y: int
    is_dram: bool = False


def extents(slots: Overload, given: Mapping[str, Any]) -> Iterator[Extent]:
    """Of every grid among a call's arguments, or a config's fields."""
    for name, value in given.items():
        if isinstance(value, TensorSpec | Config | list):
            yield from _extents(slots[name].types, value, is_dram=given.get("buffer_type") == "DRAM")


def _extents(types: Sequence[Type], value: Any, *, is_dram: bool) -> Iterator[Extent]:
    value = value.memory if isinstance(value, TensorSpec) else value
    if isinstance(value, Config) and value.type == "CoreGrid":
        yield Extent(value["x"], value["y"])
    elif isinstance(value, Config):
        yield from extents(fields_of(value.type), value)
    elif isinstance(value, list) and value:
        kind = matched(types, value)[0]
        if kind.name == "CoreCoord":
            yield Extent(*value)
        elif kind.name == "CoreRangeSet":
            yield Extent(max(it[2] for it in value) + 1, max(it[3] for it in value) + 1, is_dram)
        elif kind.items:
            for item in value:
                yield from _extents(kind.items, item, is_dram=is_dram)
