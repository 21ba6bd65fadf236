"""Integers that standard draws seldom or never give: special indices, and ones too large for a float."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import torch

from opvary.inputs.probes.sketch import Dice, Filling, Operand, Probe, Sketch, edge_places, rounds


def probes(sketch: Sketch) -> Iterator[Probe]:
    if sketch.record.pointwise or sketch.kind in ("basic", "function", "activation"):
        return
    wanted = {it: found for it in sketch.operands if it.is_integer and (found := _special(sketch, it))}
    if wanted:
        names = "".join(f"{name}, " for name in sketch.record.special.values())
        needed, room = max(map(len, wanted.values())), min(it.spec.numel for it in wanted)
        for name, first in rounds("indices", needed, room):
            yield Probe(
                name,
                f"{names}the first and last index, and repeats",
                partial(_indices, sketch, wanted, first),
            )
    # Capture writes down the valid range, which says no more than the rule does.
    if counted := [it for it in wanted if sketch.record.wraps and it.spec.values in (None, it.rule)]:
        yield Probe("negative", "indices that count from the end", partial(_from_the_end, counted))
    wide = [it for it in sketch.operands if it.is_free and it.dtype in (torch.int32, torch.int64)]
    if wide and sketch.kind in ("exact", "fill", "reduction", "compound"):
        yield Probe("integers", "integers that a float cannot hold", partial(_wide, sketch, wide))


def _special(sketch: Sketch, operand: Operand) -> list[int]:
    values = operand.spec.values or operand.rule
    if values is None or values.kind not in ("uniform", "distinct"):
        return []
    low, high = map(int, values.params)
    places = [low + place for place in edge_places(max(high - low, 1))]
    if "distinct" in (values.kind, operand.rule and operand.rule.kind):
        return [place for place in places if place not in operand.typical][: operand.spec.numel]
    return [*_named(sketch, operand), places[0], *places]


def _named(sketch: Sketch, operand: Operand) -> list[int]:
    """The index that an argument makes special, if any. With every target ignored, a mean has no value."""
    named = sketch.scalars.get(sketch.record.special.get(operand.name, ""), -1)
    return [int(named)] if named != -1 and operand.spec.numel > 1 else []


def _indices(sketch: Sketch, wanted: dict[Operand, list[int]], first: int, _: Dice) -> Filling:
    filling = {}
    for operand, special in wanted.items():
        values = operand.typical.flatten().clone()
        for named in _named(sketch, operand):
            values[1::3] = named  # as much padding as a batch has; one place would hardly move a mean
        chosen = torch.tensor(special).roll(-first)[: len(values)]
        values[len(values) - len(chosen) :] = chosen.flip(0)
        filling[operand] = values
    return filling


def _from_the_end(operands: list[Operand], _: Dice) -> Filling:
    """Every other one names the same place as before, so distinct ones stay distinct."""
    filling = {}
    for operand in operands:
        if operand.rule and operand.dtype.is_signed:
            filling[operand] = operand.typical.flatten().clone()
            filling[operand][::2] -= int(operand.rule.params[1])
    return filling


def _wide(sketch: Sketch, operands: list[Operand], dice: Dice) -> Filling:
    """As large as leaves room for their sum."""
    reach = sketch.record.integer_reach(sketch.call.args)
    if sketch.kind in ("reduction", "compound"):
        reach = max(reach // max(it.spec.numel for it in operands), 2)
    return {it: dice.below(reach + reach // 4, it.shape) - reach // 4 for it in operands}
