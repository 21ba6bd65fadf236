"""Resizing and simplifying a variation of any op. Whatever comes out is a call that torch accepts."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, combinations, islice
from typing import Any

from opvary.inputs import build_meta
from opvary.inputs.acceptance import Acceptance
from opvary.ops import canonical, record_of, schema_of
from opvary.ops.constraints import is_consistent
from opvary.search.arguments import alternatives
from opvary.search.placement import is_placeable, is_rigid, refitted
from opvary.search.slots import Slot, reshaped, slots_of, with_sizes
from opvary.variation import Invalid, Settings, TensorSpec, Variation, tensors_in

_MAX_TIE_TRIES = 64
_PLAIN_ARGUMENTS = {"stride": 1, "dilation": 1, "padding": 0, "output_padding": 0}
_DIM_ARGUMENTS = ("dim", "dims", "dim0", "dim1")
_FREE_BULK = 2**16  # a neighbour may be this large, or four times the case that it comes from
_OTHER_FLOAT = {"bfloat16": "float32", "float32": "bfloat16", "bfloat8_b": "bfloat16", "float16": "float32"}
_refusal = Acceptance()


@dataclass(frozen=True)
class Size:
    """Places that hold one number and must change together, such as a product's inner size.

    It stays valid for any variation that `resized` makes from the one that it was found in.
    """

    slots: tuple[Slot, ...]

    def of(self, variation: Variation) -> int:
        return slots_of(variation)[self.slots[0]]

    def __str__(self) -> str:
        return str(self.slots[0])


def sizes(variation: Variation) -> list[Size]:
    """The sizes that can change by themselves, found by asking torch which places are tied."""
    values, found = {} if is_rigid(variation) else slots_of(variation), []
    taken: set[Slot] = set()
    for slot, value in values.items():
        if slot in taken or (variation.is_native and _follows(variation, slot, value)):
            continue
        twins = [other for other in values if other != slot and values[other] == value]
        for tied in _ties(variation, slot, twins, value):
            if _fits(refitted(variation, with_sizes(variation, dict.fromkeys((slot, *tied), 2 * value)))):
                found.append(Size((slot, *tied)))
                taken |= {slot, *tied}
                break
    return found


def _follows(variation: Variation, slot: Slot, value: int) -> bool:
    """It is worked out from the others, as an output tensor's is."""
    return slots_of(refitted(variation, with_sizes(variation, {slot: 2 * value}))).get(slot) == value


def _ties(variation: Variation, slot: Slot, twins: list[Slot], value: int) -> Iterator[tuple[Slot, ...]]:
    """The sets of twins that may have to change with a slot, likeliest first."""
    if value == 1:  # changing one alone would turn the call into a broadcast
        yield tuple(twin for twin in twins if (twin.dim, twin.rank) == (slot.dim, slot.rank))
    elif record_of(variation.op).trusts_sizes:
        yield tuple(twins)
        return
    subsets = chain.from_iterable(combinations(twins, count) for count in range(len(twins) + 1))
    yield from islice(subsets, _MAX_TIE_TRIES if value > 1 else 1 + len(twins))
    yield tuple(twin for twin in twins if twin.dim == slot.dim)
    yield tuple(twins)


def resized(variation: Variation, changes: dict[Size, int]) -> Variation | None:
    """With these sizes, and whatever follows from them, such as a view's shape. None if torch refuses."""
    wanted = {slot: value for size, value in changes.items() for slot in size.slots}
    return checked(refitted(variation, with_sizes(variation, wanted)))


def with_args(variation: Variation, **args: Any) -> Variation | None:
    """With these arguments in place of its own. None if torch refuses."""
    return checked(replace(variation, args=variation.args | args))


def checked(variation: Variation) -> Variation | None:
    """As a new case: canonical, and credited to no model. None if torch refuses it, or it is empty."""
    try:
        fresh = canonical(
            replace(
                variation, calls=1, modules={}, baseline={}, notes=(), models={}, point=None, decode_calls=0
            )
        )
    except Invalid:
        return None
    calls = [fresh]
    if fresh.before:
        calls.append(replace(fresh, args=fresh.args | fresh.before, before=None))
    return fresh if all(_fits(call) and _refusal(call) is None for call in calls) else None


