"""Triage of runs that cannot be tried again."""

import json
import subprocess
import sys

import pytest
from stored_runs import case, stored

from opvary.cli import main
from opvary.data.failures import group_failures
from opvary.data.reason import make_reason
from opvary.data.store import load_run
from opvary.data.tensor import TensorSpec
from opvary.data.variation import Variation
from opvary.diagnose.triage.rules import features_of, roundest, rules_for
from opvary.runner.options import RunOptions


def assertion(number, file="matmul_op.cpp"):
    return f"TT_FATAL @ ttnn/{file}:{100 + number}: width % 32 == 0: the width is {number}"


def groups_of(folder, capsys, *options):
    assert main(["triage", folder, "--json", *options]) == 1
    return json.loads(capsys.readouterr().out)["groups"]


def test_an_assertion_is_one_cause_whatever_its_numbers_and_ops(tmp_path, capsys):
    results = [
        case(n, "rejected", assertion(n), op=op)
        for n in (1, 2, 3)
        for op in ("aten.mm.default", "aten.bmm.default")
    ]
    results += [
        case(9, "rejected", assertion(9, "pool_op.cpp"), models=("a", "b")),
        case(10),
        case(11, "fallback"),
    ]
    groups = groups_of(stored(tmp_path, results), capsys, "--no-device")
    assert [(len(group["ids"]), group["models"], group["calls"]) for group in groups] == [
        (1, ["a", "b"], 2),
        (6, ["net"], 6),
    ]


def test_a_bad_board_is_one_group(tmp_path, capsys):
    bad = {
        "board": "1",
        "retry": "board",
        "reasons": [make_reason("retry_board", outcome="pass", other="0", board="1")],
    }
    results = [case(1, "wrong", **bad), case(2, "wrong", op="aten.exp.default", **bad), case(3, board="0")]
    (group,) = groups_of(stored(tmp_path, results, "card"), capsys, "--no-device")
    assert group["title"].startswith("board 1 ")
    assert len(group["ids"]) == 2


def wrong(number, gain, op):
    reasons = [make_reason("gain", gain=gain, budget=0.01)]
    return case(number, "wrong", op=f"aten.{op}.default", gain=gain, rel_l2=abs(gain - 1), reasons=reasons)


def test_the_groups_are_those_of_the_signature_and_each_has_its_own_title(tmp_path, capsys):
    results = [
        wrong(n, gain, op) for n in range(1, 9) for gain, op in ((1.03, "exp"), (1.03, "log"), (1.5, "sin"))
    ]
    results.append(wrong(1, 1.05, "exp_"))
    groups = groups_of(stored(tmp_path, results), capsys, "--no-device")
    assert [group["title"] for group in groups] == [
        "exp: gain 1.03 to 1.05",
        "log: gain 1.03",
        "sin: gain 1.5",
    ]
    assert {group["signature"]: group["ids"] for group in groups} == {
        str(group.signature): sorted(result.id for result in group.results)
        for group in group_failures(results)
    }


def test_no_boundary_is_stated_without_running_cases(tmp_path, capsys):
    results = [wrong(n, 1.03, "cos") if n > 20 else case(n, op="aten.cos.default") for n in range(1, 40)]
    (group,) = groups_of(stored(tmp_path, results), capsys, "--no-device")
    assert group["title"] == "cos: gain 1.03"
    assert "Boundary" not in dict(group["facts"])


@pytest.mark.parametrize(
    "flags",
    [
        ["--variations=x.json"],
        ["--report-dir=x"],
        ["--sample=1"],
        ["--no-retry"],
        *(
            ["--no-device", flag]
            for flag in ("--top=1", "--budget=9", "--target=sim", "--seed=0", "--output=x.json")
        ),
    ],
    ids=" ".join,
)
def test_an_option_that_would_be_ignored_is_refused(tmp_path, capsys, flags):
    assert main(["triage", stored(tmp_path, [wrong(1, 1.03, "cos")]), *flags]) == 2
    assert flags[-1].partition("=")[0] in capsys.readouterr().err


