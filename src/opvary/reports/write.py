"""Writes a run's `score.md` and `index.html`."""

from pathlib import Path

from opvary.data.store import PAGE, SCORE, Run
from opvary.files import Output
from opvary.memory import collector_paused
from opvary.reports.score import score_markdown


@collector_paused()
def write_reports(run: Run, folder: Path) -> None:
    """Write `score.md` and `index.html`, with the triage and the comparison that the run's folder holds."""
    from opvary.reports.page import stored_page_html  # jinja2 is slow to import, and `diff` has no use for it

    Output(folder / "score.md", SCORE).write(score_markdown(run))
    Output(folder / "index.html", PAGE).write(stored_page_html(run, folder))
