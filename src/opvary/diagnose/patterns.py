"""Locate the errors of a wrong output, and name their pattern, such as a gain or a bad tile."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from operator import itemgetter
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from opvary.data.result import Result
from opvary.data.triage_file import ErrorMap
from opvary.data.variation import tensors_in
from opvary.diagnose.reducer import fails_like
from opvary.ops import Call
from opvary.ops.block_floats import block_steps
from opvary.runner.trial import Trial
from opvary.verdict import Reference
from opvary.verdict.budgets import cancellation_floor, plain_floor
from opvary.verdict.metrics import SMALLEST_NORMAL, measure, tile_sizes, tile_sums
from opvary.verdict.placement import mask_unspecified
from opvary.verdict.reference import wide_outputs

GAIN, OFFSET, SATURATION = "gain", "offset", "saturation"
EDGE, ONE_TILE, ONE_CHANNEL = "edge tiles", "one tile", "one channel"
TRANSPOSED, SHIFTED, REARRANGED = "transposed", "shifted", "rearranged"
STALE, ZERO, CONSTANT = "stale output", "zero output", "constant output"
NAN_TO_INF, NAN_LOST, INF_LOST = "NaN turned to inf", "NaN turned to a number", "inf lost"
FALSE_INF, FALSE_NAN = "unexpected inf", "unexpected NaN"
UNNAMED = "wrong values"
# The name of each side effect, by the kind of reason.
_SIDE_EFFECTS = {
    "argument_freed": "freed input",
    "argument_changed": "overwritten input",
    "argument_not_updated": "argument not updated",
    "argument_misupdated": "argument updated wrongly",
    "aliased": "shared buffer",
    "earlier_tensor_changed": "overwritten earlier result",
    "narrow_dtype": "narrow output",
    "placement": "misplaced output",
}

_MIN_ELEMENTS = 8  # with fewer wrong elements, a pattern may fit by chance
_SHIFTS = (1, -1, 2, -2, 16, -16, 32, -32)
_PRECHECK_ELEMENTS = 2**12  # elements of the first row that are compared before the whole output
_MAX_ERROR_RATIO = 1000.0  # stands for an infinite error, and for any error where none is allowed
_MAX_MAP_CELLS = 48  # across or down a map
_MAX_PROBED = 2**22  # elements; the cancellation floor of a larger output is too expensive
_ACCIDENTAL_ERROR = re.compile(
    r"build failed|failed to generate binaries|compile failure|_M_range_check|map::at|bad.(optional|variant)",
    re.IGNORECASE,
)


def quoted_error(result: Result) -> str:
    """Return the text that the result quotes from ttnn, if any."""
    return next((str(reason.figures["text"]) for reason in result.reasons if reason.kind == "said"), "")


def is_accidental_rejection(result: Result) -> bool:
    """Return whether ttnn refused the call by accident, and not by one of its checks."""
    return result.outcome == "rejected" and bool(_ACCIDENTAL_ERROR.search(quoted_error(result)))


@dataclass(frozen=True)
class ElementErrors:
    """An output beside its reference and its error budget. The tensors are float64, of rank 2 or more."""

    got: torch.Tensor
    expected: torch.Tensor
    allowed: torch.Tensor  # for each element; zero where the op is exact
    rounding: float  # the relative L2 error that is allowed
    gain: float  # how far from 1 the gain may be
    step: float  # the rounding error of the output's dtype
    reference: Reference
    position: int

    @classmethod
    def of(cls, trial: Trial) -> ElementErrors | None:
        """Compare the output that decided the verdict. Return None if it cannot be compared by element."""
        verdict, reference = trial.verdict, trial.reference
        if verdict is None or reference is None or reference.kind in ("random", "uninitialized"):
            return None
        position = verdict.position
        if position >= min(len(trial.reply.outputs), len(reference.values)):
            return None
        got = trial.reply.outputs[position]
        expected, dtype = reference.values[position], reference.dtypes[position]
        if got is None or expected is None or dtype is None or got.shape != expected.shape or not got.numel():
            return None
        if not verdict.metrics and not verdict.worst and verdict.outcome == "wrong":
            return None  # of the wrong dtype, or bad indices
        got, expected = mask_unspecified(reference, position, got, expected)
        step = torch.finfo(dtype).eps / 2 if dtype.is_floating_point else 0.0
        rounded = expected.to(dtype).double()
        expected = torch.where(rounded.isfinite(), expected.double(), rounded)
        finite = expected.nan_to_num(0, 0, 0)
        budget, floor = verdict.budget, torch.zeros((), dtype=torch.float64)
        if budget is not None:
            floor = floor + plain_floor(budget.floor, reference, finite, measure(finite, finite))
            if budget.floor == "terms" or (reference.kind != "product" and got.numel() < _MAX_PROBED):
                floor = torch.maximum(
                    floor, torch.as_tensor(cancellation_floor(budget.floor, reference, position))
                )
            worst, rounding, gain = budget.worst, budget.rel_l2, budget.gain
        elif reference.kind in ("exact", "fill") or reference.is_exact or not step:
            expected, worst, rounding, gain = rounded, 0, 0, 0
        else:  # a misplaced NaN ended the verdict before it chose a budget
            floor, worst, rounding, gain = finite.abs().mean(), 2**-3, 2**-5, 2**-5
        allowed = worst * (finite.abs() + floor) + (SMALLEST_NORMAL if worst else 0)
        if reference.is_coarse:
            allowed = allowed + block_steps(finite, "bfloat4_b")
        got, expected, allowed = (torch.atleast_2d(tensor) for tensor in (got.double(), expected, allowed))
        return cls(got, expected, allowed, rounding, gain, step, reference, position)

    def error_ratios(self, expected: torch.Tensor, slack: Any = 0.0) -> torch.Tensor:
        """Return each element's distance from `expected`, as a multiple of its allowed error plus `slack`."""
        same = (self.got == expected) | (self.got.isnan() & expected.isnan())
        ratio = ((self.got - expected).abs() / (self.allowed + slack)).nan_to_num(
            _MAX_ERROR_RATIO, _MAX_ERROR_RATIO
        )
        return ratio.clamp_(max=_MAX_ERROR_RATIO).masked_fill_(same, 0)

    @cached_property
    def over_budget(self) -> torch.Tensor:
        """The elements that are over the budget by themselves."""
        return self.error_ratios(self.expected) > 1

    def error_map(self, case: str = "") -> ErrorMap:
        """Return each 32×32 tile's error as a multiple of the budget, the worst over outer dimensions."""
        *outer, height, width = self.got.shape
        error_ratios = self.error_ratios(self.expected).reshape(-1, height, width)
        tiles = torch.nn.functional.max_pool2d(
            error_ratios, (min(height, 32), min(width, 32)), ceil_mode=True
        )
        if self.rounding:  # a gain is small in every element, and shows only in their sum
            expected = self.expected.nan_to_num(0, 0, 0)
            error = (self.got - self.expected).nan_to_num(0, 0, 0)
            sizes = tile_sizes(error.shape)
            energy = (
                torch.maximum(tile_sums(expected.square()), expected.square().mean() * sizes)
                + SMALLEST_NORMAL
            )
            slope = (
                tile_sums(error * expected).abs() / energy / (self.gain + 3 * self.rounding / sizes.sqrt())
            )
            tiles = torch.maximum(tiles, slope.nan_to_num(_MAX_ERROR_RATIO).clamp(max=_MAX_ERROR_RATIO))
        tiles = tiles.amax(0, keepdim=True)
        block = [math.ceil(size / _MAX_MAP_CELLS) for size in tiles.shape[1:]]
        tiles = torch.nn.functional.max_pool2d(tiles, block, ceil_mode=True)[0]
        caption = f"Error by 32×32 tile of the output {list(self.got.shape)}"
        caption += f", the worst of {math.prod(outer)} planes" if math.prod(outer) > 1 else ""
        caption += f"; a cell is {block[0]}×{block[1]} tiles" if max(block) > 1 else ""
        return ErrorMap([[float(f"{cell:.3g}") for cell in row] for row in tiles.tolist()], caption, case)


