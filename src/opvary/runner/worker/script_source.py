"""Values as the Python source that makes them again."""

from __future__ import annotations

import base64
import math
import re
import zlib
from collections.abc import Callable
from enum import Enum
from typing import Any

import torch

from opvary.native.interceptor import unwrapped
from opvary.runner.wire import raw_bytes

_MAX_LISTED = 64
_LINE = 100
# The properties that each constructor takes, in order, where their names are not its keywords.
_POSITIONAL = {
    "MemoryConfig": ("memory_layout", "buffer_type", "shard_spec"),
    "ShardSpec": ("grid", "shape", "orientation"),
    "CoreRange": ("start", "end"),
    "CoreCoord": ("x", "y"),
}


class Unrecordable(Exception):
    """A value that no script can make again."""


def input_name(argument: str, place: int | None, *, earlier: bool) -> str:
    """The script's variable for one torch tensor of the call."""
    return f"{'earlier' if earlier else 'in'}_{argument}" + ("" if place is None else f"_{place}")


def plain_source(value: Any, other: Callable[[Any], str]) -> str:
    """Numbers, text and containers. `other` spells whatever else there is."""
    if isinstance(value, Enum):
        return other(value)
    if isinstance(value, float):
        return repr(float(value)) if math.isfinite(value) else f'float("{value}")'
    if value is None or value is ... or isinstance(value, int | str | torch.dtype | torch.memory_format):
        return repr(value)
    if type(value) in (list, tuple, torch.Size, range):
        items = ", ".join(plain_source(item, other) for item in value)
        return f"({items}{',' * (len(value) == 1)})" if type(value) is tuple else f"[{items}]"
    if isinstance(value, slice):
        return f"slice{plain_source((value.start, value.stop, value.step), other)}"
    if isinstance(value, dict):
        pairs = (f"{plain_source(key, other)}: {plain_source(it, other)}" for key, it in value.items())
        return f"{{{', '.join(pairs)}}}"
    if isinstance(value, torch.device):
        return repr(value.type)
    return repr(value) if isinstance(value, torch.layout) else other(value)


def same_bits(first: torch.Tensor, second: torch.Tensor) -> bool:
    if (first.shape, first.dtype) != (second.shape, second.dtype):
        return False
    return not first.numel() or bool((raw_bytes(first) == raw_bytes(second)).all())


def tensor_source(tensor: torch.Tensor) -> str:
    """Bit for bit. A large, irregular tensor needs the script's `unpack`."""
    shape, dtype, flat = list(tensor.shape), tensor.dtype, tensor.reshape(-1)
    if not tensor.numel():
        return f"torch.empty({shape}, dtype={dtype})"
    if not dtype.is_complex:
        first = flat[0].item()
        if same_bits(torch.full(shape, first, dtype=dtype), tensor):
            return f"torch.full({shape}, {plain_source(first, repr)}, dtype={dtype})"
        if len(flat) > 8 and dtype != torch.bool and same_bits(torch.arange(len(flat)).to(dtype), flat):
            return f"torch.arange({len(flat)}).to({dtype}).reshape({shape})"
        if len(flat) <= _MAX_LISTED and same_bits(torch.tensor(flat.tolist(), dtype=dtype), flat):
            return f"torch.tensor({plain_source(tensor.tolist(), repr)}, dtype={dtype})"
    text = base64.b64encode(zlib.compress(raw_bytes(tensor).tobytes(), 9)).decode()
    lines = "\n".join(text[start : start + _LINE] for start in range(0, len(text), _LINE))
    return f'unpack({shape}, {dtype}, """\n{lines}""")'


def settable(value: Any) -> dict[str, Any]:
    """A config object's fields."""
    fields = {}
    for name, field in vars(type(value)).items():
        if isinstance(field, property) and field.fset is not None:
            try:
                fields[name] = getattr(value, name)
            except (TypeError, RuntimeError):  # of a C++ type that Python cannot hold
                continue
    return fields


def object_source(ttnn: Any, value: Any, source: Callable[[Any], str]) -> str:
    """A ttnn constant, or an object that was not seen being made, such as a tensor's memory config."""
    kind, public = type(value), {name: it for name, it in vars(ttnn).items() if not name.startswith("_")}
    for name, constant in public.items():
        if type(constant) is kind and (constant is value or constant == value):
            return f"ttnn.{name}"
    owner = next((name for name, it in public.items() if unwrapped(it) is kind), None)
    if owner is None:
        raise Unrecordable(f"the kernel gave ttnn a {kind.__name__}")
    if isinstance(value, Enum):
        return f"ttnn.{owner}.{value.name}"
    if owner == "Shape":
        return f"ttnn.Shape({list(value)})"
    if owner == "CoreRangeSet":
        return f"ttnn.CoreRangeSet({source(list(value.ranges()))})"
    if owner == "UnaryWithParam":  # its parameters show only in its text
        numbers = re.search(r"params=\[(.+)\]", repr(value))
        more = [float(number) for number in numbers[1].split(",")] if numbers else []
        return f"ttnn.UnaryWithParam({', '.join(map(source, [value.op_type, *more]))})"
    if owner in _POSITIONAL:
        return f"ttnn.{owner}({', '.join(source(getattr(value, name)) for name in _POSITIONAL[owner])})"
    fields = {"x": value.x, "y": value.y} if owner == "CoreGrid" else settable(value)
    return f"ttnn.{owner}({', '.join(f'{name}={source(it)}' for name, it in fields.items())})"
