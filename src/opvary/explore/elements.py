"""The faults in an elementwise op's output, where each element is a case of its own."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any

import torch

from opvary.explore import symptom as kinds
from opvary.explore.symptom import Symptom
from opvary.explore.values import tensors_of
from opvary.ops import Call
from opvary.verdict import Reference
from opvary.verdict.budgets import budget_for
from opvary.verdict.figures import SMALLEST_NORMAL, differs
from opvary.verdict.reference import wide_outputs, widened

GROSS = 0.25  # a relative error beyond this is no matter of precision
_NUDGE = 2.0**-36
_FLOAT32_STEP = 2.0**-20  # a few ulps
_MILD = 16
_EXTREME = 32  # as a power of two, up or down
_NEGLIGIBLE = 2.0**-6  # for functions, whose results near zero are right in absolute terms only


def stuck_at(wrong: torch.Tensor) -> float | None:
    """The one number that all these wrong elements hold, if there is one."""
    return float(wrong[0]) if len(wrong) and wrong[0].isfinite() and (wrong == wrong[0]).all() else None


def beyond(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Where an integer result overflows. int64 is int32 on the device, and overflow has no right answer."""
    limits = torch.iinfo(torch.int32 if dtype == torch.int64 else dtype)
    return ~((values.double() >= limits.min) & (values.double() <= limits.max))


