"""Real ttnn, on its mock device and its simulator."""

import os
from dataclasses import replace

import pytest
from harness import ROOT, SSD, call, convolution, needs, save_kernels, tensor

from opvary.data.variation import Settings
from opvary.inputs.variation_file import load_variations
from opvary.ops import functional_form
from opvary.ops.cost import cost
from opvary.runner.options import RunOptions
from opvary.runner.runner import Runner
from opvary.targets.choice import unavailable_reason

FIELD_CASES = ROOT / "tests" / "field"


@pytest.fixture(scope="module")
def sim():
    with Runner(RunOptions(target="sim", no_retry=True)) as runner:
        yield runner


@pytest.mark.skipif("OPVARY_REQUIRE_DRY" not in os.environ, reason="only CI insists on the mock device")
def test_the_mock_device_is_there():
    assert unavailable_reason("dry") is None


@needs("dry")
def test_ttnn_accepts_every_complete_ssd_row():
    with Runner(RunOptions(target="dry", no_retry=True)) as runner:
        results = [
            runner.run(variation).result for variation in load_variations([SSD]) if not variation.incomplete
        ]
    assert [(result.id, result.message) for result in results if result.outcome != "accepted"] == []
    assert len(results) == 215
    assert all(
        result.device_ops and "ttnn.conv2d" in result.ttnn_calls
        for result in results
        if "convolution" in result.op
    )


@needs("dry")
def test_ttnn_accepts_a_case_of_every_kernel():
    variations = load_variations(sorted((ROOT / "variations").rglob("*.json")))
    variations = sorted((case for case in variations if not case.incomplete), key=cost, reverse=True)
    with Runner(RunOptions(target="dry", no_retry=True)) as runner:
        ops = runner.device.kernels
        cheapest = {case.op if case.op in ops else functional_form(case.op): case for case in variations}
        assert [op for op in ops if op not in cheapest] == []
        results = [runner.run(cheapest[op]).result for op in ops]
    assert [
        (result.id, result.outcome, result.message) for result in results if result.outcome != "accepted"
    ] == []


@needs("dry")
def test_ttnn_accepts_a_volume_whose_channels_fill_no_tile():
    geometry = {"stride": [1], "padding": [0], "dilation": [1], "output_padding": [0], "groups": 1}
    volume = call(
        "convolution",
        input=tensor(1, 32, 3, 8, 8),
        weight=tensor(45, 32, 1, 3, 3),
        transposed=False,
        **geometry,
    )
    with Runner(RunOptions(target="dry", no_retry=True)) as runner:
        result = runner.run(volume).result
    assert (result.outcome, result.message) == ("accepted", "")


@needs("sim")
def test_an_empty_tensor_has_no_padding_to_poison(sim):
    result = sim.run(call("cat", tensors=[tensor(0, padding=16384), tensor(1, 1)])).result
    assert (result.outcome, result.message) == ("pass", "")


@needs("sim")
def test_padding_is_applied_with_a_custom_tile_and_a_padded_shape(tmp_path):
    source = """
    @kernel("aten.relu.default")
    def relu(x):
        padded = x.cpu().to_torch_with_padded_shape()
        raise ValueError(f"{list(padded.shape)} has {(padded != 7).sum()} other values")
    """
    options = RunOptions(target="sim", kernels=(str(save_kernels(tmp_path, source)),), no_retry=True)
    with Runner(options) as runner:
        for field, shape in (("tile", [16, 32]), ("padded_shape", [64, 32])):
            operand = tensor(3, 5, padding=7, layout="tile", **{field: shape})
            assert f"{shape} has 15 other values" in runner.run(call("relu", self=operand)).result.message


@needs("sim")
@pytest.mark.parametrize("shape", [(3, 5), (5,)])
def test_padding_does_not_change_a_block_floats_own_values(sim, shape):
    operand = tensor(*shape, dtype="bfloat8_b", padding=16384)
    assert sim.run(call("relu", self=operand)).result.outcome == "pass"


@needs("dry")
def test_dry_checks_refusals_shapes_and_memory(tmp_path):
    source = """
    @kernel("aten.relu.default")
    def relu(x):
        return ttnn.matmul(x, x) if x.shape[0] == 2 else ttnn.transpose(x, 0, 1)
    """
    outer = call("add.Tensor", self=tensor(200_000, 1), other=tensor(1, 200_000))
    options = RunOptions(
        target="dry", kernels=(str(save_kernels(tmp_path, source)),), no_retry=True, max_elements=2**40
    )
    with Runner(options) as runner:
        refused, transposed, huge = (
            runner.run(variation).result
            for variation in (call("relu", self=tensor(2, 5)), call("relu", self=tensor(3, 5)), outer)
        )
    assert (refused.outcome, transposed.outcome, huge.outcome) == ("rejected", "wrong", "out_of_memory")
    assert "TT_FATAL" in refused.message
    assert "backtrace" not in refused.message


@needs("sim")
@pytest.mark.parametrize(("name", "outcome"), [("faulty", "wrong"), ("sound", "pass")])
def test_field_cases(sim, name, outcome):
    results = [sim.run(variation).result for variation in load_variations([FIELD_CASES / f"{name}.json"])]
    assert [result.outcome for result in results] == [outcome] * 4, [result.message for result in results]


@needs("sim")
def test_a_cache_that_is_overwritten_after_the_last_token_is_wrong(sim):
    faults = load_variations([ROOT / "docs" / "results" / "faults" / "native.json"])
    (variation,) = [fault for fault in faults if fault.op == "ttnn.fill_cache"]
    result = sim.run(variation).result
    assert (result.outcome, "1216 of 6144 elements" in result.message) == ("wrong", True)


@pytest.mark.parametrize("name", ["faulty", "sound"])
def test_the_model_has_none_of_the_fields_faults(name):
    with Runner(RunOptions(target="model", no_retry=True)) as runner:
        results = [
            runner.run(variation).result for variation in load_variations([FIELD_CASES / f"{name}.json"])
        ]
    assert [result.outcome for result in results] == ["pass"] * 4, [result.message for result in results]


@needs("sim")
def test_a_long_convolution_is_imprecise_until_it_accumulates_in_the_packer(sim):
    plain = convolution(512, 10, 24)
    result = sim.run(plain).result
    assert (result.outcome, result.mend) == ("imprecise", "--packer-accumulate")
    assert result.gain == pytest.approx(result.predicted_gain, abs=0.01)
    assert sim.run(replace(plain, settings=Settings(packer_l1_accumulate=True))).result.outcome == "pass"
