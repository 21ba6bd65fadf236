"""Drafting known-failure entries from a run."""

import json
import re
import textwrap
from dataclasses import asdict
from pathlib import Path

from opvary.errors import UserError
from opvary.files import read_text, write_text
from opvary.formats.known_file import FORMAT, parse_entries
from opvary.groups import grouped
from opvary.reports import wording
from opvary.reports.known import KnownFailures
from opvary.reports.layout import printable
from opvary.result import FAILING, SKIPPING, Result, Run, RunInfo
from opvary.result.cause import cause_of
from opvary.result.gist import gist_of
from opvary.result.size import Size

_STRICT = (FAILING | SKIPPING | {"imprecise"}) - {"not_run"}
_HEADER = f"""\
# Known failures, for `opvary run --known FILE`. Give each entry its real reason and a link.
# A pattern is a variation's id or an op. In patterns and causes * is any text; in causes # is any number.
# A case whose gain or rel_l2 moves far from its entry's is no longer expected.
# To limit an entry to some releases, add:  versions: {{ttnn: ">=0.76,<0.81"}}
format: {FORMAT}
failures:
"""


def draft(run: Run, path: Path, *, strict: bool = False) -> list[Result]:
    """Add entries for the failures that the file does not expect yet, and return those failures.

    What the file already holds stays as it is, comments included.
    """
    text = read_text(path) if path.is_file() else ""
    text = text.rstrip("\n") + "\n" if text.strip() else _HEADER
    known = KnownFailures(parse_entries(text, path), path)
    outcomes = _STRICT if strict else FAILING
    new = [r for r in run.results if r.outcome in outcomes and not known.expecting(r, run.info)]
    ordered = sorted(new, key=lambda result: (result.op, result.id))
    causes = grouped(ordered, lambda result: (result.op, result.outcome, cause_of(result).text))
    groups = [cases for results in causes.values() for cases in _by_size(results)]
    first = re.search(r"^( *)- ", text.partition("failures")[2] if known.entries else "", re.MULTILINE)
    indent = first[1] if first else "  "
    if groups:
        text = re.sub(r"^failures: *\[\]", "failures:", text, flags=re.MULTILINE)
    text += "".join(textwrap.indent(_entry_text(cases, run.info), indent) for cases in groups)
    try:
        whole = len(parse_entries(text, path)) == len(known.entries) + len(groups)
    except UserError:
        whole = False
    if not whole:
        raise UserError(f"{path}: cannot be added to, as it does not end with its list; draft to a new file")
    write_text(path, text)
    return new


def _by_size(results: list[Result]) -> list[list[Result]]:
    """So that no entry's range is wide enough to hide a large move of one of its cases."""
    parts: list[list[Result]] = []
    for result in sorted(results, key=lambda it: it.deciding.rel_l2 or 0):
        part = next((part for part in parts if _is_near(part[0], result)), None)
        if part is None:
            parts.append(part := [])
        part.append(result)
    return [sorted(part, key=lambda it: it.id) for part in parts]


def _is_near(one: Result, other: Result) -> bool:
    return Size.of([one]).holds(other) and Size.of([other]).holds(one)


def _figure_lines(cases: list[Result]) -> list[str]:
    """None for a failure that is not the same twice."""
    if any(case.retry not in (None, "steady") or case.has("unsteady", "on_repeat") for case in cases):
        return []
    lines = []
    for name, span in asdict(Size.of(cases)).items():
        if ends := list(dict.fromkeys(f"{end:.6g}" for end in span or ())):
            lines.append(f"  {name}: {ends[0]}" if len(ends) == 1 else f"  {name}: [{', '.join(ends)}]")
    return lines


def _entry_text(cases: list[Result], info: RunInfo) -> str:
    first = cases[0]
    fields = {
        "outcome": first.outcome,
        "cause": cause_of(first).text,
        "target": info.target,
        **({"chip": info.chip} if info.chip else {}),
        "reason": gist_of(cases) or first.outcome,
        "link": "",
    }
    lines = [f"- pattern:  # {_comment(first.op)}"]
    lines += [
        f"    - {_quoted(case.id)}  # {_comment(wording.shapes_text(case))}".rstrip("# ") for case in cases
    ]
    lines += [f"  {name}: {_quoted(value)}" for name, value in fields.items()]
    return "\n" + "\n".join(lines + _figure_lines(cases)) + "\n"


def _comment(text: str) -> str:
    return printable(text).encode("ascii", errors="replace").decode()


def _quoted(text: str) -> str:
    if re.fullmatch(r"[A-Za-z_][A-Za-z0-9_-]*", text):
        return text
    escaped = json.dumps(text, ensure_ascii=False)
    return "".join(letter if letter.isprintable() else f"\\U{ord(letter):08x}" for letter in escaped)
