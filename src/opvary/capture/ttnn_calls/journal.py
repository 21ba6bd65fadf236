"""Counting the ttnn calls of a capture, and passing them from a command's processes to opvary.

Each process appends to a journal file of its own, one JSON line for each event. A call's line is on disk
before the call is made, so it survives a crash. A variation is written in full once, and then by its id.
"""

from __future__ import annotations

import atexit
import json
import os
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from opvary.capture.thinning import keep_representatives
from opvary.capture.ttnn_calls.preludes import CallHistory, prelude_for
from opvary.data.tensor import TensorSpec
from opvary.data.variation import Variation
from opvary.words import count, truncated_list

_NO_DEVICE_WORK = "the capture holds no device work: no ttnn operation ran on a tensor on the device"
_LONGEST_LOOP = 32
# A decoding loop repeats its calls with only these changed, and the values of its tensors.
_POSITION_ARGUMENTS = (
    "cur_pos",
    "update_idx",
    "update_idxs",
    "update_index",
    "token_index",
    "batch_idx",
    "chunk_start_idx",
)


@dataclass
class _CountedCall:
    """One distinct ttnn call, with the source lines that made it and how it has ended so far."""

    variation: Variation
    family: str
    lines: Counter[str] = field(default_factory=Counter)
    latest_line: str = ""
    running: int = 0
    has_raised: bool = False

    def __str__(self) -> str:
        """Return the variation's id and the source line that last called it."""
        return f"{self.variation.id} at {self.latest_line}"


class CallCounter:
    """Counts the distinct ttnn calls of a capture, and notes anything that makes it incomplete.

    `on_new` is called after each call that has not been seen before.
    """

    def __init__(self, on_new: Callable[[], None] | None = None) -> None:
        self._on_new = on_new
        self._calls: dict[str, _CountedCall] = {}
        self._unseen: dict[str, Counter[str]] = defaultdict(Counter)
        self._histories: dict[str, CallHistory] = {}  # by process
        self.stop_reason: str | None = None
        self.read_back_line: str | None = None

    def __len__(self) -> int:
        return len(self._calls)

    def record_call(self, variation: Variation, line: str, program_cache: int = 0, process: str = "") -> None:
        is_new = variation.id not in self._calls
        if is_new:
            self._calls[variation.id] = _CountedCall(variation, _loop_family(variation))
        counted, history = self._calls[variation.id], self._histories.get(process)
        if history is None or history.program_cache != program_cache:
            history = self._histories[process] = CallHistory(program_cache)
        if not variation.incomplete and variation not in history:
            if not counted.variation.prelude:
                earlier = (self._calls[name] for name in history.candidates_for(variation))
                returned = [call.variation for call in earlier if not call.has_raised]
                counted.variation = replace(variation, prelude=prelude_for(variation, returned))
            history.add(variation)
        counted.lines[line] += 1
        counted.latest_line = line
        counted.running += 1
        if is_new and self._on_new:
            self._on_new()

    def record_end(self, variation_id: str, *, raised: bool) -> None:
        self._calls[variation_id].running -= 1
        self._calls[variation_id].has_raised |= raised

    def record_unseen(self, name: str, line: str) -> None:
        self._unseen[name][line] += 1

    def record_stop(self, reason: str) -> None:
        self.stop_reason = self.stop_reason or reason

    def record_read_back(self, line: str) -> None:
        self.read_back_line = self.read_back_line or line

    def unfinished_calls(self) -> list[str]:
        """Return the id and source line of each call that has not returned."""
        return [str(call) for call in self._calls.values() if call.running]

    def variations(self) -> list[Variation]:
        """Return the distinct calls in order of first use. Long loops are thinned, except for failed calls."""
        calls = self._calls.values()
        variations = [
            replace(call.variation, calls=call.lines.total(), modules=dict(call.lines)) for call in calls
        ]
        sizes = Counter(call.family for call in calls)
        long_families = []
        for call in calls:
            can_thin = sizes[call.family] > _LONGEST_LOOP and not call.running and not call.has_raised
            long_families.append(call.family if can_thin else None)
        return keep_representatives(variations, long_families, "they differ only in positions")

    def header(self, *, has_ended: bool) -> dict[str, Any]:
        """Return the fields of a variation file's header that say how complete the capture is."""
        optional = {
            "stopped": self.stop_reason,
            "read_back": self.read_back_line,
            "unseen": {name: dict(lines) for name, lines in self._unseen.items()},
        }
        finished = has_ended and not self.stop_reason
        return {"finished": finished} | {key: value for key, value in optional.items() if value}

    def warnings(self, *, expects_ttnn: bool = True) -> list[str]:
        """Return a warning for each thing that the capture lacks."""
        messages = [_NO_DEVICE_WORK] if expects_ttnn and not self._calls else []
        for name, lines in self._unseen.items():
            hint = "; use ttnn.reshape to have it recorded" if name == "ttnn.Tensor.reshape" else ""
            messages.append(
                f"not recorded: {count(lines.total(), 'call')} of {name}, at {truncated_list(lines, 3)}{hint}"
            )
        if raised := [str(call) for call in self._calls.values() if call.has_raised]:
            messages.append(f"ttnn raised in {truncated_list(raised, 3)}")
        messages += [f"this call never returned: {call}" for call in self.unfinished_calls()]
        if self.stop_reason and self._calls:
            messages.append(f"{self.stop_reason}\nThe capture ends there, and lacks any later calls.")
        if self.read_back_line:
            messages.append(
                f"the capture may be partial: the program went on after reading a tensor at {self.read_back_line}, "
                "and the mock device gives only zeros. Capture it on sim or a card."
            )
        return messages


