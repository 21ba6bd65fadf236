"""Importing tt-metal's traces of ttnn calls, and torch.profiler's."""

import gzip
import json
import os
import sys
from contextlib import suppress

import pytest
import torch
from harness import ROOT, needs, opvary
from hypothesis import given, settings
from hypothesis import strategies as st

from opvary.cli import main
from opvary.errors import UserError
from opvary.inputs.validation import TorchValidator
from opvary.inputs.variation_file import parse_variation_file, read_variation_file
from opvary.interop.importing import import_file

SAMPLE = ROOT.parent / "shared" / "samples" / "ttnn-traces" / "ttnn_operations_master.json"
SHARDS = {
    "type": "MemoryConfig",
    "memory_layout": "WIDTH_SHARDED",
    "buffer_type": "L1",
    "grid": [[0, 0, 1, 0]],
    "shard_shape": [32, 32],
}


def old_tensor(*shape):
    memory = {"memory_layout": "TensorMemoryLayout::INTERLEAVED", "buffer_type": "BufferType::L1"}
    form = {"dtype": "DataType::BFLOAT8_B", "memory_config": memory | {"shard_spec": "std::nullopt"}}
    spec = {"logical_shape": shape, "tensor_layout": form}
    return {"Tensor": {"tensor_spec": spec, "storage_type": "StorageType::DEVICE", "layout": "Layout::TILE"}}


def new_tensor(*shape, placement="PlacementReplicate", shards=None):
    layout = "WIDTH_SHARDED" if shards else "INTERLEAVED"
    memory = {"memory_layout": f"TensorMemoryLayout.{layout}", "buffer_type": "BufferType.L1"}
    return {
        "type": "ttnn.Tensor",
        "original_shape": shape,
        "original_dtype": "DataType.BFLOAT16",
        "layout": "Layout.TILE",
        "storage_type": "StorageType.DEVICE",
        "memory_config": memory | {"shard_spec": shards or "None"},
        "tensor_placement": {"mesh_device_shape": "[1, 2]", "placement": f"['{placement}']"},
    }


UNPARSED = (
    '{"arg5": {"MemoryConfig":{"memory_layout":"TensorMemoryLayout::WIDTH_SHARDED","buffer_type":"BufferType::L1",'
    '"shard_spec":{"grid":[{"x":0,"y":0} - {"x":1,"y":0}],"shape":"{32, 32}",'
    '"orientation":"ShardOrientation::ROW_MAJOR"},"nd_shard_spec":"std::nullopt"}}}'
)
OLD_LINEAR = [
    {"arg0": old_tensor(1, 1, 32, 64)},
    {"arg1": old_tensor(1, 1, 64, 64)},
    *({"arg2": "nullopt"}, {"arg3": "0"}, {"arg4": "1"}),
    {"UnparsedElement": {"error": "Expecting ',' delimiter", "element_info": UNPARSED}},
    *(
        {"arg6": "DataType::BFLOAT16"},
        {"arg7": "nullopt"},
        {"arg8": "[ unsupported type , std::optional<Unary>]"},
    ),
]
OLD = {"operations": {"ttnn::linear": {"configurations": [{"arguments": OLD_LINEAR, "source": "a.py"}]}}}
NEW_SHARDS = {
    "grid": [{"start": {"x": 0, "y": 0}, "end": {"x": 1, "y": 0}}],
    "shape": [32, 32],
    "orientation": "ShardOrientation.ROW_MAJOR",
}
RUNS = [{"source": "b.py", "count": 3, "machine_info": {"board_type": "Wormhole"}}]
NEW_CALLS = {
    "ttnn.typecast": {
        "arg0": new_tensor(32, 64, shards=NEW_SHARDS),
        "dtype": {"type": "DataType", "repr": "DataType.BFLOAT4_B"},
    },
    "ttnn.softmax": {"arg0": new_tensor(32, 64, placement="PlacementShard(0)"), "arg1": 0},
    "ttnn.no_such_op": {"arg0": new_tensor(32, 64)},
}
NEW = {
    "operations": {
        op: {"configurations": [{"arguments": arguments, "executions": RUNS}]}
        for op, arguments in NEW_CALLS.items()
    }
}


