"""The references of collectives, and their verdicts. No device is opened."""

import pytest
import torch
from collective_calls import COLLECTIVE_CALLS, GATHER, REDUCE, SCATTER, SEMAPHORE
from harness import tensor

from opvary.data.variation import Variation, named_tensors
from opvary.ops import canonical
from opvary.runner.options import RunOptions
from opvary.runner.preparation import GivenTensors, prepare, with_each_probe
from opvary.runner.protocol import KernelInfo, Reply
from opvary.runner.trial import PendingTrial

PAIR = tensor(1, 2)
# Two rows of two chips: 0 1 / 2 3.
SHARDS = [[1, 2], [11, 12], [21, 22], [31, 32]]
ALONG_ROWS, ALONG_COLUMNS = {"cluster_axis": 1}, {"cluster_axis": 0}
GATHER_ROWS, SCATTER_ROWS = GATHER | ALONG_ROWS | {"dim": 1}, SCATTER | ALONG_ROWS | {"dim": 1}
SEND = {"sender_coord": [0, 1], "receiver_coord": [1, 1]}


def options_for(mesh):
    return RunOptions.from_values({"target": "sim", "mesh": mesh})


def judged(prepared, mesh, outputs):
    pending = PendingTrial.of(prepared, KernelInfo.of_ttnn_op(prepared.job.op), options_for(mesh))
    return pending.finish(Reply(outputs=outputs), None).result.outcome


def outcome(op, args, *outputs):
    """Judge outputs, each with an entry for every chip, of a call on `SHARDS` whose other tensors hold 7."""
    raw = {"op": f"ttnn.{op}", "args": {"input_tensor": PAIR, **args}, "device": {"mesh": [2, 2]}}
    variation = canonical(Variation.from_json(raw))
    others = [torch.full((4, *spec.shape), 7) for spec in named_tensors(variation.args).values()][1:]
    given = GivenTensors([values.bfloat16() for values in (torch.tensor(SHARDS)[:, None], *others)])
    stacks = [
        torch.stack([torch.atleast_2d(torch.tensor(own)) for own in output]).bfloat16() for output in outputs
    ]
    return judged(prepare(variation, options_for("2x2"), given=given), "2x2", stacks)


@pytest.mark.parametrize(
    ("op", "args", "expected"),
    [
        ("all_gather", ALONG_COLUMNS | {"dim": -1}, [[1, 2, 21, 22], [11, 12, 31, 32]] * 2),
        ("experimental.all_gather_async", GATHER_ROWS, [[1, 2, 11, 12]] * 2 + [[21, 22, 31, 32]] * 2),
        (
            "experimental.all_gather_async_reversed",
            GATHER_ROWS,
            [[11, 12, 1, 2]] * 2 + [[31, 32, 21, 22]] * 2,
        ),
        ("all_reduce", {}, [[64, 68]] * 4),
        ("all_reduce", ALONG_COLUMNS, [[22, 24], [42, 44]] * 2),
        ("experimental.all_reduce_async", REDUCE | ALONG_ROWS, [[12, 14]] * 2 + [[52, 54]] * 2),
        ("experimental.all_reduce_async", REDUCE | {"num_devices": 4, "math_op": "Max"}, [[31, 32]] * 4),
        ("reduce_scatter", ALONG_COLUMNS | {"dim": 1}, [[22], [42], [24], [44]]),
        ("experimental.reduce_scatter_minimal_async", SCATTER_ROWS, [[12], [14], [52], [54]]),
        ("mesh_partition", ALONG_ROWS | {"dim": 1}, [[1], [12], [21], [32]]),
        (
            "experimental.all_to_all_async_generic",
            ALONG_ROWS | {"in_dim": 0, "out_dim": 1},
            [[[1], [11]], [[2], [12]], [[21], [31]], [[22], [32]]],
        ),
        ("broadcast", {"sender_coord": [1, 0]}, [[21, 22]] * 4),
        ("point_to_point", SEND | {"output_tensor": PAIR}, [[7, 7], [7, 7], [7, 7], [11, 12]]),
    ],
)
def test_each_chip_must_hold_its_documented_output(op, args, expected):
    assert outcome(op, args, expected) == "pass"
    for chip in range(4):
        doubled = (2 * torch.tensor(expected[chip])).tolist()
        assert outcome(op, args, [*expected[:chip], doubled, *expected[chip + 1 :]]) == "wrong"


def test_all_broadcast_returns_a_tensor_for_each_chip_of_the_group():
    first, second = [[1, 2], [11, 12]] * 2, [[21, 22], [31, 32]] * 2
    assert outcome("all_broadcast", ALONG_COLUMNS, first, second) == "pass"
    assert outcome("all_broadcast", ALONG_COLUMNS, second, first) == "wrong"


def test_a_chip_that_receives_nothing_may_hold_anything():
    junk = [99, -99]
    assert outcome("point_to_point", SEND, [junk, junk, junk, [11, 12]]) == "pass"
    assert outcome("point_to_point", SEND, [junk, [11, 12], junk, junk]) == "wrong"
    from_chip_1 = ALONG_COLUMNS | {"sender_coord": [0, 1]}
    assert outcome("broadcast", from_chip_1, [junk, [11, 12], junk, [11, 12]]) == "pass"
    assert outcome("broadcast", from_chip_1, [junk, [11, 12], junk, junk]) == "wrong"


