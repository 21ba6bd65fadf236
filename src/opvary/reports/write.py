"""The report files of a run."""

from __future__ import annotations

import html
from pathlib import Path

from opvary.files import write_text
from opvary.reports.score_markdown import score_markdown
from opvary.reports.summary import terminal_summary
from opvary.result import Run


def write_reports(run: Run, folder: Path) -> None:
    """Write `score.md` and `index.html`."""
    write_text(folder / "score.md", score_markdown(run))
    summary = html.escape(terminal_summary(run, 160, False))
    write_text(folder / "index.html", f'<!doctype html><meta charset="utf-8"><pre>{summary}</pre>\n')
