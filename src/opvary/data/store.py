"""A run on disk: `run.json`, and `results.jsonl` with a line appended as each case ends."""

from __future__ import annotations

import fcntl
import hashlib
import json
import logging
import os
import re
import shlex
import time
import uuid
from collections.abc import Iterable
from contextlib import closing, suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

import msgspec

from opvary.data import migrate
from opvary.data.environment import without_secrets
from opvary.data.migrate import RUN_FORMAT
from opvary.data.result import Result
from opvary.data.tensor import map_stored_values
from opvary.data.variation import Variation, flat_row, with_axes
from opvary.errors import UserError
from opvary.files import FileKind, Output, parse_json, read_text, write_atomically
from opvary.words import count

RESULTS_FILE = "results.jsonl"
INFO_FILE = "run.json"
SAVED_FOLDER = "saved"  # the tensors of its failing cases, where those come from files
EVIDENCE_FOLDER = "evidence"  # the worker's log and files for each crash or hang
COMPARISON_FILE = "comparison.json"  # the changes and the trend that its page shows
SWEEP_VIEW_FILE = "sweep-view.json"  # the axes and the metric that its heat maps open with
SCORE = FileKind.starting("the score of a run", "# Score on")
PAGE = FileKind.starting("a page of a run", r"(?s)<!doctype html>.{0,4096}?opvary</title>")
# These describe a run's results, so they are removed when the results are replaced.
REPORT_FILES = {
    "score.md": SCORE,
    "index.html": PAGE,
    "impact.html": FileKind.starting(
        "a page of `opvary impact`", r"(?s)<!doctype html>.{0,4096}?opvary impact</title>"
    ),
    "check.html": FileKind.starting(
        "a page of `opvary check`", r"(?s)<!doctype html>.{0,4096}?opvary check</title>"
    ),
    "impact.json": FileKind.json_object("an answer of `opvary impact`", "model", "layers"),
    "triage.json": FileKind.starting("the triage of a run", r'\{\s*"(groups|format)"'),
    COMPARISON_FILE: FileKind.json_object("a comparison of runs", "headline", "trend"),
    SWEEP_VIEW_FILE: FileKind.json_object("a view of a sweep", "rows", "columns", "show"),
}
_MANIFEST_FILE = ".opvary-files.json"  # a hash of each further file that opvary wrote there
RESUMABLE = ("run", "sweep")  # the commands that have --resume
# These options decide no value, but may decide whether a case fails, or what becomes of its board.
_EXTRA_RERUN_OPTIONS = ("device_param", "case_timeout", "strict", "no_reset")
_MAX_RESULTS_BYTES = 4 * 2**30


class _Header(msgspec.Struct):
    format: int = 1


class RunInfo(msgspec.Struct, kw_only=True):
    """The contents of `run.json`."""

    format: int = RUN_FORMAT
    command: str = "run"  # the one that wrote the folder, and the only one that can resume it
    target: str
    chip: str | None = None
    versions: dict[str, str | None] = {}  # opvary, torch, ttnn, sfpi, ttsim, firmware, driver
    stack: dict[str, str | None] = {}  # ttnn's path, commit and library hash; the simulator's hash
    kernel_files: dict[str, str] = {}  # a hash of each
    options: dict[str, Any] = {}  # those that decide results; runs that differ here do not merge
    invocation: dict[str, Any] = {}  # every option that was given, so that --resume needs no others
    environment: dict[str, str] = {}  # the TT_* variables, with the values of known settings
    fingerprint: str | None = None  # a hash of what decides results, except variations and kernels
    host: str | None = None
    started: str = ""  # ISO 8601, UTC
    seconds: float = 0.0
    planned: int | None = None  # how many cases were selected
    available: int | None = None  # how many there were to select from
    shard: str | None = None  # I/N
    finished: bool = False

    def __post_init__(self) -> None:
        # This also runs for loaded runs, so that no report repeats a secret that an old run stored.
        self.environment = without_secrets(self.environment)
        self.invocation = {name: value for name, value in self.invocation.items() if name != "on_hang"}

    def rerun_options(self) -> str:
        """Return the options of `opvary run` under which a case runs as it did in this run."""
        options = {"target": self.target, **self.options}
        options |= {name: self.invocation.get(name) for name in _EXTRA_RERUN_OPTIONS}
        options.pop("device_params", None)  # `device_param` has those that were given
        if self.target != "card":  # it was given with `--target auto`
            options.pop("no_reset")
        words = []
        for name, value in options.items():
            flag = f"--{name.replace('_', '-')}"
            for item in value if isinstance(value, list | tuple) else [value]:
                if item is True:
                    words.append(flag)
                elif item is not None and item is not False and (name, item) != ("repeat", 1):
                    words += [f"{flag}={item}"] if str(item).startswith("-") else [flag, str(item)]
        return shlex.join(words)


