"""Classifying the errors in a wrong output, element by element where the op allows."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from opvary.data.reason import BUDGET_KINDS
from opvary.ops import Call
from opvary.verdict.budgets import budget_for, subtracts_mean, unit_for
from opvary.verdict.metrics import SMALLEST_NORMAL, differs
from opvary.verdict.outputs import MODERATE_ERROR, Verdict, judge_outputs
from opvary.verdict.reference import Reference, wide_outputs, widened

_PERTURBATION = 2.0**-36
_MAX_ORDINARY_INPUT = 16
_CLEARLY_OVER = 1.5  # times the budget: among thousands of sound cases, a few exceed it slightly by chance


@dataclass(frozen=True)
class ValueFault:
    """One kind of error in an output, and the elements that have it."""

    kind: str  # a reason's kind: "gross", "inaccurate", or a key of `_ElementErrors.limits`
    places: torch.Tensor  # a mask of the wrong elements in the next two tensors, which are flat
    got: torch.Tensor
    expected: torch.Tensor  # rounded to the output's dtype
    by_element: bool = False  # each element was judged against its own inputs


def _overflows(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Return a mask of the integer results that do not fit the dtype. int64 is int32 on the device."""
    limits = torch.iinfo(torch.int32 if dtype == torch.int64 else dtype)
    return ~((values.double() >= limits.min) & (values.double() <= limits.max))


def _is_subnormal(values: torch.Tensor) -> torch.Tensor:
    return (values != 0) & (values.abs() < SMALLEST_NORMAL)


