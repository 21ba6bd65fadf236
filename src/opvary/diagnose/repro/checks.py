"""Write the check that ends a script: torch's expected values, and the simplest test that shows the fault."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from opvary.data.reason import SIDE_EFFECT_KINDS, Reason
from opvary.diagnose.patterns import ElementErrors
from opvary.diagnose.repro.inputs import TensorWriter, evaluate_source, named_tensors
from opvary.ops.call import flat_outputs
from opvary.runner.trial import Trial
from opvary.runner.worker.script import Unrecordable, plain_source, tensor_source
from opvary.ttnn_api.convert import value_source
from opvary.verdict.effects import labelled_arguments
from opvary.verdict.outputs import form_fault
from opvary.verdict.placement import mask_unspecified

FAULT_PREFIX = "FAULT: "
_ELEMENTWISE_TEST = """\
wrong = ~torch.isclose(got, expected, rtol={rtol:.3g}, atol={atol:.3g}, equal_nan=True)
if wrong.any():
    at = tuple(wrong.nonzero()[0].tolist())
    count = f"{{int(wrong.sum())}} of {{wrong.numel()}} elements {fault}"
    raise SystemExit(f"FAULT: {{count}}; at {{list(at)}} got {{got[at]:.10g}}, expected {{expected[at]:.10g}}")"""
_METRIC_TEST = """\
{name} = {formula}
if not {test}:
    raise SystemExit(f"FAULT: {label} is {{{name}:.6g}}; {wanted}")"""
_KEEP_FINITE = "got, expected = got[expected.isfinite()], expected[expected.isfinite()]\n"
_ANY_WATCHED_CHANGED = "not all(x.is_allocated() and ttnn.to_torch(x).double().allclose(old.double(), 0, 0, True) for x, old in watched)"
_PLACEMENTS = {
    "dtype": ("dtype", "DataType"),
    "layout": ("layout", "Layout"),
    "memory": ("memory_config()", "MemoryConfig"),
}
_NAMESPACES = ("torch", "torch.nn.functional", "torch.special")


@dataclass(frozen=True)
class Readback:
    """The line after the ttnn calls, which reads what the check needs into `variable`.

    `labels` name the arguments and outputs that fill the placeholders of `form`. `watched` labels a tensor of
    each earlier call, which the script's list `watched` then holds with its values.
    """

    variable: str = "got"
    form: str = "ttnn.to_torch({})"
    labels: tuple[str, ...] = ("output 0",)
    watched: str = ""


@dataclass(frozen=True)
class ScriptCheck:
    """The source of the check that ends a script."""

    readback: Readback
    source: str
    fault_message: str  # what the check prints for the kernel's output


def check_for(trial: Trial, tensor_writer: TensorWriter, min_pcc: float | None = None) -> ScriptCheck:
    """Build the script's test. Raises `Unrecordable` if no test shows the fault."""
    # A side effect is the surer sign: a narrow dtype, say, also spoils the values.
    return _effect_check(trial) or _output_check(trial, tensor_writer, min_pcc)


def _output_check(trial: Trial, tensor_writer: TensorWriter, min_pcc: float | None) -> ScriptCheck:
    """Choose the simplest test that fails on the kernel's output and passes on torch's."""
    assert trial.prepared is not None and trial.call is not None
    outputs = trial.reply.outputs
    for position, (got, wanted) in enumerate(zip(outputs, trial.call.specified_outputs, strict=False)):
        if got is not None and wanted is not None and form_fault([wanted], [got]):
            return _form_check(position, got, wanted)
    reference, position = trial.reference, trial.verdict.position if trial.verdict else 0
    if reference is None or form_fault(trial.call.specified_outputs, outputs):
        raise Unrecordable("the fault is in the number of outputs that the kernel returns")
    got, exact, dtype = outputs[position], reference.values[position], reference.dtypes[position]
    assert exact is not None and dtype is not None
    if trial.result.has("dtype"):
        return _form_check(position, got, exact.to(dtype))
    expected = exact.to(dtype).double()
    expected_source = (
        _expected_source(trial, position, expected)
        or f"{tensor_writer('expected', exact.to(dtype))}.double()"
    )
    lines = [f"expected = {expected_source}", "got = got.double()"]
    is_defined = mask_unspecified(reference, position, torch.ones_like(expected), expected)[0].bool()
    got = got.double()
    if not is_defined.all():
        got = got.where(is_defined, expected)
        lines += [
            f"is_defined = {tensor_writer('is_defined', is_defined)}",
            "got = got.where(is_defined, expected)",
        ]
    for test in _candidate_tests(trial, got, expected, min_pcc):
        fault_message = _run_test(test, got, expected)
        if fault_message and not _run_test(test, expected, expected):
            return ScriptCheck(_output_readback(position), "\n".join([*lines, test]), fault_message)
    raise Unrecordable("no test of one output shows the fault")


