"""The listener that judges each ttnn call on the program's own tensors, and logs what it finds.

It only reads tensors. It makes no call on the device, and never stops the program.
"""

from __future__ import annotations

import itertools
import math
import os
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from opvary.data.mesh import MeshShape
from opvary.data.result import Result
from opvary.data.tensor import InvalidVariation
from opvary.data.variation import RecordedDevice, Variation, by_operand_name
from opvary.ops import record_of, schema_for
from opvary.ops.call import flat_outputs, judged_outputs
from opvary.ops.cost import cost, simulator_seconds
from opvary.ops.placement import OUTPUT_NAMES
from opvary.programs.live.judging import (
    Reading,
    describe_call,
    is_stand_in,
    judge_call,
    ordered_tensors,
    placements_of,
    read_tensor,
)
from opvary.programs.live.log import (
    TRACED_CALLS,
    CallEnded,
    CallStarted,
    LogReader,
    LogWriter,
    ProgramEnded,
    SimulatorBudgetSpent,
)
from opvary.programs.live.reference import ReferenceRecorder
from opvary.programs.live.store import TensorStore
from opvary.programs.live.threads import sparing_threads
from opvary.programs.live.trace import SPLIT_BY_CHIP, LiveCall, LiveTensor, Role, Trace
from opvary.programs.live.tracking import (
    TensorTracker,
    TrackedOperand,
    address_of,
    is_unchanged,
    note_changed_inputs,
    note_freed_inputs,
)
from opvary.runner.board_choice import check_fits
from opvary.runner.limits import default_timeout
from opvary.runner.options import RunOptions
from opvary.runner.preparation import Unrunnable
from opvary.runner.protocol import Reply
from opvary.runner.worker.failures import classify
from opvary.ttnn_api.convert import chip_of, member_name
from opvary.ttnn_api.interceptor import Interceptor, Listener, TtnnCall, watch_semaphores
from opvary.ttnn_api.mesh import mesh_of_call, mesh_of_device, placement_of
from opvary.ttnn_api.signatures import INDEXING, TRANSFERS, is_known_op, signature_table

# Why a call's values were not judged.
IN_TRACE = "inside a trace"
NO_REFERENCE = "no reference"
UNREADABLE = "tensors that cannot be read"
NOT_DESCRIBED = "arguments that opvary cannot describe"
TOO_LARGE = "too large for the host"
REPEATED = "repeats that were sampled"
NO_VALUES = "no values, on the mock device or without dispatch"

_ROLES: dict[str, Role] = {
    **dict.fromkeys(("from_torch", "as_tensor"), "upload"),
    **dict.fromkeys(("to_torch", "to_torch_with_padded_shape"), "download"),
    "deallocate": "free",
}
# These write their second tensor.
_COPIES = ("copy_host_to_device_tensor", "copy_host_to_device_tensor_partial", "copy_device_to_host_tensor")
_TRANSFERS = TRANSFERS | {SPLIT_BY_CHIP}
_METHODS = ("reshape", "to", "pad", "unpad", "pad_to_tile", "unpad_from_tile", "extract_shard", "cpu")
_METHODS_OF_STAND_IN = ("__add__", "__sub__", "__mul__", "__truediv__", "__matmul__", "__getitem__")
_TRACE_FUNCTIONS = ("begin_trace_capture", "end_trace_capture", "execute_trace")
_GRAPH_FUNCTIONS = ("begin_graph_capture", "end_graph_capture", "end_graph_capture_to_file")
_CLOSING_FUNCTIONS = ("close_device", "close_mesh_device", "CloseDevice", "CloseDevices")
_MAX_CALLERS = 4
# Past this many elements, or past the calls that a trace holds, only a sample of the repeats is judged.
_ELEMENTS_BEFORE_SAMPLING = 2e10
_SAMPLING_PERIOD = 61  # a prime, so that the sample moves through the layers of a model
_SIMILAR_ERROR = 1.5  # a suspect stands for later calls with up to this many times its error


