"""Small changes to one ttnn call, each of which would undo a common porting mistake."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import combinations, product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opvary.ops import Call
from opvary.ops.record import Args
from opvary.ops.ttnn.activations import COMMON_ACTIVATIONS, CONTINUOUS
from opvary.programs.live.fingerprints import arrangements, plain_arrangements
from opvary.programs.live.graph import (
    Node,
    Value,
    describe,
    is_pointwise,
    place_of,
    upload_of,
)
from opvary.programs.live.replay import MASKED, relative_error, with_operands
from opvary.words import percent

_OPS_WITH_OPERANDS = 4


class CandidateFix(NamedTuple):
    """A change to one call, and the cause that it shows if the port then matches."""

    cause: str
    args: Args
    finish: Callable[[Tensor], Tensor] | None = None  # applied to the first output
    transposes: Value | None = None  # the operand that it transposes


def candidate_fixes(node: Node, ahead: Sequence[Node], *, tries_activations: bool) -> Iterator[CandidateFix]:
    """Yield changes to a call's arguments and operands. `ahead` are the reference's ops from where it stands."""
    assert node.exact_call
    call = with_operands(node.exact_call, (value.load() for value in node.inputs))
    numbers = numbers_in(ahead)
    yield from _argument_changes(node, call, numbers)
    yield from _missing_operands(node, call, ahead, numbers)
    yield from _operand_changes(node, call, ahead, numbers)
    if tries_activations:
        yield from _activation_changes(node, call)
    yield from _masks_and_signs(node, call)


def _operand_text(node: Node, position: int) -> str:
    name, upload = node.device_inputs[position].name, upload_of(node.inputs[position])
    if upload is None or upload.call is None:
        return f"`{name}`"
    callers = "".join(f", from {os.path.basename(file)}:{line}" for file, line in upload.call.callers[:1])
    return f"`{name}` (uploaded at {place_of(upload)}{callers})"


def numbers_in(nodes: Sequence[Node]) -> list[float]:
    """Return the scalar arguments of the reference's ops, attention's scale, and the reciprocals of large ones."""
    numbers = []
    for node in nodes:
        assert node.step
        numbers += [value for value in node.step.args.values() if isinstance(value, float)]
        numbers += [
            float(value.load())
            for value in node.inputs
            if value.size == 1 and value.load().is_floating_point()
        ]
        if isinstance(other := node.step.args.get("other"), int):
            numbers.append(float(other))
    numbers += [node.inputs[0].shape[-1] ** -0.5 for node in nodes if node.record.kind == "attention"]
    numbers = [number for number in numbers if number and math.isfinite(number)]
    return list(dict.fromkeys([*numbers, *(1 / number for number in numbers if number > 1)]))


def _argument_changes(node: Node, call: Call, numbers: Sequence[float]) -> Iterator[CandidateFix]:
    assert node.call and node.call.variation
    for name, value in call.args.items():
        parameter = call.schema.parameters[name]
        others: list[Any] = []
        if isinstance(value, Mapping):
            for key in ("activation", "fused_activation"):
                if value.get(key):
                    yield CandidateFix(
                        f"the reference lacks the activation in `{name}`", {name: {**value, key: None}}
                    )
        # Transposing the operand itself shows the same, and names its upload.
        is_transposition = call.record.product is not None and value is False
        if name in call.record.ignores or parameter.is_placement or is_transposition:
            continue
        if isinstance(value, bool):
            others = [not value]
        elif isinstance(value, float) or (value is None and parameter.kind == "float"):
            others = list(numbers)
        elif isinstance(value, int):
            others = [value - 1, value + 1] + ([] if "dim" in name or node.is_movement else list(numbers))
        elif isinstance(value, list) and value and all(type(item) is int for item in value):
            others = [[item + step for item in value] for step in (-1, 1)]
        elif name == "activation":
            others = [None, *COMMON_ACTIVATIONS]
        for other in others:
            if other != value:
                text = f"{other:.6g}" if isinstance(other, float) else repr(other)
                given = f"{value:.6g}" if isinstance(value, float) else repr(value)
                yield CandidateFix(f"`{name}` is {given}, and it matches with {text}", {name: other})


def _operand_changes(
    node: Node, call: Call, ahead: Sequence[Node], factors: Sequence[float]
) -> Iterator[CandidateFix]:
    operands = {
        live.name: (call.args[live.name], position)
        for position, live in enumerate(node.device_inputs)
        if live.name in call.args
    }
    for (first, (a, _)), (second, (b, _)) in combinations(operands.items(), 2):
        if a.shape == b.shape:
            yield CandidateFix(f"`{first}` and `{second}` are swapped", {first: b, second: a})
    for name, (tensor, position) in operands.items():
        text = _operand_text(node, position)
        if not tensor.is_floating_point():
            yield CandidateFix(f"{text} is one too low", {name: tensor + 1})
            yield CandidateFix(f"{text} is one too high", {name: tensor - 1})
        elif not node.is_movement and tensor.ndim > 1 and min(tensor.shape[-2:]) > 1:
            rows, columns = tensor.shape[-2:]
            if rows == columns:
                yield CandidateFix(
                    f"{text} is transposed", {name: tensor.mT}, transposes=node.inputs[position]
                )
            else:
                turned = tensor.reshape(*tensor.shape[:-2], columns, rows).mT
                yield CandidateFix(f"{text} is reshaped where it should be transposed", {name: turned})
    if node.is_movement:
        return
    for name, (tensor, position) in operands.items():
        if not tensor.is_floating_point():
            continue
        text = _operand_text(node, position)
        if upload_of(node.inputs[position]):
            yield from _substitutions(name, tensor, text, ahead)
        elif call.record.kind not in ("basic", "product"):  # there, the factor shows in the output
            for factor in factors:
                yield CandidateFix(f"{text} lacks a factor of {factor:.6g}", {name: tensor * factor})


def _masks_and_signs(node: Node, call: Call) -> Iterator[CandidateFix]:
    for live, value in zip(node.device_inputs, node.inputs, strict=True):
        name, tensor = live.name, call.args.get(live.name)
        if tensor is None or not tensor.is_floating_point() or tensor.ndim < 2:
            continue
        rows, columns = tensor.shape[-2:]
        causal = torch.full((rows, columns), -math.inf).triu(1 + columns - rows).expand_as(tensor)
        if upload_of(value):
            if tensor.min() < MASKED:
                cause = f"{_operand_text(node, node.inputs.index(value))} is not the causal mask"
                yield CandidateFix(cause, {name: causal})
        elif call.record.kind == "softmax":
            yield CandidateFix(f"`{name}` lacks the causal mask", {name: tensor + causal})
        elif call.record.kind == "basic" and len(node.inputs) > 1:
            cause = f"`{name}` has the wrong sign"
            if value.node and value.node.is_movement and len(value.node.inputs) == 2:
                cause += ", as when RoPE negates the wrong half"
            yield CandidateFix(cause, {name: -tensor})


def _substitutions(name: str, tensor: Tensor, text: str, ahead: Sequence[Node]) -> Iterator[CandidateFix]:
    """Yield the changes that put one of the reference's operands in the place of an uploaded one."""
    for user in ahead:
        for value in user.inputs:
            if value.size != tensor.numel() or not value.load().is_floating_point():
                continue
            for arranged in arrangements(value.load()):
                other = arranged.reshape(tensor.shape).to(tensor.dtype)
                if not torch.allclose(other, tensor):
                    how = f"is {percent(relative_error(tensor, other))} off"
                    if torch.allclose(other.flatten().sort().values, tensor.flatten().sort().values):
                        how = "has its values in another order than"
                    yield CandidateFix(f"{text} {how} the operand of {describe(user)}", {name: other})


