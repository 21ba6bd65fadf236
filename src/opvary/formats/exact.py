"""Comments that let an exported table read back exactly.

The tables have no place for dtypes, strides, values or settings. Where a row would read back as another
variation, a comment below the tables holds the true one. It names the row by the id that the row reads
as, so it lapses if the row is edited.
"""

import json
import re
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import replace

from opvary.formats.rows import Table, settled
from opvary.variation import Invalid, Variation

COMMENT = re.compile(r"^[ \t]*<!--[ \t]*opvary[ \t]+(\d{12})[ \t]+(.*)-->", re.MULTILINE)
_SYMBOLIC = r"(?:[su]?\d{1,18}(?: [-+*] [su]?\d{1,18}){0,9})"
_PLAIN = re.compile(
    rf"\?|-?[a-z_]\w{{0,99}}|Proxy\(\w+\)|<{_SYMBOLIC}>|<\[{_SYMBOLIC}(?:, {_SYMBOLIC}){{0,15}}\]>", re.ASCII
)


def is_plain(text: str) -> bool:
    """Whether the text can stand in a table's cell without being taken for a part of the table."""
    return bool(_PLAIN.fullmatch(text))


def comments(written: Sequence[Variation], read_back: Sequence[Variation]) -> str:
    pairs = [(settled(row), true) for row, true in zip(read_back, written, strict=True)]
    changed = {
        row.id for row, true in pairs if (row.id, bool(row.incomplete)) != (true.id, bool(true.incomplete))
    }
    lines = []
    for row, true in pairs:
        if row.id in changed:  # twins are all listed, since they are told apart by their order
            text = json.dumps(replace(true, modules={}, baseline={}, calls=1).to_json())
            for mark in "<>":
                text = text.replace(mark, f"\\u{ord(mark):04x}")
            lines.append(f"<!-- opvary {row.id[-12:]} {text} -->\n")
    return "\n" + "".join(lines) if lines else ""


def restore(table: Table, text: str) -> Table:
    waiting: dict[str, deque[Variation]] = defaultdict(deque)
    for digits, entry in COMMENT.findall(text):
        try:
            variation = Variation.from_json(json.loads(entry))
        except (Invalid, ValueError, RecursionError) as error:
            table.warnings.append(f"the comment on row {digits} is damaged, and is left out: {error}")
        else:
            waiting[digits].append(variation)
    if waiting:
        for place, row in enumerate(table.rows):
            if queue := waiting.get(settled(row).id[-12:]):
                table.rows[place] = replace(queue.popleft(), baseline=row.baseline)
    return table
