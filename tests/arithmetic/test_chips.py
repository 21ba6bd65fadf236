"""What depends on the chip: defaults, the highest settings, the grid and the fixes."""

import itertools

import pytest
from harness import call, save_kernels, tensor

from opvary.arithmetic.matmul import tiles_per_block
from opvary.data.variation import FIDELITIES, Settings
from opvary.ops.compute import Compute
from opvary.ops.table import default_compute
from opvary.runner.options import RunOptions
from opvary.runner.runner import Runner
from opvary.verdict.fixes import candidates

CORRUPTING_KERNEL = """
@kernel("aten.bmm.default")
def bmm(a, b, *, compute_config):
    y = ttnn.matmul(a, b, compute_kernel_config=compute_config)
    if compute_config.fidelity == "HiFi4":
        y.values[0, 3, 5] += 8
    return y
"""


@pytest.mark.parametrize("op", ["mm", "convolution", "_softmax", "sum", "native_batch_norm"])
def test_float32_defaults_to_hifi3_only_on_wormhole(op):
    assert default_compute(op, "float32", "wormhole").fidelity == "HiFi3"
    assert default_compute(op, "float32", "blackhole").fidelity == "HiFi4"


def test_float32_accumulation_lowers_only_a_fidelity_that_was_not_asked_for():
    default = default_compute("convolution", "bfloat16", "wormhole")
    assert default.fidelity == "HiFi4"
    assert default.with_settings(Settings(fp32_accumulate=True)).fidelity == "HiFi3"
    assert default.with_settings(Settings("HiFi4", True)).corrupts
    assert (default.highest.fidelity, default.on_chip("blackhole").highest.fidelity) == ("HiFi3", "HiFi4")


def test_no_fix_is_the_corrupting_pair_even_when_typed_into_ttnn():
    for fidelity, fp32, approximate in itertools.product(FIDELITIES, (False, True), (False, True)):
        compute = Compute(fidelity, fp32, approximate, chip="wormhole")
        fixes = candidates(compute, has_product=True)
        assert fixes
        for fix in fixes:
            assert (fix.fidelity or fidelity, fix.fp32_accumulate or fp32) != ("HiFi4", True)


def test_blocks_of_a_product_follow_the_grid():
    assert [tiles_per_block(1024, 1024, 1024, chip) for chip in ("wormhole", "blackhole")] == [4, 1]
    assert [tiles_per_block(512, 2816, 512, chip) for chip in ("wormhole", "blackhole")] == [11, 8]


def test_a_run_on_wormhole_is_judged_for_that_chip(tmp_path):
    save_kernels(tmp_path, CORRUPTING_KERNEL)
    options = RunOptions(target="model", arch="wormhole", kernels=(str(tmp_path),), quick=True, no_retry=True)
    pair = {"settings": {"fidelity": "HiFi4", "fp32_accumulate": True}}
    with Runner(options) as runner:
        total = runner.run(call("sum", self=tensor(32, 32)))
        spoilt = runner.run(call("bmm", self=tensor(1, 32, 64), mat2=tensor(1, 64, 32), extra=pair)).result
    assert (total.compute.chip, total.compute.fidelity, total.result.outcome) == ("wormhole", "HiFi3", "pass")
    assert spoilt.outcome == "wrong"
    assert spoilt.has("corrupting_settings")
