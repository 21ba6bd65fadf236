"""From a trial to its symptoms: every fault that it shows, and none that is no fault."""

from __future__ import annotations

import re
from collections.abc import Iterator

import torch

from opvary.explore import symptom as kinds
from opvary.explore.cases import operands
from opvary.explore.elements import GROSS, SMALLEST_NORMAL, Elements, beyond, differs, stuck_at
from opvary.explore.symptom import Symptom
from opvary.explore.values import tensors_of
from opvary.result.cause import cause_of
from opvary.runner.trial import Trial
from opvary.verdict import Reference, Verdict, judge
from opvary.verdict.reference import wide_outputs, widened

# A refusal that no check of ttnn's meant to give.
_ACCIDENT = re.compile(
    r"build failed|failed to generate binaries|compile failure|_M_range_check|map::at|bad.(optional|variant)",
    re.IGNORECASE,
)
_CLEARLY_OVER = 1.5
_MATRIX_STEP = 2.0**-10  # the matrix unit reads no more of a float32


def symptoms(trial: Trial, *, elementwise: bool, ordinary: bool) -> list[Symptom]:
    """`ordinary` says that the search did not choose the values."""
    result, reference = trial.result, trial.reference
    if result.outcome in ("crash", "hang"):
        return [Symptom(result.outcome, cause=cause_of(result).text)]
    if result.outcome == "rejected" and _ACCIDENT.search(result.message):
        return [Symptom(result.outcome, cause=cause_of(result).text[:80])]
    if result.outcome != "wrong":
        return []
    if reference is None or re.search("has (shape|dtype)|is missing|the kernel gave", result.message):
        return [Symptom(kinds.FORM)]
    if trial.verdict is None or trial.verdict.outcome != "wrong":  # by --repeat or --min-pcc
        return [Symptom(kinds.INACCURATE)] if ordinary else []
    if reference.kind == "random":
        return [Symptom(kinds.WRONG)] if ordinary else []
    outputs = list(trial.reply.outputs)
    if reference.block_floats:  # an element's error depends on its neighbours there
        return [Symptom(kinds.WRONG)] if ordinary and (result.rel_l2 or 1) > GROSS else []
    shapes = [tensor.shape for tensor in reference.call.tensors()]
    if not elementwise or trial.verdict.position or torch.broadcast_shapes(*shapes) != outputs[0].shape:
        return list(_of_whole(trial, reference, outputs, ordinary))
    elements = Elements(reference, outputs[0])
    found = list(elements.symptoms(ordinary=ordinary))
    is_diffuse = (
        ordinary and not found and not elements.is_exact and re.match("gain|relative", result.message)
    )
    return list(_of_whole(trial, reference, outputs, ordinary)) if is_diffuse else found


