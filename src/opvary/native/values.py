"""Checking a value against one of ttnn's types, which also gives it its one spelling."""

from __future__ import annotations

import difflib
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import combinations
from typing import Any

from opvary.native.signatures import Overload, Slot, Type, fields_of, is_class, table
from opvary.variation import Config, Invalid, TensorSpec, from_number
from opvary.variation.tensor import is_number

INTERLEAVED = {"dram": "DRAM", "l1": "L1"}
CORE_TYPES = ("CoreCoord", "CoreRange", "CoreRangeSet")
_MAX_COORDINATE, _MAX_RANGES = 255, 1024


class OtherType(Invalid):
    """The value is not of this type at all, so another may fit."""


def checked(types: Sequence[Type], value: Any, *, converting: bool = True) -> Any:
    return matched(types, value, converting=converting)[1]


def matched(types: Sequence[Type], value: Any, *, converting: bool = True) -> tuple[Type, Any]:
    """The first type that takes the value as it is, or else converted, as ttnn's bindings choose."""
    for converts in (False, True)[: 1 + converting]:
        for candidate in types:
            try:
                return candidate, _as(candidate, value, converts)
            except OtherType:
                continue
    if isinstance(value, Config):
        fields_of(value.type)
    enums = [table()["enums"][it.name]["members"].split() for it in types if it.name in table()["enums"]]
    hint = _choices(str(value), enums[0]) if enums else ""
    raise OtherType(f"expected {' or '.join(map(str, types))}, not {value!s:.60}{hint}")


def _choices(given: str, members: Collection[str]) -> str:
    close = members if len(members) < 12 else difflib.get_close_matches(given.upper()[:40], members)
    return f"; choose from {', '.join(close)}" if close else ""


def _as(wanted: Type, value: Any, converts: bool) -> Any:
    name = wanted.name
    if name == "list" and isinstance(value, list):
        return [checked(wanted.items, item, converting=converts) for item in value]
    if name == "Tensor" and isinstance(value, TensorSpec):
        return checked_tensor(value)
    if name in ("int", "float", "bool"):
        return _number(name, value, converts)
    if (name == "None" and value is None) or (name == "str" and isinstance(value, str)):
        return value
    if name in table()["enums"] and value in table()["enums"][name]["members"].split():
        return value
    if name == "Shape" and converts and _are_counts(value, 2**32):
        return value
    if name in CORE_TYPES and isinstance(value, list):
        if value and isinstance(value[0], list) != (name == "CoreRangeSet"):
            raise OtherType
        return _cores(name, value)
    if name == "Index":
        return [_index(item) for item in (value if isinstance(value, list) else [value])]
    if name == "MemoryConfig" and value in tuple(INTERLEAVED):
        return value
    if isinstance(value, Config) and is_class(value.type) and value.type == name.removeprefix("Eltwise"):
        config = checked_config(value)
        if name == "UnaryWithParam" and "params" in config:  # only the elementwise kind holds integers
            return config.changed(params=[_number("float", it, converts=True) for it in config["params"]])
        return config
    raise OtherType


def _number(name: str, value: Any, converts: bool) -> Any:
    if type(value) is int and not -(2**63) <= value < 2**64:
        raise Invalid("an integer does not fit in 64 bits")
    if type(value).__name__ == name or (name == "float" and isinstance(value, str) and is_number(value)):
        return value
    if converts and name == "float" and isinstance(value, int):
        return from_number(float(value))
    if converts and name != "float" and isinstance(value, int) and value in (0, 1):
        return bool(value) if name == "bool" else int(value)
    raise OtherType


def _are_counts(value: Any, limit: int) -> bool:
    return isinstance(value, list) and all(type(it) is int and 0 <= it < limit for it in value)


def _index(value: Any) -> Any:
    return value if value == "..." else checked((Type("int"), Type("slice")), value)


