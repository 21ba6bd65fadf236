"""Search an op for the faults that replaying its variations would miss.

It starts from the op's variations (by default, the bundled ones) and varies sizes, arguments, values,
dtypes, layouts, memory, tile padding, compute settings and the call before; for a ttnn call, also
shards, grids, output tensors and fused activations. Each distinct fault is shrunk and reported once.
Exit status: 1 if there are findings.
"""

import argparse
import shlex
from contextlib import closing, nullcontext
from dataclasses import replace
from pathlib import Path

from opvary.errors import UserError
from opvary.files import check_writable, write_text
from opvary.reports import write_reports
from opvary.reports.layout import Terminal, note, printable, show
from opvary.result import Run, RunWriter
from opvary.runner.options import RunOptions, add_run_options, count, seconds
from opvary.runner.provenance import describe_run
from opvary.runner.supervisor import Supervisor


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("op", metavar="OP", help="softplus, aten.softplus.default or ttnn.softplus")
    add("--budget", type=seconds, default=120, metavar="SECONDS", help="how long (default 120)")
    add("--cases", type=count, metavar="N", help="stop after N cases, to repeat a search exactly")
    add("-o", "--output", type=Path, metavar="FILE", help="save the findings as variations")
    add("--plot", type=Path, metavar="FILE", help="save the plot of error in ulps, as SVG")
    add_run_options(parser.add_argument)


def run(args: argparse.Namespace) -> int:
    options = RunOptions.from_namespace(args)
    for path in filter(None, (args.output, args.plot)):  # before the search, so that none is lost to a slip
        check_writable(path)
        if path.resolve() in [Path(source).resolve() for source in options.variations]:
            raise UserError(f"{path}: the search starts from this file; write the findings to another")
    # It imports torch while this process does.
    with nullcontext() if options.in_process else closing(Supervisor()) as supervisor:
        return _explore(args, options, supervisor)


def _explore(args: argparse.Namespace, options: RunOptions, supervisor: Supervisor | None) -> int:
    from opvary.explore import Discovery, explore, seeds_for, text, ulps
    from opvary.formats.variation_file import VariationFile
    from opvary.runner.runner import Runner

    def announce(finding: Discovery) -> None:
        note(f"after {finding.seconds:.0f} s, at case {finding.cases}: {finding.title}")

    with Runner(options, supervisor=supervisor) as runner:
        options, seeds = runner.options, seeds_for(args.op, options.variations)
        note(
            f"Exploring {', '.join(sorted({it.op for it in seeds}))} on {options.target} for {args.budget:g} s"
        )
        done = explore(runner, seeds, args.budget, cases=args.cases, on_finding=announce)
    for sweep in done.sweeps:
        show("\n".join([sweep.summary(), *sweep.text(), "\n"]))
    text.write_exploration(out := Terminal.for_stdout(), done, options)
    show(out.text())
    if not done.judged and not done.findings:
        raise UserError(f"no case of {args.op} could be judged on {options.target}")
    if args.plot and done.sweeps:
        write_text(args.plot, ulps.svg(done.sweeps))
    elif args.plot:
        print("There is no plot: only an elementwise op of one tensor is swept.")
    saved = {it.variation.id: it for it in done.findings if it.repeats}
    if options.report_dir:
        info, folder = describe_run(options), Path(options.report_dir)
        info.chip, info.seconds, info.planned = runner.device.chip, done.seconds, len(saved)
        info.finished = not done.cut_short
        write_reports(RunWriter.store(folder, Run(info, [it.trial.result for it in saved.values()])), folder)
    if args.output:
        about = {"source": "opvary explore", "target": options.target, "seed": options.seed}
        VariationFile("explore", [it.variation for it in saved.values()], about).save(args.output)
    if args.output and saved:
        flags = replace(options, variations=(), report_dir=None).words()
        words = ["opvary", "repro", str(args.output), next(iter(saved)), *flags]
        print(printable(f"Saved in {args.output}. For a script: {shlex.join(words)}"))
    return int(bool(done.findings or done.cut_short or (options.strict and done.refusals)))
