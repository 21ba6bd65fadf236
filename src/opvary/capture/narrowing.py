"""Recording floats in one dtype, without making a call invalid."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from opvary.capture.thinning import elements
from opvary.data.tensor import FLOAT_DTYPES, TensorSpec, Values
from opvary.data.variation import Variation, tensors_in
from opvary.inputs.build import build, build_meta, torch_dtype
from opvary.ops import canonical, find_op, schema_of

_MAX_PROBED = 2**23  # elements; a larger call is tried on meta tensors
# These take every float dtype, and are costly to try.
_TAKES_ANY_FLOAT = (
    "convolution",
    "convolution_backward",
    "mm",
    "bmm",
    "addmm",
    "embedding",
    "_scaled_dot_product_flash_attention_for_cpu",
)


def narrowed(variations: Sequence[Variation], dtype: str) -> list[Variation]:
    """The variations with floats in `dtype`. An op for which torch lacks that dtype keeps its own."""
    if dtype == "keep":
        return list(variations)
    pairs = [(old, old if old.incomplete else _in_dtype(old, dtype)) for old in variations]
    takes_dtype = {}
    for old, new in sorted(pairs, key=lambda pair: elements(pair[0])):
        if new.args != old.args and (kind := _kind(old)) not in takes_dtype:
            takes_dtype[kind] = _is_safe(old) or _runs(new) or not _runs(old)
    note = f"kept in its own dtypes: torch does not take this call in {dtype}"
    return [
        new if new.args == old.args or takes_dtype[_kind(old)] else replace(old, notes=(*old.notes, note))
        for old, new in pairs
    ]


def _kind(variation: Variation) -> Any:
    """What decides whether torch has a kernel for the call."""
    tensors = frozenset((tensor.dtype, tensor.numel == 0) for tensor in tensors_in(variation.args))
    modes = tuple(value for value in variation.args.values() if isinstance(value, str | bool))
    return variation.op, tensors, modes


def _is_safe(variation: Variation) -> bool:
    op = find_op(variation.op)
    if op is None or "c10d" in op.namespace:  # a collective would wait for its peers
        return True
    return op.namespace == "aten" and variation.name in _TAKES_ANY_FLOAT


def _runs(variation: Variation) -> bool:
    try:
        with torch.random.fork_rng(devices=[]), warnings.catch_warnings(), torch.no_grad():
            warnings.simplefilter("ignore")
            (build if elements(variation) <= _MAX_PROBED else build_meta)(variation).run()
    except Exception:
        return False
    return True


def _in_dtype(variation: Variation, dtype: str) -> Variation:
    if variation.op == "aten.view.dtype":  # it reads the same bits as another type
        return variation
    limit = torch.finfo(torch_dtype(dtype)).max
    notes = list(variation.notes)

    def clamped(number: Any) -> Any:
        return number if isinstance(number, str) or abs(number) <= limit else limit if number > 0 else -limit

    def within(values: Values | None) -> Values | None:
        return values and Values(values.kind, tuple(map(clamped, values.params)))

    def convert(name: str, kind: str, value: Any) -> Any:
        if isinstance(value, list):
            return [convert(name, kind, item) for item in value]
        if isinstance(value, TensorSpec):
            if value.dtype not in FLOAT_DTYPES:
                return value
            if name == "logsumexp" and "scaled_dot_product" in variation.op:  # attention accumulates it
                return replace(value, dtype="float32")
            return replace(value, dtype=dtype, values=within(value.values), observed=within(value.observed))
        if kind == "ScalarType":
            return dtype if value in FLOAT_DTYPES else value
        if kind in ("Scalar", "Tensor") and has_floats and value is not None and clamped(value) != value:
            notes.append(f"{name} was clamped from {value!r} to the range of {dtype}")
            return clamped(value)
        return False if name == "half_to_float" else value

    dtypes = {tensor.dtype for tensor in tensors_in(variation.args)} | {variation.args.get("dtype")}
    has_floats = bool(dtypes & FLOAT_DTYPES)
    parameters = schema_of(variation.op, variation.schema).parameters
    args = {name: convert(name, parameters[name].kind, value) for name, value in variation.args.items()}
    return canonical(replace(variation, args=args, notes=tuple(notes)))
