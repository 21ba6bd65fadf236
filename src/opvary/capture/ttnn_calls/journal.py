"""The counted calls of one capture, and the files through which each process of a command reports them."""

from __future__ import annotations

import json
import os
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from opvary.capture.thinning import keep_representatives
from opvary.data.tensor import TensorSpec
from opvary.data.variation import Variation
from opvary.words import count, truncated_list

NO_WORK = "the capture holds no device work: no ttnn operation ran on a tensor on the device"
_LONGEST_LOOP = 32
# A decoding loop repeats its calls with only these changed, and the values of its tensors.
_POSITIONS = (
    "cur_pos",
    "update_idx",
    "update_idxs",
    "update_index",
    "token_index",
    "batch_idx",
    "chunk_start_idx",
)


@dataclass
class _Seen:
    variation: Variation
    family: str
    lines: Counter[str] = field(default_factory=Counter)
    latest_line: str = ""
    running: int = 0
    has_raised: bool = False

    def __str__(self) -> str:
        return f"{self.variation.id} at {self.latest_line}"


class CallCounter:
    def __init__(self, on_new: Callable[[], None] | None = None) -> None:
        self._on_new = on_new
        self._calls: dict[str, _Seen] = {}
        self._unseen: dict[str, Counter[str]] = defaultdict(Counter)
        self.stop_reason: str | None = None
        self.read_back_line: str | None = None

    def __len__(self) -> int:
        return len(self._calls)

    def call(self, variation: Variation, line: str) -> None:
        if is_new := variation.id not in self._calls:
            self._calls[variation.id] = _Seen(variation, _family(variation))
        seen = self._calls[variation.id]
        seen.lines[line] += 1
        seen.latest_line, seen.running = line, seen.running + 1
        if is_new and self._on_new:
            self._on_new()

    def ended(self, name: str, *, raised: bool) -> None:
        self._calls[name].running -= 1
        self._calls[name].has_raised |= raised

    def unseen(self, name: str, line: str) -> None:
        self._unseen[name][line] += 1

    def stopped(self, reason: str) -> None:
        self.stop_reason = self.stop_reason or reason

    def read_back(self, line: str) -> None:
        self.read_back_line = self.read_back_line or line

    def running(self) -> list[str]:
        """The calls that have not ended, each with its line."""
        return [str(it) for it in self._calls.values() if it.running]

    def variations(self) -> list[Variation]:
        """The distinct calls, in the order in which each was first made. One that failed is always kept."""
        seen = self._calls.values()
        variations = [replace(it.variation, calls=it.lines.total(), modules=dict(it.lines)) for it in seen]
        sizes = Counter(it.family for it in seen)
        long = [
            it.family if sizes[it.family] > _LONGEST_LOOP and not (it.running or it.has_raised) else None
            for it in seen
        ]
        return keep_representatives(variations, long, "they differ only in positions")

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
        said = [NO_WORK] if expects_ttnn and not self._calls else []
        for name, lines in self._unseen.items():
            hint = "; ttnn.reshape would be" if name == "ttnn.Tensor.reshape" else ""
            said.append(
                f"not recorded: {count(lines.total(), 'call')} of {name}, at {truncated_list(lines, 3)}{hint}"
            )
        if raised := [str(it) for it in self._calls.values() if it.has_raised]:
            said.append(f"ttnn raised in {truncated_list(raised, 3)}")
        said += [f"this call never returned: {call}" for call in self.running()]
        if self.stop_reason and self._calls:
            said.append(f"{self.stop_reason}\nThe capture ends there, and lacks any later calls.")
        if self.read_back_line:
            said.append(
                f"the capture may be partial: the program went on after reading a tensor at {self.read_back_line}, "
                "and the mock device gives only zeros. Capture it on sim or a card."
            )
        return said


def _family(variation: Variation) -> str:
    rest = {
        name: replace(value, values=None) if isinstance(value, TensorSpec) else value
        for name, value in variation.args.items()
        if name not in _POSITIONS
    }
    return replace(variation, args=rest).id


# How each process of a command tells opvary of its calls: a file of its own, a line for each call.
#
# A line is on disk before its call is made. A variation is written out once, and named by its id thereafter.


class JournalWriter:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._process: int | None = None
        self._written: set[str] = set()

    def call(self, variation: Variation, line: str) -> None:
        self._follow_fork()
        self._write(
            "call", variation.id, line, None if variation.id in self._written else variation.to_json()
        )
        self._written.add(variation.id)

    def ended(self, name: str, *, raised: bool) -> None:
        self._write("raised" if raised else "returned", name, "", None)

    def unseen(self, name: str, line: str) -> None:
        self._follow_fork()
        self._write("unseen", name, line, None)

    def stopped(self, reason: str) -> None:
        self._follow_fork()
        self._write("stopped", reason, "", None)

    def read_back(self, line: str) -> None:
        self._follow_fork()
        self._write("read_back", "", line, None)

    def _follow_fork(self) -> None:
        if self._process != os.getpid():
            self._process, self._written = os.getpid(), set()
            self._path = self._folder / f"{time.time_ns()}-{self._process}.jsonl"

    def _write(self, *entry: object) -> None:
        if self._folder.is_dir():  # a process may outlive the command
            with self._path.open("a", encoding="ascii") as file:
                file.write(json.dumps(entry) + "\n")


class JournalReader:
    def __init__(self, folder: Path) -> None:
        self.tally = CallCounter()
        self._folder = folder
        self._read: dict[Path, int] = {}
        self._variations: dict[str, Variation] = {}

    def process_ids(self) -> list[int]:
        """Return the processes that have made a call."""
        return [int(path.stem.partition("-")[2]) for path in self._read]

    def catch_up(self) -> None:
        for path in sorted(self._folder.glob("*.jsonl")):
            with path.open("rb") as file:
                file.seek(self._read.get(path, 0))
                whole, newline, _ = file.read().rpartition(b"\n")
            self._read[path] = self._read.get(path, 0) + len(whole + newline)
            for kind, name, line, raw in map(json.loads, whole.splitlines()):
                if kind == "unseen":
                    self.tally.unseen(name, line)
                elif kind == "stopped":
                    self.tally.stopped(name)
                elif kind == "read_back":
                    self.tally.read_back(line)
                elif kind == "call":
                    if raw is not None:
                        self._variations[name] = Variation.from_json(raw)
                    self.tally.call(self._variations[name], line)
                else:
                    self.tally.ended(name, raised=kind == "raised")
