"""Naming the call behind a divergence, by trying small changes to the suspects until one matches."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, combinations, product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opvary.ops import Call
from opvary.ops.record import Args
from opvary.ops.ttnn.activations import CONTINUOUS
from opvary.programs.live.divergence import RELATED, Divergence
from opvary.programs.live.fingerprints import EXACT, aligned, aligned_error, arrangements, plain_arrangements
from opvary.programs.live.matches import MatchedGraph
from opvary.programs.live.replay import (
    Node,
    Value,
    describe,
    evaluate,
    is_pointwise,
    reachable,
    relative_error,
    with_operands,
)
from opvary.words import percent

_ACTIVATIONS = (
    *("relu", "gelu", "gelu_tanh", "silu", "sigmoid", "tanh"),
    *("relu6", "leaky_relu", "hardswish", "hardsigmoid", "mish", "elu"),
)
_OTHER_ORDER = (
    "it has the reference's values in another order, as with swapped heads or a reshape for a permute"
)
_SUSPECTS_TRIED, _CALLS_FOLLOWED, _OPS_AHEAD = 8, 6, 24
_OPS_WITH_OPERANDS = 4
_ELEMENTS_PER_CALL = 2**16  # what a call costs beyond its elements
_MAX_ELEMENTS = 2**28  # read by all the trials together, which is some seconds of work


@dataclass(frozen=True)
class Blame:
    """The call that first departs from the reference."""

    node: Node
    expected: Value | None  # the reference's tensor that is nearest to its output
    cause: str | None = None
    is_misarranged: bool = False  # its values are right, and their order is not
    seen_at: Node | None = None  # the later call that `expected` stands for, if this one's output has no like
    unknown_uploads: Sequence[str] = ()  # without a cause: the places of uploads that the reference lacks


class CandidateFix(NamedTuple):
    """A change to one call, and the cause that it shows if the port then matches."""

    cause: str
    args: Args
    finish: Callable[[Tensor], Tensor] | None = None  # applied to the first output
    transposes: Value | None = None  # the operand that it transposes


class Repair(NamedTuple):
    """The call that matches after a change, and the reference's tensor that it matches."""

    node: Node
    expected: Value


def place_of(node: Node) -> str:
    assert node.call
    return f"{os.path.basename(node.call.file)}:{node.call.line}"


def _upload_of(value: Value) -> Node | None:
    """Return the upload from which a tensor was only moved."""
    node = _moves_to(value)[-1].node
    return node if node and node.call and node.call.role == "upload" else None


def _moves_to(value: Value) -> list[Value]:
    """Return a tensor and those from which the port moved it, back to an upload or a computed one."""
    moves = [value]
    while (node := moves[-1].node) and node.call and node.is_movement and node.inputs:
        if node.call.role == "upload":
            break
        moves.append(node.inputs[0])
    return moves


def _upload_place(upload: Node) -> str:
    assert upload.call
    callers = "".join(f" (from {os.path.basename(file)}:{line})" for file, line in upload.call.callers[:1])
    return place_of(upload) + callers


def _operand_text(node: Node, position: int) -> str:
    name, upload = node.device_inputs[position].name, _upload_of(node.inputs[position])
    if upload is None or upload.call is None:
        return f"`{name}`"
    callers = "".join(f", from {os.path.basename(file)}:{line}" for file, line in upload.call.callers[:1])
    return f"`{name}` (uploaded at {place_of(upload)}{callers})"


def _numbers_in(nodes: Sequence[Node]) -> list[float]:
    """Return the scalar arguments of the reference's ops."""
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
    return [number for number in dict.fromkeys(numbers) if number and math.isfinite(number)]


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
            others = [None, *_ACTIVATIONS]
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
        if _upload_of(node.inputs[position]):
            yield from _substitutions(name, tensor, text, ahead)
        elif call.record.kind not in ("basic", "product"):  # there, the factor shows in the output
            for factor in factors:
                yield CandidateFix(f"{text} lacks a factor of {factor:.6g}", {name: tensor * factor})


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


def _other_operands(node: Node, call: Call, ahead: Sequence[Node]) -> Iterator[CandidateFix]:
    """Yield the changes that give a call the operands of one of the reference's next ops, or that op's output."""
    operands = {
        live.name: value
        for live, value in zip(node.device_inputs, node.inputs, strict=True)
        if live.name in call.args
    }
    uploaded = [name for name, value in operands.items() if _upload_of(value)]

    def fitted(name: str, others: Sequence[Value]) -> Iterator[Tensor]:
        operand = operands[name].load()
        for other in others:
            if other.size == operand.numel():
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
        for first, second in combinations(uploaded, 2):
            for a, b in product(fitted(first, user.inputs), fitted(second, user.inputs)):
                yield CandidateFix(
                    f"`{first}` and `{second}` are not those of {describe(user)}", {first: a, second: b}
                )


