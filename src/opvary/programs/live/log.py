"""What a listener writes down about a program, and the bounded summary that is read from it.

Each process appends pickled events to a file of its own, in a private folder that only opvary writes. A call's
start is on disk before the call is made, so the log survives a crash.
"""

from __future__ import annotations

import os
import pickle
import time
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from opvary.data.result import Result
from opvary.data.tensor import TensorSpec
from opvary.data.variation import Variation
from opvary.programs.live.trace import Culprit, LiveCall, Trace

TRACED_CALLS = 20_000  # of one process; later calls are only counted, unless they are suspects
_MAX_CULPRITS = 100


@dataclass(frozen=True)
class CallStarted:
    call: LiveCall  # with its inputs
    seconds: float  # an estimate of the simulator's time for it
    timeout: float
    test: str  # pytest's name of the running test


@dataclass(frozen=True)
class CallEnded:
    call: LiveCall
    result: Result | None = None  # the verdict on its own tensors, or how ttnn refused it
    unchecked: str | None = None  # why its values were not judged
    has_raised: bool = False
    is_moderate: bool = False  # low compute settings may explain its error
    placements: tuple[TensorSpec, ...] = ()


@dataclass(frozen=True)
class SimulatorBudgetSpent:
    call: LiveCall  # the first one that was not computed


@dataclass(frozen=True)
class ProgramEnded:
    reference: Any  # what `ReferenceRecorder.finish` returned


Event = CallStarted | CallEnded | Culprit | SimulatorBudgetSpent | ProgramEnded


class LogWriter:
    """Appends events to this process's file in `folder`, and to a new file after a fork."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._started = time.time_ns()

    def write(self, event: Event) -> None:
        if self._folder.is_dir():  # a process may outlive the command
            with (self._folder / f"{self._started}-{os.getpid()}.events").open("ab") as file:
                file.write(pickle.dumps(event))


@dataclass
class CallGroup:
    """Calls of one variation, from one line, that share a verdict."""

    worst: CallEnded
    calls: int = 0


@dataclass
class SuspectCall:
    """A call that did not pass on its own tensors."""

    ended: CallEnded
    history: list[Variation]  # the distinct earlier calls of its op
    test: str = ""


@dataclass
class ProcessLog:
    """The summary of one process's events. It grows with the distinct calls, and not with their repeats."""

    folder: Path
    calls: dict[int, LiveCall] = field(default_factory=dict)
    groups: dict[tuple[Any, ...], CallGroup] = field(default_factory=dict)
    suspects: dict[int, SuspectCall] = field(default_factory=dict)
    overwrites: list[Culprit] = field(default_factory=list)
    running: dict[int, tuple[CallStarted, float]] = field(default_factory=dict)  # with when each was seen
    # By test, the call that ttnn refused, unless the program went on to compute something else.
    last_refusals: dict[str, SuspectCall] = field(default_factory=dict)
    seconds: float = 0  # the estimate for the calls that have started
    budget_spent_at: LiveCall | None = None
    reference: Any = None
    has_gaps: bool = False
    _histories: dict[str, dict[str, Variation]] = field(default_factory=lambda: defaultdict(dict))

    def add(self, event: Event) -> None:
        if isinstance(event, CallStarted):
            self.running[event.call.index] = event, time.monotonic()
            self.seconds += event.seconds
        elif isinstance(event, CallEnded):
            self._add_call(event)
        elif isinstance(event, SimulatorBudgetSpent):
            self.budget_spent_at = event.call
        elif isinstance(event, ProgramEnded):
            self.reference = event.reference
        elif len(self.overwrites) < _MAX_CULPRITS:
            self.overwrites.append(event)

    def history_of(self, call: LiveCall) -> list[Variation]:
        return list(self._histories[call.variation.op].values()) if call.variation else []

    def _add_call(self, ended: CallEnded) -> None:
        call, variation = ended.call, ended.call.variation
        started = self.running.pop(call.index, None)
        test = started[0].test if started else ""
        if len(self.calls) < TRACED_CALLS:
            self.calls[call.index] = call
        else:
            self.has_gaps = True
        if ended.has_raised:
            self.last_refusals[test] = SuspectCall(ended, self.history_of(call), test)
            return
        if variation:
            self.last_refusals.pop(test, None)
        if call.represented_by == call.index:
            self.suspects[call.index] = SuspectCall(ended, self.history_of(call), test)
        if variation:
            self._histories[variation.op].setdefault(variation.id, variation)
        if ended.result or ended.unchecked:
            key = variation.id if variation else call.op, call.place, ended.unchecked, call.represented_by
            group = self.groups.setdefault(key, CallGroup(ended))
            group.calls += 1
            if (call.rel_l2 or 0) > (group.worst.call.rel_l2 or 0):
                group.worst = ended

    def trace(self, *, has_finished: bool = True) -> Trace:
        """Return the calls, with their outcomes before any rerun."""
        is_complete = has_finished and not (self.has_gaps or self.budget_spent_at or self.running)
        return Trace(self.folder, self.calls, is_complete)


class LogReader:
    """Reads the logs in `folder` while they are still being written."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._logs: dict[Path, ProcessLog] = {}
        self._offsets: Counter[Path] = Counter()

    def read(self) -> list[ProcessLog]:
        """Read the events that are new, and return each process's log, in the order in which they started."""
        for path in sorted(self._folder.glob("*.events")):
            log = self._logs.setdefault(path, ProcessLog(self._folder))
            with path.open("rb") as file:
                file.seek(self._offsets[path])
                while True:
                    try:
                        event = pickle.load(file)
                    except (EOFError, pickle.UnpicklingError):  # the rest is not written yet
                        break
                    self._offsets[path] = file.tell()
                    log.add(event)
        return [log for _, log in sorted(self._logs.items())]
