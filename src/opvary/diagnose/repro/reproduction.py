"""Run a case with its ttnn calls recorded, write its script, and confirm that the script fails alike."""

from __future__ import annotations

import argparse
import json
import os
import re
import signal
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import safetensors.torch

from opvary.capture.ttnn_calls.watchdog import Watchdog
from opvary.cleanup import ScratchFolder
from opvary.data.reason import Reason
from opvary.data.result import FAILING, RIGHT, Result
from opvary.data.signature import mask_numbers
from opvary.data.store import RunInfo, cases_before, load_run
from opvary.data.tensor import InvalidVariation
from opvary.data.variation import Variation, tensors_in
from opvary.diagnose.patterns import quoted_error, same_fault
from opvary.diagnose.reducer import fails_like, find_prelude, with_shortest_prelude
from opvary.diagnose.repro.checks import FAULT_PREFIX
from opvary.diagnose.repro.report import TITLES, bug_report, why_kernel_is_suspect
from opvary.diagnose.repro.script import TITLE, Script, write_script
from opvary.diagnose.synthetic import real_arguments, real_values_warning, with_synthetic_values
from opvary.errors import UserError
from opvary.files import BLANK_CHECKSUM, FileKind, Output, read_text, with_checksum
from opvary.inputs.variation_file import load_variations
from opvary.ops import load_definitions, record_of
from opvary.ops.cost import cost
from opvary.runner.device import DeviceLost, WorkerDevice, WorkerPool, has_waited_for_board
from opvary.runner.limits import default_timeout
from opvary.runner.options import RunOptions
from opvary.runner.provenance import describe_run
from opvary.runner.runner import Runner
from opvary.runner.supervisor import start_python
from opvary.runner.trial import Trial
from opvary.runner.worker.failures import DEVICE_TIMEOUT, ttnn_error_text
from opvary.runner.worker.script import JOURNAL, Event, Unrecordable
from opvary.targets.stack import CHIPS
from opvary.words import truncated_list

REPRODUCIBLE = ("wrong", "imprecise", "rejected", "out_of_memory", "crash", "hang")
_Case = TypeVar("_Case", Result, Variation)
_TENSOR_METADATA = {"written by": "opvary repro"}
_SCRIPT_FILE = FileKind.starting("a script that repro wrote", re.escape(f"# {TITLE}"))
_REPORT_FILE = FileKind.starting("a report that repro wrote", "|".join(map(re.escape, TITLES)))
_START_SECONDS = 300
_COMPARED_CHARACTERS = 160  # of ttnn's error message
_LAUNCH = "import resource, runpy, sys; resource.setrlimit(resource.RLIMIT_CORE, (0, 0)); {}runpy.run_path(sys.argv[1])"
_HUNG = "it hung"
_INSTALL_MODEL_TARGET = "import opvary.targets.model as model; model.install({!r}); "
_SIMULATOR_STOP = re.compile(r"ERROR: \w+:.*")


class NothingToReproduce(Exception):
    """The case does not fail now, or not through calls that a script can make."""


@dataclass(frozen=True)
class Reproduction:
    """What `reproduce` wrote and found."""

    result: Result  # of the case that the script holds, run just now
    script: Path
    command: str  # the shell command that runs the script from its folder
    report: Path | None
    confirmed: bool  # the script failed in the same way
    exit_summary: str  # how the script ended
    tensors: Path | None = None  # the file that the script reads, where they are too large for it
    kernel_suspicion: str | None = None  # why the kernel is the suspect, and not ttnn

    def is_failure_of(self, stored: Result) -> bool:
        """Return whether the case failed now as it did in a stored run."""
        if stored.retry == "board":  # its signature names only the board
            return stored.outcome == self.result.outcome
        return stored.signature_parts in (self.result.signature_parts, self.result.signature_without_trigger)

    @property
    def warning(self) -> str | None:
        """The notice that the files hold real values, if they do."""
        real = real_arguments(self.result.variation())
        return real_values_warning(real) if real else None


