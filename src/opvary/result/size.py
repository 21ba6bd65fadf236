"""How large a failure is, and whether another is of that size."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from opvary.result.record import Result

Span = tuple[float, float]
LARGE_MOVE = 1.5  # times; other inputs move the error of a small tensor by less
_ROUNDING = 1e-5  # a file records six digits


@dataclass(frozen=True)
class Size:
    """The ranges of the deciding probe's figures. None is a figure that was not recorded."""

    gain: Span | None = None
    rel_l2: Span | None = None

    @classmethod
    def of(cls, results: Sequence[Result]) -> Size:
        seen = [result.deciding for result in results]
        return cls(_span(it.gain for it in seen), _span(it.rel_l2 for it in seen))

    def __str__(self) -> str:
        spans = {"gain": self.gain, "relative L2 error": self.rel_l2}
        return ", ".join(
            f"{name} {' to '.join(dict.fromkeys(f'{end:.4g}' for end in span))}"
            for name, span in spans.items()
            if span
        )

    def is_exceeded_by(self, result: Result) -> bool:
        error = result.deciding.rel_l2
        return self.rel_l2 is not None and error is not None and error > self.rel_l2[1] * LARGE_MOVE

    def holds(self, result: Result) -> bool:
        gain, error = result.deciding.gain, result.deciding.rel_l2
        if self.rel_l2 and (
            error is None or error < self.rel_l2[0] / LARGE_MOVE or self.is_exceeded_by(result)
        ):
            return False
        if self.gain is None:
            return True
        low, high = self.gain
        slack = (LARGE_MOVE - 1) * max(abs(low - 1), abs(high - 1), self.rel_l2[1] if self.rel_l2 else 0)
        slack += _ROUNDING
        return gain is not None and low - slack <= gain <= high + slack


def _span(figures: Iterable[float | None]) -> Span | None:
    defined = [figure for figure in figures if figure is not None]
    return (min(defined), max(defined)) if defined else None
