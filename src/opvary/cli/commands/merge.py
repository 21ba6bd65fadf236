"""Join the shards of a run into one run, with its reports.

Runs with different targets, options, versions or stacks are refused, as is a shard given twice.
If a shard is missing or unfinished, the rest are merged, marked unfinished, and the exit status is 1.
"""

import argparse
from pathlib import Path

from opvary.data.series import merge_runs, runs_in_order
from opvary.data.store import RESULTS_FILE, RunWriter, check_run_folder, load_run
from opvary.errors import UserError
from opvary.memory import collector_paused
from opvary.reports import formatting, score
from opvary.reports.layout import Terminal, show
from opvary.reports.write import write_reports
from opvary.words import count


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "runs", type=Path, nargs="+", metavar="RUN", help="a run's folder, or a folder of runs"
    )
    parser.add_argument(
        "-o", "--output", type=Path, required=True, metavar="DIR", help="the folder for the merged run"
    )
    parser.add_argument("--force", action="store_true", help="replace a run that is already in DIR")


@collector_paused()
def run(args: argparse.Namespace) -> int:
    folders = runs_in_order(args.runs)
    if args.output.resolve() in {folder.resolve() for folder in folders}:
        raise UserError(f"{args.output}: this is one of the runs to merge; choose another folder")
    holds_run = (args.output / RESULTS_FILE).exists()
    if holds_run and not args.force:
        raise UserError(f"{args.output}: a run is already here; choose another folder, or give --force")
    check_run_folder(args.output)
    merged = merge_runs([load_run(folder) for folder in folders])
    merged_run = merged.run
    if holds_run and not merged_run.results:
        raise UserError(
            f"{args.output}: the runs to merge have no results, so the run here is left as it was"
        )
    RunWriter.store(args.output, merged_run)
    write_reports(merged_run, args.output)

    out = Terminal.for_stdout()
    out.line(
        f"Merged {count(len(folders), 'run')} on {formatting.target_text(merged_run.info)} into {args.output}"
    )
    out.line(score.total_score(merged_run.results).answer(merged_run.info.target), "bold")
    out.line(formatting.outcome_counts_text(merged_run))
    for line in (*merged_run.coverage_notes(), *merged.notes):
        out.line(line)
    for line in merged.gaps:
        out.line(f"{line} The merged run is marked unfinished.", "warn")
    show(out.text())
    return 1 if merged.gaps else 0
