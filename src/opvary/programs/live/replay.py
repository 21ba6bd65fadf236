"""Replaying a program's torch ops and ttnn calls in float32, as one graph.

Every ttnn call is replaced by its op's reference, and every cast to a narrower dtype is left out. A sound port
then agrees with its torch reference to float32's rounding, however imprecise the device is, and what remains
is a difference in what the two compute.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from opvary.capture.dispatch import tensors_of
from opvary.data.tensor import FLOAT_DTYPES, Config, TensorSpec
from opvary.data.variation import Variation, named_tensors
from opvary.inputs.build import build_on
from opvary.ops import Call, schema_for
from opvary.programs.live.graph import Node, Value, aten_op
from opvary.programs.live.reference import TorchRecord, TorchStep, TransferStep, View, written_arguments
from opvary.programs.live.shards import composed_like, sharded
from opvary.programs.live.store import StoredValues, TensorStore
from opvary.programs.live.trace import SPLIT_BY_CHIP, LiveCall, LiveTensor, Producer, Trace

MEMORY_LIMIT = 2**28  # bytes of replayed values, past which they go to disk
# The relative error of one rounding.
ROUNDING = {"bfloat4_b": 2**-3, "bfloat8_b": 2**-7, "bfloat16": 2**-8, "float16": 2**-11}
# A replayed tensor that is this far from the one uploaded was changed where torch cannot see, as by numpy.
_MAX_UPLOAD_ERROR = 0.25
MASKED = -5000.0  # attention masks use -10,000 and below


class ReplayFull(Exception):
    """The replayed values fit neither in memory nor on disk."""


def widen(tensor: Tensor) -> Tensor:
    return tensor.to(_wide_dtype(tensor.dtype))


def _wide_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype.is_floating_point and dtype.itemsize < 4 else dtype


def comparable(tensor: Tensor) -> Tensor:
    """Return float32 values with zero for masked and non-finite ones, which ports write in various ways."""
    tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    return torch.threshold(tensor.float(), MASKED, 0).nan_to_num_(0, 0, 0)


def relative_error(got: Tensor, expected: Tensor) -> float:
    """Return the relative L2 error between tensors with equally many elements."""
    got, expected = comparable(got).flatten(), comparable(expected).flatten()
    return float((got - expected).norm() / expected.norm().clamp_min(1e-30))


def _without_rounding(value: Any) -> Any:
    if isinstance(value, TensorSpec):
        return replace(value, dtype="float32") if value.dtype in FLOAT_DTYPES else value
    if isinstance(value, Config):
        return Config(value.type, **{name: _without_rounding(item) for name, item in value.items()})
    if isinstance(value, list):
        return [_without_rounding(item) for item in value]
    return "float32" if isinstance(value, str) and value in FLOAT_DTYPES else value


def _exact_call(variation: Variation) -> tuple[Call, list[str]]:
    """Return a call in float32 with placeholders for its tensors, and their operand names in order."""
    variation = replace(
        variation, args={name: _without_rounding(arg) for name, arg in variation.args.items()}
    )
    names = list(named_tensors(schema_for(variation).specs))
    chips = math.prod(variation.device.mesh or ())
    return build_on(variation, [torch.empty(chips, 0) for _ in names]), names


def with_operands(call: Call, tensors: Iterable[Tensor]) -> Call:
    """Return a call on these tensors, which are in argument order and, on a mesh, stacked by chip."""
    if call.mesh:
        stacks, alone = list(tensors), replace(call, mesh=None)
        chips = range(len(call.mesh.args))
        return call.with_chips([with_operands(alone, (stack[chip] for stack in stacks)) for chip in chips])
    remaining = iter(tensors)

    def filled(argument: Any) -> Any:
        if isinstance(argument, list):
            return [filled(item) for item in argument]
        return next(remaining) if isinstance(argument, Tensor) else argument

    return Call(call.schema, {name: filled(argument) for name, argument in call.args.items()})


def evaluate(call: Call, like: Sequence[LiveTensor]) -> list[Tensor | None]:
    """Return a ttnn call's outputs by its reference, with None for each that the reference does not give."""
    try:
        outputs = _stacked_outputs(call) if call.mesh else call.outputs()
    except Exception:  # there is no reference, or it refuses the arguments
        outputs = []
    if len(outputs) > len(like):
        outputs = [output for output in outputs if output is not None]
    outputs += [None] * (len(like) - len(outputs))
    return [_fitted(output, live.shape) for output, live in zip(outputs, like, strict=False)]


