"""Each probe shows a fault that the typical values hide, and leaves given values alone."""

import pytest
import torch
from harness import call, tensor
from torch.nn.functional import scaled_dot_product_attention as attention

from opvary.arithmetic.rounding import to_bfloat8_b
from opvary.data.variation import Variation
from opvary.ops import canonical
from opvary.runner.options import RunOptions
from opvary.runner.preparation import prepare, with_each_probe
from opvary.runner.protocol import KernelInfo
from opvary.runner.trial import PendingTrial
from opvary.verdict import judge_outputs

OPTIONS = RunOptions(target="model")
X, WIDE = tensor(40, 96), tensor(40, 96, dtype="float32")
HEADS = tensor(1, 2, 32, 64)
PRODUCT = call("mm", self=tensor(40, 1024), mat2=tensor(1024, 64))


def narrowed(x):
    return to_bfloat8_b(x.float()).double()


def row_norm(x, eps=1e-5):
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt()


def one_pass_variance(x):
    return x.float().square().mean(1) - x.float().mean(1).square()


def add_in_bfloat16(total, index, source):
    total = total.bfloat16()
    for place, row in zip(index, source.bfloat16(), strict=True):
        total[place] += row
    return total


FAULTS = [
    ("edges", call("hardtanh", self=X, min_val=0.0, max_val=6.0), lambda x: x.relu()),
    ("edges", call("ge.Tensor", self=WIDE, other=WIDE), lambda x, y: x > y),
    ("limits", call("hardshrink", self=WIDE, lambd=0.3), lambda x: x * (x.float().abs() >= 0.3)),
    (
        "impossible",
        call("logaddexp", self=X, other=X),
        lambda x, y: x.maximum(y) + (-(x - y).abs()).exp().log1p(),
    ),
    (
        "tiny",
        call("layer_norm", input=X, normalized_shape=[96]),
        lambda x: (x - x.mean(-1, keepdim=True)) / (x.std(-1, correction=0, keepdim=True) + 1e-5),
    ),
    (
        "one-true",
        call(
            "masked_fill.Scalar",
            self=tensor(40, 96, values={"uniform": [1, 2]}),
            mask=tensor(40, 96, dtype="bool"),
            value=0,
        ),
        lambda x, mask: x.masked_fill(mask, 0) if mask.sum() != 1 else x,
    ),
    (
        "far-apart",
        call("lt.Tensor", self=tensor(40, 96, dtype="int32"), other=tensor(40, 96, dtype="int32")),
        lambda x, y: x - y < 0,
    ),
    ("low", call("_safe_softmax", self=X, dim=-1), lambda x: x.softmax(-1) * (x.amax(-1, True) > -1e4)),
    ("divisor", call("div.Tensor", self=tensor(4, 8), other=tensor(4, 8)), lambda x, y: x / (y + 1e-8)),
    ("zeros", call("xlogy.Tensor", self=X, other=X), lambda x, y: x * y.log()),
    ("range-mat2", PRODUCT, lambda x, y: x @ narrowed(y)),
    ("range-self", PRODUCT, lambda x, y: x.clamp(-100, 100) @ y),
    ("exact", PRODUCT, lambda x, y: x @ y - torch.eye(40, 64) * x[:, -1:] * y[-1]),
    ("bits", call("mean.dim", self=WIDE, dim=[1]), lambda x: x.bfloat16().double().mean(1)),
    ("range", call("mean.dim", self=tensor(4096, 64), dim=[0]), lambda x: narrowed(x).mean(0)),
    ("large", call("mean.dim", self=X, dim=[1]), lambda x: x.clamp(-500, 500).mean(1)),
    ("small", call("mean.dim", self=X, dim=[1]), lambda x: (x * (x.abs() > 1e-4)).mean(1)),
    ("peak", call("amax", self=tensor(1, 4000), dim=[1]), lambda x: x[:, :-1].amax(1)),
    ("low", call("amax", self=X, dim=[1]), lambda x: x.amax(1).clamp_min(-1e4)),
    (
        "peaks",
        call("linalg_vector_norm", self=tensor(1, 4000), ord="inf", dim=[1]),
        lambda x: x[:, :-1].abs().amax(1),
    ),
    ("tiny", call("rms_norm", input=X, normalized_shape=[96], eps=1e-5), lambda x: row_norm(x, 1e-3)),
    (
        "logits",
        call("_softmax", self=X, dim=1, half_to_float=False),
        lambda x: x.float().exp() / x.float().exp().sum(1, keepdim=True),
    ),
    (
        "towering",
        call("_softmax", self=X, dim=1, half_to_float=False),
        lambda x: (e := (x - x[:, :-1].amax(1, keepdim=True)).float().exp()) / e.sum(1, keepdim=True),
    ),
    (
        "discarded",
        call("masked_fill.Scalar", self=X, mask=tensor(40, 96, dtype="bool"), value=0.0),
        lambda x, mask: x * ~mask,
    ),
    (
        "range-self",
        call("addmm", self=tensor(64), mat1=tensor(40, 256), mat2=tensor(256, 64)),
        lambda bias, x, y: narrowed(bias) + x @ y,
    ),
    (
        "range",
        call("scaled_dot_product_attention", query=HEADS, key=HEADS, value=HEADS),
        lambda q, k, v: attention(q, narrowed(k), v),
    ),
    (
        "negative",
        call("index.Tensor", self=X, indices=[tensor(9, dtype="int64")]),
        lambda x, index: x[index.relu()],
    ),
    (
        "negative",
        call("index.Tensor", self=X, indices=[tensor(9, dtype="int64", values={"uniform": [0, 40]})]),
        lambda x, index: x[index.relu()],
    ),
    ("minute", call("expm1", self=X), lambda x: x.float().exp() - 1),
    (
        "indices",
        call("cross_entropy_loss", self=tensor(512, 10), target=tensor(512, dtype="int64")),
        lambda x, target: torch.nn.functional.cross_entropy(x, target, reduction="sum") / 512,
    ),
    ("edges", call("pow.Tensor_Scalar", self=X, exponent=2), lambda x: x.square().clamp_max(65504)),
    ("sizes", call("t", self=X), lambda x: x.t().clamp(-1000, 1000)),
    (
        "peak",
        call("max_pool2d", self=tensor(1, 8, 28, 28), kernel_size=[28, 28]),
        lambda x: x.flatten(2)[..., :-1].amax(-1).reshape(1, 8, 1, 1),
    ),
    (
        "damped",
        call("tanh_backward", grad_output=X, output=X),
        lambda grad, y: grad * (grad.abs() > 1e-4) * (1 - y * y),
    ),
    (
        "amplified",
        call("scaled_dot_product_attention", query=HEADS, key=HEADS, value=HEADS),
        lambda q, k, v: attention(q, k, v.clamp(-500, 500)),
    ),
    (
        "range-value",
        call("scaled_dot_product_attention", query=HEADS, key=HEADS, value=HEADS),
        lambda q, k, v: attention(q, k, narrowed(v)),
    ),
    (
        "towering",
        call("scaled_dot_product_attention", query=HEADS, key=HEADS, value=HEADS, attn_mask=tensor(1, 32)),
        lambda q, k, v, mask: attention(q, k, v, mask.clamp_min(-30)),
    ),
    (
        "bits-weight",
        call("rms_norm", input=WIDE, normalized_shape=[96], weight=tensor(96, dtype="float32"), eps=1e-5),
        lambda x, weight: row_norm(x) * weight.bfloat16(),
    ),
    ("bits-self", call("sum", self=WIDE), lambda x: x.bfloat16().double().sum()),
    ("range", call("mean", self=X), lambda x: narrowed(x).mean()),
    ("first", call("argmax", self=tensor(2, 96, dtype="float32"), dim=1), lambda x: 95 - x.flip(1).argmax(1)),
    ("halfway", call("_to_copy", self=WIDE, dtype="bfloat16"), lambda x: x * (1 + 2**-22)),
    ("far-mean", call("var.correction", self=WIDE, dim=[1], correction=0), one_pass_variance),
    (
        "blank",
        call("linalg_vector_norm", self=X, dim=[1]),
        lambda x: x.square().sum(1) * x.square().sum(1).rsqrt(),
    ),
    (
        "repeated",
        call(
            "index_add", self=tensor(256, 8), dim=0, index=tensor(512, dtype="int64"), source=tensor(512, 8)
        ),
        add_in_bfloat16,
    ),
    ("all-true", call("sum", self=tensor(400, dtype="bool")), lambda x: x.sum() % 256),
    ("truthy", call("any.dim", self=X, dim=1), lambda x: x.amax(1) > 0),
    ("huge", call("t", self=X), lambda x: x.t().clamp(-65504, 65504)),
    (
        "masked-inf",
        call("_softmax", self=X, dim=1, half_to_float=False),
        lambda x: x.softmax(1) + 0 * x[:, :32].amax(1, keepdim=True),
    ),
    (
        "ignored",
        call("addmm", self=tensor(8), mat1=tensor(4, 8), mat2=tensor(8, 8), beta=0),
        lambda bias, x, y: 0 * bias + x @ y,
    ),
]


