"""Triage and repro of what only a probe or a side effect shows, of ttnn calls, and of stored tensors."""

import json
import sys
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from harness import call, needs, save_variations, tensor
from safetensors.torch import save_file

from opvary.cli import main
from opvary.data.store import SAVED_FOLDER, Run, RunInfo, RunWriter
from opvary.data.variation import Variation
from opvary.diagnose.repro import report
from opvary.diagnose.repro.script import write_script
from opvary.diagnose.triage.investigation import investigate, precision_or_bug
from opvary.diagnose.triage.session import ranked_findings
from opvary.inputs.variation_file import load_variations
from opvary.ops import canonical
from opvary.runner.options import RunOptions
from opvary.runner.provenance import describe_run
from opvary.runner.runner import Runner
from opvary.targets import model

HIDDEN = str(Path(__file__).with_name("hidden"))
OPTIONS = RunOptions(target="model", kernels=(HIDDEN,))
SHAPES = [(1, 40), (7, 32), (3, 33, 64), (64, 100)]
CHANNELS = {name: tensor(4) for name in ("weight", "bias", "running_mean")}
CHANNELS["running_var"] = tensor(4, values={"uniform": [1, 2]})
RELU6 = call("hardtanh", self=tensor(7, 32), min_val=0, max_val=6)


@pytest.fixture(scope="module")
def runner():
    with Runner(OPTIONS) as opened:
        yield opened


def ttnn_call(op, **args):
    return canonical(Variation.from_json({"op": f"ttnn.{op}", "args": args}))


def lofi_product(rows, inner, fidelity="LoFi"):
    config = {"type": "WormholeComputeKernelConfig", "math_fidelity": fidelity}
    operands = {"input_tensor_a": tensor(rows, inner), "input_tensor_b": tensor(inner, 32)}
    return ttnn_call("matmul", **operands, compute_kernel_config=config)


def script_of(runner, variation, *, trimmed=False):
    trial = runner.attempt(variation, record_script=True)
    return write_script(
        trial, trial.reply.script, OPTIONS, RunInfo(target="model"), 60, trimmed=trimmed
    ), trial


def fault_message_of(text, monkeypatch):
    monkeypatch.setitem(sys.modules, "ttnn", model.build())
    try:
        exec(text, {})
    except SystemExit as fault:
        return str(fault)
    return None


def groups_of(run, *options):
    assert main(["triage", run, *options]) == 1
    groups = json.loads(Path(run, "triage.json").read_text())["groups"]
    assert not any("Cut short" in dict(group["facts"]) for group in groups), groups
    return [group | dict(group["facts"]) for group in groups]


