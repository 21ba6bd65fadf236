"""The context probes, and a variation's own prelude, padding and shared tensors."""

from dataclasses import replace

import pytest
from harness import call, needs, save_kernels, tensor

from opvary.data.variation import EarlierCall, Variation
from opvary.inputs.context import aliased_calls, neighbouring_calls, paddable_operands
from opvary.ops import canonical
from opvary.runner.options import RunOptions
from opvary.runner.runner import Runner

# Each kernel has one fault that depends on context, unless its name says otherwise.
KERNELS = """
import functools
from opvary import Decline
programs = {}

@kernel("aten.leaky_relu.default")
def forgets_its_scalar(x, slope):
    return ttnn.leaky_relu(x, programs.setdefault(("leaky_relu", *x.shape, x.dtype), slope))

@kernel("aten.linear.default")
def forgets_its_bias(x, weight, bias):
    product = ttnn.matmul(x, ttnn.transpose(weight, -2, -1))
    has_bias = programs.setdefault(("linear", *x.shape, *weight.shape), bias is not None)
    return ttnn.add(product, bias) if has_bias and bias is not None else product

@kernel("aten.tanh.default")
def forgets_its_dtype(x):
    buffers = programs.setdefault(("tanh", *x.shape), x.dtype)
    return ttnn.typecast(ttnn.tanh(ttnn.typecast(x, buffers)), x.dtype)

@kernel("aten.sin.default", "aten.cos.default")
def forgets_its_op(x, *, meta):
    function = ttnn.sin if meta.op == "aten.sin.default" else ttnn.cos
    return programs.setdefault(("trigonometry", *x.shape), function)(x)

@kernel("aten.exp.default")
def fails_on_another_width(x):
    if programs.setdefault(("exp", x.shape[0]), x.shape[-1]) != x.shape[-1]:
        raise ValueError("the program is for another width")
    return ttnn.exp(x)

class Outputs:
    by_shape = {}

@kernel("aten.silu.default")
def reuses_its_output(x):
    output = Outputs.by_shape.setdefault((*x.shape, x.dtype, x.layout), ttnn.empty_like(x))
    return ttnn.silu(x, output_tensor=output)

@kernel("aten.neg.default")
def caches_by_address(x, *, results={}):
    return ttnn.clone(results.setdefault((x.buffer_address(), *x.shape, x.dtype), ttnn.neg(x)))

count = 0

@kernel("aten.abs.default")
def fails_from_the_tenth_call(x):
    global count
    count += 1
    return ttnn.abs(x) if count < 10 else ttnn.neg(x)

@kernel("aten.mul.Tensor")
def takes_a_shortcut_for_one_tensor(x, y):
    return ttnn.clone(x) if x.buffer_address() == y.buffer_address() else ttnn.multiply(x, y)

@kernel("aten.sum.dim_IntList")
def reads_its_padding(x, dim, keepdim):
    whole = ttnn.reshape(x, x.padded_shape, x.padded_shape)
    return ttnn.sum(whole, dim, keepdim)

@kernel("aten.hardtanh.default")
def hides_its_state_in_ttnn(x, low, high):
    return ttnn.hardtanh(x, *vars(ttnn).setdefault("limits", {}).setdefault(tuple(x.shape), (low, high)))

slot_of, slots = {}, {}

@kernel("aten.clamp_min.default")
def forgets_what_it_evicted(x, low):
    key = (*x.shape, x.dtype, low)
    if key not in slot_of:
        slot_of[key] = (*x.shape, sum(other[:-1] == key[:-1] for other in slot_of) % 8)
        slots[slot_of[key]] = low
    return ttnn.maximum(x, slots[slot_of[key]])

@kernel("aten.mm.default")
def clears_its_sum_by_multiplying(x, y):
    product = ttnn.matmul(x, y)
    total = ttnn.add(ttnn.multiply(programs.get(key := ("mm", *product.shape, product.dtype), ttnn.zeros_like(product)), 0), product)
    programs[key] = ttnn.clone(total)
    return total

@functools.cache
def program_for(alpha):
    if alpha < 0:
        raise Decline("it takes no negative alpha")
    return lambda x, y: ttnn.add(x, ttnn.multiply(y, alpha))

@kernel("aten.add.Tensor")
def is_sound_with_a_cache(x, y, alpha):
    return program_for(alpha)(x, y)

@kernel("aten.elu.default")
def ignores_its_arguments_and_is_right_for_the_defaults(x, alpha, scale, input_scale):
    return ttnn.elu(x, alpha=1.0)
"""
X = tensor(32, 40)
HAZARDS = {
    "scalar": (call("leaky_relu", self=X), "later_call"),
    "optional operand": (call("linear", input=X, weight=tensor(48, 40)), "later_call"),
    "dtype, in the other order": (call("tanh", self=tensor(32, 40, dtype="float32")), "earlier_call"),
    "op": (call("sin", self=X), "earlier_call"),
    "error": (call("exp", self=X), "later_call"),
    "output": (call("silu", self=X), "result_overwritten"),
    "address": (call("neg", self=X), "reused_buffers"),
    "count": (call("abs", self=X), "repeated_call"),
    "aliasing": (call("mul.Tensor", self=X, other=X), "same_tensor"),
    "padding": (call("sum.dim_IntList", self=X, dim=[-1], keepdim=True), "dirty_padding"),
    "eviction": (call("clamp_min", self=X, min=-1), "earlier_call"),
    "infinities": (call("mm", self=X, mat2=tensor(40, 32)), "earlier_call"),
    "hidden state": (call("hardtanh", self=X), "later_call"),
}


