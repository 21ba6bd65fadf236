"""Kernels with planted faults get the right outcome, on the `model` target and on real ttnn."""

import psutil
import pytest
from harness import call, convolution, needs, save_kernels, tensor

from opvary.errors import UserError
from opvary.runner.options import RunOptions
from opvary.runner.runner import Runner

# The fault is chosen by the input's first size, so that one worker and one compiled kernel serve them all.
PLANTED = """
import os
import torch
from opvary import Decline
from opvary_kernels.convolution import convolution

def plus(y, where, value):
    addend = torch.zeros(list(y.shape))
    addend[where] = value
    return ttnn.add(y, ttnn.from_torch(addend, ttnn.bfloat16, layout=ttnn.TILE_LAYOUT, device=y.device()))

def back(values, x):
    return ttnn.from_torch(values, ttnn.bfloat16, layout=ttnn.TILE_LAYOUT, device=x.device())

def forever(x):
    while True:
        pass

def decline(x):
    raise Decline("not this one")

def simulator_stop(kind):
    os.write(1, f"[12] ERROR: {kind}: tensix_execute: mode=3\\n".encode())
    os._exit(1)

FAULTS = [
    ttnn.relu,
    lambda x: ttnn.multiply(ttnn.relu(x), 1.03),
    lambda x: ttnn.add(ttnn.relu(x), 0.05),
    lambda x: plus(ttnn.relu(x), (0, slice(32, 64), slice(64, 96)), 0.25),
    lambda x: plus(ttnn.relu(x), (0, 5, 7), float("nan")),
    lambda x: ttnn.transpose(ttnn.relu(x), -2, -1),
    lambda x: ttnn.multiply(x, 0.0),
    lambda x: os.abort(),
    forever,
    lambda x: back(ttnn.to_torch(x).relu(), x),
    lambda x: back(torch.from_numpy(ttnn.to_torch(x).float().numpy().clip(0)), x),
    lambda x: torch.relu(x.cpu().to_torch()),
    lambda x: back(ttnn.to_torch(x).abs(), x),
    lambda x: ttnn.relu(back(ttnn.to_torch(x), x)),
    decline,
    lambda x: 1 / 0,
    lambda x: ttnn.reshape(x, (7, 11)),
    lambda x: simulator_stop("UnsupportedFunctionality"),
    lambda x: simulator_stop("UndefinedBehavior"),
    lambda x: bytearray(2**50),
    lambda x: ttnn.multiply(ttnn.relu(x), 1.005),
]

@kernel("aten.relu.default")
def relu(x):
    return FAULTS[x.shape[0] - 1](x)

@kernel("aten.convolution.default", layout={"input": "row_major", "weight": "host", "bias": "host"})
def louder(*args, compute_config, meta):
    y = convolution(*args, compute_config=compute_config, meta=meta)
    return ttnn.multiply(ttnn.to_layout(y, ttnn.TILE_LAYOUT), 1.03)
"""
EXPECTED = {
    "sound": ("pass", ""),
    "gain": ("wrong", "gain 1.0"),
    "offset": ("wrong", "relative L2"),
    "one tile": ("wrong", "worst element"),
    "one NaN": ("wrong", "at [0, 5, 7]"),
    "transposed": ("wrong", "gain 0."),
    "zeros": ("wrong", "gain 0.0000"),
    "abort": ("crash", "SIGABRT at planted.py"),
    "endless loop": ("hang", "no answer"),
    "torch on the host": ("fallback", "computed on the host: relu"),
    "numpy on the host": ("fallback", "computed on the host"),
    "never sent back": ("fallback", "computed on the host"),
    "wrong on the host": ("wrong", "computed on the host"),
    "a mere trip": ("pass", ""),
    "declines": ("fallback", "not this one"),
    "raises": ("error", "ZeroDivisionError at planted.py"),
    "refused by ttnn": ("rejected", ""),
    "simulator limit": ("sim_limit", "UnsupportedFunctionality"),
    "simulator fault": ("crash", "UndefinedBehavior"),
    "no memory": ("out_of_memory", ""),
    "half a percent": ("pass", ""),
}


@pytest.fixture(scope="module", params=["model", pytest.param("sim", marks=needs("sim"))])
def planted(request, tmp_path_factory):
    folder = save_kernels(tmp_path_factory.mktemp("kernels"), PLANTED)
    with Runner(RunOptions(target=request.param, kernels=(str(folder),), no_retry=True)) as runner:
        yield runner


def relu_with(fault):
    return call("relu", self=tensor(list(EXPECTED).index(fault) + 1, 128, 128))


@pytest.mark.parametrize("fault", EXPECTED)
def test_outcome(planted, fault, monkeypatch):
    if fault == "endless loop":
        monkeypatch.setattr("opvary.runner.runner.default_timeout", lambda *_: 1)
    result = planted.run(relu_with(fault)).result
    outcome, words = EXPECTED[fault]
    assert (result.outcome, words in result.message) == (outcome, True), result.message
    assert "backtrace" not in result.message
    assert result.host_trips == ("host" in fault or fault in ("never sent back", "a mere trip"))


def test_extra_gain_on_a_convolution_that_has_its_own(planted):
    result = planted.run(convolution(256, 3, 16)).result
    assert result.outcome == "wrong"
    assert result.gain / result.predicted_gain == pytest.approx(1.03, abs=0.008)


def test_a_crash_costs_one_case_and_leaves_no_process(planted):
    assert planted.run(relu_with("abort")).result.outcome == "crash"
    assert planted.attempt(relu_with("sound"), context=False).result.outcome == "pass"
    supervisor = psutil.Process(planted.device._supervisor._process.pid)
    assert len(supervisor.children()) == 1


def test_a_case_that_is_too_large_is_not_run(planted):
    huge = call("relu", self=tensor(10**6, 10**6))
    grown = call("expand", self=tensor(1, 1), size=[10**6, 10**6])
    for variation in (huge, grown):
        result = planted.run(variation).result
        assert (result.outcome, "too large" in result.message) == ("not_run", True)


def test_a_call_that_torch_refuses_is_not_the_devices_fault(planted):
    result = planted.run(call("mm", self=tensor(2, 3), mat2=tensor(4, 5))).result
    assert (result.outcome, "torch refuses" in result.message) == ("error", True)


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("def broken(:", "does not load: SyntaxError"),
        ("@kernel('aten.rellu.default')\ndef f(x): ...", "unknown op 'aten.rellu.default'"),
        ("for _ in 'ab': kernel('aten.relu.default')(lambda x: x)", "already has a kernel"),
    ],
)
def test_a_bad_kernel_file_never_leaves_the_bundled_kernel_to_pass(tmp_path, source, words):
    options = RunOptions(target="model", kernels=(str(save_kernels(tmp_path, source)),))
    with Runner(options) as runner, pytest.raises(UserError, match=f"planted.py.*{words}"):
        runner.run(relu_with("sound"))
