"""New cases, run to learn about one group."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from opvary.inputs import build_meta
from opvary.ops import schema_of
from opvary.result import Result
from opvary.runner.runner import Runner
from opvary.runner.trial import Trial
from opvary.search.mutation import bulk, checked, resized, simpler, sizes, with_args
from opvary.search.slots import SHAPE_ARGUMENTS
from opvary.triage.features import Features, features_of
from opvary.variation import TensorSpec, Variation

_HANG_COST = 10  # in attempts: a hang takes its whole timeout
_REDRAWS, _REDRAWN_BULK = 5, 2**12
_FREE_BULK = 2**16  # a new case may be this large, or four times the case that it comes from
_OTHER_FLOAT = {"bfloat16": "float32", "float32": "bfloat16", "bfloat8_b": "bfloat16", "float16": "float32"}


def measured_features(variation: Variation, board: str | None = None) -> Features:
    """With the output's shape, which takes torch."""
    try:
        output = next(tuple(it.shape) for it in build_meta(variation).outputs() if it is not None)
    except Exception:  # it depends on the values, or the op is not defined here
        output = None
    return features_of(variation, output, board)


class Probes:
    """Runs cases within a budget, and sorts them by whether they fail as the group does."""

    def __init__(
        self,
        runner: Runner,
        budget: int,
        is_alike: Callable[[Trial], bool],
        proves_a_pass: Callable[[Result], bool],
        seconds: float = math.inf,
    ) -> None:
        self.runner, self._budget, self._spent = runner, budget, 0
        self._seconds, self._started = seconds, time.monotonic()
        self.is_alike, self._proves_a_pass = is_alike, proves_a_pass
        self.failing: list[Result] = []
        self.passing: list[Result] = []
        self.tried: set[str] = set()

    @property
    def left(self) -> int:
        """How many more attempts there is room for, with the time judged by the pace so far."""
        pace = max(time.monotonic() - self._started, 1e-9) / max(self._spent, 1)
        return math.ceil(min(self._budget, self._seconds / pace) - self._spent)

    @left.setter
    def left(self, attempts: int) -> None:
        self._budget = self._spent + attempts

    def attempt(self, variation: Variation, share: float = 1) -> Trial:
        """Nothing runs once `share` of the time has gone."""
        if self.left <= 0 or time.monotonic() - self._started > share * self._seconds:
            return Trial(Result.of(variation, self.runner.options.target, "not_run", "no attempts are left"))
        trial = self.runner.attempt(variation)
        self.tried.add(variation.id)
        if self.is_alike(trial) or self._fails_with_other_values(variation, trial):
            self.failing.append(trial.result)
        elif trial.result.outcome in ("pass", "imprecise", "accepted") and self._proves_a_pass(trial.result):
            self.passing.append(trial.result)
        self._spent += _HANG_COST if trial.result.outcome == "hang" else 1
        return trial

    def fails(self, variation: Variation) -> bool | None:
        """None for a case that shows neither side: it failed in another way, or did not run."""
        result = self.attempt(variation).result
        sides = ((self.failing, True), (self.passing, False))
        return next((answer for side, answer in sides if side and side[-1] is result), None)

    def _fails_with_other_values(self, variation: Variation, trial: Trial) -> bool:
        """A few wrong elements may be right by chance. New values cost no compilation, so no attempt."""
        if trial.result.outcome != "pass" or bulk(variation) > _REDRAWN_BULK or not self.failing:
            return False
        keys = (f"{variation.id}/{draw}" for draw in range(_REDRAWS))
        is_about_values = self.failing[0].outcome in ("wrong", "imprecise")
        return is_about_values and any(self.is_alike(self.runner.attempt(variation, key=key)) for key in keys)


def neighbours(variation: Variation) -> Iterator[Variation]:
    """Cases that differ from this one in one respect."""
    yield from filter(None, _changes(variation))


def _changes(variation: Variation) -> Iterator[Variation | None]:
    limit, own = max(_FREE_BULK, 4 * bulk(variation)), bulk(variation)
    for size in sizes(variation):
        value = size.of(variation)
        whole = -(-value // 32) * 32
        for other in dict.fromkeys(
            (whole, whole + 1, whole + 16, whole + 32, value // 2, 2 * value, 1, 32, 50)
        ):
            if 0 < other != value and own * other <= limit * value:
                yield resized(variation, {size: other})
    yield from (simple for _, simple in simpler(variation))
    yield checked(replace(variation, args={name: _in_other_dtype(it) for name, it in variation.args.items()}))
    parameters = schema_of(variation.op, variation.schema).parameters
    for name, value in variation.args.items():
        if name not in SHAPE_ARGUMENTS and parameters[name].kind in (
            "int",
            "bool",
            "float",
            "Scalar",
            "Tensor",
        ):
            yield from (with_args(variation, **{name: other}) for other in other_scalars(value))


def other_scalars(value: Any) -> list[Any]:
    if isinstance(value, bool):
        return [not value]
    if isinstance(value, list) and value and all(type(item) is int for item in value):
        return [[item + step for item in value] for step in (1, -1)]
    if isinstance(value, int):
        return [value + 1, value - 1]
    return [value * 2 or 1.0, value / 2] if isinstance(value, float) else []


def _in_other_dtype(value: Any) -> Any:
    if isinstance(value, list):
        return [_in_other_dtype(item) for item in value]
    return (
        replace(value, dtype=_OTHER_FLOAT.get(value.dtype, value.dtype))
        if isinstance(value, TensorSpec)
        else value
    )
