"""The arguments of a ttnn call: their types, their names, the overload that takes them, and the cores that they need."""

from __future__ import annotations

import difflib
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any

from opvary.data.tensor import (
    BLOCK_FLOATS,
    Config,
    InvalidVariation,
    TensorSpec,
    from_number,
    is_number,
    to_number,
)
from opvary.data.variation import Variation
from opvary.ttnn_api.signatures import (
    Overload,
    ParameterType,
    TtnnParameter,
    fields_of,
    is_class,
    overloads_of,
    table,
)

INTERLEAVED = {"dram": "DRAM", "l1": "L1"}
CORE_TYPES = ("CoreCoord", "CoreRange", "CoreRangeSet")
_MAX_COORDINATE, _MAX_RANGES = 255, 1024


class OtherType(InvalidVariation):
    """The value is not of this type at all, so another may fit."""


def checked(types: Sequence[ParameterType], value: Any, *, converting: bool = True) -> Any:
    return matched(types, value, converting=converting)[1]


def matched(
    types: Sequence[ParameterType], value: Any, *, converting: bool = True
) -> tuple[ParameterType, Any]:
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


def _as(wanted: ParameterType, value: Any, converts: bool) -> Any:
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
        raise InvalidVariation("an integer does not fit in 64 bits")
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
    return value if value == "..." else checked((ParameterType("int"), ParameterType("slice")), value)


def _cores(name: str, value: list[Any]) -> list[Any]:
    if name == "CoreRangeSet":
        if len(value) > _MAX_RANGES:
            raise InvalidVariation(f"more than {_MAX_RANGES} ranges of cores")
        for first, second in combinations([_cores("CoreRange", item) for item in value], 2):
            if all(first[axis] <= second[axis + 2] and second[axis] <= first[axis + 2] for axis in (0, 1)):
                raise InvalidVariation(f"the ranges of cores {first} and {second} overlap")
        return value
    form = "[x, y]" if name == "CoreCoord" else "[first x, first y, last x, last y]"
    if not _are_counts(value, _MAX_COORDINATE + 1) or len(value) != form.count(",") + 1:
        raise InvalidVariation(f"a {name} is {form}, not {value!s:.60}")
    if name == "CoreRange" and (value[0] > value[2] or value[1] > value[3]):
        raise InvalidVariation(f"the range of cores {value} ends before it starts")
    return value


def checked_slots(slots: Overload, given: dict[str, Any], noun: str, *, converting: bool) -> dict[str, Any]:
    """In the order of `slots`, without devices and without what is at its default."""
    values = {}
    for name, slot in slots.items():
        if slot.is_device or (name not in given and not slot.is_required):
            continue
        if name not in given:
            raise InvalidVariation(f"{noun} {name!r} is missing")
        try:
            value = (
                given[name]
                if _is_default(slot, given[name])
                else checked(slot.types, given[name], converting=converting)
            )
        except InvalidVariation as error:
            raise InvalidVariation(f"{noun} {name!r}: {error}") from None
        if not _is_default(slot, value):
            values[name] = value
    return values


def _is_default(slot: TtnnParameter, value: Any) -> bool:
    return not slot.is_required and value == slot.default


def checked_config(config: Config) -> Any:
    fields = fields_of(config.type)
    try:
        for name in config.keys() - fields.keys():
            raise InvalidVariation(f"unknown field {name!r:.60}; the fields are {', '.join(fields)}")
        values = checked_slots(fields, dict(config), "field", converting=True)
        for name, value in values.items():
            if type(value) is int and config.type != "slice" and not 0 <= value < 2**32:
                raise InvalidVariation(f"field {name!r} cannot be {value}")
        if config.type == "MemoryConfig":
            return _memory(values)
        if config.type == "Tile" and not _is_tile(values["tile_shape"]):
            raise InvalidVariation(f"no tile has the shape {values['tile_shape']}")
        if len(values.get("params", ())) > 2:
            raise InvalidVariation("it takes at most two params")
    except InvalidVariation as error:
        raise InvalidVariation(f"{config.type}: {error}") from None
    return Config(config.type, **values)


def _is_tile(shape: Sequence[int]) -> bool:
    return len(shape) == 2 and shape[0] in (1, 2, 4, 8, 16, 32) and shape[1] in (16, 32)


def _memory(values: dict[str, Any]) -> Any:
    layout, shape = values["memory_layout"], values.get("shard_shape")
    if layout == "INTERLEAVED" and len(values) == 2 and values["buffer_type"] in INTERLEAVED.values():
        return values["buffer_type"].lower()
    if (shape is None) != ("grid" not in values) or (layout == "ND_SHARDED" and shape is None):
        raise InvalidVariation("shards need both a grid and a shard_shape")
    if shape is not None:
        if not _are_counts(shape, 2**32) or 0 in shape or not (len(shape) == 2 or layout == "ND_SHARDED"):
            raise InvalidVariation(f"the shard_shape cannot be {shape!s:.60}")
        if not values["grid"]:
            raise InvalidVariation("the grid holds no core")
    return Config("MemoryConfig", **values)


