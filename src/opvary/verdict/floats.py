"""Checking a floating output against its budget, and against the hardware's predicted rounding."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import torch

from opvary.arithmetic.prediction import Prediction
from opvary.data.reason import Reason, make_reason
from opvary.verdict.budgets import Budget
from opvary.verdict.metrics import SMALLEST_NORMAL, Metrics, element, measure, tile_sizes, tile_sums
from opvary.verdict.reference import Reference

PREDICTED_GAIN_MARGIN = 0.01
TILE_MARGIN = 2  # tiles differ honestly: those on a padded border sum fewer terms
LINE_MARGIN, MIN_LINE = 3, 16  # rows and channels differ more: each has its own weights or statistics
_OFFSET_STEPS = {"product": 1, "attention": 2}  # the products in such an op; none has cause for an offset
_MIN_FOR_A_SLOPE, _MIN_FOR_A_CEILING = 24, 3
_CHUNK = 2**16


@dataclass(frozen=True)
class Comparison:
    """One output and its reference, both finite."""

    got: torch.Tensor
    expected: torch.Tensor
    figures: Metrics
    reference: Reference

    def against_budget(
        self, budget: Budget, floor: torch.Tensor | float
    ) -> tuple[list[Reason], dict[str, Any], Budget]:
        """Each breach of the budget, the worst element, and the budget as it was applied."""
        figures, count = self.figures, self.figures.count
        typical = float(floor.square().mean().sqrt()) if isinstance(floor, torch.Tensor) else floor
        noise = budget.rel_l2 * max(figures.rms, typical) + SMALLEST_NORMAL  # allowed, per element
        # A few elements may stray further than many may on average.
        leeway = 2 / math.sqrt(count) if budget.floor == "rms" else 0
        breaches, applied = [], budget
        if figures.gain is not None:
            chance = max(leeway, 1 / math.sqrt(count)) * noise + SMALLEST_NORMAL
            allowed = budget.gain + (chance + budget.gain * max(typical - figures.rms, 0)) / figures.rms
            applied = replace(budget, gain=allowed, rel_l2=noise * (1 + leeway) / figures.rms)
            if abs(figures.gain - 1) > allowed:
                breaches.append(make_reason("gain", gain=figures.gain, budget=applied.gain))
        if math.sqrt(figures.error_energy / count) > noise * (1 + leeway):
            breaches.append(make_reason("rel_l2", error=figures.rel_l2, budget=applied.rel_l2))
        worst = self._worst(floor, budget.worst, gain=1)
        if worst["error"] > budget.worst:
            breaches.append(make_reason("worst", budget=budget.worst, **worst))
        if not breaches and budget.floor in ("rms", "mean"):
            breaches += self._structure(budget.rel_l2, max(figures.rms, typical), gain=1, offset=0)
        return breaches, worst, applied

    def against_prediction(self, prediction: Prediction, budget: Budget) -> tuple[list[Reason], float | None]:
        """Each way in which the error is not what the hardware's rounding gives, and the predicted gain."""
        expected = self.expected.reshape(-1)[prediction.places]
        if not prediction.values.isfinite().all():
            return [make_reason("unpredictable")], None
        predicted, figures = measure(prediction.values, expected), self.figures
        if predicted.gain is None or figures.gain is None:
            return [make_reason("unpredictable_zeros")], None
        spread = max(predicted.spread / predicted.rms, budget.rel_l2)
        sampling = 3 * predicted.spread / predicted.rms * math.sqrt(1 / predicted.count + 1 / figures.count)
        if abs(figures.gain - predicted.gain) > PREDICTED_GAIN_MARGIN + sampling:
            return [make_reason("predicted_gain", gain=predicted.gain)], predicted.gain
        breaches = []
        if figures.spread > 1.5 * spread * figures.rms * (1 + 3 / math.sqrt(figures.count)):
            breaches.append(make_reason("predicted_spread", spread=spread))
        worst = self._worst(figures.rms, 8 * spread, figures.gain)
        if worst["error"] > 8 * spread:
            breaches.append(make_reason("unexplained_element", **worst))
        offset = abs(predicted.offset) + 3 * predicted.spread / math.sqrt(predicted.count)
        return breaches or self._structure(spread, figures.rms, figures.gain, offset), predicted.gain

    def _worst(self, floor: torch.Tensor | float, budget: float, gain: float) -> dict[str, Any]:
        got, expected = self.got.reshape(-1), self.expected.reshape(-1)
        floors = floor.reshape(-1) if isinstance(floor, torch.Tensor) else None
        largest, place = -1.0, 0
        for start in range(0, len(got), _CHUNK):
            chunk = slice(start, start + _CHUNK)
            wanted = expected[chunk].double()
            scale = wanted.abs().add_((floor if floors is None else floors[chunk]) + SMALLEST_NORMAL / budget)
            errors = torch.sub(got[chunk].double(), wanted, alpha=gain).abs_().div_(scale)
            if (error := float(errors.max())) > largest:
                largest, place = error, start + int(errors.argmax())
        return {**element(self.got, self.expected, place), "error": float(f"{largest:.6g}")}

    def _structure(self, spread: float, scale: float, gain: float, offset: float) -> list[Reason]:
        """Error that is small enough overall, but is not shaped like rounding."""
        if not self.figures.error_energy:
            return []
        got, expected = self.got, self.expected
        residual = torch.sub(got.double(), expected, alpha=gain)
        breaches = self.lost_bias(residual) + self._ceiling(gain)
        chance = 5 * self.figures.spread / math.sqrt(self.figures.count)
        rounding = min(spread / 2, 2**-8) * scale
        steps = _OFFSET_STEPS.get(self.reference.kind)
        if steps and abs(self.figures.offset) > offset + chance + steps * rounding:
            breaches.append(make_reason("offset", offset=self.figures.offset))
        if self.reference.kind in ("reduction", "product") and not self.reference.block_floats:
            breaches += self._lost_variation()
        views = [(residual.square_(), expected.double().square())]
        product = self.reference.record.product
        if product and product.channels_first:  # on the device, a tile is 32 positions of 32 channels
            views.append((views[0][0].flatten(2), views[0][1].flatten(2)))
        for errors, energies in views:
            sizes = tile_sizes(errors.shape)
            allowed = (tile_sums(energies) / sizes).sqrt().clamp_min(scale) * spread * TILE_MARGIN
            excess = (tile_sums(errors) / sizes).sqrt() / (allowed * (1 + 3 / sizes.sqrt()) + SMALLEST_NORMAL)
            if excess.max() > 1:
                breaches.append(make_reason("tile", excess=float(excess.max())))
                break
        return breaches or _outlying_line(*views[0], spread, scale)

    def _ceiling(self, gain: float) -> list[Reason]:
        """Saturation touches a few of the largest outputs, which have the most room in the budget."""
        top, wanted = (max(abs(float(end)) for end in torch.aminmax(it)) for it in (self.got, self.expected))
        wanted *= min(gain, self.figures.gain or 1)
        if wanted - top <= max(top / 16, 6 * self.figures.spread) + SMALLEST_NORMAL:
            return []
        count = int((self.got.abs() == top).sum())
        if count < _MIN_FOR_A_CEILING or self.reference.block_floats:
            return []
        return [make_reason("ceiling", count=count, got=top, expected=wanted)]

    def _lost_variation(self) -> list[Reason]:
        """Long sums of like values all come out about equal, so another call's output is within the budget.

        Noise alone leaves the slope about the mean at 1, however much it lowers the correlation.
        """
        figures, count = self.figures, self.figures.count
        variance = figures.rms**2 - (figures.expected_sum / count) ** 2
        is_representable = variance > (figures.rms * 2**-7) ** 2  # more than an ulp of bfloat16
        if count < _MIN_FOR_A_SLOPE or count != self.got.numel() or not is_representable:
            return []
        error_mean = figures.error_sum / count
        loss = -(figures.error_along_expected - error_mean * figures.expected_sum) / count / variance
        noise = max(figures.error_energy / count - error_mean**2 - loss**2 * variance, 0)
        if loss < max(0.5, 4 * math.sqrt(noise / variance / (count - 2))):
            return []
        return [make_reason("flat", slope=1 - loss)]

    def lost_bias(self, residual: torch.Tensor) -> list[Reason]:
        """After a long sum a bias is smaller than the rounding noise, so it is looked for by itself."""
        args, product = self.reference.call.args, self.reference.record.product
        if product is None or (bias := args.get(product.bias or "")) is None:
            return []
        bias = bias.double().nan_to_num(0, 0, 0) * args.get("beta", 1)
        if product.channels_first:
            bias = bias.reshape(-1, *[1] * (residual.ndim - 2))
        size = float(bias.square().mean().sqrt())
        if size <= self.figures.rms * 2**-8:  # under half an ulp, adding it may rightly change nothing
            return []
        share = float((residual.sum_to_size(bias.shape) * bias).sum()) / (size**2 * residual.numel())
        if abs(share) < max(0.5, 5 * self.figures.spread / size / math.sqrt(residual.numel())):
            return []
        return [make_reason("bias", times=1 + share)]


