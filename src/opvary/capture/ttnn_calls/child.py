"""What each Python process under `opvary exec` does as it starts. It needs only the standard library."""

from __future__ import annotations

import atexit
import fcntl
import itertools
import os
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from importlib import import_module
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from opvary.capture.ttnn_calls.sub_devices import OneSubDevice
from opvary.ttnn_api.interceptor import CLOSERS, Interceptor, TtnnCall, when_imported

# The mock device crashes on these, so they are skipped. The calls inside a trace are still made, once.
_TRACE_FUNCTIONS = ("begin_trace_capture", "end_trace_capture", "execute_trace", "release_trace")
_EVENT_FUNCTIONS = ("record_event", "wait_for_event", "event_synchronize")
# A graph capture keeps about 21 kB for each call until it ends.
_CALLS_PER_CAPTURE = 500
_never_closed = ExitStack()  # the hooks stay until the process exits
_closed_at_exit = ExitStack()


def start(
    target: str,
    arch: str,
    cache: str | None,
    journal: str | None,
    dispatches: bool,
    startup: tuple[str, dict[str, Any]] | None = None,
) -> None:
    """Arrange for `import ttnn` to use `target`, and to record its calls in the folder `journal`, if given.

    `cache` is the folder for compiled kernels. On `dry`, kernels are compiled only if `dispatches` is true.
    `startup` names a module whose `start(ttnn, cleanup, **keywords)` is called once ttnn is imported.
    """

    def start_module(ttnn: ModuleType) -> None:
        if startup:
            import_module(startup[0]).start(ttnn, _closed_at_exit, **startup[1])
            atexit.register(finish)

    if target == "model":
        sys.meta_path.insert(0, _ModelTargetFinder(arch))
        when_imported(start_module, _never_closed)
        return

    def hook(ttnn: ModuleType) -> None:
        start_module(ttnn)  # first, so that its listeners run outermost
        if target == "dry" and not dispatches:
            NoDispatch(ttnn)
        if journal:
            from opvary.capture.ttnn_calls.journal import JournalWriter
            from opvary.capture.ttnn_calls.recorder import TtnnRecorder

            writer = JournalWriter(Path(journal))
            writer.watch_exit()
            recorder = TtnnRecorder(writer)
            recorder.watch_exceptions(_never_closed)
            recorder.install(ttnn, _never_closed)
        # These come last, so that the other listeners still see the calls as the program made them.
        if target != "card":
            OneSubDevice(ttnn)
        if target == "dry":
            Interceptor(ttnn, lambda call, proceed: None).functions(_TRACE_FUNCTIONS + _EVENT_FUNCTIONS)

    when_imported(hook, _never_closed, before=lambda: _claim_kernel_cache(Path(str(cache))))


def finish() -> None:
    """Close what the startup module began. A process that ends with `os._exit` must call this itself."""
    _closed_at_exit.close()


def _claim_kernel_cache(slot: Path) -> None:
    """Lock a folder for this process's compiled kernels, and point ttnn at it.

    Two live processes must not share one, so all but the first get a subfolder of `slot`.
    """
    for folder in itertools.chain([slot], (slot / f".process-{number}" for number in itertools.count(1))):
        folder.mkdir(parents=True, exist_ok=True)
        lock = os.open(folder / ".process.lock", os.O_CREAT | os.O_RDWR)
        with suppress(BlockingIOError):
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            os.environ["TT_METAL_CACHE"] = str(folder)
            return
        os.close(lock)


class _ModelTargetFinder:
    """An import finder that makes `import ttnn` return the `model` target."""

    def __init__(self, arch: str) -> None:
        self._arch = arch

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        # Each search gets a loader of its own, since `when_imported` adds its callbacks to every one found.
        loader: Any = _ModelTargetFinder(self._arch)
        return ModuleSpec(name, loader) if name == "ttnn" else None

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        from opvary.targets import model

        return model.build(self._arch)

    def exec_module(self, module: ModuleType) -> None:
        """Do nothing, since `create_module` returns the complete module."""


class NoDispatch:
    """Runs ttnn's operations in a graph capture without dispatch, which checks each call and compiles nothing."""

    def __init__(self, ttnn: Any) -> None:
        self._graph = ttnn._ttnn.graph
        self._is_capturing = False
        self._calls = 0
        self._program_captures = 0  # while the program has a capture, that one stands in for ours
        interceptor = Interceptor(ttnn, self.on_call)
        interceptor.operations()
        interceptor.functions(CLOSERS)
        interceptor.functions(
            ("begin_graph_capture", "end_graph_capture", "end_graph_capture_to_file"), ttnn.graph
        )
        atexit.register(self._end_capture)

    def on_call(self, call: TtnnCall, proceed: Callable[[], Any]) -> Any:
        name = call.name.rpartition(".")[2]
        is_graph_function = call.name.startswith("ttnn.graph.")
        if threading.current_thread() is not threading.main_thread():
            return proceed() if is_graph_function or name in CLOSERS else self._call_in_own_capture(proceed)
        if name in CLOSERS:
            self._end_capture()
            return proceed()
        if name == "begin_graph_capture":
            return self._begin_program_capture(call, proceed)
        if self._calls >= _CALLS_PER_CAPTURE:
            self._end_capture()
        self._begin_capture()
        self._calls += 1
        result = proceed()
        if is_graph_function and self._program_captures:
            self._program_captures -= 1
            self._begin_capture()
        return result

    def _begin_program_capture(self, call: TtnnCall, proceed: Callable[[], Any]) -> Any:
        """Make the program's capture the outermost, since ttnn records Python's arguments only in that one."""
        self._end_capture()
        call.args = (self._graph.RunMode.NO_DISPATCH,)
        call.kwargs = {name: value for name, value in call.kwargs.items() if name != "run_mode"}
        result = proceed()
        self._program_captures += 1
        return result

    def _begin_capture(self) -> None:
        if not self._is_capturing and not self._program_captures:
            self._graph.begin_graph_capture(self._graph.RunMode.NO_DISPATCH)
            self._is_capturing = True

    def _call_in_own_capture(self, proceed: Callable[[], Any]) -> Any:
        """Make one call in a capture of its own. A capture belongs to its thread, which may end at any time."""
        self._graph.begin_graph_capture(self._graph.RunMode.NO_DISPATCH)
        try:
            return proceed()
        finally:
            self._graph.end_graph_capture()

    def _end_capture(self) -> None:
        if self._is_capturing:
            self._graph.end_graph_capture()
            self._is_capturing, self._calls = False, 0
