"""Write a script that shows a failed case with only torch and ttnn, confirm it, and draft the bug report.

RUN is a run's folder, whose options apply unless they are given again, or a variation file such as
`opvary explore` writes. The report goes beside the script, as Markdown, unless the kernel is
at fault and not ttnn. Nothing is sent anywhere.
Exit status: 0 if the script fails as the case does, 1 if not.
"""

from __future__ import annotations

import argparse
import shlex
from pathlib import Path
from typing import TYPE_CHECKING

from opvary.reports.layout import Terminal, printable, show
from opvary.runner.options import RUNNER_OPTIONS, add_options

if TYPE_CHECKING:
    from opvary.diagnose.repro.reproduction import Reproduction


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", type=Path, metavar="RUN", help="a run's folder, or a variation file")
    parser.add_argument("id", metavar="ID", help="the case's id, or a unique part of it")
    parser.add_argument("-o", "--output", type=Path, metavar="FILE", help="the script (default: ID.py)")
    parser.add_argument(
        "--always-report", action="store_true", help="draft the report even if the kernel is the likely cause"
    )
    add_options(parser, RUNNER_OPTIONS - {"in_process", "repeat", "no_retry"})


def run(args: argparse.Namespace) -> int:
    from opvary.diagnose.repro.reproduction import (
        NothingToReproduce,
        find_case,
        reproduce,
    )

    case = find_case(args.run, args.id, vars(args))
    stored, path = case.stored, args.output or Path(f"{case.id}.py")
    out = Terminal.for_stdout()
    try:
        reproduction = reproduce(
            case.variation,
            case.options,
            path,
            always_report=args.always_report,
            inputs=[args.run],
            history=case.history,
        )
    except NothingToReproduce as reason:
        out.line(f"{case.id} is not reproduced: {reason}", "warn")
        show(out.text())
        return 1
    result = reproduction.result
    out.line(f"{result.id} on {result.target}: {result.outcome}: {result.message}")
    if result.id != case.id:
        change = (
            "only the context that the fault needs"
            if result.context_reason
            else "synthetic values, which reproduce the fault too"
        )
        given, needed = case.variation.prelude, result.variation().prelude
        if given and not needed:
            change = "no earlier call, since it fails alone"
        elif len(needed) != len(given) and not result.context_reason:
            change = f"the earlier calls that the fault needs: {'; then '.join(map(str, needed))}"
        out.line(f"This is {case.id} with {change}.")
    out.line(f"The script: {reproduction.exit_summary}")
    is_same = stored is None or reproduction.is_failure_of(stored)
    if stored and not is_same:
        out.line(f"It is not the run's failure, which was {stored.outcome}: {stored.message}", "warn")
    else:
        _write_confirmation(out, reproduction)
    if reproduction.kernel_suspicion:
        out.line(
            f"Suspect the kernel: {reproduction.kernel_suspicion}. No report against ttnn is drafted.", "warn"
        )
    if reproduction.warning:
        out.line(f"Private data: {reproduction.warning}", "warn")
    command = reproduction.command
    if path.parent != Path():
        command = f"(cd {shlex.quote(str(path.parent))} && {command})"
    # These lines are for copying, so they are not wrapped.
    lines = {
        "Script": reproduction.script,
        "Its tensors": reproduction.tensors,
        "Report": reproduction.report,
        "Run it": command,
    }
    show(
        out.text() + "".join(printable(f"{label}: {value}") + "\n" for label, value in lines.items() if value)
    )
    return 0 if reproduction.confirmed and is_same else 1


def _write_confirmation(out: Terminal, reproduction: Reproduction) -> None:
    if not reproduction.confirmed:
        out.line(
            "Not confirmed: the script does not fail as the case does. The fault may be in the kernel's "
            "own Python, or depend on what ran before.",
            "warn",
        )
    elif reproduction.result.target == "model":
        out.line(
            "Confirmed against the `model` target's stand-in for ttnn, so only predicted. Try sim or a card.",
            "good",
        )
    else:
        out.line("Confirmed: the script fails in the same way.", "good")
