"""Probes with values far from one, and values that a narrower dtype inside the kernel would change."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from opvary.data.tensor import BLOCK_WIDTH
from opvary.inputs.probes.base import Probe, ProbeInputs, ProbeOperand, ProbeTensors, SeededRandom
from opvary.inputs.values import (
    BETWEEN_BLOCK_STEPS,
    BLOCK_OUTLIER,
    GRADIENT_EXPONENT,
    HUGE,
    NINTH_BIT,
    OUTLIER_EXPONENT,
)

# A kernel's range of values does not depend on the size, so larger data movements skip the `sizes` probe.
_SMALL_MOVEMENT = 2**20
_SMALL_SELECTION = 2**17  # the same, for the `huge` probe


def probes(inputs: ProbeInputs) -> Iterator[Probe]:
    record, floats = inputs.record, inputs.floats
    if inputs.kind in ("exact", "fill"):
        is_small = (
            max([inputs.output.numel(), *(operand.spec.numel for operand in floats)]) <= _SMALL_MOVEMENT
        )
        if floats and is_small and not (record.pointwise or inputs.has_block_floats):
            yield Probe(
                "sizes", "values of all sizes, from gradients to thousands", partial(_all_magnitudes, floats)
            )
    elif inputs.kind not in ("basic", "function", "activation") and floats:
        if not (record.exponentiates or record.product or inputs.kind in ("softmax", "attention")):
            yield from _joint_probes(inputs)
        yield from _linear_operand_probes(inputs)
    if (inputs.kind in ("exact", "fill") or record.selects) and not inputs.has_block_floats:
        yield from _huge_value_probes(inputs)


def _huge_value_probes(inputs: ProbeInputs) -> Iterator[Probe]:
    """Yield a probe with the values of masks, for an op that moves, selects or compares and so cannot overflow."""
    floats, output = inputs.floats, inputs.output
    is_small = max([output.numel(), *(operand.spec.numel for operand in floats)]) <= _SMALL_SELECTION
    fits_output = output.is_floating_point() or output.dtype == torch.bool
    if floats and is_small and fits_output and not inputs.record.extreme_signs:
        purpose = "huge values and infinities, as in masks"
        yield Probe("huge", purpose, partial(_huge_values, floats), is_finite=False)


def _joint_probes(inputs: ProbeInputs) -> Iterator[Probe]:
    """Yield the probes that change the floating operands together."""
    record, source, floats = inputs.record, inputs.source, inputs.floats
    if source in floats and inputs.kind in ("reduction", "normalization") and not record.pointwise:
        assert source
        yield Probe(
            "large", "values in the thousands", partial(_scale_source, inputs, source, OUTLIER_EXPONENT)
        )
        if inputs.kind == "reduction":
            yield Probe(
                "small",
                "values as small as gradients",
                partial(_scale_source, inputs, source, GRADIENT_EXPONENT),
            )
    floats = [operand for operand in floats if operand.name not in (record.divisor, *record.domain)]
    yield from _narrow_dtype_probes(inputs, floats, [], named=None)


def _linear_operand_probes(inputs: ProbeInputs) -> Iterator[Probe]:
    """Yield the probes for the operands in which the op is linear, such as a bias or a gradient.

    Narrow dtypes are probed in one operand at a time, since the error of one is lost in the sum of all.
    """
    linear = inputs.linear
    is_affine = bool(inputs.record.linear) and inputs.kind == "normalization"  # whose weights stay near one
    if linear and inputs.kind != "reduction" and not is_affine:
        names = " and ".join(dict.fromkeys(operand.name for operand in linear))
        yield Probe(
            "amplified",
            f"{names} in the thousands",
            partial(_multiply_typical, linear, 2.0**OUTLIER_EXPONENT),
        )
        yield Probe(
            "damped",
            f"{names} as small as gradients",
            partial(_multiply_typical, linear, 2.0**GRADIENT_EXPONENT),
        )
    if len(inputs.floats) > 1:
        for operand in linear:
            others = [other for other in linear if other is not operand]
            yield from _narrow_dtype_probes(inputs, [operand], others, named=operand.name)


def _narrow_dtype_probes(
    inputs: ProbeInputs, probed: list[ProbeOperand], zeroed: list[ProbeOperand], named: str | None
) -> Iterator[Probe]:
    """Yield a probe that shows whether the kernel holds the `probed` operands in a narrower dtype.

    The `zeroed` operands are set to zero. `named` is the operand to mention in the probe's name.
    """

    def fill(
        values: Callable[[ProbeInputs, list[ProbeOperand], SeededRandom], ProbeTensors], random: SeededRandom
    ) -> ProbeTensors:
        return values(inputs, probed, random) | {operand: torch.zeros(operand.shape) for operand in zeroed}

    suffix, place = (f"-{named}", f" in {named}") if named else ("", "")
    dtypes = {operand.spec.dtype for operand in probed}
    if dtypes == {"float32"} and inputs.kind != "attention":  # ttnn has attention in bfloat16 alone
        purpose = f"values{place} that bfloat16 cannot hold"
        yield Probe(f"bits{suffix}", purpose, partial(fill, _beyond_bfloat16), needs_all_bits=True)
    elif dtypes == {"bfloat16"}:
        purpose = f"small beside large values{place}, which block floats lose"
        yield Probe(f"range{suffix}", purpose, partial(fill, _block_outliers))


def _all_magnitudes(operands: list[ProbeOperand], random: SeededRandom) -> ProbeTensors:
    sizes = (2.0 ** (GRADIENT_EXPONENT - 4), 2.0 ** (OUTLIER_EXPONENT + 2))
    return {
        operand: random.magnitudes(*sizes, operand.shape) * random.signs(operand.shape)
        for operand in operands
    }


def _huge_values(operands: list[ProbeOperand], random: SeededRandom) -> ProbeTensors:
    pool = [*HUGE, -math.inf, -math.inf, math.inf, 0.75, -1.5, 3.0]
    return {operand: random.pick(pool, operand.shape) for operand in operands}


def _multiply_typical(operands: list[ProbeOperand], factor: float, _: SeededRandom) -> ProbeTensors:
    return {operand: operand.typical * factor for operand in operands}


def _scale_source(inputs: ProbeInputs, source: ProbeOperand, power: int, _: SeededRandom) -> ProbeTensors:
    """Scale the source by `2**power`, and the operands that go with it to match.

    A norm of a high order gets a smaller factor, so that float32 can still hold the powers.
    """
    order = abs(inputs.scalars.get("ord", inputs.scalars.get("p", 0)))
    factor = 2.0 ** int(power / max(order / 2, 1))
    powers = {operand.name: 1 for operand in inputs.floats if operand.shape == source.shape} | dict(
        inputs.record.statistic_powers
    )
    return {
        operand: operand.typical * factor ** powers[operand.name]
        for operand in inputs.operands
        if operand.name in powers
    }


def _beyond_bfloat16(inputs: ProbeInputs, operands: list[ProbeOperand], random: SeededRandom) -> ProbeTensors:
    """Return values that bfloat16 would all round towards zero, which shows as a gain.

    A reduction gets positive values only, so that cancellation cannot excuse the error.
    """
    sizes = [0.5, 1.0, 2.0]
    pool = sizes if inputs.kind == "reduction" else [*sizes, *(-size for size in sizes)]
    tensors = {operand: random.pick(pool, operand.shape) * NINTH_BIT for operand in operands}
    if inputs.kind == "normalization" and (source := inputs.source) in operands:
        assert source
        tensors[source] *= BLOCK_OUTLIER  # under running statistics, it then outweighs the mean and the bias
    return tensors


def _block_outliers(inputs: ProbeInputs, operands: list[ProbeOperand], random: SeededRandom) -> ProbeTensors:
    """Return small values with an outlier in each block, beside which block floats would round them.

    In an average, the outliers cancel, but the roundings all go one way and do not.
    """
    tensors = {}
    for number, operand in enumerate(operands):
        is_outlier, signs = _diagonal_mask(operand, number), random.signs(operand.shape)
        if inputs.kind in ("reduction", "attention"):
            signs = signs.masked_fill(~is_outlier, 1)
        tensors[operand] = (
            random.pick(BETWEEN_BLOCK_STEPS, operand.shape).masked_fill(is_outlier, BLOCK_OUTLIER) * signs
        )
    return tensors


def _diagonal_mask(operand: ProbeOperand, shift: int) -> Tensor:
    """Return a mask with one element in every block, along whichever dimension the blocks lie."""
    total = torch.tensor(-shift % BLOCK_WIDTH, dtype=torch.uint8)
    for size in operand.shape:
        total = total[..., None] + (torch.arange(size) % BLOCK_WIDTH).to(torch.uint8)
    return total % BLOCK_WIDTH == 0
