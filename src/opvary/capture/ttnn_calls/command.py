"""Running a command so that its ttnn opens a chosen target, and recording its calls."""

from __future__ import annotations

import json
import math
import os
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from opvary.capture.ttnn_calls.journal import CallCounter, JournalReader
from opvary.capture.ttnn_calls.watchdog import Watchdog
from opvary.cleanup import ScratchFolder
from opvary.data.mesh import MeshShape
from opvary.errors import UserError
from opvary.targets.environment import CacheSlot, environment

_STARTUP = Path(__file__).with_name("startup")
_POLL_SECONDS = 0.5
_GRACE_SECONDS = 3  # for a ttnn call to end, once the command is interrupted
_CLEANUP_SECONDS = 20


@dataclass(frozen=True)
class CommandResult:
    """A command's exit status, and the ttnn calls that it made."""

    status: int  # as a shell reports it: 128 + N after signal N
    counter: CallCounter


class Monitor:
    """Watches a command while it runs. `startup` is as for `child.start`."""

    def __init__(self, startup: tuple[str, dict[str, Any]] | None = None) -> None:
        self.startup = startup
        self.variables: dict[str, str] = {}  # added to the command's environment
        self.is_interrupted = False

    def poll(self, process: subprocess.Popen[bytes]) -> bool:
        """Look at the command, about twice a second, and return whether to kill it."""
        return False


def run_command(
    words: Sequence[str],
    target: str,
    arch: str,
    mesh: MeshShape | None = None,
    *,
    board: str | None = None,
    on_calls: Callable[[CallCounter], object] | None = None,
    compiles: bool = False,
    stdout: Any = None,
    monitor: Monitor | None = None,
) -> CommandResult:
    """Run a command on `target` and wait for it to end.

    Its ttnn calls are recorded only if `on_calls` is given. That is called whenever there are new ones.
    """
    if on_calls and target == "model":
        raise UserError(
            "calls can be captured only from real ttnn, not from the `model` target; use --target dry"
        )
    with ExitStack() as cleanup:
        folder = cleanup.enter_context(ScratchFolder())
        settings: dict[str, Any] = {"target": target, "arch": arch, "cache": None, "dispatches": compiles}
        if target != "model":
            slot = CacheSlot(target)
            cleanup.callback(slot.release)
            settings["cache"] = str(slot.path)
        variables = _program_environment(target, arch, mesh, board, compiles=compiles)
        if monitor:
            settings["startup"] = monitor.startup
            variables |= monitor.variables
        variables.setdefault("TT_METAL_LOGS_PATH", str(folder))  # the default is the current folder
        variables["OPVARY_EXEC"] = json.dumps(settings | {"journal": str(folder) if on_calls else None})
        variables["PYTHONPATH"] = os.pathsep.join(filter(None, [str(_STARTUP), variables.get("PYTHONPATH")]))
        watchdog = cleanup.enter_context(Watchdog(folder))
        try:
            process = subprocess.Popen(words, env=variables, stdout=stdout)
        except OSError as error:
            raise UserError(f"{words[0]}: cannot be run: {error.strerror}") from None
        watchdog.watch(process.pid)
        interrupts = _InterruptHandler(process, cleanup)
        journal = JournalReader(folder)
        reported = 0
        while process.returncode is None:
            with suppress(subprocess.TimeoutExpired):
                process.wait(_POLL_SECONDS)
            journal.read_new_entries()
            if on_calls and len(journal.counter) > reported:
                reported = len(journal.counter)
                on_calls(journal.counter)
            is_overdue = time.monotonic() > interrupts.deadline
            if (is_overdue and journal.counter.unfinished_calls()) or (monitor and monitor.poll(process)):
                interrupts.kill()
            elif (
                is_overdue and monitor
            ):  # the signal may have reached only opvary, which still owes an answer
                interrupts.pass_on()
        if monitor:
            monitor.is_interrupted = interrupts.deadline < math.inf
        status = process.returncode if process.returncode >= 0 else 128 - process.returncode
        if status:
            journal.counter.record_stop(f"the command ended with status {status}")
        elif interrupts.deadline < math.inf:
            journal.counter.record_stop("the command was interrupted")
        elif any(map(_is_running, journal.process_ids())):
            journal.counter.record_stop("one of the command's processes was still running when it ended")
        elif journal.counter.unfinished_calls():
            journal.counter.record_stop("one of the command's processes ended during a ttnn call")
        elif not journal.exited.issuperset(journal.process_ids()):
            journal.counter.record_stop("one of the command's processes was killed, or failed")
        return CommandResult(status, journal.counter)


def _program_environment(
    target: str, arch: str, mesh: MeshShape | None, board: str | None, *, compiles: bool
) -> dict[str, str]:
    """Return the target's environment, without the settings that silence opvary's own workers."""
    variables = environment(target, arch, mesh, board=board)
    if "LOGURU_LEVEL" not in os.environ:
        variables.pop("LOGURU_LEVEL", None)
    if "TT_LOGGER_LEVEL" not in os.environ:
        variables["TT_LOGGER_LEVEL"] = "warn"
        if target == "dry" and not compiles:
            # Without dispatch, the "Metal" category warns about buffers that the mock never allocated.
            variables.setdefault("TT_LOGGER_TYPES", "Op,TTNN")
    return variables


def _is_running(process_id: int) -> bool:
    try:
        return psutil.Process(process_id).status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


class _InterruptHandler:
    """Handles SIGINT and SIGTERM while the command runs.

    The command gets Ctrl-C from the terminal. A hung ttnn call ignores it, so a second signal kills the
    command. Its children are killed too, since a hung one would hold the device forever.
    """

    def __init__(self, process: subprocess.Popen[bytes], cleanup: ExitStack) -> None:
        self.deadline = math.inf
        self._process, self._was_passed_on = process, False
        self._children: list[psutil.Process] = []
        cleanup.callback(self.kill)
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                cleanup.callback(signal.signal, number, signal.signal(number, self._interrupt))

    def _interrupt(self, number: int, _: Any) -> None:
        if self.deadline < math.inf:
            self.kill()
            return
        self.deadline = time.monotonic() + _GRACE_SECONDS
        self._find_children()
        if number != signal.SIGINT:
            self._process.send_signal(number)

    def pass_on(self) -> None:
        """Interrupt the command, which is still running after its grace period. The next time, kill it."""
        if self._was_passed_on:
            self.kill()
        else:
            self._was_passed_on, self.deadline = True, time.monotonic() + _CLEANUP_SECONDS
            self._process.send_signal(signal.SIGINT)

    def _find_children(self) -> None:
        if self._process.returncode is None:
            with suppress(psutil.Error):
                self._children += psutil.Process(self._process.pid).children(recursive=True)

    def kill(self) -> None:
        self._find_children()
        self._process.kill()
        for child in self._children:
            with suppress(psutil.Error):
                child.kill()
