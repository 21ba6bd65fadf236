"""The known-failures file: YAML, read as plain text and lists only. docs/regressions.md describes it."""

import math
import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import get_args

import yaml
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.version import InvalidVersion, Version

from opvary.errors import UserError
from opvary.result import Outcome, Result, RunInfo
from opvary.result.migrate import cause_matches
from opvary.result.size import Size, Span

FORMAT = 1
_FIELDS = ("pattern", "outcome", "cause", "gain", "rel_l2", "target", "chip", "versions", "reason", "link")
_EXPECTABLE = tuple(outcome for outcome in get_args(Outcome) if outcome not in ("pass", "accepted"))
_TARGETS = ("card", "sim", "dry", "model")
_VERSIONED = ("opvary", "torch", "ttnn", "sfpi", "ttsim", "firmware", "driver")
_START = re.compile(r"^(?:format\s*:|failures\s*:|\s*\{)", re.MULTILINE)
_INDENT = re.compile(r"^[ \t]+", re.MULTILINE)
_FENCE = re.compile(r"^```.*$|\x1a|^[ \t]+$", re.MULTILINE)


def wildcard_match(pattern: str, text: str) -> bool:
    """`*` is any text and `?` any character. Brackets are common in messages, so they are plain."""
    return fnmatchcase(text, pattern.replace("[", "[[]"))


@dataclass(frozen=True, eq=False)
class Entry:
    patterns: tuple[str, ...]
    outcomes: tuple[str, ...]
    reason: str
    link: str | None = None
    cause: str | None = None  # None expects any cause
    targets: tuple[str, ...] = ()
    chips: tuple[str, ...] = ()
    versions: dict[str, SpecifierSet] = field(default_factory=dict)
    line: int = 0
    size: Size = field(default_factory=Size)

    def expects(self, result: Result) -> bool:
        return self.describes(result) and self.size.holds(result)

    def describes(self, result: Result) -> bool:
        """The same outcome and cause, of whatever size."""
        if result.outcome not in self.outcomes:
            return False
        if self.cause is None:
            return True
        return cause_matches(self.cause, result, has_size=self.size != Size())

    def mismatch(self, info: RunInfo) -> str:
        """Why the entry is not for this run; empty when it is."""
        for allowed, found in ((self.targets, info.target), (self.chips, info.chip or "an unknown chip")):
            if allowed and found.lower() not in allowed:
                return f"it is for {' or '.join(allowed)}, not {found}"
        for name, wanted in self.versions.items():
            if not _within(info.versions.get(name), wanted):
                return f"it is for {name} {wanted}, not {info.versions.get(name) or 'an unknown version'}"
        return ""


def _within(version: str | None, wanted: SpecifierSet) -> bool:
    try:
        return wanted.contains(Version(version or ""), prereleases=True)
    except InvalidVersion:
        return False


class _Misplaced(Exception):
    def __init__(self, node: yaml.Node, problem: str) -> None:
        super().__init__(f"line {node.start_mark.line + 1}: {problem}")


def parse_entries(text: str, path: Path) -> list[Entry]:
    text = _INDENT.sub(lambda found: found[0].expandtabs(2), text.replace("\xa0", " "))
    start = _START.search(text)
    if start is None:
        raise UserError(f"{path}: not a known-failures file: it has no 'failures:' list")
    # A title above the first field is dropped; its lines still count.
    text = "\n" * text.count("\n", 0, start.start()) + _FENCE.sub("", text[start.start() :])
    try:
        return _entries(yaml.compose(text, yaml.BaseLoader))
    except yaml.MarkedYAMLError as error:
        line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        hint = "; put quotes around text that begins with *" if "alias" in str(error) else ""
        raise UserError(f"{path}: {line}{error.problem}{hint}") from None
    except (yaml.YAMLError, _Misplaced) as error:
        raise UserError(f"{path}: {' '.join(str(error).split())}") from None
    except RecursionError:
        raise UserError(f"{path}: nested too deeply") from None


