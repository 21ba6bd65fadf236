"""Live checks of the field cases, on the simulator."""

import json
import sys

import pytest
from harness import ROOT, needs, opvary

from opvary.cli import main
from opvary.data.store import load_run

pytestmark = needs("sim")
FIELD = ROOT / "tests" / "field"
# By script: the kind, the lines that may be blamed, and the line of the cause.
CULPRITS = {
    "ports/sound": None,
    "ports/sound_scaled_early": None,
    "ports/untransposed_weight": ("diverges", [53], None),
    "ports/outliers_in_bfloat8": ("diverges", [59, 60], None),
    "ports/inf_in_padding": ("context", [53], 51),
    "ports/overwritten_alias": ("overwritten", [55], 54),
    "context/where_after_other_broadcast": ("context", [20], None),
    "context/add_of_dram_shards_after_shorter": ("context", [22], None),
    "context/where_of_shards_twice": ("context", [26], None),
    "context/typecast_after_reciprocal": ("context", [18], 17),
    "context/attention_after_reading_the_maximum": ("context", [19], 18),
    "context/batch_norm_after_shared_statistics": None,
    "context/adamw_second_step_in_place": None,
    "ttnn/decode_attention": None,
}
# One process checks them all, since opening the simulator takes seconds.
CHECK_EACH = """
import contextlib, json, runpy, sys
import opvary, torch, ttnn
from opvary.programs.live import block

device, answers = ttnn.open_device(device_id=0), {}
for script in sys.argv[2:]:
    run, seen, report = runpy.run_path(f"{sys.argv[1]}/{script}.py")["run"], [], opvary.check(report_dir=script)
    for context in (contextlib.nullcontext(), report):
        device.clear_program_cache()
        with contextlib.suppress(AssertionError), context:
            outputs = run(device)
        bits = [output.float().view(torch.int32).tolist() for output in outputs]
        seen.append((bits, device.num_program_cache_entries(), torch.get_rng_state().tolist()))
    answers[script] = report.answer | {"is_undisturbed": seen[0] == seen[1]}
    print(report)

# With no worker, as on a card, the reruns are made on the program's device.
block.unavailable_reason = lambda *_: "there is no worker"
for script, keeps in [("sound", True), ("inf_in_padding", True), ("sound", False), ("sound", "closes")]:
    device.clear_program_cache()
    with contextlib.suppress(AssertionError), opvary.check(keep_program_cache=bool(keeps)) as report:
        runpy.run_path(f"{sys.argv[1]}/ports/{script}.py")["run"](device)
        entries = device.num_program_cache_entries()
        if keeps == "closes":
            ttnn.close_device(device)
    is_undisturbed = keeps == "closes" or entries == device.num_program_cache_entries()
    answers[f"{script} {keeps}"] = report.answer | {"is_undisturbed": is_undisturbed}
    print(report)
json.dump(answers, open("answers.json", "w"))
"""
PROGRAMS = """
import torch, ttnn

def upload(device, *shape):
    return ttnn.from_torch(torch.randn(shape), dtype=ttnn.bfloat16, layout=ttnn.TILE_LAYOUT, device=device)

def dangling(device):
    x = upload(device, 1, 32, 32)
    view = ttnn.reshape(x, (1, 1, 32, 32))
    ttnn.deallocate(x)
    ttnn.relu(view)

def large(device):
    ttnn.relu(upload(device, 32, 32))
    product = ttnn.matmul(upload(device, 2048, 2048), upload(device, 2048, 2048))
    ttnn.to_torch(product)
"""


@pytest.fixture(scope="module")
def checked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("field")
    (folder / "check_each.py").write_text(CHECK_EACH)
    done = opvary("exec", "--target=sim", "--", sys.executable, "check_each.py", FIELD, *CULPRITS, cwd=folder)
    (folder / "output.txt").write_text(done.stdout)
    assert done.returncode == 0, done.stderr[-3000:]
    return folder, json.loads((folder / "answers.json").read_text())


@pytest.mark.parametrize("script", CULPRITS)
def test_a_field_case_gets_its_culprit_and_is_not_disturbed(checked, script):
    answer = checked[1][script]
    assert answer["is_undisturbed"]
    assert not answer["unchecked"]
    if CULPRITS[script] is None:
        assert answer["culprit"] is None
        return
    (kind, lines, cause), culprit = CULPRITS[script], answer["culprit"]
    assert (culprit["kind"], culprit["file"]) == (kind, f"{FIELD / script}.py")
    assert culprit["line"] in lines
    if cause:
        assert culprit["cause"]["line"] == cause


def test_a_sound_port_lists_its_softmax_as_imprecise_and_as_a_hazard(checked):
    answer = checked[1]["ports/sound"]
    assert answer["verdict"].startswith("Nothing blocks")
    assert [row["op"] for row in answer["imprecise"] + answer["hazards"]] == ["ttnn.softmax"] * 2


def test_reruns_on_the_device_of_the_program_leave_its_cache_alone(checked):
    sound, spoiled = checked[1]["sound True"], checked[1]["inf_in_padding True"]
    assert sound["is_undisturbed"] and spoiled["is_undisturbed"]
    assert (sound["culprit"], [row["ops"] for row in sound["unchecked"]]) == (None, [{"ttnn.softmax": 1}])
    assert (spoiled["culprit"]["kind"], spoiled["culprit"]["cause"]["line"]) == ("context", 51)


@pytest.mark.parametrize("case", ["sound False", "sound closes"])
def test_a_device_that_the_program_is_done_with_runs_higher_settings(checked, case):
    assert checked[1][case]["verdict"].startswith("Nothing blocks")


@pytest.mark.parametrize(
    "script", ["context/where_after_other_broadcast", "context/where_of_shards_twice", "ports/inf_in_padding"]
)
def test_a_saved_culprit_fails_again_in_its_context(checked, tmp_path, script):
    folder, answers = checked
    culprit = answers[script]["culprit"]["id"]
    words = ("run", "--target=sim", "--quick", "--no-retry", "-k", culprit, "--report-dir=again")
    opvary(*words, f"--variations={folder / script}", cwd=tmp_path)
    assert [(result.id, result.outcome) for result in load_run(tmp_path / "again").results] == [
        (culprit, "wrong")
    ]


@pytest.fixture
def check(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "port.py").write_text(PROGRAMS)

    def run(*words):
        status = main(["check", "--target=sim", "--json", *words])
        printed = capsys.readouterr()
        return status, json.loads(printed.out), printed.err

    return run


def test_a_view_of_a_freed_tensor(check):
    status, answer, _ = check("ttnn:port.py:dangling")
    assert (status, answer["culprit"]["kind"], answer["culprit"]["line"]) == (1, "overwritten", 10)


def test_past_the_budget_the_rest_is_sampled(check):
    status, answer, printed = check("ttnn:port.py:large", "--budget=2", "--max-elements=1e6")
    assert (status, answer["culprit"], answer["checked"]) == (1, None, {"pass": 1})
    assert "budget ran out at ttnn.matmul at port.py:15" in answer["verdict"]
    assert answer["sample"]["accepted"]["variations"] + answer["sample"]["untested"]["variations"] == 1
    assert "would take the simulator about" in printed


def test_a_call_that_hangs(check):
    status, answer, _ = check(f"ttnn:{FIELD}/ttnn/layer_norm_in_rows.py:run", "--case-timeout=20")
    assert (status, answer["culprit"]["op"], answer["blockers"][0]["outcome"]) == (
        1,
        "ttnn.layer_norm",
        "hang",
    )
