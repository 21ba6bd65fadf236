"""Tuning of the garbage collector and of malloc, for speed."""

import ctypes
import gc
import platform
from collections.abc import Iterator
from contextlib import contextmanager

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8  # glibc's malloc.h
_KEPT_BYTES = 2**29


@contextmanager
def collector_paused() -> Iterator[None]:
    """Disable the garbage collector for the duration of the block.

    Use it while creating many objects without cycles, which the collector would otherwise scan repeatedly.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def long_lived_objects() -> Iterator[None]:
    """Exempt all objects that exist at the end of the block from garbage collection.

    Use it around imports such as torch, whose objects live as long as the process.
    """
    with collector_paused():
        yield
        gc.freeze()


def keep_freed_memory() -> None:
    """Make glibc keep freed memory for reuse.

    By default it returns each large tensor to the system, so the next one has to fault in page by page.
    """
    if platform.system() == "Linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(_M_MMAP_THRESHOLD, _KEPT_BYTES)
        mallopt(_M_TRIM_THRESHOLD, _KEPT_BYTES)
        mallopt(_M_ARENA_MAX, 1)  # a thread's own arena would not keep it
