"""The results of a grid as a pivot table, by the axes that matter."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from operator import attrgetter
from pathlib import Path
from statistics import mean
from typing import Any, Literal

import msgspec

from opvary.data.messages import pcc_text
from opvary.data.result import FAILING, Result
from opvary.data.store import REPORT_FILES, SWEEP_VIEW_FILE, Run
from opvary.data.tensor import InvalidVariation
from opvary.data.variation import GridPoint, label_text, point_text
from opvary.errors import UserError
from opvary.files import Output, read_text
from opvary.groups import group_by
from opvary.reports import formatting
from opvary.reports.layout import Terminal
from opvary.words import count, truncated_list

_FEW_COLUMNS, _MAX_ROWS, _MAX_CAUSES = 8, 40, 5
_NEGLIGIBLE = 1e-7  # a relative error that float32's rounding gives
_SIGNIFICANT_FACTOR = 1.25  # the factor by which an axis must move the error, on average
# The page's script has these in the same order. A skipped case must not hide behind one that passed.
_PASSED, _SKIPPED, _IMPRECISE, _FAILED = range(4)


@dataclass(frozen=True)
class Metric:
    """A metric that a pivot table can show."""

    title: str
    of: Callable[[Result], float | None]
    text: Callable[[Any], str]
    as_error: Callable[[float], float]  # converts the metric to a relative error


METRICS = {
    "rel_l2": Metric("Relative L2 error", attrgetter("rel_l2"), formatting.error_text, abs),
    "pcc": Metric("PCC", attrgetter("pcc"), pcc_text, lambda pcc: math.sqrt(2 * abs(1 - pcc))),
    "gain": Metric("Gain", attrgetter("gain"), formatting.gain_text, lambda gain: abs(gain - 1)),
}


class SweepView(msgspec.Struct):
    """The axes and the metric that were asked for. The run stores them, and its page opens with them."""

    rows: list[str] = []
    columns: list[str] = []
    show: Literal["rel_l2", "pcc", "gain"] = "rel_l2"

    def save(self, folder: Path) -> None:
        Output(folder / SWEEP_VIEW_FILE, REPORT_FILES[SWEEP_VIEW_FILE]).write(msgspec.json.encode(self))


def load_sweep_view(folder: Path) -> SweepView | None:
    path = folder / SWEEP_VIEW_FILE
    if not path.is_file():
        return None
    try:
        return msgspec.json.decode(read_text(path), type=SweepView)
    except msgspec.DecodeError as error:
        raise UserError(f"{path}: {error}; remove the file") from None


def _severity(result: Result) -> int:
    if result.outcome in FAILING:
        return _FAILED
    return {"pass": _PASSED, "accepted": _PASSED, "imprecise": _IMPRECISE}.get(result.outcome, _SKIPPED)


@dataclass(frozen=True)
class PivotCase:
    point: GridPoint
    result: Result

    def at(self, axes: Iterable[str]) -> tuple[int, ...]:
        """Return the case's index on each of these axes."""
        places = dict(zip(self.point.at, self.point.place, strict=True))
        return tuple(places[axis] for axis in axes)

    def log_error(self, metric: Metric) -> float | None:
        """Return the logarithm of the error that the metric implies, or None if the metric is undefined."""
        value = metric.of(self.result)
        return None if value is None else math.log(metric.as_error(value) + _NEGLIGIBLE)