def _stacked_outputs(call: Call) -> list[Tensor | None]:
    by_output: Iterable[Any] = zip(*(chip.outputs() for chip in call.on_each_chip()), strict=True)
    return [None if shards[0] is None else torch.stack(shards) for shards in by_output]


def _fitted(output: Tensor | None, shape: tuple[int, ...]) -> Tensor | None:
    """Return an output in the shape that ttnn gave it, which may include rows of padding."""
    if not isinstance(output, Tensor):
        return None
    if output.numel() == math.prod(shape):
        return widen(output).reshape(shape)
    if output.ndim != len(shape) or any(own > size for own, size in zip(output.shape, shape, strict=True)):
        return None
    padded = widen(output).new_zeros(shape)
    padded[tuple(map(slice, output.shape))] = output
    return padded


class Replay:
    """The graph of a program. `nodes` are in an order in which they can run."""

    def __init__(self, trace: Trace, record: TorchRecord, store: TensorStore) -> None:
        self.nodes: list[Node] = []
        self.is_complete = record.is_complete
        self._record, self._store = record, store
        self._memory = 0
        self._shared_casts = _shared_casts(record)
        self._waiting = sorted(trace.calls.values(), key=lambda call: -call.index)
        self._produced: dict[Producer, Value] = {}
        self._contents: dict[int, Tensor] = {}
        self._writers: dict[int, Node] = {}
        self._views: dict[int, dict[View, Value]] = {}
        self._exact_calls: dict[str, tuple[Call, list[str]]] = {}
        try:
            with torch.no_grad():
                self._run()
        except ReplayFull:
            self.is_complete = False
        for buffer, writer in self._writers.items():
            writer.is_exported |= buffer in record.exported
            writer.is_held |= buffer in record.held
            writer.is_internal &= buffer in record.internal

    def _run(self) -> None:
        steps = self._record.steps
        last_use = {view.buffer: position for position, step in enumerate(steps) for view in _views_of(step)}
        for position, step in enumerate(steps):
            if isinstance(step, TransferStep):
                self._run_transfer(step)
            elif not self._is_unused_copy(step, position, last_use):
                self._run_torch(step)
            for view in _views_of(step):
                if last_use[view.buffer] == position:
                    self._contents.pop(view.buffer, None)
                    self._views.pop(view.buffer, None)
        if self._record.is_complete:
            self._run_calls_before(math.inf)

    def _is_unused_copy(self, step: TorchStep, position: int, last_use: dict[int, int]) -> bool:
        """Return whether a step only loads a weight that nothing reads."""
        is_unused = all(last_use[view.buffer] == position for view in step.outputs)
        is_loaded = not any(view.buffer in self._writers for view in step.inputs)
        return step.record.only_copies and is_unused and is_loaded

    def _hold(self, tensor: Tensor) -> Tensor | StoredValues:
        if self._memory + tensor.nbytes <= MEMORY_LIMIT:
            self._memory += tensor.nbytes
            return tensor
        if (stored := self._store.put(tensor)) is None:
            raise ReplayFull
        return stored

    def _add(self, node: Node) -> Node:
        self.nodes.append(node)
        for parent in dict.fromkeys(node.parents):
            parent.children.append(node)
        return node

    def _buffer(self, number: int) -> Tensor:
        if number not in self._contents:
            size, dtype, stored = self._record.buffers[number]
            self._contents[number] = widen(stored.load() if stored else torch.zeros(size, dtype=dtype))
        return self._contents[number]

    def _tensor(self, view: View) -> Tensor:
        return self._buffer(view.buffer).as_strided(view.shape, view.stride, view.offset)

    def _value(self, view: View) -> Value:
        known = self._views.setdefault(view.buffer, {})
        if view not in known:
            writer = self._writers.get(view.buffer)
            noise = max((value.noise for value in writer.inputs), default=0.0) if writer else 0.0
            leaf = None if writer else view.buffer
            known[view] = Value(self._hold(self._tensor(view)), writer, leaf, noise)
        return known[view]

    def _start_write(self, number: int, node: Node) -> None:
        """Give a buffer new memory, so that the values that earlier ops saw stay as they were."""
        if self._views.pop(number, None):
            self._contents[number] = self._contents[number].clone()
        self._writers[number] = node

    def _argument(self, value: Any) -> Any:
        if isinstance(value, View):
            return self._tensor(value)
        if isinstance(value, list | tuple):
            return [self._argument(item) for item in value]
        return _wide_dtype(value) if isinstance(value, torch.dtype) else value

    def _run_torch(self, step: TorchStep) -> None:
        name, op = step.op.partition(".")[0], aten_op(step)
        inputs = [self._value(view) for view in step.inputs]
        node = self._add(Node(len(self.nodes), inputs, step=step))
        node.is_port = any(parent.is_port for parent in node.parents)
        node.is_movement = step.record.only_copies or name == "alias"
        if name == "alias":
            node.outputs = [replace(inputs[0], node=node)]
            return
        written = {view.buffer for key in written_arguments(op) for view in _views_in(step.args.get(key))}
        for number in written:
            self._start_write(number, node)
        args = {key: self._argument(value) for key, value in step.args.items()}
        try:
            results = tensors_of(op(**args))
            for view, result in zip(step.outputs, results, strict=True):
                if view.buffer not in written:
                    self._start_write(view.buffer, node)
                    if view.buffer in self._shared_casts:
                        result = result.to(self._record.buffers[view.buffer].dtype)
                    self._tensor(view).copy_(result)
                node.outputs.append(self._value(view))
            inner = []
            if step.record.inner_values and results and not node.is_port:
                inner = list(step.record.inner_values(args, results[0]))
        except (RuntimeError, IndexError, TypeError, ValueError):
            self.is_complete = False
            for view in step.outputs:  # NaN matches nothing, and spreads to all that depends on it
                self._start_write(view.buffer, node)
                if self._buffer(view.buffer).is_floating_point():
                    self._buffer(view.buffer).fill_(math.nan)
            return
        node.outputs += [
            Value(self._hold(value.values), node, is_inner=True, lacks=value.lacks) for value in inner
        ]

    def _run_transfer(self, step: TransferStep) -> None:
        self._run_calls_before(step.call)
        if not self._waiting or self._waiting[-1].index != step.call:
            return
        call = self._waiting.pop()
        if step.is_upload:
            self._run_call(call, self._value(step.view))
            return
        node = self._run_call(call)
        if node and node.outputs:
            self._start_write(step.view.buffer, node)
            live, whole = node.device_inputs[0], node.outputs[0]
            if live.mesh:  # the buffer still has what the program got, which shows how it joined the shards
                got = self._tensor(step.view)
                values = None
                if live.values:
                    values = composed_like(whole.load(), live.mesh, live.values.load(), got)
                if values is None:
                    values = got.clone()
                    whole.noise += ROUNDING.get(live.dtype, 0.0) + (drift(live, node.inputs[0]) or 0)
                whole.held = self._hold(values)
            if node.outputs[0].size == math.prod(step.view.shape):
                self._tensor(step.view).copy_(node.outputs[0].load().reshape(step.view.shape))

    def _run_calls_before(self, index: float) -> None:
        while self._waiting and self._waiting[-1].index < index:
            self._run_call(self._waiting.pop())

    def _input(self, tensor: LiveTensor, call: LiveCall) -> Value | None:
        """Return the replayed value of an input, or else the one that the device held."""
        value = self._produced.get(tensor.producer) if tensor.producer else None
        if value and value.shape == tensor.shape:
            return value
        if tensor.values is None:
            return None
        actual = widen(tensor.values.load())
        if value and value.size == actual.numel():
            return replace(value, held=self._hold(value.load().reshape(tensor.shape)))
        noise = 0.0 if call.role == "upload" else ROUNDING.get(tensor.dtype, 0.0)
        return Value(self._hold(actual), value.node if value else None, noise=noise)

    def _run_call(self, call: LiveCall, source: Value | None = None) -> Node | None:
        exact, tensors = self._prepare(call)
        if source and _stands_for(source, call):
            found: list[Value | None] = [source]
        else:
            found = [self._input(tensor, call) for tensor in tensors]
        inputs = [value for value in found if value]
        node = self._add(Node(len(self.nodes), inputs, call=call, is_port=True))
        node.device_inputs = [tensor for tensor, value in zip(tensors, found, strict=False) if value]
        noise = max((value.noise for value in inputs), default=0.0)
        if call.role == "download":
            node.is_movement, node.device_outputs = True, node.device_inputs[:1]
            node.outputs = [replace(value, node=node, leaf=None) for value in inputs[:1]]
            return node

        results: list[Tensor | None] = [None] * len(call.outputs)
        if inputs and (call.role == "upload" or call.op == SPLIT_BY_CHIP):
            node.is_movement = True
            results = transferred(call, inputs[0].load())
        elif exact and len(inputs) == len(found):
            results = evaluate(with_operands(exact, (value.load() for value in inputs)), call.outputs)
            if any(result is not None for result in results):
                node.exact_call = exact
                node.is_movement = exact.record.kind_for(exact.args) in ("exact", "fill")
        for position, (result, live) in enumerate(zip(results, call.outputs, strict=True)):
            own_noise = noise
            if result is None and _is_unchanged(call, live) and inputs:
                result, node.is_movement = inputs[0].load().reshape(live.shape), True
            elif result is None and live.values:
                result = widen(live.values.load())
                own_noise = noise + ROUNDING.get(live.dtype, 0.0) + _largest_drift(tensors, found)
            if result is not None:
                node.outputs.append(Value(self._hold(result), node, noise=own_noise))
                node.device_outputs.append(live)
                self._produced[Producer(call.index, position)] = node.outputs[-1]
        return node

    def _prepare(self, call: LiveCall) -> tuple[Call | None, Sequence[LiveTensor]]:
        """Return a call in float32, if it can be built, and its inputs in argument order."""
        if call.variation is None:
            return None, call.inputs
        key = f"{call.variation.op}{call.variation.args}"
        try:
            if key not in self._exact_calls:
                self._exact_calls[key] = _exact_call(call.variation)
            exact, names = self._exact_calls[key]
            by_name = {tensor.name: tensor for tensor in call.inputs}
            return exact, [by_name[name] for name in names]
        except (KeyError, ValueError):
            return None, call.inputs


