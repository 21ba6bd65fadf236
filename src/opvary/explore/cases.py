"""A case to try: a base variation and the edits made to it, so that each can be taken back."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from opvary.ops.cost import cost
from opvary.search.mutation import checked
from opvary.search.operands import Operand, with_tensors
from opvary.search.placement import refitted
from opvary.variation import Variation

# In the order in which they are applied.
NATIVE_KINDS = ("shards", "grid", "activation", "output")
KINDS: tuple[str, ...] = ("shape", "argument", "dtype", "layout", "memory", *NATIVE_KINDS)
KINDS += ("settings", "values", "padding", "before")
_MAX_WORK = 150_000_000  # beyond that of an empty case: about three seconds on the simulator


@dataclass(frozen=True)
class Edit:
    kind: str
    label: str  # completes "It needs ..."
    apply: Callable[[Variation], Variation | None] = field(compare=False, repr=False)
    subject: str = ""  # what tells it from other causes of its kind, such as the argument's name
    is_early: bool = False  # it is tried before all others, as each dtype and layout is

    @classmethod
    def of_tensors(
        cls, kind: str, label: str, changes: Mapping[Operand, Mapping[str, Any]], subject: str = ""
    ) -> Edit:
        return cls(kind, label, lambda variation: with_tensors(variation, changes), subject)


@dataclass(frozen=True)
class Case:
    base: Variation
    edits: tuple[Edit, ...] = ()
    elementwise: bool = False

    def plus(self, *edits: Edit) -> Case:
        return replace(
            self, edits=tuple(sorted((*self.edits, *edits), key=lambda edit: KINDS.index(edit.kind)))
        )

    def minus(self, dropped: Edit) -> Case:
        return replace(self, edits=tuple(edit for edit in self.edits if edit is not dropped))

    def only(self, *kinds: str) -> Case:
        return replace(self, edits=tuple(edit for edit in self.edits if edit.kind in kinds))

    def without(self, *kinds: str) -> Case:
        return self.only(*(kind for kind in KINDS if kind not in kinds))

    def has(self, *kinds: str) -> bool:
        return any(edit.kind in kinds for edit in self.edits)

    def variation(self) -> Variation | None:
        """None if torch refuses it, or it is too much work."""
        variation = self.base
        for edit in self.edits:
            if (edited := edit.apply(variation)) is None:
                return None
            variation = refitted(variation, edited) if variation.is_native else edited
        is_affordable = cost(variation) - cost(Variation(variation.op, {})) <= _MAX_WORK
        return checked(variation) if is_affordable else None