def _missing_operands(
    node: Node, call: Call, ahead: Sequence[Node], factors: Sequence[float]
) -> Iterator[CandidateFix]:
    """Yield the changes that give a call a bias or weight of the reference, perhaps with a factor folded in."""
    names = [
        name
        for name, value in call.args.items()
        if value is None and name.removesuffix("_tensor") in ("bias", "weight")
    ]
    for name, user in product(names, ahead[:_OPS_WITH_OPERANDS]):
        for value in user.inputs:
            if node.outputs and (value.size,) == node.outputs[0].shape[-1:]:
                cause = f"`{name}` is missing, which the reference gives to {describe(user)}"
                for factor in (1, *factors):
                    yield CandidateFix(cause, {name: factor * value.load().float().reshape(1, -1)})


def other_operands(node: Node, call: Call, ahead: Sequence[Node]) -> Iterator[CandidateFix]:
    """Yield the changes that give a call the operands of one of the reference's next ops, or that op's output."""
    operands = {
        live.name: value
        for live, value in zip(node.device_inputs, node.inputs, strict=True)
        if live.name in call.args
    }
    uploaded = [name for name, value in operands.items() if upload_of(value)]

    def fitted(name: str, others: Sequence[Value]) -> Iterator[Tensor]:
        operand = operands[name].load()
        for other in others:
            if other.size == operand.numel() and not other.load().is_complex():
                for tensor in plain_arrangements(other.load()):
                    yield tensor.reshape(operand.shape).to(operand.dtype)

    users, computed = ahead[:_OPS_WITH_OPERANDS], [name for name in operands if name not in uploaded]
    for user, name in product(users, computed):
        for tensor in fitted(name, [] if user.is_movement else user.outputs[:1]):
            yield CandidateFix(f"the reference puts `{name}` through {describe(user)} first", {name: tensor})
    for user in users:
        for name in computed:
            for tensor in fitted(name, user.inputs):
                yield CandidateFix(f"`{name}` is not the tensor that {describe(user)} takes", {name: tensor})
            for tensor in fitted(name, [value for value in user.outputs if value.is_inner]):
                yield CandidateFix(
                    f"`{name}` is not the tensor that is used inside {describe(user)}", {name: tensor}
                )
        for first, second in combinations(uploaded, 2):
            for a, b in product(fitted(first, user.inputs), fitted(second, user.inputs)):
                yield CandidateFix(
                    f"`{first}` and `{second}` are not those of {describe(user)}", {first: a, second: b}
                )


