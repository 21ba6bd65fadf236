"""`custom::add_3` as a Metalium program on one core: a reader, a compute kernel and a writer."""

import math
from pathlib import Path
from typing import Any

import ttnn

from opvary import Decline, kernel

TILE_BYTES = 32 * 32 * 2
BUFFERS = (0, 1, 2, 16)  # circular buffers for a, b, c and the sum; the C++ uses the same numbers


@kernel("custom.add_3.default")
def add_3(a: ttnn.Tensor, b: ttnn.Tensor, c: ttnn.Tensor, *, device: Any) -> ttnn.Tensor:
    inputs = [a, b, c]
    expected = (a.shape, ttnn.bfloat16, ttnn.TILE_LAYOUT)
    if any((tensor.shape, tensor.dtype, tensor.layout) != expected for tensor in inputs):
        raise Decline("it takes three bfloat16 tensors of one shape, in tiles")
    total = ttnn.empty(a.shape, dtype=a.dtype, layout=a.layout, device=device)
    tiles = math.prod(a.padded_shape) // (32 * 32)
    core = ttnn.CoreCoord(0, 0)
    cores = ttnn.CoreRangeSet([ttnn.CoreRange(core, core)])

    def stage(source: str, tensors: list[ttnn.Tensor], config: Any) -> Any:
        arguments = ttnn.RuntimeArgs()
        arguments[core.x][core.y] = [tiles, *(tensor.buffer_address() for tensor in tensors)]
        return ttnn.KernelDescriptor(
            kernel_source=str(Path(__file__).with_name(source)),
            core_ranges=cores,
            compile_time_args=[
                arg for tensor in tensors for arg in ttnn.TensorAccessorArgs(tensor).get_compile_time_args()
            ],
            runtime_args=arguments,
            config=config,
        )

    def buffer(index: int) -> Any:
        pages = ttnn.CBFormatDescriptor(buffer_index=index, data_format=ttnn.bfloat16, page_size=TILE_BYTES)
        return ttnn.CBDescriptor(total_size=2 * TILE_BYTES, core_ranges=cores, format_descriptors=[pages])

    program = ttnn.ProgramDescriptor(
        kernels=[
            stage("reader.cpp", inputs, ttnn.ReaderConfigDescriptor()),
            stage("compute.cpp", [], ttnn.ComputeConfigDescriptor(fp32_dest_acc_en=True)),
            stage("writer.cpp", [total], ttnn.WriterConfigDescriptor()),
        ],
        semaphores=[],
        cbs=[buffer(index) for index in BUFFERS],
    )
    return ttnn.generic_op([*inputs, total], program)
