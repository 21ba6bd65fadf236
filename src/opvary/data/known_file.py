"""The known-failures file: YAML, read as plain text and lists only. docs/regressions.md describes it."""

import re
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

import msgspec
import yaml
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.version import InvalidVersion, Version

from opvary.data.failures import FailureSize, Span
from opvary.data.migrate import cause_matches
from opvary.data.reason import SideEffectKind
from opvary.data.result import Outcome, Result
from opvary.data.signature import mask_numbers
from opvary.data.store import RunInfo
from opvary.errors import UserError
from opvary.files import FileKind

FORMAT = 1
_START = re.compile(r"^(?:format\s*:|failures\s*:|\s*\{)", re.MULTILINE)
_INDENT = re.compile(r"^[ \t]+", re.MULTILINE)
_FENCE = re.compile(r"^```.*$|\x1a|^[ \t]+$", re.MULTILINE)
KNOWN_FILE = FileKind("a known-failures file", lambda text: re.search(r"\bfailures\W?\s*:", text) is not None)

_Target = Literal["card", "sim", "dry", "model"]
_Component = Literal["opvary", "torch", "ttnn", "sfpi", "ttsim", "firmware", "driver"]
# One value in these fields stands for a list of one.
_LIST_FIELDS = frozenset({"pattern", "outcome", "side_effects", "gain", "rel_l2", "target", "chip"})
_CASE_INSENSITIVE_FIELDS = frozenset({"outcome", "target", "chip"})
_NOT_FAILURES = ("pass", "accepted")
_CHOICES = {
    "outcome": [outcome for outcome in get_args(Outcome) if outcome not in _NOT_FAILURES],
    "side_effects": get_args(SideEffectKind),
    "target": get_args(_Target),
    "versions": get_args(_Component),
}


def wildcard_match(pattern: str, text: str) -> bool:
    """Match `*` with any text and `?` with any character. Brackets are common in errors, so they are plain."""
    return fnmatchcase(text, pattern.replace("[", "[[]"))


class KnownFailure(msgspec.Struct, frozen=True, eq=False, kw_only=True):
    """One expected failure, and the cases and stacks that it is expected for."""

    patterns: Annotated[tuple[str, ...], msgspec.Meta(min_length=1)] = msgspec.field(name="pattern")
    outcomes: Annotated[tuple[Outcome, ...], msgspec.Meta(min_length=1)] = msgspec.field(name="outcome")
    signature: str | None = None
    side_effects: tuple[SideEffectKind, ...] = ()
    cause: str | None = None  # a masked message, which older files have in place of a signature
    gain: Span | None = None
    rel_l2: Span | None = None
    sizes: dict[str, FailureSize] = {}  # by case id, in place of `gain` and `rel_l2`
    targets: tuple[_Target, ...] = msgspec.field(name="target", default=())
    chips: tuple[str, ...] = msgspec.field(name="chip", default=())
    versions: dict[_Component, SpecifierSet] = {}
    reason: str
    link: str | None = None
    line: int = 0  # in its file

    def __post_init__(self) -> None:
        if set(self.outcomes) & set(_NOT_FAILURES):
            raise ValueError("'pass' and 'accepted' are not failures")

    def size_for(self, result: Result) -> FailureSize:
        """Return the expected size of this case's failure."""
        return self.sizes.get(result.id, FailureSize(self.gain, self.rel_l2))

    def expects(self, result: Result) -> bool:
        """Return whether the result fails in the expected way and at about the expected size."""
        return self.describes(result) and self.size_for(result).matches(result)

    def describes(self, result: Result) -> bool:
        """Return whether the result fails in the expected way, at whatever size."""
        if result.outcome not in self.outcomes:
            return False
        if self.cause is not None:
            has_size = self.size_for(result) != FailureSize()
            if not cause_matches(self.cause, result, has_size=has_size):
                return False
        if self.signature is None:
            return True
        signature = result.signature or ""
        is_same = signature == self.signature or wildcard_match(mask_numbers(self.signature), signature)
        return is_same and result.further_side_effects.issubset(self.side_effects)

    def mismatch(self, info: RunInfo) -> str:
        """Return why the entry does not apply to this run, or "" if it does."""
        for allowed, actual in ((self.targets, info.target), (self.chips, info.chip or "an unknown chip")):
            if allowed and actual.lower() not in allowed:
                return f"it is for {' or '.join(allowed)}, not {actual}"
        for name, wanted in self.versions.items():
            if not _version_in_range(info.versions.get(name), wanted):
                return f"it is for {name} {wanted}, not {info.versions.get(name) or 'an unknown version'}"
        return ""


_ENTRY_FIELDS = tuple(name for name in KnownFailure.__struct_encode_fields__ if name != "line")


def _version_in_range(version: str | None, wanted: SpecifierSet) -> bool:
    try:
        return wanted.contains(Version(version or ""), prereleases=True)
    except InvalidVersion:
        return False


class _NodeError(Exception):
    """A problem at a node of the YAML document. The message starts with the node's line."""

    def __init__(self, node: yaml.Node, problem: str) -> None:
        super().__init__(f"line {node.start_mark.line + 1}: {problem}")