def _cores(name: str, value: list[Any]) -> list[Any]:
    if name == "CoreRangeSet":
        if len(value) > _MAX_RANGES:
            raise Invalid(f"more than {_MAX_RANGES} ranges of cores")
        for first, second in combinations([_cores("CoreRange", item) for item in value], 2):
            if all(first[axis] <= second[axis + 2] and second[axis] <= first[axis + 2] for axis in (0, 1)):
                raise Invalid(f"the ranges of cores {first} and {second} overlap")
        return value
    form = "[x, y]" if name == "CoreCoord" else "[first x, first y, last x, last y]"
    if not _are_counts(value, _MAX_COORDINATE + 1) or len(value) != form.count(",") + 1:
        raise Invalid(f"a {name} is {form}, not {value!s:.60}")
    if name == "CoreRange" and (value[0] > value[2] or value[1] > value[3]):
        raise Invalid(f"the range of cores {value} ends before it starts")
    return value


def checked_slots(slots: Overload, given: dict[str, Any], noun: str, *, converting: bool) -> dict[str, Any]:
    """In the order of `slots`, without devices and without what is at its default."""
    values = {}
    for name, slot in slots.items():
        if slot.is_device or (name not in given and not slot.is_required):
            continue
        if name not in given:
            raise Invalid(f"{noun} {name!r} is missing")
        try:
            value = (
                given[name]
                if _is_default(slot, given[name])
                else checked(slot.types, given[name], converting=converting)
            )
        except Invalid as error:
            raise Invalid(f"{noun} {name!r}: {error}") from None
        if not _is_default(slot, value):
            values[name] = value
    return values


def _is_default(slot: Slot, value: Any) -> bool:
    return not slot.is_required and value == slot.default


def checked_config(config: Config) -> Any:
    fields = fields_of(config.type)
    try:
        for name in config.keys() - fields.keys():
            raise Invalid(f"unknown field {name!r:.60}; the fields are {', '.join(fields)}")
        values = checked_slots(fields, dict(config), "field", converting=True)
        for name, value in values.items():
            if type(value) is int and config.type != "slice" and not 0 <= value < 2**32:
                raise Invalid(f"field {name!r} cannot be {value}")
        if config.type == "MemoryConfig":
            return _memory(values)
        if config.type == "Tile" and not _is_tile(values["tile_shape"]):
            raise Invalid(f"no tile has the shape {values['tile_shape']}")
        if len(values.get("params", ())) > 2:
            raise Invalid("it takes at most two params")
    except Invalid as error:
        raise Invalid(f"{config.type}: {error}") from None
    return Config(config.type, **values)


def _is_tile(shape: Sequence[int]) -> bool:
    return len(shape) == 2 and shape[0] in (1, 2, 4, 8, 16, 32) and shape[1] in (16, 32)


def _memory(values: dict[str, Any]) -> Any:
    layout, shape = values["memory_layout"], values.get("shard_shape")
    if layout == "INTERLEAVED" and len(values) == 2 and values["buffer_type"] in INTERLEAVED.values():
        return values["buffer_type"].lower()
    if (shape is None) != ("grid" not in values) or (layout == "ND_SHARDED" and shape is None):
        raise Invalid("shards need both a grid and a shard_shape")
    if shape is not None:
        if not _are_counts(shape, 2**32) or 0 in shape or not (len(shape) == 2 or layout == "ND_SHARDED"):
            raise Invalid(f"the shard_shape cannot be {shape!s:.60}")
        if not values["grid"]:
            raise Invalid("the grid holds no core")
    return Config("MemoryConfig", **values)


def checked_tensor(tensor: TensorSpec) -> TensorSpec:
    if tensor.tile is not None and not _is_tile(tensor.tile):
        raise Invalid(f"no tile has the shape {list(tensor.tile)}")
    if not isinstance(tensor.memory, Config):
        return tensor
    memory = checked((Type("MemoryConfig"),), tensor.memory)
    if isinstance(memory, Config) and memory["memory_layout"] != "INTERLEAVED" and "grid" not in memory:
        raise Invalid("a sharded tensor's memory needs a grid and a shard_shape")
    return replace(tensor, memory=memory)
