"""Comparing a port with the torch reference that its program also computes. See docs/debug-a-port.md."""

from __future__ import annotations

import math
import tempfile
from collections.abc import Collection
from pathlib import Path
from typing import Any

from opvary.data.tensor import BLOCK_FLOATS
from opvary.programs.live.accuracy import ErrorShares, share_out_error, tested_advice
from opvary.programs.live.causes import Blame, find_blame
from opvary.programs.live.divergence import Divergence, Results
from opvary.programs.live.extent import find_extent
from opvary.programs.live.fingerprints import aligned_error
from opvary.programs.live.graph import (
    Node,
    Value,
    ancestors,
    computing_step,
    describe,
    place_of,
    reachable,
)
from opvary.programs.live.matches import MatchedGraph
from opvary.programs.live.reference import TorchRecord
from opvary.programs.live.replay import Replay, drift, relative_error
from opvary.programs.live.store import TensorStore
from opvary.programs.live.trace import Comparison, Culprit, RunOnCopies, Trace
from opvary.verdict.budgets import budget_for
from opvary.words import count, percent, truncated_list

# No op may have a larger error than this, so a call whose rounding moves the answer further has spoiled it.
_LARGEST_BUDGET = budget_for("attention", "bfloat8_b", None).rel_l2
# An answer within the budget of a single elementwise function is not worth a device's time to improve.
_WORTH_A_RERUN = budget_for("function", "bfloat16", None).rel_l2
_RANKED_LINES, _LEAST_SHARE = 3, 0.01
_NAMED_UPLOADS = 4
NO_REFERENCE = (
    "The program computes no torch reference for these calls, so porting mistakes were not checked."
)
_LOST = (
    "The reference works on the same tensors, but none of its results is like the port's. Check that call, "
    "and that both are given the same input."
)
_INCOMPLETE = "only a part of the program's torch work could be replayed and compared"


def compare(trace: Trace, record: TorchRecord, run_on_copies: RunOnCopies | None = None) -> Comparison:
    """Find where a port departs from its reference, or else which of its lines cost the most accuracy."""
    with tempfile.TemporaryDirectory(dir=trace.folder) as folder:
        replay = Replay(trace, record, TensorStore(Path(folder) / "replayed"))
        graph = MatchedGraph(replay.nodes)
        fields: dict[str, Any] = {"errors": _errors_of_matches(graph)}
        results = Results(graph, has_finished=trace.is_complete)
        if divergence := results.first_divergence():
            return _report_divergence(graph, divergence, fields)

        shares = share_out_error(graph.port, list(filter(graph.is_computed, graph.downloads())))
        culprit = _imprecise_culprit(graph, shares, run_on_copies) if graph.has_match else None
        if culprit:
            return Comparison(culprit, True, [], fields)
        if lost := results.first_lost_call():
            assert lost.call
            gap = f"from {lost.call.op} at {place_of(lost)} on, nothing matches its torch reference"
            return Comparison(None, True, [_LOST], fields | {"unmatched_from": lost.call.summary()}, gap)
        extent, gap_in_record = None, None
        if graph.has_match:
            is_whole = trace.is_complete and replay.is_complete
            extent = find_extent(graph, results.agreeing, is_whole=is_whole)
        if extent:
            assert extent.last.call
            fields["agrees_up_to"] = extent.last.call.summary() | {
                "place": place_of(extent.last),
                "then": extent.rest,
            }
        lines = _coverage_lines(graph, results.agreeing, is_to_the_end=extent is None)
        if not replay.is_complete:
            lines.append(f"{_INCOMPLETE.capitalize()}.")
            if graph.has_match and not results.are_verified:
                gap_in_record = _INCOMPLETE
        fields["accuracy"] = _ranked_lines(shares, run_on_copies)
        lines += _ranking_text(fields["accuracy"], shares)
        return Comparison(None, graph.has_match, lines, fields, gap_in_record)


def _coverage_lines(graph: MatchedGraph, agreeing: list[Node], *, is_to_the_end: bool) -> list[str]:
    if not graph.has_match:
        return [NO_REFERENCE]
    calls = [node for node in graph.port if node.is_arithmetic]
    verified = graph.verified().union(ancestors(*agreeing))
    if unverified := [node for node in calls if node not in verified]:
        return [
            f"{len(calls) - len(unverified):,} of {count(len(calls), 'computing call')} agree with the torch "
            f"reference. It has nothing to compare the others with, from {place_of(unverified[0])} on."
        ]
    return ["The port computes what its torch reference does."] if is_to_the_end else []


def _origin_fields(expected: Value | None) -> dict[str, Any]:
    if not (expected and expected.node and expected.node.step):
        return {"module": None, "reference_op": None}
    step = computing_step(expected.node)
    return {"module": step.module, "reference_op": f"aten.{step.op.partition('.')[0]}"}


def _errors_of_matches(graph: MatchedGraph) -> list[dict[str, Any]]:
    """Return the error of each call whose output the reference has."""
    errors = []
    for node in graph.port:
        if node.call and node.call.role == "compute" and node.outputs and graph.is_computed(node):
            match, error = graph.match(node.outputs[0]), drift(node.device_outputs[0], node.outputs[0])
            if match and error is not None:
                total = math.hypot(error, match.distance)
                errors.append(
                    {
                        "call": node.call.index,
                        "error": total,
                        "explained": error,
                        "matches": True,
                        **_origin_fields(match.values[0]),
                    }
                )
    return errors


def _error_before(node: Node, without: Collection[Node] = ()) -> float:
    """Return the largest error among a call's inputs, but for those that come from `without`."""
    pairs = zip(node.device_inputs, node.inputs, strict=True)
    return max((drift(live, value) or 0.0 for live, value in pairs if value.node not in without), default=0.0)


