"""A capture keeps the context of ttnn calls: earlier calls, aliases in lists, and raw bindings."""

import json
import sys

import pytest
from harness import ROOT, call, needs, opvary, tensor

from opvary.capture.ttnn_calls.journal import CallCounter
from opvary.data.variation import Variation
from opvary.inputs.variation_file import read_variation_file
from opvary.ops import canonical
from opvary.runner.options import RunOptions
from opvary.runner.runner import Runner

FIELD = ROOT / "tests" / "field" / "context"
PROGRAM = """
import runpy, sys, torch, ttnn
for path in sys.argv[1:]:
    device = ttnn.open_device(device_id=0)
    runpy.run_path(path)["run"](device)
    ttnn.close_device(device)
device = ttnn.open_device(device_id=0)
x, y = (ttnn.from_torch(torch.zeros(32, 32), ttnn.bfloat16, layout=ttnn.TILE_LAYOUT, device=device) for _ in "xy")
ttnn.concat([x, x], 0)
ttnn.concat([x, y], 0)
ttnn.close_device(device)
"""


def add(*shape, **more):
    return call(
        "ttnn.add", input_tensor_a=tensor(*shape), extra={"op": "ttnn.add"}, **{"input_tensor_b": 1.0} | more
    )


def captured_after(*earlier, last, raised=False, program_cache=0):
    """Return the last call as a stored capture has it."""
    counter = CallCounter()
    for variation in earlier:
        counter.record_call(variation, "port.py:1", program_cache)
        counter.record_end(variation.id, raised=raised)
    counter.record_call(last, "port.py:2")
    stored = json.loads(json.dumps(counter.variations()[-1].to_json()))
    return canonical(Variation.from_json(stored))


def test_earlier_calls_of_the_op_keep_their_order_and_the_call_keeps_its_id():
    earlier = [add(64, 32, input_tensor_b=3.0), add(32, 32, dtype="float32"), add(32, 32, input_tensor_b=2.0)]
    relu = call("ttnn.relu", input_tensor=tensor(32, 32), extra={"op": "ttnn.relu"})
    last = add(32, 32, memory_config="l1")
    captured = captured_after(*earlier, relu, earlier[0], last=last)
    assert captured.earlier_calls() == earlier
    assert captured.id == last.id


def test_no_prelude_has_a_call_that_raised_or_was_made_on_another_device():
    assert not captured_after(add(64, 32), last=add(32, 32), raised=True).prelude
    assert not captured_after(add(64, 32), last=add(32, 32), program_cache=1).prelude


def test_a_large_call_follows_only_the_first_calls_of_its_own_size():
    alike = [add(1000, 1024, input_tensor_b=float(number)) for number in range(5)]
    captured = captured_after(add(512, 1024), *alike, last=add(1024, 1024, input_tensor_b=9.0))
    assert [canonical(earlier) for earlier in captured.earlier_calls()] == alike[:2]


@pytest.fixture(scope="module")
def calls_in(tmp_path_factory):
    """Capture every script in one process, and return a function that gives a script's calls."""
    folder = tmp_path_factory.mktemp("context")
    (folder / "program.py").write_text(PROGRAM)
    command = [sys.executable, "program.py", *sorted(FIELD.glob("*.py"))]
    done = opvary("exec", "--target=dry", "--capture=calls.json", "--", *command, cwd=folder)
    assert done.returncode == 0, done.stderr
    calls = read_variation_file(folder / "calls.json").variations
    return lambda name: [call for call in calls if any(f"{name}.py:" in line for line in call.modules)]


@needs("dry")
def test_a_real_capture_has_preludes_aliases_in_lists_and_raw_bindings(calls_in):
    first, second = calls_in("where_after_other_broadcast")
    assert not first.prelude
    assert [earlier.id for earlier in second.earlier_calls()] == [first.id]
    aliased, distinct = calls_in("program")
    assert [tensor.same_as for tensor in aliased.args["tensors"]] == [None, "tensors[0]"]
    assert [earlier.id for earlier in distinct.earlier_calls()] == [aliased.id]
    assert [call.op for call in calls_in("adamw_second_step_in_place")] == ["ttnn.moreh_adamw"] * 2


@pytest.fixture(scope="module")
def simulator():
    with Runner(RunOptions(target="sim")) as runner:
        yield runner


@needs("sim")
@pytest.mark.parametrize(
    "name",
    [
        "where_after_other_broadcast",
        "add_of_dram_shards_after_shorter",
        "where_of_shards_twice",
        "typecast_after_reciprocal",
        "attention_after_reading_the_maximum",
    ],
)
def test_a_fault_of_context_is_wrong_with_its_cause(calls_in, simulator, name):
    result = simulator.run(calls_in(name)[-1]).result
    assert result.outcome == "wrong" and result.signature_parts.context, result.message


@needs("sim")
def test_the_gradient_of_repeat_has_the_wrong_shape(calls_in, simulator):
    result = simulator.run(calls_in("repeat_gradient_of_channels")[-1]).result
    assert result.outcome == "wrong" and result.has("shape"), result.message


@needs("sim")
@pytest.mark.parametrize(
    ("name", "outcomes"),
    [
        ("batch_norm_after_shared_statistics", {"pass"}),
        ("adamw_second_step_in_place", {"pass"}),
    ],
)
def test_every_call_of_a_sound_script_is_right(calls_in, simulator, name, outcomes):
    first, second = (simulator.run(call).result for call in calls_in(name))
    assert {first.outcome, second.outcome} <= outcomes, (first.message, second.message)
