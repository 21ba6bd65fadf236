"""What it means for two cases to fail in the same way. Nothing here imports torch."""

from __future__ import annotations

from dataclasses import dataclass, field

GAIN, OFFSET, SATURATION = "gain", "offset", "saturation"
EDGE, ONE_TILE, ONE_CHANNEL = "edge tiles", "one tile", "one channel"
TRANSPOSED, SHIFTED, REARRANGED = "transposed", "shifted", "rearranged"
STALE, ZERO, CONSTANT = "stale output", "zero output", "constant output"
NAN_TO_INF, NAN_LOST, INF_LOST = "NaN turned to inf", "NaN turned to a number", "inf lost"
FALSE_INF, FALSE_NAN = "unexpected inf", "unexpected NaN"
UNNAMED = "wrong values"


@dataclass(frozen=True)
class Pattern:
    name: str
    detail: str = field(default="", compare=False)  # a sentence about this one case
    amount: float | None = None  # the gain, the offset or the limit
    margin: float = 0.0  # how far off `amount` may be

    def matches(self, other: Pattern) -> bool:
        if self.name != other.name or self.amount is None or other.amount is None:
            return self.name == other.name
        return abs(self.amount - other.amount) <= self.margin + other.margin

    def __str__(self) -> str:
        return self.name if self.amount is None else f"{self.name} {self.amount:.3g}"
