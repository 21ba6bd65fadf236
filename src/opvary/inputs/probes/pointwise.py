"""Values on and around the places where an op of single elements changes its behaviour."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor

from opvary.data.tensor import to_number
from opvary.inputs.probes.base import Probe, ProbeInputs, ProbeOperand, ProbeTensors, SeededRandom, rounds
from opvary.inputs.values import ORDINARY, SMALL, TINY
from opvary.ops import Call
from opvary.ops.probes import UNBOUNDED
from opvary.ops.record import DOMAINS

_POOL = 1024  # values of each sort
_LEAST_DIVISOR = 0.25
_TIE_PERIOD = 5
# These are judged element by element, so one tensor can hold all sizes. In others, large values hide the rest.
_ALONE = ("exact", "fill", "basic", "function", "activation")


def probes(inputs: ProbeInputs) -> Iterator[Probe]:
    if not (inputs.record.pointwise or inputs.kind in ("basic", "function", "activation")):
        return
    operands = [it for it in inputs.operands if it.spec.values is None and _has_room(inputs, it)]
    if not operands:
        return
    largest = max(operands, key=lambda it: it.spec.numel)
    needed = max(len(_essentials(inputs, largest)), _TIE_PERIOD)
    names = " and ".join(inputs.scalars)
    purpose = f"values on and around {names or 'its kinks'}, ties, and sizes from small to large"
    for name, first in rounds("edges", needed, largest.spec.numel):
        fill = partial(_edges, inputs, operands, first)
        yield Probe(name, purpose, fill, purpose_at=partial(_side_of_a_scalar, inputs))
    floats = [it for it in operands if it.is_float]
    if inputs.kind == "function":
        yield Probe("small", "values near zero", partial(_sized, inputs, floats, TINY, SMALL))
    if inputs.kind not in _ALONE and inputs.record.max_input > ORDINARY:
        fill = partial(_sized, inputs, floats, ORDINARY, inputs.record.max_input)
        yield Probe("large", f"values up to {inputs.record.max_input:g}", fill)


def _has_room(inputs: ProbeInputs, operand: ProbeOperand) -> bool:
    if operand.is_integer:
        return operand.rule is None or operand.name == inputs.record.divisor
    is_bounded = operand.rule or operand.name in (inputs.record.divisor, *inputs.record.domain)
    return operand.is_float and not (is_bounded and inputs.has_block_floats)  # blocks round small values to 0


def _domain(inputs: ProbeInputs, operand: ProbeOperand) -> tuple[float, float]:
    record, rule = inputs.record, operand.rule
    if operand.name in record.domain:
        return record.domain[operand.name]
    if rule and operand.is_float:
        ends = [to_number(it) for it in rule.params] if rule.kind == "uniform" else operand.typical.aminmax()
        return DOMAINS.get(rule) or (float(ends[0]), float(ends[1]))
    is_unsigned = (
        not (operand.dtype.is_signed and inputs.output.dtype.is_signed) and inputs.output.dtype != torch.bool
    )
    reach = _reach(inputs, operand)
    if limit := operand.unsigned_limit:  # only its upper half shows a comparison that is signed
        return 0, min(reach, limit if inputs.kind == "exact" else limit // 2)
    return 0 if is_unsigned or not operand.dtype.is_signed else -reach, reach


def _reach(inputs: ProbeInputs, operand: ProbeOperand) -> float:
    record, output = inputs.record, inputs.output.dtype
    if operand.is_integer and inputs.kind in ("exact", "fill", "basic"):
        reach: float = record.max_integer_input(inputs.call.args)
    else:
        reach = record.max_input if inputs.kind in _ALONE else min(record.max_input, ORDINARY)
        if inputs.kind in ("exact", "fill", "basic"):  # a limit of 65,504 must be reached too
            reach = max([reach, *(2 * abs(it) for it in inputs.scalars.values() if abs(it) < UNBOUNDED)])
    for dtype in (operand.dtype, output):
        if not dtype.is_floating_point and dtype != torch.bool:
            reach = min(reach, torch.iinfo(dtype).max // 2)
    return reach


def _essentials(inputs: ProbeInputs, operand: ProbeOperand) -> Tensor:
    """Each mark and its two sides, the call's own scalars first."""
    scalars = list(inputs.scalars.values())
    marks = [*scalars, *inputs.record.kinks(inputs.call.args), 0, *(-it for it in scalars), 1, -1]
    values: list[float] = []
    for mark in dict.fromkeys(it for it in marks if abs(it) < UNBOUNDED):
        if operand.is_integer:
            values += [round(mark), round(mark) + 1, round(mark) - 1]
            continue
        step = (abs(mark) or 2**-6) * (2**-6 if operand.dtype == torch.bfloat16 else 2**-10)
        # Where the dtype cannot hold the scalar, torch and a float64 reference differ on which side this is.
        is_held = float(torch.tensor(mark, dtype=operand.dtype)) == mark or inputs.kind == "exact"
        values += [mark if is_held else mark / 2, 1.5 * mark + step, mark - step, mark + step]
    low, high = _domain(inputs, operand)
    values.insert(4, high - 1 if operand.is_integer else high)  # one less, so that float32 cannot hold it
    return _valid(inputs, operand, torch.tensor([*values, low], dtype=torch.float64))


