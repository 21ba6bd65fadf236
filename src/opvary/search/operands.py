"""A call's tensors, by name."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import torch

from opvary.ops import Call, find_op
from opvary.runner.options import RunOptions
from opvary.runner.preparation import prepare
from opvary.search.arguments import other_arguments
from opvary.search.mutation import checked
from opvary.variation import TensorSpec, Values, Variation, from_number

_T = TypeVar("_T")
_MAX_WRITTEN_OUT = 40


class Operand(NamedTuple):
    argument: str
    place: int | None  # in a list of tensors

    def __str__(self) -> str:
        return self.argument if self.place is None else f"{self.argument}[{self.place}]"


def _of_type(args: Mapping[str, Any], wanted: type[_T]) -> dict[Operand, _T]:
    return {
        Operand(name, place): item
        for name, value in args.items()
        for place, item in (enumerate(value) if isinstance(value, list) else [(None, value)])
        if isinstance(item, wanted)
    }


def operands(variation: Variation) -> dict[Operand, TensorSpec]:
    return _of_type(variation.args, TensorSpec)


def tensors_of(call: Call) -> dict[Operand, torch.Tensor]:
    return _of_type(call.args, torch.Tensor)


def with_tensors(variation: Variation, changes: Mapping[Operand, Mapping[str, Any]]) -> Variation:
    """Unchecked, with these fields of these tensors replaced."""

    def changed(name: str, value: Any, place: int | None = None) -> Any:
        if isinstance(value, list):
            return [changed(name, item, at) for at, item in enumerate(value)]
        fields = changes.get(Operand(name, place))
        return replace(value, **fields) if fields and isinstance(value, TensorSpec) else value

    return replace(variation, args={name: changed(name, value) for name, value in variation.args.items()})


def pinned(variation: Variation, call: Call, index: Sequence[int]) -> Variation | None:
    """For an elementwise op, the call on only those values that gave the element at `index`."""
    if torch.Tag.pointwise not in getattr(find_op(variation.op), "tags", ()):
        return None
    changes = {}
    for operand, tensor in tensors_of(call).items():
        place = [min(at, size - 1) for at, size in zip(index[::-1], tensor.shape[::-1], strict=False)]
        values = Values("fill", (from_number(tensor[tuple(place[::-1])].item()),))
        changes[operand] = {"shape": (1,) * tensor.ndim, "stride": None, "values": values}
    before = variation.before and other_arguments(variation, variation.args | variation.before)
    return checked(replace(with_tensors(variation, changes), before=before))


def written_out(variation: Variation, options: RunOptions) -> Variation | None:
    """With its few random values as data, so that they are the same under any seed. None if it has none."""
    tensors = tensors_of(prepare(variation, options).call)
    changes = {
        operand: {"values": Values("data", tuple(tensors[operand].flatten().tolist()))}
        for operand, spec in operands(variation).items()
        if operand in tensors and not tensors[operand].is_meta and spec.numel <= _MAX_WRITTEN_OUT
        if not (spec.values and spec.values.kind in ("fill", "data"))
    }
    return checked(with_tensors(variation, changes)) if changes else None