def _entries(root: yaml.Node | None) -> list[Entry]:
    assert root is not None  # the text begins with a field
    # The version comes first: a newer file may have fields that this reader does not know.
    for key, value in root.value if isinstance(root, yaml.MappingNode) else ():
        if key.value == "format" and (version := _text(value)) != str(FORMAT):
            newer = version.isdecimal() and version.strip("0")
            problem = (
                "is newer than this opvary reads; upgrade opvary" if newer else "is not a version number"
            )
            raise _Misplaced(value, f"format {version:.40} {problem}")
    fields = _fields(root, ("format", "failures"))
    if "failures" not in fields:
        raise _Misplaced(root, "not a known-failures file: it has no 'failures:' list")
    listed = fields["failures"]
    if listed.value and not isinstance(listed, yaml.SequenceNode):
        raise _Misplaced(listed, "'failures' must be a list: begin each entry with '- '")
    return [_entry(node) for node in listed.value]


def _entry(node: yaml.Node) -> Entry:
    fields = _fields(node, _FIELDS)
    for required in ("pattern", "outcome", "reason"):
        if required not in fields or not fields[required].value:
            raise _Misplaced(node, f"this entry needs its {required!r}")
    versions = _fields(fields["versions"], _VERSIONED) if "versions" in fields else {}
    return Entry(
        patterns=_texts(fields["pattern"]),
        outcomes=_texts(fields["outcome"], _EXPECTABLE),
        reason=" ".join(_text(fields["reason"]).split()),
        link=(_text(fields["link"]) or None) if "link" in fields else None,
        cause=_text(fields["cause"]) if "cause" in fields else None,
        targets=_texts(fields.get("target"), _TARGETS),
        chips=tuple(chip.lower() for chip in _texts(fields.get("chip"))),
        versions={name: _range(value) for name, value in versions.items()},
        line=node.start_mark.line + 1,
        size=Size(_span(fields.get("gain")), _span(fields.get("rel_l2"))),
    )


def _fields(node: yaml.Node, known: Collection[str]) -> dict[str, yaml.Node]:
    if not isinstance(node, yaml.MappingNode):
        raise _Misplaced(node, f"expected 'name: value' fields, of {', '.join(known)}")
    fields = {}
    for key, value in node.value:
        name = _text(key)
        if name not in known:
            raise _Misplaced(key, f"unknown field {name!r:.60}; the fields are {', '.join(known)}")
        if name in fields:
            raise _Misplaced(key, f"{name!r} stands twice; does an entry lack its '- '?")
        fields[name] = value
    return fields


def _text(node: yaml.Node) -> str:
    if not isinstance(node, yaml.ScalarNode):
        raise _Misplaced(node, "expected text; put quotes around it")
    return node.value.strip().encode(errors="replace").decode()


def _texts(node: yaml.Node | None, choices: Collection[str] = ()) -> tuple[str, ...]:
    """One text, or a list of them."""
    if node is None or not node.value:
        return ()
    items = node.value if isinstance(node, yaml.SequenceNode) else [node]
    for item in items:
        if choices and _text(item).lower() not in choices:
            raise _Misplaced(item, f"{_text(item)!r:.60} is not one of {', '.join(choices)}")
    return tuple(dict.fromkeys(_text(item).lower() if choices else _text(item) for item in items))


def _span(node: yaml.Node | None) -> Span | None:
    if node is None or not node.value:
        return None
    with suppress(ValueError):
        ends = sorted(map(float, _texts(node)))
        if len(ends) <= 2 and all(map(math.isfinite, ends)):
            return ends[0], ends[-1]
    raise _Misplaced(node, "expected a number, or a range such as [0.49, 0.51]")


def _range(node: yaml.Node) -> SpecifierSet:
    text = _text(node)
    try:
        return SpecifierSet(f"=={text}" if text[:1].isdigit() else text)
    except InvalidSpecifier:
        raise _Misplaced(node, f'{text!r:.60} is not a version range such as ">=0.76,<0.81"') from None
