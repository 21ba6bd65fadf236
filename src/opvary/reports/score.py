"""The score of a run, the cases that need attention, and both as `score.md` and for the terminal."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from operator import attrgetter

from opvary.data.failures import (
    FailureGroup,
    advice,
    context_example,
    group_failures,
    summarize_result,
    summarize_results,
)
from opvary.data.messages import UNDEFINED, pcc_text
from opvary.data.result import FAILING, RIGHT, SKIPPING, Result
from opvary.data.store import Run
from opvary.data.variation import TTNN, namespace_of
from opvary.groups import group_by
from opvary.reports import formatting
from opvary.reports.formatting import NO_CORRELATION, gain_text, is_uncorrelated, metrics_text
from opvary.reports.layout import Document, Markdown, Terminal
from opvary.words import count, truncated_list

COVERAGE_COLUMNS = ("Input Variations", "Converted", "Removed", "Fallback", "Completed", "Score")
ACCURACY_COLUMNS = ("Right", "Imprecise", "Failing", "Lowest PCC", "Worst gain")
COLUMNS = COVERAGE_COLUMNS + ACCURACY_COLUMNS
_SOUND = RIGHT | {"accepted"}

_MAX_OPS = 3
_SKIP_MESSAGES = {"unjudged": "Ran, but has no reference to be judged by"}
_MAX_MARKDOWN_GROUPS = 30
_LEGEND = (
    "Score is (Converted + Removed) / Input Variations, whether or not the values were right. "
    "Right, Imprecise and Failing count the verdicts on the values. A call that is wrong only in some "
    "context, such as after another call, counts as failing."
)
_MAX_WHOLE_TABLE = 20
_MAX_WORST_ROWS = 10
_MAX_GROUPS = 5
_MAX_CONTEXT_GROUPS = 15  # each takes only one line
_MAX_LISTED = 500
# A narrow table drops these columns in order. Counts are dropped until the names fit in full, and metrics
# only until the names have _MIN_NAME characters.
_COUNTS = ("Completed", "Fallback", "Removed", "Converted")
_METRICS = ("Worst gain", "Lowest PCC", "Score")
_MIN_NAME = 20


@dataclass(slots=True)
class Score:
    """One row of the table. `score` says what ran; `right` says what gave the right values."""

    name: str
    variations: int = 0
    converted: int = 0  # ran on the device, right or not
    removed: int = 0  # needed no device op
    fallback: int = 0
    right: int = 0
    imprecise: int = 0
    failing: int = 0
    lowest_pcc: float | None = None
    worst_gain: float | None = None  # the furthest from 1
    accepted: int = 0
    unjudged: int = 0
    known: int = 0  # of the failing
    uncorrelated: int = 0  # wrong, with no PCC to show it

    def add(self, result: Result) -> None:
        outcome = result.outcome
        self.variations += 1
        if outcome in _SOUND and not result.device_ops:
            self.removed += 1
        elif outcome in _SOUND or outcome in ("wrong", "unjudged"):
            self.converted += 1
        self.fallback += outcome in ("fallback", "no_kernel")
        self.right += outcome == "pass"
        self.imprecise += outcome == "imprecise"
        self.failing += outcome in FAILING
        self.accepted += outcome == "accepted"
        self.unjudged += outcome == "unjudged"
        self.known += outcome in FAILING and result.known is not None
        self.uncorrelated += is_uncorrelated(result)
        self._add_metrics(result.pcc, result.gain)
        if result.probe and outcome == "wrong":
            self._add_metrics(result.deciding.pcc, result.deciding.gain)

    def _add_metrics(self, pcc: float | None, gain: float | None) -> None:
        if pcc is not None and (self.lowest_pcc is None or pcc < self.lowest_pcc):
            self.lowest_pcc = pcc
        if gain is not None and (self.worst_gain is None or abs(gain - 1) > abs(self.worst_gain - 1)):
            self.worst_gain = gain

    @property
    def score(self) -> float:
        return (self.converted + self.removed) / self.variations if self.variations else 0.0

    @property
    def completed(self) -> str:
        if self.score == 1:
            return "✅"
        return "🚧" if self.score else "✘"

    def cells(self) -> list[str]:
        """Return the name and a cell for each of `COLUMNS`. A partial score is never shown as 0.00 or 1.00."""
        score = min(max(self.score, 0.01), 0.99) if 0 < self.score < 1 else self.score
        return [
            self.name,
            *map(str, (self.variations, self.converted, self.removed, self.fallback)),
            self.completed,
            f"{score:.2f}",
            *map(str, (self.right, self.imprecise, self.failing)),
            NO_CORRELATION if self.uncorrelated else pcc_text(self.lowest_pcc),
            gain_text(self.worst_gain),
        ]

    def by_column(self) -> dict[str, str]:
        return dict(zip(COLUMNS, self.cells()[1:], strict=True))

    def share_text(self, part: int) -> str:
        """Format `part` as a percentage of the variations, never rounding to 0 % or 100 %."""
        if part in (0, self.variations):
            return "100 %" if part else "0 %"
        return f"{min(max(100 * part / self.variations, 0.1), 99.9):.1f} %"

    def good(self, target: str) -> tuple[int, str]:
        """Return how many cases have the best outcome that this target can give, and the word for it."""
        return (self.accepted, "accepted") if target == "dry" else (self.right, "right")

    def answer(self, target: str) -> str:
        """Return the one-line summary, such as `96.7 % right (29 of 30), 1 failing`."""
        good, word = self.good(target)
        others = {"imprecise": self.imprecise, "unjudged": self.unjudged}
        others["skipped"] = self.variations - self.right - self.accepted - self.failing - sum(others.values())
        parts = [
            f"{self.share_text(good)} {word} ({good:,} of {self.variations:,})",
            f"{self.failing:,} failing" + (f" ({self.known:,} known)" if self.known else ""),
        ]
        parts += [f"{number:,} {name}" for name, number in others.items() if number]
        return ", ".join(parts)


def total_score(results: Iterable[Result], name: str = "Total") -> Score:
    score = Score(name)
    for result in results:
        score.add(result)
    return score


def by_op(results: Iterable[Result]) -> list[Score]:
    """Return the score of each op."""
    return [
        total_score(cases, op) for op, cases in sorted(group_by(results, lambda result: result.op).items())
    ]


def by_model(results: Iterable[Result]) -> list[Score]:
    """Return the score of each model. A variation that several models use counts for each of them."""
    uses = group_by(((model, result) for result in results for model in result.models), lambda use: use[0])
    return [total_score((result for _, result in uses[model]), model) for model in sorted(uses)]


@dataclass(frozen=True)
class CaseGroup:
    """A group of cases that share one line of a report."""

    label: str
    cases: list[Result]
    text: str = ""

    @property
    def subject(self) -> str:
        """The id of a single case, or the number of cases and their ops."""
        if len(self.cases) == 1:
            return self.cases[0].id
        ops = Counter(_short_op(case) for case in self.cases)
        return f"{count(len(self.cases), 'case')} of {truncated_list((op for op, _ in ops.most_common()), _MAX_OPS)}"


def _short_op(case: Result) -> str:
    return case.op if namespace_of(case.op) == TTNN else case.id.rpartition("-")[0]


def failures(results: Sequence[Result]) -> list[CaseGroup]:
    """Return one group for each signature: the largest first, then those that are entirely known.

    The context failures follow all others, in the same order.
    """
    groups = sorted(
        group_failures(results),
        key=lambda group: (group.needs_context, _count_known(group) == len(group.results)),
    )
    return [CaseGroup(_failure_label(group), group.results, group.description) for group in groups]


def _count_known(group: FailureGroup) -> int:
    return sum(result.known is not None for result in group.results)


def _failure_label(group: FailureGroup) -> str:
    known = _count_known(group)
    if known == len(group.results):
        return f"{group.outcome}, known"
    return f"{group.outcome}, {known:,} known" if known else group.outcome


def imprecise(results: Sequence[Result]) -> list[CaseGroup]:
    """Group the imprecise cases by the settings that they pass with, the largest group first."""
    selected = (result for result in results if result.outcome == "imprecise")
    by_fix = group_by(selected, lambda result: (result.mend, result.has("mend_of_kernel")))
    return [
        CaseGroup("imprecise", cases, "; ".join(filter(None, (summarize_results(cases), _advice(cases)))))
        for cases in sorted(by_fix.values(), key=len, reverse=True)
    ]


def _advice(cases: list[Result]) -> str:
    """Return which settings these cases pass with, and for how many that was run or predicted."""
    tried = sum(case.has("passes_with") for case in cases)
    if tried in (0, len(cases)):
        return advice(cases[0])
    return f"they pass with {cases[0].mend} (run for {tried:,}, predicted for {len(cases) - tried:,})"


def untested(results: Sequence[Result]) -> list[CaseGroup]:
    """Return groups of the cases that were skipped, or were not run as requested."""
    ignored = [result for result in results if result.settings_applied is False]
    emulated = [result for result in results if result.emulated]
    skipped = group_by((result for result in results if result.outcome in SKIPPING), attrgetter("outcome"))
    groups = [
        CaseGroup("settings ignored", ignored, "The kernel ignored the compute settings"),
        CaseGroup("emulated", emulated, "The variant was emulated by the functional op"),
        *(
            CaseGroup(name, cases, _SKIP_MESSAGES.get(name, f"Skipped as {name}"))
            for name, cases in skipped.items()
        ),
    ]
    return [group for group in groups if group.cases]


def write_attention(out: Document, results: Sequence[Result], limit: int | None, where: str = "") -> None:
    """Write the failing, imprecise and untested cases, with at most `limit` groups of each kind.

    `where` tells the reader where to find the rest.
    """
    if groups := failures([result for result in results if not result.context_reason]):
        out.heading(f"Failing: {sum(len(group.cases) for group in groups):,}", style="bad")
    for group in out.first(groups, limit, f" groups{where}"):
        remark = "; only after other cases" if all(case.retry == "order" for case in group.cases) else ""
        out.item(f"{group.label}, {group.subject}: {group.text}{remark}")
        if len(group.cases) > 1:
            example = group.cases[0]
            metrics = metrics_text(example.deciding)
            out.item(f"such as {example.id}" + (f": {metrics}" if metrics else ""), "dim", depth=1)
    if groups := failures([result for result in results if result.context_reason]):
        cases = sum(len(group.cases) for group in groups)
        out.heading(f"Failing only in some context: {cases:,}", style="bad")
    for group in out.first(groups, limit and max(limit, _MAX_CONTEXT_GROUPS), f" groups{where}"):
        example = context_example(group.cases)
        such_as = f", such as {example.id}" if len(group.cases) > 1 else ""
        own = "" if example.is_hazard else ", in its own context"
        out.item(f"{group.label}, {group.subject}{such_as}{own}: {summarize_result(example)}")
    if groups := imprecise(results):
        out.heading("Imprecise: outside the budget, but as accurate as these settings allow", style="warn")
    for group in out.first(groups, limit, f" groups{where}"):
        out.item(f"{group.subject}: {group.text}")
    if groups := untested(results):
        out.gap()
    for group in groups:
        out.line(f"{group.text}: {group.subject}.", "warn")
        # That line already says so if there is no kernel or no reference.
        explained = [case for case in group.cases if not case.has("no_kernel", "no_reference")]
        if group.label in SKIPPING and (causes := summarize_results(explained)):
            out.item(causes)


def score_markdown(run: Run, *, tables_only: bool = False) -> str:
    """Return the text of `score.md`. With `tables_only`, the list of variations is left out."""
    out = Markdown()
    out.heading(formatting.score_heading(run), 1)
    out.line(total_score(run.results).answer(run.info.target), "bold")
    for line in formatting.caveats(run):
        out.line(line, "warn")
    for line in (*formatting.versions_and_options(run), formatting.outcome_counts_text(run)):
        out.item(line)
    write_attention(out, run.results, _MAX_MARKDOWN_GROUPS)
    predicted = " (predicted)" if run.info.target == "model" else ""
    ops = [*by_op(run.results), total_score(run.results)]
    out.heading(f"By op{predicted}")
    out.table(["Operations", *COLUMNS], [row.cells() for row in ops])
    out.line(_LEGEND)
    if models := by_model(run.results):
        out.heading(f"By model{predicted}")
        out.table(["Model", *COLUMNS], [row.cells() for row in models])
    if run.results and not tables_only:
        out.heading(f"Variations{predicted}")
        for op, cases in sorted(group_by(run.results, lambda result: result.op).items()):
            out.heading(op + predicted, 3)
            _write_variation_tables(out, sorted(cases, key=lambda result: result.id))
    return out.text()


def _write_variation_tables(out: Markdown, results: list[Result]) -> None:
    has_baseline = any(formatting.baseline_pcc(result) is not None for result in results)
    baseline = ["Baseline PCC"] if has_baseline else []
    header = ["Id", "Arguments", "Outcome", "PCC", *baseline, "Gain", "Relative L2", "Host", "Note"]
    rows = [
        [
            result.id,
            formatting.arguments_text(result),
            result.outcome,
            formatting.case_pcc_text(result),
            *([pcc_text(formatting.baseline_pcc(result))] if baseline else []),
            formatting.gain_text(result.gain),
            formatting.error_text(result.rel_l2),
            str(result.host_trips),
            _note(result),
        ]
        for result in results
    ]
    out.table(header, rows, left=(0, 1, 2, len(header) - 1))


def _note(result: Result) -> str:
    """Return a case's cell in the Note column: its message, and anything unusual about how it ran."""
    message = formatting.first_line(result.message)
    notes = [message] if message else []
    if result.probe:
        notes.append(f"probe {formatting.probe_text(result)}")
    if result.outcome == "imprecise" and advice(result) not in message:
        notes.append(advice(result))
    flags = {
        "emulated variant": result.emulated,
        f"known: {result.known}": result.known,
        f"retry: {result.retry}": result.retry,
        "settings not applied": result.settings_applied is False,
        "decomposed": result.decomposed,
        "reused": result.reused,
    }
    return "; ".join(notes + [text for text, applies in flags.items() if applies])


