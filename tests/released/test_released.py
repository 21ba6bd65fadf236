"""What each release offered and stored keeps working. Each folder here is one release.

`arguments.json` adds to `surface.json` the names that the release's own tests and benchmarks imported,
and gives the arguments of each.
"""

import inspect
import json
import re
import shutil
from pathlib import Path

import pytest
from harness import opvary, results_in

from opvary.cli import main

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/surface.json"))
pytestmark = pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)
FAULTY = {"neg-301210876039", "sigmoid-732561906065"}


@pytest.fixture
def stored(release, tmp_path, monkeypatch):
    shutil.copytree(release, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_every_command_has_its_flags(release, capsys, tmp_path):
    for command, flags in json.loads((release / "surface.json").read_text())["commands"].items():
        if command == "run":
            said = opvary("run", "--help", cwd=tmp_path).stdout
        else:
            with pytest.raises(SystemExit):
                main([command, "--help"])
            said = capsys.readouterr().out
        assert set(flags) - set(re.findall(r"--[\w-]+", said)) == set(), command


def test_every_name_imports_and_takes_its_arguments_in_order(release):
    listed = json.loads((release / "arguments.json").read_text())
    for module, names in json.loads((release / "surface.json").read_text())["names"].items():
        assert set(names) <= set(listed[module])
    for module, names in listed.items():
        for name, arguments in names.items():
            found = getattr(__import__(module, fromlist=[name]), name)
            if arguments is None:
                continue
            now = inspect.signature(found).parameters
            assert set(arguments) <= set(now), f"{module}.{name}"
            positional = [key for key, it in now.items() if it.kind == it.POSITIONAL_OR_KEYWORD]
            kept = [key for key in arguments if key in positional]
            assert positional[: len(kept)] == kept, f"{module}.{name}"
            required = {
                key
                for key, it in now.items()
                if it.default is it.empty and it.kind not in (it.VAR_POSITIONAL, it.VAR_KEYWORD)
            }
            assert required <= set(arguments), f"{module}.{name}"


def test_its_variations_keep_their_ids_inputs_and_figures_and_its_failures_stay_known(stored):
    words = ("--target", "model", "--variations", "variations.json", "--kernels", "kernels", "--no-retry")
    done = opvary("run", *words, "--known", "known.yaml", "--report-dir", "now", cwd=stored)
    assert done.returncode == 0, done.stdout
    then, now = results_in(stored / "faulty"), results_in(stored / "now")
    assert {name for name, it in now.items() if it.known} == FAULTY
    for field in ("outcome", "input_digest", "output_digest", "gain", "rel_l2"):
        assert {name: getattr(it, field) for name, it in now.items()} == pytest.approx(
            {name: getattr(it, field) for name, it in then.items()}
        )


def test_its_runs_open_whole(stored, capsys):
    for run in ("sound", "faulty"):
        lines = [json.loads(line) for line in (stored / run / "results.jsonl").read_text().splitlines()]
        loaded = results_in(stored / run)
        assert [{key: getattr(loaded[line["id"]], key) for key in line} for line in lines] == lines
    assert main(["diff", "sound", "faulty", "--json"]) == 1
    assert {it["id"] for it in json.loads(capsys.readouterr().out)["regressions"]} == FAULTY
    assert main(["report", "faulty"]) == 0
    assert "gain 1.03" in (stored / "faulty" / "index.html").read_text()
    assert main(["merge", "faulty", "-o", "merged"]) == 0
    assert results_in(stored / "merged") == results_in(stored / "faulty")
    assert main(["known", "faulty", "--check", "known.yaml"]) == 0
    capsys.readouterr()
    main(["history", "sound", "faulty", "--json"])
    said = capsys.readouterr().out
    assert all(name in said for name in FAULTY)


def test_its_failures_are_triaged_and_reproduced(stored):
    released = json.loads((stored / "faulty" / "triage.json").read_text())["groups"]
    triaged = opvary("triage", "faulty", "--json", cwd=stored)
    groups = json.loads(triaged.stdout)["groups"]
    assert sorted(group["ids"] for group in groups) == [[name] for name in sorted(FAULTY)]
    assert set(released[0]) <= set(groups[0])
    opvary("repro", "faulty", "sigmoid-732561906065", "-o", "repro.py", cwd=stored)
    assert "1.03" in (stored / "repro.py").read_text()
