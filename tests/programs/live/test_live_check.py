"""Live checks on the `model` target: the four ways in, and programs that are only partly checked."""

import argparse
import inspect
import sys
from pathlib import Path
from textwrap import dedent

import pytest
import torch
from harness import call, tensor

import opvary
from opvary.cli import main
from opvary.data.reason import make_reason
from opvary.data.result import Result
from opvary.data.store import load_run
from opvary.programs import check_report
from opvary.programs.check import CheckResult, check_program
from opvary.programs.live import listener, log
from opvary.programs.live.command import Program
from opvary.runner.options import RunOptions
from opvary.targets import model

pytest_plugins = ["pytester"]


@pytest.fixture
def ttnn(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "ttnn", model.build())
    torch.manual_seed(0)
    return sys.modules["ttnn"]


@pytest.fixture
def upload(ttnn):
    device = ttnn.open_device(device_id=0)

    def uploaded(*shape):
        values = torch.rand(shape or (32, 32)) + 1
        return ttnn.from_torch(values, dtype=ttnn.bfloat16, layout=ttnn.TILE_LAYOUT, device=device)

    return uploaded


def this_line():
    return inspect.currentframe().f_back.f_lineno


def failed_check(program):
    with (
        pytest.raises(AssertionError, match="is predicted to be spoiled by") as raised,
        opvary.check() as report,
    ):
        line = program()
    assert str(raised.value) == str(report)
    assert (report.culprit["file"], report.culprit["line"]) == (__file__, line)
    return report.culprit, report


def test_a_sound_block_is_undisturbed_and_stores_nothing(ttnn, upload, tmp_path):
    def program():
        torch.manual_seed(1)
        x = ttnn.matmul(upload(), upload())
        ttnn.add(x, upload(), output_tensor=x)
        return ttnn.to_torch(ttnn.relu(x)), torch.rand(1)

    with opvary.check() as report:
        checked = program()
    assert all(map(torch.equal, checked, program()))
    assert (report.culprit, sum(report.answer["checked"].values())) == (None, 3)
    assert report.answer["verdict"].endswith("porting mistakes were not checked.")
    assert not list(tmp_path.iterdir())


def test_a_wrong_call_is_saved_with_its_tensors(ttnn, upload):
    ttnn.exp = ttnn.relu
    culprit, report = failed_check(lambda: (ttnn.relu(ttnn.exp(upload())), this_line())[1])
    assert (culprit["kind"], culprit["op"]) == ("wrong", "ttnn.exp")
    (saved,) = (result for result in load_run(report.answer["run"]).results if result.outcome == "wrong")
    assert saved.id == culprit["id"]
    assert saved.variation().args["input_tensor"].values.kind == "stored"
    page = Path(report.answer["run"], "check.html")
    assert str(page) in str(report)
    assert "ttnn.relu(ttnn.exp(upload()))" in page.read_text() and "opvary triage" in page.read_text()


def test_dirty_padding_is_traced_to_the_call_that_left_it(ttnn, upload):
    relu = ttnn.relu
    ttnn.relu = lambda x: ttnn.neg(x) if x.padding else relu(x)

    def program():
        x = ttnn.reciprocal(upload(20, 45))
        x = ttnn.add(x, upload(20, 45))
        ttnn.relu(x)
        return this_line() - 1

    culprit, report = failed_check(program)
    assert (culprit["kind"], culprit["cause"]["op"]) == ("context", "ttnn.reciprocal")
    (saved,) = (result for result in load_run(report.answer["run"]).results if result.id == culprit["id"])
    assert saved.variation().args["input_tensor"].padding == "inf"


def test_a_moderate_error_is_not_excused_by_a_rerun_that_lacks_it(ttnn, upload):
    exp, factors = ttnn.exp, [1.1]
    ttnn.exp = lambda x, **keywords: ttnn.multiply(exp(x, **keywords), factors.pop() if factors else 1.0)
    culprit, _ = failed_check(lambda: (ttnn.exp(upload()), this_line())[1])
    assert culprit["kind"] == "context"


@pytest.mark.parametrize("damage", ["write", "free"])
def test_damage_through_an_alias_counts_once_the_tensor_is_used(ttnn, upload, damage):
    def program(is_used=True):
        x, other = upload(1, 32, 32), upload(1, 32, 32)
        view = ttnn.reshape(x, [1, 1, 32, 32])
        ttnn.add(x, other, output_tensor=x) if damage == "write" else ttnn.deallocate(x)
        line = this_line() - 1
        ttnn.relu(view if is_used else other)
        return line

    culprit, _ = failed_check(program)
    assert (culprit["kind"], culprit["used_by"]["op"], culprit["cause"]["op"]) == (
        "overwritten",
        "ttnn.relu",
        "ttnn.reshape",
    )
    with opvary.check():
        program(is_used=False)


