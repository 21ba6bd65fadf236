"""What the further probes cost on the simulator, from one run of SSD whose kernel cache may be cold.

usage: python benchmarks/probes.py [--arch wormhole] [--every N] [--report-dir DIR]

Times are the processor time of this process and its worker. The compiler's is counted apart.
"""

import argparse
import time
from collections import Counter
from pathlib import Path
from typing import Any
from unittest import mock

import psutil

from opvary.data.store import RunInfo, RunWriter, new_run_folder
from opvary.files import bundled_folder
from opvary.inputs.variation_file import load_variations
from opvary.ops.cost import cost
from opvary.runner.device import WorkerDevice
from opvary.runner.options import RunOptions
from opvary.runner.protocol import Job, Reply
from opvary.runner.runner import Runner

FIRST, FURTHER, CONTEXT, FIXES = "First probes", "Further probes", "Context probes", "Trying fixes"


class MeteredDevice(WorkerDevice):
    """Charges the time since the last reply to the job that has just replied."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.jobs: Counter[str] = Counter()
        self.working: dict[str, float] = dict.fromkeys((FIRST, FURTHER, CONTEXT, FIXES), 0.0)
        self.compiling = dict(self.working)
        self._part, self._last_case = FIRST, ""
        self.open()
        self._before = self._seconds()

    def _seconds(self) -> tuple[float, float]:
        if self._worker is None:
            raise SystemExit(f"{self._last_case} ended the worker, whose times are lost with it")
        times = psutil.Process(self._worker.pid).cpu_times()
        return time.process_time() + times.user + times.system, times.children_user + times.children_system

    def renew(self, *, other_board: bool = False) -> None:
        """Replace the worker, whose own times start from zero."""
        super().renew(other_board=other_board)
        self._before = time.process_time(), 0.0

    def execute(self, job: Job, case: str, timeout: float) -> Reply:
        super().submit(job, case, timeout)
        self._part = CONTEXT if job.fresh_kernels else FIXES
        return self.collect()

    def submit(self, job: Job, case: str, timeout: float) -> None:
        self._part, self._last_case = FURTHER if case == self._last_case else FIRST, case
        super().submit(job, case, timeout)

    def collect(self) -> Reply:
        reply, now = super().collect(), self._seconds()
        self.jobs[self._part] += 1
        self.working[self._part] += now[0] - self._before[0]
        self.compiling[self._part] += now[1] - self._before[1]
        self._before = now
        return reply


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--arch", default="blackhole")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="run only every Nth case, by cost")
    parser.add_argument("--report-dir", type=Path, help="where the run is stored")
    args = parser.parse_args()
    options = RunOptions(target="sim", arch=args.arch, no_retry=True)
    suite = sorted(load_variations([bundled_folder("variations") / "ssd300_vgg16.json"]), key=cost)
    info = RunInfo(target="sim", chip=args.arch)
    with (
        mock.patch("opvary.runner.runner.WorkerDevice", MeteredDevice),
        Runner(options) as runner,
        RunWriter(args.report_dir or new_run_folder("sim"), info) as writer,
    ):
        device: Any = runner.device
        for variation in suite[:: args.every]:
            writer.append(runner.run(variation).result)
    print("| Part | Jobs | Seconds | Compiler's seconds |\n|---|--:|--:|--:|")
    for part, seconds in device.working.items():
        print(f"| {part} | {device.jobs[part]} | {seconds:.1f} | {device.compiling[part]:.1f} |")
    print(f"\nAll against the first probes: {sum(device.working.values()) / device.working[FIRST]:.2f}")
    totals = {part: device.working[part] + device.compiling[part] for part in device.working}
    added = sum(totals.values()) / (sum(totals.values()) - totals[CONTEXT])
    print(f"With the compiler's time, all against all but the context probes: {added:.2f}")


if __name__ == "__main__":
    main()
