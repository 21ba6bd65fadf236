"""A stored run earns its passes, loses no file, publishes no secret, and prints commands that work."""

import json
import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest
from harness import ROOT, call, essence, save_kernels, save_variations, tensor
from stored_runs import case, stored

from opvary.cli import main
from opvary.data import store
from opvary.data.store import load_run

RELEASED = ROOT / "tests/released/f174b70"
RELUS = [call("relu", self=tensor(rows, 40)) for rows in (1, 2)]
NEG = call("neg", self=tensor(2, 40))
SCALED = "import os\n{start}\n@kernel('aten.{op}.default')\ndef scaled(x, *_):\n    return ttnn.multiply(ttnn.{op}(x), {factor})\n"
SECRET = "s3cret-0451"
USAGE_ERROR = pytest.ExitCode.USAGE_ERROR


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OPVARY_HOME", str(tmp_path / "home"))
    monkeypatch.setitem(sys.modules, "ttnn", None)  # so that the `model` target is removed afterwards


def run(*words, cases=RELUS, worker=False):
    words += () if worker else ("--in-process",)
    file = save_variations(Path("v.json"), cases)
    return main(["run", "-q", "--target=model", f"--variations={file}", "--quick", *words])


def resume(folder, *words):
    return main(["run", "-q", f"--resume={folder}", "--in-process", *words])


def scale(op, factor, start=""):
    save_kernels(Path("k"), SCALED.format(op=op, factor=factor, start=start), f"{op}_kernel.py")


def contents(folder):
    return {
        str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()
    }


def edit_info(folder, **fields):
    """Change fields of run.json. None removes one."""
    path = Path(folder, "run.json")
    info = json.loads(path.read_text()) | fields
    path.write_text(json.dumps({name: value for name, value in info.items() if value is not None}))


@pytest.mark.parametrize(
    "words",
    [
        "check v.json",
        "sweep aten.relu.default --arg self=Nx32 --vary N=1,2",
        "explore aten.relu.default --cases=1",
    ],
)
def test_run_resumes_no_folder_of_another_command(words, capsys):
    save_variations(Path("v.json"), RELUS)
    assert main([*words.split(), "--target=model", "--in-process", "--report-dir=r"]) == 0
    for stored_format in (2, 1):
        if stored_format == 1:
            edit_info("r", format=1, command=None)
        before = contents("r")
        assert resume("r") == USAGE_ERROR
        assert "wrote it, not `opvary run`" in capsys.readouterr().err
        assert contents("r") == before


def test_run_resumes_no_released_impact_folder(capsys):
    shutil.copytree(RELEASED / "impact", "r")
    for _ in ("finished", "cut short before its answer"):
        before = contents("r")
        assert resume("r") == USAGE_ERROR
        assert "wrote it, not `opvary run`" in capsys.readouterr().err
        assert contents("r") == before
        Path("r/impact.json").unlink(missing_ok=True)


def test_a_released_run_resumes_and_becomes_format_2():
    shutil.copytree(RELEASED / "sound", "r")
    shutil.copy(RELEASED / "variations.json", ".")
    edit_info("r", finished=False, versions={"opvary": "0.0.1"})
    Path("r/results.jsonl").write_text("".join(Path("r/results.jsonl").read_text().splitlines(True)[:4]))
    assert resume("r") == 0
    outcomes = [
        {name: facts[0] for name, facts in essence(folder).items()} for folder in ("r", RELEASED / "sound")
    ]
    assert outcomes[0] == outcomes[1]
    info = json.loads(Path("r/run.json").read_text())
    assert (info["format"], info["command"], info["finished"]) == (2, "run", True)


def test_resuming_never_trades_a_runs_results_for_other_cases(monkeypatch, capsys):
    Path("variations").mkdir()
    save_variations(Path("variations/mine.json"), RELUS)
    assert main(["run", "-q", "--target=model", "--quick", "--in-process", "--report-dir=r"]) == 0
    before = essence("r")
    monkeypatch.chdir("r")
    assert resume(".") == 0
    assert resume(".", f"--variations={save_variations(Path('../other.json'), [NEG])}") == USAGE_ERROR
    assert "would be lost" in capsys.readouterr().err
    assert essence(".") == before


def test_a_replaced_run_leaves_none_of_its_files_and_all_of_the_users():
    shutil.copytree(RELEASED / "impact", "r")
    shutil.copytree(RELEASED / "impact", "edited")
    Path("edited/plan.json").write_text(Path("edited/plan.json").read_text().replace("HiFi2", "HiFi4"))
    saved = f"saved/{load_run('r').results[0].id}.json"
    for name in (saved, "saved/mine.json", "evidence/a-1/earlier-cases.txt", "evidence/a-1/worker.log"):
        Path("r", name).parent.mkdir(parents=True, exist_ok=True)
        Path("r", name).write_text("{}")
    assert [run(f"--report-dir={folder}") for folder in ("r", "edited")] == [0, 0]
    of_new_run = {"run.json", "results.jsonl", "score.md", "index.html"}
    assert set(contents("r")) == of_new_run | {"saved/mine.json"}
    assert set(contents("edited")) == of_new_run | {"plan.json"}
    assert not Path("r/evidence").exists()


