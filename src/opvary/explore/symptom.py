"""What went wrong in one trial, in terms that tell one fault from another."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from opvary.explore.cases import Operand

# Groups. Each of crash, hang and rejected is one too.
FORM, WRONG, INACCURATE = "wrong shape or dtype", "wrong values", "inaccurate values"
NAN_TO_INF = "NaN becomes inf"
NAN_LOST = "a NaN input is read as a number"
FLUSHED = "subnormal numbers are flushed to zero"
SIGNED_ZERO = "the sign of zero is lost"
KNOWN = (NAN_TO_INF, NAN_LOST, FLUSHED, SIGNED_ZERO)  # Tensix's limits, which most ops show

# The values that a fault needs.
LARGE, SMALL, TINY, ZERO = "large inputs", "small inputs", "tiny inputs", "an input of zero"
OFFSET, CONSTANT, CHOSEN = "inputs with a common offset", "constant inputs", "chosen inputs"
INFINITE, UNDEFINED = "infinite inputs", "inputs outside the op's domain"


@dataclass(frozen=True)
class Symptom:
    group: str
    region: str | None = None  # None: ordinary values show it
    cause: str = ""  # what else tells it apart: an error's words, or the sign of the input
    blown: bool = field(default=False, compare=False)  # a number became inf or NaN
    stuck: float | None = field(default=None, compare=False)  # what every wrong element holds
    pin: dict[Operand, Any] | None = field(default=None, compare=False)  # the inputs of one wrong element
    size: float = field(default=0.0, compare=False)  # of the largest of those inputs
    share: float = field(default=1.0, compare=False)  # of the elements
    extent: str = field(default="", compare=False)  # a sentence on all the wrong elements
    extreme: bool = field(default=False, compare=False)  # it needs inputs that no model has

    @property
    def severity(self) -> tuple[bool, ...]:
        """Of two examples of one fault, the greater is reported."""
        return self.group == WRONG, not self.extreme and self.region != INFINITE, self.blown
