"""Capturing programs in plain ttnn, and replaying their calls."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path
from textwrap import dedent

import pytest
from harness import ROOT, needs, opvary, save_variations, tensor

from opvary.cli import main
from opvary.data.variation import Variation
from opvary.inputs.variation_file import find_variation_files, load_variations, read_variation_file
from opvary.ops import canonical
from opvary.runner.options import RunOptions
from opvary.runner.runner import Runner

HERE = Path(__file__).parent
FIELD = ROOT / "tests" / "field" / "ttnn"
FIELD_OUTCOMES = {
    "addcdiv_into_output": {"wrong"},
    "cache_update_38_users": {"wrong"},
    "add_of_narrow_shards": {"rejected"},
    "matmul_on_a_grid": {"imprecise"},
    "decode_attention": {"pass", "imprecise"},
    "less_than_uint16": {"pass"},
    "layer_norm_in_rows": {"hang"},
}
pytestmark = needs("dry")


def program(folder, source, name="program.py"):
    (folder / name).write_text(dedent(source))
    return name


def ttnn_call(op, device=None, schema=None, **args):
    return canonical(Variation.from_json({"op": op, "args": args, "device": device, "schema": schema}))


@pytest.fixture(scope="module")
def captured(tmp_path_factory):
    """A user's pytest run: the field cases, the examples, a network, and a child process that dies."""
    folder = tmp_path_factory.mktemp("captured")
    files = [FIELD / f"{name}.py" for name in FIELD_OUTCOMES]
    examples = ROOT / "examples" / "ttnn"
    functions = [
        (str(file), "run") for file in (*files, HERE / "ported_network.py", examples / "conv_block.py")
    ]
    functions += [(str(examples / "decoder_layer.py"), name) for name in ("prefill", "decode")]
    program(
        folder,
        """
        import os, torch, ttnn
        device = ttnn.open_mesh_device(ttnn.MeshShape(1, 1), trace_region_size=65536)
        x = ttnn.ones([32, 96], layout=ttnn.TILE_LAYOUT, device=device)
        trace = ttnn.begin_trace_capture(device)
        ttnn.sin(x)
        ttnn.end_trace_capture(device, trace)
        ttnn.execute_trace(device, trace)
        ttnn.wait_for_event(0, ttnn.record_event(device, 0))

        @ttnn.register_python_operation(name="ttnn.own")
        def own(x):
            return ttnn.multiply(x, 3.0, output_tensor=ttnn.add_(x, 1.0))

        own(x)
        object.__setattr__(ttnn.cos, "function", lambda *_: os.abort())
        ttnn.cos(x)
        """,
        "dying.py",
    )
    program(
        folder,
        f"""
        import runpy, subprocess, sys, pytest, ttnn

        @pytest.fixture(scope="module")
        def device():
            opened = ttnn.open_device(device_id=0, l1_small_size=32768)
            yield opened
            ttnn.close_device(opened)

        def test_child():
            subprocess.run([sys.executable, "dying.py"])

        @pytest.mark.parametrize(("file", "name"), {functions})
        def test_port(file, name, device):
            runpy.run_path(file)[name](device)
        """,
        "test_port.py",
    )
    words = ("exec", "--target", "dry", "--capture", "calls.json", "--", sys.executable, "-m", "pytest", "-q")
    done = opvary(*words, cwd=folder)
    assert "1 failed, 11 passed" in done.stdout, done.stdout + done.stderr
    return done, read_variation_file(folder / "calls.json")


def made_in(file, name):
    return [call for call in file.variations if any(line.startswith(f"{name}.py:") for line in call.modules)]


def test_exec_gives_the_commands_status_and_says_what_it_did_not_see(captured):
    done, file = captured
    assert done.returncode == 1
    assert "not recorded: 1 call of ttnn.Tensor.reshape, at ported_network.py" in done.stderr
    assert file.about["unseen"]["ttnn.execute_trace"] == {"dying.py:8": 1}


