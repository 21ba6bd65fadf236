"""Passes that replace each call's outputs with the device's, or with torch's rounded to bfloat16.

torch makes every call too, on the same inputs, and its outputs are then overwritten. So strides, aliases and
writes to arguments are torch's, and the difference between the two is the layer's own error. A pass
without verdicts needs no such error, so it leaves out torch's products once their strides are known.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from opvary.arithmetic.rounding import to_block_float
from opvary.capture.dispatch import TensorMetadata, hashable_key, is_dense, map_tensors, tensors_of
from opvary.capture.narrowing import convert_float_dtypes
from opvary.capture.recorder import CallRecord, record_to_variation
from opvary.data.reason import OUTPUT_FORM_KINDS
from opvary.data.result import Result
from opvary.data.tensor import TensorSpec
from opvary.data.variation import Settings, Variation, tensors_in
from opvary.errors import UserError
from opvary.inputs.build import build_on, on_device_dtypes, round_to_spec, torch_dtype
from opvary.ops import record_of
from opvary.programs.impact.model import CallSite, LayerCall, LoadedModel, ModelPass, storage_of
from opvary.programs.impact.plans import LayerSettings, Plan
from opvary.runner.device import DeviceLost
from opvary.runner.preparation import GivenTensors
from opvary.runner.runner import Runner
from opvary.runner.trial import Trial
from opvary.verdict.metrics import differs, same_bits


@dataclass(frozen=True)
class DeviceCall:
    """A call of the float32 model, as the device is given it."""

    variation: Variation
    tensors: list[torch.Tensor]  # copies, because the model's call may write to its own


class CallConverter:
    """Converts calls of the float32 model to `dtype`, as a capture does.

    Position tables, which are computed from integers and buffers alone, stay in float32 until they meet a
    weight or an input. Models keep them so, because bfloat16 cannot count beyond 256.
    """

    def __init__(self, model: LoadedModel, dtype: str) -> None:
        self.dtype = dtype
        self._weights = set(map(storage_of, model.module.parameters()))
        self._buffers = set(map(storage_of, model.module.buffers()))
        self._tables = WeakIdKeyDictionary()  # the storages of position tables
        self._variations: dict[Any, Variation] = {}
        self._rounded_weights: dict[Any, tuple[Any, torch.Tensor]] = {}

    def is_weight(self, value: Any) -> bool:
        return isinstance(value, torch.Tensor) and storage_of(value) in self._weights

    def block_weights(self, op: Any, arguments: dict[str, Any]) -> torch.Tensor | None:
        """Return the call's weights, if ttnn can hold them with one exponent for 16 output channels."""
        product = record_of(str(op)).product
        if product is None or product.arithmetic is None or not self.is_weight(arguments[product.right]):
            return None
        if arguments.get("groups", 1) > 1 or arguments.get("transposed"):
            return None
        return arguments[product.right]

    def makes_table(self, call: LayerCall) -> bool:
        """Return whether the call reads integers or position tables, and otherwise only buffers."""
        tensors = list(filter(is_dense, tensors_of(call.arguments)))
        others = [
            tensor
            for tensor in tensors
            if tensor.is_floating_point() and tensor.untyped_storage() not in self._tables
        ]
        return len(others) < len(tensors) and all(storage_of(tensor) in self._buffers for tensor in others)

    def mark_outputs(self, call: LayerCall, *, is_table: bool) -> None:
        for output in filter(is_dense, tensors_of(call.outputs)):
            if not is_table:
                self._tables.pop(output.untyped_storage(), None)
            elif not call.op._schema.is_mutable:
                self._tables[output.untyped_storage()] = None

    def convert(self, op: Any, arguments: dict[str, Any], layer: LayerSettings, is_table: bool) -> DeviceCall:
        record = record_of(str(op))
        if record.reads_storage:
            arguments = _with_whole_storage(arguments)
        dtype = self.dtype
        if is_table:
            dtype = "float32"
        elif op.is_view and dtype != "float32":
            dtype = "bfloat16"  # a view that rounded its values again could not share them with its source
        variation = self._variation(op, arguments, dtype)
        if variation.incomplete:
            return DeviceCall(variation, [])
        weights_dtype = layer.narrower_weights(dtype)
        block_weights = self.block_weights(op, arguments) if weights_dtype else None
        channel_dim = 0 if record.product and record.product.channels_first else -1
        tensors = []
        for tensor, spec in zip(tensors_of(arguments), tensors_in(variation.args), strict=True):
            if op.is_view or not self.is_weight(tensor):
                tensors.append(_round_to_spec(tensor, spec))
            else:
                narrower = weights_dtype if tensor is block_weights else None
                tensors.append(self._rounded_weight(tensor, spec, narrower, channel_dim))
        return DeviceCall(variation, tensors)

    def _variation(self, op: Any, arguments: dict[str, Any], dtype: str) -> Variation:
        """Describe the call by its tensors' layouts alone, so that no variation holds the user's values."""
        hashable = hashable_key(arguments)
        key = op, hashable, dtype
        if key not in self._variations:
            layouts = dict(zip(arguments, map(_layouts, arguments.values(), hashable), strict=True))
            variation = record_to_variation(CallRecord(op, layouts, {}))
            if not variation.incomplete:
                variation = on_device_dtypes(convert_float_dtypes([variation], dtype)[0])
            self._variations[key] = variation
        return self._variations[key]

    def _rounded_weight(
        self, tensor: torch.Tensor, spec: TensorSpec, narrower: str | None, channel_dim: int
    ) -> torch.Tensor:
        """Round a weight, and cache the result for later steps and passes."""
        key, state = (tensor.data_ptr(), TensorMetadata.of(tensor)), (tensor._version, spec.dtype, narrower)
        if self._rounded_weights.get(key, (None,))[0] != state:
            values = _round_to_spec(tensor, spec)
            if narrower:
                rows = values.movedim(channel_dim, -1)
                rows = rows.bfloat16() if narrower == "bfloat16" else to_block_float(rows, narrower)
                values = rows.movedim(-1, channel_dim).to(values.dtype).contiguous()
            self._rounded_weights[key] = state, values
        return self._rounded_weights[key][1]