def test_an_edited_saved_call_keeps_its_tensors():
    stored(Path("r"), [case(1)])
    Path("r/saved").mkdir()
    files = {f"{name}.json": f"{name}.safetensors" for name in (case(1).id, "unedited")}
    for call_file, tensor_file in files.items():
        Path("r/saved", call_file).write_text(json.dumps({"file": tensor_file}))
        Path("r/saved", tensor_file).write_bytes(b"tensors")
    store.record_files(Path("r"), *Path("r/saved").iterdir())
    with Path("r/saved", f"{case(1).id}.json").open("a") as edited:
        edited.write("\n")
    stored(Path("r"), [case(2)])
    assert set(contents("r/saved")) == {f"{case(1).id}.json", f"{case(1).id}.safetensors"}


@pytest.mark.parametrize(
    "words",
    [
        "run --target=model --in-process --variations=r -k 1x32 --report-dir=r",
        "run --target=model --in-process --variations=v.json --report-dir=site",
        "run --target=model --in-process --variations=v.json --junitxml=v.json",
        "run --target=model --in-process --variations=v.json --reuse-on-card",
        "report site",
        "report r -o notes.md",
        "report r -o notes.csv",
        "report r -o new.html --tables-only",
        "report r -o new.md --against site",
        "history r -o notes.md",
        "history r -o r/results.jsonl",
        "merge r -o site --force",
        "merge empty -o r --force",
    ],
)
def test_a_command_that_would_lose_a_file_or_ignore_an_option_is_refused(words):
    stored(Path("r"), [case(1), case(2)])
    stored(Path("site"), [case(1)])
    stored(Path("empty"), [])
    save_variations(Path("v.json"), RELUS)
    for name in ("site/index.html", "notes.md", "notes.csv"):
        Path(name).write_text("mine")
    before = contents(".")
    assert main(words.split()) in (2, USAGE_ERROR)
    assert contents(".") == before


def test_reuse_and_resume_follow_the_variables_that_each_kernel_reads(monkeypatch):
    scale("relu", "float(os.getenv('RELU_GAIN', 1))")
    scale("neg", "GAIN", start="from os import environ\nGAIN = float(environ['NEG_GAIN'])")
    scale("abs", "1 + sum(name.startswith('ABS_') for name in os.environ)")
    cases = [*RELUS, NEG, call("abs", self=tensor(2, 40))]
    monkeypatch.setenv("NEG_GAIN", "1")
    assert run("--kernels=k", "--report-dir=r", cases=cases) == 0

    def reusing(**variables):
        with monkeypatch.context() as patch:
            for name, value in variables.items():
                patch.setenv(name, value)
            run("--kernels=k", "--reuse=r", "--report-dir=new", cases=cases)
        return ["reused" if result.reused else result.outcome for result in load_run("new").results]

    assert reusing() == ["reused"] * 4
    assert reusing(RELU_GAIN="2") == ["wrong", "wrong", "reused", "pass"]
    assert reusing(NEG_GAIN="2", ABS_MORE="") == ["reused", "reused", "wrong", "wrong"]
    assert reusing(OPVARY_HOME="without the key") == ["reused", "reused", "pass", "pass"]
    monkeypatch.setenv("NEG_GAIN", "2")
    assert resume("r") == 1


def test_a_variable_counts_if_a_module_read_it_for_the_op_definitions_first(monkeypatch):
    Path("lib").mkdir()
    Path("lib/gain_setting.py").write_text("import os\nGAIN = float(os.getenv('SHARED_GAIN', 1))")
    scale("relu", "gain_setting.GAIN", start="import gain_setting")
    Path("defs.py").write_text(
        f"import sys\nsys.path.append({str(Path('lib').resolve())!r})\nimport gain_setting"
    )
    monkeypatch.setattr(sys, "path", [*sys.path])
    words = ["--kernels=k", "--load=defs.py", "--no-retry"]
    assert run(*words, "--report-dir=r", worker=True) == 0
    monkeypatch.setenv("SHARED_GAIN", "2")
    assert run(*words, "--reuse=r", "--report-dir=new", worker=True) == 1


def test_a_narrower_resume_keeps_no_result_from_other_settings(monkeypatch):
    assert run("--report-dir=r") == 0
    monkeypatch.setenv("TT_METAL_NULL_KERNELS", "1")
    assert resume("r", "-k", RELUS[0].id) == 0
    assert [result.id for result in load_run("r").results] == [RELUS[0].id]