def _shared_casts(record: TorchRecord) -> set[int]:
    """Return the buffers that are casts of an input, as in `randn(...).bfloat16()`, and that both sides start from.

    Such a rounding is no error of the port's.
    """
    steps = [step for step in record.steps if isinstance(step, TorchStep)]
    uploads = [step.view.buffer for step in record.steps if isinstance(step, TransferStep) and step.is_upload]
    reads = [view.buffer for step in steps for view in step.inputs]
    uses = Counter(record.buffers[buffer].values for buffer in reads + uploads)
    computed_from = {view.buffer for step in steps if not step.record.only_copies for view in step.inputs}
    shared = computed_from.intersection(uploads)
    return {
        step.outputs[0].buffer
        for step in steps
        if step.record.only_copies and len(step.inputs) == 1 and step.outputs[0].buffer in shared
        if (stored := record.buffers[step.inputs[0].buffer].values) and uses[stored] == 1
    }


def _views_of(step: TorchStep | TransferStep) -> tuple[View, ...]:
    return (step.view,) if isinstance(step, TransferStep) else step.inputs + step.outputs


def _views_in(argument: Any) -> list[View]:
    items = argument if isinstance(argument, list | tuple) else [argument]
    return [item for item in items if isinstance(item, View)]


def _stands_for(source: Value, upload: LiveCall) -> bool:
    """Return whether a replayed torch tensor is the one that was uploaded, but for rounding."""
    stored = upload.inputs[0].values if upload.inputs else None
    if stored is None or (source.node and source.node.is_port):
        return True
    return source.size == math.prod(stored.shape) and (
        relative_error(source.load(), stored.load()) < _MAX_UPLOAD_ERROR
    )


