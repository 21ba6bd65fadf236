"""How many processes a run on the simulator starts by default."""

import json
from types import SimpleNamespace

import pytest

from opvary.files import bundled_folder
from opvary.plugin import distribution
from opvary.runner import batch, limits

GIB = 2**30


@pytest.fixture
def machine(monkeypatch):
    """Eight cores and a simulator. Set `available` to change the free memory."""
    memory = SimpleNamespace(available=64 * GIB)
    monkeypatch.setattr(limits, "cores", lambda: 8)
    monkeypatch.setattr(limits, "total_memory", lambda: 64 * GIB)
    monkeypatch.setattr(limits.psutil, "virtual_memory", lambda: memory)
    monkeypatch.setattr(distribution, "simulator_library", lambda arch: "libttsim.so")
    monkeypatch.setattr(batch, "choose_target", lambda wanted, *_: (wanted, "as asked"))
    return memory


@pytest.fixture
def workers(machine, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cases = [
        {"op": "aten.relu.default", "args": {"self": {"shape": [size], "dtype": "bfloat16"}}}
        for size in range(1, 11)
    ]
    cases += [
        {"op": "aten.neg.default", "args": {"self": {"shape": [size], "dtype": "bfloat16"}}}
        for size in range(1, 4)
    ]
    (tmp_path / "cases.json").write_text(json.dumps({"format": 1, "variations": cases}))

    def chosen(*words):
        common = ["-p", "opvary.plugin", "--noconftest", "--variations=cases.json", "--target=sim"]
        config = pytest.Config.fromdictargs({}, [*common, str(bundled_folder("optests")), *words])
        try:
            distribution.choose_workers(config)
            return config.option.numprocesses or 1
        finally:
            config._ensure_unconfigure()

    return chosen


@pytest.mark.parametrize(
    ("words", "count"),
    [
        ([], 8),
        (["-k", "neg"], 3),
        (["-k", "not neg"], 8),
        (["-n", "5"], 5),
        (["-n", "0"], 1),
        (["--pdb"], 1),
        (["-s"], 1),
        (["--in-process"], 1),
        (["--target=model"], 1),
        (["."], 1),
    ],
)
def test_the_simulator_gets_every_core_that_a_case_can_use(workers, words, count):
    assert workers(*words) == count


def test_workers_fit_in_the_free_memory(machine):
    machine.available = 7 * GIB
    assert limits.affordable_workers([1000] * 20) == 3
    assert limits.affordable_workers([80_000_000, *[1000] * 20]) == 1
    machine.available = GIB
    assert limits.affordable_workers([1000] * 20) == 1
