"""Joining the shards of a run, or any runs made in the same way, into one."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import msgspec

from opvary.errors import UserError
from opvary.result.environment import VARIABLE
from opvary.result.record import FAILING, Result
from opvary.result.series import difference_text, differences, kernel_changes
from opvary.result.store import Run
from opvary.words import count, some

_MAX_NAMED = 10
_PLACES = ("options.kernels", "options.load")


@dataclass(frozen=True)
class Merged:
    run: Run
    gaps: list[str]  # why the merged run is unfinished
    notes: list[str]


def merge_runs(runs: Sequence[Run]) -> Merged:
    first = runs[0]
    notes = list(dict.fromkeys(note for run in runs[1:] for note in _tolerated_differences(first, run)))
    gaps = _missing_shards(runs) + [f"{run.path} is unfinished." for run in runs if not run.info.finished]
    results: dict[str, Result] = {}
    repeats = conflicts = 0
    for run in sorted(runs, key=lambda run: run.info.started):
        for result in run.results:
            if earlier := results.get(result.id):
                repeats += 1
                conflicts += earlier.outcome != result.outcome
                result = _either(earlier, result)
            results[result.id] = result
    if repeats and all(run.info.shard for run in runs):
        raise UserError(
            f"these shards overlap in {count(repeats, 'case')}, so they were not cut from one selection"
        )
    if repeats:
        notes.append(
            f"{count(repeats, 'case')} stood in more than one run, {conflicts:,} with different outcomes; "
            "a failure is kept over any other result, and otherwise the latest."
        )
    planned = [run.info.planned for run in runs if run.info.planned is not None]
    whole = len(planned) == len(runs) and not _missing_shards(runs)
    info = msgspec.structs.replace(
        first.info,
        command="merge",
        invocation={
            name: value
            for name, value in first.info.invocation.items()
            if name not in ("keyword", "sample")
            or all(run.info.invocation.get(name) == value for run in runs)
        },
        available=first.info.available if len({run.info.available for run in runs}) == 1 else None,
        host=", ".join(dict.fromkeys(run.info.host for run in runs if run.info.host)) or None,
        started=min((run.info.started for run in runs if run.info.started), default=""),
        seconds=sum(run.info.seconds for run in runs),
        planned=sum(planned) - repeats if whole else None,
        shard=None,
        finished=not gaps,
    )
    return Merged(Run(info, [results[name] for name in sorted(results)]), gaps, notes)


def _either(earlier: Result, later: Result) -> Result:
    keep_earlier = later.outcome == "not_run" or (earlier.outcome in FAILING and later.outcome not in FAILING)
    kept = earlier if keep_earlier else later
    models = list(dict.fromkeys(earlier.models + later.models))
    return kept.changed(models=models, calls={**earlier.calls, **later.calls})


def _tolerated_differences(first: Run, other: Run) -> list[str]:
    """Hosts differ in their folders and in the boards that they see. Any other difference is refused."""
    tolerated: list[str] = []
    refused: list[str] = []
    ours, theirs = _files_read(first), _files_read(other)
    files = [
        *kernel_changes(first.info, other.info),
        *(it for it in ours if theirs.get(it, ours[it]) != ours[it]),
    ]
    has_same_kernels = bool(first.info.kernel_files and other.info.kernel_files) and not files
    for name, values in differences(first.info, other.info).items():
        if (name.startswith("stack.") and name.endswith("path")) or (name in _PLACES and has_same_kernels):
            continue
        (tolerated if name.startswith("environment.") else refused).append(difference_text(name, values))
    if files:
        (refused or tolerated).append(f"the kernel files {some(files, _MAX_NAMED)}")
    if refused:
        raise UserError(
            f"{first.path} and {other.path} cannot be merged, as they differ: {'; '.join(refused)}"
        )
    return [f"The runs differ in {text}; the first is recorded." for text in tolerated]


def _files_read(run: Run) -> dict[str, str]:
    """Environment variables are left out, since each host hashes them with a key of its own."""
    reads = (read for result in run.results for read in result.reads.items())
    return {name: state for name, state in reads if not name.startswith(VARIABLE)}


def _missing_shards(runs: Sequence[Run]) -> list[str]:
    seen: dict[int, Run] = {}
    total = 0
    for run in runs:
        if not run.info.shard:
            continue
        shard = re.fullmatch(r"([0-9]{1,6})/([0-9]{1,6})", run.info.shard)
        if shard is None or not 1 <= int(shard[1]) <= int(shard[2]):
            raise UserError(f"{run.path}: its shard, {run.info.shard!r:.40}, is not I/N with I from 1 to N")
        index = int(shard[1])
        if seen and int(shard[2]) != total:
            raise UserError(f"{run.path} is shard {run.info.shard}, but another is one of {total} shards")
        if index in seen:
            raise UserError(f"shard {run.info.shard} is given twice: {seen[index].path} and {run.path}")
        seen[index], total = run, int(shard[2])
    missing = [f"{index}/{total}" for index in range(1, total + 1) if index not in seen]
    return [f"Missing {count(len(missing), 'shard')}: {some(missing, _MAX_NAMED)}."] if missing else []