def _form_check(position: int, got: torch.Tensor, wanted: torch.Tensor) -> ScriptCheck:
    """Build a test of the output's shape or, if that is right, of its dtype."""
    name, value = ("shape", list(wanted.shape)) if got.shape != wanted.shape else ("dtype", wanted.dtype)
    formula = "list(got.shape)" if name == "shape" else "got.dtype"
    test = (
        f'if {formula} != {value}:\n    raise SystemExit(f"FAULT: the {name} is {{{formula}}}, not {value}")'
    )
    return ScriptCheck(_output_readback(position), test, _run_test(test, got, wanted))


def _output_readback(position: int) -> Readback:
    return Readback(labels=(f"output {position}",))


def _elements_test(rtol: float, atol: float, fault: str = "are wrong") -> str:
    return _ELEMENTWISE_TEST.format(rtol=rtol, atol=atol, fault=fault)


def _run_test(test: str, got: torch.Tensor, expected: torch.Tensor) -> str:
    """Run a test's source, and return its fault message, or an empty string if it passes."""
    try:
        exec(test, {"torch": torch, "got": got, "expected": expected})  # written in this module
    except SystemExit as fault:
        return str(fault)
    return ""


def _candidate_tests(
    trial: Trial, got: torch.Tensor, expected: torch.Tensor, min_pcc: float | None
) -> Iterator[str]:
    """Yield the source of each test that may show the fault, the simplest first."""
    finite = "" if expected.isfinite().all() else _KEEP_FINITE

    def metric_test(name: str, label: str, formula: str, limit: float) -> str:
        test, wanted = f"abs({name}) <= {limit:.3g}", f"{limit:.3g} is allowed"
        return finite + _METRIC_TEST.format(name=name, label=label, formula=formula, test=test, wanted=wanted)

    assert trial.reference is not None and trial.verdict is not None
    if trial.reference.kind == "random":
        sampling_error = 8 * float(expected.std(correction=0)) / expected.numel() ** 0.5
        for name in ("mean", "std"):
            yield metric_test(
                "error", f"the error of the {name}", f"got.{name}() - expected.{name}()", sampling_error
            )
        return
    errors, budget = ElementErrors.of(trial), trial.verdict.budget
    if errors is None or (budget is None and not errors.allowed.any()):
        yield _elements_test(0, 0)
        return
    rtol = budget.worst if budget else 2**-3
    atol = float((errors.allowed - rtol * errors.expected.nan_to_num(0, 0, 0).abs()).max())
    yield _elements_test(rtol, max(atol, 0))
    if min_pcc is not None:
        formula = "torch.corrcoef(torch.stack([got.flatten(), expected.flatten()]))[0, 1]"
        test, wanted = f"pcc >= {min_pcc}", f"{min_pcc} is wanted"
        yield finite + _METRIC_TEST.format(
            name="pcc", label="the PCC", formula=formula, test=test, wanted=wanted
        )
    gain = "(got * expected).sum() / (expected * expected).sum() - 1"
    relative_l2 = "(got - expected).norm() / expected.norm()"
    yield metric_test("error", "the error of the gain", gain, errors.gain)
    yield metric_test("error", "the relative L2 error", relative_l2, errors.rounding)
    if index := trial.verdict.worst.get("index"):
        allowed = float(errors.allowed.reshape(got.shape)[tuple(index)])
        place = plain_source(index, repr)
        test = metric_test("error", f"the error at {place}", f"got{place} - expected{place}", allowed)
        yield test.removeprefix(finite)  # dropping elements would change the index
    # What is left is small overall, but not shaped like rounding: one bad tile, or a lost bias.
    yield metric_test("error", "the relative L2 error", relative_l2, (trial.result.deciding.rel_l2 or 0) / 2)


