"""How much work a variation is, from its shapes alone."""

import math
from contextlib import suppress
from typing import Any

from opvary.variation import Variation, tensors_in

# What one element costs to move and compute, in multiply-adds of simulator time.
_ELEMENT_COST = 100
# What any case costs, in the same unit: mostly compiling its kernels.
_CASE_COST = 50_000_000
PRODUCT_OPERANDS = {
    "mm": ("self", "mat2"),
    "bmm": ("self", "mat2"),
    "matmul": ("self", "other"),
    "addmm": ("mat1", "mat2"),
    "baddbmm": ("batch1", "batch2"),
    "mv": ("self", "vec"),
    "addmv": ("mat", "vec"),
    "dot": ("self", "tensor"),
    "linear": ("input", "weight"),
}


def product_length(name: str, args: dict[str, Any]) -> int | None:
    """How many terms each output of a convolution or matrix product sums. Tensors need only a `shape`."""
    if name in ("convolution", "_convolution"):
        weight = args["weight"].shape
        channels = weight[0] // args["groups"] if args["transposed"] else weight[1]
        return channels * math.prod(weight[2:])
    if name == "convolution_backward":
        gradient, weight = args["grad_output"].shape, args["weight"].shape
        return max(gradient[0] * math.prod(gradient[2:]), weight[0] * math.prod(weight[2:]) // args["groups"])
    return args[PRODUCT_OPERANDS[name][0]].shape[-1] if name in PRODUCT_OPERANDS else None


def multiply_adds(variation: Variation) -> int:
    args, name = variation.args, variation.name.rstrip("_")
    # Arguments that do not fit together cost nothing: torch refuses them when the case runs.
    with suppress(AttributeError, IndexError, KeyError, TypeError, ZeroDivisionError):
        if "convolution" in name:
            shape, weight = args["input"].shape, args["weight"]
            steps = 1 if args["transposed"] else math.prod(args["stride"])
            passes = 2 if name.endswith("backward") else 1
            return passes * shape[0] * max(math.prod(shape[2:]) // steps, 1) * weight.numel
        if name in PRODUCT_OPERANDS:
            left, right = (args[operand] for operand in PRODUCT_OPERANDS[name])
            return left.numel * (right.shape[0 if name == "linear" else -1] if len(right.shape) > 1 else 1)
        if "attention" in name:
            return 2 * args["query"].numel * args["key"].shape[-2]
    return 0


def cost(variation: Variation) -> int:
    """A measure of running time that is the same on every machine. Only its ratios mean anything."""
    if variation.incomplete:
        return 1
    elements = sum(_padded(tensor.shape) for tensor in tensors_in(variation.args))
    for name in ("size", "output_size", "input_sizes", "repeats"):  # outputs that outgrow the inputs
        sizes = variation.args.get(name)
        if isinstance(sizes, list) and all(isinstance(size, int) for size in sizes):
            grown = _padded(tuple(abs(size) for size in sizes))
            elements = elements * max(math.prod(sizes), 1) if name == "repeats" else elements + grown
    return _CASE_COST + multiply_adds(variation) + _ELEMENT_COST * elements


def _padded(shape: tuple[int, ...]) -> int:
    """Elements once the last two sizes are rounded up to whole tiles."""
    *outer, height, width = (1, 1, *shape)
    return math.prod(outer) * -(-height // 32) * -(-width // 32) * 1024
