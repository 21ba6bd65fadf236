"""Each pattern of error gets its name, and its place on the heat map."""

import pytest
import torch
from harness import call, tensor

from opvary.diagnose.patterns import ElementErrors, pattern_of, patterns_of
from opvary.diagnose.selftest.detectors import judged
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


def trial(case, spoil):
    prepared = prepare(case, OPTIONS)
    right = prepared.call.outputs()[0]
    wrong = spoil(right.double().clone()).to(right.dtype)
    return judged(prepared, KernelInfo(False, False, ""), OPTIONS, lambda _: Reply(outputs=[wrong]))


def at(*place, value=0.0):
    def spoil(values):
        values[place] = value
        return values

    return spoil


FAULTS = [
    ("gain 1.03", lambda it: it * 1.03),
    ("gain -1", lambda it: -it),
    ("offset 2", lambda it: it + 2),
    ("edge tiles", at(..., slice(96, None))),
    ("edge tiles", at(..., slice(64, None), slice(None), value=torch.nan)),
    ("one tile", at(1, slice(32, 64), slice(0, 32))),
    ("one channel", at(..., 40)),
    ("transposed", lambda it: it.mT.reshape(it.shape)),
    ("shifted", lambda it: it.roll(1, -1)),
    ("shifted", lambda it: it.roll(32, -2)),
    ("rearranged", lambda it: it.flip(-1)),
    ("zero output", torch.zeros_like),
    ("constant output", torch.ones_like),
    ("saturation", lambda it: it.clamp(max=float(it.max()) / 2)),
    ("unexpected inf", lambda it: it.masked_fill(it > it.std(), torch.inf)),
    ("wrong values", lambda it: it + it.std() * it.flip(-1, -2).sign()),
]


@pytest.mark.parametrize("kind", CASES)
@pytest.mark.parametrize(("name", "spoil"), FAULTS)
def test_the_name(kind, name, spoil):
    assert str(pattern_of(trial(CASES[kind], spoil))) == name


def test_a_right_output_has_no_pattern():
    assert pattern_of(trial(CASES["function"], lambda it: it)) is None


def test_nan_turned_to_inf_is_named():
    case = call("neg", self=tensor(32, 32, values={"choice": [1, "nan"]}))
    wrong = trial(case, lambda it: it.nan_to_num(torch.inf))
    assert pattern_of(wrong).name == "NaN turned to inf"
    assert "transposed" not in [it.name for it in patterns_of(wrong)]


def test_a_stale_scalar():
    case = call("add.Tensor", self=SHAPE, other=1.0, extra={"before": {"other": 3.0}})
    pattern = pattern_of(trial(case, lambda it: it + 2))
    assert (pattern.name, pattern.detail) == (
        "stale output",
        "the output is what the earlier call's other gives",
    )


@pytest.mark.parametrize("kind", CASES)
def test_the_heat_map_marks_only_the_wrong_tile(kind):
    tiles = ElementErrors.of(trial(CASES[kind], at(1, slice(32, 64), slice(64, 96)))).heat().tiles
    assert [[cell > 1 for cell in row] for row in tiles] == [
        [False] * 4,
        [False, False, True, False],
        [False] * 4,
    ]


def test_long_sums_in_the_wrong_order_are_wrong_though_they_are_all_about_equal():
    case = call("sum.dim_IntList", self=tensor(128, 4096, values={"uniform": [0, 1]}), dim=[-1])
    assert trial(case, lambda it: it).result.outcome == "pass"
    assert trial(case, lambda values: values.roll(1)).result.has("flat")


def test_one_slightly_wrong_channel_of_a_long_product_is_wrong():
    case = call("mm", self=tensor(64, 2048), mat2=tensor(2048, 64))
    wrong = trial(case, lambda it: it * (1 - 0.09 * (torch.arange(64) == 40)))
    assert "index 40 of dimension 1" in wrong.result.message
