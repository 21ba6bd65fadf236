"""The Python state that kernels keep between calls: noticing it, and getting kernels without it.

Clearing the program cache does not clear a kernel's own caches. A fresh worker would, but with real ttnn it
takes seconds to start, so the kernel's files are imported a second time instead.
"""

from __future__ import annotations

import gc
import inspect
import operator
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cache, partial
from pathlib import Path
from types import CellType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

from opvary.errors import UserError
from opvary.files import bundled_folder
from opvary.kernel_api.loading import is_kernel_module, load_copies
from opvary.kernel_api.registry import Kernel

_CONTAINERS = (
    *(dict, list, set, tuple, deque, WeakKeyDictionary, WeakValueDictionary),
    *(CellType, MethodType, SimpleNamespace, partial, type(cache(print))),
)


class KernelState:
    """The loaded kernels, and copies of them that no call has changed."""

    def __init__(self, loaded: dict[str, Kernel], folders: Sequence[Path]) -> None:
        self.loaded, self._folders = loaded, folders
        self._bundled = bundled_folder("kernels")
        self._prefixes = tuple(str(folder) for folder in (self._bundled, *folders))
        self._stateful_files: set[Path] = set()
        self._copies: dict[str, Kernel] | None = None  # None until needed, and once a call has changed them

    def is_kept_by(self, kernel: Kernel) -> bool:
        """Return whether a call has changed what the kernel's file holds. A decomposition may reach any file."""
        return kernel.file in self._stateful_files if kernel.function else bool(self._stateful_files)

    def without_state(
        self, wanted: Sequence[Kernel], loading: Callable[[], AbstractContextManager[None]]
    ) -> dict[str, Kernel]:
        """Return all kernels, with `wanted` as they were when loaded. Files are imported inside `loading()`."""
        if not any(self._may_keep_state(kernel) for kernel in wanted):
            return self.loaded
        if self._copies is None:
            self._copies = self.loaded
            with_bundled = any(file.parent == self._bundled for file in self._stateful_files)
            with suppress(UserError), loading():  # a file may do something that cannot be done twice
                self._copies = self.loaded | load_copies(self._folders, with_bundled=with_bundled)
        return self._copies

    def _may_keep_state(self, kernel: Kernel) -> bool:
        is_users = kernel.file.parent != self._bundled if kernel.function else bool(self._folders)
        return is_users or self.is_kept_by(kernel)

    @contextmanager
    def watching(self, kernel: Kernel, kernels: dict[str, Kernel], *, always: bool) -> Iterator[None]:
        """Note whether the block changes the kernel's state. Unless `always`, only if it is likely to have any."""
        if not (always or self._may_keep_state(kernel)):
            yield
            return
        reached = [kernel] if kernel.function else list(filter(self._may_keep_state, kernels.values()))
        functions = [(each.function, inspect.unwrap(each.function)) for each in reached if each.function]
        before = self._objects_held_by(functions)
        try:
            yield
        finally:
            after = self._objects_held_by(functions)
            if len(before) != len(after) or any(map(operator.is_not, before, after)):
                self._stateful_files.update(each.file for each in reached)
                self._copies = None

    def _objects_held_by(self, functions: list[Any]) -> list[Any]:
        """Return all that the functions can reach through containers and the kernels' own code, in a fixed order."""
        objects, entered = list(functions), set()
        for value in objects:  # it grows as it is read
            if id(value) not in entered and self._can_hold_state(value):
                entered.add(id(value))
                objects += _contents(value)
        return objects

    def _can_hold_state(self, value: Any) -> bool:
        if isinstance(value, _CONTAINERS):
            return True
        if isinstance(value, ModuleType):
            return str(vars(value).get("__file__")).startswith(self._prefixes)
        if isinstance(value, FunctionType):
            return value.__code__.co_filename.startswith(self._prefixes)
        owner = value if isinstance(value, type) else type(value)
        return is_kernel_module(owner.__module__)


def _contents(value: Any) -> list[Any]:
    if isinstance(value, dict):  # a module's own entries lead into the import system and the builtins
        return [item for key, item in value.items() if not (isinstance(key, str) and key.startswith("__"))]
    if isinstance(value, FunctionType):
        return [vars(value), value.__defaults__, value.__kwdefaults__, value.__closure__, value.__globals__]
    return gc.get_referents(value)