@dataclass(frozen=True)
class Pattern:
    """How an output is wrong. It describes a failure, whose identity is its signature."""

    name: str
    detail: str = field(default="", compare=False)  # a sentence about this one case
    amount: float | None = None  # the gain, the offset or the limit
    margin: float = 0.0  # how far off `amount` may be
    is_significant: bool = field(default=True, compare=False)  # false where it may fit by chance

    def matches(self, other: Pattern) -> bool:
        """Return whether both have the same name, and amounts that agree within their margins."""
        if self.name != other.name or self.amount is None or other.amount is None:
            return self.name == other.name
        return abs(self.amount - other.amount) <= self.margin + other.margin

    def __str__(self) -> str:
        if self.amount is None:
            return self.name
        digits = 6 if self.name == GAIN and f"{self.amount:.3g}" == "1" else 3
        return f"{self.name} {self.amount:.{digits}g}"


# Each pattern that fits, and whether the fit is significant, that is, unlikely to be chance.
_Fits = Iterator[tuple[Pattern, bool]]


def side_effect_patterns(result: Result) -> list[Pattern]:
    """Return a pattern for each of the result's side effects."""
    reasons = [reason for reason in result.reasons if reason.kind in _SIDE_EFFECTS]
    patterns = (Pattern(_SIDE_EFFECTS[reason.kind], str(reason).rstrip(": ")) for reason in reasons)
    return list(dict.fromkeys(patterns))


