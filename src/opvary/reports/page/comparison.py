"""What a run's page says about earlier runs: the changes and the trend.

It is stored in the run, so that the page keeps it when it is written again, even if the earlier runs are gone.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain, takewhile
from pathlib import Path

import msgspec

from opvary.data.result import Result
from opvary.data.series import runs_in_order
from opvary.data.store import COMPARISON_FILE, REPORT_FILES, Run, load_run
from opvary.errors import UserError
from opvary.files import Output, read_text
from opvary.reports import diff_text, formatting
from opvary.reports.diff import TITLES, Change, Diff, diff_runs, models_of
from opvary.reports.history import TREND_COLUMNS, History, cautions, history_of, trend_row
from opvary.reports.score import Score
from opvary.words import truncated_list

_MAX_NAMED_RUNS = 3


class ChangeRow(msgspec.Struct):
    op: str
    transition: str
    text: str
    ids: list[str]
    models: list[str]


class ChangeList(msgspec.Struct):
    """All changes of one kind, such as the regressions."""

    title: str
    tone: str
    ids: list[str]
    models: list[str]
    groups: list[ChangeRow]


class TrendRow(msgspec.Struct):
    cells: list[str]
    score: Score
    started: str


class TrendFinding(msgspec.Struct):
    label: str
    ids: list[str]
    remark: str = ""


class RunComparison(msgspec.Struct):
    """The contents of `comparison.json`."""

    since: str
    headline: str
    notices: list[str]
    differences: list[str]
    changes: list[ChangeList]
    trend_notices: list[str]
    trend_columns: list[str]
    trend: list[TrendRow]
    findings: list[TrendFinding]

    def save(self, folder: Path) -> None:
        Output(folder / COMPARISON_FILE, REPORT_FILES[COMPARISON_FILE]).write(msgspec.json.encode(self))


def load_comparison(folder: Path) -> RunComparison | None:
    path = folder / COMPARISON_FILE
    if not path.is_file():
        return None
    try:
        return msgspec.json.decode(read_text(path), type=RunComparison)
    except msgspec.DecodeError as error:
        raise UserError(f"{path}: {error}; run opvary report --against again, or remove the file") from None


def compare_with_earlier(run: Run, paths: Sequence[Path]) -> RunComparison:
    """Compare each case with the last of these runs that had it. `run` itself may be among them."""
    own = run.path and run.path.resolve()
    folders = list(takewhile(lambda folder: folder.resolve() != own, runs_in_order(paths)))
    if not folders:
        raise UserError(f"{run.path}: none of the runs given is earlier than this one")
    baseline, others = _baseline(run, folders)
    diff = diff_runs(baseline, run)
    history = history_of(chain(map(load_run, folders), [run]))
    notices = [line for line in diff_text.cautions(diff) if line.startswith("Old")]
    if others:
        notices.append(
            "Each case is compared with the last earlier run that had it, "
            f"which for some is {truncated_list(others, _MAX_NAMED_RUNS)}."
        )
    return RunComparison(
        since=diff_text.run_name(baseline),
        headline=diff_text.headline(diff),
        notices=notices,
        differences=diff.what_differs(),
        changes=[_change_list(diff, kind, changes) for kind, changes in diff.lists().items()],
        trend_notices=cautions(history),
        trend_columns=list(TREND_COLUMNS),
        trend=[
            TrendRow(trend_row(point), point.score, formatting.date_text(point.info))
            for point in reversed(history.points)
        ],
        findings=_findings(history),
    )


def _baseline(run: Run, folders: Sequence[Path]) -> tuple[Run, list[str]]:
    """Return a run made of each case's latest earlier result, and the names of the other runs that it uses.

    Its description is that of the run that supplied the most results. A case that `run` lacks is included
    only if it is in the latest run or in one that supplied a result, so that cases removed long ago are not
    reported as missing forever.
    """
    wanted = {result.id for result in run.results}
    results: dict[str, Result] = {}
    sources: list[tuple[int, Run]] = []
    for earlier in map(load_run, reversed(folders)):
        supplied = wanted & {result.id for result in earlier.results if result.outcome != "not_run"}
        if supplied or not sources:
            sources.append((len(supplied), replace(earlier, results=[])))
            for result in earlier.results:
                if result.id in supplied or result.id not in results:
                    results[result.id] = result
        wanted -= supplied
        if not wanted:
            break
    main = max(sources, key=lambda source: source[0])[1]
    others = [diff_text.run_name(source) for supplied, source in sources if supplied and source is not main]
    return replace(main, results=list(results.values())), others


def _ids(changes: Sequence[Change]) -> list[str]:
    return [change.case.id for change in changes]


def _change_list(diff: Diff, kind: str, changes: list[Change]) -> ChangeList:
    groups = [
        ChangeRow(
            group.op,
            group.transition,
            group.cause or diff_text.changed_metrics_text(group.changes[0], kind),
            _ids(group.changes),
            group.models,
        )
        for group in diff.groups(kind)
    ]
    return ChangeList(
        TITLES[kind], diff_text.STYLES.get(kind, "skip"), _ids(changes), models_of(changes), groups
    )


def _findings(history: History) -> list[TrendFinding]:
    names = [point.name for point in history.points]
    findings = [
        TrendFinding(f"first bad in {names[bad]}", _ids(changes), f", last good in {names[good]}")
        for (good, bad), changes in history.first_bad().items()
    ]
    findings += [
        TrendFinding("flipping between runs or on a retry", [track.last.id for track in history.flips()]),
        TrendFinding("less accurate than at first", _ids(history.drift())),
    ]
    return [finding for finding in findings if finding.ids]
