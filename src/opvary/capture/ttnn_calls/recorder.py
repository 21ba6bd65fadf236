"""The listener that turns a program's ttnn calls into variations.

It also follows the integers that the program uploads, since positions and page tables define a call, and
detects whether the program depends on values that it read from the mock device.
"""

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

from opvary.capture.ranges import integer_range, without_token_ids
from opvary.data.tensor import FLOAT_DTYPES, InvalidVariation, TensorSpec, Values
from opvary.data.variation import RecordedDevice, Variation, operand_name
from opvary.ttnn_api.convert import chip_of, encode
from opvary.ttnn_api.interceptor import CLOSERS, OPENERS, Interceptor, TtnnCall, watch_semaphores
from opvary.ttnn_api.mesh import is_distributed, mesh_of_call, mesh_of_device
from opvary.ttnn_api.signatures import INDEXING, TRANSFERS, signature_table

_MAX_ELEMENTS = 2**16
_MAX_TENSORS = 1024
_FROM_TORCH = ("from_torch", "as_tensor")
_COPIES = ("copy_host_to_device_tensor", "copy")  # from the first argument into the second
_VALUE_PRESERVING_OPS = """to_device to_layout to_memory_config reshape view squeeze unsqueeze unsqueeze_to_4D clone move
reallocate typecast tilize untilize interleaved_to_sharded sharded_to_interleaved reshard to""".split()  # noqa: SIM905
# The arguments whose integers define the call: positions, lengths, bounds and page tables. Any other integer
# tensor may be the user's data.
_DEFINING_ARGUMENT = re.compile(
    r"(cur_pos|update_idxs|batch_idx|chunk_start_idx|valid_seq_len|kv_actual_isl)_tensor"
    r"|\w+_(table|mapping|offsets?)(_tensor)?|(batch|slot)_id|slot_idx|user_ids|starts?|ends|k"
    r"|cu_window_seqlens|kv_actual_global|valid_global|padding_config|(\w+_)?counts(_tensor)?"
)

# These copy a device tensor into a ttnn tensor on the host.
_DOWNLOADS = ("from_device", "cpu", "copy_device_to_host_tensor")
_TO_TORCH = ("to_torch", "to_torch_with_padded_shape")
# These put the values where they cannot be followed.
_TO_PYTHON = ("to_numpy", "to_list", "item", "dump_tensor", "pearson_correlation_coefficient")
_READING_METHODS = (*_DOWNLOADS, *_TO_TORCH, *_TO_PYTHON)
# torch functions through which the values of the first argument decide nothing. Any other is taken to use them.
_NEUTRAL_FUNCTIONS = frozenset(
    """__get__ __getitem__ __len__ __repr__ size dim numel stride is_contiguous is_floating_point
    to float double bfloat16 half int long cpu detach clone contiguous
    reshape view flatten squeeze unsqueeze permute transpose t""".split()  # noqa: SIM905
)

# These call device operations from C++, where no listener reaches, so they are only counted.
_UNSEEN_METHODS = ("reshape", "to", "pad", "unpad", "pad_to_tile", "unpad_from_tile", "extract_shard")
_DEVICE_CLASSES = ("MeshDevice", "Device")

_read_trackers: weakref.WeakSet[_MockReadTracker] = weakref.WeakSet()


def _holds_integers(tensor: Any) -> bool:
    return hasattr(tensor, "tensor_id") and hasattr(tensor, "padded_shape") and "INT" in tensor.dtype.name


