"""Quick looks at the arguments of a dispatched call. pytree is too slow to use on every call."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

_INDEXING = ("index", "_unsafe_index")


class Layout(NamedTuple):
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Layout:
        return cls(tuple(tensor.shape), tensor.stride(), tensor.dtype)

    def meta(self) -> torch.Tensor:
        return torch.empty_strided(self.shape, self.stride, dtype=self.dtype, device="meta")


class Opaque(NamedTuple):
    """An argument that a variation cannot describe."""

    kind: str


def tensors_of(value: Any) -> list[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, list | tuple | dict):
        items = value.values() if isinstance(value, dict) else value
        return [tensor for item in items if type(item) is not int for tensor in tensors_of(item)]
    return []


def map_tensors(change: Callable[[torch.Tensor], Any], value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return change(value)
    if isinstance(value, dict):
        return {key: map_tensors(change, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [map_tensors(change, item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return value


def is_plain(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested and not tensor.is_quantized


def frozen(value: Any) -> Any:
    """A hashable form that tells apart all that a variation does, such as 1, 1.0 and True."""
    if type(value) is int or value is None:
        return value
    if isinstance(value, torch.Tensor):
        return Layout.of(value) if is_plain(value) else Opaque("a sparse, nested or quantized tensor")
    if isinstance(value, list | tuple):
        return tuple(map(frozen, value))
    if isinstance(value, dict):
        return tuple((key, frozen(item)) for key, item in value.items())
    if isinstance(value, torch.ScriptObject | torch.Generator | torch.UntypedStorage):
        return Opaque(type(value).__name__)
    return repr(value)


def is_mask(index: Any) -> bool:
    return isinstance(index, torch.Tensor) and index.dtype in (torch.bool, torch.uint8)


def has_dynamic_shape(op: Any, args: Any) -> bool:
    """Whether the values of the arguments decide the shape of the result."""
    if op._opname in _INDEXING and op.namespace == "aten":
        return any(map(is_mask, args[1]))
    return torch.Tag.dynamic_output_shape in op.tags or op._opname == "nms"
