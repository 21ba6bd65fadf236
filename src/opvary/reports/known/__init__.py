"""Known failures: which cases are expected to fail, in what way, and which entries have gone stale."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from opvary.files import read_text
from opvary.formats.known_file import Entry, parse_entries, wildcard_match
from opvary.reports.layout import printable
from opvary.reports.wording import count, some
from opvary.result import FAILING, RIGHT, Result, Run, RunInfo
from opvary.result.failures import group_failures, summarize_results
from opvary.result.size import Size

__all__ = ["Entry", "KnownFailures"]

_MAX_NAMED = 3
_SEEN_ON_DRY = frozenset({"rejected", "out_of_memory", "fallback", "no_kernel", "incomplete"})


class KnownFailures:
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
        """The entry that expects exactly this failure: its outcome and, if it gives them, cause and size."""
        for _, entry in self._naming(result):
            if entry.expects(result) and not entry.mismatch(info):
                return entry
        return None

    def review(self, run: Run) -> list[str]:
        """A line for each entry that needs attention after this run."""
        named: dict[Entry, dict[str, list[Result]]] = {entry: defaultdict(list) for entry in self.entries}
        for result in run.results:
            for pattern, entry in self._naming(result):
                named[entry][pattern].append(result)
        surprises = {r.id for r in run.results if r.outcome in FAILING and not self.expecting(r, run.info)}
        return [
            printable(f"{self.path}: line {entry.line} ({some(entry.patterns, 1)}): {remark}")
            for entry in self.entries
            for remark in _remarks(entry, named[entry], surprises, run.info)
        ]

    def _naming(self, result: Result) -> Iterator[tuple[str, Entry]]:
        """Patterns name a case by its id, its op, or the op's short name."""
        names = dict.fromkeys((result.id, result.op, result.id.rpartition("-")[0]))
        for name in names:
            for entry in self._exact.get(name, ()):
                yield name, entry
        for pattern, entry in self._wild:
            if any(wildcard_match(pattern, name) for name in names):
                yield pattern, entry


def _remarks(
    entry: Entry, named: dict[str, list[Result]], surprises: set[str], info: RunInfo
) -> Iterator[str]:
    cases = {result.id: result for results in named.values() for result in results}
    unexpected = [result for result in cases.values() if result.id in surprises]
    if mismatch := entry.mismatch(info):
        if again := [result.id for result in unexpected if entry.expects(result)]:
            yield f"does not apply ({mismatch}), but this failure is seen in {some(again, _MAX_NAMED)}"
        return
    if resized := [result for result in unexpected if entry.describes(result) and not entry.expects(result)]:
        ids = some((result.id for result in resized), _MAX_NAMED)
        yield f"has changed size: {ids}: expected {entry.size}; got {Size.of(resized)}"
    ways = [group.results for group in group_failures(r for r in unexpected if not entry.describes(r))]
    for failures in ways[:_MAX_NAMED]:
        ids = some((result.id for result in failures), _MAX_NAMED)
        expected, got = (
            _way(" or ".join(entry.outcomes), entry.reason),
            _way(failures[0].outcome, summarize_results(failures)),
        )
        yield f"fails in a new way: {ids}: expected {expected}, got {got}"
    if len(ways) > _MAX_NAMED:
        yield f"fails in {count(len(ways) - _MAX_NAMED, 'more new way')}"
    mended = [name for name, results in named.items() if _mended(entry, results)]
    if mended and not info.options.get("quick"):  # the probe that fails may not have run
        predicted = " (predicted)" if info.target == "model" else ""
        whole = len(mended) == len(entry.patterns)
        yield f"no longer fails{predicted}: remove {'the entry' if whole else some(mended, _MAX_NAMED)}"
    unmatched = [pattern for pattern in entry.patterns if pattern not in named]
    if unmatched and info.finished and not info.shard:  # in part of a run, the cases may be in the rest
        yield f"matches nothing in this run: {some(unmatched, _MAX_NAMED)}"


def _way(outcome: str, cause: str | None) -> str:
    return f"{outcome} ({cause})" if cause else outcome


def _mended(entry: Entry, results: list[Result]) -> bool:
    """A case that was skipped, or whose values were not computed, shows nothing."""
    sound = RIGHT | {"accepted"} if _SEEN_ON_DRY.issuperset(entry.outcomes) else RIGHT
    telling = [result for result in results if result.outcome != "incomplete" or entry.expects(result)]
    return bool(telling) and all(
        result.outcome in sound and not entry.describes(result) for result in telling
    )
