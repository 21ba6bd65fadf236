"""Running the cases of a search: within a budget, with a short wait for hangs, and with a record of what ran."""

from __future__ import annotations

import math
import time
from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from statistics import median

from opvary.data.variation import Variation
from opvary.errors import UserError
from opvary.ops.cost import cost
from opvary.runner.limits import default_timeout
from opvary.runner.runner import Runner
from opvary.runner.trial import Trial

COMPUTED = ("pass", "imprecise", "wrong", "accepted")  # the outcomes of a call that returned
_HANG_COST = 10  # in attempts: a hang takes its whole timeout
_MIN_TIMEOUT = 10.0
_TIMEOUT_MARGIN = 30  # sharding, row-major data and a busy host each slow a case severalfold
_TIMINGS_KEPT = 50


class SearchStopped(Exception):
    """The search cannot go on: the device is lost, or the budget is spent."""


class BudgetSpent(SearchStopped):
    """The search has used its attempts or its time."""


class HangTimer:
    """Chooses a case's timeout from what the op's earlier cases took.

    Time spent compiling does not count against a timeout, so a cold cache is not taken for a hang.
    """

    def __init__(self, target: str) -> None:
        self._target = target
        self._timings: dict[str, deque[tuple[float, int]]] = defaultdict(lambda: deque(maxlen=_TIMINGS_KEPT))

    def record(self, variation: Variation, seconds: float) -> None:
        self._timings[variation.op].append((seconds, _work(variation)))

    def timeout_for(self, variation: Variation) -> float:
        work, timings = _work(variation), self._timings[variation.op]
        if not timings:  # what any run allows for this work, without its allowance for compiling
            return 3 * _MIN_TIMEOUT + default_timeout(self._target, work) - default_timeout(self._target, 0)
        expected = median(seconds * max(work / earlier_work, 1) for seconds, earlier_work in timings)
        return float(round(max(_TIMEOUT_MARGIN * expected, _MIN_TIMEOUT)))


def _work(variation: Variation) -> int:
    """Return the variation's cost without the part that every call of its op has."""
    return max(cost(variation) - cost(Variation(variation.op, {})), 1)


class SearchRunner:
    """Runs every case of a search, and counts it against the budget."""

    def __init__(self, runner: Runner, hang_timer: HangTimer | None = None) -> None:
        self.runner = runner
        self.outcomes: Counter[str] = Counter()
        self.history: list[Variation] = []  # the cases that the current worker has run
        self.lost: str | None = None  # why the device was lost
        self._hang_timer = hang_timer
        self._started = time.monotonic()
        self._attempts = 0
        self._max_attempts = self._max_seconds = math.inf

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._started

    @property
    def attempts_left(self) -> float:
        """How many more attempts fit into the budget, at the pace so far."""
        pace = max(self.seconds, 1e-9) / max(self._attempts, 1)
        return min(self._max_attempts - self._attempts, (self._max_seconds - self.seconds) / pace)

    @contextmanager
    def limited(self, attempts: float = math.inf, seconds: float = math.inf) -> Iterator[None]:
        """End the block quietly at the first attempt that exceeds this budget, or an enclosing one."""
        enclosing = self._max_attempts, self._max_seconds
        self._max_attempts = min(self._max_attempts, self._attempts + attempts)
        self._max_seconds = min(self._max_seconds, self.seconds + seconds)
        try:
            with suppress(BudgetSpent):
                yield
        finally:
            self._max_attempts, self._max_seconds = enclosing

    def attempt(
        self,
        variation: Variation,
        *,
        fresh: bool = False,
        key: str | None = None,
        probe: str | None = None,
        context: bool = False,
    ) -> Trial:
        """Run one case, in a new worker if `fresh`. It has only its own context, unless `context` adds those probes.

        `key` seeds the inputs in place of the case's id. Such a redraw does not count as an attempt.
        """
        if self.attempts_left <= 0:
            raise BudgetSpent
        if fresh and (self.history or not self.outcomes):  # others may have used the worker before
            self.renew_worker()
        self.runner.device.hang_timeout = (
            self._hang_timer.timeout_for(variation) if self._hang_timer else None
        )
        try:
            trial = self.runner.attempt(variation, key=key, probe=probe, context=context)
        finally:
            self.runner.device.hang_timeout = None
        result = trial.result
        if self._hang_timer and result.outcome in COMPUTED and not context:
            self._hang_timer.record(variation, (result.host_seconds or 0) / max(len(result.probes), 1))
        if result.has("device_lost"):
            self.lost = result.message
            raise SearchStopped(self.lost) if self.outcomes else UserError(self.lost)
        self.outcomes[result.outcome] += 1
        self.history = [] if result.outcome in ("crash", "hang") else [*self.history, variation]
        if key is None:
            self._attempts += _HANG_COST if result.outcome == "hang" else 1
        return trial

    def renew_worker(self) -> None:
        self.runner.device.renew()
        self.history = []
