"""Group a run's failures by cause, rank the groups, and explain each.

The run's own target and options are used unless others are given. The findings go to the terminal and
to triage.json and index.html in the run's folder, and the smallest failing cases to smallest.json.
"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import msgspec

from opvary.files import write_text
from opvary.formats.triage_file import TRIAGE_FILE
from opvary.reports import wording, write_reports
from opvary.reports.layout import Terminal, note, printable, show
from opvary.result import Run, load_run
from opvary.runner.options import RunOptions, add_run_options, count, seconds
from opvary.triage import session
from opvary.triage.findings import Explanation, write_group


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("run", type=Path, metavar="RUN", help="a run's folder")
    add("--no-device", action="store_true", help="run nothing: group and rank from the stored results")
    add("--top", type=count, default=10, metavar="N", help="investigate the first N groups (default 10)")
    add("--attempts", type=count, default=80, metavar="N", help="new cases for each group (default 80)")
    add("--budget", type=seconds, default=300, metavar="SECONDS", help="for each group's cases (default 300)")
    add("-o", "--output", type=Path, metavar="FILE", help="the smallest cases (default RUN/smallest.json)")
    add("--json", action="store_true", help="print triage.json instead of text")
    add_run_options(parser.add_argument_group("run options").add_argument)


def run(args: argparse.Namespace) -> int:
    def say(text: str) -> None:
        print(printable(text), file=sys.stderr if args.json else sys.stdout, flush=True)

    stored = load_run(args.run)
    assert stored.path is not None
    say(f"{wording.tally(stored)}, on {wording.target_text(stored.info)}")
    for caveat in wording.caveats(stored):
        say(caveat)
    how, pending = _findings(stored, args)
    say(how)
    findings = []
    for rank, finding in enumerate(pending, 1):
        findings.append(finding)
        if not args.json:
            terminal = Terminal.for_stdout()
            write_group(terminal, rank, finding.record())
            show(f"\n{terminal.text()}")
            sys.stdout.flush()
    text = (
        msgspec.json.format(msgspec.json.encode({"groups": [it.record() for it in findings]})).decode() + "\n"
    )
    if args.json:
        show(text)
    written = [stored.path / TRIAGE_FILE, stored.path / "index.html"]
    write_text(written[0], text)
    write_reports(stored, stored.path)
    if any(finding.smallest for finding in findings):
        written.append(args.output or stored.path / "smallest.json")
        _save_smallest(findings, written[-1])
    say("")
    say(f"{wording.count(len(findings), 'group')}. Wrote {', '.join(map(str, written))}")
    return 1 if findings else 0


def _findings(stored: Run, args: argparse.Namespace) -> tuple[str, Iterable[Explanation]]:
    """A line on how they are found, and the findings."""
    failures = session.failures_of(stored, strict=args.strict)
    if not failures:
        return "No case failed.", []
    if args.no_device:
        return "Grouped from the stored results alone.", session.stored_findings(stored, failures)
    options = RunOptions.restored(stored, vars(args))
    # What was asked for by name is never replaced.
    if not (args.target or args.kernels or args.load) and (reason := session.why_no_device(options)):
        return f"Grouped from the stored results alone: {reason}.", session.stored_findings(stored, failures)
    code = "".join(f", with {source}" for source in (*options.kernels, *options.load))

    def announce(rank: int, finding: Explanation) -> None:
        if options.target != "model":  # there a group takes seconds
            line = f"Searching for up to {args.budget:g} s around group {rank}: {finding.title}"
            note(line)

    limits = (args.top, args.attempts, args.budget)
    findings = session.investigated_findings(stored, failures, options, *limits, announce)
    return f"Trying the failures again on {options.target}{code}.", findings


def _save_smallest(findings: list[Explanation], path: Path) -> None:
    from opvary.formats.variation_file import VariationFile

    cases = [
        replace(finding.smallest, notes=(f"group {rank}: {finding.title}",), baseline={}, modules={}, calls=1)
        for rank, finding in enumerate(findings, 1)
        if finding.smallest
    ]
    VariationFile("smallest", cases).save(path)
