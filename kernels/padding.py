"""Padding of every kind, and its gradients."""

from collections.abc import Sequence
from functools import partial

import torch
import ttnn
from torch.nn import functional

from opvary import Meta, kernel

from ._copying import clone_aliased_results
from ._indexing import move_pixels
from ._movement import padded
from ._resampling import AxisOp, resample, weight_matrix

_MODES = {"reflection": "reflect", "replication": "replicate"}


def _sides(padding: list[int]) -> list[tuple[int, int]]:
    """Convert torch's flat padding list, last dimension first, to (before, after) pairs in order."""
    return list(zip(padding[::2], padding[1::2], strict=True))[::-1]


@kernel("aten.constant_pad_nd.default", layout="row_major")
@clone_aliased_results
def constant_pad(x: ttnn.Tensor, padding: list[int], value: float, *, meta: Meta) -> ttnn.Tensor:
    return padded(x, _sides(padding), int(bool(value)) if meta.outputs[0].dtype == torch.bool else value)


def _torch_pad(meta: Meta, sides: Sequence[int]) -> AxisOp:
    """Return torch's padding function in this op's mode."""
    return partial(functional.pad, pad=sides, mode=_MODES[meta.op.split(".")[1].partition("_")[0]])


@kernel(*(f"aten.{name}_pad{axes}d.default" for name in _MODES for axes in (1, 2, 3)), layout="row_major")
@clone_aliased_results
def pad(x: ttnn.Tensor, padding: list[int], *, meta: Meta) -> ttnn.Tensor:
    return move_pixels(x, len(padding) // 2, _torch_pad(meta, padding))


@kernel(*(f"aten.{name}_pad2d_backward.default" for name in _MODES))
@clone_aliased_results
def pad_backward(grad: ttnn.Tensor, x: ttnn.Tensor, padding: list[int], *, meta: Meta) -> ttnn.Tensor:
    axes = zip(_sides(padding), meta.shape[-2:], strict=True)
    return resample(grad, [weight_matrix(_torch_pad(meta, sides), size).T for sides, size in axes])
