"""Judging a product of a model's own tensors against the hardware's predicted rounding.

Drawn values leave the same error everywhere, so a sample predicts it. Real ones do not: some channels cancel
far more than others, and a few huge activations can decide the gain. Here every output is predicted, and each
part of the result is held to the error that is predicted for that part.
"""

import torch

from opvary.arithmetic.prediction import Prediction
from opvary.result import Reason, because
from opvary.verdict.budgets import Budget
from opvary.verdict.figures import SMALLEST_NORMAL, element, measure, tile_sums
from opvary.verdict.floats import LINE_MARGIN, MIN_LINE, PREDICTED_GAIN_MARGIN, TILE_MARGIN, Comparison

_DEVIATIONS = 8


def against_whole_prediction(
    comparison: Comparison, prediction: Prediction, budget: Budget
) -> tuple[list[Reason], float | None]:
    """As `Comparison.against_prediction`, for a prediction of every output."""
    got, expected, figures = comparison.got.double(), comparison.expected.double(), comparison.figures
    values = torch.empty(expected.numel(), dtype=torch.float64)
    values = values.index_put_((prediction.places,), prediction.values.double()).view(expected.shape)
    if not values.isfinite().all():
        return [because("unpredictable")], None
    predicted = measure(values, expected)
    if predicted.gain is None or figures.gain is None:
        return [because("unpredictable_zeros")], None
    # The part that the gain leaves is noise, which the device draws anew.
    noise = torch.sub(values, expected, alpha=predicted.gain)
    chance = 3 * float((noise * expected).norm()) / figures.expected_energy
    if abs(figures.gain - predicted.gain) > PREDICTED_GAIN_MARGIN + chance:
        return [because("predicted_gain", gain=predicted.gain)], predicted.gain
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
        breaches = [because("unexplained_element", **element(comparison.got, comparison.expected, int(flat)))]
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
        return [because("tile", excess=float(tiles.max()))]
    for dim in (0, 1):
        lines = excess(errors.sum(1 - dim), allowed.sum(1 - dim), fourth.sum(1 - dim), LINE_MARGIN * 0.75)
        if errors.shape[1 - dim] >= MIN_LINE and lines.max() > 1:
            return [because("line", place=int(lines.argmax()), dim=dim, excess=float(lines.max()))]
    return []


def _element_beyond(errors: torch.Tensor, allowed: torch.Tensor) -> int | None:
    rows, channels = allowed.mean(1, keepdim=True), allowed.mean(0, keepdim=True)
    usual = torch.maximum(rows, channels).maximum(rows * channels / (allowed.mean() + SMALLEST_NORMAL))
    excess = errors / (_DEVIATIONS**2 * (usual + allowed / 4) + SMALLEST_NORMAL)
    return int(excess.argmax()) if excess.max() > 1 else None