def _effect_check(trial: Trial) -> ScriptCheck | None:
    """Build the test for the result's first side effect, if it has one."""
    reason = next((reason for reason in trial.result.reasons if reason.kind in SIDE_EFFECT_KINDS), None)
    if reason is None:
        return None
    details = reason.figures
    if reason.kind == "argument_freed":
        return _condition_check(reason, "not {}.is_allocated()", details["name"])
    if reason.kind == "earlier_tensor_changed":
        check = _condition_check(reason, _ANY_WATCHED_CHANGED)
        label = _output_label(details["label"]).removeprefix("the argument ")
        return replace(check, readback=replace(check.readback, watched=label))
    if reason.kind == "aliased":
        same_buffer = "{}.buffer_address() == {}.buffer_address()"
        return _condition_check(reason, same_buffer, _output_label(details["label"]), details["other"])
    if reason.kind == "narrow_dtype":
        return _condition_check(
            reason, f"{{}}.dtype == ttnn.{details['got']}", _output_label(details["label"])
        )
    if reason.kind == "placement" and details["what"] == "tile":
        tile = list(trial.reply.placements[0].tile or (32, 32))
        return _condition_check(reason, f"list({{}}.tile.tile_shape) == {tile}", "output 0")
    if reason.kind == "placement":
        attribute, kind = _PLACEMENTS[details["what"]]
        actual = getattr(trial.reply.placements[0], details["what"]) or "dram"
        return _condition_check(reason, f"{{}}.{attribute} == {value_source(actual, kind)}", "output 0")
    return _argument_check(trial, reason)


def _output_label(label: str) -> str:
    return "output 0" if label == "the output" else label


def _condition_check(reason: Reason, condition: str, *labels: str) -> ScriptCheck:
    """Build a check that reports `reason` if `condition` holds for the labelled tensors."""
    fault_message = f"FAULT: {reason}"
    test = f"if is_faulty:\n    raise SystemExit({fault_message!r})"
    return ScriptCheck(Readback("is_faulty", condition, labels), test, fault_message)


def _argument_check(trial: Trial, reason: Reason) -> ScriptCheck:
    """Build the check for an argument that was overwritten, not updated, or updated wrongly."""
    assert trial.prepared is not None and trial.reply.effects is not None
    call, label = trial.prepared.call, reason.figures["name"]
    before = next(value for name, _, value in labelled_arguments(call.args) if name == label)
    variable = "in_" + re.sub(r"\[(\d+)\]", r"_\1", label) + (f"[{call.mesh.chip}]" if call.mesh else "")
    got = trial.reply.effects.changed.get(label, before).double()
    expected, expected_source = before, variable
    if reason.kind == "argument_changed":
        test = _elements_test(0, 0, f"of the argument {label} were overwritten")
    elif reason.kind == "argument_not_updated":
        test = f"if torch.equal(got, expected):\n    raise SystemExit({f'FAULT: {reason}'!r})"
    else:
        updated = call.with_tensors(torch.clone)
        updated.run()
        expected = updated.args[label]
        expected_source, error = tensor_source(expected), (got - expected).abs().nan_to_num(0, 0).max()
        test = _elements_test(0, float(error) / 2, f"of the argument {label} are not as torch updates them")
    lines = f"expected = {expected_source}.double()\ngot = got.double()\n{test}"
    return ScriptCheck(Readback(labels=(label,)), lines, _run_test(test, got, expected.double()))


