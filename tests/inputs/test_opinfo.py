"""The variation set that is generated from torch's `OpInfo` samples."""

import importlib.util
import subprocess

import pytest

from opvary.cli import main
from opvary.errors import UserError
from opvary.inputs.variation_file import find_variation_files, load_variations

needs_extra = pytest.mark.skipif(not importlib.util.find_spec("expecttest"), reason="needs opvary[opinfo]")


@pytest.fixture(autouse=True)
def empty_home(tmp_path, monkeypatch):
    monkeypatch.setenv("OPVARY_HOME", str(tmp_path))


def test_without_the_extra_the_error_says_how_to_install_it(monkeypatch, capsys):
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util,
        "find_spec",
        lambda name, *more: None if name == "expecttest" else find_spec(name, *more),
    )
    assert main(["coverage", "--needs", "opinfo"]) == 2
    assert "pip install expecttest" in capsys.readouterr().err


@needs_extra
def test_the_samples_are_recorded_once(monkeypatch):
    run, commands = subprocess.run, []

    def record_one_op(command, **options):
        commands.append(command)
        return run([*command, "tanh"], **options)

    monkeypatch.setattr(subprocess, "run", record_one_op)
    files = find_variation_files(["opinfo"])
    assert find_variation_files(["opinfo"]) == files
    assert len(commands) == 1
    variations = load_variations(files)
    assert {variation.op for variation in variations} >= {"aten.tanh.default", "aten.tanh_backward.default"}
    dtypes = {variation.args["self"].dtype for variation in variations if variation.op == "aten.tanh.default"}
    assert dtypes == {"bfloat16", "float32", "int64", "uint8", "bool"}


@needs_extra
def test_a_failed_recording_gives_its_cause_and_is_not_cached(monkeypatch, tmp_path):
    failure = subprocess.CompletedProcess([], 1, "", "Traceback\nImportError: no module named x\n")
    monkeypatch.setattr(subprocess, "run", lambda *args, **options: failure)
    with pytest.raises(UserError, match="status 1: ImportError: no module named x"):
        find_variation_files(["opinfo"])
    assert not list(tmp_path.rglob("*.json"))
