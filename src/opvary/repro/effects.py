"""The script's test for a fault that lies beside the output's values: in an argument, a buffer or a dtype."""

from __future__ import annotations

import re

import torch

from opvary.native.rebuild import source
from opvary.repro.calls import Reading
from opvary.repro.check import Check, elements_test, said_by_test
from opvary.result import Reason
from opvary.result.reason import EFFECTS
from opvary.runner.trial import Trial
from opvary.runner.worker.script_source import tensor_source
from opvary.verdict.effects import labelled

_PLACEMENTS = {
    "dtype": ("dtype", "DataType"),
    "layout": ("layout", "Layout"),
    "memory": ("memory_config()", "MemoryConfig"),
}


def effect_check(trial: Trial) -> Check | None:
    """For the first of the result's side effects, if it has one."""
    reason = next((it for it in trial.result.reasons if it.kind in EFFECTS), None)
    if reason is None:
        return None
    figures = reason.figures
    if reason.kind == "argument_freed":
        return _stated(reason, "not {}.is_allocated()", figures["name"])
    if reason.kind == "aliased":
        same = "{}.buffer_address() == {}.buffer_address()"
        return _stated(reason, same, _output(figures["label"]), figures["other"])
    if reason.kind == "narrow_dtype":
        return _stated(reason, f"{{}}.dtype == ttnn.{figures['got']}", _output(figures["label"]))
    if reason.kind == "placement":
        attribute, kind = _PLACEMENTS[figures["what"]]
        had = getattr(trial.reply.placements[0], figures["what"]) or "dram"
        return _stated(reason, f"{{}}.{attribute} == {source(had, kind)}", "output 0")
    return _of_argument(trial, reason)


def _output(label: str) -> str:
    return "output 0" if label == "the output" else label


def _stated(reason: Reason, condition: str, *labels: str) -> Check:
    said = f"FAULT: {reason}"
    test = f"if is_faulty:\n    raise SystemExit({said!r})"
    return Check(Reading("is_faulty", condition, labels), test, said)


def _of_argument(trial: Trial, reason: Reason) -> Check:
    assert trial.prepared is not None and trial.reply.effects is not None
    call, label = trial.prepared.call, reason.figures["name"]
    before = next(value for own, _, value in labelled(call.args) if own == label)
    variable = "in_" + re.sub(r"\[(\d+)\]", r"_\1", label)
    got = trial.reply.effects.changed.get(label, before).double()
    expected, answer = before, variable
    if reason.kind == "argument_changed":
        test = elements_test(0, 0, f"of the argument {label} were overwritten")
    elif reason.kind == "argument_not_updated":
        test = f"if torch.equal(got, expected):\n    raise SystemExit({f'FAULT: {reason}'!r})"
    else:
        updated = call.with_tensors(torch.clone)
        updated.run()
        expected = updated.args[label]
        answer, error = tensor_source(expected), (got - expected).abs().nan_to_num(0, 0).max()
        test = elements_test(0, float(error) / 2, f"of the argument {label} are not as torch updates them")
    lines = f"expected = {answer}.double()\ngot = got.double()\n{test}"
    return Check(Reading(labels=(label,)), lines, said_by_test(test, got, expected.double()))
