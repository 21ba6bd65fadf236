"""Estimates of a variation's work."""

import pytest

from opvary.data.tensor import TensorSpec
from opvary.data.variation import Variation
from opvary.ops.cost import multiply_adds, simulator_seconds


def convolution(channels, outputs, size, window, *, stride=1, padding=1):
    args = {
        "input": TensorSpec((1, channels, size, size), "bfloat16"),
        "weight": TensorSpec((outputs, channels, window, window), "bfloat16"),
        "stride": [stride],
        "padding": [padding],
        "dilation": [1],
        "transposed": False,
        "output_padding": [0],
        "groups": 1,
    }
    return Variation("aten.convolution.default", args)


@pytest.mark.parametrize(
    ("shape", "measured"), [((512, 512, 7, 3), 2.4), ((256, 64, 4, 3), 0.33), ((256, 32, 40, 3), 3.0)]
)
def test_a_convolution_is_estimated_near_its_time_on_the_simulator(shape, measured):
    assert measured / 3 < simulator_seconds(convolution(*shape)) < measured * 3


@pytest.mark.parametrize(
    ("size", "stride", "padding", "positions"), [(8, 1, 1, 64), (3, 1, 0, 1), (7, 2, 1, 16), (8, 2, 0, 9)]
)
def test_a_convolution_multiplies_each_weight_once_for_each_output_position(size, stride, padding, positions):
    variation = convolution(4, 5, size, 3, stride=stride, padding=padding)
    assert multiply_adds(variation) == positions * 4 * 5 * 9
