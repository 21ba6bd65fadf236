"""Compiled kernels, kept between runs.

tt-metal's cache must not be shared by two live processes, so each worker locks a numbered slot.
"""

from __future__ import annotations

import itertools
import os
import shutil
from contextlib import suppress
from pathlib import Path

from filelock import FileLock, Timeout

from opvary.targets.stack import home


class CacheSlot:
    """The first free slot, held until `release`."""

    def __init__(self, target: str) -> None:
        given = os.environ.get("TT_METAL_CACHE")
        slots = (Path(given).absolute() / "opvary" if given else home() / "kernels") / target
        slots.mkdir(parents=True, exist_ok=True)
        for number in itertools.count():
            self.path = slots / str(number)
            self._lock = _lock_of(self.path)
            with suppress(Timeout):
                self._lock.acquire()
                break
        self.path.mkdir(exist_ok=True)
        for other in slots.iterdir():
            if other.is_dir() and other != self.path:
                with suppress(Timeout, OSError), _lock_of(other):
                    self._copy_missing_from(other)

    def _copy_missing_from(self, idle: Path) -> None:
        """Cases reach a different worker each night; none should compile what another already has."""
        for kernel in idle.glob("*/kernels/*/*"):
            own = self.path / kernel.relative_to(idle)
            if not own.exists():
                shutil.copytree(kernel, own, ignore=shutil.ignore_patterns("*.xip.elf"))

    def release(self) -> None:
        self._lock.release()


def _lock_of(slot: Path) -> FileLock:
    return FileLock(slot.with_suffix(".lock"), timeout=0, thread_local=False)
