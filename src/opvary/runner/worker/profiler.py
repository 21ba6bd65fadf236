"""The time that a call's programs take on a card, from ttnn's real-time profiler."""

from __future__ import annotations

import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_ID_COUNT = 2**16  # a record keeps only the low bits of its device op's id
_DELIVERY_SECONDS = 1.0
_MAX_MISSES = 3  # in a row, after which waiting would only slow the run


class RealtimeProfiler:
    """Collects the profiler's records. They arrive late and on another thread, so they are matched by id."""

    def __init__(self, ttnn: Any) -> None:
        self._ttnn = ttnn
        self._arrival = threading.Condition()
        self._seconds: dict[int, dict[int, float]] = defaultdict(dict)  # by chip, and then by id
        self._watched: set[int] = set()
        self._misses = 0
        self._handle = ttnn.device.RegisterProgramRealtimeProfilerCallback(self._collect)

    @classmethod
    def if_active(cls, ttnn: Any) -> RealtimeProfiler | None:
        """Start collecting from the open device, or return None if its profiler is not running."""
        is_active = getattr(vars(ttnn).get("device"), "IsProgramRealtimeProfilerActive", None)
        return cls(ttnn) if is_active and is_active() else None

    def close(self) -> None:
        self._ttnn.device.UnregisterProgramRealtimeProfilerCallback(self._handle)

    def _collect(self, batch: Any) -> None:
        with self._arrival:
            for record in batch.records:
                cycles = record.end_timestamp - record.start_timestamp
                if cycles > 0 and record.frequency > 0:  # in cycles per nanosecond
                    self._seconds[record.chip_id][record.runtime_id % _ID_COUNT] = (
                        cycles / record.frequency / 1e9
                    )
            self._arrival.notify()

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Make the device ops inside the block the ones that `seconds` measures."""
        with self._arrival:
            for by_id in self._seconds.values():
                by_id.clear()
        first = self._ttnn._ttnn.get_device_operation_id()
        yield
        self._watched = {
            number % _ID_COUNT for number in range(first, self._ttnn._ttnn.get_device_operation_id())
        }

    def seconds(self) -> float | None:
        """Return the total time of the watched ops on the slowest chip, or None unless every one was reported."""
        if not self._watched:
            return None
        patience = _DELIVERY_SECONDS if self._misses < _MAX_MISSES else 0
        with self._arrival:
            if not self._arrival.wait_for(self._has_all_records, patience):
                self._misses += 1
                return None
            self._misses = 0
            return max(sum(by_id[number] for number in self._watched) for by_id in self._seconds.values())

    def _has_all_records(self) -> bool:
        return bool(self._seconds) and all(self._watched <= by_id.keys() for by_id in self._seconds.values())
