"""Drafting known-failure entries from a run."""

import json
import re
import textwrap
from pathlib import Path

import msgspec

from opvary.errors import UserError
from opvary.files import Output, read_text
from opvary.formats.known_file import FORMAT, KNOWN_FILE, parse_entries
from opvary.reports import wording
from opvary.reports.known import KnownFailures
from opvary.reports.layout import printable
from opvary.result import FAILING, SKIPPING, FailureGroup, Result, Run, RunInfo, group_failures
from opvary.result.size import Size

_STRICT = (FAILING | SKIPPING | {"imprecise"}) - {"not_run"}
_HEADER = f"""\
# Known failures, for `opvary run --known FILE`. Give each entry its real reason and a link.
# A pattern is a variation's id or an op. In patterns and signatures * is any text; # stands for any number.
# A case whose gain or rel_l2 moves far from its entry's is no longer expected.
# To limit an entry to some releases, add:  versions: {{ttnn: ">=0.76,<0.81"}}
format: {FORMAT}
failures:
"""


def draft(run: Run, path: Path, *, strict: bool = False) -> list[Result]:
    """Add entries for the failures that the file does not expect yet, and return those failures.

    What the file already holds stays as it is, comments included.
    """
    output = Output(path, KNOWN_FILE)
    text = read_text(path) if path.is_file() else ""
    if "\N{REPLACEMENT CHARACTER}" in text and "\N{REPLACEMENT CHARACTER}".encode() not in path.read_bytes():
        raise UserError(f"{path}: some of its characters would be lost by adding to it; save it as UTF-8")
    text = text.rstrip("\n") + "\n" if text.strip() else _HEADER
    known = KnownFailures(parse_entries(text, path), path)
    outcomes = _STRICT if strict else FAILING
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
        raise UserError(f"{path}: cannot be added to, as it does not end with its list; draft to a new file")
    if groups or not known.entries:
        output.write(text)
    return new


def _entry_text(group: FailureGroup, info: RunInfo) -> str:
    cases = sorted(group.results, key=lambda case: case.id)
    lines = [f"- pattern:  # {_comment(', '.join(group.ops))}"]
    for case in cases:
        lines.append(f"    - {_quoted(case.id)}  # {_comment(wording.shapes_text(case))}".rstrip("# "))
    fields = {"outcome": group.outcome, "signature": str(group.signature), "target": info.target}
    if info.chip:
        fields["chip"] = info.chip
    fields |= {"reason": group.description, "link": ""}
    lines += [f"  {name}: {_quoted(value)}" for name, value in fields.items()]
    if side_effects := sorted({kind for case in cases for kind in case.further_side_effects}):
        lines.append(f"  side_effects: [{', '.join(side_effects)}]")
    return "\n" + "\n".join(lines + _size_lines(cases)) + "\n"


def _size_lines(cases: list[Result]) -> list[str]:
    """Give one size for all cases if they are alike, and otherwise each its own.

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
    return Size.of([one]).matches(other) and Size.of([other]).matches(one)


def _size_fields(cases: list[Result]) -> list[str]:
    fields = []
    for name, span in msgspec.structs.asdict(Size.of(cases)).items():
        if ends := list(dict.fromkeys(f"{end:.6g}" for end in span or ())):
            fields.append(f"{name}: {ends[0]}" if len(ends) == 1 else f"{name}: [{', '.join(ends)}]")
    return fields


def _comment(text: str) -> str:
    return printable(text).encode("ascii", errors="replace").decode()


def _quoted(text: str) -> str:
    if re.fullmatch(r"[A-Za-z_][A-Za-z0-9_-]*", text):
        return text
    escaped = json.dumps(text, ensure_ascii=False)
    return "".join(letter if letter.isprintable() else f"\\U{ord(letter):08x}" for letter in escaped)