@dataclass(frozen=True)
class Pivot:
    """The cases of one grid, and the metric to show for them."""

    title: str
    cases: list[PivotCase]  # in the grid's order
    metric: Metric

    @cached_property
    def axes(self) -> dict[str, dict[int, str]]:
        """The label of each value on each axis, by the value's index."""
        axes = {}
        for position, axis in enumerate(self.cases[0].point.at):
            labels = {case.point.place[position]: label_text(case.point.at[axis]) for case in self.cases}
            axes[axis] = dict(sorted(labels.items()))
        return axes

    @cached_property
    def effects(self) -> dict[str, tuple[float, float]]:
        """The effect of each axis that varies, the strongest first.

        A line is a set of cases that differ only on that axis. The effect is the share of lines on which the
        outcome changes, and the geometric mean of the ratio between a line's largest and smallest error.
        """
        effects = {}
        for axis in (name for name, values in self.axes.items() if len(values) > 1):
            groups = _group_by_axes(self.cases, [name for name in self.axes if name != axis])
            lines = [line for line in groups.values() if len(line) > 1] or [self.cases]
            logs = [[case.log_error(METRICS["rel_l2"]) for case in line] for line in lines]
            errors = [[error for error in line if error is not None] for line in logs]
            effects[axis] = (
                mean(len({case.result.outcome for case in line}) > 1 for line in lines),
                math.exp(mean([max(line) - min(line) for line in errors if line] or [0])),
            )
        return dict(sorted(effects.items(), key=lambda item: -item[1][0] - math.log10(item[1][1])))

    @property
    def significant_axes(self) -> list[str]:
        return [
            axis for axis, (share, factor) in self.effects.items() if share or factor >= _SIGNIFICANT_FACTOR
        ]

    def layout(self, rows: Sequence[str] = (), columns: Sequence[str] = ()) -> tuple[list[str], list[str]]:
        """Return the axes for the rows and the columns.

        Those that are not given are chosen from the significant axes, or from the two with the most effect.
        """
        rows, columns = ([axis for axis in given if axis in self.axes] for given in (rows, columns))
        free = list(self.effects)[: max(len(self.significant_axes), 2)] or list(self.axes)[:1]
        free = [axis for axis in free if axis not in (*rows, *columns)]
        if not columns and len(free) + len(rows) > 1:
            columns = sorted(free, key=lambda axis: max(len(self.axes[axis]), _FEW_COLUMNS))[:1]
        if not rows:
            for axis in free:
                fits = not rows or len(_group_by_axes(self.cases, [*rows, axis])) <= _MAX_ROWS
                if axis not in columns and fits:
                    rows.append(axis)
        return rows, columns

    def cell(self, cases: Sequence[PivotCase]) -> str:
        """Return the text of a cell: the outcome and the metric of its worst case."""
        if not cases:
            return "-"
        worst = max(cases, key=lambda case: (_severity(case.result), case.log_error(self.metric) or 0)).result
        value, same_outcome = (
            self.metric.of(worst),
            sum(case.result.outcome == worst.outcome for case in cases),
        )
        outcome = (
            worst.outcome if same_outcome == len(cases) else f"{same_outcome}/{len(cases)} {worst.outcome}"
        )
        if value is None:
            return outcome
        return self.metric.text(value) if worst.outcome == "pass" else f"{outcome} {self.metric.text(value)}"


def _group_by_axes(cases: Sequence[PivotCase], axes: Sequence[str]) -> dict[tuple[int, ...], list[PivotCase]]:
    return dict(sorted(group_by(cases, lambda case: case.at(axes)).items()))


def pivots_of(results: Iterable[Result], metric: str = "rel_l2") -> list[Pivot]:
    """Return a pivot table for each grid that the results came from."""
    cases = []
    for result in (result for result in results if "point" in result.source):
        try:
            cases.append(PivotCase(GridPoint.from_json(result.source["point"]), result))
        except InvalidVariation as error:
            raise UserError(f"the result {result.id} is damaged: {error}") from None
    return [
        Pivot(title, sorted(group, key=lambda case: case.point.place), METRICS[metric])
        for (title, *_), group in group_by(cases, lambda case: (case.point.grid, *case.point.at)).items()
    ]


def _remarks(pivot: Pivot, run: Run) -> list[str]:
    """Return the warnings to show above the table."""
    lines, refused = [], pivot.cases[0].point.refused
    if refused:
        lines.append(f"Left out, since torch refuses them: {count(refused, 'combination')}.")
    if ignored := sum(case.result.settings_applied is False for case in pivot.cases):
        lines.append(f"The compute settings were ignored in {count(ignored, 'case')}: the kernel takes none.")
    if (dtype := run.info.options.get("dtype")) and any(axis.endswith("dtype") for axis in pivot.axes):
        lines.append(f"--dtype made every float {dtype}, whatever the axes say.")
    return lines


def _effects_text(pivot: Pivot) -> str:
    """Describe which axes change the outcome or the error."""

    def effect(axis: str) -> str:
        share, factor = pivot.effects[axis]
        descriptions = {
            "changes the outcome": share,
            f"{factor:,.1f}× in error": factor >= _SIGNIFICANT_FACTOR,
        }
        return f"{axis} ({', '.join(text for text, holds in descriptions.items() if holds)})"

    rest = ", ".join(axis for axis in pivot.effects if axis not in pivot.significant_axes)
    if not pivot.significant_axes:
        return f"No axis changes the outcome, or the error by much: {rest}." if rest else ""
    text = f"What matters: {', '.join(map(effect, pivot.significant_axes))}."
    return f"{text} Little effect: {rest}." if rest else text


