"""Probes for elementwise ops, with values on and around the points where their behaviour changes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor

from opvary.data.tensor import to_number
from opvary.inputs.probes.base import Probe, ProbeInputs, ProbeOperand, ProbeTensors, SeededRandom, rounds
from opvary.inputs.values import FAR_APART_INTEGERS, MAX_ORDINARY, SMALL, TINY
from opvary.ops import Call
from opvary.ops.probes import UNBOUNDED
from opvary.ops.record import DOMAINS

_POOL_SIZE = 1024  # values of each sort
_LEAST_DIVISOR = 0.25
_TIE_PERIOD = 5
# Ops of these kinds can take all magnitudes in one tensor. In others, large values would hide the small ones.
_JUDGED_PER_ELEMENT = ("exact", "fill", "basic", "function", "activation")


def probes(inputs: ProbeInputs) -> Iterator[Probe]:
    if not (inputs.record.pointwise or inputs.kind in ("basic", "function", "activation")):
        return
    operands = [
        operand for operand in inputs.operands if operand.spec.values is None and _may_vary(inputs, operand)
    ]
    if not operands:
        return
    largest = max(operands, key=lambda operand: operand.spec.numel)
    needed = max(len(_edge_values(inputs, largest)), _TIE_PERIOD)
    names = " and ".join(inputs.scalars)
    purpose = f"values on and around {names or 'its kinks'}, ties, and sizes from small to large"
    for name, first in rounds("edges", needed, largest.spec.numel):
        fill = partial(_fill_edges, inputs, operands, first)
        yield Probe(name, purpose, fill, purpose_at=partial(_describe_worst_input, inputs))
    floats = [operand for operand in operands if operand.is_float]
    integers = [
        operand for operand in operands if operand.spec.dtype in ("int32", "int64") and operand.is_free
    ]
    if integers and (inputs.record.selects or (inputs.kind == "exact" and inputs.record.limits)):
        purpose = "integers near both ends of int32, whose difference overflows"
        yield Probe("far-apart", purpose, partial(_fill_from, integers, FAR_APART_INTEGERS))
    if limits := _rounded_limits(inputs):
        wide = [operand for operand in floats if operand.spec.dtype == "float32" and operand.is_free]
        yield Probe(
            "limits", "values equal to a limit, as float32 holds it", partial(_fill_from, wide, limits)
        )
    if inputs.kind == "function":
        yield Probe("small", "values near zero", partial(_fill_magnitudes, inputs, floats, TINY, SMALL))
    if inputs.kind not in _JUDGED_PER_ELEMENT and inputs.record.max_input > MAX_ORDINARY:
        fill = partial(_fill_magnitudes, inputs, floats, MAX_ORDINARY, inputs.record.max_input)
        yield Probe("large", f"values up to {inputs.record.max_input:g}", fill)
    if inputs.record.is_cast or inputs.record.rounds_to_nearest:
        wide = [operand for operand in operands if operand.spec.dtype in ("float32", "int32", "int64")]
        if wide and inputs.output.dtype == torch.bfloat16:
            purpose = "values at and next to the midpoint of two bfloat16 numbers"
            yield Probe("halfway", purpose, partial(_fill_midpoints, wide))


def _rounded_limits(inputs: ProbeInputs) -> list[float]:
    """Return the limits that `edges` does not reach because float32 must round them, with both signs."""
    if inputs.kind == "exact":
        return []
    limits = [scalar for name, scalar in inputs.scalars.items() if name in inputs.record.limits]
    rounded = [limit for limit in limits if abs(limit) < UNBOUNDED and float(torch.tensor(limit)) != limit]
    return [*rounded, *(-limit for limit in rounded)]


def _fill_from(operands: list[ProbeOperand], pool: Sequence[float], random: SeededRandom) -> ProbeTensors:
    return {operand: random.pick(pool, operand.shape) for operand in operands}


def _fill_midpoints(operands: list[ProbeOperand], random: SeededRandom) -> ProbeTensors:
    """Return whole numbers from 2²⁰ to 2²¹, where bfloat16 has steps of 2¹³, around the midpoints of those."""
    tensors = {}
    for operand in operands:
        midpoints = (2 * random.below(128, operand.shape) + 257) * 2**12
        tensors[operand] = (midpoints + random.pick([0, 0, -1, 1], operand.shape)) * random.signs(
            operand.shape
        )
    return tensors


def _may_vary(inputs: ProbeInputs, operand: ProbeOperand) -> bool:
    """Return whether this probe may replace the operand's values."""
    if operand.is_integer:
        return operand.rule is None or operand.name == inputs.record.divisor
    is_bounded = operand.rule or operand.name in (inputs.record.divisor, *inputs.record.domain)
    return operand.is_float and not (is_bounded and inputs.has_block_floats)  # blocks round small values to 0


