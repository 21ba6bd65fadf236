"""Detects whether a program depends on values that it read from the mock device, where they are all zero.

A program that only returns its result is captured whole. One that looks at the values may take another path
on a real device, even if it makes no further call on this one.
"""

from __future__ import annotations

import os
import sys
import weakref
from collections.abc import Callable
from functools import cache
from typing import Any

# These copy a device tensor into a ttnn tensor on the host.
_DOWNLOADS = ("from_device", "cpu", "copy_device_to_host_tensor")
_TO_TORCH = ("to_torch", "to_torch_with_padded_shape")
# These put the values where they cannot be followed.
_TO_PYTHON = ("to_numpy", "to_list", "item", "dump_tensor", "pearson_correlation_coefficient")
READING_METHODS = (*_DOWNLOADS, *_TO_TORCH, *_TO_PYTHON)
# torch functions through which the values of the first argument decide nothing. Any other is taken to use them.
_NEUTRAL_FUNCTIONS = frozenset(
    """__get__ __getitem__ __len__ __repr__ size dim numel stride is_contiguous is_floating_point
    to float double bfloat16 half int long cpu detach clone contiguous
    reshape view flatten squeeze unsqueeze permute transpose t""".split()  # noqa: SIM905
)
_watchers: weakref.WeakSet[MockReads] = weakref.WeakSet()


def is_mock_device() -> bool:
    """Return whether ttnn opens the mock in this process. A simulated mesh also needs a cluster file."""
    return "TT_METAL_MOCK_CLUSTER_DESC_PATH" in os.environ and "TT_METAL_SIMULATOR" not in os.environ


class MockReads:
    """Calls `report` once, with the line of the first read, when the program goes on from a read."""

    def __init__(self, report: Callable[[str], None]) -> None:
        self._report = report
        self._first_read: str | None = None
        self._has_reported = False
        _watchers.add(self)

    def note_dependence(self) -> None:
        """Note that the program did something that an earlier read may have decided."""
        if self._first_read and not self._has_reported:
            self._has_reported = True
            self._report(self._first_read)

    def follow_read(self, name: str, line: str, result: Any, *, is_on_device: bool) -> Any:
        """Note a call of one of `READING_METHODS`, and return the result to give to the program."""
        if is_on_device:
            self._first_read = self._first_read or line
        if not self._first_read or self._has_reported or name in _DOWNLOADS:
            return result
        if name in _TO_TORCH:
            return result.as_subclass(_mock_values_class())
        self.note_dependence()
        return result


def without_mark(value: Any) -> Any:
    """Return an argument as ttnn expects it. Passing on values that were read counts as using them."""
    if type(value).__name__ != "MockValues":
        return value
    _note_use()
    torch = sys.modules["torch"]
    with torch._C.DisableTorchFunctionSubclass():
        return value.as_subclass(torch.Tensor)


def _note_use() -> None:
    for watcher in list(_watchers):
        watcher.note_dependence()


@cache
def _mock_values_class() -> type:
    """Define the class on first use, since a program that reads no tensor need not import torch."""
    import torch
    from torch.utils._pytree import tree_leaves

    class MockValues(torch.Tensor):
        """A tensor that was read from the mock device."""

        @classmethod
        def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            is_marked_elsewhere = any(isinstance(leaf, cls) for leaf in tree_leaves((args[1:], kwargs)))
            if getattr(func, "__name__", "") in _NEUTRAL_FUNCTIONS and not is_marked_elsewhere:
                return super().__torch_function__(func, types, args, kwargs)
            _note_use()
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **(kwargs or {}))

        def __reduce_ex__(self, protocol: Any) -> Any:
            return without_mark(self).__reduce_ex__(protocol)

        def __deepcopy__(self, memo: Any) -> Any:
            return self.clone()

    return MockValues
