"""Working with several runs: ordering them, comparing their setups, and merging them into one."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from opvary.data.environment import VARIABLE
from opvary.data.result import FAILING, Result
from opvary.data.store import INFO_FILE, RESULTS_FILE, Run, RunInfo
from opvary.errors import UserError
from opvary.files import parse_json, read_text
from opvary.groups import group_by
from opvary.words import count, setting_text, truncated_list

_HASH_DIGITS = 12
_MAX_FILES = 20

_MAX_NAMED = 10
_PATH_OPTIONS = ("options.kernels", "options.load")


def runs_in_order(paths: Sequence[Path]) -> list[Path]:
    """Return the folders of the runs at or directly under these paths, oldest first.

    If any run has no start time, the given order is kept.
    """
    folders: list[Path] = []
    for path in paths:
        path = path.parent if path.name in (INFO_FILE, RESULTS_FILE) else path
        inside = [] if (path / INFO_FILE).exists() else sorted(path.glob(f"*/{INFO_FILE}"))
        folders += [info_file.parent for info_file in inside] or [path]
    real = {folder.resolve() for folder in folders if not folder.is_symlink()}
    folders = [folder for folder in folders if not (folder.is_symlink() and folder.resolve() in real)]
    starts = [_start_time(folder / INFO_FILE) for folder in folders]
    if not all(starts):
        return folders
    return sorted(folders, key=dict(zip(folders, starts, strict=True)).__getitem__)


def _start_time(path: Path) -> str:
    """Return the start time in a `run.json`, or "" if it has none. The results are not loaded."""
    info = parse_json(read_text(path), path) if path.is_file() else None
    return str(info.get("started") or "") if isinstance(info, dict) else ""


def differences(old: RunInfo, new: RunInfo) -> dict[str, tuple[Any, Any]]:
    """Return the old and new value of each version, option or setting that differs, as `versions.ttnn`."""
    before, after = _flat_setup(old), _flat_setup(new)
    return {
        name: (before.get(name), after.get(name))
        for name in {**before, **after}
        # An older run lacks a newer switch, and so had it off.
        if before.get(name) != after.get(name)
        and not (_is_off(before.get(name)) and _is_off(after.get(name)))
    }


def _is_off(value: Any) -> bool:
    return value is None or value is False


def kernel_changes(old: RunInfo, new: RunInfo) -> dict[str, str]:
    """Return `changed`, `added` or `removed` for each kernel file that differs, if both runs record theirs."""
    before, after = old.kernel_files, new.kernel_files
    if not before or not after:
        return {}
    changes = {}
    for name in sorted({*before, *after}):
        if name not in before:
            changes[name] = "added"
        elif name not in after:
            changes[name] = "removed"
        elif before[name] != after[name]:
            changes[name] = "changed"
    return changes


def difference_lines(old: RunInfo, new: RunInfo) -> list[str]:
    """Return a line for each difference between the kernel files and setups of two runs."""
    files = kernel_changes(old, new)
    lines = [
        f"kernel files {how}: {truncated_list((_kernel_path(name, old, new) for name in names), _MAX_FILES)}"
        for how, names in group_by(files, files.get).items()
    ]
    return lines + [_difference_text(*item) for item in differences(old, new).items()]


def _kernel_path(name: str, old: RunInfo, new: RunInfo) -> str:
    """Return the path of an entry of `kernel_files`, or both paths if the runs have it in different places.

    What all the kernel folders of both runs have in common is left out.
    """
    folders = [folder for info in (old, new) for folder in info.options.get("kernels") or ()]
    root = os.path.commonpath(folders) if folders and all(map(os.path.isabs, folders)) else os.sep

    def path_in(info: RunInfo) -> str:
        if loaded := re.fullmatch(r"load (\d+)", name):
            return dict(enumerate(info.options.get("load") or (), 1)).get(int(loaded[1]), name)
        later = re.fullmatch(r"folder (\d+)/(.*)", name)
        place, file = (int(later[1]), later[2]) if later else (1, name)
        folder = dict(enumerate(info.options.get("kernels") or (), 1)).get(place)
        if folder is None or name.startswith("bundled/"):
            return name
        return str(Path(folder, file) if root == os.sep else Path(folder, file).relative_to(root))

    return " → ".join(dict.fromkeys(path_in(info) for info in (old, new) if name in info.kernel_files))


def _difference_text(name: str, values: tuple[Any, Any]) -> str:
    old, new = ("unset" if value is None else setting_text(value) for value in values)
    if name.endswith("_hash"):  # the JSON has them whole
        old, new = old[:_HASH_DIGITS], new[:_HASH_DIGITS]
    return f"{name}: {old} → {new}"


def _flat_setup(info: RunInfo) -> dict[str, Any]:
    """Return a run's target, versions, options and environment as one flat dict."""
    setup: dict[str, Any] = {"target": info.target, "chip": info.chip}
    for part in ("versions", "options", "stack", "environment"):
        setup.update({f"{part}.{name}": value for name, value in getattr(info, part).items()})
    return setup


