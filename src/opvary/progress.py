"""A progress display with an estimate of the time left."""

import time
from collections.abc import Callable

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

_FIRST_LINE_SECONDS = 20
_NEXT_LINE_SECONDS = 60


class ProgressMeter:
    """A progress bar on stderr, shown inside a `with` block.

    If stderr is not a terminal, an occasional line is printed instead. With `log`, those lines go there and
    no bar is shown. Work may be counted in any unit.
    """

    def __init__(self, log: Callable[[str], None] | None = None) -> None:
        console = Console(stderr=True, highlight=False, markup=False)
        self._bar = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            TextColumn("{task.fields[status]}"),
            console=console,
            transient=True,
            redirect_stdout=False,
            disable=log is not None or not console.is_terminal,
        )
        self._task = self._bar.add_task("", status="")
        self._log = log or console.print
        self.begin("Loading", 0)

    def __enter__(self) -> "ProgressMeter":
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:  # stopping prints an empty line to a log
            self._bar.stop()

    def begin(self, stage: str, total: float) -> None:
        """Start a stage that has this much work."""
        self._stage, self._total, self._done = stage, total, 0.0
        self._started = time.monotonic()
        self._next_line = self._started + _FIRST_LINE_SECONDS
        self._bar.update(self._task, description=stage, completed=0, total=1, status="")

    def expect(self, work: float) -> None:
        """Revise how much work is left in this stage."""
        self._total = self._done + work

    def advance(self, work: float, position: str = "") -> None:
        """Count finished work. `position`, such as "2 of 5 cases", is shown in place of a percentage."""
        self._done += work
        if not self._done:
            return
        now, share = time.monotonic(), self._done / max(self._total, self._done)
        left = duration_text((now - self._started) * (1 / share - 1))
        status = f"{position or format(share, '.0%')}, about {left} left"
        self._bar.update(self._task, completed=share, status=status)
        if self._bar.disable and share < 1 and now >= self._next_line:
            self._next_line = now + _NEXT_LINE_SECONDS
            self._log(f"{self._stage}: {status}")


def duration_text(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.0f} s"
    if seconds < 90 * 60:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.1f} h"
