"""Integers that standard draws seldom or never give: special indices, and ones too large for a float."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import torch

from opvary.inputs.probes.base import Probe, ProbeInputs, ProbeOperand, ProbeTensors, SeededRandom, rounds
from opvary.inputs.values import edge_positions


def probes(inputs: ProbeInputs) -> Iterator[Probe]:
    if inputs.record.pointwise or inputs.kind in ("basic", "function", "activation"):
        return
    wanted = {it: found for it in inputs.operands if it.is_integer and (found := _special(inputs, it))}
    if wanted:
        names = "".join(f"{name}, " for name in inputs.record.special.values())
        needed, room = max(map(len, wanted.values())), min(it.spec.numel for it in wanted)
        for name, first in rounds("indices", needed, room):
            yield Probe(
                name,
                f"{names}the first and last index, and repeats",
                partial(_indices, inputs, wanted, first),
            )
    # Capture writes down the valid range, which says no more than the rule does.
    if counted := [it for it in wanted if inputs.record.wraps and it.spec.values in (None, it.rule)]:
        yield Probe("negative", "indices that count from the end", partial(_from_the_end, counted))
    wide = [it for it in inputs.operands if it.is_free and it.dtype in (torch.int32, torch.int64)]
    if wide and inputs.kind in ("exact", "fill", "reduction", "compound"):
        yield Probe("integers", "integers that a float cannot hold", partial(_wide, inputs, wide))


def _special(inputs: ProbeInputs, operand: ProbeOperand) -> list[int]:
    values = operand.spec.values or operand.rule
    if values is None or values.kind not in ("uniform", "distinct"):
        return []
    low, high = map(int, values.params)
    places = [low + place for place in edge_positions(max(high - low, 1))]
    if "distinct" in (values.kind, operand.rule and operand.rule.kind):
        return [place for place in places if place not in operand.typical][: operand.spec.numel]
    return [*_named(inputs, operand), places[0], *places]


def _named(inputs: ProbeInputs, operand: ProbeOperand) -> list[int]:
    """The index that an argument makes special, if any. With every target ignored, a mean has no value."""
    named = inputs.scalars.get(inputs.record.special.get(operand.name, ""), -1)
    return [int(named)] if named != -1 and operand.spec.numel > 1 else []


def _indices(
    inputs: ProbeInputs, wanted: dict[ProbeOperand, list[int]], first: int, _: SeededRandom
) -> ProbeTensors:
    tensors = {}
    for operand, special in wanted.items():
        values = operand.typical.flatten().clone()
        for named in _named(inputs, operand):
            values[1::3] = named  # as much padding as a batch has; one place would hardly move a mean
        chosen = torch.tensor(special).roll(-first)[: len(values)]
        values[len(values) - len(chosen) :] = chosen.flip(0)
        tensors[operand] = values
    return tensors


def _from_the_end(operands: list[ProbeOperand], _: SeededRandom) -> ProbeTensors:
    """Every other one names the same place as before, so distinct ones stay distinct."""
    tensors = {}
    for operand in operands:
        if operand.rule and operand.dtype.is_signed:
            tensors[operand] = operand.typical.flatten().clone()
            tensors[operand][::2] -= int(operand.rule.params[1])
    return tensors


def _wide(inputs: ProbeInputs, operands: list[ProbeOperand], random: SeededRandom) -> ProbeTensors:
    """As large as leaves room for their sum."""
    reach = inputs.record.max_integer_input(inputs.call.args)
    if inputs.kind in ("reduction", "compound"):
        reach = max(reach // max(it.spec.numel for it in operands), 2)
    return {it: random.below(reach + reach // 4, it.shape) - reach // 4 for it in operands}
