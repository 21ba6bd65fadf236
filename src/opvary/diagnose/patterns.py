"""Where a wrong output is wrong, and the name of the pattern that its error has."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import torch

from opvary.data.result import Result
from opvary.data.triage_file import ErrorMap
from opvary.data.variation import tensors_in
from opvary.diagnose.reducer import fails_like
from opvary.inputs.build import torch_value
from opvary.ops import Call
from opvary.ops.block_floats import block_steps
from opvary.runner.trial import Trial
from opvary.verdict import Reference
from opvary.verdict.budgets import cancellation_floor, plain_floor
from opvary.verdict.metrics import SMALLEST_NORMAL, measure, tile_sizes, tile_sums
from opvary.verdict.placement import mask_unspecified
from opvary.verdict.reference import wide_outputs

_FAR = 1000.0  # stands for an infinite error, and for any error where none is allowed
_MAX_TILES = 48  # across or down a map
_MAX_PROBED = 2**22
_ACCIDENT = re.compile(
    r"build failed|failed to generate binaries|compile failure|_M_range_check|map::at|bad.(optional|variant)",
    re.IGNORECASE,
)


def quoted_error(result: Result) -> str:
    """Return the text that the result quotes from ttnn, if any."""
    return next((str(reason.figures["text"]) for reason in result.reasons if reason.kind == "said"), "")


def is_accidental_rejection(result: Result) -> bool:
    """Return whether ttnn refused the call by accident, and not by one of its checks."""
    return result.outcome == "rejected" and bool(_ACCIDENT.search(quoted_error(result)))


@dataclass(frozen=True)
class ElementErrors:
    """Tensors are float64, of rank 2 or more."""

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
        """None unless the trial has an output of the right shape."""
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
        if not verdict.figures and not verdict.worst and verdict.outcome == "wrong":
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
        got, expected, allowed = (torch.atleast_2d(it) for it in (got.double(), expected, allowed))
        return cls(got, expected, allowed, rounding, gain, step, reference, position)

    def excess(self, expected: torch.Tensor, slack: Any = 0.0) -> torch.Tensor:
        """Each element's distance from `expected`, as a multiple of what it is allowed."""
        same = (self.got == expected) | (self.got.isnan() & expected.isnan())
        ratio = ((self.got - expected).abs() / (self.allowed + slack)).nan_to_num(_FAR, _FAR)
        return ratio.clamp_(max=_FAR).masked_fill_(same, 0)

    @cached_property
    def bad(self) -> torch.Tensor:
        """The elements that are over the budget by themselves."""
        return self.excess(self.expected) > 1

    def heat(self, case: str = "") -> ErrorMap:
        """The error of each 32×32 tile as a multiple of the budget: the worst over the outer dimensions."""
        *outer, height, width = self.got.shape
        excess = self.excess(self.expected).reshape(-1, height, width)
        tiles = torch.nn.functional.max_pool2d(excess, (min(height, 32), min(width, 32)), ceil_mode=True)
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
            tiles = torch.maximum(tiles, slope.nan_to_num(_FAR).clamp(max=_FAR))
        tiles = tiles.amax(0, keepdim=True)
        block = [math.ceil(size / _MAX_TILES) for size in tiles.shape[1:]]
        tiles = torch.nn.functional.max_pool2d(tiles, block, ceil_mode=True)[0]
        caption = f"Error by 32×32 tile of the output {list(self.got.shape)}"
        caption += f", the worst of {math.prod(outer)} planes" if math.prod(outer) > 1 else ""
        caption += f"; a cell is {block[0]}×{block[1]} tiles" if max(block) > 1 else ""
        return ErrorMap([[float(f"{cell:.3g}") for cell in row] for row in tiles.tolist()], caption, case)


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
    "narrow_dtype": "narrow output",
    "placement": "misplaced output",
}

_ENOUGH = 8  # with fewer wrong elements, a pattern may fit by chance
_SHIFTS = (1, -1, 2, -2, 16, -16, 32, -32)
_GLANCE = 2**12


@dataclass(frozen=True)
class Pattern:
    """How an output is wrong. It describes a failure, whose identity is its signature."""

    name: str
    detail: str = field(default="", compare=False)  # a sentence about this one case
    amount: float | None = None  # the gain, the offset or the limit
    margin: float = 0.0  # how far off `amount` may be
    is_shown: bool = field(default=True, compare=False)  # false where it may fit by chance

    def matches(self, other: Pattern) -> bool:
        if self.name != other.name or self.amount is None or other.amount is None:
            return self.name == other.name
        return abs(self.amount - other.amount) <= self.margin + other.margin

    def __str__(self) -> str:
        if self.amount is None:
            return self.name
        digits = 6 if self.name == GAIN and f"{self.amount:.3g}" == "1" else 3
        return f"{self.name} {self.amount:.{digits}g}"


# A pattern, and whether the output shows it or is merely consistent with it.
Fits = Iterator[tuple[Pattern, bool]]


