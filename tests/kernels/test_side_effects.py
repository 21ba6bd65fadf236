"""What a kernel does to its arguments, and the dtype that it returns, are part of the verdict."""

import pytest
from harness import call, save_kernels, tensor

from opvary.runner.options import RunOptions
from opvary.runner.runner import Runner

# Each returns the right values.
PLANTED = """
from opvary_kernels import batch_norm

@kernel("aten.relu.default")
def overwrites(x):
    y = ttnn.relu(x)
    ttnn.copy(y, x)
    return y

@kernel("aten.neg.default")
def frees(x):
    y = ttnn.neg(x)
    ttnn.deallocate(x)
    return y

@kernel("aten.cat.default")
def frees_one_of_a_list(tensors, dim):
    y = ttnn.concat(tensors, dim)
    ttnn.deallocate(tensors[1])
    return y

@kernel("aten.clone.default")
def aliases(x):
    return x

@kernel("aten.abs_.default")
def does_not_write(x):
    return ttnn.abs(x)

@kernel("aten.add_.Tensor")
def writes_both(x, y):
    return ttnn.copy(ttnn.add(x, y, output_tensor=y), x)

@kernel("aten.sign.default")
def narrows(x):
    return ttnn.typecast(ttnn.sign(x), ttnn.bfloat16 if x.dtype == ttnn.float32 else ttnn.bfloat8_b)

@kernel("aten.native_batch_norm.default")
def spoils_statistics(x, weight, bias, mean, variance, *rest, meta, compute_config):
    kept = ttnn.clone(mean) if x.shape[0] == 2 else mean
    y = batch_norm.batch_norm(x, weight, bias, kept, variance, *rest, meta=meta, compute_config=compute_config)
    if x.shape[0] == 3:
        ttnn.multiply(variance, 1.2, output_tensor=variance)
    return y
"""
X = tensor(5, 33)


def batch_norm(batch):
    vectors = dict.fromkeys(("weight", "bias", "running_mean", "running_var"), tensor(8))
    return call(
        "native_batch_norm", input=tensor(batch, 8, 4, 4), **vectors, training=True, momentum=0.1, eps=1e-5
    )


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = save_kernels(tmp_path_factory.mktemp("kernels"), PLANTED)
    with Runner(RunOptions(target="model", no_retry=True, kernels=(str(folder),))) as runner:
        yield lambda variation: runner.run(variation).result


@pytest.mark.parametrize(
    ("variation", "kind", "words"),
    [
        (call("relu", self=X), "argument_changed", "self"),
        (call("neg", self=X), "argument_freed", "self"),
        (call("cat", tensors=[X, X]), "argument_freed", "tensors[1]"),
        (call("clone", self=X), "aliased", "self"),
        (call("abs_", self=X), "gain", "worst element"),
        (call("add_.Tensor", self=X, other=X), "argument_changed", "other"),
        (call("sign", self=tensor(5, 33, dtype="float32")), "narrow_dtype", "bfloat16"),
        (call("sign", self=X), "narrow_dtype", "bfloat8_b"),
        (batch_norm(2), "argument_not_updated", "running_mean"),
        (batch_norm(3), "argument_misupdated", "running_var"),
    ],
    ids=str,
)
def test_a_side_effect_is_wrong_and_named(run, variation, kind, words):
    result = run(variation)
    assert (result.outcome, result.has(kind), words in result.message) == ("wrong", True, True), (
        result.message
    )


@pytest.mark.parametrize(
    "variation",
    [
        batch_norm(4),
        call("detach", self=X),
        call("view", self=X, size=[1, 5, 33]),
        call("_unsafe_view", self=X, size=[1, 5, 33]),
        call("_local_scalar_dense", self=tensor(1, dtype="float32")),
        call("mul_.Tensor", self=X, other=X),
    ],
    ids=str,
)
def test_what_torch_does_too_is_right(run, variation):
    result = run(variation)
    assert (result.outcome, result.message) == ("pass", "")
