"""`--goal-pcc` and `--plan`."""

import json
from pathlib import Path

import pytest

from opvary.programs.impact.planner import candidate_settings

NETS = Path(__file__).with_name("nets.py")
INPUTS = f"--inputs-from={NETS}:vectors"


def plan_of(layers):
    Path("mine.json").write_text(json.dumps({"layers": layers}))
    return "--plan=mine.json"


def test_a_plan_reaches_its_goal_on_every_input_and_again_from_its_file(impact):
    status, found = impact("perceptron", INPUTS, "--goal-pcc=0.998")
    assert (status, found["reached"], len(found["inputs"])) == (0, True, 3)
    assert min(item["pcc"] for item in found["inputs"]) >= 0.998
    assert found["cost"]["share"] <= found["search"]["single"]["cost"]["share"] < 1
    _, again = impact("perceptron", INPUTS, "--plan", found["plan_file"])
    assert (again["pcc"], again["cost"], again["plan"]) == (found["pcc"], found["cost"], found["plan"])
    assert impact("perceptron", "--plan", found["plan_file"], "--goal-pcc=0.999999")[0] == 1


def test_a_goal_out_of_reach_is_explained(impact):
    status, answer = impact("perceptron", "--goal-pcc=0.9999999")
    assert (status, answer["reached"], answer["plan"]) == (1, False, None)
    assert "no plan reaches" in answer["summary"]
    assert "bfloat16 alone gives" in answer["obstacles"][0]
    assert not Path("run/plan.json").exists()


def test_a_plan_changes_only_the_layers_that_it_names(impact):
    _, plain = impact("rectifier")
    _, planned = impact(
        "rectifier", plan_of({"2:*": {"math_fidelity": "LoFi", "weights_dtype": "bfloat4_b"}})
    )
    assert planned["layers"][0]["rel_l2"] == plain["layers"][0]["rel_l2"]
    assert planned["rel_l2"] > 5 * plain["rel_l2"]
    assert planned["ranking"][0] == "2:mm"
    first, last = 512 * 512, 512 * 32
    assert planned["cost"]["weight_bytes"] == 2 * first + last * 9 / 16
    assert planned["cost"]["phases"] == 8 * (2 * first + last) / 32**3


def test_weights_cost_what_their_dtype_takes(impact):
    _, wide = impact("rectifier", "--dtype=float32")
    _, narrow = impact("rectifier", "--dtype=float32", plan_of({"*": {"weights_dtype": "bfloat16"}}))
    assert wide["cost"]["weight_bytes"] == 2 * narrow["cost"]["weight_bytes"] == 4 * 512 * (512 + 32)
    assert wide["rel_l2"] < narrow["rel_l2"]


@pytest.mark.parametrize(("chip", "highest"), [("blackhole", "HiFi4"), ("wormhole", "HiFi3")])
def test_no_search_tries_settings_that_corrupt(chip, highest):
    assert (
        max(
            item.math_fidelity
            for item in candidate_settings("bfloat16", chip)
            if item.fp32_dest_acc_en and "Hi" in item.math_fidelity
        )
        == highest
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{", "mine.json"),
        ("[]", 'no "layers"'),
        ('{"format": 2, "layers": {}}', "is newer"),
        ('{"format": 0, "layers": {}}', "$.format"),
        ('{"goal_pcc": 99, "layers": {}}', "$.goal_pcc"),
        ('{"goal": 0.99, "layers": {}}', "unknown field `goal`"),
        ('{"layers": {"0:addmm": {"fidelity": "LoFi"}}}', "layer '0:addmm'"),
        ('{"layers": {"0:addmm": {"math_fidelity": "HiFi5"}}}', "HiFi5"),
        ('\ufeff{"layers":\r\n\r\n{"1:tanh": {}}}', "the plan names '1:tanh'"),
    ],
)
def test_a_bad_plan_is_refused(impact, text, message):
    Path("mine.json").write_text(text)
    status, error = impact("perceptron", "--plan=mine.json")
    assert status == 2
    assert message in error