def test_a_write_through_a_view_is_right_if_the_reference_does_the_same(ttnn):
    device = ttnn.open_device(device_id=0)
    with opvary.check() as report:
        a, b = torch.randn(1, 32, 32), torch.randn(1, 32, 32)
        x, y = (
            ttnn.from_torch(values, dtype=ttnn.bfloat16, layout=ttnn.TILE_LAYOUT, device=device)
            for values in (a, b)
        )
        view = ttnn.reshape(x, [1, 1, 32, 32])
        ttnn.add(x, y, output_tensor=x)
        ttnn.to_torch(ttnn.tanh(view)), torch.tanh(a + b)
    assert report.answer["verdict"].startswith("Nothing blocks")


def test_a_refusal_is_the_culprit_only_if_it_ends_the_program(ttnn, upload, capsys):
    with opvary.check():
        with pytest.raises(RuntimeError):
            ttnn.matmul(upload(32, 32), upload(64, 32))
        ttnn.relu(upload())
    with pytest.raises(RuntimeError), opvary.check() as report:
        ttnn.matmul(upload(32, 32), upload(64, 32))
    assert (report.culprit["kind"], report.culprit["op"]) == ("wrong", "ttnn.matmul")
    assert "ttnn refuses it" in capsys.readouterr().err


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_a_block_that_stops_is_answered_up_to_there(ttnn, upload, error):
    with pytest.raises(error), opvary.check() as report:
        ttnn.relu(upload())
        raise error
    assert "could not be checked whole" in report.answer["verdict"]
    assert report.answer["checked"] == {"pass": 1}


def test_calls_that_cannot_be_judged_are_counted(ttnn, upload, monkeypatch):
    with opvary.check() as report:
        x = ttnn.relu(upload())
        x @ x
        monkeypatch.setattr(listener, "read_tensor", None)
        ttnn.relu(x)
    assert {row["why"]: row["calls"] for row in report.answer["unchecked"]} == {
        listener.NO_REFERENCE: 1,
        listener.UNREADABLE: 1,
    }
    assert "only 1 of its 3 calls" in report.answer["verdict"]


def test_no_tensor_is_read_inside_a_trace(ttnn, upload, monkeypatch):
    ttnn.begin_trace_capture = ttnn.end_trace_capture = ttnn.execute_trace = lambda: None
    x, reads = upload(), []
    with opvary.check() as report:
        with monkeypatch.context() as patch:
            patch.setattr(listener, "read_tensor", reads.append)
            ttnn.begin_trace_capture(), ttnn.relu(x), ttnn.end_trace_capture(), ttnn.execute_trace()
        ttnn.relu(x)
    assert (reads, report.answer["checked"]) == ([], {"pass": 1})
    assert [(row["why"], row["calls"]) for row in report.answer["unchecked"]] == [(listener.IN_TRACE, 2)]


@pytest.mark.parametrize(("judge_all", "judged"), [(False, 10), (True, 70)])
def test_a_long_program_is_sampled_and_its_trace_is_bounded(ttnn, upload, monkeypatch, judge_all, judged):
    for module in (listener, log):
        monkeypatch.setattr(module, "TRACED_CALLS", 10)
    with opvary.check(judge_all=judge_all) as report:
        x = upload()
        for _ in range(70):
            x = ttnn.relu(x)
        (logged,) = log.LogReader(report._listener._folder).read()
    assert (len(logged.calls), report.answer["checked"]) == (10, {"pass": judged})
    assert sum(row["calls"] for row in report.answer["unchecked"]) == 70 - judged


SCRIPT = """
import os, signal, time, torch, ttnn
device = ttnn.open_device(device_id=0)
x = ttnn.from_torch(torch.rand(32, 32), dtype=ttnn.bfloat16, layout=ttnn.TILE_LAYOUT, device=device)
ttnn.relu(x)
type(x).like = lambda *_, **__: {}
ttnn.neg(x)
"""


