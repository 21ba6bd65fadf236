"""Recording the torch ops of a program, so that they can be replayed without rounding after it ends.

Only the values that no recorded op computes are stored, such as weights and random inputs. Tensors are
recorded as views of buffers, which makes aliases and in-place ops replay as they ran.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cache, wraps
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import _disable_current_modes, _get_current_dispatch_mode_stack

from opvary.capture.dispatch import CallMode, arguments_by_name, is_dense, map_tensors, tensors_of
from opvary.ops import Op, record_of
from opvary.programs.live.store import StoredValues, TensorStore

MAX_STEPS = 200_000
# A checkpoint's tensors may all be views of one mapped file. From this size on, each is stored alone.
_LARGE_STORAGE = 2**24
_EXPORTING_METHODS = ("numpy", "tolist")  # `np.asarray` calls the first


@dataclass(frozen=True)
class View:
    """A tensor, as a part of a buffer."""

    buffer: int
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int


class Buffer(NamedTuple):
    """A tensor's memory. It has `values` unless recorded ops fill it."""

    size: int
    dtype: torch.dtype
    values: StoredValues | None = None


class TorchStep(NamedTuple):
    """One ATen call, with a `View` for each tensor."""

    op: str  # such as "addmm.default"
    args: dict[str, Any]
    inputs: tuple[View, ...]
    outputs: tuple[View, ...]
    module: str

    @property
    def record(self) -> Op:
        return record_of(f"aten.{self.op}")


class TransferStep(NamedTuple):
    """The torch tensor that a ttnn call uploaded or returned."""

    call: int
    view: View
    is_upload: bool


@dataclass
class TorchRecord:
    """What a program did in torch, in order."""

    buffers: list[Buffer] = field(default_factory=list)
    steps: list[TorchStep | TransferStep] = field(default_factory=list)
    is_complete: bool = True  # False if the store or the list of steps filled up
    # What became of the buffers, which shows the tensors that the program means to compare.
    exported: set[int] = field(default_factory=set)  # converted to numpy or to lists
    held: set[int] = field(default_factory=set)  # still in use at the end of the check
    internal: set[int] = field(default_factory=set)  # freed before the outermost module returned


class _RecordFull(Exception):
    pass


@cache
def _record_of(op: Any) -> Op:
    return record_of(f"{op.namespace}.{op._opname}.{op._overloadname}")


@cache
def _is_replayable(op: Any) -> bool:
    if op.namespace != "aten" or torch.Tag.inplace_view in op.tags:
        return False
    if torch.Tag.nondeterministic_seeded in op.tags:
        return _record_of(op).kind == "attention"  # which counts as random because of its optional dropout
    return _record_of(op).kind != "uninitialized"


@cache
def written_arguments(op: Any) -> tuple[str, ...]:
    """Return the names of the arguments whose values an ATen op changes."""
    if torch.Tag.inplace_view in op.tags:
        return ()
    return tuple(arg.name for arg in op._schema.arguments if arg.alias_info and arg.alias_info.is_write)


def _is_readable(tensor: torch.Tensor) -> bool:
    is_plain = type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    return is_plain and tensor.is_cpu and is_dense(tensor) and not tensor.is_conj()


def _is_plain_data(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_plain_data, value))
    if isinstance(value, torch.Tensor):
        return _is_readable(value)
    return value is None or isinstance(
        value, int | float | complex | str | torch.dtype | torch.device | torch.layout | torch.memory_format
    )


