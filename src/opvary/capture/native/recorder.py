"""The listener that turns each ttnn call of a program into a variation."""

from __future__ import annotations

import sys
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from types import ModuleType
from typing import Any, Protocol

from opvary.capture.native.mock_reads import READING_METHODS, MockReads, is_mock_device, without_mark
from opvary.capture.native.uploads import Uploads
from opvary.native.encode import chip_of, encode
from opvary.native.interceptor import CLOSERS, OPENERS, Interceptor, TtnnCall
from opvary.native.signatures import INDEXING, TRANSFERS, table
from opvary.variation import Invalid, Origin, TensorSpec, Variation

# These call device operations from C++, where no listener reaches, so they are only counted.
_UNSEEN_METHODS = ("reshape", "to", "pad", "unpad", "pad_to_tile", "unpad_from_tile", "extract_shard")
_DEVICE_CLASSES = ("MeshDevice", "Device")


class Sink(Protocol):
    """Receives what a `Recorder` sees, from one thread at a time."""

    def call(self, variation: Variation, line: str) -> None: ...

    def ended(self, name: str, *, raised: bool) -> None: ...

    def unseen(self, name: str, line: str) -> None: ...

    def stopped(self, reason: str) -> None: ...

    def read_back(self, line: str) -> None: ...


class Recorder:
    """Tells the sink of each call before it is made, so that one which never returns is recorded too."""

    def __init__(self, sink: Sink, aside: Callable[[], AbstractContextManager[Any]] = nullcontext) -> None:
        """`aside` is entered around each operation."""
        self.saw_ttnn = False
        self._sink, self._aside = sink, aside
        self._lock = threading.RLock()
        self._uploads = Uploads()
        self._mock_reads = MockReads(self._report_read_back)
        self._device_params: dict[str, int | str] = {}
        self._origins: dict[int, Origin] = {}

    def install(self, ttnn: ModuleType, cleanup: ExitStack) -> None:
        """Record ttnn's calls until `cleanup` is closed."""
        if "decorators" not in vars(ttnn):
            warnings.warn("only real ttnn's calls can be captured, and this is a stand-in", stacklevel=2)
            return
        self._ttnn = ttnn
        self._is_mock = is_mock_device()
        interceptor = cleanup.enter_context(Interceptor(ttnn, self._on_call))
        interceptor.operations()
        interceptor.methods(_UNSEEN_METHODS + READING_METHODS)
        interceptor.functions(("execute_trace", *OPENERS, *CLOSERS))

    def watch_exceptions(self, cleanup: ExitStack) -> None:
        """Mark the capture as stopped if an exception ends a thread or the process, whatever the exit status."""
        process_hook, thread_hook = sys.excepthook, threading.excepthook

        def on_process_error(error_type: type[BaseException], error: BaseException, traceback: Any) -> None:
            with self._lock:
                self._sink.stopped(f"the program raised {error_type.__name__}")
            process_hook(error_type, error, traceback)

        def on_thread_error(failure: threading.ExceptHookArgs) -> None:
            if failure.exc_type is not SystemExit:
                with self._lock:
                    self._sink.stopped(f"a thread raised {failure.exc_type.__name__}")
            thread_hook(failure)

        sys.excepthook, threading.excepthook = on_process_error, on_thread_error
        cleanup.callback(setattr, sys, "excepthook", process_hook)
        cleanup.callback(setattr, threading, "excepthook", thread_hook)

    def _on_call(self, call: TtnnCall, proceed: Callable[[], Any]) -> Any:
        short_name = call.name.rpartition(".")[2]
        if short_name in OPENERS + CLOSERS:
            self._note_device_params(call.kwargs)
            return proceed()
        self.saw_ttnn = True
        if self._is_mock:
            call.args = tuple(map(without_mark, call.args))
            call.kwargs = {name: without_mark(value) for name, value in call.kwargs.items()}
        with self._aside():
            is_method = call.name.startswith("ttnn.Tensor.") and call.name != INDEXING
            if short_name in READING_METHODS:
                result = self._read(call, proceed)
            elif is_method or short_name == "execute_trace":
                result = self._count_as_unseen(call, proceed)
            elif call.name in TRANSFERS:
                result = proceed()
            else:
                result = self._record(call, proceed)
            with self._lock, suppress(Exception):  # recording must never stop the program
                self._uploads.follow(call.name, call.args, call.kwargs, result)
        return result

    def _record(self, call: TtnnCall, proceed: Callable[[], Any]) -> Any:
        with self._lock:
            try:
                variation = self._variation(call)
            except Exception as error:
                variation = _incomplete(call, f"{type(error).__name__}: {error}")
            if variation:
                self._mock_reads.note_dependence()
                self._sink.call(variation, _line_of(call))
        if variation is None:
            return proceed()
        raised = True
        try:
            result, raised = proceed(), False
        finally:
            with self._lock:
                self._sink.ended(variation.id, raised=raised)
        return result

    def _read(self, call: TtnnCall, proceed: Callable[[], Any]) -> Any:
        result = proceed()
        if not self._is_mock:
            return result
        is_on_device = self._device_of(call) is not None
        return self._mock_reads.follow_read(
            call.name.rpartition(".")[2], _line_of(call), result, is_on_device=is_on_device
        )

    def _report_read_back(self, line: str) -> None:
        with self._lock:
            self._sink.read_back(line)

    def _count_as_unseen(self, call: TtnnCall, proceed: Callable[[], Any]) -> Any:
        result = proceed()
        with self._lock, suppress(Exception):
            if not call.name.startswith("ttnn.Tensor.") or call.args[0].device() is not None:
                self._sink.unseen(call.name, _line_of(call))
        return result

    def _note_device_params(self, kwargs: dict[str, Any]) -> None:
        self._origins.clear()
        self._device_params = {
            name: value for name, value in kwargs.items() if type(value) is int and name != "device_id"
        }
        if (dispatch := kwargs.get("dispatch_core_config")) is not None:
            self._device_params["dispatch_core_config"] = f"{dispatch.type.name} {dispatch.axis.name}"

    def _variation(self, call: TtnnCall) -> Variation | None:
        """Return the call as a variation, or None if it works on the host."""
        device = self._device_of(call)
        if device is None:
            return None
        origin = self._origin(device)
        try:
            op, _, args, schema = call.encoded
        except Invalid as error:
            return replace(_incomplete(call, str(error)), device=origin)
        first_names: dict[int, str] = {}  # by ttnn's id: an in-place op returns a new handle of its input

        def with_values(name: str, value: Any, live: Any, *, is_listed: bool = False) -> Any:
            if isinstance(value, list) and any(isinstance(item, TensorSpec) for item in value):
                return [with_values(name, *pair, is_listed=True) for pair in zip(value, live, strict=True)]
            if not isinstance(value, TensorSpec):
                return value
            first = name if is_listed else first_names.setdefault(live.tensor_id, name)
            spec = replace(value, same_as=None if first == name else first)
            return self._uploads.described(op, name, spec, live)

        args = {name: with_values(name, value, call.arguments[name]) for name, value in args.items()}
        return Variation(op, args, schema=schema, device=origin)

    def _device_of(self, call: TtnnCall) -> Any:
        return next(self._devices([*call.args, *call.kwargs.values()]), None)

    def _devices(self, values: Iterable[Any]) -> Iterator[Any]:
        for value in values:
            if isinstance(value, list | tuple):
                yield from self._devices(value)
            elif type(value).__name__ in _DEVICE_CLASSES:
                yield value
            elif isinstance(value, self._ttnn.Tensor) and (device := value.device()) is not None:
                yield device

    def _origin(self, device: Any) -> Origin:
        if device.id() not in self._origins:
            # Read from the device, which may have been opened before the capture began.
            small = self._ttnn.get_memory_view(device, self._ttnn.BufferType.L1_SMALL).total_bytes_per_bank
            mesh = tuple(device.shape) if device.get_num_devices() > 1 else None
            self._origins[device.id()] = Origin(
                chip_of(device), self._device_params | {"l1_small_size": small}, mesh
            )
        return self._origins[device.id()]


def _line_of(call: TtnnCall) -> str:
    return f"{_short_path(call.location.file)}:{call.location.line}"


@lru_cache(maxsize=1024)
def _short_path(file: str) -> str:
    path = Path(file).absolute()
    return str(path.relative_to(Path.cwd())) if path.is_relative_to(Path.cwd()) else path.name


def _incomplete(call: TtnnCall, reason: str) -> Variation:
    """Keep what can be written down, so that such calls stay distinct and can be completed by hand."""

    def written(value: Any) -> Any:
        is_host_array = hasattr(value, "tolist") and getattr(value, "ndim", 0) > 0  # it may hold token ids
        if not is_host_array:
            with suppress(Exception):
                return encode(value)
        return f"<{type(value).__name__}>"

    args = {name: written(value) for name, value in call.arguments.items()}
    op = table()["aliases"].get(call.name, call.name)
    return Variation(op, args, incomplete=reason.partition("\n")[0][:300])
