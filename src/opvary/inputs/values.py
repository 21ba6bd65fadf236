"""The library of interesting values: the numbers, sizes and distributions at which kernels go wrong.

Probes, `explore` and `triage` all draw from it. The probes' inputs are seeded and must not change between
releases, so a table that a probe uses can be neither edited nor reordered: add a new one instead.
"""

from __future__ import annotations

from collections.abc import Iterable

from opvary.data.tensor import FLOAT_DTYPES, TILE, Number, Values


def _both_signs(magnitudes: Iterable[float]) -> tuple[float, ...]:
    return tuple(magnitude * sign for magnitude in magnitudes for sign in (1, -1))


# Sizes, the likeliest to show a fault first.

TILED_SIZES = (33, 1, 31, 65, 64, 63, 2, 1025, 17, 96, 8192)  # of the last two dimensions
TILED_SIZE_PAIRS = ((33, 33), (1, 1), (31, 65), (64, 64), (512, 1056))
BATCH_SIZES = (3, 1, 33, 2, 32, 65)  # of the other dimensions


def nearby_sizes(size: int) -> list[int]:
    """Return other sizes on both sides of `size` and of the tile boundary next to it."""
    padded = -(-size // TILE) * TILE
    sizes = (padded, padded + 1, padded + TILE // 2, padded + TILE, size // 2, 2 * size, 1, TILE, 50)
    return [other for other in dict.fromkeys(sizes) if 0 < other != size]


def edge_positions(length: int) -> list[int]:
    """Return the indices at which loops and tiles begin and end, the likeliest to be missed first."""
    positions = (length - 1, 0, (length - 1) // TILE * TILE, TILE - 1, TILE, length // 2)
    return [position for position in dict.fromkeys(positions) if position < length]


# Scalar arguments. bfloat16 holds each float exactly, so torch and ttnn cannot disagree on how to round it.

FLOAT_SCALARS = (3.0, -1.5, 0.5, 0.0, 1.0, -1.0, 2.0, 96.0, 2.0**-10, -1024.0)
INTEGER_SCALARS = (3, -2, 0, 1, 2, 7, 33, 65536)
COUNTS = (1, 2, 0, -1, 31, 32, 33)
EPSILONS = (2.0**-3, 2.0**-10, 2.0**-30)

# What tile padding may hold when a call begins.
DIRTY_PADDING: tuple[Number, ...] = (16384, -16384, "nan", "inf")

# Single elements. The probes use all of these.

MAX_ORDINARY = 8.0  # the largest input that needs no care
SMALL, TINY = 2.0**-5, 2.0**-14
# Scaling by a power of two changes no rounding. These reach a language model's outliers, and gradients.
OUTLIER_EXPONENT, GRADIENT_EXPONENT = 10, -16
POWERS_OF_TWO = _both_signs(2.0**exponent for exponent in range(-20, 12))
NINTH_BIT = 1 + 2**-8  # bfloat16 drops it, and the matrix unit reads it
BEYOND_FLOAT32 = 2**25  # float32 cannot hold the odd integers from here on
FAR_APART_INTEGERS = _both_signs((2**31 - 1, 2_000_000_000, 7))  # as sentinels are, beside data
MASKED = -10000.0  # what attention masks are made with
LARGE_LOGIT = 100.0  # exp overflows beyond 88
EXACT_BIASES = (2, 4, 6, 8, -2, -4, -6, -8)
# Beside BLOCK_OUTLIER, bfloat8_b has steps of an eighth. Each of these lies nearly half a step above one.
BLOCK_OUTLIER = 8.0
BETWEEN_BLOCK_STEPS = tuple((step + 15 / 32) / 8 for step in range(7))
# For successive rows: the mean in units of the scale, and the scale.
ROW_OFFSETS = ((6, 1), (-6, 16), (3, 0.25), (-6, 4), (0, 1))
# By dtype, a mean beside which E[x²] - E[x]² loses a variance of one. The whole numbers around each need no
# more bits than the dtype has, or than the matrix unit reads of a float32.
FAR_MEANS = {"bfloat16": 96, "float32": 1536}
# Once a bfloat16 sum passes 32, adding any of these rounds down.
STALLING_TERMS = (1 + 3 / 128, 1 + 7 / 128, 1 + 14 / 128)
# Beyond any finite stand-in for "no limit", such as float16's 65,504, int32's 2³¹ or a mask's 1e9.
HUGE = _both_signs((1.5 * 2**16, 1.25 * 2**23, 1.5 * 2**31, 1.75 * 2**40, 1.5 * 2**126))
# For successive rows of logits: the mean and the standard deviation.
ROW_LOGITS = ((100, 4), (-100, 2), (0, 10))

# Extreme and special elements, for ops whose output elements are judged one by one.

ALL_BFLOAT16 = Values("sweep")
_MAGNITUDES = (
    *(1e-30, 1e-20, 1e-10, 1e-5, 1e-3, 0.1, 0.5, 0.999, 1, 1.001, 1.5, 2, 2.5, 3, 6, 7, 10, 20, 50, 100),
    *(200, 1e3, 1e4, 1e5, 1e7, 2**24 - 1, 2**31, 1e10, 1e20, 1e30, 3e38, 1e-39),
)
EDGE_FLOATS: tuple[Number, ...] = (0, -0.0, "inf", "-inf", "nan", *_both_signs(_MAGNITUDES))
_INTEGER_MAGNITUDES = (1, 2, 3, 7, 100, 255, 256, 257, 32768, 65537, 2**24 + 1, 2**30, 2**31 - 1)
EDGE_INTEGERS: tuple[Number, ...] = (0, -(2**31), *_both_signs(_INTEGER_MAGNITUDES))

# Distributions, for ops that combine elements, where one odd value spoils many outputs.

_PLAIN_NUMBERS = tuple(step / 8 for step in range(-20, 21, 3))
_LIKELIEST_DISTRIBUTIONS = {
    "values that are all negative": Values("uniform", (-8, -1)),
    "values that are all -inf": Values("fill", ("-inf",)),
    "a common offset of 16": Values("normal", (16, 1)),
}
# bfloat16 would round these to a constant.
_FLOAT32_DISTRIBUTIONS = {
    "a common offset of 1,000": Values("normal", (1e3, 1)),
    "a common offset of -10,000": Values("normal", (-1e4, 1)),
    "a spread of 0.001 about 1": Values("normal", (1, 1e-3)),
}
_FLOAT_DISTRIBUTIONS = {
    "a mask of -inf": Values("choice", ("-inf",) * 8 + _PLAIN_NUMBERS),
    "zeros": Values("fill", (0,)),
    "values of about 10,000": Values("normal", (0, 1e4)),
    "a constant": Values("fill", (3,)),
    "many ties": Values("choice", (-1, 0, 1, 2)),
    "a common offset of -200": Values("normal", (-200, 4)),
    "a common offset of 200": Values("normal", (200, 4)),
    "a mask of -1e9": Values("choice", (-1e9,) * 8 + _PLAIN_NUMBERS),
    "values of about 1e-6": Values("normal", (0, 1e-6)),
    "values of about 1e12": Values("normal", (0, 1e12)),
    "a few infinities": Values("choice", ("inf",) + _PLAIN_NUMBERS * 8),
    "a few NaNs": Values("choice", ("nan",) + _PLAIN_NUMBERS * 8),
}
_INTEGER_DISTRIBUTIONS = {
    "integers that are all negative": Values("uniform", (-100, 0)),
    "integers beyond float32's 24 bits": Values("uniform", (2**24, 2**24 + 100)),
    "integers at their limits": Values("choice", EDGE_INTEGERS),
    "zeros": Values("fill", (0,)),
}
_BOOL_DISTRIBUTIONS = {"all false": Values("fill", (0,)), "all true": Values("fill", (1,))}


def distributions(dtype: str, *, may_overflow_sums: bool = False) -> dict[str, Values]:
    """Return ways to fill a tensor of this dtype, by description, the likeliest to show a fault first.

    `may_overflow_sums` adds values whose sum overflows in any implementation. They suit only ops that
    compare or subtract first.
    """
    if dtype == "bool":
        return dict(_BOOL_DISTRIBUTIONS)
    if dtype not in FLOAT_DTYPES:
        return dict(_INTEGER_DISTRIBUTIONS)
    table = dict(_LIKELIEST_DISTRIBUTIONS)
    if dtype == "float32":
        table |= _FLOAT32_DISTRIBUTIONS
    table |= _FLOAT_DISTRIBUTIONS
    if may_overflow_sums:
        table["values that are all -3e38"] = Values("fill", (-3e38,))
    return table
