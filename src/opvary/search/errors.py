"""What went wrong in a trial: which elements and by how many budgets, or what ttnn's own words mean."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from opvary.formats.triage_file import Heat
from opvary.ops.block_floats import block_steps
from opvary.result import Result
from opvary.runner.trial import Trial
from opvary.verdict import Reference
from opvary.verdict.delivery import specified
from opvary.verdict.figures import SMALLEST_NORMAL, measure, tile_sizes, tile_sums
from opvary.verdict.floors import cancellation_floor, plain_floor

_FAR = 1000.0  # stands for an infinite error, and for any error where none is allowed
_MAX_TILES = 48  # across or down a map
_MAX_PROBED = 2**22
_ACCIDENT = re.compile(
    r"build failed|failed to generate binaries|compile failure|_M_range_check|map::at|bad.(optional|variant)",
    re.IGNORECASE,
)


def said_by(result: Result) -> str:
    """Return the text that the result quotes from ttnn, if any."""
    return next((str(reason.figures["text"]) for reason in result.reasons if reason.kind == "said"), "")


def is_accident(result: Result) -> bool:
    """Return whether ttnn refused the call by accident, and not by one of its checks."""
    return result.outcome == "rejected" and bool(_ACCIDENT.search(said_by(result)))


@dataclass(frozen=True)
class Errors:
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
    def of(cls, trial: Trial) -> Errors | None:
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
        got, expected = specified(reference, position, got, expected)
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

    def heat(self, case: str = "") -> Heat:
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
        return Heat([[float(f"{cell:.3g}") for cell in row] for row in tiles.tolist()], caption, case)