@dataclass(frozen=True)
class FoundCase:
    """A case to reproduce, with the options to run it under and what a run stored about it."""

    id: str
    variation: Variation  # with the context that a probe supplied, if it failed only in that
    options: RunOptions
    stored: Result | None = None
    history: Sequence[Variation] = ()  # the cases before it, if it failed only after them


class _ReproFiles:
    """The files of a reproduction. Creating this raises `UserError` if one would replace a user's file."""

    def __init__(self, script: Path, inputs: Sequence[Path]) -> None:
        if not script.name or script.suffix in (".md", ".safetensors") or script.is_dir():
            raise UserError(f"{script}: name the script's file, as in -o fault.py")
        self.script = Output(script, _SCRIPT_FILE, inputs=inputs)
        if script.exists() and not script.is_file():
            raise UserError(f"{script}: the script must be an ordinary file, since it is run")
        self.report = Output(script.with_suffix(".md"), _REPORT_FILE, inputs=inputs)
        tensors = script.with_suffix(".safetensors")
        kind = FileKind("a file of tensors that repro wrote", lambda _text: _is_written_by_repro(tensors))
        self.tensors = Output(tensors, kind, inputs=inputs)

    def write(self, script: Script) -> None:
        if script.external_tensors:
            self.tensors.write(safetensors.torch.save(script.external_tensors, _TENSOR_METADATA))
        self.script.write(with_checksum(f"{script.text}# {BLANK_CHECKSUM}\n"))
        if (
            not script.external_tensors
        ):  # an earlier script's tensors may be private, and must not pass for this one's
            self.tensors.path.unlink(missing_ok=True)


def _is_written_by_repro(tensors: Path) -> bool:
    try:
        with safetensors.safe_open(tensors, "pt") as file:
            return bool(file.metadata() == _TENSOR_METADATA)
    except safetensors.SafetensorError:
        return False


def reproduce(
    variation: Variation,
    options: RunOptions,
    path: Path,
    *,
    always_report: bool = True,
    inputs: Sequence[Path] = (),
    history: Sequence[Variation] = (),
) -> Reproduction:
    """Write the script at `path` and the report beside it. Raises `NothingToReproduce`.

    Where the kernel is the suspect, the report is about the kernel, and only written with `always_report`.
    No file in `inputs` is replaced. A case that passes alone is tried after the cases of `history`.
    """
    stored = [tensor.values.source for tensor in tensors_in(variation.args) if tensor.values]
    files = _ReproFiles(
        path, [*inputs, *options.input_files(), *(Path(source.file) for source in stored if source)]
    )
    isolated = replace(options, in_process=False, repeat=1)
    with (
        ScratchFolder() as evidence,
        Runner(isolated, WorkerPool(evidence=evidence)) as runner,
    ):
        options = runner.options
        trial = _shareable_trial(variation, runner, history)
        events, journal = trial.reply.script, Path(evidence, trial.result.id, JOURNAL)
        if events is None and journal.is_file():  # the worker died before it could reply
            events = [tuple(json.loads(line)) for line in read_text(journal).splitlines()]
        info = describe_run(options)
        info.chip = runner.device.chip
        script, script_exit = _write_and_run(trial, events or [], runner, info, files)
        kernel = runner.available_kernel(variation.op)
    confirmed = script_exit.matches_failure(trial.result, script.fault_message)
    if info.chip in CHIPS:
        options = replace(options, arch=info.chip)
    kernel_suspicion = why_kernel_is_suspect(
        trial, options, is_users=bool(kernel and kernel.is_users), confirmed=confirmed
    )
    report = None
    # An earlier report against ttnn must not stay beside this script.
    if always_report or not kernel_suspicion or files.report.path.exists():
        text = bug_report(
            trial,
            script,
            path.name,
            info,
            script_exit.summary,
            confirmed=confirmed,
            kernel_suspicion=kernel_suspicion,
        )
        files.report.write(with_checksum(f"{text}\n<!-- {BLANK_CHECKSUM} -->\n"))
        report = files.report.path
    tensors = files.tensors.path if script.external_tensors else None
    return Reproduction(
        trial.result, path, script.command, report, confirmed, script_exit.summary, tensors, kernel_suspicion
    )


