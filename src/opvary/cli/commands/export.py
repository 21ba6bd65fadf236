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

from opvary.data.store import INFO_FILE, RESULTS_FILE, load_run
from opvary.data.tensor import InvalidVariation
from opvary.data.variation import merge
from opvary.errors import UserError
from opvary.files import Output
from opvary.reports.layout import print_to_stderr, show
from opvary.runner.options import add_options, refuse_options

FORMATS = ("input-variations", "stage-table", "census", "coverage", "selected-operators", "csv")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("format", choices=FORMATS, metavar="FORMAT", help="one of the formats above")
    parser.add_argument(
        "sources",
        nargs="+",
        metavar="SOURCE",
        help="a run; or variation files, folders of them, `zoo`, or files that `opvary import` reads",
    )
    parser.add_argument(
        "-o", "--output", type=Path, metavar="FILE", help="the file to write (default: standard output)"
    )
    add_options(parser, {"kernels"}, "options for stage-table and coverage")


def run(args: argparse.Namespace) -> int:
    from opvary.inputs.variation_file import find_variation_files
    from opvary.interop.importing import import_file
    from opvary.reports.export import FILE_KINDS, WRITERS, Source
    from opvary.runner.device import kernel_ops

    find_kernels = partial(kernel_ops, args.kernels or ())
    paths = [Path(source) for source in args.sources]
    runs = [path for path in paths if path.name in (INFO_FILE, RESULTS_FILE) or (path / INFO_FILE).is_file()]
    if runs and len(paths) > 1:
        raise UserError(f"{runs[0]}: a run is exported on its own; join runs first with `opvary merge`")
    if args.format != "stage-table" and (runs or args.format != "coverage"):
        refuse_options(
            args, ["kernels"], f"in this export of {args.format}, which does not depend on kernels"
        )
    files = [] if runs else find_variation_files(args.sources)
    output = args.output and Output(args.output, FILE_KINDS[args.format], inputs=files)
    if runs:
        stored = load_run(runs[0])
        try:
            source = Source([result.variation() for result in stored.results], stored, find_kernels)
        except InvalidVariation as error:
            raise UserError(f"{runs[0]}: a result is damaged: {error}") from None
    else:
        source = Source(
            merge(variation for file in files for variation in import_file(file).file.variations),
            None,
            find_kernels,
        )
    if not source.variations:
        raise UserError(f"{', '.join(args.sources)}: there are no variations to export")
    text = WRITERS[args.format](source)
    if output:
        output.write(text)
    else:
        show(text)
    for warning in source.warnings:
        print_to_stderr(f"opvary: warning: {warning}")
    return 0
