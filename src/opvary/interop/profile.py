"""Reading the trace that `torch.profiler` writes with `record_shapes=True`."""

from __future__ import annotations

import ast
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
import torch

from opvary.data.tensor import FLOAT_DTYPES, InvalidVariation, TensorSpec, from_number
from opvary.data.variation import Variation
from opvary.errors import UserError
from opvary.files import parse_json
from opvary.interop.op_names import DTYPES, accepts_arguments, sibling_overloads
from opvary.interop.rows import ParsedRows, unreadable_row
from opvary.ops import Parameter, find_op, schema_of
from opvary.ops.schemas import MEMORY_FORMATS

_C_TYPES = {
    "float": "float32",
    "double": "float64",
    "c10::Half": "float16",
    "c10::BFloat16": "bfloat16",
    "bool": "bool",
    "unsigned char": "uint8",
    "signed char": "int8",
    **dict.fromkeys(("short", "short int"), "int16"),
    "int": "int32",
    **dict.fromkeys(("long", "long int", "long long", "__int64"), "int64"),
    "c10::complex<float>": "complex64",
    "c10::complex<double>": "complex128",
}
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
# torch makes a Python number into a tensor of one of these before the profiler sees it.
_PLACEHOLDER_SCALARS = {"float64": 0.5, "int64": 2}


class _EventInputs(msgspec.Struct):
    shapes: list[Any] | None = msgspec.field(name="Input Dims", default=None)
    types: list[str] = msgspec.field(name="Input type", default_factory=list)
    strides: list[Any] | None = msgspec.field(name="Input Strides", default=None)
    texts: list[Any] | None = msgspec.field(name="Concrete Inputs", default=None)


class _OpEvent(msgspec.Struct):
    name: str
    pid: int | str
    tid: int | str
    ts: float
    dur: float
    args: _EventInputs = msgspec.field(default_factory=_EventInputs)


class _Trace(msgspec.Struct):
    events: list[dict[str, Any]] = msgspec.field(name="traceEvents")


class _OtherOverload(Exception):
    """The recorded inputs belong to another overload of the op."""


def read_profile(text: str, source: Path) -> ParsedRows:
    calls, place = [], str(source)
    try:
        for number, raw in enumerate(msgspec.convert(parse_json(text, source), _Trace).events, 1):
            if raw.get("cat") in ("cpu_op", "Operator"):
                place = f"{source}: event {number} is damaged"
                calls.append(msgspec.convert(raw, _OpEvent, strict=False))
    except (msgspec.ValidationError, UnicodeError) as error:
        raise UserError(f"{place}: {error}") from None
    shaped = [call for call in calls if call.args.shapes is not None and re.fullmatch(r"\w+::\w+", call.name)]
    shaped.sort(key=lambda call: (str(call.pid), str(call.tid), call.ts, -call.dur))
    dtypes = Counter(_C_TYPES.get(name) for call in shaped for name in call.args.types)
    if not shaped:
        raise UserError(
            f"{source}: this trace has no shapes; profile with record_shapes=True and the CPU activity"
        )
    usual_dtype = next(
        (name for name, _ in dtypes.most_common() if name in FLOAT_DTYPES - {"float64"}), "float32"
    )
    rows = list(_outermost_calls(shaped, str(usual_dtype)))
    lossy = sum(1 for row in rows if row.notes)
    warnings = [f"{lossy} calls have an argument that the trace lost; their `notes` name it"] if lossy else []
    return ParsedRows(rows, warnings)


def _outermost_calls(events: list[_OpEvent], usual_dtype: str) -> Iterator[Variation]:
    """Yield the calls that a capture would see.

    An op that torch always decomposes is replaced by its parts, and any other op hides the calls inside it.
    """
    thread, end = None, 0.0
    known: dict[str, Variation | None] = {}
    for event in events:
        if (event.pid, event.tid) == thread and event.ts < end:
            continue
        fields = [event.args.types, event.args.shapes, event.args.strides, event.args.texts]
        if (key := f"{event.name}{fields}") not in known:
            known[key] = _parse_event(event.name.replace("::", "."), fields, usual_dtype)
        if row := known[key]:
            thread, end = (event.pid, event.tid), event.ts + event.dur
            yield row