@pytest.mark.parametrize(
    ("action", "timeout", "message"),
    [
        ("time.sleep(600)", 2, "it hangs"),
        ("os._exit(7)", None, "it crashes"),
        ("(os.kill(os.getppid(), signal.SIGINT), time.sleep(600))", None, None),
    ],
    ids=["hang", "crash", "interrupt"],
)
def test_a_command_that_never_finishes_a_call(tmp_path, action, timeout, message):
    (tmp_path / "port.py").write_text(SCRIPT.format(action))
    program = Program(None, [sys.executable, str(tmp_path / "port.py")], argparse.Namespace(model_name=None))
    options = RunOptions(target="model", case_timeout=timeout, report_dir=str(tmp_path / "run"))
    answer, _ = check_program(program, options, tmp_path / "run")
    assert answer["checked"]["pass"] == 1
    assert not CheckResult(answer, "model", "", tmp_path, None).passes(strict=False)
    if message:
        assert (answer["culprit"]["line"], message in answer["culprit"]["message"]) == (7, True)
    else:
        assert answer["culprit"] is None
        assert "interrupted, during ttnn.neg at port.py:7" in answer["verdict"]


@pytest.mark.parametrize(
    "words",
    [[], ["--"], ["net.json", "--", "true"], ["--decode", "--", "true"], ["--budget=5", "--", "true"]],
)
def test_a_check_that_makes_no_sense_is_refused(words):
    assert main(["check", "--target=model", *words]) == 2


def test_each_test_of_an_unmodified_file_is_checked(pytester):
    source = """
        import pytest, torch, ttnn

        @pytest.mark.parametrize("mistake", ["none", "noticed", "unnoticed"])
        def test_port(device, mistake):
            torch.manual_seed(0)
            a, b = torch.randn(2, 32, 32)
            x, y = (ttnn.from_torch(t, dtype=ttnn.bfloat16, layout=ttnn.TILE_LAYOUT, device=device) for t in (a, b))
            kept = ttnn.reshape(x, [1, 32, 32])
            if mistake != "none":
                ttnn.add(x, y, output_tensor=x)
            got = ttnn.to_torch(ttnn.tanh(kept)).float()
            assert torch.allclose(got, torch.tanh(a), atol=0.05) or mistake == "unnoticed"

        @pytest.mark.parametrize("other", ["input", "length"])
        def test_other(device, other):
            a, b, c = (torch.randn(32, 32) for _ in range(3))
            x, y = (ttnn.from_torch(t, dtype=ttnn.bfloat16, layout=ttnn.TILE_LAYOUT, device=device) for t in (a, b))
            ttnn.to_torch(ttnn.matmul(ttnn.tanh(x), y))
            c.tanh() @ b if other == "input" else a.tanh() @ b @ c
    """
    pytester.makepyfile(test_port=dedent(source))
    done = pytester.runpytest_subprocess("-p", "opvary.plugin", "--target=model", "--check-calls")
    done.assert_outcomes(passed=2, failed=3)
    done.stdout.fnmatch_lines(
        [
            "*= opvary check =*",
            "*input* nothing matches its torch reference.",
            "*length* reference goes on with aten.mm.",
        ]
    )
    blamed = "*is predicted to be spoiled by ttnn.add at test_port.py:10*"
    done.stdout.fnmatch_lines(
        ["*_ test_port[[]noticed[]] _*", blamed, "*_ test_port[[]unnoticed[]] _*", blamed]
    )


def test_a_hazard_blocks_only_under_strict(tmp_path):
    variation = call("relu", self=tensor(20, 45))
    reason = make_reason("dirty_padding", name="self", value="inf")
    hazard = Result.of(variation, "sim", "wrong", reasons=[reason], trigger=variation.to_json())
    for result, passes in ((hazard, [True, False]), (hazard.changed(trigger={}), [False, False])):
        answer = check_report.summary("net", [check_report.evidence_for(variation, None, result)], {})
        outcome = CheckResult(answer, "sim", "", tmp_path, None)
        assert [outcome.passes(strict=strict) for strict in (False, True)] == passes
        assert (len(answer["hazards"]), len(answer["blockers"])) == (passes[0], not passes[0])


@pytest.mark.parametrize(("calls", "status"), [(1, "verified"), (2, "blocked")])
def test_a_model_that_repeats_a_call_triggers_a_fault_of_repeats(calls, status):
    variation = call("relu", self=tensor(32, 32), extra={"calls": calls})
    reason = make_reason("repeated_call", calls="the same call")
    hazard = Result.of(variation, "sim", "wrong", reasons=[reason], trigger=variation.to_json())
    assert check_report.evidence_for(variation, None, hazard).status == status
