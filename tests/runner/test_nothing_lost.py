"""Runs that are interrupted, killed or out of disk."""

import os
import random
import signal
import subprocess
import time
import uuid

import psutil
import pytest
from fork_server import can_fork, start_module
from harness import OPVARY, call, essence, save_kernels, save_variations, tensor

from opvary.cli import main
from opvary.data.store import RunInfo, RunWriter, load_run
from opvary.errors import UserError

KILLS = 8
CASES = [call("clone", self=tensor(rows, 8)) for rows in range(1, 301)]
SLOW = """
import os, pathlib, subprocess, time

@kernel("aten.clone.default")
def clone(x):
    time.sleep(0.01)
    if x.shape[0] == 300 and "DOOMED" in os.environ:  # however fast the machine, the kill comes first
        time.sleep(600)
    if x.shape[0] == 3 and "STUCK" in os.environ:
        subprocess.Popen(["sleep", "600"])
        pathlib.Path(os.environ["STUCK"]).touch()
        while True:
            pass
    return ttnn.clone(x)
"""


@pytest.fixture
def words(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OPVARY_TEST_MARK", uuid.uuid4().hex)
    kernels, cases = save_kernels(tmp_path / "k", SLOW), save_variations(tmp_path / "v.json", CASES)
    return [
        "run",
        "-q",
        "--quick",
        "--target=model",
        f"--kernels={kernels}",
        f"--variations={cases}",
        "--seed=3",
    ]


def start(*words, **variables):
    return subprocess.Popen(
        [*OPVARY, *words],
        env=os.environ | variables,
        stdout=subprocess.DEVNULL,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job ignores it
    )


def start_quickly(*words, **variables):
    """Like `start`, but without importing torch again."""
    if not can_fork(os.environ):
        return start(*words, **variables)
    with open(os.devnull, "w") as nothing:
        environment = os.environ | variables | {"TMPDIR": os.getcwd()}
        return start_module("opvary", words, cwd=os.getcwd(), env=environment, stdout=nothing, stderr=nothing)


def wait_for(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def leftovers():
    """Return this test's processes. A forked one shows the fork server's variables, but works in our folder."""
    mark, folder = os.environ["OPVARY_TEST_MARK"], os.getcwd()
    return [
        process
        for process in psutil.process_iter(["environ", "cwd"])
        if process.pid != os.getpid()
        and (
            (process.info["environ"] or {}).get("OPVARY_TEST_MARK") == mark
            or (process.info["cwd"] or "").startswith(f"{folder}/")
        )
    ]


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_leaves_a_report_and_no_process(words, tmp_path, stop):
    process = start(*words, "--report-dir=r", STUCK=str(tmp_path / "stuck"))
    wait_for((tmp_path / "stuck").exists)
    os.killpg(process.pid, stop)
    assert process.wait(120) == pytest.ExitCode.INTERRUPTED
    wait_for(lambda: not leftovers())
    run = load_run(tmp_path / "r")
    assert (len(run.results), run.info.finished) == (2, False)
    assert CASES[1].id in (tmp_path / "r" / "score.md").read_text()


def test_a_run_killed_again_and_again_ends_as_an_unbroken_one(words, tmp_path):
    assert main([*words, "--report-dir=whole"]) == 0
    moments, results = random.Random(0), tmp_path / "r" / "results.jsonl"
    for kill in range(KILLS):
        size = results.stat().st_size if kill else 0
        command = ["run", "--resume=r"] if kill else [*words, "--report-dir=r"]
        process = (start if kill in (0, 3) else start_quickly)(*command, DOOMED="1")
        if kill % 4 == 3 or (kill and len(load_run(tmp_path / "r").results) == len(CASES) - 1):
            time.sleep(moments.uniform(0, 2))  # while it starts up
        else:
            wait_for(lambda size=size: results.exists() and results.stat().st_size > size)
            time.sleep(moments.uniform(0, 0.08))
        process.kill()
        process.wait()
        assert len(load_run(tmp_path / "r").results) < len(CASES)
    wait_for(lambda: not leftovers())
    assert main(["run", "--resume=r"]) == 0
    assert essence(tmp_path / "r") == essence(tmp_path / "whole")
    assert len(results.read_text().splitlines()) == len(CASES)
    assert load_run(tmp_path / "r").info.finished


def test_a_full_disk_keeps_what_finished(words, tmp_path, monkeypatch, capsys):
    write, room = os.write, [2000]

    def filling(file, data):
        if not bytes(data).startswith(b'{"id"') and room[0] > 0:
            return write(file, data)
        if room[0] <= 0 and os.path.sameopenfile(file, reader.fileno()):
            raise OSError(28, "No space left on device")
        written = write(file, data[: room[0]] if room[0] > 0 else data)
        room[0] -= written
        return written

    (tmp_path / "r").mkdir()
    with open(tmp_path / "r" / "results.jsonl", "a") as reader, monkeypatch.context() as patched:
        patched.setattr(os, "write", filling)
        assert main([*words, "--report-dir=r", "--sample=9"]) != 0
    assert "No space left on device" in capsys.readouterr().out
    assert 0 < len(load_run(tmp_path / "r").results) < 9
    assert main(["run", "--resume=r", "--seed=5"]) == pytest.ExitCode.USAGE_ERROR
    assert "seed was 3, and is now 5" in capsys.readouterr().err
    assert main(["run", "--resume=r"]) == 0
    assert len(load_run(tmp_path / "r").results) == 9


def test_two_runs_cannot_share_a_folder(tmp_path):
    first = RunWriter(tmp_path, RunInfo(target="model"))
    with pytest.raises(UserError, match="another run is writing here"):
        RunWriter(tmp_path, RunInfo(target="sim"))
    first.close()
    assert load_run(tmp_path).info.target == "model"
