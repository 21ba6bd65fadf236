"""The smallest case that fails in the same way."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace

import torch

from opvary.ops import find_op
from opvary.result.cause import cause_of
from opvary.runner.trial import Trial
from opvary.search.mutation import Size, bulk, checked, resized, simpler, sizes
from opvary.search.patterns import patterns_of
from opvary.search.signature import UNNAMED, Pattern
from opvary.variation import TensorSpec, Values, Variation, from_number

Attempt = Callable[[Variation], Trial]
_NEAR = 64  # how far to look for a size that torch accepts


def fails_like(original: Trial, pattern: Pattern | None = None) -> Callable[[Trial], bool]:
    """A test for the same outcome with the same pattern of error or, without one, the same message."""
    wanted = pattern or next(iter(patterns_of(original)), None)

    def is_alike(trial: Trial) -> bool:
        if trial.result.outcome != original.result.outcome:
            return False
        if wanted is None:
            return cause_of(trial.result) == cause_of(original.result)
        found = patterns_of(trial)
        if wanted.name == UNNAMED:  # any finite error: a smaller output may well fit some pattern
            return bool(found) and (trial.verdict is not None and trial.verdict.figures is not None)
        return any(wanted.matches(other) for other in found)

    return is_alike


def shrink(
    trial: Trial, attempt: Attempt, budget: int = 40, is_alike: Callable[[Trial], bool] | None = None
) -> Trial:
    """The trial of the smallest case found in at most `budget` calls of `attempt`; `trial` if there is none.

    `attempt` is usually `Runner.attempt`. Each case draws its own inputs, so the smallest replays as it is.
    """
    search = _Search(trial, attempt, budget, is_alike or fails_like(trial))
    search.run()
    return search.best


class _Search:
    def __init__(
        self, trial: Trial, attempt: Attempt, budget: int, is_alike: Callable[[Trial], bool]
    ) -> None:
        self.best, self.case = trial, trial.result.variation()
        self._attempt, self._left, self._is_alike = attempt, budget, is_alike
        self._tried = {self.case.id}

    def run(self) -> None:
        """Long steps come first: on a real device, every new shape costs a compilation."""
        found = sizes(self.case)
        for reduce in (lambda _: 1, _same_edge):
            if self._take(resized(self.case, {size: reduce(size.of(self.case)) for size in found})):
                break
        if any(isinstance(it, TensorSpec) and it.values for it in self.case.args.values()):
            self._take(_worst_element(self.best))
        for size in self._largest_first():
            value = size.of(self.case)
            steps = sorted({1, 2, value % 32 or 32, 32, 33, _same_edge(value)})
            any(self._take(self._at_least(size, step)) for step in steps if step < value)
        while self._left and any(self._take(candidate) for _, candidate in simpler(self.case)):
            pass
        for size in self._largest_first():
            self._bisect(size)

    def _largest_first(self) -> list[Size]:
        return sorted(sizes(self.case), key=lambda size: -size.of(self.case)) if self._left else []

    def _at_least(self, size: Size, least: int) -> Variation | None:
        values = range(least, min(least + _NEAR, size.of(self.case))) if self._left else ()
        return next(filter(None, (resized(self.case, {size: value}) for value in values)), None)

    def _bisect(self, size: Size) -> None:
        """In whole tiles while the gap is wide, so that a ragged edge stays as it is."""
        low = 1
        for step in (32, 1):
            while self._left and (gap := (size.of(self.case) - low) // step) > 1:
                middle = size.of(self.case) - gap // 2 * step
                if not self._take(self._at_least(size, middle)):
                    low = middle

    def _take(self, candidate: Variation | None) -> bool:
        if (
            candidate is None
            or not self._left
            or candidate.id in self._tried
            or bulk(candidate) > bulk(self.case)
        ):
            return False
        self._tried.add(candidate.id)
        self._left -= 1
        trial = self._attempt(candidate)
        if is_alike := self._is_alike(trial):
            self.best, self.case = trial, candidate
        return is_alike


def _same_edge(size: int) -> int:
    """At most two tiles, the last as full as it was."""
    return min(size, 32 + size % 32)


def _worst_element(trial: Trial) -> Variation | None:
    """For an elementwise op, the call on only those values that gave the worst element."""
    variation, index = trial.result.variation(), trial.result.worst.get("index")
    overload = find_op(variation.op)
    if (
        index is None
        or trial.prepared is None
        or overload is None
        or torch.Tag.pointwise not in overload.tags
    ):
        return None

    def pinned() -> Iterator[tuple[str, TensorSpec]]:
        assert trial.prepared is not None
        for name, spec in variation.args.items():
            if isinstance(spec, TensorSpec):
                place = [min(at, size - 1) for at, size in zip(index[::-1], spec.shape[::-1], strict=False)]
                value = trial.prepared.call.args[name][tuple(place[::-1])].item()
                values = Values("fill", (from_number(value),))
                yield name, replace(spec, shape=(1,) * len(spec.shape), stride=None, values=values)

    before = variation.before and {
        name: it for name, it in variation.before.items() if not isinstance(it, TensorSpec)
    }
    return checked(replace(variation, args=variation.args | dict(pinned()), before=before))
