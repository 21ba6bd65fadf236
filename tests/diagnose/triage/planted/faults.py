"""Five faults, some of them in more than one op."""

import os

import ttnn

from opvary import kernel


def _without_last_tile(x):
    """Zero in the last column of tiles, if that is only partly filled."""
    shape = list(x.shape)
    if not shape or shape[-1] % 32 == 0:
        return x
    if shape[-1] < 32:
        return ttnn.multiply(x, 0)
    kept = ttnn.slice(x, [0] * len(shape), [*shape[:-1], shape[-1] // 32 * 32])
    return ttnn.pad(kept, [(0, 0)] * (len(shape) - 1) + [(0, shape[-1] % 32)], 0)


@kernel("aten.relu.default")
def relu(x):
    return _without_last_tile(ttnn.relu(x))


@kernel("aten.silu.default")
def silu(x):
    return _without_last_tile(ttnn.silu(x))


@kernel("aten.sigmoid.default")
def sigmoid(x):
    return ttnn.multiply(ttnn.sigmoid(x), 1.03)


@kernel("aten.mm.default")
def mm(left, right, *, compute_config):
    return ttnn.multiply(ttnn.matmul(left, right, compute_kernel_config=compute_config), 1.03)


def _aborting(function):
    def run(x):
        if x.logical_volume() > 2**16:
            os.abort()
        return function(x)

    return run


kernel("aten.neg.default")(_aborting(ttnn.neg))
kernel("aten.rsqrt.default")(_aborting(ttnn.rsqrt))


@kernel("aten._softmax.default")
def softmax(x, dim, _half_to_float):
    """Reads the padding: its zeros take a share of each row."""
    shape = list(x.shape)
    if dim not in (-1, len(shape) - 1):
        return ttnn.softmax(x, dim)
    padded = ttnn.pad(x, [(0, 0)] * (len(shape) - 1) + [(0, -shape[-1] % 32)], 0)
    return ttnn.slice(ttnn.softmax(padded, -1), [0] * len(shape), shape)


_first_scalar = {}


@kernel("aten.leaky_relu.default")
def leaky_relu(x, slope):
    return ttnn.leaky_relu(x, _first_scalar.setdefault(tuple(x.shape), slope))
