"""Show which of the ops that you need are covered, and rank those that are missing.

--needs takes an op census, a coverage report, a root_operators list, an ExecuTorch manifest, a plain list
of ops, or variations in any format that `opvary import` reads. By default an op is covered if it has a
kernel, under any spelling.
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

_AGAINST = {"kernels": "have a kernel", "list": "are in the other list", "run": "were right in the run"}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--needs", required=True, metavar="FILE", help="a file, a folder of variations, or `zoo`"
    )
    against = parser.add_mutually_exclusive_group()
    against.add_argument("--have", metavar="FILE", help="compare with this list, by exact name")
    against.add_argument("--run", type=Path, metavar="DIR", help="count only what was right in this run")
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
    needs = _read(args.needs)
    listed = coverage.as_list(needs)
    if not listed.weights:
        raise UserError(f"{args.needs}: read as {listed.kind}, it lists no ops")
    if args.have:
        found = coverage.by_name(listed, coverage.as_list(_read(args.have)))
    elif args.run:
        try:
            found = coverage.by_run(listed, load_run(args.run), needs if isinstance(needs, list) else ())
        except InvalidVariation as error:
            raise UserError(f"{args.run}: a result is damaged: {error}") from None
    else:
        from opvary.runner.device import kernel_ops

        found = coverage.by_kernels(listed, kernel_ops(args.kernels or ()))
    show(json.dumps(found.to_json(), indent=2) + "\n" if args.json else _text(found, args.needs, top))
    return int(args.min is not None and 100 * len(found.covered) < args.min * len(found.needs))


def _read(source: str) -> OpList | list[Variation]:
    from opvary.inputs.variation_file import BUNDLED_SETS, find_variation_files
    from opvary.interop.importing import import_file, read_ops

    if source in BUNDLED_SETS or Path(source).is_dir():
        return merge(v for file in find_variation_files([source]) for v in import_file(file).file.variations)
    found = read_ops(Path(source))
    for warning in [] if isinstance(found, list) else found.warnings:
        print_to_stderr(f"opvary: warning: {source}: {warning}")
    return found


def _text(found: Coverage, source: str, top: int) -> str:
    out = Terminal.for_stdout()
    figures, unit = found.to_json(), found.listed.unit
    calls = f", {sum(found.listed.weights.values()):,} calls" if unit == "calls" else ""
    out.line(f"{source}: {found.listed.kind}, {count(figures['listed'], 'op')}{calls}")
    if found.predicted:
        out.line("The run's results are predicted by opvary's model; none was measured on ttnn.", "warn")
    if found.quick:
        out.line("The run was --quick: each case ran on its first probe only.", "warn")
    if found.needs:
        share = f"{figures['covered']} of {figures['needed']} ops {_AGAINST[found.against]}"
        out.line(f"{share}: {figures['coverage']:.2f} %", "bold")
    if unit and figures["needed_weight"]:
        share = f"{figures['covered_weight']:,} of {figures['needed_weight']:,}"
        out.line(f"Weighted by {unit}, {share}: {figures['weighted_coverage']:.2f} %", "bold")
    if found.variations:
        out.line(
            "{right:,} of the {needed:,} needed variations were themselves right.".format(**found.variations)
        )
    if figures["decomposed"]:
        out.line(f"Covered only by decomposition: {truncated_list(figures['decomposed'], 5)}")
    if found.apart:
        where = "counted above" if found.against == "list" else "not counted above"
        out.line(
            f"Not tensor ops ({len(found.apart)}, {where}): {truncated_list(figures['not_tensor_ops'], 3)}"
        )
    shown = figures["missing"][: top if top > 0 else None]
    if shown:
        out.heading(f"Missing, the most {unit} first" if unit else "Missing")
        rows = [[gap["op"], *([f"{gap['weight']:,}"] if unit else []), gap["reason"]] for gap in shown]
        header = ["Op", *([unit.capitalize()] if unit else []), "Why"]
        out.table(header, rows, left=(0, len(header) - 1))
    if len(shown) < len(found.missing):
        out.line(f"and {len(found.missing) - len(shown):,} more; --top 0 shows all", "dim")
    return out.text()
