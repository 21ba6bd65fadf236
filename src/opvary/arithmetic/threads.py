"""Blocks of a product on several cores.

A step of the matrix unit lasts microseconds, too short for torch's own threads. So each thread takes whole
blocks, which are cut the same way for any number of threads: the bits do not depend on the machine.
"""

import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch

Item = TypeVar("Item")
Made = TypeVar("Made")
_MAX_THREADS = 4  # each step takes Python's lock, so many more would only queue for it
_count = min(os.cpu_count() or 1, _MAX_THREADS)


def use_threads(count: int) -> None:
    global _count
    _count = min(count, _MAX_THREADS)


def in_threads(work: Callable[[Item], Made], items: Iterable[Item]) -> list[Made]:
    items = list(items)
    if min(_count, len(items)) < 2:
        return [work(item) for item in items]
    with ThreadPoolExecutor(_count, initializer=torch.set_num_threads, initargs=(1,)) as pool:
        return list(pool.map(work, items))
