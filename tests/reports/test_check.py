"""What `opvary check` computes, and what it answers."""

import json
import math
import re
import sys
from dataclasses import replace

import pytest
from harness import ROOT, call, needs, save_variations, tensor

from opvary.cli import main
from opvary.data.result import Result
from opvary.data.store import load_run
from opvary.inputs.variation_file import read_variation_file
from opvary.programs import check_report
from opvary.programs.check import CheckResult
from opvary.reports.layout import Terminal
from opvary.runner.selection import sample_by_work


def product(rows, inner, columns, calls, decode_calls=0):
    extra = {"calls": calls, "decode_calls": decode_calls, "modules": {f"to_{columns}": calls}}
    return call("mm", self=tensor(rows, inner), mat2=tensor(inner, columns), extra=extra)


LAYERS = [(576, 192, 60), (576, 576, 60), (576, 1536, 60), (1536, 576, 30), (576, 49152, 1)]
PREFILL = [product(32, *layer) for layer in LAYERS]
DECODE = [product(1, *layer, layer[-1]) for layer in LAYERS]
TINY = [product(32, 8, columns, 1) for columns in (8, 16, 24, 40)]


def test_the_sample_holds_the_work_of_each_phase():
    assert sample_by_work(PREFILL + TINY + DECODE, None, math.inf) == PREFILL + DECODE
    assert sample_by_work(PREFILL + DECODE, 1, math.inf) == [PREFILL[2], DECODE[2]]
    assert sample_by_work(PREFILL, None, 2e9) == PREFILL[:-1]


def answered(outcomes, target="sim", **about):
    def finding(variation, outcome):
        accepted = None if outcome == "not_run" else Result.of(variation, "dry", "accepted")
        return check_report.evidence_for(
            variation, accepted, outcome and Result.of(variation, target, outcome)
        )

    answer = check_report.summary("net", [finding(*pair) for pair in outcomes], about)
    check_report.write_summary(out := Terminal(200, color=False), answer)
    assert out.text().startswith(answer["verdict"] + "\n")
    return answer, out.text()


@pytest.mark.parametrize(
    ("outcomes", "more", "verdict"),
    [
        (
            ["pass", "imprecise"],
            {},
            "Nothing blocks net: 2 of its 2 .* right values on real ttnn, though 1 only",
        ),
        (["pass", None], {"target": "model"}, "Nothing blocks net: 1 of .* 25.0% .* are predicted to"),
        (["pass", "not_run"], {}, "Nothing that was run blocks net: 1 of"),
        (["unjudged", None], {}, "no values were checked"),
        (["not_run", "error"], {}, "Nothing is known of net"),
        (["pass", "pass"], {"stopped": "it raised"}, "net could not be checked whole"),
        (["pass", "wrong"], {}, "net is blocked: 60 of its 120 calls, by aten.mm.default"),
        (["pass", "wrong"], {"target": "model"}, "net is predicted to be blocked"),
    ],
)
def test_the_verdict_claims_no_more_than_is_known(outcomes, more, verdict):
    answer, _ = answered(zip(PREFILL, outcomes, strict=False), **more)
    assert re.search(verdict, answer["verdict"])


def test_phases_are_kept_apart_and_what_was_left_out_is_named():
    both = replace(TINY[0], calls=5, decode_calls=2)
    answer, text = answered([(PREFILL[2], "pass"), (PREFILL[4], None), (DECODE[0], "hang"), (both, "pass")])
    assert answer["verdict"].startswith("net is blocked in decode:")
    assert [phase["verified"]["calls"] for phase in answer["phases"].values()] == [63, 2]
    assert answer["blockers"][0]["phases"] == ["decode"]
    assert f"{PREFILL[4].id}: 34.8%, in to_49152 (outside the sample" in text.partition("Decode")[0]


