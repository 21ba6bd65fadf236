"""Probes for boolean tensors, which random draws always leave about half true."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import torch

from opvary.data.tensor import Values
from opvary.inputs.probes.base import Probe, ProbeInputs, ProbeOperand, ProbeTensors, SeededRandom

_ZEROS_AND_ONES = Values("choice", (0, 1))
# By name: the purpose, the value of the last element, and the value of all the others.
_PATTERNS = {
    "all-true": ("booleans that are all true", True, True),
    "all-false": ("booleans that are all false", False, False),
    "one-true": ("booleans of which only the last is true", True, False),
    "one-false": ("booleans of which only the last is false", False, True),
}


def probes(inputs: ProbeInputs) -> Iterator[Probe]:
    masks = [operand for operand in inputs.operands if _is_mask(operand)]
    if not masks:
        return
    for name, (purpose, last, others) in _PATTERNS.items():
        if last != others and all(mask.spec.numel == 1 for mask in masks):
            continue
        # Attention over no keys has no value, and implementations differ on what they return for it.
        if others or inputs.kind not in ("attention", "softmax"):
            yield Probe(name, purpose, partial(_fill_pattern, masks, last, others), may_be_invalid=True)


def _is_mask(operand: ProbeOperand) -> bool:
    """Return whether the operand holds booleans, which ttnn's ops take as zeros and ones of any dtype."""
    if operand.rule == _ZEROS_AND_ONES:
        return operand.spec.values is None
    return operand.dtype == torch.bool and operand.is_free


def _fill_pattern(masks: list[ProbeOperand], last: bool, others: bool, _: SeededRandom) -> ProbeTensors:
    tensors = {mask: torch.full([mask.spec.numel], others) for mask in masks}
    for flags in tensors.values():
        flags[-1] = last
    return tensors
