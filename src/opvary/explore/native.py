"""The changes of form that only a ttnn call has: shard specs, grids, output tensors and fused activations."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from opvary.explore.cases import Edit
from opvary.native import overload_for
from opvary.native.signatures import Overload, fields_of, is_operand
from opvary.ops import record_of
from opvary.ops.native import OUTPUT_NAMES
from opvary.ops.placement import MEMORY_NAMES, given_output
from opvary.search.operands import Operand, operands, with_tensors
from opvary.search.placement import Sharding, is_program, meta_outputs, output_of
from opvary.variation import FLOAT_DTYPES, Config, Variation, tensors_in

# Every chip has these cores. Three of them cut most tensors unevenly.
_SHARDINGS = (
    Sharding("BLOCK", 2, 2),
    Sharding("HEIGHT", 2),
    Sharding("WIDTH", 2),
    Sharding("BLOCK", 3, 2, "COL_MAJOR"),
    Sharding("HEIGHT", 3, corner=(1, 1)),
    Sharding("WIDTH", 1, 3, "COL_MAJOR"),
    Sharding("HEIGHT", 1),
)
_GRIDS = ((2, 2), (1, 1), (3, 1), (1, 3), (7, 7))
_RANGES = ([[1, 1, 2, 1]], [[0, 0, 0, 0]], [[0, 0, 1, 0], [3, 2, 3, 3]])
_ACTIVATIONS: tuple[tuple[str, list[float]], ...] = (
    ("RELU", []),
    ("SILU", []),
    ("GELU", [0.0]),
    ("LEAKY_RELU", [0.25]),
    ("TANH", []),
    ("RELU6", []),
    ("SIGMOID", []),
)
_INTEGERS = ("int32", "uint32", "uint16")
_WHOLE_KINDS = ("exact", "fill", "basic", "reduction")
_ACTIVATION_TYPES = {"UnaryWithParam", "EltwiseUnaryWithParam"}


def native_edits(base: Variation) -> dict[str, list[Edit]]:
    slots = overload_for(base.op, base.args, base.schema)
    is_free = not any(map(is_program, base.args.values()))  # a program fixes the shards and the grid
    return {
        "shards": list(_shards(base)) if is_free else [],
        "grid": list(_grids(base, slots)) if is_free else [],
        "output": list(_outputs(base, slots, is_free)),
        "activation": list(_activations(base, slots)),
    }


def retypings(base: Variation, first: str) -> dict[str, list[Operand]]:
    """For each of ttnn's dtypes, the tensors that take it. Indices keep theirs."""
    tensors = operands(base)
    floats = [at for at, it in tensors.items() if it.dtype in FLOAT_DTYPES]
    changed = floats or [at for at in tensors if is_operand(base.op, at.argument)]
    # ttnn takes integers for many functions that have no meaning for them.
    is_whole = _gives_integers(with_tensors(base, {at: {"dtype": "int32"} for at in changed}))
    return dict.fromkeys(
        (first, "bfloat8_b", "float32", *(_INTEGERS if is_whole else ()), "bfloat4_b"), changed
    )


def _gives_integers(variation: Variation) -> bool:
    made = meta_outputs(variation) if record_of(variation.op).kind in _WHOLE_KINDS else []
    return bool(made) and not any(it.is_floating_point() for it in made)


def _setting(kind: str, label: str, subject: str, name: str, value: Any, field: str | None = None) -> Edit:
    def apply(variation: Variation) -> Variation | None:
        if field and not isinstance(variation.args.get(name), Config):  # another edit has taken it away
            return None
        given = variation.args[name].changed(**{field: value}) if field else value
        return replace(variation, args=variation.args | {name: given})

    return Edit(kind, label, apply, subject)


def _places(base: Variation, slots: Overload) -> Iterator[tuple[str, str | None, Any]]:
    """Each argument and each field of a config that the call has, with its slot."""
    for name, slot in slots.items():
        yield name, None, slot
        if isinstance(config := base.args.get(name), Config):
            yield from ((name, field, inner) for field, inner in fields_of(config.type).items())


def _shards(base: Variation) -> Iterator[Edit]:
    def apply(sharding: Sharding, alike: bool, variation: Variation) -> Variation:
        tensors = operands(variation)
        first = next(iter(tensors))
        chosen = [at for at, it in tensors.items() if it.shape == tensors[first].shape] if alike else [first]
        return with_tensors(variation, {at: {"memory": sharding.memory_for(tensors[at])} for at in chosen})

    shapes = [it.shape for it in tensors_in(base.args)]
    for alike in (True, False)[: min(shapes.count(shapes[0]), 2) if shapes else 0]:
        whose = (
            "every tensor of its shape"
            if alike and shapes.count(shapes[0]) > 1
            else next(iter(operands(base)))
        )
        for it in _SHARDINGS:
            yield Edit("shards", f"{whose} in {it}", partial(apply, it, alike), "sharded")


def _grids(base: Variation, slots: Overload) -> Iterator[Edit]:
    for name, field, slot in _places(base, slots):
        shown = field or name
        if slot.takes("CoreGrid") or (slot.takes("CoreCoord") and shown.endswith("grid_size")):
            for x, y in _GRIDS:
                grid = Config("CoreGrid", x=x, y=y) if slot.takes("CoreGrid") else [x, y]
                yield _setting("grid", f"a {shown} of {x}x{y}", shown, name, grid, field)
        elif slot.takes("CoreRangeSet") and shown.startswith("sub_core"):
            yield from (_setting("grid", f"{shown} = {it}", shown, name, it, field) for it in _RANGES)


def _outputs(base: Variation, slots: Overload, may_shard: bool) -> Iterator[Edit]:
    def given(name: str, variation: Variation) -> Variation | None:
        first, made = next(tensors_in(variation.args), None), output_of(variation)
        if first is None or made is None:
            return None
        output = replace(made, memory=first.memory) if made.shape == first.shape else made
        rest = {key: it for key, it in variation.args.items() if key not in MEMORY_NAMES}
        return replace(variation, args=rest | {name: output})

    def placed(name: str, sharding: Sharding, variation: Variation) -> Variation | None:
        if (made := output_of(variation)) is None:
            return None
        return replace(variation, args=variation.args | {name: sharding.memory_for(made)})

    if given_output(base.args):
        return
    for name, slot in slots.items():
        if name in OUTPUT_NAMES and slot.takes("Tensor") and not slot.is_required:
            yield Edit("output", f"a given {name}", partial(given, name), f"a given {name}")
    for name in (it for it in MEMORY_NAMES if it in slots):
        yield _setting("output", "the output in l1", "the output in l1", name, "l1")
        for sharding in _SHARDINGS[:3] if may_shard else ():
            yield Edit(
                "output", f"the output in {sharding}", partial(placed, name, sharding), "a sharded output"
            )


def _activations(base: Variation, slots: Overload) -> Iterator[Edit]:
    places = [
        (name, field, kind.name == "list")
        for name, field, slot in _places(base, slots)
        for kind in slot.types
        if _ACTIVATION_TYPES.intersection(it.name for it in (kind, *kind.items))
    ]
    for function, params in _ACTIVATIONS:
        activation = Config("UnaryWithParam", op_type=function, params=params)
        for name, field, is_list in places:
            label, value = f"{function} in {field or name}", [activation] if is_list else activation
            yield _setting("activation", label, field or name, name, value, field)
