"""A process that has imported torch, and forks the Python processes that tests start.

Importing torch takes seconds, and each command would do it twice: once itself, and once for its workers.
Tests of how processes start, die or are killed use `subprocess` and get real ones.
"""

import atexit
import json
import os
import select
import signal
import socket
import subprocess
import sys
import tempfile
import traceback
from contextlib import suppress
from functools import cache
from pathlib import Path

_address = None  # of the server, in a process that it has forked


class ForkedProcess:
    """Runs `python -c CODE ARGUMENTS`, and offers the part of `subprocess.Popen` that is needed."""

    def __init__(self, code, arguments, *, cwd, env, stdout, stderr, pass_fds=(), new_session=False):
        self.returncode = None
        self._channel = socket.socket(socket.AF_UNIX)
        self._channel.connect(_address or _start_server())
        with open(os.devnull) as nothing:
            socket.send_fds(self._channel, [b"F"], [nothing.fileno(), stdout, stderr, *pass_fds])
        request = [code, list(map(str, arguments)), str(cwd), dict(env), [0, 1, 2, *pass_fds], new_session]
        self._channel.sendall(json.dumps(request).encode() + b"\n")
        self._replies = self._channel.makefile("rb", buffering=0)
        self.pid = int(self._replies.readline())

    def poll(self):
        if self.returncode is None and select.select([self._channel], [], [], 0)[0]:
            self.wait()
        return self.returncode

    def wait(self):
        if self.returncode is None:
            with self._channel, self._replies:
                self.returncode = int(self._replies.readline())
        return self.returncode

    def kill(self):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)


def can_fork(env):
    """Return False for an environment that would have changed how Python or torch starts."""
    names = {name for name in (*env, *_FIRST_ENV) if name.startswith(("PYTHON", "OMP_", "LC_", "LANG"))}
    return sys.platform == "linux" and all(env.get(name) == _FIRST_ENV.get(name) for name in names)


def run_module(module, arguments, *, cwd, env):
    """Run `python -m MODULE` as `subprocess.run` would, with the output captured as text."""
    code = (
        f"import os, runpy, sys; sys.path[0] = os.getcwd(); runpy.run_module({module!r}, run_name='__main__')"
    )
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        process = ForkedProcess(
            code, arguments, cwd=cwd, env=env, stdout=stdout.fileno(), stderr=stderr.fileno()
        )
        try:
            process.wait()
        finally:
            process.kill()
        stdout.seek(0)
        stderr.seek(0)
        return subprocess.CompletedProcess(arguments, process.returncode, stdout.read(), stderr.read())


def fork_supervisors():
    """Have this process fork its workers' supervisors from the server."""
    from opvary.runner import supervisor

    start_python = supervisor.start_python

    def start(code, arguments, *, cwd, pass_fds):
        if not can_fork(os.environ):
            return start_python(code, arguments, cwd=cwd, pass_fds=pass_fds)
        with open(os.devnull, "w") as nothing:
            streams = {"stdout": nothing.fileno(), "stderr": 2}
            return ForkedProcess(
                code, arguments, cwd=cwd, env=os.environ, pass_fds=pass_fds, new_session=True, **streams
            )

    supervisor.start_python = start


_FIRST_ENV = dict(os.environ)


@cache
def _start_server():
    folder = tempfile.TemporaryDirectory()
    address = str(Path(folder.name, "socket"))
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(address)
        listener.listen()
        command = [sys.executable, "-u", __file__, str(listener.fileno())]
        server = subprocess.Popen(
            command, stdin=subprocess.PIPE, pass_fds=[listener.fileno()], env=_FIRST_ENV
        )
    atexit.register(lambda: (server.communicate(), folder.cleanup()))
    return address


def _serve(listener):
    """Fork for each request, until the tests end and close this process's standard input."""
    global _address
    _address = listener.getsockname()
    import pytest  # noqa: F401
    import torch

    from opvary.runner.eager_meta import skip_dynamo_import

    skip_dynamo_import()
    torch.empty(1, device="meta").add(1)  # imports sympy
    fork_supervisors()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while sys.stdin not in select.select([sys.stdin, listener], [], [])[0]:
        channel, _ = listener.accept()
        if os.fork() == 0:
            listener.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            _answer(channel)
        channel.close()
    os._exit(0)


def _answer(channel):
    """Start the requested process, and report its process id and then its exit status."""
    _, descriptors, *_ = socket.recv_fds(channel, 1, 16)
    request = json.loads(channel.makefile("rb", buffering=0).readline())
    pid = os.fork()
    if pid == 0:
        channel.close()
        _become(descriptors, *request)
    for descriptor in descriptors:
        os.close(descriptor)
    with suppress(OSError):
        channel.sendall(b"%d\n" % pid)
        channel.sendall(b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    os._exit(0)


def _become(descriptors, code, arguments, cwd, env, numbers, new_session):
    # Through numbers that are free on both sides, so that no descriptor replaces another.
    first_free = max(*descriptors, *numbers) + 1
    for sources, targets in (
        (descriptors, range(first_free, first_free + len(numbers))),
        (range(first_free, first_free + len(numbers)), numbers),
    ):
        for source, target in zip(sources, targets, strict=True):
            os.dup2(source, target)
            os.close(source)
    if new_session:
        os.setsid()
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    tempfile.tempdir = None
    sys.argv = ["-c", *arguments]
    status = 0
    try:
        exec(code, {"__name__": "__main__"})
    except SystemExit as ending:
        status = int(ending.code or 0)
    except BaseException:
        traceback.print_exc()
        status = 1
    atexit._run_exitfuncs()
    os._exit(status)


if __name__ == "__main__":
    _serve(socket.socket(fileno=int(sys.argv[1])))