@dataclass(frozen=True)
class Run:
    """A run's description and results, and the folder that it was loaded from."""

    info: RunInfo
    results: list[Result]
    path: Path | None = None
    lost: int = 0  # results that it had when it finished, and that its file no longer holds

    def rows(self) -> list[dict[str, Any]]:
        """Return one flat dict for each result. All have the same keys, and hold only scalars and None."""
        variations = [result.variation() for result in self.results]
        rows = [_result_row(*pair, self.info) for pair in zip(self.results, variations, strict=True)]
        return with_axes(rows, variations)

    def coverage_notes(self) -> list[str]:
        """Return a sentence for each way in which less ran than a reader would assume."""
        info, notes = self.info, []
        if info.shard:
            notes.append(f"This is shard {info.shard} of a run.")
        flags = {"keyword": "-k", "sample": "--sample"}
        given = [
            f"{flag} {info.invocation[name]!r}" for name, flag in flags.items() if info.invocation.get(name)
        ]
        flags_text = f" ({', '.join(given)})" if given else ""
        part = "a sample" if info.invocation.get("sample") else "a selection"
        if info.available is None or info.planned is None:
            if given:
                notes.append(f"Only {part} of the variations ran{flags_text}.")
        elif info.planned < info.available and (given or not info.shard):
            notes.append(
                f"Only {part} ran: {info.planned:,} of {count(info.available, 'variation')}{flags_text}."
            )
        if reused := sum(result.reused for result in self.results):
            notes.append(f"{reused:,} of {count(len(self.results), 'result')} reused from an earlier run.")
        return notes


def earlier_cases(result: Result) -> list[str]:
    """Return the cases that a rerun must include, because this one failed only after them."""
    for reason in result.reasons:
        if reason.kind == "retry_order":
            return list(map(str, reason.figures.get("earlier") or [reason.figures.get("last")]))
    return []


def cases_before(result: Result, results: Iterable[Result]) -> list[Variation]:
    """Return the variations of `earlier_cases`, in the order in which they ran, as far as `results` has them."""
    names = earlier_cases(result)
    by_id = {other.id: other for other in results if other.id in names}
    return [by_id[name].variation() for name in names if name in by_id]


def _result_row(result: Result, variation: Variation, info: RunInfo) -> dict[str, Any]:
    copied_fields = "id op target outcome signature pcc gain rel_l2 seconds message mend predicted_gain reduction retry known reused"
    return {
        **{name: getattr(result, name) for name in (*copied_fields.split(), "input_digest", "output_digest")},
        **flat_row(variation, info.options),
        "probe": result.probe.get("name"),
        "reason": result.reason and result.reason.kind,
        "worst": result.worst.get("error"),
        **{f"budget_{name}": result.budget.get(name) for name in ("gain", "rel_l2", "worst")},
        **{f"{name}_seconds": result.timing.get(name) for name in ("compile", "device")},
        "device_clock": result.device_clock or ("host" if "device" in result.timing else None),
        "peak_l1": result.peak_l1,
        "chip": info.chip,
    }


def load_run(path: Path | str) -> Run:
    """Load a stored run, skipping any line that a kill, a full disk or a power cut left unfinished."""
    path = Path(path)
    folder = path.parent if path.name in (RESULTS_FILE, INFO_FILE) else path
    if not (folder / INFO_FILE).is_file():
        raise UserError(f"{path}: not a run: there is no {INFO_FILE} in it")
    info, stored_format = _load_info(folder)
    results = _load_results(folder / RESULTS_FILE, stored_format)
    if (folder / SAVED_FOLDER).is_dir():
        results = [_with_saved_tensors(result, folder / SAVED_FOLDER) for result in results]
    lost = max((info.planned or 0) - len(results), 0) if info.finished else 0
    run = Run(info, results, folder, lost)
    if lost:
        info.finished = False
        logging.getLogger("opvary").warning("opvary: warning: %s: %s", folder, truncation_warning(run))
    return run


def _with_saved_tensors(result: Result, saved: Path) -> Result:
    """Point a result's stored tensors at the copies in `saved`, since the run may have been moved."""

    def relocate(stored: dict[str, Any]) -> dict[str, Any]:
        own = saved / Path(stored["file"]).name
        return stored | {"file": str(own.resolve())} if os.path.isfile(own) else stored

    return result.changed(args=map_stored_values(result.args, relocate))


