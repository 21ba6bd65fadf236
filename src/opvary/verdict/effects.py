"""What a call did besides returning values: to its arguments, to memory, and to its outputs' dtypes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from opvary.data.reason import Reason, make_reason
from opvary.data.variation import dtypes_in
from opvary.ops import Call, find_op
from opvary.verdict.metrics import differs, element
from opvary.verdict.observation import CallUnderTest, Effects, Observation
from opvary.verdict.outputs import Verdict, judge_outputs
from opvary.verdict.placement import placement_fault
from opvary.verdict.reference import reference_of

# The precision of each dtype: for a float, the bits of its mantissa. ttnn has no integer wider than 32 bits.
_BITS = {"bfloat4_b": 3, "bfloat8_b": 7, "bfloat16": 8, "float16": 8, "float32": 24, "float64": 24}
_BITS |= {"uint8": 8, "int8": 8, "uint16": 16, "int16": 16, "uint32": 32, "int32": 32, "int64": 32}


def labelled_arguments(args: dict[str, Any]) -> Iterator[tuple[str, str, Any]]:
    """Yield (label, parameter name, value) for each argument or list item. A label is like `tensors[1]`."""
    for name, value in args.items():
        if isinstance(value, list):
            yield from ((f"{name}[{place}]", name, item) for place, item in enumerate(value))
        else:
            yield name, name, value


def with_effects(verdict: Verdict, tested: CallUnderTest, observation: Observation) -> Verdict:
    """Make the verdict `wrong` if the call had a side effect that it may not have."""
    call, declared, effects = tested.call, tested.specified_outputs, observation.effects
    if effects is None:
        return verdict
    faults: list[Reason] = []
    if call.record.takes_placement:
        effects = _without_allowed_effects(call, effects)
        if verdict.outcome == "wrong":
            faults += _unwritten_arguments(call, observation.outputs)
        if fault := placement_fault(call, observation.placements):
            faults.append(fault)
    if _returns_a_number(call):  # which has neither a dtype nor a buffer
        effects = replace(effects, aliases=[], dtypes=[])
    faults += _narrow_outputs(call, declared, effects.dtypes, block_floats=tested.block_floats)
    faults += (make_reason("argument_freed", name=label) for label in effects.freed)
    faults += _changed_arguments(call, declared, effects, tested.block_floats)
    faults += _forbidden_aliases(call, effects)
    faults += (make_reason("earlier_tensor_changed", label=label) for label in effects.earlier[:1])
    if not faults:
        return verdict
    # They come last, so that a fault in the values stays the deciding reason.
    value_reasons = verdict.reasons if verdict.outcome == "wrong" else ()
    return verdict.with_reasons(*value_reasons, *faults, outcome="wrong", unexplained=False)


def _without_allowed_effects(call: Call, effects: Effects) -> Effects:
    """Drop the effects on the tensors that a ttnn call writes or consumes.

    Output dtypes are dropped too: ttnn has its own rules for them, so only one that was asked for counts.
    """
    tensors = {name: getattr(spec, "same_as", None) or name for name, spec in call.specs.items()}
    may_change = {tensors.get(name) for name in (*call.record.consumes(call.args), *call.written)}

    def is_kept(label: str) -> bool:
        return tensors.get(label.partition("[")[0], label) not in may_change

    return replace(
        effects,
        freed=list(filter(is_kept, effects.freed)),
        changed={label: values for label, values in effects.changed.items() if is_kept(label)},
        aliases=[(position, label) for position, label in effects.aliases if is_kept(label)],
        dtypes=[None] * len(effects.dtypes),
    )


def _unwritten_arguments(call: Call, outputs: Sequence[torch.Tensor | None]) -> Iterator[Reason]:
    """Name each tensor that the call had to write, and left as it was."""
    names = [name for name in call.written if isinstance(call.args.get(name), torch.Tensor)]
    for name, output in zip(names, outputs, strict=False):
        if output is not None and torch.equal(output, call.args[name].to(output.dtype)):
            yield make_reason("unwritten", name=name)


def _returns_a_number(call: Call) -> bool:
    overload = find_op(call.schema.op)
    returns = overload._schema.returns if overload else []
    return bool(returns) and not any("Tensor" in str(result.type) for result in returns)


def _narrow_outputs(
    call: Call, declared: Sequence[torch.Tensor | None], dtypes: Sequence[str | None], *, block_floats: bool
) -> Iterator[Reason]:
    """Yield a reason for each output whose dtype has less precision than torch's."""
    record, named = call.record, dtypes_in(call.specs)
    for position, (wanted, got) in enumerate(zip(declared, dtypes, strict=False)):
        if wanted is None or got not in _BITS or not wanted.numel():
            continue
        expected = str(wanted.dtype).removeprefix("torch.")
        if expected not in _BITS or wanted.is_floating_point() != ("float" in got):
            continue  # any dtype holds a bool, and `form_fault` reports a float in place of an integer
        if record.indices and record.indices.output == position:
            continue  # ttnn picks their width by the size of the input, and their values are judged
        if record.kind == "normalization" and position and _is_from_bfloat16(call):
            expected = "bfloat16"  # torch's own back ends differ on the dtype of these statistics
        if block_floats and expected == "bfloat16":
            expected = "bfloat4_b" if "bfloat4_b" in named else "bfloat8_b"
        if expected == "int32" and "uint16" in named and "int32" not in named:
            expected = "uint16"  # torch only holds it as int32
        if _BITS[got] < _BITS[expected]:
            label = f"output {position}" if len(declared) > 1 else "the output"
            yield make_reason("narrow_dtype", label=label, got=got, expected=expected)


