"""The output options that `diff` and `history` share."""

import argparse
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from opvary.files import write_text
from opvary.reports.layout import Markdown, Terminal, show

_T = TypeVar("_T")
_FILE_WIDTH = 120


def add_output_options(parser: argparse.ArgumentParser) -> None:
    form = parser.add_mutually_exclusive_group()
    for name, about in (("json", "JSON, with every case"), ("markdown", "Markdown, as for a job summary")):
        form.add_argument(f"--{name}", dest="form", action="store_const", const=name, help=f"write {about}")
    parser.add_argument("--all", action="store_true", help="list every case, not the first few of each kind")
    parser.add_argument(
        "-o", "--output", type=Path, metavar="FILE", help="write here; .md and .json set the form"
    )


def deliver(
    args: argparse.Namespace, subject: _T, write: Callable[..., None], as_json: Callable[[_T], Any]
) -> None:
    form = args.form or (args.output and {".md": "markdown", ".json": "json"}.get(args.output.suffix))
    if form == "json":
        text = msgspec.json.format(json.dumps(as_json(subject))) + "\n"
    else:
        plain = Terminal(_FILE_WIDTH, False) if args.output else Terminal.for_stdout()
        out = Markdown() if form == "markdown" else plain
        write(out, subject, everything=args.all)
        text = out.text()
    if args.output:
        write_text(args.output, text)
    else:
        show(text)
