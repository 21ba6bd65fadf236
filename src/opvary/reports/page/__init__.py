"""`index.html`, the page of a run. Tables are written here; its script filters and plots."""

import math
import zlib
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from opvary.data.failures import summarize_results
from opvary.data.messages import UNDEFINED
from opvary.data.store import Run
from opvary.data.triage_file import ErrorMap, TriageGroup, load_triage
from opvary.errors import UserError
from opvary.reports import formatting, pivot, plot, score
from opvary.reports.page.base import TONES, render_page
from opvary.reports.page.comparison import RunComparison, load_comparison
from opvary.reports.page.data import case_data

_MAX_GROUPS = 100
_MAX_HEAT_SIDE = 64
_SHADES = (0.5, 1, 2, 8, 32)  # errors, as multiples of the budget, above which the next shade begins
_Stored = TypeVar("_Stored")


def stored_page_html(run: Run, folder: Path, comparison: RunComparison | None = None) -> str:
    """Return the page for `folder`, with the run's stored triage, sweep view and, unless given, comparison.

    A damaged file of these kinds becomes a notice, so that it does not cost the run its page.
    """
    notices = []

    def stored(load: Callable[[Path], _Stored]) -> _Stored | None:
        try:
            return load(run.path or folder)
        except UserError as error:
            notices.append(str(error))
            return None

    triage, sweep_view = stored(load_triage) or (), stored(pivot.load_sweep_view)
    return page_html(run, triage, comparison or stored(load_comparison), notices, folder, sweep_view)


def page_html(
    run: Run,
    triage: Sequence[TriageGroup] = (),
    comparison: RunComparison | None = None,
    notices: Sequence[str] = (),
    folder: Path | None = None,
    sweep_view: pivot.SweepView | None = None,
) -> str:
    """Return the page of a run. `folder` is where it will be written."""
    results = sorted(run.results, key=lambda result: result.id)
    indices = {result.id: index for index, result in enumerate(results)}
    sets: dict[str, Any] = {}

    def named_set(label: str, ids: Iterable[str]) -> str:
        """Register a set of cases and return a link to it, or "" if none of them is in this run.

        The link depends only on the label, so in another run's page it leads to the same group or to none.
        """
        if not (cases := [indices[name] for name in ids if name in indices]):
            return ""
        key = f"{zlib.crc32(label.encode(errors='replace')):08x}"
        while key in sets:
            key += "x"
        sets[key] = {"label": label, "cases": cases}
        return f"#set={key}"

    run_folder = run.path and run.path.resolve()
    run_data = None
    if run_folder:
        run_data = {
            "folder": str(run_folder),
            "holdsPage": folder is not None and folder.resolve() == run_folder,
            "command": run.info.command,
            "options": run.info.rerun_options(),
        }
    outcomes = Counter[str](result.outcome for result in results)
    triaged = {frozenset(group.ids) for group in triage}
    wrong_alone = [
        group
        for group in score.failures([result for result in results if not result.context_reason])
        if frozenset(case.id for case in group.cases) not in triaged
    ]
    attention = [
        ("Failing", "bad", wrong_alone),
        (
            "Failing only in some context",
            "bad",
            score.failures([case for case in results if case.context_reason]),
        ),
        ("Imprecise", "warn", score.imprecise(results)),
        ("Not tested as asked", "skip", score.untested(results)),
    ]
    sweep_view = sweep_view or pivot.SweepView()
    return render_page(
        "run.html",
        run.info,
        [*formatting.caveats(run), *notices],
        UNDEFINED=UNDEFINED,
        summarize_results=summarize_results,
        heat_cells=_heat_cells,
        named_set=named_set,
        # Called last in the template, when every set has been named.
        data=lambda: {**case_data(results), "sets": sets, "tones": TONES, "run": run_data},
        chart=_case_chart(),
        has_check_page=run.info.command == "check"
        and folder is not None
        and (folder / "check.html").is_file(),
        run=run,
        attention=[(title, tone, groups) for title, tone, groups in attention if groups],
        predicted=run.info.target == "model",
        outcomes={name: outcomes[name] for name in formatting.OUTCOMES if outcomes[name]},
        total=score.total_score(run.results),
        columns=score.COLUMNS,
        by_op=score.by_op(run.results),
        by_model=score.by_model(run.results),
        # A triage that an earlier run left in this folder says nothing about this one.
        triage=[group for group in triage if not group.ids or any(name in indices for name in group.ids)],
        comparison=comparison,
        sweeps=[pivot.map_data(table, run, sweep_view) for table in pivot.pivots_of(run.results)],
        max_groups=_MAX_GROUPS,
    )


def _case_chart() -> plot.Chart:
    """Return the axes for every possible case. The page's script zooms them and adds the markers."""
    terms, errors = (1, 2**32), (1e-9, 1e3)
    return plot.Chart(
        "Error against reduction length, for the variations listed below",
        x=plot.Axis.logarithmic(terms, limits=terms, base=2, label="terms summed for each output"),
        y=plot.Axis.logarithmic([*errors, math.inf], limits=errors),
    )


def _heat_cells(heat: ErrorMap) -> list[list[tuple[int, str]]]:
    """Return the shade, 0 to 6, and the tooltip of each cell. A large map shows each block's worst tile."""
    rows, width = heat.tiles, max(map(len, heat.tiles), default=0)
    block_height, block_width = (math.ceil(size / _MAX_HEAT_SIDE) or 1 for size in (len(rows), width))

    def cell(top: int, left: int) -> tuple[int, str]:
        block = [tile for row in rows[top : top + block_height] for tile in row[left : left + block_width]]
        errors = [math.inf if math.isnan(tile) else tile for tile in block if tile is not None]
        if not errors:
            return 0, f"tile {top}, {left}: no error value"
        return 1 + bisect_left(_SHADES, max(errors)), f"tile {top}, {left}: {max(errors):.3g} × the budget"

    return [
        [cell(top, left) for left in range(0, width, block_width)]
        for top in range(0, len(rows), block_height)
    ]
