"""Naming the call behind a divergence, by trying small changes to the suspects until one matches."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import combinations, product

import torch

from opvary.programs.live.candidate_fixes import (
    CandidateFix,
    candidate_fixes,
    numbers_in,
    other_operands,
    other_residuals,
)
from opvary.programs.live.divergence import RELATED, Divergence
from opvary.programs.live.fingerprints import EXACT, aligned, aligned_error
from opvary.programs.live.graph import (
    Node,
    Value,
    ancestors,
    is_pointwise,
    moves_to,
    place_of,
    reachable,
    upload_of,
)
from opvary.programs.live.matches import MatchedGraph
from opvary.programs.live.repairs import Repair, RepairTester
from opvary.programs.live.replay import relative_error

_OTHER_ORDER = (
    "it has the reference's values in another order, as with swapped heads or a reshape for a permute"
)
_OTHER_HALF = (
    "it takes the other half of the tensor, as when RoPE negates the wrong half or a gate is swapped"
)
_SUSPECTS_TRIED, _SUSPECTS_SCALED, _OPS_AHEAD = 8, 32, 24


@dataclass(frozen=True)
class Blame:
    """The call that first departs from the reference."""

    node: Node
    expected: Value | None  # the reference's tensor that is nearest to its output
    cause: str | None = None
    is_misarranged: bool = False  # its values are right, and their order is not
    seen_at: Node | None = None  # the later call that `expected` stands for, if this one's output has no like
    unknown_uploads: Sequence[str] = ()  # without a cause: the places of uploads that the reference lacks


def _upload_place(upload: Node) -> str:
    assert upload.call
    callers = "".join(f" (from {os.path.basename(file)}:{line})" for file, line in upload.call.callers[:1])
    return place_of(upload) + callers


class _Search:
    def __init__(self, graph: MatchedGraph, divergence: Divergence) -> None:
        self._graph, self._divergence = graph, divergence
        self._suspects = set(divergence.suspects)
        starts = [divergence.first, *divergence.suspects[:_SUSPECTS_TRIED]]
        remaining = set(graph.following(user for node in starts for user in graph.frontier(node)))
        self._tester = RepairTester(graph, divergence, remaining)

    def blame(self) -> Blame:
        first = self._divergence.first
        if self._divergence.cause:
            return Blame(first, self._divergence.expected, self._divergence.cause)
        if later := self._past_folded_scale():
            return _Search(self._graph, later).blame()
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
            or self._given_other_residual()
            or self._without_effect(first)
            or self._described(first)
        )

    def _past_folded_scale(self) -> Divergence | None:
        """Return the divergence without the calls that only apply early a factor which the reference applies later."""
        graph, divergence = self._graph, self._divergence
        early = [node for node in divergence.suspects[:-1][:_SUSPECTS_SCALED] if node.outputs]
        if divergence.first not in early or (factor := self._early_factor(divergence.first)) is None:
            return None
        scaled = [
            node for node in early if graph.accept_multiple(node.outputs[0], factor, divergence.tolerance)
        ]
        cleared = set(ancestors(*scaled))
        suspects = [node for node in divergence.suspects if node not in cleared]
        graph.reproduced = graph.reproduced_within(divergence.tolerance)
        return replace(divergence, suspects=suspects, first=suspects[0])

    def _early_factor(self, node: Node) -> float | None:
        graph = self._graph
        for factor in numbers_in(self._ahead(node)):
            if match := graph.find_multiple(node.outputs[0], factor, self._divergence.tolerance):
                later = graph.steps_after(match.values)[:_OPS_AHEAD]
                if factor != 1 and factor in numbers_in(later):
                    return factor
        return None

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
        return best if errors[best] < RELATED else min(outputs, key=self._tester.is_unfinished)

    def _repaired(self, node: Node) -> Blame | None:
        if node.exact_call is None:
            return None
        fixes = candidate_fixes(node, self._ahead(node), tries_activations=node is self._divergence.first)
        return self._first_repair(node, fixes)

    def _given_other_operands(self, node: Node) -> Blame | None:
        """Blame a call that takes the wrong tensors, as after a missing residual connection."""
        if node.exact_call is None:
            return None
        return self._first_repair(node, other_operands(node, node.exact_call, self._graph.frontier(node)))

    def _given_other_residual(self) -> Blame | None:
        """Blame a later call that joins the first one's output, which has no like, to the wrong one of the right tensors."""
        first = self._divergence.first
        for node in self._divergence.suspects[:_SUSPECTS_TRIED]:
            if node is first or not is_pointwise(node) or not self._suspects.intersection(node.parents):
                continue
            for position, operand in enumerate(node.inputs):
                if self._graph.match(operand) and (
                    blame := self._first_repair(node, other_residuals(node, position, self._ahead(first)))
                ):
                    return blame
        return None

    def _first_repair(self, node: Node, changes: Iterable[CandidateFix]) -> Blame | None:
        """Return the first change that gives the reference's tensor, or else the first that gives its transpose."""
        fallback = None
        for change in changes:
            if self._tester.is_exhausted:
                break
            if found := self._try(node, change):
                blame = _blame_for(node, found, change.cause)
                if found.is_transposed:
                    fallback = fallback or blame
                    continue
                return (change.transposes and self._swapped_product(change.transposes)) or blame
        return fallback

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
        return self._tester.follow(alike, {}, change)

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
            moves = moves_to(operand)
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
                    if self._tester.follow([*piece.node.children, *other.node.children], swapped):
                        if is_pointwise(node) and 2 * piece.size == source.size:
                            return Blame(node, None, _OTHER_HALF)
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
                if self._tester.follow([first, second], {ours: theirs.load(), theirs: ours.load()}):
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
            if found := self._tester.follow([node for node, _ in uses], changed):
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
                if found := self._tester.follow([node, later], {value: other.load(), other: value.load()}):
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
            if upload_of(value) and value.load().is_floating_point()
        ]

    @staticmethod
    def _upload_places(values: Iterable[Value]) -> list[str]:
        return list(dict.fromkeys(map(_upload_place, filter(None, map(upload_of, values)))))

    def _without_effect(self, node: Node) -> Blame | None:
        """Blame an earlier call that leaves an operand as it was, where the reference goes on to change it."""
        for operand in node.inputs:
            value, idle = moves_to(operand)[-1], None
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
        if node.exact_call and node.exact_call.record.kind == "basic" and any(map(upload_of, node.inputs)):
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


def _is_same_call(node: Node, other: Node) -> bool:
    return bool(node.call and other.call and node.call.variation == other.call.variation)


def find_blame(graph: MatchedGraph, divergence: Divergence) -> Blame:
    """Return the call to blame for a divergence, with its cause where a test shows one."""
    with torch.no_grad():
        return _Search(graph, divergence).blame()
