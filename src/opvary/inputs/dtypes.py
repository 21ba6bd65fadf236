"""The dtypes in which a case really runs."""

from dataclasses import replace
from typing import Any

import torch

from opvary.ops import record_of, schema_of
from opvary.variation import FLOAT_DTYPES, TensorSpec, Variation, tensors_in
from opvary.variation.tensor import BLOCK_FLOATS, HOLDERS

# Tensix has neither of these, so the reference must start from what the device is given.
_DEVICE_FLOATS = {"float16": "bfloat16", "float64": "float32"}


def torch_dtype(name: str) -> torch.dtype:
    """The one that holds this dtype's values."""
    return getattr(torch, HOLDERS.get(name, name))


def on_device_dtypes(variation: Variation, override: str | None = None) -> Variation:
    """The variation with every floating dtype replaced by `override`, or by the device's nearest."""

    def mapped(name: str) -> str:
        return override or _DEVICE_FLOATS.get(name, name) if name in FLOAT_DTYPES else name

    def convert(value: Any) -> Any:
        if isinstance(value, TensorSpec):
            return replace(value, dtype=mapped(value.dtype))
        return [convert(item) for item in value] if isinstance(value, list) else value

    schema = schema_of(variation.op, variation.schema)
    args = {}
    for name, value in variation.args.items():
        is_dtype = schema.parameters[name].kind in ("ScalarType", "DataType") and isinstance(value, str)
        is_kept = name in record_of(variation.op).float32_arguments
        args[name] = mapped(value) if is_dtype else value if is_kept else convert(value)
    narrowed = {tensor.dtype for tensor in tensors_in(args)} - {t.dtype for t in tensors_in(variation.args)}
    if narrowed & {"bfloat16", *BLOCK_FLOATS}:
        args = {name: _within_bfloat16(value) for name, value in args.items()}
    if args.get("half_to_float"):  # only CUDA's float16 has it
        args["half_to_float"] = False
    return replace(variation, args=args)


def _within_bfloat16(value: Any) -> Any:
    """float32's extremes, common as mask values, lie just outside bfloat16, and torch refuses them."""
    limit = torch.finfo(torch.bfloat16).max
    return max(-limit, min(limit, value)) if isinstance(value, float) else value
