"""The smallest case that fails in the same way."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

from opvary.runner.trial import Trial
from opvary.search.bench import Spent
from opvary.search.mutation import Size, bulk, resized, simpler, sizes
from opvary.search.operands import pinned
from opvary.search.patterns import shows, signature_of
from opvary.search.signature import Pattern
from opvary.variation import Variation, tensors_in

Attempt = Callable[[Variation], Trial]
_NEAR = 64  # how far to look for a size that torch accepts


def fails_like(original: Trial, pattern: Pattern | None = None) -> Callable[[Trial], bool]:
    """A test for the signature of `original`, or for that with another of its patterns."""
    signature = signature_of(original)
    return partial(shows, replace(signature, pattern=pattern) if pattern else signature)


def shrink(
    trial: Trial, attempt: Attempt, budget: int = 40, is_alike: Callable[[Trial], bool] | None = None
) -> Trial:
    """The trial of the smallest case found in at most `budget` calls of `attempt`; `trial` if there is none.

    `attempt` is usually `Bench.attempt`. Each case draws its own inputs, so the smallest replays as it is.
    """
    shrinker = _Shrinker(trial, attempt, budget, is_alike or fails_like(trial))
    with suppress(Spent):
        shrinker.run()
    return shrinker.best


class _Shrinker:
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
        index, prepared = self.best.result.worst.get("index"), self.best.prepared
        if index and prepared and any(it.values for it in tensors_in(self.case.args)):
            self._take(pinned(self.case, prepared.call, index))
        for size in self._largest_first():
            value = size.of(self.case)
            steps = sorted({1, 2, value % 32 or 32, 32, 33, _same_edge(value)})
            any(self._take(self._at_least(size, step)) for step in steps if step < value)
        while any(self._take(candidate) for _, candidate in simpler(self.case)):
            pass
        for size in self._largest_first():
            self._bisect(size)

    def _largest_first(self) -> list[Size]:
        return sorted(sizes(self.case), key=lambda size: -size.of(self.case))

    def _at_least(self, size: Size, least: int) -> Variation | None:
        values = range(least, min(least + _NEAR, size.of(self.case)))
        return next(filter(None, (resized(self.case, {size: value}) for value in values)), None)

    def _bisect(self, size: Size) -> None:
        """In whole tiles while the gap is wide, so that a ragged edge stays as it is."""
        low = 1
        for step in (32, 1):
            while (gap := (size.of(self.case) - low) // step) > 1:
                middle = size.of(self.case) - gap // 2 * step
                if not self._take(self._at_least(size, middle)):
                    low = middle

    def _take(self, candidate: Variation | None) -> bool:
        if self._left <= 0:
            raise Spent
        if candidate is None or candidate.id in self._tried or bulk(candidate) > bulk(self.case):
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
