"""Resetting one board, only where that can touch no other board and no other job."""

from __future__ import annotations

import os
import re
import shlex
import subprocess
import time

from opvary.targets.cards import Card, card_at, host_cards
from opvary.targets.stack import output_of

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