def fits_pattern(pattern: Pattern | None, trial: Trial) -> bool:
    """Return whether the trial's error has this pattern, if it is a named one. A small output may fit several."""
    return pattern is None or pattern.name == UNNAMED or any(map(pattern.matches, patterns_of(trial)))


def same_fault(original: Trial) -> Callable[[Trial], bool]:
    """Return a test of whether a trial has the signature and the error pattern of `original`."""
    return fails_like(original, partial(fits_pattern, pattern_of(original)))


def pattern_of(trial: Trial) -> Pattern | None:
    """Return the best pattern, or None unless the trial gave wrong values in the right shape."""
    return next(iter(patterns_of(trial)), None)


def patterns_of(trial: Trial) -> list[Pattern]:
    """Return every pattern that fits, the best first.

    If there are side effects, only they are returned, since they may also cause wrong values.
    """
    if effects := side_effect_patterns(trial.result):
        return effects
    errors = ElementErrors.of(trial) if trial.result.outcome in ("wrong", "imprecise") else None
    if errors is None or (trial.verdict and trial.verdict.outcome == "pass"):
        return []
    global_fits = [
        *_non_finite_fits(errors),
        *_constant_fits(errors),
        *_stale_fits(errors, trial),
        *_linear_fits(errors, trial),
    ]
    global_fits += _rearrangement_fits(errors)
    fits = [*global_fits[:1], *_saturation_fits(errors), *_region_fits(errors), *global_fits[1:]]
    if global_fits and global_fits[0][0].name in (FALSE_INF, FALSE_NAN):  # their location is the better clue
        fits = fits[1:] + fits[:1]
    count = int(errors.over_budget.sum())
    extent = (
        f"{count} of {errors.over_budget.numel()} elements are over the budget" if count else "it is diffuse"
    )
    significant = [pattern for pattern, is_significant in fits if is_significant]
    by_chance = [
        replace(pattern, is_significant=False) for pattern, is_significant in fits if not is_significant
    ]
    return (significant or [Pattern(UNNAMED, f"the error has no known pattern: {extent}")]) + by_chance


