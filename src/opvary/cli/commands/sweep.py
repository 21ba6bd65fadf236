"""Run one op over a grid of sizes, arguments, dtypes, layouts and settings, and show a pivot table.

  opvary sweep mm --arg self=32xK --arg mat2=Kx32 --vary K=64..4096:x4 --vary fidelity=LoFi,HiFi2,HiFi4
  opvary sweep ttnn.exp --arg input_tensor=32xW --vary W=32,33 --vary dtype=bfloat16,bfloat8_b
  opvary sweep grids.json         the entries of a variation file that have a "grid"
  opvary sweep reports/latest     a stored run's tables again, for example with other --rows

Combinations that torch refuses are counted and left out. Exit status: 1 if a case fails.
"""

import argparse
import os
import shlex
from dataclasses import replace
from pathlib import Path

from opvary.data.result import SKIPPING
from opvary.data.store import INFO_FILE, Run, load_run, record_files
from opvary.data.tensor import InvalidVariation
from opvary.data.variation import Variation
from opvary.errors import UserError
from opvary.files import FileKind, Output
from opvary.inputs.variation_file import VariationFile, find_variation_files, read_variation_file
from opvary.reports import formatting, pivot
from opvary.reports.layout import Terminal, show
from opvary.reports.write import write_reports
from opvary.runner.batch import Batch
from opvary.runner.options import RUN_OPTIONS, RunOptions, add_options, refuse_options

_CASES_FILE = FileKind.json_object("a file of a sweep's cases", "variations", model="sweep")


def configure(parser: argparse.ArgumentParser) -> None:
    def names(text: str) -> list[str]:
        return text.replace("-", "_").split(",")

    add = parser.add_argument
    add(
        "op",
        nargs="?",
        metavar="OP",
        help="mm, aten.mm.default or ttnn.matmul; or a variation file; or a run",
    )
    about = "an argument: a tensor such as MxK or 1x64:int64, a number, a list, or JSON; repeatable"
    add("--arg", action="append", default=[], metavar="NAME=VALUE", help=about)
    about = "an axis: a size, an argument, dtype, layout, memory, NAME.FIELD or a setting; repeatable"
    add("--vary", action="append", default=[], metavar="AXIS=A,B", help=about)
    add(
        "--rows",
        type=names,
        default=[],
        metavar="AXES",
        help="the table's row axes (default: those that affect the result)",
    )
    add("--columns", type=names, default=[], metavar="AXES", help="the table's column axes")
    add("--show", choices=tuple(pivot.METRICS), help="the metric to show (default: rel_l2)")
    add_options(parser, RUN_OPTIONS)


def run(args: argparse.Namespace) -> int:
    is_stored = args.op and not args.vary and (Path(args.op) / INFO_FILE).is_file()
    is_from_file = not args.op or is_stored or args.op.endswith(".json") or "/" in args.op
    if is_from_file and (args.arg or args.vary):
        raise UserError("--arg and --vary need an op, as in: opvary sweep mm --arg self=MxK ...")
    if args.resume and args.op:
        raise UserError("--resume finishes the sweep that it names; leave out OP")
    if not (args.op or args.variations or args.resume):
        raise UserError("name an op, a variation file with a grid, or a run")
    if is_stored:
        refuse_options(args, RUN_OPTIONS - {"strict"}, "with a stored run, which is only shown again")
        sweep = load_run(args.op)
    elif args.resume:
        sweep = _resume(args)
    else:
        sweep = _run_sweep(args, _grid_from_files(args) if is_from_file else _grid_from_arguments(args))
    view = pivot.SweepView(args.rows, args.columns, args.show or "rel_l2")
    pivots, out = pivot.pivots_of(sweep.results, view.show), Terminal.for_stdout()
    if is_stored and not pivots:
        raise UserError(f"{args.op}: no case of this run comes from a grid")
    _check_axes(args, [axis for table in pivots for axis in table.axes])
    for table in pivots:
        pivot.write_pivot(out, table, sweep, args.rows, args.columns)
    out.gap()
    for line in formatting.caveats(sweep):
        out.line(line, "warn")
    if sweep.path and (args.rows or args.columns or args.show):
        try:
            view.save(sweep.path)
            write_reports(sweep, sweep.path)
        except (UserError, OSError) as error:  # another's run can still be shown here
            out.line(f"The page keeps its earlier view: {error}", "warn")
    folder = os.path.relpath(sweep.path or "")
    show(f"{out.text()}Heat map: {folder}/index.html\nFlat rows: opvary export csv {shlex.quote(folder)}\n")
    is_failed = any(result.fails(strict=args.strict) and result.known is None for result in sweep.results)
    return int(
        is_failed or not sweep.info.finished or all(result.outcome in SKIPPING for result in sweep.results)
    )


