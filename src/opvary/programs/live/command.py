"""Checking `ttnn:FILE.py:FUNCTION` or a command, which runs in a process of its own while opvary watches."""

from __future__ import annotations

import argparse
import math
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import psutil

from opvary.capture.ttnn_calls.command import Monitor, run_command
from opvary.capture.ttnn_calls.function import capture_function
from opvary.cleanup import ScratchFolder
from opvary.errors import UserError
from opvary.inputs.variation_file import VariationFile
from opvary.ops.cost import simulator_seconds
from opvary.programs.live.conclusion import Conclusion, Ending, conclude
from opvary.programs.live.log import LogReader, ProcessLog
from opvary.programs.live.suspects import Rerunner
from opvary.progress import ProgressMeter, duration_text
from opvary.reports.layout import print_to_stderr
from opvary.runner.boards import board_environment
from opvary.runner.device import DeviceLost, WorkerDevice
from opvary.runner.options import RunOptions
from opvary.words import count

# A mock pass takes seconds itself, so it waits until the program's calls add up to this many on the simulator.
_SECONDS_WORTH_AN_ESTIMATE = 15
_MOCK_PASS_SECONDS = 300  # on the mock device's zeros, a loop may never end
_FIRST_LINE_SECONDS, _NEXT_LINE_SECONDS = 20, 60


@dataclass(frozen=True)
class Program:
    """A function that is named as `ttnn:FILE.py:FUNCTION`, or else the words of a command."""

    function: str | None
    words: Sequence[str]
    capture_options: argparse.Namespace

    def run(self, options: RunOptions, monitor: Monitor | None = None) -> VariationFile:
        """Run it on `options.target`, and return its ttnn calls. What it prints goes to standard error."""
        if self.function:
            return capture_function(
                self.function,
                self.capture_options,
                options.device_params,
                target=options.target,
                monitor=monitor,
            )
        result = run_command(
            self.words,
            options.target,
            options.arch,
            options.mesh_shape,
            board=options.board,
            on_calls=None if options.target == "model" else lambda counter: None,
            stdout=sys.__stderr__,
            monitor=monitor,
        )
        scripts = [word.partition("::")[0] for word in self.words if word.partition("::")[0].endswith(".py")]
        name = self.capture_options.model_name or Path((*scripts, *self.words)[0]).name
        return VariationFile(name, result.counter.variations(), result.counter.header(has_ended=True))


class _LiveMonitor(Monitor):
    """Has each of a command's processes checked, shows progress, and ends a call that hangs."""

    def __init__(
        self, folder: Path, arguments: dict[str, Any], estimate: Callable[[], float | None] | None
    ) -> None:
        super().__init__(("opvary.programs.live.startup", {"folder": str(folder), **arguments}))
        self.reader, self.has_hung = LogReader(folder), False
        self.has_shown_estimate = False
        self._estimate, self._budget = estimate, arguments["budget"]
        self._meter: ProgressMeter | None = None
        self._seconds_shown = 0.0
        self._next_line = time.monotonic() + _FIRST_LINE_SECONDS

    def poll(self, process: subprocess.Popen[bytes]) -> bool:
        logs = self.reader.read()
        is_long = any(log.seconds > _SECONDS_WORTH_AN_ESTIMATE and not log.budget_spent_at for log in logs)
        if self._estimate and is_long and process.returncode is None:
            self._show_estimate(process, logs)
        self._show_progress(logs)
        running = (pair for log in logs for pair in log.running.values())
        if process.returncode is None:
            self.has_hung |= any(time.monotonic() > since + started.timeout for started, since in running)
        return self.has_hung

    def _show_estimate(self, process: subprocess.Popen[bytes], logs: list[ProcessLog]) -> None:
        """Hold the program while a mock pass finds how long all of it takes."""
        estimate, self._estimate = self._estimate, None
        assert estimate is not None
        with _suspended(process):
            seconds = estimate()
        for log in logs:
            log.running = {index: (started, time.monotonic()) for index, (started, _) in log.running.items()}
        if seconds is None:
            return
        message = f"opvary: the whole program takes the simulator about {duration_text(seconds)}, besides compiling."
        if seconds > self._budget:
            message += f" Only its first {duration_text(self._budget)} will be checked in place; see --all and --budget."
        print_to_stderr(message)
        self.has_shown_estimate = True
        self._meter = ProgressMeter(print_to_stderr)
        self._meter.begin("Checking", min(seconds, self._budget))

    def _show_progress(self, logs: list[ProcessLog]) -> None:
        calls = count(sum(group.calls for log in logs for group in log.groups.values()), "call")
        running = [started for log in logs for started, _ in log.running.values()]
        position = f"{calls} done, at {running[0].call.place}" if running else f"{calls} done"
        if self._meter:
            seconds = sum(log.seconds for log in logs) - sum(started.seconds for started in running)
            self._meter.advance(seconds - self._seconds_shown, position)
            self._seconds_shown = seconds
        elif logs and time.monotonic() > self._next_line:
            self._next_line = time.monotonic() + _NEXT_LINE_SECONDS
            print_to_stderr(f"Checking: {position}")


