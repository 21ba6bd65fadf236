"""The cards of this host, as the kernel driver lists them. Nothing here opens one."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path

_TWO_CHIP_BOARDS = ("0x0044", "0x0045", "0x0046")  # the p300's PCI subsystem ids
_initial_cards: dict[Path, list[Card]] = {}


def _device_dir() -> Path:
    return Path(os.environ.get("OPVARY_DEVICE_DIR", "/dev/tenstorrent"))


def _driver_path(path: str) -> Path:
    """Return a path under the root that holds the device folder.

    A mock of /dev/tenstorrent thereby has its own /sys and /proc.
    """
    return _device_dir().parent.parent / path


def _read_if_possible(path: Path) -> str | None:
    """Return the file's stripped text, or None if it cannot be read."""
    try:
        return path.read_text().strip()
    except OSError:  # an older driver, or a chip that does not answer
        return None


@dataclass(frozen=True)
class Card:
    """One chip on the PCI bus. Its `node` may change in a reset; its `address` stays."""

    node: int
    address: str | None

    def attribute(self, name: str) -> str | None:
        """Return one of the card's sysfs attributes, or None if it cannot be read."""
        return _read_if_possible(_driver_path(f"sys/class/tenstorrent/tenstorrent!{self.node}/{name}"))

    @property
    def is_on_two_chip_board(self) -> bool:
        """Whether the chip is on a board with two chips."""
        return self.attribute("device/subsystem_device") in _TWO_CHIP_BOARDS

    def shares_a_board_with(self, other: Card) -> bool:
        """Return whether the two chips may be on one board.

        A hung chip may report no serial number, so an unknown one counts as a match.
        """
        serials = {self.attribute("tt_serial"), other.attribute("tt_serial")}
        return self == other or (
            self.is_on_two_chip_board
            and other.is_on_two_chip_board
            and (None in serials or len(serials) == 1)
        )

    def holder_pids(self) -> list[str] | None:
        """Return the ids of the processes that have the card open or wait for it, or None if unknown.

        A process in another container is listed as 0.
        """
        listed = _read_if_possible(_driver_path(f"proc/driver/tenstorrent/{self.node}/pids"))
        return None if listed is None else sorted(set(listed.split()))


def _card_for_node(node: int) -> Card:
    link = _driver_path(f"sys/class/tenstorrent/tenstorrent!{node}/device")
    return Card(node, link.resolve().name if link.exists() else None)


def usable_cards() -> list[Card]:
    """Return the cards that this user may open, in the order in which `TT_VISIBLE_DEVICES` numbers them."""
    nodes = (
        path
        for path in _device_dir().glob("*")
        if path.name.isdecimal() and os.access(path, os.R_OK | os.W_OK)
    )
    return sorted(
        (_card_for_node(int(path.name)) for path in nodes), key=lambda card: (card.address or "", card.node)
    )


def cards_at_start() -> list[Card]:
    """Return the usable cards as this process first saw them.

    If they were listed again after one had dropped off the bus, a number could refer to another card.
    """
    return _initial_cards.setdefault(_device_dir(), usable_cards())


def host_cards() -> list[Card]:
    """Return all of the host's cards, including those hidden from this user or container."""
    entries = [*_device_dir().glob("*"), *_driver_path("sys/class/tenstorrent").glob("*")]
    names = {entry.name.removeprefix("tenstorrent!") for entry in entries}
    return [_card_for_node(node) for node in sorted(int(name) for name in names if name.isdecimal())]


def card_at(address: str) -> Card | None:
    """Return the usable card at this PCI address, if there is one."""
    return next((card for card in usable_cards() if card.address == address), None)


def card_count() -> int:
    """Return the number of device nodes, or 0 if `TT_VISIBLE_DEVICES` is empty."""
    if os.environ.get("TT_VISIBLE_DEVICES") == "":
        return 0
    return sum(node.name.isdecimal() for node in _device_dir().glob("*"))


def driver_version() -> str | None:
    return _read_if_possible(_driver_path("sys/module/tenstorrent/version"))
