"""Addresses for the tensors and the sizes in a variation's arguments. Importing this does not load torch."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

from opvary.data.tensor import FLOAT_DTYPES, TensorSpec, reshaped
from opvary.data.variation import Variation

_T = TypeVar("_T")

SHAPE_ARGUMENTS = (
    "size",
    "shape",
    "output_size",
    "input_size",
    "input_sizes",
    "normalized_shape",
    "bias_sizes",
)
_COUNT_ARGUMENTS = ("groups", "num_weights", "n", "m")
_INDEX_ARGUMENTS = ("index", "indices", "target", "offsets", "offset2bag")


class Operand(NamedTuple):
    """The address of one tensor."""

    argument: str
    position: int | None  # in a list of tensors

    def __str__(self) -> str:
        return self.argument if self.position is None else f"{self.argument}[{self.position}]"


class Slot(NamedTuple):
    """The address of one size: a dimension of a tensor, an item of a shape argument, or a count."""

    argument: str
    position: int | None  # of the tensor, in a list of tensors
    dim: int  # counted from the end: -1 is the last
    rank: int  # of the tensor or the shape argument; 0 for a count

    def __str__(self) -> str:
        owner = Operand(self.argument, self.position)
        if not self.rank:
            return str(owner)
        return f"the last dimension of {owner}" if self.dim == -1 else f"dimension {self.dim} of {owner}"


def operands_of_type(args: Mapping[str, Any], wanted: type[_T]) -> dict[Operand, _T]:
    """Return the arguments and list items that have the type `wanted`."""
    return {
        Operand(name, position): item
        for name, value in args.items()
        for position, item in (enumerate(value) if isinstance(value, list) else [(None, value)])
        if isinstance(item, wanted)
    }


def operands(variation: Variation) -> dict[Operand, TensorSpec]:
    """Return the variation's tensors."""
    return operands_of_type(variation.args, TensorSpec)


def with_tensors(variation: Variation, changes: Mapping[Operand, Mapping[str, Any]]) -> Variation:
    """Replace the given fields of the given tensors. The result is not validated."""

    def convert(name: str, value: Any, position: int | None = None) -> Any:
        if isinstance(value, list):
            return [convert(name, item, index) for index, item in enumerate(value)]
        fields = changes.get(Operand(name, position))
        return replace(value, **fields) if fields and isinstance(value, TensorSpec) else value

    return replace(variation, args={name: convert(name, value) for name, value in variation.args.items()})


def slots_of(variation: Variation) -> dict[Slot, int]:
    """Return every positive size, those of the tensors first."""
    from opvary.ops import record_of

    args = variation.args
    shapes: dict[Operand, Any] = {operand: tensor.shape for operand, tensor in operands(variation).items()}
    shapes |= {
        Operand(name, None): args[name] for name in SHAPE_ARGUMENTS if isinstance(args.get(name), list)
    }
    slots = {
        Slot(*operand, dim - len(shape), len(shape)): size
        for operand, shape in shapes.items()
        for dim, size in enumerate(shape)
    }
    counts = (*_COUNT_ARGUMENTS, *record_of(variation.op).counts)
    slots |= {Slot(name, None, 0, 0): args[name] for name in counts if name in args}
    return {slot: size for slot, size in slots.items() if type(size) is int and size > 0}


def element_count(variation: Variation) -> int:
    """Return how large a case is: the elements of its tensors, and of the shapes that it asks for."""
    shapes = defaultdict(list)
    for slot, size in slots_of(variation).items():
        shapes[slot.argument, slot.position].append(size)
    return sum(map(math.prod, shapes.values()))


def with_sizes(variation: Variation, wanted: dict[Slot, int]) -> Variation:
    """Replace the given sizes. The result is not validated.

    The earlier calls change too, so that they still fill the program cache for this one. A size in which one
    differs from the call, as under another broadcast, follows the changed sizes that it was equal to.
    """
    own = slots_of(variation)
    followed = {(slot.dim, own[slot]): size for slot, size in wanted.items() if slot in own}

    def new_size(slot: Slot, size: Any) -> Any:
        if slot in own and own[slot] == size:
            return wanted.get(slot, size)
        return followed.get((slot.dim, size), size) if slot.rank and type(size) is int and size > 1 else size

    def new_shape(name: str, position: int | None, shape: Any) -> list[int]:
        rank = len(shape)
        return [new_size(Slot(name, position, dim - rank, rank), size) for dim, size in enumerate(shape)]

    def convert(name: str, value: Any, position: int | None = None) -> Any:
        if isinstance(value, TensorSpec):
            if name in _INDEX_ARGUMENTS and value.dtype not in FLOAT_DTYPES:
                value = replace(value, values=None)  # its range may no longer exist; the default always does
            return reshaped(value, tuple(new_shape(name, position, value.shape)))
        if isinstance(value, list) and name in SHAPE_ARGUMENTS:
            return new_shape(name, None, value)
        if isinstance(value, list):
            return [convert(name, item, index) for index, item in enumerate(value)]
        return new_size(Slot(name, None, 0, 0), value) if position is None else value

    return variation.map_arguments(lambda args: {name: convert(name, value) for name, value in args.items()})
