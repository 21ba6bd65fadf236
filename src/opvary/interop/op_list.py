"""Lists of ops without shapes: censuses, coverage reports, `root_operators`, manifests and plain lists.

The YAML ones are read as a stream of words, since a pasted one has lost its line ends and indentation.
"""

import json
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import yaml

from opvary.interop.tables import normalize_spaces, without_markup

_KNOWN_NAMESPACES = r"(?:aten|prims?|quantized|torchvision)"
OP = re.compile(
    rf"(?:torch\.ops\.)?(?:\w{{1,99}}::\w+(?:\.\w+)?|[A-Za-z_]\w{{0,99}}\.[A-Za-z_]\w*\.[A-Za-z_]\w*|{_KNOWN_NAMESPACES}\.\w+)",
    re.ASCII,
)
_SURELY_AN_OP = re.compile(rf"::|\.default$|^(?:torch\.ops|{_KNOWN_NAMESPACES})\.")
_WORD = re.compile(r"v\d+/[\d;,|]*|[^\s,\[\]{}\"']+[\"']?:?")
_COUNT = re.compile(r"[0-9]{1,18}")
_SECTIONS = frozenset(
    {
        *("all_generated_ops", "covered_ops", "uncovered_ops", "root_operators", "traced_operators"),
        *("operators", "et_kernel_metadata", "kernel_metadata", "custom_classes", "build_features"),
    }
)


@dataclass
class OpList:
    """Ops without shapes, named as in variations: `aten.relu.default` for `aten::relu`."""

    kind: str
    weights: dict[str, int]
    unit: str | None = None  # what a weight counts: calls or models
    offered: set[str] | None = None  # a coverage report's tested ops
    kernel_keys: dict[str, list[str]] = field(default_factory=dict)  # a manifest's dtypes and dim orders
    any_overload: set[str] = field(default_factory=set)  # those that may be written without their overload
    written: dict[str, str] = field(default_factory=dict)  # each op as the file spells it
    warnings: list[str] = field(default_factory=list)


def dotted(name: str) -> str:
    """Return an op's name as variations have it: `aten.relu.default` for `aten::relu`."""
    name = name.removeprefix("torch.ops.").replace("::", ".")
    return name if name.count(".") > 1 else f"{name}.default"


def qualified(op: str) -> str:
    """Return an op's name as torch's C++ has it: `aten::relu` for `aten.relu.default`."""
    return op.removesuffix(".default").replace(".", "::", 1)


def _parse_sections(text: str) -> dict[str, dict[str, list[str]]]:
    """Return the ops under each top-level key, each with the words that follow it."""
    sections: dict[str, dict[str, list[str]]] = {}
    section: dict[str, list[str]] = {}
    following: list[str] = []
    anchors: dict[str, list[str]] = {}
    for written in _WORD.findall(re.sub(r"(?m)(?:^| )#.*| (?=:(?: |$))", "", normalize_spaces(text))):
        word = written.rstrip(":\"'").rstrip(",")
        if word in _SECTIONS and written.endswith(":"):
            section, following = sections.setdefault(word, {}), []
        elif OP.fullmatch(word) and ("::" in word or _SURELY_AN_OP.search(word)):
            following = section.setdefault(word, [])
        elif word.startswith("&"):
            anchors[word[1:]] = following
        elif word.startswith("*") and len(aliased := anchors.get(word[1:], [])) < 1000:
            following += aliased
        else:
            following.append(word)
    return sections


def _names_as_written(*groups: Iterable[str]) -> dict[str, str]:
    return {dotted(name): name for names in groups for name in names}


def _op_counts(*sections: Mapping[str, list[str]]) -> dict[str, int]:
    counts: Counter[str] = Counter()
    for section in sections:
        for name, words in section.items():
            counts[dotted(name)] += int(words[0]) if words and _COUNT.fullmatch(words[0]) else 1
    return dict(counts)


def read_coverage_report(text: str) -> OpList:
    sections = _parse_sections(text)
    covered = sections.get("covered_ops", {})
    uncovered = sections.get("uncovered_ops", {})
    needed = _op_counts(covered, uncovered)
    offered = set(map(dotted, sections.get("all_generated_ops", covered)))
    op_list = OpList(
        "coverage report", needed, "models", offered, written=_names_as_written(covered, uncovered)
    )
    for key, count in (("_production_ops", len(needed)), ("_generated_ops", len(offered))):
        stated = re.search(rf"(?<!\w){key}\"?\s*:\s*(\d{{1,9}})", text)
        if stated and int(stated[1]) != count:
            op_list.warnings.append(f"its header has {key}: {stated[1]}, but its lists have {count}")
    return op_list


def read_root_operators(text: str) -> OpList:
    roots = _parse_sections(text).get("root_operators", {})
    return OpList("root_operators list", _op_counts(roots), "models", written=_names_as_written(roots))


