"""Converting the floats of captured variations to one dtype, without making a call invalid."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from opvary.capture.thinning import count_elements
from opvary.data.tensor import FLOAT_DTYPES, TensorSpec, Values
from opvary.data.variation import Variation, tensors_in
from opvary.inputs.build import build, build_meta, torch_dtype
from opvary.ops import canonical, find_op, schema_of

_MAX_RUN_ELEMENTS = 2**23  # a larger call is tried on meta tensors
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


def convert_float_dtypes(variations: Sequence[Variation], dtype: str) -> list[Variation]:
    """Return the variations with floats in `dtype`. A call that torch refuses in that dtype is unchanged."""
    if dtype == "keep":
        return list(variations)
    pairs = [(old, old if old.incomplete else _with_float_dtype(old, dtype)) for old in variations]
    takes_dtype = {}
    for old, new in sorted(pairs, key=lambda pair: count_elements(pair[0])):
        if new.args == old.args:
            continue
        key = _kernel_key(old)
        if key not in takes_dtype:  # the smallest call with this key answers for the others
            takes_dtype[key] = _is_assumed_supported(old) or _torch_accepts(new) or not _torch_accepts(old)
    note = f"kept in its own dtypes: torch does not take this call in {dtype}"
    result = []
    for old, new in pairs:
        if new.args == old.args or takes_dtype[_kernel_key(old)]:
            result.append(new)
        else:
            result.append(replace(old, notes=(*old.notes, note)))
    return result


def _kernel_key(variation: Variation) -> Any:
    """Return the properties of a call that decide whether torch has a kernel for it."""
    tensors = frozenset((tensor.dtype, tensor.numel == 0) for tensor in tensors_in(variation.args))
    modes = tuple(value for value in variation.args.values() if isinstance(value, str | bool))
    return variation.op, tensors, modes


def _is_assumed_supported(variation: Variation) -> bool:
    """Return whether to convert the call's dtype without running it first."""
    op = find_op(variation.op)
    if op is None or "c10d" in op.namespace:  # a collective would wait for its peers
        return True
    return op.namespace == "aten" and variation.name in _TAKES_ANY_FLOAT


def _torch_accepts(variation: Variation) -> bool:
    try:
        with torch.random.fork_rng(devices=[]), warnings.catch_warnings(), torch.no_grad():
            warnings.simplefilter("ignore")
            build_call = build if count_elements(variation) <= _MAX_RUN_ELEMENTS else build_meta
            build_call(variation).run()
    except Exception:
        return False
    return True


def _with_float_dtype(variation: Variation, dtype: str) -> Variation:
    """Return the variation with floats in `dtype`, clamping scalars and value ranges to fit."""
    if variation.op == "aten.view.dtype":  # it reads the same bits as another type
        return variation
    limit = torch.finfo(torch_dtype(dtype)).max
    notes = list(variation.notes)

    def clamped(number: Any) -> Any:
        if isinstance(number, str) or abs(number) <= limit:
            return number
        return limit if number > 0 else -limit

    def clamped_values(values: Values | None) -> Values | None:
        if values is None:
            return None
        return Values(values.kind, tuple(map(clamped, values.params)))

    def convert(name: str, kind: str, value: Any) -> Any:
        if isinstance(value, list):
            return [convert(name, kind, item) for item in value]
        if isinstance(value, TensorSpec):
            if value.dtype not in FLOAT_DTYPES:
                return value
            if name == "logsumexp" and "scaled_dot_product" in variation.op:  # always float32
                return replace(value, dtype="float32")
            return replace(
                value,
                dtype=dtype,
                values=clamped_values(value.values),
                observed=clamped_values(value.observed),
            )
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
