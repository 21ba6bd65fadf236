"""Show the trend over several runs, the first bad run of each regression, and flaky cases.

Runs are put in the order in which they started. A folder of runs stands for all of them.
"""

import argparse
from pathlib import Path

from opvary.cli.output import HISTORY_FILES, add_output_options, check_output, write_result
from opvary.data.series import runs_in_order
from opvary.data.store import load_run
from opvary.memory import collector_paused
from opvary.reports.history import history_json, history_of, write_history


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "runs", type=Path, nargs="+", metavar="RUN", help="a run's folder, or a folder of runs"
    )
    add_output_options(parser)


@collector_paused()
def run(args: argparse.Namespace) -> int:
    check_output(args, HISTORY_FILES, inputs=args.runs)
    write_result(args, history_of(map(load_run, runs_in_order(args.runs))), write_history, history_json)
    return 0
