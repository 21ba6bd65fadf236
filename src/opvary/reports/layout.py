"""Headings, lines and tables, for a terminal or for Markdown. Whatever text they are given stays text."""

from __future__ import annotations

import re
import shutil
import sys
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from itertools import zip_longest
from textwrap import TextWrapper
from typing import TypeVar

from rich.cells import cell_len
from rich.console import Console, JustifyMethod
from rich.style import Style
from rich.table import Table
from rich.text import Text

Row = Sequence[str]
_Item = TypeVar("_Item")

_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
# An underscore can end emphasis only at the end of a word, and a bracket makes a link only before `(` or `:`.
_MARKUP = re.compile(r"[\\`*|~$<>&]|_(?!_*[^\W_])|(?<=\])[(:]")
_PLAIN = re.compile(r"[A-Za-z0-9.+-]*")
_BLOCK_START = re.compile(r"^(\d*)([#+.)=-])(?=[\s#=-])")
_ENTITIES = {"<": "&lt;", ">": "&gt;", "&": "&amp;"}
_MAX_UNWRAPPED = 24  # to make room for a table's names, cells are wrapped down to this width
_NAME_ABOVE = "\x01"  # marks the row under a name that has a line of its own; no printable text holds it
_STYLES = {"bold": "bold", "dim": "dim", "bad": "red", "good": "green", "warn": "yellow"}


def printable(text: str) -> str:
    """Return text as one line, with control characters written as escapes."""
    return _UNPRINTABLE.sub(lambda match: " " if match[0] in "\n\t" else ascii(match[0])[1:-1], text)


def escape_markdown(text: str) -> str:
    if _PLAIN.fullmatch(text):  # most cells are numbers
        return text
    return _MARKUP.sub(lambda match: _ENTITIES.get(match[0], "\\" + match[0]), printable(text))


class Document(ABC):
    """Collects a report's lines. A style is one of bold, dim, bad, good and warn."""

    def __init__(self) -> None:
        self._lines: list[str] = []

    @abstractmethod
    def heading(self, text: str, level: int = 2, style: str = "") -> None: ...

    @abstractmethod
    def line(self, text: str, style: str = "") -> None: ...

    @abstractmethod
    def item(self, text: str, style: str = "", depth: int = 0) -> None: ...

    @abstractmethod
    def command(self, text: str) -> None:
        """Write a shell command on one line, so that it can be pasted."""

    @abstractmethod
    def table(
        self, header: Row, rows: Sequence[Row], *, left: Collection[int] = (0,), styles: Sequence[str] = ()
    ) -> None:
        """Write a table. Columns are right-aligned, except those in `left`. `styles` has one for each row."""

    def fits(self, header: Row, rows: Sequence[Row]) -> bool:
        """Return whether a table fits the document's width."""
        return True

    def first(self, items: Sequence[_Item], limit: int | None, where: str, depth: int = 0) -> Iterator[_Item]:
        """Yield at most about `limit` items, then write a line "and N more" that ends with `where`."""
        if limit is None or len(items) <= limit + 1:  # that line would take as much room as one item
            yield from items
        else:
            yield from items[:limit]
            self.item(f"and {len(items) - limit:,} more{where}", "dim", depth)

    def gap(self) -> None:
        """Write an empty line, unless there already is one."""
        if self._lines and self._lines[-1]:
            self._lines.append("")

    def text(self) -> str:
        return "\n".join(self._lines).rstrip("\n") + "\n"


class Markdown(Document):
    def heading(self, text: str, level: int = 2, style: str = "") -> None:
        self.gap()
        self._lines += [f"{'#' * level} {escape_markdown(text)}", ""]

    def line(self, text: str, style: str = "") -> None:
        self.gap()
        self._lines += [self._inline(text, style), ""]

    def item(self, text: str, style: str = "", depth: int = 0) -> None:
        self._lines.append(f"{'  ' * depth}- {self._inline(text, '')}")

    def command(self, text: str) -> None:
        self.gap()
        self._lines += ["```sh", printable(text), "```", ""]

    def table(
        self, header: Row, rows: Sequence[Row], *, left: Collection[int] = (0,), styles: Sequence[str] = ()
    ) -> None:
        self.gap()
        rule = "|" + "|".join("---" if column in left else "--:" for column in range(len(header))) + "|"
        first, *rest = ("| " + " | ".join(map(escape_markdown, row)) + " |" for row in (header, *rows))
        self._lines += [first, rule, *rest, ""]

    @staticmethod
    def _inline(text: str, style: str) -> str:
        escaped = _BLOCK_START.sub(r"\1\\\2", escape_markdown(text).strip())
        return f"**{escaped}**" if style in ("bold", "bad", "warn") else escaped


