"""From a trial to each fault that the verdict finds in it, with the inputs that bring it about."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import torch

from opvary.explore.symptom import Symptom
from opvary.result.reason import FORM
from opvary.runner.trial import Trial
from opvary.search import signature as names
from opvary.search.errors import is_accident
from opvary.search.operands import operands, tensors_of
from opvary.search.patterns import signature_of
from opvary.search.signature import Pattern, Signature
from opvary.verdict import Reference
from opvary.verdict.elements import inputs_by_element
from opvary.verdict.faults import Fault, faults_of
from opvary.verdict.outputs import MODERATE_ERROR

_EXTREME = 32  # as a power of two, up or down
_NAMES = names.LIMITS | {"gross": names.UNNAMED, "inaccurate": names.INACCURATE}


def symptoms(trial: Trial, *, elementwise: bool, ordinary: bool) -> list[Symptom]:
    """`ordinary` says that the search did not choose the values. Those show one fault of no known kind."""
    chosen = not ordinary
    result, reference, verdict = trial.result, trial.reference, trial.verdict
    if result.outcome in ("crash", "hang") or is_accident(result):
        return [Symptom(signature_of(trial))]
    if result.outcome != "wrong":
        return []
    if reference is None or result.has(*FORM) or (names.effects_of(result) and not chosen):
        return [Symptom(signature_of(trial))]
    ordinary = ordinary and not result.probe
    inputs = None if ordinary else names.CHOSEN
    if verdict is None or verdict.outcome != "wrong":  # by --repeat or --min-pcc
        return [] if chosen else [Symptom(_wrong(names.INACCURATE, inputs))]
    if reference.kind == "random" or reference.block_floats:  # an element says nothing by itself there
        if chosen:
            return []
        is_gross = reference.kind == "random" or (verdict.rel_l2 or 1) > MODERATE_ERROR
        name = names.UNNAMED if is_gross else names.INACCURATE
        if ordinary:
            return [Symptom(_wrong(name, None))]
        kind, size = _kind_of_inputs(reference, trial)  # of the probe, as other dtypes would name them
        return [Symptom(_wrong(name, kind if is_gross else inputs), size=size)]
    found: list[Symptom] = []
    for fault in faults_of(reference, list(trial.reply.outputs), verdict, elementwise, not chosen):
        found += (_of_elements if fault.by_element else _of_whole)(fault, reference, trial, ordinary)
    return [it for it in found if it.inputs] + [it for it in found if not it.inputs][:1]


def _wrong(name: str, inputs: str | None) -> Signature:
    return Signature("wrong", pattern=Pattern(name), inputs=inputs)


def _symptom(fault: Fault, places: torch.Tensor, inputs: str | None, name: str | None = None) -> Symptom:
    got = fault.got[places]
    is_blown = bool((~got.isfinite() & fault.expected[places].isfinite()).any())
    numbers = got.unique() if got.isfinite().all() else got[:0]
    stuck = frozenset(numbers.tolist() if len(numbers) <= 2 else ())
    if fault.kind in names.LIMITS or (fault.kind == "inaccurate" and inputs):
        inputs, name = names.CHOSEN, None
    return Symptom(_wrong(name or _NAMES[fault.kind], inputs), is_blown, stuck)


def _kind_of_inputs(reference: Reference, trial: Trial) -> tuple[str, float]:
    """With the size of the largest."""
    specs, tensors = operands(trial.result.variation()), tensors_of(reference.call)
    chosen = [
        it.double().flatten()
        for at, it in tensors.items()
        if it.numel() and (specs[at].values or (trial.result.probe and it.is_floating_point()))
    ]
    values = torch.cat(chosen or [torch.ones(1)])
    size, spread = float(values.abs().max()), float(values.std(correction=0))
    tests = {
        names.CHOSEN: not chosen,
        names.INFINITE: values.isinf().any(),
        names.LARGE: size >= 64,
        names.ALL_ALIKE: spread == 0,
        names.TINY: size < 0.01,
        names.SHARED_OFFSET: spread < abs(float(values.mean())) / 8,
    }
    return next((name for name, holds in tests.items() if holds), names.CHOSEN), size


def _of_whole(fault: Fault, reference: Reference, trial: Trial, ordinary: bool) -> Iterator[Symptom]:
    kind, size = _kind_of_inputs(reference, trial)
    inputs = None if ordinary else kind
    is_hidden = inputs == names.INFINITE and bool((fault.got.isfinite() & fault.expected.isnan()).any())
    yield replace(_symptom(fault, fault.places, inputs, names.NAN_LOST if is_hidden else None), size=size)


def _of_elements(fault: Fault, reference: Reference, _: Trial, ordinary: bool) -> Iterator[Symptom]:
    tensors, left = tensors_of(reference.call), fault.places
    inputs, largest = inputs_by_element(reference)
    regions: dict[str | None, torch.Tensor] = {None if ordinary else names.CHOSEN: left}
    if fault.kind == "gross" and not ordinary:
        regions = {
            names.INFINITE: inputs.isinf().any(0),
            names.UNDEFINED: fault.expected.isnan(),
            names.POSITIVE: largest >= 1,
            names.NEGATIVE: largest <= -1,
            names.ZERO_INPUT: (inputs[[it.dtype != torch.bool for it in tensors.values()]] == 0).all(0),
            names.SMALL: left,
        }
    for region, mask in regions.items():
        places, left = left & mask, left & ~mask
        if not places.any():
            continue
        at, is_extreme = _plainest(fault, inputs, places)
        pin = {name: _spelled(inputs[row, at], it.dtype) for row, (name, it) in enumerate(tensors.items())}
        sizes, extent = largest[places], f"{int(places.sum()):,} of {len(places):,} elements"
        if len(inputs) == 1 and region in (names.POSITIVE, names.NEGATIVE, names.SMALL):
            extent += f", with inputs from {float(sizes.min()):.4g} to {float(sizes.max()):.4g}"
        is_blown = bool(fault.expected[at].isfinite() & ~fault.got[at].isfinite())
        found = replace(_symptom(fault, places, region), pin=pin, blown=is_blown, extreme=is_extreme)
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