def checked_tensor(tensor: TensorSpec) -> TensorSpec:
    if tensor.tile is not None and not _is_tile(tensor.tile):
        raise InvalidVariation(f"no tile has the shape {list(tensor.tile)}")
    if not isinstance(tensor.memory, Config):
        return tensor
    memory = checked((ParameterType("MemoryConfig"),), tensor.memory)
    if isinstance(memory, Config) and memory["memory_layout"] != "INTERLEAVED" and "grid" not in memory:
        raise InvalidVariation("a sharded tensor's memory needs a grid and a shard_shape")
    return replace(tensor, memory=memory)


# ttnn's wrappers take these for every operation. They choose a command queue, and change no result.
_QUEUES = ("queue_id", "cq_id")
_DTYPES = (*BLOCK_FLOATS, "bfloat16", "float32", "int32", "uint32", "uint16", "uint8")


def canonical_arguments(
    op: str, positional: Sequence[Any], keywords: Mapping[str, Any], declared: str | None = None
) -> dict[str, Any]:
    """A call's canonical arguments. Values are as in a variation; a device may be anything. Raises `InvalidVariation`."""
    return resolve(op, positional, keywords, declared)[1]


def overload_for(op: str, args: Mapping[str, Any], declared: str | None = None) -> Overload:
    return resolve(op, (), args, declared)[0]


def positional_names(overload: Overload) -> list[str]:
    """Return the names of the parameters that can be given by position, in order."""
    return [name for name, slot in overload.items() if not slot.keyword_only]


def resolve(
    op: str, positional: Sequence[Any], keywords: Mapping[str, Any], declared: str | None = None
) -> tuple[Overload, dict[str, Any]]:
    """Return the overload that takes the call, and the call's canonical arguments. Raises `InvalidVariation`."""
    overloads = overloads_of(table()["aliases"].get(op, op), declared)
    keywords = {name: value for name, value in keywords.items() if name not in _QUEUES}
    names = dict.fromkeys(name for overload in overloads for name in overload)
    for name in keywords.keys() - names:
        raise InvalidVariation(f"unknown argument {name!r:.60}; {op} takes {', '.join(names)}")
    refusals = []
    for converting in (False, True):
        for overload in overloads:
            places = positional_names(overload)[: len(positional)]
            if len(places) < len(positional) or not keywords.keys() <= overload.keys() - set(places):
                continue
            given = dict(zip(places, positional, strict=True)) | keywords
            try:
                return overload, _with_tensors_checked(
                    checked_slots(overload, given, "argument", converting=converting)
                )
            except InvalidVariation as error:
                refusals.append(str(error))
    if not refusals:
        raise InvalidVariation(
            f"no form of {op} takes {len(positional)} positional arguments and {', '.join(keywords)}"
        )
    # An overload that is merely of another type says less than one that found a value damaged.
    raise InvalidVariation(
        min(reversed(refusals), key=lambda text: "': expected " in text or text.endswith("missing"))
    )


def _with_tensors_checked(args: dict[str, Any]) -> dict[str, Any]:
    def checked(name: str, value: Any) -> Any:
        if isinstance(value, list):
            return [checked(name, item) for item in value]
        if not isinstance(value, TensorSpec):
            return value
        if value.dtype not in _DTYPES:
            raise InvalidVariation(
                f"argument {name!r}: ttnn has no dtype {value.dtype}; choose from {', '.join(_DTYPES)}"
            )
        if value.stride is not None:
            raise InvalidVariation(f"argument {name!r}: a ttnn tensor has no strides")
        if value.same_as is not None and not isinstance(args.get(value.same_as), TensorSpec):
            raise InvalidVariation(
                f"argument {name!r}: same_as names {value.same_as!r:.60}, which is no tensor here"
            )
        twin = args.get(value.same_as or "")
        is_twin = value.same_as != name and twin and not twin.same_as and _form(twin) == _form(value)
        return replace(value, layout=value.layout or "tile", same_as=value.same_as if is_twin else None)

    return {name: checked(name, value) for name, value in args.items()}


def _form(tensor: TensorSpec) -> tuple[Any, ...]:
    return tensor.shape, tensor.dtype, tensor.layout or "tile", tensor.memory


def canonical_call(variation: Variation) -> Variation:
    op = table()["aliases"].get(variation.op, variation.op)
    args, before = canonical_arguments(op, (), variation.args, variation.schema), variation.before
    if before is not None:
        earlier = canonical_arguments(op, (), args | before, variation.schema)
        defaults = overload_for(op, earlier, variation.schema)
        earlier |= {name: defaults[name].default for name in args if name not in earlier}
        before = {name: value for name, value in earlier.items() if name not in args or value != args[name]}
    return replace(variation, op=op, args=args, before=before)


def with_defaults(value: Any) -> Any:
    """With every field of each config, and with infinities and NaN as floats."""
    if isinstance(value, list):
        return [with_defaults(item) for item in value]
    if isinstance(value, Config):
        fields = fields_of(value.type)
        return Config(
            value.type, **{name: with_defaults(value.get(name, it.default)) for name, it in fields.items()}
        )
    return to_number(value) if is_number(value) else value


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


def _extents(types: Sequence[ParameterType], value: Any, *, is_dram: bool) -> Iterator[Extent]:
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