def truncation_warning(run: Run) -> str:
    """Return the warning for a finished run whose results file has since been truncated."""
    advice = "; --resume runs the rest again" if run.info.command in RESUMABLE else ""
    return (
        f"Results are missing: the run finished with {run.info.planned:,}, but {RESULTS_FILE} has been cut "
        f"to {len(run.results):,}. It counts as unfinished{advice}."
    )


def check_run_folder(folder: Path, *more: str) -> None:
    """Raise `UserError` if writing a run here would overwrite a file of the user's.

    Replacing another run is allowed. `more` names further files that the run will write.
    """
    if _holds_run(folder):
        for name, kind in REPORT_FILES.items():
            Output(folder / name, kind)
        return
    for path in (folder / name for name in (INFO_FILE, RESULTS_FILE, *REPORT_FILES, *more)):
        if os.path.isfile(path) and path.stat().st_size:
            raise UserError(
                f"{folder}: this folder holds no run, and its {path.name} would be lost; choose another folder"
            )


def _holds_run(folder: Path) -> bool:
    try:
        _load_info(folder)
    except UserError:
        return False
    return True


def record_files(folder: Path, *paths: Path) -> None:
    """Record that these files, just written, belong to the run in `folder`. Any outside it is ignored.

    A run that replaces this one removes them, unless they have been edited since.
    """
    root = folder.resolve()
    inside = [path.resolve() for path in paths if path.is_file() and path.resolve().is_relative_to(root)]
    if inside:
        hashes = _load_manifest(folder) | {str(path.relative_to(root)): _hash_of(path) for path in inside}
        write_atomically(folder / _MANIFEST_FILE, json.dumps(hashes, indent=1) + "\n")


def unedited_files(folder: Path) -> set[Path]:
    """Return the resolved paths of the files given to `record_files` that have not been edited since."""
    root = folder.resolve()
    recorded = {(root / name).resolve(): digest for name, digest in _load_manifest(folder).items()}
    files = {
        path
        for path, digest in recorded.items()
        if path.is_relative_to(root) and path.is_file() and _hash_of(path) == digest
    }
    with suppress(UserError):
        if _load_info(root)[1] < RUN_FORMAT:
            files.update(migrate.unedited_files(root))
    return files


def path_to_replace(folder: Path, name: str) -> Path:
    """Return this file of the run's folder, or a numbered one if that would replace a file of the user's."""
    path = first = folder / name
    unedited, number = unedited_files(folder) if first.exists() else set(), 1
    while path.exists() and path.resolve() not in unedited:
        number += 1
        path = first.with_stem(f"{first.stem}-{number}")
    return path


def _load_manifest(folder: Path) -> dict[str, str]:
    try:
        return msgspec.json.decode((folder / _MANIFEST_FILE).read_bytes(), type=dict[str, str])
    except (OSError, msgspec.DecodeError):
        return {}  # then every further file counts as the user's


