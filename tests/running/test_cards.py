"""A host with three cards, played by the model and a stand-in tt-smi. No real card has been tried."""

import os
import sys
from textwrap import dedent

import pytest
from harness import call, opvary, save_kernels, save_variations, tensor

from opvary.errors import UserError
from opvary.result import load_run
from opvary.runner.boards import board_environment, chosen_boards

TTNN = """
import os, pathlib, sys, time
from opvary.targets import model

ttnn = sys.modules["ttnn"] = model.build()
state, board = pathlib.Path(os.environ["STATE"]), os.environ["TT_VISIBLE_DEVICES"]
opened = ttnn.open_device

def open_device(**params):
    if (state / f"busy-{board}").exists():
        print("Waiting for lock 'CHIP_IN_USE_0_PCIe' which is currently held by thread TID: 1, PID: 1")
        time.sleep(600)
    if (state / f"wedged-{board}").exists():
        raise RuntimeError("Timeout waiting for physical cores to finish")
    pathlib.Path("generated").mkdir(exist_ok=True)
    pathlib.Path("generated/port").write_text(os.environ["TT_METAL_INSPECTOR_RPC_SERVER_ADDRESS"])
    return opened(**params)

ttnn.open_device = open_device
"""
TT_SMI = """#!/bin/sh
if [ "$1" = -s ]; then
    echo '{"host_info": {"Driver": "TT-KMD 2.4.1"}, "device_info": [{"firmwares": {"fw_bundle_version": "19.1.0"}}]}'
    exit
fi
echo "tt-smi $* visible=$TT_VISIBLE_DEVICES" >> "$STATE/events"
[ -e "$STATE/dead-$2" ] || rm -f "$STATE/wedged-$2"
"""
KERNEL = """
import os, pathlib, time
state, board = pathlib.Path(os.environ["STATE"]), os.environ["TT_VISIBLE_DEVICES"]

@kernel("aten.clone.default")
def clone(x):
    if (state / f"hangs-{board}").exists():
        (state / f"hangs-{board}").unlink()
        (state / f"wedged-{board}").touch()
        time.sleep(600)
    time.sleep(float(os.environ.get("PACE", 0)))
    return ttnn.multiply(x, 2.0) if (state / f"bad-{board}").exists() else x
"""
CASES = [call("clone", self=tensor(rows, 8)) for rows in range(1, 13)]


@pytest.fixture
def host(tmp_path):
    """Runs with boards in the given states. Returns the process, the run and what was done to the boards."""
    for name, text in {
        "dev/0": "",
        "dev/1": "",
        "dev/2": "",
        "site/ttnn/__init__.py": TTNN,
        "site/ttnn/tt_metal/sfpi-version": "",
        "site/ttnn/runtime/sfpi/compiler/bin/riscv-tt-elf-g++": "",
        "bin/tt-smi": TT_SMI,
        "state/events": "",
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(dedent(text))
        (tmp_path / name).chmod(0o755)
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("TT_")}
    environment = inherited | {
        "OPVARY_DEVICE_DIR": str(tmp_path / "dev"),
        "OPVARY_HOME": str(tmp_path / "home"),
        "PYTHONPATH": str(tmp_path / "site"),
        "PATH": f"{tmp_path / 'bin'}:{os.path.dirname(sys.executable)}:/usr/bin:/bin",
        "STATE": str(tmp_path / "state"),
        "TMPDIR": str(tmp_path / "state"),
    }
    given = [
        f"--kernels={save_kernels(tmp_path / 'k', KERNEL)}",
        f"--variations={save_variations(tmp_path / 'v.json', CASES)}",
    ]

    def run(states, *words, **variables):
        for state in states.split():
            (tmp_path / "state" / state).touch()
        done = opvary(
            "run",
            *given,
            "--case-timeout=5",
            "--report-dir=r",
            *words,
            cwd=tmp_path,
            env=environment | variables,
        )
        return done, load_run(tmp_path / "r"), (tmp_path / "state" / "events").read_text().splitlines()

    return run


def test_cards_count_within_the_visible_boards(monkeypatch):
    monkeypatch.setenv("TT_VISIBLE_DEVICES", "4,0000:0a:00.0,7")
    assert chosen_boards("0,2") == ["4", "7"]
    assert chosen_boards(None) == ["4"]
    assert (
        len({board_environment(it)["TT_METAL_INSPECTOR_RPC_SERVER_ADDRESS"] for it in chosen_boards("all")})
        == 3
    )
    with pytest.raises(UserError, match="'3' is not one of"):
        chosen_boards("3")


def test_a_hang_is_examined_and_then_that_board_alone_is_reset(host, tmp_path):
    examine = '--on-hang=kill -0 $OPVARY_WORKER_PID && echo "alive on $OPVARY_BOARD" >> $STATE/events'
    _, run, events = host("hangs-2", "--cards=1", examine, TT_VISIBLE_DEVICES="1,2")
    assert events == ["alive on 2", "tt-smi -r 2 visible="]
    assert [it.outcome for it in run.results] == ["hang"] + ["pass"] * 11
    assert {it.board for it in run.results} == {"2"}
    assert (run.info.target, run.info.versions["firmware"], run.info.versions["driver"]) == (
        "card",
        "19.1.0",
        "TT-KMD 2.4.1",
    )
    assert run.info.environment == {"TT_VISIBLE_DEVICES": "1,2"}
    evidence = tmp_path / "r" / "evidence" / CASES[0].id
    assert {"worker.log", "generated", "earlier-cases.txt", "on-hang.log"} <= {
        it.name for it in evidence.iterdir()
    }


@pytest.mark.parametrize(("words", "resets"), [([], 1), (["--no-reset"], 0)])
def test_with_no_board_left_the_rest_are_not_run(host, words, resets):
    done, run, events = host("hangs-0 dead-0", *words)
    assert [it.outcome for it in run.results] == ["hang"] + ["not_run"] * 11
    assert (done.returncode, len(events), run.info.finished) == (1, resets, False)


def test_a_busy_card_is_no_hang_and_no_reason_to_fall_back(host):
    done, run, events = host("busy-0", "--busy-timeout=3")
    assert (done.returncode, events, {it.outcome for it in run.results}) == (1, [], {"not_run"})
    assert "it is busy" in done.stdout


def test_a_healthy_card_takes_over(host):
    done, run, _ = host("wedged-0", "--cards=0,2")
    assert done.returncode == 0, done.stdout
    assert [(it.outcome, it.board) for it in run.results] == [("pass", "2")] * 12


def test_a_retry_on_another_card_blames_the_bad_one(host):
    _, run, _ = host("bad-0", "--cards=0,1", "--sample=4", PACE="0.2")
    failed = [(it.outcome, it.board, it.retry) for it in run.results if it.outcome != "pass"]
    assert failed
    assert set(failed) == {("wrong", "0", "board")}
