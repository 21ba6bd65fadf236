"""Reducing a failing case to the smallest and plainest one that fails in the same way.

A failure's identity is its result's signature. A caller that tells faults apart more finely, as by the
pattern of the error, passes that further test as `is_alike`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice

import torch

from opvary.data.tensor import TILE, Values, from_number
from opvary.data.variation import MAX_PRELUDE, EarlierCall, Variation, tensors_in
from opvary.diagnose.search_runner import BudgetSpent
from opvary.inputs.mutator import (
    Mutant,
    Mutation,
    alternatives,
    apply_each,
    differing_arguments,
    simplifications,
    with_args,
)
from opvary.inputs.resizing import Size, free_sizes, resize, validated
from opvary.inputs.slots import element_count, operands, operands_of_type, slots_of, with_tensors
from opvary.ops import Call, find_op
from opvary.runner.options import RunOptions
from opvary.runner.preparation import prepare
from opvary.runner.trial import Trial

Attempt = Callable[[Variation], Trial]
TrialTest = Callable[[Trial], bool]

_VALID_SIZE_RANGE = 64  # how far to look for a size that torch accepts
_EARLIER_CALL_TRIES = 3  # from each source; every try costs a new worker
_PRELUDE_ATTEMPTS = 3 * MAX_PRELUDE
_MAX_EXPLICIT_VALUES = 40


def fails_like(original: Trial, is_alike: TrialTest | None = None) -> TrialTest:
    """Return a test of whether a trial has the signature of `original`, and also passes `is_alike`."""

    def test(trial: Trial) -> bool:
        return trial.result.signature == original.result.signature and (is_alike is None or is_alike(trial))

    return test


def reduce(trial: Trial, attempt: Attempt, budget: int = 40, is_alike: TrialTest | None = None) -> Trial:
    """Return the trial of the smallest case that fails like `trial`, which may be `trial` itself.

    It calls `attempt` at most `budget` times, and stops early if that raises `BudgetSpent`. Each case draws
    its own inputs, so the result fails again when it is replayed.
    """
    reducer = _Reducer(trial, attempt, budget, fails_like(trial, is_alike))
    with suppress(BudgetSpent):
        reducer.run()
    return reducer.best


def with_shortest_prelude(trial: Trial, attempt: Attempt, still_fails: TrialTest) -> Trial:
    """Return the trial of the same call after only the earlier calls that its failure needs."""
    reducer = _Reducer(trial, attempt, _PRELUDE_ATTEMPTS, still_fails)
    with suppress(BudgetSpent):
        reducer.shorten_prelude()
    return reducer.best


def revert_mutations(
    mutant: Mutant, still_fails: Callable[[Mutant], bool], optional: Iterable[Mutation]
) -> Mutant:
    """Revert each of the `optional` mutations that the failure does not need, the last one first.

    This comes before `reduce` for a case that the mutator made, since what remains names the cause.
    """
    for mutation in reversed(list(optional)):
        if still_fails(reverted := mutant.minus(mutation)):
            mutant = reverted
    return mutant


class _Reducer:
    def __init__(self, trial: Trial, attempt: Attempt, budget: int, still_fails: TrialTest) -> None:
        self.best = trial
        self._case = trial.result.failing_variation().with_prelude_in_id()
        self._attempt, self._attempts_left, self._still_fails = attempt, budget, still_fails
        self._tried = {self._case.id}

    def run(self) -> None:
        """Take the long steps first: on a real device, every new shape costs a compilation."""
        self.shorten_prelude()
        self._shrink_all_sizes()
        self._keep_worst_element()
        for size in self._largest_first():
            self._try_round_sizes(size)
        while self._accept_first(apply_each(self._case, simplifications(self._case))):
            pass
        for size in self._largest_first():
            self._bisect(size)

    def shorten_prelude(self) -> None:
        """Drop all the earlier calls, or else ever shorter runs of them, until each that is left is needed."""
        length = len(self._case.prelude)
        while length:
            calls = self._case.prelude
            shorter = (calls[:start] + calls[start + length :] for start in range(0, len(calls), length))
            if self._accept_first(replace(self._case, prelude=prelude) for prelude in shorter):
                length = min(length, len(self._case.prelude))
            else:
                length //= 2

    def _shrink_all_sizes(self) -> None:
        sizes = free_sizes(self._case)
        ones = dict.fromkeys(sizes, 1)
        two_tiles = {size: _at_most_two_tiles(size.of(self._case)) for size in sizes}
        self._accept_first(resize(self._case, changes) for changes in (ones, two_tiles))

    def _keep_worst_element(self) -> None:
        index, prepared = self.best.result.worst.get("index"), self.best.prepared
        if index and prepared and any(tensor.values for tensor in tensors_in(self._case.args)):
            self._accept(_single_element(self._case, prepared.call, index))

    def _try_round_sizes(self, size: Size) -> None:
        value = size.of(self._case)
        steps = sorted({1, 2, value % TILE or TILE, TILE, TILE + 1, _at_most_two_tiles(value)})
        self._accept_first(self._at_least(size, step) for step in steps if step < value)

    def _bisect(self, size: Size) -> None:
        """Bisect in whole tiles while the gap is wide, so that a partly filled tile stays as it is."""
        low = 1
        for step in (TILE, 1):
            while (gap := (size.of(self._case) - low) // step) > 1:
                middle = size.of(self._case) - gap // 2 * step
                if not self._accept(self._at_least(size, middle)):
                    low = middle

    def _largest_first(self) -> list[Size]:
        return sorted(free_sizes(self._case), key=lambda size: -size.of(self._case))

    def _at_least(self, size: Size, least: int) -> Variation | None:
        """Return the case with the first value from `least` on that torch accepts, if that is smaller."""
        values = range(least, min(least + _VALID_SIZE_RANGE, size.of(self._case)))
        return next(filter(None, (resize(self._case, {size: value}) for value in values)), None)

    def _accept_first(self, candidates: Iterable[Variation | None]) -> bool:
        return any(map(self._accept, candidates))

    def _accept(self, candidate: Variation | None) -> bool:
        """Run a new candidate, and keep it if it fails in the same way."""
        if self._attempts_left <= 0:
            raise BudgetSpent
        if candidate is None or candidate.id in self._tried:
            return False
        if element_count(candidate) > element_count(self._case):
            return False
        self._tried.add(candidate.id)
        self._attempts_left -= 1
        trial = self._attempt(candidate)
        if not self._still_fails(trial):
            return False
        self.best, self._case = trial, candidate
        return True


def _at_most_two_tiles(size: int) -> int:
    """Return a size of at most two tiles, the last as full as it was."""
    return min(size, TILE + size % TILE)


def _single_element(variation: Variation, call: Call, index: Sequence[int]) -> Variation | None:
    """Return an elementwise call on only the inputs that gave the output at `index`, or None."""
    if torch.Tag.pointwise not in getattr(find_op(variation.op), "tags", ()):
        return None
    changes = {}
    for operand, tensor in operands_of_type(call.args, torch.Tensor).items():
        from_the_end = [
            min(position, size - 1) for position, size in zip(index[::-1], tensor.shape[::-1], strict=False)
        ]
        values = Values("fill", (from_number(tensor[tuple(from_the_end[::-1])].item()),))
        changes[operand] = {"shape": (1,) * tensor.ndim, "stride": None, "values": values}
    prelude = tuple(
        call if call.op else replace(call, args=differing_arguments(variation, variation.args | call.args))
        for call in variation.prelude
    )
    return validated(replace(with_tensors(variation, changes), prelude=prelude))


def with_explicit_values(variation: Variation, options: RunOptions) -> Variation | None:
    """Write out the random values of small tensors, so that they are the same under any seed.

    Return None if the variation has no such tensor, or has a mesh, whose chips would then all get the same values.
    """
    if variation.device.mesh:
        return None
    tensors = operands_of_type(prepare(variation, options).call.args, torch.Tensor)
    changes = {
        operand: {"values": Values("data", tuple(tensors[operand].flatten().tolist()))}
        for operand, spec in operands(variation).items()
        if operand in tensors and not tensors[operand].is_meta and spec.numel <= _MAX_EXPLICIT_VALUES
        if not (spec.values and spec.values.kind in ("fill", "data"))
    }
    return validated(with_tensors(variation, changes)) if changes else None


def find_prelude(
    variation: Variation, history: Sequence[Variation], attempt_alone: Attempt, still_fails: TrialTest
) -> Trial | None:
    """Find the shortest prelude that brings back a failure which a fresh worker does not show.

    `history` has the cases that had run before it, and `attempt_alone` runs a case in a fresh worker.
    """
    cases = (replace(variation, prelude=prelude) for prelude in _likely_preludes(variation, history))
    for case in {case.id: case for case in filter(None, map(validated, cases))}.values():
        if still_fails(trial := attempt_alone(case)):
            return with_shortest_prelude(trial, attempt_alone, still_fails)
    return None


def _likely_preludes(variation: Variation, history: Sequence[Variation]) -> Iterator[tuple[EarlierCall, ...]]:
    """Yield the op's own calls in `history`, then all its calls, then single calls that are much like this one."""
    made = [call for case in history if not case.incomplete for call in (*case.earlier_calls(), case)]
    made = list({call.id: call for call in (replace(call, prelude=()) for call in made)}.values())
    same_op = [call for call in made if call.op == variation.op]
    same_sizes = [call for call in same_op if slots_of(call) == slots_of(variation)]
    for calls in (same_sizes, same_op, made):
        ends = range(len(calls), 0, -MAX_PRELUDE)[:_EARLIER_CALL_TRIES]
        for end in ends:
            yield tuple(map(variation.earlier_call, calls[max(end - MAX_PRELUDE, 0) : end]))
    guesses = ({name: values[0]} for name, values in alternatives(variation).items())
    valid = (args for args in guesses if with_args(variation, **args))
    yield from ((EarlierCall(args),) for args in [*islice(valid, _EARLIER_CALL_TRIES), {}])
