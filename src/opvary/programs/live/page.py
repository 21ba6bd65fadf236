"""`check.html`: the error along a checked program. Each point opens its call and its source line."""

from __future__ import annotations

import ast
import linecache
import math
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from opvary.capture.ttnn_calls.recorder import short_path
from opvary.data.result import FAILING
from opvary.data.store import REPORT_FILES, Run, load_run
from opvary.files import Output
from opvary.programs import check_report
from opvary.programs.live.answer import PAGE_FILE, next_commands
from opvary.programs.live.conclusion import Conclusion
from opvary.programs.live.matching import NO_REFERENCE
from opvary.programs.live.trace import LiveCall, LiveTensor
from opvary.reports import plot
from opvary.reports.formatting import caveats, error_text
from opvary.reports.page.base import TONES, SourceCode, Step, error_axis, render_page
from opvary.reports.write import write_reports
from opvary.words import count, percent, shortened, truncated_list

_COLUMNS = ("Own error", "Against the reference", "From rounding")
_MAX_CALLS = 2000
_MAX_CALLERS, _MAX_TENSORS, _MAX_NAMES = 3, 8, 5
_MAX_SOURCE_LINES, _MAX_LINE_LENGTH = 12, 300

_Point = Mapping[str, Any]  # an entry of the answer's `call_errors`


def write_check_page(answer: dict[str, Any], conclusion: Conclusion, folder: Path) -> None:
    """Write the page into the folder of the program's stored run."""
    page = Output(folder / PAGE_FILE, REPORT_FILES[PAGE_FILE])
    run = load_run(folder)
    page.write(check_html(answer, conclusion, run))
    write_reports(run, folder)  # again, so that the run's page links to this one


def check_html(answer: dict[str, Any], conclusion: Conclusion, run: Run) -> str:
    """Return the page. `answer` is what `live_answer` gives."""
    points = {point["call"]: point for point in answer["call_errors"]}
    calls = dict(conclusion.trace.calls) if conclusion.trace else {}
    calls = {index: call for index, call in calls.items() if call.role != "free"}
    blamed = conclusion.culprit.call if conclusion.culprit else None
    if blamed:
        calls.setdefault(blamed.index, blamed)  # a call that never returned is not in the trace
    shown = _worst_of_each_stretch(sorted(calls.values(), key=lambda call: call.index), points, blamed)

    describer = _CallDescriber(conclusion, points)
    steps = {call.index: describer.step(call) for call in shown}
    culprit = None
    if blamed:
        culprit = steps[blamed.index] = _as_culprit(steps[blamed.index], answer, conclusion, run)
    return render_page(
        "check.html",
        run.info,
        [*caveats(run), *_gaps(answer)],
        answer=answer,
        remarks=_remarks(conclusion),
        culprit=culprit,
        ranking=[_ranked_line(line, shown, steps) for line in answer.get("accuracy", ())],
        charts=[_chart(shown, steps, points, culprit)] if shown else [],
        coverage=list(_coverage(answer)),
        steps=list(steps.values()),
        columns=_COLUMNS,
        left_out=len(calls) - len(shown),
    )


def _worst_of_each_stretch(
    calls: list[LiveCall], points: Mapping[int, _Point], blamed: LiveCall | None
) -> list[LiveCall]:
    """Return at most `_MAX_CALLS` calls, spread over the program, so that the page stays quick."""

    def importance(call: LiveCall) -> tuple[bool, bool, bool, bool, float]:
        is_blamed = blamed is not None and call.index == blamed.index
        outcome = call.outcome
        return is_blamed, outcome in FAILING, outcome == "imprecise", call.index in points, call.rel_l2 or 0

    length = math.ceil(len(calls) / _MAX_CALLS) or 1
    return [max(calls[start : start + length], key=importance) for start in range(0, len(calls), length)]


class _CallDescriber:
    """Describes calls, and parses each of their source files once."""

    def __init__(self, conclusion: Conclusion, points: Mapping[int, _Point]) -> None:
        self._points = points
        self._groups = {_group_key(group.call): group for group in conclusion.groups}
        self._calls = conclusion.trace.calls if conclusion.trace else {}
        self._statements: dict[str, dict[int, range]] = {}

    def step(self, call: LiveCall) -> Step:
        point, group = self._points.get(call.index, {}), self._groups.get(_group_key(call))
        verdict = call.outcome or ("unchecked" if call.role == "compute" else call.role)
        message = ""
        if group and verdict == "unchecked":
            message = group.unchecked or ""
        elif group and group.result and group.result.outcome == verdict and group.call.index == call.index:
            message = group.result.message
        callers = [self._source(*caller, "called from ") for caller in call.callers[:_MAX_CALLERS]]
        return Step(
            "call",
            str(call.index),
            call.index,
            f"{call.op} at {call.place}",
            verdict,
            TONES.get(verdict, "skip"),
            cells=[error_text(error) for error in (call.rel_l2, point.get("error"), point.get("explained"))],
            message=message,
            facts={
                "Fix": call.advice,
                "Reference": " in ".join(filter(None, (point.get("reference_op"), point.get("module")))),
                "Inputs": self._tensors_text(call.inputs),
                "Outputs": self._tensors_text(call.outputs),
            },
            sources=[self._source(call.file, call.line), *callers],
        )

    def _tensors_text(self, tensors: Sequence[LiveTensor]) -> str:
        lines = []
        for tensor in tensors[:_MAX_TENSORS]:
            line = f"{tensor.name}: {tensor.dtype}{list(tensor.shape)}"
            if tensor.producer and (producer := self._calls.get(tensor.producer.call)):
                line += f", from {producer.op} at {producer.place}"
            if tensor.padding is not None:
                line += f", with {tensor.padding:.3g} in its padding"
            lines.append(line)
        if len(tensors) > _MAX_TENSORS:
            lines.append(f"and {len(tensors) - _MAX_TENSORS:,} more")
        return "\n".join(lines)

    def _source(self, file: str, line: int, prefix: str = "") -> SourceCode:
        """Return the statement at a line. Its neighbours may hold secrets, and the page gets shared."""
        if file not in self._statements:
            self._statements[file] = _statements_by_line(file)
        statement = self._statements[file].get(line, range(line, line + 1))
        first = max(statement.start, min(line, statement.stop - _MAX_SOURCE_LINES))
        numbers = range(first, statement.stop)[:_MAX_SOURCE_LINES]
        lines = textwrap.dedent("".join(linecache.getline(file, number) for number in numbers)).splitlines()
        texts = (shortened(text, _MAX_LINE_LENGTH) for text in lines)
        return SourceCode(f"{prefix}{short_path(file)}:{line}", line, dict(zip(numbers, texts, strict=False)))


