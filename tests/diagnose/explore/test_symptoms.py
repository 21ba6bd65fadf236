"""Which wrong outputs count as faults, and as how many."""

import math

import pytest
import torch
from harness import call, tensor

from opvary.data.result import Result
from opvary.diagnose.explore import symptoms as names
from opvary.diagnose.explore.symptoms import symptoms_of
from opvary.inputs.build import build, build_meta
from opvary.runner.protocol import Reply
from opvary.runner.trial import Trial
from opvary.verdict import judge_outputs, reference_of


def data(*values, dtype="bfloat16"):
    return tensor(len(values), dtype=dtype, values={"data": list(values)})


def diagnosed(variation, got, *, elementwise=True):
    declared = build_meta(variation).outputs()
    reference = reference_of(build(variation), declared)
    outputs = [torch.tensor(got, dtype=declared[0].dtype)]
    verdict = judge_outputs(reference, outputs)
    assert verdict.outcome == "wrong"
    trial = Trial(
        Result.of(variation, "sim", "wrong", verdict.message),
        None,
        reference,
        Reply(outputs=outputs),
        verdict,
    )
    return symptoms_of(trial, elementwise=elementwise, chosen=True)


def test_known_kinds_are_set_apart_from_a_fault_in_the_same_output():
    variation = call("log", self=data("nan", -1, 1e-39, 4, 1e7, 3e7, dtype="float32"))
    found = diagnosed(variation, [math.inf, math.inf, -math.inf, math.log(4), math.inf, 5])
    assert [(symptom.name, symptom.inputs) for symptom in found] == [
        (names.KNOWN_LIMITS["nan_to_inf"], names.CHOSEN),
        (names.KNOWN_LIMITS["flushed"], names.CHOSEN),
        (names.WRONG_VALUES, names.POSITIVE),
    ]
    assert list(found[-1].element.values()) == [1e7]


@pytest.mark.parametrize(
    ("variation", "got"),
    [
        (call("sin", self=data(1e10, dtype="float32")), [0.9]),  # one ulp of the input is many periods
        (call("gelu", self=data("-inf")), [0.0]),  # the limit, where torch computes inf * 0
        (call("exp", self=data(88.5)), [math.inf]),  # at the very edge of overflow
        (call("_to_copy", self=data(3e38, "nan"), dtype="int32"), [7, 7]),  # undefined
        (call("mul.Tensor", self=data(2**30, dtype="int64"), other=8), [0]),  # beyond the device's integers
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_an_element_with_no_one_right_answer_is_no_fault(variation, got):
    assert diagnosed(variation, got) == []


def test_a_step_is_no_excuse():
    (found,) = diagnosed(call("remainder.Tensor", self=data(6), other=data(3)), [3.0])
    assert found.name == names.WRONG_VALUES


def test_an_overflow_that_torch_has_too_is_no_fault():
    variation = call("linalg_vector_norm", self=data(1e30, 1e30, 1e30, dtype="float32"))
    assert diagnosed(variation, math.inf, elementwise=False) == []


def test_a_masked_row_is_not_taken_for_nan_becoming_inf():
    variation = call("_softmax", self=data("-inf", "-inf"), dim=-1, half_to_float=False)
    (found,) = diagnosed(variation, [0.5, 0.5], elementwise=False)
    assert (found.name, found.inputs) == (names.NAN_LOST, names.INFINITE)
    (found,) = diagnosed(variation, [math.inf, math.inf], elementwise=False)
    assert found.name == names.KNOWN_LIMITS["nan_to_inf"]
