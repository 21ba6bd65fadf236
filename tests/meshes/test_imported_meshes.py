"""Meshes, placements and semaphores in tt-metal's traces and graph captures."""

import json
import sys
from pathlib import Path

import pytest
from harness import needs, opvary, results_in, save_variations

from opvary.cli import main
from opvary.data.tensor import Config
from opvary.inputs.variation_file import read_variation_file
from opvary.interop.importing import import_file

SEMAPHORE = Config("global_semaphore")
GATHER = "ttnn.experimental.all_gather_async"
RING = {"type": "Topology", "repr": "Topology.Ring"}


def traced(placement="['PlacementReplicate', 'PlacementShard(-1)']", distribution="[4, 8]", mesh="[4, 8]"):
    tensor = {
        "type": "ttnn.Tensor",
        "original_shape": [1, 1, 128, 384],
        "original_dtype": "DataType.BFLOAT16",
        "layout": "Layout.TILE",
    }
    where = {"distribution_shape": distribution, "mesh_device_shape": mesh, "placement": placement}
    return tensor | {"tensor_placement": where} if mesh else tensor


def master_file(tmp_path, calls, **machine):
    executions = [{"source": "demo.py", "machine_info": {"board_type": "Wormhole", **machine}}]
    operations = {
        op: {"configurations": [{"arguments": arguments, "executions": executions}]}
        for op, arguments in calls.items()
    }
    (tmp_path / "master.json").write_text(json.dumps({"operations": operations}))
    return tmp_path / "master.json"


def imported(tmp_path, op, arguments, **machine):
    (variation,) = import_file(master_file(tmp_path, {op: arguments}, **machine)).file.variations
    return variation


@pytest.mark.parametrize(
    ("tensor", "mesh", "placement"),
    [
        (traced(), (4, 8), (None, 3)),
        (traced("['PlacementShard(2)', 'PlacementShard(3)']"), (4, 8), (2, 3)),
        (traced("['PlacementShard(0)']", "[32]"), (4, 8), (0, 0)),
        (traced("['PlacementShard(3)']", "[8]", "[1, 8]"), (1, 8), (None, 3)),
        (traced("['PlacementReplicate']", "[32]"), None, None),
        (traced("['PlacementShard(3)']", "[1]", "[1, 1]"), None, None),
    ],
)
def test_a_master_file_keeps_placements(tmp_path, tensor, mesh, placement):
    relu = imported(tmp_path, "ttnn.relu", {"arg0": tensor})
    assert (relu.incomplete, relu.device.mesh, relu.args["input_tensor"].placement) == (None, mesh, placement)


def test_semaphores_that_a_master_file_leaves_out_are_supplied_with_a_note(tmp_path):
    device = {"type": "MeshDevice", "repr": "MeshDevice(4x8 grid, 32 devices)", "shape": [4, 8]}
    arguments = {"arg0": traced(), "dim": 3, "cluster_axis": 1, "mesh_device": device, "topology": RING}
    gather = imported(tmp_path, GATHER, arguments)
    assert (gather.device.mesh, gather.args["multi_device_global_semaphore"]) == ((4, 8), [SEMAPHORE] * 2)
    assert gather.notes == (
        "the trace lost multi_device_global_semaphore; new semaphores, zero on every core, stand in",
    )
    # Nothing says how many this op needs.
    strided = imported(tmp_path, "ttnn.experimental.strided_all_gather_async", {"arg0": traced(), "dim": 3})
    assert "is missing" in strided.incomplete


def test_a_collective_takes_the_machines_mesh_or_else_is_incomplete(tmp_path):
    arguments = {"arg0": traced(mesh=None), "dim": 3}
    assert imported(tmp_path, GATHER, arguments, mesh_device_shape=[1, 2]).device.mesh == (1, 2)
    assert "whose shape the trace does not give" in imported(tmp_path, GATHER, arguments).incomplete


def test_one_chip_drops_the_mesh_and_the_placements_of_all_but_collectives(tmp_path):
    calls = {"ttnn.rms_norm_pre_all_gather": {"arg0": traced()}, GATHER: {"arg0": traced(), "dim": 3}}
    assert main(["import", str(master_file(tmp_path, calls)), "--one-chip", "-o", str(tmp_path / "out")]) == 0
    variations = read_variation_file(tmp_path / "out/master.json").variations
    placed = [(variation.device.mesh, variation.args["input_tensor"].placement) for variation in variations]
    assert placed == [(None, None), ((4, 8), (None, 3))]


@needs("dry")
def test_a_galaxys_ring_of_four_links_is_valid(tmp_path):
    arguments = {"arg0": traced(), "dim": 3, "cluster_axis": 1, "num_links": 4, "topology": RING}
    save_variations(tmp_path / "calls.json", [imported(tmp_path, GATHER, arguments)])
    words = [f"--variations={tmp_path}/calls.json", f"--report-dir={tmp_path}/run"]
    assert main(["run", "--target=dry", "--mesh=4x8", *words]) == 0
    assert [result.outcome for result in results_in(tmp_path / "run").values()] == ["accepted"]


@needs("dry")
def test_ttnns_own_tracer_and_graph_give_the_same_calls_which_are_valid_on_their_mesh(tmp_path):
    program = Path(__file__).with_name("traced_program.py")
    done = opvary("exec", "--target=dry", "--mesh=1x8", "--", sys.executable, program, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    (folder,) = tmp_path.rglob("operation_parameters")
    from_graph, from_tracer = (import_file(path).file.variations for path in (tmp_path / "mesh.json", folder))
    assert [variation.id for variation in from_graph] == [variation.id for variation in from_tracer]
    relu, gather, scatter, broadcast = from_graph
    assert (relu.device.mesh, relu.args["input_tensor"].placement) == ((1, 8), (None, 3))
    assert (gather.args["barrier_semaphore"], gather.args["subdevice_id"]) == (
        SEMAPHORE,
        Config("SubDeviceId"),
    )
    assert scatter.args["multi_device_global_semaphore"] == [SEMAPHORE] * 3
    assert broadcast.args["sender_coord"] == [0, 3]

    save_variations(tmp_path / "calls.json", from_graph)
    words = [f"--variations={tmp_path}/calls.json", f"--report-dir={tmp_path}/run"]
    assert main(["run", "--target=dry", "--mesh=1x8", *words]) == 0
    assert [result.outcome for result in results_in(tmp_path / "run").values()] == ["accepted"] * 4
