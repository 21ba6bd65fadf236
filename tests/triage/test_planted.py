"""Faults planted through --kernels each become one group, with the right boundary or pattern."""

import json
import random
import re
from dataclasses import replace
from pathlib import Path

import pytest
from harness import ROOT, call, convolution, tensor

from opvary.cli import main
from opvary.formats.variation_file import read_variation_file
from opvary.result import RunWriter, load_run
from opvary.runner.options import RunOptions
from opvary.runner.provenance import describe_run
from opvary.runner.runner import Runner
from opvary.search.bench import Bench
from opvary.search.shrink import fails_like, shrink
from opvary.triage.features import measured_features
from opvary.triage.findings import Explanation
from opvary.triage.grouping import Evidence, grouped
from opvary.triage.investigation import investigate, observe
from opvary.triage.precision import second_opinion
from opvary.triage.symptoms import Failure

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
    # As in real models: the in-place spellings are narrow, and never pass.
    yield from (call(op, self=tensor(1, 8, side, side)) for op in ("relu_", "silu_") for side in (7, 14, 38))
    yield from (call("sigmoid_", self=tensor(1, 8, side, side)) for side in (1, 20))
    yield call("rsqrt", self=tensor(1, 100_000))
    yield from (call("leaky_relu", self=tensor(40, 64), negative_slope=slope) for slope in (0.1, 0.2))


@pytest.fixture(scope="module")
def runner():
    with Runner(RunOptions(target="model", kernels=(str(PLANTED),))) as opened:
        yield opened


@pytest.fixture(scope="module")
def run(runner, tmp_path_factory):
    with RunWriter(tmp_path_factory.mktemp("planted"), describe_run(runner.options)) as writer:
        for case in {it.id: it for it in variations()}.values():
            models = {"net": 1, "other": 2} if case.name == "neg" else {"net": 1}
            # A retry takes a fresh worker, and only the stale scalar needs one.
            how = runner.run if case.name == "leaky_relu" else runner.attempt
            writer.append(how(replace(case, models=models)).result)
    return writer.folder


def triaged(run, *options):
    assert main(["triage", str(run), *options]) == 1
    groups = json.loads((run / "triage.json").read_text())["groups"]
    by_ops = {
        " ".join(sorted({op.split(".")[1].rstrip("_") for op in group["ops"]})): group for group in groups
    }
    assert sorted(by_ops) == ["_softmax", "leaky_relu", "mm sigmoid", "neg rsqrt", "relu silu"]
    assert len(groups) == 5
    return {ops: group | dict(group["facts"]) for ops, group in by_ops.items()}


def test_the_stored_run_alone_gives_five_groups(run):
    results = load_run(run).results
    groups = triaged(run, "--no-device")
    assert len(results) >= 300
    failed = sorted(it.id for it in results if it.outcome not in ("pass", "imprecise"))
    assert sorted(name for group in groups.values() for name in group["ids"]) == failed
    assert next(iter(groups)) == "neg rsqrt"  # few cases, but two models
    assert "gain 1.03" in groups["mm sigmoid"]["title"]
    assert groups["relu silu"]["Boundary"].startswith("last dimension not a multiple of 32. ")
    assert "no new case has confirmed it" in groups["relu silu"]["Boundary"]


def test_each_fault_is_explained(run, runner, capsys):
    groups = triaged(run, "--attempts", "50")
    print(said := capsys.readouterr().out)  # shown on failure
    edge, gain, padding = groups["relu silu"], groups["mm sigmoid"], groups["_softmax"]
    assert edge["Boundary"].startswith("last dimension not a multiple of 32. Confirmed")
    assert edge["Pattern"].startswith("edge tiles")
    assert all(row[-1] > 1 and max(row[:-1]) <= 1 for row in edge["heat"]["tiles"])
    assert re.search(r"32\]\)$", edge["Nearest case that passes"])
    assert gain["title"].endswith("gain 1.03")
    assert gain["Boundary"].startswith("none: every case")
    assert gain["Precision or bug"].startswith("a bug")
    assert "not a multiple of 32" in padding["Boundary"]
    assert "dim is -1" in padding["Boundary"]
    assert "Confirmed" in padding["Boundary"]
    assert groups["neg rsqrt"]["Boundary"].startswith("number of elements above 65,536. Confirmed")
    assert "stale output" in groups["leaky_relu"]["title"]
    assert "negative_slope" in groups["leaky_relu"]["Boundary"]
    assert "last dimension not a multiple of 32" in (run / "index.html").read_text()
    assert "Smallest case" in said
    smallest = read_variation_file(run / "smallest.json").variations
    assert len(smallest) == 5
    for case in smallest:
        if case.before:  # the kernel remembers its first scalar
            runner.device.renew()
        assert runner.attempt(case).result.outcome in ("wrong", "crash")
        assert case.name in ("neg", "rsqrt") or case.args["self"].numel <= 64


