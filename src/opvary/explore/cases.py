"""A case to try: a base variation and the edits made to it, so that each can be taken back."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from opvary.ops.cost import cost
from opvary.search.mutation import checked
from opvary.variation import TensorSpec, Variation

# In the order in which they are applied.
KINDS = ("shape", "argument", "dtype", "layout", "memory", "settings", "values", "padding", "before")
_MAX_WORK = 150_000_000  # beyond that of an empty case: about three seconds on the simulator


class Operand(NamedTuple):
    argument: str
    place: int | None  # in a list of tensors

    def __str__(self) -> str:
        return self.argument if self.place is None else f"{self.argument}[{self.place}]"


def operands(variation: Variation) -> dict[Operand, TensorSpec]:
    def each() -> Iterator[tuple[Operand, Any]]:
        for name, value in variation.args.items():
            for place, item in enumerate(value) if isinstance(value, list) else [(None, value)]:
                yield Operand(name, place), item

    return {operand: item for operand, item in each() if isinstance(item, TensorSpec)}


def with_tensors(variation: Variation, changes: Mapping[Operand, Mapping[str, Any]]) -> Variation:
    """Unchecked, with these fields of these tensors replaced."""

    def changed(name: str, value: Any, place: int | None = None) -> Any:
        if isinstance(value, list):
            return [changed(name, item, at) for at, item in enumerate(value)]
        fields = changes.get(Operand(name, place))
        return replace(value, **fields) if fields and isinstance(value, TensorSpec) else value

    return replace(variation, args={name: changed(name, value) for name, value in variation.args.items()})


def is_affordable(variation: Variation) -> bool:
    return cost(variation) - cost(Variation(variation.op, {})) <= _MAX_WORK


@dataclass(frozen=True)
class Edit:
    kind: str
    label: str  # completes "It needs ..."
    apply: Callable[[Variation], Variation | None] = field(compare=False, repr=False)
    subject: str = ""  # what tells it from other causes of its kind, such as the argument's name

    @classmethod
    def of_tensors(
        cls, kind: str, label: str, changes: Mapping[Operand, Mapping[str, Any]], subject: str = ""
    ) -> Edit:
        return cls(kind, label, lambda variation: with_tensors(variation, changes), subject)


@dataclass(frozen=True)
class Case:
    base: Variation
    edits: tuple[Edit, ...] = ()

    def plus(self, *edits: Edit) -> Case:
        return Case(self.base, tuple(sorted((*self.edits, *edits), key=lambda edit: KINDS.index(edit.kind))))

    def minus(self, dropped: Edit) -> Case:
        return Case(self.base, tuple(edit for edit in self.edits if edit is not dropped))

    def only(self, *kinds: str) -> Case:
        return Case(self.base, tuple(edit for edit in self.edits if edit.kind in kinds))

    def without(self, *kinds: str) -> Case:
        return self.only(*(kind for kind in KINDS if kind not in kinds))

    def has(self, *kinds: str) -> bool:
        return any(edit.kind in kinds for edit in self.edits)

    def variation(self) -> Variation | None:
        """None if torch refuses it, or it is too much work."""
        variation: Variation | None = self.base
        for edit in self.edits:
            variation = variation and edit.apply(variation)
        return checked(variation) if variation and is_affordable(variation) else None
