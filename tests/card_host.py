"""A host with cards, in a folder: the driver's files, and what UMD and tt-smi do with them.

It follows the sources of tt-kmd 2.5 on, of tt-umd, and of tt-smi 3.0 to 6.2. Run as a script, it is tt-smi.
"""

import os
import re
import shutil
import sys
from pathlib import Path

P150, P300 = "0x0040", "0x0044"
OTHER_JOB = "4242"

# UMD's wording in ttnn 0.76.0 and in 0.81.1
LOCK_WARNING = (
    f"Waiting for lock 'CHIP_IN_USE_0_PCIe' which is currently held by thread TID: 1, PID: {OTHER_JOB}"
)
KMD_LOCK_WARNING = "Waiting for KMD lock 20 on /dev/tenstorrent/0, which is currently held by another handle"


class Busy(Exception):
    """UMD blocks until the holder of the board ends. The text is what it logs meanwhile."""


class Host:
    """A fake host. Boards can be marked wedged, dead (no reset helps) or fading (gone once tt-smi starts)."""

    def __init__(self, root):
        self.root = str(root)
        self.nodes = f"{root}/dev/tenstorrent"

    def _write(self, path, text="", mode="w"):
        os.makedirs(os.path.dirname(f"{self.root}/{path}"), exist_ok=True)
        with open(f"{self.root}/{path}", mode) as file:
            file.write(text)

    def _read(self, path):
        return Path(self.root, path).read_text() if os.path.exists(f"{self.root}/{path}") else ""

    def fit(self, node, address, *, kind=P150, serial=None, withheld=False, lists_holders=True):
        """Install a board. A `withheld` board is on the host, but not in this container."""
        entry = f"sys/class/tenstorrent/tenstorrent!{node}"
        self._write(f"sys/bus/{address}/subsystem_device", kind)
        self._write(f"{entry}/tt_serial", serial or address)
        os.symlink(f"{self.root}/sys/bus/{address}", f"{self.root}/{entry}/device")
        if lists_holders:
            self._write(f"proc/driver/tenstorrent/{node}/pids")
        if not withheld:
            self._write(f"dev/tenstorrent/{node}", address)

    def describe(self, card, firmware, driver):
        self._write("sys/module/tenstorrent/version", driver)
        for node in self.present().values():
            self._write(f"sys/class/tenstorrent/tenstorrent!{node}/tt_card_type", card)
            self._write(f"sys/class/tenstorrent/tenstorrent!{node}/tt_fw_bundle_ver", firmware)

    def present(self):
        """Return the device nodes by address, in UMD's order."""
        return dict(
            sorted((self._read(f"dev/tenstorrent/{node}"), int(node)) for node in os.listdir(self.nodes))
        )

    def vanish(self, address):
        if (node := self.present().get(address)) is not None:
            os.remove(f"{self.nodes}/{node}")
            shutil.rmtree(f"{self.root}/sys/class/tenstorrent/tenstorrent!{node}")
            shutil.rmtree(f"{self.root}/proc/driver/tenstorrent/{node}", ignore_errors=True)

    def mark(self, state, address):
        self._write(f"{state}-{address}")

    def has(self, state, address):
        return os.path.exists(f"{self.root}/{state}-{address}")

    def unmark(self, state, address):
        if had := self.has(state, address):
            os.remove(f"{self.root}/{state}-{address}")
        return had

    def set_other_job(self, address, is_there):
        """Add or remove another job, which holds the node open and takes the board as soon as it is free."""
        (self.mark if is_there else self.unmark)("job", address)
        pids = f"proc/driver/tenstorrent/{self.present().get(address)}/pids"
        if os.path.exists(f"{self.root}/{pids}"):
            self._write(pids, f"{OTHER_JOB}\n" * is_there)

    def note(self, event):
        self._write("events", f"{event}\n", "a")

    def events(self, *kinds):
        return [line for line in self._read("events").splitlines() if line.startswith(kinds or "")]

    def visible(self, environment):
        present, given = list(self.present()), environment.get("TT_VISIBLE_DEVICES")
        if given is None:
            return present
        found = set()
        for word in filter(None, given.split(",")):
            if word.isdecimal():
                named = present[int(word) :][:1]
            else:
                named = [address for address in present if word in address]
            if not named:
                raise RuntimeError(f"TT_VISIBLE_DEVICES: {word} matches no device")
            found.update(named)
        return sorted(found)

    def open(self, environment):
        """Open every visible board, as ttnn does, and return the first."""
        boards = self.visible(environment)
        for address in boards:
            self.note(f"open {address}")
            if self.has("job", address):
                is_logged = environment.get("TT_LOGGER_LEVEL", "info").lower() in (
                    "trace",
                    "debug",
                    "info",
                    "warn",
                )
                raise Busy(environment.get("UMD_WARNING", LOCK_WARNING) * is_logged)
            if self.has("wedged", address):
                raise RuntimeError("Timeout waiting for physical cores to finish")
        is_half = len(boards) == 1 and self._read(f"sys/bus/{boards[0]}/subsystem_device") == P300
        if is_half and "p150_mesh_graph" not in environment.get("TT_MESH_GRAPH_DESC_PATH", ""):
            raise RuntimeError("a custom cluster needs TT_MESH_GRAPH_DESC_PATH")
        return boards[0]

    def tt_smi(self, words, environment):
        """Act as tt-smi, and return its exit status and its standard output, which includes its errors."""
        text = environment["TT_SMI_VERSION"]
        version = tuple(map(int, text.split(".")))
        if words == ["--version"]:
            return 0, text
        if "--no_reinit" in words and version < (3, 0, 21):
            return 2, "unrecognized arguments: --no_reinit"
        for address in self.present():
            if self.has("fading", address):
                self.vanish(address)
        try:
            seen = self.visible(environment if version >= (4, 2, 0) else {})
            named = [word for word in words[1:] if word[0] != "-"] if words[0] == "-r" else []
            boards = self._to_reset(named, seen, version) if "reset" in words[0] or words[0] == "-r" else []
        except RuntimeError as error:
            return 1, f"\x1b[91m{error}\x1b[0m"
        for address in boards:
            self.note(f"reset {address}" + " under another job" * self.has("job", address))
            if not self.has("dead", address):
                self.unmark("wedged", address)
        for address in () if "--no_reinit" in words else seen:
            self.note(f"open {address}")
        return 0, "done"

    def _to_reset(self, named, seen, version):
        if not named:
            return seen
        if version < (4, 2, 0):  # an integer is /dev/tenstorrent/N
            if not all(map(str.isdecimal, named)):
                raise RuntimeError(f"Invalid input: {named}")
            return [address for address, node in self.present().items() if str(node) in named]
        if not all(re.fullmatch(r"\d+|\w{4}:\w\w:\w\w\.\w", name) for name in named):
            raise RuntimeError(f"Invalid device target: {named}")
        matched = [address for place, address in enumerate(seen) if address in named or str(place) in named]
        return matched or seen  # what matches nothing is dropped, and an empty list is every board


if __name__ == "__main__":
    status, output = Host(os.environ["CARD_HOST"]).tt_smi(sys.argv[1:], os.environ)
    print(output)
    sys.exit(status)
