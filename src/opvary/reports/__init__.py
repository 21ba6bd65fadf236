"""Work on stored runs: score tables, the page, diffs and known failures. Nothing here imports torch."""

from opvary.reports.score.terminal import terminal_summary
from opvary.reports.write import write_reports

__all__ = ["terminal_summary", "write_reports"]
