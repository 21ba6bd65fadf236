"""Print a stored run's score table, and write its score.md and index.html again."""

import argparse
from pathlib import Path

from opvary.errors import UserError
from opvary.files import write_text
from opvary.formats.csv_file import csv_text
from opvary.formats.triage_file import load_triage
from opvary.memory import collector_paused
from opvary.reports import terminal_summary
from opvary.reports.layout import Terminal, show
from opvary.reports.page import earlier_runs, page_html
from opvary.reports.score.markdown import score_markdown
from opvary.reports.write import check_only_reports_in
from opvary.result import load_run

_OTHER_FILES = (".json", ".jsonl", ".pdf", ".tsv", ".txt", ".xls", ".xlsx", ".xml", ".yaml", ".yml")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", type=Path, metavar="RUN", help="a run's folder")
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        metavar="PATH",
        help="a folder for both files (default: RUN), or one .md, .html or .csv file",
    )
    parser.add_argument(
        "--tables-only", action="store_true", help="leave the single variations out of the Markdown"
    )
    parser.add_argument("-v", "--verbose", action="store_true", help="also print each variation and model")
    parser.add_argument(
        "--against",
        type=Path,
        nargs="+",
        default=[],
        metavar="EARLIER",
        help="earlier runs, or a folder of them: the page shows their trend, and the diff from the latest",
    )


@collector_paused()
def run(args: argparse.Namespace) -> int:
    stored = load_run(args.run)
    assert stored.path is not None
    output = args.output or stored.path
    one_file = output.suffix.lower() in (".md", ".html", ".htm", ".csv") and not output.is_dir()
    if output.suffix.lower() in _OTHER_FILES and not output.is_dir():
        raise UserError(f"{output}: a report is a .md, .html or .csv file, or a folder")
    paths = [output] if one_file else [output / "score.md", output / "index.html"]
    if not one_file and output.resolve() != stored.path.resolve():
        check_only_reports_in(paths)
    earlier = earlier_runs(stored, args.against)
    for path in paths:
        if path.suffix.lower() == ".csv":
            write_text(path, csv_text(stored.rows()))
        elif path.suffix.lower() == ".md":
            write_text(path, score_markdown(stored, tables_only=args.tables_only))
        else:
            write_text(path, page_html(stored, load_triage(stored.path), earlier, folder=path.parent))
    terminal = Terminal.for_stdout()
    show(terminal_summary(stored, terminal.width, terminal.color, int(args.verbose)))
    show(f"Wrote {' and '.join(map(str, paths))}\n")
    return 0