class _TimeLimit(Monitor):
    def __init__(self, seconds: float) -> None:
        super().__init__()
        self._deadline = time.monotonic() + seconds

    def poll(self, process: subprocess.Popen[bytes]) -> bool:
        return time.monotonic() > self._deadline


@contextmanager
def _suspended(process: subprocess.Popen[bytes]) -> Iterator[None]:
    with suppress(psutil.Error):
        psutil.Process(process.pid).suspend()
    try:
        yield
    finally:
        with suppress(psutil.Error):
            psutil.Process(process.pid).resume()


def _estimate_seconds(program: Program, options: RunOptions) -> float | None:
    """Return the simulator's time for a whole program, from its calls on the mock device."""
    try:
        captured = program.run(replace(options, target="dry"), _TimeLimit(_MOCK_PASS_SECONDS))
    except UserError:
        return None
    return _simulator_time(captured)


def _simulator_time(captured: VariationFile) -> float:
    return sum(variation.calls * simulator_seconds(variation) for variation in captured.variations)


@contextmanager
def checked_program(
    program: Program, options: RunOptions, *, judges_all: bool = False, budget: float = math.inf
) -> Iterator[tuple[VariationFile, Conclusion]]:
    """Run and check a program, and yield its calls and the conclusion. Its tensors last as long as the block."""
    arguments = {"judges_all": judges_all, "budget": budget, "options": options.command_line()}
    # A command is not run a second time only for an estimate, since it may do anything.
    estimate = (
        (lambda: _estimate_seconds(program, options))
        if program.function and options.target == "sim"
        else None
    )
    with ScratchFolder() as scratch:
        monitor = _LiveMonitor(scratch, arguments, estimate)
        with WorkerDevice(options) as worker:
            if options.cards:
                try:
                    worker.worker_environment()  # which takes a board
                except DeviceLost as lost:
                    raise UserError(str(lost)) from None
                monitor.variables = board_environment(str(worker.board))
            captured = program.run(options, monitor)
            ending = Ending(captured.about.get("stopped"))
            if monitor.has_hung:
                ending = Ending("a call hung, and the program was ended", has_hung=True)
                worker.recover(is_hung=True)
            elif monitor.is_interrupted:
                ending = Ending("it was interrupted", is_interrupted=True)
            # A card whose program was killed may be hung, and only a board that opvary holds is reset.
            is_usable = options.target != "card" or not (monitor.has_hung or monitor.is_interrupted)
            conclusion = conclude(
                monitor.reader.read(), ending, Rerunner(options, worker if is_usable else None)
            )
        if conclusion.budget_spent_at and not monitor.has_shown_estimate:
            whole = duration_text(_simulator_time(captured))
            print_to_stderr(
                f"opvary: checking all of it would take the simulator about {whole}, besides compiling."
            )
        yield captured, conclusion
