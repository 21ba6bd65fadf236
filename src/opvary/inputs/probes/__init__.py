"""Further sets of values for one variation, each made to show what standard normal values hide.

They follow from the op's record and the call's own arguments. docs/probes.md gives the reason for each range.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from opvary.inputs.probes import attention, indices, masks, pointwise, rows, sizes, sums
from opvary.inputs.probes.base import Probe, ProbeInputs, ProbeTensors, SeededRandom
from opvary.ops import CustomProbe

__all__ = ["Probe", "ProbeInputs", "probes_of"]


def probes_of(inputs: ProbeInputs) -> Iterator[Probe]:
    """Yield the call's probes, apart from `typical`. Floating values that a variation gives stay as written."""
    if inputs.is_written_out or inputs.kind in ("random", "uninitialized"):
        return
    if inputs.has_all_floats_given:
        yield from (probe for family in (indices, masks) for probe in family.probes(inputs))
        return
    for family in (pointwise, sums, rows, sizes, attention, indices, masks):
        yield from family.probes(inputs)
    for name, custom in inputs.record.custom_probes.items():
        if custom.is_finite or not inputs.has_block_floats:  # one infinity would spoil its whole block
            yield Probe(
                name, custom.purpose, partial(_fill_custom, inputs, custom), is_finite=custom.is_finite
            )


def _fill_custom(inputs: ProbeInputs, custom: CustomProbe, _: SeededRandom) -> ProbeTensors:
    tensors = custom.make(dict(inputs.call.args))
    return {
        operand: tensors[operand.name]
        for operand in inputs.operands
        if operand.name in tensors and operand.spec.values is None
    }
