"""Values on and around the places where an op of single elements changes its behaviour."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor

from opvary.inputs.probes.sketch import Dice, Filling, Operand, Probe, Sketch, rounds
from opvary.ops import Call
from opvary.ops.record import DOMAINS
from opvary.ops.telling import FAR
from opvary.variation import to_number

_POOL = 1024  # values of each sort
_ORDINARY, _SMALL, _TINY = 8.0, 2.0**-5, 2.0**-14
_LEAST_DIVISOR = 0.25
_TIE_PERIOD = 5
# These are judged element by element, so one tensor can hold all sizes. In others, large values hide the rest.
_ALONE = ("exact", "fill", "basic", "function", "activation")


def probes(sketch: Sketch) -> Iterator[Probe]:
    if not (sketch.record.pointwise or sketch.kind in ("basic", "function", "activation")):
        return
    operands = [it for it in sketch.operands if it.spec.values is None and _has_room(sketch, it)]
    if not operands:
        return
    largest = max(operands, key=lambda it: it.spec.numel)
    needed = max(len(_essentials(sketch, largest)), _TIE_PERIOD)
    names = " and ".join(sketch.scalars)
    purpose = f"values on and around {names or 'its kinks'}, ties, and sizes from small to large"
    for name, first in rounds("edges", needed, largest.spec.numel):
        fill = partial(_edges, sketch, operands, first)
        yield Probe(name, purpose, fill, purpose_at=partial(_side_of_a_scalar, sketch))
    floats = [it for it in operands if it.is_float]
    if sketch.kind == "function":
        yield Probe("small", "values near zero", partial(_sized, sketch, floats, _TINY, _SMALL))
    if sketch.kind not in _ALONE and sketch.record.reach > _ORDINARY:
        fill = partial(_sized, sketch, floats, _ORDINARY, sketch.record.reach)
        yield Probe("large", f"values up to {sketch.record.reach:g}", fill)


def _has_room(sketch: Sketch, operand: Operand) -> bool:
    if operand.is_integer:
        return operand.rule is None or operand.name == sketch.record.divisor
    is_bounded = operand.rule or operand.name in (sketch.record.divisor, *sketch.record.domain)
    return operand.is_float and not (is_bounded and sketch.has_block_floats)  # blocks round small values to 0


def _domain(sketch: Sketch, operand: Operand) -> tuple[float, float]:
    record, rule = sketch.record, operand.rule
    if operand.name in record.domain:
        return record.domain[operand.name]
    if rule and operand.is_float:
        ends = [to_number(it) for it in rule.params] if rule.kind == "uniform" else operand.typical.aminmax()
        return DOMAINS.get(rule) or (float(ends[0]), float(ends[1]))
    is_unsigned = (
        not (operand.dtype.is_signed and sketch.output.dtype.is_signed) and sketch.output.dtype != torch.bool
    )
    reach = _reach(sketch, operand)
    if limit := operand.unsigned_limit:  # only its upper half shows a comparison that is signed
        return 0, min(reach, limit if sketch.kind == "exact" else limit // 2)
    return 0 if is_unsigned or not operand.dtype.is_signed else -reach, reach


def _reach(sketch: Sketch, operand: Operand) -> float:
    record, output = sketch.record, sketch.output.dtype
    if operand.is_integer and sketch.kind in ("exact", "fill", "basic"):
        reach: float = record.integer_reach(sketch.call.args)
    else:
        reach = record.reach if sketch.kind in _ALONE else min(record.reach, _ORDINARY)
        if sketch.kind in ("exact", "fill", "basic"):  # a limit of 65,504 must be reached too
            reach = max([reach, *(2 * abs(it) for it in sketch.scalars.values() if abs(it) < FAR)])
    for dtype in (operand.dtype, output):
        if not dtype.is_floating_point and dtype != torch.bool:
            reach = min(reach, torch.iinfo(dtype).max // 2)
    return reach


def _essentials(sketch: Sketch, operand: Operand) -> Tensor:
    """Each mark and its two sides, the call's own scalars first."""
    scalars = list(sketch.scalars.values())
    marks = [*scalars, *sketch.record.kinks(sketch.call.args), 0, *(-it for it in scalars), 1, -1]
    values: list[float] = []
    for mark in dict.fromkeys(it for it in marks if abs(it) < FAR):
        if operand.is_integer:
            values += [round(mark), round(mark) + 1, round(mark) - 1]
            continue
        step = (abs(mark) or 2**-6) * (2**-6 if operand.dtype == torch.bfloat16 else 2**-10)
        # Where the dtype cannot hold the scalar, torch and a float64 reference differ on which side this is.
        is_held = float(torch.tensor(mark, dtype=operand.dtype)) == mark or sketch.kind == "exact"
        values += [mark if is_held else mark / 2, 1.5 * mark + step, mark - step, mark + step]
    low, high = _domain(sketch, operand)
    values.insert(4, high - 1 if operand.is_integer else high)  # one less, so that float32 cannot hold it
    return _valid(sketch, operand, torch.tensor([*values, low], dtype=torch.float64))