def _error_after(blame: Blame) -> float | None:
    node = blame.seen_at or blame.node
    if blame.expected is None or not node.outputs:
        return None
    stored, expected = node.device_outputs[0].values, blame.expected.load()
    output = stored.load() if stored else node.outputs[0].load()
    if blame.is_misarranged and output.squeeze().shape == expected.squeeze().shape:
        return relative_error(output, expected)
    error = aligned_error(output, expected)
    return error if math.isfinite(error) else None


def _culprit(blame: Blame, before: float, after: float | None, answer_error: float) -> Culprit:
    assert blame.node.call
    subject = "its output"
    if blame.seen_at and blame.seen_at.call:
        subject = f"through it, {blame.seen_at.call.op} at {place_of(blame.seen_at)}"
    message = f"{subject} departs from the torch reference"
    if blame.expected and blame.expected.node:
        message = f"{subject} departs from the reference's {describe(blame.expected.node)}"
    if after is not None:
        message += f": the error is {percent(before)} before this call and {percent(after)} after it"
    if blame.cause:
        message += f". Likely cause: {blame.cause}"
    elif blame.unknown_uploads:
        places = truncated_list(blame.unknown_uploads, _NAMED_UPLOADS)
        message += f". The reference has no tensor like those uploaded at {places}"
    details = {
        "error_before": before,
        "error_after": after,
        "answer_error": answer_error,
        "cause": blame.cause,
    }
    return Culprit("diverges", blame.node.call, message, _origin_fields(blame.expected) | details)


def _report_divergence(graph: MatchedGraph, divergence: Divergence, fields: dict[str, Any]) -> Comparison:
    blame = find_blame(graph, divergence)
    before, after = _error_before(blame.node), _error_after(blame)
    points = {point["call"]: point for point in fields["errors"]}
    for node, expected, error in (
        (divergence.result, divergence.expected, divergence.error),
        (blame.seen_at or blame.node, blame.expected, after),
    ):
        if node.call and error is not None:
            point = {
                "call": node.call.index,
                "error": error,
                "explained": _error_before(node),
                "matches": False,
            }
            points[node.call.index] = point | _origin_fields(expected)
    fields["errors"] = [points[index] for index in sorted(points)]
    line = (
        f"Even without rounding, the result at {place_of(divergence.result)} would be "
        f"{percent(divergence.error)} off the reference's."
    )
    return Comparison(_culprit(blame, before, after, divergence.error), True, [line], fields)


def _imprecise_culprit(
    graph: MatchedGraph, shares: ErrorShares, run_on_copies: RunOnCopies | None
) -> Culprit | None:
    """Return the call whose avoidable rounding alone spoils the answer, if there is one."""
    node = max(shares.shares, key=shares.effect, default=None)
    if node is None or node.call is None or min(shares.effect(node), shares.error) <= _LARGEST_BUDGET:
        return None
    dtype = node.device_outputs[0].dtype
    if dtype not in BLOCK_FLOATS and node.call.outcome != "imprecise":
        return None
    source = f"rounding to {dtype}" if dtype in BLOCK_FLOATS else "this call's imprecision"
    blamed, users = node, []
    if (
        node.call.role == "upload"
    ):  # its own line is often a helper's, and says less than the call that uses it
        source += f" in the upload at {place_of(node)}"
        users = reachable([node], lambda moved: moved.children if moved.is_movement else ())
        blamed = next((user for user in users if user.is_arithmetic), node)
    effect = min(shares.effect(node), shares.error)
    cause = f"{source} puts the answer {percent(effect)} off"
    if advice := tested_advice(node, run_on_copies):
        cause += f"; {advice}"
    match = graph.match(blamed.outputs[0]) if blamed.outputs else None
    after = drift(blamed.device_outputs[0], blamed.outputs[0]) if blamed.outputs else None
    blame = Blame(blamed, match.values[0] if match else None, cause)
    return _culprit(blame, _error_before(blamed, without=users), after, shares.error)


def _ranked_lines(shares: ErrorShares, run_on_copies: RunOnCopies | None) -> list[dict[str, Any]]:
    """Return the lines that add to the answer's error, the largest share first."""
    by_line: dict[tuple[str, int, str], list[Node]] = {}
    for node in shares.shares:
        assert node.call
        by_line.setdefault((node.call.file, node.call.line, node.call.op), []).append(node)
    totals = {line: sum(shares.shares[node] for node in nodes) for line, nodes in by_line.items()}
    ranked = []
    for rank, (file, line, op) in enumerate(sorted(totals, key=totals.__getitem__, reverse=True)):
        nodes, share = by_line[file, line, op], totals[file, line, op]
        if share < _LEAST_SHARE:
            break
        rerun = run_on_copies if rank == 0 and shares.error > _WORTH_A_RERUN else None
        advice = tested_advice(max(nodes, key=shares.effect), rerun) if rank < _RANKED_LINES else None
        ranked.append(
            {"file": file, "line": line, "op": op, "calls": len(nodes), "share": share, "advice": advice}
        )
    return ranked


def _ranking_text(ranked: list[dict[str, Any]], shares: ErrorShares) -> list[str]:
    if not ranked:
        return []
    lines = [f"Rounding puts the results {percent(shares.error)} off. These lines add the most:"]
    for entry in ranked[:_RANKED_LINES]:
        text = f"  {min(entry['share'], 1):4.0%}  {Path(entry['file']).name}:{entry['line']}  {entry['op']}"
        lines.append(f"{text}: {entry['advice']}" if entry["advice"] else text)
    return lines
