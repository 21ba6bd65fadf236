"""From a call of the float32 model to the variation and the tensors that the device is given."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from opvary.arithmetic.rounding import to_block_float
from opvary.capture.calls import Layout, frozen, is_plain, map_tensors, tensors_of
from opvary.capture.describe import describe
from opvary.capture.narrowing import narrowed
from opvary.capture.recorder import Record
from opvary.impact.examples import Model
from opvary.impact.plans import Choice
from opvary.impact.walk import Visit, storage_of
from opvary.inputs import on_device_dtypes
from opvary.inputs.build import stored
from opvary.inputs.dtypes import torch_dtype
from opvary.ops import record_of
from opvary.variation import TensorSpec, Variation, tensors_in


@dataclass(frozen=True)
class Operands:
    variation: Variation
    tensors: list[torch.Tensor]  # copies, so the call itself may write to its own


class Narrowing:
    """Floats become `dtype`, as in a capture, but for tables made from positions.

    Those are what comes from integers and buffers alone. Models keep them in float32, since bfloat16 cannot
    count beyond 256. They are rounded when they meet a weight or an input.
    """

    def __init__(self, model: Model, dtype: str) -> None:
        self.dtype = dtype
        self._weights, self._constants = model.weights(), model.constants()
        self._tables = WeakIdKeyDictionary()  # by storage
        self._forms: dict[Any, Variation] = {}
        self._rounded: dict[Any, tuple[Any, torch.Tensor]] = {}

    def is_weight(self, value: Any) -> bool:
        return isinstance(value, torch.Tensor) and storage_of(value) in self._weights

    def blockable(self, op: Any, named: dict[str, Any]) -> torch.Tensor | None:
        """The call's weights, if ttnn would share their exponents among 16 neighbouring output channels."""
        product = record_of(str(op)).product
        if product is None or product.arithmetic is None or not self.is_weight(named[product.right]):
            return None
        return None if named.get("groups", 1) > 1 or named.get("transposed") else named[product.right]

    def makes_table(self, visit: Visit) -> bool:
        tensors = [it for it in tensors_of(visit.named) if is_plain(it)]
        counted = [not it.is_floating_point() or it.untyped_storage() in self._tables for it in tensors]
        return any(counted) and all(
            is_counted or storage_of(it) in self._constants
            for it, is_counted in zip(tensors, counted, strict=True)
        )

    def note(self, visit: Visit, *, is_table: bool) -> None:
        for output in filter(is_plain, tensors_of(visit.outputs)):
            if is_table and not visit.op._schema.is_mutable:
                self._tables[output.untyped_storage()] = None
            elif not is_table:
                self._tables.pop(output.untyped_storage(), None)

    def operands(self, op: Any, named: dict[str, Any], choice: Choice, *, is_table: bool = False) -> Operands:
        record = record_of(str(op))
        named = _on_whole_storage(named) if record.reads_storage else named
        # A view that rounded its values again could not share them with its source.
        dtype = (
            "float32" if is_table else "bfloat16" if op.is_view and self.dtype != "float32" else self.dtype
        )
        key = op, frozen(named), dtype
        if key not in self._forms:
            self._forms[key] = _form(
                op, dict(zip(named, map(_laid_out, named.values(), key[1]), strict=True)), dtype
            )
        variation = self._forms[key]
        if variation.incomplete:
            return Operands(variation, [])
        narrower = choice.narrower_weights(dtype)
        blocked = self.blockable(op, named) if narrower else None
        channels = 0 if record.product and record.product.channels_first else -1
        tensors = [
            self._held(tensor, spec, narrower if tensor is blocked else None, channels, op.is_view)
            for tensor, spec in zip(tensors_of(named), tensors_in(variation.args), strict=True)
        ]
        return Operands(variation, tensors)

    def _held(
        self, tensor: torch.Tensor, spec: TensorSpec, narrower: str | None, channels: int, once: bool
    ) -> torch.Tensor:
        """Weights are rounded once, not in every step and pass."""
        if once or not self.is_weight(tensor):
            return _rounded(tensor, spec)
        place, state = (tensor.data_ptr(), Layout.of(tensor)), (tensor._version, spec.dtype, narrower)
        if self._rounded.get(place, (None,))[0] != state:
            values = _rounded(tensor, spec)
            if narrower:
                rows = values.movedim(channels, -1)
                rows = rows.bfloat16() if narrower == "bfloat16" else to_block_float(rows, narrower)
                values = rows.movedim(-1, channels).to(values.dtype).contiguous()
            self._rounded[place] = state, values
        return self._rounded[place][1]


def _laid_out(value: Any, hashable: tuple[str, Any]) -> Any:
    """`describe` takes each tensor's layout, and whatever it cannot hold as `frozen` has it."""
    is_whole = all(map(is_plain, tensors_of(value))) and not isinstance(value, torch.Generator)
    return map_tensors(Layout.of, value) if is_whole else hashable[1]


def _form(op: Any, layouts: dict[str, Any], dtype: str) -> Variation:
    variation = describe(Record(op, layouts, {}))
    return variation if variation.incomplete else on_device_dtypes(narrowed([variation], dtype)[0])


def _on_whole_storage(named: dict[str, Any]) -> dict[str, Any]:
    """The op addresses the memory behind its argument, which a copy of the argument would not have."""
    tensor, offset = named["self"], named.get("storage_offset")
    whole = tensor.as_strided([tensor.untyped_storage().nbytes() // tensor.element_size()], [1], 0)
    return named | {"self": whole, "storage_offset": tensor.storage_offset() if offset is None else offset}


def _rounded(tensor: torch.Tensor, spec: TensorSpec) -> torch.Tensor:
    if spec.dtype.endswith("_b"):
        return stored(replace(spec, stride=None), tensor.detach())
    return in_dtype(tensor, torch_dtype(spec.dtype))


def in_dtype(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """A contiguous copy. The lowest float32, which masks hold, stays finite."""
    values = tensor.detach().to(dtype, copy=True)
    if dtype != tensor.dtype and dtype.is_floating_point and not values.sum().isfinite():
        limit = torch.finfo(dtype).max
        values = torch.where(tensor.isfinite(), values.clamp(-limit, limit), values)
    return values.contiguous()
