"""The boards that the `sim`, `dry` and `model` targets can stand for."""

from __future__ import annotations

from dataclasses import dataclass

from opvary.errors import UserError

GridSize = tuple[int, int]  # compute cores: (columns, rows)


@dataclass(frozen=True)
class BoardType:
    """One chip of a kind of board, with the cores that are left for programs under the default dispatch."""

    name: str
    chip: str
    grid: GridSize
    dram_banks: int

    def holds(self, grid: GridSize) -> bool:
        return grid[0] <= self.grid[0] and grid[1] <= self.grid[1]


# A p150 had this grid until its firmware turned two columns off. Older variation files may need it.
EARLY_P150 = BoardType("p150-13x10", "blackhole", (13, 10), 8)
DEFAULT_BOARDS = {
    "blackhole": BoardType("p150", "blackhole", (11, 10), 8),
    "wormhole": BoardType("n150", "wormhole", (8, 8), 12),
}
BOARD_TYPES = {
    board.name: board
    for board in (
        *DEFAULT_BOARDS.values(),
        BoardType("p100", "blackhole", (11, 10), 7),
        BoardType("n300", "wormhole", (8, 7), 12),
        EARLY_P150,
    )
}


def board_type(chip: str, name: str | None = None) -> BoardType:
    """Return the board of this name, or else the chip's default one."""
    board = BOARD_TYPES[name] if name else DEFAULT_BOARDS[chip]
    if board.chip != chip:
        raise UserError(f"--board {name} has a {board.chip} chip, and cannot be used with --arch {chip}")
    return board


def grid_text(grid: GridSize) -> str:
    return f"{grid[0]}x{grid[1]}"