class Terminal(Document):
    """A document for a terminal. What is too long is wrapped, never cut, and a row's name stays whole."""

    def __init__(self, width: int, color: bool) -> None:
        super().__init__()
        self.width = max(width, 40)
        self.color = color
        # With a height too, rich asks the terminal nothing.
        self._console = Console(width=self.width, height=25, color_system="standard" if color else None)

    @classmethod
    def for_stdout(cls) -> Terminal:
        console = Console()
        return cls(shutil.get_terminal_size().columns, bool(console.color_system) and not console.no_color)

    def heading(self, text: str, level: int = 2, style: str = "") -> None:
        self.gap()
        self._write_wrapped(text, f"bold {style}", "", "")

    def line(self, text: str, style: str = "") -> None:
        self._write_wrapped(text, style, "", "  ")

    def item(self, text: str, style: str = "", depth: int = 0) -> None:
        self._write_wrapped(text, style, "  " * (depth + 1), "  " * (depth + 2))

    def command(self, text: str) -> None:
        self._lines.append(f"  {printable(text)}")

    def fits(self, header: Row, rows: Sequence[Row]) -> bool:
        return self._width_of(_rich_table(header, rows, gap=1)) <= self.width

    def _width_of(self, table: Table) -> int:
        return self._console.measure(table, options=self._console.options.update_width(10**6)).maximum

    def table(
        self, header: Row, rows: Sequence[Row], *, left: Collection[int] = (0,), styles: Sequence[str] = ()
    ) -> None:
        gap = 2 if self._width_of(_rich_table(header, rows, gap=2)) <= self.width else 1
        above = self._long_names(header, rows) if gap == 1 and 0 in left else {}
        with self._console.capture() as drawn:
            self._console.print(_rich_table(header, rows, left, styles, gap=gap, without_name=above))
        names = iter(above.items())
        for line in drawn.get().splitlines():
            if _NAME_ABOVE in line:
                number, name = next(names)
                self._write_wrapped(name, styles[number] if number < len(styles) else "", "", "")
            self._lines.append(line.replace(_NAME_ABOVE, "").rstrip())

    def _long_names(self, header: Row, rows: Sequence[Row]) -> dict[int, str]:
        """Return the first cells, by row, that have a word too long to stand beside the other cells."""
        if self.fits(header, rows):
            return {}
        others = [["", *(cell[:_MAX_UNWRAPPED] for cell in row[1:])] for row in rows]
        room = self.width - self._width_of(_rich_table(["x", *header[1:]], others, gap=1)) + 1
        return {number: row[0] for number, row in enumerate(rows) if _longest_word(row[0]) > max(room, 8)}

    def _write_wrapped(self, text: str, style: str, first_indent: str, later_indent: str) -> None:
        wrapper = TextWrapper(
            self.width, first_indent, later_indent, break_long_words=False, break_on_hyphens=False
        )
        paint = Style.parse(" ".join(_STYLES[name] for name in style.split()) if self.color else "")
        self._lines += map(paint.render, wrapper.wrap(printable(text)))


def _longest_word(text: str) -> int:
    return max(map(cell_len, printable(text).split()), default=0)


def _rich_table(
    header: Row,
    rows: Sequence[Row],
    left: Collection[int] = (),
    styles: Sequence[str] = (),
    *,
    gap: int,
    without_name: Collection[int] = (),
) -> Table:
    """Build a table. The rows in `without_name` have a mark in place of their first cell."""
    cells = [list(map(printable, row)) for row in rows]
    for number in without_name:
        cells[number][0] = _NAME_ABOVE
    has_names = 0 in left and not any(" " in row[0] for row in cells)
    table = Table(box=None, padding=(0, 0, 0, gap), pad_edge=False, header_style="dim")
    for index, name in enumerate(header):
        two_lines = Text("\n".join(printable(name).rsplit(" ", 1)))
        justify: JustifyMethod = "left" if index in left else "right"
        table.add_column(two_lines, justify=justify, overflow="fold", no_wrap=has_names and index == 0)
    for row, style in zip_longest(cells, styles):
        table.add_row(*map(Text, row), style=_STYLES.get(style))
    return table


def print_to_stderr(text: str) -> None:
    """Print progress or a warning, keeping it out of a command's output."""
    print(printable(text), file=sys.stderr, flush=True)


def show(text: str) -> None:
    """Print text, replacing any character that the terminal's encoding lacks."""
    encoding = sys.stdout.encoding or "utf-8"
    sys.stdout.write(text.encode(encoding, errors="replace").decode(encoding))
