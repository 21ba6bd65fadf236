"""The range that a capture stores for integer data, such as token ids."""

from opvary.data.tensor import Values


def integer_range(low: int, high: int) -> Values:
    """Return a range that gives the magnitude of these extremes without revealing their values.

    The extremes of a prompt are two of its tokens, and a decode step has only one, so each is rounded to a
    power of two. Rounding toward zero keeps an index valid and a divisor nonzero.
    """
    low, high = _round_to_power_of_two(low), _round_to_power_of_two(high)
    return Values("fill", (low,)) if low == high else Values("uniform", (low, high + 1))


def _round_to_power_of_two(number: int) -> int:
    magnitude = (1 << abs(number).bit_length()) >> 1
    return magnitude if number > 0 else -magnitude
