"""The cards of this host, as the kernel driver lists them. Nothing here opens one."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path

_TWO_CHIP_BOARDS = ("0x0044", "0x0045", "0x0046")  # the p300's PCI subsystem ids
_first_seen: dict[Path, list[Card]] = {}


def _nodes() -> Path:
    return Path(os.environ.get("OPVARY_DEVICE_DIR", "/dev/tenstorrent"))


def _driver_path(path: str) -> Path:
    """A stand-in for /dev/tenstorrent has its own /sys and /proc beside it."""
    return _nodes().parent.parent / path


def _read(path: Path) -> str | None:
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
        return _read(_driver_path(f"sys/class/tenstorrent/tenstorrent!{self.node}/{name}"))

    @property
    def has_twin(self) -> bool:
        return self.attribute("device/subsystem_device") in _TWO_CHIP_BOARDS

    def shares_a_board_with(self, other: Card) -> bool:
        """Also where it cannot be ruled out: a hung chip may give no serial number."""
        serials = {self.attribute("tt_serial"), other.attribute("tt_serial")}
        return self == other or (self.has_twin and other.has_twin and (None in serials or len(serials) == 1))

    def holders(self) -> list[str] | None:
        """The processes that have it open or wait for it, 0 for one in another container. None if unknown."""
        listed = _read(_driver_path(f"proc/driver/tenstorrent/{self.node}/pids"))
        return None if listed is None else sorted(set(listed.split()))


def _card(node: int) -> Card:
    link = _driver_path(f"sys/class/tenstorrent/tenstorrent!{node}/device")
    return Card(node, link.resolve().name if link.exists() else None)


def usable_cards() -> list[Card]:
    """Those that this user may open, in the order in which `TT_VISIBLE_DEVICES` numbers them."""
    nodes = (it for it in _nodes().glob("*") if it.name.isdecimal() and os.access(it, os.R_OK | os.W_OK))
    return sorted((_card(int(it.name)) for it in nodes), key=lambda card: (card.address or "", card.node))


def cards_at_start() -> list[Card]:
    """As this process first saw them. Counted again after one has dropped out, a number would mean another."""
    return _first_seen.setdefault(_nodes(), usable_cards())


def host_cards() -> list[Card]:
    """Also those that are withheld from this user or this container."""
    entries = [*_nodes().glob("*"), *_driver_path("sys/class/tenstorrent").glob("*")]
    names = {entry.name.removeprefix("tenstorrent!") for entry in entries}
    return [_card(node) for node in sorted(int(name) for name in names if name.isdecimal())]


def card_at(address: str) -> Card | None:
    return next((card for card in usable_cards() if card.address == address), None)


def card_count() -> int:
    """How many nodes the driver shows; none under an empty `TT_VISIBLE_DEVICES`."""
    if os.environ.get("TT_VISIBLE_DEVICES") == "":
        return 0
    return sum(node.name.isdecimal() for node in _nodes().glob("*"))


def driver_version() -> str | None:
    return _read(_driver_path("sys/module/tenstorrent/version"))
