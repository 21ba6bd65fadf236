"""The `model` target is checked against real ttnn's signatures, and against runs recorded on `sim`."""

import inspect
import json
import re
import subprocess
import sys
from pathlib import Path

import msgspec
import pytest
import yaml
from harness import needs

from opvary.data.result import RIGHT, Result
from opvary.runner.options import RunOptions
from opvary.runner.runner import Runner
from opvary.targets import model
from opvary.targets.model.api import PROVIDED, WITHOUT_MEMORY_CONFIG

RECORDED = Path(__file__).parents[1] / "recorded"
FOLDERS = {"blackhole": RECORDED, "wormhole": RECORDED / "wormhole"}
DESCRIBE = """
import functools, inspect, json, sys, ttnn

def describe(path):
    try:
        found = functools.reduce(getattr, path.split("."), ttnn)
    except AttributeError:
        return None
    function = getattr(found, "function", found)
    signatures = [str(overload) for overload in getattr(function, "__nb_signature__", ())]
    if inspect.isfunction(function):
        signatures.append(str(inspect.signature(function)))
    if inspect.isclass(function):
        signatures.append(str(function.__init__.__doc__))
    return " ".join(signatures) or f"{function.__doc__} {type(function).__call__.__doc__}"

with open(sys.argv[1], "w") as file:
    json.dump({path: describe(path) for path in sys.argv[2:]}, file)
"""


@needs("dry")
def test_every_name_and_keyword_of_the_model_is_ttnns(tmp_path):
    model.build()
    subprocess.run(
        [sys.executable, "-c", DESCRIBE, "real.json", *PROVIDED],
        cwd=tmp_path,
        check=True,
        capture_output=True,
    )
    real = json.loads((tmp_path / "real.json").read_text())
    assert [path for path, signature in real.items() if signature is None] == []
    invented = [
        f"{path}({name})"
        for path, function in PROVIDED.items()
        if inspect.isfunction(function)
        for name, parameter in inspect.signature(function).parameters.items()
        if parameter.kind == parameter.KEYWORD_ONLY and not re.search(rf"\b{name}\b", real[path])
    ]
    assert invented == []
    on_device = [
        path for path, value in PROVIDED.items() if inspect.isfunction(value) and closure(value)["on_device"]
    ]
    assert {path for path in on_device if "memory_config" not in real[path]} <= set(WITHOUT_MEMORY_CONFIG)
    into = {path: closure(PROVIDED[path])["into"] for path in on_device}
    assert [path for path, name in into.items() if name and not re.search(rf"\b{name}\b", real[path])] == []


def closure(function):
    return inspect.getclosurevars(function).nonlocals


@pytest.fixture(scope="module", params=FOLDERS)
def chip(request):
    return request.param


@pytest.fixture(scope="module")
def pairs(chip):
    """Each recorded result, paired with the `model` target's result for the same variation."""
    lines = [line for file in sorted(FOLDERS[chip].glob("*.jsonl")) for line in file.read_text().splitlines()]
    recorded = {result.id: result for result in (msgspec.json.decode(line, type=Result) for line in lines)}
    with Runner(RunOptions(target="model", arch=chip, no_retry=True)) as runner:
        return [(result, runner.run(result.variation()).result) for result in recorded.values()]


def test_the_model_gives_the_simulators_outcome_but_for_the_listed_exceptions(pairs, chip):
    groups = yaml.safe_load((FOLDERS[chip] / "exceptions.yaml").read_text())
    assert all(group["reason"] for group in groups)
    listed = {name: (group["sim"], group["model"]) for group in groups for name in group["ids"]}
    differing = {
        real.id: (real.outcome, ours.outcome) for real, ours in pairs if real.outcome != ours.outcome
    }
    assert differing == listed


def test_the_models_gain_is_the_simulators(pairs):
    comparable = [(real, ours) for real, ours in pairs if real.outcome in RIGHT and real.predicted_gain]
    assert len(comparable) >= 20
    assert [real.id for real, ours in comparable if abs(real.gain - ours.gain) > 0.015] == []


def test_the_recordings_are_of_todays_inputs_and_none_gives_an_error(pairs):
    assert [real.id for real, ours in pairs if ours.outcome == "error"] == []
    both = [(real, ours) for real, ours in pairs if real.input_digest and ours.input_digest]
    assert [real.id for real, ours in both if real.input_digest != ours.input_digest] == []
