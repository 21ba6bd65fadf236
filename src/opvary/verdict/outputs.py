"""Comparing a call's outputs with its reference: the part of the verdict that values decide."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from opvary.arithmetic.prediction import predict_call
from opvary.data.messages import render_message
from opvary.data.reason import Reason, make_reason
from opvary.data.result import Outcome
from opvary.data.tensor import BLOCK_FLOATS
from opvary.ops.compute import Compute
from opvary.ops.placement import requested_dtype
from opvary.ops.record import Kind
from opvary.verdict.budgets import Budget, budget_for, cancellation_floor, plain_floor
from opvary.verdict.floats import FloatComparison, against_whole_prediction
from opvary.verdict.indices import BadIndices, dim_of, holds_indices, values_at_indices
from opvary.verdict.metrics import SMALLEST_NORMAL, Metrics, differs, element, measure, same_bits
from opvary.verdict.placement import mask_unspecified, without_coarse_rounding
from opvary.verdict.randomness import random_faults
from opvary.verdict.reference import Reference, wide_outputs

# Beyond this relative L2 error, low settings are not accepted as the whole explanation.
MODERATE_ERROR = 0.25
_SEVERITY = ("pass", "imprecise", "wrong")


@dataclass(frozen=True)
class Verdict:
    """The outcome of a call, with the reasons for it and the metrics of its worst output."""

    outcome: Outcome  # `judge_outputs` gives only pass, imprecise or wrong
    message: str = ""
    metrics: Metrics | None = None
    worst: dict[str, Any] = field(default_factory=dict)
    budget: Budget | None = None
    predicted_gain: float | None = None
    # The error is moderate and the arithmetic model has no prediction, so a rerun at the highest settings decides.
    unexplained: bool = False
    position: int = 0  # of the output that the metrics describe
    chip: int = 0  # on a mesh, the chip that all this describes
    reasons: tuple[Reason, ...] = ()
    applied: Budget | None = None  # `budget`, with the room that a floor or few elements added
    reference: Reference | None = field(default=None, repr=False, compare=False)  # if values were compared

    def with_reasons(self, *reasons: Reason, **changes: Any) -> Verdict:
        """Return a copy with these reasons in place of its own, their message, and any other `changes`."""
        return replace(self, reasons=reasons, message=render_message(reasons), **changes)

    @property
    def pcc(self) -> float | None:
        return self.metrics.pcc if self.metrics else None

    @property
    def gain(self) -> float | None:
        return self.metrics.gain if self.metrics else None

    @property
    def rel_l2(self) -> float | None:
        return self.metrics.rel_l2 if self.metrics else None


WRONG = Verdict("wrong")


def judge_outputs(
    reference: Reference, outputs: Sequence[torch.Tensor | None], compute: Compute | None = None
) -> Verdict:
    """Judge each output, and return the worst verdict.

    `compute` is the config that the call ran under. With it, predicted rounding may explain an error.
    """
    declared = [
        None if value is None else torch.empty(value.shape, dtype=dtype, device="meta")
        for value, dtype in zip(reference.values, reference.dtypes, strict=True)
    ]
    if fault := form_fault(declared, outputs, cast=_is_plain_cast(reference)):
        return WRONG.with_reasons(fault)
    if reference.kind == "uninitialized":
        return Verdict("pass")
    pairs = [
        (position, got, expected)
        for position, (got, expected) in enumerate(zip(outputs, reference.values, strict=False))
        if got is not None and expected is not None and expected.numel()
    ]
    if reference.kind == "random" and pairs:
        faults = random_faults(reference, [got for _, got, _ in pairs])
        return Verdict("wrong" if faults else "pass").with_reasons(*faults)
    verdicts = [replace(_judge_output(reference, *pair, compute), position=pair[0]) for pair in pairs]
    worst = max(
        verdicts,
        key=lambda verdict: (_SEVERITY.index(verdict.outcome), not verdict.unexplained),
        default=Verdict("pass"),
    )
    if len(outputs) > 1:
        return worst.with_reasons(
            *(Reason(reason.kind, reason.figures, worst.position) for reason in worst.reasons)
        )
    return worst


def form_fault(
    declared: Sequence[torch.Tensor | None], outputs: Sequence[torch.Tensor | None], *, cast: bool = False
) -> Reason | None:
    """Return what is wrong with the number, shapes or dtypes of the outputs, if anything.

    With `cast`, a floating dtype must match exactly.
    """
    if len(outputs) > len(declared):
        return make_reason("output_count", got=len(outputs), expected=len(declared))
    for position, wanted in enumerate(declared):
        got = outputs[position] if position < len(outputs) else None
        label = f"output {position}" if len(declared) > 1 else "the output"
        if wanted is None or (got is None and wanted.numel() == 0):
            continue
        if got is None:
            return make_reason("missing", label=label)
        if got.shape != wanted.shape:
            return make_reason("shape", label=label, got=list(got.shape), expected=list(wanted.shape))
        # The device has no bool: any dtype may hold its zeros and ones.
        is_other_class = wanted.dtype != torch.bool and got.is_floating_point() != wanted.is_floating_point()
        if is_other_class or (cast and wanted.is_floating_point() and got.dtype != wanted.dtype):
            got_dtype, declared_dtype = (str(tensor.dtype).removeprefix("torch.") for tensor in (got, wanted))
            return make_reason("dtype", label=label, got=got_dtype, expected=declared_dtype)
    return None


def _judge_output(
    reference: Reference, position: int, got: torch.Tensor, expected: torch.Tensor, compute: Compute | None
) -> Verdict:
    """Judge one output: by the values that it indexes, exactly, or against its budget."""
    dtype = reference.dtypes[position]
    assert dtype is not None
    if holds_indices(reference, position):
        try:
            selected = values_at_indices(reference, got), values_at_indices(reference, expected)
        except BadIndices as fault:
            return WRONG.with_reasons(fault.reason)
        verdict = _judge_exactly(*_sorted_if_unordered(reference, *selected))
        if verdict.outcome == "pass" and reference.record.first_index_wins:
            return _judge_tie_rule(verdict, got, expected)
        return verdict.with_reasons(*(Reason("other_indices", reason.figures) for reason in verdict.reasons))
    got, expected = _sorted_if_unordered(reference, *mask_unspecified(reference, position, got, expected))
    kind = _output_kind(reference, dtype)
    if kind == "exact":
        return _judge_exactly(got, expected.to(dtype))
    if not (_is_finite(got) and _is_finite(expected, torch.finfo(dtype).max)):
        rounded = expected.to(dtype)
        special = ~(got.isfinite() & rounded.isfinite())
        mismatch = special & differs(got, rounded)
        if mismatch.any():
            worst = element(got, rounded, int(mismatch.flatten().nonzero()[0]))
            reason = make_reason("non_finite", count=int(mismatch.sum()), total=got.numel(), **worst)
            return WRONG.with_reasons(reason, worst=worst)
        metrics = measure(got[~special], expected[~special])
        got, expected = got.masked_fill(special, 0), expected.masked_fill(special, 0)  # they agree
    else:
        metrics = measure(got, expected)
    if metrics.count == 0:
        return Verdict("pass")
    width = _narrowest_float(reference, kind, dtype)
    budget = budget_for(kind, width, reference.terms, reference.call.record.is_arithmetic)
    if reference.is_coarse:
        near = without_coarse_rounding(got, expected)
        comparison = FloatComparison(near, expected, measure(near, expected), reference)
        return replace(_judge_floats(comparison, position, budget, None), metrics=metrics)
    verdict = _judge_floats(FloatComparison(got, expected, metrics, reference), position, budget, compute)
    if (
        verdict.outcome == "pass"
        and dtype in (torch.bfloat16, torch.float32)
        and _must_round_to_nearest(reference)
    ):
        rounding = _judge_exactly(got, _nearest_values(reference, got, expected.to(dtype)))
        return verdict if rounding.outcome == "pass" else rounding
    return verdict


def _is_plain_cast(reference: Reference) -> bool:
    """Return whether the op is a cast with no block floats, which reach the host as float32."""
    if not reference.record.is_cast or reference.block_floats:
        return False
    return requested_dtype(reference.call.specs) not in BLOCK_FLOATS


def _judge_tie_rule(verdict: Verdict, got: torch.Tensor, expected: torch.Tensor) -> Verdict:
    """Check that indices which select the right values are also the first that do."""
    worst = _judge_exactly(got, expected).worst
    if not worst:
        return verdict
    reason = make_reason("index_not_first", got=int(worst["got"]), expected=int(worst["expected"]))
    return WRONG.with_reasons(reason, worst=worst)


def _must_round_to_nearest(reference: Reference) -> bool:
    """Return whether the op only converts values. Truncation then shrinks every one, and is a fault."""
    record = reference.record
    return (record.is_cast or record.rounds_to_nearest) and not reference.block_floats


def _nearest_values(reference: Reference, got: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    """Return a conversion's expected values, with those of `got` wherever they are just as right.

    A subnormal may be flushed. torch's casts between floats round a tie to even, as IEEE 754 says. No rule is
    documented for other conversions, and the hardware rounds their ties away from zero.
    """
    is_right = (got == 0) & (expected.abs() < SMALLEST_NORMAL)
    record, source = reference.record, reference.call.tensors()[0]
    if not (record.is_cast and record.torch_is_reference and source.is_floating_point()):
        exact = source.double() if record.is_cast else wide_outputs(reference.call)[0]
        assert exact is not None
        # On its way to bfloat16, an integer is rounded to float32 first.
        slack = exact.abs() * 2**-23 * (expected.dtype == torch.bfloat16)
        is_right |= (got.double() - exact).abs() <= (expected.double() - exact).abs() + slack
    return torch.where(is_right, got, expected)


def _judge_floats(
    comparison: FloatComparison, position: int, budget: Budget, compute: Compute | None
) -> Verdict:
    """Judge a finite output against its budget and then, if it exceeds that, against the predicted rounding."""
    reference, metrics = comparison.reference, comparison.metrics
    floor: Any = plain_floor(budget.floor, reference, comparison.expected, metrics)
    if reference.block_floats:
        floor = _largest_neighbour(comparison.expected).clamp_min(floor)
    breaches, worst, applied = comparison.against_budget(budget, floor)
    # Many sums cannot all cancel by chance, so a large product skips the second run of the reference.
    if breaches and not (reference.kind == "product" and metrics.count > 1024):
        terms = cancellation_floor(budget.floor, reference, position)
        is_per_element = isinstance(terms, torch.Tensor) or isinstance(floor, torch.Tensor)
        floor = (
            torch.as_tensor(terms).maximum(torch.as_tensor(floor)) if is_per_element else max(terms, floor)
        )
        breaches, worst, applied = comparison.against_budget(budget, floor)
    verdict = Verdict("wrong" if breaches else "pass", "", metrics, worst, budget, applied=applied)
    verdict = verdict.with_reasons(*breaches)
    if not breaches:
        return verdict
    call = reference.call
    prediction = predict_call(call, compute) if compute and position == 0 else None
    if prediction is None:
        return replace(verdict, unexplained=metrics.rel_l2 is not None and metrics.rel_l2 <= MODERATE_ERROR)
    unexpected, gain = comparison.against_prediction(prediction, budget)
    if unexpected and reference.is_real and compute:
        whole = predict_call(call, compute, outputs=comparison.got.numel())
        unexpected, gain = against_whole_prediction(comparison, whole or prediction, budget)
    verdict = replace(verdict, predicted_gain=gain)
    if unexpected:
        return verdict.with_reasons(*breaches, *(reason for reason in unexpected if reason not in breaches))
    return verdict.with_reasons(breaches[0], make_reason("predicted", gain=gain), outcome="imprecise")


def _judge_exactly(got: torch.Tensor, expected: torch.Tensor) -> Verdict:
    if got.dtype != expected.dtype:
        common = torch.float64 if got.is_floating_point() or expected.is_floating_point() else torch.int64
        got, expected = got.to(common), expected.to(common)
    same = same_bits(got, expected) or torch.equal(got, expected)  # zeros may differ in sign
    if same and _is_finite(expected):
        low, high = (float(end) for end in torch.aminmax(expected))
        energy = float(low != 0 or high != 0)  # only its being zero matters when there is no error
        return Verdict("pass", metrics=Metrics(got.numel(), energy, 0, 0, 0, 0, 1.0 if low < high else None))
    is_different = differs(got, expected)
    finite = got.isfinite() & expected.isfinite()
    metrics = measure(got[finite], expected[finite]) if not (is_different & ~finite).any() else None
    if not is_different.any():
        return Verdict("pass", metrics=metrics)
    distance = (got.double() - expected.double()).abs().nan_to_num(torch.inf).clamp_min(1e-300)
    worst = element(got, expected, int((distance * is_different).nan_to_num(0).flatten().argmax()))
    reason = make_reason("inexact", count=int(is_different.sum()), total=got.numel(), **worst)
    return WRONG.with_reasons(reason, metrics=metrics, worst=worst)


def _is_finite(values: torch.Tensor, limit: float = torch.finfo(torch.float64).max) -> bool:
    return not values.is_floating_point() or all(abs(float(end)) <= limit for end in torch.aminmax(values))


def _sorted_if_unordered(
    reference: Reference, got: torch.Tensor, expected: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Sort both tensors if the op may return its outputs in any order."""
    args, indices = reference.call.args, reference.record.indices
    if indices and indices.ordered_if and not args[indices.ordered_if]:
        dim = dim_of(indices, args) or 0
        return got.sort(dim).values, expected.sort(dim).values
    return got, expected


