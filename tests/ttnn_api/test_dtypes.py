"""bfloat4_b, uint16 and uint32 in ATen variations, and block floats where zero would be a false alarm."""

import sys

import pytest
import torch
from harness import call, tensor

import opvary
from opvary.inputs.build import build
from opvary.ops import record_of
from opvary.runner.options import RunOptions
from opvary.runner.runner import Runner
from opvary.targets import model


def test_block_floats_and_unsigned_integers_pass_on_the_model_target():
    coarse, fine = (tensor(32, 64, dtype=dtype) for dtype in ("bfloat4_b", "bfloat8_b"))
    cases = [
        call("clone", self=coarse),
        call("log", self=coarse),
        call("mm", self=coarse, mat2=tensor(64, 32, dtype="bfloat4_b")),
        call("mm", self=tensor(32, 32), mat2=coarse),
        call("_to_copy", self=tensor(32, 64), dtype="bfloat4_b"),
        *(call("div.Tensor", self=operand, other=operand) for operand in (coarse, fine)),
        call("addcdiv", self=fine, tensor1=fine, tensor2=fine),
    ]
    for dtype in ("uint16", "uint32"):
        wrapping = tensor(9, 12, dtype=dtype, values={"uniform": [40000, 65536]})
        cases += [call(op, self=wrapping, other=wrapping) for op in ("add.Tensor", "sub.Tensor", "lt.Tensor")]
    with Runner(RunOptions(target="model", no_retry=True)) as runner:
        results = [runner.run(case).result for case in cases]
    assert [
        (result.id, result.message) for result in results if result.outcome not in ("pass", "imprecise")
    ] == []


@pytest.mark.parametrize("dtype", ["bfloat4_b", "bfloat8_b"])
def test_no_block_rounds_a_divisor_to_zero(dtype):
    x = tensor(64, 64, dtype=dtype)
    divisor = build(call("div.Tensor", self=x, other=x)).args["other"]
    assert divisor.all() and divisor.min() < 0 < divisor.max()
    assert build(call("rsqrt", self=x)).args["self"].min() > 0


def test_a_product_of_block_floats_runs_at_the_lowest_fidelity():
    x = tensor(32, 32, dtype="bfloat4_b")
    assert record_of("aten.mm.default").default_compute(call("mm", self=x, mat2=x).args).fidelity == "LoFi"


def test_judge_takes_bfloat4_b(monkeypatch):
    ttnn = model.build()
    monkeypatch.setitem(sys.modules, "ttnn", ttnn)
    values = torch.randn(32, 64, generator=torch.Generator().manual_seed(0))
    x = ttnn.from_torch(values, dtype=ttnn.bfloat4_b, layout=ttnn.TILE_LAYOUT, device=ttnn.open_device())
    assert opvary.judge("aten.exp.default", ttnn.exp(x), x).outcome == "pass"
    assert opvary.judge("aten.exp.default", ttnn.relu(x), x).outcome == "wrong"