def _hash_of(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def _files_of_run(folder: Path) -> set[Path]:
    """Return the files that opvary wrote for the run in `folder`, except its results and reports."""
    root = folder.resolve()
    files = unedited_files(root)
    for marker in root.glob(f"{EVIDENCE_FOLDER}/*/earlier-cases.txt"):
        files.update(path for path in marker.parent.rglob("*") if path.is_file())
    files = _with_saved_calls(root, files)
    for inner in (root / "dry", root / "sample"):  # `check` validates and samples in runs of their own
        with suppress(UserError):
            if _load_info(inner)[0].command == "check":
                files |= _files_of_run(inner)
                files.update(inner / name for name in (INFO_FILE, RESULTS_FILE, *REPORT_FILES))
    return files


def _with_saved_calls(root: Path, files: set[Path]) -> set[Path]:
    """Add the saved calls and tensors that the results name, and leave out those that the user has edited."""
    saved = set(root.glob(f"{SAVED_FOLDER}/*"))
    if not saved:
        return files
    try:
        results = read_text(root / RESULTS_FILE, _MAX_RESULTS_BYTES, holes=True)
        recorded = {root / name for name in _load_manifest(root)}
        calls = {
            path for path in saved - recorded if path.suffix == ".json" and f'"id":"{path.stem}"' in results
        }
        files = (
            files | calls | {path for path in saved if path.suffix == ".safetensors" and path.name in results}
        )
        users_calls = "".join(read_text(path) for path in saved - files if path.suffix == ".json")
    except UserError:
        return files - saved
    return files - {path for path in saved if path.suffix == ".safetensors" and path.name in users_calls}


def _version_of(path: Path) -> tuple[int, int] | None:
    """Return a value that changes when the file is written again."""
    try:
        status = path.lstat()
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns


def _load_info(folder: Path) -> tuple[RunInfo, int]:
    """Return the run's description, upgraded to the current format, and the format in which it is stored."""
    path = folder / INFO_FILE
    raw = parse_json(read_text(path), path)
    try:
        stored_format = msgspec.convert(raw, _Header).format
        if stored_format > RUN_FORMAT:
            raise UserError(f"{path}: format {stored_format} is newer than this opvary reads; upgrade opvary")
        if stored_format < RUN_FORMAT:
            raw = migrate.upgrade_info(raw, folder.resolve())
        return msgspec.convert(raw, RunInfo), stored_format
    except msgspec.ValidationError as error:
        raise UserError(f"{path}: {error}") from None


def _load_results(path: Path, stored_format: int) -> list[Result]:
    if not path.exists():
        return []
    lines = read_text(path, _MAX_RESULTS_BYTES, holes=True).split("\n")
    results: dict[str, Result] = {}
    for number, line in enumerate(lines, 1):
        has_hole = "\0" in line  # blocks that never reached the disk
        for piece in filter(str.strip, re.split("\0+", line) if has_hole else [line]):
            try:
                result = migrate.decode_result(piece, stored_format)
            except (msgspec.DecodeError, RecursionError) as error:
                if has_hole or (number == len(lines) and not isinstance(error, msgspec.ValidationError)):
                    continue
                raise UserError(f"{path}: line {number}: {error}") from None
            results[result.id] = result  # a resumed run may have a newer line for the same case
    return list(results.values())


def encode_result(result: Result) -> bytes:
    """Encode a result as one line of ASCII, so that truncation can never split a character."""
    line = msgspec.json.encode(result)
    if not line.isascii():
        line = json.dumps(json.loads(line), separators=(",", ":")).encode()
    return line + b"\n"


class RunWriter:
    """Writes a run, one result at a time. However the process ends, the lines already written can be loaded.

    A run that is already in the folder is left alone until a result shows that the new one has started. Then
    its files are removed, except those at or under the paths in `keep`, which the new run reads or has
    already written. Leaving the `with` block finishes `run.json`.
    """

    def __init__(
        self, folder: Path, info: RunInfo, *, resume: bool = False, keep: Iterable[Path] = ()
    ) -> None:
        self.folder = folder
        self.info = info
        self._path = folder / RESULTS_FILE
        self._started = time.monotonic() - info.seconds
        self._former_latest: Path | None = None
        self._is_resumed, self._has_repeats = resume, False
        check_run_folder(folder)
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self._file = self._open_locked(self._path)
        except OSError as error:
            raise UserError(f"{folder}: the run cannot be written here: {error.strerror}") from None
        resumed = _load_results(self._path, _load_info(folder)[1]) if resume else []
        self._results = {result.id: result for result in resumed}
        self.holds_old_run = (folder / INFO_FILE).is_file() and (folder / INFO_FILE).stat().st_size > 0
        replaced = _files_of_run(folder) if self.holds_old_run and not resume else set()
        kept = {path.resolve() for path in keep}
        self._replaced_files = {
            path: _version_of(path) for path in replaced if kept.isdisjoint((path, *path.parents))
        }
        self.save_info()

    @classmethod
    def store(cls, folder: Path, run: Run) -> Run:
        """Write a run whose results are all known, keeping its `info` unchanged."""
        with closing(cls(folder, msgspec.structs.replace(run.info, finished=False))) as writer:
            writer._replace_old_run()
            for result in run.results:
                writer.append(result)
            writer.info = run.info
            writer.save_info()
        return writer.run

    def __enter__(self) -> RunWriter:
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        self.finish(cut_short=error is not None)

    @property
    def run(self) -> Run:
        return Run(self.info, list(self._results.values()), self.folder)

    def finish(self, *, cut_short: bool = False) -> None:
        """Write the final `run.json` and close the run.

        The run counts as finished if every planned case has a result and the device was never lost.
        """
        results = self._results.values()
        is_complete = len(results) >= (self.info.planned or 0) and not any(
            result.has("device_lost") for result in results
        )
        self.info.finished = is_complete and not cut_short
        self.info.seconds = round(time.monotonic() - self._started, 3)
        if self.info.finished:
            self.info.planned = len(results)  # so that a later truncation can be detected
        with closing(self):
            if self.holds_old_run and self.info.finished:
                self._replace_old_run()
            elif self._has_repeats:
                self._rewrite()
            self.save_info()
        if self._former_latest and cut_short and not results:
            point_latest_at(self._former_latest)

    def become_latest(self) -> None:
        """Point the `latest` link at this run, and remember where it pointed before."""
        link = self.folder.with_name("latest")
        self._former_latest = link.with_name(link.resolve().name) if link.is_symlink() else None
        point_latest_at(self.folder)

    def forget(self, ids: Iterable[str]) -> None:
        """Drop results of the resumed run that are no longer part of it."""
        for name in ids:
            self._results.pop(name, None)

    def _open_locked(self, path: Path) -> int:
        """Open a file for appending with an exclusive lock, and return its descriptor."""
        file = os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o666)
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(file)
            raise UserError(f"{self.folder}: another run is writing here; choose another folder") from None
        return file

    def _replace_old_run(self) -> None:
        """Replace the old run in the folder with this one.

        The results are replaced before `run.json`, so that a kill never leaves the old results under the new
        description.
        """
        if self._is_resumed:
            self._rewrite()
        else:
            os.ftruncate(self._file, 0)
            self._write(self._file, b"".join(map(encode_result, self._results.values())))
        self.holds_old_run = False
        self.save_info()
        for name in REPORT_FILES:
            (self.folder / name).unlink(missing_ok=True)
        self._remove_replaced_files()

    def _remove_replaced_files(self) -> None:
        root = self.folder.resolve()
        for path, version in self._replaced_files.items():
            if _version_of(path) == version:  # otherwise the new run has already written it again
                with suppress(OSError):  # removing folders stops at the first that is not empty
                    path.unlink()
                    for parent in path.relative_to(root).parents[:-1]:
                        (root / parent).rmdir()
        if not unedited_files(root):
            (root / _MANIFEST_FILE).unlink(missing_ok=True)

    def _rewrite(self) -> None:
        """Atomically replace the results file with one that has a single line for each result."""
        data, temporary = (
            b"".join(map(encode_result, self._results.values())),
            self.folder / f".{RESULTS_FILE}",
        )
        if data == self._path.read_bytes():
            return
        try:
            temporary.unlink(missing_ok=True)
            file = self._open_locked(temporary)
            self._write(file, data)
            os.fsync(file)
            temporary.replace(self._path)
        except OSError as error:
            raise UserError(f"{self._path}: cannot be written: {error.strerror}") from None
        finally:
            temporary.unlink(missing_ok=True)
        os.close(self._file)
        self._file = file

    def _write(self, file: int, data: bytes) -> None:
        try:
            while data:
                data = data[os.write(file, data) :]
        except OSError as error:
            advice = f"; continue with --resume {self.folder}" if self.info.command in RESUMABLE else ""
            raise UserError(
                f"{self._path}: cannot be written: {error.strerror}. The finished results are kept{advice}"
            ) from None

    def save_info(self) -> None:
        """Write `run.json`, unless the folder still holds the old run."""
        if not self.holds_old_run:
            text = msgspec.json.format(msgspec.json.encode(self.info)).decode()
            write_atomically(self.folder / INFO_FILE, text + "\n")

    def append(self, result: Result) -> None:
        """Add a result, replacing any earlier one for the same case."""
        # These two results need no kernel or device, so they do not show that the run has started.
        if self.holds_old_run and result.outcome != "incomplete" and not result.has("device_lost"):
            self._replace_old_run()
        earlier = self._results.get(result.id)
        if not self.holds_old_run and result != earlier:
            self._write(self._file, encode_result(result))
            self._has_repeats |= earlier is not None
        self._results[result.id] = result

    def close(self) -> None:
        os.close(self._file)


def new_run_folder(target: str, *, is_rerun: bool = False) -> Path:
    """Return a name under `reports/` that no other run has, even one started in the same second."""
    parent = Path("reports/reruns" if is_rerun else "reports")
    return parent / f"run-{datetime.now():%Y%m%d-%H%M%S}-{target}-{uuid.uuid4().hex[:4]}"


def point_latest_at(folder: Path) -> None:
    """Atomically point the `latest` link beside `folder` at it."""
    temporary = folder.with_name(f".latest-{folder.name}")
    with suppress(OSError):  # a file system without links
        temporary.symlink_to(folder.name)
        temporary.replace(folder.with_name("latest"))
    temporary.unlink(missing_ok=True)
