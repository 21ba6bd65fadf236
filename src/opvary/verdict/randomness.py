"""Judging random outputs: their range, distribution and independence, against a sample that torch drew."""

from __future__ import annotations

import math

import torch

from opvary.data.reason import Reason, make_reason
from opvary.verdict.reference import Reference

_DEVIATIONS = 6
_ROUNDING = 2**-7
_MIN_SAMPLE = 32
_LOG_ODDS = 20  # a sound generator fails a bound that uses this once in e^20 cases


def random_faults(reference: Reference, outputs: list[torch.Tensor]) -> list[Reason]:
    """Return the reasons why a random op's outputs are wrong, from the first check that fails."""
    args, rule = reference.call.args, reference.record.random_output
    position = -1 if rule.form == "mask" else 0
    torch_output = reference.values[position]
    assert torch_output is not None
    got, sample = outputs[position].double(), torch_output.double()
    if not got.isfinite().all():
        return [make_reason("random_not_finite")]
    low, high = _allowed_range(reference)
    if got.numel() and not low <= got.min() <= got.max() <= high:
        return [
            make_reason("random_range", least=float(got.min()), most=float(got.max()), low=low, high=high)
        ]
    if rule.whole and (got != got.round()).any():
        return [make_reason("random_fraction")]
    if rule.form == "permutation":
        return _permutation_faults(got)
    if rule.form == "choice":
        return _choice_faults(args["self"].double(), got.long(), args["replacement"])
    if rule.form == "mask" and not _matches_mask(reference, outputs[0], got):
        return [make_reason("random_mask")]
    if got.min() == got.max() and _is_varied(sample):
        return [make_reason("random_constant")]
    if got.numel() < _MIN_SAMPLE:
        return []
    is_rounded = torch_output.is_floating_point() and not rule.whole
    return (
        _moment_faults(reference, got, sample)
        or _distribution_faults(got.flatten(), sample.flatten(), _ROUNDING if is_rounded else 0)
        or _repetition_faults(got.flatten(), sample.flatten())
    )


def _matches_mask(reference: Reference, output: torch.Tensor, mask: torch.Tensor) -> bool:
    """Return whether dropout's output is its input times the returned mask, rescaled."""
    args = reference.call.args
    if args["train"] is False:
        scale = 1
    elif args["p"] == 1:
        scale = 0
    else:
        scale = 1 / (1 - args["p"])
    kept = args["input"].double() * mask * scale
    slack = 0.0
    if reference.block_floats and kept.numel():  # a block float is rounded to a step of its largest neighbour
        step = (16 if reference.is_coarse else 1) * 2 * _ROUNDING
        slack = step * float(kept.nan_to_num(0, 0, 0).abs().max())
    return torch.allclose(output.double(), kept, rtol=2 * _ROUNDING, atol=slack, equal_nan=True)


def _is_varied(sample: torch.Tensor) -> bool:
    """Return whether the sample varies so much that another could not be constant by chance."""
    _, counts = sample.unique(return_counts=True)
    return len(counts) >= 8 or sample.numel() - int(counts.max()) > _MIN_SAMPLE


def _permutation_faults(got: torch.Tensor) -> list[Reason]:
    """Check that no value repeats, and that about half of the steps go up."""
    if len(got.unique()) < len(got):
        return [make_reason("random_twice")]
    rises, steps = int((got.diff() > 0).sum()), len(got) - 1
    if abs(rises - steps / 2) > _DEVIATIONS * math.sqrt((len(got) + 1) / 12):
        return [make_reason("random_order", rises=rises, steps=steps)]
    return []


def _choice_faults(weights: torch.Tensor, picked: torch.Tensor, replacement: bool) -> list[Reason]:
    """Check that the classes that `multinomial` picked are possible, and follow their weights."""
    weights, picked = torch.atleast_2d(weights, picked)
    if not replacement and (picked.sort().values.diff() == 0).any():
        return [make_reason("random_twice")]
    # Without replacement, a row that runs out of possible classes has to go on with the others.
    can_avoid = (weights > 0).sum(-1, keepdim=True) >= (1 if replacement else picked.shape[1])
    if ((weights.gather(1, picked) == 0) & can_avoid).any():
        return [make_reason("random_impossible")]
    independent = picked if replacement else picked[:, :1]
    chances, draws = weights / weights.sum(-1, keepdim=True), independent.shape[1]
    scores = {
        "weight": weights / weights.amax(-1, keepdim=True),
        "position": torch.linspace(0, 1, weights.shape[1], dtype=weights.dtype).expand_as(weights),
    }
    for name, score in scores.items():
        mean = (chances * score).sum(-1, keepdim=True)
        variance = draws * float((chances * (score - mean) ** 2).sum())
        excess = float((score.gather(1, independent) - mean).sum())
        if abs(excess) > math.sqrt(2 * variance * _LOG_ODDS) + 2 * _LOG_ODDS / 3:  # Bernstein's inequality
            return [make_reason("random_classes", end="high" if excess > 0 else "low", score=name)]
    return []


