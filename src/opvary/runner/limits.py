"""How large and how slow a case may be, and how many may run at once."""

import heapq
import itertools
import os
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil

# Each element exists in its own dtype on both sides, in float64 for the reference, and in the verdict.
_BYTES_PER_ELEMENT = 48
_WORKER_BYTES = 2 * 2**30  # a pytest process, a worker with its simulator, and the compiler
_DRY_ELEMENTS = 2**34  # 32 GiB of bfloat16, the whole of a Blackhole's DRAM
# Seconds that any case gets, mostly for compiling; and cost units per second, a tenth of what two cores do.
_TIMEOUTS = {"card": (180, 1e9), "sim": (300, 2e6), "dry": (180, 1e9), "model": (60, 5e7)}


@cache
def total_memory() -> int:
    """Return the machine's memory in bytes, or the container's limit if that is less."""
    total = psutil.virtual_memory().total
    with suppress(OSError, ValueError):
        total = min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return total


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def element_limit(*, with_values: bool) -> int:
    """Return how many elements a case's inputs and outputs may have: with values, a quarter of the memory."""
    return total_memory() // 4 // _BYTES_PER_ELEMENT if with_values else _DRY_ELEMENTS


def affordable_workers(case_elements: Iterable[int]) -> int:
    """Return how many simulators to run at once: one for each core and case, if the largest cases fit in memory."""
    available = min(psutil.virtual_memory().available, total_memory())
    limit = element_limit(with_values=True)
    largest = heapq.nlargest(cores(), (min(elements, limit) for elements in case_elements))
    needs = itertools.accumulate(_WORKER_BYTES + elements * _BYTES_PER_ELEMENT for elements in largest)
    return max(sum(need <= available for need in needs), 1)


def default_timeout(target: str, cost: int) -> float:
    """Return the seconds after which a case of this cost counts as hung."""
    base, speed = _TIMEOUTS[target]
    return round(base + cost / speed)
