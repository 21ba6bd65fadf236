"""The environment in which ttnn opens each target, and its cache of compiled kernels."""

from __future__ import annotations

import glob
import hashlib
import itertools
import math
import os
import re
import shutil
import time
from contextlib import suppress
from pathlib import Path

from filelock import FileLock, Timeout

from opvary.data.board_types import BoardType, board_type
from opvary.data.mesh import MeshShape
from opvary.files import home, write_atomically
from opvary.targets.clusters import mesh_graph, mock_cluster, simulated_cluster
from opvary.targets.stack import CHIPS, TtnnInstall, file_hash, library_name, simulator_library

_TARGET_VARIABLES = ("TT_METAL_SIMULATOR", "TT_METAL_MOCK_CLUSTER_DESC_PATH")
_UNPACKER_HEADER = Path("tt_metal/tt-llk/tt_llk_wormhole_b0/common/inc/cunpack_common.h")
_DUMMY_UNPACK = re.compile(r"(TEN-3868.*\n(?:.*\n){0,4}?) *TT_UNPACR\(SrcA,.*;")
_LAST_CORE = "TT_METAL_CORE_GRID_OVERRIDE_TODEPRECATE"
_CLUSTER_FILE = "cluster_descriptor.yaml"
_FABRIC_START_MILLISECONDS = "300000"  # simulated routers need far longer than tt-metal allows
_WATCHER_PERIOD_SECONDS = "5"
_BINARY_SUFFIXES = (".o", ".elf")
_VOLATILE_FILES = "*.xip.elf"  # tt-metal rewrites these files on every use
_MIN_KERNEL_AGE_SECONDS = 60  # a live worker has finished writing any kernel that is older


def environment(
    target: str, arch: str, mesh: MeshShape | None = None, *, board: str | None = None, watcher: bool = False
) -> dict[str, str]:
    """Return a copy of this process's environment in which ttnn opens `target`: one chip, or a `mesh`.

    `board` names the board that `sim` and `dry` stand for, if it is not the chip's default one.
    """
    variables = dict(os.environ)
    ttnn = TtnnInstall.find()
    if target == "model" or ttnn is None:
        return variables
    for name in _TARGET_VARIABLES:  # a stale one would make `card` open a simulator
        variables.pop(name, None)
    if target == "card" and variables.get("TT_LOGGER_LEVEL", "").lower() not in ("trace", "debug", "info"):
        variables["TT_LOGGER_LEVEL"] = "warn"  # only a warning says that another job holds the board
    variables.setdefault("TT_LOGGER_LEVEL", "error")
    variables.setdefault("LOGURU_LEVEL", "ERROR")
    if ttnn.own_sfpi is None and ttnn.sfpi is not None:
        variables["TT_METAL_RUNTIME_ROOT"] = str(_root_with_compiler(ttnn.root, ttnn.sfpi))
    if watcher:
        variables["TT_METAL_WATCHER"] = _WATCHER_PERIOD_SECONDS
    # The watcher, and tt-triage on a hung card, read the kernels' debug information. It is most of the cache.
    if target != "card" and not variables.get("TT_METAL_WATCHER"):
        variables.setdefault("TT_METAL_RISCV_DEBUG_INFO", "0")
        variables.setdefault("TT_METAL_DISABLE_XIP_DUMP", "1")
    if target != "card":
        variables.pop("TT_VISIBLE_DEVICES", None)
        if board:
            variables.pop(_LAST_CORE, None)
        variables.pop("TT_MESH_GRAPH_DESC_PATH", None)  # it describes real boards
        variables.setdefault("TT_METAL_INSPECTOR_RPC", "0")  # workers would fight over its port
    if target == "sim":
        simulator = _simulator_beside_descriptor(ttnn, arch, mesh)
        variables["TT_METAL_SIMULATOR"] = str(simulator)
        if mesh:
            variables["TT_METAL_MOCK_CLUSTER_DESC_PATH"] = str(simulator.with_name(_CLUSTER_FILE))
            variables.setdefault("TT_METAL_FABRIC_ROUTER_SYNC_TIMEOUT_MS", _FABRIC_START_MILLISECONDS)
        variables = _simulated_board(board_type(arch, board), mesh) | variables
        variables["TT_METAL_SLOW_DISPATCH_MODE"] = "1"
        variables["TT_METAL_DISABLE_SFPLOADMACRO"] = "1"
        if header := simulated_header(ttnn, arch):
            root = Path(variables.get("TT_METAL_RUNTIME_ROOT", ttnn.root)).absolute()
            variables["TT_METAL_RUNTIME_ROOT"] = str(_root_with_header(root, header))
    if target == "dry":
        variables.pop("TT_METAL_SLOW_DISPATCH_MODE", None)  # with it, the mock has a larger grid than sim
        variables["TT_METAL_MOCK_CLUSTER_DESC_PATH"] = _descriptor_file(
            _CLUSTER_FILE, mock_cluster(board_type(arch, board), mesh)
        )
        if mesh:
            variables["TT_MESH_GRAPH_DESC_PATH"] = _descriptor_file("mesh.textproto", mesh_graph(arch, mesh))
    return variables


