"""Separating a wrong output into its faults, element by element where the op allows."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from opvary.data.reason import BUDGET_KINDS
from opvary.ops import Call
from opvary.verdict.budgets import budget_for, centres, unit_for
from opvary.verdict.metrics import SMALLEST_NORMAL, differs
from opvary.verdict.outputs import MODERATE_ERROR, Verdict, judge_outputs
from opvary.verdict.reference import Reference, wide_outputs, widened

_NUDGE = 2.0**-36
_MILD = 16


def overflows(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Where an integer result has no right answer. int64 is int32 on the device."""
    limits = torch.iinfo(torch.int32 if dtype == torch.int64 else dtype)
    return ~((values.double() >= limits.min) & (values.double() <= limits.max))


def is_subnormal(values: torch.Tensor) -> torch.Tensor:
    return (values != 0) & (values.abs() < SMALLEST_NORMAL)


def inputs_by_element(reference: Reference) -> tuple[torch.Tensor, torch.Tensor]:
    """One flat row for each tensor; and each element's largest input, with its sign."""
    inputs = torch.stack([it.double().flatten() for it in torch.broadcast_tensors(*reference.call.tensors())])
    return inputs, inputs.gather(0, inputs.abs().nan_to_num(0).argmax(0, keepdim=True))[0]


