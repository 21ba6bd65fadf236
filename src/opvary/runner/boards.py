"""The boards that a run may use, which worker holds each, and resetting one without touching any other."""

from __future__ import annotations

import math
import os
import re
import shlex
import subprocess
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from opvary.data.mesh import MeshShape, mesh_text
from opvary.errors import UserError
from opvary.targets.cards import Card, card_at, cards_at_start, driver_version, host_cards
from opvary.targets.stack import TtnnInstall, command_output

_FIRST_INSPECTOR_PORT = 50051
_POLL_SECONDS = 0.05
_SWAP_SECONDS = 60
_ONE_CHIP_MESH = "tt_metal/fabric/mesh_graph_descriptors/p150_mesh_graph_descriptor.textproto"
_ADDRESS = re.compile(r"[0-9a-f]{4}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]")
_RESET_SECONDS = 1000  # UMD gives the links of cabled Wormhole boards 900 s to train
_HOLDER_WAIT_SECONDS = 3.0  # any process that lists the boards opens each for a moment
# The first versions of tt-smi that accept `--no_reinit`, and PCI addresses.
_TAKES_NO_REINIT, _TAKES_ADDRESSES = (3, 0, 21), (4, 2, 0)


def visible_boards() -> list[str]:
    """Return the PCI addresses of the boards that TT_VISIBLE_DEVICES allows.

    Board numbers shift when a board drops off the bus, so one is used only where the driver gives no address.
    """
    addresses = [card.address for card in cards_at_start()]
    given = os.environ.get("TT_VISIBLE_DEVICES")
    if given is None:
        return [address or str(index) for index, address in enumerate(addresses)]
    words = filter(None, map(str.strip, given.split(",")))
    return list(dict.fromkeys(board for word in words for board in _boards_matching(word, addresses)))


def _boards_matching(entry: str, addresses: list[str | None]) -> list[str]:
    """Return the boards that one entry of TT_VISIBLE_DEVICES selects: as in UMD, an index or part of an address."""
    known = [address for address in addresses if address]
    if not known or len(known) < len(addresses):
        matches = [entry] if entry.isdecimal() or _ADDRESS.fullmatch(entry) else []
    elif entry.isdecimal():
        matches = known[int(entry) : int(entry) + 1]
    else:
        matches = [address for address in known if entry in address and (":" in entry or "." in entry)]
    if not matches:
        raise UserError(
            f"TT_VISIBLE_DEVICES: {entry!r} names no board; there are {', '.join(known) or 'none'}"
        )
    return matches


def chosen_boards(cards: str | None) -> list[str]:
    """Return the boards that `--cards` selects.

    Indices count within the visible boards, so they can never reach a board that a scheduler withheld.
    """
    visible = visible_boards()
    if not visible:
        raise UserError("no board is visible; check TT_VISIBLE_DEVICES, and your rights to /dev/tenstorrent")
    if cards in (None, "all"):
        return visible if cards else visible[:1]
    by_name = {board: board for board in visible if _ADDRESS.fullmatch(board)}
    by_name |= {str(index): board for index, board in enumerate(visible)}
    words = [word.strip() for word in str(cards).split(",")]
    for word in words:
        if word not in by_name:
            raise UserError(
                f"--cards {cards}: {word!r} is not one of 0..{len(visible) - 1}, "
                f"the indices of the visible boards ({','.join(visible)}), nor the address of one"
            )
    return list(dict.fromkeys(by_name[word] for word in words))


def boards_of_mesh(cards: str | None, mesh: MeshShape) -> list[str]:
    """Return the boards that make up a mesh: those of `--cards`, or else all the visible ones.

    All of them are opened, and reset after a hang, so none may be chosen that the mesh cannot need.
    """
    boards = chosen_boards(cards or "all")
    if len(boards) > math.prod(mesh):
        raise UserError(
            f"--mesh {mesh_text(mesh)} has {math.prod(mesh)} chips, and {len(boards)} boards are chosen "
            f"({', '.join(boards)}); name the mesh's own with --cards"
        )
    return boards


def cards_option_for_resume(cards: str | None) -> dict[str, str]:
    """Return `--cards` as PCI addresses, to be stored for `--resume`, since a board may drop out before then.

    Nothing is stored for `all`, or if TT_VISIBLE_DEVICES is set: a scheduler may assign other boards next
    time.
    """
    boards = chosen_boards(cards)
    is_ours = cards != "all" and "TT_VISIBLE_DEVICES" not in os.environ
    return {"cards": ",".join(boards)} if is_ours and all(map(_ADDRESS.fullmatch, boards)) else {}