class _RecordingMode(CallMode):
    def __init__(self, store: TensorStore) -> None:
        super().__init__()
        self.record = TorchRecord()
        self._store = store
        # For each storage, its buffers by dtype, or by dtype and view for the parts of a large one.
        self._buffers: weakref.WeakKeyDictionary[Any, dict[Any, int]] = weakref.WeakKeyDictionary()
        self._from_device: set[int] = set()
        self._watches: list[weakref.ref[Any]] = []

    def call(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if not self.record.is_complete:
            return op(*args, **kwargs)
        if op.is_view and not _record_of(op).pairs_elements:
            result = op(*args, **kwargs)
            if self._from_device:
                self._note_views_of_results(tensors_of(result))
            return result
        named = arguments_by_name(op, args, kwargs)
        written = [tensor for name in written_arguments(op) for tensor in tensors_of(named.get(name))]
        if not _is_replayable(op) or "out" in named or not all(map(_is_plain_data, named.values())):
            for tensor in filter(_is_readable, written):
                self._buffers.pop(tensor.untyped_storage(), None)
            return op(*args, **kwargs)

        inputs: list[View] = []

        def input_view(tensor: torch.Tensor) -> View:
            is_written = any(tensor is other for other in written)
            fills_storage = tensor.nbytes == tensor.untyped_storage().nbytes()
            is_overwritten = is_written and fills_storage and _record_of(op).overwrites
            if is_overwritten:
                self._buffers.pop(tensor.untyped_storage(), None)
            inputs.append(self._view(tensor, is_read=not is_overwritten, is_written=is_written))
            return inputs[-1]

        try:
            recorded = map_tensors(input_view, named)
        except _RecordFull:
            self.record.is_complete = False
            return op(*args, **kwargs)
        result = op(*args, **kwargs)
        outputs = tensors_of(result)
        is_comparison = len(inputs) > 1 and any(view.buffer in self._from_device for view in inputs)
        if (outputs or written or is_comparison) and all(map(_is_readable, outputs)):
            views = tuple(self._view(tensor, is_read=False) for tensor in outputs)
            name = f"{op._opname}.{op._overloadname}"
            self._append(TorchStep(name, recorded, tuple(inputs), views, self.tracker.current))
            if any(view.buffer in self._from_device for view in inputs):
                self._from_device.update(view.buffer for view in views)
        return result

    def note_transfer(self, call: int, tensor: Any, *, is_upload: bool) -> None:
        if not (self.record.is_complete and isinstance(tensor, torch.Tensor) and _is_readable(tensor)):
            return
        if not is_upload:
            self._buffers.pop(tensor.untyped_storage(), None)
        try:
            view = self._view(tensor, is_read=True)
        except _RecordFull:
            self.record.is_complete = False
            return
        self._append(TransferStep(call, view, is_upload))
        if not is_upload:
            self._from_device.add(view.buffer)

    def note_export(self, tensor: torch.Tensor) -> None:
        if _is_readable(tensor):
            self.record.exported.update(self._buffers.get(tensor.untyped_storage(), {}).values())

    def note_held_buffers(self) -> None:
        self.record.held = {number for known in list(self._buffers.values()) for number in known.values()}

    def _note_freed(self, number: int) -> None:
        if self.tracker.current:
            self.record.internal.add(number)

    def _note_views_of_results(self, tensors: list[torch.Tensor]) -> None:
        """Record slices and permutations of the port's results, which no later op may ever read."""
        for tensor in filter(_is_readable, tensors):
            buffer = self._buffers.get(tensor.untyped_storage(), {}).get(tensor.dtype)
            if buffer in self._from_device:
                view = self._view(tensor, is_read=False)
                self._append(TorchStep("alias.default", {"self": view}, (view,), (), self.tracker.current))

    def _append(self, step: TorchStep | TransferStep) -> None:
        self.record.steps.append(step)
        if len(self.record.steps) >= MAX_STEPS:
            self.record.is_complete = False

    def _view(self, tensor: torch.Tensor, *, is_read: bool, is_written: bool = False) -> View:
        """Return a tensor's view. If it `is_read` and no recorded op computed it, its values are stored."""
        storage, shape, stride = tensor.untyped_storage(), tuple(tensor.shape), tensor.stride()
        known, offset = self._buffers.setdefault(storage, {}), int(tensor.storage_offset())
        size = storage.nbytes() // tensor.element_size()
        if is_written:
            for key in known.keys() - {tensor.dtype}:
                del known[key]
        if tensor.dtype in known and self.record.buffers[known[tensor.dtype]].size == size:
            return View(known[tensor.dtype], shape, stride, offset)

        span = 1 + sum((length - 1) * step for length, step in zip(shape, stride, strict=True))
        if is_read and not is_written and size > _LARGE_STORAGE and 0 < span < size // 2:
            key = (tensor.dtype, offset, span)
            if key not in known:
                known[key] = self._add_buffer(tensor, offset, span, is_stored=True)
            return View(known[key], shape, stride, 0)
        known[tensor.dtype] = self._add_buffer(tensor, 0, size, is_stored=is_read)
        return View(known[tensor.dtype], shape, stride, offset)

    def _add_buffer(self, tensor: torch.Tensor, offset: int, size: int, *, is_stored: bool) -> int:
        values = None
        if is_stored:
            with torch._C.DisableTorchFunctionSubclass():
                values = self._store.put(tensor.detach().as_strided((size,), (1,), offset))
            if values is None:
                raise _RecordFull
        self.record.buffers.append(Buffer(size, tensor.dtype, values))
        number = len(self.record.buffers) - 1
        if self.tracker.current and not is_stored:
            self._watches.append(weakref.ref(tensor.untyped_storage(), lambda _: self._note_freed(number)))
        return number


class ReferenceRecorder:
    """A context manager that records the torch ops of the thread that enters it."""

    def __init__(self, store: TensorStore) -> None:
        self._mode = _RecordingMode(store)
        self._cleanup = ExitStack()
        self._thread: int | None = None

    def __enter__(self) -> ReferenceRecorder:
        self._thread = threading.get_ident()
        # The mode's own `install` turns torch's fast attention off, which would change the program's results.
        self._mode.tracker.install(self._cleanup)
        self._cleanup.enter_context(self._mode)
        for name in _EXPORTING_METHODS:
            self._watch_exports(name)
        return self

    def _watch_exports(self, name: str) -> None:
        """Wrap a method that no dispatch mode sees. A function mode would turn torch's fast attention off."""
        method = getattr(torch.Tensor, name)

        @wraps(method)
        def export(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            if self._mode in _get_current_dispatch_mode_stack():
                self._mode.note_export(tensor)
            return method(tensor, *args, **kwargs)

        if name in vars(torch.Tensor):
            self._cleanup.callback(setattr, torch.Tensor, name, method)
        else:
            self._cleanup.callback(delattr, torch.Tensor, name)
        setattr(torch.Tensor, name, export)

    def __exit__(self, *exception: object) -> None:
        self._cleanup.close()
        self._thread = None

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Leave out the torch work of this block."""
        with _disable_current_modes():
            yield

    def note_upload(self, call: int, tensor: Any) -> None:
        """Note that a ttnn call uploads this tensor of the program's."""
        self._note_transfer(call, tensor, is_upload=True)

    def note_download(self, call: int, tensor: Any) -> None:
        """Note that a ttnn call returned this tensor to the program."""
        self._note_transfer(call, tensor, is_upload=False)

    def finish(self) -> TorchRecord:
        """Return the record so far, which can be pickled."""
        self._mode.note_held_buffers()
        return self._mode.record

    def _note_transfer(self, call: int, tensor: Any, *, is_upload: bool) -> None:
        if threading.get_ident() == self._thread:
            with self.paused():
                self._mode.note_transfer(call, tensor, is_upload=is_upload)
