"""Two tensor-parallel MLP layers as LLM ports write them: with semaphores, a sub-device and persistent buffers."""

import torch
import ttnn


def run(device):
    torch.manual_seed(0)
    width, grid = 32 * device.get_num_devices(), device.compute_with_storage_grid_size()
    x = torch.randn(1, 1, 32, width).bfloat16()
    up, down = ((torch.randn(1, 1, width, width) / width**0.5).bfloat16() for _ in range(2))

    def cores(first_row, last_row):
        return ttnn.CoreRangeSet(
            [ttnn.CoreRange(ttnn.CoreCoord(0, first_row), ttnn.CoreCoord(grid.x - 1, last_row))]
        )

    def put(tensor, dim=None):
        mapper = ttnn.ReplicateTensorToMesh(device) if dim is None else ttnn.ShardTensorToMesh(device, dim)
        return ttnn.from_torch(tensor.bfloat16(), layout=ttnn.TILE_LAYOUT, device=device, mesh_mapper=mapper)

    manager = device.create_sub_device_manager(
        [ttnn.SubDevice([cores(0, 0)]), ttnn.SubDevice([cores(1, 6)])], 0
    )
    device.load_sub_device_manager(manager)
    workers = ttnn.SubDeviceId(1)
    device.set_sub_device_stall_group([workers])
    route = {"dim": 3, "num_links": 1, "topology": ttnn.Topology.Linear, "subdevice_id": workers}
    # Each layer has semaphores of its own.
    semaphores = [[ttnn.create_global_semaphore(device, cores(1, 6), 0) for _ in range(6)] for _ in range(2)]
    buffers = [put(torch.zeros(2, 1, 32, width)), put(torch.zeros(1, 1, 32, 32))]

    hidden, weights, expected = put(x, 3), (put(up, 3), put(down, 2)), x.double()
    for barrier, *others in semaphores:
        whole = ttnn.experimental.all_gather_async(
            hidden, multi_device_global_semaphore=others[:2], barrier_semaphore=barrier, **route
        )
        partial = ttnn.matmul(ttnn.relu(ttnn.matmul(whole, weights[0])), weights[1])
        hidden = ttnn.experimental.reduce_scatter_minimal_async(
            partial, persistent_output_buffers=buffers, multi_device_global_semaphore=others[2:], **route
        )
        expected = (expected @ up.double()).relu() @ down.double()
    ttnn.synchronize_device(device, sub_device_ids=[workers])
    result = ttnn.to_torch(hidden, mesh_composer=ttnn.ConcatMeshToTensor(device, 3))
    device.reset_sub_device_stall_group()
    device.clear_loaded_sub_device_manager()
    device.remove_sub_device_manager(manager)
    return result, expected
