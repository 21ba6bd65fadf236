"""Scripts and bug reports, on the `model` target."""

import ast
import re
import sys
from dataclasses import replace

import pytest
from harness import ROOT, call, convolution, save_kernels, save_variations, tensor

from opvary.cli import main
from opvary.data.reason import make_reason
from opvary.data.result import Result
from opvary.data.store import RunInfo, RunWriter
from opvary.diagnose.repro.checks import Readback
from opvary.diagnose.repro.inputs import evaluate_source, input_sources
from opvary.diagnose.repro.reproduction import ScriptExit, reproduce
from opvary.diagnose.repro.script import call_lines, write_script
from opvary.inputs.variation_file import load_variations
from opvary.runner.options import RunOptions
from opvary.runner.preparation import prepare
from opvary.runner.runner import Runner
from opvary.runner.worker.script import same_bits
from opvary.targets import model

PLANTED = str(ROOT / "tests" / "diagnose" / "explore" / "planted")
OPTIONS = RunOptions(target="model", kernels=(PLANTED,))
PADDED = call("sum.dim_IntList", self=tensor(5, 40, padding=100), dim=[-1])


@pytest.fixture(scope="module")
def runner():
    with Runner(OPTIONS) as runner:
        yield runner


def script_of(runner, variation):
    trial = runner.attempt(variation, record_script=True)
    return write_script(trial, trial.reply.script, OPTIONS, RunInfo(target="model"), 60).text, trial


def run_script_text(text, monkeypatch):
    """Run a script on the `model` target. Return its fault message, or None, and its variables."""
    monkeypatch.setitem(sys.modules, "ttnn", model.build())
    scope = {}
    try:
        exec(text, scope)
    except SystemExit as fault:
        return str(fault), scope
    return None, scope


def imports_of(text):
    nodes = [node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Import | ast.ImportFrom)]
    return {getattr(node, "module", None) or node.names[0].name for node in nodes} - sys.stdlib_module_names


@pytest.mark.parametrize(
    "spec",
    [
        tensor(300, 33),
        tensor(300, 33, dtype="float32", values={"normal": [100, 0.3]}),
        tensor(300, 33, dtype="float32", values={"uniform": [-2, 7.5]}),
        tensor(300, 33, dtype="float32", values={"quantiles": [-9, 0, 0.3, 1, 70]}),
        tensor(300, 33, dtype="int64"),
        tensor(300, 33, dtype="bool"),
        tensor(300, 33, dtype="bfloat8_b"),
        tensor(300, 33, stride=[1, 300]),
        tensor(300, 33, stride=[0, 1]),
        tensor(300, 33, values={"choice": ["nan", "-inf", -0.0, 1e-39, 3]}),
        tensor(300, 33, values={"fill": "nan"}),
        tensor(256, 256, dtype="float32", values={"sweep": "bfloat16"}),
        tensor(40, dtype="int32", values={"distinct": [0, 40]}),
        tensor(),
    ],
    ids=str,
)
def test_an_input_is_a_short_line_that_gives_the_same_bits(spec):
    variation = call("clone", self=spec)
    operands = prepare(variation, replace(OPTIONS, seed=5)).job.operands
    (source,) = input_sources("clone", operands, f"5/{variation.id}", earlier=0, observed=False).values()
    assert len(source) < 300
    assert same_bits(evaluate_source(source), operands.args["self"])


def test_an_input_with_no_recipe_is_written_out():
    variation = call("clone", self=tensor(500, values={"sorted": [0, 9]}))
    operands = prepare(variation, OPTIONS).job.operands
    (source,) = input_sources("clone", operands, f"0/{variation.id}", earlier=0, observed=False).values()
    assert source.startswith("unpack(")
    assert same_bits(evaluate_source(source), operands.args["self"])


