"""A worker as its owner sees it: something that answers, dies, hangs or eats all the memory."""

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
    def __init__(self, supervisor: Supervisor, environment: dict[str, str]) -> None:
        self.folder = Path(tempfile.mkdtemp(dir=supervisor.scratch))  # ttnn writes into the current folder
        self.log_path = self.folder / "worker.log"
        self.log_path.touch()
        self._supervisor = supervisor
        self._log_start, self._log_head = 0, b""
        self._ticket = 0
        self._exit_code: int | None = None
        self._channel, theirs = socket.socketpair()
        for end in (self._channel, theirs):
            end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2**22)
        with theirs:
            self.pid = supervisor.spawn(theirs, environment, self.folder, self.log_path)

    def send(self, method: str, *args: Any, timeout: float, patience: float | None = None) -> None:
        """Start a `Session` method in the worker. `patience` is a second limit, which waits for compilers."""
        self._ticket += 1
        with self.log_path.open("rb") as file:
            self._log_head, self._log_start = file.read(_LOG_HEAD_BYTES), file.seek(0, os.SEEK_END)
        self._channel.settimeout(timeout)
        with suppress(TimeoutError, ConnectionError):  # `receive` finds out what became of it
            protocol.send(self._channel, (self._ticket, method, args))
        self._timeout, self._deadline = timeout, time.monotonic() + timeout
        self._patience, self._compiled = patience, time.monotonic()

    def receive(self) -> Any:
        """What that method returns. Raises `WorkerLost`."""
        try:
            self._wait()
            ticket, answer = protocol.receive(self._channel)
        except TimeoutError:
            raise WorkerLost("hang", make_reason("timeout", seconds=float(self._timeout))) from None
        except (EOFError, ConnectionError):
            raise self._cause_of_death() from None
        if ticket != self._ticket:
            raise WorkerLost("crash", make_reason("worker_out_of_step"))
        if isinstance(answer, UserError):
            raise answer
        return answer

    def has_answered(self) -> bool:
        return bool(select.select([self._channel], [], [], 0)[0])

    def _wait(self) -> None:
        while not select.select([self._channel], [], [], _POLL_SECONDS)[0]:
            if self._supervisor.has_exited():
                raise EOFError
            if time.monotonic() > self._deadline:
                raise TimeoutError
            with suppress(psutil.Error):
                if self._patience and psutil.Process(self.pid).children():
                    self._compiled = time.monotonic()
                if self._patience and time.monotonic() > self._compiled + self._patience:
                    raise WorkerLost("hang", make_reason("timeout", seconds=self._patience))
                if psutil.Process(self.pid).memory_info().rss > total_memory() // 2:
                    raise WorkerLost("out_of_memory", make_reason("worker_memory"))

    def log(self) -> str:
        """The end of what the worker has printed since the last request."""
        with self.log_path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH)  # the supervisor may be cutting it
            was_cut = file.read(len(self._log_head)) != self._log_head
            start = 0 if was_cut else self._log_start
            file.seek(max(start, self.log_path.stat().st_size - _LOG_TAIL_BYTES))
            return re.sub(r"\nExtension modules: .*\n", "", file.read().decode(errors="replace"))

    def _cause_of_death(self) -> WorkerLost:
        code = self._exit_code = self._supervisor.reap(grace=5)
        log = self.log()
        if code == 1 and (limit := _SIMULATOR_LIMIT.search(log)):
            return WorkerLost("sim_limit", make_reason("simulator_stopped", text=limit[1] + limit[2]))
        if code == 1 and (fault := _SIMULATOR_FAULT.search(log)):
            return WorkerLost("crash", make_reason("simulator_stopped", text=fault[1]))
        if code == -signal.SIGKILL or "bad_alloc" in log:
            return WorkerLost("out_of_memory", make_reason("worker_killed"))
        said = re.findall(r"(?:what\(\):|TT_FATAL|TT_THROW)\s*(.*)", log)
        where = re.search(r'File "[^"]*?([^/"]+)", line (\d+) in (?!call\b|__call__\b)', log)
        place = f" at {where[1]}:{where[2]}" if where else ""
        text = place + (f": {said[-1][:400]}" if said else "")
        if code < 0:
            return WorkerLost(
                "crash", make_reason("worker_died", signal=signal.Signals(-code).name, text=text)
            )
        return WorkerLost("crash", make_reason("worker_exited", status=code, text=text))

    def stop(self, *, gently: bool) -> None:
        """`gently` lets an idle worker close its device first."""
        self._channel.close()
        if self._exit_code is None:
            self._exit_code = self._supervisor.reap(grace=_CLOSING_SECONDS if gently else 0)
        with suppress(OSError):  # in case the supervisor itself was killed
            if not self._supervisor.is_alive:
                os.killpg(self.pid, signal.SIGKILL)
        shutil.rmtree(self.folder, ignore_errors=True)


class WorkerInProcess:
    """`--in-process`: the same requests, with no isolation and no timeout."""

    def __init__(self, environment: dict[str, str]) -> None:
        from opvary.runner.worker.session import Session

        self.pid = os.getpid()
        self.folder = Path(tempfile.mkdtemp(prefix="opvary-"))
        self.session = Session()
        self._outer_environment = dict(os.environ)
        _set_environment(environment)

    def send(self, method: str, *args: Any, timeout: float, patience: float | None = None) -> None:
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
        shutil.rmtree(self.folder, ignore_errors=True)


def _set_environment(variables: dict[str, str]) -> None:
    os.environ.clear()
    os.environ.update(variables)