def _domain(inputs: ProbeInputs, operand: ProbeOperand) -> tuple[float, float]:
    """Return the lowest and the highest value that the operand may take."""
    record, rule = inputs.record, operand.rule
    if operand.name in record.domain:
        return record.domain[operand.name]
    if rule and operand.is_float:
        is_range = rule.kind == "uniform"
        ends = [to_number(param) for param in rule.params] if is_range else operand.typical.aminmax()
        return DOMAINS.get(rule) or (float(ends[0]), float(ends[1]))
    is_unsigned = (
        not (operand.dtype.is_signed and inputs.output.dtype.is_signed) and inputs.output.dtype != torch.bool
    )
    largest = _largest_magnitude(inputs, operand)
    if limit := operand.unsigned_limit:  # only its upper half shows a comparison that is signed
        return 0, min(largest, limit if inputs.kind == "exact" else limit // 2)
    if is_unsigned or not operand.dtype.is_signed:
        return 0, largest
    return -largest, largest


def _largest_magnitude(inputs: ProbeInputs, operand: ProbeOperand) -> float:
    record, output = inputs.record, inputs.output.dtype
    if operand.is_integer and inputs.kind in ("exact", "fill", "basic"):
        largest: float = record.max_integer_input(inputs.call.args)
    else:
        largest = (
            record.max_input if inputs.kind in _JUDGED_PER_ELEMENT else min(record.max_input, MAX_ORDINARY)
        )
        if inputs.kind in ("exact", "fill", "basic"):  # a limit of 65,504 must be reached too
            largest = max(
                [largest, *(2 * abs(scalar) for scalar in inputs.scalars.values() if abs(scalar) < UNBOUNDED)]
            )
    for dtype in (operand.dtype, output):
        if not dtype.is_floating_point and dtype != torch.bool:
            largest = min(largest, torch.iinfo(dtype).max // 2)
    return largest


def _edge_values(inputs: ProbeInputs, operand: ProbeOperand) -> Tensor:
    """Return each point where the op may change behaviour, with values on both sides of it.

    The call's own scalars come first. The ends of the operand's domain are included.
    """
    scalars = list(inputs.scalars.values())
    points = [*scalars, *inputs.record.kinks(inputs.call.args), 0, *(-scalar for scalar in scalars), 1, -1]
    values: list[float] = []
    for point in dict.fromkeys(point for point in points if abs(point) < UNBOUNDED):
        if operand.is_integer:
            values += [round(point), round(point) + 1, round(point) - 1]
            continue
        step = (abs(point) or 2**-6) * (2**-6 if operand.dtype == torch.bfloat16 else 2**-10)
        # Where the dtype cannot hold the scalar, torch and a float64 reference differ on which side this is.
        is_held = float(torch.tensor(point, dtype=operand.dtype)) == point or inputs.kind == "exact"
        values += [point if is_held else point / 2, 1.5 * point + step, point - step, point + step]
    low, high = _domain(inputs, operand)
    values.insert(4, high - 1 if operand.is_integer else high)  # one less, so that float32 cannot hold it
    return _keep_valid(inputs, operand, torch.tensor([*values, low], dtype=torch.float64))


def _keep_valid(inputs: ProbeInputs, operand: ProbeOperand, values: Tensor) -> Tensor:
    """Return those of the values that lie in the operand's domain, in its dtype."""
    low, high = _domain(inputs, operand)
    values = values.trunc() if operand.is_integer else values
    is_valid = (values >= low) & (values <= high)
    if operand.name == inputs.record.divisor:
        is_valid &= (values.abs() >= _LEAST_DIVISOR) & (values.abs() <= inputs.record.max_input)
    return values[is_valid].to(operand.dtype)


def _fill_edges(
    inputs: ProbeInputs, operands: list[ProbeOperand], first: int, random: SeededRandom
) -> ProbeTensors:
    """Fill the operands with their edge values, from index `first` on, among values of all magnitudes."""
    tensors, start = {}, 0
    for operand in operands:
        low, high = _domain(inputs, operand)
        edges, largest = _edge_values(inputs, operand), max(-low, high, TINY)
        if operand.is_integer:
            smallest: float = 1
        else:
            smallest = min(low, TINY) if low > 0 else TINY
        magnitudes = random.magnitudes(smallest, largest, [_POOL_SIZE])
        if operand.is_integer:  # with every bit in use
            magnitudes = torch.cat(
                [magnitudes.double(), random.below(int(largest) + 1, [_POOL_SIZE]).double()]
            )
        ordinary = random.uniform(max(low, -MAX_ORDINARY), min(high, MAX_ORDINARY), [_POOL_SIZE])
        spread = torch.cat([(magnitudes * random.signs(magnitudes.shape)).double(), ordinary.double()])
        pool = torch.cat(
            [_keep_valid(inputs, operand, spread), edges.repeat(_POOL_SIZE // max(len(edges), 1))]
        )
        if not len(pool):
            continue
        values = random.pick(pool, [operand.spec.numel])
        # Each operand has its edge values at different places, so that a zero in another does not hide them.
        count = min(len(edges), len(values))
        shift = first + (start if count < 4 else 0)
        values[(torch.arange(count) + start) % len(values)] = edges.roll(-shift)[:count]
        tensors[operand], start = values.reshape(operand.shape), start + len(edges)
    for number, pair in enumerate(pairwise(tensors)):
        _add_ties(inputs, tensors, pair, (first + 2 * number + 1) % _TIE_PERIOD)
    return tensors


def _add_ties(
    inputs: ProbeInputs, tensors: ProbeTensors, pair: tuple[ProbeOperand, ProbeOperand], phase: int
) -> None:
    """Make some elements of the larger operand equal to their partners in the other, and some nearly so."""
    small, large = sorted(pair, key=lambda operand: operand.spec.numel)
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


def _fill_magnitudes(
    inputs: ProbeInputs, operands: list[ProbeOperand], least: float, most: float, random: SeededRandom
) -> ProbeTensors:
    """Fill the operands with values whose magnitudes are from `least` to `most`, where those are valid."""
    tensors = {}
    for operand in operands:
        if operand.rule is None and operand.name not in (inputs.record.divisor, *inputs.record.domain):
            tensors[operand] = random.magnitudes(least, most, operand.shape) * random.signs(operand.shape)
        elif most < 1:
            pool = _keep_valid(inputs, operand, random.magnitudes(least, most, [_POOL_SIZE]))
            if len(pool):
                tensors[operand] = random.pick(pool, operand.shape)
    return tensors


def _describe_worst_input(inputs: ProbeInputs, call: Call, index: Sequence[int]) -> str | None:
    """Describe the input at `index` relative to the nearest limit, as in "values above max_val"."""
    operand = inputs.named("self") or next(
        (tensor for tensor in reversed(inputs.operands) if tensor.is_float), None
    )
    limits = {name: scalar for name, scalar in inputs.scalars.items() if name in inputs.record.limits}
    if (
        not limits
        or operand is None
        or operand.shape != inputs.output.shape
        or len(index) != len(operand.shape)
    ):
        return None
    value = float(call.args[operand.name][tuple(index)])
    nearest = min(limits, key=lambda name: abs(limits[name] - value))
    if value > limits[nearest]:
        return f"values above {nearest}"
    if value < limits[nearest]:
        return f"values below {nearest}"
    return f"values equal to {nearest}"