class Elements:
    """All tensors here are flat and float64."""

    def __init__(self, reference: Reference, got: torch.Tensor) -> None:
        exact, dtype = reference.values[0], reference.dtypes[0]
        assert exact is not None and dtype is not None
        self.call, self.kind, self.dtype = reference.call, reference.kind, dtype
        self.inputs, self.largest = inputs_by_element(reference)
        self.got, self.exact, self.rounded = (it.double().flatten() for it in (got, exact, exact.to(dtype)))
        self.is_exact = self.kind == "exact" or not dtype.is_floating_point
        is_narrow = torch.bfloat16 in (dtype, *(tensor.dtype for tensor in self.call.tensors()))
        self._width = "bfloat16" if is_narrow else "float32"

    @cached_property
    def _slope(self) -> torch.Tensor:
        """How much the answer moves with its inputs' rounding. The lesser side counts, so a step does not."""
        call, total = widened(self.call, torch.float64), torch.zeros_like(self.exact)
        for operand in (it for it in call.tensors() if it.is_floating_point()):
            sides = (
                call.with_tensors(lambda t, it=operand, by=by: t * by if t is it else t)
                for by in (1 + _NUDGE, 1 - _NUDGE)
            )
            up, down = ((_first(wide_outputs(side)) - self.exact).abs() for side in sides)
            total += torch.minimum(up, down).nan_to_num(0, 0, 0) / _NUDGE
        return total

    def _over(self, got: torch.Tensor, share: float, floor: Any, width: str) -> torch.Tensor:
        # However steep the op is, its result stays in its range, as a remainder stays below its divisor.
        reach = torch.maximum(self.exact.abs(), self.inputs.abs().amin(0)).clamp(min=1)
        rounding = max(2 * unit_for("basic", width), 4 * unit_for("basic", "float32")) * self._slope
        allowed = share * self.exact.abs() + floor + torch.fmin(rounding, 2 * reach) + SMALLEST_NORMAL
        is_special = ~(got.isfinite() & self.rounded.isfinite())
        return torch.where(is_special, differs(got, self.rounded), (got - self.exact).abs() > allowed)

    def _inaccurate(self, got: torch.Tensor) -> torch.Tensor:
        if self.is_exact:
            return differs(got, self.rounded)
        budget = budget_for(self.kind, self._width, None)
        tails = self.largest.abs().clamp(max=1) / 128 if budget.floor == "tails" else 0
        return self._over(got, 2 * budget.worst, budget.worst * tails, self._width)

    @cached_property
    def gross(self) -> torch.Tensor:
        """Beyond any matter of precision. Near zero, a function is right in absolute terms only."""
        if self.is_exact:
            return differs(self.got, self.rounded)
        budget = budget_for(self.kind, "bfloat16", None)
        floor = 0 if budget.floor in ("none", "terms") else budget.rel_l2
        is_function = budget.floor in ("median", "tails")  # which is computed in float32
        return self._over(self.got, MODERATE_ERROR, floor, "float32" if is_function else self._width)

    def wrong(self) -> torch.Tensor:
        """Without those that torch's own arithmetic gets wrong too, or that have no one right answer."""
        wrong, inputs = self.gross | self._inaccurate(self.got), self.inputs
        if not self.is_exact:
            wrong &= ~self._inaccurate(_first(self.call.outputs()))
            wrong &= ~((self.exact.abs() / torch.finfo(self.dtype).max).log2().abs() < 1)
            if len(inputs) == 1:  # torch's gelu(-inf) is NaN only by accident: the limit is as good
                near = widened(self.call, torch.float64).with_tensors(
                    lambda it: it.nan_to_num(0, 1e100, -1e100)
                )
                is_limit = self.got == _first(wide_outputs(near)).to(self.dtype)
                wrong &= ~(inputs[0].isinf() & self.exact.isnan() & is_limit)
        elif self.dtype != torch.bool and not self.dtype.is_floating_point:
            wrong &= ~overflows(self.exact, self.dtype) & ~overflows(self._unbounded(), self.dtype)
        # Where such an input changes nothing, or stands beside an extreme one, the fault is the other input's.
        wrong &= ~(is_subnormal(inputs).any(0) | self._negative_zero) | self._depends_on_flushing()
        return wrong & ~(inputs.isinf().any(0) & (inputs.nan_to_num(0, 0, 0).abs() > _MILD).any(0))

    def limits(self) -> dict[str, torch.Tensor]:
        """By kind of reason, the elements that one of Tensix's limits would spoil. The first that holds counts."""
        has_subnormal_reciprocal = (self.largest.abs() > 1 / SMALLEST_NORMAL) & self.largest.isfinite()
        underflows = self.exact.abs() < 64 * SMALLEST_NORMAL
        underflows |= has_subnormal_reciprocal & (len(self.inputs) > 1)
        return {
            "nan_to_inf": self.rounded.isnan() & self.got.isinf(),
            "nan_lost": self.inputs.isnan().any(0),
            "flushed": is_subnormal(self.inputs).any(0) | (underflows & (self.got == 0)),
            "signed_zero": self._negative_zero,
        }

    @property
    def _negative_zero(self) -> torch.Tensor:
        return ((self.inputs == 0) & self.inputs.signbit()).any(0)

    def _unbounded(self) -> torch.Tensor:
        args = {
            name: torch.float64 if isinstance(it, torch.dtype) else it for name, it in self.call.args.items()
        }
        call = Call(self.call.schema, args).with_tensors(
            lambda it: it if it.dtype == torch.bool else it.double()
        )
        with suppress(RuntimeError, TypeError):  # an op that only integers have
            return _first(call.outputs())
        return self.exact

    def _depends_on_flushing(self) -> torch.Tensor:
        flushed = self.call.with_tensors(lambda it: it.masked_fill(it.double().abs() < SMALLEST_NORMAL, 0))
        with suppress(RuntimeError):  # torch takes no zero there
            return self._inaccurate(_first(flushed.outputs()))
        return torch.ones_like(self.gross)


def _first(outputs: list[Any]) -> torch.Tensor:
    return outputs[0].double().flatten()


_CLEARLY_OVER = 1.5  # budgets: among thousands of sound cases, a few go just over one by chance


@dataclass(frozen=True)
class ValueFault:
    kind: str  # of reason: gross, inaccurate, or one of `Elements.limits`
    places: torch.Tensor  # the wrong elements of these two flat tensors
    got: torch.Tensor
    expected: torch.Tensor  # rounded to the output's dtype
    by_element: bool = False


def faults_of(
    reference: Reference, outputs: list[torch.Tensor], verdict: Verdict, elementwise: bool, ordinary: bool
) -> list[ValueFault]:
    """Of a wrong verdict on outputs of the right form. `ordinary` values get no excuse for their rounding."""
    shapes = [tensor.shape for tensor in reference.call.tensors()]
    if elementwise and not verdict.position and torch.broadcast_shapes(*shapes) == outputs[0].shape:
        elements = Elements(reference, outputs[0])
        found = list(_of_elements(elements))
        is_diffuse = ordinary and not elements.is_exact and verdict.reasons[0].kind in ("gain", "rel_l2")
        if found or not is_diffuse:
            return found
    return [] if _has_no_answer(reference) else list(_of_whole(reference, outputs, verdict, ordinary))