def parse_entries(text: str, path: Path) -> list[KnownFailure]:
    """Parse the text of a known-failures file. Errors name `path` and the line."""
    text = _INDENT.sub(lambda match: match[0].expandtabs(2), text.replace("\xa0", " "))
    start = _START.search(text)
    if start is None:
        raise UserError(f"{path}: not a known-failures file: it has no 'failures:' list")
    # A title above the first field is dropped; its lines still count.
    text = "\n" * text.count("\n", 0, start.start()) + _FENCE.sub("", text[start.start() :])
    try:
        return _parse_document(yaml.compose(text, yaml.BaseLoader))
    except yaml.MarkedYAMLError as error:
        line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        hint = "; put quotes around text that begins with *" if "alias" in str(error) else ""
        raise UserError(f"{path}: {line}{error.problem}{hint}") from None
    except (yaml.YAMLError, _NodeError) as error:
        raise UserError(f"{path}: {' '.join(str(error).split())}") from None
    except RecursionError:
        raise UserError(f"{path}: nested too deeply") from None


def _parse_document(root: yaml.Node | None) -> list[KnownFailure]:
    assert root is not None  # the text begins with a field
    # The version is checked first: a newer file may have fields that this reader does not know.
    version_node = _mapping_fields(root).get("format")
    if version_node and (version := _scalar_text(version_node)) != str(FORMAT):
        if version.isdecimal() and version.strip("0"):
            raise _NodeError(
                version_node, f"format {version:.40} is newer than this opvary reads; upgrade opvary"
            )
        raise _NodeError(version_node, f"format {version:.40} is not a version number")
    failures = _mapping_fields(root, ("format", "failures")).get("failures")
    if failures is None:
        raise _NodeError(root, "not a known-failures file: it has no 'failures:' list")
    if failures.value and not isinstance(failures, yaml.SequenceNode):
        raise _NodeError(failures, "'failures' must be a list: begin each entry with '- '")
    return [_parse_entry(node) for node in failures.value]


def _parse_entry(node: yaml.Node) -> KnownFailure:
    fields = _mapping_fields(node, _ENTRY_FIELDS)
    # A field that is left empty is not given, except that an empty cause expects an empty message.
    raw = {
        name: _field_value(name, field) for name, field in fields.items() if field.value or name == "cause"
    }
    try:
        return msgspec.convert(
            raw | {"line": node.start_mark.line + 1}, KnownFailure, dec_hook=_version_range
        )
    except msgspec.ValidationError as error:
        problem, _, location = str(error).partition(" - at ")
        name = next(iter(re.findall(r"\$\.(\w+)", location)), "")
        problem = re.sub(r"Object missing required field `(\w+)`", r"this entry needs its '\1'", problem)
        if name in _CHOICES and problem.startswith("Invalid enum value "):
            problem = (
                f"{problem.removeprefix('Invalid enum value '):.60} is not one of {', '.join(_CHOICES[name])}"
            )
        elif name in ("gain", "rel_l2", "sizes"):
            problem = f"{name}: expected a number, or a range such as [0.49, 0.51] ({problem})"
        raise _NodeError(fields.get(name, node), problem) from None


def _mapping_fields(node: yaml.Node, allowed: tuple[str, ...] = ()) -> dict[str, yaml.Node]:
    """Return a mapping's values by key. PyYAML itself lets a repeated key replace the earlier one."""
    if not isinstance(node, yaml.MappingNode):
        raise _NodeError(node, "expected 'name: value' fields")
    fields = {}
    for key, value in node.value:
        name = _scalar_text(key)
        if allowed and name not in allowed:
            raise _NodeError(key, f"unknown field {name!r:.60}; the fields are {', '.join(allowed)}")
        if name in fields:
            raise _NodeError(key, f"{name!r} appears twice; is an entry missing its '- '?")
        fields[name] = value
    return fields


def _field_value(name: str, node: yaml.Node) -> Any:
    """Convert the value of an entry's field to text, lists and dicts."""
    if name == "versions":
        return {component: _scalar_text(versions) for component, versions in _mapping_fields(node).items()}
    if name == "sizes":
        sizes = {
            case: _mapping_fields(size, FailureSize.__struct_fields__)
            for case, size in _mapping_fields(node).items()
        }
        return {
            case: {key: _field_value(key, span) for key, span in size.items()} for case, size in sizes.items()
        }
    if name in _LIST_FIELDS:
        texts = map(_scalar_text, node.value if isinstance(node, yaml.SequenceNode) else [node])
        # YAML allows numbers that msgspec does not read, such as `.5`.
        if name in FailureSize.__struct_fields__:
            return [_parse_number(text) for text in texts]
        return list(dict.fromkeys(map(str.lower, texts) if name in _CASE_INSENSITIVE_FIELDS else texts))
    return " ".join(_scalar_text(node).split()) if name == "reason" else _scalar_text(node)


def _scalar_text(node: yaml.Node) -> str:
    if not isinstance(node, yaml.ScalarNode):
        raise _NodeError(node, "expected text; put quotes around it")
    return node.value.strip().encode(errors="replace").decode()


def _parse_number(text: str) -> float | str:
    try:
        return float(text)
    except ValueError:
        return text  # for msgspec to report


def _version_range(_type: type, text: str) -> SpecifierSet:
    """Parse a version range for msgspec. A bare version means exactly that version."""
    try:
        return SpecifierSet(f"=={text}" if text[:1].isdigit() else text)
    except InvalidSpecifier:
        raise ValueError(f'{text!r:.60} is not a version range such as ">=0.76,<0.81"') from None
