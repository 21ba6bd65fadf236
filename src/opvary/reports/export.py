"""Variations or a run, in the formats of other tools. This loads torch."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from opvary.data.result import FAILING, RIGHT, Result
from opvary.data.store import Run
from opvary.data.variation import Variation, flat_row, with_axes
from opvary.files import FileKind
from opvary.groups import group_by
from opvary.interop import op_list
from opvary.interop.importing import calls_by_op
from opvary.interop.op_list import OpList
from opvary.interop.op_names import kernel_key, out_form
from opvary.interop.table_writers import PageRow, StageRow, page_text, stage_table_text
from opvary.interop.tables import CSV_FILE, csv_text
from opvary.ops import functional_form
from opvary.reports import coverage, formatting, score
from opvary.words import count, truncated_list

# 4 to 6 are as in tt-torch: taken by the compiler, compiled, executed.
NO_KERNEL, HAS_KERNEL, ACCEPTED, COMPILED, EXECUTED, IS_RIGHT = 0, 3, 4, 5, 6, 7
_LEGEND = (
    "Status is how far a case got: 0 no kernel, 3 has a kernel, 4 accepted, 5 compiled, 6 executed, 7 right."
)
_STATES = ("Done", "Removed", "Fallback", "None", "Unknown", "Failed")

_CAVEAT_LINES = r"(?:[^#\s].*\n\s*){0,20}"  # the caveats that precede a table


@dataclass
class Source:
    """What is exported. With a run, `variations` are those of its results, in their order."""

    variations: list[Variation]
    run: Run | None
    find_kernels: Callable[[], Mapping[str, bool]]  # called only by the formats that need variation
    warnings: list[str] = field(default_factory=list)

    @cached_property
    def _ops_with_kernels(self) -> set[str]:
        return set(map(functional_form, self.find_kernels()))

    def has_kernel(self, op: str) -> bool:
        return functional_form(op) in self._ops_with_kernels


def input_variations(source: Source) -> str:
    """Return a page in the input-variation format: a score table, then the variations of each op."""
    if source.run is None:
        rows = [_row_from_baseline(variation) for variation in source.variations]
        summary = []
        for op, cases in sorted(group_by(rows, lambda row: row.variation.op).items()):
            states = Counter(row.status for row in cases)
            summary.append(score.Score(op, len(cases), states["Done"], states["Removed"], states["Fallback"]))
    else:
        rows = list(map(_row_from_result, source.variations, source.run.results))
        summary = score.by_op(source.run.results)
    cells = [entry.cells()[: 1 + len(score.COVERAGE_COLUMNS)] for entry in summary]
    return page_text([[*row[:-1], f"{float(row[-1]):g}"] for row in cells], rows, _caveats(source))


def _caveats(source: Source) -> list[str]:
    return list(formatting.caveats(source.run)) if source.run else []


def _row_from_baseline(variation: Variation) -> PageRow:
    """Build a page's row from what an imported page recorded. Other variations are Unknown."""
    baseline = variation.baseline
    states = [baseline.get(key) for key in ("status", "isolated")]
    status, isolated = (str(state) if state in _STATES else "Unknown" for state in states)
    host = baseline.get("host")
    known = type(host) is int and 0 <= host < 10**6
    return PageRow(
        variation, status, isolated, formatting.finite_or_none(baseline.get("pcc")), host if known else None
    )


def _row_from_result(variation: Variation, result: Result) -> PageRow:
    """Build a page's row. Status agrees with the score table, and Isolated is Done only for right values."""
    counted = score.total_score([result])
    states = {"Done": counted.converted, "Removed": counted.removed, "Fallback": counted.fallback}
    status = next((state for state, number in states.items() if number), "Unknown")
    if result.outcome in RIGHT:
        isolated = "Done"
    elif result.outcome in FAILING - {"error"}:
        isolated = "Failed"
    else:
        isolated = "Fallback" if counted.fallback else "Unknown"
    host = result.host_trips if counted.converted or counted.removed else None
    return PageRow(variation, status, isolated, result.pcc, host)


def stage_table(source: Source) -> str:
    """Return a table, in tt-torch's format, of how far each case got."""
    if source.run is None:
        rows = [
            StageRow(variation, HAS_KERNEL if source.has_kernel(variation.op) else NO_KERNEL)
            for variation in source.variations
        ]
    else:
        rows = [
            StageRow(variation, _stage(result, source), _main_call(result))
            for variation, result in zip(source.variations, source.run.results, strict=True)
        ]
    return stage_table_text(rows, [*_caveats(source), _LEGEND])


