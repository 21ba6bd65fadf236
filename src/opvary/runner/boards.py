"""The boards that a run may use, which worker holds each, and resetting one without touching any other."""

from __future__ import annotations

import os
import re
import shlex
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from filelock import FileLock, Timeout

from opvary.errors import UserError
from opvary.targets.cards import Card, card_at, cards_at_start, driver_version, host_cards
from opvary.targets.stack import TtnnInstall, output_of

_FIRST_INSPECTOR_PORT = 50051
_POLL_SECONDS = 0.05
_SWAP_SECONDS = 60
_ONE_CHIP_MESH = "tt_metal/fabric/mesh_graph_descriptors/p150_mesh_graph_descriptor.textproto"
_ADDRESS = re.compile(r"[0-9a-f]{4}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]")


def visible_boards() -> list[str]:
    """By PCI address, since numbers shift when a board drops out. By number only where the driver gives none."""
    addresses = [card.address for card in cards_at_start()]
    given = os.environ.get("TT_VISIBLE_DEVICES")
    if given is None:
        return [address or str(place) for place, address in enumerate(addresses)]
    words = filter(None, map(str.strip, given.split(",")))
    return list(dict.fromkeys(board for word in words for board in _named(word, addresses)))


def _named(word: str, addresses: list[str | None]) -> list[str]:
    """As UMD reads it: a place among the boards, or any part of their addresses."""
    known = [address for address in addresses if address]
    if not known or len(known) < len(addresses):
        found = [word] if word.isdecimal() or _ADDRESS.fullmatch(word) else []
    elif word.isdecimal():
        found = known[int(word) : int(word) + 1]
    else:
        found = [address for address in known if word in address and (":" in word or "." in word)]
    if not found:
        raise UserError(
            f"TT_VISIBLE_DEVICES: {word!r} names no board; there are {', '.join(known) or 'none'}"
        )
    return found


def chosen_boards(cards: str | None) -> list[str]:
    """`--cards` counts within the visible boards, so it can never reach one that a scheduler withheld."""
    visible = visible_boards()
    if not visible:
        raise UserError("no board is visible; check TT_VISIBLE_DEVICES, and your rights to /dev/tenstorrent")
    if cards in (None, "all"):
        return visible if cards else visible[:1]
    named = {board: board for board in visible if _ADDRESS.fullmatch(board)}
    named |= {str(place): board for place, board in enumerate(visible)}
    words = [word.strip() for word in str(cards).split(",")]
    for word in words:
        if word not in named:
            raise UserError(
                f"--cards {cards}: {word!r} is not one of 0..{len(visible) - 1}, "
                f"the places of the visible boards ({','.join(visible)}), nor the address of one"
            )
    return list(dict.fromkeys(named[word] for word in words))


def lasting_choice(cards: str | None) -> dict[str, str]:
    """`--cards` for resuming, by address: a board may have dropped out by then. A scheduler's choice stays its own."""
    boards = chosen_boards(cards)
    is_ours = cards != "all" and "TT_VISIBLE_DEVICES" not in os.environ
    return {"cards": ",".join(boards)} if is_ours and all(map(_ADDRESS.fullmatch, boards)) else {}


def board_environment(board: str) -> dict[str, str]:
    card, ttnn = card_at(board), TtnnInstall.find()
    number = card.node if card else int(board) if board.isdecimal() else int(board.split(":")[-2], 16)
    port = _FIRST_INSPECTOR_PORT + number
    variables = {
        "TT_VISIBLE_DEVICES": board,
        "TT_METAL_INSPECTOR_RPC_SERVER_ADDRESS": f"localhost:{port}",
        "OPVARY_INSPECTOR_PORT": str(port),
    }
    if card and card.has_twin and ttnn and "TT_MESH_GRAPH_DESC_PATH" not in os.environ:
        # Half a p300 is no cluster that tt-metal knows.
        variables["TT_MESH_GRAPH_DESC_PATH"] = str(ttnn.root / _ONE_CHIP_MESH)
    return variables


def hardware(cards: str | None) -> dict[str, str | None]:
    """Of the chosen boards, from the driver: tt-smi's snapshot would open every board."""
    chosen = list(filter(None, map(card_at, chosen_boards(cards))))

    def each(attribute: str) -> str | None:
        return ", ".join(sorted({it for card in chosen if (it := card.attribute(attribute))})) or None

    return {"card": each("tt_card_type"), "firmware": each("tt_fw_bundle_ver"), "driver": driver_version()}