def _is_from_bfloat16(call: Call) -> bool:
    return any(tensor.dtype == torch.bfloat16 for tensor in call.tensors())


def _changed_arguments(
    call: Call, declared: Sequence[torch.Tensor | None], effects: Effects, block_floats: bool
) -> Iterator[Reason]:
    """Yield a reason for each argument that changed but must not, or that was updated wrongly."""
    updated = _undeclared_writes(call)
    for label, name, before in labelled_arguments(call.args):
        if label in effects.changed and name not in updated:
            after, before = effects.changed[label].double(), before.double()
            is_different = differs(after, before).flatten()
            first = element(after, before, int(is_different.nonzero()[0]))
            yield make_reason(
                "argument_changed",
                name=label,
                count=int(is_different.sum()),
                total=len(is_different),
                **first,
            )
    if updated and not effects.freed and not any(tensor.is_meta for tensor in call.tensors()):
        yield from _wrong_updates(call, len(declared), effects, block_floats)


def _undeclared_writes(call: Call) -> list[str]:
    """Return the arguments that torch writes although the schema does not say so."""
    names, parameters = call.record.updates(call.args), call.schema.parameters
    return [
        name
        for name in parameters
        if name in names and call.args[name] is not None and not parameters[name].mutated
    ]


def _with_writes_declared(call: Call) -> Call:
    """Return the call with every write marked in its schema, so that its outputs end with those arguments."""
    marks = {name: replace(call.schema.parameters[name], mutated=True) for name in _undeclared_writes(call)}
    return replace(call, schema=replace(call.schema, parameters=call.schema.parameters | marks))


def _wrong_updates(call: Call, returned: int, effects: Effects, block_floats: bool) -> Iterator[Reason]:
    """Judge the new values of the arguments that torch updates, such as running statistics."""
    names, skipped = _undeclared_writes(call), [None] * returned
    reference = reference_of(
        _with_writes_declared(call),
        [*skipped, *(call.args[name] for name in names)],
        block_floats=block_floats,
    )
    for position, name in enumerate(names, returned):
        before, expected = call.args[name], reference.values[position]
        assert expected is not None
        # A small update lies within any budget, so a missing one needs its own check.
        if name not in effects.changed and differs(expected.to(before.dtype), before).double().mean() > 0.5:
            yield make_reason("argument_not_updated", name=name)
            continue
        only_this = replace(
            reference, values=[value if value is expected else None for value in reference.values]
        )
        verdict = judge_outputs(only_this, [*[None] * position, effects.changed.get(name, before)])
        if verdict.outcome == "wrong":
            yield make_reason("argument_misupdated", name=name)
            yield from (Reason(reason.kind, reason.figures) for reason in verdict.reasons)


def _forbidden_aliases(call: Call, effects: Effects) -> Iterator[Reason]:
    """Yield a reason for each output that shares a buffer that it does not share in torch."""
    if not effects.aliases or call.record.may_alias:
        return
    overload = find_op(call.schema.op)
    schema_arguments = overload._schema.arguments if overload else []
    marked = {argument.name for argument in schema_arguments if argument.alias_info}
    tensors = {label: value for label, name, value in labelled_arguments(call.args) if name not in marked}
    unspecified = call.record.unspecified_for(call.args)
    suspects = [
        (position, label)
        for position, label in effects.aliases
        if label.split("[")[0] not in marked and position not in unspecified
    ]
    # Some ops share memory although their schema does not say so.
    outputs = _with_writes_declared(call).outputs() if suspects else []
    tensors |= {f"output {position}": output for position, output in enumerate(outputs)}
    for position, label in suspects:
        torch_output, other = outputs[position] if position < len(outputs) else None, tensors.get(label)
        if torch_output is not None and other is not None and not torch._C._is_alias_of(torch_output, other):  # type: ignore[attr-defined]
            output = f"output {position}" if len(effects.dtypes) > 1 else "the output"
            yield make_reason("aliased", label=output, other=label)
