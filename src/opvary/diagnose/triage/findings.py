"""What is known about one group of failures, and how it is shown. Nothing here imports torch."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from opvary.data.failures import FailureGroup
from opvary.data.result import Result
from opvary.data.signature import op_family
from opvary.data.triage_file import ErrorMap, TriageGroup
from opvary.data.variation import TTNN, Variation, namespace_of
from opvary.reports import formatting
from opvary.reports.layout import Terminal
from opvary.words import count, truncated_list

if TYPE_CHECKING:
    from opvary.diagnose.patterns import Pattern

_RETRIES = {"order": "only after other cases", "flaky": "not every time"}
_SHADES = ((1, "·"), (2, "░"), (8, "▒"), (32, "▓"), (math.inf, "█"))
_MAX_MAP_ROWS = 12


@dataclass
class TriageFinding:
    """A group of failures, and what has been learned about it. Nothing learned changes the group."""

    group: FailureGroup
    facts: dict[str, str] = field(default_factory=dict)
    pattern: Pattern | None = None  # shared by all of the group's cases that were run again
    boundary: str | None = None  # confirmed by new cases on both sides, for each of the group's ops
    heat: ErrorMap | None = None
    smallest: Variation | None = None
    real_arguments: list[str] = field(default_factory=list)  # those of `smallest` that hold real values

    @classmethod
    def from_results(cls, group: FailureGroup, *, several_boards: bool = False) -> TriageFinding:
        """Describe a group from its stored results alone."""
        results = group.results
        example = min(results, key=lambda result: result.id)
        facts = {"Example": f"{example.id}: {formatting.first_line(example.message, 400)}"}
        if probes := _describe_probes(results):
            facts["Probe"] = probes
        ttnn_calls = [result for result in results if namespace_of(result.op) == TTNN]
        if places := [place for result in ttnn_calls for place in result.variation().modules]:
            facts["Called at"] = truncated_list(dict.fromkeys(places), 3)
        if device_ops := set.intersection(*(set(result.device_ops) for result in results)):
            facts["Device ops"] = truncated_list(sorted(device_ops), 8)
        if several_boards:
            boards = Counter(result.board for result in results).most_common()
            facts["Cards"] = ", ".join(f"{cases} on board {board}" for board, cases in boards)
        if retries := Counter(result.retry for result in results if result.retry in _RETRIES):
            shares = (
                f"{cases} of {len(results)} failed {_RETRIES[str(kind)]}" for kind, cases in retries.items()
            )
            facts["Retries"] = "; ".join(shares)
        if known := [result.known for result in results if result.known]:
            facts["Known"] = f"{len(known)} of {len(results)}: {truncated_list(dict.fromkeys(known), 3)}"
        return cls(group, facts)

    @property
    def op_families(self) -> list[str]:
        return list(dict.fromkeys(map(op_family, self.group.ops)))

    @property
    def calls_by_model(self) -> Counter[str]:
        calls: Counter[str] = Counter()
        for result in self.group.results:
            calls.update(result.calls or dict.fromkeys(result.models, 1))
        return calls

    @property
    def is_board_fault(self) -> bool:
        return self.group.signature.fault == "board"

    @property
    def title(self) -> str:
        """One line, made only from the group's own failures and a confirmed boundary."""
        ops = truncated_list((op.split(".", 1)[-1] for op in self.op_families), 3)
        if self.is_board_fault:
            return f"board {self.group.signature.detail} fails where another does not: {ops}"
        title = f"{ops}: {self.pattern or self.group.description}"
        retry, *others = {result.retry for result in self.group.results}
        if retry in _RETRIES and not others:
            title += f", {_RETRIES[retry]}"
        return f"{title}; {self.boundary}" if self.boundary else title

    def resembles(self, other: TriageFinding) -> bool:
        """Return whether the two groups share an error pattern or a boundary, and differ in neither."""
        if self.group.outcome != other.group.outcome or self.boundary != other.boundary:
            return False
        if self.pattern and other.pattern:
            return self.pattern.matches(other.pattern)
        return self.boundary is not None and self.pattern is None and other.pattern is None

    def record(self) -> TriageGroup:
        """Return the group as `triage.json` holds it."""
        calls = self.calls_by_model
        return TriageGroup(
            title=self.title,
            outcome=self.group.outcome,
            ops=self.group.ops,
            ids=sorted(result.id for result in self.group.results),
            models=sorted(calls, key=lambda model: (-calls[model], model)),
            calls=calls.total(),
            facts=list(self.facts.items()),
            heat=self.heat,
            signature=str(self.group.signature),
        )


def _describe_probes(results: Sequence[Result]) -> str | None:
    """Name the value probes that showed what typical values did not."""
    probes = Counter(
        f'"{result.probe["name"]}" ({result.probe["purpose"]})'
        for result in results
        if result.probe and not result.is_hazard
    )
    if not probes:
        return None
    names = truncated_list((name for name, _ in probes.most_common()), 3)
    cases = "" if probes.total() == len(results) else f" in {probes.total()} of {len(results)} cases"
    return f"{names}; typical values do not show it{cases}"


def write_group(terminal: Terminal, rank: int, record: TriageGroup) -> None:
    """Write one group, with its facts and its map of errors."""
    terminal.heading(f"{rank}. [{record.outcome}] {record.title}", style="bad")
    blocked = f"{count(len(record.ids), 'case')}, {count(record.calls, 'call')}"
    models = f": {truncated_list(record.models, 5)}" if record.models else ""
    terminal.item(f"Blocks: {blocked}, {count(len(record.models), 'model')}{models}")
    terminal.item(f"Ops: {truncated_list(record.ops, 6)}")
    for label, text in record.facts:
        terminal.item(f"{label}: {text}")
    if heat := record.heat:
        terminal.item(f"{heat.case}: {heat.caption}. In budgets: · within, over ░ 1 ▒ 2 ▓ 8 █ 32")
        for row in _merge_rows(heat.tiles, _MAX_MAP_ROWS):
            shades = (next(mark for top, mark in _SHADES if cell <= top) for cell in row)
            terminal.item("".join(shades), depth=1)


def _merge_rows(tiles: Sequence[Sequence[float | None]], limit: int) -> list[list[float]]:
    """Merge neighbouring rows, keeping their worst cells, until at most `limit` are left."""
    step = math.ceil(len(tiles) / limit)
    bands = (tiles[start : start + step] for start in range(0, len(tiles), step))
    return [[max(cell or 0 for cell in column) for column in zip(*band, strict=True)] for band in bands]
