"""Say what changed between two runs: what broke, drifted, slowed down, took more L1 or was fixed.

Either side may be an imported page, or a variation file with its recorded metrics.
Exit status: 1 on a regression, or if NEW stopped before cases that OLD has; 2 if no case is in both.
"""

import argparse
import sys
from pathlib import Path

from opvary.cli.output import DIFF_FILES, add_output_options, check_output, write_result
from opvary.errors import UserError
from opvary.memory import collector_paused
from opvary.reports.diff import diff_runs, load_run_or_page
from opvary.reports.diff_text import diff_json, write_diff

_SKIP_THIS_COMMIT = 125


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("old", type=Path, metavar="OLD", help="a run's folder, or an imported page")
    parser.add_argument("new", type=Path, metavar="NEW", help="the run or page to compare with it")
    add_output_options(parser)
    parser.add_argument(
        "--fail-on",
        action="append",
        default=[],
        choices=("new_probes", "drift", "slowdowns", "more_l1", "missing", "changed"),
        help="also exit 1 on these; repeatable",
    )
    parser.add_argument(
        "--bisect", action="store_true", help="for git bisect run: exit 125 if the runs cannot be compared"
    )


@collector_paused()
def run(args: argparse.Namespace) -> int:
    check_output(args, DIFF_FILES, inputs=[args.old, args.new])
    try:
        diff = diff_runs(load_run_or_page(args.old), load_run_or_page(args.new))
    except UserError as error:
        if not args.bisect:
            raise
        return _skip(str(error))
    write_result(args, diff, write_diff, diff_json)
    if args.bisect and (obstacle := diff.why_not_comparable()):
        return _skip(obstacle)
    if not diff.pairs:
        raise UserError(f"{args.old} and {args.new} cannot be compared: they have no variation in common")
    return int(diff.cut_short or any(diff.changes[kind] for kind in ("regressions", *args.fail_on)))


def _skip(reason: str) -> int:
    print(f"opvary: the runs cannot be compared: {reason}", file=sys.stderr)
    return _SKIP_THIS_COMMIT
