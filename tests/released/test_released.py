"""What a release stored keeps opening, and what its manual showed keeps working. Each folder is one release."""

import importlib
import json
import re
import shutil
from pathlib import Path

import msgspec
import pytest
from harness import opvary, results_in

from opvary.cli import main

HERE = Path(__file__).parent
RELEASES = sorted(path.parent for path in HERE.glob("*/known.yaml"))
SURFACE = json.loads((HERE / "f174b70" / "surface.json").read_text())
SIGMOID = "sigmoid-732561906065"


def failing_ids(run):
    lines = map(json.loads, (run / "results.jsonl").read_text().splitlines())
    return {line["id"] for line in lines if line["outcome"] == "wrong"}


@pytest.fixture(params=RELEASES, ids=lambda path: path.name)
def stored(request, tmp_path, monkeypatch):
    shutil.copytree(request.param, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_every_command_has_its_flags(capsys, tmp_path):
    for command, flags in SURFACE["commands"].items():
        if command == "run":
            output = opvary("run", "--help", cwd=tmp_path).stdout
        else:
            with pytest.raises(SystemExit):
                main([command, "--help"])
            output = capsys.readouterr().out
        assert set(flags) - set(re.findall(r"--[\w-]+", output)) == set(), command


def test_every_documented_name_exists():
    for module, names in SURFACE["names"].items():
        assert [name for name in names if not hasattr(importlib.import_module(module), name)] == []


def test_its_variations_keep_their_ids_inputs_and_metrics_and_its_failures_stay_known(stored):
    words = ("--target", "model", "--variations", "variations.json", "--kernels", "kernels", "--no-retry")
    done = opvary("run", *words, "--known", "known.yaml", "--report-dir", "now", cwd=stored)
    assert done.returncode == 0, done.stdout
    then, now = results_in(stored / "faulty"), results_in(stored / "now")
    assert {name for name, result in now.items() if result.known} == failing_ids(stored / "faulty")
    for field in ("outcome", "input_digest", "output_digest", "gain", "rel_l2"):
        assert {name: getattr(result, field) for name, result in now.items()} == pytest.approx(
            {name: getattr(result, field) for name, result in then.items()}
        )
    assert main(["diff", "faulty", "now", "--fail-on", "changed", "--fail-on", "drift"]) == 0


def test_its_runs_open_whole(stored, capsys):
    for run in ("sound", "faulty"):
        lines = [json.loads(line) for line in (stored / run / "results.jsonl").read_text().splitlines()]
        loaded = results_in(stored / run)
        for line in lines:
            upgraded = json.loads(msgspec.json.encode(loaded[line["id"]]))
            assert {key: upgraded[key] for key in line} == line
    assert main(["diff", "sound", "faulty", "--json"]) == 1
    assert {change["id"] for change in json.loads(capsys.readouterr().out)["regressions"]} == failing_ids(
        stored / "faulty"
    )
    assert main(["report", "faulty"]) == 0
    assert "gain 1.03" in (stored / "faulty" / "index.html").read_text()
    assert main(["merge", "faulty", "-o", "merged"]) == 0
    assert results_in(stored / "merged") == results_in(stored / "faulty")
    assert main(["known", "faulty", "--check", "known.yaml"]) == 0
    capsys.readouterr()
    main(["history", "sound", "faulty", "--json"])
    output = capsys.readouterr().out
    assert all(name in output for name in failing_ids(stored / "faulty"))


def test_its_failures_are_triaged_and_reproduced(stored):
    released = json.loads((stored / "faulty" / "triage.json").read_text())["groups"]
    triaged = opvary("triage", "faulty", "--json", cwd=stored)
    groups = json.loads(triaged.stdout)["groups"]
    assert sorted(group["ids"] for group in groups) == [
        [name] for name in sorted(failing_ids(stored / "faulty"))
    ]
    assert set(released[0]) <= set(groups[0])
    opvary("repro", "faulty", SIGMOID, "-o", "repro.py", cwd=stored)
    assert "1.03" in (stored / "repro.py").read_text()


def test_a_stored_plan_still_applies(tmp_path):
    shutil.copytree(HERE / "f174b70", tmp_path, dirs_exist_ok=True)
    words = ("net.py:build", "--target", "model", "--plan", "impact/plan.json", "--report-dir", "now")
    done = opvary("impact", *words, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    products = [
        result for result in results_in(tmp_path / "now").values() if result.op == "aten.addmm.default"
    ]
    assert sorted(result.source["settings"]["fidelity"] for result in products) == ["HiFi2", "HiFi3"]
    assert main(["report", str(tmp_path / "impact")]) == 0
