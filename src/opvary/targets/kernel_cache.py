"""Compiled kernels, kept between runs.

tt-metal's cache must not be shared by two live processes, so each worker locks a numbered slot.
"""

from __future__ import annotations

import itertools
import math
import os
import shutil
import time
from contextlib import suppress
from pathlib import Path

from filelock import FileLock, Timeout

from opvary.targets.stack import home

_REWRITTEN = "*.xip.elf"  # at every use
_SETTLED_SECONDS = 60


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
                with suppress(OSError):  # a slot that cannot be read lends nothing
                    self._copy_missing_from(other)

    def _copy_missing_from(self, other: Path) -> None:
        """Cases reach a different worker each night; none should compile what another already has."""
        try:
            with _lock_of(other):
                self._copy(other, built_before=math.inf)
        except Timeout:  # its worker is alive, so take only what it is no longer writing
            self._copy(other, built_before=time.time() - _SETTLED_SECONDS)

    def _copy(self, other: Path, built_before: float) -> None:
        """Each kernel appears whole or not at all: tt-metal would trust half a binary."""
        incoming = self.path / ".incoming"
        for kernel in other.glob("*/kernels/*/*"):
            own = self.path / kernel.relative_to(other)
            if own.exists():
                continue
            shutil.rmtree(incoming, ignore_errors=True)
            with suppress(OSError):  # then it is compiled instead
                shutil.copytree(kernel, incoming, ignore=shutil.ignore_patterns(_REWRITTEN))
                files = (it for it in kernel.rglob("*") if it.is_file() and not it.match(_REWRITTEN))
                if all(it.stat().st_mtime < built_before for it in files):
                    own.parent.mkdir(parents=True, exist_ok=True)
                    incoming.rename(own)

    def release(self) -> None:
        self._lock.release()


def _lock_of(slot: Path) -> FileLock:
    return FileLock(slot.with_suffix(".lock"), timeout=0, thread_local=False)
