"""The dispatch mode that records ATen calls, and the conversion of its records to variations."""

import os
import sys
import threading
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch.utils._python_dispatch import _pop_mode, _push_mode
from torch.utils.weak import WeakIdKeyDictionary

from opvary.capture.dispatch import (
    CallMode,
    Opaque,
    TensorMetadata,
    arguments_by_name,
    has_dynamic_shape,
    hashable_key,
    is_dense,
    map_tensors,
    tensors_of,
)
from opvary.capture.ranges import without_token_ids
from opvary.capture.values import (
    TensorPosition,
    ValueSummary,
    exact_values,
    has_values,
    is_read,
    needed_values,
)
from opvary.data.tensor import DTYPE_BYTES, MAX_RANK, InvalidVariation, TensorSpec, Values, from_number
from opvary.data.variation import Variation, tensors_in
from opvary.ops import canonical, find_op, functional_form, schema_of

_OBSERVED_DTYPES = (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
_OBSERVED_FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
_LIBRARY_FOLDERS = (f"{Path(torch.__file__).parent}{os.sep}", str(Path(__file__).parent))


@dataclass
class CallRecord:
    """All the calls with one op and one set of arguments."""

    op: Any
    args: dict[str, Any]  # each tensor is replaced by its TensorMetadata
    exact_values: dict[TensorPosition, Values]  # of tensors that the call needs element for element
    returns_floats: bool = False
    calling_line: tuple[str, int] | None = None  # set only if the sizes depended on data in every call
    modules: Counter[str] = field(default_factory=Counter)
    summaries: dict[TensorPosition, ValueSummary] = field(default_factory=dict)
    decode_calls: int = 0
    is_private: bool = True  # its integers may be a user's data


@cache
def _decompositions() -> dict[Any, Any]:
    from torch._decomp import core_aten_decompositions

    return dict(core_aten_decompositions().items())


class CallRecorder(CallMode):
    """Runs each ATen call, and keeps one `CallRecord` for each distinct call."""

    def __init__(self, *, decompose: bool, float_ranges: bool) -> None:
        super().__init__()
        self.records: dict[Any, CallRecord] = {}
        self.higher_order_calls: dict[str, Counter[str]] = {}  # by op, then by module
        self._decompose, self._float_ranges = decompose, float_ranges
        self.is_decoding = False
        self.is_private = True
        self.only_in_modules = False
        self._is_recording = False
        self._thread = threading.local()
        self._lock = threading.RLock()
        # The tensors whose sizes depend on data, such as the result of `nonzero`.
        self._data_sized = WeakIdKeyDictionary()

    def install(self, cleanup: ExitStack) -> None:
        """Record this thread, the threads that it starts, and the tasks that it submits to thread pools."""
        super().install(cleanup)
        self._is_recording = True
        cleanup.callback(setattr, self, "_is_recording", False)
        start, submit = threading.Thread.start, ThreadPoolExecutor.submit

        def start_recorded(thread: Any) -> None:
            thread.run = self._wrap_for_thread(thread.run, module="")
            start(thread)

        def submit_recorded(pool: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
            return submit(pool, self._wrap_for_thread(function, self.tracker.current), *args, **kwargs)

        cleanup.enter_context(mock.patch.object(threading.Thread, "start", start_recorded))
        cleanup.enter_context(mock.patch.object(ThreadPoolExecutor, "submit", submit_recorded))

    def _wrap_for_thread(self, function: Callable[..., Any], module: str) -> Callable[..., Any]:
        """Wrap a function so that it runs in this mode. torch keeps a stack of modes for each thread."""
        if not self.tracker.is_tracking:
            return function

        def recorded(*args: Any, **kwargs: Any) -> Any:
            with ExitStack() as cleanup:
                if not self.tracker.is_tracking:
                    cleanup.enter_context(self.tracker.tracking())
                    _push_mode(self)  # `with self` would also set flags that all threads share
                    cleanup.callback(_pop_mode)
                with self.tracker.inside(module) if module else nullcontext():
                    return function(*args, **kwargs)

        return recorded

    @property
    def _decomposing(self) -> list[Any]:
        """The ops that the calling thread is decomposing."""
        return vars(self._thread).setdefault("decomposing", [])

    def call(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        # A thread may outlive the capture, and then still has this mode.
        if not self._is_recording or (self.only_in_modules and not self.tracker.current):
            return op(*args, **kwargs)
        tensors = tensors_of((args, kwargs))
        data_sized = [tensor in self._data_sized for tensor in tensors] if self._data_sized else []
        decomposed = self._record_decomposition(op, args, kwargs) if self._decompose else NotImplemented
        if decomposed is not NotImplemented:
            # The model gets the op's own result, because a decomposition may give other strides.
            result = decomposed if self._decomposing and not op._schema.is_mutable else op(*args, **kwargs)
        else:
            with self._lock:
                record = self._update_record(op, args, kwargs, any(data_sized))
            result = op(*args, **kwargs)
            with self._lock:
                record.modules[self.tracker.current] += 1
                record.decode_calls += self.is_decoding
            record.returns_floats = isinstance(result, torch.Tensor) and result.is_floating_point()
            if "empty" in op._opname and op.namespace == "aten" and has_values(result):
                result.zero_()  # uninitialised memory would otherwise show in the recorded ranges
        if has_dynamic_shape(op, args):
            self._data_sized.update(dict.fromkeys(tensors_of(result)))
        elif any(data_sized):
            fixed_shapes = [
                tensor.shape
                for tensor, sized in zip(tensors, data_sized, strict=True)
                if not sized and is_dense(tensor)
            ]
            self._data_sized.update(
                {tensor: None for tensor in tensors_of(result) if tensor.shape not in fixed_shapes}
            )
        return result

    def on_higher_order_op(self, name: str) -> None:
        self.higher_order_calls.setdefault(name, Counter())[self.tracker.current] += 1

    def _record_decomposition(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Record the op as core ATen ops and return their result, without changing any argument.

        Return NotImplemented if the op is to be recorded as it is.
        """
        if op in self._decomposing or torch.Tag.core in op.tags:
            return NotImplemented
        if op._schema.is_mutable:
            functional_op = find_op(functional_form(str(op)))
            decomposition = None if functional_op is op else functional_op
            out_names = {argument.name for argument in op._schema.arguments if argument.is_out}
            kwargs = {name: value for name, value in kwargs.items() if name not in out_names}
        else:
            decomposition = _decompositions().get(op)
        if op is torch.ops.aten.native_batch_norm.default and args[3] is not None:
            # The schema hides that training changes the running statistics.
            is_training = args[5]
            if is_training:
                decomposition = torch.ops.aten._native_batch_norm_legit.no_stats
                args = (*args[:3], *args[5:])
            else:
                decomposition = torch.ops.aten._native_batch_norm_legit_no_training.default
                args = (*args[:5], *args[6:])
        if decomposition is None:
            return NotImplemented
        self._decomposing.append(op)
        try:
            with self:
                return decomposition(*args, **kwargs)
        finally:
            self._decomposing.pop()

    def _update_record(self, op: Any, args: Any, kwargs: dict[str, Any], data_sized: bool) -> CallRecord:
        """Find or create the call's record, add the values of its tensors, and return it."""
        arguments = op._schema.arguments
        named = arguments_by_name(op, args, kwargs)
        if op._opname in ("as_strided", "as_strided_", "as_strided_copy"):
            named = _rebase_as_strided(named)
        if self.is_private and op.namespace == "aten":
            named = without_token_ids(op._opname, named)
        exact, readable = {}, {}
        for argument in arguments:
            value = named.get(argument.name)
            for index, tensor in enumerate(value if isinstance(value, list | tuple) else (value,)):
                if not isinstance(tensor, torch.Tensor) or not self._should_summarize(tensor, argument.name):
                    continue
                if values := exact_values(op, argument.name, tensor, named):
                    exact[argument.name, index] = values
                elif is_read(op, argument) and has_values(tensor):
                    readable[argument.name, index] = tensor
        key = (op, hashable_key(named), tuple(exact.items()))
        record = self.records.get(key)
        if record is None:
            calling_line = _calling_line() if data_sized else None
            record = self.records[key] = CallRecord(
                op,
                map_tensors(_metadata, named),
                exact,
                calling_line=calling_line,
                is_private=self.is_private,
            )
        elif not data_sized:
            record.calling_line = None
        for position, tensor in readable.items():
            record.summaries.setdefault(position, ValueSummary()).add(tensor)
        return record

    def _should_summarize(self, tensor: torch.Tensor, name: str) -> bool:
        if tensor.dtype in _OBSERVED_FLOATS:
            return self._float_ranges or "mask" in name
        return tensor.dtype in _OBSERVED_DTYPES


def _metadata(tensor: torch.Tensor) -> TensorMetadata | Opaque:
    return TensorMetadata.of(tensor) if is_dense(tensor) else hashable_key(tensor)


def _rebase_as_strided(args: dict[str, Any]) -> dict[str, Any]:
    """Return `as_strided` arguments that stay within the input tensor.

    The op addresses the storage behind its input, which a replay does not have.
    """
    tensor, offset = args["self"], args.get("storage_offset")
    if offset is not None and offset >= tensor.storage_offset():
        offset -= tensor.storage_offset()

    def span(shape: Any, stride: Any) -> int:
        return 1 + sum((size - 1) * step for size, step in zip(shape, stride, strict=True))

    needed = (offset or 0) + span(args["size"], args["stride"])
    if needed > span(tensor.shape, tensor.stride()):
        tensor = torch.empty(needed, dtype=tensor.dtype, device="meta")
    return args | {"self": tensor, "storage_offset": offset}


def _calling_line() -> tuple[str, int]:
    """Return the file and line of the innermost caller outside torch and this package."""
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(_LIBRARY_FOLDERS):
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno


def record_to_variation(record: CallRecord) -> Variation:
    """Return the record as a variation. A call that the format cannot hold is marked incomplete."""
    op = str(record.op)
    declared = None if record.op.namespace == "aten" else str(record.op._schema)
    modules = {name: calls for name, calls in record.modules.items() if name}
    bare = Variation(
        op, {}, sum(record.modules.values()), modules, schema=declared, decode_calls=record.decode_calls
    )
    try:
        schema = schema_of(op, declared)
        given = {
            name: value for name, value in record.args.items() if not schema.parameters[name].is_placement
        }
        args = {name: to_variation_value(value) for name, value in given.items()}
        takes_dtype = "dtype" in schema.parameters and args.get("dtype") is None
        if takes_dtype and record.returns_floats and not any(tensors_in(args)):
            args["dtype"] = "float32"  # torch's default, which narrowing must see
        filled = schema.filled(args)
        args = {name: _with_values(record, (name, 0), value, filled) for name, value in args.items()}
        return canonical(replace(bare, args=args))
    except InvalidVariation as error:
        texts = {name: _value_or_description(value) for name, value in record.args.items()}
        return replace(bare, args=texts, incomplete=str(error))


def describe_higher_order_op(name: str, calls: Counter[str]) -> Variation:
    """Return an incomplete variation that counts the calls of a higher-order op."""
    modules = {module: count for module, count in calls.items() if module}
    reason = "a higher-order op: the calls inside it were not recorded"
    return Variation(f"higher_order.{name}.default", {}, calls.total(), modules, incomplete=reason)


def to_variation_value(value: Any) -> Any:
    """Convert a recorded argument to the form that a variation holds, or raise `InvalidVariation`."""
    if isinstance(value, TensorMetadata):
        if len(value.shape) > MAX_RANK:
            raise InvalidVariation(f"a tensor has more than {MAX_RANK} dimensions")
        if any(type(size) is not int for size in value.shape):
            raise InvalidVariation("a size is symbolic")
        # Normalise the strides of dimensions of size 1, which differ between real and fake tensors.
        stride, reach = list(value.stride), 1
        for dim in reversed(range(len(stride))):
            stride[dim] = reach if value.shape[dim] == 1 else stride[dim]
            reach = max(reach, stride[dim] * value.shape[dim])
        return TensorSpec(value.shape, to_variation_value(value.dtype), tuple(stride))
    if isinstance(value, Opaque):
        raise InvalidVariation(f"an argument is {value.kind}")
    if isinstance(value, list | tuple):
        return [to_variation_value(item) for item in value]
    if isinstance(value, torch.dtype | torch.memory_format | torch.layout):
        name = str(value).removeprefix("torch.")
        if isinstance(value, torch.dtype) and name not in DTYPE_BYTES:
            raise InvalidVariation(f"variations have no dtype {name}")
        return name
    if isinstance(value, bool | int | float):
        return from_number(value)
    if value is None or isinstance(value, str):
        return value
    raise InvalidVariation(f"an argument is of type {type(value).__name__}")


def _value_or_description(value: Any) -> Any:
    """Return the argument as a variation holds it or, failing that, a short description."""
    try:
        return to_variation_value(value)
    except InvalidVariation:
        if isinstance(value, TensorMetadata):
            return f"{value.dtype}{list(value.shape)}"
        return value.kind if isinstance(value, Opaque) else type(value).__name__


def _with_values(record: CallRecord, position: TensorPosition, value: Any, filled: dict[str, Any]) -> Any:
    """Return the argument with each tensor's required and observed values filled in."""
    if isinstance(value, list):
        return [_with_values(record, (position[0], index), item, filled) for index, item in enumerate(value)]
    if not isinstance(value, TensorSpec):
        return value
    summary = record.summaries.get(position)
    observed = summary.values(value.dtype, is_private=record.is_private) if summary else None
    needed = record.exact_values.get(position) or needed_values(
        str(record.op), position, value, observed, filled
    )
    return replace(value, values=needed, observed=None if observed == needed else observed)
