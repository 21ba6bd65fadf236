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

_PREDICTED_GAIN_MARGIN = 0.01
_TILE_MARGIN = 2  # errors vary between tiles: those on a padded border sum fewer terms
_LINE_MARGIN, _MIN_LINE = 3, 16  # rows and channels differ more: each has its own weights or statistics
# The kinds whose error must have no constant offset, with the number of products that each computes.
_OFFSET_STEPS = {"product": 1, "attention": 2}
_MIN_FOR_A_SLOPE, _MIN_FOR_A_CEILING = 24, 3
_DEVIATIONS = 8  # how many times its usual error one element may have
_HEAVY_TAILS = 10  # a kurtosis
_CHUNK = 2**16


@dataclass(frozen=True)
class FloatComparison:
    """One floating output and its reference, both finite, with the checks that compare them."""

    got: torch.Tensor
    expected: torch.Tensor
    metrics: Metrics
    reference: Reference

    def against_budget(
        self, budget: Budget, floor: torch.Tensor | float
    ) -> tuple[list[Reason], dict[str, Any], Budget]:
        """Return each breach of the budget, the worst element, and the budget as it was applied."""
        metrics, count = self.metrics, self.metrics.count
        typical = float(floor.square().mean().sqrt()) if isinstance(floor, torch.Tensor) else floor
        noise = budget.rel_l2 * max(metrics.rms, typical) + SMALLEST_NORMAL  # allowed, per element
        # A few elements may stray further than many may on average.
        leeway = 2 / math.sqrt(count) if budget.floor == "rms" else 0
        breaches, applied = [], budget
        if metrics.gain is not None:
            chance = max(leeway, 1 / math.sqrt(count)) * noise + SMALLEST_NORMAL
            allowed = budget.gain + (chance + budget.gain * max(typical - metrics.rms, 0)) / metrics.rms
            if abs(metrics.gain - 1) > allowed:
                allowed += chance / metrics.rms * self._extra_sampling_error(allowed)
            applied = replace(budget, gain=allowed, rel_l2=noise * (1 + leeway) / metrics.rms)
            if abs(metrics.gain - 1) > allowed:
                breaches.append(make_reason("gain", gain=metrics.gain, budget=applied.gain))
        if math.sqrt(metrics.error_energy / count) > noise * (1 + leeway):
            breaches.append(make_reason("rel_l2", error=metrics.rel_l2, budget=applied.rel_l2))
        worst = self._worst_element(floor, budget.worst, gain=1)
        if worst["error"] > budget.worst:
            breaches.append(make_reason("worst", budget=budget.worst, **worst))
        if not breaches and budget.floor in ("rms", "mean"):
            scale = max(metrics.rms, typical)
            breaches += self._structured_errors(budget.rel_l2, scale, gain=1, offset=0)
            # No element is further off than `worst` times its size plus the floor. So no tile or line is further
            # off than twice `worst` times the larger of its size and the scale, and that may be within their margin.
            if isinstance(floor, torch.Tensor) or 2 * worst["error"] > _TILE_MARGIN * budget.rel_l2:
                breaches = self._with_local_errors(breaches, budget.rel_l2, scale, gain=1)
        return breaches, worst, applied

    def _extra_sampling_error(self, allowed: float) -> float:
        """Return the gain's extra sampling error when a few huge outputs decide it, as a multiple of the usual one.

        A real gain shows in the other outputs too. So return 0 unless their slope is within `allowed` of 1.
        """
        squares = (self.expected.double() / self.metrics.rms).square_()
        # The count over the effective sample size: 3 for normal values, and 6 after a ReLU.
        kurtosis = float(squares.norm()) ** 2 / self.metrics.count
        if kurtosis <= _HEAVY_TAILS:
            return 0
        weights = self.expected / squares.clamp_(min=1)  # every output above the RMS counts the same
        slope = float((weights * self.got).sum() / (weights * self.expected).sum())
        return math.sqrt(kurtosis) - 1 if abs(slope - 1) <= allowed else 0

    def against_prediction(self, prediction: Prediction, budget: Budget) -> tuple[list[Reason], float | None]:
        """Return the ways in which the error differs from the predicted rounding, and the predicted gain."""
        expected = self.expected.reshape(-1)[prediction.places]
        if not prediction.values.isfinite().all():
            return [make_reason("unpredictable")], None
        predicted, metrics = measure(prediction.values, expected), self.metrics
        if predicted.gain is None or metrics.gain is None:
            return [make_reason("unpredictable_zeros")], None
        spread = max(predicted.spread / predicted.rms, budget.rel_l2)
        sampling = 3 * predicted.spread / predicted.rms * math.sqrt(1 / predicted.count + 1 / metrics.count)
        if abs(metrics.gain - predicted.gain) > _PREDICTED_GAIN_MARGIN + sampling:
            return [make_reason("predicted_gain", gain=predicted.gain)], predicted.gain
        breaches = []
        if metrics.spread > 1.5 * spread * metrics.rms * (1 + 3 / math.sqrt(metrics.count)):
            breaches.append(make_reason("predicted_spread", spread=spread))
        worst = self._worst_element(metrics.rms, 8 * spread, metrics.gain)
        if worst["error"] > 8 * spread:
            breaches.append(make_reason("unexplained_element", **worst))
        offset = abs(predicted.offset) + 3 * predicted.spread / math.sqrt(predicted.count)
        if not breaches:
            breaches = self._structured_errors(spread, metrics.rms, metrics.gain, offset)
            breaches = self._with_local_errors(breaches, spread, metrics.rms, metrics.gain)
        return breaches, predicted.gain

    def _worst_element(self, floor: torch.Tensor | float, budget: float, gain: float) -> dict[str, Any]:
        """Return the element that is furthest from `gain` times its reference, relative to size plus floor."""
        got, expected = self.got.reshape(-1), self.expected.reshape(-1)
        floors = floor.reshape(-1) if isinstance(floor, torch.Tensor) else None
        largest, place = -1.0, 0
        for start in range(0, len(got), _CHUNK):
            chunk = slice(start, start + _CHUNK)
            wanted = expected[chunk].double()
            scale = wanted.abs().add_((floor if floors is None else floors[chunk]) + SMALLEST_NORMAL / budget)
            errors = got[chunk].to(torch.float64, copy=True).sub_(wanted, alpha=gain).abs_().div_(scale)
            if (error := float(errors.max())) > largest:
                largest, place = error, start + int(errors.numpy().argmax())
        return {**element(self.got, self.expected, place), "error": float(f"{largest:.6g}")}

    def _structured_errors(self, spread: float, scale: float, gain: float, offset: float) -> list[Reason]:
        """Find errors that are small overall but do not look like rounding, such as an offset."""
        if not self.metrics.error_energy:
            return []
        breaches = [] if self._bias is None else self.lost_bias(self._residual(gain))
        breaches += self._saturation(gain)
        chance = 5 * self.metrics.spread / math.sqrt(self.metrics.count)
        rounding = min(spread / 2, 2**-8) * scale
        steps = _OFFSET_STEPS.get(self.reference.kind)
        if steps and abs(self.metrics.offset) > offset + chance + steps * rounding:
            breaches.append(make_reason("offset", offset=self.metrics.offset))
        if self.reference.kind in ("reduction", "product") and not self.reference.block_floats:
            breaches += self._lost_variation()
        return breaches

    def _residual(self, gain: float) -> torch.Tensor:
        return self.got.to(torch.float64, copy=True).sub_(self.expected, alpha=gain)

    def _with_local_errors(
        self, breaches: list[Reason], spread: float, scale: float, gain: float
    ) -> list[Reason]:
        """Add one bad tile to the breaches or, if there are none, one bad row or channel."""
        if not self.metrics.error_energy:
            return breaches
        views = [(self._residual(gain).square_(), self.expected.double().square())]
        product = self.reference.record.product
        if product and product.channels_first:  # on the device, a tile is 32 positions of 32 channels
            views.append((views[0][0].flatten(2), views[0][1].flatten(2)))
        for errors, energies in views:
            sizes = tile_sizes(errors.shape)
            allowed = (tile_sums(energies) / sizes).sqrt().clamp_min(scale) * spread * _TILE_MARGIN
            excess = (tile_sums(errors) / sizes).sqrt() / (allowed * (1 + 3 / sizes.sqrt()) + SMALLEST_NORMAL)
            if excess.max() > 1:
                return [*breaches, make_reason("tile", excess=float(excess.max()))]
        return breaches or _outlying_line(*views[0], spread, scale)

    def _saturation(self, gain: float) -> list[Reason]:
        """Detect an output that is clipped at a ceiling.

        Clipping affects only a few of the largest outputs, which have the most room in the budget.
        """
        top, wanted = (
            max(abs(float(end)) for end in torch.aminmax(tensor)) for tensor in (self.got, self.expected)
        )
        wanted *= min(gain, self.metrics.gain or 1)
        if wanted - top <= max(top / 16, 6 * self.metrics.spread) + SMALLEST_NORMAL:
            return []
        count = int((self.got.abs() == top).sum())
        if count < _MIN_FOR_A_CEILING or self.reference.block_floats:
            return []
        return [make_reason("ceiling", count=count, got=top, expected=wanted)]

    def _lost_variation(self) -> list[Reason]:
        """Detect an output that does not follow the reference's variation about its mean.

        Long sums of similar values are all about equal, so even another call's output is within the budget.
        Noise alone leaves the slope about the mean at 1, however much it lowers the correlation.
        """
        metrics, count = self.metrics, self.metrics.count
        variance = metrics.rms**2 - (metrics.expected_sum / count) ** 2
        is_representable = variance > (metrics.rms * 2**-7) ** 2  # more than an ulp of bfloat16
        if count < _MIN_FOR_A_SLOPE or count != self.got.numel() or not is_representable:
            return []
        error_mean = metrics.error_sum / count
        loss = -(metrics.error_along_expected - error_mean * metrics.expected_sum) / count / variance
        noise = max(metrics.error_energy / count - error_mean**2 - loss**2 * variance, 0)
        if loss < max(0.5, 4 * math.sqrt(noise / variance / (count - 2))):
            return []
        return [make_reason("flat", slope=1 - loss)]

    @property
    def _bias(self) -> torch.Tensor | None:
        product = self.reference.record.product
        return self.reference.call.args.get(product.bias or "") if product else None

    def lost_bias(self, residual: torch.Tensor) -> list[Reason]:
        """Detect a missing or wrongly scaled bias. After a long sum, it is smaller than the rounding noise."""
        args, product = self.reference.call.args, self.reference.record.product
        if product is None or (bias := self._bias) is None:
            return []
        bias = bias.double().nan_to_num(0, 0, 0) * args.get("beta", 1)
        if product.channels_first:
            bias = bias.reshape(-1, *[1] * (residual.ndim - 2))
        size = float(bias.square().mean().sqrt())
        if size <= self.metrics.rms * 2**-8:  # under half an ulp, adding it may rightly change nothing
            return []
        share = float((residual.sum_to_size(bias.shape) * bias).sum()) / (size**2 * residual.numel())
        if abs(share) < max(0.5, 5 * self.metrics.spread / size / math.sqrt(residual.numel())):
            return []
        return [make_reason("bias", times=1 + share)]