def _outlying_line(errors: torch.Tensor, energies: torch.Tensor, spread: float, scale: float) -> list[Reason]:
    """One wrong channel or row is a 32nd of each tile that it crosses. Both tensors hold squares."""
    for dim, size in enumerate(errors.shape):
        count = errors.numel() // size
        if size == 1 or count < MIN_LINE:
            continue
        others = [other for other in range(errors.ndim) if other != dim]
        allowed = energies.mean(others).sqrt().clamp_min(scale) * spread * LINE_MARGIN
        excess = errors.mean(others).sqrt() / (allowed * (1 + 3 / math.sqrt(count)) + SMALLEST_NORMAL)
        if excess.max() > 1:
            return [make_reason("line", place=int(excess.argmax()), dim=dim, excess=float(excess.max()))]
    return []


# Judging a product of a model's own tensors against the hardware's predicted rounding.
#
# Drawn values leave the same error everywhere, so a sample predicts it. Real ones do not: some channels cancel
# far more than others, and a few huge activations can decide the gain. Here every output is predicted, and each
# part of the result is held to the error that is predicted for that part.


_DEVIATIONS = 8


def against_whole_prediction(
    comparison: Comparison, prediction: Prediction, budget: Budget
) -> tuple[list[Reason], float | None]:
    """As `Comparison.against_prediction`, for a prediction of every output."""
    got, expected, figures = comparison.got.double(), comparison.expected.double(), comparison.figures
    values = torch.empty(expected.numel(), dtype=torch.float64)
    values = values.index_put_((prediction.places,), prediction.values.double()).view(expected.shape)
    if not values.isfinite().all():
        return [make_reason("unpredictable")], None
    predicted = measure(values, expected)
    if predicted.gain is None or figures.gain is None:
        return [make_reason("unpredictable_zeros")], None
    # The part that the gain leaves is noise, which the device draws anew.
    noise = torch.sub(values, expected, alpha=predicted.gain)
    chance = 3 * float((noise * expected).norm()) / figures.expected_energy
    if abs(figures.gain - predicted.gain) > PREDICTED_GAIN_MARGIN + chance:
        return [make_reason("predicted_gain", gain=predicted.gain)], predicted.gain
    product = comparison.reference.record.product
    assert product is not None

    def by_channel(tensor: torch.Tensor) -> torch.Tensor:
        rows = tensor.movedim(1, -1) if product.channels_first else tensor
        return rows.reshape(-1, rows.shape[-1])

    # No output is held to less than the budget of its own size.
    allowed = by_channel(torch.maximum((values - expected).abs(), budget.rel_l2 * expected.abs())).square()
    errors = by_channel(got - expected).square()
    breaches = _part_beyond(errors, allowed)
    if not breaches and (place := _element_beyond(errors, allowed)) is not None:
        flat = by_channel(torch.arange(got.numel()).view(got.shape)).flatten()[place]
        breaches = [
            make_reason("unexplained_element", **element(comparison.got, comparison.expected, int(flat)))
        ]
    return breaches or comparison.lost_bias(got - values), predicted.gain