def _parse_event(name: str, fields: list[Any], usual_dtype: str) -> Variation | None:
    """Return the event's call, or None for an op that torch decomposes."""
    types, shapes, strides, texts = (field or [None] * len(fields[0]) for field in fields)
    overloads = sibling_overloads(f"{name}.default", with_outs=True)
    if not overloads:
        if name.startswith(("aten.", "profiler.")):
            return None
        return unreadable_row(f"{name}.default", str(fields), f"this torch has no op {name}")
    fitting = [op for op in overloads if len(schema_of(op).parameters) == len(types)]
    reason = "no overload in this torch takes its arguments"
    for op in fitting:
        parameters = schema_of(op).parameters.values()
        try:
            row = _build_variation(
                op, list(zip(parameters, types, shapes, strides, texts, strict=True)), usual_dtype
            )
        except _OtherOverload:
            continue
        except (
            InvalidVariation,
            ValueError,
            TypeError,
            KeyError,
            IndexError,
            SyntaxError,
            RecursionError,
        ) as error:
            reason, fitting = str(error), [op]
            continue
        if accepts_arguments(op, row.args):
            return None if _is_composite(op) else row
    op = (fitting or overloads)[0]
    return None if _is_composite(op) else unreadable_row(op, str(fields), reason)


def _is_composite(op: str) -> bool:
    overload = find_op(op)
    return bool(overload.has_kernel_for_dispatch_key(_COMPOSITE))


def _build_variation(
    op: str, inputs: list[tuple[Parameter, Any, Any, Any, Any]], usual_dtype: str
) -> Variation:
    """Return a call of the overload `op`. Raise `_OtherOverload` if the inputs' types do not fit it.

    The trace gives no dtypes for a list of tensors, so those get `usual_dtype`.
    """
    args: dict[str, Any] = {}
    notes = []
    for parameter, c_type, shape, stride, text in inputs:
        name, is_tensor = parameter.name, c_type in _C_TYPES or c_type == "TensorList"
        is_unexpected_list = c_type.endswith("List") and not parameter.is_list
        if c_type and (is_tensor != (parameter.kind == "Tensor") or is_unexpected_list):
            raise _OtherOverload
        if c_type == "TensorList":
            args[name] = [replace(_tensor_spec(sizes, usual_dtype, None), assumed=True) for sizes in shape]
        elif (
            is_tensor and name == "other" and args and not shape and _C_TYPES[c_type] in _PLACEHOLDER_SCALARS
        ):
            number = args[name] = _PLACEHOLDER_SCALARS[_C_TYPES[c_type]]
            notes.append(f"the trace lost the value of {name}; {number} stands in")
        elif is_tensor:
            args[name] = _tensor_spec(shape, _C_TYPES[c_type], stride)
        elif text:
            args[name] = _parse_scalar(parameter, text)
        elif not (parameter.is_placement or parameter.optional or parameter.has_default):
            raise InvalidVariation(f"the trace lost {name}, which has no default")
        elif parameter.kind == "str" or (c_type and not parameter.is_placement):
            notes.append(f"the trace lost {name}; torch's default stands in")
    return Variation(op, args, notes=tuple(notes))


def _tensor_spec(shape: Any, dtype: str, stride: Any) -> TensorSpec:
    return TensorSpec.from_json({"shape": shape, "dtype": dtype, "stride": stride or None})


def _parse_scalar(parameter: Parameter, text: str) -> Any:
    is_special = text.lstrip("-") in ("inf", "nan")
    value: Any = from_number(float(text)) if is_special else ast.literal_eval(text[:2000])
    if parameter.kind == "ScalarType":
        return DTYPES[value]
    if parameter.kind == "Layout":
        return "sparse_coo" if value else "strided"
    return MEMORY_FORMATS[value] if parameter.kind == "MemoryFormat" else value
