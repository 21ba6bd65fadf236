"""Each fault that one trial shows, with the inputs that bring it about.

A result's signature names the first thing that is wrong with it. On extreme values one output often holds
several faults, such as an overflow beside a flushed subnormal, so wrong values are split further: by the
kind of error, and by the kind of input that it needs.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from opvary.data.messages import MESSAGES
from opvary.data.reason import OUTPUT_FORM_KINDS, SIDE_EFFECT_KINDS
from opvary.data.result import Result
from opvary.data.signature import Signature, op_family
from opvary.diagnose.patterns import is_accidental_rejection, side_effect_patterns
from opvary.inputs.slots import Operand, operands, operands_of_type
from opvary.runner.trial import Trial
from opvary.verdict import Reference
from opvary.verdict.faults import ValueFault, faults_of, inputs_by_element
from opvary.verdict.outputs import MODERATE_ERROR

# Kinds of error.
WRONG_VALUES, INACCURATE = "wrong values", "inaccurate values"
NAN_LOST = "NaN turned to a number"
# Tensix's limits, which most ops show, by the verdict's kind of fault.
KNOWN_LIMITS = {kind: MESSAGES[kind] for kind in ("nan_lost", "flushed", "signed_zero")}
KNOWN_LIMITS["nan_to_inf"] = "NaN turned to inf"
_ERROR_NAMES = KNOWN_LIMITS | {"gross": WRONG_VALUES, "inaccurate": INACCURATE}

# Kinds of input that a fault may need.
LARGE, SMALL, TINY, ZERO = "large inputs", "small inputs", "tiny inputs", "an input of zero"
POSITIVE, NEGATIVE, CHOSEN = "positive inputs", "negative inputs", "chosen inputs"
COMMON_OFFSET, CONSTANT = "inputs with a common offset", "constant inputs"
INFINITE, UNDEFINED = "infinite inputs", "inputs outside the op's domain"

_ORDINARY_MAGNITUDE = 4  # standard deviations
_EXTREME_EXPONENT = 32  # up or down


@dataclass(frozen=True, eq=False)
class Symptom:
    """One fault as one trial shows it, and what makes the trial a good or a poor example of it."""

    signature: Signature
    name: str  # the kind of error, the side effect, or else the outcome
    inputs: str | None = None  # the kind that it needs; None if ordinary ones show it
    non_finite: bool = False  # a number became inf or NaN
    stuck_at: frozenset[float] = frozenset()  # the wrong numbers, if there are only one or two
    element: dict[Operand, float] | None = None  # the inputs of one wrong element
    magnitude: float = 0.0  # of the inputs from which on it shows
    share: float = 1.0  # of the elements that are wrong
    extent: str = ""  # a sentence about all the wrong elements
    extreme: bool = False  # it needs inputs that no model has

    def matches(self, other: Symptom) -> bool:
        return (self.signature, self.name, self.inputs) == (other.signature, other.name, other.inputs)

    @property
    def is_known(self) -> bool:
        """Whether it is one of Tensix's limits, which most ops show."""
        return self.name in KNOWN_LIMITS.values()

    @property
    def is_gross(self) -> bool:
        return not self.is_known and self.name != INACCURATE

    @property
    def is_wrong_on_ordinary_inputs(self) -> bool:
        """Whether ordinary inputs give wrong results. Only their mutations tell such faults apart."""
        return self.inputs is None and self.signature.outcome == "wrong"

    @property
    def needs_special_inputs(self) -> bool:
        return self.extreme or self.inputs in (INFINITE, UNDEFINED)

    @property
    def needs_large_inputs(self) -> bool:
        if self.inputs in (LARGE, POSITIVE, NEGATIVE, COMMON_OFFSET, INFINITE):
            return True
        return self.inputs is not None and self.magnitude > _ORDINARY_MAGNITUDE

    @property
    def severity(self) -> tuple[bool, ...]:
        """A sort key. Of two examples of one fault, the more severe is reported."""
        return self.is_gross, not self.needs_special_inputs, self.non_finite


