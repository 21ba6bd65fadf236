"""A stand-in for ttnn's real-time profiler, written from its source. No card has been tried.

As there, each device op takes the next id, and its record holds 16 bits of it, timestamps in cycles and a
frequency in cycles per nanosecond. Records come in batches, later, on another thread.
"""

import threading
from types import SimpleNamespace

FREQUENCY, CYCLES = 1.35, 2700  # 2 microseconds


class Profiler:
    def __init__(self, first_id=1, delay=0.02):
        self.next_id, self.delay, self.is_active = first_id, delay, True
        self.callbacks = {}
        self.device = SimpleNamespace(
            IsProgramRealtimeProfilerActive=lambda: self.is_active,
            RegisterProgramRealtimeProfilerCallback=self._register,
            UnregisterProgramRealtimeProfilerCallback=self.callbacks.pop,
        )
        self._ttnn = SimpleNamespace(get_device_operation_id=lambda: self.next_id)

    def _register(self, callback):
        self.callbacks[id(callback)] = callback
        return id(callback)

    def launch(self, cycles=(CYCLES,), is_dropped=False):
        """Run a device op that takes these cycles on each chip."""
        common = {"runtime_id": self.next_id & 0xFFFF, "start_timestamp": 10**12, "frequency": FREQUENCY}
        records = [
            SimpleNamespace(chip_id=chip, end_timestamp=10**12 + taken, **common)
            for chip, taken in enumerate(cycles)
        ]
        self.next_id += 1
        batch = SimpleNamespace(records=[] if is_dropped else records, dropped=len(records) * is_dropped)
        for callback in self.callbacks.values():
            threading.Timer(self.delay, callback, [batch]).start()


def install(ttnn):
    """Give the `model` target a profiler that times `multiply`."""
    profiler, multiply = Profiler(), ttnn.multiply

    def timed(*args, **kwargs):
        profiler.launch()
        return multiply(*args, **kwargs)

    ttnn.multiply, ttnn.device, ttnn._ttnn = timed, profiler.device, profiler._ttnn