def _non_finite_fits(errors: ElementErrors) -> _Fits:
    """Yield each way in which NaN or inf appears, disappears or changes."""
    got, expected = errors.got, errors.expected
    if got.isfinite().all() and expected.isfinite().all():
        return
    kinds = {
        FALSE_INF: expected.isfinite() & got.isinf(),
        FALSE_NAN: ~expected.isnan() & got.isnan(),
        NAN_LOST: expected.isnan() & got.isfinite(),
        INF_LOST: expected.isinf() & ~got.isnan() & (got != expected),
        NAN_TO_INF: expected.isnan() & got.isinf(),  # the commonest comes last, to hide no other
    }
    for name, places in kinds.items():
        if places.any():
            first = f"{float(got[places][0]):.6g} for {float(expected[places][0]):.6g}"
            yield Pattern(name, f"in {int(places.sum())} of {got.numel()} elements, such as {first}"), True


def _constant_fits(errors: ElementErrors) -> _Fits:
    """Yield a pattern if the output is all zeros or one constant."""
    got, expected = errors.got, errors.expected
    if not got.any():
        yield Pattern(ZERO, "every element is zero"), bool(errors.over_budget.any())
    elif (got == got.flatten()[0]).all() and got.numel() >= _MIN_ELEMENTS and expected.min() < expected.max():
        yield Pattern(CONSTANT, f"every element is {float(got.flatten()[0]):.6g}"), True


def _stale_fits(errors: ElementErrors, trial: Trial) -> _Fits:
    """Yield a pattern if the output is an unchanged input, or comes from the earlier call's arguments."""
    call = errors.reference.call
    for name, value in call.args.items():
        if isinstance(value, torch.Tensor) and torch.equal(torch.atleast_2d(value).double(), errors.got):
            yield (
                Pattern(STALE, f"the output is the input {name}, unchanged"),
                errors.got.numel() >= _MIN_ELEMENTS,
            )
            return
    if trial.prepared is not None:
        for earlier in trial.prepared.job.prelude:
            if earlier.op == trial.result.op:
                args = earlier.operands.args
                if earlier.origin.mesh and trial.verdict:
                    args = tree_map_only(torch.Tensor, itemgetter(trial.verdict.chip), args)
                yield from _earlier_call_fits(errors, args)


def _earlier_call_fits(errors: ElementErrors, earlier: dict[str, Any]) -> _Fits:
    """Yield a pattern if the output comes from these arguments, which an earlier call of the op had."""
    call = errors.reference.call
    shared = [name for name in call.args if name in earlier]
    scalars = {name: earlier[name] for name in shared if not any(tensors_in(call.specs[name]))}
    guesses = {"the earlier call's output": earlier}
    guesses |= {f"what the earlier call's {name} gives": call.args | {name: earlier[name]} for name in shared}
    guesses["what the earlier call's scalars give"] = call.args | scalars
    for description, args in guesses.items():
        with suppress(RuntimeError, LookupError, ValueError, TypeError):
            guess = Call(call.schema, args)
            is_exact = call.record.kind_for(args) in ("exact", "fill")
            output = (guess.outputs() if is_exact else wide_outputs(guess))[errors.position]
            assert output is not None
            output = torch.atleast_2d(output).double()
            if output.shape == errors.got.shape and _output_matches(errors, output):
                yield Pattern(STALE, f"the output is {description}"), True
                return


def _output_matches(errors: ElementErrors, guess: torch.Tensor) -> bool:
    """Return whether the output equals `guess` up to rounding, and is much closer to it than to the reference."""
    residual, total = (
        (errors.got - target).nan_to_num(0).square().sum() for target in (guess, errors.expected)
    )
    return bool(
        residual < total / 16 and residual <= errors.rounding**2 * guess.nan_to_num(0, 0, 0).square().sum()
    )


