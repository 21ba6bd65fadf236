"""The places in a variation that hold a size. Importing this loads no torch."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

from opvary.variation import FLOAT_DTYPES, TensorSpec, Variation
from opvary.variation.tensor import reshaped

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


class Slot(NamedTuple):
    argument: str
    place: int | None  # of the tensor, in a list of tensors
    dim: int  # counted from the end: -1 is the last
    rank: int  # of the tensor or the list of sizes; 0 for a plain number

    def __str__(self) -> str:
        owner = self.argument if self.place is None else f"{self.argument}[{self.place}]"
        if not self.rank:
            return owner
        return f"the last dimension of {owner}" if self.dim == -1 else f"dimension {self.dim} of {owner}"


def slots_of(variation: Variation) -> dict[Slot, int]:
    """Every positive size, tensors' first."""
    from opvary.ops import record_of

    shapes: dict[tuple[str, int | None], Any] = {}
    for name, value in variation.args.items():
        for place, item in enumerate(value) if isinstance(value, list) else [(None, value)]:
            if isinstance(item, TensorSpec):
                shapes[name, place] = item.shape
    shapes |= {
        (name, None): it for name in SHAPE_ARGUMENTS if isinstance(it := variation.args.get(name), list)
    }
    slots = {
        Slot(name, place, dim - len(shape), len(shape)): size
        for (name, place), shape in shapes.items()
        for dim, size in enumerate(shape)
    }
    counts = (*_COUNT_ARGUMENTS, *record_of(variation.op).counts)
    slots |= {Slot(name, None, 0, 0): variation.args[name] for name in counts if name in variation.args}
    return {slot: size for slot, size in slots.items() if type(size) is int and size > 0}


def with_sizes(variation: Variation, wanted: dict[Slot, int]) -> Variation:
    """Unchecked. The earlier call's tensors follow, so that it still fills the program cache."""

    def changed(name: str, place: int | None, sizes: Any) -> list[int]:
        rank = len(sizes)
        return [wanted.get(Slot(name, place, dim - rank, rank), size) for dim, size in enumerate(sizes)]

    def convert(name: str, value: Any, place: int | None = None) -> Any:
        if isinstance(value, TensorSpec):
            if name in _INDEX_ARGUMENTS and value.dtype not in FLOAT_DTYPES:
                value = replace(value, values=None)  # its range may no longer exist; the default always does
            return reshaped(value, tuple(changed(name, place, value.shape)))
        if isinstance(value, list) and name in SHAPE_ARGUMENTS:
            return changed(name, None, value)
        if isinstance(value, list):
            return [convert(name, item, index) for index, item in enumerate(value)]
        return wanted.get(Slot(name, None, 0, 0), value) if place is None else value

    def converted(args: dict[str, Any]) -> dict[str, Any]:
        return {name: convert(name, value) for name, value in args.items()}

    before = variation.before and converted(variation.before)
    return replace(variation, args=converted(variation.args), before=before)