@pytest.mark.parametrize(
    "widths",
    [
        {"relu": (38, 75, 19), "relu_": (7, 14, 28), "silu": (10, 20, 64)},
        {"relu": (3, 5, 10, 19), "relu_": (56,), "silu": (40, 32, 64)},
        {"relu": (38, 64), "relu_": (7, 14, 28), "silu_": (14,)},
    ],
)
def test_a_zeroed_last_tile_is_one_group_however_few_the_cases(runner, widths):
    cases = [call(op, self=tensor(1, 4, it, it)) for op, sides in widths.items() for it in sides]
    results = [runner.attempt(case).result for case in cases]
    failures = [Failure.stored(it) for it in results if it.outcome == "wrong"]
    observe(failures, Bench(runner))
    (group,) = grouped(failures, Evidence(results, lambda result: measured_features(result.variation())))
    assert (str(group.signature), group.subjects) == ("edge tiles", ["aten.relu", "aten.silu"])


def test_a_budget_ends_its_block_and_no_outer_one(runner):
    bench, case = Bench(runner), call("tanh", self=tensor(32, 32))
    with bench.limited(attempts=5):
        for inner in (2, 9):
            with bench.limited(attempts=inner):
                while True:
                    bench.attempt(case)
            assert bench.outcomes == {"pass": min(inner, 5)}


def test_a_search_that_has_no_time_confirms_nothing(run):
    groups = triaged(run, "--budget", "0.000001")
    assert groups["relu silu"]["Pattern"].startswith("edge tiles")
    assert "Not confirmed: 0 new cases" in groups["relu silu"]["Boundary"]


def test_an_interrupted_search_keeps_every_group(run, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("opvary.triage.investigation.investigate", interrupt)
    cut = [group.get("Cut short") for group in triaged(run).values()]
    assert cut == ["it was interrupted", None, None, None, None]


def test_a_boundary_of_two_conditions(runner):
    cases = [
        convolution(channels, 8, 8, 1, stride=[step] * 2) for channels in (64, 256, 1024) for step in (1, 2)
    ]
    results = [runner.attempt(case).result for case in cases]
    evidence = Evidence(results, lambda result: measured_features(result.variation()))
    (group,) = grouped([Failure.stored(it) for it in results if it.outcome == "wrong"], evidence)
    finding = Explanation.stored(group, evidence, 0)
    investigate(finding, evidence, runner, 80, None)
    assert sorted(map(str, finding.rule.conditions)) == ["channels (dimension 1) above 512", "stride is 2"]
    assert "Confirmed" in finding.facts["Boundary"]
    assert finding.smallest.args["input"].shape[1] == 513


def test_shrinking_keeps_to_its_budget_and_to_the_failure(runner):
    tried = []
    start = runner.attempt(call("sigmoid", self=tensor(3, 70, 100)))
    for budget in (0, 5):
        smallest = shrink(start, lambda case: tried.append(case) or runner.attempt(case), budget)
        assert len(tried) <= budget
        assert fails_like(start)(smallest)
    assert smallest.result.variation().args["self"].numel < 100
    assert not fails_like(start)(runner.attempt(call("relu", self=tensor(3, 70, 100))))


def test_chosen_values_shrink_to_the_worst_element(runner):
    start = runner.attempt(call("sigmoid", self=tensor(40, 40, values={"uniform": [1, 3]})))
    smallest = shrink(start, runner.attempt, 2).result.variation().args["self"]
    assert (smallest.shape, smallest.values.kind) == ((1, 1), "fill")


def test_a_second_target_agrees_or_not(runner):
    wrong = runner.attempt(call("sigmoid", self=tensor(32, 32)))
    assert second_opinion(wrong, runner, fails_like(wrong)).startswith("wrong, bit for bit: the model agrees")
    sound = runner.attempt(call("tanh", self=tensor(32, 32)))
    assert second_opinion(sound, runner, fails_like(wrong)).startswith("pass: the model disagrees")


def test_the_manual_names_only_real_options(capsys):
    for page in ("triage", "selftest"):
        text = (ROOT / "docs" / f"{page}.md").read_text()
        lines = re.findall(r"^opvary (triage|bringup|selftest)(.*)", text, re.MULTILINE)
        assert lines
        for command, rest in lines:
            with pytest.raises(SystemExit):
                main([command, "--help"])
            assert set(re.findall(r"--[\w-]+", rest)) <= set(re.findall(r"--[\w-]+", capsys.readouterr().out))
