"""Ops that mix the values along each axis with fixed weights, as one product for each axis.

For those that ttnn lacks. A product spreads a NaN or an infinity along its whole axis, which torch does not.
"""

from collections.abc import Callable, Sequence

import torch
import ttnn

from ._movement import cast, constant, is_empty, nothing, reshaped, tiles

Along = Callable[[torch.Tensor], torch.Tensor]


def weights_of(along: Along, size: int) -> torch.Tensor:
    """[size, new size]: what each place gives to each new one. `along` is torch's op on [1, C, size]."""
    return along(torch.eye(size)[None])[0]


def mixed(x: ttnn.Tensor, weights: Sequence[torch.Tensor]) -> ttnn.Tensor:
    """`weights` are for the last axes, in their order."""
    dtype, shape = x.dtype, [*list(x.shape)[: -len(weights)], *(matrix.shape[1] for matrix in weights)]
    if is_empty(shape):
        return nothing(x, shape)
    # Partial results stay in float32, since the steps are this lowering's own and not the op's.
    is_wormhole = "wormhole" in str(x.device().arch()).lower()  # where HiFi4 would corrupt single outputs
    fidelity = ttnn.MathFidelity.HiFi3 if is_wormhole else ttnn.MathFidelity.HiFi4
    settings = ttnn.WormholeComputeKernelConfig(math_fidelity=fidelity, fp32_dest_acc_en=True)
    x = reshaped(tiles(x), [1, *x.shape][-max(len(x.shape), 2) :])
    for axis, matrix in zip(range(-1, -len(weights) - 1, -1), reversed(weights), strict=True):
        if torch.equal(matrix, torch.eye(matrix.shape[0])):
            continue
        table = constant(matrix, ttnn.float32, x, ttnn.TILE_LAYOUT)
        x = ttnn.matmul(_swapped(cast(x, ttnn.float32), axis), table, compute_kernel_config=settings)
        x = _swapped(x, axis)
    return reshaped(cast(x, dtype), shape)


def _swapped(x: ttnn.Tensor, axis: int) -> ttnn.Tensor:
    return x if axis == -1 else ttnn.transpose(x, axis, -1)