def _shareable_trial(variation: Variation, runner: Runner, history: Sequence[Variation]) -> Trial:
    """Run the case with its calls recorded, on synthetic values wherever those reproduce the fault.

    It keeps only the earlier calls that the fault needs.
    """

    def attempt_alone(candidate: Variation) -> Trial:
        runner.device.renew()  # the script, too, starts with an empty program cache
        return runner.attempt(candidate, record_script=True)

    trial = runner.attempt(variation, record_script=True)
    if history and trial.result.outcome in RIGHT:
        trial = find_prelude(variation, history, attempt_alone, lambda other: other.result.fails()) or trial
    if trial.result.outcome in RIGHT and (probed := runner.attempt(variation).result).is_hazard:
        trial = attempt_alone(probed.failing_variation())
    result = trial.result
    if result.outcome in ("not_run", "no_kernel", "error", "incomplete"):
        raise UserError(f"{variation.id} cannot be run here: {result.message}")
    if result.outcome not in REPRODUCIBLE:
        why = f": {result.message}" if result.message else ""
        target = runner.options.target
        raise NothingToReproduce(f"run by itself on {target}, its outcome is {result.outcome}{why}")
    if result.outcome in ("wrong", "imprecise"):  # the next worker would replace a crashed one's journal
        trial = with_shortest_prelude(trial, attempt_alone, fails_like(trial))
    return with_synthetic_values(trial, attempt_alone, same_fault(trial))


def _write_and_run(
    trial: Trial, events: list[Event], runner: Runner, info: RunInfo, files: _ReproFiles
) -> tuple[Script, ScriptExit]:
    """Write and run the trimmed script, or the whole one if that does not fail exactly as the case does."""
    result, options, path = trial.result, runner.options, files.script.path
    timeout = options.case_timeout or default_timeout(options.target, cost(result.variation()))
    try:
        build = partial(write_script, trial, events, options, info, timeout, file_name=path.name)
        trimmed, whole = build(trimmed=record_of(result.op).uses_kernel), build()
    except Unrecordable as error:
        raise NothingToReproduce(
            f"its outcome is {result.outcome}, but no script can show it: {error}"
        ) from None
    files.write(trimmed)
    script_exit = run_script(path, runner.device, timeout)
    # Without a call that worked in place, the values would be wrong too. So the metrics must be the same.
    if trimmed == whole or (
        script_exit.matches_failure(result, trimmed.fault_message)
        and trimmed.fault_message in script_exit.summary
    ):
        return trimmed, script_exit
    files.write(whole)
    return whole, run_script(path, runner.device, timeout)


def find_case(source: Path, name: str, given: Mapping[str, Any]) -> FoundCase:
    """Return the case of this id in a run or a variation file.

    `given` are the options of the command line, which take precedence over a run's own.
    """
    if source.is_file() and source.name not in ("run.json", "results.jsonl"):
        options = RunOptions.from_namespace(argparse.Namespace(**given))
        for definitions in options.definitions:
            load_definitions(definitions)
        variation = _choose_case(load_variations([source]), name, source)
        return FoundCase(variation.id, replace(variation, models={}), options)
    run = load_run(source)
    result = _choose_case(run.results, name, source)
    if result.outcome not in REPRODUCIBLE:
        raise UserError(f"{result.id}: its outcome is {result.outcome}, so there is no fault to reproduce")
    try:
        history = cases_before(result, run.results)
        return FoundCase(
            result.id, result.failing_variation(), RunOptions.from_run(run, given), result, history
        )
    except InvalidVariation as error:
        raise UserError(f"{run.path}: the result {result.id}: {error}") from None


