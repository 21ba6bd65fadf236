"""How many threads torch uses for a live check's own work."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def sparing_threads(target: str) -> Iterator[None]:
    """Beside the simulator, use one thread inside the block, and give the program its own number back.

    The tensors that a simulator can compute are so small that more threads only spin while they wait.
    """
    threads = torch.get_num_threads()
    if target != "sim" or threads == 1:
        yield
        return
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
