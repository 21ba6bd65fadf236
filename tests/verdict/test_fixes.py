"""A fix is the cheapest setting that really passes."""

from dataclasses import replace

import pytest
from harness import call, convolution, save_kernels, tensor

from opvary.data.variation import Settings
from opvary.runner.options import RunOptions
from opvary.runner.runner import Runner

PRODUCT = call("mm", self=tensor(32, 64), mat2=tensor(64, 32))
DEEP = convolution(256, 5, 32)
KERNELS = """
    import torch
    from opvary_kernels import convolution, product
    from opvary_kernels._movement import constant, tiles

    @kernel("aten.bmm.default")
    def own_lofi(a, b, *, meta):
        config = ttnn.WormholeComputeKernelConfig(math_fidelity=ttnn.MathFidelity.LoFi, packer_l1_acc=True)
        return product.matmul(a, b, meta=meta, compute_config=config)

    @kernel("aten.convolution.default", layout={"input": "row_major", "weight": "host", "bias": "host"})
    def last_element_lost(x, weight, bias, *_, meta, compute_config):
        y = convolution.convolution(x, weight, bias, meta=meta, compute_config=compute_config)
        kept = torch.ones(meta.shape)
        kept.view(-1)[-1] = 0
        return ttnn.multiply(tiles(y), constant(kept, y.dtype, y, ttnn.TILE_LAYOUT))
"""


@pytest.fixture(scope="module")
def runner():
    with Runner(RunOptions(target="model", no_retry=True)) as runner:
        yield runner


def under(variation, **settings):
    return replace(variation, settings=Settings(**settings).over(variation.settings))


def named_settings(result):
    return next(reason.figures["settings"] for reason in result.reasons if reason.kind == "passes_with")


def test_the_next_fidelity_is_named_where_it_is_enough(runner):
    result = runner.run(under(PRODUCT, fidelity="LoFi")).result
    assert (result.outcome, named_settings(result)) == ("imprecise", {"fidelity": "HiFi2"})
    assert "in the variation" in result.mend  # no option would override its own settings


def test_the_fix_passes_when_it_is_applied(runner):
    result = runner.run(DEEP).result
    assert result.outcome == "imprecise"
    assert "fidelity" not in named_settings(result)
    assert runner.run(under(DEEP, **named_settings(result))).result.outcome == "pass"


def test_an_expensive_case_says_that_its_fix_is_predicted(runner):
    result = runner.run(convolution(256, 16, 128)).result
    assert result.has("mend_predicted")


def test_a_kernel_is_judged_by_its_own_config_and_a_lost_element_has_no_fix(runner, tmp_path):
    runner.use_kernels((str(save_kernels(tmp_path / "kernels", KERNELS)),))
    lofi = runner.run(call("bmm", self=tensor(1, 32, 64), mat2=tensor(1, 64, 32))).result
    lost = runner.run(DEEP).result
    runner.use_kernels(())
    assert (lofi.outcome, lofi.has("mend_of_kernel")) == ("imprecise", True)
    assert (lost.outcome, lost.mend) == ("wrong", None)