def imported(tmp_path, content, name="master.json"):
    (tmp_path / name).write_text(json.dumps(content), encoding="utf-8")
    return import_file(tmp_path / name).file.variations


def test_an_old_master_file_is_repaired_and_says_what_it_lost(tmp_path):
    (linear,) = imported(tmp_path, OLD)
    args = linear.to_json()["args"]
    assert args["input_tensor_a"] == {
        "shape": [1, 1, 32, 64],
        "dtype": "bfloat8_b",
        "layout": "tile",
        "memory": "l1",
    }
    assert (args["transpose_b"], args["dtype"], args["memory_config"]) == (True, "bfloat16", SHARDS)
    assert linear.notes == ("the trace lost activation; ttnn's default stands in",)


def test_a_new_master_file_keeps_shards_counts_chip_and_mesh(tmp_path):
    cast, softmax, unknown = imported(tmp_path, NEW)
    assert (cast.args["dtype"], cast.args["input_tensor"].memory.to_json()) == ("bfloat4_b", SHARDS)
    assert (cast.calls, cast.modules, cast.device.chip, cast.device.mesh) == (
        3,
        {"b.py": 3},
        "wormhole",
        None,
    )
    assert (softmax.args["dim"], softmax.device.mesh) == (0, (1, 2))
    assert "not one of ttnn's operations" in unknown.incomplete
    assert main(["import", str(tmp_path / "master.json"), "--one-chip", "-o", str(tmp_path / "out")]) == 0
    assert read_variation_file(tmp_path / "out" / "master.json").variations[1].device.mesh is None


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_master_file_reads_the_same_however_it_was_saved(tmp_path, encoding):
    text = f"Traced today\n\n```json\n{json.dumps(NEW, indent=1)}\n```\n".replace("\n", "\r\n")
    (tmp_path / "saved").mkdir()
    (tmp_path / "saved" / "master.json").write_bytes(text.encode(encoding))
    assert import_file(tmp_path / "saved" / "master.json").file.variations == imported(tmp_path, NEW)


@pytest.mark.skipif(not SAMPLE.exists(), reason="the public samples are absent")
def test_no_configuration_of_the_sample_is_lost():
    found = import_file(SAMPLE)
    assert (found.rows, found.complete, found.merged) == (1079, 1052, 0)
    assert {variation.op for variation in found.file.variations if variation.incomplete} == {
        "ttnn.experimental.all_gather_async"
    }


@needs("dry")
def test_a_folder_that_ttnns_own_tracer_wrote(tmp_path):
    slowly = os.environ | {"TTNN_CONFIG_OVERRIDES": '{"enable_fast_runtime_mode": false}'}
    program = ROOT / "tests" / "ops" / "traced_program.py"
    done = opvary("exec", "--target", "dry", "--", sys.executable, program, cwd=tmp_path, env=slowly)
    assert done.returncode == 0, done.stderr
    (folder,) = tmp_path.rglob("operation_parameters")
    (folder / "99_ttnn_add_cut.json").write_text('{"operation_name": "ttnn.add", "ar')
    move, linear, multiply, reshape, cut = import_file(folder).file.variations
    assert move.args["memory_config"].to_json() == linear.args["input_tensor_a"].memory.to_json() == SHARDS
    assert linear.args["program_config"]["compute_with_storage_grid_size"] == [2, 1]
    assert linear.notes == ("the trace lost compute_kernel_config; ttnn's default stands in",)
    assert (multiply.calls, multiply.args["input_tensor_a_activations"][0]["op_type"]) == (2, "SILU")
    assert reshape.args["shape"] == [1, 2, 32, 32]
    assert "not the record of a call" in cut.incomplete


