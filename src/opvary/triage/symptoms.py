"""What is known about one failed case, and what its stored figures suggest. Nothing here imports torch."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

from opvary.result import Result
from opvary.search import signature as names
from opvary.search.signature import Pattern
from opvary.variation import to_number
from opvary.variation.tensor import is_number

_GAIN_MARGIN = 0.004


@dataclass
class Failure:
    """`patterns` are all that fit, best first; none unless the case gave wrong values in the right shape."""

    result: Result
    patterns: list[Pattern] = field(default_factory=list)
    unsteady: str | None = None  # order, board or flaky, when a second try did not fail alike

    @classmethod
    def stored(cls, result: Result) -> Failure:
        unsteady = result.retry if result.retry != "steady" else None
        if effects := names.effects_of(result):
            return cls(result, effects, unsteady)
        figures = result.deciding
        if result.outcome not in ("wrong", "imprecise") or not (figures.worst or figures.rel_l2 is not None):
            return cls(result, [], unsteady)
        return cls(result, names.ranked(_suggested(figures), Pattern(names.UNNAMED)), unsteady)

    def fits(self, pattern: Pattern) -> bool:
        return any(pattern.matches(own) for own in self.patterns)


def _suggested(result: Result) -> Iterator[tuple[Pattern, bool]]:
    got, expected = (
        float(to_number(value)) if is_number(value := result.worst.get(key, 0)) else 0.0
        for key in ("got", "expected")
    )
    if result.has("non_finite") or not (math.isfinite(got) and math.isfinite(expected)):
        if math.isnan(expected):
            yield Pattern(names.NAN_TO_INF if math.isinf(got) else names.NAN_LOST), True
        elif math.isnan(got):
            yield Pattern(names.FALSE_NAN), True
        else:
            yield Pattern(names.INF_LOST if math.isinf(expected) else names.FALSE_INF), True
        return
    gain, error, pcc = result.gain, result.rel_l2, result.pcc
    if gain is None or not error:
        return
    spread = math.sqrt(max(error**2 - (gain - 1) ** 2, 0))
    rounding = result.budget.get("rel_l2", 2**-8)
    if abs(gain) < 1e-9 and spread < 1e-6:
        yield Pattern(names.ZERO), True
        return
    is_linear = pcc is None or 1 - pcc**2 <= max(min(error, 1) / 5, rounding) ** 2
    is_gain = spread <= max(abs(gain - 1) / 5, rounding) and spread < 1.2 * abs(gain - 1)
    if is_gain or (spread < 2 * abs(gain - 1) and error < 0.2):
        # The hardware's own gain is no part of the fault.
        amount = gain / (result.predicted_gain or 1) if result.outcome == "wrong" else gain
        yield (
            Pattern(names.GAIN, "", amount, _GAIN_MARGIN + abs(amount - 1) / 10),
            is_gain and pcc is not None,
        )
    if is_linear and (pcc is None or not is_gain):
        offset = got - expected
        margin = abs(offset) / 10 + abs(got) * 2**-7
        yield Pattern(names.OFFSET, "", offset, margin), pcc is not None and error > 3 * rounding
