"""Each pattern of error gets its name, and its place on the heat map."""

import pytest
import torch
from harness import call, tensor

from opvary.diagnose.patterns import ElementErrors, pattern_of, patterns_of
from opvary.diagnose.selftest.detectors import judge_replies
from opvary.runner.options import RunOptions
from opvary.runner.preparation import prepare
from opvary.runner.protocol import KernelInfo, Reply

OPTIONS = RunOptions(target="model")
SHAPE = tensor(2, 70, 100)
CASES = {
    "exact": call("clone", self=SHAPE),
    "function": call("tanh", self=SHAPE),
    "float32": call("add.Tensor", self=tensor(2, 70, 100, dtype="float32"), other=0.5),
    "product": call("bmm", self=tensor(2, 70, 64), mat2=tensor(2, 64, 100)),
}


def trial(case, corrupt):
    """Judge the case's right output after `corrupt` has changed it."""
    prepared = prepare(case, OPTIONS)
    right = prepared.call.outputs()[0]
    wrong = corrupt(right.double().clone()).to(right.dtype)
    return judge_replies(prepared, KernelInfo(False, False, ""), OPTIONS, lambda _: Reply(outputs=[wrong]))


def set_at(*place, value=0.0):
    def corrupt(values):
        values[place] = value
        return values

    return corrupt


FAULTS = [
    ("gain 1.03", lambda values: values * 1.03),
    ("gain -1", lambda values: -values),
    ("offset 2", lambda values: values + 2),
    ("edge tiles", set_at(..., slice(96, None))),
    ("edge tiles", set_at(..., slice(64, None), slice(None), value=torch.nan)),
    ("one tile", set_at(1, slice(32, 64), slice(0, 32))),
    ("one channel", set_at(..., 40)),
    ("transposed", lambda values: values.mT.reshape(values.shape)),
    ("shifted", lambda values: values.roll(1, -1)),
    ("shifted", lambda values: values.roll(32, -2)),
    ("rearranged", lambda values: values.flip(-1)),
    ("zero output", torch.zeros_like),
    ("constant output", torch.ones_like),
    ("saturation", lambda values: values.clamp(max=float(values.max()) / 2)),
    ("unexpected inf", lambda values: values.masked_fill(values > values.std(), torch.inf)),
    ("wrong values", lambda values: values + values.std() * values.flip(-1, -2).sign()),
]


@pytest.mark.parametrize("kind", CASES)
@pytest.mark.parametrize(("name", "corrupt"), FAULTS)
def test_the_name(kind, name, corrupt):
    assert str(pattern_of(trial(CASES[kind], corrupt))) == name


def test_a_right_output_has_no_pattern():
    assert pattern_of(trial(CASES["function"], lambda values: values)) is None


def test_nan_turned_to_inf_is_named():
    case = call("neg", self=tensor(32, 32, values={"choice": [1, "nan"]}))
    wrong = trial(case, lambda values: values.nan_to_num(torch.inf))
    assert pattern_of(wrong).name == "NaN turned to inf"
    assert "transposed" not in [pattern.name for pattern in patterns_of(wrong)]


def test_a_stale_scalar():
    case = call("add.Tensor", self=SHAPE, other=1.0, extra={"before": {"other": 3.0}})
    pattern = pattern_of(trial(case, lambda values: values + 2))
    assert (pattern.name, pattern.detail) == (
        "stale output",
        "the output is what the earlier call's other gives",
    )


@pytest.mark.parametrize("kind", CASES)
def test_the_heat_map_marks_only_the_wrong_tile(kind):
    tiles = ElementErrors.of(trial(CASES[kind], set_at(1, slice(32, 64), slice(64, 96)))).error_map().tiles
    assert [[cell > 1 for cell in row] for row in tiles] == [
        [False] * 4,
        [False, False, True, False],
        [False] * 4,
    ]


def test_long_sums_in_the_wrong_order_are_wrong_though_they_are_all_about_equal():
    case = call("sum.dim_IntList", self=tensor(128, 4096, values={"uniform": [0, 1]}), dim=[-1])
    assert trial(case, lambda values: values).result.outcome == "pass"
    assert trial(case, lambda values: values.roll(1)).result.has("flat")


def test_one_slightly_wrong_channel_of_a_long_product_is_wrong():
    case = call("mm", self=tensor(64, 2048), mat2=tensor(2048, 64))
    wrong = trial(case, lambda values: values * (1 - 0.09 * (torch.arange(64) == 40)))
    assert "index 40 of dimension 1" in wrong.result.message
