"""Random outputs, judged by their range and by their moments beside a sample that torch drew."""

from __future__ import annotations

import math

import torch

from opvary.verdict.reference import Reference

_DEVIATIONS = 6
_ROUNDING = 2**-7
_MIN_SAMPLE = 32


def random_faults(reference: Reference, outputs: list[torch.Tensor]) -> list[str]:
    args, stem = reference.call.args, reference.stem
    drawn = -1 if stem == "native_dropout" else 0
    theirs = reference.values[drawn]
    assert theirs is not None
    got, sample = outputs[drawn].double(), theirs.double()
    if not got.isfinite().all():
        return ["a value is not finite"]
    low, high = _range(reference)
    if got.numel() and not low <= got.min() <= got.max() <= high:
        return [f"values span {float(got.min()):g}..{float(got.max()):g}, outside {low:g}..{high:g}"]
    if stem in ("bernoulli", "native_dropout", "randint", "randint_like") and (got != got.round()).any():
        return ["a value is not a whole number"]
    if stem == "randperm" or (stem == "multinomial" and not args["replacement"]):
        return ["a value stands twice"] if (got.sort().values.diff() == 0).any() else []
    if stem == "native_dropout":
        scale = 1 if args["train"] is False else 0 if args["p"] == 1 else 1 / (1 - args["p"])
        kept = args["input"].double() * got * scale
        if not torch.allclose(outputs[0].double(), kept, rtol=2 * _ROUNDING, atol=0, equal_nan=True):
            return ["the output is not the scaled input under the mask"]
    return _moment_faults(reference, got, sample) if got.numel() >= _MIN_SAMPLE else []


def _range(reference: Reference) -> tuple[float, float]:
    """Upper ends are included for floats, since rounding reaches them."""
    args, stem = reference.call.args, reference.stem
    if stem in ("rand", "rand_like", "bernoulli", "native_dropout"):
        return 0, 1
    if stem == "uniform":
        low, high = torch.tensor([args["from"], args["to"]]).to(reference.dtypes[0]).tolist()
        return min(low, args["from"]) - abs(low) * _ROUNDING, max(high, args["to"])
    if stem in ("randint", "randint_like"):
        return args.get("low", 0), args["high"] - 1
    if stem in ("randperm", "multinomial"):
        return 0, (args["n"] if stem == "randperm" else args["self"].shape[-1]) - 1
    return (0 if stem == "exponential" else -math.inf), math.inf


def _moment_faults(reference: Reference, got: torch.Tensor, sample: torch.Tensor) -> list[str]:
    centre, width = sample.mean(), float(sample.std())
    got, sample = got - centre, sample - centre
    statistics = {
        "mean": (got, sample),
        "variance": (got**2, sample**2),
        "fourth moment": (got**4, sample**4),
        "correlation of neighbours": (
            got.flatten()[1:] * got.flatten()[:-1],
            sample.flatten()[1:] * sample.flatten()[:-1],
        ),
    }
    for name, parameter in reference.call.args.items():  # a probability or a mean for each element
        if (
            isinstance(parameter, torch.Tensor)
            and parameter.shape == got.shape
            and parameter.is_floating_point()
        ):
            weights = parameter.double().nan_to_num(0, 0, 0)
            weights = (weights - weights.mean()) / weights.std().clamp_min(1e-30)
            statistics[f"correlation with {name}"] = (got * weights, sample * weights)
    faults = []
    for name, (ours, theirs) in statistics.items():
        error = math.sqrt(float(ours.var() + theirs.var()) / ours.numel())
        bias = 4 * _ROUNDING * float(theirs.abs().mean()) + (
            _ROUNDING * abs(float(centre)) if name == "mean" else 0
        )
        if abs(float(ours.mean() - theirs.mean())) > _DEVIATIONS * error + bias:
            faults.append(
                f"the {name} is {float(ours.mean()):.4g}; in torch's sample it is {float(theirs.mean()):.4g}"
            )
    if width > 0 and float(got.std()) == 0 and (sample != sample.flatten().mode().values).sum() > 16:
        faults.append("all values are the same")
    return faults
