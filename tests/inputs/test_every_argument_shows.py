"""The probes, checked on the reference alone: a kernel that got one argument wrong would be caught."""

from collections import defaultdict
from pathlib import Path

import msgspec
import pytest
import torch
import yaml
from harness import ROOT

from opvary.data.result import Result
from opvary.inputs.build import torch_value
from opvary.inputs.mutator import alternatives
from opvary.ops import Call, record_of, stem_of
from opvary.ops.cost import cost
from opvary.ops.probes import UNBOUNDED
from opvary.runner.options import RunOptions
from opvary.runner.preparation import prepare, with_each_probe
from opvary.runner.protocol import KernelInfo
from opvary.runner.trial import PendingTrial
from opvary.verdict import judge_outputs
from opvary.verdict.reference import reference_of

EXCEPTIONS = Path(__file__).with_name("exceptions.yaml")
OPTIONS = RunOptions(target="model")
VARIATIONS, TRIES = 3, 4


def smallest_variations():
    """Return the cheapest variations of each op, from those that have run on the simulator."""
    found = defaultdict(list)
    for line in (ROOT / "tests" / "recorded" / "kernels.jsonl").read_text().splitlines():
        result = msgspec.json.decode(line, type=Result)
        if record_of(result.op).kind not in ("random", "uninitialized"):
            found[result.op].append(result.variation())
    return {op: sorted(cases, key=cost)[:VARIATIONS] for op, cases in found.items()}


def mistakes(variation, call):
    """Yield each mistake's name, its argument, and the values that a faulty kernel might use for it."""
    others = alternatives(variation)
    for name, value in call.args.items():
        parameter = call.schema.parameters[name]
        if isinstance(value, torch.Tensor) and value.numel() and not parameter.keyword_only:
            for neutral in (0, 1):  # dropped from a sum, and from a product
                yield f"{name} as {neutral}", name, [torch.full_like(value, neutral)]
        elif type(value) is float and 0 < abs(value) < UNBOUNDED:
            for factor in (2, 0.5, 0):
                yield f"{name} times {factor}", name, [value * factor]
        elif name in others and parameter.kind != "ScalarType":
            fitting = [
                torch_value(parameter, other)
                for other in others[name][:TRIES]
                if record_of(variation.op).sizes_fit(call.specs | {name: other})
            ]
            yield f"{name} changed", name, fitting


def is_caught(pending, name, value):
    """Return whether the mistaken call is judged wrong, or None if torch refuses it."""
    form, reference = pending.prepared, pending.call.reference
    try:
        call = Call(form.call.schema, form.call.args | {name: value})
        values = reference_of(call, form.job.operands.declared).values
    except (RuntimeError, IndexError, ValueError):
        return None
    outputs = [
        output if output is None else output.to(dtype)
        for output, dtype in zip(values, reference.dtypes, strict=True)
    ]
    return judge_outputs(reference, outputs).outcome == "wrong"


def unseen_mistakes(variations, only=None):
    made, caught = set(), set()
    for variation in variations:
        prepared = prepare(variation, OPTIONS)
        first, *further = (
            PendingTrial.of(form, KernelInfo(False, False, ""), OPTIONS)
            for form in with_each_probe(prepared, only)
        )
        for mistake, name, values in mistakes(variation, prepared.call):
            for value in values:
                if mistake in caught or (at_once := is_caught(first, name, value)) is None:
                    continue
                made.add(mistake)
                # A refusal on a further probe means that its values have met the argument.
                if at_once or any(
                    is_caught(trial, name, value) is not False for trial in further if trial.is_in_range
                ):
                    caught.add(mistake)
    return made - caught


@pytest.fixture(scope="module")
def variations():
    return smallest_variations()


def test_every_mistake_shows_but_for_the_listed_exceptions(variations):
    groups = yaml.safe_load(EXCEPTIONS.read_text())
    assert all(group["reason"] for group in groups)
    listed = {(op, name) for group in groups for op, names in group["ops"].items() for name in names}
    unseen = {
        (stem_of(op), mistake.split()[0])
        for op, cases in variations.items()
        for mistake in unseen_mistakes(cases)
    }
    assert unseen == listed


def test_the_first_probe_alone_would_miss_some(variations):
    assert "max_val times 2" in unseen_mistakes(variations["aten.hardtanh.default"], only="typical")
