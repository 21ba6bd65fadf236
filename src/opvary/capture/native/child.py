"""What each Python process under `opvary exec` does as it starts. It needs only the standard library."""

from __future__ import annotations

import atexit
import fcntl
import itertools
import os
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from opvary.capture.native.hooks import CLOSERS, Interception, when_imported

# The mock crashes on these, and has no work to order or repeat. The calls in a trace are still made, once.
_TRACING = ("begin_trace_capture", "end_trace_capture", "execute_trace", "release_trace")
_EVENTS = ("record_event", "wait_for_event", "event_synchronize")
_for_good = ExitStack()


def start(target: str, cache: str | None, journal: str | None, dispatches: bool) -> None:
    if target == "model":
        sys.meta_path.insert(0, _ModelFinder())
        return

    def hook(ttnn: ModuleType) -> None:
        if target == "dry":
            _MockDevice(ttnn, dispatches)
        if journal:
            from opvary.capture.native.journal import JournalWriter
            from opvary.capture.native.recorder import Recorder

            Recorder(JournalWriter(Path(journal))).install(ttnn, _for_good)

    when_imported(hook, _for_good, before=lambda: _take_cache(Path(str(cache))))


def _take_cache(slot: Path) -> None:
    """Two live processes must not share compiled kernels, so all but the first get a folder within."""
    for folder in itertools.chain([slot], (slot / f".process-{number}" for number in itertools.count(1))):
        folder.mkdir(parents=True, exist_ok=True)
        lock = os.open(folder / ".process.lock", os.O_CREAT | os.O_RDWR)
        with suppress(BlockingIOError):
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            os.environ["TT_METAL_CACHE"] = str(folder)
            return
        os.close(lock)


class _ModelFinder:
    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name == "ttnn" else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        from opvary.targets import model

        return model.build()

    def exec_module(self, module: ModuleType) -> None:
        """It is whole when it is made."""


class _MockDevice:
    """Has ttnn check each call and compile nothing, for as long as a device is in use."""

    def __init__(self, ttnn: Any, dispatches: bool) -> None:
        self._graph, self._is_on = ttnn._ttnn.graph, False
        hooks = Interception(ttnn, _for_good)
        hooks.functions(_TRACING + _EVENTS, lambda *_: None)
        if not dispatches:
            hooks.operations(self._around_operation)
            hooks.functions(CLOSERS, self._around_closing)
            atexit.register(self._end)

    def _around_operation(self, name: str, make: Callable[[], Any], args: Any, kwargs: Any) -> Any:
        if not self._is_on:
            self._graph.begin_graph_capture(self._graph.RunMode.NO_DISPATCH)
            self._is_on = True
        return make()

    def _around_closing(self, name: str, make: Callable[[], Any], args: Any, kwargs: Any) -> Any:
        self._end()
        return make()

    def _end(self) -> None:
        if self._is_on:
            self._graph.end_graph_capture()
            self._is_on = False
