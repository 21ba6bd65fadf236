"""The diff's margins, against metrics that the verdict really gives."""

import pytest
from stored_runs import run_of

from opvary.data.result import Result
from opvary.data.tensor import TensorSpec
from opvary.data.variation import Variation
from opvary.inputs.build import build
from opvary.reports.diff import diff_runs
from opvary.verdict import judge_outputs, reference_of


def run_with_gain(op, other, gain):
    variation = Variation(
        f"aten.{op}", {"self": TensorSpec((64, 64), "bfloat16"), other: TensorSpec((64, 64), "bfloat16")}
    )
    call = build(variation)
    x, y = (tensor.float() for tensor in call.tensors())
    output = ((x @ y if op == "mm.default" else x * y) * gain).bfloat16()
    verdict = judge_outputs(reference_of(call, [output.to("meta")]), [output])
    assert verdict.outcome == "pass"
    metrics = {name: getattr(verdict.metrics, name) for name in ("pcc", "gain", "rel_l2")}
    return run_of([Result.of(variation, "sim", verdict.outcome, **metrics)])


@pytest.mark.parametrize("gain", [0.995, 1.005])
@pytest.mark.parametrize(("op", "other"), [("mul.Tensor", "other"), ("mm.default", "mat2")])
def test_half_a_percent_worse_still_passes_and_is_drift(op, other, gain):
    sound = run_with_gain(op, other, 1)
    assert not diff_runs(sound, run_with_gain(op, other, 1))
    changes = diff_runs(sound, run_with_gain(op, other, gain)).changes
    assert [kind for kind, found in changes.items() if found] == ["drift"]
