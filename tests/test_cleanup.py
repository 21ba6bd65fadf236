"""No folder and no process is left behind, however a command ends."""

import os
import signal
import subprocess
import sys
import time

import psutil
import pytest
from fork_server import start_module
from harness import save_kernels

from opvary.cleanup import ScratchFolder

STUCK = """
import os, pathlib, time

@kernel("aten.relu.default")
def relu(x):
    pathlib.Path(os.environ["STUCK"]).write_text(str(os.getpid()))
    time.sleep(600)
"""


def python(code, folder):
    prelude = "import os, sys; from opvary.cleanup import *; scratch = ScratchFolder(); "
    environment = os.environ | {"TMPDIR": str(folder)}
    return subprocess.run([sys.executable, "-c", prelude + code], env=environment).returncode


def test_only_an_abandoned_folder_is_removed_by_the_next(tmp_path):
    users = tmp_path / "opvary-checkout"
    users.mkdir()
    with ScratchFolder(tmp_path) as in_use:
        assert python("(scratch.path / 'tensors').touch(); os.kill(os.getpid(), 9)", tmp_path) == -9
        assert len(list(tmp_path.glob("*/tensors"))) == 1
        ScratchFolder(tmp_path).remove()
        assert set(tmp_path.iterdir()) == {users, in_use}
    assert list(tmp_path.iterdir()) == [users]


def test_a_forked_child_leaves_the_folder_to_its_parent(tmp_path):
    assert python("os.fork() or sys.exit(); os.wait(); assert scratch.path.is_dir()", tmp_path) == 0
    assert not list(tmp_path.iterdir())


@pytest.fixture
def stuck_sweep(tmp_path):
    """A command whose worker is in a call that never ends, that worker, and their temporary folder."""
    temporary, marker = tmp_path / "tmp", tmp_path / "stuck"
    temporary.mkdir()
    words = [
        "sweep",
        "relu",
        "--arg=self=Nx8",
        "--vary=N=2",
        "--target=model",
        "--kernels",
        save_kernels(tmp_path / "k", STUCK),
    ]
    environment = os.environ | {"TMPDIR": str(temporary), "STUCK": str(marker)}
    with open(os.devnull, "w") as nothing:
        command = start_module(
            "opvary", words, cwd=tmp_path, env=environment, stdout=nothing, stderr=sys.__stderr__
        )
    while not (marker.exists() and marker.read_text()):
        assert command.poll() is None
        time.sleep(0.01)
    yield command, psutil.Process(int(marker.read_text())), temporary
    command.kill()


def ends_soon(process):
    deadline = time.monotonic() + 60
    while time.monotonic() < deadline:
        try:
            if process.status() == psutil.STATUS_ZOMBIE:
                return True
        except psutil.NoSuchProcess:
            return True
        time.sleep(0.01)
    process.kill()
    return False


@pytest.mark.skipif(sys.platform != "linux", reason="the tests fork commands only on Linux")
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_terminated_command_cleans_up_before_it_exits(stuck_sweep, number):
    command, worker, temporary = stuck_sweep
    os.kill(command.pid, number)
    assert command.wait(60) == 128 + number
    assert not list(temporary.glob("opvary-*")) and not worker.is_running()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux ends a process with its parent")
def test_a_hung_worker_does_not_outlive_a_killed_supervisor(stuck_sweep):
    command, worker, _ = stuck_sweep
    os.kill(command.pid, signal.SIGSTOP)  # so that it cannot be what ends the worker
    worker.parent().kill()
    assert ends_soon(worker)
