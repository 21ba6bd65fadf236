"""Converting ttnn's objects to plain data, and plain data to ttnn's objects or to Python source.

Every name that is looked up in ttnn comes from the table of signatures, never from a variation.
"""

from __future__ import annotations

import math
import numbers
import re
from collections.abc import Callable, Mapping, Sequence
from enum import Enum
from functools import reduce
from typing import Any

from opvary.data.tensor import DTYPE_BYTES, Config, InvalidVariation, TensorSpec, from_number
from opvary.data.variation import tensors_in, with_aliases
from opvary.ttnn_api.arguments import (
    INTERLEAVED,
    check_config,
    check_tensor,
    match_type,
    overload_for,
    with_defaults,
)
from opvary.ttnn_api.mesh import placement_of
from opvary.ttnn_api.signatures import (
    COMPUTE_CONFIG,
    INDEXING,
    SEMAPHORE,
    SUB_DEVICE,
    ParameterType,
    changed_defaults,
    fields_in,
    fields_of,
    installed_survey,
    is_config_class,
    signature_table,
)
from opvary.ttnn_api.surveys import bundled_surveys

_MAX_ERROR_LENGTH = 1200
_FULL_TILE = (32, 32)


def ttnn_error_text(error: BaseException) -> str:
    """Return ttnn's error message and the location of its assertion, without the C++ backtrace."""
    text = re.split(r"\n\s*backtrace:", str(error))[0]
    text = re.sub(r"@ \S*?/((?:ttnn|tt_metal)/)", r"@ \1", text).replace("\ninfo:\n", ": ")
    return " ".join(text.split())[:_MAX_ERROR_LENGTH] or type(error).__name__


def chip_of(device: Any) -> str:
    """Return the name of the device's chip, such as "blackhole" or "wormhole"."""
    return str(device.arch()).rpartition(".")[2].lower().removesuffix("_b0")


def member_name(member: Enum) -> str:
    """Return an enum member's name as a variation holds it: lower case for dtypes and layouts."""
    return member.name.lower() if type(member).__name__ in ("DataType", "Layout") else member.name


def encode(value: Any) -> Any:
    """Return a ttnn argument as a variation holds it, or raise `InvalidVariation` if it cannot be rebuilt.

    Classes are recognised by name, so that those of the `model` target work too.
    """
    kind = type(value).__name__
    if isinstance(value, Config):
        return check_config(value)
    if kind == "UnaryOpType":
        return Config("UnaryWithParam", op_type=value.name)
    if isinstance(value, Enum):
        return member_name(value)
    if value is None or isinstance(value, bool | str):
        return value
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else from_number(float(value))
    if isinstance(value, list | tuple) and len(value) == 2 and _is_activation(*value):
        return Config("UnaryWithParam", op_type=value[0].name, params=[encode(value[1] + 0)])
    if isinstance(value, list | tuple | range) or kind in ("Shape", "MeshCoordinate"):
        return [encode(item) for item in value]
    if value is ...:
        return "..."
    if kind == "Tensor" and hasattr(value, "padded_shape"):
        return encode_tensor(value)
    if hasattr(value, "tolist") and hasattr(value, "ndim") and value.ndim < 2:  # torch's or numpy's numbers
        return encode(value.tolist())
    if kind in ("MeshDevice", "Device", "QueueId"):
        return None
    if kind == "MemoryConfig" and getattr(value, "name", None) in INTERLEAVED:  # the `model` target's
        return value.name
    if kind == "CoreCoord":
        return [value.x, value.y]
    if kind == "CoreRange":
        return encode(value.start) + encode(value.end)
    if kind == "CoreRangeSet":
        return encode(list(value.ranges()))
    return check_config(_encode_config(kind.removeprefix("Eltwise"), value))


def _is_activation(first: Any, second: Any) -> bool:
    return type(first).__name__ == "UnaryOpType" and isinstance(second, int | float)


def _encode_config(kind: str, value: Any) -> Config:
    if kind == "MemoryConfig":
        return _encode_memory(value)
    if kind == "Compute":  # the `model` target's
        return Config(
            COMPUTE_CONFIG,
            math_fidelity=value.fidelity,
            math_approx_mode=value.approximate,
            fp32_dest_acc_en=value.fp32_accumulate,
            packer_l1_acc=value.packer_l1_accumulate,
        )
    if kind == "UnaryWithParam":  # its parameters show only in its text
        listed = re.search(r"params=\[(.*)\]", repr(value))
        if listed is None and "op_type=" not in repr(value):
            raise InvalidVariation("ttnn does not show this activation's parameters")
        params = [from_number(float(text)) for text in listed[1].split(",") if text] if listed else []
        return Config(kind, op_type=value.op_type.name, params=params)
    if kind == "Tile":
        return Config(kind, tile_shape=list(value.tile_shape), transpose_tile=bool(value.transpose_of_faces))
    if not is_config_class(kind) or kind in (SEMAPHORE, SUB_DEVICE):  # see `with_descriptions` for these
        raise InvalidVariation(f"a {kind} cannot be written down")
    is_real = type(value).__module__.startswith("ttnn.")
    fields = fields_in(installed_survey() if is_real else bundled_surveys()[0], kind)
    # A field that the constructor does not take is refused by name, unless it is unset.
    added = [
        name
        for name, attribute in vars(type(value)).items()
        if isinstance(attribute, property) and attribute.fset
    ]
    names = [*fields, *(name for name in added if getattr(value, name))]
    return Config(kind, **{name: encode(getattr(value, name)) for name in names})


