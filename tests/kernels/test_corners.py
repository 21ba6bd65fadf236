"""The bundled kernels on what torch's own samples contain: empty and 0-d tensors, integers and booleans."""

import pytest
from harness import call, needs, tensor

from opvary.runner.options import RunOptions
from opvary.runner.runner import Runner

X, SCALAR, EMPTY = tensor(3, 5), tensor(), tensor(5, 0, 0)
BYTES, INTEGERS = tensor(3, 5, dtype="uint8"), tensor(3, 5, dtype="int64")
TRUE = tensor(3, 5, dtype="bool", values={"fill": 1})
ALL = [True, True, True]


def index(*shape):
    return tensor(*shape, dtype="int64")


def convolution_args(axes, **more):
    ones = {name: [1] * axes for name in ("stride", "dilation")}
    zeros = {name: [0] * axes for name in ("padding", "output_padding")}
    return ones | zeros | {"transposed": False, "groups": 1} | more


RIGHT = [
    *(
        call("logsumexp", self=tensor(2, 3, dtype="float32", values={"fill": value}), dim=[1])
        for value in (-1e9, 1e9, -3e30)
    ),
    call("var.correction", self=tensor(0, 3), dim=[0]),
    call("std_mean.correction", self=EMPTY),
    call("var.correction", self=X, dim=[0], correction=3),
    call("std.correction", self=tensor(1, 5), dim=[0]),
    call("linalg_vector_norm", self=tensor(3, values={"data": [1, 0, 2]}), ord=-2.1),
    call("logsumexp", self=tensor(0, 3), dim=[0]),
    call("prod.dim_int", self=tensor(0, 3, dtype="int64"), dim=0),
    call("_log_softmax", self=EMPTY, dim=-1, half_to_float=False),
    call("_softmax_backward_data", grad_output=EMPTY, output=EMPTY, dim=-1, input_dtype="bfloat16"),
    call(
        "native_layer_norm_backward",
        grad_out=tensor(0, 4),
        input=tensor(0, 4),
        normalized_shape=[4],
        mean=tensor(0, 1),
        rstd=tensor(0, 1),
        weight=tensor(4),
        bias=tensor(4),
        output_mask=ALL,
    ),
    call("_softmax", self=SCALAR, dim=0, half_to_float=False),
    call("sort", self=SCALAR),
    call("where.self", condition=tensor(0, 3, dtype="bool"), self=SCALAR, other=tensor(0, 3)),
    call("max", self=tensor(dtype="float32")),
    call("take", self=SCALAR, index=index(3)),
    call("index_put", self=TRUE, indices=[index(3)], values=TRUE, accumulate=True),
    call("index_add", self=TRUE, dim=0, index=index(3), source=TRUE),
    call("scatter_add", self=TRUE, dim=0, index=index(3, 5), src=TRUE),
    call("sum.dim_IntList", self=X, dim=[1], dtype="bool"),
    call("prod.dim_int", self=TRUE, dim=1),
    call("prod", self=X, dtype="bool"),
    call("cumsum", self=BYTES, dim=1, dtype="uint8"),
    call("pow.Tensor_Scalar", self=BYTES, exponent=5),
    call(
        "convolution_backward",
        grad_output=tensor(1, 2, 9),
        input=tensor(1, 2, 4),
        weight=tensor(2, 2, 3),
        bias_sizes=[2],
        output_mask=ALL,
        **convolution_args(1, transposed=True, dilation=[2], output_padding=[1]),
    ),
]
DECLINED = [
    call("linspace", start=4.3, end=0, steps=50, dtype="int64"),
    call("max_pool2d_with_indices", self=index(1, 4, 4), kernel_size=[2, 2]),
    call("avg_pool3d", self=index(1, 4, 4, 4), kernel_size=[2, 2, 2]),
    call(
        "convolution",
        input=index(1, 2, 3, 3, 3),
        weight=index(2, 2, 2, 2, 2),
        bias=None,
        **convolution_args(3),
    ),
    call(
        "upsample_bilinear2d", self=tensor(1, 2, 3, 3, dtype="uint8"), output_size=[5, 5], align_corners=True
    ),
    call("addmm", self=index(5), mat1=INTEGERS, mat2=index(5, 5)),
]
REFUSED = [
    call("view", self=BYTES, size=[15]),
    call("slice.Tensor", self=BYTES, dim=1, start=1),
    call("cat", tensors=[BYTES, BYTES]),
    call("repeat", self=BYTES, repeats=[2, 1]),
    call("constant_pad_nd", self=BYTES, pad=[0, 1]),
    call("tril", self=BYTES),
    call("gather", self=BYTES, dim=1, index=index(3, 2)),
    call("pow.Tensor_Tensor", self=INTEGERS, exponent=INTEGERS),
    call("topk", self=tensor(3, 5, dtype="float32"), k=2),
]


@pytest.fixture(scope="module", params=["model", pytest.param("dry", marks=needs("dry"))])
def runner(request):
    with Runner(RunOptions(target=request.param, no_retry=True)) as runner:
        yield runner


@pytest.mark.parametrize("variation", RIGHT, ids=str)
def test_a_corner_case_is_right(runner, variation):
    result = runner.run(variation).result
    assert result.outcome == {"model": "pass", "dry": "accepted"}[result.target], result.message


def test_a_product_of_drawn_integers_that_overflows_int32_is_not_judged():
    with Runner(RunOptions(target="model", no_retry=True)) as runner:
        drawn, given = (
            runner.run(call("prod", self=tensor(25, dtype="int64", **values))).result
            for values in ({}, {"values": {"fill": 3}})
        )
    assert (drawn.outcome, drawn.reason.kind) == ("not_run", "too_wide")
    assert given.outcome == "wrong"


@pytest.mark.parametrize("variation", DECLINED, ids=str)
def test_integers_are_not_computed_through_floats(runner, variation):
    result = runner.run(variation).result
    assert result.outcome == "fallback"
    assert "of integers" in result.message


@pytest.mark.parametrize("variation", REFUSED, ids=str)
def test_the_model_target_refuses_what_ttnn_refuses(runner, variation):
    assert runner.run(variation).result.outcome == "rejected"
