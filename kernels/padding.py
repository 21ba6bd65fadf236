"""Padding of every kind, and its gradients."""

from collections.abc import Sequence
from functools import partial

import torch
import ttnn
from torch.nn import functional

from opvary import Meta, kernel

from ._copying import copying
from ._indexing import pixels_moved
from ._movement import padded
from ._resampling import Along, mixed, weights_of

_MODES = {"reflection": "reflect", "replication": "replicate"}


def _sides(padding: list[int]) -> list[tuple[int, int]]:
    """torch lists the last dimension first."""
    return list(zip(padding[::2], padding[1::2], strict=True))[::-1]


@kernel("aten.constant_pad_nd.default", layout="row_major")
@copying
def constant_pad(x: ttnn.Tensor, padding: list[int], value: float, *, meta: Meta) -> ttnn.Tensor:
    return padded(x, _sides(padding), int(bool(value)) if meta.outputs[0].dtype == torch.bool else value)


def _padding(meta: Meta, sides: Sequence[int]) -> Along:
    """torch's own padding in this op's mode."""
    return partial(functional.pad, pad=sides, mode=_MODES[meta.op.split(".")[1].partition("_")[0]])


@kernel(*(f"aten.{name}_pad{axes}d.default" for name in _MODES for axes in (1, 2, 3)), layout="row_major")
@copying
def pad(x: ttnn.Tensor, padding: list[int], *, meta: Meta) -> ttnn.Tensor:
    return pixels_moved(x, len(padding) // 2, _padding(meta, padding))


@kernel(*(f"aten.{name}_pad2d_backward.default" for name in _MODES))
@copying
def pad_backward(grad: ttnn.Tensor, x: ttnn.Tensor, padding: list[int], *, meta: Meta) -> ttnn.Tensor:
    axes = zip(_sides(padding), meta.shape[-2:], strict=True)
    return mixed(grad, [weights_of(_padding(meta, sides), size).T for sides, size in axes])
