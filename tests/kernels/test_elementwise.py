"""Elementwise kernels on the `model` target: promotion, variants, decomposition, and random ops."""

import pytest
import torch
from harness import call, save_kernels, tensor

from opvary.inputs.build import build
from opvary.runner.options import RunOptions
from opvary.runner.runner import Runner
from opvary.verdict import judge_outputs, reference_of

PLANTED = """
from opvary import decomposed

decomposed("aten.heaviside.default", "aten.softshrink.default", "aten.special_bessel_j0.default")

@kernel("aten.rand_like.default")
def half_range(x, *options, device):
    return ttnn.rand(list(x.shape), device, high=0.5, seed=1)

@kernel("aten.randn_like.default")
def one_tile_again_and_again(x, *options, device):
    return ttnn.repeat(ttnn.randn([32, 32], device, seed=1), [size // 32 for size in x.shape])

@kernel("aten.native_dropout.default")
def unscaled(x, p, train):
    mask = ttnn.experimental.dropout(ttnn.ones_like(x), p, 1.0, 1)
    return ttnn.multiply(x, mask), mask
"""
X, MASK, INTEGERS = tensor(5, 33), tensor(5, 33, dtype="bool"), tensor(5, 33, dtype="int64")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = save_kernels(tmp_path_factory.mktemp("kernels"), PLANTED)
    with Runner(RunOptions(target="model", no_retry=True, kernels=(str(folder),))) as runner:
        yield lambda variation: runner.run(variation).result


@pytest.mark.parametrize(
    "variation",
    [
        call("add.Tensor", self=INTEGERS, other=0.5),
        call("add.Tensor", self=MASK, other=MASK),
        call("sub.Tensor", self=INTEGERS, other=INTEGERS, alpha=3),
        call("mul.Tensor", self=tensor(5, 33, dtype="int8"), other=tensor(33, dtype="int8")),
        call("neg", self=tensor(5, 33, dtype="uint8")),
        call("rsub.Scalar", self=X, other=1, alpha=2),
        call("mul.Tensor", self=X, other=tensor(dtype="float32")),
        call("mul.Tensor", self=tensor(2, 1, 2, 1, 2, 1, 5), other=tensor(3, 1, 3, 1, 4, 1)),
        call("div.Tensor", self=INTEGERS, other=INTEGERS),
        call("div.Tensor_mode", self=-7, other=2, rounding_mode="floor"),
        call("pow.Tensor_Scalar", self=INTEGERS, exponent=5),
        call("eq.Scalar", self=tensor(4, values={"fill": 0.1}), other=0.1),
        call("gt.Scalar", self=INTEGERS, other=-0.5),
        call("logical_and", self=tensor(5, 33, values={"fill": 0.25}), other=INTEGERS),
        call("where.self", condition=MASK, self=INTEGERS, other=tensor(33, dtype="float32")),
        call("masked_fill.Scalar", self=MASK, mask=MASK, value=2),
        call("clamp", self=INTEGERS, min=0.5),
        call("_to_copy", self=X, dtype="bool"),
        call("copy", self=INTEGERS, src=tensor(33)),
        call("arange.start_step", start=0.5, end=-3, step=-0.25),
        call("glu", self=tensor(2, 128, 5), dim=1),
        call("linspace", start=-1, end=1, steps=9),
        call("linspace", start=8.5, end=0, steps=5, dtype="int64"),
        call("glu", self=tensor(3, 10)),
        call("add_.Tensor", self=X, other=tensor(33, dtype="float32")),
        call("add.out", self=X, other=X, alpha=2, out=X),
        call("eq_.Scalar", self=INTEGERS, other=3),
        call("arange.out", end=5, out=tensor(5, dtype="int64")),
        call("normal_", self=tensor(64, 64), mean=3, std=0.5),
        call("bernoulli_.float", self=tensor(64, 64), p=0.3),
    ],
    ids=str,
)
def test_promotion_broadcasting_and_variants(run, variation):
    result = run(variation)
    assert (result.outcome, result.message, result.decomposed) == ("pass", "", False)


@pytest.mark.parametrize(
    "variation",
    [
        call("sigmoid_backward", grad_output=X, output=X),
        call("nan_to_num_", self=tensor(3, values={"data": ["nan", "-inf", 2]})),
        call("heaviside", self=X, values=X),
        call("softshrink", self=X),
    ],
    ids=str,
)
def test_a_decomposed_op_says_so(run, variation):
    result = run(variation)
    assert (result.outcome, result.message, result.decomposed) == ("pass", "", True)
    assert result.ttnn_calls