def read_manifest(text: str) -> OpList:
    sections = _parse_sections(text)
    operators, metadata = sections.get("operators", {}), sections.get("et_kernel_metadata", {})
    written = _names_as_written(operators, metadata)
    op_list = OpList("ExecuTorch manifest", dict.fromkeys(written, 1), written=written)
    for name, words in metadata.items():
        op_list.kernel_keys[dotted(name)] = list(
            dict.fromkeys(word for word in words if re.match(r"v\d+/", word))
        )
    for name, words in operators.items():
        if "include_all_overloads true" in " ".join(words).lower():
            op_list.any_overload.add(dotted(name))
    return op_list


def read_census_or_list(text: str) -> OpList | None:
    """Read ops with a count before or after each, or none. Return None if the text is mostly not ops."""
    entries: list[tuple[str, int | None]] = []
    stray_lines: list[int] = []
    lines_with_ops = 0
    for number, line in enumerate(without_markup(text).split("\n"), 1):
        line = re.sub(r"(?:^| )#.*", "", line)
        line = re.sub(r"(?<![\w,])\d{1,3}(?:,\d{3})+(?![\w,])", lambda match: match[0].replace(",", ""), line)
        words = [word.strip(":") for word in re.findall(r"[^\s,;\[\]{}\"']+", line) if word.strip("-*:=•")]
        line_entries = _parse_entries(words)
        entries += line_entries
        lines_with_ops += bool(line_entries)
        if words and not line_entries:
            stray_lines.append(number)
            if len(stray_lines) > 20 + lines_with_ops:
                return None
    if len(stray_lines) > 4 + lines_with_ops or not any(_SURELY_AN_OP.search(name) for name, _ in entries):
        return None
    counted = any(count is not None for _, count in entries)
    weights: Counter[str] = Counter()
    for name, count in entries:
        weights[dotted(name)] += 1 if count is None else count
    op_list = OpList("op census", dict(weights), "calls")
    if not counted:
        op_list = OpList("list of ops", dict.fromkeys(weights, 1))
    op_list.written = _names_as_written(name for name, _ in entries)
    op_list.any_overload = {dotted(name) for name, _ in entries if not name.endswith(".default")}
    if stray_lines:
        op_list.warnings.append(f"no op was read on line {', '.join(map(str, stray_lines[:10]))}")
    return op_list


def _parse_entries(words: list[str]) -> list[tuple[str, int | None]]:
    """Return the ops among one line's words, each with its count if it has one."""
    if all(map(OP.fullmatch, words)):
        return [(word, None) for word in words]
    if len(words) > 2 and len(words) % 2 and not _COUNT.fullmatch(words[0]):
        words = words[1:]  # the title of a census that was flattened to one line
    for names, counts in ((words[1::2], words[::2]), (words[::2], words[1::2])):
        if len(names) == len(counts) and all(map(OP.fullmatch, names)) and all(map(_COUNT.fullmatch, counts)):
            return list(zip(names, map(int, counts), strict=True))
    return []


def census_text(calls: Mapping[str, int]) -> str:
    """Return the call counts as `sort | uniq -c | sort -n` prints them."""
    ordered = sorted(calls, key=lambda op: (calls[op], op))
    return "".join(f"{calls[op]:7} {op if op.isprintable() else json.dumps(op)}\n" for op in ordered)


def coverage_text(models: Mapping[str, int], offered: Iterable[str]) -> str:
    """Return the text of PyTorch mobile's `coverage.yaml`."""
    generated = set(offered)
    covered = {qualified(op): count for op, count in models.items() if op in generated}
    uncovered = {qualified(op): count for op, count in models.items() if op not in generated}
    return _dump_yaml(
        _coverage=round(100 * len(covered) / len(models), 2) if models else 0.0,
        _covered_ops=len(covered),
        _generated_ops=len(generated),
        _production_ops=len(models),
        _uncovered_ops=len(uncovered),
        all_generated_ops=sorted(map(qualified, generated)),
        covered_ops=covered,
        uncovered_ops=uncovered,
    )


def manifest_text(kernel_keys: Mapping[str, Iterable[str]], models: Mapping[str, Iterable[str]]) -> str:
    """Return the text of ExecuTorch's `selected_operators.yaml`. An op without keys gets the default kernel."""
    flags = {"include_all_overloads": False, "is_root_operator": True, "is_used_for_training": True}
    return _dump_yaml(
        build_features=[],
        custom_classes=[],
        et_kernel_metadata={qualified(op): sorted(keys) or ["default"] for op, keys in kernel_keys.items()},
        include_all_non_op_selectives=False,
        include_all_operators=False,
        kernel_metadata={},
        operators={qualified(op): {"debug_info": sorted(models[op]), **flags} for op in kernel_keys},
    )


def _dump_yaml(**document: Any) -> str:
    return yaml.safe_dump(document, width=2**30)