def other_residuals(node: Node, position: int, ahead: Sequence[Node]) -> Iterator[CandidateFix]:
    """Yield the changes that replace one operand of an elementwise call with that of such an op of the reference."""
    name, operand = node.device_inputs[position].name, node.inputs[position]
    for user in filter(is_pointwise, ahead):
        for value in user.inputs:
            if value.size == operand.size and value.load().dtype == operand.load().dtype:
                cause = f"`{name}` is not the tensor that {describe(user)} takes"
                for tensor in plain_arrangements(value.load()):
                    yield CandidateFix(cause, {name: tensor.reshape(operand.shape)})


def _activation_changes(node: Node, call: Call) -> Iterator[CandidateFix]:
    tensors = call.tensors()
    own = node.call.op.rpartition(".")[2] if node.call else ""
    is_function = own in CONTINUOUS and call.record.kind != "basic"
    is_activation = (own in COMMON_ACTIVATIONS or is_function) and len(tensors) == 1
    if is_activation:
        yield CandidateFix("the reference has no activation here", {}, lambda _: tensors[0])
    for name in () if node.is_movement else COMMON_ACTIVATIONS:
        if is_activation:
            replaced = CONTINUOUS[name](tensors[0].float())
            yield CandidateFix(f"the reference's activation is {name}", {}, lambda _, output=replaced: output)  # type: ignore[misc]
        yield CandidateFix(f"the reference applies {name} to the output", {}, CONTINUOUS[name])
        for live, value in zip(node.device_inputs, node.inputs, strict=True):
            if live.name in call.args and value.node and not upload_of(value):
                changed = {live.name: CONTINUOUS[name](call.args[live.name].float())}
                yield CandidateFix(f"the reference applies {name} to `{live.name}` first", changed)
