"""A wrong output taken apart, for inputs of any size: every fault in it, and nothing that is no fault."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from opvary.result.reason import BUDGET_KINDS
from opvary.verdict.budgets import unit_for
from opvary.verdict.elements import Elements, is_subnormal, overflows
from opvary.verdict.floors import centres
from opvary.verdict.outputs import MODERATE_ERROR, Verdict, judge_outputs
from opvary.verdict.reference import Reference, wide_outputs, widened

_CLEARLY_OVER = 1.5  # budgets: among thousands of sound cases, a few go just over one by chance


@dataclass(frozen=True)
class Fault:
    kind: str  # of reason: gross, inaccurate, or one of `Elements.limits`
    places: torch.Tensor  # the wrong elements of these two flat tensors
    got: torch.Tensor
    expected: torch.Tensor  # rounded to the output's dtype
    by_element: bool = False


def faults_of(
    reference: Reference, outputs: list[torch.Tensor], verdict: Verdict, elementwise: bool, ordinary: bool
) -> list[Fault]:
    """Of a wrong verdict on outputs of the right form. `ordinary` values get no excuse for their rounding."""
    shapes = [tensor.shape for tensor in reference.call.tensors()]
    if elementwise and not verdict.position and torch.broadcast_shapes(*shapes) == outputs[0].shape:
        elements = Elements(reference, outputs[0])
        found = list(_of_elements(elements))
        is_diffuse = ordinary and not elements.is_exact and verdict.reasons[0].kind in ("gain", "rel_l2")
        if found or not is_diffuse:
            return found
    return [] if _has_no_answer(reference) else list(_of_whole(reference, outputs, verdict, ordinary))


def _of_elements(elements: Elements) -> Iterator[Fault]:
    left = elements.wrong()
    for kind, mask in (elements.limits() | {"gross": elements.gross, "inaccurate": left}).items():
        if (places := left & mask).any():
            yield Fault(kind, places, elements.got, elements.rounded, by_element=True)
        left = left & ~places


def _of_whole(
    reference: Reference, outputs: list[torch.Tensor], verdict: Verdict, ordinary: bool
) -> Iterator[Fault]:
    mended = list(outputs)
    for position, (got, exact) in enumerate(zip(outputs, reference.values, strict=False)):
        if got is not None and exact is not None and (places := got.isinf() & exact.isnan()).any():
            mended[position] = got.masked_fill(places, torch.nan)
            verdict = judge_outputs(reference, mended)
            yield Fault("nan_to_inf", places.flatten(), got.flatten(), exact.flatten())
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
    yield Fault(kind, ~torch.isclose(got, expected, share, floor, equal_nan=True), got, expected)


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
