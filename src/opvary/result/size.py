"""How large a failure is. A signature leaves this out, so `diff` and known failures compare it separately."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Annotated

import msgspec

from opvary.result.record import Result

# One number, or the two ends of a range.
Span = Annotated[
    tuple[Annotated[float, msgspec.Meta(ge=-1e308, le=1e308)], ...], msgspec.Meta(min_length=1, max_length=2)
]
_LARGE_FACTOR = 1.5  # other inputs change the error of a small tensor by less
_ROUNDING = 1e-5  # a file records six digits


class Size(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The ranges of the deciding probe's metrics. None is a metric that was not recorded."""

    gain: Span | None = None
    rel_l2: Span | None = None

    @classmethod
    def of(cls, results: Sequence[Result]) -> Size:
        deciding = [result.deciding for result in results]
        return cls(_span(result.gain for result in deciding), _span(result.rel_l2 for result in deciding))

    def __str__(self) -> str:
        spans = {"gain": self.gain, "relative L2 error": self.rel_l2}
        return ", ".join(
            f"{name} {' to '.join(dict.fromkeys(f'{end:.4g}' for end in sorted(span)))}"
            for name, span in spans.items()
            if span
        )

    def is_exceeded_by(self, result: Result) -> bool:
        """Return whether the result's relative L2 error is much larger."""
        error = result.deciding.rel_l2
        return self.rel_l2 is not None and error is not None and error > max(self.rel_l2) * _LARGE_FACTOR

    def matches(self, result: Result) -> bool:
        """Return whether the result's gain and error are near these ranges."""
        gain, error = result.deciding.gain, result.deciding.rel_l2
        if self.rel_l2 and (error is None or error < min(self.rel_l2) / _LARGE_FACTOR):
            return False
        if self.is_exceeded_by(result):
            return False
        if self.gain is None:
            return True
        low, high = min(self.gain), max(self.gain)
        largest_error = max(abs(low - 1), abs(high - 1), *(self.rel_l2 or ()))
        slack = (_LARGE_FACTOR - 1) * largest_error + _ROUNDING
        return gain is not None and low - slack <= gain <= high + slack


def _span(values: Iterable[float | None]) -> Span | None:
    defined = [value for value in values if value is not None]
    return (min(defined), max(defined)) if defined else None
