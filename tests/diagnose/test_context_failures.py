"""Reducing, reproducing and exploring failures that need dirty padding, earlier calls or aliased operands."""

from dataclasses import replace

import pytest
from harness import call, needs, save_kernels, save_variations, tensor

from opvary.cli import main
from opvary.data.result import Result
from opvary.data.store import Run, RunWriter
from opvary.data.variation import EarlierCall
from opvary.diagnose.explore.explorer import explore
from opvary.diagnose.explore.isolation import Isolator
from opvary.diagnose.reducer import fails_like, find_prelude, with_shortest_prelude
from opvary.diagnose.search_runner import SearchRunner
from opvary.diagnose.triage.investigation import investigate
from opvary.diagnose.triage.session import ranked_findings
from opvary.inputs.mutator import Mutant, set_prelude
from opvary.inputs.resizing import free_sizes, resize
from opvary.runner.options import RunOptions
from opvary.runner.provenance import describe_run
from opvary.runner.runner import Runner
from opvary.runner.trial import Trial

KERNELS = """
slopes, outputs, state = {}, {}, set()

@kernel("aten.sum.dim_IntList")
def reads_padding(x, dim, keepdim):
    shape = list(x.shape)
    if len(shape) > 1 and dim == [-1] and x.layout == ttnn.TILE_LAYOUT:
        x = ttnn.reshape(x, ttnn.Shape([*shape[:-1], -(-shape[-1] // 32) * 32]), x.padded_shape)
    return ttnn.sum(x, dim, keepdim)

@kernel("aten.leaky_relu.default")
def keeps_a_stale_scalar(x, slope):
    return ttnn.leaky_relu(x, slopes.setdefault((tuple(x.shape), x.dtype), slope))

@kernel("aten.mul.Tensor")
def mishandles_one_tensor_twice(x, y):
    return ttnn.add(x, y) if x is y else ttnn.multiply(x, y)

@kernel("aten.neg.default")
def reuses_its_output(x):
    key = (tuple(x.shape), x.dtype, x.layout)
    outputs[key] = ttnn.neg(x, output_tensor=outputs[key]) if key in outputs else ttnn.neg(x)
    return outputs[key]

@kernel("aten.sin.default")
def leaves_state(x):
    state.add("sin")
    return ttnn.sin(x)

@kernel("aten.cos.default")
def reads_state(x):
    return ttnn.sin(x) if state else ttnn.cos(x)

@kernel("aten.elu.default")
def is_refused_for_one_alpha(x, alpha, scale, input_scale):
    return ttnn.matmul(x, ttnn.reshape(x, [1, -1])) if alpha == 3 else ttnn.elu(x, alpha=alpha)
"""
X = tensor(40, 72)
HAZARDS = {
    "dirty_padding": call("sum.dim_IntList", self=X, dim=[-1]),
    "earlier_call": call("leaky_relu", self=X, negative_slope=0.25),
    "same_tensor": call("mul.Tensor", self=X, other=X),
    "result_overwritten": call("neg", self=X),
}


@pytest.fixture(scope="module")
def runner(tmp_path_factory):
    kernels = save_kernels(tmp_path_factory.mktemp("context"), KERNELS)
    with Runner(RunOptions(target="model", kernels=(str(kernels),))) as runner:
        yield runner


@pytest.fixture(scope="module")
def run(runner, tmp_path_factory):
    cases = [*HAZARDS.values(), call("sin", self=X), call("relu", self=X), call("cos", self=X)]
    with RunWriter(tmp_path_factory.mktemp("run"), describe_run(runner.options)) as writer:
        results = [runner.run(case).result for case in cases]
        for result in results:
            writer.append(result)
    return Run(describe_run(runner.options), results, writer.folder)


def triaged(run, runner, name):
    (finding,) = [found for found in ranked_findings(run) if found.group.results[0].variation().name == name]
    investigate(finding, run.results, runner, attempts=8)
    return finding


@pytest.mark.parametrize("trigger", HAZARDS)
def test_triage_spells_out_what_a_context_probe_found(run, runner, trigger):
    finding = triaged(run, runner, HAZARDS[trigger].name)
    assert finding.smallest.args["self"].numel <= 32 and len(finding.smallest.prelude) <= 1
    result = SearchRunner(runner).attempt(finding.smallest, fresh=True).result
    assert result.signature_parts.context == (trigger,) and not result.is_hazard
    assert finding.facts["Boundary"].startswith("right ")