def effects_of(result: Result) -> list[Pattern]:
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
    """Return every pattern that fits, the best first. A side effect stands alone, since it may spoil values too."""
    if effects := effects_of(trial.result):
        return effects
    errors = ElementErrors.of(trial) if trial.result.outcome in ("wrong", "imprecise") else None
    if errors is None or (trial.verdict and trial.verdict.outcome == "pass"):
        return []
    whole = [*_special(errors), *_blank(errors), *_stale(errors, trial), *_linear(errors, trial)]
    whole += _moved(errors)
    fits = [*whole[:1], *_saturated(errors), *_places(errors), *whole[1:]]
    if whole and whole[0][0].name in (FALSE_INF, FALSE_NAN):  # where says more than what
        fits = fits[1:] + fits[:1]
    count = int(errors.bad.sum())
    spread = f"{count} of {errors.bad.numel()} elements are over the budget" if count else "it is diffuse"
    shown = [pattern for pattern, is_shown in fits if is_shown]
    by_chance = [replace(pattern, is_shown=False) for pattern, is_shown in fits if not is_shown]
    return (shown or [Pattern(UNNAMED, f"the error has no known pattern: {spread}")]) + by_chance


def _special(errors: ElementErrors) -> Fits:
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


def _blank(errors: ElementErrors) -> Fits:
    got, expected = errors.got, errors.expected
    if not got.any():
        yield Pattern(ZERO, "every element is zero"), bool(errors.bad.any())
    elif (got == got.flatten()[0]).all() and got.numel() >= _ENOUGH and expected.min() < expected.max():
        yield Pattern(CONSTANT, f"every element is {float(got.flatten()[0]):.6g}"), True


def _stale(errors: ElementErrors, trial: Trial) -> Fits:
    call = errors.reference.call
    for name, value in call.args.items():
        if isinstance(value, torch.Tensor) and torch.equal(torch.atleast_2d(value).double(), errors.got):
            yield (
                Pattern(STALE, f"the output is the input {name}, unchanged"),
                errors.got.numel() >= _ENOUGH,
            )
            return
    if trial.prepared is None or trial.prepared.job.before is None:
        return
    earlier, changed = trial.prepared.job.before.args, trial.prepared.variation.before or {}
    scalars = {
        name: torch_value(call.schema.parameters[name], value)
        for name, value in changed.items()
        if not any(tensors_in(value))
    }
    guesses = {"the earlier call's output": earlier}
    guesses |= {
        f"what the earlier call's {name} gives": call.args | {name: earlier[name]} for name in call.args
    }
    guesses["what the earlier call's scalars give"] = call.args | scalars
    for words, args in guesses.items():
        with suppress(RuntimeError, IndexError, ValueError):
            guess = Call(call.schema, args)
            is_exact = call.record.kind_for(args) in ("exact", "fill")
            output = (guess.outputs() if is_exact else wide_outputs(guess))[errors.position]
            assert output is not None
            output = torch.atleast_2d(output).double()
            if output.shape == errors.got.shape and _explains(errors, output):
                yield Pattern(STALE, f"the output is {words}"), True
                return


def _explains(errors: ElementErrors, guess: torch.Tensor) -> bool:
    """Whether the output is `guess`, but for rounding, and much closer to it than to the reference."""
    left, whole = ((errors.got - it).nan_to_num(0).square().sum() for it in (guess, errors.expected))
    return bool(left < whole / 16 and left <= errors.rounding**2 * guess.nan_to_num(0, 0, 0).square().sum())


def _moved(errors: ElementErrors) -> Fits:
    got, expected = errors.got, errors.expected
    is_shown = int(errors.bad.sum()) >= _ENOUGH
    if errors.bad.sum() < 2 or not got.any():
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
                lambda it=blocks: it.transpose(2, 4).reshape(got.shape)  # type: ignore[misc]
            )
    for words, guess in transposes.items():
        if _explains(errors, guess()):
            yield Pattern(TRANSPOSED, words), is_shown
            return
    for dim in (*range(-1, -got.ndim - 1, -1), None):
        for shift in _SHIFTS:
            if _is_shifted(errors, dim, shift):
                along = "in memory" if dim is None else f"along dimension {dim}"
                yield Pattern(SHIFTED, f"by {shift} {along}"), is_shown
                return
    if errors.bad.double().mean() > 0.25 and abs(got.sum() - expected.sum()) <= errors.allowed.sum() + 1e-6:
        ours, theirs = got.flatten().sort().values, expected.flatten().sort().values
        if (ours - theirs).norm() <= min(errors.rounding, 2 * errors.step) * theirs.norm():
            yield Pattern(REARRANGED, "the right values are in the wrong places"), is_shown


