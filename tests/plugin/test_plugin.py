"""`opvary run` and `pytest optests`, as a user calls them, on the `model` target."""

import json
import shlex
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
from harness import (
    ROOT,
    call,
    convolution,
    essence,
    opvary,
    results_in,
    save_kernels,
    save_variations,
    tensor,
)

from opvary.cli import main
from opvary.data.store import load_run

RELUS = [call("relu", self=tensor(rows, 40)) for rows in (1, 2, 3)]
LONG = convolution(512, 4, 16)
NO_KERNEL = call("linalg_matrix_exp", self=tensor(4, 4))
LOUD_ON_TWO_ROWS = """
@kernel("aten.relu.default")
def relu(x):
    return ttnn.multiply(ttnn.relu(x), 1.03) if x.shape[0] == 2 else ttnn.relu(x)
"""


def results_in_r():
    return load_run(Path("r")).results


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs in an empty folder, in this process, and returns the exit status."""
    monkeypatch.chdir(tmp_path)

    def run(*words, cases=None):
        given = [f"--variations={save_variations(tmp_path / 'v.json', cases)}"] if cases else []
        return main(["run", "--target", "model", *given, *map(str, words)])

    return run


def test_the_main_job_selects_exactly_the_31_convolutions():
    command = [sys.executable, "-m", "pytest", "optests", "-k", "convolution", "--collect-only", "-q"]
    listed = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    assert listed.count("::test_op[") == 31
    assert "test_op[convolution-398021722489-1x512x10x10-24x512x3x3]" in listed


def test_a_run_is_printed_and_stored(run, tmp_path, capsys):
    assert run("--junitxml=junit.xml", cases=[*RELUS, LONG, NO_KERNEL]) == 0
    latest = tmp_path / "reports" / "latest"
    assert {path.name for path in latest.iterdir()} == {"results.jsonl", "run.json", "score.md", "index.html"}
    assert [result.outcome for result in load_run(latest).results] == ["pass"] * 3 + [
        "imprecise",
        "no_kernel",
    ]
    assert load_run(latest).info.finished
    last = json.loads((latest / "results.jsonl").read_text().splitlines()[-1])
    assert (last["pcc"], last["gain"], last["rel_l2"], last["models"]) == (None, None, None, ["tiny"])
    printed = capsys.readouterr().out
    assert "predicted" in printed
    assert "--packer-accumulate" in printed
    gains = [
        float(element.get("value"))
        for element in ElementTree.parse("junit.xml").iter("property")
        if element.get("name") == "gain"
    ]
    assert gains == [1, 1, 1, results_in(latest)[LONG.id].gain]


def test_the_named_setting_fixes_an_imprecise_case(run):
    assert run("--packer-accumulate", "--report-dir=r", cases=[LONG, RELUS[0]]) == 0
    assert [(result.outcome, result.settings_applied) for result in results_in_r()] == [
        ("pass", True),
        ("pass", False),
    ]


def test_strict_fails_on_imprecise_and_on_skips(run, capsys):
    assert run("--strict", cases=[RELUS[0], LONG, NO_KERNEL]) == 1
    assert "2 failed, 1 passed" in capsys.readouterr().out


def test_min_pcc_only_tightens(run):
    assert run("--min-pcc=0.9999", "--report-dir=r", "--dtype=bfloat16", cases=[RELUS[0], LONG]) == 1
    assert [result.outcome for result in results_in_r()] == ["pass", "wrong"]


def test_a_run_of_nothing_but_skips_fails(run, capsys):
    assert run(cases=[NO_KERNEL]) == 1
    assert "every case was skipped" in capsys.readouterr().out


def test_an_error_is_an_error_to_pytest(run, capsys):
    assert run(cases=[call("mm", self=tensor(2, 3), mat2=tensor(4, 5))]) == 1
    assert "1 error" in capsys.readouterr().out


def test_a_failure_shows_its_metrics_and_a_command_that_reruns_it_alone(run, tmp_path, capsys):
    assert (
        run(
            "--kernels",
            save_kernels(tmp_path / "k", LOUD_ON_TWO_ROWS),
            "--seed=4",
            "--report-dir=r",
            cases=RELUS,
        )
        == 1
    )
    printed = capsys.readouterr().out
    for part in ("aten.relu.default(self=bfloat16[2, 40])", "budget 1 ± 0.01", "worst", "expected"):
        assert part in printed
    rerun = shlex.split(next(line for line in printed.splitlines() if line.startswith("  rerun")))[2:]
    assert main([*rerun, "--report-dir=again"]) == 1
    assert essence(tmp_path / "again") == {RELUS[1].id: essence(tmp_path / "r")[RELUS[1].id]}
    assert results_in(tmp_path / "r")[RELUS[1].id].retry == "steady"


@pytest.mark.parametrize("word", ["tiny and 2x40", RELUS[1].id, "aten.relu.default and 2x40"])
def test_k_matches_model_id_and_op(run, capsys, word):
    assert run("-k", word, "--collect-only", cases=RELUS) == 0
    assert "1/3 tests collected" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--variations=nowhere"], "nowhere: no such variation file"),
        (["--kernels=nowhere"], "nowhere: no such folder"),
        (["--target=card"], "the target card is unavailable"),
        (["--shard=3/2"], "is not I/N"),
        (["--device-param=l1"], "is not KEY=NUMBER"),
        (["--resume=."], "not a run"),
    ],
)
def test_bad_usage_is_one_message(run, capsys, monkeypatch, words, message):
    monkeypatch.setenv("OPVARY_DEVICE_DIR", "nowhere")
    assert run(*words) == pytest.ExitCode.USAGE_ERROR
    printed = capsys.readouterr().err
    assert message in printed
    assert "Traceback" not in printed


def test_a_broken_kernel_file_stops_the_run(run, tmp_path, capsys):
    assert run("--kernels", save_kernels(tmp_path / "k", "import nothing_such"), cases=RELUS) == 4
    assert "planted.py: line 3: the kernel file does not load" in capsys.readouterr().out


def test_a_failure_that_an_earlier_case_caused_still_fails(run, tmp_path, capsys):
    spoilt = """
    seen = []

    @kernel("aten.relu.default")
    def relu(x):
        seen.append(x.shape)
        return ttnn.relu(x) if len(seen) == 1 else x
    """
    kernels = save_kernels(tmp_path / "k", spoilt)
    # With --quick, since the context probes would find the fault in the first case already.
    assert run("--kernels", kernels, "--quick", "--report-dir=r", cases=RELUS[:2]) == 1
    second = results_in_r()[1]
    assert (second.outcome, second.retry) == ("wrong", "order")
    assert RELUS[0].id in second.message
    *_, rerun = (line for line in capsys.readouterr().out.splitlines() if line.startswith("  rerun"))
    assert main([*shlex.split(rerun)[2:], "--report-dir=again", "--no-retry"]) == 1
    assert essence(tmp_path / "again") == essence(tmp_path / "r")


def test_repeat_finds_bits_that_change(run, tmp_path):
    wobbly = """
    import itertools
    factors = itertools.cycle([1, 1.004])

    @kernel("aten.relu.default")
    def relu(x):
        return ttnn.multiply(ttnn.relu(x), next(factors))
    """
    assert (
        run(
            "--kernels",
            save_kernels(tmp_path / "k", wobbly),
            "--repeat=2",
            "--no-retry",
            "--report-dir=r",
            cases=RELUS[:1],
        )
        == 1
    )
    assert "not bit-identical" in results_in_r()[0].message


def test_known_failures_are_expected_until_they_change(run, tmp_path, capsys):
    kernels = save_kernels(tmp_path / "k", LOUD_ON_TWO_ROWS)
    run("--kernels", kernels, "--no-retry", "--report-dir=r", cases=RELUS)
    main(["known", "r", "-o", "known.yaml"])
    assert run("--kernels", kernels, "--no-retry", "--known=known.yaml", cases=RELUS) == 0
    assert "1 xfailed" in capsys.readouterr().out
    save_kernels(
        kernels, LOUD_ON_TWO_ROWS.replace("ttnn.multiply(ttnn.relu(x), 1.03)", "ttnn.reshape(x, (7,))")
    )
    assert run("--kernels", kernels, "--no-retry", "--known=known.yaml", cases=RELUS) == 1


def test_reuse_runs_exactly_what_changed(run, tmp_path):
    source = "from ._shared import same\n@kernel('aten.relu.default')\ndef relu(x):\n    return same(ttnn.relu(x))\n"
    kernels = save_kernels(tmp_path / "k", source)
    save_kernels(kernels, "def same(x): return x", name="_shared.py")

    def reused(*words):
        run("--kernels", kernels, "--reuse=r", "--report-dir=new", *words, cases=[RELUS[0], LONG])
        return [result.reused for result in load_run(tmp_path / "new").results]

    run("--kernels", kernels, "--report-dir=r", cases=[RELUS[0], LONG])
    assert reused() == [True, True]
    assert essence(tmp_path / "new") == essence(tmp_path / "r")
    assert reused("--seed=1") == [False, False]
    save_kernels(kernels, "def same(y): return y", name="_shared.py")
    assert reused() == [False, True]


def test_parallel_and_sharded_runs_equal_a_serial_one(run, tmp_path):
    kernels = save_kernels(tmp_path / "k", LOUD_ON_TWO_ROWS)
    common = ["--kernels", kernels, "--no-retry"]
    assert run(*common, "--report-dir=serial", cases=[*RELUS, LONG, NO_KERNEL]) == 1
    common += ["--variations", "v.json", "--target", "model"]
    assert opvary("run", *common, "-n", 2, "--report-dir=parallel", cwd=tmp_path).returncode == 1
    assert essence(tmp_path / "parallel") == essence(tmp_path / "serial")

    for part in (1, 2):
        run(*common, f"--shard={part}/2", f"--report-dir=part{part}")
    assert main(["merge", "part1", "part2", "-o", "whole"]) in (0, 1)
    assert essence(tmp_path / "whole") == essence(tmp_path / "serial")
    assert main(["diff", "serial", "whole"]) == 0


def test_in_process_runs_the_kernel_in_pytests_own_process(tmp_path):
    source = "import sys\n@kernel('aten.relu.default')\ndef relu(x):\n    assert '_pytest.main' in sys.modules\n    return ttnn.relu(x)\n"
    words = [
        "--kernels",
        save_kernels(tmp_path / "k", source),
        "--variations",
        save_variations(tmp_path / "v.json", RELUS),
    ]
    done = opvary("run", "--target=model", "--in-process", *words, cwd=tmp_path)
    assert done.returncode == 0, done.stdout


def test_check_keeps_what_is_known_apart(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("opvary.targets.stack.TtnnInstall.find", lambda: None)
    blocked = call("linalg_matrix_exp", self=tensor(4, 4), extra={"calls": 6, "modules": {"head.exp": 6}})
    save_variations(tmp_path / "v.json", [*RELUS, LONG, blocked])
    assert main(["check", "v.json", "--target=model", "--sample=1", "--json"]) == 1
    answer = json.loads(capsys.readouterr().out)
    standings = {
        name: answer[name]["calls"] for name in ("verified", "predicted", "accepted", "untested", "blocked")
    }
    assert standings == {"verified": 0, "predicted": 2, "accepted": 0, "untested": 2, "blocked": 6}
    assert answer["blockers"][0]["modules"] == {"head.exp": 6}
    assert answer["imprecise"][0]["mend"] == "--packer-accumulate"


def test_run_ignores_a_conftest_in_the_users_tests_folder(run, tmp_path):
    (tmp_path / "tests").mkdir()
    (tmp_path / "tests" / "conftest.py").write_text("raise RuntimeError('for the tests of the user')")
    assert run("--collect-only", cases=RELUS) == 0