def _fits(variation: Variation) -> bool:
    if not is_consistent(variation) or not is_placeable(variation):
        return False
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            outputs = build_meta(variation).outputs()
    except Exception as error:  # with no meta form, only the call with values can tell
        return isinstance(error, NotImplementedError) or "meta" in str(error).lower()
    return any(output is not None and output.numel() for output in outputs)


def neighbours(variation: Variation) -> Iterator[Variation | None]:
    """Cases that differ from this one in one respect; None for each that torch refuses."""
    own = bulk(variation)
    for size in sizes(variation):
        value = size.of(variation)
        whole = -(-value // 32) * 32
        for other in dict.fromkeys(
            (whole, whole + 1, whole + 16, whole + 32, value // 2, 2 * value, 1, 32, 50)
        ):
            if 0 < other != value and own * other <= max(_FREE_BULK, 4 * own) * value:
                yield resized(variation, {size: other})
    yield from (simple for _, simple in simpler(variation))
    yield with_args(
        variation, **_each(variation.args, lambda it: replace(it, dtype=_OTHER_FLOAT.get(it.dtype, it.dtype)))
    )
    for name, values in alternatives(variation).items():
        yield from (with_args(variation, **{name: value}) for value in values[:2])


def simpler(variation: Variation) -> Iterator[tuple[str, Variation]]:
    """Variations that each lack one feature of this one, with the name of that feature."""
    seen = {variation.id}
    for feature, candidate in _simplifications(variation):
        if (valid := checked(candidate)) and valid.id not in seen:
            seen.add(valid.id)
            yield feature, valid


def _simplifications(variation: Variation) -> Iterator[tuple[str, Variation]]:
    def having(name: str, value: Any) -> Variation:
        return replace(variation, args=variation.args | {name: value})

    if variation.before is not None:
        yield "an earlier call", replace(variation, before=None)
    if variation.settings:
        yield "its compute settings", replace(variation, settings=Settings())
    parameters = schema_of(variation.op, variation.schema).parameters
    for name, value in variation.args.items():
        for field in ("padding", "memory", "layout", "stride", "values"):
            if any(getattr(tensor, field) is not None for tensor in tensors_in(value)):
                yield f"the {field} of {name}", having(name, _each(value, partial(replace, **{field: None})))
        if parameters[name].has_default or parameters[name].optional:
            yield f"the argument {name}", having(name, parameters[name].default)
        if name in _PLAIN_ARGUMENTS and isinstance(value, list) and not record_of(variation.op).reads_storage:
            yield f"the {name} {value}", having(name, [_PLAIN_ARGUMENTS[name]] * len(value))
        if isinstance(value, list) and len(value) > 2 and any(tensors_in(value)):
            yield f"more than two {name}", having(name, value[:2])
            yield f"the first of the {name}", having(name, value[1:])
    rank = max((len(tensor.shape) for tensor in tensors_in(variation.args)), default=0)
    if rank > 2:
        yield f"rank {rank}", _without_leading_one(variation, rank)


def _each(value: Any, change: Callable[[TensorSpec], TensorSpec]) -> Any:
    if isinstance(value, dict):
        return {name: _each(item, change) for name, item in value.items()}
    if isinstance(value, list):
        return [_each(item, change) for item in value]
    return change(value) if isinstance(value, TensorSpec) else value


def _without_leading_one(variation: Variation, rank: int) -> Variation:
    def squeezed(tensor: TensorSpec) -> TensorSpec:
        if len(tensor.shape) < rank or tensor.shape[0] != 1:
            return tensor
        return reshaped(replace(tensor, stride=None), tensor.shape[1:])

    def lowered(dim: Any) -> Any:
        if isinstance(dim, list):
            return [lowered(item) for item in dim if item != 0]
        return dim - 1 if isinstance(dim, int) and dim > 0 else dim

    def convert(args: dict[str, Any]) -> dict[str, Any]:
        return {
            name: lowered(it) if name in _DIM_ARGUMENTS else _each(it, squeezed) for name, it in args.items()
        }

    if all(squeezed(tensor) is tensor for tensor in tensors_in(variation.args)):
        return variation
    return replace(
        variation, args=convert(variation.args), before=variation.before and convert(variation.before)
    )


def bulk(variation: Variation) -> int:
    """How large a case is: the elements of its tensors, and of the shapes that it asks for."""
    products: dict[tuple[str, int | None], list[int]] = {}
    for slot, value in slots_of(variation).items():
        products.setdefault((slot.argument, slot.position), []).append(value)
    return sum(map(math.prod, products.values()))
