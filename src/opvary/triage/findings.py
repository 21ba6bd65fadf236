"""Groups put into words, for the terminal and for `triage.json`. Nothing here imports torch."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from opvary.formats.triage_file import Heat, TriageGroup
from opvary.reports import wording
from opvary.reports.layout import Terminal
from opvary.result import Result
from opvary.result.gist import gist_of
from opvary.search.signature import UNNAMED
from opvary.triage.grouping import Evidence, Group
from opvary.triage.rules import Rule
from opvary.variation import Variation, is_native

_UNSTEADY = {"order": "only after other cases", "flaky": "not every time"}
_SHADES = ((1, "·"), (2, "░"), (8, "▒"), (32, "▓"), (float("inf"), "█"))
_MAX_MAP_ROWS = 12
_MAX_OPS = 4


@dataclass
class Explanation:
    """A group, and what has been learnt about it."""

    group: Group
    facts: dict[str, str] = field(default_factory=dict)
    rule: Rule | None = None
    heat: Heat | None = None
    smallest: Variation | None = None

    @classmethod
    def stored(cls, group: Group, evidence: Evidence, boards: int) -> Explanation:
        """What the run alone says. `boards` is how many it used."""
        results = group.results
        facts = {"Example": f"{results[0].id}: {wording.first_line(results[0].message, 400)}"}
        if group.pattern and group.pattern.name != UNNAMED:
            share = group.share(group.pattern)
            facts["Pattern"] = str(group.pattern) + (f", in {share:.0%} of the cases" if share < 1 else "")
        if probes := _probes(results):
            facts["Probe"] = probes
        if places := [place for it in results if is_native(it.op) for place in it.variation().modules]:
            facts["Called at"] = wording.some(dict.fromkeys(places), 3)
        if group.device_ops:
            facts["Device ops"] = wording.some(sorted(group.device_ops), 8)
        if boards > 1:
            counts = Counter(result.board for result in results).most_common()
            facts["Cards"] = ", ".join(f"{count} on board {board}" for board, count in counts)
        if reasons := list(dict.fromkeys(result.known for result in results if result.known)):
            known = sum(result.known is not None for result in results)
            facts["Known"] = f"{known} of {len(results)}: {wording.some(reasons, 3)}"
        rule = None if group.unsteady else evidence.rule(group, telling=True)
        if not group.unsteady and (boundary := _stored_boundary(group, evidence, rule)):
            facts["Boundary"] = boundary
        return cls(group, facts, rule)

    @property
    def title(self) -> str:
        group = self.group
        ops = wording.some((it.split(".", 1)[-1] for it in group.subjects), 3)
        if group.unsteady == "board":
            return f"board {group.results[0].board} fails where another does not: {ops}"
        has_cause = group.signature.cause and not group.pattern  # its numbers are masked
        title = f"{ops}: {(has_cause and gist_of(group.results)) or group.signature}"
        if group.unsteady:
            return f"{title}, {_UNSTEADY[group.unsteady]}"
        return f"{title}; {self.rule}" if self.rule and self.rule.conditions else title

    def record(self) -> TriageGroup:
        group, calls = self.group, self.group.calls
        return TriageGroup(
            self.title,
            group.outcome,
            group.ops,
            sorted(result.id for result in group.results),
            sorted(calls, key=lambda model: (-calls[model], model)),
            calls.total(),
            list(self.facts.items()),
            self.heat,
        )


Finding = Explanation  # its released name


def _probes(results: Sequence[Result]) -> str | None:
    """Those that showed what typical values did not."""
    named = Counter(f'"{it.probe["name"]}" ({it.probe["purpose"]})' for it in results if it.probe)
    said = wording.some((name for name, _ in named.most_common()), 3)
    cases = "" if named.total() == len(results) else f" in {named.total()} of {len(results)} cases"
    return f"{said}; typical values do not show it{cases}" if named else None


def _stored_boundary(group: Group, evidence: Evidence, rule: Rule | None) -> str | None:
    passing = len(evidence.passing(group))
    if rule:
        exceptions = f", but for {rule.exceptions} that pass" if rule.exceptions else ""
        sides = f"{len(evidence.failing(group))} failing and {passing} passing cases of the run"
        return f"{rule}. This fits {sides}{exceptions}; no new case has confirmed it"
    if not passing:
        return "no case of the run passes for " + ("this op" if len(group.ops) == 1 else "these ops")
    by_op = {
        op: evidence.rule(
            replace(group, failures=[it for it in group.failures if it.result.op == op]), telling=True
        )
        for op in (group.ops[:_MAX_OPS] if len(group.ops) > 1 else ())
    }
    said = "; ".join(f"for {op}, {own}" for op, own in by_op.items() if own)
    return f"{said}. No new case has confirmed this" if said else None


def write_group(terminal: Terminal, rank: int, record: TriageGroup) -> None:
    terminal.heading(f"{rank}. [{record.outcome}] {record.title}", style="bad")
    blocked = f"{wording.count(len(record.ids), 'case')}, {wording.count(record.calls, 'call')}"
    models = f": {wording.some(record.models, 5)}" if record.models else ""
    terminal.item(f"Blocks: {blocked}, {wording.count(len(record.models), 'model')}{models}")
    terminal.item(f"Ops: {wording.some(record.ops, 6)}")
    for label, text in record.facts:
        terminal.item(f"{label}: {text}")
    if record.heat:
        terminal.item(
            f"{record.heat.case}: {record.heat.caption}. In budgets: · within, over ░ 1 ▒ 2 ▓ 8 █ 32"
        )
        for row in _at_most(record.heat.tiles, _MAX_MAP_ROWS):
            terminal.item(
                "".join(next(mark for top, mark in _SHADES if cell <= top) for cell in row), depth=1
            )


def _at_most(tiles: Sequence[Sequence[float | None]], count: int) -> list[list[float]]:
    """Rows joined by their worst cells."""
    step = -(-len(tiles) // count)
    bands = (tiles[start : start + step] for start in range(0, len(tiles), step))
    return [[max(cell or 0 for cell in column) for column in zip(*band, strict=True)] for band in bands]
