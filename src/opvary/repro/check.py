"""The script's own verdict: torch's answer, and the simplest test that the wrong output fails."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from opvary.repro.answer import answer_source
from opvary.repro.calls import Reading
from opvary.repro.inputs import Spelling
from opvary.runner.trial import Trial
from opvary.runner.worker.script_source import Unrecordable, plain_source
from opvary.search.errors import Errors
from opvary.verdict.delivery import specified
from opvary.verdict.judge import judge_shapes

MARK = "FAULT: "
_ELEMENTS = """\
wrong = ~torch.isclose(got, expected, rtol={rtol:.3g}, atol={atol:.3g}, equal_nan=True)
if wrong.any():
    at = tuple(wrong.nonzero()[0].tolist())
    count = f"{{int(wrong.sum())}} of {{wrong.numel()}} elements {fault}"
    raise SystemExit(f"FAULT: {{count}}; at {{list(at)}} got {{got[at]:.10g}}, expected {{expected[at]:.10g}}")"""
_FIGURE = """\
{name} = {formula}
if not {test}:
    raise SystemExit(f"FAULT: {words} is {{{name}:.6g}}; {wanted}")"""
_FINITE = "got, expected = got[expected.isfinite()], expected[expected.isfinite()]\n"


@dataclass(frozen=True)
class Check:
    reading: Reading
    source: str
    said: str  # on the output that the kernel gave


def check_for(trial: Trial, spelled: Spelling, min_pcc: float | None = None) -> Check:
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
    answer = answer_source(trial, position, expected) or f"{spelled('expected', exact.to(dtype))}.double()"
    lines = [f"expected = {answer}", "got = got.double()"]
    is_defined = specified(reference, position, torch.ones_like(expected), expected)[0].bool()
    got = got.double()
    if not is_defined.all():
        got = got.where(is_defined, expected)
        lines += [
            f"is_defined = {spelled('is_defined', is_defined)}",
            "got = got.where(is_defined, expected)",
        ]
    for test in _tests(trial, got, expected, min_pcc):
        if (said := said_by_test(test, got, expected)) and not said_by_test(test, expected, expected):
            return Check(_reading(position), "\n".join([*lines, test]), said)
    raise Unrecordable("no test of one output shows the fault")


def _form_check(position: int, got: torch.Tensor, wanted: torch.Tensor) -> Check:
    name, value = ("shape", list(wanted.shape)) if got.shape != wanted.shape else ("dtype", wanted.dtype)
    formula = "list(got.shape)" if name == "shape" else "got.dtype"
    test = (
        f'if {formula} != {value}:\n    raise SystemExit(f"FAULT: the {name} is {{{formula}}}, not {value}")'
    )
    return Check(_reading(position), test, said_by_test(test, got, wanted))


def _reading(position: int) -> Reading:
    return Reading(labels=(f"output {position}",))


def elements_test(rtol: float, atol: float, fault: str = "are wrong") -> str:
    return _ELEMENTS.format(rtol=rtol, atol=atol, fault=fault)


def said_by_test(test: str, got: torch.Tensor, expected: torch.Tensor) -> str:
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
    if errors is None or (budget is None and not errors.allowed.any()):
        yield elements_test(0, 0)
        return
    rtol = budget.worst if budget else 2**-3
    atol = float((errors.allowed - rtol * errors.expected.nan_to_num(0, 0, 0).abs()).max())
    yield elements_test(rtol, max(atol, 0))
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
    yield limit("error", "the relative L2 error", spread, (trial.result.deciding.rel_l2 or 0) / 2)