@dataclass(frozen=True)
class MergedRun:
    run: Run
    gaps: list[str]  # why the merged run is unfinished
    notes: list[str]


def merge_runs(runs: Sequence[Run]) -> MergedRun:
    """Combine runs, such as the shards of one, and raise `UserError` if their setups differ."""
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
                result = _choose_result(earlier, result)
            results[result.id] = result
    if repeats and all(run.info.shard for run in runs):
        raise UserError(
            f"these shards overlap in {count(repeats, 'case')}, so they are not shards of the same selection"
        )
    if repeats:
        notes.append(
            f"{count(repeats, 'case')} appeared in more than one run, {conflicts:,} with different outcomes; "
            "a failure is kept over any other result, and otherwise the latest result is kept."
        )
    planned = [run.info.planned for run in runs if run.info.planned is not None]
    is_complete = len(planned) == len(runs) and not _missing_shards(runs)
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
        planned=sum(planned) - repeats if is_complete else None,
        shard=None,
        finished=not gaps,
    )
    return MergedRun(Run(info, [results[name] for name in sorted(results)]), gaps, notes)


def _choose_result(earlier: Result, later: Result) -> Result:
    """Choose between two results for one case: a failure if only one failed, and otherwise the later."""
    keep_earlier = later.outcome == "not_run" or (earlier.outcome in FAILING and later.outcome not in FAILING)
    kept = earlier if keep_earlier else later
    models = list(dict.fromkeys(earlier.models + later.models))
    return kept.changed(models=models, calls={**earlier.calls, **later.calls})


def _tolerated_differences(first: Run, other: Run) -> list[str]:
    """Return a note for each harmless difference between two runs, and raise `UserError` for any other.

    Hosts may differ in their paths and in their environment, such as the boards that they see.
    """
    tolerated: list[str] = []
    refused: list[str] = []
    ours, theirs = _files_read(first), _files_read(other)
    files = [
        *(_kernel_path(name, first.info, other.info) for name in kernel_changes(first.info, other.info)),
        *(path for path in ours if theirs.get(path, ours[path]) != ours[path]),
    ]
    has_same_kernels = bool(first.info.kernel_files and other.info.kernel_files) and not files
    for name, values in differences(first.info, other.info).items():
        if (name.startswith("stack.") and name.endswith("path")) or (
            name in _PATH_OPTIONS and has_same_kernels
        ):
            continue
        (tolerated if name.startswith("environment.") else refused).append(_difference_text(name, values))
    if files:
        (refused or tolerated).append(f"the kernel files {truncated_list(files, _MAX_NAMED)}")
    if refused:
        raise UserError(
            f"{first.path} and {other.path} cannot be merged, as they differ: {'; '.join(refused)}"
        )
    return [f"The runs differ in {text}; the first is recorded." for text in tolerated]


def _files_read(run: Run) -> dict[str, str]:
    """Return the hash of each file that the run's kernels read.

    Environment variables are left out, since each host hashes them with its own key.
    """
    reads = (read for result in run.results for read in result.reads.items())
    return {name: state for name, state in reads if not name.startswith(VARIABLE)}


def _missing_shards(runs: Sequence[Run]) -> list[str]:
    """Return a sentence that names the missing shards, if any. Raise `UserError` for inconsistent shards."""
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
    return (
        [f"Missing {count(len(missing), 'shard')}: {truncated_list(missing, _MAX_NAMED)}."] if missing else []
    )
