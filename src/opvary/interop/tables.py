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


def tidy(text: str) -> str:
    """The same lines, with single spaces and nothing at either end."""
    return "\n".join(" ".join(line.split()) for line in text.translate(_INVISIBLE).split("\n"))


def without_markup(text: str) -> str:
    """What a reader of the rendered table sees, line for line."""
    text = re.sub(r"<br ?/?>|\||`", " ", text)
    text = re.sub(r"\\([_<>\[\]*])", r"\1", text)
    return tidy(re.sub("|".join(_ENTITIES), lambda found: _ENTITIES[found[0]], text))


def pieces(text: str, starts: re.Pattern[str]) -> Iterator[tuple[re.Match[str], str]]:
    """Each match of `starts`, with the text from its end to the next one."""
    found = list(starts.finditer(text))
    for start, following in zip(found, [*found[1:], None], strict=False):
        yield start, text[start.end() : following.start() if following else None]


def sections(text: str, headings: re.Pattern[str]) -> Iterator[tuple[str | None, str]]:
    """The text before the first heading, then each heading's name with the text under it."""
    first = headings.search(text)
    yield None, text[: first.start() if first else None]
    for heading, section in pieces(text, headings):
        yield next((group for group in heading.groups() if group), ""), section


def table_rows(
    section: str, index: re.Pattern[str], opening: re.Pattern[str], ending: re.Pattern[str]
) -> Iterator[tuple[str, re.Match[str] | None]]:
    """Each row's first cell, and the match of `ending` on its other cells, unless the row is cut short.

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
    """The parts between those commas that stand outside all brackets."""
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
            raise TooDeep(f"brackets are nested too deeply: the limit is {MAX_NESTING}")
    if depth:
        raise InvalidVariation("its brackets do not match; is it cut short?")
    last = text[start:].strip()
    return [*parts, last] if last else parts


class TooDeep(Exception):
    """No tool writes such a row, so the whole file is refused."""


def cell(text: object) -> str:
    """Text from a user's file, made harmless inside a Markdown table."""
    plain = " ".join(str(text).split()).replace("&", "&amp;").replace("|", "&#124;").replace("`", "'")
    return re.sub(r"\](?=\()", r"\\]", re.sub(r"<(?=[A-Za-z/!?])(?![a-z]\d+\b)", "&lt;", plain))


def markdown_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    """A numbered table as pandas writes one: padded, with columns of numbers to the right."""
    body = [[str(index), *map(str, row)] for index, row in enumerate(rows)]
    sides = ["right" if all(map(_NUMBER.fullmatch, column)) else "left" for column in zip(*body, strict=True)]
    return tabulate(body, ["", *header], "pipe", colalign=sides, disable_numparse=True) + "\n"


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
