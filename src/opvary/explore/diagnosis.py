"""From a trial to its symptoms: each fault that the verdict finds, with the inputs that bring it about."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import torch

from opvary.explore import symptom as kinds
from opvary.explore.symptom import Symptom
from opvary.result.cause import cause_of
from opvary.result.reason import FORM, WORDING
from opvary.runner.trial import Trial
from opvary.search.errors import is_accident
from opvary.search.operands import operands, tensors_of
from opvary.verdict import Reference
from opvary.verdict.elements import inputs_by_element
from opvary.verdict.faults import Fault, faults_of
from opvary.verdict.judge import MODERATE_ERROR

_EXTREME = 32  # as a power of two, up or down


def symptoms(trial: Trial, *, elementwise: bool, ordinary: bool) -> list[Symptom]:
    """`ordinary` says that the search did not choose the values: they show one symptom of no known kind."""
    result, reference, verdict = trial.result, trial.reference, trial.verdict
    if result.outcome in ("crash", "hang") or is_accident(result):
        return [Symptom(result.outcome, cause=cause_of(result).text[:80])]
    if result.outcome != "wrong":
        return []
    if reference is None or result.has(*FORM):
        return [Symptom(kinds.FORM)]
    if verdict is None or verdict.outcome != "wrong":  # by --repeat or --min-pcc
        return [Symptom(kinds.INACCURATE)] if ordinary else []
    if reference.kind == "random" or reference.block_floats:  # an element says nothing by itself there
        is_gross = reference.kind == "random" or (result.rel_l2 or 1) > MODERATE_ERROR
        return [Symptom(kinds.WRONG)] if ordinary and is_gross else []
    found: list[Symptom] = []
    for fault in faults_of(reference, list(trial.reply.outputs), verdict, elementwise, ordinary):
        found += (_of_elements if fault.by_element else _of_whole)(fault, reference, trial, ordinary)
    return [it for it in found if it.region] + [it for it in found if not it.region][:1]


def _symptom(fault: Fault, places: torch.Tensor, region: str | None, cause: str = "") -> Symptom:
    got, group = fault.got[places], WORDING[fault.kind]
    is_blown = bool((~got.isfinite() & fault.expected[places].isfinite()).any())
    numbers = got.unique() if got.isfinite().all() else got[:0]
    stuck = frozenset(numbers.tolist() if len(numbers) <= 2 else ())
    if group in kinds.KNOWN or (group == kinds.INACCURATE and region):
        region, cause = kinds.CHOSEN, ""
    return Symptom(group, region, cause, is_blown, stuck)


def _of_whole(fault: Fault, reference: Reference, trial: Trial, ordinary: bool) -> Iterator[Symptom]:
    specs, tensors = operands(trial.result.variation()), tensors_of(reference.call)
    chosen = [it.double().flatten() for at, it in tensors.items() if specs[at].values and it.numel()]
    values = torch.cat(chosen or [torch.ones(1)])
    size, spread = float(values.abs().max()), float(values.std(correction=0))
    tests = {
        kinds.CHOSEN: not chosen,
        kinds.INFINITE: values.isinf().any(),
        kinds.LARGE: size >= 64,
        kinds.CONSTANT: spread == 0,
        kinds.TINY: size < 0.01,
        kinds.OFFSET: spread < abs(float(values.mean())) / 8,
    }
    region = next((name for name, holds in tests.items() if holds), kinds.CHOSEN)
    is_hidden = region == kinds.INFINITE and bool((fault.got.isfinite() & fault.expected.isnan()).any())
    cause = "a number in place of NaN" if is_hidden else ""
    yield replace(_symptom(fault, fault.places, None if ordinary else region, cause), size=size)


def _of_elements(fault: Fault, reference: Reference, _: Trial, ordinary: bool) -> Iterator[Symptom]:
    tensors, left = tensors_of(reference.call), fault.places
    inputs, largest = inputs_by_element(reference)
    regions: list[tuple[torch.Tensor, str | None, str]] = [(left, None if ordinary else kinds.CHOSEN, "")]
    if fault.kind == "gross" and not ordinary:
        regions = [
            (inputs.isinf().any(0), kinds.INFINITE, ""),
            (fault.expected.isnan(), kinds.UNDEFINED, ""),
            (largest >= 1, kinds.LARGE, "positive"),
            (largest <= -1, kinds.LARGE, "negative"),
            ((inputs[[it.dtype != torch.bool for it in tensors.values()]] == 0).all(0), kinds.ZERO, ""),
            (left, kinds.SMALL, ""),
        ]
    for mask, region, sign in regions:
        places, left = left & mask, left & ~mask
        if not places.any():
            continue
        at, is_extreme = _plainest(fault, inputs, places)
        pin = {name: _spelled(inputs[row, at], it.dtype) for row, (name, it) in enumerate(tensors.items())}
        sizes, extent = largest[places], f"{int(places.sum()):,} of {len(places):,} elements"
        if len(inputs) == 1 and region in (kinds.LARGE, kinds.SMALL):
            extent += f", with inputs from {float(sizes.min()):.4g} to {float(sizes.max()):.4g}"
        is_blown = bool(fault.expected[at].isfinite() & ~fault.got[at].isfinite())
        found = replace(_symptom(fault, places, region, sign), pin=pin, blown=is_blown, extreme=is_extreme)
        yield replace(found, size=float(sizes.abs().min()), share=len(sizes) / len(places), extent=extent)


def _plainest(fault: Fault, inputs: torch.Tensor, places: torch.Tensor) -> tuple[int, bool]:
    """The best example, an inf or NaN if there is one, from inputs of modest size; and whether it is extreme."""
    got, expected, powers = fault.got, fault.expected, inputs.abs().log2().abs()
    is_extreme = (powers.nan_to_num(0, 0, 0) > _EXTREME).any(0)
    odd_nans = (inputs.isnan() & inputs.signbit()).any(0)  # a variation can spell only the plain one
    rank = (~got.isfinite() & expected.isfinite()).double() - 2 * is_extreme - 4 * odd_nans
    error = ((got - expected).abs() / expected.abs()).nan_to_num(1, 1).clamp(2.0**-30, 1)
    distance = powers.nan_to_num(150, 150).masked_fill(inputs == 0, 8).sum(0)
    at = int((1000 * rank + 8 * error.log2() - distance).masked_fill(~places, -torch.inf).argmax())
    return at, bool(is_extreme[at])


def _spelled(value: torch.Tensor, dtype: torch.dtype) -> float:
    digits = 4 if dtype == torch.bfloat16 else 9  # enough to round to it again
    return float(f"{float(value):.{digits}g}") if dtype.is_floating_point else int(value)
