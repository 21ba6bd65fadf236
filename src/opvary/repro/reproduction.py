"""Run a case with its ttnn calls recorded, write its script, and confirm that the script fails alike."""

from __future__ import annotations

import json
import os
import re
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file

from opvary.errors import UserError
from opvary.files import read_text, write_text
from opvary.ops.cost import cost
from opvary.repro.checks import MARK
from opvary.repro.report import TITLES, against_the_kernel, bug_report
from opvary.repro.script import TITLE, Script, write_script
from opvary.result import Result, RunInfo
from opvary.result.cause import masked
from opvary.runner.device import WAITING, Crew, Device, DeviceLost
from opvary.runner.limits import default_timeout
from opvary.runner.options import RunOptions
from opvary.runner.provenance import describe_run
from opvary.runner.runner import Runner
from opvary.runner.supervisor import Supervisor
from opvary.runner.trial import Trial
from opvary.runner.worker.failures import DEVICE_TIMEOUT, reason_of
from opvary.runner.worker.script import JOURNAL, Event
from opvary.runner.worker.script_source import Unrecordable
from opvary.search.errors import death_of, said_by
from opvary.targets.stack import CHIPS
from opvary.variation import Variation

REPRODUCIBLE = ("wrong", "imprecise", "rejected", "out_of_memory", "crash", "hang")
_WRITER = "opvary repro"
_HEAD_BYTES = 256
_START_SECONDS = 300
_COMPARED = 160  # characters of ttnn's reason
_LAUNCH = "import resource, runpy, sys; resource.setrlimit(resource.RLIMIT_CORE, (0, 0)); {}runpy.run_path(sys.argv[1])"
_HUNG = "it hung"
_STAND_IN = "import opvary.targets.model as model; model.install({!r}); "
_SIMULATOR_STOP = re.compile(r"ERROR: \w+:.*")


class NothingToReproduce(Exception):
    """The case does not fail now, or not through calls that a script can make."""


@dataclass(frozen=True)
class Reproduction:
    result: Result  # of the case, run just now
    script: Path
    report: Path | None
    confirmed: bool  # the script failed in the same way
    said: str  # how the script ended
    tensors: Path | None = None  # the file that the script reads, where they are too large for it
    not_ttnns: str | None = None  # why the kernel is the suspect, and not ttnn


@dataclass(frozen=True)
class _Tried:
    script: Script
    info: RunInfo
    said: str
    confirmed: bool


def reproduce(
    variation: Variation,
    options: RunOptions,
    path: Path,
    supervisor: Supervisor | None = None,
    *,
    always_report: bool = True,
) -> Reproduction:
    """Write the script at `path` and the report beside it. Raises `NothingToReproduce`.

    Where the kernel is the suspect, the report is about the kernel, and only written with `always_report`.
    """
    files = Files.claimed(path)
    isolated = replace(options, in_process=False, repeat=1)
    with (
        tempfile.TemporaryDirectory(prefix="opvary-") as evidence,
        Runner(isolated, Crew(evidence=Path(evidence)), supervisor) as runner,
    ):
        trial = runner.attempt(variation, record_script=True)
        events, journal = trial.reply.script, Path(evidence, variation.id, JOURNAL)
        if events is None and journal.is_file():
            events = [tuple(json.loads(line)) for line in read_text(journal).splitlines()]
        tried = _written(variation, trial, events or [], runner, files)
        kernel = runner.kernel_at_hand(variation.op)
    is_users, confirmed = bool(kernel and kernel.is_users), tried.confirmed
    on_its_chip = (
        replace(runner.options, arch=tried.info.chip) if tried.info.chip in CHIPS else runner.options
    )
    doubt = against_the_kernel(trial, on_its_chip, is_users=is_users, confirmed=confirmed)
    # An earlier report against ttnn must not stay beside this script.
    if is_reported := always_report or not doubt or files.report.exists():
        text = bug_report(
            trial, tried.script, path.name, tried.info, tried.said, confirmed=confirmed, doubt=doubt
        )
        write_text(files.report, text)
    tensors = files.tensors if tried.script.apart else None
    return Reproduction(
        trial.result, path, files.report if is_reported else None, confirmed, tried.said, tensors, doubt
    )


