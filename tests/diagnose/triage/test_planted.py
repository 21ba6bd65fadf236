"""Faults planted through --kernels each get the right boundary or pattern."""

import json
import random
import re
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from harness import ROOT, call, convolution, save_kernels, tensor

from opvary.cli import main
from opvary.data.store import Run, RunWriter, load_run
from opvary.diagnose.patterns import same_fault
from opvary.diagnose.reducer import reduce
from opvary.diagnose.search_runner import SearchRunner
from opvary.diagnose.triage.investigation import investigate, second_opinion
from opvary.diagnose.triage.session import ranked_findings
from opvary.inputs.variation_file import read_variation_file
from opvary.runner.options import RunOptions
from opvary.runner.provenance import describe_run
from opvary.runner.runner import Runner

PLANTED = Path(__file__).with_name("planted")


def variations():
    draw = random.Random(0)

    def shape():
        outer = [draw.choice((1, 2, 3)) for _ in range(draw.randrange(3))]
        return [*outer, draw.choice((1, 7, 32, 49, 64)), draw.choice((4, 14, 32, 50, 64, 77, 96, 128))]

    for _ in range(50):
        for op in ("relu", "silu", "sigmoid", "tanh", "neg", "rsqrt"):
            yield call(op, self=tensor(*shape()))
        yield call("_softmax", self=tensor(*shape()), dim=draw.choice((-1, -1, -2)), half_to_float=False)
        *_, height, width = shape()
        yield call("mm", self=tensor(height, width), mat2=tensor(width, draw.choice((10, 64))))
    yield from (call("neg", self=tensor(*large)) for large in ((300, 300), (4, 256, 128)))
    # As in real models: the in-place variants are narrow, and never pass.
    yield from (call(op, self=tensor(1, 8, side, side)) for op in ("relu_", "silu_") for side in (7, 14, 38))
    yield from (call("sigmoid_", self=tensor(1, 8, side, side)) for side in (1, 20))
    yield call("rsqrt", self=tensor(1, 100_000))
    yield from (call("leaky_relu", self=tensor(40, 64), negative_slope=slope) for slope in (0.1, 0.2))


@pytest.fixture(scope="module")
def runner():
    with Runner(RunOptions(target="model", kernels=(str(PLANTED),))) as opened:
        yield opened


@pytest.fixture(scope="module")
def stored_run(runner, tmp_path_factory):
    folder = tmp_path_factory.mktemp("planted")
    quick_options = replace(runner.options, quick=True)
    with RunWriter(folder, describe_run(runner.options)) as writer, Runner(quick_options) as quick:
        for case in {variation.id: variation for variation in variations()}.values():
            case = replace(case, models={"net": 1, "other": 2} if case.name == "neg" else {"net": 1})
            # Without context probes the stale scalar shows only in a later case, and needs a retry.
            trial = quick.run(case) if case.name == "leaky_relu" else runner.attempt(case, context=False)
            writer.append(trial.result)
    return writer.folder


@pytest.fixture
def run(stored_run, tmp_path):
    return shutil.copytree(stored_run, tmp_path / "run")


def triaged(run, *options):
    """Run triage, and return its eight groups by op, each with its facts."""
    assert main(["triage", str(run), *options]) == 1
    groups = json.loads((run / "triage.json").read_text())["groups"]
    by_op = {group["ops"][0].split(".")[1].rstrip("_"): group | dict(group["facts"]) for group in groups}
    assert sorted(by_op) == ["_softmax", "leaky_relu", "mm", "neg", "relu", "rsqrt", "sigmoid", "silu"]
    assert len(groups) == 8
    return by_op


def investigated(runner, cases, attempts=80):
    run = Run(describe_run(runner.options), [runner.attempt(case, context=False).result for case in cases])
    (finding,) = ranked_findings(run)
    investigate(finding, run.results, runner, attempts)
    return finding


def test_the_stored_run_alone_gives_the_groups(run):
    results = load_run(run).results
    groups = triaged(run, "--no-device")
    assert len(results) >= 300
    failed = sorted(result.id for result in results if result.fails())
    assert sorted(name for group in groups.values() for name in group["ids"]) == failed
    assert next(iter(groups)) == "neg"  # few cases, but two models


