"""Buffer addresses on the `model` target. As in ttnn, the address of a freed buffer is used again."""

import bisect
import math

_FIRST_ADDRESS = 1 << 20  # 0 would mean that a tensor has no buffer
_ALIGNMENT = 64


class Allocator:
    """A first-fit allocator of unlimited memory."""

    def __init__(self) -> None:
        self._free: list[tuple[int, float]] = [(_FIRST_ADDRESS, math.inf)]  # starts and ends, in order
        self._released: list[range] = []

    def allocate(self, size: int) -> range:
        """Return the lowest free block of at least `size` bytes."""
        while self._released:
            self._merge(self._released.pop())
        size = max(size + -size % _ALIGNMENT, _ALIGNMENT)
        index = next(index for index, (start, end) in enumerate(self._free) if end - start >= size)
        start, end = self._free[index]
        self._free[index : index + 1] = [(start + size, end)] if start + size < end else []
        return range(start, start + size)

    def release(self, block: range) -> None:
        """Free a block. This only queues it, because the garbage collector may call it during `allocate`."""
        self._released.append(block)

    def _merge(self, block: range) -> None:
        """Add a block to the free list, joined with its neighbours."""
        start, end = block.start, float(block.stop)
        index = bisect.bisect(self._free, (start, end))
        if self._free[index][0] == end:
            end = self._free.pop(index)[1]
        if index and self._free[index - 1][1] == start:
            index -= 1
            start = self._free.pop(index)[0]
        self._free.insert(index, (start, end))


ALLOCATOR = Allocator()
