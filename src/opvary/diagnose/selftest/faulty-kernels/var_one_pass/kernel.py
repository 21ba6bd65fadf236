"""Computes E[x^2] - E[x]^2, which cancels when the mean is large beside the spread."""

import math

import ttnn

from opvary import kernel


@kernel("aten.var.correction")
def k(x, dim, correction, keepdim, *, compute_config):
    axes = sorted(axis % len(x.shape) for axis in dim or range(len(x.shape)))
    count, correction = math.prod(x.shape[axis] for axis in axes), 1 if correction is None else correction

    def mean(values, keep):
        return ttnn.mean(values, axes, keep, compute_kernel_config=compute_config)

    y = ttnn.relu(ttnn.subtract(mean(ttnn.square(x), keepdim), ttnn.square(mean(x, keepdim))))
    return ttnn.multiply(y, count / (count - correction))