def transferred(call: LiveCall, source: Tensor) -> list[Tensor | None]:
    """Return the outputs of an upload, or of taking a tensor apart by chip, without rounding."""
    if call.role == "upload":
        return [_uploaded(source, output) for output in call.outputs]
    parts = source.unbind() if call.inputs[0].mesh else [source]
    return list(parts) if len(parts) == len(call.outputs) else [None] * len(call.outputs)


def _uploaded(source: Tensor, output: LiveTensor) -> Tensor | None:
    values = source.float() if output.dtype in FLOAT_DTYPES else source.long()
    if output.mesh is None:
        return _fitted(values, output.shape)
    shards = _fitted(sharded(values, output.mesh, output.placement), output.shape)
    if shards is None or output.values is None:
        return shards
    # A mapper of the user's own may place the shards otherwise than the tensor's placement says.
    return shards if relative_error(shards.detach(), output.values.load()) < _MAX_UPLOAD_ERROR else None


def _is_unchanged(call: LiveCall, output: LiveTensor) -> bool:
    """Return whether an output holds the first input's values in their order."""
    before, after = call.inputs[0].values if call.inputs else None, output.values
    if before is None or after is None or math.prod(before.shape) != math.prod(after.shape):
        return False
    return before == after or torch.equal(before.load().flatten().double(), after.load().flatten().double())


def drift(tensor: LiveTensor, value: Value | None) -> float | None:
    """Return how far rounding has taken the device's tensor from its replayed value."""
    if tensor.values is None or value is None or value.size != math.prod(tensor.shape):
        return None
    return relative_error(tensor.values.load(), value.load())


def _largest_drift(tensors: Sequence[LiveTensor], values: Sequence[Value | None]) -> float:
    return max(
        (drift(tensor, value) or 0.0 for tensor, value in zip(tensors, values, strict=False)), default=0
    )
