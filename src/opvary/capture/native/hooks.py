"""Getting between a program and ttnn, without a change to either."""

from __future__ import annotations

import importlib.util
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import wraps
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from opvary.native.signatures import INDEXING, PYTHON_OPS, TRANSFERS, is_known, table

# Takes the name, a function that makes the call, and the arguments.
Around = Callable[[str, Callable[[], Any], tuple[Any, ...], dict[str, Any]], Any]
OPENERS = ("open_device", "CreateDevice", "CreateDevices", "open_mesh_device")
CLOSERS = ("close_device", "CloseDevice", "CloseDevices", "close_mesh_device")
_HOMES = ("ttnn", "ttnn.device", "ttnn.distributed", "ttnn.distributed.distributed")


class _AfterImport:
    def __init__(self, action: Callable[[ModuleType], None], before: Callable[[], None] | None) -> None:
        self._action, self._before, self._is_looking = action, before, False

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        if name != "ttnn" or self._is_looking:
            return None
        self._is_looking = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._is_looking = False
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_act(module: ModuleType) -> None:
                if self._before:
                    self._before()
                execute(module)
                self._action(module)

            spec.loader.exec_module = execute_and_act
        return spec


def when_imported(
    action: Callable[[ModuleType], None], cleanup: ExitStack, before: Callable[[], None] | None = None
) -> None:
    """Hand ttnn to `action`: now, or as soon as the program has imported it."""
    if (ttnn := sys.modules.get("ttnn")) is not None:
        action(ttnn)
        return
    finder = _AfterImport(action, before)
    sys.meta_path.insert(0, finder)
    cleanup.callback(sys.meta_path.remove, finder)


def _is_a_users_own(operation: Any) -> bool:
    """One that a program has registered with ttnn cannot be replayed, but the calls that it makes can."""
    name = operation.python_fully_qualified_name
    return not (
        operation.is_cpp_operation or name in TRANSFERS or name in table()["aliases"] or is_known(name)
    )


class Interception:
    """Shows `around` each outermost call. What ttnn calls on its way is its own business."""

    def __init__(self, ttnn: ModuleType, cleanup: ExitStack) -> None:
        self._ttnn, self._cleanup = ttnn, cleanup
        self._thread = threading.local()

    def operations(self, around: Around) -> None:
        """ttnn's own hooks see nothing in its default mode, and these classes are behind `@` and `+` too."""
        for kind in (self._ttnn.decorators.FastOperation, self._ttnn.decorators.Operation):
            self._wrap(kind, "__call__", None, around)
        self.functions([name.removeprefix("ttnn.") for name in PYTHON_OPS if name != INDEXING], around)

    def functions(self, names: Any, around: Around) -> None:
        for home in filter(None, map(sys.modules.get, _HOMES)):
            for name in vars(home).keys() & names:
                self._wrap(home, name, f"ttnn.{name}", around)

    def methods(self, names: Any, around: Around) -> None:
        for name in vars(self._ttnn.Tensor).keys() & names:
            self._wrap(self._ttnn.Tensor, name, f"ttnn.Tensor.{name}", around)

    def _wrap(self, owner: Any, attribute: str, name: str | None, around: Around) -> None:
        function, thread = vars(owner)[attribute], self._thread

        @wraps(function)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if getattr(thread, "is_inside", False) or (name is None and _is_a_users_own(args[0])):
                return function(*args, **kwargs)
            called, given = (name, args) if name else (args[0].python_fully_qualified_name, args[1:])
            thread.is_inside = True
            try:
                return around(called, lambda: function(*args, **kwargs), given, kwargs)
            finally:
                thread.is_inside = False

        setattr(owner, attribute, wrapper)
        self._cleanup.callback(setattr, owner, attribute, function)
