"""The kernel makes the call that the variation names, and the result says where it does not."""

import pytest
from harness import ROOT, call, needs, save_kernels, tensor

from opvary.data.failures import summarize_result
from opvary.inputs.variation_file import read_variation_file
from opvary.runner.options import RunOptions
from opvary.runner.runner import Runner

PLANTED = """
from opvary import helper

@kernel("aten.abs.default")
def refused(x):
    if x.shape[0] == 1:
        with helper():
            ttnn.bitwise_not(x)
    return ttnn.bitwise_not(x)

@kernel("aten.cos.default")
def cannot_arrange(x):
    return ttnn.cos(ttnn.reshape(x, [7, 11]))

@kernel("aten.sin.default")
def writes_the_wrong_thing(x, *, output_tensor):
    ttnn.cos(x, output_tensor=output_tensor)
    return ttnn.sin(x)

@kernel("aten.tan.default")
def wants_l1(x, *, output_tensor):
    assert output_tensor.memory_config() == ttnn.L1_MEMORY_CONFIG
    return ttnn.tan(x, output_tensor=output_tensor)

@kernel("aten.sinh.default")
def ignores_settings(x, *, compute_config):
    return ttnn.sinh(x)
"""
X, WIDE, BLOCKS = (tensor(32, 64, dtype=dtype) for dtype in ("bfloat16", "float32", "bfloat8_b"))
MASK = tensor(32, 64, dtype="bool")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = save_kernels(tmp_path_factory.mktemp("kernels"), PLANTED)
    with Runner(RunOptions(target="model", no_retry=True, kernels=(str(folder),))) as runner:
        yield lambda variation: runner.run(variation).result


@pytest.mark.parametrize(
    "variation",
    [
        call("relu_", self=X),
        call("add_.Tensor", self=X, other=X, alpha=2),
        call("add_.Tensor", self=X, other=WIDE),
        call("addcdiv.out", self=X, tensor1=X, tensor2=X, out=X),
        call("mm.out", self=X, mat2=tensor(64, 64), out=X),
        call("cumsum_", self=X, dim=1),
        call("zero_", self=X),
        call("full.out", size=[32, 64], fill_value=3, out=X),
        call("masked_fill_.Scalar", self=X, mask=MASK, value=2),
        call("gather.out", self=X, dim=1, index=tensor(32, 64, dtype="int64"), out=X),
        call("gelu_backward.grad_input", grad_output=X, self=X, grad_input=X),
        call("_log_softmax.out", self=X, dim=1, half_to_float=False, out=X),
        call(
            "_softmax_backward_data.out", grad_output=X, output=X, dim=1, input_dtype="bfloat16", grad_input=X
        ),
    ],
    ids=str,
)
def test_ttnn_writes_the_tensor_that_the_variant_names(run, variation):
    result = run(variation)
    assert (result.outcome, result.message, result.emulated) == ("pass", "", False)


@pytest.mark.parametrize(
    "variation",
    [
        call("tril_", self=X),
        call("sum.IntList_out", self=X, dim=[1], out=tensor(32)),
        call("add.out", self=X, other=X, out=tensor(0)),
        call("relu_", self=tensor(32, 64, layout="row_major")),
    ],
    ids=str,
)
def test_any_other_variant_is_marked_as_emulated(run, variation):
    result = run(variation)
    assert (result.outcome, result.message, result.emulated) == ("pass", "", True)


def test_the_written_tensor_is_judged_and_not_the_returned_one(run):
    assert run(call("sin.out", self=X, out=X)).outcome == "wrong"


def test_an_out_tensor_lies_in_its_own_memory(run):
    small = tensor(32, 64, values={"uniform": [-1, 1]})
    assert run(call("tan.out", self=small, out=tensor(32, 64, memory="l1"))).outcome == "pass"
    assert run(call("tan.out", self=small, out=X)).outcome == "error"


@pytest.mark.parametrize(
    ("variation", "is_cast"),
    [
        (call("add.Tensor", self=X, other=WIDE), False),
        (call("sub.Tensor", self=WIDE, other=X, alpha=2), False),
        (call("mul.Tensor", self=BLOCKS, other=X), False),
        (call("div.Tensor", self=X, other=WIDE), False),
        (call("lerp.Scalar", self=BLOCKS, end=X, weight=0.25), False),
        (call("maximum", self=X, other=WIDE), True),  # ttnn refuses these two dtypes
    ],
    ids=str,
)
def test_floats_of_mixed_dtypes_reach_ttnn_where_it_takes_them(run, variation, is_cast):
    result = run(variation)
    assert (result.outcome, result.message, "ttnn.typecast" in result.ttnn_calls) == ("pass", "", is_cast)


def test_a_refusal_names_the_call_and_says_if_that_was_a_helper(run):
    in_helper, own = (run(call("abs", self=tensor(rows, 4))) for rows in (1, 2))
    in_reshape = run(call("cos", self=X))
    assert [
        (result.outcome, result.reasons[-1].kind, result.reasons[-1].figures["call"])
        for result in (in_helper, own, in_reshape)
    ] == [
        ("rejected", "refused_helper", "ttnn.bitwise_not"),
        ("rejected", "refused_call", "ttnn.bitwise_not"),
        ("rejected", "refused_helper", "ttnn.reshape"),
    ]
    assert "a helper of the kernel" in summarize_result(in_helper)
    assert in_helper.signature == own.signature


def test_a_kernel_that_takes_the_settings_and_drops_them_has_not_applied_them(run):
    settings = {"settings": {"fidelity": "HiFi4"}}
    assert run(call("sinh", self=X, extra=settings)).settings_applied is False
    assert run(call("mm", self=X, mat2=tensor(64, 64), extra=settings)).settings_applied is True


@needs("sim")
def test_the_field_cases_reach_ttnns_faults():
    hanging, unwritten = read_variation_file(ROOT / "tests" / "field" / "lowering.json").variations
    with Runner(RunOptions(target="sim", no_retry=True)) as runner:
        assert runner.run(unwritten).result.outcome == "wrong"
        assert runner.attempt(hanging, timeout=60).result.outcome == "hang"
