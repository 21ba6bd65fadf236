"""The verdict on outputs made here, with no kernel."""

import pytest
import torch
from harness import call, convolution, tensor

from opvary.arithmetic.convolution import Convolution
from opvary.inputs.build import build, build_meta
from opvary.ops.compute import Compute
from opvary.verdict import judge_outputs, reference_of


def verdict_of(variation, spoil=lambda y: y, seed=0):
    reference = reference_of(build(variation, seed), build_meta(variation).outputs())
    outputs = [
        value.to(dtype).clone() for value, dtype in zip(reference.values, reference.dtypes, strict=True)
    ]
    return judge_outputs(reference, [*outputs[:-1], spoil(outputs[-1])], Compute())


def with_tile(y, value):
    y[..., 32:64, 32:64] = value
    return y


SOUND = {
    "add": call("add.Tensor", self=tensor(256, 256), other=tensor(256, 256)),
    "exp": call("exp", self=tensor(256, 256)),
    "gelu": call("gelu", self=tensor(256, 256)),
    "mm": call("mm", self=tensor(256, 512), mat2=tensor(512, 256)),
    "softmax": call("_softmax", self=tensor(256, 256), dim=-1, half_to_float=False),
    "clone": call("clone", self=tensor(256, 256)),
}
FAULTS = {
    "gain": lambda y: y * 1.03,
    "offset": lambda y: y + 0.05 * y.float().std().item(),
    "tile": lambda y: with_tile(y, y[..., 32:64, 32:64] * 1.1),
    "nan": lambda y: y.index_put_((torch.tensor(3), torch.tensor(5)), torch.tensor(torch.nan, dtype=y.dtype)),
    "transposed": lambda y: y.T,
    "zeros": torch.zeros_like,
    "shape": lambda y: y[None],
    "dtype": lambda y: y.int(),
    "missing": lambda y: None,
}


@pytest.mark.parametrize("op", SOUND)
def test_a_rightly_rounded_result_passes(op):
    assert verdict_of(SOUND[op]).outcome == "pass"


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("op", SOUND)
def test_each_fault_is_wrong(op, fault):
    assert verdict_of(SOUND[op], FAULTS[fault]).outcome == "wrong"


def test_metrics_of_a_constant_are_undefined_and_it_is_still_judged():
    constant = call("exp", self=tensor(4, 32, values={"fill": 1}))
    right, wrong = verdict_of(constant), verdict_of(constant, lambda y: y * 1.05)
    assert (right.outcome, right.metrics.pcc, wrong.outcome) == ("pass", None, "wrong")
    zeros = verdict_of(call("zeros", size=[4, 4])).metrics
    assert (zeros.pcc, zeros.gain, zeros.rel_l2) == (None, None, None)


def test_a_sum_that_cancels_is_allowed_the_rounding_of_its_terms():
    cancelling = call("sum", self=tensor(4, values={"data": [100, -100, 50, -49.75]}))
    assert verdict_of(cancelling, lambda y: y + 0.25).outcome == "pass"
    assert verdict_of(cancelling, lambda y: y + 16).outcome == "wrong"


def test_the_rounding_of_one_huge_output_is_no_gain_but_a_gain_of_all_outputs_is():
    growing = call("exp", self=tensor(32, 32, values={"data": [6, *(index / 1024 for index in range(1023))]}))
    reference = reference_of(build(growing), build_meta(growing).outputs())

    def reasons(first, others):
        factors = torch.tensor([first] + [others] * 1023).reshape(32, 32)
        return [reason.kind for reason in judge_outputs(reference, [reference.values[0] * factors]).reasons]

    assert reasons(1.013, 1.004) == []
    assert reasons(1.013, 1.013) == ["gain"]
    assert "gain" in reasons(1.03, 1)


def test_overflow_is_judged_in_the_outputs_dtype():
    overflowing = call("exp", self=tensor(32, values={"fill": 100}))
    assert verdict_of(overflowing).outcome == "pass"
    assert verdict_of(overflowing, lambda y: y.nan_to_num()).outcome == "wrong"


def test_integers_are_exact_beyond_float32():
    large = call("add.Tensor", self=tensor(32, dtype="int32", values={"fill": 2**30}), other=1)
    assert verdict_of(large, lambda y: y - 1).outcome == "wrong"


def test_indices_are_judged_by_what_they_point_at():
    def outcomes(case):
        return [verdict_of(case, lambda y, at=at: torch.full_like(y, at)).outcome for at in range(5)]

    tied = tensor(1, 4, values={"data": [1, 5, 5, 2]})
    assert outcomes(call("topk", self=tied, k=1)) == ["wrong", "pass", "pass", "wrong", "wrong"]
    # For argmax, torch documents that the first wins.
    assert outcomes(call("argmax", self=tied, dim=1)) == ["wrong", "pass", "wrong", "wrong", "wrong"]
    equal = call("topk", self=tensor(4, values={"fill": 1}), k=2)
    assert verdict_of(equal, torch.zeros_like).message.endswith("an index appears twice")


LONG = convolution(1024, 16, 24)


def on_the_matrix_unit(with_bias=True):
    args = build(LONG).args
    bias = args["bias"] if with_bias else None
    image = args["input"].permute(0, 2, 3, 1)
    unit = Convolution.of(image, args["weight"], bias, (1, 1), (1, 1, 1, 1), (1, 1), 1)
    return unit.at(torch.arange(256), torch.arange(24), Compute()).T.reshape(1, 24, 16, 16).bfloat16()


def test_the_hardwares_own_gain_is_imprecise():
    verdict = verdict_of(LONG, lambda _: on_the_matrix_unit())
    assert verdict.outcome == "imprecise"
    assert verdict.metrics.gain == pytest.approx(1.1, abs=0.015)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda y: y * 1.03,
        lambda y: y * 0.97,
        lambda y: y + 3,
        lambda y: torch.cat([y[:, :-1], y[:, :1]], 1),
        lambda _: on_the_matrix_unit(with_bias=False),
    ],
    ids=["more gain", "less gain", "offset", "one channel", "no bias"],
)
def test_a_fault_cannot_hide_in_the_hardwares_error(spoil):
    assert verdict_of(LONG, lambda _: spoil(on_the_matrix_unit())).outcome == "wrong"
