"""The right answer, as source: a call of torch where one gives it, and else its values."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch

from opvary.ops.call import flat_outputs
from opvary.repro.inputs import evaluated, named_tensors
from opvary.runner.trial import Trial
from opvary.runner.worker.script_source import Unrecordable, plain_source, tensor_source

_NAMESPACES = ("torch", "torch.nn.functional", "torch.special")


def answer_source(trial: Trial, position: int, expected: torch.Tensor) -> str | None:
    """Each call is tried here first. `expected` is rounded to the output's dtype, and then float64."""
    assert trial.prepared is not None and trial.reference is not None
    reference, exact = trial.reference, trial.reference.values[position]
    is_wide = exact is not None and exact.dtype == torch.float64
    variables = {name: it for name, _, _, it in named_tensors(trial.prepared.job.operands)}
    names = {id(tensor): name for name, tensor in reversed(variables.items())}
    call, variation = trial.prepared.call, trial.prepared.variation

    def tensor(it: Any, *, is_written: bool) -> str:
        if id(it) not in names:
            raise Unrecordable("torch has no such object")
        return names[id(it)] + (
            ".double()" if is_wide and it.is_floating_point() else ".clone()" * is_written
        )

    sources = {}
    for name, value in call.args.items():
        if is_wide and isinstance(value, torch.dtype) and value.is_floating_point:
            value = torch.float64
        with suppress(Unrecordable):
            is_written = call.schema.parameters[name].mutated
            sources[name] = plain_source(value, lambda it: tensor(it, is_written=is_written))  # noqa: B023
    rounding = f".to({reference.dtypes[position]}).double()" if is_wide else ".double()"
    for called in (_namesakes if variation.is_native else _own_call)(trial, sources):
        with suppress(Exception):  # a namesake may take other arguments, or be missing
            returned = evaluated(called, **variables)
            answer = (called if isinstance(returned, torch.Tensor) else f"{called}[{position}]") + rounding
            again = evaluated(answer, **variables)
            is_same = again.shape == expected.shape and torch.allclose(again, expected, equal_nan=True)
            if position < len(flat_outputs(returned)) and (is_same or reference.kind == "random"):
                return answer
    return _patched(variables, expected.to(reference.dtypes[position]))


def _patched(variables: dict[str, torch.Tensor], expected: torch.Tensor) -> str | None:
    """An input with a few other values, as a cache has after an update."""
    for name, tensor in variables.items():
        if (tensor.shape, tensor.dtype) == (expected.shape, expected.dtype):
            places = (tensor != expected).flatten().nonzero().flatten()
            if 8 * len(places) < expected.numel():
                values = tensor_source(expected.flatten()[places])
                return f"{name}.put({tensor_source(places)}, {values}).double()"
    return None


def _own_call(trial: Trial, sources: dict[str, str]) -> Iterator[str]:
    assert trial.prepared is not None
    schema, given = trial.prepared.call.schema, trial.prepared.variation.args
    arguments, is_keyword = [], False
    for name, text in sources.items():
        parameter = schema.parameters[name]
        if name not in given and parameter.has_default:
            is_keyword = True
        else:
            arguments.append(f"{name}={text}" if is_keyword or parameter.keyword_only else text)
    if schema.op.startswith(("aten.", "prims.")):
        yield f"torch.ops.{schema.op}({', '.join(arguments)})"


def _namesakes(trial: Trial, sources: dict[str, str]) -> Iterator[str]:
    """For a ttnn call: its first input as it is, and torch's functions of the same name."""
    assert trial.prepared is not None
    call, variation = trial.prepared.call, trial.prepared.variation
    given = [name for name in sources if name in variation.args]
    required = [name for name in given if not call.schema.parameters[name].has_default]
    others = [name for name in given if name not in (*required, *call.written, *call.record.ignores)]
    others = [name for name in others if name != "dtype"]
    yield from (sources[name] for name in required[:1])
    for more in ([f"{it}={sources[it]}" for it in others], [sources[it] for it in others], []):
        arguments = ", ".join([*(sources[name] for name in required), *more])
        yield from (f"{space}.{variation.name.rstrip('_')}({arguments})" for space in _NAMESPACES)
