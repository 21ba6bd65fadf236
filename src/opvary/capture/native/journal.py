"""How each process of a command tells opvary of its calls: a file of its own, a line for each call.

A line is on disk before its call is made. A variation is written out once, and named by its id thereafter.
"""

from __future__ import annotations

import json
import os
import time
from pathlib import Path

from opvary.capture.native.tally import Tally
from opvary.variation import Variation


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
        self.tally = Tally()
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
