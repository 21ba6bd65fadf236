"""The output options that `diff` and `history` share."""

import argparse
import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from opvary.files import FileKind, Output
from opvary.reports.layout import Markdown, Terminal, show

_T = TypeVar("_T")
_FILE_WIDTH = 120
DIFF_FILES = (
    FileKind.starting("a diff of runs", r"(# )?From \S.*\sto\s"),
    FileKind.json_object("a diff of runs", "format", "regressions", "differences"),
)
HISTORY_FILES = (
    FileKind.starting("a history of runs", r"(# )?[\d,]+ runs? on "),
    FileKind.json_object("a history of runs", "format", "runs", "first_bad"),
)


def add_output_options(parser: argparse.ArgumentParser) -> None:
    form = parser.add_mutually_exclusive_group()
    for name, about in (("json", "JSON, with every case"), ("markdown", "Markdown, as for a job summary")):
        form.add_argument(f"--{name}", dest="form", action="store_const", const=name, help=f"write {about}")
    parser.add_argument("--all", action="store_true", help="list every case, not the first few of each kind")
    parser.add_argument(
        "-o", "--output", type=Path, metavar="FILE", help="write here; .md and .json set the format"
    )


def check_output(args: argparse.Namespace, kinds: Iterable[FileKind], inputs: Iterable[Path]) -> None:
    """Check the file of `-o` before the work starts, and keep it in `args` for `write_result`."""
    if args.output:
        args.output = Output(args.output, *kinds, inputs=inputs)


def write_result(
    args: argparse.Namespace, subject: _T, write: Callable[..., None], as_json: Callable[[_T], Any]
) -> None:
    """Write `subject` as JSON, Markdown or terminal text, to the `-o` file or to standard output."""
    output: Output | None = args.output
    form = args.form
    if output and not form:
        form = {".md": "markdown", ".json": "json"}.get(output.path.suffix)
    if form == "json":
        text = msgspec.json.format(json.dumps(as_json(subject))) + "\n"
    else:
        plain = Terminal(_FILE_WIDTH, False) if args.output else Terminal.for_stdout()
        out = Markdown() if form == "markdown" else plain
        write(out, subject, everything=args.all)
        text = out.text()
    if output:
        output.write(text)
    else:
        show(text)