def _stage(result: Result, source: Source) -> int:
    """Return the number of the last stage that a case reached."""
    outcome = result.outcome
    if outcome in RIGHT:
        return IS_RIGHT
    if outcome == "accepted" or (outcome == "wrong" and result.target == "dry"):
        return COMPILED if result.compiled else ACCEPTED
    if outcome in ("wrong", "unjudged"):
        return EXECUTED
    untried = outcome in ("incomplete", "not_run", "error")
    return (
        NO_KERNEL if outcome == "no_kernel" or (untried and not source.has_kernel(result.op)) else HAS_KERNEL
    )


def _main_call(result: Result) -> str:
    """Return the case's last ttnn call, preferring one that does more than move or convert data."""
    moves = ("to_", "from_", "deallocate", "reshape", "permute", "typecast")
    names = [call.removeprefix("ttnn.") for call in result.ttnn_calls]
    main = [name for name in names if not name.startswith(moves)] or names
    return f"ttnn.{main[-1]}" if main else ""


def census(source: Source) -> str:
    """Return the number of calls of each op, one op on each line."""
    return op_list.census_text(calls_by_op(source.variations))


def _is_census(text: str) -> bool:
    return all(re.fullmatch(r' *\d+ (?:\S+\.\S+|unknown|".*")', line) for line in text.splitlines())


def _models_by_op(source: Source, name: Callable[[str], str] = str) -> dict[str, set[str]]:
    models: dict[str, set[str]] = defaultdict(set)
    for variation in source.variations:
        models[name(variation.op)].update(variation.models)
    return models


def coverage_report(source: Source) -> str:
    """Return PyTorch mobile's `coverage.yaml`. An op is covered if it has a kernel, or was right in the run."""
    needed = OpList("variations", {op: max(len(models), 1) for op, models in _models_by_op(source).items()})
    if source.run is None:
        kernels = source.find_kernels()
        offered = {*kernels, *(need.op for need in coverage.by_kernels(needed, kernels).covered)}
    else:
        offered = {need.op for need in coverage.by_run(needed, source.run).covered}
    remarks = "".join(f"# {' '.join(remark.split())}\n" for remark in _caveats(source))
    return remarks + op_list.coverage_text(needed.weights, offered)


def selected_operators(source: Source) -> str:
    """Return an ExecuTorch manifest of the ops and their kernel keys."""
    variations = source.variations
    if source.run is not None and source.run.info.options.get("dtype"):
        variations = [coverage.variation_as_run(result, source.run) for result in source.run.results]
    keys: dict[str, set[str]] = defaultdict(set)
    keyless: Counter[str] = Counter()
    for variation in variations:
        op_keys = keys[_selected_name(variation.op)]
        if key := kernel_key(variation):
            op_keys.add(str(key))
        else:
            keyless[variation.op] += 1
    if keyless:
        source.warnings.append(
            f"there is no kernel key for {count(keyless.total(), 'incomplete variation')}, "
            f"of {truncated_list(sorted(keyless), 5)}"
        )
    if plain := sorted({variation.op for variation in variations if out_form(variation.op) is None}):
        source.warnings.append(
            f"listed under their own names, having no out variant: {truncated_list(plain, 5)}"
        )
    return op_list.manifest_text(keys, _models_by_op(source, _selected_name))


def _selected_name(op: str) -> str:
    return out_form(op) or op


def csv(source: Source) -> str:
    """Return a CSV table with a row for each result or variation."""
    if source.run:
        return csv_text(source.run.rows())
    return csv_text(
        with_axes([flat_row(variation, {}) for variation in source.variations], source.variations)
    )


WRITERS: dict[str, Callable[[Source], str]] = {
    "input-variations": input_variations,
    "stage-table": stage_table,
    "census": census,
    "coverage": coverage_report,
    "selected-operators": selected_operators,
    "csv": csv,
}
FILE_KINDS = {
    "input-variations": FileKind.starting(
        "an input-variation page", rf"{_CAVEAT_LINES}# High Level Operations Status"
    ),
    "stage-table": FileKind.starting(
        "a stage table", rf"{_CAVEAT_LINES}### \S+\s+\|\|ATen Input Variations\|"
    ),
    "census": FileKind("an op census", _is_census),
    "coverage": FileKind.starting("a coverage report", r"(?:#.*\n)*_coverage:"),
    "selected-operators": FileKind.starting("an ExecuTorch manifest", r"build_features:"),
    "csv": CSV_FILE,
}
