"""The script's own verdict: torch's answer, and the simplest test that the wrong output fails."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from opvary.ops.call import flat_outputs
from opvary.repro.inputs import evaluated, named_tensors
from opvary.runner.trial import Trial
from opvary.runner.worker.script_source import Unrecordable, plain_source, tensor_source
from opvary.search.errors import Errors
from opvary.verdict import Reference
from opvary.verdict.judge import judge_shapes

MARK = "FAULT: "
_ELEMENTS = """\
wrong = ~torch.isclose(got, expected, rtol={rtol:.3g}, atol={atol:.3g}, equal_nan=True)
if wrong.any():
    at = tuple(wrong.nonzero()[0].tolist())
    count = f"{{int(wrong.sum())}} of {{wrong.numel()}} elements are wrong"
    raise SystemExit(f"FAULT: {{count}}; at {{list(at)}} got {{got[at]:.10g}}, expected {{expected[at]:.10g}}")"""
_FIGURE = """\
{name} = {formula}
if not {test}:
    raise SystemExit(f"FAULT: {words} is {{{name}:.6g}}; {wanted}")"""
_FINITE = "got, expected = got[expected.isfinite()], expected[expected.isfinite()]\n"


@dataclass(frozen=True)
class Check:
    position: int  # of the output that it reads
    source: str
    said: str  # on the output that the kernel gave


def check_for(trial: Trial, min_pcc: float | None = None) -> Check:
    """Each test is tried here first: it must fail on the kernel's output, and pass on torch's."""
    assert trial.prepared is not None
    outputs = trial.reply.outputs
    for position, (got, wanted) in enumerate(zip(outputs, trial.prepared.judged_outputs, strict=False)):
        if got is not None and wanted is not None and judge_shapes([wanted], [got]):
            return _form_check(position, got, wanted)
    reference, position = trial.reference, trial.verdict.position if trial.verdict else 0
    if reference is None or judge_shapes(trial.prepared.judged_outputs, outputs):
        raise Unrecordable("the fault is in the number of outputs that the kernel returns")
    got, exact, dtype = outputs[position], reference.values[position], reference.dtypes[position]
    assert exact is not None and dtype is not None
    if trial.result.has("dtype"):
        return _form_check(position, got, exact.to(dtype))
    expected = exact.to(dtype).double()
    for test in _tests(trial, got.double(), expected, min_pcc):
        if (said := _said(test, got.double(), expected)) and not _said(test, expected, expected):
            answer = _answer(trial, reference, position, expected)
            return Check(position, f"expected = {answer}\ngot = got.double()\n{test}", said)
    raise Unrecordable("no test of one output shows the fault")


def _form_check(position: int, got: torch.Tensor, wanted: torch.Tensor) -> Check:
    name, value = ("shape", list(wanted.shape)) if got.shape != wanted.shape else ("dtype", wanted.dtype)
    formula = "list(got.shape)" if name == "shape" else "got.dtype"
    test = (
        f'if {formula} != {value}:\n    raise SystemExit(f"FAULT: the {name} is {{{formula}}}, not {value}")'
    )
    return Check(position, test, _said(test, got, wanted))


def _said(test: str, got: torch.Tensor, expected: torch.Tensor) -> str:
    try:
        exec(test, {"torch": torch, "got": got, "expected": expected})  # written in this module
    except SystemExit as fault:
        return str(fault)
    return ""


def _tests(trial: Trial, got: torch.Tensor, expected: torch.Tensor, min_pcc: float | None) -> Iterator[str]:
    finite = "" if expected.isfinite().all() else _FINITE

    def limit(name: str, words: str, formula: str, most: float) -> str:
        test, wanted = f"abs({name}) <= {most:.3g}", f"{most:.3g} is allowed"
        return finite + _FIGURE.format(name=name, words=words, formula=formula, test=test, wanted=wanted)

    assert trial.reference is not None and trial.verdict is not None
    if trial.reference.kind == "random":
        chance = 8 * float(expected.std(correction=0)) / expected.numel() ** 0.5
        for name in ("mean", "std"):
            yield limit("error", f"the error of the {name}", f"got.{name}() - expected.{name}()", chance)
        return
    errors, budget = Errors.of(trial), trial.verdict.budget
    if errors is None or (budget is None and not errors.rounding):
        yield _ELEMENTS.format(rtol=0, atol=0)
        return
    rtol = budget.worst if budget else 2**-3
    atol = float((errors.allowed - rtol * errors.expected.nan_to_num(0, 0, 0).abs()).max())
    yield _ELEMENTS.format(rtol=rtol, atol=max(atol, 0))
    if min_pcc is not None:
        formula = "torch.corrcoef(torch.stack([got.flatten(), expected.flatten()]))[0, 1]"
        test, wanted = f"pcc >= {min_pcc}", f"{min_pcc} is wanted"
        yield finite + _FIGURE.format(name="pcc", words="the PCC", formula=formula, test=test, wanted=wanted)
    gain = "(got * expected).sum() / (expected * expected).sum() - 1"
    spread = "(got - expected).norm() / expected.norm()"
    yield limit("error", "the error of the gain", gain, errors.gain)
    yield limit("error", "the relative L2 error", spread, errors.rounding)
    if index := trial.verdict.worst.get("index"):
        allowed = float(errors.allowed.reshape(got.shape)[tuple(index)])
        place = plain_source(index, repr)
        yield limit("error", f"the error at {place}", f"got{place} - expected{place}", allowed)[len(finite) :]
    # What is left is small overall, but not shaped like rounding: one bad tile, or a lost bias.
    yield limit("error", "the relative L2 error", spread, (trial.result.rel_l2 or 0) / 2)


def _answer(trial: Trial, reference: Reference, position: int, expected: torch.Tensor) -> str:
    """A call of torch where that gives the reference. A custom op's answer is written out."""
    assert trial.prepared is not None
    exact, call = reference.values[position], reference.call
    is_wide = exact is not None and exact.dtype == torch.float64
    variables = {name: it for name, _, _, it in named_tensors(trial.prepared.job.operands)}
    names = {id(tensor): name for name, tensor in variables.items()}

    def source(name: str, value: Any) -> str:
        def tensor(it: torch.Tensor) -> str:
            copy = ".clone()" if call.schema.parameters[name].mutated else ""
            return names[id(it)] + (".double()" if is_wide and it.is_floating_point() else copy)

        if is_wide and isinstance(value, torch.dtype) and value.is_floating_point:
            value = torch.float64
        return plain_source(value, tensor)

    given = trial.prepared.variation.args
    arguments, is_keyword = [], False
    for name, value in call.args.items():
        parameter = call.schema.parameters[name]
        if name not in given and parameter.has_default:
            is_keyword = True
        else:
            text = source(name, value)
            arguments.append(f"{name}={text}" if is_keyword or parameter.keyword_only else text)
    called = f"torch.ops.{call.schema.op}({', '.join(arguments)})"
    rounding = f".to({reference.dtypes[position]}).double()" if is_wide else ".double()"
    if call.schema.op.startswith(("aten.", "prims.")):
        returned = evaluated(called, **variables)
        if isinstance(returned, torch.Tensor | list | tuple) and position < len(flat_outputs(returned)):
            answer = (called if isinstance(returned, torch.Tensor) else f"{called}[{position}]") + rounding
            again = evaluated(answer, **variables)
            if reference.kind == "random" or torch.allclose(again, expected, equal_nan=True):
                return answer
    return f"{tensor_source(expected.to(reference.dtypes[position]))}.double()"
