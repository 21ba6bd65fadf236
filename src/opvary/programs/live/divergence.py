"""Matching the replayed port to the replayed reference, and finding where the two part ways."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from torch import Tensor

from opvary.data.tensor import TILE
from opvary.programs.live.fingerprints import EXACT, Match, ValueIndex, aligned_error, arrangements
from opvary.programs.live.replay import ROUNDING, Node, Value, reachable, relative_error

# A difference of less than one rounding to bfloat16 cannot be what spoils an answer.
TOLERANCE = ROUNDING["bfloat16"]
# How many times the steps between a difference and the answer may enlarge it.
_NOISE_GROWTH, _MISTAKE_GROWTH = 4, 16
# At this error, half of one tensor's variance is still the other's.
RELATED = math.sqrt(0.5)
_MAX_COUNTERPARTS = 64


@dataclass(frozen=True)
class Divergence:
    """A result that the reference does not have, and the calls that may have spoiled it."""

    result: Node  # its download
    expected: Value  # the reference's result
    error: float
    suspects: list[
        Node
    ]  # the arithmetic calls since the last match, in order; none if only the order differs
    first: Node  # the one that the others follow from
    tolerance: float


def _origin(value: Value) -> Node | int | None:
    return value.node or value.leaf


def _are_alike(result: Value, expected: Value) -> bool:
    """Return whether two tensors have the same kind of dtype, and the same size or the same rows."""
    if result.load().is_floating_point() != expected.load().is_floating_point():
        return False
    if result.size == expected.size or not (result.shape and expected.shape):
        return result.size == expected.size
    width = expected.shape[-1]
    return width > 1 and result.shape[-1] in (width, width + -width % TILE)


def _parents(node: Node) -> list[Node]:
    return node.parents


def _reference_nodes(nodes: Sequence[Node]) -> list[Node]:
    """Return the torch ops that do more than prepare the port's uploads."""
    ends = [
        node
        for node in nodes
        if not node.is_port
        and (not node.children or any(child.is_port and child.step for child in node.children))
    ]
    return reachable(ends, _parents)


