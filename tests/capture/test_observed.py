"""`--observed` reproduces the distribution of the values that a capture saw."""

import pytest
import torch
from harness import call, tensor

import opvary
from opvary.data.tensor import InvalidVariation, Values
from opvary.data.variation import Variation
from opvary.inputs.build import build

SHARES = torch.tensor([0.02, 0.25, 0.5, 0.75, 0.98])


def replayed(*calls):
    with opvary.capture(dtype="keep") as capture:
        for values in calls:
            torch.neg(values)
    (variation,) = capture.variations
    return build(Variation.from_json(variation.to_json()), observed=True).args["self"]


def normal(seed=0):
    return torch.randn(256, 256, generator=torch.Generator().manual_seed(seed))


def with_outliers(values):
    values[0, :2] = torch.tensor([-252, 3243])
    return values


@pytest.mark.parametrize("real", [normal() * 3 + 1, normal().relu(), normal().exp(), with_outliers(normal())])
def test_the_quantiles_come_back(real):
    again = replayed(real)
    assert again.quantile(SHARES) == pytest.approx(real.quantile(SHARES), rel=0.08, abs=0.08)
    assert real.min() * 1.001 - 1e-4 <= again.min() and again.max() <= real.max() * 1.001


def test_calls_of_other_sizes_are_mixed():
    calls = [normal(1), normal(2) * 100]
    assert replayed(*calls).abs().quantile(0.75).item() == pytest.approx(
        torch.cat(calls).abs().quantile(0.75).item(), rel=0.2
    )


def test_a_float_mask_holds_only_its_two_values():
    again = replayed(torch.where(normal() > 0.67, -1e9, 0.0))
    assert again.unique().tolist() == [-1e9, 0]
    assert (again < 0).float().mean() == pytest.approx(0.25, abs=0.02)


@pytest.mark.parametrize(
    ("low", "high", "median", "upper"),
    [(-252, 3243, 0, 130), (0, 8, 0, 4.1), (0.01, 100, 1, 11), (-8, 0, 0, 0)],
)
def test_extremes_alone_are_rarely_reached(low, high, median, upper):
    spec = tensor(256, 256, dtype="float32", observed={"uniform": [low, high]})
    again = build(call("neg", self=spec), observed=True).args["self"]
    assert again.median() == pytest.approx(median, abs=upper / 50 + 0.05)
    assert again.quantile(0.98) == pytest.approx(upper, rel=0.1)
    assert low * 1.001 - 1e-4 <= again.min() and again.max() <= high


@pytest.mark.parametrize("numbers", [[], [1], [2, 1], [0, "inf"]])
def test_bad_quantiles_are_refused(numbers):
    with pytest.raises(InvalidVariation, match="rising order"):
        Values.from_json({"quantiles": numbers})
