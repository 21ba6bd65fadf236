"""Whole runs on three fake cards, made of the `model` target and `card_host`. No real card has been tried."""

import json
import os
import sys
from textwrap import dedent

import pytest
from card_host import KMD_LOCK_WARNING, LOCK_WARNING, P300, Host
from harness import ROOT, call, opvary, save_kernels, save_variations, tensor

from opvary.data.store import load_run

A, B, C = "0000:01:00.0", "0000:41:00.0", "0000:c1:00.0"
TTNN = """
import os, pathlib, sys, time
import card_profiler
from card_host import Busy, Host
from opvary.targets import model

ttnn = sys.modules["ttnn"] = model.build()
opened = ttnn.open_device

def open_device(**params):
    try:
        Host(os.environ["CARD_HOST"]).open(os.environ)
    except Busy as warning:
        print(warning, flush=True)
        time.sleep(600)
    pathlib.Path("generated").mkdir(exist_ok=True)
    if os.environ.get("PROFILER"):
        card_profiler.install(ttnn)
    return opened(**params)

def close_device(device):
    host, board = Host(os.environ["CARD_HOST"]), os.environ["TT_VISIBLE_DEVICES"]
    if host.unmark("wanted", board):
        host.set_other_job(board, True)

ttnn.open_device, ttnn.close_device = open_device, close_device
"""
KERNEL = """
import os, time
from card_host import Host
host, board = Host(os.environ["CARD_HOST"]), os.environ["TT_VISIBLE_DEVICES"]

@kernel("aten.clone.default")
def clone(x):
    if host.unmark("queued", board):
        host.set_other_job(board, True)
    if host.unmark("falls", board):
        host.vanish(board)
    if host.unmark("hangs", board):
        host.mark("wedged", board)
        time.sleep(600)
    if host.unmark("times-out", board):
        host.mark("wedged", board)
        raise RuntimeError("TIMEOUT: device timeout, potential hang detected, the device is unrecoverable")
    time.sleep(float(os.environ.get("PACE", 0)))
    return ttnn.multiply(x, 2.0 if host.has("bad", board) else 1.0)
"""
CASES = [call("clone", self=tensor(rows, 8)) for rows in range(1, 13)]


@pytest.fixture
def host(tmp_path):
    """Its nodes are not in the order of their addresses, and the last card is a p300."""
    host = Host(tmp_path / "host")
    host.fit(2, A)
    host.fit(0, B)
    host.fit(1, C, kind=P300, serial="p300")
    host.fit(3, "0000:c2:00.0", kind=P300, serial="p300")
    host.describe("p150a", "19.1.0", "2.5.0")
    return host


@pytest.fixture
def run_on(host, tmp_path):
    """A function that marks boards with states, runs opvary, and returns the process and the run."""
    for name, text in {
        "site/ttnn/__init__.py": TTNN,
        # As a known release, it needs no survey of its ops.
        "site/ttnn-0.76.0.dist-info/METADATA": "Name: ttnn\nVersion: 0.76.0\n",
        "site/ttnn/tt_metal/sfpi-version": "",
        "site/ttnn/runtime/sfpi/compiler/bin/riscv-tt-elf-g++": "",
        "bin/tt-smi": f'#!/bin/sh\nexec {sys.executable} {ROOT}/tests/card_host.py "$@"\n',
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(dedent(text))
        (tmp_path / name).chmod(0o755)
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("TT_")}
    environment = inherited | {
        "CARD_HOST": host.root,
        "OPVARY_DEVICE_DIR": host.nodes,
        "OPVARY_HOME": str(tmp_path / "home"),
        "PYTHONPATH": os.pathsep.join(map(str, [tmp_path / "site", ROOT / "tests", ROOT / "src"])),
        "PATH": f"{tmp_path / 'bin'}:/usr/bin:/bin",
        "TMPDIR": host.root,
        "TT_SMI_VERSION": "6.2.1",
    }
    given = [
        f"--kernels={save_kernels(tmp_path / 'k', KERNEL)}",
        f"--variations={save_variations(tmp_path / 'v.json', CASES)}",
        "--case-timeout=5",
        "--report-dir=r",
    ]

    def run(marks, *words, **variables):
        for address, states in marks.items():
            for state in states.split():
                host.mark(state, address)
        words = words if "--resume=r" in words else [*given, *words]
        done = opvary("run", *words, cwd=tmp_path, env=environment | variables)
        return done, load_run(tmp_path / "r")

    return run


