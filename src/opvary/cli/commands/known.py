"""Draft a known-failures file from a run, or check one against it.

With -o, there is one entry for each signature. An existing file is extended, and keeps its
entries and comments. With --check, the exit status is 1 if a failure is not expected or an entry is stale.
"""

import argparse
from pathlib import Path

from opvary.data.store import load_run
from opvary.errors import UserError
from opvary.memory import collector_paused
from opvary.reports.known import KnownFailures, draft_entries
from opvary.reports.layout import printable, show
from opvary.words import count, truncated_list


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", type=Path, metavar="RUN", help="a run's folder")
    job = parser.add_mutually_exclusive_group(required=True)
    job.add_argument("-o", "--output", type=Path, metavar="FILE", help="the file to write or add to")
    job.add_argument("--check", type=Path, metavar="FILE", help="check this file against the run")
    parser.add_argument("--strict", action="store_true", help="also draft imprecise and skipped cases")


@collector_paused()
def run(args: argparse.Namespace) -> int:
    if args.strict and args.check:
        raise UserError("--strict has no effect with --check: it chooses the cases that -o drafts")
    stored = load_run(args.run)
    if args.output:
        added = draft_entries(stored, args.output, strict=args.strict)
        show(f"{args.output}: added {count(len(added), 'case')}.\n")
        return 0
    known = KnownFailures.load(args.check)
    lines = known.review(stored)
    if new := [result.id for result in known.unexpected(stored)]:
        lines.append(
            printable(f"{count(len(new), 'failure')} that no entry expects: {truncated_list(new, 5)}")
        )
    show("\n".join(lines or [f"{args.check}: every failure is expected, and no entry is stale."]) + "\n")
    return 1 if lines else 0