def symptoms_of(trial: Trial, *, elementwise: bool, chosen: bool) -> list[Symptom]:
    """Return the faults in a trial. `chosen` says that the search chose its values.

    Ordinary values show at most one fault that is not of a known kind.
    """
    result, reference, verdict = trial.result, trial.reference, trial.verdict
    if result.outcome in ("crash", "hang") or is_accidental_rejection(result):
        return [symptom_of_result(result)]
    if result.outcome != "wrong":
        return []
    if reference is None or result.has(*OUTPUT_FORM_KINDS) or (side_effect_patterns(result) and not chosen):
        return [symptom_of_result(result)]
    ordinary = not chosen and not result.probe
    inputs = None if ordinary else CHOSEN
    if verdict is None or verdict.outcome != "wrong":  # it is wrong by --repeat or --min-pcc
        return [] if chosen else [_value_symptom(trial, INACCURATE, inputs)]
    if reference.kind == "random" or reference.block_floats:  # one element says nothing by itself
        if chosen:
            return []
        is_gross = reference.kind == "random" or (verdict.rel_l2 or 1) > MODERATE_ERROR
        symptom = _value_symptom(trial, WRONG_VALUES if is_gross else INACCURATE, inputs)
        if ordinary:
            return [symptom]
        kind, magnitude = _classify_inputs(trial, reference)  # the probe's, as other dtypes would name them
        return [replace(symptom, inputs=kind if is_gross else CHOSEN, magnitude=magnitude)]
    found: list[Symptom] = []
    for fault in faults_of(reference, list(trial.reply.outputs), verdict, elementwise, not chosen):
        if fault.by_element:
            found += _element_symptoms(trial, reference, fault, ordinary)
        else:
            found.append(_whole_output_symptom(trial, reference, fault, ordinary))
    on_ordinary_inputs = [symptom for symptom in found if not symptom.inputs]
    return [symptom for symptom in found if symptom.inputs] + on_ordinary_inputs[:1]


def symptom_of_result(result: Result) -> Symptom:
    """Return the symptom of a failure that has no wrong values to take apart."""
    # A side effect is the only symptom, since it may also cause wrong values.
    if effects := side_effect_patterns(result):
        reasons = [reason for reason in result.reasons if reason.kind in SIDE_EFFECT_KINDS]
        return Symptom(Signature.of(result.op, result.outcome, reasons), effects[0].name)
    return Symptom(Signature.of(result.op, result.outcome, result.reasons), result.outcome)


def _value_symptom(trial: Trial, name: str, inputs: str | None) -> Symptom:
    return Symptom(Signature(op_family(trial.result.op), "wrong", "values"), name, inputs)


def _symptom_at(trial: Trial, fault: ValueFault, wrong: torch.Tensor, inputs: str | None) -> Symptom:
    """Describe the elements of a fault that the mask `wrong` selects."""
    if fault.kind in KNOWN_LIMITS or (fault.kind == "inaccurate" and inputs):
        inputs = CHOSEN
    got = fault.got[wrong]
    numbers = got.unique().tolist() if got.isfinite().all() else []
    return replace(
        _value_symptom(trial, _ERROR_NAMES[fault.kind], inputs),
        non_finite=bool((~got.isfinite() & fault.expected[wrong].isfinite()).any()),
        stuck_at=frozenset(numbers if len(numbers) <= 2 else ()),
    )


def _classify_inputs(trial: Trial, reference: Reference) -> tuple[str, float]:
    """Return the kind of the inputs that the search or a probe chose, and their largest magnitude."""
    specs = operands(trial.result.variation())
    chosen = [
        tensor.double().flatten()
        for operand, tensor in operands_of_type(reference.call.args, torch.Tensor).items()
        if tensor.numel() and (specs[operand].values or (trial.result.probe and tensor.is_floating_point()))
    ]
    if not chosen:
        return CHOSEN, 1.0
    values = torch.cat(chosen)
    magnitude, spread = float(values.abs().max()), float(values.std(correction=0))
    tests = {
        INFINITE: values.isinf().any(),
        LARGE: magnitude >= 64,
        CONSTANT: spread == 0,
        TINY: magnitude < 0.01,
        COMMON_OFFSET: spread < abs(float(values.mean())) / 8,
    }
    return next((kind for kind, holds in tests.items() if holds), CHOSEN), magnitude


