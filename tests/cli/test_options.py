"""Every command honours an option or refuses it by name."""

import os
import shutil
import subprocess
import sys

import pytest
from harness import ROOT
from harness import opvary as command

import opvary
from opvary.cli import COMMANDS, main
from opvary.data.store import load_run
from opvary.runner.options import RunOptions

RUN = str(ROOT / "tests" / "released" / "f174b70" / "faulty")
VARIATIONS = str(ROOT / "tests" / "released" / "f174b70" / "variations.json")
PAGE = str(ROOT / "tests" / "interop" / "fixtures" / "page.md")
MODEL = "--target model"

# A valid command line, and options that would have no effect on it.
UNUSED = {
    f"bringup {MODEL}": ["--variations=missing.json", "--sample=1", "--observed", "--compile", "--cards=0"],
    "capture torchvision:resnet18": ["--arch=wormhole", "--device-param=l1_small_size=0", "--seed=1"],
    f"check {VARIATIONS} {MODEL}": ["--variations=missing.json", "--train", "--input=1x3", "--cards=0"],
    f"coverage --needs {VARIATIONS} --json": ["--top=3", "--target=sim"],
    f"diff {RUN} {RUN}": ["--strict"],
    "doctor": ["--seed=1"],
    "exec": ["--seed=1"],
    f"explore relu {MODEL} --cases 1": ["--no-reset", "--sample=1", "--cards=0", "--compile"],
    f"export census {VARIATIONS}": ["--kernels=missing"],
    f"export coverage {RUN}": ["--kernels=missing"],
    f"history {RUN}": ["--strict"],
    f"impact torchvision:resnet18 --weights random {MODEL}": [
        "--variations=missing.json",
        "--sample=1",
        "--cards=0",
    ],
    f"import {PAGE} -o imported": ["--bind=t9=32", "--one-chip"],
    f"known {RUN} --check known.yaml": ["--strict"],
    f"merge {RUN} -o merged": ["--strict"],
    f"report {RUN} -o report.csv": ["--tables-only", f"--against={RUN}"],
    f"repro {RUN} hardtanh": ["--variations=missing.json", "--sample=1", "--report-dir=run", "--strict"],
    f"run --variations {VARIATIONS} {MODEL}": [
        "--reuse-on-card",
        "--no-reset",
        "--busy-timeout=5",
        "--watcher",
        "--on-hang=true --in-process",
        "--compile",
        "--cards=0",
    ],
    "selftest": ["--variations=missing.json", "--sample=1", "--report-dir=run", "--quick", "--strict"],
    "selftest --only sound": ["--faulty=missing", "--fidelity=LoFi", "--seed=0"],
    "selftest --only injected": ["--sound=missing.npz"],
    f"selftest --record sound.npz {MODEL}": ["--json", "--only=sound", "--dtype=float32"],
    "setup": ["--seed=1"],
    f"sweep {RUN}": ["--target=sim", "--fidelity=LoFi", "--report-dir=run"],
    f"triage {RUN}": ["--variations=missing.json", "--sample=1", "--report-dir=run"],
    f"triage {RUN} --no-device": ["--target=sim", "--kernels=missing", "--attempts=3"],
    "zoo --list": ["--output=zoo"],
}


def test_every_command_is_in_the_table():
    modules = (ROOT / "src" / "opvary" / "cli" / "commands").glob("[!_]*.py")
    assert {module.stem.rstrip("_") for module in modules} == set(COMMANDS)
    assert {line.split()[0] for line in UNUSED} == set(COMMANDS)


@pytest.mark.parametrize(
    ("line", "option"),
    [
        pytest.param(line, option, id=f"{line.split()[0]} {option.partition('=')[0]}")
        for line, options in UNUSED.items()
        for option in options
    ],
)
def test_an_option_without_effect_is_refused_by_name(line, option, tmp_path, monkeypatch, capsys):
    shutil.copytree(RUN, tmp_path / "stored")  # a command that fails to refuse may write to it
    monkeypatch.chdir(tmp_path)
    words = f"{line} {option}".replace(RUN, "stored").split()
    assert main(words) == (pytest.ExitCode.USAGE_ERROR if words[0] == "run" else 2)
    assert option.partition("=")[0] in capsys.readouterr().err
    assert [path.name for path in tmp_path.glob("[!.]*")] == ["stored"]


@pytest.mark.parametrize("option", [{"explore": 1}, {"fidelty": "LoFi"}, {"reuse_on_card": True}])
def test_python_refuses_them_too(option, tmp_path):
    (name,) = option
    with pytest.raises(opvary.UserError, match=name.replace("_", ".")):
        opvary.run(VARIATIONS, target="model", report_dir=tmp_path, **option)


def test_options_for_a_card_go_with_auto_and_stay_out_of_printed_commands(tmp_path):
    words = ["--no-reset", "--busy-timeout=5", "--quick", "--in-process", "--sample=1"]
    environment = os.environ | {"OPVARY_HOME": str(tmp_path / "home")}
    done = command("run", "--variations", VARIATIONS, *words, "--report-dir=r", cwd=tmp_path, env=environment)
    assert done.returncode in (0, 1), done.stdout + done.stderr
    run = load_run(tmp_path / "r")
    printed = [run.info.rerun_options(), *RunOptions.from_run(run, {}, resuming=True).command_line()]
    assert ("--no-reset" in " ".join(printed)) == (run.info.target == "card")


def test_pytest_refuses_a_run_s_options_on_other_tests(tmp_path, capsys):
    (tmp_path / "test_other.py").write_text("def test_nothing(): pass")
    words = ["-p", "opvary.plugin", "-p", "no:cacheprovider", str(tmp_path), "--variations=missing.json"]
    assert pytest.main(words) == pytest.ExitCode.USAGE_ERROR
    assert "--variations" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("command", "last_own"),
    [("bringup", "--json"), ("explore", "--plot"), ("sweep", "--show"), ("triage", "--json")],
)
def test_help_shows_a_command_s_own_options_first(command, last_own, capsys):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    text = capsys.readouterr().out
    assert text.index(f"\n  {last_own}") < text.index("\n  --kernels")


def test_the_main_help_groups_the_commands_without_torch():
    code = "import sys; sys.modules['torch'] = None; from opvary.cli import main; main(['--help'])"
    text = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert "Test kernels:\n  run " in text
    assert all(f"\n  {command} " in text for command in COMMANDS)
