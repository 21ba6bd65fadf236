"""Programs and planted faults on two simulated chips."""

import json
import os
import sys

import pytest
from harness import ROOT, opvary, results_in, save_variations, tensor

from opvary.data.variation import Variation
from opvary.targets.choice import unavailable_reason

PROBLEM = unavailable_reason("sim", "wormhole", (1, 2))
pytestmark = pytest.mark.skipif(PROBLEM is not None, reason=f"no simulated mesh: {PROBLEM}")
MLP = ROOT / "tests/field/mesh/split_mlp.py"
MESH = ["--target=sim", "--mesh=1x2"]
# Makes ttnn.all_gather exchange its input's shards first, or wait for ever.
PLANT = """
import os, time

def plant(ttnn):
    gather = ttnn.all_gather.function

    def faulty(x, *args, **keywords):
        if os.environ.get("PLANTED") == "hang":
            time.sleep(600)
        parts = [ttnn.from_torch(part.to_torch(), layout=x.layout) for part in ttnn.get_device_tensors(x.cpu())]
        swapped = ttnn.from_host_shards(parts[::-1], x.device().shape)
        return gather(ttnn.to_device(swapped, x.device()), *args, **keywords)

    faulty.__nb_signature__ = gather.__call__.__nb_signature__
    ttnn.all_gather.function = faulty
"""
AT_IMPORT = """
import contextlib
from opvary.ttnn_api.interceptor import when_imported

hooks = contextlib.ExitStack()
when_imported(plant, hooks)
"""
CHECK_EACH = """
import contextlib, json, runpy, sys
import opvary, torch, ttnn

ttnn.set_fabric_config(ttnn.FabricConfig.FABRIC_1D)
device, answers = ttnn.open_mesh_device(ttnn.MeshShape(1, 2)), {}
for name in sys.argv[1:]:
    if name == "swapped":
        plant(ttnn)
    report = opvary.check(report_dir=name)
    with contextlib.suppress(AssertionError), report:
        runpy.run_path(f"{name}.py")["run"](device)
    answers[name] = report.answer | {"text": str(report)}
json.dump(answers, open("answers.json", "w"))
ttnn.close_mesh_device(device)
"""
ANSWER = "ttnn.to_torch(ttnn.get_device_tensors(whole)[1])"
# Each port is the MLP with one replacement.
PORTS = {
    "sum_on_host": (
        ANSWER,
        "ttnn.to_torch(partial, mesh_composer=ttnn.ConcatMeshToTensor(device, 0)).sum(0)",
    ),
    "composed": (
        ANSWER,
        "ttnn.to_torch(ttnn.reduce_scatter(partial, dim=3), mesh_composer=ttnn.ConcatMeshToTensor(device, 3))",
    ),
    "not_reduced": ("ttnn.all_gather(ttnn.reduce_scatter(partial, dim=3), dim=3)", "partial"),
    "swapped": ("", ""),
}
GATHER = Variation.from_json(
    {
        "op": "ttnn.all_gather",
        "args": {"input_tensor": tensor(1, 1, 32, 32, layout="tile", placement=["replicate", 3]), "dim": 3},
        "device": {"mesh": [1, 2]},
    }
)


def planted(tmp_path, fault):
    """Return an environment in which every Python process has the fault."""
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text(PLANT + AT_IMPORT)
    save_variations(tmp_path / "gather.json", [GATHER])
    return os.environ | {"PYTHONPATH": str(tmp_path / "site"), "PLANTED": fault}


def test_the_mlp_is_captured_replayed_and_checked_in_place(tmp_path):
    assert opvary("capture", f"ttnn:{MLP}:run", "--mesh=1x2", "-o", "mlp.json", cwd=tmp_path).returncode == 0
    done = opvary("run", *MESH, "-n0", "--variations=mlp.json", "--report-dir=run", cwd=tmp_path)
    results = results_in(tmp_path / "run").values()
    assert (done.returncode, [result.outcome for result in results]) == (0, ["pass"] * 5), done.stdout
    assert all({"buffers", "neighbours"} <= set(result.probes) for result in results)

    done = opvary("check", f"ttnn:{MLP}:run", *MESH, "--report-dir=check", cwd=tmp_path)
    assert done.returncode == 0, done.stdout
    assert "5 pass" in done.stdout and "computes what its torch reference does" in done.stdout


def test_a_running_program_is_matched_to_its_reference_and_its_fault_is_found(tmp_path):
    for name, (old, new) in PORTS.items():
        (tmp_path / f"{name}.py").write_text(MLP.read_text().replace(old, new))
    done = opvary("exec", *MESH, "--", sys.executable, "-c", PLANT + CHECK_EACH, *PORTS, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    answers = json.loads((tmp_path / "answers.json").read_text())
    for name in ("sum_on_host", "composed"):
        assert answers[name]["culprit"] is None, answers[name]["text"]
        assert not answers[name]["unchecked"]
    assert "computes what its torch reference does" in answers["composed"]["text"]
    assert answers["not_reduced"]["culprit"]["kind"] == "diverges"
    culprit = answers["swapped"]["culprit"]
    assert (culprit["op"], culprit["line"]) == ("ttnn.all_gather", 15)
    assert "on chip 0, and likewise on chip 1" in str(results_in(tmp_path / "swapped").values())


def test_a_planted_swap_of_shards_is_wrong_and_is_triaged_and_reproduced(tmp_path):
    variables = planted(tmp_path, "swap")
    words = ["run", *MESH, "-n0", "--variations=gather.json", "--report-dir=run"]
    assert opvary(*words, cwd=tmp_path, env=variables).returncode == 1
    (result,) = results_in(tmp_path / "run").values()
    assert result.signature == "ttnn.all_gather: wrong: values"
    assert "on chip 0, and likewise on chip 1" in result.message

    done = opvary("repro", "run", result.id, "-o", "fault.py", cwd=tmp_path, env=variables)
    assert done.returncode == 0 and "FAULT" in done.stdout, done.stdout + done.stderr
    without_fault = opvary("exec", *MESH, "--", sys.executable, "fault.py", cwd=tmp_path)
    assert "The fault did not show." in without_fault.stdout, without_fault.stderr

    done = opvary("triage", "run", "--attempts=3", cwd=tmp_path, env=variables)
    assert "all_gather" in done.stdout and "Cut short" not in done.stdout, done.stdout + done.stderr


def test_a_hung_collective_is_a_hang_and_later_cases_run_on_the_mesh_or_on_one_chip(tmp_path):
    variables = planted(tmp_path, "hang")
    arguments = {"input_tensor": GATHER.args["input_tensor"]}
    on_mesh = Variation("ttnn.relu", arguments, device=GATHER.device)
    on_one_chip = Variation.from_json(
        {"op": "ttnn.relu", "args": {"input_tensor": tensor(32, 32, layout="tile")}}
    )
    save_variations(tmp_path / "cases.json", [GATHER, on_mesh, on_one_chip])
    words = ["--variations=cases.json", "--report-dir=run", "--case-timeout=40", "--no-retry", "--quick"]
    opvary("run", *MESH, "-n0", *words, cwd=tmp_path, env=variables)
    outcomes = {name: result.outcome for name, result in results_in(tmp_path / "run").items()}
    assert outcomes == {GATHER.id: "hang", on_mesh.id: "pass", on_one_chip.id: "pass"}
