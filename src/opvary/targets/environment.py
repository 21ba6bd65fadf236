"""The environment variables that make ttnn open each target."""

from __future__ import annotations

import hashlib
import os
import re
import shutil
from contextlib import suppress
from pathlib import Path

import yaml

from opvary.files import write_text
from opvary.targets.stack import CHIPS, Ttnn, file_hash, home, simulator_library

_TARGET_SWITCHES = ("TT_METAL_SIMULATOR", "TT_METAL_MOCK_CLUSTER_DESC_PATH")
_UNPACKER_HEADER = Path("tt_metal/tt-llk/tt_llk_wormhole_b0/common/inc/cunpack_common.h")
_DUMMY_UNPACK = re.compile(r"(TEN-3868.*\n(?:.*\n){0,4}?) *TT_UNPACR\(SrcA,.*;")
# chip: ttnn's name, board, board id, and the masks of the Tensix, Ethernet and PCIe parts that are off
_MOCK_BOARDS = {
    "blackhole": ("blackhole", "p150", 0x400_0000_0001, 0, 0x120, 2),
    "wormhole": ("wormhole_b0", "n150", 0x180_0000_0001, 1, 0, 0),
}


def environment(target: str, arch: str) -> dict[str, str]:
    """This process's environment, changed so that `ttnn.open_device` opens the target."""
    variables = dict(os.environ)
    ttnn = Ttnn.find()
    if target == "model" or ttnn is None:
        return variables
    for switch in _TARGET_SWITCHES:  # left over from elsewhere, one would pass a simulator off as a card
        variables.pop(switch, None)
    if target == "card" and variables.get("TT_LOGGER_LEVEL", "").lower() not in ("trace", "debug", "info"):
        variables["TT_LOGGER_LEVEL"] = "warning"  # only a warning says that another job holds the board
    variables.setdefault("TT_LOGGER_LEVEL", "error")
    variables.setdefault("LOGURU_LEVEL", "ERROR")
    if ttnn.own_sfpi is None and ttnn.sfpi is not None:
        variables["TT_METAL_RUNTIME_ROOT"] = str(_root_with_compiler(ttnn.root, ttnn.sfpi))
    if target != "card":
        variables.pop("TT_VISIBLE_DEVICES", None)
        variables.setdefault("TT_METAL_INSPECTOR_RPC", "0")  # workers would fight over its port
    if target == "sim":
        variables["TT_METAL_SIMULATOR"] = str(_simulator_beside_descriptor(ttnn, arch))
        variables["TT_METAL_SLOW_DISPATCH_MODE"] = "1"
        variables["TT_METAL_DISABLE_SFPLOADMACRO"] = "1"
        if header := simulated_header(ttnn, arch):
            root = Path(variables.get("TT_METAL_RUNTIME_ROOT", ttnn.root)).absolute()
            variables["TT_METAL_RUNTIME_ROOT"] = str(_root_with_header(root, header))
    if target == "dry":
        variables.pop("TT_METAL_SLOW_DISPATCH_MODE", None)  # with it, the mock has a larger grid than sim
        variables["TT_METAL_MOCK_CLUSTER_DESC_PATH"] = str(_mock_cluster(arch))
    return variables


def _folder_for(*parts: object) -> Path:
    folder = home() / "stacks" / hashlib.sha256(repr(parts).encode()).hexdigest()[:12]
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def _link(link: Path, target: Path) -> None:
    with suppress(FileExistsError):
        link.symlink_to(target)


def _root_with_compiler(root: Path, sfpi: Path) -> Path:
    """A mirror of ttnn's root with SFPI in it, so that ttnn's own folder is left alone."""
    mirror = _folder_for(str(root), str(sfpi))
    (mirror / "runtime").mkdir(exist_ok=True)
    for part in ("tt_metal", "ttnn", "runtime/hw"):
        _link(mirror / part, root / part)
    _link(mirror / "runtime/sfpi", sfpi)
    return mirror


def simulated_header(ttnn: Ttnn, arch: str) -> str | None:
    """Wormhole's unpacker header without its dummy instruction, if that is to be left out on the simulator.

    It follows each unpacking of 32-bit values, for a fault of the silicon (TEN-3868) that ttsim does not have.
    ttsim stops at it, so tt-metal's own CI deletes it too.
    """
    path = ttnn.root / _UNPACKER_HEADER
    if arch != "wormhole" or os.environ.get("OPVARY_KEEP_TEN_3868") or not path.is_file():
        return None
    edited, count = _DUMMY_UNPACK.subn(r"\1", path.read_text())
    return edited if count == 1 else None


def _root_with_header(root: Path, header: str) -> Path:
    """A mirror of the root in links, but for this one file."""
    mirror = _folder_for(str(root), header)
    for part in (*reversed(_UNPACKER_HEADER.parents[:-1]), _UNPACKER_HEADER):
        (mirror / part.parent).mkdir(exist_ok=True)
        for entry in (root / part.parent).iterdir():
            if entry.name != part.name:
                _link(mirror / part.parent / entry.name, entry)
    if not (mirror / _UNPACKER_HEADER).exists():
        write_text(mirror / _UNPACKER_HEADER, header)
    return mirror


def _simulator_beside_descriptor(ttnn: Ttnn, arch: str) -> Path:
    library = simulator_library(arch)
    assert library is not None
    if library.with_name("soc_descriptor.yaml").is_file():
        return library
    folder = _folder_for(str(ttnn.root), file_hash(library))
    _link(folder / "soc_descriptor.yaml", ttnn.root / "tt_metal/soc_descriptors" / CHIPS[arch].soc_descriptor)
    copy = folder / CHIPS[arch].library
    if not copy.exists():
        Path(shutil.copy(library, folder / f"{os.getpid()}.part")).replace(copy)
    return copy


def _mock_cluster(arch: str) -> Path:
    name, board, board_id, tensix, ethernet, pcie = _MOCK_BOARDS[arch]
    masks = {"dram": 0, "eth": ethernet, "pcie": pcie, "l2cpu": 0}
    harvesting = {f"{part}_harvesting_mask": mask for part, mask in masks.items()}
    cluster = {
        "arch": {0: name},
        "chips": {},
        "chip_unique_ids": {0: 1},
        "ethernet_connections": [],
        "chips_with_mmio": [{0: 0}],
        "harvesting": {0: {"noc_translation": True, "harvest_mask": tensix, **harvesting}},
        "boards": [[{"board_id": board_id}, {"board_type": board}, {"chips": [0]}]],
    }
    path = home() / "stacks" / f"mock-{arch}.yaml"
    write_text(path, yaml.safe_dump(cluster))
    return path
