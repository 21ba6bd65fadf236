"""What an imported page recorded, in the form of a run, so that it can be diffed against one."""

from pathlib import Path

from opvary.errors import UserError
from opvary.formats import read_any
from opvary.reports.regressions.diff import PAGE
from opvary.reports.wording import finite
from opvary.result import Outcome, Result, Run, RunInfo, load_run
from opvary.result.store import INFO_FILE, RESULTS_FILE
from opvary.variation import Variation, merge

_PAGE_MIN_PCC = 0.99  # a page's Done says only that the op ran
_ISOLATED: dict[str, Outcome] = {"fallback": "fallback", "failed": "rejected"}


def load_run_or_page(path: Path) -> Run:
    if not path.is_file() or path.name in (INFO_FILE, RESULTS_FILE):
        return load_run(path)
    variations = merge(read_any(path).variations)
    if not any(variation.baseline for variation in variations):
        raise UserError(f"{path}: there is nothing to compare with: none of its variations has a baseline")
    return Run(RunInfo(target=PAGE, finished=True), [_recorded(variation) for variation in variations], path)


def _recorded(variation: Variation) -> Result:
    """Isolated is the column to go by: Status is what happened inside the whole compiled model."""
    isolated = str(variation.baseline.get("isolated") or "Unknown")
    pcc = finite(variation.baseline.get("pcc"))
    outcome = _ISOLATED.get(isolated.lower(), "not_run")
    if isolated.lower() in ("done", "removed"):
        outcome = "accepted" if pcc is None else "pass" if pcc >= _PAGE_MIN_PCC else "wrong"
    label = f"{isolated} (PCC below {_PAGE_MIN_PCC})" if outcome == "wrong" else isolated
    return Result.of(variation, PAGE, outcome, label, pcc=pcc if outcome in ("pass", "wrong") else None)