@pytest.mark.parametrize(
    ("variation", "fault", "fixed"),
    [
        (PADDED, "pad_value=100.0", "pad_value=0.0"),
        (call("tanh_", self=tensor(3, 70)), "1.03", "1.0"),
        (call("neg", self=tensor(2, 33, dtype="int64")), "ttnn.abs", "ttnn.neg"),
        (call("amax", self=tensor(4, 9, values={"fill": "-inf"}), dim=[1]), "ttnn.relu", "ttnn.clone"),
        (
            call(
                "leaky_relu", self=tensor(7, 9), negative_slope=2, extra={"before": {"negative_slope": 0.5}}
            ),
            "(tt_self, 0.5)",
            "(tt_self, 2)",
        ),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_a_script_fails_with_the_same_output_until_the_fault_is_fixed(
    runner, monkeypatch, variation, fault, fixed
):
    text, trial = script_of(runner, variation)
    message, scope = run_script_text(text, monkeypatch)
    assert message.startswith("FAULT: ")
    assert same_bits(scope["got"], trial.reply.outputs[0].double())
    assert imports_of(text) == {"torch", "ttnn"}
    assert fault in text
    assert run_script_text(text.replace(fault, fixed), monkeypatch)[0] is None


def test_configs_and_host_tensors_are_recorded(runner, monkeypatch):
    variation = replace(convolution(512, 8, 32), settings=replace(PADDED.settings, fidelity="LoFi"))
    text, trial = script_of(runner, variation)
    assert trial.result.outcome == "imprecise"
    assert "ttnn.MathFidelity.LoFi" in text
    message, scope = run_script_text(text, monkeypatch)
    assert message and same_bits(scope["got"], trial.reply.outputs[0].double())


def test_recording_changes_no_result(runner):
    plain, recorded = (runner.attempt(PADDED, record_script=record).result for record in (False, True))
    assert plain.changed(timing={}) == recorded.changed(timing={})


def test_the_call_that_never_returned_is_the_last_line():
    events = [
        ("kernel", ""),
        ("call", "ttnn.Config()"),
        ("bind", "_o1"),
        ("call", "ttnn.full([1])"),
        ("bind", "_t2"),
    ]
    events += [("call", "ttnn.refused(_t2)"), ("raised", ""), ("call", "ttnn.stuck(_t2)")]
    assert call_lines(events, Readback()) == ["y = ttnn.full([1])", "ttnn.stuck(y)"]


REFUSED = "Traceback:\nRuntimeError: TT_FATAL @ /a/ttnn/cpp/b.cpp:7: w == 32\ninfo:\nBad width 33\nbacktrace:\n --- c"


@pytest.mark.parametrize(
    ("outcome", "reason", "alike", "unlike"),
    [
        (
            "crash",
            make_reason("worker_died", signal="SIGABRT", text=" at k.py:3"),
            ScriptExit(-6, ""),
            ScriptExit(-11, ""),
        ),
        (
            "crash",
            make_reason("simulator_stopped", text="UndefinedBehavior: x"),
            ScriptExit(1, "ERROR: UndefinedBehavior: x"),
            ScriptExit(1, "ERROR: UnsupportedFunctionality: x"),
        ),
        (
            "hang",
            make_reason("timeout", seconds=9),
            ScriptExit(1, "Timeout (0:00:09)!"),
            ScriptExit(1, REFUSED),
        ),
        (
            "rejected",
            make_reason("said", text="TT_FATAL @ ttnn/cpp/b.cpp:7: w == 32: Bad width 33"),
            ScriptExit(1, REFUSED),
            ScriptExit(1, "NameError: name 'y' is not defined"),
        ),
        (
            "wrong",
            make_reason("gain", gain=2.0, budget=0.01),
            ScriptExit(1, "FAULT: the gain is 2.01"),
            ScriptExit(1, REFUSED),
        ),
    ],
)
def test_only_the_same_failure_confirms(outcome, reason, alike, unlike):
    result = Result.of(PADDED, "sim", outcome, reasons=[reason])
    endings = (alike, unlike, ScriptExit(0, "The fault did not show."))
    assert [script_exit.matches_failure(result, "FAULT: the gain is 2") for script_exit in endings] == [
        True,
        False,
        False,
    ]


def stored_run(folder, *results, **options):
    with RunWriter(
        folder, RunInfo(target="model", options={**OPTIONS.result_affecting(), **options})
    ) as writer:
        for result in results:
            writer.append(result)
    return str(folder)


def test_the_command_takes_the_options_of_the_run(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("PYTHONHASHSEED", "1")  # so that the script gets a new interpreter, and not a fork
    failed = Result.of(
        replace(PADDED, models={"<b>net</b>": 1}),
        "model",
        "wrong",
        reasons=[make_reason("gain", gain=2.0, budget=0.01)],
    )
    run = stored_run(tmp_path / "run", failed, kernels=[PLANTED], seed=3, dtype="float32")
    assert main(["repro", run, PADDED.id, "-o", str(tmp_path / "out" / "fault.py"), "--always-report"]) == 0
    assert "only predicted" in " ".join(capsys.readouterr().out.split())
    script, report = ((tmp_path / "out" / name).read_text() for name in ("fault.py", "fault.md"))
    assert "dtype=ttnn.float32" in script and script.rpartition("# opvary-sum")[0] in report
    assert "seed 3" in report and "### Observed" in report and "<b>" not in report
    assert str(tmp_path) not in script + report and str(ROOT) not in script + report
    for name, text in (("fault.md", report), ("fault.py", script)):
        (tmp_path / "out" / name).write_text(f"{text}# my note\n")
        assert main(["repro", run, PADDED.id, "-o", str(tmp_path / "out" / "fault.py")]) == 2
        assert f"{name}: this file has been edited" in capsys.readouterr().err


SIDE_WORK = """
@kernel("aten.tanh.default")
def beside(x):
    ttnn.exp(x)
    return ttnn.sigmoid(x)

@kernel("aten.relu.default")
def in_place(x):
    y = ttnn.clone(x)
    ttnn.copy(ttnn.abs(x), y)
    return y
"""


@pytest.mark.parametrize(
    ("op", "calls", "title"),
    [("tanh", {"sigmoid"}, "ttnn.sigmoid gives"), ("relu", {"abs", "copy"}, "relu (")],
)
def test_a_script_drops_the_calls_that_do_not_matter(tmp_path, op, calls, title):
    options = RunOptions(target="model", kernels=(str(save_kernels(tmp_path / "kernels", SIDE_WORK)),))
    reproduction = reproduce(call(op, self=tensor(4, 32)), options, tmp_path / "fault.py")
    assert reproduction.confirmed
    assert set(re.findall(r"ttnn\.(exp|sigmoid|abs|copy)\(", reproduction.script.read_text())) == calls
    assert reproduction.report.read_text().replace("\\", "").startswith(f"# [kernel]: {title}")


def test_a_shorter_script_that_fails_otherwise_gives_way_to_the_whole(tmp_path, monkeypatch):
    def corrupt_steps(steps):
        return [replace(step, source=step.source.replace("sigmoid", "neg")) for step in steps]

    monkeypatch.setattr("opvary.diagnose.repro.script._drop_unused_steps", corrupt_steps)
    options = RunOptions(target="model", kernels=(str(save_kernels(tmp_path / "kernels", SIDE_WORK)),))
    reproduction = reproduce(call("tanh", self=tensor(4, 32)), options, tmp_path / "fault.py")
    assert reproduction.confirmed
    assert "ttnn.sigmoid" in reproduction.script.read_text()


def test_a_crash_in_the_kernels_own_python_is_not_confirmed(tmp_path, capsys):
    file = save_variations(tmp_path / "found.json", [call("clone", self=tensor(400, 400))])
    script = tmp_path / "fault.py"
    assert (
        main(["repro", str(file), "clone", "-o", str(script), "--target", "model", "--kernels", PLANTED]) == 1
    )
    assert "Not confirmed" in capsys.readouterr().out
    assert "ttnn.from_torch" in script.read_text()  # from the journal, since the worker sent no reply
    assert not script.with_suffix(".md").exists()


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("relu", {}, "no fault to reproduce"),
        ("cat-1", {}, "no case has the id"),
        ("sum", {"seed": "soon"}, "the run's options"),
    ],
)
def test_bad_input(tmp_path, capsys, name, options, message):
    results = Result.of(call("relu", self=tensor(3)), "model", "pass"), Result.of(PADDED, "model", "wrong")
    assert main(["repro", stored_run(tmp_path, *results, **options), name]) == 2
    assert message in capsys.readouterr().err


def test_each_committed_fault_has_its_script_and_a_confirmed_report():
    folder = ROOT / "docs" / "results" / "faults"
    findings = load_variations([folder / "findings.json", folder / "native.json"])
    index = (folder / "README.md").read_text()
    collections = {
        folder / "training.py",
        folder / "context.py",
    }  # of many faults; `repro` did not write them
    for script in collections:
        assert imports_of(script.read_text()) == {"torch", "ttnn"} and script.name in index
    scripts = sorted(set(folder.glob("*.py")) - collections)
    assert len(scripts) == len(findings) >= 10
    for script in scripts:
        report = script.with_suffix(".md").read_text()
        assert imports_of(script.read_text()) == {"torch", "ttnn"}
        assert "NOT CONFIRMED" not in report and "simulator" in report and script.name in index
        assert sum(finding.id in report for finding in findings) == 1
