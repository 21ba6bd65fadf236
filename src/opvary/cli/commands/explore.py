"""Search an op for the faults that replaying its variations would miss.

It starts from the op's variations (by default, the bundled ones) and varies sizes, arguments, values,
dtypes, layouts, memory, tile padding, compute settings and the call before. Each distinct fault is
shrunk and reported once. Exit status: 1 if there are findings.
"""

import argparse
import shlex
import sys
from pathlib import Path

from opvary.errors import UserError
from opvary.files import write_text
from opvary.reports.layout import Terminal, printable, show
from opvary.runner.options import RunOptions, add_run_options, count, seconds
from opvary.runner.supervisor import Supervisor


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("op", metavar="OP", help="softplus, aten.softplus or aten.softplus.default")
    parser.add_argument(
        "--budget", type=seconds, default=120, metavar="SECONDS", help="how long (default 120)"
    )
    parser.add_argument(
        "--cases", type=count, metavar="N", help="stop after N cases, to repeat a search exactly"
    )
    parser.add_argument("-o", "--output", type=Path, metavar="FILE", help="save the findings as variations")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="save the plot of error in ulps, as SVG")
    add_run_options(parser.add_argument)


def run(args: argparse.Namespace) -> int:
    options = RunOptions.from_namespace(args)
    _check_outputs(args, options)
    supervisor = None if options.in_process else Supervisor()  # it imports torch while this process does
    try:
        return _explore(args, options, supervisor)
    finally:
        if supervisor is not None:
            supervisor.close()


def _check_outputs(args: argparse.Namespace, options: RunOptions) -> None:
    """Before the search, so that none is lost to a slip."""
    for path in filter(None, (args.output, args.plot)):
        if path.is_dir() or any(folder.exists() and not folder.is_dir() for folder in path.parents):
            raise UserError(f"{path}: cannot be written: name a file in a folder")
        if path.resolve() in [Path(source).resolve() for source in options.variations]:
            raise UserError(f"{path}: the search starts from this file; write the findings to another")


def _explore(args: argparse.Namespace, options: RunOptions, supervisor: Supervisor | None) -> int:
    from opvary.explore import Discovery, explore, saving, seeds_for, text, ulps
    from opvary.runner.runner import Runner

    def announce(finding: Discovery) -> None:
        print(printable(f"after {finding.seconds:.0f} s: {finding.title}"), file=sys.stderr, flush=True)

    with Runner(options, supervisor=supervisor) as runner:
        options, seeds = runner.options, seeds_for(args.op, options.variations)
        ops = ", ".join(sorted({seed.op for seed in seeds}))
        print(f"Exploring {ops} on {options.target} for {args.budget:g} s", file=sys.stderr, flush=True)
        done = explore(runner, seeds, args.budget, cases=args.cases, on_finding=announce)
    out = Terminal.for_stdout()
    for sweep in done.sweeps:
        out.heading(sweep.summary())
        show(out.text() + "\n".join(sweep.text()) + "\n\n")
        out = Terminal.for_stdout()
    text.write_findings(out, done)
    text.write_refusals(out, done)
    text.write_summary(out, done, options.target, options.seed)
    show(out.text())
    if not done.judged and not done.findings:
        raise UserError(f"no case of {args.op} could be judged on {options.target}")
    if args.plot and done.sweeps:
        write_text(args.plot, ulps.svg(done.sweeps))
    elif args.plot:
        print("There is no plot: only an elementwise op of one tensor is swept.")
    if options.report_dir:
        saving.write_run(Path(options.report_dir), done, options, runner.device.chip)
    if args.output:
        saving.variation_file(done.findings, options).save(args.output)
        if saved := [finding for finding in done.findings if finding.repeats]:
            words = ["opvary", "repro", str(args.output), saved[0].variation.id, *saving.flags(options)]
            show(printable(f"Saved in {args.output}. For a script: {shlex.join(words)}") + "\n")
    return int(bool(done.findings or done.cut_short or (options.strict and done.refusals)))
