"""Validating the arguments of a ttnn call, choosing its overload, and finding the core grids that it needs."""

from __future__ import annotations

import difflib
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations, product
from typing import Any

from opvary.data.tensor import (
    Config,
    InvalidVariation,
    TensorSpec,
    from_number,
    is_number,
    to_number,
)
from opvary.data.variation import Variation, checked_aliases, named_tensors
from opvary.ttnn_api.signatures import (
    Overload,
    ParameterType,
    TtnnParameter,
    fields_of,
    is_config_class,
    overloads_by_release,
    signature_table,
)

INTERLEAVED = {"dram": "DRAM", "l1": "L1"}
_CORE_TYPES = ("CoreCoord", "CoreRange", "CoreRangeSet")
_MAX_COORDINATE, _MAX_RANGES = 255, 1024
# ttnn's wrappers take these for every operation. They choose a command queue, and change no result.
_QUEUE_ARGUMENTS = ("queue_id", "cq_id")


class _TypeMismatch(InvalidVariation):
    """The value is not of the type that was tried, so another of the parameter's types may still fit."""


def check_value(types: Sequence[ParameterType], value: Any, *, converting: bool = True) -> Any:
    """Return the value in canonical form as one of `types`, or raise `InvalidVariation`."""
    return match_type(types, value, converting=converting)[1]


def match_type(
    types: Sequence[ParameterType], value: Any, *, converting: bool = True
) -> tuple[ParameterType, Any]:
    """Return the first of `types` that takes the value, and the value in canonical form.

    As in ttnn's bindings, an exact match is preferred to one that needs a conversion.
    """
    for converts in (False, True) if converting else (False,):
        for candidate in types:
            try:
                return candidate, _convert(candidate, value, converts)
            except _TypeMismatch:
                continue
    if isinstance(value, Config):
        fields_of(value.type)  # raises a clearer error if the class is unknown
    enums = [
        signature_table()["enums"][allowed.name]["members"].split()
        for allowed in types
        if allowed.name in signature_table()["enums"]
    ]
    hint = _choices_hint(str(value), enums[0]) if enums else ""
    raise _TypeMismatch(f"expected {' or '.join(map(str, types))}, not {value!s:.60}{hint}")


def _choices_hint(given: str, members: Collection[str]) -> str:
    """Return the end of an error message, listing all members of a small enum or the closest of a large one."""
    close = members if len(members) < 12 else difflib.get_close_matches(given.upper()[:40], members)
    return f"; choose from {', '.join(close)}" if close else ""


def _convert(wanted: ParameterType, value: Any, converts: bool) -> Any:
    """Return the value as the type `wanted`, or raise `_TypeMismatch`. `converts` allows coercion."""
    name = wanted.name
    if name == "list" and isinstance(value, list):
        return [check_value(wanted.items, item, converting=converts) for item in value]
    if name == "Tensor" and isinstance(value, TensorSpec):
        return check_tensor(value)
    if name in ("int", "float", "bool"):
        return _convert_number(name, value, converts)
    if (name == "None" and value is None) or (name == "str" and isinstance(value, str)):
        return value
    if name in signature_table()["enums"] and value in signature_table()["enums"][name]["members"].split():
        return value
    if name == "Shape" and converts and _are_integers_below(value, 2**32):
        return value
    if name == "MeshCoordinate" and value and _are_integers_below(value, 2**32):
        return value
    if name in _CORE_TYPES and isinstance(value, list):
        if value and isinstance(value[0], list) != (name == "CoreRangeSet"):
            raise _TypeMismatch
        return _check_cores(name, value)
    if name == "Index":
        return [_check_index(item) for item in (value if isinstance(value, list) else [value])]
    if name == "MemoryConfig" and value in tuple(INTERLEAVED):
        return value
    if (
        isinstance(value, Config)
        and is_config_class(value.type)
        and value.type == name.removeprefix("Eltwise")
    ):
        config = check_config(value)
        if name == "UnaryWithParam" and "params" in config:  # only the elementwise kind holds integers
            return config.changed(
                params=[_convert_number("float", param, converts=True) for param in config["params"]]
            )
        return config
    raise _TypeMismatch


