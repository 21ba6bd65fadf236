"""Other values for an op's arguments, from their types. torch decides which of them make a call."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from opvary.native import overload_for
from opvary.ops import Parameter, record_of, schema_for, schema_of
from opvary.ops.placement import MEMORY_NAMES
from opvary.search.slots import SHAPE_ARGUMENTS
from opvary.variation import FLOAT_DTYPES, Config, Variation, tensors_in

# bfloat16 holds each exactly, so that torch and ttnn cannot disagree on how to round one.
_FLOATS = (3.0, -1.5, 0.5, 0.0, 1.0, -1.0, 2.0, 96.0, 2.0**-10, -1024.0)
_INTEGERS = (3, -2, 0, 1, 2, 7, 33, 65536)
_CHOICES: dict[str, tuple[Any, ...]] = {
    "approximate": ("none", "tanh"),
    "rounding_mode": ("floor", "trunc"),
    "reduce": ("sum", "prod", "mean", "amax", "amin", "add", "multiply"),
    **dict.fromkeys(("eps", "epsilon"), (2.0**-3, 2.0**-10, 2.0**-30)),
    "correction": (0, 1),
    "reduction": (0, 1, 2),
    "dtype": ("float32", "bfloat16", "int32", "bool"),
}
_TTNN_CHOICES = {"DataType": ("float32", "bfloat16", "bfloat8_b"), "TensorLayout": ("row_major", "tile")}
# These follow from the tensors' sizes, or say nothing of the result.
FIXED = {*SHAPE_ARGUMENTS, "N", "C", "HxW", "groups", "num_weights", "scales_h", "scales_w"}
FIXED |= {"scales", "scales_d", "output_mask", "momentum", "implicit", "sparse", "sparse_grad"}


def alternatives(variation: Variation, seeds: Sequence[Variation] = ()) -> dict[str, list[Any]]:
    """By argument, the likeliest to matter first. Values that other real calls use come last."""
    schema, choices, found = schema_for(variation), record_of(variation.op).choices, {}
    is_native = variation.is_native
    for name in overload_for(variation.op, variation.args, variation.schema) if is_native else schema.specs:
        parameter, value = schema.parameters[name], schema.specs[name]
        if parameter.is_placement or name in FIXED or parameter.kind in ("MemoryFormat", "Layout"):
            continue
        optional = [None] if parameter.optional else []
        others = list(choices.get(name, ()))
        if any(tensors_in(value)):
            others = optional
        elif name not in choices:
            used = [it.args[name] for it in seeds[:50] if it.op == variation.op and name in it.args]
            others = [*_by_type(variation, parameter, value), *optional]
            others += [it for it in used if not any(tensors_in(it)) and not isinstance(it, Config)][:4]
        if distinct := list({repr(it): it for it in others if it != value}.values()):
            found[name] = distinct
    return found


def other_arguments(variation: Variation, args: dict[str, Any]) -> dict[str, Any]:
    """Those of `args` that differ from the variation's, but for tensors and sizes."""
    schema = schema_of(variation.op, variation.schema)
    own = schema.filled(variation.args)
    return {
        name: value
        for name, value in schema.filled(args).items()
        if value != own[name] and name not in (*FIXED, *MEMORY_NAMES)
        if not any(tensors_in([value, own[name]]))
    }


def _by_type(variation: Variation, parameter: Parameter, value: Any) -> Iterator[Any]:
    tensors = list(tensors_in(variation.args))
    rank = max((len(tensor.shape) for tensor in tensors), default=0)
    is_dim = parameter.kind == "int" and parameter.name.startswith(("dim", "axis"))
    if parameter.kind in _TTNN_CHOICES:
        yield from _TTNN_CHOICES[parameter.kind]
    elif parameter.name in _CHOICES:
        yield from _CHOICES[parameter.name]
    elif parameter.is_list and not isinstance(value, int | float):  # ttnn often takes either
        is_flat = parameter.kind == "int" and all(isinstance(it, int) for it in value or [])
        yield from _lists(value or [], rank, is_dim) if is_flat else ()
    elif is_dim:
        yield from (dim for dim in range(-1, -rank - 1, -1) if value is None or dim != value % rank - rank)
    elif parameter.kind == "bool":
        yield not value
    elif parameter.kind == "int":
        near = (value + 1, value - 1) if isinstance(value, int) and abs(value) < 2**20 else ()
        yield from (*near, 1, 2, 0, -1, 31, 32, 33)
    elif parameter.kind in ("float", "Scalar") or (parameter.kind == "Tensor" and value is not None):
        is_float = not tensors or any(tensor.dtype in FLOAT_DTYPES for tensor in tensors)
        yield from _FLOATS if is_float or parameter.kind == "float" else _INTEGERS


def _lists(value: list[int], rank: int, is_dim: bool) -> Iterator[list[int]]:
    if is_dim:
        yield from ([dim] for dim in range(-1, -rank - 1, -1))
        yield from ([-2, -1], [0, -1], list(range(rank)), value[::-1], value[1:] + value[:1])
        yield value[:-2] + value[-2:][::-1]
    elif value:
        yield from ([item + step for item in value] for step in (1, -1, 2))
        for step in (1, -1, 2):
            yield [*value[:-1], value[-1] + step]
            yield [value[0] + step, *value[1:]]
        yield from ([number] * len(value) for number in (0, 1, 2, 3))