def inputs_by_element(reference: Reference) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the broadcast inputs, one flat row each, and the input of largest magnitude at each element."""
    inputs = torch.stack(
        [tensor.double().flatten() for tensor in torch.broadcast_tensors(*reference.call.tensors())]
    )
    return inputs, inputs.gather(0, inputs.abs().nan_to_num(0).argmax(0, keepdim=True))[0]


class _ElementErrors:
    """Judges each element of an elementwise op's output separately. All its tensors are flat and float64."""

    def __init__(self, reference: Reference, got: torch.Tensor) -> None:
        exact, dtype = reference.values[0], reference.dtypes[0]
        assert exact is not None and dtype is not None
        self.call, self.kind, self.dtype = reference.call, reference.kind, dtype
        self.inputs, self.largest = inputs_by_element(reference)
        self.got, self.exact, self.rounded = (
            tensor.double().flatten() for tensor in (got, exact, exact.to(dtype))
        )
        self.is_exact = self.kind == "exact" or not dtype.is_floating_point
        is_narrow = torch.bfloat16 in (dtype, *(tensor.dtype for tensor in self.call.tensors()))
        self._width = "bfloat16" if is_narrow else "float32"

    @cached_property
    def _slope(self) -> torch.Tensor:
        """How much each result moves with its inputs' rounding. The smaller side is used, to ignore steps."""
        call, total = widened(self.call, torch.float64), torch.zeros_like(self.exact)
        for operand in (tensor for tensor in call.tensors() if tensor.is_floating_point()):
            sides = (
                call.with_tensors(lambda t, chosen=operand, by=by: t * by if t is chosen else t)
                for by in (1 + _PERTURBATION, 1 - _PERTURBATION)
            )
            up, down = ((_first_output(wide_outputs(side)) - self.exact).abs() for side in sides)
            total += torch.minimum(up, down).nan_to_num(0, 0, 0) / _PERTURBATION
        return total

    def _exceeds(self, got: torch.Tensor, share: float, floor: Any, width: str) -> torch.Tensor:
        """Return a mask of errors above `share` of the result, plus `floor`, plus the inputs' rounding."""
        # However steep the op is, its result stays in its range, as a remainder stays below its divisor.
        reach = torch.maximum(self.exact.abs(), self.inputs.abs().amin(0)).clamp(min=1)
        rounding = max(2 * unit_for("basic", width), 4 * unit_for("basic", "float32")) * self._slope
        allowed = share * self.exact.abs() + floor + torch.fmin(rounding, 2 * reach) + SMALLEST_NORMAL
        is_special = ~(got.isfinite() & self.rounded.isfinite())
        return torch.where(is_special, differs(got, self.rounded), (got - self.exact).abs() > allowed)

    def _inaccurate(self, got: torch.Tensor) -> torch.Tensor:
        """Return a mask of the elements that are clearly outside the budget."""
        if self.is_exact:
            return differs(got, self.rounded)
        budget = budget_for(self.kind, self._width, None)
        tails = self.largest.abs().clamp(max=1) / 128 if budget.floor == "tails" else 0
        return self._exceeds(got, 2 * budget.worst, budget.worst * tails, self._width)

    @cached_property
    def gross(self) -> torch.Tensor:
        """A mask of errors too large to be rounding. Near zero, a function needs only absolute accuracy."""
        if self.is_exact:
            return differs(self.got, self.rounded)
        budget = budget_for(self.kind, "bfloat16", None)
        floor = 0 if budget.floor in ("none", "terms") else budget.rel_l2
        is_function = budget.floor in ("median", "tails")  # which is computed in float32
        return self._exceeds(self.got, MODERATE_ERROR, floor, "float32" if is_function else self._width)

    def wrong(self) -> torch.Tensor:
        """Return a mask of the wrong elements, except where torch is wrong too or no one answer is right."""
        wrong, inputs = self.gross | self._inaccurate(self.got), self.inputs
        if not self.is_exact:
            wrong &= ~self._inaccurate(_first_output(self.call.outputs()))
            wrong &= ~((self.exact.abs() / torch.finfo(self.dtype).max).log2().abs() < 1)
            if len(inputs) == 1:  # torch's gelu(-inf) is NaN only by accident: the limit is as good
                near = widened(self.call, torch.float64).with_tensors(
                    lambda tensor: tensor.nan_to_num(0, 1e100, -1e100)
                )
                is_limit = self.got == _first_output(wide_outputs(near)).to(self.dtype)
                wrong &= ~(inputs[0].isinf() & self.exact.isnan() & is_limit)
        elif self.dtype != torch.bool and not self.dtype.is_floating_point:
            wrong &= ~_overflows(self.exact, self.dtype) & ~_overflows(self._without_overflow(), self.dtype)
        # Skip a subnormal or -0 input whose flushing changes nothing, and an infinity paired with a large value.
        # A fault there belongs to the other input.
        wrong &= ~(_is_subnormal(inputs).any(0) | self._negative_zero) | self._depends_on_flushing()
        return wrong & ~(
            inputs.isinf().any(0) & (inputs.nan_to_num(0, 0, 0).abs() > _MAX_ORDINARY_INPUT).any(0)
        )

    def limits(self) -> dict[str, torch.Tensor]:
        """Return, by kind of reason, the elements that a known limit of Tensix affects. The first wins."""
        has_subnormal_reciprocal = (self.largest.abs() > 1 / SMALLEST_NORMAL) & self.largest.isfinite()
        underflows = self.exact.abs() < 64 * SMALLEST_NORMAL
        underflows |= has_subnormal_reciprocal & (len(self.inputs) > 1)
        return {
            "nan_to_inf": self.rounded.isnan() & self.got.isinf(),
            "nan_lost": self.inputs.isnan().any(0),
            "flushed": _is_subnormal(self.inputs).any(0) | (underflows & (self.got == 0)),
            "signed_zero": self._negative_zero,
        }

    @property
    def _negative_zero(self) -> torch.Tensor:
        return ((self.inputs == 0) & self.inputs.signbit()).any(0)

    def _without_overflow(self) -> torch.Tensor:
        """Return an integer op's result computed in float64, where it cannot wrap around."""
        args = {
            name: torch.float64 if isinstance(value, torch.dtype) else value
            for name, value in self.call.args.items()
        }
        call = Call(self.call.schema, args).with_tensors(
            lambda tensor: tensor if tensor.dtype == torch.bool else tensor.double()
        )
        with suppress(RuntimeError, TypeError):  # an op that only integers have
            return _first_output(call.outputs())
        return self.exact

    def _depends_on_flushing(self) -> torch.Tensor:
        """Return a mask of the results that change if subnormal inputs are flushed to zero."""
        flushed = self.call.with_tensors(
            lambda tensor: tensor.masked_fill(tensor.double().abs() < SMALLEST_NORMAL, 0)
        )
        with suppress(RuntimeError):  # torch rejects a zero in this argument
            return self._inaccurate(_first_output(flushed.outputs()))
        return torch.ones_like(self.gross)


def _first_output(outputs: list[Any]) -> torch.Tensor:
    return outputs[0].double().flatten()


def faults_of(
    reference: Reference, outputs: list[torch.Tensor], verdict: Verdict, elementwise: bool, ordinary: bool
) -> list[ValueFault]:
    """Split a wrong verdict into its faults. The outputs must have the right shapes and dtypes.

    If the inputs are `ordinary` and not extreme, sensitivity to their rounding does not excuse an error.
    """
    shapes = [tensor.shape for tensor in reference.call.tensors()]
    if elementwise and not verdict.position and torch.broadcast_shapes(*shapes) == outputs[0].shape:
        elements = _ElementErrors(reference, outputs[0])
        found = list(_elementwise_faults(elements))
        is_diffuse = ordinary and not elements.is_exact and verdict.reasons[0].kind in ("gain", "rel_l2")
        if found or not is_diffuse:
            return found
    return (
        [] if _has_no_answer(reference) else list(_whole_output_faults(reference, outputs, verdict, ordinary))
    )