def _convert_number(name: str, value: Any, converts: bool) -> Any:
    if type(value) is int and not -(2**63) <= value < 2**64:
        raise InvalidVariation("an integer does not fit in 64 bits")
    if type(value).__name__ == name or (name == "float" and isinstance(value, str) and is_number(value)):
        return value
    if converts and name == "float" and isinstance(value, int):
        return from_number(float(value))
    if converts and name != "float" and isinstance(value, int) and value in (0, 1):
        return bool(value) if name == "bool" else int(value)
    raise _TypeMismatch


def _are_integers_below(value: Any, limit: int) -> bool:
    """Return whether the value is a list of integers from 0 up to, but not including, `limit`."""
    return isinstance(value, list) and all(type(item) is int and 0 <= item < limit for item in value)


def _check_index(value: Any) -> Any:
    return value if value == "..." else check_value((ParameterType("int"), ParameterType("slice")), value)


def _check_cores(name: str, value: list[Any]) -> list[Any]:
    """Validate a CoreCoord, CoreRange or CoreRangeSet in its list form, and return it."""
    if name == "CoreRangeSet":
        if len(value) > _MAX_RANGES:
            raise InvalidVariation(f"more than {_MAX_RANGES} ranges of cores")
        for first, second in combinations([_check_cores("CoreRange", item) for item in value], 2):
            if all(first[axis] <= second[axis + 2] and second[axis] <= first[axis + 2] for axis in (0, 1)):
                raise InvalidVariation(f"the ranges of cores {first} and {second} overlap")
        return value
    form = "[x, y]" if name == "CoreCoord" else "[first x, first y, last x, last y]"
    if not _are_integers_below(value, _MAX_COORDINATE + 1) or len(value) != form.count(",") + 1:
        raise InvalidVariation(f"a {name} is {form}, not {value!s:.60}")
    if name == "CoreRange" and (value[0] > value[2] or value[1] > value[3]):
        raise InvalidVariation(f"the range of cores {value} ends before it starts")
    return value


def _check_parameters(
    parameters: Overload, given: dict[str, Any], noun: str, *, converting: bool
) -> dict[str, Any]:
    """Validate the given values, and return them in parameter order, without devices or defaults.

    `noun` is what error messages call a parameter: "argument" or "field".
    """
    values = {}
    for name, parameter in parameters.items():
        if parameter.is_device or (name not in given and not parameter.is_required):
            continue
        if name not in given:
            raise InvalidVariation(f"{noun} {name!r} is missing")
        if _is_default(parameter, given[name]):
            continue
        try:
            value = check_value(parameter.types, given[name], converting=converting)
        except InvalidVariation as error:
            raise InvalidVariation(f"{noun} {name!r}: {error}") from None
        if not _is_default(parameter, value):
            values[name] = value
    return values


def _is_default(parameter: TtnnParameter, value: Any) -> bool:
    return not parameter.is_required and value == parameter.default


def check_config(config: Config) -> Any:
    """Return the config in canonical form, or raise `InvalidVariation`."""
    fields = fields_of(config.type)
    try:
        for name in config.keys() - fields.keys():
            raise InvalidVariation(f"unknown field {name!r:.60}; the fields are {', '.join(fields)}")
        values = _check_parameters(fields, dict(config), "field", converting=True)
        for name, value in values.items():
            if type(value) is int and config.type != "slice" and not 0 <= value < 2**32:
                raise InvalidVariation(f"field {name!r} cannot be {value}")
        if config.type == "MemoryConfig":
            return _check_memory_config(values)
        if config.type == "Tile" and not _is_tile(values["tile_shape"]):
            raise InvalidVariation(f"no tile has the shape {values['tile_shape']}")
        if "sub_devices" in values and values.get("index", 0) >= len(values["sub_devices"]):
            raise InvalidVariation(f"it has no sub-device with the index {values['index']}")
        if len(values.get("params", ())) > 2:
            raise InvalidVariation("it takes at most two params")
    except InvalidVariation as error:
        raise InvalidVariation(f"{config.type}: {error}") from None
    return Config(config.type, **values)