def test_triage_finds_the_one_case_of_another_op_that_a_failure_needs(run, runner):
    assert [earlier.op for earlier in triaged(run, runner, "cos").smallest.prelude] == ["aten.sin.default"]


@pytest.mark.parametrize(
    ("name", "line"),
    [
        ("mul", "ttnn.add(tt_self, tt_self)"),
        ("neg", "output_tensor="),
        ("cos", "# The call that fails."),
    ],
)
def test_a_script_has_the_context_and_fails(run, tmp_path, capsys, name, line):
    script = tmp_path / "fault.py"
    assert main(["repro", str(run.path), f"{name}-", "-o", str(script)]) == 0, capsys.readouterr().out
    assert line in script.read_text()


def test_a_script_for_a_variation_file_has_the_context_that_a_probe_finds(runner, tmp_path):
    path = save_variations(tmp_path / "sum.json", [HAZARDS["dirty_padding"]])
    options = ["--target", "model", "--kernels", *runner.options.kernels]
    assert main(["repro", str(path), "sum", "-o", str(tmp_path / "fault.py"), *options]) == 0
    assert "pad_value=16384.0" in (tmp_path / "fault.py").read_text()


def failing_after(*needed):
    """Return an `attempt` under which a case is wrong if its prelude has these slopes, in this order."""

    def attempt(case):
        slopes = iter(earlier.args.get("negative_slope") for earlier in case.earlier_calls())
        return Trial(
            Result.of(case, "model", "wrong" if all(slope in slopes for slope in needed) else "pass")
        )

    return attempt


@pytest.mark.parametrize("needed", [(), (1,), (16,), (3, 12), (7, 8, 9)])
def test_only_the_needed_calls_of_a_captured_prelude_are_kept(needed):
    prelude = tuple(EarlierCall({"negative_slope": slope}, observed=True) for slope in range(1, 17))
    attempt = failing_after(*needed)
    trial = attempt(replace(HAZARDS["earlier_call"], prelude=prelude))
    shortest = with_shortest_prelude(trial, attempt, fails_like(trial)).result.variation()
    assert tuple(earlier.args["negative_slope"] for earlier in shortest.prelude) == needed


def test_a_prelude_is_found_far_back_in_a_long_history():
    history = [call("leaky_relu", self=X, negative_slope=slope) for slope in range(1, 41)]
    found = find_prelude(HAZARDS["earlier_call"], history, failing_after(2, 5), lambda t: t.result.fails())
    assert found.result.variation().earlier_calls() == [history[1], history[4]]


def test_an_earlier_call_keeps_its_broadcast_when_the_sizes_change():
    whole, earlier = tensor(8, 8, 32, 32), {"before": {"other": tensor(8, 1, 32, 32)}}
    case = call("add.Tensor", self=whole, other=tensor(1, 8, 32, 32), extra=earlier)
    smaller = resize(case, {size: 2 for size in free_sizes(case) if size.of(case) == 8})
    assert smaller.args["other"].shape == (1, 2, 32, 32)
    assert smaller.prelude[0].args["other"].shape == (2, 1, 32, 32)


def titles(runner, seed, cases):
    runner.device.renew()
    return [
        found.title for found in explore(runner, [seed], 3600, cases=cases).findings if not found.is_known
    ]


def test_explore_tries_the_padding_of_the_given_shape_at_once(runner):
    seed = call("sum.dim_IntList", self=tensor(40, 40), dim=[-1])
    assert titles(runner, seed, 3) == ["wrong values when the tile padding is dirty"]


def test_explore_passes_one_tensor_for_two_operands(runner):
    assert "wrong values when two operands are one tensor" in titles(runner, HAZARDS["same_tensor"], 12)


def test_explore_does_not_blame_a_call_for_the_refusal_of_its_earlier_call(runner):
    assert runner.attempt(call("elu", self=X, alpha=3)).result.outcome == "rejected"
    case = Mutant(call("elu", self=X)).plus(set_prelude(EarlierCall({"alpha": 3})))
    assert Isolator(SearchRunner(runner), ()).observe(case)[1] == []


@needs("sim")
def test_a_lossless_cast_between_block_floats_is_right():
    source = tensor(32, 32, dtype="bfloat4_b")
    cast = call("ttnn.typecast", input_tensor=source, dtype="bfloat8_b", extra={"op": "ttnn.typecast"})
    with Runner(RunOptions(target="sim")) as runner:
        assert runner.attempt(cast).result.outcome == "pass"