class NoBoard(Exception):
    """Every board is lost or busy."""


class BoardPool:
    """Boards are held through locks, so that no two workers, of this run or another, open the same one."""

    def __init__(self, cards: str | None, run_name: str, busy_timeout: float) -> None:
        self.held: str | None = None
        self._lock: FileLock | None = None
        self._busy_timeout = busy_timeout
        self._locks = Path(tempfile.gettempdir()) / f"opvary-boards-{os.getuid()}"
        self._notes = self._locks / run_name  # what the workers of this run tell each other
        self._notes.mkdir(parents=True, exist_ok=True)
        # A worker that starts after a board has dropped out would count its way to another.
        with FileLock(self._notes / "chosen.lock"):
            if not (chosen := self._notes / "chosen").exists():
                chosen.write_text(" ".join(chosen_boards(cards)))
            self.boards = chosen.read_text().split()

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


_RESET_SECONDS = 1000  # UMD gives the links of cabled Wormhole boards 900 s to train
_GLANCE_SECONDS = 3.0  # any process that lists the boards opens each for a moment
_TAKES_NO_REINIT, _TAKES_ADDRESSES = (3, 0, 21), (4, 2, 0)  # versions of tt-smi


def reset(board: str) -> str | None:
    """Returns why the board was not reset, or why that failed, with what to run."""
    version = tuple(map(int, re.findall(r"\d+", output_of("tt-smi", "--version") or "")[:3]))
    card = card_at(board)
    if card is None:
        return (
            "it was not reset, since the driver does not list it by that PCI address, and tt-smi takes an "
            "unknown one for every board. Look for it with `tt-smi -ls`"
        )
    command, variables = _command(card, version)
    is_alone = host_cards() == [card]
    given = os.environ.get("TT_SMI_RESET_COMMAND", "")
    if "{board}" in given or "OPVARY_BOARD" in given or (given and is_alone):
        command, variables = given.replace("{board}", shlex.quote(board)), {"TT_VISIBLE_DEVICES": board}
    elif version < _TAKES_NO_REINIT and not is_alone:
        return (
            f"it was not reset, since tt-smi is missing or too old. Upgrade it, and run `tt-smi -r {board}`"
        )
    if doubt := _other_users(card):
        return f"it was not reset, since {doubt}. When nobody uses it, run `{command}`"
    if card_at(board) != card:  # it went, or came back as another node, while we waited
        return "it was not reset, since it has left the bus. Look for it with `tt-smi -ls`"
    inherited = {name: value for name, value in os.environ.items() if name != "TT_VISIBLE_DEVICES"}
    return _run(command, inherited | variables | {"OPVARY_BOARD": board})


def _command(card: Card, version: tuple[int, ...]) -> tuple[str, dict[str, str]]:
    """Without `--no_reinit`, tt-smi opens every board afterwards."""
    if version >= _TAKES_ADDRESSES:
        # With only this board in sight, even "every board" is no other.
        return f"tt-smi -r {card.address} --no_reinit", {"TT_VISIBLE_DEVICES": str(card.address)}
    flag = " --no_reinit" if version >= _TAKES_NO_REINIT else ""
    return f"tt-smi -r {card.node}{flag}", {}


def _other_users(card: Card) -> str | None:
    """A job that waited for the board has it the moment that our worker dies."""
    chips = [other for other in host_cards() if card.shares_a_board_with(other)]
    if card.has_twin and len(chips) == 1:  # it may have been passed to a virtual machine
        return "the driver does not list the other chip of its board"
    deadline = time.monotonic() + _GLANCE_SECONDS
    while True:
        holders = [chip.holders() for chip in chips]
        if None in holders:
            return "the driver does not say who holds it (tt-kmd does from 2.5 on)"
        pids = ", ".join(pid for listed in holders for pid in listed or ())
        if not pids:
            return None
        if time.monotonic() >= deadline:
            return f"process {pids} holds {'it' if len(chips) == 1 else 'a chip of the same board'}"
        time.sleep(0.1)


def _run(command: str, environment: dict[str, str]) -> str | None:
    try:
        done = subprocess.run(
            command,
            shell=True,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,  # where tt-smi prints its errors
            stderr=subprocess.STDOUT,
            errors="replace",
            timeout=_RESET_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return f"`{command}` did not end within {_RESET_SECONDS} s"
    said = " ".join(re.sub(r"\x1b\[[0-9;]*m", "", done.stdout).split())
    return f"`{command}` exited with {done.returncode}: {said[-300:]}" if done.returncode else None
