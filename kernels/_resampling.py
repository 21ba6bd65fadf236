"""Linear resampling that ttnn has no op for, computed as one matmul with fixed weights for each axis.

Unlike torch, a matmul spreads a NaN or an infinity along its whole axis.
"""

from collections.abc import Callable, Sequence

import torch
import ttnn

from opvary import Decline

from ._movement import cast, constant, empty_result, is_empty, reshaped, tiles
from ._promotion import is_float

AxisOp = Callable[[torch.Tensor], torch.Tensor]


def weight_matrix(op: AxisOp, size: int) -> torch.Tensor:
    """Return the [size, new size] matrix of a linear torch op that takes [1, C, size]."""
    return op(torch.eye(size)[None])[0]


def resample(x: ttnn.Tensor, weights: Sequence[torch.Tensor]) -> ttnn.Tensor:
    """Multiply each of the last axes of `x` by its matrix in `weights`."""
    dtype, shape = x.dtype, [*list(x.shape)[: -len(weights)], *(matrix.shape[1] for matrix in weights)]
    if is_empty(shape):
        return empty_result(x, shape)
    if not is_float(dtype):  # torch rounds integers in its own way, and a float32 cannot hold them all
        raise Decline("ttnn has no pooling or interpolation of integers")
    # Partial results stay in float32, because torch's op does not round between axes.
    is_wormhole = "wormhole" in str(x.device().arch()).lower()  # HiFi4 corrupts some outputs there
    fidelity = ttnn.MathFidelity.HiFi3 if is_wormhole else ttnn.MathFidelity.HiFi4
    settings = ttnn.WormholeComputeKernelConfig(math_fidelity=fidelity, fp32_dest_acc_en=True)
    x = reshaped(tiles(x), [1, *x.shape][-max(len(x.shape), 2) :])
    for axis, matrix in zip(range(-1, -len(weights) - 1, -1), reversed(weights), strict=True):
        if torch.equal(matrix, torch.eye(matrix.shape[0])):
            continue
        table = constant(matrix, ttnn.float32, x, ttnn.TILE_LAYOUT)
        x = ttnn.matmul(_swap_with_last(cast(x, ttnn.float32), axis), table, compute_kernel_config=settings)
        x = _swap_with_last(x, axis)
    return reshaped(cast(x, dtype), shape)


def _swap_with_last(x: ttnn.Tensor, axis: int) -> ttnn.Tensor:
    return x if axis == -1 else ttnn.transpose(x, axis, -1)
