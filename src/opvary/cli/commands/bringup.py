"""Test a device in steps ("rungs"), from opening it to a convolution, and stop at the first broken one.

With --report-dir the cases are also stored as a run, for `opvary triage` and `opvary repro`.
"""

from __future__ import annotations

import argparse
import json
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

from opvary.runner.options import RUNNER_OPTIONS, RunOptions, add_options

if TYPE_CHECKING:
    from opvary.diagnose.bringup import RungResult

_STYLES = {"ok": "good", "broken": "bad", "skipped": "dim", "untested": "warn"}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--keep-going", action="store_true", help="continue after a broken rung, skipping those that need it"
    )
    parser.add_argument("--json", action="store_true", help="print the rungs as JSON")
    add_options(parser, RUNNER_OPTIONS - {"observed", "mesh"} | {"strict", "report_dir"})


def run(args: argparse.Namespace) -> int:
    from opvary.data.store import RunWriter
    from opvary.diagnose.bringup import climb
    from opvary.reports.write import write_reports
    from opvary.runner.provenance import describe_run
    from opvary.runner.runner import Runner
    from opvary.targets.choice import choose_target
    from opvary.words import count

    options, steps = RunOptions.from_namespace(args), []
    target, reason = choose_target(options.target, options.arch)
    options.check_target(target)
    if not args.json:
        caveat = {"model": "; its results are predicted", "dry": "; it computes no values"}.get(target, "")
        print(f"Target: {target} ({reason}{caveat})", flush=True)
    with ExitStack() as stack:
        runner, writer = stack.enter_context(Runner(options)), None
        if options.report_dir:
            writer = stack.enter_context(
                RunWriter(Path(options.report_dir), describe_run(runner.options, "bringup"))
            )
        for step in climb(
            runner, keep_going=args.keep_going, on_result=writer.append if writer else lambda _: None
        ):
            steps.append(step)
            if not args.json:
                _print_rung(step)
        if writer:
            writer.info.chip = runner.device.chip
    if writer:
        write_reports(writer.run, writer.folder)
    broken = [step.rung for step in steps if step.state == "broken"]
    untested = [step.rung for step in steps if step.state == "untested"]
    if args.json:
        rungs = [{"name": step.rung, "state": step.state, "notes": step.notes} for step in steps]
        print(json.dumps({"target": target, "rungs": rungs}, indent=2))
    elif broken:
        more = not args.keep_going and any(step.state == "skipped" and not step.notes for step in steps)
        advice = " --keep-going tries the rungs that do not need it." if more else ""
        print(f"Broken: {', '.join(broken)}.{advice}")
    else:
        rest = f", and {count(len(untested), 'is', 'are')} untested" if untested else ""
        print(f"No rung is broken{rest}.")
    return 1 if broken else 0


def _print_rung(step: RungResult) -> None:
    from opvary.reports.layout import Terminal, show
    from opvary.words import count

    terminal, seconds = Terminal.for_stdout(), sum(result.seconds for result in step.results)
    ran = f" ({count(len(step.results), 'case')}, {seconds:.1f} s)" if step.results else ""
    terminal.line(f"{step.state:<8}  {step.rung}{ran}", _STYLES[step.state])
    for note in step.notes:
        terminal.item(note, depth=4)
    show(terminal.text())
    sys.stdout.flush()
