"""Computing the outputs that a call should produce."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import torch

from opvary.data.tensor import DTYPE_BYTES, HOST_DTYPES
from opvary.data.variation import tensors_in
from opvary.ops import Call, Op, stem_of
from opvary.ops.call import RandomReference
from opvary.ops.placement import expected_float_dtype
from opvary.ops.record import Kind

_IN_OWN_DTYPE = ("exact", "fill", "random", "uninitialized")


@dataclass(frozen=True)
class Reference:
    """The expected outputs of a call, and the facts that decide how closely they must be met."""

    call: Call
    kind: Kind
    values: list[torch.Tensor | None]  # float64 for arithmetic; None for an output that is not judged
    dtypes: list[torch.dtype | None]  # what each output should be
    block_floats: bool  # the case is in bfloat8_b
    is_exact: bool = False  # the inputs are such that nothing rounds
    is_real: bool = False  # the tensors are a model's own
    is_coarse: bool = False  # the output is in bfloat4_b

    @property
    def record(self) -> Op:
        return self.call.record

    @property
    def stem(self) -> str:
        """`add` for `aten.add_.Tensor`."""
        return stem_of(self.call.schema.op)

    def fits_its_dtypes(self, *, exactly: bool = False) -> bool:
        """Return whether the device can hold every output as a finite number, or without rounding if `exactly`.

        The device has no integer wider than int32.
        """
        for value, dtype in zip(self.values, self.dtypes, strict=True):
            if value is None or dtype is None or dtype == torch.bool or not value.numel():
                continue
            limit = torch.finfo(dtype).max if dtype.is_floating_point else torch.iinfo(torch.int32).max
            if not all(abs(float(end)) <= limit for end in value.aminmax()):
                return False
            if exactly and not torch.equal(value.to(dtype).to(value.dtype), value):
                return False
        return True

    @property
    def overflows_on_drawn_inputs(self) -> bool:
        """Whether an int64 output exceeds int32 on values that opvary chose, which is no fault of the op."""
        specs = list(tensors_in(self.call.specs))
        if self.is_real or not specs or any(spec.values for spec in specs):
            return False
        if self.kind in ("random", "uninitialized"):
            return False
        return any(
            value is not None and dtype == torch.int64 and not torch.equal(value, value.int().to(value.dtype))
            for value, dtype in zip(self.values, self.dtypes, strict=True)
        )

    @property
    def terms(self) -> int | None:
        """How many values are summed for each output."""
        if self.record.terms:
            return self.record.terms(self.call.args)
        tensors = self.call.tensors()
        if self.kind in ("softmax", "normalization", "attention") and tensors:
            return self._row_length(tensors)
        if self.kind not in ("reduction", "product") or self.values[0] is None or not tensors:
            return None
        if self.kind == "product":  # of a user's op: most sum over the last dimension of the first operand
            return (tensors[0].shape or (1,))[-1]
        return max(tensors[0].numel() // max(self.values[0].numel(), 1), 1)

    def _row_length(self, tensors: list[torch.Tensor]) -> int | None:
        """Return how many values a softmax or a norm sums for each row. For attention, those are the keys."""
        record, args = self.record, self.call.args
        if self.kind == "attention":
            names = record.attention_operands
            keys = args.get(names[1]) if names else next(iter(tensors[1:]), None)
            return keys.shape[-2] if isinstance(keys, torch.Tensor) and keys.ndim > 1 else None
        if record.statistic_powers and not args.get("training", args.get("train")):
            return None  # a batch norm that is given its statistics
        along = record.along(args) if record.along else args.get("dim", -1)
        if record.along and isinstance(along, int):
            return along
        source = args.get(record.source or "")
        shape = (source if isinstance(source, torch.Tensor) else tensors[0]).shape or (1,)
        dims = [along] if isinstance(along, int) else along or range(len(shape))
        return math.prod(shape[dim % len(shape)] for dim in dims)


def reference_of(call: Call, declared: list[torch.Tensor | None], *, block_floats: bool = False) -> Reference:
    """Compute a call's reference. `declared` are its outputs on the meta device, which give the dtypes."""
    kind = call.record.kind_for(call.args)
    with torch.random.fork_rng(devices=[]):
        seeded = torch.default_generator.manual_seed(0).get_state()
        values = call.outputs() if kind in _IN_OWN_DTYPE else wide_outputs(call)
        if kind != "random" and not torch.equal(seeded, torch.default_generator.get_state()):
            raise RandomReference(call.schema.op)
    values = [_wrap_unsigned(call, value) for value in values]
    skipped = call.record.unspecified_for(call.args)
    dtypes = [None if output is None else output.dtype for output in declared]
    judged = [
        None if position in skipped or dtype is None else value
        for position, (value, dtype) in enumerate(zip(values, dtypes, strict=True))
    ]
    is_coarse = block_floats and expected_float_dtype(call.specs) == "bfloat4_b"
    return Reference(call, kind, judged, dtypes, block_floats, is_coarse=is_coarse)


def _wrap_unsigned(call: Call, value: torch.Tensor | None) -> torch.Tensor | None:
    """Wrap a uint16 or uint32 result around. torch computes these in a wider dtype, which does not."""
    first = next((spec.dtype for spec in tensors_in(call.specs) if spec.dtype != "bool"), None)
    dtype = call.specs.get("dtype") or first
    if value is None or not call.record.torch_is_reference or dtype not in ("uint16", "uint32"):
        return value
    return value % 256 ** DTYPE_BYTES[dtype] if value.dtype == getattr(torch, HOST_DTYPES[dtype]) else value


def wide_outputs(call: Call) -> list[torch.Tensor | None]:
    """Run the call in float64, or in float32 if the op has no float64 form."""
    try:
        wide = widened(call, torch.float64)
        shortcut = call.record.fast_reference
        cheaper = shortcut(wide.args) if shortcut else None
        return wide.outputs() if cheaper is None else [cheaper]
    except RuntimeError as error:
        if "Double" not in str(error):
            raise
        return widened(call, torch.float32).outputs()  # the op has no float64 form


def widened(call: Call, dtype: torch.dtype) -> Call:
    """Return the call with its floating tensors and dtype arguments converted to `dtype`."""

    def widen(value: Any) -> Any:
        return dtype if isinstance(value, torch.dtype) and value.is_floating_point else value

    wide = call.with_tensors(lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor)
    args = {name: widen(value) for name, value in wide.args.items()}
    if any(tensor.dtype == torch.float32 for tensor in call.tensors()):
        # torch and ttnn compare a float32 with the limit as a float32, so the two can be equal.
        limits = (name for name in call.record.limits if type(args.get(name)) is float)
        args |= {name: float(torch.tensor(args[name], dtype=torch.float32)) for name in limits}
    return replace(wide, args=args)
