"""Variations with a mesh, their values, and the judge on every chip. No device is opened."""

from dataclasses import replace

import pytest
import torch
from harness import tensor

from opvary.data.tensor import InvalidVariation
from opvary.data.variation import Variation
from opvary.errors import UserError
from opvary.ops import canonical
from opvary.programs.live.shards import composed_like, sharded
from opvary.runner.options import RunOptions
from opvary.runner.preparation import GivenTensors, Unrunnable, prepare, with_each_probe
from opvary.runner.protocol import KernelInfo, Reply
from opvary.runner.trial import PendingTrial
from opvary.targets.choice import choose_target, unavailable_reason
from opvary.verdict.observation import Effects

SHARDED = tensor(1, 1, 8, 32, placement=["replicate", 3])


def on_mesh(op, mesh=(1, 2), **args):
    return canonical(Variation.from_json({"op": f"ttnn.{op}", "args": args, "device": {"mesh": list(mesh)}}))


def options_for(variation):
    return RunOptions.from_values({"target": "sim", "mesh": "x".join(map(str, variation.device.mesh))})


def judged(variation, compute, given=None, **reply):
    """Judge what `compute` makes of the first operand, whose shards are stacked."""
    options = options_for(variation)
    prepared = prepare(variation, options, given=given)
    pending = PendingTrial.of(prepared, KernelInfo.of_ttnn_op(variation.op), options)
    shards = prepared.job.operands.args["input_tensor"]
    return pending.finish(Reply(outputs=[compute(shards)], **reply), None)


def test_a_placement_is_stored_and_a_replicated_one_keeps_the_id():
    split = on_mesh("relu", input_tensor=tensor(4, 8, placement=["replicate", -1]))
    assert split.to_json()["args"]["input_tensor"]["placement"] == ["replicate", 1]
    assert Variation.from_json(split.to_json()) == split
    plain = on_mesh("relu", input_tensor=tensor(4, 8))
    assert on_mesh("relu", input_tensor=tensor(4, 8, placement=["replicate"] * 2)).id == plain.id != split.id


@pytest.mark.parametrize(
    ("placement", "mesh", "cause"),
    [
        (["shard", 0], (1, 2), "not 'shard'"),
        ([0], (1, 2), "each of the mesh's 2 axes"),
        ([0, 1], (1, 1), 'a "mesh" in "device"'),
        ([0, 1], (10**6, 10**6), "more than 4,096 chips"),
    ],
)
def test_a_placement_must_suit_the_mesh(placement, mesh, cause):
    with pytest.raises(InvalidVariation, match=cause):
        on_mesh("relu", mesh, input_tensor=tensor(4, 8, placement=placement))


def test_a_collective_without_a_mesh_is_not_blamed_on_ttnn():
    with pytest.raises(Unrunnable, match="a collective needs a mesh"):
        prepare(on_mesh("all_gather", (), input_tensor=tensor(32, 32), dim=1), RunOptions(mesh="1x2"))


def test_the_option_chooses_wormhole_and_names_what_cannot_run():
    assert RunOptions.from_values({"mesh": "1x2"}).arch == "wormhole"
    blackholes = RunOptions.from_values({"mesh": "1x2", "arch": "blackhole"})
    assert "blackhole" in blackholes.command_line()
    for text in ("2", "1x1", "0x4", "8x8", "1x2x2"):
        with pytest.raises(UserError, match="ROWSxCOLUMNS"):
            RunOptions.from_values({"mesh": text})
    assert "--target dry" in unavailable_reason("sim", "wormhole", (1, 8))
    assert "--target dry" in unavailable_reason("sim", "blackhole", (1, 2))
    with pytest.raises(UserError, match="only one chip"):
        choose_target("model", "wormhole", (1, 2))
    with pytest.raises(Unrunnable, match="--mesh 1x4"):
        prepare(on_mesh("relu", (1, 4), input_tensor=SHARDED), blackholes)


def test_each_chip_gets_other_values_in_the_probes_too():
    variation = on_mesh("matmul", input_tensor_a=tensor(8, 32), input_tensor_b=tensor(32, 32))
    probes = list(with_each_probe(prepare(variation, options_for(variation))))
    assert len(probes) > 1
    for probed in probes:
        first, second = probed.job.operands.args["input_tensor_a"]
        assert not torch.equal(first, second)


def test_an_ordinary_op_is_judged_shard_by_shard():
    relu = on_mesh("relu", input_tensor=SHARDED)
    assert judged(relu, torch.relu).result.outcome == "pass"
    duplicated = judged(relu, lambda shards: shards.relu()[[0, 0]])
    assert duplicated.result.message.endswith("on chip 1; chip 1 holds what chip 0 should")
    assert torch.equal(duplicated.reference.values[0], duplicated.prepared.call.args["input_tensor"].relu())
    swapped = judged(relu, lambda shards: shards.relu().flip(0)).result
    assert "on chip 0, and likewise on chip 1" in swapped.message
    assert swapped.signature == duplicated.result.signature == "ttnn.relu: wrong: values"


def test_an_argument_that_changes_on_one_chip_is_found():
    relu, shards = on_mesh("relu", input_tensor=SHARDED), torch.ones(2, 1, 1, 8, 32).bfloat16()
    after = shards.clone()
    after[1, ..., 3] = 0
    effects = Effects(changed={"input_tensor": after}, dtypes=["bfloat16"])
    result = judged(relu, torch.relu, GivenTensors([shards]), effects=effects).result
    assert [reason.kind for reason in result.reasons] == ["argument_changed", "on_chip"]
    assert result.message.endswith("on chip 1")


@pytest.mark.parametrize(
    ("cluster_axis", "groups", "outcome"),
    [
        (1, [(0, 1), (0, 1), (2, 3), (2, 3)], "pass"),
        (0, [(0, 2), (1, 3), (0, 2), (1, 3)], "pass"),
        (0, [(0, 1), (0, 1), (2, 3), (2, 3)], "wrong"),
        (1, [(0, 1), (0, 1), (2, 3), (3, 2)], "wrong"),
        (None, [(0, 1, 2, 3)] * 4, "pass"),
    ],
)
def test_a_collective_is_judged_on_its_groups_operands(cluster_axis, groups, outcome):
    gather = on_mesh("all_gather", (2, 2), input_tensor=SHARDED, dim=3, cluster_axis=cluster_axis)

    def gathered(shards):
        return torch.stack([torch.cat([shards[chip] for chip in group], 3) for group in groups])

    assert judged(gather, gathered).result.outcome == outcome


def test_a_case_is_too_large_by_the_elements_of_all_its_chips():
    relu = on_mesh("relu", input_tensor=SHARDED)
    prepare(relu, replace(options_for(relu), max_elements=1024))
    with pytest.raises(Unrunnable, match="1,024"):
        prepare(relu, replace(options_for(relu), max_elements=1023))


def test_shards_are_joined_as_the_program_joined_them():
    whole = torch.arange(64.0).reshape(8, 8)
    for placement in ((0, 1), (1, 0), (1, 1)):
        shards = sharded(whole, (2, 2), placement)
        assert torch.equal(composed_like(shards * 2, (2, 2), shards, whole), whole * 2)
    assert composed_like(shards, (2, 2), shards, whole.flip(0)) is None
    assert sharded(whole, (1, 3), (None, 0)) is None
