"""Known failures: matching a run's results against the entries, and drafting entries from a run."""

from __future__ import annotations

import json
import re
import textwrap
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

import msgspec

from opvary.data.failures import FailureGroup, FailureSize, group_failures
from opvary.data.known_file import FORMAT, KNOWN_FILE, KnownFailure, parse_entries, wildcard_match
from opvary.data.result import FAILING, RIGHT, SKIPPING, Result
from opvary.data.store import Run, RunInfo
from opvary.errors import UserError
from opvary.files import Output, read_text
from opvary.reports import formatting
from opvary.reports.layout import printable
from opvary.words import count, truncated_list

_MAX_NAMED = 3
_SEEN_ON_DRY = frozenset({"rejected", "out_of_memory", "fallback", "no_kernel", "incomplete"})

_STRICT_OUTCOMES = (FAILING | SKIPPING | {"imprecise"}) - {"not_run"}
_HEADER = f"""\
# Known failures, for `opvary run --known FILE`. Give each entry its real reason and a link.
# A pattern is a variation's id or an op. In patterns and signatures * is any text; # stands for any number.
# A case whose gain or rel_l2 moves far from its entry's is no longer expected.
# To limit an entry to some releases, add:  versions: {{ttnn: ">=0.76,<0.81"}}
format: {FORMAT}
failures:
"""


class KnownFailures:
    """The entries of one known-failures file."""

    def __init__(self, entries: Sequence[KnownFailure], path: Path) -> None:
        self.entries = tuple(entries)
        self.path = path
        # A drafted file lists thousands of ids, so only patterns with wildcards are tried one by one.
        self._exact: dict[str, list[KnownFailure]] = defaultdict(list)
        self._wildcards: list[tuple[str, KnownFailure]] = []
        for entry in entries:
            for pattern in entry.patterns:
                if re.search(r"[*?]", pattern):
                    self._wildcards.append((pattern, entry))
                else:
                    self._exact[pattern].append(entry)

    @classmethod
    def load(cls, path: Path | str) -> KnownFailures:
        return cls(parse_entries(read_text(Path(path)), Path(path)), Path(path))

    def expecting(self, result: Result, info: RunInfo) -> KnownFailure | None:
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
        named: dict[KnownFailure, dict[str, list[Result]]] = {
            entry: defaultdict(list) for entry in self.entries
        }
        for result in run.results:
            for pattern, entry in self._entries_naming(result):
                named[entry][pattern].append(result)
        unexpected_ids = {result.id for result in self.unexpected(run)}
        return [
            printable(f"{self.path}: line {entry.line} ({truncated_list(entry.patterns, 1)}): {remark}")
            for entry in self.entries
            for remark in _remarks(entry, named[entry], unexpected_ids, run.info)
        ]

    def _entries_naming(self, result: Result) -> Iterator[tuple[str, KnownFailure]]:
        """Yield each pattern that matches the case's id, op or short op name, with its entry."""
        names = dict.fromkeys((result.id, result.op, result.id.rpartition("-")[0]))
        for name in names:
            for entry in self._exact.get(name, ()):
                yield name, entry
        for pattern, entry in self._wildcards:
            if any(wildcard_match(pattern, name) for name in names):
                yield pattern, entry


def _remarks(
    entry: KnownFailure, by_pattern: dict[str, list[Result]], unexpected_ids: set[str], info: RunInfo
) -> Iterator[str]:
    """Yield what the user should know about one entry, given the results that its patterns match."""
    cases = {result.id: result for results in by_pattern.values() for result in results}
    unexpected = [result for result in cases.values() if result.id in unexpected_ids]
    if mismatch := entry.mismatch(info):
        if same := [result for result in unexpected if entry.expects(result)]:
            yield f"does not apply ({mismatch}), but this failure is seen in {_ids(same)}"
        return
    if resized := [result for result in unexpected if entry.describes(result) and not entry.expects(result)]:
        expected_size = entry.size_for(resized[0])
        yield f"has changed size: {_ids(resized)}: expected {expected_size}; got {FailureSize.of(resized)}"
    groups = group_failures(result for result in unexpected if not entry.describes(result))
    for group in groups[:_MAX_NAMED]:
        expected = f"{' or '.join(entry.outcomes)} ({entry.reason})"
        yield f"fails in a new way: {_ids(group.results)}: expected {expected}, got {_describe(group)}"
    if len(groups) > _MAX_NAMED:
        yield f"fails in {count(len(groups) - _MAX_NAMED, 'more new way')}"
    fixed = [pattern for pattern, results in by_pattern.items() if _is_fixed(entry, results)]
    if fixed and not info.options.get("quick"):  # the probe that fails may not have run
        predicted = " (predicted)" if info.target == "model" else ""
        stale = "the entry" if len(fixed) == len(entry.patterns) else truncated_list(fixed, _MAX_NAMED)
        yield f"no longer fails{predicted}: remove {stale}"
    unmatched = [pattern for pattern in entry.patterns if pattern not in by_pattern]
    if unmatched and info.finished and not info.shard:  # in part of a run, the cases may be in the rest
        yield f"matches nothing in this run: {truncated_list(unmatched, _MAX_NAMED)}"


def _ids(results: Sequence[Result]) -> str:
    return truncated_list((result.id for result in results), _MAX_NAMED)