def test_a_decomposition_names_the_kernel_that_it_lacks(run):
    result = run(call("special_bessel_j0", self=tensor(4, dtype="float32")))
    assert result.outcome == "fallback"
    assert "prims.bessel_j0" in result.message


@pytest.mark.parametrize(
    ("variation", "words"),
    [
        (call("rand_like", self=tensor(64, 64)), "the mean is"),
        (call("randn_like", self=tensor(64, 64)), "values repeat after 32 elements"),
        (call("native_dropout", input=tensor(64, 64), p=0.1, train=True), "not the scaled input"),
    ],
    ids=str,
)
def test_a_faulty_random_kernel_is_wrong(run, variation, words):
    result = run(variation)
    assert result.outcome == "wrong"
    assert words in result.message


def verdict_on(variation, draw):
    built = build(variation)
    return judge_outputs(reference_of(built, built.outputs()), draw(built))


WEIGHTS = tensor(400, 10, dtype="float32")
SPARSE = tensor(4, dtype="float32", values={"data": [0, 1, 2, 0]})
RANDOM = [
    (call("randperm", n=50), lambda built: torch.arange(50), "not random"),
    (call("rand", size=[8]), lambda built: torch.zeros(8), "the same"),
    (call("randint", high=2, size=[4096]), lambda built: torch.randint(2, [1024]).repeat(4), "repeat"),
    (call("randn", size=[9000]), lambda built: torch.randn(9000).round(), "of the values"),
    (call("multinomial", self=SPARSE, num_samples=2), lambda built: torch.tensor([1, 3]), "weight zero"),
    (
        call("multinomial", self=WEIGHTS, num_samples=1),
        lambda built: built.args["self"].argmax(1, True),
        "high weight",
    ),
    (
        call("multinomial", self=WEIGHTS, num_samples=1),
        lambda built: torch.randint(10, [400, 1]),
        "low weight",
    ),
    (call("bernoulli", self=tensor(64, 64)), lambda built: built.run().flip(0), "correlation with self"),
    (call("exponential", self=tensor(64, 64)), lambda built: built.run() * 1.5, "the mean"),
]


@pytest.mark.parametrize(
    ("variation", "faulty", "words"),
    RANDOM,
    ids=[f"{variation.op}: {words}" for variation, _, words in RANDOM],
)
def test_torchs_own_draws_pass_and_faulty_ones_do_not(variation, faulty, words):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(1)
        assert {verdict_on(variation, lambda built: built.outputs()).message for _ in range(20)} == {""}
        verdict = verdict_on(variation, lambda built: [faulty(built)])
    assert verdict.outcome == "wrong"
    assert words in verdict.message


BLOCKS = tensor(32, 128, dtype="bfloat8_b")


@pytest.mark.parametrize(
    "variation",
    [
        call("lt.Tensor", self=tensor(32, 128, dtype="int64"), other=BLOCKS),
        call("as_strided", self=tensor(8, 64, dtype="bfloat8_b", stride=[1, 8]), size=[4, 8], stride=[16, 1]),
        call("as_strided", self=tensor(8, 64, dtype="bfloat8_b", stride=[3, 1]), size=[4, 8], stride=[16, 1]),
        call(
            "_prelu_kernel",
            self=tensor(1, 128, 4, 4, dtype="bfloat8_b"),
            weight=tensor(1, 128, 1, 1, dtype="bfloat8_b"),
        ),
        call(
            "elu_backward",
            grad_output=BLOCKS,
            alpha=1.67,
            scale=1.05,
            input_scale=1,
            is_result=False,
            self_or_result=BLOCKS,
        ),
        call("huber_loss_backward", grad_output=BLOCKS, self=BLOCKS, target=BLOCKS, reduction=0, delta=1.0),
        call("clamp", self=BLOCKS, min=0.8, max=1.2),
        call("native_dropout_backward", grad_output=BLOCKS, mask=tensor(32, 128, dtype="bool"), scale=1.25),
    ],
    ids=str,
)
def test_block_floats_raise_no_false_alarm(run, variation):
    result = run(variation)
    assert (result.outcome, result.message) == ("pass", "")
