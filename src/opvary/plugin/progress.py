"""How far a run is, and how long the rest should take."""

from __future__ import annotations

import time
from collections.abc import Collection

_FIRST_AFTER_SECONDS = 20
_EVERY_SECONDS = 60


class Progress:
    """`reusable` cases have an old result. Whether it still holds shows only at their turn."""

    def __init__(self, costs: dict[str, int], reusable: Collection[str] = ()) -> None:
        self._waiting, self._reusable = dict(costs), reusable
        self._total = len(costs)
        self._cost_done = self._reusable_seen = self._reusable_run = 0
        self._started = time.monotonic()
        self._next = self._started + _FIRST_AFTER_SECONDS

    def advance(self, variation_id: str, *, was_run: bool) -> str | None:
        """A line to show, now and then."""
        cost = self._waiting.pop(variation_id, 0)
        self._cost_done += cost if was_run else 0
        if variation_id in self._reusable:
            self._reusable_seen += 1
            self._reusable_run += was_run
        now = time.monotonic()
        if now < self._next or not self._waiting or not self._cost_done:
            return None
        self._next = now + _EVERY_SECONDS
        minutes = (now - self._started) * self._cost_left() / self._cost_done / 60
        left = f"{minutes / 60:.1f} h" if minutes >= 90 else f"{max(round(minutes), 1)} min"
        return f"opvary: {self._total - len(self._waiting):,} of {self._total:,} cases, about {left} left"

    def _cost_left(self) -> float:
        share = self._reusable_run / max(self._reusable_seen, 1)
        return sum(cost * (share if name in self._reusable else 1) for name, cost in self._waiting.items())
