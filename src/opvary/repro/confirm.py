"""Running a script, to see whether it fails as its case did."""

from __future__ import annotations

import os
import re
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from opvary.repro.check import MARK
from opvary.result import Result
from opvary.result.cause import masked
from opvary.runner.device import WAITING, Device, DeviceLost
from opvary.runner.worker.failures import DEVICE_TIMEOUT, reason_of
from opvary.search.errors import death_of, said_by

_START_SECONDS = 300
_COMPARED = 160  # characters of ttnn's reason
_LAUNCH = "import resource, runpy, sys; resource.setrlimit(resource.RLIMIT_CORE, (0, 0)); {}runpy.run_path(sys.argv[1])"
_HUNG = "it hung"
_STAND_IN = "import opvary.targets.model as model; model.install({!r}); "
_SIMULATOR_STOP = re.compile(r"ERROR: \w+:.*")


@dataclass(frozen=True)
class Ending:
    """How a script ended."""

    status: int
    output: str

    @property
    def said(self) -> str:
        if "Timeout (" in self.output or DEVICE_TIMEOUT in self.output:
            return _HUNG
        if found := re.search(f"^{MARK}.*", self.output, re.MULTILINE) or _SIMULATOR_STOP.search(self.output):
            return found[0]
        if self.status < 0:
            return f"it died of {signal.Signals(-self.status).name}"
        raised = re.search(r"^[\w.]*(?:Error|Exception|NotModelled): (?s:.*)", self.output, re.MULTILINE)
        if raised and self.status:
            return reason_of(RuntimeError(raised[0].partition("\nnanobind:")[0]))
        return f"it exited with status {self.status}"

    def is_like(self, result: Result, expected: str) -> bool:
        """`expected` is what the script's check says of the kernel's own output."""
        said = masked(self.said)
        if not self.status:
            return False
        if result.outcome in ("wrong", "imprecise"):
            return said == masked(expected)
        if result.outcome == "hang":
            return said == _HUNG
        if result.outcome == "crash":
            return (death := death_of(result)) is not None and death in said
        words = masked(said_by(result).partition("\n")[0])[:_COMPARED]
        return bool(words) and words in said


def run_script(path: Path, device: Device, timeout: float) -> Ending:
    """In a process of its own, on the target, and on the board that `device` holds."""
    launch = _LAUNCH.format(_STAND_IN.format(device.options.arch) if device.options.target == "model" else "")
    try:
        variables = device.vacated()
    except DeviceLost as lost:
        return Ending(1, f"Error: it was not run: {lost}")
    with tempfile.TemporaryDirectory(prefix="opvary-") as folder:
        log = Path(folder, "output")
        with log.open("wb") as output:
            process = subprocess.Popen(
                [sys.executable, "-u", "-c", launch, path.resolve()],
                cwd=folder,  # ttnn writes into the current one
                env=variables | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        try:
            with suppress(subprocess.TimeoutExpired):
                process.wait(timeout + _START_SECONDS)
            is_stuck = process.returncode is None
        finally:
            with suppress(OSError):  # with its compilers
                os.killpg(process.pid, signal.SIGKILL)
        ending = Ending(process.wait(), log.read_text(errors="replace"))
    if is_stuck and WAITING in ending.output:
        return Ending(1, "Error: it waited for a board that another process holds")
    ending = Ending(ending.status, f"{ending.output}\nTimeout (") if is_stuck else ending
    if ending.said == _HUNG or ending.status < 0:
        device.recover(is_hung=ending.said == _HUNG)
    return ending