def _valid(inputs: ProbeInputs, operand: ProbeOperand, values: Tensor) -> Tensor:
    low, high = _domain(inputs, operand)
    values = values.trunc() if operand.is_integer else values
    is_valid = (values >= low) & (values <= high)
    if operand.name == inputs.record.divisor:
        is_valid &= (values.abs() >= _LEAST_DIVISOR) & (values.abs() <= inputs.record.max_input)
    return values[is_valid].to(operand.dtype)


def _edges(
    inputs: ProbeInputs, operands: list[ProbeOperand], first: int, random: SeededRandom
) -> ProbeTensors:
    tensors, start = {}, 0
    for operand in operands:
        low, high = _domain(inputs, operand)
        essentials, largest = _essentials(inputs, operand), max(-low, high, TINY)
        sizes = random.magnitudes(
            1 if operand.is_integer else min(low, TINY) if low > 0 else TINY, largest, [_POOL]
        )
        if operand.is_integer:  # with every bit in use
            sizes = torch.cat([sizes.double(), random.below(int(largest) + 1, [_POOL]).double()])
        ordinary = random.uniform(max(low, -ORDINARY), min(high, ORDINARY), [_POOL])
        spread = torch.cat([(sizes * random.signs(sizes.shape)).double(), ordinary.double()])
        pool = torch.cat(
            [_valid(inputs, operand, spread), essentials.repeat(_POOL // max(len(essentials), 1))]
        )
        if not len(pool):
            continue
        values = random.pick(pool, [operand.spec.numel])
        # Each operand has them at places of its own, where a zero in another does not hide them.
        count = min(len(essentials), len(values))
        values[(torch.arange(count) + start) % len(values)] = essentials.roll(
            -first - (start if count < 4 else 0)
        )[:count]
        tensors[operand], start = values.reshape(operand.shape), start + len(essentials)
    for number, pair in enumerate(pairwise(tensors)):
        _tie(inputs, tensors, pair, (first + 2 * number + 1) % _TIE_PERIOD)
    return tensors


def _tie(
    inputs: ProbeInputs, tensors: ProbeTensors, pair: tuple[ProbeOperand, ProbeOperand], phase: int
) -> None:
    """Make some elements of the larger operand equal to their partners in the other, and some nearly so."""
    small, large = sorted(pair, key=lambda it: it.spec.numel)
    is_alike = small.dtype == large.dtype and _domain(inputs, small) == _domain(inputs, large)
    sizes = zip(reversed(small.shape), reversed(large.shape), strict=False)
    if not is_alike or len(small.shape) > len(large.shape) or any(a not in (1, b) for a, b in sizes):
        return
    values, partners = tensors[large].view(-1), tensors[small].expand(large.shape).reshape(-1)
    if large.name == inputs.record.divisor:
        partners = torch.where(partners.abs() < _LEAST_DIVISOR, values, partners)
    values[phase::_TIE_PERIOD] = partners[phase::_TIE_PERIOD]
    if inputs.kind == "exact":
        near = partners[phase + 1 :: 2 * _TIE_PERIOD]
        values[phase + 1 :: 2 * _TIE_PERIOD] = (
            near ^ 1 if large.is_integer else near * (1 - torch.finfo(large.dtype).eps * 2)
        )


def _sized(
    inputs: ProbeInputs, operands: list[ProbeOperand], least: float, most: float, random: SeededRandom
) -> ProbeTensors:
    tensors = {}
    for operand in operands:
        if operand.rule is None and operand.name not in (inputs.record.divisor, *inputs.record.domain):
            tensors[operand] = random.magnitudes(least, most, operand.shape) * random.signs(operand.shape)
        elif most < 1 and len(pool := _valid(inputs, operand, random.magnitudes(least, most, [_POOL]))):
            tensors[operand] = random.pick(pool, operand.shape)
    return tensors


def _side_of_a_scalar(inputs: ProbeInputs, call: Call, index: Sequence[int]) -> str | None:
    """As in "values above max_val", for the element that was worst."""
    operand = inputs.named("self") or next((it for it in reversed(inputs.operands) if it.is_float), None)
    limits = {name: it for name, it in inputs.scalars.items() if name in inputs.record.limits}
    if (
        not limits
        or operand is None
        or operand.shape != inputs.output.shape
        or len(index) != len(operand.shape)
    ):
        return None
    value = float(call.args[operand.name][tuple(index)])
    name = min(limits, key=lambda it: abs(limits[it] - value))
    return f"values {'above' if value > limits[name] else 'below' if value < limits[name] else 'equal to'} {name}"