def _valid(sketch: Sketch, operand: Operand, values: Tensor) -> Tensor:
    low, high = _domain(sketch, operand)
    values = values.trunc() if operand.is_integer else values
    is_valid = (values >= low) & (values <= high)
    if operand.name == sketch.record.divisor:
        is_valid &= (values.abs() >= _LEAST_DIVISOR) & (values.abs() <= sketch.record.reach)
    return values[is_valid].to(operand.dtype)


def _edges(sketch: Sketch, operands: list[Operand], first: int, dice: Dice) -> Filling:
    filling, start = {}, 0
    for operand in operands:
        low, high = _domain(sketch, operand)
        essentials, largest = _essentials(sketch, operand), max(-low, high, _TINY)
        sizes = dice.magnitudes(
            1 if operand.is_integer else min(low, _TINY) if low > 0 else _TINY, largest, [_POOL]
        )
        if operand.is_integer:  # with every bit in use
            sizes = torch.cat([sizes.double(), dice.below(int(largest) + 1, [_POOL]).double()])
        ordinary = dice.uniform(max(low, -_ORDINARY), min(high, _ORDINARY), [_POOL])
        spread = torch.cat([(sizes * dice.signs(sizes.shape)).double(), ordinary.double()])
        pool = torch.cat(
            [_valid(sketch, operand, spread), essentials.repeat(_POOL // max(len(essentials), 1))]
        )
        if not len(pool):
            continue
        values = dice.pick(pool, [operand.spec.numel])
        # Each operand has them at places of its own, where a zero in another does not hide them.
        count = min(len(essentials), len(values))
        values[(torch.arange(count) + start) % len(values)] = essentials.roll(
            -first - (start if count < 4 else 0)
        )[:count]
        filling[operand], start = values.reshape(operand.shape), start + len(essentials)
    for number, pair in enumerate(pairwise(filling)):
        _tie(sketch, filling, pair, (first + 2 * number + 1) % _TIE_PERIOD)
    return filling


def _tie(sketch: Sketch, filling: Filling, pair: tuple[Operand, Operand], phase: int) -> None:
    """Make some elements of the larger operand equal to their partners in the other, and some nearly so."""
    small, large = sorted(pair, key=lambda it: it.spec.numel)
    is_alike = small.dtype == large.dtype and _domain(sketch, small) == _domain(sketch, large)
    sizes = zip(reversed(small.shape), reversed(large.shape), strict=False)
    if not is_alike or len(small.shape) > len(large.shape) or any(a not in (1, b) for a, b in sizes):
        return
    values, partners = filling[large].view(-1), filling[small].expand(large.shape).reshape(-1)
    if large.name == sketch.record.divisor:
        partners = torch.where(partners.abs() < _LEAST_DIVISOR, values, partners)
    values[phase::_TIE_PERIOD] = partners[phase::_TIE_PERIOD]
    if sketch.kind == "exact":
        near = partners[phase + 1 :: 2 * _TIE_PERIOD]
        values[phase + 1 :: 2 * _TIE_PERIOD] = (
            near ^ 1 if large.is_integer else near * (1 - torch.finfo(large.dtype).eps * 2)
        )


def _sized(sketch: Sketch, operands: list[Operand], least: float, most: float, dice: Dice) -> Filling:
    filling = {}
    for operand in operands:
        if operand.rule is None and operand.name not in (sketch.record.divisor, *sketch.record.domain):
            filling[operand] = dice.magnitudes(least, most, operand.shape) * dice.signs(operand.shape)
        elif most < 1 and len(pool := _valid(sketch, operand, dice.magnitudes(least, most, [_POOL]))):
            filling[operand] = dice.pick(pool, operand.shape)
    return filling


def _side_of_a_scalar(sketch: Sketch, call: Call, index: Sequence[int]) -> str | None:
    """As in "values above max_val", for the element that was worst."""
    operand = sketch.named("self") or next((it for it in reversed(sketch.operands) if it.is_float), None)
    limits = {name: it for name, it in sketch.scalars.items() if name in sketch.record.limits}
    if (
        not limits
        or operand is None
        or operand.shape != sketch.output.shape
        or len(index) != len(operand.shape)
    ):
        return None
    value = float(call.args[operand.name][tuple(index)])
    name = min(limits, key=lambda it: abs(limits[it] - value))
    return f"values {'above' if value > limits[name] else 'below' if value < limits[name] else 'equal to'} {name}"
