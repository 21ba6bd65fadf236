"""The correlations by which random outputs are judged."""

import pytest
import torch
from harness import call, tensor

from opvary.inputs.build import build, build_meta
from opvary.ops.compute import Compute
from opvary.verdict import CallUnderTest, Observation, judge
from opvary.verdict.randomness import random_faults
from opvary.verdict.reference import reference_of


def reference_for(variation):
    return reference_of(build(variation), build_meta(variation).outputs())


def reported(faults, moment):
    (fault,) = [fault for fault in faults if fault.figures.get("moment") == moment]
    return fault.figures["got"]


def correlation(first, second):
    return float(torch.corrcoef(torch.stack([first.double(), second.double()]))[0, 1])


@pytest.mark.parametrize("scale", [0.001, 1, 1000])
def test_the_correlation_of_neighbours_does_not_depend_on_the_scale(scale):
    torch.manual_seed(0)
    reference = reference_for(call("uniform", self=tensor(4096, dtype="float32"), to=float(scale)))
    pairs = torch.rand(2048).repeat_interleave(2) * scale
    found = reported(random_faults(reference, [pairs]), "correlation of neighbours")
    assert found == pytest.approx(correlation(pairs[1:], pairs[:-1]))
    assert random_faults(reference, [torch.rand(4096) * scale]) == []


def test_the_correlation_with_a_parameter_is_normalised():
    torch.manual_seed(0)
    means = tensor(4096, dtype="float32") | {"values": {"normal": [0, 100]}}
    reference = reference_for(call("normal.Tensor_float", mean=means))
    mean = reference.call.args["mean"]
    negated = torch.randn(4096) - mean
    found = reported(random_faults(reference, [negated]), "correlation with mean")
    assert found == pytest.approx(correlation(negated, mean))


def test_a_wrong_mean_is_reported_as_it_is():
    torch.manual_seed(0)
    reference = reference_for(call("uniform", self=tensor(4096, dtype="float32")))
    skewed = torch.rand(4096).sqrt()
    assert reported(random_faults(reference, [skewed]), "mean") == pytest.approx(float(skewed.mean()))


@pytest.mark.parametrize(("training", "outcome"), [(True, "unjudged"), (False, "pass")])
def test_a_random_call_with_no_known_distribution_is_not_compared_with_torchs_draw(training, outcome):
    variation = call("rrelu_with_noise", self=tensor(8, 40), noise=tensor(8, 40), training=training)
    tested = CallUnderTest(build(variation), build_meta(variation).outputs(), Compute()).with_reference()
    assert judge(tested, Observation(outputs=build(variation).outputs())).outcome == outcome