def _loop_family(variation: Variation) -> str:
    """Return a key that is the same for calls that differ only in positions and tensor values."""
    rest = {
        name: replace(value, values=None) if isinstance(value, TensorSpec) else value
        for name, value in variation.args.items()
        if name not in _POSITION_ARGUMENTS
    }
    return replace(variation, args=rest).id


class JournalWriter:
    """Writes one process's events to its journal file in `folder`."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._process_id: int | None = None
        self._written: set[str] = set()

    def record_call(self, variation: Variation, line: str, program_cache: int = 0) -> None:
        self._select_file()
        raw = None if variation.id in self._written else variation.to_json()
        self._write("call", variation.id, line, raw, program_cache)
        self._written.add(variation.id)

    def record_end(self, variation_id: str, *, raised: bool) -> None:
        self._write("raised" if raised else "returned", variation_id, "", None)

    def record_unseen(self, name: str, line: str) -> None:
        self._select_file()
        self._write("unseen", name, line, None)

    def record_stop(self, reason: str) -> None:
        self._select_file()
        self._write("stopped", reason, "", None)

    def record_read_back(self, line: str) -> None:
        self._select_file()
        self._write("read_back", "", line, None)

    def watch_exit(self) -> None:
        """Record when this process, or one that it forks, ends by itself. One that is killed records nothing."""
        exit_at_once = os._exit

        def record_and_exit(status: int) -> None:
            if status == 0:  # multiprocessing ends its children this way, with 1 after an exception
                self._record_exit()
            exit_at_once(status)

        atexit.register(self._record_exit)
        os._exit = record_and_exit  # type: ignore[assignment]

    def _record_exit(self) -> None:
        if self._process_id == os.getpid():
            with suppress(OSError):
                self._write("exited", str(self._process_id), "", None)

    def _select_file(self) -> None:
        """Start a new journal file on first use, and again after a fork."""
        if self._process_id != os.getpid():
            self._process_id, self._written = os.getpid(), set()
            self._path = self._folder / f"{time.time_ns()}-{self._process_id}.jsonl"

    def _write(self, *entry: object) -> None:
        if self._folder.is_dir():  # a process may outlive the command
            with self._path.open("a", encoding="ascii") as file:
                file.write(json.dumps(entry) + "\n")


class JournalReader:
    """Reads the journal files in `folder` into `counter`, while they are still being written."""

    def __init__(self, folder: Path) -> None:
        self.counter = CallCounter()
        self.exited: set[int] = set()  # the processes that ended by themselves
        self._folder = folder
        self._offsets: dict[Path, int] = {}
        self._variations: dict[str, Variation] = {}

    def process_ids(self) -> list[int]:
        """Return the processes that have made a call."""
        return [int(path.stem.partition("-")[2]) for path in self._offsets]

    def read_new_entries(self) -> None:
        """Count the complete lines that were written since the last read."""
        for path in sorted(self._folder.glob("*.jsonl")):
            with path.open("rb") as file:
                file.seek(self._offsets.get(path, 0))
                complete_lines, newline, _ = file.read().rpartition(b"\n")
            self._offsets[path] = self._offsets.get(path, 0) + len(complete_lines + newline)
            for kind, name, line, raw, *program_cache in map(json.loads, complete_lines.splitlines()):
                if kind == "unseen":
                    self.counter.record_unseen(name, line)
                elif kind == "stopped":
                    self.counter.record_stop(name)
                elif kind == "exited":
                    self.exited.add(int(name))
                elif kind == "read_back":
                    self.counter.record_read_back(line)
                elif kind == "call":
                    if raw is not None:
                        self._variations[name] = Variation.from_json(raw)
                    self.counter.record_call(self._variations[name], line, program_cache[0], path.stem)
                else:
                    self.counter.record_end(name, raised=kind == "raised")