def test_no_secret_is_stored_or_printed_though_its_change_is_seen(monkeypatch, capsys):
    scale("relu", "2 if os.environ['MY_TOKEN'] else 1")
    for name in ("TT_API_TOKEN", "MY_TOKEN"):
        monkeypatch.setenv(name, SECRET)
    monkeypatch.setenv("TT_METAL_CLEAR_L1", "1")
    words = ["--kernels=k", "--junitxml=junit.xml", "--no-retry"]
    assert run(*words, f"--on-hang=notify --token {SECRET}", "--report-dir=r", worker=True) == 1
    assert SECRET not in capsys.readouterr().out
    assert not [name for name, data in contents(".").items() if SECRET.encode() in data]
    environment = load_run("r").info.environment
    assert environment["TT_METAL_CLEAR_L1"] == "1"
    assert "TT_API_TOKEN" in environment
    monkeypatch.setenv("TT_API_TOKEN", "another")
    assert run(*words, "--reuse=r", "--report-dir=new") == 1
    assert not any(result.reused for result in load_run("new").results)


def test_a_secret_in_an_old_run_is_not_published_again(capsys):
    shutil.copytree(RELEASED / "sound", "old")
    edit_info("old", environment={"TT_API_TOKEN": SECRET}, invocation={"on_hang": f"notify {SECRET}"})
    shutil.copytree(RELEASED / "faulty", "out/new")
    edit_info("out/new", started="2099-01-01T00:00:00+00:00")
    commands = (
        "diff old out/new",
        "diff old out/new --json",
        "history old out/new",
        "merge old -o out/merged",
    )
    for words in (*commands, "report out/new --against old"):
        assert main(words.split()) in (0, 1)
    printed = capsys.readouterr().out
    assert "TT_API_TOKEN" in printed
    assert SECRET not in printed
    assert not [name for name, data in contents("out").items() if SECRET.encode() in data]


@pytest.mark.parametrize(
    ("words", "note"),
    [
        (["--sample=1"], "Only a sample ran: 1 of 2 variations (--sample 1)."),
        (["-k", "2x40"], "Only a selection ran: 1 of 2 variations"),
        (["--reuse=all"], "2 of 2 results reused from an earlier run."),
    ],
)
def test_each_summary_says_when_not_everything_ran(words, note, capsys):
    assert run("--report-dir=all") == 0
    assert not re.search("Only a|reused", capsys.readouterr().out)
    assert run("--report-dir=r", *words) == 0
    for text in (capsys.readouterr().out, Path("r/score.md").read_text(), Path("r/index.html").read_text()):
        assert note in text.replace("\\", "")


def test_a_narrow_run_in_between_hides_no_regression_and_triage_keeps_it_on_the_page():
    scale("relu", 1)
    assert run("--kernels=k") == 0
    assert run("--kernels=k", "-k", RELUS[0].id) == 0
    scale("relu", "2 if x.shape[0] == 2 else 1")
    assert run("--kernels=k") == 1
    assert main(["report", "reports/latest", "--against", "reports"]) == 0

    def comparison():
        page = Path("reports/latest/index.html").read_text()
        return re.findall(r'<section id="(?:changes|trend)">.*?</section>', page, re.DOTALL)

    changes, trend = comparison()
    assert "Regressions: 1. 2 variations compared." in changes
    for folder in sorted(Path("reports").glob("run-*")):
        if not folder.samefile("reports/latest"):  # as when only this run was downloaded
            shutil.rmtree(folder)
    assert main(["triage", "reports/latest", "--no-device"]) == 1
    assert comparison() == [changes, trend]


def test_a_pasted_rerun_gives_the_same_result_from_any_folder_and_disturbs_nothing(
    monkeypatch, tmp_path, capsys
):
    scale("relu", "2 if x.shape[0] == 2 else 1")
    assert run("--kernels=k", "--seed=-3", "--dtype=float32", "--sample=2") == 1
    (command,) = re.findall(r"^  rerun +opvary (.*)", capsys.readouterr().out, re.MULTILINE)
    first, before = Path("reports/latest").resolve(), contents("reports/latest")
    Path("v.json").unlink()
    for folder in (tmp_path, tmp_path / "k"):
        monkeypatch.chdir(folder)
        assert main([*shlex.split(command), "--in-process"]) == 1
        (place,) = re.findall(r"^Stored in (.*)", capsys.readouterr().out, re.MULTILINE)
        assert essence(place) == {RELUS[1].id: essence(first)[RELUS[1].id]}
    assert (tmp_path / "reports/latest").resolve() == first
    assert contents(first) == before
    assert list((tmp_path / "reports").glob("run-*")) == [first]
