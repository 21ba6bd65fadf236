"""The search, on the `model` target, against kernels with planted faults and against sound ones."""

import json
import shlex
from pathlib import Path
from xml.etree import ElementTree

import pytest
from harness import call, save_kernels, save_variations, tensor

from opvary.cli import main
from opvary.data.store import load_run
from opvary.diagnose.explore.explorer import explore
from opvary.diagnose.explore.schedule import Schedule, is_elementwise
from opvary.diagnose.explore.seeds import seeds_for
from opvary.errors import UserError
from opvary.inputs.variation_file import load_variations
from opvary.runner.options import RunOptions
from opvary.runner.runner import Runner

PLANTED = str(Path(__file__).parent / "planted")
X = tensor(1, 64, 128)
LONG = 3600  # so that only the number of cases ends a search


@pytest.fixture(scope="module")
def runner():
    with Runner(RunOptions(target="model", kernels=(PLANTED,))) as runner:
        yield runner


def new_findings(runner, seed, cases):
    """Search, and return the findings of no known kind, after checking that each repeats."""
    exploration = explore(runner, [seed], LONG, cases=cases)
    found = [finding for finding in exploration.findings if not finding.is_known]
    for finding in found:
        assert finding.repeats
        assert finding.trial.result.id == finding.variation.id
    return found


def test_a_kernel_that_reads_padding(runner):
    seed = call("sum.dim_IntList", self=X, dim=[-1])
    assert runner.attempt(seed).result.outcome == "pass"
    (finding,) = [
        candidate for candidate in new_findings(runner, seed, 56) if candidate.rank == "ordinary values"
    ]
    assert finding.title == "wrong values when the tile padding is dirty"
    assert finding.variation.args["self"].padding is not None
    assert finding.variation.args["self"].numel <= 32


def test_a_scalar_kept_between_cases_is_saved_with_the_call_that_leaves_it(runner):
    (finding,) = new_findings(runner, call("leaky_relu", self=X, negative_slope=0.25), 40)
    assert finding.title == "wrong values after an earlier call"
    assert "negative_slope" in finding.variation.prelude[0].args
    runner.device.renew()
    assert runner.attempt(finding.variation).result.outcome == "wrong"


def test_a_fault_at_many_sizes_is_reported_once(runner):
    (finding,) = new_findings(runner, call("neg", self=X), 45)
    assert finding.title == "wrong values at some sizes"
    assert finding.variation.args["self"].shape[-1] % 32


def test_a_fault_in_every_case_hides_no_other(runner):
    titles = [finding.title for finding in new_findings(runner, call("tanh", self=X), 36)]
    assert titles == ["inaccurate values", "wrong values in row_major layout"]


def test_one_wrong_starting_value_is_one_finding_for_all_kinds_of_values(runner):
    found = new_findings(runner, call("amax", self=X, dim=[-1]), 22)
    (finding,) = [candidate for candidate in found if candidate.symptom.name == "wrong values"]
    assert finding.trial.result.probe and len(finding.also) >= 2
    assert all(way.symptom.stuck_at == {0} for way in finding.examples)


CLAMPS = """
@kernel("aten.exp.default")
def exp(x):
    return ttnn.exp(ttnn.clamp(x, -10.0, 10.0))

@kernel("aten.mul.Tensor")
def mul(x, y):
    return ttnn.clamp(ttnn.multiply(x, y), -50.0, 100.0)

@kernel("aten.mm.default")
def mm(x, y):
    return ttnn.clamp(ttnn.matmul(x, y), -100.0, 100.0)

@kernel("aten.mean.dim")
def mean(x, dim, keepdim):
    return ttnn.mean(ttnn.clamp(x, -12.0, 12.0), dim, keepdim)

@kernel("aten.sigmoid.default")
def only_with_two_changes(x):
    is_rare = x.dtype == ttnn.float32 and x.layout == ttnn.ROW_MAJOR_LAYOUT
    return ttnn.tanh(x) if is_rare else ttnn.sigmoid(x)
"""


@pytest.fixture(scope="module")
def clamped(tmp_path_factory):
    kernels = save_kernels(tmp_path_factory.mktemp("clamps"), CLAMPS)
    with Runner(RunOptions(target="model", kernels=(str(kernels),))) as runner:
        yield runner


