"""From a record of calls to a variation, in the dtypes that the model used."""

from collections import Counter
from dataclasses import replace
from typing import Any

import torch

from opvary.capture.calls import Layout, Opaque
from opvary.capture.recorder import Record
from opvary.capture.values import Place, needed_values
from opvary.ops import canonical, schema_of
from opvary.variation import DTYPE_BYTES, Invalid, TensorSpec, Variation, from_number, tensors_in
from opvary.variation.tensor import MAX_RANK


def describe(record: Record) -> Variation:
    """A call that the format cannot hold is kept as incomplete, with the reason."""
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
        args = {name: plain(value) for name, value in given.items()}
        takes_dtype = "dtype" in schema.parameters and args.get("dtype") is None
        if takes_dtype and record.makes_floats and not any(tensors_in(args)):
            args["dtype"] = "float32"  # torch's default, which narrowing must see
        filled = schema.filled(args)
        args = {name: _with_values(record, (name, 0), value, filled) for name, value in args.items()}
        return canonical(replace(bare, args=args))
    except Invalid as error:
        texts = {name: _text(value) for name, value in record.args.items()}
        return replace(bare, args=texts, incomplete=str(error))


def describe_unopened(name: str, calls: Counter[str]) -> Variation:
    modules = {module: count for module, count in calls.items() if module}
    reason = "a higher-order op: the calls inside it were not recorded"
    return Variation(f"higher_order.{name}.default", {}, calls.total(), modules, incomplete=reason)


def plain(value: Any) -> Any:
    if isinstance(value, Layout):
        if len(value.shape) > MAX_RANK:
            raise Invalid(f"a tensor has more than {MAX_RANK} dimensions")
        if any(type(size) is not int for size in value.shape):
            raise Invalid("a size is symbolic")
        # The stride of a size of 1 means nothing, and differs between real and fake tensors.
        stride, reach = list(value.stride), 1
        for dim in reversed(range(len(stride))):
            stride[dim] = reach if value.shape[dim] == 1 else stride[dim]
            reach = max(reach, stride[dim] * value.shape[dim])
        return TensorSpec(value.shape, plain(value.dtype), tuple(stride))
    if isinstance(value, Opaque):
        raise Invalid(f"an argument is {value.kind}")
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, torch.dtype | torch.memory_format | torch.layout):
        name = str(value).removeprefix("torch.")
        if isinstance(value, torch.dtype) and name not in DTYPE_BYTES:
            raise Invalid(f"variations have no dtype {name}")
        return name
    if isinstance(value, bool | int | float):
        return from_number(value)
    if value is None or isinstance(value, str):
        return value
    raise Invalid(f"an argument is of type {type(value).__name__}")


def _text(value: Any) -> Any:
    try:
        return plain(value)
    except Invalid:
        if isinstance(value, Layout):
            return f"{value.dtype}{list(value.shape)}"
        return value.kind if isinstance(value, Opaque) else type(value).__name__


def _with_values(record: Record, place: Place, value: Any, filled: dict[str, Any]) -> Any:
    if isinstance(value, list):
        return [_with_values(record, (place[0], index), item, filled) for index, item in enumerate(value)]
    if not isinstance(value, TensorSpec):
        return value
    seen = (
        record.seen[place].values(value.dtype, is_private=record.is_private) if place in record.seen else None
    )
    needed = record.exact.get(place) or needed_values(str(record.op), place, value, seen, filled)
    return replace(value, values=needed, observed=None if seen == needed else seen)
