"""Hypothesis's part: combinations of edits, and values that no table lists."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from itertools import count
from typing import TypeVar
from unittest.mock import patch

import hypothesis
from hypothesis import strategies as st
from hypothesis.configuration import set_hypothesis_home_dir

from opvary.explore.cases import Edit, Operand
from opvary.explore.values import chosen, free_operands, notable, regimes
from opvary.variation import FLOAT_DTYPES, Values, Variation

_T = TypeVar("_T")
_BATCH = 12
_SCALES = st.sampled_from([1, 0.125, 4, 30, 1e3, 1e-3, 1e6])
_OFFSETS = st.sampled_from([0, -4, 4, 16, -16, 64, -100, 100, -1e4, 1e4])


def combinations(edits: Mapping[str, Sequence[Edit]]) -> st.SearchStrategy[list[Edit]]:
    """Two to four edits, of different kinds but for sizes and arguments."""
    kinds = [*edits, *(kind for kind in ("shape", "shape", "argument") if kind in edits)]
    places = st.lists(
        st.sampled_from(range(len(kinds))), min_size=min(2, len(kinds)), max_size=4, unique=True
    )
    return places.flatmap(lambda taken: st.tuples(*(st.sampled_from(edits[kinds[at]]) for at in taken))).map(
        list
    )


def value_edits(variation: Variation, *, elementwise: bool) -> st.SearchStrategy[Edit] | None:
    """None if no tensor's values are free."""
    free = free_operands(variation, elementwise=elementwise)
    floats = [operand for operand, tensor in free.items() if tensor.dtype in FLOAT_DTYPES]
    options: list[st.SearchStrategy[Edit]] = []
    if elementwise and free:
        numbers = st.lists(st.floats(width=32, allow_nan=False), min_size=8, max_size=24)
        options.append(numbers.map(lambda more: notable(variation, tuple(more))))
    elif free:
        options.append(st.sampled_from([edit for edits in regimes(variation) for edit in edits]))
    if floats:
        normals = st.tuples(_OFFSETS, _SCALES).map(lambda pair: Values("normal", pair))
        each = st.dictionaries(st.sampled_from(floats), normals, min_size=1)
        options.append(each.map(lambda values: chosen(_label(values), values)))
    return st.one_of(options) if options else None


def _label(values: Mapping[Operand, Values]) -> str:
    return " and ".join(f"{at} around {it.params[0]} ± {it.params[1]}" for at, it in values.items())


def endless(strategy: st.SearchStrategy[_T], seed: str) -> Iterator[_T]:
    for batch in count():
        yield from drawn(strategy, f"{seed}/{batch}", _BATCH)


def drawn(strategy: st.SearchStrategy[_T], seed: str, number: int) -> list[_T]:
    """Up to `number` examples, which depend only on the seed and on Hypothesis's version.

    They are run outside Hypothesis, which would stop at the first failure and spend compilations on it.
    """
    examples: list[_T] = []

    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=number + 1,
        database=None,
        deadline=None,
        derandomize=False,
        phases=[hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
        verbosity=hypothesis.Verbosity.quiet,
    )
    @hypothesis.given(strategy)
    def collect(example: _T) -> None:
        examples.append(example)

    with ExitStack() as stack:
        set_hypothesis_home_dir(stack.enter_context(tempfile.TemporaryDirectory()))  # not the user's folder
        stack.callback(set_hypothesis_home_dir, None)
        _without_local_constants(stack)
        collect()
    return examples[1:] or examples  # the first is always the simplest


def _without_local_constants(stack: ExitStack) -> None:
    """Hypothesis also draws the literals of whatever modules are loaded, which would defeat the seed."""
    try:
        from hypothesis.internal.conjecture import providers
        from hypothesis.internal.constants_ast import Constants

        nothing = Constants()
        stack.enter_context(patch.object(providers, "_get_local_constants", lambda: nothing))
        providers.CONSTANTS_CACHE.cache.clear()
    except (ImportError, AttributeError, TypeError):  # a version that has no such feature
        return
