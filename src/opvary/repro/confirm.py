"""Running a script, to see whether it fails as its case did."""

from __future__ import annotations

import os
import re
import signal
import subprocess
import sys
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from opvary.errors import UserError
from opvary.repro.check import MARK
from opvary.result import Result
from opvary.result.cause import masked
from opvary.runner import boards
from opvary.runner.options import RunOptions
from opvary.runner.worker.failures import reason_of
from opvary.search.errors import death_of, said_by
from opvary.targets.environment import environment
from opvary.targets.kernel_cache import CacheSlot

_START_SECONDS = 300
_COMPARED = 160  # characters of ttnn's reason
_LAUNCH = "import resource, runpy, sys; resource.setrlimit(resource.RLIMIT_CORE, (0, 0)); {}runpy.run_path(sys.argv[1])"
_STAND_IN = "import opvary.targets.model as model; model.install(); "
_SIMULATOR_STOP = re.compile(r"ERROR: \w+:.*")


@dataclass(frozen=True)
class Ending:
    """How a script ended."""

    status: int
    output: str

    @property
    def said(self) -> str:
        if "Timeout (" in self.output:
            return "it hung"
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
            return said == "it hung"
        if result.outcome == "crash":
            return (death := death_of(result)) is not None and death in said
        words = masked(said_by(result).partition("\n")[0])[:_COMPARED]
        return bool(words) and words in said


def run_script(path: Path, options: RunOptions, result: Result, timeout: float) -> Ending:
    """In a process of its own, on the target, and on the board, where the case failed."""
    launch = _LAUNCH.format(_STAND_IN if options.target == "model" else "")
    with _device(options, result) as variables, tempfile.TemporaryDirectory(prefix="opvary-") as folder:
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
        ending = Ending(process.wait(), log.read_text(errors="replace") + ("\nTimeout (" if is_stuck else ""))
        is_wedged = ending.said == "it hung" or ending.status < 0
        if is_wedged and result.board and not options.no_reset and (problem := boards.reset(result.board)):
            print(f"opvary: the script stopped the board, and a reset failed: {problem}", file=sys.stderr)
    return ending


@contextmanager
def _device(options: RunOptions, result: Result) -> Iterator[dict[str, str]]:
    """The environment that opens the target, with its kernel cache and its board held."""
    variables = environment(options.target, options.arch)
    if options.target == "model":
        yield variables
        return
    if options.watcher:
        variables["TT_METAL_WATCHER"] = "5"
    cache = CacheSlot(options.target)
    pool = boards.BoardPool([result.board], uuid.uuid4().hex, options.busy_timeout) if result.board else None
    try:
        if pool:
            variables |= boards.board_environment(pool.acquire())
        yield variables | {"TT_METAL_CACHE": str(cache.path)}
    except boards.NoBoard as error:
        raise UserError(f"the script cannot be run: {error}") from None
    finally:
        cache.release()
        if pool:
            pool.release()