def _of_elements(elements: Elements) -> Iterator[ValueFault]:
    left = elements.wrong()
    for kind, mask in (elements.limits() | {"gross": elements.gross, "inaccurate": left}).items():
        if (places := left & mask).any():
            yield ValueFault(kind, places, elements.got, elements.rounded, by_element=True)
        left = left & ~places


def _of_whole(
    reference: Reference, outputs: list[torch.Tensor], verdict: Verdict, ordinary: bool
) -> Iterator[ValueFault]:
    mended = list(outputs)
    for position, (got, exact) in enumerate(zip(outputs, reference.values, strict=False)):
        if got is not None and exact is not None and (places := got.isinf() & exact.isnan()).any():
            mended[position] = got.masked_fill(places, torch.nan)
            verdict = judge_outputs(reference, mended)
            yield ValueFault("nan_to_inf", places.flatten(), got.flatten(), exact.flatten())
    if verdict.outcome != "wrong":
        return
    exact, dtype = reference.values[verdict.position], reference.dtypes[verdict.position]
    assert exact is not None and dtype is not None
    got, expected = mended[verdict.position].double().flatten(), exact.to(dtype).double().flatten()
    inputs = torch.cat([torch.zeros(1), *(it.double().flatten() for it in reference.call.tensors())])
    budget, figures = verdict.budget, verdict.figures
    if inputs.isnan().any():
        kind = "nan_lost"
    elif is_subnormal(inputs).any() and not inputs.isinf().any():
        kind = "flushed"
    elif budget is None or figures is None:  # a misplaced NaN or inf, or an exact op
        is_rounded = torch.allclose(got, expected, 2 * unit_for("fill", "bfloat16"), 0, equal_nan=True)
        kind = "inaccurate" if dtype.is_floating_point and is_rounded else "gross"
    elif not ordinary and (got - expected).nan_to_num(0, 0, 0).norm() <= 2 * _sensitivity(reference, verdict):
        return
    elif max(figures.rel_l2 or 0, verdict.worst.get("error", 0) / 2) > MODERATE_ERROR:
        kind = "gross"
    else:
        shares = [abs((figures.gain or 1) - 1) / budget.gain, (figures.rel_l2 or 0) / budget.rel_l2]
        shares.append(verdict.worst.get("error", 0) / budget.worst)
        if inputs.isinf().any() or (verdict.reasons[0].kind in BUDGET_KINDS and max(shares) < _CLEARLY_OVER):
            return
        kind = "inaccurate"
    share = budget.worst if budget else 0
    floor = share * float(expected.nan_to_num(0, 0, 0).abs().mean())
    yield ValueFault(kind, ~torch.isclose(got, expected, share, floor, equal_nan=True), got, expected)


def _has_no_answer(reference: Reference) -> bool:
    """An integer overflows, or torch fails the same test when it computes in the case's own dtype."""
    for value, dtype in zip(reference.values, reference.dtypes, strict=True):
        if value is not None and dtype == torch.int64 and overflows(value, dtype).any():
            return True
    return judge_outputs(reference, reference.call.outputs()).outcome == "wrong"


def _sensitivity(reference: Reference, verdict: Verdict) -> float:
    """How far the answer moves when each input moves by its rounding.

    The matrix unit reads only 10 bits of a float32, but an op that centres must subtract the offset first.
    """
    is_narrow = any(tensor.dtype == torch.bfloat16 for tensor in reference.call.tensors())
    step = unit_for("basic" if centres(reference) else "product", "bfloat16" if is_narrow else "float32")
    generator = torch.Generator().manual_seed(0)

    def jitter(tensor: torch.Tensor) -> torch.Tensor:
        signs = 2 * torch.randint(2, tensor.shape, generator=generator).double() - 1
        return tensor * (1 + step * signs) if tensor.is_floating_point() else tensor

    moved = wide_outputs(widened(reference.call, torch.float64).with_tensors(jitter))[verdict.position]
    exact = reference.values[verdict.position]
    assert moved is not None and exact is not None
    return float((moved - exact).nan_to_num(0, 0, 0).norm())