def _activation_changes(node: Node, call: Call) -> Iterator[CandidateFix]:
    tensors = call.tensors()
    is_activation = bool(node.call and node.call.op.rpartition(".")[2] in CONTINUOUS and len(tensors) == 1)
    if is_activation:
        yield CandidateFix("the reference has no activation here", {}, lambda _: tensors[0])
    for name in () if node.is_movement else _ACTIVATIONS:
        if is_activation:
            replaced = CONTINUOUS[name](tensors[0].float())
            yield CandidateFix(f"the reference's activation is {name}", {}, lambda _, output=replaced: output)  # type: ignore[misc]
        yield CandidateFix(f"the reference applies {name} to the output", {}, CONTINUOUS[name])
        for live, value in zip(node.device_inputs, node.inputs, strict=True):
            if live.name in call.args and value.node and not _upload_of(value):
                changed = {live.name: CONTINUOUS[name](call.args[live.name].float())}
                yield CandidateFix(f"the reference applies {name} to `{live.name}` first", changed)


class _Search:
    def __init__(self, graph: MatchedGraph, divergence: Divergence) -> None:
        self._graph, self._divergence = graph, divergence
        self._suspects = set(divergence.suspects)
        self._elements = 0
        starts = [divergence.first, *divergence.suspects[:_SUSPECTS_TRIED]]
        self._remaining = set(graph.following(user for node in starts for user in graph.frontier(node)))

    def blame(self) -> Blame:
        first = self._divergence.first
        if self._divergence.cause:
            return Blame(first, self._divergence.expected, self._divergence.cause)
        if not self._suspects:
            return self._misarranged(first) or Blame(
                first, self._divergence.expected, _OTHER_ORDER, is_misarranged=True
            )
        return (
            self._repaired(first)
            or self._misarranged(first)
            or self._wrongly_split(first)
            or self._lacking(first)
            or next(filter(None, map(self._repaired, self._other_candidates())), None)
            or self._swapped_moves()
            or self._other_pairing()
            or self._swapped_with_later_operand(first)
            or self._scaled(first)
            or self._given_other_operands(first)
            or self._without_effect(first)
            or self._described(first)
        )

    def _other_candidates(self) -> list[Node]:
        first = self._divergence.first
        moves = reachable(first.parents, lambda node: node.parents if node.is_movement else ())
        moves = [node for node in moves if node.is_movement and node.exact_call][-2 * _SUSPECTS_TRIED :]
        return moves + [node for node in self._divergence.suspects if node is not first][:_SUSPECTS_TRIED]

    def _ahead(self, node: Node) -> list[Node]:
        """Return the reference's ops from where a call stands, nearest first."""
        frontier = self._graph.frontier(node) or self._graph.frontier(self._divergence.first)
        following = self._graph.following(frontier[:2])
        return list(dict.fromkeys([*frontier[:4], *following[:_OPS_AHEAD]]))

    def _nearest(self, node: Node) -> Value | None:
        """Return the tensor among the reference's next ones that is nearest to a call's output."""
        outputs = [output for user in self._ahead(node) for output in user.outputs if output.size > 1]
        if not node.outputs or not outputs:
            return None
        tensor = node.outputs[0].load()
        errors = {output: aligned_error(tensor, output.load()) for output in outputs}
        best = min(errors, key=errors.__getitem__)
        # Among many rows, one is always fairly near, so a tensor of another size must agree more closely.
        if errors[best] < RELATED / 2:
            return best
        outputs = [output for output in outputs if output.size == tensor.numel()] or outputs
        best = min(outputs, key=errors.__getitem__)
        return best if errors[best] < RELATED else min(outputs, key=self._is_unfinished)

    def _repaired(self, node: Node) -> Blame | None:
        if node.exact_call is None:
            return None
        call = with_operands(node.exact_call, (value.load() for value in node.inputs))
        ahead = self._ahead(node)
        numbers = _numbers_in(ahead)
        numbers += [
            user.inputs[0].shape[-1] ** -0.5 for user in ahead if user.step and "query" in user.step.args
        ]
        numbers = list(dict.fromkeys([*numbers, *(1 / number for number in numbers if number > 1)]))
        changes: list[Iterable[CandidateFix]] = [
            _argument_changes(node, call, numbers),
            _missing_operands(node, call, ahead, numbers),
            _operand_changes(node, call, ahead, numbers),
            _activation_changes(node, call) if node is self._divergence.first else (),
        ]
        return self._first_repair(node, chain(*changes))

    def _given_other_operands(self, node: Node) -> Blame | None:
        """Blame a call that takes the wrong tensors, as after a missing residual connection."""
        if node.exact_call is None:
            return None
        return self._first_repair(node, _other_operands(node, node.exact_call, self._graph.frontier(node)))

    def _first_repair(self, node: Node, changes: Iterable[CandidateFix]) -> Blame | None:
        for change in changes:
            if self._elements > _MAX_ELEMENTS:
                break
            if found := self._try(node, change):
                if change.transposes and (swapped := self._swapped_product(change.transposes)):
                    return swapped
                return _blame_for(node, found, change.cause)
        return None

    def _try(self, node: Node, change: CandidateFix) -> Repair | None:
        """Make a change, and return the first suspect that then matches, with the reference's tensor."""
        # A position that is wrong for the keys is wrong for the values too.
        alike = [node]
        if node.is_movement and node.call:
            alike += [
                other
                for other in self._other_candidates()
                if other.is_movement and other.position > node.position and _is_same_call(node, other)
            ]
        return self._follow(alike, {}, change)

    def _follow(
        self, starts: Sequence[Node], changed: dict[Value, Tensor], change: CandidateFix | None = None
    ) -> Repair | None:
        """Run some calls, with a change or on changed inputs, and then the suspects that follow from them."""
        waiting, followed, partial = list(starts), 0, None
        while waiting and followed < _CALLS_FOLLOWED:
            current = min(waiting, key=lambda other: other.position)
            waiting = [other for other in waiting if other is not current]
            outputs = self._evaluate(current, changed, change if current in starts else None)
            if outputs is None:
                continue
            followed += current.is_arithmetic
            for value, output in zip(current.outputs, outputs, strict=True):
                if output is None or output.shape != value.shape or torch.equal(output, value.load()):
                    continue
                changed[value] = output
                waiting += [
                    child for child in current.children if child.is_movement or child in self._suspects
                ]
                if expected := self._new_match(current, value, output):
                    if not self._is_unfinished(expected):
                        return partial or Repair(current, expected)
                    partial = partial or Repair(current, expected)  # it counts if a later call completes it
        return None

    def _is_unfinished(self, expected: Value) -> bool:
        """Return whether the reference goes on with a step that ports fold into the call before it."""
        users = self._graph.consumers(expected)
        return bool(expected.lacks) or any(user.step and "batch_norm" in user.step.op for user in users)

    def _evaluate(
        self, node: Node, changed: dict[Value, Tensor], change: CandidateFix | None
    ) -> list[Any] | None:
        tensors = [changed[value] if value in changed else value.load() for value in node.inputs]
        self._elements += sum(tensor.numel() for tensor in tensors) + _ELEMENTS_PER_CALL
        if node.exact_call is None:
            keeps_values = (
                node.is_movement and len(node.outputs) == 1 and node.outputs[0].size == tensors[0].numel()
            )
            return [tensors[0].reshape(node.outputs[0].shape)] if keeps_values else None
        call = with_operands(node.exact_call, tensors)
        if change:
            call = call.with_chips(
                [Call(chip.schema, chip.args | change.args) for chip in call.on_each_chip()]
            )
        outputs = evaluate(call, node.device_outputs)
        if change and change.finish and outputs and outputs[0] is not None:
            outputs[0] = change.finish(outputs[0].float())
        return outputs

    def _new_match(self, node: Node, value: Value, output: Tensor) -> Value | None:
        """Return the reference's tensor that a suspect now equals, unless the port had it already."""
        graph, tolerance = self._graph, self._divergence.tolerance
        is_partial = node.is_movement and not graph.match(value, tolerance) and node not in self._suspects
        if node not in self._suspects and not (is_partial and self._suspects.intersection(node.parents)):
            return None
        match = graph.find(value, output, graph.tolerance_of(value, tolerance / 4))
        if match is None or any(expected.node in graph.reproduced for expected in match.values[:1]):
            return None
        known = {
            expected
            for operand in node.inputs
            if (operand_match := graph.match(operand))
            for expected in operand_match.values
        }
        # Rows of padding may equal a bias, which then comes first.
        remaining = (other for other in match.values if other.node in self._remaining)
        expected = min(remaining, key=lambda other: bool(other.lacks), default=None)
        if expected is None or expected in known:
            return None
        return None if _is_scrambled(output, expected, graph.tolerance_of(value)) else expected

    def _misarranged(self, node: Node) -> Blame | None:
        found = [
            pair
            for operand in node.inputs
            if (pair := self._graph.first_misarranged(operand)) and pair[0].node and pair[0].node.call
        ]
        if not found:
            return None
        value, expected = min(found, key=lambda pair: pair[0].node.position)  # type: ignore[union-attr]
        assert value.node
        return Blame(value.node, expected, _OTHER_ORDER, is_misarranged=True)

    def _swapped_product(self, transposed: Value) -> Blame | None:
        """Blame the product that gave a transposed tensor, if only elementwise calls lie between."""
        source = transposed.node
        while source and source.exact_call and source.exact_call.record.kind == "basic":
            source = next(filter(self._graph.is_computed, source.parents), None)
        if not (source and source.exact_call and source.exact_call.record.product):
            return None
        match = self._graph.match(source.outputs[0])
        if match is None or not all(map(self._graph.is_computed, source.parents)):
            return None
        cause = "its output is transposed, as when the two operands are swapped"
        return Blame(source, match.values[0], cause, is_misarranged=True)

    def _wrongly_split(self, node: Node) -> Blame | None:
        """Blame the call that cut an operand from a fused tensor, if it cut at the wrong places."""
        for operand in node.inputs:
            moves = _moves_to(operand)
            source = moves[-1]
            piece = next((value for value in reversed(moves) if value.size < source.size), None)
            if not (piece and piece.node and source.node and source.node.is_arithmetic):
                continue
            cuts = reachable(
                [source.node], lambda cut: (child for child in cut.children if child.is_movement)
            )
            for other in (value for cut in cuts for value in cut.outputs):
                is_sibling = other.node and other.node.inputs[:1] == piece.node.inputs[:1]
                if is_sibling and other.node and other is not piece and other.shape == piece.shape:
                    swapped = {piece: other.load(), other: piece.load()}
                    if self._follow([*piece.node.children, *other.node.children], swapped):
                        cause = (
                            "two parts of the fused tensor are swapped, as with another order of Q, K and V"
                        )
                        return Blame(piece.node, None, cause)
            match = self._graph.match(operand)
            if match and match.is_scattered and piece.size == operand.size:
                return Blame(piece.node, None, "one part mixes rows of several of the reference's tensors")
        return None

    def _swapped_moves(self) -> Blame | None:
        """Blame the first of two like calls that take each other's tensor, as with keys in the values' cache."""
        moves = [node for node in self._other_candidates() if node.is_movement and len(node.inputs) > 1]
        for first, second in combinations(moves, 2):
            if _is_same_call(first, second):
                ours, theirs = first.inputs[1], second.inputs[1]
                if self._follow([first, second], {ours: theirs.load(), theirs: ours.load()}):
                    name = first.device_inputs[1].name
                    return Blame(
                        first, None, f"`{name}` is swapped with that of the call at {place_of(second)}"
                    )
        return None

    def _other_pairing(self) -> Blame | None:
        """Blame the first use of tables, such as RoPE's, that pair their columns otherwise than the port does."""
        uses = [
            (node, value)
            for node, value in self._nearby_uploads()
            if is_pointwise(node) and value.shape and value.shape[-1] % 2 == 0
        ]
        if not uses:
            return None
        places = " and ".join(self._upload_places(value for _, value in uses))
        for shape, order in (
            ((-1, 2), "interleaved, and not in halves"),
            ((2, -1), "in halves, and not interleaved"),
        ):
            changed = {value: value.load().unflatten(-1, shape).mT.flatten(-2) for _, value in uses}
            if found := self._follow([node for node, _ in uses], changed):
                return _blame_for(uses[0][0], found, f"the columns uploaded at {places} are {order}")
        return None

    def _swapped_with_later_operand(self, node: Node) -> Blame | None:
        """Blame a call that has traded a tensor with a later one, as with the gate and the up projection."""
        for (ours, value), later in product(
            zip(node.device_inputs, node.inputs, strict=True), self._nearby()
        ):
            for theirs, other in zip(later.device_inputs, later.inputs, strict=True):
                if (
                    later is node
                    or other is value
                    or other.shape != value.shape
                    or not self._graph.match(other)
                ):
                    continue
                if found := self._follow([node, later], {value: other.load(), other: value.load()}):
                    cause = f"`{ours.name}` is swapped with `{theirs.name}` of the call at {place_of(later)}"
                    return _blame_for(node, found, cause)
        return None

    def _nearby(self) -> list[Node]:
        """Return the suspects that start from the first one's operands, and the elementwise calls on those."""
        first = self._divergence.first
        siblings = [
            child for parent in first.parents if self._graph.is_computed(parent) for child in parent.children
        ]
        nodes = {first, *(node for node in siblings if node.position > first.position)}
        nodes |= {child for node in nodes for child in node.children if is_pointwise(child)}
        return sorted(nodes & self._suspects, key=lambda node: node.position)

    def _nearby_uploads(self) -> list[tuple[Node, Value]]:
        return [
            (node, value)
            for node in self._nearby()
            for value in node.inputs
            if _upload_of(value) and value.load().is_floating_point()
        ]

    @staticmethod
    def _upload_places(values: Iterable[Value]) -> list[str]:
        return list(dict.fromkeys(map(_upload_place, filter(None, map(_upload_of, values)))))

    def _without_effect(self, node: Node) -> Blame | None:
        """Blame an earlier call that leaves an operand as it was, where the reference goes on to change it."""
        for operand in node.inputs:
            value, idle = _moves_to(operand)[-1], None
            while value.node and value.node.is_arithmetic:
                same = [
                    source
                    for source in value.node.inputs
                    if source.shape == value.shape and torch.equal(source.load(), value.load())
                ]
                if not same:
                    break
                idle, value = value.node, same[0]
            if idle and not is_pointwise(node) and any(map(is_pointwise, self._graph.users_of(value))):
                return Blame(
                    idle, self._nearest(idle), "it changes nothing, as with a rotation by position 0"
                )
        return None

    def _lacking(self, node: Node) -> Blame | None:
        """Blame an earlier call that matches only a part of a fused op, which no later call completes."""
        if node.exact_call and node.exact_call.record.kind == "basic" and any(map(_upload_of, node.inputs)):
            return None
        for operand in node.inputs:
            for source in self._graph.sources(operand):
                match = source.node and source.node.is_arithmetic and self._graph.match(source)
                if match and source.node and all(value.lacks for value in match.values):
                    partial = match.values[0]
                    assert partial.node
                    return Blame(source.node, partial.node.outputs[0], f"the {partial.lacks} is missing")
        return None

    def _scaled(self, node: Node) -> Blame | None:
        """Blame a call whose output is a multiple of the reference's."""
        expected = self._nearest(node)
        pair = expected and aligned(node.outputs[0].load(), expected.load())
        if pair and pair[1].any():
            factor = float(pair[0] @ pair[1] / (pair[1] @ pair[1]))
            # Another epsilon is nearly a constant factor, so this one has to be exact.
            exact = self._graph.tolerance_of(node.outputs[0], 4 * EXACT)
            if factor and relative_error(pair[0], factor * pair[1]) <= exact < abs(factor - 1):
                return Blame(node, expected, f"its output is {factor:.4g} times the reference's")
        return None

    def _described(self, node: Node) -> Blame:
        """Blame a call for which no change helps, and say what is known about it."""
        unknown = (value for _, value in self._nearby_uploads() if not self._graph.match(value))
        return Blame(node, self._nearest(node), unknown_uploads=self._upload_places(unknown))


def _blame_for(node: Node, repair: Repair, cause: str) -> Blame:
    return Blame(node, repair.expected, cause, seen_at=None if repair.node is node else repair.node)


def _is_scrambled(output: Tensor, expected: Value, tolerance: float) -> bool:
    """Return whether a tensor equals the reference's only in an order that is no layout, as with a flipped image."""

    def equals_any(others: Iterable[Tensor]) -> bool:
        return any(relative_error(output, other) <= tolerance for other in others)

    if output.numel() != expected.size:
        return False
    return not equals_any(plain_arrangements(expected.load())) and equals_any(arrangements(expected.load()))


def _is_same_call(node: Node, other: Node) -> bool:
    return bool(node.call and other.call and node.call.variation == other.call.variation)


def find_blame(graph: MatchedGraph, divergence: Divergence) -> Blame:
    """Return the call to blame for a divergence, with its cause where a test shows one."""
    with torch.no_grad():
        return _Search(graph, divergence).blame()
