"""A run on disk: `run.json`, and `results.jsonl` with a line appended as each case ends."""

from __future__ import annotations

import fcntl
import json
import os
import time
import uuid
from contextlib import closing, suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

import msgspec

from opvary.errors import UserError
from opvary.files import parse_json, read_text, write_text
from opvary.result.record import Result
from opvary.variation import Variation
from opvary.variation.flat import flat, with_axes

RUN_FORMAT = 1
RESULTS_FILE = "results.jsonl"
INFO_FILE = "run.json"
SAVED_FOLDER = "saved"  # the tensors of its failing cases, where those come from files
_MAX_RESULTS_BYTES = 4 * 2**30


class RunInfo(msgspec.Struct, kw_only=True):
    format: int = RUN_FORMAT
    target: str
    chip: str | None = None
    versions: dict[str, str | None] = {}  # opvary, torch, ttnn, sfpi, ttsim, firmware, driver
    stack: dict[str, str | None] = {}  # ttnn's path, commit and library hash; the simulator's hash
    kernel_files: dict[str, str] = {}  # a hash of each
    options: dict[str, Any] = {}  # those that decide results; runs that differ here do not merge
    invocation: dict[str, Any] = {}  # every option that was given, so that --resume needs no others
    environment: dict[str, str] = {}  # the TT_* settings
    host: str | None = None
    started: str = ""  # ISO 8601, UTC
    seconds: float = 0.0
    planned: int | None = None  # how many cases were selected
    shard: str | None = None  # I/N
    finished: bool = False


@dataclass(frozen=True)
class Run:
    info: RunInfo
    results: list[Result]
    path: Path | None = None

    def rows(self) -> list[dict[str, Any]]:
        """One dict for each result, all with the same keys, holding only numbers, text, booleans and None."""
        variations = [result.variation() for result in self.results]
        rows = [_row(*pair, self.info) for pair in zip(self.results, variations, strict=True)]
        return with_axes(rows, variations)


def _row(result: Result, variation: Variation, info: RunInfo) -> dict[str, Any]:
    plain = "id op target outcome pcc gain rel_l2 seconds message mend predicted_gain reduction retry known reused"
    return {
        **{name: getattr(result, name) for name in (*plain.split(), "input_digest", "output_digest")},
        **flat(variation, info.options),
        "probe": result.probe.get("name"),
        "reason": result.reason and result.reason.kind,
        "worst": result.worst.get("error"),
        **{f"budget_{name}": result.budget.get(name) for name in ("gain", "rel_l2", "worst")},
        **{f"{name}_seconds": result.timing.get(name) for name in ("compile", "device")},
        "chip": info.chip,
    }


def load_run(path: Path | str) -> Run:
    """A stored run. A last line that a kill or a full disk cut short is left out."""
    path = Path(path)
    folder = path.parent if path.name in (RESULTS_FILE, INFO_FILE) else path
    if not (folder / INFO_FILE).is_file():
        raise UserError(f"{path}: not a run: there is no {INFO_FILE} in it")
    return Run(_load_info(folder / INFO_FILE), _load_results(folder / RESULTS_FILE), folder)


def _load_info(path: Path) -> RunInfo:
    raw = parse_json(read_text(path), path)
    if isinstance(raw, dict) and isinstance(raw.get("format"), int) and raw["format"] > RUN_FORMAT:
        raise UserError(f"{path}: format {raw['format']} is newer than this opvary reads; upgrade opvary")
    try:
        return msgspec.convert(raw, RunInfo)
    except msgspec.ValidationError as error:
        raise UserError(f"{path}: {error}") from None


def _load_results(path: Path) -> list[Result]:
    if not path.exists():
        return []
    decode = msgspec.json.Decoder(Result).decode
    lines = read_text(path, _MAX_RESULTS_BYTES).split("\n")
    results: dict[str, Result] = {}
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            result = decode(line)
        except (msgspec.DecodeError, RecursionError) as error:
            if number == len(lines) and not isinstance(error, msgspec.ValidationError):
                break
            raise UserError(f"{path}: line {number}: {error}") from None
        results[result.id] = result  # a resumed run may hold a later word on a case that was not run
    return list(results.values())


def encode_result(result: Result) -> bytes:
    """One ASCII line, so that a cut can never fall inside a character."""
    line = msgspec.json.encode(result)
    if not line.isascii():
        line = json.dumps(json.loads(line), separators=(",", ":")).encode()
    return line + b"\n"


class RunWriter:
    """Appends to a run. Whatever stops the process, the lines already written still open.

    Leaving its `with` block finishes `run.json`.
    """

    def __init__(self, folder: Path, info: RunInfo, *, resume: bool = False) -> None:
        self.folder = folder
        self.info = info
        self._path = folder / RESULTS_FILE
        self._started = time.monotonic() - info.seconds
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self._file = os.open(self._path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o666)
            self._lock()
            os.ftruncate(self._file, self._whole_lines() if resume else 0)
        except OSError as error:
            raise UserError(f"{folder}: the run cannot be written here: {error.strerror}") from None
        self._results = {it.id: it for it in _load_results(self._path)}
        self.save_info()

    @classmethod
    def store(cls, folder: Path, run: Run) -> Run:
        """Write a run that is already over, with its `info` as it is."""
        with closing(cls(folder, msgspec.structs.replace(run.info, finished=False))) as writer:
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
        """A run is finished once each planned case has a result, and none is that the device was lost."""
        results = self._results.values()
        is_whole = len(results) >= (self.info.planned or 0) and not any(
            it.has("device_lost") for it in results
        )
        self.info.finished = is_whole and not cut_short
        self.info.seconds = round(time.monotonic() - self._started, 3)
        with closing(self):
            self.save_info()

    def _lock(self) -> None:
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(self._file)
            raise UserError(f"{self.folder}: another run is writing here; choose another folder") from None

    def _whole_lines(self) -> int:
        """The length of the file without a cut last line. A whole one gets back its line end."""
        data = self._path.read_bytes()
        end = data.rfind(b"\n") + 1
        try:
            msgspec.json.decode(data[end:], type=Result)
        except msgspec.DecodeError:
            return end
        return len(data) + os.write(self._file, b"\n")

    def save_info(self) -> None:
        text = msgspec.json.format(msgspec.json.encode(self.info)).decode()
        write_text(self.folder / INFO_FILE, text + "\n")

    def append(self, result: Result) -> None:
        line = encode_result(result)
        try:
            while line:
                line = line[os.write(self._file, line) :]
        except OSError as error:
            raise UserError(
                f"{self._path}: cannot be written: {error.strerror}. "
                f"The finished results are kept; go on with --resume {self.folder}"
            ) from None
        self._results[result.id] = result

    def close(self) -> None:
        os.close(self._file)


def new_run_folder(target: str) -> Path:
    """A name under `reports/` that no other run has, even one started in the same second."""
    return Path("reports") / f"run-{datetime.now():%Y%m%d-%H%M%S}-{target}-{uuid.uuid4().hex[:4]}"


def point_latest_at(folder: Path) -> None:
    draft = folder.with_name(f".latest-{folder.name}")
    with suppress(OSError):  # a file system without links
        draft.symlink_to(folder.name)
        draft.replace(folder.with_name("latest"))
    draft.unlink(missing_ok=True)