def _elementwise_faults(elements: _ElementErrors) -> Iterator[ValueFault]:
    remaining = elements.wrong()
    for kind, mask in (elements.limits() | {"gross": elements.gross, "inaccurate": remaining}).items():
        if (places := remaining & mask).any():
            yield ValueFault(kind, places, elements.got, elements.rounded, by_element=True)
        remaining = remaining & ~places


def _whole_output_faults(
    reference: Reference, outputs: list[torch.Tensor], verdict: Verdict, ordinary: bool
) -> Iterator[ValueFault]:
    """Yield the faults of outputs that cannot be judged element by element."""
    corrected = list(outputs)
    for position, (got, exact) in enumerate(zip(outputs, reference.values, strict=False)):
        if got is not None and exact is not None and (places := got.isinf() & exact.isnan()).any():
            corrected[position] = got.masked_fill(places, torch.nan)
            verdict = judge_outputs(reference, corrected)
            yield ValueFault("nan_to_inf", places.flatten(), got.flatten(), exact.flatten())
    if verdict.outcome != "wrong":
        return
    exact, dtype = reference.values[verdict.position], reference.dtypes[verdict.position]
    assert exact is not None and dtype is not None
    got, expected = corrected[verdict.position].double().flatten(), exact.to(dtype).double().flatten()
    inputs = torch.cat([torch.zeros(1), *(tensor.double().flatten() for tensor in reference.call.tensors())])
    budget, metrics = verdict.budget, verdict.metrics
    if inputs.isnan().any():
        kind = "nan_lost"
    elif _is_subnormal(inputs).any() and not inputs.isinf().any():
        kind = "flushed"
    elif budget is None or metrics is None:  # a misplaced NaN or inf, or an exact op
        is_rounded = torch.allclose(got, expected, 2 * unit_for("fill", "bfloat16"), 0, equal_nan=True)
        kind = "inaccurate" if dtype.is_floating_point and is_rounded else "gross"
    elif not ordinary and (got - expected).nan_to_num(0, 0, 0).norm() <= 2 * _sensitivity(reference, verdict):
        return
    elif max(metrics.rel_l2 or 0, verdict.worst.get("error", 0) / 2) > MODERATE_ERROR:
        kind = "gross"
    else:
        shares = [abs((metrics.gain or 1) - 1) / budget.gain, (metrics.rel_l2 or 0) / budget.rel_l2]
        shares.append(verdict.worst.get("error", 0) / budget.worst)
        if inputs.isinf().any() or (verdict.reasons[0].kind in BUDGET_KINDS and max(shares) < _CLEARLY_OVER):
            return
        kind = "inaccurate"
    share = budget.worst if budget else 0
    floor = share * float(expected.nan_to_num(0, 0, 0).abs().mean())
    yield ValueFault(kind, ~torch.isclose(got, expected, share, floor, equal_nan=True), got, expected)


def _has_no_answer(reference: Reference) -> bool:
    """Return whether an integer overflows, or torch itself fails when it computes in the case's dtype."""
    for value, dtype in zip(reference.values, reference.dtypes, strict=True):
        if value is not None and dtype == torch.int64 and _overflows(value, dtype).any():
            return True
    return judge_outputs(reference, reference.call.outputs()).outcome == "wrong"


def _sensitivity(reference: Reference, verdict: Verdict) -> float:
    """Return how far the result moves when each input moves by its rounding.

    The matrix unit reads only 10 bits of a float32, but an op that centres must subtract the offset first.
    """
    is_narrow = any(tensor.dtype == torch.bfloat16 for tensor in reference.call.tensors())
    step = unit_for(
        "basic" if subtracts_mean(reference) else "product", "bfloat16" if is_narrow else "float32"
    )
    generator = torch.Generator().manual_seed(0)

    def jitter(tensor: torch.Tensor) -> torch.Tensor:
        signs = 2 * torch.randint(2, tensor.shape, generator=generator).double() - 1
        return tensor * (1 + step * signs) if tensor.is_floating_point() else tensor

    moved = wide_outputs(widened(reference.call, torch.float64).with_tensors(jitter))[verdict.position]
    exact = reference.values[verdict.position]
    assert moved is not None and exact is not None
    return float((moved - exact).nan_to_num(0, 0, 0).norm())
