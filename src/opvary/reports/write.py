"""The report files of a run."""

from pathlib import Path

from opvary.errors import UserError
from opvary.files import write_text
from opvary.formats.triage_file import load_triage
from opvary.memory import collector_paused
from opvary.reports.score.markdown import score_markdown
from opvary.result import Run


def check_only_reports_in(paths: list[Path]) -> None:
    """For files that the user did not name, but only their folder."""
    for path in filter(Path.is_file, paths):
        with path.open("rb") as file:
            start = file.read(4096)
        if start and not (start.startswith(b"# Score on") or b"opvary</title>" in start):
            raise UserError(
                f"{path}: this is no report of opvary's, and would be lost; choose another folder"
            )


@collector_paused()
def write_reports(run: Run, folder: Path) -> None:
    """Write `score.md` and `index.html`."""
    from opvary.reports.page import page_html  # jinja2 is slow to import, and `diff` has no use for it

    write_text(folder / "score.md", score_markdown(run))
    try:
        triage, notices = load_triage(run.path or folder), []
    except UserError as error:  # a spoilt triage must not cost a run its report
        triage, notices = [], [str(error)]
    write_text(folder / "index.html", page_html(run, triage, notices=notices, folder=folder))