def test_the_call_that_ends_a_child_process_is_in_the_file(captured):
    calls = made_in(captured[1], "dying")
    assert [call.name for call in calls] == ["ones", "sin", "add_", "multiply", "cos"]
    assert calls[-2].args["output_tensor"].same_as == "input_tensor_a"
    assert f"this call never returned: {calls[-1].id} at dying.py:17" in captured[0].stderr
    assert calls[-1].device.to_json() == {
        "chip": "blackhole",
        "grid": [11, 10],
        "dram_banks": 8,
        "params": {"trace_region_size": 65536, "l1_small_size": 0},
    }


def test_a_ported_network_is_recorded_as_it_was_written(captured):
    calls = made_in(captured[1], "ported_network")
    assert (len(calls), sum(call.calls for call in calls)) == (27, 39)
    uploaded, computed = (call.args["input_tensor"].observed for call in calls if call.name == "embedding")
    assert (uploaded.params, computed) == ((0, 65), None)
    assert [call.args["output_tensor"].same_as for call in calls if "output_tensor" in call.args] == [
        "input_tensor_a"
    ]


def test_the_bundled_set_is_what_its_examples_give(captured):
    made = made_in(captured[1], "decoder_layer") + made_in(captured[1], "conv_block")
    assert {call.id for call in made} == {call.id for call in load_variations(find_variation_files(["ttnn"]))}


def test_replay_on_the_mock(captured):
    x = tensor(32, 384)
    banks = {"type": "MemoryConfig", "memory_layout": "WIDTH_SHARDED", "buffer_type": "DRAM"}
    banks |= {"grid": [[0, 0, 11, 0]], "shard_shape": [32, 32]}
    wide = {"type": "CoreGrid", "x": 14, "y": 1}
    unrunnable = {
        "captured for wormhole: it needs 12 DRAM banks, and blackhole has 8": ttnn_call(
            "ttnn.relu", {"chip": "wormhole"}, input_tensor=x | {"memory": banks}
        ),
        "captured for another board: it needs a grid of 14x1 cores, and p150 has 11x10": ttnn_call(
            "ttnn.matmul", input_tensor_a=x, input_tensor_b=tensor(384, 32), core_grid=wide
        ),
        "ttnn.decorators.sys.exit is not one of the operations that this ttnn registers": ttnn_call(
            "ttnn.decorators.sys.exit", schema="()"
        ),
    }
    with Runner(RunOptions(target="dry", no_retry=True)) as runner:
        results = [runner.run(call).result for call in captured[1].variations]
        assert [runner.run(call).result.message for call in unrunnable.values()] == list(unrunnable)
    assert [(result.id, result.outcome) for result in results if result.outcome != "accepted"] == [
        ("add-860159446856", "rejected")
    ]


@needs("sim")
@pytest.mark.parametrize("names", [list(FIELD_OUTCOMES)[:-1], list(FIELD_OUTCOMES)[-1:]])
def test_the_field_cases_on_the_simulator(captured, names):
    timeout = 30 if FIELD_OUTCOMES[names[0]] == {"hang"} else None
    with Runner(RunOptions(target="sim", no_retry=True, case_timeout=timeout)) as runner:
        for name in names:
            (variation,) = made_in(captured[1], name)
            result = runner.run(variation).result
            assert result.outcome in FIELD_OUTCOMES[name], (name, result.message)
            assert result.has("unwritten") == (name == "addcdiv_into_output")


