"""The changes of form that users' bugs turn on. Most of them cost a compilation."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import zip_longest
from typing import Any, TypeVar

from opvary.arithmetic.compute import HIGHEST
from opvary.explore.cases import Edit
from opvary.explore.native import native_edits, retypings
from opvary.search.arguments import alternatives
from opvary.search.mutation import Size, resized, sizes
from opvary.search.operands import Operand, operands, with_tensors
from opvary.search.placement import is_rigid
from opvary.search.seeds import is_in_tile
from opvary.search.slots import reshaped
from opvary.variation import FLOAT_DTYPES, Settings, Variation
from opvary.variation.tensor import TILE

_T = TypeVar("_T")
_INNER_SIZES = (33, 1, 31, 65, 64, 63, 2, 1025, 17, 96, 8192)
_OUTER_SIZES = (3, 1, 33, 2, 32, 65)
_BOTH_INNER = ((33, 33), (1, 1), (31, 65), (64, 64), (512, 1056))
_SETTINGS = (HIGHEST, Settings(fp32_accumulate=True), Settings("HiFi2"), Settings(approximate=True))
_MEMORIES = ("l1", "height_sharded", "width_sharded", "block_sharded")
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
        "dtype": [it for it in _dtypes(base) if retypes or "int" in it.subject],
        "layout": [*_layouts(base, "row_major"), *(_layouts(base, "tile") if base.is_native else ())],
        "memory": interleaved(
            [_each_operand(base, "memory", it) for it in (_MEMORIES[:1] if base.is_native else _MEMORIES)]
        ),
        **(native_edits(base) if base.is_native else {}),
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

    def apply(variation: Variation) -> Variation | None:
        tensors = {
            at: reshaped(replace(it, stride=None), shape)
            for at, it in operands(variation).items()
            if it.shape
        }
        return (
            None
            if is_rigid(variation)
            else with_tensors(variation, {at: vars(it) for at, it in tensors.items()})
        )

    return Edit("shape", f"the shape {list(shape)}", apply)


def ragged(base: Variation) -> Edit:
    """Every size within a tile that can be is one over it."""

    def apply(variation: Variation) -> Variation:
        for size in filter(is_in_tile, sizes(base)):
            variation = (size.of(base) >= TILE and resized(variation, {size: TILE + 1})) or variation
        return variation

    return Edit("shape", f"sizes of {TILE + 1}", apply)


def argument(name: str, value: Any) -> Edit:
    return Edit("argument", f"{name} = {value}", lambda it: replace(it, args=it.args | {name: value}), name)


def _settings(settings: Settings) -> Edit:
    return Edit("settings", settings.flags() or "approximate math", partial(replace, settings=settings))


def other_float(base: Variation) -> Edit | None:
    """ttnn has other device kernels for float32 than for bfloat16."""
    return next((it for it in _dtypes(base) if it.subject in ("float32", "bfloat16")), None)


def _dtypes(base: Variation) -> Iterator[Edit]:
    floats = {at: it.dtype for at, it in operands(base).items() if it.dtype in FLOAT_DTYPES}
    own = next(iter(floats.values()), "")
    other = "float32" if own in ("bfloat16", "float16") else "bfloat16"
    wholes = {dtype: list(floats) for dtype in (other, "bfloat8_b", "float32", "int32") if floats}
    for dtype, changed in (retypings(base, other) if base.is_native else wholes).items():
        fields: dict[str, Any] = {"dtype": dtype}
        fields |= {} if floats and dtype in FLOAT_DTYPES else {"values": None, "observed": None}
        if any(operands(base)[at].dtype != dtype for at in changed):
            yield replace(
                Edit.of_tensors("dtype", dtype, dict.fromkeys(changed, fields), dtype), is_early=True
            )
    for operand in list(floats)[:_MAX_OPERANDS] if len(floats) > 1 else ():
        for dtype in (other, "bfloat8_b") if base.is_native else (other,):
            label = f"{operand} alone in {dtype}"
            yield Edit.of_tensors("dtype", label, {operand: {"dtype": dtype}}, "mixed dtypes")


def _layouts(base: Variation, layout: str) -> list[Edit]:
    edits = _each_operand(base, "layout", layout)
    return [*edits[:-1], *(replace(it, is_early=True) for it in edits[-1:])]


def _each_operand(base: Variation, field: str, value: str) -> list[Edit]:
    """For each tensor alone, and last for all."""
    tensors = [at for at, it in operands(base).items() if it.shape and getattr(it, field) != value]
    groups: dict[Operand | str, list[Operand]] = {it: [it] for it in tensors[:_MAX_OPERANDS]}
    groups |= {"every tensor": tensors} if len(tensors) > 1 else {}
    subject = "sharded" if "sharded" in value else value
    return [
        Edit.of_tensors(field, f"{name} in {value}", {operand: {field: value} for operand in group}, subject)
        for name, group in groups.items()
    ]


def paddings(variation: Variation) -> list[Edit]:
    """Poison for every tensor that leaves part of a tile empty."""

    def poisoned(poison: Any, variation: Variation) -> Variation | None:
        changes = {
            operand: {"padding": 1 if tensor.dtype.startswith(("bool", "uint")) else poison}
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
