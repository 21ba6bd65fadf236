"""Ways to spare a process needless work on its memory."""

import ctypes
import gc
import platform
from collections.abc import Iterator
from contextlib import contextmanager

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8  # glibc's malloc.h
_KEPT_BYTES = 2**29


@contextmanager
def collector_paused() -> Iterator[None]:
    """For making much that holds no cycles, such as results: the collector would walk it again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def long_lived_objects() -> Iterator[None]:
    """For making what lives as long as the process, such as torch: the collector never has to walk it."""
    with collector_paused():
        yield
        gc.freeze()


def keep_freed_memory() -> None:
    """glibc hands each large tensor back to the system, so the next one faults in page by page."""
    if platform.system() == "Linux" and (tune := getattr(ctypes.CDLL(None), "mallopt", None)):
        tune(_M_MMAP_THRESHOLD, _KEPT_BYTES)
        tune(_M_TRIM_THRESHOLD, _KEPT_BYTES)
        tune(_M_ARENA_MAX, 1)  # a thread's own arena would not keep it
