"""What went wrong in one trial, in terms that tell one fault from another."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from opvary.result.reason import WORDING
from opvary.search.operands import Operand

# Groups. Each of crash, hang and rejected is one too.
FORM, WRONG, INACCURATE = "wrong shape or dtype", WORDING["gross"], WORDING["inaccurate"]
KNOWN = tuple(WORDING[kind] for kind in ("nan_to_inf", "nan_lost", "flushed", "signed_zero"))
NAN_TO_INF, NAN_LOST, FLUSHED, SIGNED_ZERO = KNOWN  # Tensix's limits, which most ops show

# The values that a fault needs.
LARGE, SMALL, TINY, ZERO = "large inputs", "small inputs", "tiny inputs", "an input of zero"
OFFSET, CONSTANT, CHOSEN = "inputs with a common offset", "constant inputs", "chosen inputs"
INFINITE, UNDEFINED = "infinite inputs", "inputs outside the op's domain"
_ORDINARY = 4  # standard deviations


@dataclass(frozen=True)
class Symptom:
    group: str
    region: str | None = None  # None: ordinary values show it
    cause: str = ""  # what else tells it apart: an error's words, or the sign of the input
    blown: bool = field(default=False, compare=False)  # a number became inf or NaN
    stuck: frozenset[float] = field(default=frozenset(), compare=False)  # the one or two wrong numbers
    pin: dict[Operand, Any] | None = field(default=None, compare=False)  # the inputs of one wrong element
    size: float = field(default=0.0, compare=False)  # of the inputs from which on it shows
    share: float = field(default=1.0, compare=False)  # of the elements
    extent: str = field(default="", compare=False)  # a sentence on all the wrong elements
    extreme: bool = field(default=False, compare=False)  # it needs inputs that no model has

    @property
    def is_of_form(self) -> bool:
        """Ordinary values show it, and no error's words tell it from others."""
        return not (self.region or self.cause)

    @property
    def is_special(self) -> bool:
        return self.extreme or self.region in (INFINITE, UNDEFINED)

    @property
    def is_of_size(self) -> bool:
        """It needs inputs larger than ordinary ones."""
        return self.region in (LARGE, OFFSET, INFINITE) or (self.region is not None and self.size > _ORDINARY)

    @property
    def severity(self) -> tuple[bool, ...]:
        """Of two examples of one fault, the greater is reported."""
        return self.group == WRONG, not self.is_special, self.blown
