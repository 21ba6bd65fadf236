"""The descriptors that tell tt-metal which chips a mock or simulated machine has, and how they are cabled."""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import count
from typing import Any

import yaml

from opvary.data.board_types import DEFAULT_BOARDS, BoardType
from opvary.data.mesh import MAX_CHIPS, MeshShape, coordinates_of

_TTNN_CHIPS = {"blackhole": "blackhole", "wormhole": "wormhole_b0"}
# UMD's type and id of each board, and the masks of its Tensix, DRAM, Ethernet and PCIe parts that are off
_MOCK_BOARDS = {
    "p150": ("p150", 0x400_0000_0001, 0xC0, 0, 0x120, 2),
    "p150-13x10": ("p150", 0x400_0000_0001, 0, 0, 0x120, 2),
    "p100": ("p100", 0x430_0000_0001, 0xC0, 8, 0x3FFF, 2),
    "n150": ("n150", 0x180_0000_0001, 1, 0, 0, 0),
    "n300": ("n150", 0x180_0000_0001, 3, 0, 0, 0),  # UMD would look for the second chip of an n300
}
# tt-metal routes between the ends of a row or a column only on a Galaxy, which it knows by these boards.
_GALAXY_BOARDS = {
    "blackhole": ("ubb_blackhole", 0x470_0000_0001),
    "wormhole": ("ubb_wormhole", 0x350_0000_0001),
}
_SIMULATED_CHANNELS = (14, 15)  # on which ttsim joins its first two Wormholes

Link = list[dict[str, int]]


def _grid_of(mesh: MeshShape) -> MeshShape:
    """Return how a mock mesh is cabled. As in a real machine, a line is folded so that its ends meet."""
    chips = math.prod(mesh)
    return (2, chips // 2) if 1 in mesh and chips > 2 and chips % 2 == 0 else mesh


def _is_galaxy(mesh: MeshShape) -> bool:
    return math.prod(mesh) == MAX_CHIPS and min(mesh) > 2


def _links_per_cable(arch: str, mesh: MeshShape) -> int:
    """Return the most that a collective's `num_links` can be, as in tt-metal's descriptors of real machines."""
    return 4 if arch == "wormhole" and _is_galaxy(mesh) else 2


def has_rings(mesh: MeshShape) -> bool:
    """Return whether the chips along each axis of a mock mesh form a ring."""
    return _grid_of(mesh) != mesh or _is_galaxy(mesh)


def mock_cluster(board: BoardType, mesh: MeshShape | None) -> str:
    """Return the cluster descriptor of one mock board, or of a mesh of them."""
    *_, tensix, dram, ethernet, pcie = _MOCK_BOARDS[board.name]
    masks = {"dram": dram, "eth": ethernet, "pcie": pcie, "l2cpu": 0}
    harvesting = {"harvest_mask": tensix} | {f"{part}_harvesting_mask": mask for part, mask in masks.items()}
    grid = mesh and _grid_of(mesh)
    return _cluster(board, grid, harvesting, list(_links(board.chip, grid)) if grid else [])


def simulated_cluster(mesh: MeshShape) -> str:
    """Return the cluster descriptor of two of the Wormholes in ttsim's eight-chip library."""
    links = [[{"chip": chip, "chan": channel} for chip in (0, 1)] for channel in _SIMULATED_CHANNELS]
    return _cluster(DEFAULT_BOARDS["wormhole"], mesh, {"harvest_mask": 0}, links)


def mesh_graph(arch: str, mesh: MeshShape) -> str:
    """Return the mesh graph descriptor of `mock_cluster`. tt-metal has none for most shapes."""
    kinds = "RING, RING" if _is_galaxy(mesh) else "LINE, LINE"
    return f"""mesh_descriptors {{
  name: "M0"
  arch: {_TTNN_CHIPS[arch].upper()}
  device_topology {{ dims: {list(_grid_of(mesh))} dim_types: [{kinds}] }}
  host_topology {{ dims: [1, 1] }}
  channels {{ count: {_links_per_cable(arch, mesh)} policy: RELAXED }}
}}
top_level_instance {{ mesh {{ mesh_descriptor: "M0" mesh_id: 0 }} }}
"""


def _cluster(board: BoardType, mesh: MeshShape | None, harvesting: dict[str, int], links: list[Link]) -> str:
    """Describe chips that each have a board and a PCIe link of their own."""
    board_type, first_id, *_ = _MOCK_BOARDS[board.name]
    if mesh and _is_galaxy(mesh):
        board_type, first_id = _GALAXY_BOARDS[board.chip]
    chips = range(math.prod(mesh or ()))
    positions = {}
    if mesh and board.chip == "wormhole":  # column, row, rack and shelf
        positions = {chip: [*reversed(coordinates_of(chip, mesh)), 0, 0] for chip in chips}
    cluster: dict[str, Any] = {
        "arch": dict.fromkeys(chips, _TTNN_CHIPS[board.chip]),
        "chips": positions,
        "chip_unique_ids": {chip: chip + 1 for chip in chips},
        "ethernet_connections": links,
        "chips_with_mmio": [{chip: chip} for chip in chips],
        "harvesting": {chip: {"noc_translation": True, **harvesting} for chip in chips},
        "boards": [
            [{"board_id": first_id + chip}, {"board_type": board_type}, {"chips": [chip]}] for chip in chips
        ],
    }
    return yaml.safe_dump(cluster)


def _links(arch: str, mesh: MeshShape) -> Iterator[Link]:
    """Cable each chip to the next along both axes and, in a Galaxy, the last to the first."""
    channels = [count() for _ in range(math.prod(mesh))]
    for chip in range(len(channels)):
        for axis, position in enumerate(coordinates_of(chip, mesh)):
            size, step = mesh[axis], math.prod(mesh[axis + 1 :])
            if position + 1 < size or _is_galaxy(mesh):
                neighbour = chip + ((position + 1) % size - position) * step
                for _ in range(_links_per_cable(arch, mesh)):
                    yield [{"chip": end, "chan": next(channels[end])} for end in (chip, neighbour)]
