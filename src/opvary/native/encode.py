"""From ttnn's objects to plain data."""

from __future__ import annotations

import numbers
import re
from enum import Enum
from typing import Any

from opvary.native.signatures import fields_of, is_class
from opvary.native.values import checked_config, checked_tensor
from opvary.variation import DTYPE_BYTES, Config, Invalid, TensorSpec, from_number

_FULL_TILE = (32, 32)


def chip_of(device: Any) -> str:
    return str(device.arch()).rpartition(".")[2].lower().removesuffix("_b0")


def member_name(member: Enum) -> str:
    return member.name.lower() if type(member).__name__ in ("DataType", "Layout") else member.name


def encode(value: Any) -> Any:
    """An argument as a variation holds it. Raises `Invalid` for an object that cannot be made again.

    Classes go by name, so that the model's are understood as well.
    """
    kind = type(value).__name__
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
    if isinstance(value, list | tuple | range) or kind == "Shape":
        return [encode(item) for item in value]
    if value is ...:
        return "..."
    if kind == "Tensor" and hasattr(value, "padded_shape"):
        return encode_tensor(value)
    if hasattr(value, "tolist") and hasattr(value, "ndim") and value.ndim < 2:  # torch's or numpy's numbers
        return encode(value.tolist())
    if kind in ("MeshDevice", "Device", "QueueId"):
        return None
    if kind == "CoreCoord":
        return [value.x, value.y]
    if kind == "CoreRange":
        return encode(value.start) + encode(value.end)
    if kind == "CoreRangeSet":
        return encode(list(value.ranges()))
    return checked_config(_config(kind.removeprefix("Eltwise"), value))


def _is_activation(first: Any, second: Any) -> bool:
    return type(first).__name__ == "UnaryOpType" and isinstance(second, int | float)


def _config(kind: str, value: Any) -> Config:
    if kind == "MemoryConfig":
        return _memory(value)
    if kind == "UnaryWithParam":  # its parameters show only in its text
        listed = re.search(r"params=\[(.*)\]", repr(value))
        if listed is None and "op_type=" not in repr(value):
            raise Invalid("ttnn does not show this activation's parameters")
        params = [from_number(float(it)) for it in listed[1].split(",") if it] if listed else []
        return Config(kind, op_type=value.op_type.name, params=params)
    if kind == "Tile":
        return Config(kind, tile_shape=list(value.tile_shape), transpose_tile=bool(value.transpose_of_faces))
    if not is_class(kind):
        raise Invalid(f"a {kind} cannot be written down")
    # A field that a later ttnn has added is refused by name, unless it is unset.
    added = [name for name, it in vars(type(value)).items() if isinstance(it, property) and it.fset]
    names = [*fields_of(kind), *(name for name in added if getattr(value, name))]
    return Config(kind, **{name: encode(getattr(value, name)) for name in names})


def _memory(memory: Any) -> Config:
    fields = {"memory_layout": memory.memory_layout, "buffer_type": memory.buffer_type}
    if not memory.is_sharded():
        return Config("MemoryConfig", **{name: it.name for name, it in fields.items()})
    if re.search(r"created_with_nd_shard_spec=(1|true)", repr(memory)):
        spec = memory.nd_shard_spec
        fields |= {"memory_layout": "ND_SHARDED", "distribution": spec.shard_distribution_strategy}
        fields |= {"grid": spec.grid, "shard_shape": spec.shard_shape, "orientation": spec.orientation}
    elif spec := memory.shard_spec:
        fields |= {"grid": spec.grid, "shard_shape": spec.shape, "orientation": spec.orientation}
    return Config("MemoryConfig", **{name: encode(it) for name, it in fields.items()})


def encode_tensor(tensor: Any) -> TensorSpec:
    shape, dtype, layout = tuple(tensor.shape), member_name(tensor.dtype), member_name(tensor.layout)
    if dtype not in DTYPE_BYTES:
        raise Invalid(f"opvary has no dtype {dtype}")
    tile = tuple(tensor.tile.tile_shape) if layout == "tile" else _FULL_TILE
    padded = tuple(tensor.padded_shape)
    return checked_tensor(
        TensorSpec(
            shape,
            dtype,
            layout=layout,
            memory="host" if tensor.device() is None else encode(tensor.memory_config()),
            tile=None if tile == _FULL_TILE else tile,
            padded_shape=None if padded == usual_padding(shape, layout, tile) else padded,
        )
    )


def usual_padding(shape: tuple[int, ...], layout: str | None, tile: tuple[int, ...]) -> tuple[int, ...]:
    if layout != "tile":
        return shape or (1,)
    *outer, height, width = (1,) * (2 - len(shape)) + shape
    return (*outer, height + -height % tile[0], width + -width % tile[1])