def _grid_from_arguments(args: argparse.Namespace) -> list[Variation]:
    """Return the variations of the grid that OP, `--arg` and `--vary` describe."""
    from opvary.inputs.grid import expand, grid_entry
    from opvary.ops import load_definitions, record_of
    from opvary.runner.device import kernel_ops

    options = RunOptions.from_namespace(args)
    if not args.vary or args.variations:
        raise UserError("give an op its axes with --vary, as in --vary K=32,64, and no --variations")
    for source in options.definitions:
        load_definitions(source)
    try:
        entry = grid_entry(args.op, args.arg, args.vary, lambda: kernel_ops(options.kernel_folders))
        if options.mesh_shape and record_of(entry["op"]).takes_placement:
            entry["device"] = {"mesh": list(options.mesh_shape)}
        return expand(entry)
    except InvalidVariation as error:
        raise UserError(str(error)) from None


def _grid_from_files(args: argparse.Namespace) -> list[Variation]:
    """Return the variations that come from a grid in the given files."""
    from opvary.ops import load_definitions

    for source in RunOptions.from_namespace(args).definitions:
        load_definitions(source)
    sources = [*filter(None, [args.op]), *(args.variations or ())]
    files = map(read_variation_file, find_variation_files(sources))
    if variations := [variation for file in files for variation in file.variations if variation.point]:
        return variations
    raise UserError(f'{", ".join(sources)}: no entry has a "grid"')


def _resume(args: argparse.Namespace) -> Run:
    from opvary.runner.execution import run_and_store

    return run_and_store(Batch.from_arguments(args, command="sweep"))


def _run_sweep(args: argparse.Namespace, variations: list[Variation]) -> Run:
    """Run the variations, after saving them in the run's folder, where `--resume` finds them."""
    from opvary.runner.execution import run_and_store

    axes = [axis for variation in variations if variation.point for axis in variation.point.at]
    _check_axes(args, axes)
    if args.dtype and any(axis.endswith("dtype") for axis in axes):
        raise UserError("--dtype would override the grid's own dtypes; leave out one of them")
    batch = Batch.from_arguments(
        argparse.Namespace(**vars(args) | {"variations": None}), variations, command="sweep"
    )
    assert batch.folder is not None
    inputs = [args.op, *RunOptions.from_namespace(args).input_files()]
    saved = Output(batch.folder / "sweep-cases.json", _CASES_FILE, inputs=inputs)
    VariationFile("sweep", variations).save(saved)
    record_files(batch.folder, saved.path)
    return run_and_store(
        replace(batch, options=replace(batch.options, variations=(str(saved),)), has_object_variations=False)
    )


def _check_axes(args: argparse.Namespace, axes: list[str]) -> None:
    """Raise `UserError` if `--rows` or `--columns` names an unknown axis, or both name the same one."""
    for name in (*args.rows, *args.columns):
        if name not in axes:
            raise UserError(f"there is no axis {name!r:.60}; there are {', '.join(dict.fromkeys(axes))}")
        if name in args.rows and name in args.columns:
            raise UserError(f"the axis {name!r} cannot be in both --rows and --columns")