def test_a_with_block(tmp_path):
    name = program(
        tmp_path,
        """
        import os, warnings, opvary, torch

        with warnings.catch_warnings(record=True) as caught, opvary.capture():
            import ttnn
            host = ttnn.to_layout(ttnn.from_torch(torch.randn(32, 32).bfloat16()), ttnn.TILE_LAYOUT)
        print(caught[-1].message)
        device = ttnn.open_device(device_id=0)
        with opvary.capture() as calls:
            torch.nn.ReLU()(torch.randn(2))
            x = 2 * ttnn.to_device(host, device)
            cache, new = (ttnn.reshape(x, shape) for shape in ([1, 1, 32, 32], [1, 1, 32, 32]))
            for step in range(40):
                ttnn.update_cache(cache, new[:, :, :1], step)
            try:
                ttnn.linear(x, x, global_cb=warnings.catch_warnings())
            except TypeError:
                pass
        calls.save("whole.json")
        ttnn.exp(x)
        with opvary.capture(output="cut.json"):
            ttnn.neg(x)
            os._exit(0)
        """,
    )
    done = opvary("exec", "--target", "dry", "--", sys.executable, "-u", name, cwd=tmp_path)
    assert "holds no device work" in done.stdout, done.stderr
    whole, cut = (read_variation_file(tmp_path / file).variations for file in ("whole.json", "cut.json"))
    assert [call.op for call in whole[:2]] == ["aten.relu.default", "ttnn.multiply"]
    updates = [call for call in whole if call.name == "update_cache"]
    assert ([call.args["update_idx"] for call in updates], sum(call.calls for call in updates)) == (
        [0, 20, 39],
        40,
    )
    assert whole[-1].incomplete == "a catch_warnings cannot be written down"
    assert [(call.op, call.modules) for call in cut] == [("ttnn.neg", {"program.py:22": 1})]


def test_a_function_that_ttnn_stops_is_captured_up_to_that_call(tmp_path, capfd):
    file = tmp_path / "add.json"
    assert main(["capture", f"ttnn:{FIELD}/add_of_narrow_shards.py:run", "-o", str(file)]) == 0
    assert "run raised RuntimeError at add_of_narrow_shards.py:15: TT_FATAL" in capfd.readouterr().err
    assert [call.id for call in read_variation_file(file).variations] == ["add-860159446856"]


def test_exec_on_the_model_target_keeps_a_users_own_sitecustomize(tmp_path):
    program(tmp_path, "import builtins; builtins.OWN = 7", "sitecustomize.py")
    code = "import sys, ttnn; sys.exit(OWN if ttnn.open_device().arch() == 'blackhole' else 1)"
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), str(ROOT / "src")])}
    assert (
        opvary("exec", "--target=model", "--", sys.executable, "-c", code, cwd=tmp_path, env=env).returncode
        == 7
    )


def test_a_command_that_fails_at_once_replaces_no_file(tmp_path, capsys):
    file = save_variations(tmp_path / "calls.json", [ttnn_call("ttnn.relu", input_tensor=tensor(32))])
    earlier = file.read_text()
    assert main(["exec", "--target=dry", "--capture", str(file), "--", "true"]) == 0
    assert main(["exec", "--target=dry", "--capture", str(file), "--", "false"]) == 1
    assert "holds no device work" in capsys.readouterr().err
    assert main(["exec", "--target=dry", "--capture", str(file), "--", "no-such-program"]) == 2
    assert file.read_text() == earlier


def test_a_command_that_hangs_in_a_call_is_stopped_and_the_call_is_kept(tmp_path):
    name = program(
        tmp_path,
        """
        import json, os, pathlib, signal, time
        from opvary.capture.ttnn_calls.journal import JournalWriter
        from opvary.data.tensor import TensorSpec
        from opvary.data.variation import Variation

        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # as inside ttnn, where Python handles no signal
        journal = JournalWriter(pathlib.Path(json.loads(os.environ["OPVARY_EXEC"])["journal"]))
        journal.record_call(Variation("ttnn.relu", {"input_tensor": TensorSpec((32,), "bfloat16")}), "port.py:7")
        while not os.path.exists("calls.json"):
            time.sleep(0.1)
        os.kill(os.getppid(), signal.SIGTERM)
        time.sleep(600)
        """,
    )
    done = opvary("exec", "--target=dry", "--capture=calls.json", "--", sys.executable, name, cwd=tmp_path)
    assert done.returncode == 128 + 9
    assert re.search(r"this call never returned: relu-\d+ at port.py:7", done.stderr)
    file = read_variation_file(tmp_path / "calls.json")
    assert ([variation.op for variation in file.variations], file.about["finished"]) == (["ttnn.relu"], False)


def test_every_config_class_is_rebuilt_exactly_and_no_damage_aborts(tmp_path):
    done = subprocess.run(
        [sys.executable, HERE / "round_trip.py"], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]
    counts = json.loads(done.stdout.splitlines()[-1])
    assert counts["tried"] >= 800 and counts["refused"] > 600 and counts["is_current"]
