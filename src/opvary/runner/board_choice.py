"""Choosing the board that a stored case needs, on the targets that can stand for any."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from opvary.data.board_types import BOARD_TYPES, DEFAULT_BOARDS, EARLY_P150, BoardType, GridSize, grid_text
from opvary.data.reason import Reason, make_reason
from opvary.data.tensor import Config, InvalidVariation
from opvary.data.variation import Variation, tensors_in
from opvary.ops import record_of
from opvary.ttnn_api.arguments import Extent, grid_extents, overload_for
from opvary.ttnn_api.signatures import fields_of


def board_for(variation: Variation, chip: str) -> BoardType:
    """Return the board that the case was recorded on or, if it does not say, one that has the cores it names."""
    recorded, default = variation.device, DEFAULT_BOARDS[chip]
    if recorded.grid:
        wanted = (recorded.chip, recorded.grid, recorded.dram_banks or default.dram_banks)
        boards = (board for board in BOARD_TYPES.values() if board.chip == chip)
        return next((board for board in boards if (chip, board.grid, board.dram_banks) == wanted), default)
    if chip != EARLY_P150.chip:
        return default
    needed = grid_needed(variation)
    return EARLY_P150 if EARLY_P150.holds(needed) and not default.holds(needed) else default


def note_on_board(variation: Variation) -> Reason:
    """Return the remark for a case that ran on the grid of an early p150."""
    needed, current = grid_needed(variation), DEFAULT_BOARDS[EARLY_P150.chip]
    grids = {"grid": grid_text(EARLY_P150.grid), "current": grid_text(current.grid)}
    if current.holds(needed):
        return make_reason("recorded_on_early_grid", **grids)
    return make_reason("needs_early_grid", needs=grid_text(needed), **grids)


def check_fits(variation: Variation, device: Any) -> None:
    """Raise `RuntimeError` if a call names cores that the open device lacks, as it would fail on a card.

    The simulated chip has those cores, and ttnn checks few grids itself.
    """
    size, needed = device.compute_with_storage_grid_size(), grid_needed(variation)
    if needed[0] > size.x or needed[1] > size.y:
        needs, has = f"a grid of {grid_text(needed)} cores", grid_text((size.x, size.y))
        raise RuntimeError(str(make_reason("beyond_board", needs=needs, board="the board", has=has)))


def grid_needed(variation: Variation) -> GridSize:
    """Return the smallest grid that holds every core named by the case and by its prelude."""
    calls = (variation, *variation.earlier_calls())
    extents = [extent for call in calls for extent in _extents(call) if not extent.is_dram]
    return max((extent.x for extent in extents), default=0), max((extent.y for extent in extents), default=0)


def _extents(call: Variation) -> Iterator[Extent]:
    with suppress(InvalidVariation):  # the case reports it when it runs
        if not record_of(call.op).uses_kernel:
            yield from grid_extents(overload_for(call.op, call.args, call.schema), call.args)
            return
        for spec in tensors_in(call.args):
            if isinstance(spec.memory, Config):
                yield from grid_extents(fields_of(spec.memory.type), spec.memory)