def _expected_source(trial: Trial, position: int, expected: torch.Tensor) -> str | None:
    """Return a torch expression that gives `expected`, or None if no candidate does.

    `expected` is rounded to the output's dtype, and then widened to float64.
    """
    assert trial.prepared is not None and trial.reference is not None
    reference, exact = trial.reference, trial.reference.values[position]
    is_float64 = exact is not None and exact.dtype == torch.float64
    variables = {name: tensor for name, _, _, tensor in named_tensors(trial.prepared.job.operands)}
    names = {id(tensor): name for name, tensor in reversed(variables.items())}
    call = trial.prepared.call
    if call.mesh:
        shards = named_tensors(replace(trial.prepared.job.operands, args=call.args))
        names = {id(shard): f"{name}[{call.mesh.chip}]" for name, _, _, shard in shards}

    def variable_source(tensor: Any, *, is_written: bool) -> str:
        if id(tensor) not in names:
            raise Unrecordable("torch has no such object")
        name = names[id(tensor)]
        if is_float64 and tensor.is_floating_point():
            return f"{name}.double()"
        return f"{name}.clone()" if is_written else name

    sources = {}
    for name, value in call.args.items():
        if is_float64 and isinstance(value, torch.dtype) and value.is_floating_point:
            value = torch.float64
        with suppress(Unrecordable):
            is_written = call.schema.parameters[name].mutated
            sources[name] = plain_source(value, partial(variable_source, is_written=is_written))
    rounding = f".to({reference.dtypes[position]}).double()" if is_float64 else ".double()"
    candidates = _torch_op_call if call.record.torch_is_reference else _same_name_calls
    for call_source in candidates(trial, sources):
        with suppress(Exception):  # a function of the same name may take other arguments, or be missing
            returned = evaluate_source(call_source, **variables)
            expected_source = (
                call_source if isinstance(returned, torch.Tensor) else f"{call_source}[{position}]"
            ) + rounding
            computed = evaluate_source(expected_source, **variables)
            is_same = computed.shape == expected.shape and torch.allclose(computed, expected, equal_nan=True)
            if position < len(flat_outputs(returned)) and (is_same or reference.kind == "random"):
                return expected_source
    return _patched_input_source(variables, expected.to(reference.dtypes[position]))


def _patched_input_source(variables: dict[str, torch.Tensor], expected: torch.Tensor) -> str | None:
    """Express `expected` as an input with a few other values, as a cache has after an update."""
    for name, tensor in variables.items():
        if (tensor.shape, tensor.dtype) == (expected.shape, expected.dtype):
            places = (tensor != expected).flatten().nonzero().flatten()
            if 8 * len(places) < expected.numel():
                values = tensor_source(expected.flatten()[places])
                return f"{name}.put({tensor_source(places)}, {values}).double()"
    return None


def _torch_op_call(trial: Trial, sources: dict[str, str]) -> Iterator[str]:
    """Yield the source of the case's own call through `torch.ops`, if torch has the op."""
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


def _same_name_calls(trial: Trial, sources: dict[str, str]) -> Iterator[str]:
    """Yield candidates for a ttnn call: its first input as it is, and torch's functions of the same name."""
    assert trial.prepared is not None
    call, variation = trial.prepared.call, trial.prepared.variation
    given = [name for name in sources if name in variation.args]
    required = [name for name in given if not call.schema.parameters[name].has_default]
    others = [name for name in given if name not in (*required, *call.written, *call.record.ignores)]
    others = [name for name in others if name != "dtype"]
    yield from (sources[name] for name in required[:1])
    for optional in ([f"{name}={sources[name]}" for name in others], [sources[name] for name in others], []):
        arguments = ", ".join([*(sources[name] for name in required), *optional])
        yield from (f"{namespace}.{variation.name.rstrip('_')}({arguments})" for namespace in _NAMESPACES)
