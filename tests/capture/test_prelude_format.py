"""A variation's prelude and its aliased operands, as data."""

from dataclasses import replace

import pytest
from harness import call, tensor

from opvary.data.result import Result
from opvary.data.tensor import InvalidVariation
from opvary.data.variation import MAX_PRELUDE, merge
from opvary.inputs import grid
from opvary.inputs.build import build
from opvary.ttnn_api.convert import call_source

X = tensor(20, 32)
MAXIMUM = {"op": "ttnn.max", "args": {"dim": -1}, "shares": {"input_tensor": "input_tensor"}}


def relu_after(*prelude, **more):
    return call("ttnn.relu", input_tensor=X, extra={"op": "ttnn.relu", "prelude": list(prelude), **more})


def test_before_is_a_prelude_of_one_call_and_keeps_its_released_id():
    changes = {"negative_slope": 0.5}
    stored = call("leaky_relu", self=X, extra={"before": changes})
    assert stored == call("leaky_relu", self=X, extra={"prelude": [{"args": changes}]})
    assert stored.id == "leaky_relu-318541650129"
    assert stored.to_json()["before"] == changes
    assert stored.earlier_calls() == [call("leaky_relu", self=X, **changes)]


def test_an_earlier_call_of_another_op_takes_the_shared_tensor():
    variation = relu_after(MAXIMUM, {})
    maximum, same = variation.earlier_calls()
    assert (maximum.op, maximum.args["input_tensor"]) == ("ttnn.max", variation.args["input_tensor"])
    assert same == relu_after()
    assert Result.of(variation, "sim", "pass").variation().prelude == variation.prelude


def test_only_a_prelude_that_a_capture_observed_leaves_the_id_alone():
    observed = relu_after(MAXIMUM | {"observed": True})
    assert observed.id == relu_after().id != relu_after(MAXIMUM).id == observed.with_prelude_in_id().id


def test_merging_loses_no_observed_prelude():
    first, second = relu_after(MAXIMUM | {"observed": True}), relu_after({"observed": True})
    merged = merge([relu_after(), first, second, second])
    assert merged == [replace(first, calls=2), replace(second.with_prelude_in_id(), calls=2)]


def test_a_grid_fills_in_the_sizes_of_a_prelude():
    entry = {
        "op": "ttnn.relu",
        "args": {"input_tensor": X},
        "prelude": [{"op": "ttnn.exp", "args": {"input_tensor": {"shape": ["N"]}}}],
        "grid": {"N": [1, 2]},
    }
    shapes = [case.prelude[0].args["input_tensor"].shape for case in grid.expand(entry, "")]
    assert shapes == [(1,), (2,)]


@pytest.mark.parametrize(
    ("prelude", "message"),
    [
        ([{}] * (MAX_PRELUDE + 1), f"the limit is {MAX_PRELUDE}"),
        ([{}, 3], "call 2 of the prelude: Expected `object`"),
        ([{"prelude": []}], "unknown field 'prelude'"),
        ([{}, {"op": "ttnn.exp"}], "call 2 of the prelude: .*'input_tensor' is missing"),
        ([{"op": "ttnn.nothing"}], "the earlier call: .*ttnn.nothing"),
        ([MAXIMUM | {"shares": {"input_tensor": "k"}}], "the tensors of ttnn.relu are input_tensor"),
        ([MAXIMUM | {"args": {"input_tensor": X}}], "in both 'args' and 'shares'"),
        ([{"shares": {"output_tensor": "input_tensor"}}], "writes 'output_tensor'"),
    ],
)
def test_an_invalid_prelude_is_refused_with_its_place(prelude, message):
    with pytest.raises(InvalidVariation, match=message):
        relu_after(*prelude)


def test_before_and_prelude_cannot_both_be_given():
    with pytest.raises(InvalidVariation, match="not both"):
        relu_after({}, before={})


def concat(*tensors):
    return call("ttnn.concat", tensors=list(tensors), extra={"op": "ttnn.concat"})


def test_one_tensor_can_appear_twice_in_a_list():
    aliased = concat(X, X, X | {"same_as": "tensors[0]"})
    first, second, third = build(aliased).args["tensors"]
    assert first is third and first is not second
    assert aliased.id != concat(X, X, X).id
    source = call_source(aliased.op, aliased.args, lambda name, position: f"t{position}")
    assert source == "ttnn.concat([t0, t1, t0])"


def test_an_alias_must_name_a_tensor_of_its_own_format():
    assert concat(X, tensor(8, 32, same_as="tensors[0]")) == concat(X, tensor(8, 32))
    with pytest.raises(InvalidVariation, match=r"'tensors\[1\]': same_as names 'tensors\[5\]'"):
        concat(X, X | {"same_as": "tensors[5]"})
