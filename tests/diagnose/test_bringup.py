"""The ladder stops at the first broken rung, or skips only what needs it."""

import json

import pytest
from harness import save_kernels

from opvary.cli import main
from opvary.data.store import load_run
from opvary.diagnose.bringup import OPEN, climb, rungs
from opvary.runner.device import DeviceLost
from opvary.runner.options import RunOptions
from opvary.runner.runner import Runner

BROKEN = """
    @kernel("aten.exp.default")
    def exp(x):
        return ttnn.multiply(ttnn.exp(x), 1.25)
"""


@pytest.fixture(scope="module")
def kernels(tmp_path_factory):
    return str(save_kernels(tmp_path_factory.mktemp("kernels"), BROKEN))


def test_a_sound_device_climbs_every_rung(tmp_path, capsys):
    assert main(["bringup", "--target", "model", "--json", "--report-dir", str(tmp_path)]) == 0
    assert {rung["state"] for rung in json.loads(capsys.readouterr().out)["rungs"]} == {"ok"}
    run = load_run(tmp_path)
    assert run.info.finished
    assert len(run.results) == sum(len(rung.cases) for rung in rungs())


def test_a_broken_rung(kernels):
    with Runner(RunOptions(target="model", kernels=(kernels,), no_retry=True)) as runner:
        stopped, kept = (
            list(climb(runner, keep_going=keep_going, on_result=lambda _: None))
            for keep_going in (False, True)
        )
    states = [step.state for step in stopped]
    broken = stopped[states.index("broken")]
    assert broken.rung == "elementwise"
    assert "gain: the output is 1.25" in broken.notes[0]
    assert set(states[states.index("broken") + 1 :]) == {"skipped"}
    skipped = [step.rung for step in kept if step.state == "skipped"]
    assert skipped == ["elementwise in float32", "elementwise in int32", "softmax"]
    assert (kept[-1].rung, kept[-1].state) == ("convolution", "ok")


def test_a_device_that_does_not_open(monkeypatch, capsys):
    def refuse(_):
        raise DeviceLost("no answer from the board")

    monkeypatch.setattr("opvary.runner.device.WorkerDevice.open", refuse)
    assert main(["bringup", "--target", "model", "--keep-going"]) == 1
    output = capsys.readouterr().out
    assert "no answer from the board" in output
    assert output.count("skipped") == len(rungs())
    assert output.endswith(f"Broken: {OPEN}.\n")
