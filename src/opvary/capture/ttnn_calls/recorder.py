"""The listener that turns a program's ttnn calls into variations, and follows what it uploads and reads back."""

from __future__ import annotations

import math
import os
import re
import sys
import threading
import warnings
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from dataclasses import replace
from functools import cache, lru_cache
from pathlib import Path
from types import ModuleType
from typing import Any, Protocol

from opvary.capture.ranges import integer_range
from opvary.data.tensor import FLOAT_DTYPES, InvalidVariation, TensorSpec, Values
from opvary.data.variation import RecordedDevice, Variation
from opvary.ttnn_api.convert import chip_of, encode
from opvary.ttnn_api.interceptor import CLOSERS, OPENERS, Interceptor, TtnnCall
from opvary.ttnn_api.signatures import INDEXING, TRANSFERS, table

_MAX_ELEMENTS = 2**16
_MAX_TENSORS = 1024
_FROM_TORCH = ("from_torch", "as_tensor")
_COPIES = ("copy_host_to_device_tensor", "copy")  # from the first argument into the second
_KEEP_VALUES = """to_device to_layout to_memory_config reshape view squeeze unsqueeze unsqueeze_to_4D clone move
reallocate typecast tilize untilize interleaved_to_sharded sharded_to_interleaved reshard to""".split()  # noqa: SIM905
# The arguments whose integers define the call: positions, lengths, bounds and page tables. Any other integer
# tensor may be the user's data.
_DEFINING_ARGUMENT = re.compile(
    r"(cur_pos|update_idxs|batch_idx|chunk_start_idx|valid_seq_len|kv_actual_isl)_tensor"
    r"|\w+_(table|mapping|offsets?)(_tensor)?|(batch|slot)_id|slot_idx|user_ids|starts?|ends|k"
    r"|cu_window_seqlens|kv_actual_global|valid_global|padding_config|(\w+_)?counts(_tensor)?"
)


def _holds_integers(tensor: Any) -> bool:
    return hasattr(tensor, "tensor_id") and hasattr(tensor, "padded_shape") and "INT" in tensor.dtype.name


class Uploads:
    """Knows a tensor by ttnn's id for it: holding it would change when its memory is freed."""

    def __init__(self) -> None:
        self._numbers: OrderedDict[int, list[int]] = OrderedDict()

    def follow(self, op: str, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any) -> None:
        """See a call that has been made."""
        name = op.rpartition(".")[2]
        # By name, each of these ops has its source before its destination, but for the one with a host tensor.
        keywords = sorted(kwargs, key=lambda it: (it != "host_tensor", it))
        given: list[Any] = [
            it for it in (*args, *map(kwargs.get, keywords)) if hasattr(it, "shape") and hasattr(it, "dtype")
        ]
        target = given[1] if name in _COPIES and len(given) > 1 else result
        for tensor in target if isinstance(target, list | tuple) else [target]:
            if not _holds_integers(tensor):
                continue
            numbers = None
            if name not in _KEEP_VALUES:  # whatever goes wrong below, these are stale
                self._numbers.pop(tensor.tensor_id, None)
            if name in _FROM_TORCH and math.prod(tensor.shape) <= _MAX_ELEMENTS:
                numbers = given[0].reshape(-1).tolist()
            elif name in _COPIES or name in _KEEP_VALUES:
                numbers = self._numbers_of(given[0])
            if numbers and len(numbers) == math.prod(tensor.shape) and all(map(math.isfinite, numbers)):
                self._numbers[tensor.tensor_id] = numbers
                if len(self._numbers) > _MAX_TENSORS:
                    self._numbers.popitem(last=False)

    def _numbers_of(self, tensor: Any) -> list[int] | None:
        if not _holds_integers(tensor):
            return None
        if tensor.tensor_id in self._numbers:
            self._numbers.move_to_end(tensor.tensor_id)
            return self._numbers[tensor.tensor_id]
        if tensor.device() is None and math.prod(tensor.shape) <= _MAX_ELEMENTS:
            return tensor.to_torch().reshape(-1).tolist()
        return None

    def described(self, op: str, name: str, spec: TensorSpec, tensor: Any) -> TensorSpec:
        """Add the integers of an argument that defines the call, or else only their range."""
        if spec.dtype in FLOAT_DTYPES or not (numbers := self._numbers_of(tensor)):
            return spec
        bits = int(spec.dtype.rpartition("int")[2])
        least = 0 if spec.dtype.startswith("u") else -(2 ** (bits - 1))
        held = tuple((int(number) - least) % 2**bits + least for number in numbers)
        if _DEFINING_ARGUMENT.fullmatch(name):
            return replace(spec, values=Values("data", held))
        if "scatter" in op and name == "index":  # they must be distinct, which a range cannot say
            return spec
        return replace(spec, observed=integer_range(min(held), max(held)))


# Detects whether a program depends on values that it read from the mock device, where they are all zero.
#
# A program that only returns its result is captured whole. One that looks at the values may take another path
# on a real device, even if it makes no further call on this one.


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


# These call device operations from C++, where no listener reaches, so they are only counted.
_UNSEEN_METHODS = ("reshape", "to", "pad", "unpad", "pad_to_tile", "unpad_from_tile", "extract_shard")
_DEVICE_CLASSES = ("MeshDevice", "Device")


class Sink(Protocol):
    """Receives what a `TtnnRecorder` sees, from one thread at a time."""

    def call(self, variation: Variation, line: str) -> None: ...

    def ended(self, name: str, *, raised: bool) -> None: ...

    def unseen(self, name: str, line: str) -> None: ...

    def stopped(self, reason: str) -> None: ...

    def read_back(self, line: str) -> None: ...


class TtnnRecorder:
    """Tells the sink of each call before it is made, so that one which never returns is recorded too."""

    def __init__(self, sink: Sink, aside: Callable[[], AbstractContextManager[Any]] = nullcontext) -> None:
        """`aside` is entered around each operation."""
        self.saw_ttnn = False
        self._sink, self._aside = sink, aside
        self._lock = threading.RLock()
        self._uploads = Uploads()
        self._mock_reads = MockReads(self._report_read_back)
        self._device_params: dict[str, int | str] = {}
        self._origins: dict[int, RecordedDevice] = {}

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
        except InvalidVariation as error:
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

    def _origin(self, device: Any) -> RecordedDevice:
        if device.id() not in self._origins:
            # Read from the device, which may have been opened before the capture began.
            small = self._ttnn.get_memory_view(device, self._ttnn.BufferType.L1_SMALL).total_bytes_per_bank
            mesh = tuple(device.shape) if device.get_num_devices() > 1 else None
            self._origins[device.id()] = RecordedDevice(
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