@pytest.mark.parametrize(
    ("op", "args", "expected"),
    [
        (
            "experimental.reduce_scatter_minimal_async",
            SCATTER_ROWS | {"persistent_output_buffers": [PAIR, tensor(1, 1)]},
            [[12], [14], [52], [54]],
        ),
        (
            "experimental.all_reduce_async",
            ALONG_ROWS | {"buffer_tensor": PAIR, "multi_device_global_semaphore": SEMAPHORE},
            [[12, 14]] * 2 + [[52, 54]] * 2,
        ),
        ("point_to_point", SEND | {"intermediate_tensor": PAIR}, [[11, 12]] * 4),
    ],
)
def test_an_intermediate_buffer_may_hold_anything_but_the_result_may_not(op, args, expected):
    junk = [[99, -99]] * 4
    assert outcome(op, args, junk, expected) == "pass"
    assert outcome(op, args, junk, (-torch.tensor(expected)).tolist()) == "wrong"


def test_a_call_that_the_reference_cannot_follow_is_unjudged():
    assert outcome("reduce_scatter", {"dim": 1}, [[0]] * 4) == "unjudged"  # 2 columns for 4 chips
    only_intermediate = SCATTER_ROWS | {"persistent_output_buffers": [PAIR]}
    assert outcome("experimental.reduce_scatter_minimal_async", only_intermediate, SHARDS) == "unjudged"


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_sums_that_are_rounded_on_each_of_32_chips_pass_every_probe_and_a_lost_chip_does_not(dtype):
    raw = {
        "op": "ttnn.all_reduce",
        "args": {"input_tensor": tensor(8, 32, dtype=dtype)},
        "device": {"mesh": [4, 8]},
    }
    prepared = prepare(canonical(Variation.from_json(raw)), options_for("4x8"))

    def summed_from(first_chip, probed):
        shards = probed.job.operands.args["input_tensor"]
        return judged(probed, "4x8", [sum(shards[first_chip:]).expand_as(shards)])

    assert {summed_from(0, probed) for probed in with_each_probe(prepared)} == {"pass"}
    assert summed_from(1, prepared) == "wrong"


def test_every_probe_of_every_call_can_be_built_and_computed():
    for raw in COLLECTIVE_CALLS:
        for probed in with_each_probe(prepare(canonical(Variation.from_json(raw)), options_for("1x2"))):
            declared = [output.shape for output in probed.job.operands.declared]
            assert [output.shape for output in probed.call.on_chip(1).outputs()] == declared, raw["op"]


def expert_outcome(op, tensors, *outputs):
    """Judge a call on two chips. The first holds experts 0 and 1, and the second 2 and 3."""
    mapping = torch.tensor([[1, 0], [1, 0], [0, 1], [0, 1]]).expand(2, 1, 1, 4, 2).int()
    tensors = tensors | {"expert_mapping_tensor": mapping}
    specs = {
        name: tensor(*stack.shape[1:], dtype="bfloat16" if stack.is_floating_point() else "uint16")
        for name, stack in tensors.items()
    }
    raw = {"op": f"ttnn.{op}", "args": specs | ALONG_ROWS, "device": {"mesh": [1, 2]}}
    given = GivenTensors(list(tensors.values()))
    return judged(
        prepare(canonical(Variation.from_json(raw)), options_for("1x2"), given=given), "1x2", list(outputs)
    )


def test_a_dispatched_token_must_reach_the_chips_of_its_experts():
    tokens = torch.tensor([5.0, 6.0]).bfloat16().reshape(2, 1, 1, 1, 1)
    chosen = torch.tensor([[2, 3], [1, 2]]).int()  # the first chip's token needs only the second chip
    tensors = {"input_tensor": tokens, "expert_indices_tensor": chosen.reshape(2, 1, 1, 1, 2)}
    metadata = chosen.reshape(1, 1, 2, 1, 2).expand(2, -1, -1, -1, -1)
    for received, expected in (([99, 6, 5, 6], "pass"), ([5, 99, 5, 6], "wrong"), ([5, 6, 99, 6], "wrong")):
        output = torch.tensor(received).bfloat16().reshape(2, 1, 2, 1, 1)
        assert expert_outcome("all_to_all_dispatch", tensors, output, metadata) == expected


def test_a_combined_token_must_come_from_each_of_its_experts_in_order():
    by_expert = torch.tensor([[1, 2], [11, 12], [21, 22], [31, 32]]).bfloat16()  # for two tokens
    chosen = torch.tensor([[3, 0], [1, 2]]).int().reshape(1, 1, 2, 1, 2).expand(2, -1, -1, -1, -1)
    tensors = {"input_tensor": by_expert.reshape(2, 2, 2, 1, 1), "expert_metadata_tensor": chosen}
    for received, expected in (
        ([31, 1, 12, 22], "pass"),
        ([1, 31, 12, 22], "wrong"),
        ([31, 1, 11, 21], "wrong"),
    ):
        output = torch.tensor(received).bfloat16().reshape(2, 2, 1, 1, 1)
        assert expert_outcome("all_to_all_combine", tensors, output) == expected
