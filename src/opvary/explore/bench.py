"""The device as a search uses it: each case once, against the clock, with a record of what ran."""

from __future__ import annotations

import time
from collections import Counter
from dataclasses import dataclass, field

from opvary.errors import UserError
from opvary.explore.diagnosis import symptoms
from opvary.explore.symptom import Symptom
from opvary.result import Result
from opvary.runner.runner import DEVICE_LOST, Runner
from opvary.runner.trial import Trial
from opvary.variation import Variation

RAN = ("pass", "imprecise", "wrong", "accepted")


class Stopped(Exception):
    """The budget is spent, or the device is lost."""


@dataclass(frozen=True)
class Seen:
    result: Result
    symptoms: list[Symptom]
    trial: Trial | None  # only while it may yet become a finding

    def like(self, symptom: Symptom) -> Symptom | None:
        return next((it for it in self.symptoms if it == symptom), None)


@dataclass
class Bench:
    runner: Runner
    outcomes: Counter[str] = field(default_factory=Counter)
    history: list[Variation] = field(default_factory=list)  # of the present worker
    leaks: bool = False  # the kernel keeps something from one case to the next
    lost: str | None = None
    started: float = field(default_factory=time.monotonic)
    _passed: dict[str, Result] = field(default_factory=dict)

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.started

    def attempt(self, variation: Variation, *, fresh: bool = False) -> Trial:
        if fresh and self.history:
            self.renew()
        trial = self.runner.attempt(variation)
        if trial.result.message.startswith(DEVICE_LOST):
            if not self.outcomes:
                raise UserError(trial.result.message)
            self.lost = trial.result.message
            raise Stopped
        self.outcomes[trial.result.outcome] += 1
        has_ended = trial.result.outcome in ("crash", "hang")
        self.history = [] if has_ended else [*self.history, variation]
        return trial

    def renew(self) -> None:
        self.runner.device.renew()
        self.history = []

    def see(self, variation: Variation, *, elementwise: bool, ordinary: bool, fresh: bool = False) -> Seen:
        """A case that showed nothing is not run again, unless `fresh` asks for a new worker."""
        if variation.id in self._passed and not fresh:
            return Seen(self._passed[variation.id], [], None)
        is_first = fresh or not self.history
        trial = self.attempt(variation, fresh=fresh)
        found = symptoms(trial, elementwise=elementwise, ordinary=ordinary)
        if self.leaks and not is_first and ordinary and found:
            return self.see(variation, elementwise=elementwise, ordinary=ordinary, fresh=True)
        if not found:
            self._passed[variation.id] = trial.result
        return Seen(trial.result, found, trial)
