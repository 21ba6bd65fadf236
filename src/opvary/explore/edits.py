"""The changes of form that users' bugs turn on. Most of them cost a compilation."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import zip_longest
from typing import Any, TypeVar

from opvary.arithmetic.compute import HIGHEST
from opvary.explore.cases import Edit
from opvary.search.arguments import alternatives
from opvary.search.mutation import Size, resized, sizes
from opvary.search.operands import Operand, operands, with_tensors
from opvary.search.seeds import is_in_tile
from opvary.search.slots import reshaped
from opvary.variation import FLOAT_DTYPES, Settings, Variation
from opvary.variation.tensor import MEMORIES

_T = TypeVar("_T")
_INNER_SIZES = (33, 1, 31, 65, 64, 63, 2, 1025, 17, 96, 8192)
_OUTER_SIZES = (3, 1, 33, 2, 32, 65)
_BOTH_INNER = ((33, 33), (1, 1), (31, 65), (64, 64), (512, 1056))
_SETTINGS = (HIGHEST, Settings(fp32_accumulate=True), Settings("HiFi2"), Settings(approximate=True))
_POISONS = (16384, -16384, "nan", "inf")
_MAX_OPERANDS = 3


def interleaved(groups: Sequence[Sequence[_T]]) -> list[_T]:
    return [item for row in zip_longest(*groups) for item in row if item is not None]


def form_edits(
    base: Variation, seeds: Sequence[Variation], *, settings: bool, retypes: bool
) -> dict[str, list[Edit]]:
    """By kind, and within a kind the likeliest to show a fault first."""
    by_kind = {
        "shape": _shapes(base),
        "argument": interleaved(
            [[argument(name, it) for it in values] for name, values in alternatives(base, seeds).items()]
        ),
        "dtype": [it for it in _dtypes(base) if retypes or it.subject == "int32"],
        "layout": list(_each_operand(base, "layout", "row_major")),
        "memory": interleaved([list(_each_operand(base, "memory", it)) for it in MEMORIES[1:]]),
        "settings": [_settings(it) for it in _SETTINGS] if settings else [],
    }
    return {kind: edits for kind, edits in by_kind.items() if edits}


def _shapes(base: Variation) -> list[Edit]:
    def edit(changes: dict[Size, int]) -> Edit:
        label = " and ".join(f"{size} = {value}" for size, value in changes.items())
        return Edit("shape", label, partial(resized, changes=changes))

    found = sorted(sizes(base), key=lambda size: -max(slot.dim for slot in size.slots))
    inner = [
        size for size in found if is_in_tile(size) and size.slots[0].argument == found[0].slots[0].argument
    ]
    pairs = (
        [edit(dict(zip(inner[1::-1], pair, strict=True))) for pair in _BOTH_INNER] if len(inner) > 1 else []
    )
    singles = [
        [
            edit({size: it})
            for it in (_INNER_SIZES if is_in_tile(size) else _OUTER_SIZES)
            if it != size.of(base)
        ]
        for size in found
    ]
    return interleaved([pairs, *singles])


def same_shape(*shape: int) -> Edit:
    """For an elementwise op: every tensor that has dimensions gets these."""

    def apply(variation: Variation) -> Variation:
        tensors = {
            at: reshaped(replace(it, stride=None), shape)
            for at, it in operands(variation).items()
            if it.shape
        }
        return with_tensors(variation, {at: vars(it) for at, it in tensors.items()})

    return Edit("shape", f"the shape {list(shape)}", apply)


def argument(name: str, value: Any) -> Edit:
    return Edit("argument", f"{name} = {value}", lambda it: replace(it, args=it.args | {name: value}), name)


def _settings(settings: Settings) -> Edit:
    return Edit("settings", settings.flags() or "approximate math", partial(replace, settings=settings))


def other_float(base: Variation) -> Edit | None:
    """ttnn has other device kernels for float32 than for bfloat16."""
    return next(_dtypes(base), None)


def _dtypes(base: Variation) -> Iterator[Edit]:
    floats = {at: it.dtype for at, it in operands(base).items() if it.dtype in FLOAT_DTYPES}
    other = "bfloat16" if next(iter(floats.values()), "") in ("float32", "float64") else "float32"
    for dtype in (other, "int32", "bfloat8_b") if floats else ():
        fields: dict[str, Any] = {"dtype": dtype, "values": None, "observed": None}
        fields = {"dtype": dtype} if dtype == other else fields
        yield Edit.of_tensors("dtype", dtype, dict.fromkeys(floats, fields), dtype)
    for operand in list(floats)[:_MAX_OPERANDS] if len(floats) > 1 else ():
        yield Edit.of_tensors(
            "dtype", f"{operand} alone in {other}", {operand: {"dtype": other}}, "mixed dtypes"
        )


def _each_operand(base: Variation, field: str, value: str) -> Iterator[Edit]:
    tensors = [operand for operand, tensor in operands(base).items() if tensor.shape]
    groups: list[list[Operand]] = [[it] for it in tensors[:_MAX_OPERANDS]] + (
        [tensors] if len(tensors) > 1 else []
    )
    for group in groups:
        label = f"{group[0] if len(group) == 1 else 'every tensor'} in {value}"
        subject = "sharded" if "sharded" in value else value
        yield Edit.of_tensors(field, label, {operand: {field: value} for operand in group}, subject)


def paddings(variation: Variation) -> list[Edit]:
    """Poison for every tensor that leaves part of a tile empty."""

    def poisoned(poison: Any, variation: Variation) -> Variation | None:
        changes = {
            operand: {"padding": 1 if tensor.dtype in ("bool", "uint8") else poison}
            for operand, tensor in operands(variation).items()
            if tensor.shape
            and any(size % 32 for size in (1, *tensor.shape)[-2:])
            and tensor.layout != "row_major"
            if tensor.dtype in FLOAT_DTYPES or (isinstance(poison, int) and "ind" not in operand.argument)
        }
        return with_tensors(variation, changes) if changes else None

    useful = (poison for poison in _POISONS if poisoned(poison, variation))
    return [Edit("padding", f"tile padding that holds {it}", partial(poisoned, it)) for it in useful]


def after_call(args: dict[str, Any]) -> Edit:
    differences = ", ".join(f"{name} = {value}" for name, value in args.items()) or "other buffers"
    return Edit("before", f"an earlier call with {differences}", partial(replace, before=args))