def _is_tile(shape: Sequence[int]) -> bool:
    return len(shape) == 2 and shape[0] in (1, 2, 4, 8, 16, 32) and shape[1] in (16, 32)


def _check_memory_config(values: dict[str, Any]) -> Any:
    """Return a validated MemoryConfig, or "dram" or "l1" for a plain interleaved one."""
    layout, shape = values["memory_layout"], values.get("shard_shape")
    if layout == "INTERLEAVED" and len(values) == 2 and values["buffer_type"] in INTERLEAVED.values():
        return values["buffer_type"].lower()
    if (shape is None) != ("grid" not in values) or (layout == "ND_SHARDED" and shape is None):
        raise InvalidVariation("shards need both a grid and a shard_shape")
    if shape is not None:
        if (
            not _are_integers_below(shape, 2**32)
            or 0 in shape
            or not (len(shape) == 2 or layout == "ND_SHARDED")
        ):
            raise InvalidVariation(f"the shard_shape cannot be {shape!s:.60}")
        if not values["grid"]:
            raise InvalidVariation("the grid holds no core")
    return Config("MemoryConfig", **values)


def check_tensor(tensor: TensorSpec) -> TensorSpec:
    """Return the tensor with its memory config in canonical form. Raise if that or its tile is invalid."""
    if tensor.tile is not None and not _is_tile(tensor.tile):
        raise InvalidVariation(f"no tile has the shape {list(tensor.tile)}")
    if not isinstance(tensor.memory, Config):
        return tensor
    memory = check_value((ParameterType("MemoryConfig"),), tensor.memory)
    if isinstance(memory, Config) and memory["memory_layout"] != "INTERLEAVED" and "grid" not in memory:
        raise InvalidVariation("a sharded tensor's memory needs a grid and a shard_shape")
    return replace(tensor, memory=memory)


def canonical_arguments(
    op: str, positional: Sequence[Any], keywords: Mapping[str, Any], declared: str | None = None
) -> dict[str, Any]:
    """Return a call's arguments by name and in canonical form, or raise `InvalidVariation`.

    Values are given as a variation holds them. A device may be any value.
    """
    return resolve(op, positional, keywords, declared)[1]


def overload_for(op: str, args: Mapping[str, Any], declared: str | None = None) -> Overload:
    """Return the overload of `op` that takes these arguments."""
    return resolve(op, (), args, declared)[0]


def positional_names(overload: Overload) -> list[str]:
    """Return the names of the parameters that can be given by position, in order."""
    return [name for name, parameter in overload.items() if not parameter.keyword_only]


def resolve(
    op: str, positional: Sequence[Any], keywords: Mapping[str, Any], declared: str | None = None
) -> tuple[Overload, dict[str, Any]]:
    """Return the overload that takes the call, and the call's canonical arguments. Raises `InvalidVariation`."""
    releases = overloads_by_release(signature_table()["aliases"].get(op, op), declared)
    return resolve_among(op, releases, positional, keywords)


def resolve_among(
    op: str, releases: Sequence[Sequence[Overload]], positional: Sequence[Any], keywords: Mapping[str, Any]
) -> tuple[Overload, dict[str, Any]]:
    """Resolve a call with the first of these releases' overloads that takes it, so that a later one changes no id."""
    keywords = {name: value for name, value in keywords.items() if name not in _QUEUE_ARGUMENTS}
    names = dict.fromkeys(name for overloads in releases for overload in overloads for name in overload)
    for name in keywords.keys() - names:
        raise InvalidVariation(f"unknown argument {name!r:.60}; {op} takes {', '.join(names)}")
    errors = []
    for overloads, converting in product(releases, (False, True)):
        for overload in overloads:
            filled_names = positional_names(overload)[: len(positional)]
            if len(filled_names) < len(positional) or not keywords.keys() <= overload.keys() - set(
                filled_names
            ):
                continue
            given = dict(zip(filled_names, positional, strict=True)) | keywords
            try:
                return overload, _with_tensors_checked(
                    _check_parameters(overload, given, "argument", converting=converting)
                )
            except InvalidVariation as error:
                errors.append(str(error))
    if not errors:
        raise InvalidVariation(
            f"no form of {op} takes {len(positional)} positional arguments and {', '.join(keywords)}"
        )
    # An error about an invalid value is more useful than one about a wrong type or a missing argument.
    raise InvalidVariation(
        min(reversed(errors), key=lambda text: "': expected " in text or text.endswith("missing"))
    )