def board_environment(boards: str) -> dict[str, str]:
    """Return the environment variables under which a process opens only this board, or those of a mesh."""
    board, *others = boards.split(",")
    card, ttnn = card_at(board), TtnnInstall.find()
    if card:
        number = card.node
    elif board.isdecimal():
        number = int(board)
    else:
        number = int(board.split(":")[-2], 16)  # the PCI bus
    port = _FIRST_INSPECTOR_PORT + number
    variables = {
        "TT_VISIBLE_DEVICES": boards,
        "TT_METAL_INSPECTOR_RPC_SERVER_ADDRESS": f"localhost:{port}",
        "OPVARY_INSPECTOR_PORT": str(port),
    }
    is_half_a_board = card and card.is_on_two_chip_board and not others
    if is_half_a_board and ttnn and "TT_MESH_GRAPH_DESC_PATH" not in os.environ:
        # tt-metal has no mesh descriptor for a single chip of a p300, so use the p150's.
        variables["TT_MESH_GRAPH_DESC_PATH"] = str(ttnn.root / _ONE_CHIP_MESH)
    return variables


def hardware_versions(cards: str | None) -> dict[str, str | None]:
    """Return the card type, firmware and driver version of the chosen boards.

    They are read from the driver's files, because tt-smi's snapshot would open every board.
    """
    chosen = list(filter(None, map(card_at, chosen_boards(cards))))

    def distinct_values(attribute: str) -> str | None:
        values = {card.attribute(attribute) for card in chosen}
        return ", ".join(sorted(filter(None, values))) or None

    return {
        "card": distinct_values("tt_card_type"),
        "firmware": distinct_values("tt_fw_bundle_ver"),
        "driver": driver_version(),
    }


class NoBoard(Exception):
    """Every board is lost or busy."""


class BoardPool:
    """The boards of a run. File locks keep two workers, of this run or another, from opening the same one.

    The boards of a mesh count as one, whose name lists them between commas.
    """

    def __init__(
        self, cards: str | None, run_name: str, busy_timeout: float, mesh: MeshShape | None = None
    ) -> None:
        self.held: str | None = None
        self._held_locks = ExitStack()
        self._busy_timeout = busy_timeout
        self._locks = Path(tempfile.gettempdir()) / f"opvary-boards-{os.getuid()}"
        self._state_folder = self._locks / run_name  # files through which this run's workers share state
        self._state_folder.mkdir(parents=True, exist_ok=True)
        # Resolve `--cards` once: after a board has dropped out, the same index means another board.
        with FileLock(self._state_folder / "chosen.lock"):
            if not (chosen := self._state_folder / "chosen").exists():
                chosen.write_text(
                    ",".join(boards_of_mesh(cards, mesh)) if mesh else " ".join(chosen_boards(cards))
                )
            self.boards = chosen.read_text().split()

    def _state_file(self, kind: str, board: str) -> Path:
        return self._state_folder / f"{kind}-{board.partition(',')[0]}"

    def acquire(self, avoid: str | None = None) -> str:
        """Wait for a healthy board and lock it. Prefer one other than `avoid`, if it becomes free soon.

        A worker whose own board is lost waits here while the others run the rest of the cases.
        """
        started = waiting_since = time.monotonic()
        while healthy := [board for board in self.boards if not self._state_file("lost", board).exists()]:
            others = [board for board in healthy if board != avoid]
            must_swap = avoid is not None and others and time.monotonic() - started < _SWAP_SECONDS
            for board in others if must_swap else healthy:
                if self._try_lock(board):
                    self._state_file("wanted", str(os.getpid())).unlink(missing_ok=True)
                    return board
            if must_swap:
                self._state_file("wanted", str(os.getpid())).write_text(others[0])
            if any(self._state_file("held", board).exists() for board in healthy):
                waiting_since = time.monotonic()
            elif time.monotonic() - waiting_since > self._busy_timeout:
                raise NoBoard(f"board {', '.join(healthy)} is busy: another opvary run holds it")
            time.sleep(_POLL_SECONDS)
        raise NoBoard("; ".join(self._state_file("lost", board).read_text() for board in self.boards))

    def _try_lock(self, board: str) -> bool:
        """Lock the board if it is free and healthy, and return whether this worker now holds it."""
        with suppress(Timeout), ExitStack() as locks:
            for member in board.split(","):
                locks.enter_context(FileLock(self._locks / f"{member}.lock", timeout=0, thread_local=False))
            if self._state_file("lost", board).exists():  # its holder gave up on it a moment ago
                return False
            self._state_file("held", board).touch()
            self.held, self._held_locks = board, locks.pop_all()
        return self.held == board

    def is_wanted(self) -> bool:
        """Return whether another worker is waiting to retry a case on the board that this one holds."""
        with suppress(FileNotFoundError):
            return any(note.read_text() == self.held for note in self._state_folder.glob("wanted-*"))
        return False

    def release(self, *, lost: str | None = None) -> None:
        """Unlock the board. If `lost` gives a reason, no worker of this run uses the board again."""
        if self.held is not None:
            if lost:
                self._state_file("lost", self.held).write_text(f"board {self.held}: {lost}")
            self._state_file("held", self.held).unlink(missing_ok=True)
            self._held_locks.close()
        self.held = None