@pytest.mark.parametrize(
    ("variation", "message", "fault", "fixed"),
    [
        (call("relu", self=tensor(7, 32)), "of the argument self were overwritten", "ttnn.copy(", "("),
        (call("add.Tensor", self=tensor(8), other=tensor(8)), "other was deallocated", "ttnn.deallocate", ""),
        (
            call("clone", self=tensor(7, 32)),
            "shares its buffer with self",
            "== tt_self",
            "== ttnn.clone(tt_self)",
        ),
        (
            call("neg", self=tensor(9, dtype="float32")),
            "narrower than float32",
            "ttnn.bfloat16)",
            "ttnn.float32)",
        ),
        (RELU6, "expected 6", "ttnn.relu(", "ttnn.relu6("),
        (lofi_product(32, 64), "the error of the gain", "LoFi", "HiFi4"),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_a_script_shows_the_fault_until_it_is_fixed(runner, monkeypatch, variation, message, fault, fixed):
    script, _ = script_of(runner, variation)
    assert message in script.fault_message
    assert fault_message_of(script.text, monkeypatch) == script.fault_message
    assert fault in script.text
    assert fault_message_of(script.text.replace(fault, fixed), monkeypatch) is None


def test_a_script_shows_statistics_that_were_not_updated(runner, monkeypatch):
    case = call(
        "native_batch_norm", input=tensor(2, 4, 8, 8), **CHANNELS, training=True, momentum=0.1, eps=1e-5
    )
    assert "running_mean was not updated" in fault_message_of(script_of(runner, case)[0].text, monkeypatch)


def test_a_call_that_should_have_written_the_output_is_never_dropped(runner):
    script, _ = script_of(runner, call("tanh", self=tensor(7, 32)), trimmed=True)
    assert "output_tensor=" in script.text


def test_a_ttnn_call_is_one_line_as_it_was_written(runner):
    script, _ = script_of(runner, lofi_product(32, 64))
    assert script.calls[-2] == (
        "y = ttnn.matmul(tt_input_tensor_a, tt_input_tensor_b, "
        "compute_kernel_config=ttnn.WormholeComputeKernelConfig(math_fidelity=ttnn.MathFidelity.LoFi))"
    )
    assert "expected = torch.matmul(" in script.text


def with_real_tensors(folder, op, **args):
    """Save a variation whose values are in a file beside it. Return its path and the values."""
    values = torch.linspace(-9, 9, 64 * 96).bfloat16().reshape(64, 96)
    folder.mkdir(parents=True, exist_ok=True)
    save_file({"x": values}, folder / "real.safetensors")
    given = tensor(64, 96, values={"stored": {"file": "real.safetensors", "name": "x"}})
    entry = {"op": f"aten.{op}.default", "args": {"self": given, **args}}
    (folder / "real.json").write_text(json.dumps({"variations": [entry]}))
    return folder / "real.json", values


@pytest.fixture(scope="module")
def triaged(runner, tmp_path_factory):
    """A run that has moved since it saved its tensors, and its groups by their first op."""
    folder = tmp_path_factory.mktemp("runs") / "first"
    cases = [call(op, self=tensor(*shape)) for op in ("relu", "abs", "clone") for shape in SHAPES]
    cases += [call("add.Tensor", self=tensor(*shape), other=tensor(*shape)) for shape in SHAPES]
    cases += [
        call("neg", self=tensor(*shape, dtype=dtype)) for shape in SHAPES for dtype in ("float32", "bfloat16")
    ]
    cases += [call("hardtanh", self=tensor(*shape), min_val=0, max_val=6) for shape in SHAPES]
    cases += [
        lofi_product(32, inner, fidelity)
        for inner in (32, 64, 96, 128, 160)
        for fidelity in ("LoFi", "HiFi4")
    ]
    with RunWriter(folder, describe_run(runner.options)) as writer:
        file, _ = with_real_tensors(folder / SAVED_FOLDER, "tanh")
        for case in (*cases, *load_variations([file])):
            writer.append(runner.attempt(case, context=False).result)
    run = folder.rename(folder.with_name("moved"))
    groups = groups_of(str(run), "--strict", "--attempts", "16")
    return run, {group["ops"][0].split(".")[1]: group for group in groups}


def test_each_fault_is_one_group_with_its_probe_or_its_side_effect(runner, triaged):
    run, groups = triaged
    assert {op: group["Pattern"].partition(".")[0] for op, group in groups.items() if op != "matmul"} == {
        "abs": "overwritten input",
        "relu": "overwritten input",
        "add": "freed input",
        "clone": "shared buffer",
        "neg": "narrow output",
        "hardtanh": "wrong values",
        "tanh": "zero output",
    }
    assert "max_val" in groups["hardtanh"]["Probe"]
    assert groups["neg"]["Boundary"].startswith("dtype is float32")
    again = [runner.attempt(case).result.outcome for case in load_variations([run / "smallest.json"])]
    assert sorted(again) == ["imprecise"] + ["wrong"] * 7


def test_a_boundary_may_lie_in_a_ttnn_calls_config(triaged):
    group = triaged[1]["matmul"]
    assert group["Boundary"].startswith("compute_kernel_config.math_fidelity is LoFi")
    assert group["Precision or bug"] == "precision: it passes with --fidelity HiFi2"


def test_stored_tensors_are_found_in_a_run_that_has_moved(triaged):
    assert "aten.tanh.default(self=bfloat16[1, 1]" in triaged[1]["tanh"]["Smallest case"]


def test_a_lost_file_of_tensors_is_named(runner, tmp_path):
    (case,) = load_variations([with_real_tensors(tmp_path, "tanh")[0]])
    run = Run(describe_run(runner.options), [runner.attempt(case).result])
    (tmp_path / "real.safetensors").unlink()
    (finding,) = ranked_findings(run)
    investigate(finding, run.results, runner, 1)
    assert "real.safetensors cannot be read" in finding.facts["Not reproduced"]


@pytest.mark.parametrize("name", ["fault.py", "fault.md", "fault.safetensors"])
def test_repro_overwrites_no_file_of_the_users(tmp_path, capsys, name):
    file = save_variations(tmp_path / "v.json", [RELU6])
    (tmp_path / name).write_text("mine")
    assert main(["repro", str(file), "hardtanh", "-o", str(tmp_path / "fault.py")]) == 2
    assert f"{name}: this is not " in capsys.readouterr().err
    assert (tmp_path / name).read_text() == "mine"


def test_a_wrong_case_gets_the_cheapest_settings_that_pass(runner):
    low = call("mm", self=tensor(32, 64), mat2=tensor(64, 32), extra={"settings": {"fidelity": "LoFi"}})
    trial = runner.attempt(low)
    unadvised = replace(trial, result=trial.result.changed(outcome="wrong", reasons=[]))
    message = 'precision: it passes with "settings": {"fidelity": "HiFi2"} in the variation'
    assert precision_or_bug(trial, runner) == precision_or_bug(unadvised, runner) == message


@pytest.mark.parametrize(
    ("is_users", "on_model", "bundled", "suspect"),
    [
        (True, "wrong", "pass", "kernel"),
        (True, "sim_limit", "pass", "kernel"),
        (True, "pass", "pass", "ttnn"),
        (True, "sim_limit", "wrong", "ttnn"),
        (False, "wrong", "wrong", "kernel"),
        (False, "pass", "wrong", "ttnn"),
    ],
)
def test_who_is_suspected_of_a_failure_on_sim(runner, monkeypatch, is_users, on_model, bundled, suspect):
    trial = runner.attempt(RELU6)

    def second_runner(options):
        outcome = on_model if options.target == "model" else bundled
        assert options.target == "model" or not options.kernels
        other = replace(trial, result=trial.result.changed(outcome=outcome))
        return nullcontext(SimpleNamespace(attempt=lambda _, **options: other))

    monkeypatch.setattr(report, "Runner", second_runner)
    suspicion = report.why_kernel_is_suspect(
        trial, replace(OPTIONS, target="sim"), is_users=is_users, confirmed=True
    )
    assert ("kernel" if suspicion else "ttnn") == suspect


@needs("dry")
def test_a_refused_ttnn_call_is_confirmed_with_its_shard_spec(tmp_path):
    shards = {"type": "MemoryConfig", "memory_layout": "BLOCK_SHARDED", "buffer_type": "L1"}
    given = tensor(
        64, 96, layout="row_major", memory=shards | {"grid": [[0, 0, 1, 1]], "shard_shape": [32, 48]}
    )
    file = save_variations(
        tmp_path / "v.json", [ttnn_call("add", input_tensor_a=given, input_tensor_b=given)]
    )
    assert main(["repro", str(file), "add", "--target", "dry", "-o", str(tmp_path / "fault.py")]) == 0
    assert "ttnn.CoreRange(ttnn.CoreCoord(0, 0), ttnn.CoreCoord(1, 1))" in (tmp_path / "fault.py").read_text()
    text = (tmp_path / "fault.md").read_text()
    required = "Component / Area, Observed, Expected, Steps, Input data, Frequency, Software Versions, Hardware Details"
    headings = [line for line in text.splitlines() if line.startswith("### ")]
    assert text.startswith("# [ttnn]: ttnn.add refuses")
    assert all(any(field in heading for heading in headings) for field in required.split(", "))