def test_a_hang_is_examined_and_then_that_board_alone_is_reset(host, run_on, tmp_path):
    message = "alive on $OPVARY_BOARD, port $OPVARY_INSPECTOR_PORT"
    examine = f'--on-hang=kill -0 $OPVARY_WORKER_PID && echo "{message}" >> $CARD_HOST/events'
    _, run = run_on({C: "hangs"}, "--cards=1", examine, TT_VISIBLE_DEVICES="1,2")
    assert host.events("alive", "reset") == [f"alive on {C}, port 50052", f"reset {C}"]
    assert set(host.events("open")) == {f"open {C}"}
    assert [result.outcome for result in run.results] == ["hang"] + ["pass"] * 11
    assert {result.board for result in run.results} == {C}
    assert [run.info.versions[name] for name in ("card", "firmware", "driver")] == [
        "p150a",
        "19.1.0",
        "2.5.0",
    ]
    assert run.info.environment["TT_VISIBLE_DEVICES"] == "1,2"
    evidence = tmp_path / "r" / "evidence" / CASES[0].id
    assert {"worker.log", "generated", "earlier-cases.txt", "on-hang.log"} <= set(os.listdir(evidence))


@pytest.mark.parametrize(
    ("states", "words", "resets", "message"),
    [
        ("dead", [], 1, "a reset did not fix it"),
        ("", ["--no-reset"], 0, f"`tt-smi -r {A}` resets it"),
        ("queued", [], 0, f"4242 holds it. When nobody uses it, run `tt-smi -r {A} --no_reinit`"),
    ],
)
def test_a_timeout_of_ttnn_is_a_hang_and_with_no_board_left_the_rest_are_not_run(
    host, run_on, tmp_path, states, words, resets, message
):
    done, run = run_on({A: f"times-out {states}"}, *words)
    assert [result.outcome for result in run.results] == ["hang"] + ["not_run"] * 11
    assert (done.returncode, len(host.events("reset")), run.info.finished) == (1, resets, False)
    assert message in run.results[-1].message
    assert (tmp_path / "r" / "evidence" / CASES[0].id).is_dir()


def test_resuming_never_selects_another_board_after_one_drops_out(host, run_on):
    run_on({B: "falls times-out"}, "--cards=1")
    done, _ = run_on({}, "--resume=r")
    assert f"{B!r} is not one of" in done.stdout + done.stderr
    assert set(host.events()) == {f"open {B}"}


@pytest.mark.parametrize("warning", [LOCK_WARNING, KMD_LOCK_WARNING], ids=["mutex", "kmd"])
def test_a_busy_card_is_no_hang_and_no_reason_to_fall_back(host, run_on, warning):
    host.set_other_job(A, True)
    done, run = run_on({}, "--busy-timeout=3", TT_LOGGER_LEVEL="error", UMD_WARNING=warning)
    assert (done.returncode, host.events("reset"), {result.outcome for result in run.results}) == (
        1,
        [],
        {"not_run"},
    )
    assert "it is busy" in done.stdout


def test_a_board_that_is_taken_while_it_is_reopened_is_busy(host, run_on, tmp_path):
    device = {"chip": "blackhole", "params": {"l1_small_size": 1024}}
    case = {"op": "ttnn.relu", "args": {"input_tensor": tensor(32, 32)}, "device": device}
    (tmp_path / "v.json").write_text(json.dumps({"format": 1, "model": "m", "variations": [case]}))
    _, run = run_on({A: "wanted"}, UMD_WARNING=KMD_LOCK_WARNING)
    assert [(result.outcome, "it is busy" in result.message) for result in run.results] == [("not_run", True)]
    assert not host.events("reset")


def test_device_time_comes_from_the_profiler_where_it_is_active(run_on):
    done, run = run_on({}, "--sample=1", PROFILER="1")
    assert done.returncode == 0, done.stdout + done.stderr
    (result,) = run.results
    assert (result.device_clock, result.timing["device"]) == ("profiler", 2e-6)
    assert result.host_seconds > 2e-6


def test_a_healthy_card_takes_over(host, run_on):
    done, run = run_on({A: "wedged"}, "--cards=0,2")
    assert (done.returncode, host.events("reset")) == (0, []), done.stdout
    assert [(result.outcome, result.board) for result in run.results] == [("pass", C)] * 12
    assert {result.device_clock for result in run.results} == {"host"}


def test_a_retry_on_another_card_blames_the_bad_one(run_on):
    _, run = run_on({A: "bad"}, "--cards=0,1", "--sample=4", "--quick", PACE="0.2")
    failed = [
        (result.outcome, result.board, result.retry) for result in run.results if result.outcome != "pass"
    ]
    assert failed
    assert set(failed) == {("wrong", A, "board")}