def failing_probes(variation, kernel):
    """Return the names of the probes on which `kernel`, a function of the call's tensors, is wrong."""
    found = []
    for form in with_each_probe(prepare(variation, OPTIONS)):
        pending = PendingTrial.of(form, KernelInfo(False, False, ""), OPTIONS)
        tensors = [
            operand.double() if operand.is_floating_point() else operand for operand in form.call.tensors()
        ]
        got = kernel(*tensors).to(pending.call.reference.dtypes[0])
        if pending.is_in_range and judge_outputs(pending.call.reference, [got]).outcome == "wrong":
            found.append(form.probe.name if form.probe else "typical")
    return found


@pytest.mark.parametrize(("probe", "variation", "kernel"), FAULTS, ids=[fault[0] for fault in FAULTS])
def test_a_probe_shows_what_typical_values_hide(probe, variation, kernel):
    found = failing_probes(variation, kernel)
    assert probe in found
    assert "typical" not in found


@pytest.mark.parametrize(("probe", "variation", "kernel"), FAULTS, ids=[fault[0] for fault in FAULTS])
def test_torchs_own_answer_is_right_on_every_probe(probe, variation, kernel):
    for form in with_each_probe(prepare(variation, OPTIONS)):
        reference = PendingTrial.of(form, KernelInfo(False, False, ""), OPTIONS).call.reference
        assert judge_outputs(reference, form.call.outputs()).outcome == "pass", form.probe


