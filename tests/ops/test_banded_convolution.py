"""The reference of a large convolution is torch's, though it is made in bands."""

import random

import pytest
import torch
from harness import call, convolution, tensor

from opvary.inputs.build import build
from opvary.ops.aten import convolution as banded
from opvary.verdict.reference import wide_outputs, widened


@pytest.mark.parametrize("seed", range(40))
def test_bands_join_up_to_the_whole(monkeypatch, seed):
    draw = random.Random(seed).randint
    monkeypatch.setattr(banded, "_BAND_ELEMENTS", 1)
    monkeypatch.setattr(banded, "_MIN_POSITIONS", draw(1, 12))
    groups = draw(1, 3)

    def sizes(low, high):
        return [draw(low, high) for _ in range(draw(1, 2))]  # one stands for both

    variation = call(
        "convolution",
        input=tensor(draw(1, 2), groups * 2, draw(50, 60), draw(9, 14)),
        weight=tensor(groups * 3, 2, draw(1, 4), draw(1, 4)),
        bias=tensor(groups * 3) if draw(0, 1) else None,
        stride=sizes(1, 3),
        padding=sizes(0, 5),
        dilation=sizes(1, 2),
        transposed=False,
        output_padding=[0, 0],
        groups=groups,
    )
    wide = widened(build(variation), torch.float64)
    torch.testing.assert_close(banded.banded_convolution(wide.args), wide.run(), rtol=0, atol=1e-12)


@pytest.mark.parametrize("change", [{"padding": [-1, 1]}, {"stride": [0, 1]}, {"stride": [1, 1, 1]}])
def test_a_call_that_torch_refuses_stays_refused(change):
    with pytest.raises(RuntimeError, match=r"padding|stride"):
        wide_outputs(build(convolution(64, 100, 8, **change)))