def _encode_memory(memory: Any) -> Config:
    fields = {"memory_layout": memory.memory_layout, "buffer_type": memory.buffer_type}
    # Experimental ways to allocate show only in its text. They cannot be rebuilt, so they are refused by name.
    for flag in re.findall(r"(\w+_allocation)=(?:1|true)", repr(memory)):
        raise InvalidVariation(f"a MemoryConfig with {flag} cannot be written down")
    if not memory.is_sharded():
        return Config("MemoryConfig", **{name: value.name for name, value in fields.items()})
    if re.search(r"created_with_nd_shard_spec=(1|true)", repr(memory)):
        spec = memory.nd_shard_spec
        fields |= {"memory_layout": "ND_SHARDED", "distribution": spec.shard_distribution_strategy}
        fields |= {"grid": spec.grid, "shard_shape": spec.shard_shape, "orientation": spec.orientation}
    elif spec := memory.shard_spec:
        fields |= {"grid": spec.grid, "shard_shape": spec.shape, "orientation": spec.orientation}
    return Config("MemoryConfig", **{name: encode(value) for name, value in fields.items()})


def encode_tensor(tensor: Any) -> TensorSpec:
    """Return the shape, dtype, layout, memory and placement of a ttnn tensor, without its values."""
    shape, dtype, layout = tuple(tensor.shape), member_name(tensor.dtype), member_name(tensor.layout)
    if dtype not in DTYPE_BYTES:
        raise InvalidVariation(f"opvary has no dtype {dtype}")
    tile = tuple(tensor.tile.tile_shape) if layout == "tile" and hasattr(type(tensor), "tile") else _FULL_TILE
    padded = tuple(tensor.padded_shape)
    return check_tensor(
        TensorSpec(
            shape,
            dtype,
            layout=layout,
            memory="host" if tensor.device() is None else encode(tensor.memory_config()),
            tile=None if tile == _FULL_TILE else tile,
            padded_shape=None if padded == _default_padded_shape(shape, layout, tile) else padded,
            placement=placement_of(tensor),
        )
    )


def _default_padded_shape(
    shape: tuple[int, ...], layout: str | None, tile: tuple[int, ...]
) -> tuple[int, ...]:
    """Return the padded shape that ttnn gives a tensor unless it is told otherwise."""
    if layout != "tile":
        return shape or (1,)
    *outer, height, width = (1,) * (2 - len(shape)) + shape
    return (*outer, height + -height % tile[0], width + -width % tile[1])


def rebuild(ttnn: Any, types: Sequence[ParameterType] | str, value: Any) -> Any:
    """Return the ttnn object for a value that holds no tensor. `types` may be the name of one type."""
    wanted, value = match_type((ParameterType(types),) if isinstance(types, str) else types, value)
    name = wanted.name
    if name == "list":
        return [rebuild(ttnn, wanted.items, item) for item in value]
    if name == "DataType":
        return getattr(ttnn, value)
    if name == "Layout":
        return getattr(ttnn, f"{value.upper()}_LAYOUT")
    if name in signature_table()["enums"]:
        return find_attribute(ttnn, f"{signature_table()['enums'][name]['path']}.{value}")
    if name in ("Shape", "MeshCoordinate"):
        return getattr(ttnn, name)(value)
    if name == "CoreCoord":
        return ttnn.CoreCoord(*value)
    if name == "CoreRange":
        return ttnn.CoreRange(ttnn.CoreCoord(*value[:2]), ttnn.CoreCoord(*value[2:]))
    if name == "CoreRangeSet":
        return ttnn.CoreRangeSet([rebuild(ttnn, "CoreRange", item) for item in value])
    if name == "Index":
        index_types = (ParameterType("int"), ParameterType("slice"))
        return tuple(... if index == "..." else rebuild(ttnn, index_types, index) for index in value)
    if name == "MemoryConfig" and isinstance(value, str):
        return getattr(ttnn, f"{INTERLEAVED[value]}_MEMORY_CONFIG")
    if isinstance(value, Config):
        return _rebuild_config(ttnn, value)
    return with_defaults(value) if name == "float" else value


