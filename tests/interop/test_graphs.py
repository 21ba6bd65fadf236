"""Importing ttnn's graph captures and current tracer files, and refusing the formats that lack the calls."""

import json
import shutil
from pathlib import Path

import pytest

from opvary.cli import main
from opvary.errors import UserError
from opvary.interop.importing import import_file

FIXTURES = Path(__file__).with_name("fixtures")
GRAPH, ARGUMENTS = FIXTURES / "graph/block.json", FIXTURES / "graph/block.python_io.json"
OPS = "relu multiply add matmul linear softmax permute reshape Tensor.__getitem__ to_layout concat matmul"


def calls_in(path):
    return import_file(path).file.variations


@pytest.mark.parametrize("path", [GRAPH, ARGUMENTS])
def test_a_graph_with_its_arguments_gives_every_call_of_the_program(path):
    calls = calls_in(path)
    assert [call.op.removeprefix("ttnn.") for call in calls] == OPS.split()
    assert [call.incomplete for call in calls] == [None] * len(calls)
    assert {call.device.chip for call in calls} == {"blackhole"}
    _, multiply, add, matmul, linear, *_, concat, refused = calls
    assert multiply.args["input_tensor_b"] == 0.5
    assert add.args["input_tensor_b"].same_as == "input_tensor_a"
    assert add.args["memory_config"]["shard_shape"] == [32, 64]
    assert matmul.args["program_config"]["compute_with_storage_grid_size"] == [2, 1]
    assert linear.args["compute_kernel_config"]["math_fidelity"] == "HiFi2"
    assert [tensor.shape for tensor in concat.args["tensors"]] == [(1, 1, 64, 64)] * 2
    assert refused.args["input_tensor_a"].dtype == "bfloat8_b"


def test_a_graph_alone_is_incomplete_where_it_lacks_arguments(tmp_path):
    nodes = json.loads(GRAPH.read_text())["graph"]
    # In this release, a call that raised never ends. Repeat the graph, so that calls follow that one.
    (tmp_path / "nodes.json").write_text(json.dumps(nodes + nodes))
    relu, *others = calls_in(tmp_path / "nodes.json")
    assert (relu.op, relu.incomplete, relu.calls) == ("ttnn.relu", None, 2)
    assert all("nodes.python_io.json" in call.incomplete for call in others)
    assert others[2].args["input_tensor_b"].dtype == "bfloat8_b"


def test_arguments_alone_name_what_was_not_printed(tmp_path):
    calls = calls_in(Path(shutil.copy(ARGUMENTS, tmp_path)))
    assert {call.op: call.incomplete for call in calls if call.incomplete} == {
        "ttnn.linear": "the trace lost compute_kernel_config",
        "ttnn.concat": "the trace lost tensors, which has no default",
    }


def test_a_folder_with_both_files_is_one_import(tmp_path):
    assert main(["import", str(GRAPH.parent), "-o", str(tmp_path)]) == 0
    assert [path.name for path in tmp_path.iterdir()] == ["block.json"]


@pytest.mark.parametrize("release", ["0.76.0", "0.81.1"])
def test_tracer_files_without_addresses(release):
    add, matmul, linear = calls_in(FIXTURES / f"tracer-{release}")
    assert not (add.incomplete or matmul.incomplete or linear.incomplete)
    assert add.args["input_tensor_a"].memory["shard_shape"] == [32, 64]
    assert matmul.args["program_config"]["per_core_M"] == 1
    if release == "0.76.0":
        assert linear.notes == ("the trace lost compute_kernel_config; ttnn's default stands in",)
    else:
        assert linear.args["compute_kernel_config"]["math_fidelity"] == "HiFi2"


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("OP CODE,OP TYPE,GLOBAL CALL COUNT,ATTRIBUTES\nHalo,tt_dnn_device,1,{}\n", "a tracy ops CSV"),
        (
            'module {\n  %1 = "ttnn.relu"(%0) : (tensor<32x32xbf16>) -> tensor<32x32xbf16>\n}\n',
            "TTNN-dialect MLIR",
        ),
    ],
)
def test_a_format_without_the_calls_is_named(tmp_path, text, name):
    (tmp_path / "file").write_text(text)
    with pytest.raises(UserError, match=f"this is {name}.*opvary exec --capture"):
        import_file(tmp_path / "file")