@pytest.fixture(scope="module")
def runner(tmp_path_factory):
    folder = save_kernels(tmp_path_factory.mktemp("kernels"), KERNELS)
    with Runner(RunOptions(target="model", kernels=(str(folder),))) as runner:
        yield runner


def kinds(result):
    return [reason.kind for reason in result.reasons]


@pytest.mark.parametrize("name", HAZARDS)
def test_a_fault_is_found_and_its_trigger_fails_by_itself(runner, name):
    variation, kind = HAZARDS[name]
    result = runner.run(variation).result
    assert (result.id, result.outcome, kinds(result)[:1]) == (variation.id, "wrong", [kind]), result.message
    assert result.is_hazard and result.probe["name"] in result.probes
    if name != "hidden state":
        again = runner.attempt(result.failing_variation(), probe=result.probe["values"]).result
        assert (again.signature, again.is_hazard) == (result.signature, False)


@pytest.mark.parametrize("variation", [call("add.Tensor", self=X, other=X, alpha=2), call("elu", self=X)])
def test_a_neighbour_that_is_refused_or_wrong_alone_is_no_fault_of_the_case(runner, variation):
    result = runner.run(variation).result
    assert result.outcome == "pass", result.message
    assert {"padding", "buffers", "neighbours"} <= set(result.probes)


def test_a_large_call_is_probed_on_a_small_copy_whatever_ran_before(runner):
    large = [call("leaky_relu", self=tensor(rows, 600)) for rows in (500, 510)]
    first, second = (runner.run(variation).result for variation in large)
    assert "small_copy" in kinds(first)
    assert (second.message, second.trigger) == (first.message, first.trigger)


def test_one_probe_alone_has_no_context(runner):
    result = runner.attempt(HAZARDS["aliasing"][0], probe="typical").result
    assert (result.outcome, result.probes) == ("pass", [])


def test_a_failure_after_the_variations_own_prelude_is_explained_and_no_hazard(runner):
    variation = call("leaky_relu", self=X, extra={"before": {"negative_slope": 0.5}})
    result = runner.run(variation).result
    assert result.message.startswith("right alone; wrong after the same call with negative_slope=0.5; ")
    assert (result.outcome, result.is_hazard, result.retry) == ("wrong", False, "steady")


def test_an_earlier_call_that_fails_is_left_out(runner):
    variation = call("add.Tensor", self=X, other=X, extra={"before": {"alpha": -1}})
    result = runner.attempt(variation, context=False).result
    assert (result.outcome, kinds(result)) == ("pass", ["prelude_failed"])


def test_an_earlier_call_of_another_op_gets_the_shared_tensor(runner):
    earlier = EarlierCall(op="aten.neg.default", shares={"self": "self"})
    variation = replace(call("relu", self=X), prelude=(earlier,))
    trial = runner.attempt(variation, record_script=True)
    uploads = [text for kind, text in trial.reply.script if kind == "call" and "from_torch" in text]
    assert (trial.result.outcome, len(uploads)) == ("pass", 1)


def test_a_window_is_moved_so_that_the_output_keeps_its_shape():
    variation = call("slice.Tensor", self=tensor(32, 192), dim=1, start=64, end=128)
    windows = [
        (each.variation.args.get("start"), each.variation.args.get("end"))
        for each in neighbouring_calls(variation)
    ]
    assert (96, 160) in windows


def test_a_range_is_moved_so_that_it_keeps_its_length():
    neighbours = neighbouring_calls(call("arange.start", start=0, end=77))
    assert {"start": 32, "end": 109} in [neighbour.variation.args for neighbour in neighbours]


def test_no_neighbour_of_a_convolution_has_a_count_of_zero():
    sizes = {"in_channels": 4, "out_channels": 16, "batch_size": 1, "input_height": 8, "input_width": 8}
    operands = {"input_tensor": tensor(1, 8, 8, 4), "weight_tensor": tensor(16, 4, 3, 3)}
    convolution = canonical(
        Variation.from_json({"op": "ttnn.conv2d", "args": {**operands, **sizes, "kernel_size": [3, 3]}})
    )
    neighbours = neighbouring_calls(convolution)
    assert neighbours
    assert all(neighbour.variation.args.get("groups", 1) > 0 for neighbour in neighbours)


def test_indices_get_no_dirty_padding_and_unlike_operands_are_not_aliased():
    gather = call("gather", self=X, dim=1, index=tensor(32, 40, dtype="int64"))
    assert (paddable_operands(gather), aliased_calls(gather)) == (["self"], [])


@needs("sim")
def test_ttnns_stale_program_for_another_broadcast_is_found():
    values = tensor(2, 2, 32, 32)
    args = {"predicate": tensor(1, 2, 32, 32), "true_value": values, "false_value": values}
    variation = canonical(Variation.from_json({"op": "ttnn.where", "args": args}))
    with Runner(RunOptions(target="sim")) as runner:
        result = runner.run(variation).result
    assert result.signature == "ttnn.where: wrong [earlier_call]"
    assert "cache_cleared" in kinds(result)