def test_each_fault_is_explained(run, runner, capsys):
    groups = triaged(run, "--attempts", "50")
    print(output := capsys.readouterr().out)  # shown on failure
    for op in ("relu", "silu"):
        edge = groups[op]
        assert edge["title"] == f"{op}: edge tiles; last dimension not a multiple of 32"
        assert edge["Boundary"].startswith("last dimension not a multiple of 32. Confirmed")
        assert all(row[-1] > 1 and max(row[:-1]) <= 1 for row in edge["heat"]["tiles"])
        assert re.search(r"32\]\)$", edge["Nearest case that passes"])
    assert sum("Looks like" in groups[op] for op in ("relu", "silu")) == 1
    for op in ("mm", "sigmoid"):
        assert groups[op]["title"] == f"{op}: gain 1.03"
        assert groups[op]["Boundary"].startswith("none was confirmed")
        assert groups[op]["Precision or bug"].startswith("a bug")
    assert all(
        words in groups["_softmax"]["Boundary"]
        for words in ("not a multiple of 32", "dim is -1", "Confirmed")
    )
    assert "Looks like" not in groups["_softmax"]
    for op in ("neg", "rsqrt"):  # the one failure of rsqrt has a single row
        assert groups[op]["Boundary"].startswith("number of elements above 65,536. Confirmed")
    assert groups["leaky_relu"]["title"].endswith("only after other cases")
    assert groups["leaky_relu"]["Pattern"].startswith("stale output")
    assert "negative_slope" in groups["leaky_relu"]["Boundary"]
    assert "last dimension not a multiple of 32" in (run / "index.html").read_text()
    assert "Smallest case" in output
    smallest = read_variation_file(run / "smallest.json").variations
    assert len(smallest) == 8
    for case in smallest:
        if case.prelude:  # the kernel remembers its first scalar
            runner.device.renew()
        result = runner.attempt(case).result
        assert str(result.signature_without_trigger) == groups[case.name.rstrip("_")]["signature"]
        assert bool(result.context_reason) == (case.name == "leaky_relu")
        assert case.name in ("neg", "rsqrt") or case.args["self"].numel <= 64


TWO_FAULTS = """
@kernel("aten.tanh.default")
def tanh(x):
    y = ttnn.tanh(x)
    return ttnn.multiply(y, 1.5) if x.shape[-1] < 64 else ttnn.add(y, 2.0)
"""


def test_a_group_of_two_faults_is_named_after_neither_alone(tmp_path):
    cases = [call("tanh", self=tensor(rows, 32)) for rows in range(2, 32)] + [
        call("tanh", self=tensor(64, 64))
    ]
    with Runner(RunOptions(target="model", kernels=(str(save_kernels(tmp_path, TWO_FAULTS)),))) as runner:
        finding = investigated(runner, cases, attempts=1)
    assert finding.title == f"tanh: {finding.group.description}"
    assert finding.facts["Pattern"].startswith("gain 1.5 in 23, offset 2 in 1, of 24 cases")


def test_a_budget_ends_its_block_and_no_outer_one(runner):
    search, case = SearchRunner(runner), call("tanh", self=tensor(32, 32))
    with search.limited(attempts=5):
        for inner in (2, 9):
            with search.limited(attempts=inner):
                while True:
                    search.attempt(case)
            assert search.outcomes == {"pass": min(inner, 5)}


def test_a_search_that_has_no_time_confirms_nothing(run):
    groups = triaged(run, "--budget", "0.000001", "--top", "5")
    assert groups["relu"]["title"] == "relu: edge tiles"
    assert groups["relu"]["Boundary"].startswith("none was confirmed. Of 0 new cases")
    assert "multiple of" not in json.dumps(groups)


def test_an_interrupted_search_keeps_every_group(run, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("opvary.diagnose.triage.investigation.investigate", interrupt)
    cut = [group.get("Cut short") for group in triaged(run).values()]
    assert cut == ["it was interrupted"] + [None] * 7


def test_a_boundary_of_two_conditions(runner):
    cases = [
        convolution(channels, 8, 8, 1, stride=[step] * 2) for channels in (64, 256, 1024) for step in (1, 2)
    ]
    finding = investigated(runner, cases)
    assert sorted(finding.boundary.split(", with ")) == ["channels (dimension 1) above 512", "stride is 2"]
    assert "Confirmed" in finding.facts["Boundary"]
    assert finding.smallest.args["input"].shape[1] == 513


def test_shrinking_keeps_to_its_budget_and_to_the_failure(runner):
    tried = []
    start = runner.attempt(call("sigmoid", self=tensor(3, 70, 100)))
    for budget in (0, 5):
        smallest = reduce(
            start, lambda case: tried.append(case) or runner.attempt(case, context=False), budget
        )
        assert len(tried) <= budget
        assert same_fault(start)(smallest)
    assert smallest.result.variation().args["self"].numel < 100
    assert not same_fault(start)(runner.attempt(call("relu", self=tensor(3, 70, 100))))


def test_chosen_values_shrink_to_the_worst_element(runner):
    start = runner.attempt(call("sigmoid", self=tensor(40, 40, values={"uniform": [1, 3]})))
    smallest = reduce(start, runner.attempt, 2).result.variation().args["self"]
    assert (smallest.shape, smallest.values.kind) == ((1, 1), "fill")


def test_a_second_target_agrees_or_not(runner):
    wrong = runner.attempt(call("sigmoid", self=tensor(32, 32)))
    assert second_opinion(wrong, runner, same_fault(wrong)).startswith(
        "wrong, bit for bit: the `model` target agrees"
    )
    sound = runner.attempt(call("tanh", self=tensor(32, 32)))
    assert second_opinion(sound, runner, same_fault(wrong)).startswith("pass: the `model` target disagrees")


def test_the_manual_names_only_real_options(capsys):
    for page in ("triage", "selftest"):
        text = (ROOT / "docs" / f"{page}.md").read_text()
        lines = re.findall(r"^opvary (triage|bringup|selftest)(.*)", text, re.MULTILINE)
        assert lines
        for command, rest in lines:
            with pytest.raises(SystemExit):
                main([command, "--help"])
            assert set(re.findall(r"--[\w-]+", rest)) <= set(re.findall(r"--[\w-]+", capsys.readouterr().out))
