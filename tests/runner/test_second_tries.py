"""The retry of a failure, and the warm second call on a card."""

import sys
from dataclasses import replace

import pytest
from harness import call, save_kernels, tensor

from opvary.runner.options import RunOptions
from opvary.runner.runner import RetryPolicy, Runner

# By its width a case is sound, poisons the worker, fails steadily, or fails in another way each time.
UNSTEADY_KERNELS = """
import random
poisoned, calls = [], []

@kernel("aten.relu.default")
def relu(x):
    width = x.shape[1]
    if width == 9:
        poisoned.append(1)
    factor = {10: 2, 11: random.uniform(2, 99), 12: 2 if poisoned else 1}.get(width, 1)
    return ttnn.multiply(ttnn.relu(x), factor)

@kernel("aten.neg.default")
def stale(x):
    calls.append(x.shape[1])
    is_warm = calls.count(x.shape[1]) == 2
    if is_warm and x.shape[1] == 4:
        raise RuntimeError("Out of Memory: not enough space")
    return ttnn.multiply(ttnn.neg(x), [1, 0, 1.004, 1][x.shape[1] - 1] if is_warm else 1)
"""
POISONING, STEADY, FLAKY, POISONED = 9, 10, 11, 12


@pytest.fixture(scope="module")
def runner(tmp_path_factory):
    folder = save_kernels(tmp_path_factory.mktemp("kernels"), UNSTEADY_KERNELS)
    with Runner(RunOptions(target="model", kernels=(str(folder),), quick=True)) as runner:
        yield runner


def retries(runner, widths):
    return [
        runner.run(call("relu", self=tensor(rows, width))).result.retry
        for rows, width in enumerate(widths, 8)
    ]


def test_on_the_model_target_each_of_a_few_failures_gets_a_fresh_worker(runner):
    widths = [STEADY] * 5 + [POISONING, POISONED, STEADY, FLAKY]
    assert retries(runner, widths) == ["steady"] * 5 + [None, "order", "steady", "flaky"]


def test_on_the_model_target_many_like_failures_share_workers_until_one_is_unsteady(runner, monkeypatch):
    monkeypatch.setattr(runner, "_retries", RetryPolicy(is_fresh_cheap=True))
    found = retries(runner, [STEADY] * 62)
    assert found == ["steady"] * 32 + [None] * 15 + ["steady"] + [None] * 14
    found = retries(runner, [POISONING, POISONED, POISONED, POISONED, STEADY])
    assert found == [None, None, "order", None, "steady"]


def test_where_workers_are_expensive_like_failures_share_them_until_one_is_unsteady(runner, monkeypatch):
    monkeypatch.setattr(runner, "_retries", RetryPolicy(is_fresh_cheap=False))
    assert retries(runner, [STEADY] * 5) == ["steady", None, None, "steady", None]
    assert retries(runner, [FLAKY, POISONING, POISONED, STEADY]) == ["flaky", None, "order", "steady"]


@pytest.mark.parametrize(
    ("width", "outcome", "kinds"),
    [(1, "pass", []), (2, "wrong", ["warm_call"]), (3, "pass", ["warm_bits"]), (4, "pass", [])],
)
def test_the_warm_call_on_a_card_is_judged_too(runner, monkeypatch, width, outcome, kinds):
    monkeypatch.setitem(sys.modules, "ttnn", None)  # so that the `model` target is removed afterwards
    with Runner(replace(runner.options, in_process=True, no_retry=True)) as here:
        here.device.open()
        session = here.device._worker.session
        monkeypatch.setattr(session, "setup", replace(session.setup, target="card"))
        result = here.run(call("neg", self=tensor(64, width))).result
    assert (result.outcome, [reason.kind for reason in result.reasons[:1]]) == (outcome, kinds)