class Elements:
    """All tensors here are flat and float64."""

    def __init__(self, reference: Reference, got: torch.Tensor) -> None:
        exact, dtype = reference.values[0], reference.dtypes[0]
        assert exact is not None and dtype is not None
        self.reference, self.dtype = reference, dtype
        self.tensors = tensors_of(reference.call)
        self.inputs = torch.stack([it.double().expand(exact.shape).flatten() for it in self.tensors.values()])
        self.got, self.exact = got.double().flatten(), exact.double().flatten()
        self.rounded = exact.to(dtype).double().flatten()
        self.is_exact = reference.kind == "exact" or not dtype.is_floating_point
        is_narrow = torch.bfloat16 in (dtype, *(tensor.dtype for tensor in self.tensors.values()))
        self._step = 2.0**-8 if is_narrow else _FLOAT32_STEP
        self._budget = (
            0.0
            if self.is_exact
            else budget_for(reference.kind, "bfloat16" if is_narrow else "float32", None).worst
        )

    @cached_property
    def largest(self) -> torch.Tensor:
        """Of each element's inputs, with its sign."""
        return self.inputs.gather(0, self.inputs.abs().nan_to_num(0).argmax(0, keepdim=True))[0]

    @cached_property
    def _slope(self) -> torch.Tensor:
        """How much the answer moves with its inputs' rounding. The lesser side counts, so a step does not."""
        call, total = widened(self.reference.call, torch.float64), torch.zeros_like(self.exact)
        for operand in (it for it in call.tensors() if it.is_floating_point()):
            sides = (
                call.with_tensors(lambda t, it=operand, by=by: t * by if t is it else t)
                for by in (1 + _NUDGE, 1 - _NUDGE)
            )
            up, down = ((_first(wide_outputs(side)) - self.exact).abs() for side in sides)
            total += torch.minimum(up, down).nan_to_num(0, 0, 0) / _NUDGE
        return total

    def _over(self, got: torch.Tensor, share: float, floor: Any, step: float) -> torch.Tensor:
        if self.is_exact:
            return differs(got, self.rounded)
        # However steep the op is, its result stays in its range, as a remainder stays below its divisor.
        reach = torch.maximum(self.exact.abs(), self.inputs.abs().amin(0)).clamp(min=1)
        allowed = (
            share * self.exact.abs() + floor + 2 * torch.fmin(step * self._slope, reach) + SMALLEST_NORMAL
        )
        is_special = ~(got.isfinite() & self.rounded.isfinite())
        return torch.where(is_special, differs(got, self.rounded), (got - self.exact).abs() > allowed)

    def _inaccurate(self, got: torch.Tensor) -> torch.Tensor:
        tails = self.largest.abs().clamp(max=1) / 128 if self.reference.kind == "activation" else 0
        return self._over(got, 2 * self._budget, self._budget * tails, self._step)

    @cached_property
    def gross(self) -> torch.Tensor:
        is_function = self.reference.kind in ("function", "activation")
        floor = 0 if self.reference.kind in ("basic", "fill") else _NEGLIGIBLE
        return self._over(self.got, GROSS, floor, _FLOAT32_STEP if is_function else self._step)

    @cached_property
    def bad(self) -> torch.Tensor:
        """Without those that torch's own arithmetic gets wrong too, or that have no one right answer."""
        wrong, call = self.gross | self._inaccurate(self.got), self.reference.call
        if not wrong.any():
            return wrong
        if self.dtype.is_floating_point and not self.is_exact:
            wrong &= ~self._inaccurate(_first(call.outputs()))
            share_of_largest = self.exact.abs() / torch.finfo(self.dtype).max
            wrong &= ~((share_of_largest > 0.5) & (share_of_largest < 2))
            if len(self.inputs) == 1:  # torch's gelu(-inf) is NaN only by accident: the limit is as good
                limits = widened(call, torch.float64).with_tensors(
                    lambda it: it.clamp(-1e100, 1e100) if it.is_floating_point() else it
                )
                is_limit = self.got == _first(wide_outputs(limits)).to(self.dtype)
                wrong &= ~(self.inputs[0].isinf() & self.exact.isnan() & is_limit)
        elif self.dtype != torch.bool and not self.dtype.is_floating_point:
            wrong &= ~beyond(self.exact, self.dtype)
            with suppress(RuntimeError, TypeError):  # an op that only integers have
                args = {
                    name: torch.float64 if isinstance(it, torch.dtype) else it
                    for name, it in call.args.items()
                }
                unbounded = Call(call.schema, args).with_tensors(
                    lambda it: it if it.dtype == torch.bool else it.double()
                )
                wrong &= ~beyond(_first(unbounded.outputs()), self.dtype)
        return wrong

    def _depends_on_flushing(self) -> torch.Tensor:
        def flushed(tensor: torch.Tensor) -> torch.Tensor:
            return (
                tensor.masked_fill(tensor.abs() < SMALLEST_NORMAL, 0)
                if tensor.is_floating_point()
                else tensor
            )

        try:
            return self._inaccurate(_first(self.reference.call.with_tensors(flushed).outputs()))
        except RuntimeError:  # torch takes no zero there
            return torch.ones_like(self.bad)

    def symptoms(self, *, ordinary: bool) -> Iterator[Symptom]:
        """With `ordinary` values there is one at most, beside the known kinds."""
        left, inputs = self.bad.clone(), self.inputs
        if not left.any():
            return
        is_huge = (
            self.largest.abs() > 1 / SMALLEST_NORMAL
        ) & self.largest.isfinite()  # its reciprocal is subnormal
        underflows = (self.got == 0) & (
            (self.exact.abs() < 64 * SMALLEST_NORMAL) | (is_huge & (len(inputs) > 1))
        )
        subnormal = ((inputs != 0) & (inputs.abs() < SMALLEST_NORMAL)).any(0)
        negative_zero = ((inputs == 0) & inputs.signbit()).any(0)
        # Where such an input changes nothing, or stands beside an extreme one, the fault is the other input's.
        left &= ~(subnormal | negative_zero) | self._depends_on_flushing()
        left &= ~(inputs.isinf().any(0) & (inputs.nan_to_num(0, 0, 0).abs() > _MILD).any(0))
        groups: list[tuple[torch.Tensor, str, str | None, str]] = [
            (self.rounded.isnan() & self.got.isinf(), kinds.NAN_TO_INF, kinds.CHOSEN, ""),
            (inputs.isnan().any(0), kinds.NAN_LOST, kinds.CHOSEN, ""),
            (subnormal | underflows, kinds.FLUSHED, kinds.CHOSEN, ""),
            (negative_zero, kinds.SIGNED_ZERO, kinds.CHOSEN, ""),
        ]
        floats = inputs[[tensor.dtype != torch.bool for tensor in self.tensors.values()]]
        if ordinary:
            groups.append((self.gross, kinds.WRONG, None, ""))
            groups.append((left, kinds.INACCURATE, None, ""))
        else:
            groups += [
                (self.gross & inputs.isinf().any(0), kinds.WRONG, kinds.INFINITE, ""),
                (self.rounded.isnan(), kinds.WRONG, kinds.UNDEFINED, ""),
                (self.gross & (self.largest >= 1), kinds.WRONG, kinds.LARGE, "positive"),
                (self.gross & (self.largest <= -1), kinds.WRONG, kinds.LARGE, "negative"),
                (self.gross & (floats == 0).all(0), kinds.WRONG, kinds.ZERO, ""),
                (self.gross, kinds.WRONG, kinds.SMALL, ""),
                (left, kinds.INACCURATE, kinds.CHOSEN, ""),
            ]
        for mask, group, region, sign in groups:
            places = left & mask
            if places.any():
                yield self._symptom(places, group, region, sign)
                if region is None:
                    return
            left &= ~places

    def _symptom(self, places: torch.Tensor, group: str, region: str | None, sign: str) -> Symptom:
        """Its example is the plainest: an inf or NaN if there is one, from round inputs of modest size."""
        inputs, got, exact = self.inputs[:, places], self.got[places], self.exact[places]
        blown = ~got.isfinite() & self.rounded[places].isfinite()
        dtypes = [tensor.dtype for tensor in self.tensors.values()]
        spelled = [_shortest(row, dtype) for row, dtype in zip(inputs, dtypes, strict=True)]
        distance = inputs.abs().log2().abs().nan_to_num(150, 150).masked_fill(inputs == 0, 8).sum(0)
        error = ((got - exact).abs() / exact.abs()).nan_to_num(1, 1).clamp(max=1)
        odd_nans = (inputs.isnan() & inputs.signbit()).any(0)  # a variation can spell only the plain one
        is_extreme = (inputs.abs().log2().abs().nan_to_num(0, 0, 0) > _EXTREME).any(0)
        score = (
            1000 * (blown.double() - 2 * is_extreme - 4 * odd_nans)
            + 8 * error.log2().clamp(min=-30)
            - distance
        )
        at = int((score - 6 * sum(digits for _, digits in spelled)).argmax())
        pin = {
            operand: float(f"{float(numbers[at]):.9g}") if dtype.is_floating_point else int(numbers[at])
            for operand, (numbers, _), dtype in zip(self.tensors, spelled, dtypes, strict=True)
        }
        largest = self.largest[places]
        extent = f"{len(got):,} of {len(places):,} elements"
        if len(inputs) == 1 and region in (kinds.LARGE, kinds.SMALL):
            extent += f", with inputs from {float(largest.min()):.4g} to {float(largest.max()):.4g}"
        size = float(largest.abs().min())
        share = len(got) / len(places)
        return Symptom(
            group,
            region,
            sign,
            bool(blown[at]),
            stuck_at(got),
            pin,
            size,
            share,
            extent,
            bool(is_extreme[at]),
        )


def _first(outputs: list[Any]) -> torch.Tensor:
    return outputs[0].double().flatten()


def _shortest(values: torch.Tensor, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    """For each value, a decimal that rounds to it in this dtype, and how many digits that has."""
    spelled, digits = values.clone(), torch.full_like(values, 5)
    for count in (4, 3, 2, 1):
        unit = 10 ** (values.abs().log10().floor() - count + 1)
        short = torch.where(values.isfinite() & (values != 0), (values / unit).round() * unit, values)
        fits = ~differs(short.to(dtype).double(), values) if dtype.is_floating_point else short == values
        spelled, digits = torch.where(fits, short, spelled), digits.masked_fill(fits, count)
    return spelled, digits
