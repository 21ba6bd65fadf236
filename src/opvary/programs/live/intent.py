"""What a program does with a downloaded result, which shows the tensor of the reference that it should equal."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from opvary.programs.live.graph import Node, Value, origin_of, reachable
from opvary.programs.live.matches import MatchedGraph


def _keeps_values(node: Node) -> bool:
    """Return whether a torch op passes on all the floats that it is given, as a cast or `stack` does."""
    if node.step is None or node.is_movement:
        return node.step is not None
    if node.record.kind not in ("exact", "fill") or not node.outputs:
        return False
    output = node.outputs[0]
    return all(output.size >= value.size for value in node.inputs) and output.load().is_floating_point()


def _copies_of(values: Iterable[Value]) -> list[Node]:
    """Return the nodes that give the program these tensors, or copies of them."""
    sources = (value.node for value in values if value.node and not value.is_inner)
    return reachable(sources, lambda node: filter(_keeps_values, node.children))


def _is_exported(values: Iterable[Value]) -> bool:
    return any(node.is_exported for node in _copies_of(values))


def is_held(values: Iterable[Value]) -> bool:
    """Return whether the program returns one of these tensors, or still has it when the check ends."""
    return any(node.is_held for node in _copies_of(values))


class Intent:
    """The evidence about one result of the port."""

    def __init__(self, graph: MatchedGraph, result: Node) -> None:
        self._result = result.outputs[0]
        uses = reachable(result.children, lambda node: node.children if node.step else ())
        self._is_only_copied = all(map(_keeps_values, uses))
        steps = [node for node in uses if node.step]
        operands = (value for node in steps for value in node.inputs if value.size == self._result.size)
        self._compared = set(map(origin_of, operands))
        # A helper may change both sides alike, as by subtracting their means.
        forms = [self._result]
        forms += [value for node in filter(graph.is_computed, steps) for value in node.outputs[:1]]
        self._forms = [value for value in forms if value.size == self._result.size]
        # The reference's tensors that it does equal.
        self._equals = [
            other for match in filter(None, map(graph.match, self._forms)) for other in match.values
        ]

    def is_compared_with(self, others: Sequence[Value]) -> bool:
        """Return whether the program gives the result and one of these to a torch op, or both to numpy."""
        if not self._compared.isdisjoint(_copies_of(others)):
            return True
        return _is_exported(self._forms) and _is_exported(others)

    @property
    def is_confirmed(self) -> bool:
        """Whether the program compares the result with a tensor that it does equal."""
        return self.is_compared_with(self._equals)

    def is_presented_with(self, end: Value, *, is_only_result: bool) -> bool:
        """Return whether a finished program leaves the result and `end` to be compared, by its caller or by opvary.

        That is so if it keeps both, and nothing that the result does equal. It is so too if the result equals
        only what a module never returns, and that module returns `end`.
        """
        is_used = _is_exported([self._result]) or not self._is_only_copied
        if is_used or end.size != self._result.size or is_held(self._equals):
            return False
        if is_held([self._result]) and is_held([end]):
            return True
        is_returned = bool(end.node and end.node.step and end.node.step.module and not end.node.is_internal)
        is_hidden = bool(self._equals) and all(node.is_internal for node in _copies_of(self._equals))
        return is_only_result and is_returned and is_hidden