def _choose_case(cases: list[_Case], name: str, source: Path) -> _Case:
    """Return the one case that `name` identifies, preferring a failing one."""
    # pytest's name for a case has its shapes after the id.
    matching = [case for case in cases if case.id in name] or [case for case in cases if name in case.id]
    if not matching:
        raise UserError(f"{source}: no case has the id {name!r}")
    best = [case for case in matching if not isinstance(case, Result) or case.outcome in FAILING] or matching
    if len(best) > 1:
        raise UserError(
            f"{source}: {len(matching)} cases match {name!r}: {truncated_list((case.id for case in best), 5)}"
        )
    return best[0]


@dataclass(frozen=True)
class ScriptExit:
    """How a script ended."""

    status: int
    output: str

    @property
    def summary(self) -> str:
        """One line on how the script ended: a hang, its fault message, a signal or ttnn's error."""
        if "Timeout (" in self.output or DEVICE_TIMEOUT in self.output:
            return _HUNG
        if match := re.search(f"^{FAULT_PREFIX}.*", self.output, re.MULTILINE) or _SIMULATOR_STOP.search(
            self.output
        ):
            return match[0]
        if self.status < 0:
            return f"it died of {signal.Signals(-self.status).name}"
        raised = re.search(r"^[\w.]*(?:Error|Exception|NotModelled): (?s:.*)", self.output, re.MULTILINE)
        if raised and self.status:
            return ttnn_error_text(RuntimeError(raised[0].partition("\nnanobind:")[0]))
        return f"it exited with status {self.status}"

    def matches_failure(self, result: Result, expected: str) -> bool:
        """Return whether the script failed as `result` did. `expected` is the check's fault message."""
        summary = mask_numbers(self.summary)
        if not self.status:
            return False
        if result.outcome in ("wrong", "imprecise"):
            return summary == mask_numbers(expected)
        if result.outcome == "hang":
            return summary == _HUNG
        if result.outcome == "crash":
            return any(map(self._died_like_worker, result.reasons))
        error_text = mask_numbers(quoted_error(result).partition("\n")[0])[:_COMPARED_CHARACTERS]
        return bool(error_text) and error_text in summary

    def _died_like_worker(self, reason: Reason) -> bool:
        """Return whether the script's process ended as the worker did."""
        if reason.kind == "worker_died":
            return self.status < 0 and signal.Signals(-self.status).name == reason.figures["signal"]
        if reason.kind == "worker_exited":
            return self.summary == f"it exited with status {reason.figures['status']}"
        if reason.kind == "simulator_stopped":  # its text starts with the kind of error
            return self.summary.startswith(f"ERROR: {reason.figures['text'].partition(':')[0]}:")
        return False


def run_script(path: Path, device: WorkerDevice, timeout: float) -> ScriptExit:
    """Run a script in a process of its own, on the target and the board that `device` holds."""
    launch = _LAUNCH.format(
        _INSTALL_MODEL_TARGET.format(device.options.arch) if device.options.target == "model" else ""
    )
    try:
        variables = device.worker_environment()
    except DeviceLost as lost:
        return ScriptExit(1, f"Error: it was not run: {lost}")
    with ScratchFolder() as folder, Watchdog(folder) as watchdog:
        log = folder / "output"
        with log.open("wb") as output:
            process = start_python(
                launch,
                [str(path.resolve())],
                cwd=folder,  # ttnn writes into the working directory
                env=variables,
                stdout=output,
                stderr=output,
            )
        try:
            watchdog.watch(process.pid)
            with suppress(subprocess.TimeoutExpired):
                process.wait(timeout + _START_SECONDS)
            is_stuck = process.returncode is None
        finally:
            with suppress(OSError):  # the whole group, to end any compiler that it started
                os.killpg(process.pid, signal.SIGKILL)
        script_exit = ScriptExit(process.wait(), log.read_text(errors="replace"))
    if is_stuck and has_waited_for_board(script_exit.output):
        return ScriptExit(1, "Error: it waited for a board that another process holds")
    if is_stuck:  # report it as the script's own watchdog would have
        script_exit = ScriptExit(script_exit.status, f"{script_exit.output}\nTimeout (")
    if script_exit.summary == _HUNG or script_exit.status < 0:
        device.recover(is_hung=script_exit.summary == _HUNG)
    return script_exit
