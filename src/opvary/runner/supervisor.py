"""A small process that starts workers and cleans up after them.

It imports torch once and forks each worker, so replacing one is quick. It runs none of ttnn's C++ code, so it
always notices when its owner has gone, even by `kill -9`, and then kills the worker.
"""

from __future__ import annotations

import ctypes
import fcntl
import json
import os
import select
import shutil
import signal
import socket
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from datetime import datetime
from importlib import import_module
from pathlib import Path
from subprocess import DEVNULL, Popen
from typing import Any

import psutil

from opvary.cleanup import ScratchFolder
from opvary.memory import long_lived_objects

_WORKER = "opvary.runner.worker.session"
_POLL_SECONDS = 0.02
_PR_SET_PDEATHSIG = 1
MAX_LOG_BYTES, _KEPT_LOG_BYTES = 8 * 2**20, 2**18


def start_python(code: str, arguments: list[str], *, cwd: Path, **options: Any) -> Popen[bytes]:
    """Run this code in a new Python process, in a session of its own: Ctrl-C is the owner's to handle.

    `options` are further keywords of `Popen`.
    """
    # It starts in another folder, so it is given the owner's search path in full.
    code = f"import sys; sys.path[:] = {list(map(os.path.abspath, sys.path))!a}; {code}"
    command = [sys.executable, "-u", "-c", code, *arguments]
    return Popen(command, cwd=cwd, stdin=DEVNULL, start_new_session=True, **options)


class Supervisor:
    """The runner's handle on a supervisor process, which has at most one worker at a time."""

    def __init__(self) -> None:
        self._folder = ScratchFolder()
        self.scratch = self._folder.path
        self._has_spawned = False
        self._control, supervisor_end = socket.socketpair()
        with supervisor_end:
            self._process = start_python(
                f"import {__name__} as supervisor; supervisor.main()",
                [str(supervisor_end.fileno()), str(self.scratch)],
                cwd=self.scratch,
                stdout=DEVNULL,
                pass_fds=[supervisor_end.fileno()],
            )
        self._replies = self._control.makefile("rb", buffering=0)

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def spawn(self, channel: socket.socket, environment: dict[str, str], folder: Path, log: Path) -> int:
        """Start a worker that speaks on `channel`, and return its process id."""
        request = json.dumps({"environment": environment, "folder": str(folder), "log": str(log)}).encode()
        self._has_spawned = True
        socket.send_fds(self._control, [b"S"], [channel.fileno()])
        self._control.sendall(request + b"\n")
        return int(self._replies.readline())

    def has_exited(self) -> bool:
        """Return whether the worker has exited."""
        return bool(select.select([self._control], [], [], 0)[0])

    def reap(self, grace: float = 0) -> int:
        """Kill the worker and its children, unless it ends within `grace` seconds. Returns its exit code."""
        with suppress(OSError, ValueError):
            if not select.select([self._control], [], [], grace)[0]:
                self._control.sendall(b"K")
            return int(self._replies.readline())
        return -signal.SIGKILL

    def close(self) -> None:
        self._replies.close()
        self._control.close()
        if not self._has_spawned:
            self._process.kill()  # it may still be importing torch
        self._process.wait()
        self._folder.remove()


def main() -> None:
    """Start a worker for each request, until the owner closes the control socket."""
    control = socket.socket(fileno=int(sys.argv[1]))
    if sys.platform == "linux":  # on macOS, forking after torch has loaded is not safe
        with long_lived_objects():
            import_module(_WORKER).warm_up()
    with suppress(OSError):
        while True:
            word, descriptors, *_ = socket.recv_fds(control, 1, 1)
            if not word:
                break
            if descriptors:
                request = json.loads(control.makefile("rb", buffering=0).readline())
                control.sendall(b"%d\n" % _run_worker(control, descriptors[0], request))
    shutil.rmtree(sys.argv[2], ignore_errors=True)
    os._exit(0)


def _run_worker(control: socket.socket, channel: int, request: dict[str, Any]) -> int:
    """Fork a worker, wait until it exits or the owner asks to kill it, and return its exit code."""
    pid = os.fork()
    if pid == 0:
        control.close()
        _become_worker(channel, request)
    os.close(channel)
    family: set[psutil.Process] = set()
    try:
        control.sendall(b"%d\n" % pid)
        while not select.select([control], [], [], _POLL_SECONDS)[0]:
            ended, status = os.waitpid(pid, os.WNOHANG)
            if ended:
                return os.waitstatus_to_exitcode(status)
            _truncate_log(request["log"], pid)
        family = {psutil.Process(pid), *psutil.Process(pid).children(recursive=True)}
    except (OSError, psutil.Error):
        pass
    finally:
        with suppress(OSError):
            os.killpg(pid, signal.SIGKILL)
        for process in family:  # those that left the process group
            with suppress(psutil.Error):
                process.kill()
        _truncate_log(request["log"], None)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def _truncate_log(log: str, writer: int | None) -> None:
    """Truncate an oversized log to its end, in place, since the worker goes on appending.

    The first line differs each time, so that a reader can tell that the log was truncated.
    """
    with suppress(OSError, psutil.Error):
        if os.path.getsize(log) <= MAX_LOG_BYTES:
            return
        with open(log, "r+b") as file, _paused(writer) if writer else nullcontext():
            fcntl.flock(file, fcntl.LOCK_EX)
            file.seek(-_KEPT_LOG_BYTES, os.SEEK_END)
            end = file.read(_KEPT_LOG_BYTES)
            file.seek(0)
            note = f"[{datetime.now()}: over {MAX_LOG_BYTES // 2**20} MiB were printed; only the end is kept]"
            file.write(f"{note}\n".encode() + end)
            file.truncate()


@contextmanager
def _paused(pid: int) -> Iterator[None]:
    """Suspend the process inside the block, so that truncating its log cannot lose its last error message."""
    process = psutil.Process(pid)
    process.suspend()
    try:
        deadline = time.monotonic() + 1
        while process.status() not in ("stopped", "zombie") and time.monotonic() < deadline:
            time.sleep(0.001)
        yield
    finally:
        process.resume()


def _become_worker(channel: int, request: dict[str, Any]) -> None:
    """Turn this forked process into a worker. It never returns."""
    try:
        os.setsid()
        if sys.platform == "linux":  # a hung worker must not outlive a supervisor that is killed
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
        os.set_inheritable(channel, False)
        log = os.open(request["log"], os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        os.dup2(log, 1)
        os.dup2(log, 2)
        os.chdir(request["folder"])
        os.environ.clear()
        os.environ.update(request["environment"])
        with suppress(OSError):  # when memory runs out, the kernel should take the worker and not the run
            Path("/proc/self/oom_score_adj").write_text("1000")
        import_module(_WORKER).serve(socket.socket(fileno=channel))
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)
