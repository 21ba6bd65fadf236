"""The device as a search uses it: within a budget, with a record of what ran."""

from __future__ import annotations

import math
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from opvary.errors import UserError
from opvary.runner.runner import Runner
from opvary.runner.trial import Trial
from opvary.search.patience import Patience
from opvary.variation import Variation

RAN = ("pass", "imprecise", "wrong", "accepted")
_HANG_COST = 10  # in attempts: a hang takes its whole timeout


class Stopped(Exception):
    """The search cannot go on: the device is lost, or the budget spent."""


class Spent(Stopped):
    pass


class Bench:
    """Every case of a search runs through `attempt`."""

    def __init__(self, runner: Runner, patience: Patience | None = None) -> None:
        self.runner, self._patience = runner, patience
        self.outcomes: Counter[str] = Counter()
        self.history: list[Variation] = []  # of the present worker
        self.lost: str | None = None
        self._started, self._spent = time.monotonic(), 0
        self._limit = (math.inf, math.inf)  # of `_spent` and of `seconds`

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._started

    @property
    def left(self) -> float:
        """How many more attempts there is room for, with the time judged by the pace so far."""
        attempts, seconds = self._limit
        pace = max(self.seconds, 1e-9) / max(self._spent, 1)
        return min(attempts - self._spent, (seconds - self.seconds) / pace)

    @contextmanager
    def limited(self, attempts: float = math.inf, seconds: float = math.inf) -> Iterator[None]:
        """The block ends quietly at the first attempt that is over this budget, or over an outer one."""
        outer = self._limit
        self._limit = min(outer[0], self._spent + attempts), min(outer[1], self.seconds + seconds)
        try:
            with suppress(Spent):
                yield
        finally:
            self._limit = outer

    def attempt(
        self, variation: Variation, *, fresh: bool = False, key: str | None = None, probe: str | None = None
    ) -> Trial:
        """`fresh` asks for a new worker. With `key`, the inputs are those of that id: that costs no attempt."""
        if self.left <= 0:
            raise Spent
        if fresh and (self.history or not self.outcomes):  # others may have used the worker before
            self.renew()
        self.runner.device.patience = self._patience.seconds_for(variation) if self._patience else None
        try:
            trial = self.runner.attempt(variation, key=key, probe=probe)
        finally:
            self.runner.device.patience = None
        result = trial.result
        if self._patience and result.outcome in RAN:
            self._patience.learn(variation, result.timing.get("device", 0) / max(len(result.probes), 1))
        if result.has("device_lost"):
            self.lost = result.message
            raise Stopped(self.lost) if self.outcomes else UserError(self.lost)
        self.outcomes[result.outcome] += 1
        self.history = [] if result.outcome in ("crash", "hang") else [*self.history, variation]
        if key is None:
            self._spent += _HANG_COST if result.outcome == "hang" else 1
        return trial

    def renew(self) -> None:
        self.runner.device.renew()
        self.history = []