def _group_key(call: LiveCall) -> tuple[str, int, str]:
    return call.file, call.line, call.variation.id if call.variation else call.op


def _statements_by_line(file: str) -> dict[int, range]:
    """Return, for each line of a statement that has no others inside it, all that statement's lines."""
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except (SyntaxError, ValueError):  # the file has changed since it ran
        return {}
    simple = (
        node
        for node in ast.walk(tree)
        if isinstance(node, ast.stmt) and not hasattr(node, "body") and not isinstance(node, ast.Match)
    )
    spans = (range(node.lineno, (node.end_lineno or node.lineno) + 1) for node in simple)
    return {line: span for span in spans for line in span}


def _as_culprit(step: Step, answer: dict[str, Any], conclusion: Conclusion, run: Run) -> Step:
    commands = next_commands(conclusion, run.path.resolve()) if run.path else {}
    kind, message = answer["culprit"]["kind"], answer["culprit"]["message"]
    return replace(step, verdict=f"culprit: {kind}", tone="bad", message=message, commands=commands)


def _chart(
    calls: list[LiveCall], steps: Mapping[int, Step], points: Mapping[int, _Point], culprit: Step | None
) -> plot.Chart:
    distances = {call.index: points[call.index]["error"] for call in calls if call.index in points}
    chart = plot.Chart(
        "Error along the program",
        x=plot.Axis.counting(calls[0].index, calls[-1].index, "calls, in the order in which they ran"),
        y=error_axis([*(call.rel_l2 for call in calls), *distances.values()]),
    )
    if culprit:
        chart.add_rule(culprit.number, "culprit", "bad")
    if distances:
        chart.add_line("against the torch reference", distances, "info", has_markers=True)
    for call in calls:
        step, point = steps[call.index], points.get(call.index)
        departs = point is not None and point.get("matches") is False
        # A call that departs from the reference may well be right on its own inputs.
        own_tone = TONES.get(call.outcome or "", "skip") if departs else step.tone
        step.add_point(chart, call.rel_l2, "own error", own_tone)
        if point:
            step.add_point(chart, point["error"], "against the reference", "bad" if departs else "info")
    return chart


def _gaps(answer: dict[str, Any]) -> Iterator[str]:
    """Yield what a reader must know before trusting the answer."""
    if answer["partial"] and answer["culprit"]:  # without a culprit, the verdict says so
        yield f"Only part of the program was checked: {answer['partial']}."
    if not answer["has_reference"]:
        yield NO_REFERENCE


def _remarks(conclusion: Conclusion) -> list[str]:
    """Return the comparison's sentences, without its ranked lines, which have a table here."""
    culprit, comparison = conclusion.culprit, conclusion.comparison
    if not comparison.has_reference or (culprit and culprit.kind != "diverges"):
        return []
    return [line for line in comparison.lines if not line.startswith(" ")]


def _ranked_line(line: dict[str, Any], calls: list[LiveCall], steps: Mapping[int, Step]) -> dict[str, Any]:
    """Return an entry of the answer's `accuracy`, with a link to its call that has the largest error."""
    place = line["file"], line["line"], line["op"]
    own = (call for call in calls if (call.file, call.line, call.op) == place)
    worst = max(own, key=lambda call: call.rel_l2 or 0, default=None)
    return line | {
        "name": f"{line['op']} at {short_path(line['file'])}:{line['line']}",
        "address": worst and steps[worst.index].address,
        "share_text": percent(line["share"]),
    }


def _coverage(answer: dict[str, Any]) -> Iterator[tuple[str, str, str, str]]:
    """Yield the tone, label, subject and text of each line about what was and was not checked."""
    for outcome, calls in answer["checked"].items():
        yield TONES[outcome], outcome, f"{count(calls, 'call')}, on the program's own tensors", ""
    for row in answer["unchecked"]:
        where = f"{truncated_list(row['ops'], _MAX_NAMES)} at {truncated_list(row['lines'], _MAX_NAMES)}"
        yield "warn", "unchecked", f"{count(row['calls'], 'call')}: {where}", row["why"]
    for row in answer["hazards"]:
        yield "warn", "hazard", "not triggered here", check_report.hazard_text(row)
    if sample := answer["sample"]:
        yield "skip", "sampled", "alone, on generated values", check_report.counts_text(sample)
        for row in sample["blockers"]:
            where = f"{row['op']} at {truncated_list(row['modules'], _MAX_NAMES)}, on generated values"
            yield "bad", row["outcome"], where, row["message"]