def _is_shifted(errors: ElementErrors, dim: int | None, shift: int) -> bool:
    """What is shifted in at the end may be anything."""
    got, expected = (
        it.flatten() if dim is None else it.movedim(dim, -1) for it in (errors.got, errors.expected)
    )
    kept = got.shape[-1] - abs(shift)
    if kept < abs(shift):
        return False
    ours, moved = got.narrow(-1, max(shift, 0), kept), expected.narrow(-1, max(-shift, 0), kept)
    unmoved = expected.narrow(-1, max(shift, 0), kept)
    for part in ((0,) * (got.ndim - 1) + (slice(_GLANCE),), ...):  # one row rules most shifts out
        left = (ours[part] - moved[part]).norm()
        if not left <= errors.rounding * moved[part].norm():
            return False
    return bool(left < (ours - unmoved).norm() / 4)


def _linear(errors: ElementErrors, trial: Trial) -> Fits:
    got, expected, count = errors.got, errors.expected, errors.got.numel()
    if not (got.isfinite() & expected.isfinite()).all() or not got.any():
        return
    error = got - expected
    energy, total = float(expected.square().sum()), float(error.square().sum())
    slope = float((error * expected).sum()) / energy if energy else 0.0
    fits = []
    for name, amount, basis in ((GAIN, slope, expected), (OFFSET, float(error.mean()), 1.0)):
        guess = expected + amount * basis
        left = float((got - guess).square().sum())
        noise = max(errors.rounding, 2 * errors.step) ** 2 * max(energy, float(guess.square().sum()))
        strays = errors.excess(guess, 4 * errors.step * guess.abs())
        strays /= max(abs(1 + amount), 1) if name == GAIN else 1
        is_fit = left <= total / 25 or (left <= min(noise, 0.6 * total) and strays.max() <= 2)
        if not amount or not is_fit:
            continue
        unit = math.sqrt(energy if name == GAIN else count)
        margin = (4 * math.sqrt(left / count) + math.sqrt(noise / count)) / unit + abs(amount) / 10
        if name == GAIN:
            own = trial.result.predicted_gain or 1  # the hardware's gain is no part of the fault
            own = own if trial.result.outcome == "wrong" else 1
            detail = f"the output is {1 + amount:.4g} times the reference"
            detail += f", where rounding would give {own:.4g}" if abs(own - 1) > 0.005 else ""
            pattern = Pattern(name, detail, (1 + amount) / own, margin + 0.002)
        else:
            pattern = Pattern(name, f"the output is the reference {amount:+.4g}", amount, margin)
        fits.append((left, pattern))
    varies = count >= _ENOUGH and bool(expected.min() < expected.max())
    for place, (_, pattern) in enumerate(sorted(fits, key=lambda fit: fit[0])):
        yield pattern, varies and place == 0


def _saturated(errors: ElementErrors) -> Fits:
    got, expected, bad = errors.got, errors.expected, errors.bad
    if not bad.any() or not got.isfinite().all():
        return
    low, high = float(got.min()), float(got.max())
    above, below = (bad & (got == high) & (expected > high)), (bad & (got == low) & (expected < low))
    if torch.equal(above | below, bad) and got.any():
        limits = [limit for limit, hit in ((low, below), (high, above)) if hit.any()]
        pattern = Pattern(SATURATION, f"values stop at {' and '.join(f'{it:.6g}' for it in limits)}")
        yield pattern, low < high and int(bad.sum()) > len(limits) + 1


def _places(errors: ElementErrors) -> Fits:
    bad = errors.bad
    count, (height, width) = int(bad.sum()), bad.shape[-2:]
    if not count:
        return
    held = ", and are zero" if not errors.got[bad].any() else ""
    rows, columns = height - height % 32, width - width % 32
    edges = {"column": (height, columns), "row": (rows, width), "row and column": (rows, columns)}
    fits = []
    for words, (down, across) in edges.items():
        if not bad[..., :down, :across].any():
            share = 1 - down * across / (height * width)
            detail = f"all {count} wrong elements lie in the last, partly filled {words} of tiles{held}"
            fits.append((share, Pattern(EDGE, detail)))
            break
    spans = [bad.movedim(dim, 0).flatten(1).any(1).nonzero().flatten() for dim in range(bad.ndim)]
    first = [int(span[0]) for span in spans]
    last = [int(span[-1]) for span in spans]
    if first[:-2] == last[:-2] and all(first[dim] // 32 == last[dim] // 32 for dim in (-2, -1)):
        corner = [*first[:-2], first[-2] // 32 * 32, first[-1] // 32 * 32]
        share = min(height, 32) * min(width, 32) / bad.numel()
        fits.append(
            (share, Pattern(ONE_TILE, f"all {count} wrong elements lie in the tile at {corner}{held}"))
        )
    for dim in sorted(range(bad.ndim), key=lambda dim: -bad.shape[dim]):
        if first[dim] == last[dim] and bad.shape[dim] > 1:
            detail = f"all {count} wrong elements have index {first[dim]} in dimension {dim}{held}"
            fits.append((1 / bad.shape[dim], Pattern(ONE_CHANNEL, detail)))
            break
    # The smallest region is the best name. It shows if chance would hardly have put them all there.
    for share, pattern in sorted(fits, key=lambda fit: fit[0]):
        yield pattern, share ** (count - (pattern.name != EDGE)) < 0.01
