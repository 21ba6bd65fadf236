"""Tables as text: reading Markdown or pasted ones, and writing CSV that a spreadsheet opens safely."""

import csv
import io
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tabulate import tabulate

from opvary.data.tensor import InvalidVariation
from opvary.files import FileKind

MAX_NESTING = 8
MAX_ROW = 200_000
_INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b\u200e\u200f\x1a")) | {0xFFFD: " "}
_NUMBER = re.compile(r"-?[\d.]+(e-?\d+)?")
_ENTITIES = {"&lt;": "<", "&gt;": ">", "&#124;": "|", "&nbsp;": " ", "&amp;": "&"}

CSV_FILE = FileKind.starting("a table of opvary's cases", r'"id","op",')
_FORMULA_STARTS = tuple("=+-@＝＋－＠")


class NestingTooDeep(Exception):
    """A row is nested more deeply than any tool writes one, so the whole file is refused."""


def normalize_spaces(text: str) -> str:
    """Return the same lines with single spaces, no invisible characters, and nothing at either end."""
    return "\n".join(" ".join(line.split()) for line in text.translate(_INVISIBLE).split("\n"))


def without_markup(text: str) -> str:
    """Return what a reader of the rendered table sees, line for line."""
    text = re.sub(r"<br ?/?>|\||`", " ", text)
    text = re.sub(r"\\([_<>\[\]*])", r"\1", text)
    return normalize_spaces(re.sub("|".join(_ENTITIES), lambda match: _ENTITIES[match[0]], text))


def split_at_matches(text: str, starts: re.Pattern[str]) -> Iterator[tuple[re.Match[str], str]]:
    """Yield each match of `starts`, with the text from its end to the next match."""
    matches = list(starts.finditer(text))
    for start, following in zip(matches, [*matches[1:], None], strict=False):
        yield start, text[start.end() : following.start() if following else None]


def sections(text: str, headings: re.Pattern[str]) -> Iterator[tuple[str | None, str]]:
    """Yield the text before the first heading, then each heading's name with the text under it."""
    first = headings.search(text)
    yield None, text[: first.start() if first else None]
    for heading, section in split_at_matches(text, headings):
        yield next((group for group in heading.groups() if group), ""), section


def table_rows(
    section: str, index: re.Pattern[str], opening: re.Pattern[str], ending: re.Pattern[str]
) -> Iterator[tuple[str, re.Match[str] | None]]:
    """Yield each row's first cell, and the match of `ending` on its other cells (None if it is cut short).

    A row starts after its `index`. One that has lost its index starts where `opening` matches.
    """
    for number, chunk in sections(section, index):
        text, place = " ".join(chunk.split()), 0
        for end in [*ending.finditer(text), None]:
            row = text[place : end.start() if end else None]
            if end and number is not None and place == 0:
                yield row, end
            elif start := opening.search(row):
                yield row[start.start() :], end
            place = end.end() if end else place


def split_commas(text: str) -> list[str]:
    """Split the text at the commas that are outside all brackets."""
    if len(text) > MAX_ROW:
        raise InvalidVariation(f"the row is longer than {MAX_ROW:,} characters")
    parts, depth, start = [], 0, 0
    for mark in re.finditer(r"[][(){},]", text):
        if mark[0] != ",":
            depth += 1 if mark[0] in "[({" else -1
        elif depth == 0:
            parts.append(text[start : mark.start()].strip())
            start = mark.end()
        if depth > MAX_NESTING:
            raise NestingTooDeep(f"brackets are nested too deeply: the limit is {MAX_NESTING}")
    if depth:
        raise InvalidVariation("its brackets do not match; is it cut short?")
    last = text[start:].strip()
    return [*parts, last] if last else parts


def markdown_cell(text: object) -> str:
    """Escape text from a user's file for a cell of a Markdown table."""
    plain = " ".join(str(text).split()).replace("&", "&amp;").replace("|", "&#124;").replace("`", "'")
    return re.sub(r"\](?=\()", r"\\]", re.sub(r"<(?=[A-Za-z/!?])(?![a-z]\d+\b)", "&lt;", plain))


def markdown_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    """Return a numbered table as pandas writes one: padded, with columns of numbers aligned right."""
    body = [[str(index), *map(str, row)] for index, row in enumerate(rows)]
    sides = ["right" if all(map(_NUMBER.fullmatch, column)) else "left" for column in zip(*body, strict=True)]
    return tabulate(body, ["", *header], "pipe", colalign=sides, disable_numparse=True) + "\n"


def csv_text(rows: Sequence[Mapping[str, Any]]) -> str:
    """Return the rows as CSV. All text is quoted, so it stays in one cell whatever separator is expected."""
    names = list(dict.fromkeys(name for row in rows for name in row))
    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    writer.writerow(map(_csv_cell, names))
    writer.writerows([_csv_cell(row.get(name)) for name in names] for row in rows)
    return text.getvalue()


def _csv_cell(value: Any) -> Any:
    """Prefix text that looks like a formula with an apostrophe, so that a spreadsheet shows it as text."""
    if not isinstance(value, str):
        return value
    text = value.replace("\0", "\\x00")
    return f"'{text}" if text.startswith(("\t", "\r")) or text.lstrip().startswith(_FORMULA_STARTS) else text
