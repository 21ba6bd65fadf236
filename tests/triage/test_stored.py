"""Triage of runs that cannot be tried again."""

import json
import subprocess
import sys

import pytest
from stored_runs import case, stored

from opvary.cli import main
from opvary.result import load_run
from opvary.triage.features import features_of
from opvary.triage.rules import roundest, rules_for
from opvary.triage.session import options_for
from opvary.variation import TensorSpec, Variation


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
    assert [(len(it["ids"]), it["models"], it["calls"]) for it in groups] == [
        (1, ["a", "b"], 2),
        (6, ["net"], 6),
    ]


def test_a_bad_board_is_one_group(tmp_path, capsys):
    bad = {"board": "1", "retry": "board"}
    results = [case(1, "wrong", **bad), case(2, "hang", op="aten.exp.default", **bad), case(3, board="0")]
    (group,) = groups_of(stored(tmp_path, results, "card"), capsys, "--no-device")
    assert group["title"].startswith("board 1 ")
    assert len(group["ids"]) == 2


def wrong(number, gain, op):
    worst = {"index": [0, 0], "got": gain, "expected": 1.0}
    return case(
        number, "wrong", "gain", op=f"aten.{op}.default", gain=gain, rel_l2=abs(gain - 1), worst=worst
    )


def test_the_same_gain_joins_ops_unless_their_boundaries_differ(tmp_path, capsys):
    results = [
        wrong(n, gain, op) for n in range(1, 30) for gain, op in ((1.03, "exp"), (1.03, "log"), (1.5, "sin"))
    ]
    results += [wrong(n, 1.03, "cos") if n > 20 else case(n, op="aten.cos.default") for n in range(1, 40)]
    titles = [it["title"] for it in groups_of(stored(tmp_path, results), capsys, "--no-device")]
    assert titles == [
        "exp, log: gain 1.03",
        "sin: gain 1.5",
        "cos: gain 1.03; second-to-last dimension above 20",
    ]


def garbled(number, op, **figures):
    figures = {"gain": 0.4, "rel_l2": 1.2, "pcc": 0.3, "worst": {"got": 9, "expected": 0}, **figures}
    return case(number, "wrong", "garbled", op=f"aten.{op}.default", device_ops=[op], **figures)


def test_an_op_that_never_passes_lends_no_boundary_to_another(tmp_path, capsys):
    results = [garbled(n, "exp") for n in range(100, 106)]
    results += [garbled(99, "log"), *(case(n, op="aten.log.default") for n in range(1, 40))]
    titles = [it["title"] for it in groups_of(stored(tmp_path, results), capsys, "--no-device")]
    assert titles == ["exp: wrong values", "log: wrong values"]


@pytest.mark.parametrize(
    ("result", "title"),
    [
        (garbled(9, "exp", gain=1e9, rel_l2=2e9), "exp: wrong values"),
        (wrong(9, 0.9995, "exp"), "exp: gain 0.9995"),
    ],
)
def test_the_name_that_stored_figures_give(tmp_path, capsys, result, title):
    (group,) = groups_of(stored(tmp_path, [result]), capsys, "--no-device")
    assert group["title"] == title


def test_a_boundary_in_the_channels_of_a_group():
    def features(each, groups):
        args = {"input": TensorSpec((1, each * groups, 16), "bfloat16"), "C": each * groups, "group": groups}
        return features_of(Variation("aten.native_group_norm.default", args))

    failing = [features(8, 32), features(16, 3), features(8, 1)]
    passing = [features(9, 32), features(4, 64), features(2, 4), features(12, 4)]
    assert str(rules_for(failing, passing)[0]) == "channels per group a multiple of 8"


def test_a_rule_that_could_be_chance_is_not_given(tmp_path, capsys):
    (group,) = groups_of(stored(tmp_path, [case(1), wrong(2, 1.1, "relu")]), capsys, "--no-device")
    assert "Boundary" not in dict(group["facts"])


@pytest.mark.parametrize(
    ("info", "options"), [({}, ["--no-device"]), ({"target": "model", "options": {"kernels": ["gone"]}}, [])]
)
def test_without_a_device_torch_is_not_imported(tmp_path, info, options):
    words = ["triage", stored(tmp_path, [case(1, "crash", "<b>\x1b[2J")], **info), *options]
    code = f"import sys; from opvary.cli import main; print(main({words}), 'torch' in sys.modules)"
    said = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout
    assert said.endswith("1 False\n")
    assert "stored results alone" in said
    assert "\x1b" not in said


def test_a_clean_run_has_no_groups(tmp_path):
    assert main(["triage", stored(tmp_path, [case(1), case(2, "imprecise")])]) == 0
    assert json.loads((tmp_path / "triage.json").read_text()) == {"groups": []}
    assert main(["triage", str(tmp_path), "--strict", "--no-device"]) == 1


def test_the_runs_options_hold_unless_others_are_given(tmp_path):
    own = {"seed": 7, "fidelity": "LoFi", "fp32_accumulate": True, "device_params": {"l1_small_size": 8}}
    own["case_timeout"] = 12.5
    run = load_run(tmp_path / stored(tmp_path, [case(1)], options=own))
    options = options_for(run, {"seed": 0, "fidelity": None, "fp32_accumulate": False, "target": None})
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
    ("result", "options", "said"),
    [
        (case(1, "crash"), {"seed": "x"}, "options in run.json"),
        (case(1, "crash").changed(args={"self": {"shape": "x"}}), {}, "a tensor needs 'dtype'"),
    ],
)
def test_a_spoilt_run_is_bad_input(tmp_path, capsys, result, options, said):
    assert main(["triage", stored(tmp_path, [result], options=options)]) == 2
    assert said in capsys.readouterr().err


@pytest.mark.parametrize(
    ("low", "high", "wanted"), [(60000, 70000, 65536), (900, 1010, 1000), (7, 7, 7), (0, 9, 0)]
)
def test_the_roundest_number(low, high, wanted):
    assert roundest(low, high) == wanted
