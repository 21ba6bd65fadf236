"""How much work a variation is, from its shapes alone."""

import math
from contextlib import suppress

from opvary.data.variation import Variation, tensors_in
from opvary.ops.record import ARGUMENT_ERRORS
from opvary.ops.table import record_of

# What one element costs to move and compute, in multiply-adds of simulator time.
_ELEMENT_COST = 100
# The host lays out a convolution's weights. The device multiplies each by up to a tile of padding positions.
_WEIGHT_COST = 32
# What any case costs, in the same unit: mostly compiling its kernels.
_CASE_COST = 50_000_000
# Measured on the simulator.
_SIMULATED_MULTIPLY_ADDS_PER_SECOND = 45e6
_SECONDS_PER_CALL = 0.03


def multiply_adds(variation: Variation) -> int:
    """Return the number of multiply-adds, or 0 if the op's record gives none."""
    work = record_of(variation.op).work
    with suppress(*ARGUMENT_ERRORS):
        return work(variation.args) if work else 0
    return 0


def cost(variation: Variation) -> int:
    """Estimate the running time, in a unit that is the same on every machine. Only ratios are meaningful."""
    if variation.incomplete:
        return 1
    args = dict(variation.args)
    weights = sum(
        tensor.numel for tensor in tensors_in(args.pop(record_of(variation.op).filters or "", None))
    )
    elements = sum(_padded_elements(tensor.shape) for tensor in tensors_in(args))
    for name in ("size", "output_size", "input_sizes", "repeats"):  # outputs that outgrow the inputs
        sizes = variation.args.get(name)
        if isinstance(sizes, list) and all(isinstance(size, int) for size in sizes):
            grown = _padded_elements(tuple(abs(size) for size in sizes))
            elements = elements * max(math.prod(sizes), 1) if name == "repeats" else elements + grown
    chips = math.prod(variation.device.mesh or ())
    return _CASE_COST + chips * (multiply_adds(variation) + _WEIGHT_COST * weights + _ELEMENT_COST * elements)


def _padded_elements(shape: tuple[int, ...]) -> int:
    """Count the elements after the last two dimensions are padded to whole tiles."""
    *outer, height, width = (1, 1, *shape)
    return math.prod(outer) * -(-height // 32) * -(-width // 32) * 1024


def simulator_seconds(variation: Variation) -> float:
    """Estimate how long the simulator takes over one call whose kernels are compiled."""
    return _SECONDS_PER_CALL + max(cost(variation) - _CASE_COST, 0) / _SIMULATED_MULTIPLY_ADDS_PER_SECOND
