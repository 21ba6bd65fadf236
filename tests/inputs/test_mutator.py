"""Tied sizes change together, and only calls that torch accepts come out."""

import operator

import pytest
from harness import call, convolution, tensor

from opvary.inputs.build import build
from opvary.inputs.mutator import apply_each, neighbours, simplifications, with_args
from opvary.inputs.resizing import free_sizes, resize, small_copy
from opvary.inputs.slots import element_count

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
    for size in free_sizes(case):
        small = resize(small, {size: min(size.of(small), 3)})
        build(small).run()
    assert element_count(small) < 200
    for simple in apply_each(small, simplifications(small)):
        build(simple).run()


def test_a_square_product_has_three_sizes():
    shapes = [
        [operand.shape for operand in resize(CASES[0], {size: 5}).args.values()]
        for size in free_sizes(CASES[0])
    ]
    assert shapes == [[(5, 64), (64, 64)], [(64, 5), (5, 64)], [(64, 64), (64, 5)]]


def test_statistics_follow_the_channels_though_torch_does_not_check_them():
    for size in free_sizes(CASES[-1]):
        args = resize(CASES[-1], {size: 2}).args
        assert args["running_var"].shape == args["weight"].shape == args["input"].shape[1:2]


def test_a_transposed_tensor_stays_transposed():
    case = call("relu", self=tensor(8, 6, stride=[1, 8]))
    assert resize(case, {free_sizes(case)[0]: 4}).args["self"].stride == (1, 4)


def test_a_refused_call_is_none():
    assert with_args(CASES[3], dim=7) is None


def test_a_small_copy_keeps_its_partly_filled_tile():
    case = call("relu", self=tensor(8, 200, 1000))
    assert small_copy(case).args["self"].shape == (8, 40, 40)
    assert small_copy(case, aligned=True).args["self"].shape == (8, 32, 32)


def test_a_neighbour_differs_in_one_respect():
    case = call("leaky_relu", self=tensor(8, 40), negative_slope=0.25)

    def features(variation):
        return (
            *variation.args["self"].shape,
            variation.args["self"].dtype,
            variation.args.get("negative_slope"),
        )

    changes = [tuple(map(operator.ne, features(case), features(other))) for other in neighbours(case)]
    assert {sum(change) for change in changes} == {1}
    assert {change.index(True) for change in changes} == {0, 1, 2, 3}
