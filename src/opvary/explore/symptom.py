"""One fault as one trial shows it: its signature, and what makes this a good or a poor example of it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from opvary.search import signature as names
from opvary.search.operands import Operand
from opvary.search.signature import Signature

_ORDINARY = 4  # standard deviations


@dataclass(frozen=True, eq=False)
class Symptom:
    signature: Signature
    blown: bool = False  # a number became inf or NaN
    stuck: frozenset[float] = frozenset()  # the one or two wrong numbers
    pin: dict[Operand, Any] | None = None  # the inputs of one wrong element
    size: float = 0.0  # of the inputs from which on it shows
    share: float = 1.0  # of the elements
    extent: str = ""  # a sentence on all the wrong elements
    extreme: bool = False  # it needs inputs that no model has

    @property
    def name(self) -> str:
        return self.signature.name

    @property
    def inputs(self) -> str | None:
        return self.signature.inputs

    group, region = name, inputs  # their released names

    @property
    def is_known(self) -> bool:
        """One of Tensix's limits, which most ops show."""
        return self.name in names.LIMITS.values()

    @property
    def is_gross(self) -> bool:
        return not self.is_known and self.name != names.INACCURATE

    @property
    def is_of_form(self) -> bool:
        """Ordinary values show it, and no error's words tell it from others."""
        return self.inputs is None and self.signature.outcome == "wrong"

    @property
    def is_special(self) -> bool:
        return self.extreme or self.inputs in (names.INFINITE, names.UNDEFINED)

    @property
    def is_of_size(self) -> bool:
        """It needs inputs larger than ordinary ones."""
        large = (names.LARGE, names.POSITIVE, names.NEGATIVE, names.SHARED_OFFSET, names.INFINITE)
        return self.inputs in large or (self.inputs is not None and self.size > _ORDINARY)

    @property
    def severity(self) -> tuple[bool, ...]:
        """Of two examples of one fault, the greater is reported."""
        return self.is_gross, not self.is_special, self.blown
