"""What it means for two cases to fail in the same way. Nothing here imports torch."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from opvary.result import Result
from opvary.result.cause import Cause
from opvary.result.messages import MESSAGES

GAIN, OFFSET, SATURATION = "gain", "offset", "saturation"
EDGE, ONE_TILE, ONE_CHANNEL = "edge tiles", "one tile", "one channel"
TRANSPOSED, SHIFTED, REARRANGED = "transposed", "shifted", "rearranged"
STALE, ZERO, CONSTANT = "stale output", "zero output", "constant output"
NAN_TO_INF, NAN_LOST, INF_LOST = "NaN turned to inf", "NaN turned to a number", "inf lost"
FALSE_INF, FALSE_NAN = "unexpected inf", "unexpected NaN"
UNNAMED, INACCURATE = "wrong values", "inaccurate values"
# Tensix's limits, which most ops show, by the kind of fault.
LIMITS = {kind: MESSAGES[kind] for kind in ("nan_lost", "flushed", "signed_zero")} | {
    "nan_to_inf": NAN_TO_INF
}
SPECIAL = (NAN_TO_INF, NAN_LOST, INF_LOST, FALSE_INF, FALSE_NAN)
# What a call did beside its output's values, by the kind of reason.
EFFECTS = {
    "argument_freed": "freed input",
    "argument_changed": "overwritten input",
    "argument_not_updated": "argument not updated",
    "argument_misupdated": "argument updated wrongly",
    "aliased": "shared buffer",
    "narrow_dtype": "narrow output",
    "placement": "misplaced output",
}
# The inputs that a fault needs.
LARGE, SMALL, TINY, ZERO_INPUT = "large inputs", "small inputs", "tiny inputs", "an input of zero"
POSITIVE, NEGATIVE, CHOSEN = "positive inputs", "negative inputs", "chosen inputs"
SHARED_OFFSET, ALL_ALIKE = "inputs with a common offset", "constant inputs"
INFINITE, UNDEFINED = "infinite inputs", "inputs outside the op's domain"


@dataclass(frozen=True)
class Pattern:
    name: str
    detail: str = field(default="", compare=False)  # a sentence about this one case
    amount: float | None = None  # the gain, the offset or the limit
    margin: float = 0.0  # how far off `amount` may be
    is_shown: bool = field(default=True, compare=False)  # false where it may fit by chance

    def matches(self, other: Pattern) -> bool:
        if self.name != other.name or self.amount is None or other.amount is None:
            return self.name == other.name
        return abs(self.amount - other.amount) <= self.margin + other.margin

    def __str__(self) -> str:
        if self.amount is None:
            return self.name
        digits = 6 if self.name == GAIN and f"{self.amount:.3g}" == "1" else 3
        return f"{self.name} {self.amount:.{digits}g}"


@dataclass(frozen=True)
class Signature:
    """One failure's identity. It names no op, since one fault may strike several."""

    outcome: str
    cause: Cause | None = None  # where there are no values to compare
    pattern: Pattern | None = None  # where there are
    inputs: str | None = None  # the kind that it needs, where a search has found that ordinary ones pass

    @property
    def name(self) -> str:
        return self.pattern.name if self.pattern else self.outcome

    def __str__(self) -> str:
        return str(self.pattern or self.cause or "") or self.outcome


def subject_of(op: str) -> str:
    """The same for an op's overloads and its in-place spelling, which one kernel mostly serves."""
    name = op if op.startswith("ttnn.") else op.rpartition(".")[0]
    return name if name.endswith("__") else name.removesuffix("_")


def effects_of(result: Result) -> list[Pattern]:
    found = (Pattern(EFFECTS[it.kind], str(it).rstrip(": ")) for it in result.reasons if it.kind in EFFECTS)
    return list(dict.fromkeys(found))


def ranked(fits: Iterable[tuple[Pattern, bool]], otherwise: Pattern) -> list[Pattern]:
    """Those that are shown, or else `otherwise`; then those that may fit by chance."""
    marked = [replace(pattern, is_shown=is_shown) for pattern, is_shown in fits]
    return ([it for it in marked if it.is_shown] or [otherwise]) + [it for it in marked if not it.is_shown]