def _simulated_board(board: BoardType, mesh: MeshShape | None) -> dict[str, str]:
    """Return the variables that hide the parts of the simulated chip that this board lacks."""
    variables = {}
    # A Wormhole's grid depends on where the program puts its dispatch cores, so its rows are harvested instead.
    is_harvested = board.chip == "wormhole" and not mesh
    if not is_harvested:
        variables[_LAST_CORE] = f"{board.grid[0] - 1},{board.grid[1] - 1}"
    if is_harvested or board.dram_banks != board_type(board.chip).dram_banks:
        descriptor = mock_cluster(board, None)
        variables["TT_METAL_MOCK_CLUSTER_DESC_PATH"] = _descriptor_file(_CLUSTER_FILE, descriptor)
    return variables


def _folder_for(*parts: object) -> Path:
    """Create and return a folder under `OPVARY_HOME` that is named by a hash of `parts`."""
    folder = home() / "stacks" / hashlib.sha256(repr(parts).encode()).hexdigest()[:12]
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def _link(link: Path, target: Path) -> None:
    """Create a symbolic link, unless it already exists."""
    with suppress(FileExistsError):
        link.symlink_to(target)


def _root_with_compiler(root: Path, sfpi: Path) -> Path:
    """Return a mirror of ttnn's root that includes SFPI, leaving ttnn's own folder unchanged."""
    mirror = _folder_for(str(root), str(sfpi))
    (mirror / "runtime").mkdir(exist_ok=True)
    for part in ("tt_metal", "ttnn", "runtime/hw"):
        _link(mirror / part, root / part)
    _link(mirror / "runtime/sfpi", sfpi)
    return mirror


def simulated_header(ttnn: TtnnInstall, arch: str) -> str | None:
    """Return Wormhole's unpacker header without its dummy instruction, or None to use it unchanged.

    The instruction follows each unpacking of 32-bit values, to work around a hardware bug (TEN-3868) that
    ttsim does not have. ttsim stops at the instruction, so tt-metal's own CI deletes it too.
    """
    path = ttnn.root / _UNPACKER_HEADER
    if arch != "wormhole" or os.environ.get("OPVARY_KEEP_TEN_3868") or not path.is_file():
        return None
    edited, count = _DUMMY_UNPACK.subn(r"\1", path.read_text())
    return edited if count == 1 else None


def _root_with_header(root: Path, header: str) -> Path:
    """Return a mirror of `root`, made of links, in which the unpacker header holds `header`."""
    mirror = _folder_for(str(root), header)
    for part in (*reversed(_UNPACKER_HEADER.parents[:-1]), _UNPACKER_HEADER):
        (mirror / part.parent).mkdir(exist_ok=True)
        for entry in (root / part.parent).iterdir():
            if entry.name != part.name:
                _link(mirror / part.parent / entry.name, entry)
    if not (mirror / _UNPACKER_HEADER).exists():
        write_atomically(mirror / _UNPACKER_HEADER, header)
    return mirror