def _describe(group: FailureGroup) -> str:
    side_effects = sorted({kind for result in group.results for kind in result.further_side_effects})
    also = f" with the side effects {', '.join(side_effects)}" if side_effects else ""
    return f"{group.outcome} ({group.description}){also}"


def _is_fixed(entry: KnownFailure, results: list[Result]) -> bool:
    """Return whether the results show that the failure is gone. A skipped case shows nothing."""
    sound = RIGHT | {"accepted"} if _SEEN_ON_DRY.issuperset(entry.outcomes) else RIGHT
    relevant = [result for result in results if result.outcome != "incomplete" or entry.expects(result)]
    return bool(relevant) and all(
        result.outcome in sound and not entry.describes(result) for result in relevant
    )


def draft_entries(run: Run, path: Path, *, strict: bool = False) -> list[Result]:
    """Add entries for the failures that the file does not expect yet, and return those failures.

    The file's existing text, comments included, is kept.
    """
    output = Output(path, KNOWN_FILE)
    text = read_text(path) if path.is_file() else ""
    if "\N{REPLACEMENT CHARACTER}" in text and "\N{REPLACEMENT CHARACTER}".encode() not in path.read_bytes():
        raise UserError(f"{path}: some of its characters would be lost by adding to it; save it as UTF-8")
    text = text.rstrip("\n") + "\n" if text.strip() else _HEADER
    known = KnownFailures(parse_entries(text, path), path)
    outcomes = _STRICT_OUTCOMES if strict else FAILING
    new = known.unexpected(run, outcomes)
    groups = sorted(group_failures(new, outcomes), key=lambda group: group.signature)
    first = re.search(r"^( *)- ", text.partition("failures")[2] if known.entries else "", re.MULTILINE)
    indent = first[1] if first else "  "
    if groups:
        text = re.sub(r"^failures: *\[\]", "failures:", text, flags=re.MULTILINE)
    text += "".join(textwrap.indent(_entry_text(group, run.info), indent) for group in groups)
    try:
        has_all_entries = len(parse_entries(text, path)) == len(known.entries) + len(groups)
    except UserError:
        has_all_entries = False
    if not has_all_entries:
        raise UserError(
            f"{path}: entries cannot be appended, because the file does not end with its list of failures; "
            "draft to a new file"
        )
    if groups or not known.entries:
        output.write(text)
    return new


def _entry_text(group: FailureGroup, info: RunInfo) -> str:
    """Return the YAML of an entry that expects this group of failures."""
    cases = sorted(group.results, key=lambda case: case.id)
    lines = [f"- pattern:  # {_comment(', '.join(group.ops))}"]
    for case in cases:
        lines.append(f"    - {_quoted(case.id)}  # {_comment(formatting.shapes_text(case))}".rstrip("# "))
    fields = {"outcome": group.outcome, "signature": str(group.signature), "target": info.target}
    if info.chip:
        fields["chip"] = info.chip
    fields |= {"reason": group.description, "link": ""}
    lines += [f"  {name}: {_quoted(value)}" for name, value in fields.items()]
    if side_effects := sorted({kind for case in cases for kind in case.further_side_effects}):
        lines.append(f"  side_effects: [{', '.join(side_effects)}]")
    return "\n" + "\n".join(lines + _size_lines(cases)) + "\n"


def _size_lines(cases: list[Result]) -> list[str]:
    """Return the YAML lines for one size if the cases are alike, and otherwise for a size per case.

    A wide range would hide a large change in one case. A case that differs from run to run gets no size.
    """
    repeatable = [case for case in cases if _is_repeatable(case)]
    smallest = min(cases, key=lambda case: case.deciding.rel_l2 or 0)
    if len(repeatable) == len(cases) and all(_have_similar_sizes(smallest, case) for case in cases):
        return [f"  {field}" for field in _size_fields(cases)]
    sizes = {case.id: ", ".join(_size_fields([case])) for case in repeatable}
    lines = [f"    {_quoted(name)}: {{{size}}}" for name, size in sizes.items() if size]
    return ["  sizes:", *lines] if lines else []


def _is_repeatable(case: Result) -> bool:
    return case.retry in (None, "steady") and not case.has("unsteady", "on_repeat")


def _have_similar_sizes(one: Result, other: Result) -> bool:
    return FailureSize.of([one]).matches(other) and FailureSize.of([other]).matches(one)


def _size_fields(cases: list[Result]) -> list[str]:
    fields = []
    for name, span in msgspec.structs.asdict(FailureSize.of(cases)).items():
        if ends := list(dict.fromkeys(f"{end:.6g}" for end in span or ())):
            fields.append(f"{name}: {ends[0]}" if len(ends) == 1 else f"{name}: [{', '.join(ends)}]")
    return fields


def _comment(text: str) -> str:
    """Return text that is safe in a YAML comment."""
    return printable(text).encode("ascii", errors="replace").decode()


def _quoted(text: str) -> str:
    """Return text as a YAML scalar, quoted unless it is a plain word."""
    if re.fullmatch(r"[A-Za-z_][A-Za-z0-9_-]*", text):
        return text
    escaped = json.dumps(text, ensure_ascii=False)
    return "".join(letter if letter.isprintable() else f"\\U{ord(letter):08x}" for letter in escaped)