class _UploadedIntegers:
    """Remembers the values of small integer tensors that the program has uploaded.

    Tensors are known by ttnn's id, because holding one would change when its memory is freed.
    """

    def __init__(self) -> None:
        self._integers: OrderedDict[int, list[int]] = OrderedDict()

    def update(self, op: str, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any) -> None:
        """Update the known values after a call has been made."""
        name = op.rpartition(".")[2]
        # Put each op's source before its destination. Alphabetical order does that, except for `host_tensor`.
        keywords = sorted(kwargs, key=lambda keyword: (keyword != "host_tensor", keyword))
        values: list[Any] = [*args, *map(kwargs.get, keywords)]
        tensors = [value for value in values if hasattr(value, "shape") and hasattr(value, "dtype")]
        target = tensors[1] if name in _COPIES and len(tensors) > 1 else result
        for tensor in target if isinstance(target, list | tuple) else [target]:
            if not _holds_integers(tensor):
                continue
            numbers = None
            if name not in _VALUE_PRESERVING_OPS:  # the old values are stale, even if the code below raises
                self._integers.pop(tensor.tensor_id, None)
            if name in _FROM_TORCH and math.prod(tensor.shape) <= _MAX_ELEMENTS:
                numbers = tensors[0].reshape(-1).tolist()
            elif name in _COPIES or name in _VALUE_PRESERVING_OPS:
                numbers = self._integers_of(tensors[0])
            if numbers and len(numbers) == math.prod(tensor.shape) and all(map(math.isfinite, numbers)):
                self._integers[tensor.tensor_id] = numbers
                if len(self._integers) > _MAX_TENSORS:
                    self._integers.popitem(last=False)

    def _integers_of(self, tensor: Any) -> list[int] | None:
        """Return the tensor's integers if they are known or can be read on the host, and otherwise None."""
        if not _holds_integers(tensor):
            return None
        if tensor.tensor_id in self._integers:
            self._integers.move_to_end(tensor.tensor_id)
            return self._integers[tensor.tensor_id]
        if (
            tensor.device() is None
            and not is_distributed(tensor)
            and math.prod(tensor.shape) <= _MAX_ELEMENTS
        ):
            return tensor.to_torch().reshape(-1).tolist()
        return None

    def with_values(self, op: str, name: str, spec: TensorSpec, tensor: Any) -> TensorSpec:
        """Return `spec` with the tensor's integers if they define the call, and otherwise with their range."""
        numbers = None if spec.dtype in FLOAT_DTYPES else self._integers_of(tensor)
        if not numbers:
            return spec
        bits = int(spec.dtype.rpartition("int")[2])
        lowest = 0 if spec.dtype.startswith("u") else -(2 ** (bits - 1))
        stored = tuple((int(number) - lowest) % 2**bits + lowest for number in numbers)
        if _DEFINING_ARGUMENT.fullmatch(name):
            return replace(spec, values=Values("data", stored))
        if "scatter" in op and name == "index":  # they must be distinct, which a range cannot say
            return spec
        return replace(spec, observed=integer_range(min(stored), max(stored)))


def _is_mock_device() -> bool:
    """Return whether ttnn opens the mock in this process. A simulated mesh also needs a cluster file."""
    return "TT_METAL_MOCK_CLUSTER_DESC_PATH" in os.environ and "TT_METAL_SIMULATOR" not in os.environ


class _MockReadTracker:
    """Detects whether a program depends on values read from the mock device, where they are all zero.

    A program that only returns its result is captured whole. One that looks at the values may take another
    path on a real device, even if it makes no further call on this one. In that case `report` is called once,
    with the line of the first read.
    """

    def __init__(self, report: Callable[[str], None]) -> None:
        self._report = report
        self._first_read: str | None = None
        self._has_reported = False
        _read_trackers.add(self)

    def note_dependence(self) -> None:
        """Note that the program did something that an earlier read may have decided."""
        if self._first_read and not self._has_reported:
            self._has_reported = True
            self._report(self._first_read)

    def follow_read(self, name: str, line: str, result: Any, *, is_on_device: bool) -> Any:
        """Note a call of one of `_READING_METHODS`, and return the result to give to the program."""
        if is_on_device:
            self._first_read = self._first_read or line
        if not self._first_read or self._has_reported or name in _DOWNLOADS:
            return result
        if name in _TO_TORCH:
            return result.as_subclass(_mock_values_class())
        self.note_dependence()
        return result


def _unwrap_mock_values(value: Any) -> Any:
    """Return an argument as ttnn expects it. Passing on values that were read counts as using them."""
    if type(value).__name__ != "MockValues":
        return value
    _note_mock_values_used()
    torch = sys.modules["torch"]
    with torch._C.DisableTorchFunctionSubclass():
        return value.as_subclass(torch.Tensor)


def _note_mock_values_used() -> None:
    for tracker in list(_read_trackers):
        tracker.note_dependence()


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
            _note_mock_values_used()
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **(kwargs or {}))

        def as_subclass(self, cls: Any) -> Any:
            if cls is not MockValues:  # the values cannot be followed any further
                _note_mock_values_used()
            return super().as_subclass(cls)

        def __format__(self, specification: str) -> str:
            return format(_unwrap_mock_values(self), specification)  # torch formats no subclass as a number

        def __reduce_ex__(self, protocol: Any) -> Any:
            return _unwrap_mock_values(self).__reduce_ex__(protocol)

        def __deepcopy__(self, memo: Any) -> Any:
            return self.clone()

    return MockValues


class CallSink(Protocol):
    """Receives what a `TtnnRecorder` sees, from one thread at a time."""

    def record_call(self, variation: Variation, line: str, program_cache: int = 0) -> None:
        """Record a call that is about to be made from this source line.

        Calls of one process with the same `program_cache` were made on the same open device.
        """

    def record_end(self, variation_id: str, *, raised: bool) -> None:
        """Record that a call has returned or raised."""

    def record_unseen(self, name: str, line: str) -> None:
        """Record a call whose device operations cannot be intercepted."""

    def record_stop(self, reason: str) -> None:
        """Record that the program stopped early."""

    def record_read_back(self, line: str) -> None:
        """Record that the program depends on values that it read from the mock device at this line."""