def _simulator_beside_descriptor(ttnn: TtnnInstall, arch: str, mesh: MeshShape | None) -> Path:
    """Return a path of the simulator library that has its descriptors in the same folder."""
    library = simulator_library(arch, mesh)
    assert library is not None
    descriptors = ["soc_descriptor.yaml", *([_CLUSTER_FILE] if mesh else [])]
    if all(library.with_name(name).is_file() for name in descriptors):
        return library
    cluster = [simulated_cluster(mesh)] if mesh else []
    folder = _folder_for(str(ttnn.root), file_hash(library), *cluster)
    _link(folder / "soc_descriptor.yaml", ttnn.root / "tt_metal/soc_descriptors" / CHIPS[arch].soc_descriptor)
    if cluster:
        write_atomically(folder / _CLUSTER_FILE, *cluster)
    copy = folder / library_name(arch, mesh)
    if not copy.exists():
        Path(shutil.copy(library, folder / f"{os.getpid()}.part")).replace(copy)
    return copy


def _descriptor_file(name: str, text: str) -> str:
    """Write a descriptor into a folder of its own, and return its path."""
    path = _folder_for(text) / name
    write_atomically(path, text)
    return str(path)


class CacheSlot:
    """A folder of compiled kernels that is kept between runs, and locked until `release`.

    Two live processes must not share tt-metal's cache, so each worker locks the first free numbered slot.
    """

    def __init__(self, target: str) -> None:
        given = os.environ.get("TT_METAL_CACHE")
        slots = (Path(given).absolute() / "opvary" if given else home() / "kernels") / target
        slots.mkdir(parents=True, exist_ok=True)
        for number in itertools.count():
            self.path = slots / str(number)
            self._lock = _slot_lock(self.path)
            with suppress(Timeout):
                self._lock.acquire()
                break
        self.path.mkdir(exist_ok=True)
        for other in slots.iterdir():
            if other.is_dir() and other != self.path:
                with suppress(OSError):  # skip a slot that cannot be read
                    self._copy_missing_from(other)

    def _copy_missing_from(self, other: Path) -> None:
        """Copy the firmware and the kernels that this slot lacks from another slot.

        A case may go to a different worker in each run, which should not have to compile it again.
        """
        try:
            with _slot_lock(other):
                self._copy(other, built_before=math.inf)
        except Timeout:  # its worker is alive, so take only what it is no longer writing
            self._copy(other, built_before=time.time() - _MIN_KERNEL_AGE_SECONDS)

    def _copy(self, other: Path, built_before: float) -> None:
        """Copy each missing kernel whose files are all older than `built_before`.

        Each copy is atomic, because tt-metal would load a partly written binary.
        """
        incoming = self.path / ".incoming"
        for missing in _builds_in(other) - _builds_in(self.path):
            kernel, destination = other / missing, self.path / missing
            shutil.rmtree(incoming, ignore_errors=True)
            with suppress(OSError):  # then it is compiled instead
                ignore = shutil.ignore_patterns(_VOLATILE_FILES)
                shutil.copytree(kernel, incoming, ignore=ignore, copy_function=_link_or_copy)
                files = (
                    path for path in kernel.rglob("*") if path.is_file() and not path.match(_VOLATILE_FILES)
                )
                if all(path.stat().st_mtime < built_before for path in files):
                    destination.parent.mkdir(parents=True, exist_ok=True)
                    incoming.rename(destination)

    def release(self) -> None:
        self._lock.release()


def _builds_in(slot: Path) -> set[str]:
    """Return a slot's firmware and kernels, as relative paths. They are too many to make a `Path` of each."""
    return {*glob.glob("*/firmware", root_dir=slot), *glob.glob("*/kernels/*/*", root_dir=slot)}


def _link_or_copy(source: str, destination: str) -> None:
    """Hard-link a binary, which tt-metal replaces and never edits, and copy any other file."""
    if source.endswith(_BINARY_SUFFIXES) and not source.endswith("_weakened.elf"):
        with suppress(OSError):  # a file system without links
            return os.link(source, destination)
    shutil.copy2(source, destination)


def _slot_lock(slot: Path) -> FileLock:
    return FileLock(slot.with_suffix(".lock"), timeout=0, thread_local=False)