def profiled(path, *, record_shapes=True):
    x, weight = torch.ones(2, 3, 8, 8), torch.ones(4, 3, 3, 3)
    with torch.profiler.profile(record_shapes=record_shapes) as profile:
        y = torch.nn.functional.conv2d(x, weight, stride=2, padding=1).relu().relu()
        y = torch.nn.functional.gelu(torch.cat([y, y], 1) * 3).softmax(1)
        torch.nn.functional.linear(y.flatten(1), weight.new_empty(5, 128))
    profile.export_chrome_trace(str(path))
    return path


@pytest.fixture(scope="module")
def profile(tmp_path_factory):
    return profiled(tmp_path_factory.mktemp("profile") / "trace.json")


def test_a_profile_gives_the_calls_that_a_capture_would(profile):
    found = {
        variation.op.split(".")[1]: variation
        for variation in import_file(profile, check=TorchValidator()).file.variations
    }
    assert list(found) == [
        "convolution",
        "relu",
        "cat",
        "mul",
        "gelu",
        "_softmax",
        "view",
        "new_empty",
        "t",
        "mm",
    ]
    assert not any(variation.incomplete for variation in found.values())
    assert (found["convolution"].args["stride"], found["relu"].calls, found["cat"].args["dim"]) == (
        [2, 2],
        2,
        1,
    )
    assert found["mm"].args["mat2"].to_json() == {"shape": [128, 5], "dtype": "float32", "stride": [1, 128]}
    assert {name for name, variation in found.items() if variation.notes} == {"mul", "gelu"}


def test_a_zipped_profile_reads_the_same(profile, tmp_path):
    (tmp_path / "trace.json.gz").write_bytes(gzip.compress(profile.read_bytes()))
    ids = [
        [variation.id for variation in import_file(path).file.variations]
        for path in (profile, tmp_path / "trace.json.gz")
    ]
    assert ids[0] == ids[1]


def test_a_profile_without_shapes_says_how_to_get_them(tmp_path):
    with pytest.raises(UserError, match="record_shapes=True"):
        import_file(profiled(tmp_path / "trace.json", record_shapes=False))


@pytest.mark.parametrize("name", ["model.pt2", "model.py"])
def test_a_program_gets_a_pointer_to_capture(tmp_path, name):
    (tmp_path / name).write_bytes(b"PK\3\4")
    with pytest.raises(UserError, match=f"opvary capture .*{name}"):
        import_file(tmp_path / name)


def damaged(value, steps, scrap):
    if not (steps and value and isinstance(value, dict | list | tuple)):
        return scrap
    copy = dict(value) if isinstance(value, dict) else list(value)
    key = list(copy)[steps[0] % len(copy)] if isinstance(copy, dict) else steps[0] % len(copy)
    copy[key] = damaged(copy[key], steps[1:], scrap)
    return copy


SCRAPS = [
    None,
    True,
    -1,
    1e300,
    10**30,
    "",
    "{[(",
    "X(",
    "a=",
    "::",
    [],
    {},
    [[1]],
    {"type": 3},
    {"x": []},
    "9" * 5000,
]
EVENT = {"cat": "cpu_op", "name": "aten::sum", "pid": 1, "tid": 1, "ts": 1, "dur": 2}
INPUTS = {
    "Input type": ["float", "ScalarList", "Scalar", "Scalar"],
    "Input Dims": [[2, 3], [], [], []],
    "Input Strides": [[3, 1], [], [], []],
    "Concrete Inputs": ["", "[1]", "False", "6"],
}


@settings(max_examples=600, derandomize=True, deadline=None)
@given(
    st.sampled_from([OLD, NEW, {"traceEvents": [EVENT | {"args": INPUTS}]}]),
    st.lists(st.integers(0, 12), min_size=2, max_size=12),
    st.sampled_from(SCRAPS),
)
def test_damage_gives_a_refusal_or_a_file_that_reads_back(tmp_path_factory, clean, steps, scrap):
    path = tmp_path_factory.getbasetemp() / "damaged.json"
    path.write_text(json.dumps(damaged(clean, steps, scrap)))
    file = None
    with suppress(UserError):
        file = import_file(path).file
    if file:
        assert [variation.id for variation in parse_variation_file(file.text(), path).variations] == [
            variation.id for variation in file.variations
        ]