def _whole_output_symptom(trial: Trial, reference: Reference, fault: ValueFault, ordinary: bool) -> Symptom:
    """Describe a fault that cannot be traced to the inputs of single elements."""
    kind, magnitude = _classify_inputs(trial, reference)
    symptom = replace(
        _symptom_at(trial, fault, fault.places, None if ordinary else kind), magnitude=magnitude
    )
    if symptom.inputs == INFINITE and (fault.got.isfinite() & fault.expected.isnan()).any():
        return replace(symptom, name=NAN_LOST)
    return symptom


def _element_symptoms(
    trial: Trial, reference: Reference, fault: ValueFault, ordinary: bool
) -> Iterator[Symptom]:
    """Yield one symptom for each region of the inputs in which an elementwise op has this fault."""
    tensors = operands_of_type(reference.call.args, torch.Tensor)
    inputs, largest = inputs_by_element(reference)
    remaining = fault.places
    regions: dict[str | None, torch.Tensor] = {None if ordinary else CHOSEN: remaining}
    if fault.kind == "gross" and not ordinary:
        regions = {
            INFINITE: inputs.isinf().any(0),
            UNDEFINED: fault.expected.isnan(),
            POSITIVE: largest >= 1,
            NEGATIVE: largest <= -1,
            ZERO: (inputs[[tensor.dtype != torch.bool for tensor in tensors.values()]] == 0).all(0),
            SMALL: remaining,
        }
    for region, mask in regions.items():
        wrong, remaining = remaining & mask, remaining & ~mask
        if not wrong.any():
            continue
        index, is_extreme = _best_example(fault, inputs, wrong)
        values = largest[wrong]
        extent = f"{len(values):,} of {len(wrong):,} elements"
        if len(inputs) == 1 and region in (POSITIVE, NEGATIVE, SMALL):
            extent += f", with inputs from {float(values.min()):.4g} to {float(values.max()):.4g}"
        yield replace(
            _symptom_at(trial, fault, wrong, region),
            element={
                operand: _shortest_number(inputs[row, index], tensor.dtype)
                for row, (operand, tensor) in enumerate(tensors.items())
            },
            non_finite=bool(fault.expected[index].isfinite() & ~fault.got[index].isfinite()),
            extreme=is_extreme,
            magnitude=float(values.abs().min()),
            share=len(values) / len(wrong),
            extent=extent,
        )


def _best_example(fault: ValueFault, inputs: torch.Tensor, wrong: torch.Tensor) -> tuple[int, bool]:
    """Return the index of the wrong element that shows the fault best, and whether its inputs are extreme.

    Inputs of modest size count most, then a result that is inf or NaN, then a large error.
    """
    got, expected, exponents = fault.got, fault.expected, inputs.abs().log2().abs()
    is_extreme = (exponents.nan_to_num(0, 0, 0) > _EXTREME_EXPONENT).any(0)
    has_negative_nan = (inputs.isnan() & inputs.signbit()).any(0)  # which a variation cannot express
    rank = (~got.isfinite() & expected.isfinite()).double() - 2 * is_extreme - 4 * has_negative_nan
    error = ((got - expected).abs() / expected.abs()).nan_to_num(1, 1).clamp(2.0**-30, 1)
    distance = exponents.nan_to_num(150, 150).masked_fill(inputs == 0, 8).sum(0)
    index = int((1000 * rank + 8 * error.log2() - distance).masked_fill(~wrong, -torch.inf).argmax())
    return index, bool(is_extreme[index])


def _shortest_number(value: torch.Tensor, dtype: torch.dtype) -> float:
    """Return the value with just enough digits to round to itself in `dtype`."""
    if not dtype.is_floating_point:
        return int(value)
    digits = 4 if dtype == torch.bfloat16 else 9
    return float(f"{float(value):.{digits}g}")