@pytest.mark.parametrize(
    "seed",
    [
        call("exp", self=X),
        call("mul.Tensor", self=X, other=X),
        call("mm", self=tensor(32, 32), mat2=tensor(32, 32)),
        call("mean.dim", self=X, dim=[-1]),
    ],
    ids=lambda seed: seed.name,
)
def test_one_stray_clamp_is_one_finding(clamped, seed):
    # mul's kernel has a second fault: for bfloat16 times float32 it returns bfloat16.
    (finding,) = [
        candidate
        for candidate in new_findings(clamped, seed, 60)
        if candidate.symptom.name != "narrow output"
    ]
    assert finding.rank == "chosen values"
    assert len(finding.also) >= 2


def test_a_drawn_combination_is_reduced_to_the_changes_that_matter(clamped):
    (finding,) = new_findings(clamped, call("sigmoid", self=X), 150)
    assert [mutation.kind for mutation in finding.case.mutations] == ["dtype", "layout"]


def test_a_seed_fixes_what_hypothesis_draws():
    def drawn(seed, round_number):
        schedule = Schedule([call("softplus", self=X)], seed, settings=False)
        schedule.working.append(call("softplus", self=X))
        return schedule.drawn_forms(round_number)

    assert drawn(0, 0) == drawn(0, 0) not in (drawn(0, 1), drawn(1, 0))
    assert {len(form.case.mutations) for form in drawn(0, 0)} <= {2, 3, 4}


HARD_CASES = """
import time

@kernel("aten.relu.default")
def hangs_in_row_major(x):
    if x.layout == ttnn.ROW_MAJOR_LAYOUT:
        time.sleep(1000)
    return ttnn.relu(x)

@kernel("aten.var.correction")
def subtracts_a_rounded_mean(x, dim, correction, keepdim):
    mean = ttnn.typecast(ttnn.typecast(ttnn.mean(x, dim, True), ttnn.bfloat16), x.dtype)
    squares = ttnn.square(ttnn.subtract(x, mean))
    return ttnn.multiply(ttnn.sum(squares, dim, keepdim), 1 / (x.shape[-1] - 1))
"""


def test_a_hang_costs_a_multiple_of_what_sound_cases_take(tmp_path, monkeypatch):
    monkeypatch.setattr("opvary.diagnose.search_runner._MIN_TIMEOUT", 3)
    with Runner(RunOptions(target="model", kernels=(str(save_kernels(tmp_path, HARD_CASES)),))) as runner:
        exploration = explore(runner, [call("relu", self=X)], LONG, cases=40)
        assert runner.device.hang_timeout is None
    (hang,) = [candidate for candidate in exploration.findings if not candidate.is_known]
    assert hang.title == "a hang in row_major layout"
    assert hang.trial.result.reason.figures["seconds"] < 30  # a run waits 60 s
    assert exploration.outcomes["hang"] == 2  # once more to confirm it


def test_values_suit_the_dtype_that_runs(tmp_path):
    options = RunOptions(target="model", dtype="float32", kernels=(str(save_kernels(tmp_path, HARD_CASES)),))
    with Runner(options) as runner:
        finding, *_ = new_findings(runner, call("var.correction", self=X, dim=[-1]), 24)
    assert finding.rank == "chosen values"
    assert "offset" in finding.needs[0]
    assert finding.variation.args["self"].dtype == "float32"


def test_a_fault_whose_example_is_zero_still_repeats(tmp_path):
    source = """
    @kernel("aten.sigmoid.default")
    def sigmoid(x):
        return ttnn.where(ttnn.gt(x, 1000.0), 5.0, ttnn.where(ttnn.gt(x, 16.0), 0.0, ttnn.sigmoid(x)))
    """
    with Runner(RunOptions(target="model", kernels=(str(save_kernels(tmp_path, source)),))) as runner:
        found = new_findings(runner, call("sigmoid", self=X), 3)
    (large,) = [candidate for candidate in found if "large positive" in candidate.title]
    assert large.trial.result.worst["got"] == 0


def test_the_search_goes_on_after_a_crash(runner):
    exploration = explore(runner, [call("clone", self=X)], LONG, cases=12)
    (crash,) = exploration.findings
    assert (crash.trial.result.outcome, crash.repeats) == ("crash", True)
    assert 60_000 < crash.variation.args["self"].numel <= 256 * 256
    assert exploration.forms > 3  # the second and third both crash


@pytest.mark.parametrize(
    "seed",
    [
        call("add.Tensor", self=X, other=X),
        call("permute", self=X, dims=[0, 2, 1]),
    ],
    ids=lambda seed: seed.name,
)
def test_a_sound_kernel_shows_only_known_kinds(runner, seed):
    assert new_findings(runner, seed, 30) == []


