"""Matching the tensors of the replayed port to those of the replayed reference."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property

from torch import Tensor

from opvary.programs.live.fingerprints import Match, ValueIndex, arrangements, is_chance_match
from opvary.programs.live.graph import (
    Node,
    Value,
    ancestors,
    is_copy,
    origin_of,
    reachable,
)
from opvary.programs.live.replay import ROUNDING, relative_error

# A difference of less than one rounding to bfloat16 cannot be what spoils an answer.
TOLERANCE = ROUNDING["bfloat16"]
# How many times the steps between a difference and the answer may enlarge it.
_NOISE_GROWTH = 4
MISTAKE_GROWTH = 16


def _parents(node: Node) -> list[Node]:
    return node.parents


def _is_vector(value: Value) -> bool:
    return sum(size > 1 for size in value.shape) <= 1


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
                self._consumers.setdefault(origin_of(value), []).append(node)
        values = dict.fromkeys(value for node in self.reference for value in node.inputs + node.outputs)
        self.index = ValueIndex([value for value in values if value.size > 1])
        self._matches: dict[Value, Match | None] = {}
        self.folded_factors: set[float] = set()  # those that `accept_multiple` has found

        self._computed = set(
            reachable(filter(lambda node: node.is_arithmetic, self.port), lambda n: n.children)
        )
        self.comparisons = set(reachable(filter(self._is_comparison, self.port), lambda node: node.children))
        self._computed -= self.comparisons
        self._parameters = self._uploaded_vectors()
        self._drop_matches_of_mixtures()
        self.has_match = any(
            value.node for match in self._matches_within(TOLERANCE) for value in match.values
        )
        self.reproduced = self.reproduced_within(TOLERANCE)

    def _uploaded_vectors(self) -> set[Node | int | None]:
        """Return the origins of the biases and such that the port uploads."""
        uploads = [node for node in self.port if node.call and node.call.role == "upload"]
        origins = set()
        for value in (value for node in uploads for value in node.inputs if _is_vector(value)):
            if not (value.node and value.node.is_port):
                sources = self.sources(value)
                origins |= set(map(origin_of, sources)) if all(map(_is_vector, sources)) else set()
        return origins

    def _drop_matches_of_mixtures(self) -> None:
        """Keep a wrong tensor that is joined to a right one from passing for its padding."""
        mixtures: set[Node] = set()
        for node in filter(self.is_computed, self.port):
            parts = [value for value in node.inputs if value.node in self._computed]
            is_mixed = node.is_movement and len({self.match(value) is None for value in parts}) > 1
            if not is_mixed and mixtures.isdisjoint(node.parents):
                continue
            for value in node.outputs:
                match = self.match(value)
                if match is None or match.has_other_rows:
                    self._matches[value] = None
                    mixtures.add(node)

    def find_multiple(
        self, value: Value, factor: float, tolerance: float, tensor: Tensor | None = None
    ) -> Match | None:
        """Return the match of a tensor that is one of the reference's times `factor`."""
        tensor = value.load() if tensor is None else tensor
        match = self.find(value, tensor / factor, self.tolerance_of(value, tolerance))
        is_whole = match and not match.has_other_rows and not all(other.lacks for other in match.values)
        return match if is_whole else None

    def accept_multiple(self, value: Value, factor: float, tolerance: float) -> bool:
        """From now on, let a tensor match if it is right but for `factor`. Return whether it is."""
        if match := self.find_multiple(value, factor, tolerance):
            self._matches[value] = match
            self.folded_factors.add(factor)
        return match is not None

    def _matches_within(self, tolerance: float) -> Iterator[Match]:
        for node in filter(self.is_computed, self.port):
            yield from filter(None, (self.match(value, tolerance) for value in node.outputs))

    def reproduced_within(self, tolerance: float) -> set[Node]:
        """Return the reference's ops that lead to a tensor that the port has too."""
        covered = {value for match in self._matches_within(tolerance) for value in match.covered}
        nodes = []
        for value in covered:
            if value.node:
                nodes += value.node.parents if value.is_inner else [value.node]
        reproduced = set(reachable(nodes, _parents))
        covered.update(value for node in reproduced for value in node.inputs)
        # One right chunk of a fused projection does not account for its other chunks.
        chunked = {
            value.node
            for node in self.reference
            for value in node.inputs
            if value.node and value not in covered
            for whole in value.node.outputs[:1]
            if value.size < whole.size and whole not in covered
        }
        return reproduced.difference(reachable(chunked, lambda node: node.parents if is_copy(node) else ()))

    @cached_property
    def entered(self) -> set[Node]:
        """The reference's ops that lead to a tensor of which the port has at least a part, such as the last row."""
        values = {value for match in self._matches_within(TOLERANCE) for value in match.values}
        return set(ancestors(*(value.node for value in values if value.node and not value.is_inner)))

    def is_computed(self, node: Node) -> bool:
        """Return whether a node's values come from arithmetic on the device."""
        return node in self._computed

    def tolerance_of(self, value: Value, tolerance: float = TOLERANCE) -> float:
        return tolerance + _NOISE_GROWTH * value.noise

    def match(self, value: Value, tolerance: float = TOLERANCE) -> Match | None:
        if value not in self._matches:
            self._matches[value] = self.find(value, value.load(), self.tolerance_of(value))
        match = self._matches[value]
        return match if match and match.distance <= self.tolerance_of(value, tolerance) else None

    def find(self, value: Value, tensor: Tensor, tolerance: float) -> Match | None:
        """Look up a tensor that stands for one of the port's."""
        match = self.index.find(tensor, tolerance)
        if match is None or value.node not in self._computed:
            return match
        # Rows of zeros come out of a layer as its bias, and a softmax of one element is 1. Neither shows anything.
        is_bias = all(
            origin_of(other) in self._parameters and other.size < value.size for other in match.values
        )
        if is_bias or tensor.min() == tensor.max() or is_chance_match(tensor, match, tolerance):
            return None
        return match

    def _is_comparison(self, node: Node) -> bool:
        """Return whether a torch op takes a result of the port together with one of the reference."""
        if node.step is None or node.is_movement:
            return False
        sizes = {value.size for value in node.inputs if value.node and value.node.is_port}
        return any(
            value.node and not value.node.is_port and value.size in sizes and self.is_result(value)
            for value in node.inputs
        )

    def is_result(self, value: Value) -> bool:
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

    def sources(self, value: Value) -> list[Value]:
        """Return a tensor, and those from which it was moved or was prepared on the host."""
        if value.node is None or value.node.is_arithmetic:
            return [value]
        nodes = reachable([value.node], lambda node: (p for p in node.parents if not p.is_arithmetic))
        return [value, *(source for node in reversed(nodes) for source in node.inputs)]

    def users_of(self, operand: Value) -> set[Node]:
        """Return the reference's ops that use an operand of the port, and that the port has not reproduced."""
        shared = self.sources(operand)
        preparing = {value.node for value in shared}  # such as the ops that initialize a weight
        for value in list(shared):
            is_on_host = value.node is not None and not value.node.is_port
            if not is_on_host and (match := self.match(value)):
                shared += match.values
        users = {user for value in shared if origin_of(value) is not None for user in self.consumers(value)}
        return users - self.reproduced - preparing

    def consumers(self, value: Value) -> list[Node]:
        if value.is_inner and value.node:
            return [value.node]
        return self._consumers.get(origin_of(value), [])

    def frontier(self, node: Node) -> list[Node]:
        """Return the reference's next ops from where a call of the port stands, the likeliest first."""
        users = [self.users_of(operand) for operand in node.inputs]
        return sorted(
            set().union(*users), key=lambda user: (-sum(user in group for group in users), user.position)
        )

    def following(self, frontier: Iterable[Node]) -> list[Node]:
        return reachable(frontier, lambda node: filter(self._is_reference.__contains__, node.children))

    def steps_after(self, values: Iterable[Value]) -> list[Node]:
        """Return the ops by which the reference goes on from these tensors, but for those that the port has too."""
        users = {user for value in values for user in self.consumers(value)} - self.reproduced
        return [node for node in self.following(users) if node not in self.reproduced]

    def misarranged(self, value: Value) -> Value | bool:
        """Return the reference's tensor with the same values and shape, if its order is another.

        Otherwise return whether the order is unknown, because the reference has no tensor of that shape.
        """
        tensor = value.load().squeeze()
        twins = [
            twin
            for twin in self.index.twins(tensor, self.tolerance_of(value, TOLERANCE / MISTAKE_GROWTH))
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
