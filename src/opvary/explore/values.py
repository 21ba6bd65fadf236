"""The values that users' bugs turn on. They cost no compilation."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any

import torch

from opvary.explore.cases import Edit
from opvary.explore.edits import same_shape
from opvary.inputs import build
from opvary.native.signatures import is_operand
from opvary.ops import record_of, schema_of
from opvary.ops.native import OUTPUT_NAMES
from opvary.search.operands import Operand, operands
from opvary.search.placement import loosened
from opvary.variation import FLOAT_DTYPES, TensorSpec, Values, Variation
from opvary.variation.tensor import BLOCK_FLOATS

SWEEP = Values("sweep")
_SIZES = (1e-30, 1e-20, 1e-10, 1e-5, 1e-3, 0.1, 0.5, 0.999, 1, 1.001, 1.5, 2, 2.5, 3, 6, 7, 10, 20, 50, 100)
_LARGE_SIZES = (200, 1e3, 1e4, 1e5, 1e7, 2**24 - 1, 2**31, 1e10, 1e20, 1e30, 3e38, 1e-39)
NOTABLE = (0, -0.0, "inf", "-inf", "nan", *(it * sign for it in _SIZES + _LARGE_SIZES for sign in (1, -1)))
_WHOLE = (1, 2, 3, 7, 100, 255, 256, 257, 32768, 65537, 2**24 + 1, 2**30, 2**31 - 1)
_INTEGERS = (0, -(2**31), *(it * sign for it in _WHOLE for sign in (1, -1)))
_SOME = tuple(step / 8 for step in range(-20, 21, 3))
# For ops that combine elements, where one odd value spoils many outputs. The likeliest come first.
_REGIMES: dict[str, Values] = {
    "values that are all negative": Values("uniform", (-8, -1)),
    "values that are all -inf": Values("fill", ("-inf",)),
    "a common offset of 16": Values("normal", (16, 1)),
    "a mask of -inf": Values("choice", ("-inf",) * 8 + _SOME),
    "zeros": Values("fill", (0,)),
    "values of about 10,000": Values("normal", (0, 1e4)),
    "a constant": Values("fill", (3,)),
    "many ties": Values("choice", (-1, 0, 1, 2)),
    "a common offset of -200": Values("normal", (-200, 4)),
    "a common offset of 200": Values("normal", (200, 4)),
    "a mask of -1e9": Values("choice", (-1e9,) * 8 + _SOME),
    "values of about 1e-6": Values("normal", (0, 1e-6)),
    "values of about 1e12": Values("normal", (0, 1e12)),
    "a few infinities": Values("choice", ("inf",) + _SOME * 8),
    "a few NaNs": Values("choice", ("nan",) + _SOME * 8),
}
# bfloat16 would round these to a constant.
_FLOAT32_REGIMES = {
    "a common offset of 1,000": Values("normal", (1e3, 1)),
    "a common offset of -10,000": Values("normal", (-1e4, 1)),
    "a spread of 0.001 about 1": Values("normal", (1, 1e-3)),
}
# A sum of these overflows in any implementation, so they are only for ops that compare or subtract first.
_LEAST_MASK = {"values that are all -3e38": Values("fill", (-3e38,))}
_INTEGER_REGIMES: dict[str, Values] = {
    "integers that are all negative": Values("uniform", (-100, 0)),
    "integers beyond float32's 24 bits": Values("uniform", (2**24, 2**24 + 100)),
    "integers at their limits": Values("choice", _INTEGERS),
    "zeros": Values("fill", (0,)),
}
_BOOL_REGIMES = {"all false": Values("fill", (0,)), "all true": Values("fill", (1,))}
_SEMANTIC = ("ind", "offset", "target", "length", "repeats", "sort", "boundaries")


def is_elementwise(variation: Variation) -> bool:
    """Found by trying, so that it holds for custom ops too: some of the inputs give the same outputs."""
    parameters = schema_of(variation.op, variation.schema).parameters.values()
    if any(it.kind == "int" and (it.is_list or it.name.startswith("dim")) for it in parameters):
        return False  # such as a slice that happens to take everything
    shaped = same_shape(4, 8).apply(loosened(variation) if variation.is_native else variation)
    if shaped is None or not any(tensor.shape for tensor in operands(shaped).values()):
        return False
    picks = torch.tensor([29, 3, 17, 8, 0, 22, 13, 30, 5, 11]).reshape(5, 2)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            call = build(shaped)
            if call.record.kind in ("random", "uninitialized"):
                return False
            whole = call.outputs()[0]
            part = call.with_tensors(lambda tensor: tensor.take(picks) if tensor.ndim else tensor).outputs()[
                0
            ]
        assert whole is not None and part is not None
        wanted = whole.take(picks).double()
        return part.shape == picks.shape and torch.allclose(part.double(), wanted, 2**-6, equal_nan=True)
    except Exception:  # torch refuses the shapes
        return False


def free_operands(variation: Variation, *, elementwise: bool) -> dict[Operand, TensorSpec]:
    """Those whose values may be anything: not indices, variances or probabilities."""
    filled, record = schema_of(variation.op, variation.schema).filled(variation.args), record_of(variation.op)

    def is_free(operand: Operand, tensor: TensorSpec) -> bool:
        if tensor.dtype not in (*FLOAT_DTYPES, "int32", "int64", "bool") or tensor.dtype in BLOCK_FLOATS:
            return False
        if variation.is_native and (operand.argument in OUTPUT_NAMES or tensor.same_as):
            return False
        if (
            variation.is_native
            and tensor.dtype not in FLOAT_DTYPES
            and not is_operand(variation.op, operand.argument)
        ):
            return False
        if elementwise and (tensor.dtype in FLOAT_DTYPES or record.divisor):
            return True
        is_hinted = record.suitable_values(operand.argument, operand.place or 0, tensor, filled)
        is_ranged = tensor.values is not None and tensor.dtype not in FLOAT_DTYPES
        return not (is_hinted or is_ranged or any(word in operand.argument for word in _SEMANTIC))

    return {operand: it for operand, it in operands(variation).items() if is_free(operand, it)}


def chosen(label: str, values: Mapping[Operand, Values]) -> Edit:
    return Edit.of_tensors("values", label, {at: {"values": it, "stride": None} for at, it in values.items()})


def notable(variation: Variation, more: tuple[Any, ...] = ()) -> Edit:
    """For an elementwise op: every kind of value in one call. Each element is then judged by itself."""

    def choice(operand: Operand, tensor: TensorSpec) -> Values:
        if tensor.dtype in FLOAT_DTYPES:
            return Values("choice", NOTABLE + more)
        is_divisor = operand.argument == record_of(variation.op).divisor
        numbers = (0, 1) if tensor.dtype == "bool" else _INTEGERS
        return Values("choice", tuple(it for it in numbers if not (is_divisor and it in (0, -1))))

    free = free_operands(variation, elementwise=True)
    return chosen("notable values", {operand: choice(operand, it) for operand, it in free.items()})


def sweeps(variation: Variation) -> list[Edit]:
    """All of bfloat16 in each floating operand, and in all of them at once."""
    free = free_operands(variation, elementwise=True)
    floats = [at for at, it in free.items() if it.dtype in FLOAT_DTYPES and it.shape]
    groups = [[operand] for operand in floats[:3]] + ([floats] if len(floats) > 1 else [])
    return [chosen("every bfloat16 value", dict.fromkeys(group, SWEEP)) for group in groups]


def regimes(variation: Variation) -> list[list[Edit]]:
    """For an op that is not elementwise: for each free tensor, one edit for each kind of values."""
    edits = []
    floats = _REGIMES | (_LEAST_MASK if record_of(variation.op).kind in ("softmax", "exact") else {})
    for operand, tensor in list(free_operands(variation, elementwise=False).items())[:4]:
        table = _BOOL_REGIMES if tensor.dtype == "bool" else _INTEGER_REGIMES
        table = floats if tensor.dtype in FLOAT_DTYPES else table
        if tensor.dtype == "float32":
            table = dict(list(table.items())[:3]) | _FLOAT32_REGIMES | table
        edits.append([chosen(f"{label} in {operand}", {operand: it}) for label, it in table.items()])
    return edits


def pinned(values: Mapping[Operand, Any]) -> Edit:
    """Each tensor holds one value throughout."""
    label = ", ".join(f"{operand} = {value:.9g}" for operand, value in values.items())
    return chosen(label, {operand: Values("fill", (value,)) for operand, value in values.items()})