def find_attribute(ttnn: Any, path: str) -> Any:
    """Return the attribute of ttnn at a dotted path."""
    return reduce(getattr, path.split("."), ttnn)


def _rebuild_config(ttnn: Any, config: Config) -> Any:
    parameters = fields_of(config.type)
    given = changed_defaults(parameters, fields_in(installed_survey(), config.type)) | dict(config)
    fields = {name: rebuild(ttnn, parameters[name].types, value) for name, value in given.items()}
    if config.type == "slice":
        return slice(*(fields.get(name) for name in parameters))
    if config.type == "MemoryConfig":
        return _rebuild_memory(ttnn, config, fields)
    if config.type == "UnaryWithParam":
        parts = (fields["op_type"], *fields.get("params", ()))
        has_one_integer = [type(param) for param in parts[1:]] == [int]
        return parts if has_one_integer else ttnn.UnaryWithParam(*parts)
    if config.type == "Tile":
        return ttnn.Tile(**fields)
    return find_attribute(ttnn, signature_table()["classes"][config.type]["path"])(**fields)


def _rebuild_memory(ttnn: Any, config: Config, fields: dict[str, Any]) -> Any:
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


def build_call_arguments(
    ttnn: Any, op: str, args: Mapping[str, Any], tensors: Mapping[str, Any], device: Any, declared: str | None
) -> tuple[list[Any], dict[str, Any]]:
    """Return the `(args, kwargs)` with which to call `op`. `tensors` has those that are on the device."""
    positional: list[Any] = []
    keywords: dict[str, Any] = {}
    is_on_device = any(tensor.memory != "host" for tensor in tensors_in(dict(args)))
    for position, (name, parameter) in enumerate(overload_for(op, args, declared).items()):
        if parameter.is_device and (parameter.is_required or not is_on_device):
            value = device
        elif name in args and not parameter.is_device:
            value = tensors[name] if name in tensors else rebuild(ttnn, parameter.types, args[name])
        else:
            continue
        if parameter.is_required and not parameter.keyword_only and position == len(positional):
            positional.append(value)
        else:
            keywords[name] = value
    return positional, keywords


class _SourceWriter:
    """Stands in for ttnn, and turns attribute access and calls into Python source."""

    def __init__(self, text: str) -> None:
        self._text = text

    def __getattr__(self, name: str) -> _SourceWriter:
        return _SourceWriter(f"{self._text}.{name}")

    def __call__(self, *args: Any, **keywords: Any) -> _SourceWriter:
        given = [*map(_to_source, args), *(f"{name}={_to_source(value)}" for name, value in keywords.items())]
        return _SourceWriter(f"{self._text}({', '.join(given)})")

    def __repr__(self) -> str:
        return self._text


def _to_source(value: Any) -> str:
    if isinstance(value, list | tuple):
        items = ", ".join(map(_to_source, value))
        return f"[{items}]" if isinstance(value, list) else f"({items},)"
    if isinstance(value, float) and not math.isfinite(value):
        return f'float("{value}")'
    return "..." if value is ... else repr(value)


def value_source(value: Any, type_name: str | None = None) -> str:
    """Return Python source for a config, or for a value of the named type: `value_source("l1", "MemoryConfig")`."""
    return _to_source(rebuild(_SourceWriter("ttnn"), type_name or value.type, value))


def call_source(
    op: str,
    args: Mapping[str, Any],
    name_of: Callable[[str, int | None], str],
    declared: str | None = None,
    sources: Mapping[str, str] | None = None,
) -> str:
    """Return Python source for a ttnn call.

    `name_of` returns a tensor's variable name, given its argument's name and its index in a list, if any.
    `sources` has the source of each argument that holds semaphores or a sub-device.
    """

    def variables(name: str, value: Any, position: int | None = None) -> Any:
        if isinstance(value, list):
            return [variables(name, item, index) for index, item in enumerate(value)]
        if isinstance(value, TensorSpec):
            return None if value.same_as else _SourceWriter(name_of(name, position))
        return value

    tensors = {name: variables(name, value) for name, value in args.items() if any(tensors_in(value))}
    tensors |= {name: _SourceWriter(source) for name, source in (sources or {}).items()}
    positional, keywords = build_call_arguments(
        _SourceWriter("ttnn"), op, args, with_aliases(tensors, args), _SourceWriter("device"), declared
    )
    if op == INDEXING:
        return f"{positional[0]}[{_to_source(positional[1])}]"
    return repr(_SourceWriter(op)(*positional, **keywords))