@pytest.mark.parametrize("name", ["results.jsonl", "run.json", "triage.json", "net.py", "captured.json"])
def test_the_smallest_cases_replace_no_other_file(tmp_path, name):
    run = stored(tmp_path, [wrong(1, 1.03, "cos")], "model")
    (tmp_path / "net.py").write_text("import torch")
    (tmp_path / "captured.json").write_text('{"format": 1, "model": "net", "variations": []}')
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert main(["triage", run, "-o", str(tmp_path / name)]) == 2
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_boundary_in_the_channels_of_a_group():
    def features(each, groups):
        args = {"input": TensorSpec((1, each * groups, 16), "bfloat16"), "C": each * groups, "group": groups}
        return features_of(Variation("aten.native_group_norm.default", args))

    failing = [features(8, 32), features(16, 3), features(8, 1)]
    passing = [features(9, 32), features(4, 64), features(2, 4), features(12, 4)]
    assert str(rules_for(failing, passing)[0]) == "channels per group a multiple of 8"


@pytest.mark.parametrize(
    ("info", "options"), [({}, ["--no-device"]), ({"target": "model", "options": {"kernels": ["gone"]}}, [])]
)
def test_without_a_device_torch_is_not_imported(tmp_path, info, options):
    words = ["triage", stored(tmp_path, [case(1, "crash", "<b>\x1b[2J")], **info), *options]
    code = f"import sys; from opvary.cli import main; print(main({words}), 'torch' in sys.modules)"
    output = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout
    assert output.endswith("1 False\n")
    assert "stored results alone" in output
    assert "\x1b" not in output


def test_a_clean_run_has_no_groups(tmp_path):
    assert main(["triage", stored(tmp_path, [case(1), case(2, "imprecise")])]) == 0
    assert json.loads((tmp_path / "triage.json").read_text()) == {"groups": []}
    assert main(["triage", str(tmp_path), "--strict", "--no-device"]) == 1


def test_the_runs_options_hold_unless_others_are_given(tmp_path):
    own = {"seed": 7, "fidelity": "LoFi", "fp32_accumulate": True, "device_params": {"l1_small_size": 8}}
    own["case_timeout"] = 12.5
    run = load_run(tmp_path / stored(tmp_path, [case(1)], options=own))
    options = RunOptions.from_run(
        run, {"seed": 0, "fidelity": None, "fp32_accumulate": False, "target": None}
    )
    assert (options.target, options.seed, options.fidelity, options.fp32_accumulate) == (
        "sim",
        0,
        "LoFi",
        True,
    )
    assert (options.device_params, options.case_timeout) == ({"l1_small_size": 8}, 12.5)


def test_triage_and_repro_keep_the_runs_timeout(tmp_path, monkeypatch):
    def opened(self, options, *_):
        raise SystemExit(options.case_timeout)

    monkeypatch.setattr("opvary.runner.runner.Runner.__init__", opened)
    hung = case(1, "hang")
    run = stored(tmp_path, [hung], "model", invocation={"case_timeout": 12.5})
    for words in (["triage", run], ["repro", run, hung.id]):
        with pytest.raises(SystemExit, match=r"12\.5"):
            main(words)


@pytest.mark.parametrize(
    ("result", "options", "message"),
    [
        (case(1, "crash"), {"seed": "x"}, "options in run.json"),
        (case(1, "crash").changed(args={"self": {"shape": "x"}}), {}, "argument 'self'"),
    ],
)
def test_a_corrupt_run_is_bad_input(tmp_path, capsys, result, options, message):
    assert main(["triage", stored(tmp_path, [result], options=options)]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("low", "high", "wanted"), [(60000, 70000, 65536), (900, 1010, 1000), (7, 7, 7), (0, 9, 0)]
)
def test_the_roundest_number(low, high, wanted):
    assert roundest(low, high) == wanted