def _of_whole(
    trial: Trial, reference: Reference, outputs: list[torch.Tensor], ordinary: bool
) -> Iterator[Symptom]:
    if _has_no_answer(reference):
        return
    verdict, mended = trial.verdict, list(outputs)
    for position, (got, expected) in enumerate(zip(outputs, reference.values, strict=False)):
        if got is not None and expected is not None and got.is_floating_point():
            mended[position] = got.masked_fill(got.isinf() & expected.isnan(), torch.nan)
    if any(new is not old and differs(new, old).any() for new, old in zip(mended, outputs, strict=True)):
        yield Symptom(kinds.NAN_TO_INF, kinds.CHOSEN)
        verdict = judge(reference, mended)
    assert verdict is not None
    if verdict.outcome != "wrong":
        return
    region = None if ordinary else _region(trial, reference)
    if region in kinds.KNOWN:
        yield Symptom(region, kinds.CHOSEN)
        return
    position = verdict.position
    got, exact, dtype = mended[position], reference.values[position], reference.dtypes[position]
    assert exact is not None and dtype is not None
    stuck = stuck_at(got[~torch.isclose(got.double(), exact.double(), GROSS, 0, equal_nan=True)])
    if verdict.budget is None or verdict.figures is None:  # a misplaced NaN or inf, or an exact op
        rounded = exact.to(dtype)
        if dtype.is_floating_point and torch.allclose(
            got.double(), rounded.double(), 2**-7, 0, equal_nan=True
        ):
            yield Symptom(kinds.INACCURATE, region and kinds.CHOSEN)
            return
        is_blown = bool((~got.isfinite() & rounded.isfinite()).any())
        is_hidden = region == kinds.INFINITE and bool((got.isfinite() & exact.isnan()).any())
        yield Symptom(kinds.WRONG, region, "a number in place of NaN" if is_hidden else "", is_blown, stuck)
        return
    error = (got.double() - exact).nan_to_num(0, 0, 0)
    if not ordinary and error.norm() <= 2 * _sensitivity(reference, verdict.position):
        return
    is_gross = max(verdict.figures.rel_l2 or 0, verdict.worst.get("error", 0) / 2) > GROSS
    if is_gross:
        yield Symptom(kinds.WRONG, region, stuck=stuck)
    elif region != kinds.INFINITE and not _is_marginal(verdict):
        yield Symptom(kinds.INACCURATE, region and kinds.CHOSEN)


def _is_marginal(verdict: Verdict) -> bool:
    """Among thousands of sound cases, a few go just over a budget by chance."""
    figures, budget = verdict.figures, verdict.budget
    if not figures or not budget or not re.match(r"(output \d+: )?(gain|relative|worst)", verdict.message):
        return False
    shares = (
        abs((figures.gain or 1) - 1) / budget.gain,
        (figures.rel_l2 or 0) / budget.rel_l2,
        verdict.worst.get("error", 0) / budget.worst,
    )
    return max(shares) < _CLEARLY_OVER


def _has_no_answer(reference: Reference) -> bool:
    """An integer overflows, or torch fails the same test when it computes in the case's own dtype."""
    for value, dtype in zip(reference.values, reference.dtypes, strict=True):
        if value is not None and dtype == torch.int64 and beyond(value, dtype).any():
            return True
    return judge(reference, reference.call.outputs()).outcome == "wrong"


def _sensitivity(reference: Reference, position: int) -> float:
    """How far the answer moves when each input moves by its own rounding error."""
    is_narrow = any(tensor.dtype == torch.bfloat16 for tensor in reference.call.tensors())
    step, generator = 2.0**-8 if is_narrow else _MATRIX_STEP, torch.Generator().manual_seed(0)

    def jitter(tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.is_floating_point():
            return tensor
        return tensor * (1 + step * (2 * torch.randint(2, tensor.shape, generator=generator).double() - 1))

    moved = wide_outputs(widened(reference.call, torch.float64).with_tensors(jitter))[position]
    exact = reference.values[position]
    assert moved is not None and exact is not None
    return float((moved - exact).nan_to_num(0, 0, 0).norm())


def _region(trial: Trial, reference: Reference) -> str:
    specs = operands(trial.result.variation())
    tensors = [
        it.double() for at, it in tensors_of(reference.call).items() if specs[at].values and it.numel()
    ]
    if not tensors:
        return kinds.CHOSEN
    values = torch.cat([tensor.flatten() for tensor in tensors])
    size, spread = float(values.abs().max()), float(values.std(correction=0))
    tests = {
        kinds.NAN_LOST: values.isnan().any(),
        kinds.INFINITE: values.isinf().any(),
        kinds.FLUSHED: ((values != 0) & (values.abs() < SMALLEST_NORMAL)).any(),
        kinds.LARGE: size >= 64,
        kinds.CONSTANT: spread == 0,
        kinds.TINY: size < 0.01,
        kinds.OFFSET: spread < abs(float(values.mean())) / 8,
    }
    return next((name for name, holds in tests.items() if holds), kinds.CHOSEN)