def _written(variation: Variation, trial: Trial, events: list[Event], runner: Runner, files: Files) -> _Tried:
    options = runner.options
    result = trial.result
    if result.outcome in ("not_run", "no_kernel", "error", "incomplete"):
        raise UserError(f"{variation.id} cannot be run here: {result.message}")
    if result.outcome not in REPRODUCIBLE:
        why = f": {result.message}" if result.message else ""
        raise NothingToReproduce(f"run by itself on {options.target}, its outcome is {result.outcome}{why}")
    info = describe_run(options)
    info.chip = runner.device.chip
    timeout = options.case_timeout or default_timeout(options.target, cost(variation))
    try:
        write = partial(write_script, trial, events, options, info, timeout)
        short, script = write(trimmed=not variation.is_native), write()
    except Unrecordable as error:
        raise NothingToReproduce(
            f"its outcome is {result.outcome}, but no script can show it: {error}"
        ) from None

    def tried(script: Script) -> Ending:
        files.write(script)
        return run_script(files.script, runner.device, timeout)

    ending = tried(short)
    # Without a call that worked in place, the values would be wrong too. So its figures must be the same.
    if ending.is_like(result, short.said) and short.said in ending.said:
        script = short
    elif short != script:
        ending = tried(script)
    return _Tried(script, info, ending.said, ending.is_like(result, script.said))


@dataclass(frozen=True)
class Files:
    script: Path
    report: Path
    tensors: Path

    @classmethod
    def claimed(cls, script: Path) -> Files:
        """Each is new, empty, or from an earlier reproduction."""
        files = cls(script, script.with_suffix(".md"), script.with_suffix(".safetensors"))
        marks = {files.script: (TITLE,), files.report: TITLES, files.tensors: (_WRITER,)}
        for path, ours in marks.items():
            if (head := _head(path)) and not any(mark.encode() in head for mark in ours):
                raise UserError(f"{path} was not written by repro, and would be overwritten; give another -o")
        return files

    def write(self, script: Script) -> None:
        write_text(self.script, script.text)
        try:
            if script.apart:
                save_file(script.apart, self.tensors, {"written by": _WRITER})
        except (OSError, SafetensorError) as error:
            raise UserError(
                f"{self.tensors}: the script's tensors cannot be written there: {error}"
            ) from None


def _head(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(_HEAD_BYTES)
    except FileNotFoundError:
        return b""
    except OSError as error:
        raise UserError(f"{path}: cannot be written: {error.strerror}") from None


@dataclass(frozen=True)
class Ending:
    """How a script ended."""

    status: int
    output: str

    @property
    def said(self) -> str:
        if "Timeout (" in self.output or DEVICE_TIMEOUT in self.output:
            return _HUNG
        if found := re.search(f"^{MARK}.*", self.output, re.MULTILINE) or _SIMULATOR_STOP.search(self.output):
            return found[0]
        if self.status < 0:
            return f"it died of {signal.Signals(-self.status).name}"
        raised = re.search(r"^[\w.]*(?:Error|Exception|NotModelled): (?s:.*)", self.output, re.MULTILINE)
        if raised and self.status:
            return reason_of(RuntimeError(raised[0].partition("\nnanobind:")[0]))
        return f"it exited with status {self.status}"

    def is_like(self, result: Result, expected: str) -> bool:
        """`expected` is what the script's check says of the kernel's own output."""
        said = masked(self.said)
        if not self.status:
            return False
        if result.outcome in ("wrong", "imprecise"):
            return said == masked(expected)
        if result.outcome == "hang":
            return said == _HUNG
        if result.outcome == "crash":
            return (death := death_of(result)) is not None and death in said
        words = masked(said_by(result).partition("\n")[0])[:_COMPARED]
        return bool(words) and words in said


def run_script(path: Path, device: Device, timeout: float) -> Ending:
    """In a process of its own, on the target, and on the board that `device` holds."""
    launch = _LAUNCH.format(_STAND_IN.format(device.options.arch) if device.options.target == "model" else "")
    try:
        variables = device.vacated()
    except DeviceLost as lost:
        return Ending(1, f"Error: it was not run: {lost}")
    with tempfile.TemporaryDirectory(prefix="opvary-") as folder:
        log = Path(folder, "output")
        with log.open("wb") as output:
            process = subprocess.Popen(
                [sys.executable, "-u", "-c", launch, path.resolve()],
                cwd=folder,  # ttnn writes into the current one
                env=variables | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        try:
            with suppress(subprocess.TimeoutExpired):
                process.wait(timeout + _START_SECONDS)
            is_stuck = process.returncode is None
        finally:
            with suppress(OSError):  # with its compilers
                os.killpg(process.pid, signal.SIGKILL)
        ending = Ending(process.wait(), log.read_text(errors="replace"))
    if is_stuck and WAITING in ending.output:
        return Ending(1, "Error: it waited for a board that another process holds")
    ending = Ending(ending.status, f"{ending.output}\nTimeout (") if is_stuck else ending
    if ending.said == _HUNG or ending.status < 0:
        device.recover(is_hung=ending.said == _HUNG)
    return ending
