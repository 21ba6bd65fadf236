"""The runner's side of a worker: sending requests, and detecting crashes, hangs and excessive memory use."""

from __future__ import annotations

import fcntl
import os
import re
import select
import shutil
import signal
import socket
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from opvary.cleanup import ScratchFolder
from opvary.data.reason import Reason, make_reason
from opvary.data.result import Outcome
from opvary.errors import UserError
from opvary.runner import protocol
from opvary.runner.limits import total_memory
from opvary.runner.supervisor import Supervisor

_POLL_SECONDS = 0.2
_LOG_HEAD_BYTES, _LOG_TAIL_BYTES = 100, 16_000
_CLOSING_SECONDS = 20
_SIMULATOR_LIMIT = re.compile(
    r"ERROR: ((?:Unsupported|Unimplemented|Untested)\w*|MissingSpecification|AssertionFailure)(.*)"
)
_SIMULATOR_FAULT = re.compile(r"ERROR: (\w+:.*)")


class WorkerLost(Exception):
    """The worker gave no answer. On a `hang` it is still alive, so that it can be examined."""

    def __init__(self, outcome: Outcome, reason: Reason) -> None:
        super().__init__(str(reason))
        self.outcome = outcome
        self.reason = reason


class WorkerProcess:
    """A worker in its own process, which answers one request at a time."""

    def __init__(self, supervisor: Supervisor, environment: dict[str, str]) -> None:
        self.folder = Path(tempfile.mkdtemp(dir=supervisor.scratch))  # ttnn writes into the current folder
        self.log_path = self.folder / "worker.log"
        self.log_path.touch()
        self._supervisor = supervisor
        self._log_start, self._log_head = 0, b""
        self._request_id = 0
        self._exit_code: int | None = None
        self._channel, worker_end = socket.socketpair()
        for end in (self._channel, worker_end):
            end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2**22)
        with worker_end:
            self.pid = supervisor.spawn(worker_end, environment, self.folder, self.log_path)

    def send(self, method: str, *args: Any, timeout: float, hang_timeout: float | None = None) -> None:
        """Start a `Session` method in the worker. `hang_timeout` is a second limit, which excludes compilation."""
        self._request_id += 1
        with self.log_path.open("rb") as file:
            self._log_head, self._log_start = file.read(_LOG_HEAD_BYTES), file.seek(0, os.SEEK_END)
        self._channel.settimeout(timeout)
        with suppress(TimeoutError, ConnectionError):  # `receive` reports the hang or the crash
            protocol.send(self._channel, (self._request_id, method, args))
        self._timeout, self._deadline = timeout, time.monotonic() + timeout
        self._hang_timeout, self._last_compiling = hang_timeout, time.monotonic()

    def receive(self) -> Any:
        """Wait for the last request's return value. Raises `WorkerLost`."""
        try:
            self._wait()
            request_id, answer = protocol.receive(self._channel)
        except TimeoutError:
            raise WorkerLost("hang", make_reason("timeout", seconds=float(self._timeout))) from None
        except (EOFError, ConnectionError):
            raise self._cause_of_death() from None
        if request_id != self._request_id:
            raise WorkerLost("crash", make_reason("worker_out_of_step"))
        if isinstance(answer, UserError):
            raise answer
        return answer

    def has_answered(self) -> bool:
        return bool(select.select([self._channel], [], [], 0)[0])

    def _wait(self) -> None:
        """Block until an answer is ready. Raise if the worker dies, times out or uses too much memory."""
        while not select.select([self._channel], [], [], _POLL_SECONDS)[0]:
            if self._supervisor.has_exited():
                raise EOFError
            if time.monotonic() > self._deadline:
                raise TimeoutError
            with suppress(psutil.Error):
                if self._hang_timeout and psutil.Process(self.pid).children():
                    self._last_compiling = time.monotonic()
                if self._hang_timeout and time.monotonic() > self._last_compiling + self._hang_timeout:
                    raise WorkerLost("hang", make_reason("timeout", seconds=self._hang_timeout))
                if psutil.Process(self.pid).memory_info().rss > total_memory() // 2:
                    raise WorkerLost("out_of_memory", make_reason("worker_memory"))

    def log(self) -> str:
        """Return the end of what the worker has printed since the last request."""
        with self.log_path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH)  # the supervisor may be truncating it
            was_cut = file.read(len(self._log_head)) != self._log_head
            start = 0 if was_cut else self._log_start
            file.seek(max(start, self.log_path.stat().st_size - _LOG_TAIL_BYTES))
            return re.sub(r"\nExtension modules: .*\n", "", file.read().decode(errors="replace"))

    def _cause_of_death(self) -> WorkerLost:
        """Return the error that explains the worker's death, from its exit code and its log."""
        code = self._exit_code = self._supervisor.reap(grace=5)
        log = self.log()
        if code == 1 and (limit := _SIMULATOR_LIMIT.search(log)):
            return WorkerLost("sim_limit", make_reason("simulator_stopped", text=limit[1] + limit[2]))
        if code == 1 and (fault := _SIMULATOR_FAULT.search(log)):
            return WorkerLost("crash", make_reason("simulator_stopped", text=fault[1]))
        if code == -signal.SIGKILL or "bad_alloc" in log:
            return WorkerLost("out_of_memory", make_reason("worker_killed"))
        errors = re.findall(r"(?:what\(\):|TT_FATAL|TT_THROW)\s*(.*)", log)
        frame = re.search(r'File "[^"]*?([^/"]+)", line (\d+) in (?!call\b|__call__\b)', log)
        place = f" at {frame[1]}:{frame[2]}" if frame else ""
        text = place + (f": {errors[-1][:400]}" if errors else "")
        if code < 0:
            return WorkerLost(
                "crash", make_reason("worker_died", signal=signal.Signals(-code).name, text=text)
            )
        return WorkerLost("crash", make_reason("worker_exited", status=code, text=text))

    def stop(self, *, gently: bool) -> None:
        """End the worker and delete its folder. With `gently`, an idle worker closes its device first."""
        self._channel.close()
        if self._exit_code is None:
            self._exit_code = self._supervisor.reap(grace=_CLOSING_SECONDS if gently else 0)
        with suppress(OSError):  # in case the supervisor itself was killed
            if not self._supervisor.is_alive:
                os.killpg(self.pid, signal.SIGKILL)
        shutil.rmtree(self.folder, ignore_errors=True)


class WorkerInProcess:
    """A worker for `--in-process`, which takes the same requests with no isolation and no timeout."""

    def __init__(self, environment: dict[str, str]) -> None:
        from opvary.runner.worker.session import Session

        self.pid = os.getpid()
        self._scratch = ScratchFolder()
        self.folder = self._scratch.path
        self.session = Session()
        self._outer_environment = dict(os.environ)
        _set_environment(environment)

    def send(self, method: str, *args: Any, timeout: float, hang_timeout: float | None = None) -> None:
        self._request = method, args

    def receive(self) -> Any:
        method, args = self._request
        outer = os.getcwd()
        os.chdir(self.folder)
        try:
            return getattr(self.session, method)(*args)
        finally:
            os.chdir(outer)

    def has_answered(self) -> bool:
        return True

    def log(self) -> str:
        return ""

    def stop(self, *, gently: bool) -> None:
        self.session.close()
        _set_environment(self._outer_environment)
        self._scratch.remove()


def _set_environment(variables: dict[str, str]) -> None:
    os.environ.clear()
    os.environ.update(variables)