def _with_tensors_checked(args: dict[str, Any]) -> dict[str, Any]:
    """Validate the tensor arguments, fill in their layouts, and drop each `same_as` that cannot hold."""

    def check_argument(name: str, value: Any) -> Any:
        if isinstance(value, list):
            return [check_argument(name, item) for item in value]
        if not isinstance(value, TensorSpec):
            return value
        if value.dtype not in (dtypes := signature_table()["enums"]["DataType"]["members"].split()):
            raise InvalidVariation(
                f"argument {name!r}: ttnn has no dtype {value.dtype}; choose from {', '.join(dtypes)}"
            )
        if value.stride is not None:
            raise InvalidVariation(f"argument {name!r}: a ttnn tensor has no strides")
        return replace(value, layout=value.layout or "tile")

    return checked_aliases({name: check_argument(name, value) for name, value in args.items()})


def canonical_call(variation: Variation) -> Variation:
    """Return the ttnn variation with its op and its arguments in canonical form."""
    op = signature_table()["aliases"].get(variation.op, variation.op)
    args, mesh = canonical_arguments(op, (), variation.args, variation.schema), variation.device.mesh
    for name, tensor in named_tensors(args).items():
        if tensor.placement and len(tensor.placement) != len(mesh or ()):
            needs = f"an entry for each of the mesh's {len(mesh)} axes" if mesh else 'a "mesh" in "device"'
            raise InvalidVariation(f"argument {name!r}: its placement needs {needs}")
    return replace(variation, op=op, args=args)


def with_defaults(value: Any) -> Any:
    """Return the value with every config field filled in, and with infinities and NaN as floats."""
    if isinstance(value, list):
        return [with_defaults(item) for item in value]
    if isinstance(value, Config):
        fields = fields_of(value.type)
        return Config(
            value.type,
            **{name: with_defaults(value.get(name, field.default)) for name, field in fields.items()},
        )
    return to_number(value) if is_number(value) else value


@dataclass(frozen=True)
class Extent:
    """How many columns and rows a grid reaches. In DRAM, a column is a bank."""

    x: int
    y: int
    is_dram: bool = False


def grid_extents(parameters: Overload, given: Mapping[str, Any]) -> Iterator[Extent]:
    """Yield the extent of every core grid among a call's arguments or a config's fields."""
    for name, value in given.items():
        if isinstance(value, TensorSpec | Config | list):
            yield from _extents_of_value(
                parameters[name].types, value, is_dram=given.get("buffer_type") == "DRAM"
            )


def _extents_of_value(types: Sequence[ParameterType], value: Any, *, is_dram: bool) -> Iterator[Extent]:
    value = value.memory if isinstance(value, TensorSpec) else value
    if isinstance(value, Config) and value.type == "CoreGrid":
        yield Extent(value["x"], value["y"])
    elif isinstance(value, Config):
        yield from grid_extents(fields_of(value.type), value)
    elif isinstance(value, list) and value:
        kind = match_type(types, value)[0]
        if kind.name == "CoreCoord":
            yield Extent(*value)
        elif kind.name == "CoreRangeSet":
            yield Extent(max(cores[2] for cores in value) + 1, max(cores[3] for cores in value) + 1, is_dram)
        elif kind.items:
            for item in value:
                yield from _extents_of_value(kind.items, item, is_dram=is_dram)