def test_a_language_model_in_its_own_dtype(tmp_path, monkeypatch, capsys):
    pytest.importorskip("transformers")
    monkeypatch.setattr("opvary.targets.choice.TtnnInstall.find", lambda: None)
    words = "check hf:gpt2 --set n_layer=1 --set n_embd=32 --set n_head=1 --set vocab_size=64 --input 1x4 --decode"
    more = "--dtype keep --target model --sample 1 --quick --json --report-dir"
    main([*words.split(), *more.split(), str(tmp_path)])
    phases = json.loads(capsys.readouterr().out)["phases"]
    assert (
        phases["prefill"]["predicted"]["multiply_adds"] > phases["decode"]["predicted"]["multiply_adds"] > 0
    )
    products = [
        variation
        for variation in read_variation_file(tmp_path / "variations.json").variations
        if variation.name == "addmm"
    ]
    assert {
        (variation.args["mat1"].shape[0], variation.decode_calls, variation.args["mat1"].dtype)
        for variation in products
    } == {
        (4, 0, "float32"),
        (1, 1, "float32"),
    }


@needs("dry")
def test_a_ttnn_function_is_blocked_at_its_own_line(tmp_path, capsys):
    (script,) = (ROOT / "tests").glob("field/ttnn/add_of_narrow_shards.py")
    assert main(["check", f"ttnn:{script}:run", "--target=dry", "--json", f"--report-dir={tmp_path}"]) == 1
    answer = json.loads(capsys.readouterr().out)
    assert answer["verdict"].endswith("is blocked: 1 of its 1 call, by ttnn.add.")
    (line,) = answer["blockers"][0]["modules"]
    assert line.endswith("add_of_narrow_shards.py:15")


@pytest.mark.parametrize("name", ["variations.json", "index.html"])
def test_no_file_of_the_users_is_overwritten(tmp_path, capsys, name):
    (tmp_path / name).write_text("mine")
    assert main(["check", "torchvision:alexnet", "--target=model", f"--report-dir={tmp_path}"]) == 2
    assert f"its {name} would be lost" in capsys.readouterr().err
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {name: "mine"}


@pytest.mark.parametrize("outcome", ["unjudged", "sim_limit"])
def test_strict_fails_a_call_that_ttnn_accepted_and_nothing_judged(outcome):
    answer, _ = answered([(PREFILL[0], "pass"), (PREFILL[1], outcome)], target="model")
    result = CheckResult(answer, "model", "", ROOT, None)
    assert (result.passes(strict=False), result.passes(strict=True)) == (True, False)


def test_a_folder_is_checked_into_again_unless_its_capture_was_edited(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "ttnn", None)  # --in-process leaves the `model` target there
    monkeypatch.delitem(sys.modules, "ttnn")
    folder = tmp_path / "run"

    def check_into_folder(variation):
        file = save_variations(tmp_path / "net.json", [variation])
        return main(
            ["check", str(file), "--target=model", "--in-process", "--quick", f"--report-dir={folder}"]
        )

    assert [check_into_folder(variation) for variation in TINY[:2]] == [0, 0]
    assert load_run(folder).info.command == "check"
    edited = save_variations(folder / "variations.json", TINY[2:]).read_text()
    assert check_into_folder(TINY[0]) == 2
    assert (folder / "variations.json").read_text() == edited


STALE_SLOPE = """\
import ttnn
from opvary import kernel

slopes = {}

@kernel("aten.leaky_relu.default")
def leaky_relu(x, slope):
    return ttnn.leaky_relu(x, slopes.setdefault(tuple(x.shape), slope))
"""


@pytest.mark.parametrize(("second_rows", "is_blocked"), [(4, True), (5, False)])
def test_a_hazard_blocks_a_model_whose_own_calls_trigger_it(
    tmp_path, monkeypatch, capsys, second_rows, is_blocked
):
    monkeypatch.setattr("opvary.targets.choice.TtnnInstall.find", lambda: None)
    (kernels := tmp_path / "kernels").mkdir()
    (kernels / "stale.py").write_text(STALE_SLOPE)
    first = call("leaky_relu", self=tensor(4, 40), negative_slope=0.1)
    second = call("leaky_relu", self=tensor(second_rows, 40), negative_slope=0.4)
    file, folder = save_variations(tmp_path / "net.json", [first, second]), tmp_path / "run"
    words = [
        "check",
        str(file),
        "--target=model",
        "--strict",
        f"--kernels={kernels}",
        f"--report-dir={folder}",
    ]
    assert main(words) == 1
    text = capsys.readouterr().out
    assert ("Nothing blocks" in text, "--strict fails the check" in text) == (not is_blocked, not is_blocked)
    run = load_run(folder)
    assert [result.id for result in run.results if not result.is_hazard] == [second.id] * is_blocked
    assert run.info.finished