def test_a_seed_fixes_the_cases():
    def first_cases(seed):
        schedule = Schedule([call("softplus", self=X)], seed, settings=False)
        ids = []
        for _, form in zip(range(16), schedule.forms(), strict=False):
            if not form.case.mutations:
                schedule.working.append(form.case.base)
            if variation := form.case.variation:
                *_, drawn = schedule.values_for(form, variation)
                ids += [variation.id, drawn.apply(variation).id]
        return ids

    first = first_cases(0)
    assert first == first_cases(0) != first_cases(1)


@pytest.mark.parametrize(
    ("seed", "expected"),
    [
        (call("where.self", condition=tensor(8, dtype="bool"), self=tensor(4, 8), other=tensor()), True),
        (call("_to_copy", self=X, dtype="float32"), True),
        (call("_softmax", self=X, dim=-1, half_to_float=False), False),
        (call("flip", self=X, dims=[-1]), False),
        (call("rand_like", self=X), False),
    ],
)
def test_elementwise_ops_are_told_by_what_they_do(seed, expected):
    assert is_elementwise(seed) == expected


def test_an_op_has_several_names():
    found = [
        {case.id for case in seeds_for(name)}
        for name in ("softmax", "aten._softmax", "aten._softmax.default")
    ]
    assert found[0] >= found[1] == found[2] != set()
    with pytest.raises(UserError, match="did you mean softplus"):
        seeds_for("softpluss")


def test_the_command_saves_findings_a_plot_and_a_run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    seeds = save_variations(tmp_path / "seeds.json", [call("abs", self=X)])
    words = f"explore abs --target model --cases 20 --budget {LONG} -o found.json --plot ulps.svg --report-dir run"
    assert main([*words.split(), "--variations", str(seeds), "--kernels", PLANTED]) == 1
    message = capsys.readouterr().out
    saved = load_variations([tmp_path / "found.json"])
    assert {case.id: "wrong" for case in saved} == {
        result.id: result.outcome for result in load_run(tmp_path / "run").results
    }
    (limit,) = saved
    assert abs(limit.args["self"].values.params[0]) > 4096
    assert limit.id in message and "predicted" in message
    assert "aten.abs.default in bfloat16: within 1 ulp at 35,332 of 65,024 inputs" in message
    assert json.loads((tmp_path / "found.json").read_text())["seed"] == 0
    assert len(ElementTree.parse(tmp_path / "ulps.svg").findall("{*}g")) >= 1
    assert {path.name for path in tmp_path.iterdir()} == {"seeds.json", "found.json", "ulps.svg", "run"}


def explore_abs(*words):
    return main(["explore", "abs", "--target", "model", "--cases", "3", "--budget", str(LONG), *words])


def test_the_printed_commands_reproduce_the_finding(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    save_variations(tmp_path / "seeds.json", [call("abs", self=X)])
    options = ["--kernels", PLANTED, "--seed", "3", "--repeat", "2", "--strict"]
    assert explore_abs("--variations", "seeds.json", "-o", "my finds.json", *options) == 1
    lines = dict(line.partition(": opvary ")[::2] for line in capsys.readouterr().out.splitlines())
    assert main(shlex.split(lines["To replay"])) == 1
    replayed = {result.id: result.outcome for result in load_run(tmp_path / "reports/latest").results}
    assert replayed == {case.id: "wrong" for case in load_variations([tmp_path / "my finds.json"])}
    assert main(shlex.split(lines["For a script"])) == 0


@pytest.mark.parametrize(
    "words",
    [
        "-o seeds.json",
        "--plot seeds.json",
        "-o capture.json",
        "-o model.py",
        "--plot logo.svg",
        "-o new --plot new",
        "--sample 2",
        "--no-retry",
    ],
)
def test_a_harmful_output_or_an_unused_option_is_refused(words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("seeds.json", "capture.json"):
        save_variations(tmp_path / name, [call("abs", self=X)])
    (tmp_path / "model.py").write_text("import torch\n")
    (tmp_path / "logo.svg").write_text('<svg xmlns="http://www.w3.org/2000/svg"></svg>')
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert explore_abs("--variations", "seeds.json", *words.split()) == 2
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_earlier_findings_outlive_a_search_that_finds_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_variations(tmp_path / "seeds.json", [call("abs", self=X)])
    outputs = ["-o", "found.json", "--report-dir", "run", "--plot", "ulps.svg"]
    assert explore_abs("--variations", "seeds.json", "--kernels", PLANTED, *outputs) == 1
    assert explore_abs("--variations", "seeds.json", *outputs) == 0
    assert explore_abs("--variations", "run", "--report-dir", "run") == 2
    assert load_variations([tmp_path / "found.json"])
    assert load_run(tmp_path / "run").results
