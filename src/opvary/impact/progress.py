"""How far the passes have come, and the time left, on stderr."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

_LOG_SECONDS = 20


class Meter:
    """Work is counted in `ops.cost`'s unit. A log gets a line now and then in place of the bar."""

    def __init__(self, bar: Progress) -> None:
        self._bar, self._task = bar, bar.add_task("", left="")
        self.begin("Loading", 0)

    def begin(self, stage: str, total: float) -> None:
        self._stage, self._total, self._done = stage, total, 0.0
        self._started = self._logged = time.monotonic()
        self._bar.update(self._task, description=stage, completed=0, total=100, left="")

    def expect(self, work: float) -> None:
        """This much is left of the stage."""
        self._total = self._done + work

    def advance(self, work: float) -> None:
        self._done += work
        if not self._done:
            return
        now, share = time.monotonic(), min(self._done / max(self._total, 1), 1)
        left = f"{share:.0%}, about {timedelta(seconds=round((now - self._started) * (1 / share - 1)))} left"
        self._bar.update(self._task, completed=100 * share, left=left)
        if self._bar.disable and share < 1 and now - self._logged > _LOG_SECONDS:
            self._logged = now
            self._bar.console.print(f"{self._stage}: {left}", markup=False)


@contextmanager
def metered() -> Iterator[Meter]:
    console = Console(stderr=True, highlight=False)
    columns = TextColumn("{task.description}"), BarColumn(), TextColumn("{task.fields[left]}")
    bar = Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
    with bar if console.is_terminal else nullcontext():
        yield Meter(bar)
