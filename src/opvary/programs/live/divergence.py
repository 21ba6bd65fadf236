"""Finding where a port and its reference part ways, from the results that the port downloads."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from opvary.data.tensor import TILE
from opvary.groups import group_by
from opvary.programs.live.fingerprints import EXACT, aligned_error
from opvary.programs.live.graph import (
    Node,
    Value,
    ancestors,
    descendants,
    describe,
    is_pointwise,
    origin_of,
    reachable,
)
from opvary.programs.live.intent import Intent, is_held
from opvary.programs.live.matches import MISTAKE_GROWTH, TOLERANCE, MatchedGraph
from opvary.programs.live.replay import relative_error

# At this error, half of one tensor's variance is still the other's.
RELATED = math.sqrt(0.5)
_MAX_COUNTERPARTS = _SUSPECTS_TRACED = 64
_FIRST_REPEATS = 8


@dataclass(frozen=True)
class Divergence:
    """A result that the reference does not have, and the calls that may have spoiled it."""

    result: Node  # its download
    expected: Value  # the reference's result
    error: float
    # The arithmetic calls since the last match, in order. There are none if only the order differs.
    suspects: list[Node]
    first: Node  # the one that the others follow from
    tolerance: float
    cause: str | None = None  # if it is known without a search


def _are_alike(result: Value, expected: Value) -> bool:
    """Return whether two tensors have the same kind of dtype, and the same size or the same rows."""
    if result.load().is_floating_point() != expected.load().is_floating_point():
        return False
    if result.size == expected.size or not (result.shape and expected.shape):
        return result.size == expected.size
    width = expected.shape[-1]
    return width > 1 and result.shape[-1] in (width, width + -width % TILE)


def sample_by_line(results: Sequence[Node]) -> list[Node]:
    """Thin out the results of a loop, since following one may take a walk through the whole graph.

    Of each line, this keeps the first ones, the last, and those whose number is a power of two.
    """
    kept: set[Node] = set()
    for repeats in group_by(
        results, lambda node: node.call and (node.call.place, node.call.callers)
    ).values():
        kept.update(repeats[:_FIRST_REPEATS], repeats[-1:])
        kept.update(repeats[2**power - 1] for power in range(len(repeats).bit_length()))
    return [node for node in results if node in kept]


class Results:
    """The results that a port computes and downloads, each set against the reference."""

    def __init__(self, graph: MatchedGraph, *, has_finished: bool) -> None:
        self._graph, self._has_finished = graph, has_finished
        self._results = list(filter(graph.is_computed, graph.downloads()))
        self._verified = graph.verified()
        matches = (graph.match(result.outputs[0]) for result in self._results)
        self._downloaded = {origin_of(value) for match in matches if match for value in match.values}
        self.agreeing: list[
            Node
        ] = []  # those that the index misses, but that equal a tensor of the reference
        self._without_counterpart: list[tuple[Node, list[Node], list[Value]]] = []

    @property
    def are_verified(self) -> bool:
        """Whether there are results, and the reference has them all."""
        return bool(self._results) and self._verified.issuperset(self._results)

    def first_divergence(self) -> Divergence | None:
        """Return the first result that differs from the reference's."""
        graph = self._graph
        followed = set(sample_by_line([result for result in self._results if result not in self._verified]))
        for result in self._results:
            if result in self._verified:
                if divergence := self._misarranged_result(result):
                    return divergence
                continue
            if result not in followed:
                continue
            suspects = self._suspects(result, self._verified, TOLERANCE)
            errors = self._counterparts(result, suspects)
            if errors is None:
                self.agreeing.append(result)
                continue
            if found := self._expected_result(result, suspects, errors):
                expected, error = found
                # The first difference may have been too small to count, and have grown since.
                tolerance = min(max(error / MISTAKE_GROWTH, 4 * EXACT), TOLERANCE)
                suspects = self._suspects(result, graph.verified(tolerance), tolerance) or suspects
                graph.reproduced = graph.reproduced_within(tolerance)
                return Divergence(result, expected, error, suspects, self._first_of(suspects), tolerance)
            if divergence := self._overrun_result(result, suspects):
                return divergence
            self._without_counterpart.append((result, suspects[:_SUSPECTS_TRACED], list(errors)))
        right = sample_by_line([result for result in self._results if result in self._verified])
        return next(filter(None, map(self._unfinished_result, right)), None)

    def first_lost_call(self) -> Node | None:
        """Return the call from which nothing matches, if the reference goes on from there to a result of its own.

        Ask after `first_divergence` has found none: no tensor of the reference is then a result's counterpart.
        """
        verified_lines = {node.call.place for node in self._verified if node.call}
        for result, suspects, candidates in self._without_counterpart:
            if not (suspects and candidates):
                continue
            first, value = self._first_of(suspects), result.outputs[0]
            is_warm_up = not self._starts_from_shared_input(first) and all(
                node.call.place in verified_lines for node in suspects if node.call
            )
            is_float = value.load().is_floating_point()
            # Each side may end in a step of its own, such as sampling or a loss.
            ends = [
                end
                for end in filter(self._graph.is_result, candidates)
                if end.load().is_floating_point() == is_float
                and (end.size == value.size or (self._graph.has_match and end.size > 1))
            ]
            if not is_warm_up and (
                self._shares_a_product(suspects) or any(self._shares_operands(suspects, end) for end in ends)
            ):
                return first
        return None

    def _users_by_operand(self, suspects: Sequence[Node]) -> list[set[Node]]:
        operands = {operand for node in suspects[:_SUSPECTS_TRACED] for operand in node.inputs}
        return list(filter(None, map(self._graph.users_of, operands)))

    def _shares_a_product(self, suspects: Sequence[Node]) -> bool:
        """Return whether the reference has a layer on these calls' operands that the port has not reproduced."""
        users = self._users_by_operand(suspects)
        is_shared = any(user.record.has_products for group in users for user in group)
        return is_shared and (len(users) > 1 or not self._graph.has_match)

    def _shares_operands(self, suspects: Sequence[Node], output: Value) -> bool:
        """Return whether a tensor of the reference comes from several operands of these calls."""
        sources = set(ancestors(output.node)) if output.node else set()
        return sum(not users.isdisjoint(sources) for users in self._users_by_operand(suspects)) > 1

    def _counterparts(self, result: Node, suspects: Sequence[Node]) -> dict[Value, float] | None:
        """Return the reference's tensors that a result may be meant to equal, with its error against each.

        Return None if it does equal one.
        """
        graph, value = self._graph, result.outputs[0]
        starts = {*self._roots(suspects), *suspects[:_SUSPECTS_TRACED]}
        following = graph.following(user for start in starts for user in graph.frontier(start))
        remaining = [node for node in reversed(following) if node not in graph.reproduced]
        inputs = set(ancestors(result)) if remaining else set()
        candidates = [
            output
            for node in remaining
            if node not in inputs
            for output in node.outputs
            if not output.is_inner and (output.size == value.size or graph.is_result(output))
        ]
        candidates.sort(key=lambda output: (not graph.is_result(output), output.size != value.size))
        tensor = value.load()
        errors = {output: aligned_error(tensor, output.load()) for output in candidates[:_MAX_COUNTERPARTS]}
        agreeing = [output for output, error in errors.items() if error <= graph.tolerance_of(value)]
        may_be_padded = any(size % TILE == 0 for size in value.shape[:-1])
        if any(output.size >= value.size or may_be_padded for output in agreeing):
            return None
        return {output: error for output, error in errors.items() if output not in agreeing}

    def _expected_result(
        self, result: Node, suspects: Sequence[Node], errors: dict[Value, float]
    ) -> tuple[Value, float] | None:
        """Return the reference's tensor that a result was meant to equal, and the error.

        Without one, the port may have computed something that the reference did not, as in a warm-up run.
        """
        graph, value, roots = self._graph, result.outputs[0], self._roots(suspects)
        for output in sorted(errors, key=errors.__getitem__):
            if errors[output] < RELATED:
                is_meant = (
                    graph.has_match
                    or self._has_twin_op(roots)
                    or self._shares_a_product(suspects)
                    or self._shares_operands(suspects, output)
                )
            else:  # unrelated values are a mistake only if all else says that the two were meant to be equal
                is_meant = (
                    graph.is_result(output)
                    and _are_alike(value, output)
                    and any(map(self._starts_from_shared_input, roots))
                    and (graph.has_match or (output.size == value.size and self._has_twin_op(roots)))
                    and not self._follows_from_downloads(output)
                )
            if is_meant:
                return output, errors[output] if math.isfinite(errors[output]) else 1.0
        return None

    def _follows_from_downloads(self, output: Value) -> bool:
        """Return whether a tensor comes only from results that the port got right, as `expected.abs()` may."""
        assert output.node
        nodes = reachable([output.node], lambda node: set(node.parents) - self._graph.reproduced)
        origins = {origin_of(value) for node in nodes for value in node.inputs if value.size > 1} - set(nodes)
        return bool(origins) and origins <= self._downloaded

    def _is_meant_to_equal(self, intent: Intent, end: Value) -> bool:
        if intent.is_compared_with([end]):
            return True
        return self._has_finished and intent.is_presented_with(end, is_only_result=len(self._results) == 1)

    def _overrun_result(self, result: Node, suspects: Sequence[Node]) -> Divergence | None:
        """Return a divergence if the port reaches the reference's result, and then takes a step too many."""
        graph, value = self._graph, result.outputs[0]
        if not suspects or self._downloaded:
            return None
        first = self._first_of(suspects)
        matches = (
            graph.match(operand)
            for operand in first.inputs
            if operand.node and graph.is_computed(operand.node)
        )
        intent = Intent(graph, result)
        # A port may well add a head, or turn logits into probabilities.
        is_short = all(is_pointwise(node) and not node.record.gives_probabilities for node in suspects)
        for end in (end for match in matches if match for end in match.covered if _are_alike(value, end)):
            is_last = graph.is_result(end) and all(user.is_movement for user in graph.consumers(end))
            if intent.is_compared_with([end]) or (
                is_last and (is_short or self._is_meant_to_equal(intent, end))
            ):
                error = aligned_error(value.load(), end.load())
                if graph.tolerance_of(value) < error < math.inf:
                    cause = "the reference ends before this call"
                    return Divergence(result, end, error, list(suspects), first, TOLERANCE, cause=cause)
        return None

    def _unfinished_result(self, result: Node) -> Divergence | None:
        """Return a divergence if a result is right, but lacks the reference's last steps, such as a residual."""
        graph, value = self._graph, result.outputs[0]
        match = graph.match(value)
        if match is None or (intent := Intent(graph, result)).is_confirmed:
            return None
        remaining = graph.steps_after(match.covered)
        omitted = next((node for node in remaining if not node.is_movement), None)
        sources = (source.node for source in graph.sources(value))
        last = next((node for node in sources if node and node.is_arithmetic), None)
        if not (omitted and omitted.step and last):
            return None
        later = descendants(*(node for node in descendants(*last.children) if node.is_arithmetic))
        if not set(self._results).isdisjoint(later):
            return None
        # A reference may well cover more layers than the port, or go on to prepare its result for display.
        reached = set(map(origin_of, match.values))
        is_last_step = (
            omitted.step.module or omitted.record.ends_layers or omitted.record.kind == "normalization"
        )
        is_short = is_last_step and not any(
            node.record.kind == "softmax" or node.record.has_products
            for node in remaining
            if node not in reached
        )
        for end in (end for node in reversed(remaining) for end in node.outputs[:1]):
            if end.size != value.size or not _are_alike(value, end):
                continue
            is_final = all(user.is_movement for user in graph.consumers(end))
            is_discarded = is_held(match.values) and not is_held([end])
            if self._is_meant_to_equal(intent, end) or (is_short and is_final and not is_discarded):
                error = aligned_error(value.load(), end.load())
                if not graph.tolerance_of(value) < error < math.inf:
                    return None
                cause = f"the port stops here, and the reference goes on with {describe(omitted)}"
                if all(reached.lacks for reached in match.values):
                    cause = f"the {match.values[0].lacks} is missing"
                return Divergence(result, end, error, [last], last, TOLERANCE, cause=cause)
        return None

    def _suspects(self, result: Node, verified: set[Node], tolerance: float) -> list[Node]:
        """Return the arithmetic calls between a result and the last tensors that match."""

        def unmatched_sources(node: Node) -> Iterator[Node]:
            for value in node.inputs:
                source = value.node
                if (
                    source is None
                    or not self._graph.is_computed(source)
                    or self._graph.match(value, tolerance)
                ):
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
        on_path = (root for root in roots if any(self._graph.is_computed(parent) for parent in root.parents))
        return next(on_path, None) or next(filter(self._graph.frontier, roots), roots[0])

    def _starts_from_shared_input(self, root: Node) -> bool:
        """Return whether a call takes activations that the reference has too, unlike those of a warm-up run."""
        return any(map(self._graph.is_computed, root.parents)) or any(
            map(self._graph.users_of, root.inputs[:1])
        )

    def _has_twin_op(self, roots: Sequence[Node]) -> bool:
        """Return whether one op of the reference takes two operands of one of these calls, or its only one."""
        for root in roots:
            users = [self._graph.users_of(operand) for operand in root.inputs]
            if any(
                sum(user in group for group in users) >= min(2, len(users)) for user in set().union(*users)
            ):
                return True
        return False

    def _misarranged_result(self, result: Node) -> Divergence | None:
        """Return a divergence if a result has the reference's values and shape, but stays in another order."""
        value = result.outputs[0]
        expected = self._graph.misarranged(value)
        if not isinstance(expected, Value) or not self._graph.is_result(expected):
            return None
        if value.load().squeeze().shape != expected.load().squeeze().shape:
            return None
        for node in reachable(result.children, lambda node: set(node.children) - self._graph.comparisons):
            if node.call or any(self._graph.misarranged(output) is False for output in node.outputs):
                return None
        error = relative_error(value.load(), expected.load())
        return Divergence(result, expected, error, [], result, TOLERANCE)