@dataclass
class _RunningCall:
    call: LiveCall
    operands: dict[str, TrackedOperand]
    is_transfer: bool  # it is no operation, so it has no verdict
    written: dict[str, Any] = field(default_factory=dict)  # the arguments that it writes, by name
    unchecked: str | None = None  # why its values will not be judged
    is_read: bool = True

    @property
    def mesh(self) -> MeshShape | None:
        return self.call.variation.device.mesh if self.call.variation else None


class LiveListener:
    """Checks a program's ttnn calls inside a `with` block, and logs them in `folder`.

    With `judges_all`, repeats are never sampled. Once the calls would take the simulator more than `budget`
    seconds, the rest go to the listener that `past_budget` returns.
    """

    def __init__(
        self,
        ttnn: Any,
        folder: Path,
        options: RunOptions | None = None,
        *,
        judges_all: bool = False,
        budget: float = math.inf,
        past_budget: Callable[[], Listener] | None = None,
        reference: tuple[TensorStore, ReferenceRecorder] | None = None,
    ) -> None:
        self.device: Any = None  # the last one that a call used
        self.is_device_closed = False
        self.chip = RunOptions.arch
        self._ttnn, self._folder, self._given_options = ttnn, folder, options or RunOptions()
        self._judges_all, self._seconds_left, self._past_budget = judges_all, budget, past_budget
        self._owns_reference = reference is None
        self._store, self._reference = reference or new_reference_recorder(folder)
        self._log, self._tracker = LogWriter(folder), TensorTracker()
        self._lock, self._cleanup = threading.RLock(), ExitStack()
        self._indices = itertools.count()
        self._repeats: Counter[tuple[str, str]] = Counter()
        self._representatives: dict[tuple[Any, ...], tuple[int, Result]] = {}
        self._elements_read = 0
        self._is_in_trace = self._is_undispatched = self._is_past_budget = False

    def __enter__(self) -> LiveListener:
        if self._owns_reference:
            self._cleanup.enter_context(self._reference)
        interceptor = self._cleanup.enter_context(Interceptor(self._ttnn, self._on_call))
        interceptor.methods((*_METHODS, *_ROLES))
        if is_stand_in(self._ttnn):
            interceptor.public_functions()
            interceptor.methods(_METHODS_OF_STAND_IN)
        else:
            watch_semaphores(self._ttnn, self._cleanup)
            interceptor.operations()
            interceptor.functions(
                (*_TRACE_FUNCTIONS, *_CLOSING_FUNCTIONS, SPLIT_BY_CHIP.removeprefix("ttnn."))
            )
            interceptor.functions(_GRAPH_FUNCTIONS, self._ttnn.graph)
        return self

    def __exit__(self, *exception: object) -> None:
        self._cleanup.close()
        self._log.write(ProgramEnded(self._reference.finish()))

    def trace(self) -> Trace:
        """Return the calls so far, with their outcomes before any rerun."""
        logs = LogReader(self._folder).read()
        return logs[0].trace() if logs else Trace(self._folder, {}, True)

    @property
    def options(self) -> RunOptions:
        """The options, with the target that ttnn opens in this process."""
        if self._given_options.target == "auto":  # not before the first call: a fixture may choose it
            return replace(self._given_options, target=_current_target(self._ttnn))
        return self._given_options

    def _on_call(self, call: TtnnCall, proceed: Callable[[], Any]) -> Any:
        with self._reference.paused():
            if self._is_past_budget:
                return proceed()
            running = None
            with self._own_work(call):
                running = self._start(call)
            if self._is_past_budget and self._past_budget:
                return self._past_budget()(call, proceed)
            if running is None:
                return proceed()
            try:
                if self.options.target == "sim" and self.device is not None and running.call.variation:
                    check_fits(running.call.variation, self.device)
                returned = proceed()
            except Exception as error:
                self._log_refusal(running.call, error)
                raise
            with self._own_work(call, running.call):
                self._finish(running, call, returned)
            return returned

    @contextmanager
    def _own_work(self, call: TtnnCall, known: LiveCall | None = None) -> Iterator[None]:
        """Shield the program from the listener: an error here leaves the call unchecked."""
        with (
            self._lock,
            torch.no_grad(),
            torch.autocast("cpu", enabled=False),
            sparing_threads(self.options.target),
        ):
            try:
                yield
            except Exception as error:
                unchecked = f"an error in opvary ({type(error).__name__}: {error})".partition("\n")[0]
                with suppress(OSError):
                    self._log.write(CallEnded(known or self._new_call(call), unchecked=unchecked))

    def _new_call(self, call: TtnnCall) -> LiveCall:
        role = _ROLES.get(call.name.rpartition(".")[2], "compute")
        op = signature_table()["aliases"].get(call.name, call.name)
        callers = tuple((file, line) for file, line in call.outer_locations(_MAX_CALLERS))
        return LiveCall(next(self._indices), op, *call.location, role, callers=callers)

    def _start(self, call: TtnnCall) -> _RunningCall | None:
        """Read a call's inputs and log its start. Return None for a function that handles no tensors."""
        name = call.name.rpartition(".")[2]
        if name in _TRACE_FUNCTIONS:
            self._is_in_trace = name == "begin_trace_capture"
            if name == "execute_trace":
                self._log.write(CallEnded(self._new_call(call), unchecked=IN_TRACE))
            return None
        if name in _CLOSING_FUNCTIONS:
            closed = tree_leaves((call.args, call.kwargs))
            self.is_device_closed |= any(device is self.device for device in closed)
            return None
        if name in _GRAPH_FUNCTIONS:
            modes = (getattr(value, "name", None) for value in (*call.args, *call.kwargs.values()))
            self._is_undispatched = "NO_DISPATCH" in modes
            return None
        is_method = call.name.startswith("ttnn.Tensor.") and call.name != INDEXING
        running = self._describe(call, is_transfer=is_method or call.name in _TRANSFERS)
        if running is None:
            return None
        live, variation = running.call, running.call.variation
        seconds = simulator_seconds(variation) if variation else 0
        self._seconds_left -= seconds
        if self._seconds_left < 0:
            self._is_past_budget = True
            self._log.write(SimulatorBudgetSpent(live))
            return None

        if skipped := self._why_not_read(live):
            running.is_read, running.unchecked = False, None if running.is_transfer else skipped
        for label, operand in running.operands.items():
            is_destination = operand.is_written and (name in _COPIES or label.split("[")[0] in OUTPUT_NAMES)
            if live.role != "free" and (
                culprit := operand.handle.check_use(live, label, is_read=not is_destination)
            ):
                self._log.write(culprit)
            if running.is_read and operand.was_allocated and live.role != "free":
                operand.reading = self._read(operand.tensor, running.mesh)
        inputs = [self._input(live, label, operand) for label, operand in running.operands.items()]
        if live.role == "upload":
            inputs = list(self._upload_source(call, live, is_read=running.is_read))
        running.call = replace(live, inputs=tuple(inputs))

        options = self.options
        timeout = options.case_timeout or default_timeout(options.target, cost(variation) if variation else 0)
        test = os.environ.get("PYTEST_CURRENT_TEST", "").rpartition(" ")[0]
        self._log.write(CallStarted(running.call, seconds, timeout, test))
        return running

    def _describe(self, call: TtnnCall, *, is_transfer: bool) -> _RunningCall | None:
        """Find a call's variation, its tensors, and those of them that it writes."""
        variation = unchecked = None
        if not is_transfer:
            try:
                variation, tensors = describe_call(call)
            except Exception:  # ttnn raises errors of any type for a freed tensor
                unchecked = NOT_DESCRIBED
        if variation is None:
            arguments = by_operand_name(
                {
                    name: list(value) if isinstance(value, tuple) else value
                    for name, value in call.arguments.items()
                }
            )
            tensors = {
                name: value for name, value in arguments.items() if isinstance(value, self._ttnn.Tensor)
            }
            if not (tensors or is_transfer or is_known_op(call.name)):
                return None

        written = {}
        if variation:
            written = {name: call.arguments[name] for name in _written_arguments(variation)}
        elif call.name.rpartition(".")[2] in _COPIES:
            destination = "device_tensor" if "host_to_device" in call.name else "host_tensor"
            destination = destination if destination in tensors else list(tensors)[1]
            written = {destination: tensors[destination]}
        operands = {}
        for label, tensor in tensors.items():
            is_allocated = tensor.is_allocated()
            if is_allocated and tensor.device() is not None:
                self._note_device(tensor.device())
            is_written = label.partition("[")[0] in written
            handle = self._tracker.handle_of(tensor)
            operands[label] = TrackedOperand(tensor, handle, address_of(tensor), is_allocated, is_written)
        mesh = None
        try:
            mesh = self._mesh_of(
                call, [operand.tensor for operand in operands.values() if operand.was_allocated]
            )
        except InvalidVariation:
            unchecked = UNREADABLE
        if variation and self.device is not None:
            variation = replace(variation, device=RecordedDevice(self.chip, mesh=mesh))
        live = replace(self._new_call(call), variation=variation)
        return _RunningCall(live, operands, is_transfer, written, unchecked)

    def _note_device(self, device: Any) -> None:
        if device is not self.device:
            self.device, self.chip, self.is_device_closed = device, chip_of(device), False

    def _mesh_of(self, call: TtnnCall, tensors: list[Any]) -> MeshShape | None:
        """Return the mesh that a call runs on, by its tensors or, if it creates one, by its device argument."""
        devices = [*(tensor.device() for tensor in tensors), *call.args, *call.kwargs.values()]
        device = next(filter(mesh_of_device, devices), None)
        if device is None:
            return None
        self._note_device(device)
        return mesh_of_call(device, tensors)

    def _why_not_read(self, call: LiveCall) -> str | None:
        if self._is_in_trace:
            return IN_TRACE
        if self._is_undispatched or self.options.target == "dry":
            return NO_VALUES
        key = call.variation.id if call.variation else call.op, call.place
        self._repeats[key] += 1
        repeats = self._repeats[key]
        is_long = call.index >= TRACED_CALLS or self._elements_read > _ELEMENTS_BEFORE_SAMPLING
        is_sampled = repeats <= 2 or repeats % _SAMPLING_PERIOD == 0
        return REPEATED if is_long and not (is_sampled or self._judges_all) else None

    def _read(self, tensor: Any, mesh: MeshShape | None) -> Reading | None:
        try:
            reading = read_tensor(tensor).on_every_chip(mesh)
        except Exception:  # such as a tensor on only some chips of a mesh
            return None
        self._elements_read += reading.values.numel()
        return reading

    def _live_tensor(self, call: LiveCall, name: str, tensor: Any, reading: Reading | None) -> LiveTensor:
        is_kept = reading is not None and call.index < TRACED_CALLS
        values = self._store.put(reading.values) if reading and is_kept else None
        padding = reading.padding if reading else None
        live = LiveTensor(name, tuple(tensor.shape), member_name(tensor.dtype), values, padding=padding)
        if reading and reading.mesh:
            return replace(
                live, shape=tuple(reading.values.shape), mesh=reading.mesh, placement=placement_of(tensor)
            )
        return live

    def _input(self, call: LiveCall, name: str, operand: TrackedOperand) -> LiveTensor:
        tensor = self._live_tensor(call, name, operand.tensor, operand.reading)
        padded_by = None if tensor.padding is None else operand.handle.buffer.padded_by
        return replace(tensor, producer=operand.handle.producer, padded_by=padded_by)

    def _upload_source(self, call: TtnnCall, live: LiveCall, *, is_read: bool) -> Iterator[LiveTensor]:
        for value in (*call.args, *call.kwargs.values()):
            if isinstance(value, torch.Tensor) and not value.is_meta:
                self._reference.note_upload(live.index, value)
                is_kept = is_read and live.index < TRACED_CALLS
                values = self._store.put(value.detach().as_subclass(torch.Tensor)) if is_kept else None
                yield LiveTensor(
                    "tensor", tuple(value.shape), str(value.dtype).removeprefix("torch."), values
                )
                return

    def _log_refusal(self, call: LiveCall, error: Exception) -> None:
        outcome, reason = classify(error, in_ttnn=True)
        variation = call.variation or Variation(call.op, {}, incomplete=NOT_DESCRIBED)
        result = Result.of(variation, self.options.target, outcome, reasons=[reason])
        with self._lock, suppress(OSError):
            self._log.write(CallEnded(replace(call, outcome=outcome), result, has_raised=True))

    def _finish(self, running: _RunningCall, call: TtnnCall, returned: Any) -> None:
        """Read a call's outputs, follow what it did to its tensors, and judge it."""
        live, tensor_type = running.call, self._ttnn.Tensor
        if live.role == "download" and isinstance(returned, torch.Tensor):
            self._reference.note_download(live.index, returned)
        outputs = judged_outputs(record_of(live.op), running.written, returned, tensor_type)
        outputs = [output for output in outputs if isinstance(output, tensor_type)]
        readings = [self._read(output, running.mesh) if running.is_read else None for output in outputs]
        described = (
            self._live_tensor(live, f"output {position}", *pair)
            for position, pair in enumerate(zip(outputs, readings, strict=True))
        )
        running.call = replace(live, outputs=tuple(described))
        ended = self._judge(running, outputs, readings)
        operands = list(running.operands.values())
        returned_tensors = [item for item in flat_outputs(returned) if isinstance(item, tensor_type)]
        self._tracker.note_outputs(ended.call, operands, outputs, readings, returned_tensors)
        note_freed_inputs(ended.call, operands, frees_aliases=live.role != "free" or _is_forced(call))
        if not running.is_transfer:
            note_changed_inputs(
                ended.call,
                operands,
                partial(self._read, mesh=running.mesh),
                is_judged=bool(ended.result and not ended.unchecked),
            )
        self._log.write(ended)

    def _judge(self, running: _RunningCall, outputs: list[Any], readings: list[Reading | None]) -> CallEnded:
        call, variation = running.call, running.call.variation
        if running.is_transfer:
            return CallEnded(call, unchecked=_why_transfer_is_unchecked(running, readings))
        if variation is None or running.unchecked:
            return CallEnded(call, unchecked=running.unchecked)
        inputs = {
            name: operand.reading.values for name, operand in running.operands.items() if operand.reading
        }
        values = [reading.values for reading in readings if reading]
        all_readings = [*(operand.reading for operand in running.operands.values()), *readings]
        if any(reading is None or reading.mesh != running.mesh for reading in all_readings):
            return CallEnded(call, unchecked=UNREADABLE)
        observation = Reply(outputs=values, placements=placements_of(self._ttnn, outputs))
        try:
            trial = judge_call(
                variation, ordered_tensors(variation, inputs), observation, options=self.options
            )
        except Unrunnable as error:
            is_too_large = error.reason.kind in ("too_large", "host_memory")
            return CallEnded(call, unchecked=TOO_LARGE if is_too_large else NO_REFERENCE)
        result = trial.result
        call = replace(call, outcome=result.outcome, rel_l2=result.rel_l2)
        if result.outcome == "unjudged":
            return CallEnded(call, result, NO_REFERENCE)
        if result.outcome == "pass":
            return CallEnded(call, result)

        is_moderate = bool(trial.verdict and trial.verdict.unexplained)
        call = replace(call, represented_by=self._representative(call, result, is_moderate=is_moderate))
        if call.represented_by == call.index:
            call = replace(
                call,
                variation=replace(variation, device=replace(self._recorded_device(), mesh=running.mesh)),
                inputs=self._kept(call.inputs, list(inputs.values())),
                outputs=self._kept(call.outputs, values),
            )
        return CallEnded(call, result, is_moderate=is_moderate, placements=tuple(observation.placements))

    def _representative(self, call: LiveCall, result: Result, *, is_moderate: bool) -> int:
        """Return the index of an earlier suspect that failed in the same way and about as badly, or else this one's."""
        kinds = tuple(reason.kind for reason in result.reasons)
        key = call.op, call.place, result.outcome, is_moderate, kinds
        index, earlier = self._representatives.setdefault(key, (call.index, result))
        errors = zip(_errors(earlier), _errors(result), strict=True)
        if all(later <= _SIMILAR_ERROR * first for first, later in errors):
            return index
        self._representatives[key] = call.index, result
        return call.index

    def _recorded_device(self) -> RecordedDevice:
        """Describe the device, so that a rerun has as much L1_SMALL as the program did."""
        if self.device is None or is_stand_in(self._ttnn):
            return RecordedDevice(self.chip)
        view = self._ttnn.get_memory_view(self.device, self._ttnn.BufferType.L1_SMALL)
        # Reopening a worker's device is slow, and more of this memory than a call needs does it no harm.
        is_larger = view.total_bytes_per_bank > self.options.device_params["l1_small_size"]
        params: dict[str, int | str] = {"l1_small_size": view.total_bytes_per_bank} if is_larger else {}
        grid, banks = self.device.compute_with_storage_grid_size(), self.device.dram_grid_size().x
        return RecordedDevice(self.chip, params, grid=(grid.x, grid.y), dram_banks=banks)

    def _kept(self, tensors: tuple[LiveTensor, ...], values: list[torch.Tensor]) -> tuple[LiveTensor, ...]:
        """Return a suspect's tensors with their values, which are stored even past the store's limit."""
        return tuple(
            replace(tensor, values=tensor.values or self._store.put(value, is_needed=True))
            for tensor, value in zip(tensors, values, strict=True)
        )


