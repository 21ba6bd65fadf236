"""From plain data to ttnn's objects, or to the Python source that makes them.

Every name that is looked up in ttnn comes from the table of signatures, never from a variation.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any

from opvary.native.arguments import filled, overload_for
from opvary.native.signatures import INDEXING, Type, fields_of, table
from opvary.native.values import INTERLEAVED, matched
from opvary.variation import Config, TensorSpec, tensors_in


def rebuild(ttnn: Any, types: Sequence[Type] | str, value: Any) -> Any:
    """A value that holds no tensor, as one of these types or as the type of this name."""
    wanted, value = matched((Type(types),) if isinstance(types, str) else types, value)
    name = wanted.name
    if name == "list":
        return [rebuild(ttnn, wanted.items, item) for item in value]
    if name == "DataType":
        return getattr(ttnn, value)
    if name == "Layout":
        return getattr(ttnn, f"{value.upper()}_LAYOUT")
    if name in table()["enums"]:
        return find(ttnn, f"{table()['enums'][name]['path']}.{value}")
    if name == "Shape":
        return ttnn.Shape(value)
    if name == "CoreCoord":
        return ttnn.CoreCoord(*value)
    if name == "CoreRange":
        return ttnn.CoreRange(ttnn.CoreCoord(*value[:2]), ttnn.CoreCoord(*value[2:]))
    if name == "CoreRangeSet":
        return ttnn.CoreRangeSet([rebuild(ttnn, "CoreRange", item) for item in value])
    if name == "Index":
        return tuple(... if it == "..." else rebuild(ttnn, (Type("int"), Type("slice")), it) for it in value)
    if name == "MemoryConfig" and isinstance(value, str):
        return getattr(ttnn, f"{INTERLEAVED[value]}_MEMORY_CONFIG")
    if isinstance(value, Config):
        return _config(ttnn, value)
    return filled(value) if name == "float" else value


def find(ttnn: Any, path: str) -> Any:
    return reduce(getattr, path.split("."), ttnn)


def _config(ttnn: Any, config: Config) -> Any:
    slots = fields_of(config.type)
    fields = {name: rebuild(ttnn, slots[name].types, value) for name, value in config.items()}
    if config.type == "slice":
        return slice(*(fields.get(name) for name in slots))
    if config.type == "MemoryConfig":
        return _memory(ttnn, config, fields)
    if config.type == "UnaryWithParam":
        parts = (fields["op_type"], *fields.get("params", ()))
        return parts if list(map(type, parts[1:])) == [int] else ttnn.UnaryWithParam(*parts)
    if config.type == "Tile":
        return ttnn.Tile(**fields)
    return find(ttnn, table()["classes"][config.type]["path"])(**fields)


def _memory(ttnn: Any, config: Config, fields: dict[str, Any]) -> Any:
    if "grid" not in fields:
        return ttnn.MemoryConfig(fields["memory_layout"], fields["buffer_type"])
    grid, shape = fields["grid"], fields["shard_shape"]
    orientation = fields.get("orientation", ttnn.ShardOrientation.ROW_MAJOR)
    if config["memory_layout"] != "ND_SHARDED":
        spec = ttnn.ShardSpec(grid, shape, orientation)
        return ttnn.MemoryConfig(fields["memory_layout"], fields["buffer_type"], spec)
    distribution = fields.get("distribution", ttnn.ShardDistributionStrategy.ROUND_ROBIN_1D)
    spec = ttnn.NdShardSpec(ttnn.Shape(shape), grid, orientation, distribution)
    return ttnn.MemoryConfig(fields["buffer_type"], spec)


def arguments(
    ttnn: Any, op: str, args: Mapping[str, Any], tensors: Mapping[str, Any], device: Any, declared: str | None
) -> tuple[list[Any], dict[str, Any]]:
    """Positional arguments and keywords. `tensors` stand for the arguments that hold any."""
    positional: list[Any] = []
    keywords: dict[str, Any] = {}
    is_on_device = any(it.memory != "host" for it in tensors_in(dict(args)))
    for place, (name, slot) in enumerate(overload_for(op, args, declared).items()):
        if slot.is_device and (slot.is_required or not is_on_device):
            value = device
        elif name in args and not slot.is_device:
            value = tensors[name] if name in tensors else rebuild(ttnn, slot.types, args[name])
        else:
            continue
        if slot.is_required and not slot.keyword_only and place == len(positional):
            positional.append(value)
        else:
            keywords[name] = value
    return positional, keywords


class _Source:
    """Stands for ttnn, or a part of it, and writes down what is done with it."""

    def __init__(self, text: str) -> None:
        self._text = text

    def __getattr__(self, name: str) -> _Source:
        return _Source(f"{self._text}.{name}")

    def __call__(self, *args: Any, **keywords: Any) -> _Source:
        given = [*map(_spelled, args), *(f"{name}={_spelled(it)}" for name, it in keywords.items())]
        return _Source(f"{self._text}({', '.join(given)})")

    def __repr__(self) -> str:
        return self._text


def _spelled(value: Any) -> str:
    if isinstance(value, list | tuple):
        items = ", ".join(map(_spelled, value))
        return f"[{items}]" if isinstance(value, list) else f"({items},)"
    if isinstance(value, float) and not math.isfinite(value):
        return f'float("{value}")'
    return "..." if value is ... else repr(value)


def source(value: Any, type_name: str | None = None) -> str:
    """Of a config, or of a value of the named type: `source("l1", "MemoryConfig")`."""
    return _spelled(rebuild(_Source("ttnn"), type_name or value.type, value))


def call_source(
    op: str, args: Mapping[str, Any], name_of: Callable[[str, int | None], str], declared: str | None = None
) -> str:
    """`name_of` gives a tensor's variable, from its argument's name and its place in a list."""

    def variables(name: str, value: Any, place: int | None = None) -> Any:
        if isinstance(value, list):
            return [variables(name, item, index) for index, item in enumerate(value)]
        if isinstance(value, TensorSpec):
            return _Source(name_of(value.same_as, None) if value.same_as else name_of(name, place))
        return value

    tensors = {name: variables(name, value) for name, value in args.items() if any(tensors_in(value))}
    positional, keywords = arguments(_Source("ttnn"), op, args, tensors, _Source("device"), declared)
    if op == INDEXING:
        return f"{positional[0]}[{_spelled(positional[1])}]"
    return repr(_Source(op)(*positional, **keywords))
