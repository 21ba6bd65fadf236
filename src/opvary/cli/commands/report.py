"""Print a stored run's score table, and write its score.md and index.html again."""

import argparse
from pathlib import Path

from opvary.data.store import PAGE, SCORE, load_run
from opvary.errors import UserError
from opvary.files import Output
from opvary.interop.tables import CSV_FILE, csv_text
from opvary.memory import collector_paused
from opvary.reports.layout import Terminal, show
from opvary.reports.page import stored_page_html
from opvary.reports.page.comparison import compare_with_earlier
from opvary.reports.score import score_markdown, terminal_summary

_KINDS = {".md": SCORE, ".html": PAGE, ".htm": PAGE, ".csv": CSV_FILE}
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
        "--tables-only", action="store_true", help="leave the individual variations out of the Markdown"
    )
    parser.add_argument("-v", "--verbose", action="store_true", help="also print each variation and model")
    parser.add_argument(
        "--against",
        type=Path,
        nargs="+",
        default=[],
        metavar="EARLIER",
        help="earlier runs, or a folder of them: the page shows their trend, and what changed in each case",
    )


@collector_paused()
def run(args: argparse.Namespace) -> int:
    stored = load_run(args.run)
    assert stored.path is not None
    outputs = _outputs(args.output or stored.path)
    if args.tables_only and ".md" not in outputs:
        raise UserError("--tables-only cannot be used here: it applies to Markdown, and none is written")
    if args.against and ".html" not in outputs:
        raise UserError("--against cannot be used here: it applies to the page, and none is written")
    comparison = compare_with_earlier(stored, args.against) if args.against else None
    if page := outputs.get(".html"):
        if comparison and page.path.resolve() == (stored.path / "index.html").resolve():
            comparison.save(stored.path)
        page.write(stored_page_html(stored, page.path.parent, comparison))
    if score := outputs.get(".md"):
        score.write(score_markdown(stored, tables_only=args.tables_only))
    if table := outputs.get(".csv"):
        table.write(csv_text(stored.rows()), empty=not stored.results)
    terminal = Terminal.for_stdout()
    show(terminal_summary(stored, terminal.width, terminal.color, int(args.verbose)))
    show(f"Wrote {' and '.join(map(str, outputs.values()))}\n")
    return 0


def _outputs(path: Path) -> dict[str, Output]:
    """Return the files that `-o PATH` stands for, by their suffix."""
    suffix = "" if path.is_dir() else path.suffix.lower()
    if suffix in _OTHER_FILES:
        raise UserError(f"{path}: a report is a .md, .html or .csv file, or a folder")
    if suffix in _KINDS:
        return {".html" if suffix == ".htm" else suffix: Output(path, _KINDS[suffix])}
    return {".md": Output(path / "score.md", SCORE), ".html": Output(path / "index.html", PAGE)}
