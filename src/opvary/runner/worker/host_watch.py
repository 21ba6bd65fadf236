"""Noticing a kernel that takes values to the host, and what it does with them there."""

from __future__ import annotations

from typing import Any

import torch
from torch.utils._pytree import tree_map_only

READING_METHODS = ("cpu", "to_torch", "to_numpy", "to_list", "item")
_READERS = frozenset({"from_device", *READING_METHODS})
_UPLOADERS = frozenset({"from_torch", "as_tensor", "from_buffer"})
_FILLERS = frozenset({"full", "full_like", "fill"})
_PLACERS = frozenset({"to_device", "to_layout", "to_memory_config", "reshape"})
_QUERIES = frozenset({"__get__", "size", "dim", "numel", "stride", "is_contiguous", "__len__", "__repr__"})
_ESCAPES = frozenset(
    {"numpy", "tolist", "item", "__array__", "__float__", "__int__", "__index__", "__bool__"}
)


class _FromDevice(torch.Tensor):
    """Values that came from a ttnn tensor. torch passes the class on to whatever is made of them."""

    watch: HostWatch

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", str(func))
        if name in _ESCAPES:
            cls.watch.escaped = True
        elif name not in _QUERIES:
            cls.watch.work.append(name.removesuffix(".default").strip("_"))
        return super().__torch_function__(func, types, args, kwargs)


def unmarked(value: Any) -> Any:
    with torch._C.DisableTorchFunctionSubclass():
        return tree_map_only(_FromDevice, lambda tensor: tensor.as_subclass(torch.Tensor), value)


class HostWatch:
    def __init__(self) -> None:
        self.trips = 0
        self.work: list[str] = []
        self.escaped = False  # values left torch, where nothing can follow them
        self._uploaded: set[int] = set()
        _FromDevice.watch = self

    def after(self, name: str, first: Any, result: Any) -> Any:
        """See one ttnn call of the kernel, with its first argument. Returns the result to hand on."""
        self._follow_uploads(name, first, result)
        if self.escaped and name in _UPLOADERS | _FILLERS:
            self.work.append("Python or NumPy")
        if name not in _READERS:
            return result
        self.trips += first.device() is not None
        if isinstance(result, torch.Tensor):
            return result.as_subclass(_FromDevice)
        self.escaped |= name not in ("from_device", "cpu")
        return result

    def _follow_uploads(self, name: str, first: Any, result: Any) -> None:
        made_here = name in _UPLOADERS and not isinstance(first, _FromDevice)
        if made_here or (name in _PLACERS and id(first) in self._uploaded):
            self._uploaded.add(id(result))
        else:  # the id of a freed tensor is used again
            self._uploaded.difference_update(
                map(id, result if isinstance(result, list | tuple) else [result])
            )

    def check_outputs(self, outputs: list[Any]) -> None:
        if any(isinstance(it, torch.Tensor | int | float) or id(it) in self._uploaded for it in outputs):
            self.work.append("the output itself")