def terminal_summary(run: Run, width: int, color: bool, verbosity: int = 0) -> str:
    """Return the summary that ends a run. `verbosity` is pytest's: 1 for -v, -1 for -q."""
    out, total = Terminal(width, color), total_score(run.results)
    is_verbose = verbosity > 0
    if is_verbose and run.results:
        _write_case_table(out, run.results)
        _write_score_table(out, "Model", by_model(run.results), everything=True)
    out.heading(formatting.score_heading(run))
    out.line(total.answer(run.info.target), "bold bad" if total.failing else "bold")
    for line in formatting.caveats(run):
        out.line(line, "warn")
    for line in formatting.versions_and_options(run, with_options=is_verbose) if verbosity >= 0 else ():
        out.line(line, "dim")
    _write_score_table(out, "Op", by_op(run.results), total, everything=is_verbose)
    write_attention(out, run.results, None if is_verbose else _MAX_GROUPS, "; -v lists them")
    return out.text()


def _row_style(is_failing: bool, is_imprecise: bool) -> str:
    if is_failing:
        return "bad"
    return "warn" if is_imprecise else ""


def _write_score_table(
    out: Terminal, kind: str, scores: list[Score], total: Score | None = None, *, everything: bool
) -> None:
    """Write a score table that fits the terminal. Unless `everything`, a long one has only its worst rows."""
    if not scores:
        return
    out.gap()
    totals = [total] if total and len(scores) > 1 else []
    if len(scores) > _MAX_WHOLE_TABLE and not everything:
        flawed = [row for row in scores if row.right + row.accepted < row.variations]
        worst = sorted(flawed, key=lambda row: (-row.failing, row.score, -row.imprecise))[:_MAX_WORST_ROWS]
        summary = f"{len(flawed):,} of {len(scores):,} ops have cases that did not pass"
        cut = f"; these are the worst {len(worst)}" if len(worst) < len(flawed) else ""
        out.line(f"{summary}{cut}. -v and score.md list all ops.", "dim")
        scores = worst
    styles = [_row_style(row.failing > 0, row.imprecise > 0) for row in scores]
    rows = {row.name: row.by_column() for row in scores + totals}

    def table(columns: list[str], name_width: int | None = None) -> tuple[list[str], list[list[str]]]:
        header = [kind, *columns]
        if "Converted" not in columns:
            header[1] = "Cases"
        return header, [
            [name[:name_width], *(cells[column] for column in columns)] for name, cells in rows.items()
        ]

    columns = list(COLUMNS)
    for column in (*_COUNTS, *_METRICS):
        if not out.fits(*table(columns, None if column in _COUNTS else _MIN_NAME)):
            columns.remove(column)
    out.table(*table(columns), styles=[*styles, *("bold" for _ in totals)])


