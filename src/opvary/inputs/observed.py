"""The values with which `--observed` replays what a capture saw."""

from opvary.inputs.generator import SCORES
from opvary.variation import FLOAT_DTYPES, TensorSpec, Values, to_number

_MASK = -1e30  # no activation is as low


def observed_values(spec: TensorSpec) -> Values | None:
    """Of a float tensor, `uniform` holds only the extremes. Real values are rare near those."""
    seen = spec.observed
    if seen is None or seen.kind != "uniform" or spec.dtype not in FLOAT_DTYPES:
        return seen
    low, high = map(to_number, seen.params)
    if low < _MASK:
        return Values("choice", (low, high, high, high))
    return Values("quantiles", tuple(_likely(low, high, score) for score in SCORES))


def _likely(low: float, high: float, score: float) -> float:
    """A bell about zero, as wide as its nearer end allows; or log-normal, if it lies on one side of zero."""
    reach = SCORES[-1]
    if abs(score) == reach:
        return low if score < 0 else high
    if low * high > 0:
        return low * (high / low) ** ((score + reach) / (2 * reach))
    width = min(-low, high) or high - low  # one end is zero, as after a ReLU
    return min(max(width * score / reach, low), high)
