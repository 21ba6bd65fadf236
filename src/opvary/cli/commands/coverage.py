"""Show which of the ops that you need are covered, and rank those that are missing.

--needs takes an op census, a coverage report, a root_operators list, an ExecuTorch manifest, a plain list
of ops, or variations in any format that `opvary import` reads. By default an op is covered if it has a
kernel, for any of its variants (functional, in-place or `out`).
"""

from __future__ import annotations

import argparse
import json
from pathlib import Path
from typing import TYPE_CHECKING

from opvary.data.store import load_run
from opvary.data.tensor import InvalidVariation
from opvary.data.variation import Variation, merge
from opvary.errors import UserError
from opvary.interop.op_list import OpList
from opvary.reports.layout import Terminal, print_to_stderr, show
from opvary.runner.options import option_arguments, refuse_options
from opvary.words import count, truncated_list

if TYPE_CHECKING:
    from opvary.reports.coverage import Coverage

_COVERED_WORDING = {
    "kernels": "have a kernel",
    "list": "are in the other list",
    "run": "were right in the run",
}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--needs",
        required=True,
        metavar="FILE",
        help="the ops you need: a file, a folder of variations, or `zoo`",
    )
    against = parser.add_mutually_exclusive_group()
    against.add_argument("--have", metavar="FILE", help="compare with this list, by exact name")
    against.add_argument(
        "--run", type=Path, metavar="DIR", help="count only the ops that gave right results in this run"
    )
    for flag, keywords in option_arguments({"kernels"}):
        against.add_argument(flag, **keywords)
    parser.add_argument("--top", type=int, metavar="N", help="missing ops to show (default: 30; 0: all)")
    parser.add_argument("--min", type=float, metavar="PERCENT", help="exit with 1 if coverage is below this")
    parser.add_argument("--json", action="store_true", help="print JSON, with every op")


def run(args: argparse.Namespace) -> int:
    from opvary.reports import coverage

    if args.min is not None and not 0 <= args.min <= 100:
        raise UserError(f"--min {args.min}: expected a percentage from 0 to 100")
    if args.json:
        refuse_options(args, ["top"], "with --json, which lists every op")
    top = 30 if args.top is None else args.top
    needs = _read_ops(args.needs)
    listed = coverage.as_list(needs)
    if not listed.weights:
        raise UserError(f"{args.needs}: read as {listed.kind}, it lists no ops")
    if args.have:
        result = coverage.by_name(listed, coverage.as_list(_read_ops(args.have)))
    elif args.run:
        try:
            result = coverage.by_run(listed, load_run(args.run), needs if isinstance(needs, list) else ())
        except InvalidVariation as error:
            raise UserError(f"{args.run}: a result is damaged: {error}") from None
    else:
        from opvary.runner.device import kernel_ops

        result = coverage.by_kernels(listed, kernel_ops(args.kernels or ()))
    if args.json:
        show(json.dumps(result.to_json(), indent=2) + "\n")
    else:
        show(_coverage_text(result, args.needs, top))
    return int(args.min is not None and 100 * len(result.covered) < args.min * len(result.needs))


def _read_ops(source: str) -> OpList | list[Variation]:
    """Read a list of ops or variations from a file, a folder or a bundled set."""
    from opvary.inputs.variation_file import BUNDLED_SETS, find_variation_files
    from opvary.interop.importing import import_file, read_ops

    if source in BUNDLED_SETS or Path(source).is_dir():
        files = find_variation_files([source])
        return merge(variation for file in files for variation in import_file(file).file.variations)
    contents = read_ops(Path(source))
    for warning in [] if isinstance(contents, list) else contents.warnings:
        print_to_stderr(f"opvary: warning: {source}: {warning}")
    return contents


def _coverage_text(coverage: Coverage, source: str, top: int) -> str:
    out = Terminal.for_stdout()
    summary, unit = coverage.to_json(), coverage.listed.unit
    calls = f", {sum(coverage.listed.weights.values()):,} calls" if unit == "calls" else ""
    out.line(f"{source}: {coverage.listed.kind}, {count(summary['listed'], 'op')}{calls}")
    if coverage.predicted:
        out.line("The run's results are predicted by the `model` target; none was measured on ttnn.", "warn")
    if coverage.quick:
        out.line("The run was --quick: each case ran on its first probe only.", "warn")
    if coverage.needs:
        share = f"{summary['covered']} of {summary['needed']} ops {_COVERED_WORDING[coverage.against]}"
        out.line(f"{share}: {summary['coverage']:.2f} %", "bold")
    if unit and summary["needed_weight"]:
        share = f"{summary['covered_weight']:,} of {summary['needed_weight']:,}"
        out.line(f"Weighted by {unit}, {share}: {summary['weighted_coverage']:.2f} %", "bold")
    if coverage.variations:
        out.line(
            "{right:,} of the {needed:,} needed variations were themselves right.".format(
                **coverage.variations
            )
        )
    if summary["decomposed"]:
        out.line(f"Covered only by decomposition: {truncated_list(summary['decomposed'], 5)}")
    if coverage.apart:
        where = "counted above" if coverage.against == "list" else "not counted above"
        out.line(
            f"Not tensor ops ({len(coverage.apart)}, {where}): {truncated_list(summary['not_tensor_ops'], 3)}"
        )
    shown = summary["missing"][: top if top > 0 else None]
    if shown:
        out.heading(f"Missing, the most {unit} first" if unit else "Missing")
        rows = [[gap["op"], *([f"{gap['weight']:,}"] if unit else []), gap["reason"]] for gap in shown]
        header = ["Op", *([unit.capitalize()] if unit else []), "Why"]
        out.table(header, rows, left=(0, len(header) - 1))
    if len(shown) < len(coverage.missing):
        out.line(f"and {len(coverage.missing) - len(shown):,} more; --top 0 shows all", "dim")
    return out.text()
