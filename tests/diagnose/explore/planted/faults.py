"""Kernels with faults planted in them, most of which replaying real variations does not show."""

import os

import ttnn

from opvary import kernel

_programs = {}


@kernel("aten.sum.dim_IntList")
def reads_padding(x, dim, keepdim):
    rank, shape = len(x.shape), list(x.shape)
    dims = [axis % rank for axis in dim or range(rank)]
    if rank > 1 and dims == [rank - 1] and x.layout == ttnn.TILE_LAYOUT:
        whole_tiles = ttnn.Shape([*shape[:-1], -(-shape[-1] // 32) * 32])
        x = ttnn.reshape(x, whole_tiles, x.padded_shape)
    return ttnn.sum(x, dims, keepdim)


@kernel("aten.leaky_relu.default")
def keeps_a_stale_scalar(x, slope):
    return ttnn.leaky_relu(x, _programs.setdefault((tuple(x.shape), x.dtype), slope))


@kernel("aten.neg.default")
def wrong_on_a_ragged_width(x):
    return ttnn.abs(x) if len(x.shape) and x.shape[-1] % 32 else ttnn.neg(x)


@kernel("aten.abs.default")
def saturates(x):
    return ttnn.clamp(ttnn.abs(x), 0.0, 4096.0)


@kernel("aten.clone.default")
def aborts_above_a_size(x):
    if x.logical_volume() > 60_000:
        os.abort()
    return ttnn.clone(x)


@kernel("aten.tanh.default")
def has_a_gain_and_fails_in_row_major(x):
    return ttnn.multiply(ttnn.tanh(x), 1.03 if x.layout == ttnn.TILE_LAYOUT else -1.0)


@kernel("aten.amax.default")
def starts_from_zero(x, dim, keepdim):
    return ttnn.relu(ttnn.max(x, dim or None, keepdim))
