"""No argument of a ttnn call is dropped in silence."""

import inspect
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from itertools import chain

import pytest
import torch
from collective_calls import COLLECTIVE_CALLS
from ttnn_calls import CALLS, ONE_D, config, host, t, unary

from opvary.data.tensor import TensorSpec
from opvary.data.variation import Variation, args_from_json, tensors_in
from opvary.inputs.build import build
from opvary.ops import Call, Unjudged, canonical, record_of
from opvary.ops.schemas import Schema, schema_of
from opvary.ttnn_api.signatures import overloads_of, signature_table

SAMPLES = defaultdict(list)
for _raw in (*CALLS, *COLLECTIVE_CALLS):
    _variation = canonical(Variation.from_json(_raw))
    SAMPLES[_variation.op].append(_variation)

PLAIN = [
    *(
        True,
        False,
        0,
        1,
        -1,
        2,
        -2,
        32,
        0.25,
        "floor",
        "bilinear",
        "Tanh",
        "tanh",
        "SOFTMAX",
        "SOFTMIN",
        "float32",
        "int32",
        "relu",
        "MUL",
        "HW",
    ),
    *([unary("MUL_UNARY_SFPU", -3)], [unary("RELU")], [1, 1], [0, 1], [0], [5, 32, 32]),
    unary("RELU"),
    ONE_D,
    config("Conv2dConfig", activation=unary("RELU")),
]
# Arguments that must agree with another, so that they can only change together.
TOGETHER = {
    "are_required_outputs": [{"are_required_outputs": [True, False, False]}],
    "batch_size": [
        {"batch_size": 2, name: size}
        for name, size in (("input_height", 2), ("input_width", 2), ("input_h", 3), ("input_length", 8))
    ],
    "math_op": [{"math_op": "Max"}],
    "dilation": [{"dilation": [2, 2]}],
    "groups": [
        {"groups": 2, "weight_tensor": host(*shape)}
        for shape in ((32, 16, 3), (32, 16, 2, 2), (32, 16, 3, 3))
    ],
    "in_channels": [{"in_channels": 16, "weight_tensor": host(32, 16, 3)}],
    "out_channels": [{"out_channels": 16, "weight_tensor": host(16, 32, 3)}],
    "kernel_size": [
        {"kernel_size": 2, "weight_tensor": host(32, 32, 2)},
        {"kernel_size": [1, 4], "weight_tensor": host(32, 32, 1, 4)},
    ],
    "input_length": [{"input_length": 8, "batch_size": 2}],
    "num_kv_heads": [{"num_heads": 4, "num_kv_heads": 2}],
    "num_groups": [{"num_groups": 4, "input_mask": t(1, 4, 32, 32)}],
    "padded_shape": [{"padded_shape": [1, 1, 96, 32]}],
}
# Arguments that the tensors' shapes determine, each with another value, which the reference must refuse.
FIXED_BY_SHAPES = {
    "ttnn.concat_bw": {"dim": 2},
    "ttnn.moreh_fold": dict.fromkeys(("output_size", "kernel_size", "dilation", "padding", "stride"), (4, 4)),
    "ttnn.moreh_group_norm_backward": {"num_groups": 4},
    "ttnn.moreh_layer_norm": {"normalized_dims": 2},
    "ttnn.moreh_layer_norm_backward": {"normalized_dims": 2},
    "ttnn.moreh_norm_backward": {"dim": 2},
}


def outcome(variation):
    try:
        return [output for call in build(variation, key="same").on_each_chip() for output in call.outputs()]
    except Unjudged:
        return "unjudged"


def differ(first, second):
    if "unjudged" in (first, second) or len(first) != len(second):
        return first is not second
    return any(
        a is not None
        and (a.dtype != b.dtype or a.shape != b.shape or not torch.equal(a.nan_to_num(), b.nan_to_num()))
        for a, b in zip(first, second, strict=True)
    )


def other_values(variation, name):
    given = variation.args.get(name)
    if variation.op.endswith("_bw") and isinstance(given, TensorSpec):
        yield replace(given, shape=(3, *given.shape[1:]))  # a linear op's gradient needs only the shapes
    for tensor in [*tensors_in(given), *tensors_in(variation.args)]:
        for changes in ({"values": {"fill": 1}}, {"values": {"fill": 0}}, {"dtype": "float32"}):
            other = args_from_json({name: tensor.to_json() | changes})[name]
            yield other
            if isinstance(given, list):
                yield [other, *given[1:]]
    if isinstance(given, list) and given:
        yield given[::-1]
        if all(type(item) is int for item in given):
            yield from ([*given[:-1], given[-1] + step] for step in (1, -1))
    if type(given) is int:
        yield from (given - 1, given + 1, given // 2)
    yield from (args_from_json({name: value})[name] for value in PLAIN)


def changes_the_reference(op, name):
    for variation in sorted(SAMPLES[op], key=lambda sample: name not in sample.args):
        before = outcome(variation)
        assert before != "unjudged"
        alone = ({name: value} for value in other_values(variation, name))
        for changes in chain(map(args_from_json, TOGETHER.get(name, ())), alone):
            with suppress(Exception):  # most of these values make no valid call
                if differ(before, outcome(canonical(replace(variation, args=variation.args | changes)))):
                    return True
    return False


def test_every_reference_has_a_call():
    covered = {
        op
        for op in signature_table()["ops"]
        if op not in signature_table()["aliases"] and record_of(op).reference
    }
    assert len(covered) >= 150
    assert {op for op in covered if not SAMPLES[op]} == set()


@pytest.mark.parametrize("op", sorted(SAMPLES))
def test_each_argument_changes_the_reference_or_is_declared_or_unjudged(op):
    record, call = record_of(op), build(SAMPLES[op][0])
    taken = set(inspect.signature(record.reference).parameters)
    taken |= {"input_tensor"} if record.is_collective else set()  # which it reads from `mesh`
    names = {name for overload in overloads_of(op) for name, slot in overload.items() if not slot.is_device}
    # A given output is read back in place of the returned one.
    names -= {*record.ignores, *record.output_arguments, *record.results}
    for name, value in FIXED_BY_SHAPES.get(op, {}).items():
        names.remove(name)
        with pytest.raises((RuntimeError, Unjudged)):
            replace(call, args=call.args | {name: value}).outputs()
    assert [name for name in sorted(names & taken) if not changes_the_reference(op, name)] == []
    parameters = schema_of(op).parameters | call.schema.parameters  # with those of later releases
    args = dict.fromkeys(parameters) | call.args
    for name in names - taken:
        with pytest.raises(Unjudged, match=name):
            Call(Schema(op, parameters, call.specs | {name: "anything"}), args).outputs()
