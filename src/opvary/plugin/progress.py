"""How far a run is, and how long the rest should take."""

from __future__ import annotations

import time

_FIRST_AFTER_SECONDS = 20
_EVERY_SECONDS = 60


class Progress:
    def __init__(self, costs: dict[str, int]) -> None:
        self._waiting = dict(costs)
        self._total = len(costs)
        self._cost_done = 0
        self._started = time.monotonic()
        self._next = self._started + _FIRST_AFTER_SECONDS

    def advance(self, variation_id: str, *, was_run: bool) -> str | None:
        """A line to show, now and then."""
        cost = self._waiting.pop(variation_id, 0)
        self._cost_done += cost if was_run else 0
        now = time.monotonic()
        if now < self._next or not self._waiting or not self._cost_done:
            return None
        self._next = now + _EVERY_SECONDS
        minutes = (now - self._started) * sum(self._waiting.values()) / self._cost_done / 60
        left = f"{minutes / 60:.1f} h" if minutes >= 90 else f"{max(round(minutes), 1)} min"
        return f"opvary: {self._total - len(self._waiting):,} of {self._total:,} cases, about {left} left"