def new_reference_recorder(folder: Path) -> tuple[TensorStore, ReferenceRecorder]:
    """Return a store in `folder`, and a recorder of torch's results that uses it."""
    store = TensorStore(folder / "tensors")
    return store, ReferenceRecorder(store)


def _current_target(ttnn: Any) -> str:
    if is_stand_in(ttnn):
        return "model"
    if "TT_METAL_SIMULATOR" in os.environ:
        return "sim"
    return "dry" if "TT_METAL_MOCK_CLUSTER_DESC_PATH" in os.environ else "card"


def _written_arguments(variation: Variation) -> list[str]:
    schema, record = schema_for(variation), record_of(variation.op)
    return [
        name
        for name, parameter in schema.parameters.items()
        if (parameter.mutated or name in record.mutates) and variation.args.get(name) is not None
    ]


def _is_forced(call: TtnnCall) -> bool:
    """Return whether a call of `deallocate` frees a buffer that has aliases. Only the function does by default."""
    return bool(call.kwargs.get("force", call.args[1] if len(call.args) > 1 else "Tensor" not in call.name))


def _why_transfer_is_unchecked(running: _RunningCall, readings: list[Reading | None]) -> str | None:
    """A method such as `Tensor.pad` computes in C++, with no reference. One that keeps the values needs none."""
    call = running.call
    if call.op in _TRANSFERS or call.role != "compute" or not readings or not running.is_read:
        return None
    source = next(iter(running.operands.values()))
    is_on_host = source.address is None
    return None if is_on_host or is_unchanged(source.reading, readings[0]) else NO_REFERENCE


def _errors(result: Result) -> tuple[float, float]:
    worst = result.worst.get("error")
    return result.rel_l2 or 0, worst if isinstance(worst, float) else 0
