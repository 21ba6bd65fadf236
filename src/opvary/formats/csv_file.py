"""Flat rows as CSV that a spreadsheet opens without running any of it."""

import csv
import io
from collections.abc import Mapping, Sequence
from typing import Any

from opvary.files import FileKind

CSV_FILE = FileKind.starting("a table of opvary's cases", r'"id","op",')
_FORMULA_STARTS = tuple("=+-@＝＋－＠")


def csv_text(rows: Sequence[Mapping[str, Any]]) -> str:
    """All text is quoted, so that it stays in one cell whichever separator the reader expects."""
    names = list(dict.fromkeys(name for row in rows for name in row))
    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    writer.writerow(map(_cell, names))
    writer.writerows([_cell(row.get(name)) for name in names] for row in rows)
    return text.getvalue()


def _cell(value: Any) -> Any:
    """An apostrophe tells a spreadsheet that what follows is no formula."""
    if not isinstance(value, str):
        return value
    text = value.replace("\0", "\\x00")
    return f"'{text}" if text.startswith(("\t", "\r")) or text.lstrip().startswith(_FORMULA_STARTS) else text