def test_float32_arithmetic_may_not_lose_a_thousandth():
    average = call("lerp.Scalar", self=WIDE, end=WIDE, weight=0.001)
    assert failing_probes(average, lambda start, end: start + 0.001 * end)
    assert not failing_probes(average, lambda start, end: 0.999 * start.float() + 0.001 * end.float())


@pytest.mark.parametrize("values", [{"data": [1.5] * 8}, {"fill": 2}])
def test_chosen_values_run_only_as_written(values):
    variation = call("add.Tensor", self=tensor(8, values=values), other=tensor(8))
    assert [form.probe for form in with_each_probe(prepare(variation, OPTIONS))] == [None]


@pytest.mark.parametrize("op", ["add.Tensor", "div.Tensor", "xlogy.Tensor", "mse_loss"])
def test_a_range_holds_on_every_probe_while_the_other_operand_varies(op):
    name = "target" if op == "mse_loss" else "other"
    variation = call(op, self=X, **{name: tensor(40, 96, values={"uniform": [1, 2]})})
    first, *further = (form.call.args for form in with_each_probe(prepare(variation, OPTIONS)))
    assert all(torch.equal(args[name], first[name]) for args in further)
    assert any(not torch.equal(args["self"], first["self"]) for args in further)


def test_a_cast_that_truncates_is_wrong():
    def truncated(x):
        return (x.float().view(torch.int32) & -(2**16)).view(torch.float32)

    assert "typical" in failing_probes(call("_to_copy", self=WIDE, dtype="bfloat16"), truncated)


def test_an_integer_must_become_the_nearest_float32():
    def truncated(x):
        return torch.where(x.float().long().abs() > x.abs(), x.float().nextafter(torch.zeros(())), x.float())

    cast = call("_to_copy", self=tensor(8, 64, dtype="int32"), dtype="float32")
    assert failing_probes(cast, truncated)
    assert not failing_probes(cast, lambda x: x.float())


def test_a_ttnn_predicate_is_probed_as_a_mask():
    args = {"predicate": X, "true_value": X, "false_value": X}
    variation = canonical(Variation.from_json({"op": "ttnn.where", "args": args}))
    form = next(with_each_probe(prepare(variation, OPTIONS), "all-true"))
    assert form.call.args["predicate"].all()


def test_any_tie_may_win_where_torch_documents_no_rule():
    variation = call("argsort", self=X, dim=1)
    assert not failing_probes(variation, lambda x: 95 - x.flip(1).argsort(dim=1, stable=True))


@pytest.mark.parametrize("first", ["running_mean", "weight"])
def test_a_tensor_that_is_also_the_variance_is_never_negative(first):
    args = {name: tensor(8) for name in ("weight", "bias", "running_mean")}
    args |= {"running_var": tensor(8, same_as=first), "training": False, "momentum": 0.1, "eps": 1e-5}
    variation = call("native_batch_norm", input=tensor(2, 8, 4, 4), **args)
    for form in with_each_probe(prepare(variation, OPTIONS)):
        assert torch.equal(form.call.args[first], form.call.args["running_var"])
        assert form.call.args["running_var"].min() > 0


def test_conv3d_is_not_probed_for_bits_that_its_default_settings_drop():
    sizes = {"stride": [1] * 3, "padding": [0] * 3, "dilation": [1] * 3, "output_padding": [0] * 3}
    operands = {
        "input": tensor(1, 4, 3, 3, 3, dtype="float32"),
        "weight": tensor(4, 4, 2, 2, 2, dtype="float32"),
    }
    prepared = prepare(
        call("convolution", **operands, bias=None, transposed=False, groups=1, **sizes), OPTIONS
    )
    assert not next(with_each_probe(prepared, "bits-weight")).probe_applies_under(prepared.defaults)