def _write_case_table(out: Terminal, results: list[Result]) -> None:
    """Write a table with a row for each case."""
    heading = "Variations"
    if len(results) > _MAX_LISTED:
        heading += f": the worst {_MAX_LISTED} of {len(results):,}; score.md has all"
        results = sorted(
            results, key=lambda result: (result.outcome not in FAILING, result.outcome == "pass")
        )
        results = results[:_MAX_LISTED]
    results = sorted(map(formatting.with_listed_metrics, results), key=lambda result: (result.op, result.id))
    columns: dict[str, list[str]] = {
        "Variation": [result.id for result in results],
        "Outcome": [result.outcome for result in results],
        "PCC": [formatting.case_pcc_text(result) for result in results],
        "Baseline PCC": [pcc_text(formatting.baseline_pcc(result)) for result in results],
        "Gain": [formatting.gain_text(result.gain) for result in results],
        "Relative L2": [formatting.error_text(result.rel_l2) for result in results],
        "Shapes": [formatting.shapes_text(result) for result in results],
    }
    columns = {name: cells for name, cells in columns.items() if set(cells) != {UNDEFINED}}
    if not out.fits(list(columns), list(zip(*columns.values(), strict=True))):
        del columns["Shapes"]
    out.heading(heading)
    left = [index for index, name in enumerate(columns) if name in ("Variation", "Outcome", "Shapes")]
    styles = [_row_style(result.outcome in FAILING, result.outcome == "imprecise") for result in results]
    out.table(list(columns), list(zip(*columns.values(), strict=True)), left=left, styles=styles)
