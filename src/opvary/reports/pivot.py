"""The results of a grid as a pivot table, by the axes that matter."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import mean
from typing import Any

from opvary.data.result import FAILING, Result
from opvary.data.store import Run
from opvary.data.tensor import InvalidVariation
from opvary.data.variation import GridPoint, label_text, point_text
from opvary.errors import UserError
from opvary.groups import group_by
from opvary.reports import formatting
from opvary.reports.layout import Terminal
from opvary.words import count, truncated_list

_FEW_COLUMNS, _MAX_ROWS, _MAX_CAUSES = 8, 40, 5
_NEGLIGIBLE = 1e-7  # a relative error that float32's rounding gives
_MATTERS = 1.25  # the factor by which an axis must move the error, on average


@dataclass(frozen=True)
class Figure:
    title: str
    of: Callable[[Result], float | None]
    text: Callable[[Any], str]
    badness: Callable[[float], float]  # above zero, and compared as a ratio


FIGURES = {
    "rel_l2": Figure("Relative L2 error", lambda it: it.rel_l2, formatting.error_text, abs),
    "pcc": Figure("PCC", lambda it: it.pcc, formatting.pcc_text, lambda it: math.sqrt(2 * abs(1 - it))),
    "gain": Figure("Gain", lambda it: it.gain, formatting.gain_text, lambda it: abs(it - 1)),
}


def _gravity(result: Result) -> int:
    """A case that was skipped must not hide behind one that passed."""
    return (
        3 if result.outcome in FAILING else {"pass": 0, "accepted": 0, "imprecise": 2}.get(result.outcome, 1)
    )


@dataclass(frozen=True)
class PivotCase:
    point: GridPoint
    result: Result

    def at(self, axes: Iterable[str]) -> tuple[int, ...]:
        places = dict(zip(self.point.at, self.point.place, strict=True))
        return tuple(places[axis] for axis in axes)

    def log_error(self, figure: Figure) -> float | None:
        value = figure.of(self.result)
        return None if value is None else math.log(figure.badness(value) + _NEGLIGIBLE)


@dataclass(frozen=True)
class Pivot:
    title: str
    cases: list[PivotCase]  # in the grid's order
    figure: Figure

    @cached_property
    def axes(self) -> dict[str, dict[int, str]]:
        """The values of each, by their places."""
        return {
            axis: dict(
                sorted({it.point.place[at]: label_text(it.point.at[axis]) for it in self.cases}.items())
            )
            for at, axis in enumerate(self.cases[0].point.at)
        }

    @cached_property
    def effects(self) -> dict[str, tuple[float, float]]:
        """Of each axis that varies, the strongest first.

        Over the lines along which only it changes: the share on which the outcome does, and the mean factor
        between their largest and smallest error.
        """
        effects = {}
        for axis in (name for name, values in self.axes.items() if len(values) > 1):
            others = [name for name in self.axes if name != axis]
            lines = [it for it in _by(self.cases, others).values() if len(it) > 1] or [self.cases]
            logs = [[it.log_error(FIGURES["rel_l2"]) for it in line] for line in lines]
            errors = [[it for it in line if it is not None] for line in logs]
            effects[axis] = (
                mean(len({it.result.outcome for it in line}) > 1 for line in lines),
                math.exp(mean([max(it) - min(it) for it in errors if it] or [0])),
            )
        return dict(sorted(effects.items(), key=lambda it: -it[1][0] - math.log10(it[1][1])))

    @property
    def mattering(self) -> list[str]:
        return [axis for axis, (share, factor) in self.effects.items() if share or factor >= _MATTERS]

    def layout(self, rows: Sequence[str] = (), columns: Sequence[str] = ()) -> tuple[list[str], list[str]]:
        """The axes down and across, where they are not given: those that matter, and at least two."""
        rows, columns = ([it for it in given if it in self.axes] for given in (rows, columns))
        free = list(self.effects)[: max(len(self.mattering), 2)] or list(self.axes)[:1]
        free = [it for it in free if it not in (*rows, *columns)]
        if not columns and len(free) + len(rows) > 1:
            columns = sorted(free, key=lambda it: max(len(self.axes[it]), _FEW_COLUMNS))[:1]
        if not rows:
            for axis in (it for it in free if it not in columns):
                rows += [axis] if not rows or len(_by(self.cases, [*rows, axis])) <= _MAX_ROWS else []
        return rows, columns

    def cell(self, cases: Sequence[PivotCase]) -> str:
        if not cases:
            return "-"
        worst = max(cases, key=lambda it: (_gravity(it.result), it.log_error(self.figure) or 0)).result
        value, alike = self.figure.of(worst), sum(it.result.outcome == worst.outcome for it in cases)
        outcome = worst.outcome if alike == len(cases) else f"{alike}/{len(cases)} {worst.outcome}"
        if value is None:
            return outcome
        return self.figure.text(value) if worst.outcome == "pass" else f"{outcome} {self.figure.text(value)}"


def _by(cases: Sequence[PivotCase], axes: Sequence[str]) -> dict[tuple[int, ...], list[PivotCase]]:
    return dict(sorted(group_by(cases, lambda it: it.at(axes)).items()))


def pivots_of(results: Iterable[Result], figure: str = "rel_l2") -> list[Pivot]:
    cases = []
    for result in (it for it in results if "point" in it.source):
        try:
            cases.append(PivotCase(GridPoint.from_json(result.source["point"]), result))
        except InvalidVariation as error:
            raise UserError(f"the result {result.id} is damaged: {error}") from None
    return [
        Pivot(title, sorted(group, key=lambda it: it.point.place), FIGURES[figure])
        for (title, *_), group in group_by(cases, lambda it: (it.point.grid, *it.point.at)).items()
    ]


def remarks(pivot: Pivot, run: Run) -> list[str]:
    """What the cells do not say."""
    lines, refused = [], pivot.cases[0].point.refused
    if refused:
        lines.append(f"Left out, since torch refuses them: {count(refused, 'combination')}.")
    if ignored := sum(it.result.settings_applied is False for it in pivot.cases):
        lines.append(f"The compute settings were ignored in {count(ignored, 'case')}: the kernel takes none.")
    if (dtype := run.info.options.get("dtype")) and any(it.endswith("dtype") for it in pivot.axes):
        lines.append(f"--dtype made every float {dtype}, whatever the axes say.")
    return lines


def effects_text(pivot: Pivot) -> str:
    def effect(axis: str) -> str:
        share, factor = pivot.effects[axis]
        said = {"changes the outcome": share, f"{factor:,.1f}× in error": factor >= _MATTERS}
        return f"{axis} ({', '.join(text for text, holds in said.items() if holds)})"

    rest = ", ".join(axis for axis in pivot.effects if axis not in pivot.mattering)
    if not pivot.mattering:
        return f"No axis changes the outcome, or the error by much: {rest}." if rest else ""
    return f"What matters: {', '.join(map(effect, pivot.mattering))}." + (rest and f" Hardly: {rest}.")


def write_pivot(
    out: Terminal, pivot: Pivot, run: Run, rows: Sequence[str] = (), columns: Sequence[str] = ()
) -> None:
    rows, columns = pivot.layout(rows, columns)
    outcomes = Counter(it.result.outcome for it in pivot.cases)
    tally = ", ".join(f"{number:,} {name}" for name, number in outcomes.most_common())
    out.heading(f"Sweep of {pivot.title}")
    out.line(f"{count(len(pivot.cases), 'case')} on {formatting.target_text(run.info)}: {tally}.")
    for line in remarks(pivot, run):
        out.line(line, "warn")
    if effects := effects_text(pivot):
        out.line(effects)
    _write_table(out, pivot, rows, columns)
    folded = [axis for axis in pivot.effects if axis not in (*rows, *columns)]
    has_figures = any(pivot.figure.of(it.result) is not None for it in pivot.cases)
    caption = f"{pivot.figure.title} on typical values; a bare figure is a pass." if has_figures else ""
    caption += f" Each cell is the worst over {truncated_list(folded, 8)}." if folded else ""
    if caption:
        out.line(caption.strip(), "dim")
    _write_causes(out, pivot)


def _write_table(out: Terminal, pivot: Pivot, rows: list[str], columns: list[str]) -> None:
    def labels(axes: list[str], places: tuple[int, ...]) -> list[str]:
        return [pivot.axes[axis][place] for axis, place in zip(axes, places, strict=True)]

    across = _by(pivot.cases, columns)
    header = [" ".join(map("{}={}".format, columns, labels(columns, it))) for it in across]
    body = []
    for places, line in _by(pivot.cases, rows).items():
        cells = _by(line, columns)
        body.append([*labels(rows, places), *(pivot.cell(cells.get(it, [])) for it in across)])
    whole, labelled = [[*rows, *header], *body], range(len(rows))

    def part(shown: list[int]) -> tuple[list[str], list[list[str]]]:
        first, *rest = ([line[at] for at in (*labelled, *shown)] for line in whole)
        return first, rest

    parts: list[list[int]] = [[]]  # a table that is too wide continues below
    for column in range(len(rows), len(whole[0])):
        if parts[-1] and not out.fits(*part([*parts[-1], column])):
            parts.append([])
        parts[-1].append(column)
    for shown in parts:
        out.gap()
        out.table(*part(shown), left=labelled)


def _write_causes(out: Terminal, pivot: Pivot) -> None:
    notable = [it for it in pivot.cases if _gravity(it.result) in (1, 3)]
    groups = group_by(notable, lambda it: (it.result.outcome, it.result.signature)).values()
    if notable:
        out.gap()
    ranked = sorted(groups, key=lambda group: (-_gravity(group[0].result), -len(group)))
    for first, *rest in out.first(ranked, _MAX_CAUSES, " causes, in the page"):
        style = "bad" if first.result.outcome in FAILING else "warn"
        out.item(f"{1 + len(rest):,} {first.result.outcome}, as at {point_text(first.point.at)}", style)
        out.item(f"{first.result.id}: {formatting.first_line(first.result.message, 300)}", depth=1)


def map_data(pivot: Pivot, run: Run) -> dict[str, Any]:
    """What the page's heat map is drawn from."""
    rows, columns = pivot.layout()

    def case(it: PivotCase) -> list[Any]:
        errors = [[figure.text(figure.of(it.result)), it.log_error(figure)] for figure in FIGURES.values()]
        return [it.result.id, it.result.outcome, _gravity(it.result), it.point.place, errors]

    return {
        "title": pivot.title,
        "effects": effects_text(pivot),
        "remarks": remarks(pivot, run),
        "axes": [[axis, values] for axis, values in pivot.axes.items()],
        "rows": rows,
        "columns": columns,
        "figures": [it.title for it in FIGURES.values()],
        "cases": list(map(case, pivot.cases)),
    }