class TtnnRecorder:
    """Reports each ttnn call to a sink before it is made, so that a call that hangs is recorded too.

    `around_call` returns a context manager, which is entered around each call.
    """

    def __init__(
        self, sink: CallSink, around_call: Callable[[], AbstractContextManager[Any]] = nullcontext
    ) -> None:
        self.saw_ttnn = False
        self._sink, self._around_call = sink, around_call
        self._lock = threading.RLock()
        self._uploads = _UploadedIntegers()
        self._mock_reads = _MockReadTracker(self._report_read_back)
        self._device_params: dict[str, int | str] = {}
        self._recorded_devices: dict[int, RecordedDevice] = {}
        self._devices_closed = 0

    def install(self, ttnn: ModuleType, cleanup: ExitStack) -> None:
        """Record ttnn's calls until `cleanup` is closed."""
        if "decorators" not in vars(ttnn):
            warnings.warn(
                "calls can be captured only from real ttnn, not from the `model` target", stacklevel=2
            )
            return
        self._ttnn = ttnn
        self._is_mock = _is_mock_device()
        watch_semaphores(ttnn, cleanup)
        interceptor = cleanup.enter_context(Interceptor(ttnn, self._on_call))
        interceptor.operations()
        interceptor.methods(_UNSEEN_METHODS + _READING_METHODS)
        interceptor.functions(("execute_trace", *OPENERS, *CLOSERS))

    def watch_exceptions(self, cleanup: ExitStack) -> None:
        """Mark the capture as stopped if an exception ends a thread or the process, whatever the exit status."""
        process_hook, thread_hook = sys.excepthook, threading.excepthook

        def on_process_error(error_type: type[BaseException], error: BaseException, traceback: Any) -> None:
            with self._lock:
                self._sink.record_stop(f"the program raised {error_type.__name__}")
            process_hook(error_type, error, traceback)

        def on_thread_error(failure: threading.ExceptHookArgs) -> None:
            if failure.exc_type is not SystemExit:
                with self._lock:
                    self._sink.record_stop(f"a thread raised {failure.exc_type.__name__}")
            thread_hook(failure)

        sys.excepthook, threading.excepthook = on_process_error, on_thread_error
        cleanup.callback(setattr, sys, "excepthook", process_hook)
        cleanup.callback(setattr, threading, "excepthook", thread_hook)

    def _on_call(self, call: TtnnCall, proceed: Callable[[], Any]) -> Any:
        short_name = call.name.rpartition(".")[2]
        if short_name in OPENERS + CLOSERS:
            self._note_device_params(call.kwargs)
            self._devices_closed += short_name in CLOSERS
            return proceed()
        self.saw_ttnn = True
        if self._is_mock:
            call.args = tuple(map(_unwrap_mock_values, call.args))
            call.kwargs = {name: _unwrap_mock_values(value) for name, value in call.kwargs.items()}
        with self._around_call():
            is_method = call.name.startswith("ttnn.Tensor.") and call.name != INDEXING
            if short_name in _READING_METHODS:
                result = self._read(call, proceed)
            elif is_method or short_name == "execute_trace":
                result = self._count_as_unseen(call, proceed)
            elif call.name in TRANSFERS:
                result = proceed()
            else:
                result = self._record(call, proceed)
            with self._lock, suppress(Exception):  # recording must never stop the program
                self._uploads.update(call.name, call.args, call.kwargs, result)
        return result

    def _record(self, call: TtnnCall, proceed: Callable[[], Any]) -> Any:
        """Make the call, reporting its start and its end to the sink."""
        with self._lock:
            try:
                variation = self._to_variation(call)
            except Exception as error:
                variation = _incomplete_variation(call, f"{type(error).__name__}: {error}")
            if variation:
                self._mock_reads.note_dependence()
                self._sink.record_call(variation, _source_line(call), self._devices_closed)
        if variation is None:
            return proceed()
        raised = True
        try:
            result = proceed()
            raised = False
        finally:
            with self._lock:
                self._sink.record_end(variation.id, raised=raised)
        return result

    def _read(self, call: TtnnCall, proceed: Callable[[], Any]) -> Any:
        """Make a call that reads a tensor's values, and track them if they come from the mock device."""
        result = proceed()
        if not self._is_mock:
            return result
        is_on_device = self._device_of(call) is not None
        return self._mock_reads.follow_read(
            call.name.rpartition(".")[2], _source_line(call), result, is_on_device=is_on_device
        )

    def _report_read_back(self, line: str) -> None:
        with self._lock:
            self._sink.record_read_back(line)

    def _count_as_unseen(self, call: TtnnCall, proceed: Callable[[], Any]) -> Any:
        """Make a call whose device operations cannot be intercepted, and count it if it ran on the device."""
        result = proceed()
        with self._lock, suppress(Exception):
            if not call.name.startswith("ttnn.Tensor.") or call.args[0].device() is not None:
                self._sink.record_unseen(call.name, _source_line(call))
        return result

    def _note_device_params(self, kwargs: dict[str, Any]) -> None:
        """Remember the options of a call that opens a device. A call that closes one clears them."""
        self._recorded_devices.clear()
        self._device_params = {
            name: value for name, value in kwargs.items() if type(value) is int and name != "device_id"
        }
        if (dispatch := kwargs.get("dispatch_core_config")) is not None:
            self._device_params["dispatch_core_config"] = f"{dispatch.type.name} {dispatch.axis.name}"

    def _to_variation(self, call: TtnnCall) -> Variation | None:
        """Return the call as a variation, or None if it works on the host."""
        device = self._device_of(call)
        if device is None:
            return None
        recorded_device = self._describe_device(device)
        try:
            op, _, args, schema = call.encoded
            if recorded_device.mesh:
                recorded_device = replace(recorded_device, mesh=mesh_of_call(device, call.tensors))
        except InvalidVariation as error:
            return replace(_incomplete_variation(call, str(error)), device=recorded_device)
        # By ttnn's id, since an in-place op returns a new handle of its input. A view may have that id too.
        first_names: dict[tuple[int, tuple[int, ...]], str] = {}

        def with_values(name: str, value: Any, live: Any, position: int | None = None) -> Any:
            if isinstance(value, list) and any(isinstance(item, TensorSpec) for item in value):
                return [with_values(name, item, live[index], index) for index, item in enumerate(value)]
            if not isinstance(value, TensorSpec):
                return value
            operand = operand_name(name, position)
            first = first_names.setdefault((live.tensor_id, value.shape), operand)
            spec = replace(value, same_as=None if first == operand else first)
            return self._uploads.with_values(op, name, spec, live)

        args = {name: with_values(name, value, call.arguments[name]) for name, value in args.items()}
        args = without_token_ids(op.rpartition(".")[2], args)
        return Variation(op, args, schema=schema, device=recorded_device)

    def _device_of(self, call: TtnnCall) -> Any:
        return next(self._find_devices([*call.args, *call.kwargs.values()]), None)

    def _find_devices(self, values: Iterable[Any]) -> Iterator[Any]:
        for value in values:
            if isinstance(value, list | tuple):
                yield from self._find_devices(value)
            elif type(value).__name__ in _DEVICE_CLASSES:
                yield value
            elif isinstance(value, self._ttnn.Tensor) and (device := value.device()) is not None:
                yield device

    def _describe_device(self, device: Any) -> RecordedDevice:
        """Return the device's chip, cores, options and mesh shape, as a variation stores them."""
        if device.id() not in self._recorded_devices:
            # Read from the device, which may have been opened before the capture began.
            l1_small_size = self._ttnn.get_memory_view(
                device, self._ttnn.BufferType.L1_SMALL
            ).total_bytes_per_bank
            mesh, grid = mesh_of_device(device), device.compute_with_storage_grid_size()
            self._recorded_devices[device.id()] = RecordedDevice(
                chip_of(device),
                self._device_params | {"l1_small_size": l1_small_size},
                mesh,
                (grid.x, grid.y),
                device.dram_grid_size().x,
            )
        return self._recorded_devices[device.id()]


def _source_line(call: TtnnCall) -> str:
    return f"{short_path(call.location.file)}:{call.location.line}"


@lru_cache(maxsize=1024)
def short_path(file: str) -> str:
    path = Path(file).absolute()
    return str(path.relative_to(Path.cwd())) if path.is_relative_to(Path.cwd()) else path.name


def _incomplete_variation(call: TtnnCall, reason: str) -> Variation:
    """Return an incomplete variation with the arguments that can be encoded.

    Keeping them makes such calls distinct, and lets a user complete them by hand.
    """

    def encode_or_describe(value: Any) -> Any:
        is_host_array = hasattr(value, "tolist") and getattr(value, "ndim", 0) > 0  # it may hold token ids
        if not is_host_array:
            with suppress(Exception):
                return encode(value)
        return f"<{type(value).__name__}>"

    args = {name: encode_or_describe(value) for name, value in call.arguments.items()}
    op = signature_table()["aliases"].get(call.name, call.name)
    with suppress(Exception):  # the arguments may be of any type
        args = without_token_ids(op.rpartition(".")[2], args)
    return Variation(op, args, incomplete=reason.partition("\n")[0][:300])
