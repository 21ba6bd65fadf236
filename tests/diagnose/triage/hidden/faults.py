"""Faults that the output on typical values does not show."""

import ttnn
from opvary_kernels import batch_norm

from opvary import kernel


def _over_its_input(function):
    def run(x):
        y = function(x)
        ttnn.copy(y, x)
        return y

    return run


kernel("aten.relu.default")(_over_its_input(ttnn.relu))
kernel("aten.abs.default")(_over_its_input(ttnn.abs))


@kernel("aten.add.Tensor")
def frees(x, other, _alpha):
    y = ttnn.add(x, other)
    ttnn.deallocate(other)
    return y


@kernel("aten.clone.default")
def aliases(x, _memory_format):
    return x


@kernel("aten.neg.default")
def narrows(x):
    return ttnn.typecast(ttnn.neg(x), ttnn.bfloat16)


@kernel("aten.hardtanh.default")
def no_ceiling(x, _low, _high):
    return ttnn.relu(x)


@kernel("aten.native_batch_norm.default")
def no_statistics(x, weight, bias, mean, variance, *rest, meta, compute_config):
    kept = ttnn.clone(mean), ttnn.clone(variance)
    return batch_norm.batch_norm(x, weight, bias, *kept, *rest, meta=meta, compute_config=compute_config)


@kernel("aten.tanh.default")
def writes_zeros(x):
    out = ttnn.multiply(x, 0.0)
    ttnn.multiply(x, 0.0, output_tensor=out)
    return out
