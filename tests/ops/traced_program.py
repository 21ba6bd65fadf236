"""Makes some ttnn calls under tt-metal's own tracer, which writes them under the current folder."""

import torch
import ttnn
import ttnn.operation_tracer

device = ttnn.open_device(device_id=0)
ttnn.graph.begin_graph_capture(ttnn.graph.RunMode.NO_DISPATCH)
x = ttnn.from_torch(torch.ones(1, 1, 32, 64), dtype=ttnn.bfloat16, layout=ttnn.TILE_LAYOUT, device=device)
w = ttnn.from_torch(torch.ones(64, 64), dtype=ttnn.bfloat8_b, layout=ttnn.TILE_LAYOUT, device=device)
halves = ttnn.create_sharded_memory_config([32, 64], ttnn.CoreGrid(y=1, x=2), ttnn.ShardStrategy.WIDTH)
program = ttnn.MatmulMultiCoreReuseMultiCast1DProgramConfig(
    compute_with_storage_grid_size=(2, 1),
    in0_block_w=1,
    out_subblock_h=1,
    out_subblock_w=1,
    per_core_M=1,
    per_core_N=1,
    fuse_batch=True,
    fused_activation=None,
    mcast_in0=True,
)
precise = ttnn.WormholeComputeKernelConfig(math_fidelity=ttnn.MathFidelity.HiFi4)
ttnn.operation_tracer.enable_tracing(True)
y = ttnn.to_memory_config(x, halves)
ttnn.linear(y, w, program_config=program, memory_config=halves, compute_kernel_config=precise)
for _ in range(2):
    ttnn.multiply(x, x, input_tensor_a_activations=[ttnn.UnaryOpType.SILU], dtype=ttnn.bfloat8_b)
ttnn.reshape(x, (1, 2, 32, 32))
ttnn.operation_tracer.enable_tracing(False)
ttnn.graph.end_graph_capture()
ttnn.close_device(device)
