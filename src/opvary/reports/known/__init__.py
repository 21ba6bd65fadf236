"""Known failures: which cases are expected to fail, in what way, and which entries have gone stale."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from opvary.files import read_text
from opvary.formats.known_file import Entry, parse_entries, wildcard_match
from opvary.reports.layout import printable
from opvary.result import FAILING, RIGHT, FailureGroup, Result, Run, RunInfo, group_failures
from opvary.result.size import Size
from opvary.words import count, some

_MAX_NAMED = 3
_SEEN_ON_DRY = frozenset({"rejected", "out_of_memory", "fallback", "no_kernel", "incomplete"})


class KnownFailures:
    """The entries of one known-failures file."""

    def __init__(self, entries: Sequence[Entry], path: Path) -> None:
        self.entries = tuple(entries)
        self.path = path
        # A drafted file lists thousands of ids, so only patterns with wildcards are tried one by one.
        self._exact: dict[str, list[Entry]] = defaultdict(list)
        self._wild: list[tuple[str, Entry]] = []
        for entry in entries:
            for pattern in entry.patterns:
                if re.search(r"[*?]", pattern):
                    self._wild.append((pattern, entry))
                else:
                    self._exact[pattern].append(entry)

    @classmethod
    def load(cls, path: Path | str) -> KnownFailures:
        return cls(parse_entries(read_text(Path(path)), Path(path)), Path(path))

    def expecting(self, result: Result, info: RunInfo) -> Entry | None:
        """Return the entry that expects exactly this failure in this run, if there is one."""
        for _, entry in self._entries_naming(result):
            if entry.expects(result) and not entry.mismatch(info):
                return entry
        return None

    def unexpected(self, run: Run, outcomes: Collection[str] = FAILING) -> list[Result]:
        """Return the results with one of these outcomes that no entry expects."""
        selected = (result for result in run.results if result.outcome in outcomes)
        return [result for result in selected if not self.expecting(result, run.info)]

    def review(self, run: Run) -> list[str]:
        """Return a line for each entry that needs attention after this run."""
        named: dict[Entry, dict[str, list[Result]]] = {entry: defaultdict(list) for entry in self.entries}
        for result in run.results:
            for pattern, entry in self._entries_naming(result):
                named[entry][pattern].append(result)
        unexpected_ids = {result.id for result in self.unexpected(run)}
        return [
            printable(f"{self.path}: line {entry.line} ({some(entry.patterns, 1)}): {remark}")
            for entry in self.entries
            for remark in _remarks(entry, named[entry], unexpected_ids, run.info)
        ]

    def _entries_naming(self, result: Result) -> Iterator[tuple[str, Entry]]:
        """Yield each pattern that matches the case's id, op or short op name, with its entry."""
        names = dict.fromkeys((result.id, result.op, result.id.rpartition("-")[0]))
        for name in names:
            for entry in self._exact.get(name, ()):
                yield name, entry
        for pattern, entry in self._wild:
            if any(wildcard_match(pattern, name) for name in names):
                yield pattern, entry


def _remarks(
    entry: Entry, by_pattern: dict[str, list[Result]], unexpected_ids: set[str], info: RunInfo
) -> Iterator[str]:
    cases = {result.id: result for results in by_pattern.values() for result in results}
    unexpected = [result for result in cases.values() if result.id in unexpected_ids]
    if mismatch := entry.mismatch(info):
        if same := [result for result in unexpected if entry.expects(result)]:
            yield f"does not apply ({mismatch}), but this failure is seen in {_ids(same)}"
        return
    if resized := [result for result in unexpected if entry.describes(result) and not entry.expects(result)]:
        expected_size = entry.size_for(resized[0])
        yield f"has changed size: {_ids(resized)}: expected {expected_size}; got {Size.of(resized)}"
    groups = group_failures(result for result in unexpected if not entry.describes(result))
    for group in groups[:_MAX_NAMED]:
        expected = f"{' or '.join(entry.outcomes)} ({entry.reason})"
        yield f"fails in a new way: {_ids(group.results)}: expected {expected}, got {_describe(group)}"
    if len(groups) > _MAX_NAMED:
        yield f"fails in {count(len(groups) - _MAX_NAMED, 'more new way')}"
    fixed = [pattern for pattern, results in by_pattern.items() if _is_fixed(entry, results)]
    if fixed and not info.options.get("quick"):  # the probe that fails may not have run
        predicted = " (predicted)" if info.target == "model" else ""
        stale = "the entry" if len(fixed) == len(entry.patterns) else some(fixed, _MAX_NAMED)
        yield f"no longer fails{predicted}: remove {stale}"
    unmatched = [pattern for pattern in entry.patterns if pattern not in by_pattern]
    if unmatched and info.finished and not info.shard:  # in part of a run, the cases may be in the rest
        yield f"matches nothing in this run: {some(unmatched, _MAX_NAMED)}"


def _ids(results: Sequence[Result]) -> str:
    return some((result.id for result in results), _MAX_NAMED)


def _describe(group: FailureGroup) -> str:
    side_effects = sorted({kind for result in group.results for kind in result.further_side_effects})
    also = f" with the side effects {', '.join(side_effects)}" if side_effects else ""
    return f"{group.outcome} ({group.description}){also}"


def _is_fixed(entry: Entry, results: list[Result]) -> bool:
    """Return whether the results show that the failure is gone. A skipped case shows nothing."""
    sound = RIGHT | {"accepted"} if _SEEN_ON_DRY.issuperset(entry.outcomes) else RIGHT
    relevant = [result for result in results if result.outcome != "incomplete" or entry.expects(result)]
    return bool(relevant) and all(
        result.outcome in sound and not entry.describes(result) for result in relevant
    )