def _output_kind(reference: Reference, dtype: torch.dtype) -> Kind:
    """Return the kind that applies to one output. A fill that has nothing to round is exact."""
    if not dtype.is_floating_point:
        return "exact"
    if reference.is_exact:
        return "basic" if reference.block_floats else "exact"
    if reference.kind not in ("exact", "fill"):
        return reference.kind
    if reference.block_floats:  # moving values among blocks rounds them again
        return "basic"
    if reference.kind == "exact":
        return "exact"
    scalars = [float(value) for value in reference.call.args.values() if isinstance(value, int | float)]
    sources = [*reference.call.tensors(), torch.tensor(scalars, dtype=torch.float64)]
    rounds = any(
        source.dtype != dtype and differs(source.to(dtype).double(), source.double()).any()
        for source in sources
    )
    return "fill" if rounds else "exact"


def _narrowest_float(reference: Reference, kind: Kind, dtype: torch.dtype) -> str:
    """Return the dtype that sets the budget. A float32 statistic of bfloat16 inputs gets bfloat16's."""
    if reference.block_floats:
        return "bfloat8_b"
    inputs = [] if kind in ("basic", "fill") else [tensor.dtype for tensor in reference.call.tensors()]
    return "bfloat16" if torch.bfloat16 in (dtype, *inputs) else "float32"


def _largest_neighbour(expected: torch.Tensor) -> torch.Tensor:
    """Return the largest magnitude in each element's block of 16, which sets its rounding in bfloat8_b."""
    rows = expected.double().abs().reshape(-1, 1, expected.shape[-1] if expected.ndim else 1)
    largest = torch.nn.functional.max_pool1d(rows, min(16, rows.shape[-1]), ceil_mode=True)
    return largest.repeat_interleave(16, -1)[..., : rows.shape[-1]].reshape(expected.shape)
