"""How far a port with no culprit is shown to agree with its reference, where one of the two goes further."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from opvary.programs.live.divergence import sample_by_line
from opvary.programs.live.graph import Node, ancestors, descendants, describe, is_copy, place_of
from opvary.programs.live.intent import Intent
from opvary.programs.live.matches import MatchedGraph


class Extent(NamedTuple):
    """The last call that agrees with the reference, and what happens after it."""

    last: Node
    rest: str


def find_extent(graph: MatchedGraph, agreeing: Sequence[Node], *, is_whole: bool) -> Extent | None:
    """Return where the agreement ends, or None if the port and the reference end together.

    `agreeing` are results that are right although they have no match. Unless the graph `is_whole`, it holds only
    the start of the program.
    """
    verified = graph.verified().union(ancestors(*agreeing))
    calls = [node for node in graph.port if node.is_arithmetic and node in verified]
    if not calls:
        return None
    if not is_whole:
        return Extent(calls[-1], "its later calls were not compared")
    if extra := _first_extra_call(graph, calls):
        assert extra.call
        before = [node for node in ancestors(extra) if node.is_arithmetic and node in verified]
        rest = f"the port goes on with {extra.call.op} at {place_of(extra)}, which the reference has no match for"
        return Extent((before or calls)[-1], rest)
    results = [node for node in graph.downloads() if graph.is_computed(node)]
    for result in sample_by_line(results) or calls[-1:]:
        if omitted := _first_omitted_step(graph, result):
            last = [node for node in ancestors(result) if node.is_arithmetic][-1]
            return Extent(last, f"the port stops there, and the reference goes on with {describe(omitted)}")
    return None


def _first_extra_call(graph: MatchedGraph, verified: Sequence[Node]) -> Node | None:
    """Return the first call that leads to no match, unless it repeats a right line on other inputs, as a warm-up does."""
    lines = {node.call.place for node in verified if node.call}
    later, known = set(descendants(*verified)), set(verified)
    others = (node for node in graph.port if node.is_arithmetic and node not in known)
    return next(
        (node for node in others if node in later or (node.call and node.call.place not in lines)), None
    )


def _first_omitted_step(graph: MatchedGraph, result: Node) -> Node | None:
    """Return the op with which the reference goes on from a result, unless the program compares the two there."""
    match = graph.match(result.outputs[0]) if result.outputs else None
    if match is None or Intent(graph, result).is_confirmed:
        return None
    remaining = [node for node in graph.steps_after(match.values) if node not in graph.entered]
    # Outside a module, steps that lead only to numbers or indices, as in `expected.abs().max()`, are for display.
    ends = [
        node
        for node in remaining
        for output in node.outputs[:1]
        if output.size > 1
        and output.load().is_floating_point()
        and (node.is_held or not graph.consumers(output))
    ]
    useful = set(ancestors(*ends))
    for node in remaining:
        assert node.step
        computes = node in useful and node.record.kind not in ("exact", "fill")
        if not is_copy(node) and (node.step.module or node.record.has_products or computes):
            return node
    return None
