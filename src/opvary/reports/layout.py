"""Headings, lines and tables, for a terminal or for Markdown. Whatever text they are given stays text."""

from __future__ import annotations

import re
import shutil
import sys
import textwrap
from collections.abc import Collection, Sequence
from os import environ

from rich.cells import cell_len

Row = Sequence[str]

_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
# An underscore can end emphasis only at the end of a word, and a bracket makes a link only before `(` or `:`.
_MARKUP = re.compile(r"[\\`*|~$<>&]|_(?!_*[^\W_])|(?<=\])[(:]")
_PLAIN = re.compile(r"[A-Za-z0-9.+-]*")
_BLOCK_START = re.compile(r"^(\d*)([#+.)=-])(?=[\s#=-])")
_ENTITIES = {"<": "&lt;", ">": "&gt;", "&": "&amp;"}
_STYLES = {"bold": "1", "dim": "2", "bad": "31", "good": "32", "warn": "33"}


def printable(text: str) -> str:
    """One line, with control characters spelled out."""
    return _UNPRINTABLE.sub(lambda found: " " if found[0] in "\n\t" else ascii(found[0])[1:-1], text)


def escape_markdown(text: str) -> str:
    if _PLAIN.fullmatch(text):  # most cells are figures
        return text
    return _MARKUP.sub(lambda found: _ENTITIES.get(found[0], "\\" + found[0]), printable(text))


class Document:
    """Collects a report's lines. A style is one of bold, dim, bad, good and warn."""

    def __init__(self) -> None:
        self._lines: list[str] = []

    def heading(self, text: str, level: int = 2, style: str = "") -> None:
        raise NotImplementedError

    def line(self, text: str, style: str = "") -> None:
        raise NotImplementedError

    def item(self, text: str, style: str = "", depth: int = 0) -> None:
        raise NotImplementedError

    def table(
        self, header: Row, rows: Sequence[Row], *, left: Collection[int] = (0,), styles: Sequence[str] = ()
    ) -> None:
        """Columns are set to the right, but for those in `left`. `styles` has one for each row."""
        raise NotImplementedError

    def gap(self) -> None:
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
    """Nothing is ever cut to fit: prose wraps, and a name too long for its column gets its own line."""

    def __init__(self, width: int, color: bool) -> None:
        super().__init__()
        self.width = max(width, 40)
        self.color = color

    @classmethod
    def for_stdout(cls) -> Terminal:
        color = sys.stdout.isatty() and not environ.get("NO_COLOR") and environ.get("TERM") != "dumb"
        return cls(shutil.get_terminal_size().columns, color)

    def heading(self, text: str, level: int = 2, style: str = "") -> None:
        self.gap()
        self._wrapped(text, f"bold {style}", "", "")

    def line(self, text: str, style: str = "") -> None:
        self._wrapped(text, style, "", "  ")

    def item(self, text: str, style: str = "", depth: int = 0) -> None:
        self._wrapped(text, style, "  " * (depth + 1), "  " * (depth + 2))

    def fits(self, header: Row, rows: Sequence[Row]) -> bool:
        widths = _widths(header, rows)
        return sum(widths) + 2 * (len(widths) - 1) <= self.width

    def table(
        self, header: Row, rows: Sequence[Row], *, left: Collection[int] = (0,), styles: Sequence[str] = ()
    ) -> None:
        rows = [[printable(cell) for cell in row] for row in rows]
        widths = _widths(header, rows)
        space = "  " if self.fits(header, rows) else " "
        room = self.width - sum(widths[1:]) - len(space) * (len(widths) - 1)
        widths[0] = min(widths[0], max(room, len(header[0])))
        above = [name.rpartition(" ")[0] for name in header]
        lines: list[tuple[Row, str]] = [(above, "dim")] if any(above) else []
        lines.append(([name.rpartition(" ")[2] for name in header], "dim"))
        for row, style in [*lines, *zip(rows, styles or [""] * len(rows), strict=True)]:
            if cell_len(row[0]) > widths[0]:
                self._add(row[0], style)
                row = ["", *row[1:]]
            cells = []
            for column, cell in enumerate(row):
                padding = " " * (widths[column] - cell_len(cell))
                cells.append(cell + padding if column in left else padding + cell)
            self._add(space.join(cells).rstrip(), style)

    def _wrapped(self, text: str, style: str, first: str, later: str) -> None:
        for line in textwrap.wrap(
            printable(text),
            self.width,
            initial_indent=first,
            subsequent_indent=later,
            break_long_words=False,
            break_on_hyphens=False,
        ):
            self._add(line, style)

    def _add(self, line: str, style: str) -> None:
        codes = ";".join(_STYLES[name] for name in style.split())
        self._lines.append(f"\x1b[{codes}m{line}\x1b[0m" if self.color and codes else line)


def _widths(header: Row, rows: Sequence[Row]) -> list[int]:
    """A heading of several words takes two lines."""
    return [
        max(*map(len, name.rpartition(" ")), *(cell_len(row[column]) for row in rows))
        for column, name in enumerate(header)
    ]


def show(text: str) -> None:
    """Print, even where the terminal's encoding lacks a character."""
    encoding = sys.stdout.encoding or "utf-8"
    sys.stdout.write(text.encode(encoding, errors="replace").decode(encoding))
