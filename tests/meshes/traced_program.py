"""Makes calls on eight chips under ttnn's tracer and its graph capture, in the current folder."""

import os

os.environ["TTNN_CONFIG_OVERRIDES"] = '{"enable_fast_runtime_mode": false}'

import torch
import ttnn
from ttnn import operation_tracer

ttnn.set_fabric_config(ttnn.FabricConfig.FABRIC_1D)
device = ttnn.open_mesh_device(ttnn.MeshShape(1, 8))
mapper = ttnn.ShardTensorToMesh(device, dim=3)
x = ttnn.from_torch(
    torch.zeros(1, 1, 32, 256).bfloat16(), layout=ttnn.TILE_LAYOUT, device=device, mesh_mapper=mapper
)
cores = ttnn.CoreRangeSet([ttnn.CoreRange(ttnn.CoreCoord(0, 0), ttnn.CoreCoord(7, 7))])
barrier, *semaphores = (ttnn.create_global_semaphore(device, cores, 0) for _ in range(4))

operation_tracer.enable_tracing(True)
ttnn.graph.begin_graph_capture(ttnn.graph.RunMode.NO_DISPATCH)
ttnn.relu(x)
whole = ttnn.experimental.all_gather_async(
    x,
    3,
    1,
    device,
    ttnn.Topology.Linear,
    semaphores[:2],
    barrier_semaphore=barrier,
    subdevice_id=ttnn.SubDeviceId(0),
)
ttnn.experimental.reduce_scatter_minimal_async(
    whole, dim=3, multi_device_global_semaphore=semaphores, topology=ttnn.Topology.Linear
)
ttnn.broadcast(x, ttnn.MeshCoordinate(0, 3))
ttnn.graph.end_graph_capture_to_file("mesh.json")
ttnn.close_mesh_device(device)
