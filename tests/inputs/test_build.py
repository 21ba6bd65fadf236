"""A variation's arguments are built from the seed, and suit its op."""

import pytest
import torch
from harness import SSD, call, tensor

from opvary.data.tensor import InvalidVariation
from opvary.inputs.build import build, on_device_dtypes
from opvary.inputs.variation_file import load_variations
from opvary.ops import functional_form
from opvary.ops.cost import cost
from opvary.runner.selection import sample, shard
from opvary.verdict.observation import digest


def first(variation, seed=0):
    return build(variation, seed).tensors()[0]


def test_inputs_are_pinned_for_good():
    assert digest([first(call("relu", self=tensor(1, 128, 5, 5)))]) == "8d5ae6f7e5a59278"


def test_inputs_follow_the_seed_and_are_standard_normal():
    variation = call("relu", self=tensor(300, 300, dtype="float32"))
    values = first(variation)
    assert torch.equal(values, first(variation))
    assert not torch.equal(values, first(variation, seed=1))
    assert abs(values.mean()) < 0.01
    assert abs(values.std() - 1) < 0.01


@pytest.mark.parametrize("stride", [[1, 4], [0, 1], [12, 2], [1, 1]])
def test_strides_are_honoured(stride):
    values = first(call("relu", self=tensor(4, 6, stride=stride)))
    assert list(values.stride()) == stride
    assert len(values.unique()) > 4


def test_values_suit_the_op():
    assert first(call("log", self=tensor(999))).min() > 0
    indices = build(call("embedding", weight=tensor(7, 4), indices=tensor(999, dtype="int64"))).args[
        "indices"
    ]
    assert indices.unique().tolist() == list(range(7))


def test_a_value_that_the_dtype_cannot_hold_is_refused():
    with pytest.raises(InvalidVariation, match="'self': 300 is not a value of uint8"):
        first(call("relu", self=tensor(2, dtype="uint8", values={"fill": 300})))


def test_an_override_keeps_a_mask_value_within_the_dtype():
    masked = call(
        "masked_fill.Scalar",
        self=tensor(4, dtype="float32"),
        mask=tensor(4, dtype="bool"),
        value=-3.4028234663852886e38,
    )
    assert build(on_device_dtypes(masked, "bfloat16")).run().isfinite().all()


@pytest.mark.parametrize(
    ("variant", "functional"),
    [
        ("add_.Tensor", "add.Tensor"),
        ("add.out", "add.Tensor"),
        ("view_copy.out", "view.default"),
        ("index_copy.default", "index_copy.default"),
        ("max.dim_max", "max.dim"),
    ],
)
def test_each_variant_has_its_functional_form(variant, functional):
    assert functional_form(f"aten.{variant}") == f"aten.{functional}"


def test_a_sample_is_varied_and_cheap():
    alike = [call("relu", self=tensor(32 * n, 64)) for n in range(1, 9)]
    unlike = [call("relu", self=tensor(2, 3, 33)), call("relu", self=tensor(64, dtype="float32"))]
    huge = call("relu", self=tensor(9, 9, 9, 999, 999, dtype="int32"))
    chosen = sample([*alike, huge, *unlike], 3)
    assert len(chosen) == 3
    assert chosen[1:] == unlike


def test_shards_are_a_balanced_partition():
    variations = load_variations([SSD])
    parts = [shard(variations, index, 3) for index in (1, 2, 3)]
    assert sorted(case.id for part in parts for case in part) == sorted(case.id for case in variations)
    loads = [sum(map(cost, part)) for part in parts]
    assert max(loads) / min(loads) < 1.01
