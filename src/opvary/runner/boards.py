"""The cards of this host: which may be used, who holds each, and resetting one."""

from __future__ import annotations

import json
import os
import shlex
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from filelock import FileLock, Timeout

from opvary.errors import UserError
from opvary.targets.choice import card_count
from opvary.targets.stack import output_of

_FIRST_INSPECTOR_PORT = 50051
_RESET_SECONDS = 300
_POLL_SECONDS = 0.05
_SWAP_SECONDS = 60


def visible_boards() -> list[str]:
    """As tt-metal and tt-smi both name them: by index, or by PCI address."""
    inherited = [name.strip() for name in os.environ.get("TT_VISIBLE_DEVICES", "").split(",") if name.strip()]
    return inherited or [str(index) for index in range(card_count())]


def chosen_boards(cards: str | None) -> list[str]:
    """`--cards` counts within the visible boards, so it can never reach one that a scheduler withheld."""
    visible = visible_boards()
    if cards in (None, "all"):
        return visible if cards else visible[:1]
    places = [place.strip() for place in str(cards).split(",")]
    for place in places:
        if not place.isdecimal() or int(place) >= len(visible):
            raise UserError(
                f"--cards {cards}: {place!r} is not one of 0..{len(visible) - 1}, "
                f"the places of the visible boards ({','.join(visible)})"
            )
    return list(dict.fromkeys(visible[int(place)] for place in places))


def board_environment(board: str) -> dict[str, str]:
    number = int(board) if board.isdecimal() else int((board.split(":") * 2)[-2], 16)  # the PCI bus
    return {
        "TT_VISIBLE_DEVICES": board,
        "TT_METAL_INSPECTOR_RPC_SERVER_ADDRESS": f"localhost:{_FIRST_INSPECTOR_PORT + number}",
    }


def reset(board: str) -> str | None:
    """Reset this board alone. Returns why that failed, if it did."""
    given = os.environ.get("TT_SMI_RESET_COMMAND")
    command = given.replace("{board}", shlex.quote(board)) if given else f"tt-smi -r {shlex.quote(board)}"
    # tt-smi numbers the boards that it can see, so it must see them all.
    environment = {name: value for name, value in os.environ.items() if name != "TT_VISIBLE_DEVICES"}
    try:
        done = subprocess.run(
            command,
            shell=True,
            env=environment | {"OPVARY_BOARD": board},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=_RESET_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return f"`{command}` did not end"
    return (
        f"`{command}` exited with {done.returncode}: {done.stderr.strip()[-200:]}"
        if done.returncode
        else None
    )


def firmware_and_driver() -> dict[str, str | None]:
    """From tt-smi's snapshot; None for what it does not give."""
    text = output_of("tt-smi", "-s", "--snapshot_no_tty", timeout=60) or ""
    try:
        snapshot, _ = json.JSONDecoder().raw_decode(text, text.index("{"))
        bundles = {board["firmwares"]["fw_bundle_version"] for board in snapshot["device_info"]}
        return {"firmware": ", ".join(sorted(bundles)), "driver": snapshot["host_info"]["Driver"]}
    except (ValueError, KeyError, TypeError):
        return {"firmware": None, "driver": None}


class NoBoard(Exception):
    """Every board is lost or busy."""


class BoardPool:
    """Boards are held through locks, so that no two workers, of this run or another, open the same one."""

    def __init__(self, boards: list[str], run_name: str, busy_timeout: float) -> None:
        self.boards = boards
        self.held: str | None = None
        self._lock: FileLock | None = None
        self._busy_timeout = busy_timeout
        self._locks = Path(tempfile.gettempdir()) / f"opvary-boards-{os.getuid()}"
        self._notes = self._locks / run_name  # what the workers of this run tell each other
        self._notes.mkdir(parents=True, exist_ok=True)

    def _note(self, kind: str, board: str) -> Path:
        return self._notes / f"{kind}-{board}"

    def acquire(self, avoid: str | None = None) -> str:
        """Wait for a healthy board: another than `avoid`, if its holder gives it up soon.

        A worker whose own board is lost waits here while the others run the rest of the cases.
        """
        started = waiting_since = time.monotonic()
        while healthy := [board for board in self.boards if not self._note("lost", board).exists()]:
            others = [board for board in healthy if board != avoid]
            insists = avoid is not None and others and time.monotonic() - started < _SWAP_SECONDS
            for board in others if insists else healthy:
                if self._take(board):
                    self._note("wanted", str(os.getpid())).unlink(missing_ok=True)
                    return board
            if insists:
                self._note("wanted", str(os.getpid())).write_text(others[0])
            if any(self._note("held", board).exists() for board in healthy):
                waiting_since = time.monotonic()
            elif time.monotonic() - waiting_since > self._busy_timeout:
                raise NoBoard(f"board {', '.join(healthy)} is busy: another opvary run holds it")
            time.sleep(_POLL_SECONDS)
        raise NoBoard("; ".join(self._note("lost", board).read_text() for board in self.boards))

    def _take(self, board: str) -> bool:
        lock = FileLock(self._locks / f"{board}.lock", timeout=0, thread_local=False)
        with suppress(Timeout):
            lock.acquire()
            if self._note("lost", board).exists():  # its holder gave up on it a moment ago
                lock.release()
                return False
            self._note("held", board).touch()
            self.held, self._lock = board, lock
        return self.held == board

    def is_wanted(self) -> bool:
        """Whether another worker is waiting to retry a case on the board that this one holds."""
        with suppress(FileNotFoundError):
            return any(note.read_text() == self.held for note in self._notes.glob("wanted-*"))
        return False

    def release(self, *, lost: str | None = None) -> None:
        """With a reason in `lost`, no worker of this run uses the board again."""
        if self.held is not None and self._lock is not None:
            if lost:
                self._note("lost", self.held).write_text(f"board {self.held}: {lost}")
            self._note("held", self.held).unlink(missing_ok=True)
            self._lock.release()
        self.held = self._lock = None