def _part_beyond(errors: torch.Tensor, allowed: torch.Tensor) -> list[Reason]:
    """Both hold squares, as [positions, channels]."""

    def excess(
        found: torch.Tensor, predicted: torch.Tensor, fourth: torch.Tensor, margin: float
    ) -> torch.Tensor:
        # Where a few elements carry a sum, it strays as a sum of a few does.
        leeway = 1 + 3 * fourth.sqrt() / (predicted + SMALLEST_NORMAL)
        return found.sqrt() / (predicted.sqrt() * margin * leeway + SMALLEST_NORMAL)

    fourth = allowed.square()
    tiles = excess(tile_sums(errors), tile_sums(allowed), tile_sums(fourth), TILE_MARGIN * 0.75)
    if tiles.max() > 1:
        return [make_reason("tile", excess=float(tiles.max()))]
    for dim in (0, 1):
        lines = excess(errors.sum(1 - dim), allowed.sum(1 - dim), fourth.sum(1 - dim), LINE_MARGIN * 0.75)
        if errors.shape[1 - dim] >= MIN_LINE and lines.max() > 1:
            return [make_reason("line", place=int(lines.argmax()), dim=dim, excess=float(lines.max()))]
    return []


def _element_beyond(errors: torch.Tensor, allowed: torch.Tensor) -> int | None:
    rows, channels = allowed.mean(1, keepdim=True), allowed.mean(0, keepdim=True)
    usual = torch.maximum(rows, channels).maximum(rows * channels / (allowed.mean() + SMALLEST_NORMAL))
    excess = errors / (_DEVIATIONS**2 * (usual + allowed / 4) + SMALLEST_NORMAL)
    return int(excess.argmax()) if excess.max() > 1 else None
