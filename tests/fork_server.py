"""A process that has imported torch and opvary, and forks the Python processes that tests start.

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
from importlib import import_module
from pathlib import Path

from opvary.memory import long_lived_objects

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

    def wait(self, timeout=None):
        if self.returncode is None:
            if not select.select([self._channel], [], [], timeout)[0]:
                raise subprocess.TimeoutExpired("python", timeout)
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
    if not any(Path(folder, "sitecustomize.py").exists() for folder in _python_path(env)):
        names.discard("PYTHONPATH")
    return sys.platform == "linux" and all(env.get(name) == _FIRST_ENV.get(name) for name in names)


def _python_path(env):
    return [folder for folder in env.get("PYTHONPATH", "").split(os.pathsep) if folder]


def start_module(module, arguments, *, cwd, env, stdout, stderr):
    """Start `python -m MODULE`, writing to these open files."""
    code = (
        f"import os, runpy, sys; sys.path[0] = os.getcwd(); runpy.run_module({module!r}, run_name='__main__')"
    )
    return ForkedProcess(code, arguments, cwd=cwd, env=env, stdout=stdout.fileno(), stderr=stderr.fileno())


def run_module(module, arguments, *, cwd, env):
    """Run `python -m MODULE` as `subprocess.run` would, with the output captured as text."""
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        process = start_module(module, arguments, cwd=cwd, env=env, stdout=stdout, stderr=stderr)
        try:
            process.wait()
        finally:
            process.kill()
        stdout.seek(0)
        stderr.seek(0)
        return subprocess.CompletedProcess(arguments, process.returncode, stdout.read(), stderr.read())


def fork_supervisors():
    """Have this process fork its workers' supervisors, and the scripts that `repro` runs, from the server."""
    from opvary.runner import supervisor

    supervisor.Popen = _fork_or_start


def _fork_or_start(command, *, cwd, stdout, stderr=sys.__stderr__, env=os.environ, pass_fds=(), **options):
    if not can_fork(env):
        return subprocess.Popen(
            command, cwd=cwd, stdout=stdout, stderr=stderr, env=env, pass_fds=pass_fds, **options
        )
    code, *arguments = command[command.index("-c") + 1 :]
    with open(os.devnull, "w") as nothing:
        output = nothing if stdout == subprocess.DEVNULL else stdout
        streams = {"stdout": output.fileno(), "stderr": stderr.fileno()}
        return ForkedProcess(
            code, arguments, cwd=cwd, env=env, pass_fds=pass_fds, new_session=True, **streams
        )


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


def _warm_up():
    """Do what nearly every command and supervisor does at its start."""
    from opvary.runner.eager_meta import load_meta_kernels, skip_dynamo_import

    # pytest warns about a plugin that has been imported already, so opvary's is left out.
    for name in ("pytest", "opvary.runner.batch", "opvary.runner.runner", "opvary.reports.write"):
        import_module(name)
    skip_dynamo_import()
    load_meta_kernels()
    import_module("opvary.runner.worker.session").warm_up()


def _serve(listener):
    """Fork for each request, until the tests end and close this process's standard input."""
    global _address
    _address = listener.getsockname()
    with long_lived_objects():
        _warm_up()
    fork_supervisors()
    signal.signal(signal.SIGCHLD, _reap)
    while sys.stdin not in select.select([sys.stdin, listener], [], [])[0]:
        channel, _ = listener.accept()
        if os.fork() == 0:
            listener.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            _answer(channel)
        channel.close()
    os._exit(0)


def _reap(*_):
    """Wait for the children that have ended, which makes their CPU time count as the tests'."""
    with suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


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
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the suite itself may run under nohup
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    sys.path[1:1] = map(os.path.abspath, _python_path(env))
    tempfile.tempdir = None
    sys.argv = ["-c", *arguments]
    status = 0
    try:
        exec(code, {"__name__": "__main__"})
    except SystemExit as ending:
        if isinstance(ending.code, str):
            print(ending.code, file=sys.stderr)
            status = 1
        else:
            status = int(ending.code or 0)
    except BaseException:
        traceback.print_exc()
        status = 1
    atexit._run_exitfuncs()
    os._exit(status)


if __name__ == "__main__":
    _serve(socket.socket(fileno=int(sys.argv[1])))
