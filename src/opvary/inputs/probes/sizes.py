"""Values far from one, and values that a narrower dtype inside the kernel would change."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from opvary.inputs.probes.base import Probe, ProbeInputs, ProbeOperand, ProbeTensors, SeededRandom
from opvary.inputs.values import (
    BETWEEN_BLOCK_STEPS,
    BLOCK_OUTLIER,
    GRADIENT_EXPONENT,
    NINTH_BIT,
    OUTLIER_EXPONENT,
)
from opvary.ops.block_floats import BLOCK

# The limits inside a kernel do not depend on its size, so data movement of more elements is spared its probe.
_SMALL_MOVEMENT = 2**20


def probes(inputs: ProbeInputs) -> Iterator[Probe]:
    record, floats = inputs.record, inputs.floats
    if inputs.kind in ("exact", "fill"):
        is_small = max([inputs.output.numel(), *(it.spec.numel for it in floats)]) <= _SMALL_MOVEMENT
        if floats and is_small and not (record.pointwise or inputs.has_block_floats):
            yield Probe(
                "sizes", "values of all sizes, from gradients to thousands", partial(_of_all_sizes, floats)
            )
    elif inputs.kind not in ("basic", "function", "activation") and floats:
        if not (record.exponentiates or record.product or inputs.kind in ("softmax", "attention")):
            yield from _together(inputs)
        yield from _linear(inputs)


def _together(inputs: ProbeInputs) -> Iterator[Probe]:
    record, source, floats = inputs.record, inputs.source, inputs.floats
    if source in floats and inputs.kind in ("reduction", "normalization") and not record.pointwise:
        assert source
        yield Probe("large", "values in the thousands", partial(_scaled, inputs, source, OUTLIER_EXPONENT))
        if inputs.kind == "reduction":
            yield Probe(
                "small", "values as small as gradients", partial(_scaled, inputs, source, GRADIENT_EXPONENT)
            )
    floats = [it for it in floats if it.name not in (record.divisor, *record.domain)]
    yield from _narrow_dtypes(inputs, floats, [], named=None)


def _linear(inputs: ProbeInputs) -> Iterator[Probe]:
    """Each is shown by itself, since the error of one is lost in the sum of all."""
    linear = inputs.linear
    is_affine = bool(inputs.record.linear) and inputs.kind == "normalization"  # whose weights stay near one
    if linear and inputs.kind != "reduction" and not is_affine:
        names = " and ".join(dict.fromkeys(it.name for it in linear))
        yield Probe("amplified", f"{names} in the thousands", partial(_times, linear, 2.0**OUTLIER_EXPONENT))
        yield Probe(
            "damped", f"{names} as small as gradients", partial(_times, linear, 2.0**GRADIENT_EXPONENT)
        )
    if len(inputs.floats) > 1:
        for operand in linear:
            others = [it for it in linear if it is not operand]
            yield from _narrow_dtypes(inputs, [operand], others, named=operand.name)


def _narrow_dtypes(
    inputs: ProbeInputs, shown: list[ProbeOperand], zeroed: list[ProbeOperand], named: str | None
) -> Iterator[Probe]:
    def fill(
        values: Callable[[ProbeInputs, list[ProbeOperand], SeededRandom], ProbeTensors], random: SeededRandom
    ) -> ProbeTensors:
        return values(inputs, shown, random) | {it: torch.zeros(it.shape) for it in zeroed}

    suffix, place = (f"-{named}", f" in {named}") if named else ("", "")
    dtypes = {it.spec.dtype for it in shown}
    if dtypes == {"float32"} and inputs.kind != "attention":  # ttnn has attention in bfloat16 alone
        purpose = f"values{place} that bfloat16 cannot hold"
        yield Probe(f"bits{suffix}", purpose, partial(fill, _ninth_bits), needs_all_bits=True)
    elif dtypes == {"bfloat16"}:
        purpose = f"small beside large values{place}, which block floats lose"
        yield Probe(f"range{suffix}", purpose, partial(fill, _uneven))


def _of_all_sizes(operands: list[ProbeOperand], random: SeededRandom) -> ProbeTensors:
    sizes = (2.0 ** (GRADIENT_EXPONENT - 4), 2.0 ** (OUTLIER_EXPONENT + 2))
    return {it: random.magnitudes(*sizes, it.shape) * random.signs(it.shape) for it in operands}


def _times(operands: list[ProbeOperand], factor: float, _: SeededRandom) -> ProbeTensors:
    return {it: it.typical * factor for it in operands}


def _scaled(inputs: ProbeInputs, source: ProbeOperand, power: int, _: SeededRandom) -> ProbeTensors:
    """A norm of a high order raises them further, and float32 must still hold that."""
    order = abs(inputs.scalars.get("ord", inputs.scalars.get("p", 0)))
    factor = 2.0 ** int(power / max(order / 2, 1))
    units = {it.name: 1 for it in inputs.floats if it.shape == source.shape} | dict(
        inputs.record.statistic_powers
    )
    return {it: it.typical * factor ** units[it.name] for it in inputs.operands if it.name in units}


def _ninth_bits(inputs: ProbeInputs, operands: list[ProbeOperand], random: SeededRandom) -> ProbeTensors:
    """All would be rounded towards zero, which shows as a gain. A sum of one sign has no excuse."""
    sizes = [0.5, 1.0, 2.0]
    pool = sizes if inputs.kind == "reduction" else [*sizes, *(-it for it in sizes)]
    tensors = {it: random.pick(pool, it.shape) * NINTH_BIT for it in operands}
    if inputs.kind == "normalization" and (source := inputs.source) in operands:
        assert source
        tensors[source] *= BLOCK_OUTLIER  # under running statistics, it then outweighs the mean and the bias
    return tensors


def _uneven(inputs: ProbeInputs, operands: list[ProbeOperand], random: SeededRandom) -> ProbeTensors:
    """Where many are averaged, the outliers cancel and the roundings, all one way, do not."""
    tensors = {}
    for number, operand in enumerate(operands):
        is_outlier, signs = _diagonals(operand, number), random.signs(operand.shape)
        if inputs.kind in ("reduction", "attention"):
            signs = signs.masked_fill(~is_outlier, 1)
        tensors[operand] = (
            random.pick(BETWEEN_BLOCK_STEPS, operand.shape).masked_fill(is_outlier, BLOCK_OUTLIER) * signs
        )
    return tensors


def _diagonals(operand: ProbeOperand, shift: int) -> Tensor:
    """One place in every block, along whichever dimension the kernel lays its blocks."""
    total = torch.tensor(-shift % BLOCK, dtype=torch.uint8)
    for size in operand.shape:
        total = total[..., None] + (torch.arange(size) % BLOCK).to(torch.uint8)
    return total % BLOCK == 0
