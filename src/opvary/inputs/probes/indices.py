"""Probes with integers that random draws seldom give: special indices, and values too large for a float."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import torch

from opvary.inputs.probes.base import Probe, ProbeInputs, ProbeOperand, ProbeTensors, SeededRandom, rounds
from opvary.inputs.values import STALLING_TERMS, edge_positions


def probes(inputs: ProbeInputs) -> Iterator[Probe]:
    if inputs.record.pointwise or inputs.kind in ("basic", "function", "activation"):
        return
    special = {
        operand: _special_indices(inputs, operand) for operand in inputs.operands if operand.is_integer
    }
    wanted = {operand: indices for operand, indices in special.items() if indices}
    if wanted:
        names = "".join(f"{name}, " for name in inputs.record.special.values())
        needed, room = max(map(len, wanted.values())), min(operand.spec.numel for operand in wanted)
        for name, first in rounds("indices", needed, room):
            yield Probe(
                name,
                f"{names}the first and last index, and repeats",
                partial(_place_special_indices, inputs, wanted, first),
            )
    # A capture records the valid range, which restricts the values no further than the rule does.
    unrestricted = [operand for operand in wanted if operand.spec.values in (None, operand.rule)]
    if unrestricted and inputs.record.wraps:
        yield Probe("negative", "indices that count from the end", partial(_negative_indices, unrestricted))
    wide = [
        operand
        for operand in inputs.operands
        if operand.is_free and operand.dtype in (torch.int32, torch.int64)
    ]
    if wide and inputs.kind in ("exact", "fill", "reduction", "compound"):
        yield Probe("integers", "integers that a float cannot hold", partial(_large_integers, inputs, wide))
    repeatable = [operand for operand in wanted if _may_repeat(inputs, operand)]
    if repeatable and inputs.kind in ("reduction", "compound"):
        purpose = "one index throughout, so that its terms add up"
        yield Probe("repeated", purpose, partial(_repeat_one_index, inputs, repeatable))


def _special_indices(inputs: ProbeInputs, operand: ProbeOperand) -> list[int]:
    """Return the indices worth trying in this operand, such as the ends of its range and tile edges."""
    values = operand.spec.values or operand.rule
    if values is None or values.kind not in ("uniform", "distinct"):
        return []
    low, high = map(int, values.params)
    places = [low + place for place in edge_positions(max(high - low, 1))]
    if "distinct" in (values.kind, operand.rule and operand.rule.kind):
        return [place for place in places if place not in operand.typical][: operand.spec.numel]
    return [*_index_from_argument(inputs, operand), places[0], *places]


def _index_from_argument(inputs: ProbeInputs, operand: ProbeOperand) -> list[int]:
    """Return the index that an argument such as `ignore_index` makes special, as a list of at most one.

    A single target is left alone, since a mean over no targets has no value.
    """
    named = inputs.scalars.get(inputs.record.special.get(operand.name, ""), -1)
    return [int(named)] if named != -1 and operand.spec.numel > 1 else []


def _place_special_indices(
    inputs: ProbeInputs, wanted: dict[ProbeOperand, list[int]], first: int, _: SeededRandom
) -> ProbeTensors:
    tensors = {}
    for operand, special in wanted.items():
        values = operand.typical.flatten().clone()
        for named in _index_from_argument(inputs, operand):
            values[1::3] = named  # as much padding as a batch has; one place would hardly move a mean
        chosen = torch.tensor(special).roll(-first)[: len(values)]
        values[len(values) - len(chosen) :] = chosen.flip(0)
        tensors[operand] = values
    return tensors


def _negative_indices(operands: list[ProbeOperand], _: SeededRandom) -> ProbeTensors:
    """Make every other index negative. It names the same place as before, so distinct ones stay distinct."""
    tensors = {}
    for operand in operands:
        if operand.rule and operand.dtype.is_signed:
            tensors[operand] = operand.typical.flatten().clone()
            tensors[operand][::2] -= int(operand.rule.params[1])
    return tensors


def _large_integers(inputs: ProbeInputs, operands: list[ProbeOperand], random: SeededRandom) -> ProbeTensors:
    """Return integers that are as large as possible without overflowing their sum."""
    limit = inputs.record.max_integer_input(inputs.call.args)
    if inputs.kind in ("reduction", "compound"):
        limit = max(limit // max(operand.spec.numel for operand in operands), 2)
    return {operand: random.below(limit + limit // 4, operand.shape) - limit // 4 for operand in operands}


def _may_repeat(inputs: ProbeInputs, operand: ProbeOperand) -> bool:
    """Return whether the operand holds several indices, which may all be the same."""
    if operand.rule is None or operand.spec.numel < 2:
        return False
    if operand.spec.values is not None:
        return operand.spec.values.kind == "uniform" and operand.rule.kind == "uniform"
    return operand.rule.kind == "uniform" or bool(inputs.call.args.get(inputs.record.accumulates_if or ""))


def _repeat_one_index(
    inputs: ProbeInputs, operands: list[ProbeOperand], random: SeededRandom
) -> ProbeTensors:
    """Repeat one index, as for a frequent token, with terms of one sign, on which a narrow sum stalls."""
    tensors = {}
    for operand in operands:
        special = _index_from_argument(inputs, operand)
        ordinary = [index for index in operand.typical.unique().tolist() if index not in special]
        if not ordinary:
            return {}
        tensors[operand] = torch.full(operand.shape, ordinary[len(ordinary) // 2])
    terms = inputs.record.repeated_terms(inputs.call.args)
    return tensors | {
        operand: random.pick(terms or STALLING_TERMS, operand.shape) for operand in inputs.floats
    }
