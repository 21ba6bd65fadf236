"""Hypothesis's part: it draws combinations of edits and values that no table lists, and shrinks what fails.

Every choice is among fewer than 100 things. Into a wider one Hypothesis mixes the literals of whatever
modules are loaded, which would defeat the seed.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from random import Random
from tempfile import TemporaryDirectory
from typing import TypeVar

from hypothesis import Phase, Verbosity, find, settings
from hypothesis import strategies as st
from hypothesis.configuration import set_hypothesis_home_dir
from hypothesis.errors import NoSuchExample

from opvary.explore.cases import Edit
from opvary.explore.values import chosen, free_operands
from opvary.search.bench import Stopped
from opvary.variation import FLOAT_DTYPES, Values, Variation

_T = TypeVar("_T")
_SHRINK_STEPS = 30  # each may cost a compilation
_SETTINGS = settings(
    max_examples=8,
    database=None,
    deadline=None,
    phases=[Phase.generate, Phase.shrink],
    verbosity=Verbosity.quiet,
)
_NUMBERS = st.builds(
    lambda digits, power: float(f"{digits}e{power}"), st.integers(-99, 99), st.integers(-6, 5)
)


class _Halt(BaseException):
    """Hypothesis would take an Exception for the failure that it is looking for."""


def combinations(edits: Mapping[str, Sequence[Edit]]) -> st.SearchStrategy[list[Edit]]:
    """Two to four, of different kinds but for sizes and arguments."""
    each = [st.sampled_from(kind[:99]) for kind in edits.values()]
    return st.lists(
        st.one_of(each),
        min_size=min(2, len(each)),
        max_size=4,
        unique_by=lambda it: it.label if it.kind in ("shape", "argument") else it.kind,
    )


def value_edits(variation: Variation, *, elementwise: bool) -> st.SearchStrategy[Edit | None]:
    free = free_operands(variation, elementwise=elementwise)
    floats = [operand for operand, tensor in free.items() if tensor.dtype in FLOAT_DTYPES]
    normals = st.builds(lambda mean, spread: Values("normal", (mean, abs(spread) or 1)), _NUMBERS, _NUMBERS)
    each = st.dictionaries(st.sampled_from(floats), normals, min_size=1) if floats else st.nothing()
    words = "{} around {} ± {}".format
    return st.none() | each.map(lambda it: chosen(" and ".join(words(at, *it[at].params) for at in it), it))


def smallest(strategy: st.SearchStrategy[_T], fails: Callable[[_T], bool], seed: str) -> _T | None:
    """The simplest failing example of one round, or the simplest so far when the search is stopped."""
    failed: list[_T] = []
    steps = 0

    def condition(example: _T) -> bool:
        nonlocal steps
        steps += bool(failed)
        with suppress(Stopped):
            if steps <= _SHRINK_STEPS:
                failed.extend([example] if (has_failed := fails(example)) else [])
                return has_failed
        raise _Halt

    with TemporaryDirectory() as home, suppress(NoSuchExample, _Halt):
        set_hypothesis_home_dir(home)  # not the user's folder
        try:
            return find(strategy, condition, settings=_SETTINGS, random=Random(seed))
        finally:
            set_hypothesis_home_dir(None)
    return failed[-1] if failed else None