def _rearrangement_fits(errors: ElementErrors) -> _Fits:
    """Yield a pattern if the values are right, but transposed, shifted or otherwise misplaced."""
    got, expected = errors.got, errors.expected
    is_significant = int(errors.over_budget.sum()) >= _MIN_ELEMENTS
    if errors.over_budget.sum() < 2 or not got.any():
        return
    *outer, height, width = got.shape
    transposes = {"the last two dimensions are swapped": lambda: expected.mT.reshape(got.shape)}
    transposes["the last two dimensions are left unswapped"] = lambda: (
        expected.reshape(*outer, width, height).mT
    )
    for side in (32, 16):
        if height % side == width % side == 0:
            blocks = expected.reshape(-1, height // side, side, width // side, side)
            transposes[f"each {side}×{side} block is transposed"] = (
                lambda blocks=blocks: blocks.transpose(2, 4).reshape(got.shape)  # type: ignore[misc]
            )
    for description, guess in transposes.items():
        if _output_matches(errors, guess()):
            yield Pattern(TRANSPOSED, description), is_significant
            return
    for dim in (*range(-1, -got.ndim - 1, -1), None):
        for shift in _SHIFTS:
            if _is_shifted(errors, dim, shift):
                along = "in memory" if dim is None else f"along dimension {dim}"
                yield Pattern(SHIFTED, f"by {shift} {along}"), is_significant
                return
    if (
        errors.over_budget.double().mean() > 0.25
        and abs(got.sum() - expected.sum()) <= errors.allowed.sum() + 1e-6
    ):
        got_sorted, expected_sorted = got.flatten().sort().values, expected.flatten().sort().values
        if (got_sorted - expected_sorted).norm() <= min(
            errors.rounding, 2 * errors.step
        ) * expected_sorted.norm():
            yield Pattern(REARRANGED, "the right values are in the wrong places"), is_significant


def _is_shifted(errors: ElementErrors, dim: int | None, shift: int) -> bool:
    """Return whether the output is the reference shifted along `dim`, or in memory if that is None.

    The values that are shifted in may be anything.
    """
    got, expected = (
        tensor.flatten() if dim is None else tensor.movedim(dim, -1)
        for tensor in (errors.got, errors.expected)
    )
    kept = got.shape[-1] - abs(shift)
    if kept < abs(shift):
        return False
    got_part, moved = got.narrow(-1, max(shift, 0), kept), expected.narrow(-1, max(-shift, 0), kept)
    unmoved = expected.narrow(-1, max(shift, 0), kept)
    for part in ((0,) * (got.ndim - 1) + (slice(_PRECHECK_ELEMENTS),), ...):  # one row rules most shifts out
        residual = (got_part[part] - moved[part]).norm()
        if not residual <= errors.rounding * moved[part].norm():
            return False
    return bool(residual < (got_part - unmoved).norm() / 4)


def _linear_fits(errors: ElementErrors, trial: Trial) -> _Fits:
    """Yield a gain and an offset if they explain the error, the closer fit first."""
    got, expected, count = errors.got, errors.expected, errors.got.numel()
    if not (got.isfinite() & expected.isfinite()).all() or not got.any():
        return
    error = got - expected
    energy, total = float(expected.square().sum()), float(error.square().sum())
    slope = float((error * expected).sum()) / energy if energy else 0.0
    fits = []
    for name, amount, basis in ((GAIN, slope, expected), (OFFSET, float(error.mean()), 1.0)):
        guess = expected + amount * basis
        residual = float((got - guess).square().sum())
        noise = max(errors.rounding, 2 * errors.step) ** 2 * max(energy, float(guess.square().sum()))
        ratios = errors.error_ratios(guess, 4 * errors.step * guess.abs())
        if name == GAIN:
            ratios /= max(abs(1 + amount), 1)
        is_fit = residual <= total / 25 or (residual <= min(noise, 0.6 * total) and ratios.max() <= 2)
        if not amount or not is_fit:
            continue
        unit = math.sqrt(energy if name == GAIN else count)
        margin = (4 * math.sqrt(residual / count) + math.sqrt(noise / count)) / unit + abs(amount) / 10
        if name == GAIN:
            rounding_gain = 1.0
            if trial.result.outcome == "wrong":  # the gain from rounding is no part of the fault
                rounding_gain = trial.result.predicted_gain or 1
            detail = f"the output is {1 + amount:.4g} times the reference"
            detail += (
                f", where rounding would give {rounding_gain:.4g}" if abs(rounding_gain - 1) > 0.005 else ""
            )
            pattern = Pattern(name, detail, (1 + amount) / rounding_gain, margin + 0.002)
        else:
            pattern = Pattern(name, f"the output is the reference {amount:+.4g}", amount, margin)
        fits.append((residual, pattern))
    varies = count >= _MIN_ELEMENTS and bool(expected.min() < expected.max())
    for rank, (_, pattern) in enumerate(sorted(fits, key=lambda fit: fit[0])):
        yield pattern, varies and rank == 0


def _saturation_fits(errors: ElementErrors) -> _Fits:
    """Yield a pattern if every wrong element is clamped at the lowest or highest output value."""
    got, expected, over_budget = errors.got, errors.expected, errors.over_budget
    if not over_budget.any() or not got.isfinite().all():
        return
    low, high = float(got.min()), float(got.max())
    above, below = (
        (over_budget & (got == high) & (expected > high)),
        (over_budget & (got == low) & (expected < low)),
    )
    if torch.equal(above | below, over_budget) and got.any():
        limits = [limit for limit, hit in ((low, below), (high, above)) if hit.any()]
        pattern = Pattern(SATURATION, f"values stop at {' and '.join(f'{limit:.6g}' for limit in limits)}")
        yield pattern, low < high and int(over_budget.sum()) > len(limits) + 1


def _region_fits(errors: ElementErrors) -> _Fits:
    """Yield the regions that hold all wrong elements: the edge tiles, one tile or one channel."""
    over_budget = errors.over_budget
    count, (height, width) = int(over_budget.sum()), over_budget.shape[-2:]
    if not count:
        return
    zero_note = ", and are zero" if not errors.got[over_budget].any() else ""
    rows, columns = height - height % 32, width - width % 32
    edges = {"column": (height, columns), "row": (rows, width), "row and column": (rows, columns)}
    fits = []
    for edge, (down, across) in edges.items():
        if not over_budget[..., :down, :across].any():
            share = 1 - down * across / (height * width)
            detail = f"all {count} wrong elements lie in the last, partly filled {edge} of tiles{zero_note}"
            fits.append((share, Pattern(EDGE, detail)))
            break
    spans = [
        over_budget.movedim(dim, 0).flatten(1).any(1).nonzero().flatten() for dim in range(over_budget.ndim)
    ]
    first = [int(span[0]) for span in spans]
    last = [int(span[-1]) for span in spans]
    if first[:-2] == last[:-2] and all(first[dim] // 32 == last[dim] // 32 for dim in (-2, -1)):
        corner = [*first[:-2], first[-2] // 32 * 32, first[-1] // 32 * 32]
        share = min(height, 32) * min(width, 32) / over_budget.numel()
        fits.append(
            (share, Pattern(ONE_TILE, f"all {count} wrong elements lie in the tile at {corner}{zero_note}"))
        )
    for dim in sorted(range(over_budget.ndim), key=lambda dim: -over_budget.shape[dim]):
        if first[dim] == last[dim] and over_budget.shape[dim] > 1:
            detail = f"all {count} wrong elements have index {first[dim]} in dimension {dim}{zero_note}"
            fits.append((1 / over_budget.shape[dim], Pattern(ONE_CHANNEL, detail)))
            break
    # The smallest region is the best name. It is significant if chance would hardly put every error there.
    for share, pattern in sorted(fits, key=lambda fit: fit[0]):
        yield pattern, share ** (count - (pattern.name != EDGE)) < 0.01