def _outlying_line(errors: torch.Tensor, energies: torch.Tensor, spread: float, scale: float) -> list[Reason]:
    """Detect one wrong row or channel, which is only a 32nd of each tile. Both tensors hold squares."""
    for dim, size in enumerate(errors.shape):
        count = errors.numel() // size
        if size == 1 or count < _MIN_LINE:
            continue
        others = [other for other in range(errors.ndim) if other != dim]
        allowed = energies.mean(others).sqrt().clamp_min(scale) * spread * _LINE_MARGIN
        excess = errors.mean(others).sqrt() / (allowed * (1 + 3 / math.sqrt(count)) + SMALLEST_NORMAL)
        if excess.max() > 1:
            return [make_reason("line", place=int(excess.argmax()), dim=dim, excess=float(excess.max()))]
    return []


def against_whole_prediction(
    comparison: FloatComparison, prediction: Prediction, budget: Budget
) -> tuple[list[Reason], float | None]:
    """Compare with a prediction of every output. Return the same as `FloatComparison.against_prediction`.

    This is for a model's own tensors. Drawn values have the same error everywhere, so a sample predicts it.
    Real values do not: some channels cancel far more than others, and a few huge activations can decide the
    gain. So each part of the result is held to the error that is predicted for that part.
    """
    got, expected, metrics = comparison.got.double(), comparison.expected.double(), comparison.metrics
    values = torch.empty(expected.numel(), dtype=torch.float64)
    values = values.index_put_((prediction.places,), prediction.values.double()).view(expected.shape)
    if not values.isfinite().all():
        return [make_reason("unpredictable")], None
    predicted = measure(values, expected)
    if predicted.gain is None or metrics.gain is None:
        return [make_reason("unpredictable_zeros")], None
    # The error that remains after the gain is noise, which differs on the device.
    noise = torch.sub(values, expected, alpha=predicted.gain)
    chance = 3 * float((noise * expected).norm()) / metrics.expected_energy
    if abs(metrics.gain - predicted.gain) > _PREDICTED_GAIN_MARGIN + chance:
        return [make_reason("predicted_gain", gain=predicted.gain)], predicted.gain
    product = comparison.reference.record.product
    assert product is not None

    def by_channel(tensor: torch.Tensor) -> torch.Tensor:
        rows = tensor.movedim(1, -1) if product.channels_first else tensor
        return rows.reshape(-1, rows.shape[-1])

    # No output is held to less than the budget of its own size.
    allowed = by_channel(torch.maximum((values - expected).abs(), budget.rel_l2 * expected.abs())).square()
    errors = by_channel(got - expected).square()
    breaches = _outlying_tile_or_line(errors, allowed)
    if not breaches and (place := _outlying_element(errors, allowed)) is not None:
        flat = by_channel(torch.arange(got.numel()).view(got.shape)).flatten()[place]
        breaches = [
            make_reason("unexplained_element", **element(comparison.got, comparison.expected, int(flat)))
        ]
    return breaches or comparison.lost_bias(got - values), predicted.gain


