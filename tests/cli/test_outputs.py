"""No command writes over an input or a file of another kind, or replaces content with nothing."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest
from harness import ROOT

from opvary.cli import COMMANDS, main
from opvary.cli.commands.export import FORMATS
from opvary.errors import UserError
from opvary.files import FileKind, Output
from opvary.inputs.variation_file import VariationFile, read_variation_file

RELEASED = ROOT / "tests" / "released" / "f174b70"
NOTE = FileKind.starting("a note", "note:")
NET = "import torch\ndef build(): return torch.nn.ReLU(), (torch.ones(2, 3),)\n"
MODEL = "--target model"

# Each command line, and a file that it would write. `out` is a folder.
WRITERS = [
    (f"bringup {MODEL} --report-dir out", "out/index.html"),
    ("capture net.py:build -o out/x.json", "out/x.json"),
    (f"check variations.json {MODEL} --report-dir out", "out/variations.json"),
    ("diff sound faulty -o out/x.md", "out/x.md"),
    (f"exec {MODEL} --capture out/x.json -- {sys.executable} -c pass", "out/x.json"),
    (f"explore relu {MODEL} --cases 1 -o out/x.json", "out/x.json"),
    (f"explore relu {MODEL} --cases 1 --plot out/x.svg", "out/x.svg"),
    *[(f"export {name} variations.json -o out/x", "out/x") for name in FORMATS],
    ("history sound faulty -o out/x.json", "out/x.json"),
    *[
        (f"impact net.py:build {MODEL} --report-dir out", f"out/{name}")
        for name in ("impact.json", "impact.html")
    ],
    (f"impact net.py:build {MODEL} --goal-pcc 0.9 --report-dir out", "out/plan.json"),
    ("import page.md -o out", "out/page.json"),
    ("known faulty -o out/x.yaml", "out/x.yaml"),
    ("merge sound -o out --force", "out/results.jsonl"),
    *[(f"report sound -o out/x.{suffix}", f"out/x.{suffix}") for suffix in ("md", "html", "csv")],
    ("report sound -o out", "out/score.md"),
    ("repro faulty hardtanh -o out/x.py", "out/x.py"),
    (f"run --variations variations.json {MODEL} --report-dir out", "out/score.md"),
    (f"selftest {MODEL} --record out/x.npz", "out/x.npz"),
    (f"sweep relu --arg self=N --vary N=2,3 {MODEL} --report-dir out", "out/sweep-cases.json"),
    ("triage faulty -o out/x.json", "out/x.json"),
    ("zoo resnet50 -o out", "out/resnet50.json"),
]
WITHOUT_OUTPUT = {"coverage", "doctor", "setup"}

# Each command line, and a file that it must not replace, although that may be of the output's kind.
KEPT = [
    ("capture net.py:build -o OUT", "net.py"),
    ("diff sound faulty -o OUT", "faulty/results.jsonl"),
    (f"exec {MODEL} --capture OUT -- {sys.executable} net.py", "net.py"),
    (f"explore relu {MODEL} --cases 1 --variations variations.json -o OUT", "variations.json"),
    ("export csv faulty -o OUT", "faulty/run.json"),
    ("export input-variations page.md -o OUT", "page.md"),
    ("history sound faulty -o OUT", "sound/run.json"),
    ("known faulty -o OUT", "faulty/run.json"),
    ("repro faulty hardtanh --kernels kernels -o OUT", "kernels/faulty.py"),
    ("triage faulty -o OUT", "variations.json"),
]


@pytest.fixture
def project(tmp_path, monkeypatch):
    shutil.copytree(RELEASED, tmp_path, dirs_exist_ok=True)
    shutil.copy(ROOT / "tests" / "interop" / "fixtures" / "page.md", tmp_path)
    (tmp_path / "net.py").write_text(NET)
    (tmp_path / "out").mkdir()
    monkeypatch.chdir(tmp_path)
    return tmp_path


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.suffix != ".pyc"}


def assert_refused(line, named, project, capsys):
    before = contents(project)
    status = main(line.split())
    assert contents(project) == before
    assert status == (pytest.ExitCode.USAGE_ERROR if line.startswith("run ") else 2)
    assert named in capsys.readouterr().err


def test_every_command_is_in_the_table():
    assert {line.split()[0] for line, _ in WRITERS} == set(COMMANDS) - WITHOUT_OUTPUT


@pytest.mark.parametrize(
    ("line", "file"), WRITERS, ids=[f"{line.split()[0]} {file}" for line, file in WRITERS]
)
def test_a_file_of_another_kind_is_kept(line, file, project, capsys):
    Path(file).write_text('{"my": "only copy"}\n')
    assert_refused(line, Path(file).name, project, capsys)


@pytest.mark.parametrize("link", [None, os.symlink, os.link], ids=["itself", "symlink", "hard link"])
@pytest.mark.parametrize(("line", "file"), KEPT, ids=[f"{line.split()[0]} {file}" for line, file in KEPT])
def test_an_input_is_kept_under_any_name(line, file, link, project, capsys):
    if link:
        link(project / file, file := f"out/link{Path(file).suffix}")
    assert_refused(line.replace("OUT", file), Path(file).name, project, capsys)


@pytest.mark.parametrize(
    "line",
    [
        *[
            f"{command} sound faulty -o out/x.{suffix}"
            for command in ("diff", "history")
            for suffix in ("md", "json", "txt")
        ],
        *[f"report faulty -o out/x.{suffix}" for suffix in ("md", "html", "csv")],
        *[f"export {name} faulty -o out/x" for name in FORMATS],
        "import page.md variations.json -o out",
        "known faulty -o out/x.yaml",
    ],
)
def test_a_command_replaces_its_own_output(line, project):
    first, written = main(line.split()), contents(project / "out")
    assert written
    assert main(line.split()) == first < 2
    assert contents(project / "out").keys() == written.keys()


def test_an_import_does_not_replace_a_capture_of_the_same_name(project, capsys):
    shutil.copy("variations.json", "out/page.json")
    assert_refused("import page.md -o out", "page.json", project, capsys)


@pytest.mark.parametrize("line", ["capture net.py:build -o out/page.json", "import page.md -o out"])
def test_a_variation_file_that_was_edited_or_written_by_hand_is_kept(line, project, capsys):
    assert main(line.split()) == main(line.split()) == 0
    file = Path("out/page.json")
    edited = json.loads(file.read_text())
    edited["variations"][0]["calls"] = 99
    for content in (edited, json.loads(Path("variations.json").read_text())):
        file.write_text(json.dumps(content, indent=1))
        assert_refused(line, "page.json", project, capsys)


def test_nothing_does_not_replace_content(project, capsys):
    read_variation_file(project / "variations.json").save(project / "good.json")
    before = contents(project)
    assert not VariationFile("empty", []).save(project / "good.json")
    assert contents(project) == before
    assert "left as it was" in capsys.readouterr().err


def test_a_link_and_the_permissions_survive(tmp_path):
    (real := tmp_path / "real").write_text("note: old")
    real.chmod(0o600)
    (tmp_path / "link").symlink_to(real)
    assert Output(tmp_path / "link", NOTE).write("note: new")
    assert (real.read_text(), real.stat().st_mode & 0o777) == ("note: new", 0o600)


def test_a_file_that_appears_during_the_work_is_kept(tmp_path):
    output = Output(tmp_path / "file", NOTE)
    output.path.write_text("mine")
    with pytest.raises(UserError, match="not a note"):
        output.write("note: new")
    assert output.path.read_text() == "mine"


def test_a_failed_write_leaves_the_old_file_whole(tmp_path, monkeypatch):
    def fill_the_disk(path, data):
        path.write_text("no")
        raise OSError(28, "No space left on device")

    (tmp_path / "file").write_text("note: old")
    monkeypatch.setattr(Path, "write_bytes", fill_the_disk)
    with pytest.raises(UserError, match="No space"):
        Output(tmp_path / "file", NOTE).write("note: new")
    assert contents(tmp_path) == {tmp_path / "file": b"note: old"}
