"""Group a run's failures by signature, rank the groups, and explain each.

The run's own target and options are used unless others are given. The findings go to the terminal and
to triage.json and index.html in the run's folder, and the smallest failing cases to smallest.json.
"""

from __future__ import annotations

import argparse
import shlex
import sys
from collections.abc import Iterable
from pathlib import Path

from opvary import words
from opvary.data.store import Run, load_run
from opvary.data.triage_file import TRIAGE_FILE, triage_text
from opvary.diagnose.triage.findings import TriageFinding, write_group
from opvary.diagnose.triage.session import (
    TriageFiles,
    TriageLimits,
    investigate_findings,
    ranked_findings,
    why_no_device,
)
from opvary.reports import formatting
from opvary.reports.layout import Terminal, print_to_stderr, printable, show
from opvary.runner.options import RUNNER_OPTIONS, RunOptions, add_options, count, refuse_options, seconds

_SHARED_OPTIONS = RUNNER_OPTIONS - {"no_retry"}
_LIMITS = ("top", "attempts", "budget")


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("run", type=Path, metavar="RUN", help="a run's folder")
    add("--no-device", action="store_true", help="run nothing: group and rank from the stored results")
    add("--top", type=count, metavar="N", help=f"investigate the first N groups (default {TriageLimits.top})")
    add(
        "--attempts",
        type=count,
        metavar="N",
        help=f"how many new cases to try for each group (default {TriageLimits.attempts})",
    )
    add(
        "--budget",
        type=seconds,
        metavar="SECONDS",
        help=f"the time limit for each group (default {TriageLimits.budget})",
    )
    add(
        "-o",
        "--output",
        type=Path,
        metavar="FILE",
        help="where to write the smallest cases (default RUN/smallest.json)",
    )
    add("--json", action="store_true", help="print the groups as triage.json has them, instead of text")
    add("--strict", action="store_true", help="also group the cases that are imprecise or skipped")
    add_options(parser, _SHARED_OPTIONS)


def run(args: argparse.Namespace) -> int:
    def say(text: str) -> None:
        print(printable(text), file=sys.stderr if args.json else sys.stdout, flush=True)

    if args.no_device:
        refuse_options(args, {*_SHARED_OPTIONS, *_LIMITS, "output"}, "with --no-device")
    stored = load_run(args.run)
    findings = ranked_findings(stored, strict=args.strict)
    options, plan = _choose_options(stored, args) if findings else (None, "No case failed.")
    files = TriageFiles(stored, args.output, with_smallest=options is not None)
    say(f"{formatting.outcome_counts_text(stored)}, on {formatting.target_text(stored.info)}")
    for line in (*formatting.caveats(stored), plan):
        say(line)
    for rank, finding in enumerate(_investigate(stored, findings, options, args) if options else findings, 1):
        if not args.json:
            terminal = Terminal.for_stdout()
            write_group(terminal, rank, finding.record())
            show(f"\n{terminal.text()}")
            sys.stdout.flush()
    if args.json:
        show(triage_text([finding.record() for finding in findings]))
    written = files.save(findings)
    if written:
        saved = f"Wrote {', '.join(map(str, written))}"
    else:
        saved = f"Kept the fuller {TRIAGE_FILE} of an earlier triage."
    say("")
    say(f"{words.count(len(findings), 'group')}. {saved}")
    if options and files.smallest and files.smallest.path in written:
        command = ["opvary", "run", f"--variations={files.smallest}", *options.command_line()]
        say(f"Run the smallest cases: {shlex.join(command)}")
    return 1 if findings else 0


def _choose_options(stored: Run, args: argparse.Namespace) -> tuple[RunOptions | None, str]:
    """Return the options to run cases with, or None if none will run, and a line that says so."""
    if args.no_device:
        return None, "Grouped from the stored results alone."
    options = RunOptions.from_run(stored, vars(args))
    # A target or code that was asked for by name must work, or fail with an error.
    if not (args.target or args.kernels or args.load) and (reason := why_no_device(options)):
        return None, f"Grouped from the stored results alone: {reason}."
    code = "".join(f", with {source}" for source in (*options.kernels, *options.load))
    return options, f"Trying the failures again on {options.target}{code}."


def _investigate(
    stored: Run, findings: list[TriageFinding], options: RunOptions, args: argparse.Namespace
) -> Iterable[TriageFinding]:
    limits = TriageLimits(**{name: value for name in _LIMITS if (value := getattr(args, name))})

    def announce(rank: int, finding: TriageFinding) -> None:
        if options.target != "model":  # there a group takes only seconds
            print_to_stderr(f"Searching for up to {limits.budget:g} s around group {rank}: {finding.title}")

    return investigate_findings(stored, findings, options, limits, announce)