def write_pivot(
    out: Terminal, pivot: Pivot, run: Run, rows: Sequence[str] = (), columns: Sequence[str] = ()
) -> None:
    rows, columns = pivot.layout(rows, columns)
    outcomes = Counter(case.result.outcome for case in pivot.cases)
    counts = ", ".join(f"{number:,} {name}" for name, number in outcomes.most_common())
    out.heading(f"Sweep of {pivot.title}")
    out.line(f"{count(len(pivot.cases), 'case')} on {formatting.target_text(run.info)}: {counts}.")
    for line in _remarks(pivot, run):
        out.line(line, "warn")
    if effects := _effects_text(pivot):
        out.line(effects)
    _write_table(out, pivot, rows, columns)
    folded = [axis for axis in pivot.effects if axis not in (*rows, *columns)]
    has_metrics = any(pivot.metric.of(case.result) is not None for case in pivot.cases)
    caption = (
        f"{pivot.metric.title} on typical values; a cell with only a number is a pass." if has_metrics else ""
    )
    caption += f" Each cell is the worst over {truncated_list(folded, 8)}." if folded else ""
    if caption:
        out.line(caption.strip(), "dim")
    _write_causes(out, pivot)


def _write_table(out: Terminal, pivot: Pivot, rows: list[str], columns: list[str]) -> None:
    def labels(axes: list[str], places: tuple[int, ...]) -> list[str]:
        return [pivot.axes[axis][place] for axis, place in zip(axes, places, strict=True)]

    across = _group_by_axes(pivot.cases, columns)
    header = [" ".join(map("{}={}".format, columns, labels(columns, column_key))) for column_key in across]
    body = []
    for places, line in _group_by_axes(pivot.cases, rows).items():
        cells = _group_by_axes(line, columns)
        body.append(
            [*labels(rows, places), *(pivot.cell(cells.get(column_key, [])) for column_key in across)]
        )
    table, labelled = [[*rows, *header], *body], range(len(rows))

    def part(shown: list[int]) -> tuple[list[str], list[list[str]]]:
        first, *rest = ([line[index] for index in (*labelled, *shown)] for line in table)
        return first, rest

    parts: list[list[int]] = [[]]  # a table that is too wide continues below
    for column in range(len(rows), len(table[0])):
        if parts[-1] and not out.fits(*part([*parts[-1], column])):
            parts.append([])
        parts[-1].append(column)
    for shown in parts:
        out.gap()
        out.table(*part(shown), left=labelled)


def _write_causes(out: Terminal, pivot: Pivot) -> None:
    """Write one example for each group of failing or skipped cases."""
    notable = [case for case in pivot.cases if _severity(case.result) in (_SKIPPED, _FAILED)]
    groups = group_by(notable, lambda case: (case.result.outcome, case.result.signature)).values()
    if notable:
        out.gap()
    ranked = sorted(groups, key=lambda group: (-_severity(group[0].result), -len(group)))
    for first, *rest in out.first(ranked, _MAX_CAUSES, " causes, in the page"):
        style = "bad" if first.result.outcome in FAILING else "warn"
        out.item(f"{1 + len(rest):,} {first.result.outcome}, as at {point_text(first.point.at)}", style)
        out.item(f"{first.result.id}: {formatting.first_line(first.result.message, 300)}", depth=1)


def map_data(pivot: Pivot, run: Run, view: SweepView) -> dict[str, Any]:
    """Return the data from which the page's script draws a heat map."""
    rows, columns = pivot.layout(view.rows, view.columns)

    def case_json(case: PivotCase) -> list[Any]:
        errors = [
            [metric.text(metric.of(case.result)), case.log_error(metric)] for metric in METRICS.values()
        ]
        return [case.result.id, case.result.outcome, _severity(case.result), case.point.place, errors]

    return {
        "title": pivot.title,
        "effects": _effects_text(pivot),
        "remarks": _remarks(pivot, run),
        "axes": [[axis, values] for axis, values in pivot.axes.items()],
        "rows": rows,
        "columns": columns,
        "show": view.show,
        "metrics": {name: metric.title for name, metric in METRICS.items()},
        "cases": list(map(case_json, pivot.cases)),
    }