def _distribution_faults(got: torch.Tensor, sample: torch.Tensor, rounding: float) -> list[Reason]:
    """Run a Kolmogorov-Smirnov test, with room for each value to be rounded another way."""
    got, sample = got.sort().values, sample.sort().values
    for ours, theirs, word in ((got, sample, "more"), (sample, got, "fewer")):
        at_most = torch.searchsorted(theirs, ours + ours.abs() * rounding, right=True)
        gap, place = (torch.arange(1, len(ours) + 1) - at_most).max(0)
        if (share := int(gap) / len(ours)) > math.sqrt(_LOG_ODDS / len(ours)) + 2 * _ROUNDING:
            return [make_reason("random_distribution", percent=100 * share, side=word, at=float(ours[place]))]
    return []


def _repetition_faults(got: torch.Tensor, sample: torch.Tensor) -> list[Reason]:
    """Detect a stream that repeats, as when every core or tile has the same seed."""
    count, centre = len(got), sample.mean()

    def autocorrelation(values: torch.Tensor) -> torch.Tensor | None:
        above = (values > centre).float()
        if min(above.sum(), count - above.sum()) < 4 * _MIN_SAMPLE:
            return None
        spectrum = torch.fft.rfft((above - above.mean()) / above.std(), 2 * count)
        lags = torch.arange(1, count // 2 + 1)
        return torch.fft.irfft(spectrum.abs() ** 2)[lags] / (count - lags)

    ours, theirs = autocorrelation(got), autocorrelation(sample)  # torch's repeats if its parameters do
    if ours is None or theirs is None:
        return []
    repeats = (ours - theirs > 0.25 + 2 * _DEVIATIONS / math.sqrt(count)).nonzero()
    return [make_reason("random_period", period=int(repeats[0]) + 1)] if len(repeats) else []


def _allowed_range(reference: Reference) -> tuple[float, float]:
    """Return the op's bounds, with room for a value to be rounded across them."""
    low, high = reference.record.random_output.bounds(reference.call.args)
    if reference.record.random_output.whole:
        return low, high
    rounded_low, rounded_high = torch.tensor([float(low), float(high)]).to(reference.dtypes[0]).tolist()
    return min(low, rounded_low) - abs(rounded_low) * _ROUNDING, max(high, rounded_high)


def _standardized(values: torch.Tensor) -> torch.Tensor:
    """Shift and scale to mean 0 and variance 1. The mean product of two such tensors is their correlation."""
    if values.min() == values.max():
        return torch.zeros_like(values)
    return (values - values.mean()) / values.std(correction=0)


def _neighbour_products(values: torch.Tensor) -> torch.Tensor:
    flat = values.flatten()
    return _standardized(flat[1:]) * _standardized(flat[:-1])


def _moment_faults(reference: Reference, got: torch.Tensor, sample: torch.Tensor) -> list[Reason]:
    """Compare statistics of the two samples. Each is the mean of a term for every element."""
    centre = sample.mean()
    got, sample = got - centre, sample - centre
    statistics = {
        "mean": (got, sample),
        "variance": (got**2, sample**2),
        "fourth moment": (got**4, sample**4),
        "correlation of neighbours": (_neighbour_products(got), _neighbour_products(sample)),
    }
    for name, parameter in reference.call.args.items():  # a probability or a mean for each element
        if torch.is_tensor(parameter) and parameter.shape == got.shape and parameter.is_floating_point():
            scores = _standardized(parameter.double().nan_to_num(0, 0, 0))
            statistics[f"correlation with {name}"] = (
                _standardized(got) * scores,
                _standardized(sample) * scores,
            )
    faults = []
    for name, (ours, theirs) in statistics.items():
        error = math.sqrt(float(ours.var() + theirs.var()) / ours.numel())
        offset = float(centre) if name == "mean" else 0.0  # which was subtracted from both samples
        bias = _ROUNDING * (4 * float(theirs.abs().mean()) + abs(offset))
        found, expected = float(ours.mean()) + offset, float(theirs.mean()) + offset
        if abs(found - expected) > _DEVIATIONS * error + bias:
            faults.append(make_reason("random_moment", moment=name, got=found, expected=expected))
    return faults
