"""Write variations, or a run, in the format of another tool.

input-variations     pytorch2.0_ttnn's page: a score for each op, then each variation
stage-table          tt-torch's table of how far each case got
census               calls by op, as `sort | uniq -c | sort -n` prints them
coverage             PyTorch mobile's coverage.yaml
selected-operators   ExecuTorch's selective-build manifest
csv                  one flat row for each case, with a column for each axis of a sweep
"""

import argparse
from functools import partial
from pathlib import Path

from opvary.cli.commands.coverage import add_kernels_option
from opvary.errors import UserError
from opvary.files import write_text
from opvary.formats import read_any
from opvary.reports.layout import note, show
from opvary.result import load_run
from opvary.result.store import INFO_FILE, RESULTS_FILE
from opvary.variation import Invalid, merge

FORMATS = ("input-variations", "stage-table", "census", "coverage", "selected-operators", "csv")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("format", choices=FORMATS, metavar="FORMAT", help="one of those above")
    parser.add_argument(
        "sources",
        nargs="+",
        metavar="SOURCE",
        help="a run; or variation files, folders of them, `zoo`, or files that `opvary import` reads",
    )
    parser.add_argument("-o", "--output", type=Path, metavar="FILE", help="default: standard output")
    add_kernels_option(parser)


def run(args: argparse.Namespace) -> int:
    from opvary.export import WRITERS, Source
    from opvary.formats.variation_file import find_variation_files
    from opvary.runner.kernel_index import kernel_ops

    find_kernels = partial(kernel_ops, args.kernels)
    paths = [Path(source) for source in args.sources]
    runs = [path for path in paths if path.name in (INFO_FILE, RESULTS_FILE) or (path / INFO_FILE).is_file()]
    if runs and len(paths) > 1:
        raise UserError(f"{runs[0]}: a run is exported on its own; join runs first with `opvary merge`")
    if runs:
        stored = load_run(runs[0])
        files = [Path(stored.path or "") / name for name in (INFO_FILE, RESULTS_FILE)]
        try:
            source = Source([result.variation() for result in stored.results], stored, find_kernels)
        except Invalid as error:
            raise UserError(f"{runs[0]}: a result is damaged: {error}") from None
    else:
        files = find_variation_files(args.sources)
        source = Source(merge(v for file in files for v in read_any(file).variations), None, find_kernels)
    if args.output and args.output.resolve() in {file.resolve() for file in files}:
        raise UserError(f"{args.output}: this is a source, and would be lost; choose another output")
    if not source.variations:
        raise UserError(f"{', '.join(args.sources)}: there are no variations to export")
    text = WRITERS[args.format](source)
    if args.output:
        write_text(args.output, text)
    else:
        show(text)
    for warning in source.warnings:
        note(f"opvary: warning: {warning}")
    return 0
