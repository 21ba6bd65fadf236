"""Search an op for the faults that replaying its variations would miss.

It starts from the op's variations (by default, the bundled ones) and varies sizes, arguments, values,
dtypes, layouts, memory, tile padding, compute settings and the preceding call; for a ttnn call, also
shards, grids, output tensors and fused activations. Each distinct fault is reduced and reported once.
Exit status: 1 if there are findings.
"""

import argparse
from contextlib import closing, nullcontext
from pathlib import Path

from opvary.runner.options import RUNNER_OPTIONS, RunOptions, add_options, count, seconds
from opvary.runner.supervisor import Supervisor


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("op", metavar="OP", help="softplus, aten.softplus.default or ttnn.softplus")
    add("--budget", type=seconds, default=120, metavar="SECONDS", help="how long to search (default 120)")
    add("--cases", type=count, metavar="N", help="stop after N cases, to repeat a search exactly")
    add("-o", "--output", type=Path, metavar="FILE", help="save the findings as variations")
    add("--plot", type=Path, metavar="FILE", help="save the plot of error in ulps, as SVG")
    add_options(parser, (RUNNER_OPTIONS | {"variations", "report_dir", "strict"}) - {"no_retry"})


def run(args: argparse.Namespace) -> int:
    options = RunOptions.from_namespace(args)
    # The supervisor starts first, so that it imports torch while this process does.
    with nullcontext() if options.in_process else closing(Supervisor()) as supervisor:
        from opvary.diagnose.explore.session import ExplorationOutputs, explore_and_report

        outputs = ExplorationOutputs(options, args.output, args.plot)
        exploration = explore_and_report(args.op, options, args.budget, args.cases, outputs, supervisor)
    return int(
        bool(exploration.findings or exploration.cut_short or (options.strict and exploration.not_computed))
    )