def reset(boards: str) -> str | None:
    """Reset one board, or those of a mesh. Return None on success, or else the reason and what to run.

    No board of a mesh is reset while another process holds one of them, since they are cabled together.
    """
    members = boards.split(",")
    for card in filter(None, map(card_at, members)) if len(members) > 1 else ():
        if obstacle := _why_possibly_in_use(card):
            command = f"tt-smi -r {' '.join(members)}"
            return (
                f"it was not reset, since for {card.address} {obstacle}. When nobody uses it, run `{command}`"
            )
    return next(filter(None, map(_reset_board, members)), None)


def _reset_board(board: str) -> str | None:
    version = tuple(map(int, re.findall(r"\d+", command_output("tt-smi", "--version") or "")[:3]))
    card = card_at(board)
    if card is None:
        return (
            "it was not reset, since the driver does not list it by that PCI address, and tt-smi takes an "
            "unknown one for every board. Look for it with `tt-smi -ls`"
        )
    command, variables = _reset_command(card, version)
    is_alone = host_cards() == [card]
    custom_command = os.environ.get("TT_SMI_RESET_COMMAND", "")
    if "{board}" in custom_command or "OPVARY_BOARD" in custom_command or (custom_command and is_alone):
        command, variables = (
            custom_command.replace("{board}", shlex.quote(board)),
            {"TT_VISIBLE_DEVICES": board},
        )
    elif version < _TAKES_NO_REINIT and not is_alone:
        return (
            f"it was not reset, since tt-smi is missing or too old. Upgrade it, and run `tt-smi -r {board}`"
        )
    if obstacle := _why_possibly_in_use(card):
        return f"it was not reset, since {obstacle}. When nobody uses it, run `{command}`"
    if card_at(board) != card:  # it dropped out or changed its node during the wait
        return "it was not reset, since it has left the bus. Look for it with `tt-smi -ls`"
    inherited = {name: value for name, value in os.environ.items() if name != "TT_VISIBLE_DEVICES"}
    return _run_reset_command(command, inherited | variables | {"OPVARY_BOARD": board})


def _reset_command(card: Card, version: tuple[int, ...]) -> tuple[str, dict[str, str]]:
    """Return the tt-smi command that resets only this card, and the environment variables that it needs."""
    # Without `--no_reinit`, tt-smi opens every board afterwards.
    if version >= _TAKES_ADDRESSES:
        # tt-smi treats an unknown address as "every board", so make only this one visible.
        return f"tt-smi -r {card.address} --no_reinit", {"TT_VISIBLE_DEVICES": str(card.address)}
    flag = " --no_reinit" if version >= _TAKES_NO_REINIT else ""
    return f"tt-smi -r {card.node}{flag}", {}


def _why_possibly_in_use(card: Card) -> str | None:
    """Return why another process may be using the board, or None if none is.

    A job that was waiting for the board gets it as soon as our worker dies.
    """
    chips = [other for other in host_cards() if card.shares_a_board_with(other)]
    if card.is_on_two_chip_board and len(chips) == 1:  # it may have been passed to a virtual machine
        return "the driver does not list the other chip of its board"
    deadline = time.monotonic() + _HOLDER_WAIT_SECONDS
    while True:
        holders = [chip.holder_pids() for chip in chips]
        if None in holders:
            return "the driver does not say who holds it (tt-kmd does from 2.5 on)"
        pids = ", ".join(pid for listed in holders for pid in listed or ())
        if not pids:
            return None
        if time.monotonic() >= deadline:
            return f"process {pids} holds {'it' if len(chips) == 1 else 'a chip of the same board'}"
        time.sleep(0.1)


def _run_reset_command(command: str, environment: dict[str, str]) -> str | None:
    """Run a reset command, and return an error message if it fails."""
    try:
        process = subprocess.run(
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
    output = " ".join(re.sub(r"\x1b\[[0-9;]*m", "", process.stdout).split())
    return f"`{command}` exited with {process.returncode}: {output[-300:]}" if process.returncode else None