def _layouts(value: Any, hashable: tuple[str, Any]) -> Any:
    """Replace an argument's tensors with their layouts. What has no layout stays in its hashable form."""
    if isinstance(value, torch.Generator) or not all(map(is_dense, tensors_of(value))):
        return hashable[1]
    return map_tensors(TensorMetadata.of, value)


def _with_whole_storage(arguments: dict[str, Any]) -> dict[str, Any]:
    """Pass all the memory behind `self`, for ops such as `as_strided` that address it."""
    tensor, offset = arguments["self"], arguments.get("storage_offset")
    whole = tensor.as_strided([tensor.untyped_storage().nbytes() // tensor.element_size()], [1], 0)
    return arguments | {
        "self": whole,
        "storage_offset": tensor.storage_offset() if offset is None else offset,
    }


def _round_to_spec(tensor: torch.Tensor, spec: TensorSpec) -> torch.Tensor:
    if spec.dtype.endswith("_b"):
        return round_to_spec(replace(spec, stride=None), tensor.detach())
    return _cast(tensor, torch_dtype(spec.dtype))


def _cast(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Return a contiguous copy in `dtype`. The lowest float32, which masks hold, stays finite."""
    values = tensor.detach().to(dtype, copy=True)
    if dtype != tensor.dtype and dtype.is_floating_point and not values.sum().isfinite():
        limit = torch.finfo(dtype).max
        values = torch.where(tensor.isfinite(), values.clamp(-limit, limit), values)
    return values.contiguous()


class KernelRunner:
    """Runs a model's calls on the device, under the run's settings. The runner's judge gives each verdict."""

    def __init__(self, runner: Runner, converter: CallConverter, settings: Settings) -> None:
        self.runner, self.converter, self.settings = runner, converter, settings
        self.sound_views: dict[Any, bool] = {}  # views of weights that came back unchanged: whether judged
        self.product_layouts: dict[Any, TensorMetadata] = {}  # of torch's output, by the op and its arguments
        self._known_outputs: dict[str, list[torch.Tensor | None]] = {}

    @cached_property
    def chip(self) -> str:
        try:
            self.runner.device.open()
        except DeviceLost as error:
            raise UserError(f"{error}. See `opvary doctor`") from None
        return str(self.runner.device.chip)

    def convert(self, op: Any, arguments: dict[str, Any], layer: LayerSettings, is_table: bool) -> DeviceCall:
        converted = self.converter.convert(op, arguments, layer, is_table)
        if settings := self._settings_for(str(op), layer):
            return replace(converted, variation=replace(converted.variation, settings=settings))
        return converted

    def _settings_for(self, op: str, layer: LayerSettings) -> Settings:
        kernel = self.runner.available_kernel(op)
        if kernel is None or not kernel.takes_settings:
            return Settings()
        if record_of(op).work:
            return layer.settings.over(self.settings)
        # Nobody lowers the fidelity of a norm or a softmax to save time.
        return self.settings if self.settings.fidelity == "HiFi4" else replace(self.settings, fidelity=None)

    def run(self, call: DeviceCall, *, judged: bool) -> Trial:
        given = GivenTensors(call.tensors, judged, self._known_outputs)
        trial = self.runner.attempt(call.variation, given=given)
        if trial.result.has("device_lost"):
            raise UserError(f"{trial.result.message}. See `opvary doctor`")
        return trial


@dataclass(frozen=True)
class Substitution:
    """What happened to one call in a pass."""

    call: LayerCall
    converted: DeviceCall
    is_table: bool
    result: Result | None = None  # None in a pass without the device
    on_host: bool = False
    errors: dict[int, torch.Tensor] = field(default_factory=dict)  # by output: the device's minus torch's


Listener = Callable[[Substitution], None]


class Bfloat16Pass(ModelPass):
    """Shows what bfloat16 alone costs: torch computes each call between rounded inputs and outputs."""

    def __init__(self, converter: CallConverter, listener: Listener) -> None:
        super().__init__()
        self._converter, self._listener = converter, listener

    def on_call(self, call: LayerCall) -> Any:
        is_table = self._converter.makes_table(call)
        converted = self._converter.convert(call.op, call.arguments, LayerSettings(), is_table)
        result = call.run()
        self._converter.mark_outputs(call, is_table=is_table)
        if not (call.is_view or is_table or converted.variation.incomplete or _is_arbitrary(call)):
            inputs = (
                tensor.float() if tensor.is_floating_point() else tensor for tensor in converted.tensors
            )
            outputs = build_on(converted.variation, inputs).outputs()
            _overwrite_outputs(call, list(map(_round_to_bfloat16, outputs)))
        self._listener(Substitution(call, converted, is_table))
        return result


class DevicePass(ModelPass):
    """Runs each call on the device, and feeds its outputs to the calls after it."""

    def __init__(self, kernels: KernelRunner, plan: Plan | None, listener: Listener, *, judged: bool) -> None:
        super().__init__()
        self._kernels, self._plan, self._listener, self._judged = kernels, plan, listener, judged
        self.higher_order_calls: list[CallSite] = []

    def on_higher_order_op(self, name: str) -> None:
        self.higher_order_calls.append(self.next_site(name))

    def on_call(self, call: LayerCall) -> Any:
        kernels, converter = self._kernels, self._kernels.converter
        view_key = self._weight_view_key(call)
        if view_key in kernels.sound_views and (kernels.sound_views[view_key] or not self._judged):
            return call.run()
        layer = LayerSettings()
        if self._plan and record_of(str(call.op)).work:
            layer = self._plan.settings_of(call.site.layer)
        is_table = converter.makes_table(call)
        converted = kernels.convert(call.op, call.arguments, layer, is_table)
        layout = None if self._judged else kernels.product_layouts.get(_product_key(call))
        result = None if layout else call.run()
        trial = kernels.run(converted, judged=self._judged)
        values, errors = trial.reply.outputs, {}
        has_values = (
            trial.prepared is not None
            and not trial.reply.failure
            and not trial.result.has(*OUTPUT_FORM_KINDS)
        )
        if layout and has_values:  # all of torch's product would be overwritten
            result = torch.empty_strided(layout.shape, layout.stride, dtype=layout.dtype)
            call.outputs = [result]
        elif layout:
            result = call.run()
        elif isinstance(result, torch.Tensor) and not call.is_view and (key := _product_key(call)):
            kernels.product_layouts[key] = TensorMetadata.of(result)
        converter.mark_outputs(call, is_table=is_table)
        if has_values and call.is_view:
            torch_view, result = result, _substitute_view(call, result, values, converted)
            if view_key and result is torch_view and trial.result.outcome in ("pass", "accepted"):
                kernels.sound_views[view_key] = self._judged
        elif has_values and not _is_arbitrary(call):
            errors = _overwrite_outputs(call, values, with_errors=self._judged)
        on_host = not has_values or trial.result.outcome == "fallback"
        self._listener(Substitution(call, converted, is_table, trial.result, on_host, errors))
        return result

    def _weight_view_key(self, call: LayerCall) -> Any:
        """Identify a view of a weight. A model repeats those in every step, and the device runs each once."""
        source: Any = call.arguments.get("self")
        if not call.op.is_view or not self._kernels.converter.is_weight(source):
            return None
        return call.op, source.data_ptr(), hashable_key(call.arguments)


def _product_key(call: LayerCall) -> Any:
    """Return what decides the layout of a product's output, or None unless it is a product in new memory."""
    if record_of(str(call.op)).product is None or call.op._schema.is_mutable:
        return None
    return call.op, hashable_key(call.arguments)


def _is_arbitrary(call: LayerCall) -> bool:
    """Random and uninitialized values stay torch's, or no two passes could be compared."""
    return record_of(str(call.op)).kind in ("random", "uninitialized")


def _round_to_bfloat16(output: torch.Tensor | None) -> torch.Tensor | None:
    return _cast(output, torch.bfloat16) if output is not None and output.is_floating_point() else output


def _matching_outputs(call: LayerCall, values: Sequence[Any]) -> list[tuple[int, torch.Tensor, torch.Tensor]]:
    return [
        (index, output, value)
        for index, (output, value) in enumerate(zip(call.outputs, values, strict=False))
        if isinstance(output, torch.Tensor) and value is not None and value.shape == output.shape
    ]


def _overwrite_outputs(
    call: LayerCall, values: Sequence[Any], *, with_errors: bool = False
) -> dict[int, torch.Tensor]:
    """Copy `values` into torch's outputs. With `with_errors`, return the differences by output index."""
    errors = {}
    for index, output, value in _matching_outputs(call, values):
        if with_errors and output.is_floating_point():
            error = (value - output).bfloat16()
            if error.numel() and any(error.aminmax()):  # faster than counting
                errors[index] = error
        output.data.copy_(value)
    return errors


def _substitute_view(call: LayerCall, result: Any, values: Sequence[Any], converted: DeviceCall) -> Any:
    """Return torch's own view, unless the device's has other values, which must reach the later layers."""
    changed = {}
    for index, output, value in _matching_outputs(call, values):
        expected = _cast(output, converted.tensors[0].dtype if output.is_floating_point() else output.dtype)
        got = value.to(expected.dtype)
        if not same_bits(got, expected) and differs(got, expected).any():
            changed[index] = value.to(output.dtype)
    if not changed:
        return result
    if call.op._schema.is_mutable:
        _overwrite_outputs(call, values)
        return result
    call.outputs = [changed.get(index, output) for index, output in enumerate(call.outputs)]
    return call.outputs[0] if isinstance(result, torch.Tensor) else type(result)(call.outputs)