class MatchedGraph:
    """A replay in which each tensor of the port is looked up in the reference."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        self.port = [node for node in nodes if node.is_port]
        self.reference = _reference_nodes(nodes)
        self._is_reference = set(self.reference)
        self._consumers: dict[Node | int | None, list[Node]] = {}
        for node in self.reference:
            for value in node.inputs:
                self._consumers.setdefault(_origin(value), []).append(node)
        values = dict.fromkeys(value for node in self.reference for value in node.inputs + node.outputs)
        self.index = ValueIndex([value for value in values if value.size > 1])
        self._matches: dict[Value, Match | None] = {}

        self._computed = set(
            reachable(filter(lambda node: node.is_arithmetic, self.port), lambda n: n.children)
        )
        self._comparisons = set(reachable(filter(self._is_comparison, self.port), lambda node: node.children))
        self._computed -= self._comparisons
        self.has_match = any(
            value.node for match in self._matches_within(TOLERANCE) for value in match.values
        )
        self.reproduced = self._reproduced(TOLERANCE)

    def _matches_within(self, tolerance: float) -> Iterator[Match]:
        for node in filter(self.is_computed, self.port):
            yield from filter(None, (self.match(value, tolerance) for value in node.outputs))

    def _reproduced(self, tolerance: float) -> set[Node]:
        """Return the reference's ops that lead to a tensor that the port has too."""
        nodes = []
        for match in self._matches_within(tolerance):
            for value in match.covered:
                if value.node:
                    nodes += value.node.parents if value.is_inner else [value.node]
        return set(reachable(nodes, _parents))

    def is_computed(self, node: Node) -> bool:
        """Return whether a node's values come from arithmetic on the device."""
        return node in self._computed

    def tolerance_of(self, value: Value, tolerance: float = TOLERANCE) -> float:
        return tolerance + _NOISE_GROWTH * value.noise

    def match(self, value: Value, tolerance: float = TOLERANCE) -> Match | None:
        if value not in self._matches:
            self._matches[value] = self.index.find(value.load(), self.tolerance_of(value))
        match = self._matches[value]
        return match if match and match.distance <= self.tolerance_of(value, tolerance) else None

    def _is_comparison(self, node: Node) -> bool:
        """Return whether a torch op takes a result of the port together with one of the reference."""
        if node.step is None or node.is_movement:
            return False
        sizes = {value.size for value in node.inputs if value.node and value.node.is_port}
        return any(
            value.node and not value.node.is_port and value.size in sizes and self._is_result(value)
            for value in node.inputs
        )

    def _is_result(self, value: Value) -> bool:
        """Return whether the reference computes nothing more from a tensor than copies and summaries."""
        return not value.is_inner and all(
            child.is_movement or all(output.size < value.size for output in child.outputs)
            for child in self._consumers.get(value.node, ())
        )

    def verified(self, tolerance: float = TOLERANCE) -> set[Node]:
        """Return the calls that lead to a match. A port may reach the reference's values in any way."""
        matched = []
        for node in filter(self.is_computed, self.port):
            if any(self.match(value, tolerance) for value in node.outputs) and not (
                node.step and self._has_unmatched_sibling(node, tolerance)
            ):
                matched.append(node)
        return set(reachable(matched, _parents))

    def _has_unmatched_sibling(self, node: Node, tolerance: float) -> bool:
        """Return whether a host op picks one right part of a result, such as one user's, beside a wrong one."""
        shape = node.outputs[0].shape
        return any(
            value.shape == shape and not self.match(value, tolerance)
            for parent in node.parents
            for sibling in parent.children
            if parent.is_port and sibling.step and sibling.is_movement
            for value in sibling.outputs
        )

    def downloads(self) -> list[Node]:
        return [node for node in self.port if node.call and node.call.role == "download" and node.outputs]

    def first_divergence(self) -> Divergence | None:
        """Return the first result of the port that differs from the reference's."""
        verified = self.verified(TOLERANCE)
        for result in filter(self.is_computed, self.downloads()):
            if result in verified:
                if divergence := self._misarranged_result(result):
                    return divergence
                continue
            suspects = self._suspects(result, verified, TOLERANCE)
            if found := self._expected_result(result, suspects):
                expected, error = found
                # The first difference may have been too small to count, and have grown since.
                tolerance = min(max(error / _MISTAKE_GROWTH, 4 * EXACT), TOLERANCE)
                suspects = self._suspects(result, self.verified(tolerance), tolerance) or suspects
                self.reproduced = self._reproduced(tolerance)
                return Divergence(result, expected, error, suspects, self._first_of(suspects), tolerance)
        return None

    def _suspects(self, result: Node, verified: set[Node], tolerance: float) -> list[Node]:
        """Return the arithmetic calls between a result and the last tensors that match."""

        def unmatched_sources(node: Node) -> Iterator[Node]:
            for value in node.inputs:
                source = value.node
                if source is None or source not in self._computed or self.match(value, tolerance):
                    continue
                # One right slice of a fused projection does not clear its other slices.
                is_sliced = node.is_movement and all(output.size < value.size for output in node.outputs)
                if not source.is_arithmetic or source not in verified or is_sliced:
                    yield source

        return [node for node in reachable([result], unmatched_sources) if node.is_arithmetic]

    def _roots(self, suspects: Sequence[Node]) -> list[Node]:
        later = set(reachable((child for node in suspects for child in node.children), lambda n: n.children))
        return [node for node in suspects if node not in later]

    def _first_of(self, suspects: Sequence[Node]) -> Node:
        """Return the first suspect on the path of the activations, as against one that builds a mask."""
        roots = self._roots(suspects)
        on_path = (root for root in roots if any(parent in self._computed for parent in root.parents))
        return next(on_path, None) or next(filter(self.frontier, roots), roots[0])

    def sources(self, value: Value) -> list[Value]:
        """Return a tensor, and those from which it was moved or was prepared on the host."""
        if value.node is None or value.node.is_arithmetic:
            return [value]
        nodes = reachable([value.node], lambda node: (p for p in node.parents if not p.is_arithmetic))
        return [value, *(source for node in reversed(nodes) for source in node.inputs)]

    def users_of(self, operand: Value) -> set[Node]:
        """Return the reference's ops that use an operand of the port, and that the port has not reproduced."""
        shared = self.sources(operand)
        for value in list(shared):
            is_on_host = value.node is not None and not value.node.is_port
            if not is_on_host and (match := self.match(value)):
                shared += match.values
        users = {user for value in shared if _origin(value) is not None for user in self._users(value)}
        return users - self.reproduced

    def _users(self, value: Value) -> list[Node]:
        if value.is_inner and value.node:
            return [value.node]
        return self._consumers.get(_origin(value), [])

    def frontier(self, node: Node) -> list[Node]:
        """Return the reference's next ops from where a call of the port stands, the likeliest first."""
        users = [self.users_of(operand) for operand in node.inputs]
        return sorted(
            set().union(*users), key=lambda user: (-sum(user in group for group in users), user.position)
        )

    def following(self, frontier: Iterable[Node]) -> list[Node]:
        return reachable(frontier, lambda node: filter(self._is_reference.__contains__, node.children))

    def _expected_result(self, result: Node, suspects: Sequence[Node]) -> tuple[Value, float] | None:
        """Return the reference's tensor that a result was meant to equal, and the error, if it differs.

        Without one, the port computed something that the reference did not, as in a warm-up run.
        """
        value, roots = result.outputs[0], self._roots(suspects)
        frontier = [user for root in roots for user in self.frontier(root)]
        candidates = [
            output
            for node in reversed(self.following(frontier))
            if node not in self.reproduced
            for output in node.outputs
            if not output.is_inner and (output.size == value.size or self._is_result(output))
        ]
        candidates.sort(key=lambda output: (not self._is_result(output), output.size != value.size))
        tensor = value.load()
        errors = {output: aligned_error(tensor, output.load()) for output in candidates[:_MAX_COUNTERPARTS]}
        agreeing = [output for output, error in errors.items() if error <= self.tolerance_of(value)]
        may_be_padded = any(size % TILE == 0 for size in value.shape[:-1])
        if any(output.size >= value.size or may_be_padded for output in agreeing):
            return None
        for output in sorted(errors.keys() - agreeing, key=errors.__getitem__):
            if errors[output] < RELATED:
                return output, errors[output]
            # Unrelated values are a mistake only if all else says that the two were meant to be equal.
            has_evidence = any(map(self._starts_from_shared_input, roots)) and (
                self.has_match or (output.size == value.size and self._has_twin_op(roots))
            )
            if has_evidence and self._is_result(output) and _are_alike(value, output):
                return output, errors[output] if math.isfinite(errors[output]) else 1.0
        return None

    def _starts_from_shared_input(self, root: Node) -> bool:
        """Return whether a call takes activations that the reference has too, unlike those of a warm-up run."""
        return any(map(self.is_computed, root.parents)) or any(map(self.users_of, root.inputs[:1]))

    def _has_twin_op(self, roots: Sequence[Node]) -> bool:
        """Return whether one op of the reference takes two operands of one of these calls, or its only one."""
        for root in roots:
            users = [self.users_of(operand) for operand in root.inputs]
            if any(
                sum(user in group for group in users) >= min(2, len(users)) for user in set().union(*users)
            ):
                return True
        return False

    def misarranged(self, value: Value) -> Value | bool:
        """Return the reference's tensor with the same values and shape, if its order is another.

        Otherwise return whether the order is unknown, because the reference has no tensor of that shape.
        """
        tensor = value.load().squeeze()
        twins = [
            twin
            for twin in self.index.twins(tensor, self.tolerance_of(value, TOLERANCE / _MISTAKE_GROWTH))
            if sorted(size for size in twin.shape if size > 1) == sorted(tensor.shape)
        ]
        for twin in twins:
            if any(self._agree(value, tensor, other) for other in arrangements(twin.load())):
                return False
        return min(reversed(twins), key=lambda twin: twin.is_inner, default=True)

    def _agree(self, value: Value, tensor: Tensor, other: Tensor) -> bool:
        return other.shape == tensor.shape and relative_error(tensor, other) <= self.tolerance_of(value)

    def first_misarranged(self, operand: Value) -> tuple[Value, Value] | None:
        """Return the output of the call that moved an operand's values out of order, and the reference's."""
        found = None
        value = operand
        while value.node and value.node.is_port:
            order = self.misarranged(value)
            if order is False:
                return found
            call, inputs = value.node.exact_call, value.node.inputs
            if isinstance(order, Value) and call and call.record.kind == "basic":  # it only keeps the order
                inputs = [source for source in inputs if source.node and self.is_computed(source.node)]
            elif not value.node.is_movement:
                return None if isinstance(order, Value) else found
            elif isinstance(order, Value):
                found = value, order
            if not inputs:
                return None
            value = max(inputs, key=lambda source: source.size)
        return None

    def _misarranged_result(self, result: Node) -> Divergence | None:
        """Return a divergence if a result has the reference's values and shape, but stays in another order."""
        value = result.outputs[0]
        expected = self.misarranged(value)
        if not isinstance(expected, Value) or not self._is_result(expected):
            return None
        if value.load().squeeze().shape != expected.load().squeeze().shape:
            return None
        for node in reachable(result.children, lambda node: set(node.children) - self._comparisons):
            if node.call or any(self.misarranged(output) is False for output in node.outputs):
                return None
        error = relative_error(value.load(), expected.load())
        return Divergence(result, expected, error, [], result, TOLERANCE)