def _outlying_tile_or_line(errors: torch.Tensor, allowed: torch.Tensor) -> list[Reason]:
    """Detect a tile, row or channel with too much error. Both tensors hold squares: [positions, channels]."""

    def excess(
        found: torch.Tensor, predicted: torch.Tensor, fourth: torch.Tensor, margin: float
    ) -> torch.Tensor:
        # A sum that a few elements dominate varies more, so it gets more room.
        leeway = 1 + 3 * fourth.sqrt() / (predicted + SMALLEST_NORMAL)
        return found.sqrt() / (predicted.sqrt() * margin * leeway + SMALLEST_NORMAL)

    fourth = allowed.square()
    tiles = excess(tile_sums(errors), tile_sums(allowed), tile_sums(fourth), _TILE_MARGIN * 0.75)
    if tiles.max() > 1:
        return [make_reason("tile", excess=float(tiles.max()))]
    for dim in (0, 1):
        lines = excess(errors.sum(1 - dim), allowed.sum(1 - dim), fourth.sum(1 - dim), _LINE_MARGIN * 0.75)
        if errors.shape[1 - dim] >= _MIN_LINE and lines.max() > 1:
            return [make_reason("line", place=int(lines.argmax()), dim=dim, excess=float(lines.max()))]
    return []


def _outlying_element(errors: torch.Tensor, allowed: torch.Tensor) -> int | None:
    """Return the flat index of an element whose error is far above that of its row and channel, if any."""
    rows, channels = allowed.mean(1, keepdim=True), allowed.mean(0, keepdim=True)
    usual = torch.maximum(rows, channels).maximum(rows * channels / (allowed.mean() + SMALLEST_NORMAL))
    excess = errors / (_DEVIATIONS**2 * (usual + allowed / 4) + SMALLEST_NORMAL)
    return int(excess.argmax()) if excess.max() > 1 else None
