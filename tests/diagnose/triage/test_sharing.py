"""What triage and repro hand to other people: files without private data, and commands that work."""

import json
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from harness import call, save_kernels, save_variations, tensor
from safetensors.torch import save_file

from opvary.cli import main
from opvary.data.store import RunWriter, load_run
from opvary.diagnose.triage.session import TriageFiles
from opvary.inputs.variation_file import load_variations
from opvary.runner.options import RunOptions
from opvary.runner.provenance import describe_run
from opvary.runner.runner import Runner
from opvary.targets import model

KERNELS = """
@kernel("aten.tanh.default")
def always_wrong(x):
    return ttnn.multiply(ttnn.tanh(x), 1.5)

@kernel("aten.abs.default")
def wrong_for_outliers(x):
    return ttnn.abs(ttnn.clamp(x, -50000.0, 50000.0))

@kernel("aten.embedding.default", layout={"indices": "row_major"})
def negated(weight, indices, *_):
    return ttnn.neg(ttnn.embedding(indices, weight, layout=ttnn.TILE_LAYOUT))
"""
TOKENS = [911, 407, 733, 128, 555, 842]


@pytest.fixture
def options(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return ["--target", "model", "--kernels", str(save_kernels(tmp_path / "my kernels", KERNELS)), "--quick"]


def real_values():
    values = torch.linspace(-2, 2, 64 * 96).bfloat16().reshape(64, 96)
    values[0, 0] = 65536
    return values


def save_cases():
    save_file({"x": real_values()}, "real.safetensors")
    real = tensor(64, 96, values={"stored": {"file": "real.safetensors", "name": "x"}})
    prompt = tensor(1, 6, dtype="int64", values={"data": TOKENS})
    entries = [{"op": f"aten.{op}.default", "args": {"self": real}} for op in ("tanh", "abs")]
    entries.append({"op": "aten.embedding.default", "args": {"weight": tensor(1000, 32), "indices": prompt}})
    Path("cases.json").write_text(json.dumps({"variations": entries}))
    return "cases.json"


def shell(command):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    return subprocess.run(
        command, shell=True, env=os.environ | {"PATH": path}, capture_output=True, text=True
    )


def inputs_of(script, monkeypatch):
    """Run a script up to where it opens the device."""
    monkeypatch.setitem(sys.modules, "ttnn", model.build())
    head = Path(script).with_name("head.py")
    head.write_text(Path(script).read_text().partition("device = ")[0].replace("__file__", repr(script)))
    return runpy.run_path(str(head))


def test_a_script_has_real_tensors_only_if_it_needs_them_and_then_says_so(options, monkeypatch):
    monkeypatch.setattr("opvary.diagnose.repro.inputs._MAX_EMBEDDED", 1000)
    assert main(["repro", save_cases(), "abs", "-o", "fault.py", "--always-report", *options]) == 0
    assert torch.equal(inputs_of("fault.py", monkeypatch)["in_self"], real_values())
    assert Path("fault.safetensors").exists()
    for name in ("fault.py", "fault.md"):
        assert "private data" in Path(name).read_text().splitlines()[2].lower()

    assert main(["repro", "cases.json", "tanh", "-o", "fault.py", *options]) == 0
    assert not torch.equal(inputs_of("fault.py", monkeypatch)["in_self"], real_values())
    assert not Path("fault.safetensors").exists()
    assert Path("fault.md").read_text().startswith("# [kernel]: ")  # in place of the earlier report
    for name in ("fault.py", "fault.md"):
        assert not re.search("private data|real.safetensors", Path(name).read_text(), re.IGNORECASE)


def test_a_script_holds_no_prompt_that_it_does_not_need(options, monkeypatch):
    assert main(["repro", save_cases(), "embedding", "-o", "fault.py", "--always-report", *options]) == 0
    assert inputs_of("fault.py", monkeypatch)["in_indices"].flatten().tolist() != TOKENS
    assert "911, 407" not in Path("fault.py").read_text() + Path("fault.md").read_text()


def test_the_command_that_repro_prints_shows_the_fault(options, capsys):
    cases = save_variations(Path("cases.json"), [call("tanh", self=tensor(4, 32))])
    assert main(["repro", str(cases), "tanh", "-o", "my out/it's.py", "--always-report", *options]) == 0
    printed = re.search(r"^Run it: (.*)", capsys.readouterr().out, re.MULTILINE)[1]
    in_report = re.search(r"```sh\n(.*)\n```", Path("my out/it's.md").read_text())[1]
    assert in_report in printed
    assert in_report in Path("my out/it's.py").read_text()
    ran = shell(printed)
    assert (ran.returncode, "FAULT: " in ran.stderr) == (1, True), ran.stderr


@pytest.mark.parametrize(
    "flag", ["--variations=x.json", "--report-dir=x", "--sample=1", "--strict", "--repeat=2"]
)
def test_repro_refuses_an_option_that_it_would_ignore(options, capsys, flag):
    assert main(["repro", save_cases(), "tanh", flag, *options]) == 2
    assert flag.partition("=")[0] in capsys.readouterr().err


@pytest.fixture
def run(options):
    chosen = RunOptions(target="model", kernels=(options[3],), quick=True, seed=3)
    with Runner(chosen) as runner, RunWriter(Path("my run"), describe_run(chosen)) as writer:
        for case in load_variations([Path(save_cases())]):
            writer.append(runner.attempt(case).result)
    return Path("my run")


def test_the_smallest_cases_have_real_values_only_where_needed_and_fail_as_printed(run, capsys):
    assert main(["triage", str(run), "--attempts", "12"]) == 1
    header, *lines = (run / "smallest.json").read_text().splitlines()
    cases = {case.name: case for case in load_variations([run / "smallest.json"])}
    assert cases["tanh"].args["self"].values is None
    assert cases["embedding"].args["indices"].values is None
    assert cases["abs"].args["self"].values is not None
    assert header.count("are real") == 1
    assert ["aten.abs" in line for line in lines if "are real" in line] == [True]

    printed = re.search(r"^Run the smallest cases: (.*)", capsys.readouterr().out, re.MULTILINE)[1]
    assert shell(f"{printed} --report-dir again").returncode == 1
    signatures = [
        {result.signature for result in load_run(folder).results} for folder in (run, Path("again"))
    ]
    assert signatures[0] == signatures[1]


def test_a_lesser_triage_keeps_what_a_fuller_one_found(run):
    def files():
        return [(run / name).read_text() for name in ("triage.json", "smallest.json")]

    assert main(["triage", str(run), "--attempts", "4"]) == 1
    fuller = files()
    for lesser in (["--no-device"], ["--top", "1", "--attempts", "4"]):
        assert main(["triage", str(run), *lesser]) == 1
        assert files() == fuller


@pytest.mark.parametrize("during_search", [False, True])
def test_an_edited_file_of_smallest_cases_is_never_replaced(run, capsys, monkeypatch, during_search):
    command = ["triage", str(run), "--top", "1", "--attempts", "2"]
    assert main(command) == 1
    smallest = run / "smallest.json"
    edited = smallest.read_text().replace("group 1", "my own note")
    assert edited != smallest.read_text()
    save = TriageFiles.save

    def edit_and_save(files, findings):
        smallest.write_text(edited)
        return save(files, findings)

    if during_search:
        monkeypatch.setattr(TriageFiles, "save", edit_and_save)
    else:
        smallest.write_text(edited)
    for _ in range(2):  # the second time, triage replaces its own unedited file
        capsys.readouterr()
        assert main(command) == 1
        assert smallest.read_text() == edited
        assert f"--variations={run / 'smallest-2.json'}" in capsys.readouterr().out
    assert {path.name for path in run.glob("smallest*")} == {"smallest.json", "smallest-2.json"}
    assert load_variations([run / "smallest-2.json"])


def test_a_named_file_of_smallest_cases_is_replaced_only_if_unedited(run, capsys, tmp_path):
    named = tmp_path / "mine.json"
    command = ["triage", str(run), "--top", "1", "--attempts", "2", "-o", str(named)]
    assert main(command) == 1
    named.write_text(json.dumps(json.loads(named.read_text()), indent=2), newline="\r\n")  # only reformatted
    assert main(command) == 1
    edited = named.read_text().replace("group 1", "my own note")
    named.write_text(edited)
    assert main(command) == 2
    assert "has been edited" in capsys.readouterr().err and named.read_text() == edited
