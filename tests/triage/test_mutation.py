"""Tied sizes change together, and only calls that torch accepts come out."""

import pytest
from harness import call, convolution, tensor

from opvary.inputs import build
from opvary.search.mutation import bulk, resized, simpler, sizes, with_args

CHANNELS = tensor(64)
CASES = [
    call("mm", self=tensor(64, 64), mat2=tensor(64, 64)),
    call("add.Tensor", self=tensor(2, 64, 64, stride=[4096, 1, 64]), other=tensor(64)),
    call("view", self=tensor(2, 64, 96), size=[2, 64, 3, 32]),
    call("cat", tensors=[tensor(64, 64)] * 3, dim=1),
    call("embedding", weight=tensor(500, 64), indices=tensor(8, dtype="int64", values={"uniform": [0, 500]})),
    call("split_with_sizes", self=tensor(64, 96), split_sizes=[32, 64], dim=1),
    call("topk", self=tensor(64, 96), k=50),
    convolution(64, 16, 64, groups=64),
    call(
        "_native_batch_norm_legit_no_training",
        input=tensor(1, 64, 64, 8),
        **dict.fromkeys(("weight", "bias", "running_mean", "running_var"), CHANNELS),
        momentum=0.1,
        eps=1e-5,
    ),
]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_every_size_can_shrink_and_the_call_still_runs(case):
    small = case
    for size in sizes(case):
        small = resized(small, {size: min(size.of(small), 3)})
        build(small).run()
    assert bulk(small) < 200
    for _, simple in simpler(small):
        build(simple).run()


def test_a_square_product_has_three_sizes():
    shapes = [[it.shape for it in resized(CASES[0], {size: 5}).args.values()] for size in sizes(CASES[0])]
    assert shapes == [[(5, 64), (64, 64)], [(64, 5), (5, 64)], [(64, 64), (64, 5)]]


def test_statistics_follow_the_channels_though_torch_does_not_check_them():
    for size in sizes(CASES[-1]):
        args = resized(CASES[-1], {size: 2}).args
        assert args["running_var"].shape == args["weight"].shape == args["input"].shape[1:2]


def test_a_transposed_tensor_stays_transposed():
    case = call("relu", self=tensor(8, 6, stride=[1, 8]))
    assert resized(case, {sizes(case)[0]: 4}).args["self"].stride == (1, 4)


def test_a_refused_call_is_none():
    assert with_args(CASES[3], dim=7) is None
