"""Testing a change to a port on the host, to see whether the port then matches its reference."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opvary.ops import Call
from opvary.programs.live.candidate_fixes import CandidateFix
from opvary.programs.live.divergence import Divergence
from opvary.programs.live.fingerprints import arrangements, plain_arrangements
from opvary.programs.live.graph import (
    Node,
    Value,
)
from opvary.programs.live.matches import MatchedGraph
from opvary.programs.live.replay import evaluate, relative_error, with_operands

_CALLS_FOLLOWED = 6
_ELEMENTS_PER_CALL = 2**16  # what a call costs beyond its elements
_MAX_ELEMENTS = 2**28  # read by all the trials together, which is some seconds of work


class Repair(NamedTuple):
    """The call that matches after a change, and the reference's tensor that it matches."""

    node: Node
    expected: Value
    is_transposed: bool  # the two have the same shape, and agree only in another order


class RepairTester:
    """Replays the suspects of a divergence with changes. `remaining` are the reference's ops that may match."""

    def __init__(self, graph: MatchedGraph, divergence: Divergence, remaining: set[Node]) -> None:
        self._graph, self._divergence, self._remaining = graph, divergence, remaining
        self._suspects = set(divergence.suspects)
        self._elements = 0

    @property
    def is_exhausted(self) -> bool:
        """Whether the trials have taken as long as they may."""
        return self._elements > _MAX_ELEMENTS

    def follow(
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
                    repair = Repair(current, expected, self._is_transposed(value, output, expected))
                    if not self.is_unfinished(expected):
                        return partial or repair
                    partial = partial or repair  # it counts if a later call completes it
        return None

    def _is_transposed(self, value: Value, output: Tensor, expected: Value) -> bool:
        ours, theirs = output.squeeze(), expected.load().squeeze()
        return ours.shape == theirs.shape and all(
            relative_error(ours / factor, theirs) > self._graph.tolerance_of(value)
            for factor in (1, *self._graph.folded_factors)
        )

    def is_unfinished(self, expected: Value) -> bool:
        """Return whether the reference goes on with a step that ports fold into the call before it."""
        users = self._graph.consumers(expected)
        return bool(expected.lacks) or any(user.record.is_often_folded for user in users)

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
        limit = graph.tolerance_of(value, tolerance / 4)
        matches = (
            graph.find_multiple(value, factor, tolerance / 4, output)
            for factor in sorted(graph.folded_factors)
        )
        match = graph.find(value, output, limit) or next(filter(None, matches), None)
        if match and match.has_other_rows and graph.find(value, value.load(), limit):
            return None  # that part was right before the change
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


def _is_scrambled(output: Tensor, expected: Value, tolerance: float) -> bool:
    """Return whether a tensor equals the reference's only in an order that is no layout, as with a flipped image."""

    def equals_any(others: Iterable[Tensor]) -> bool:
        return any(relative_error(output, other) <= tolerance for other in others)

    if output.numel() != expected.size:
        return False
    return not equals_any(plain_arrangements(expected.load())) and equals_any(arrangements(expected.load()))
