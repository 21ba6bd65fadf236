"""The operands of one call on every chip of a mesh, as the reference of a collective sees them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.utils._pytree import tree_map, tree_map_only

from opvary.data.mesh import MeshShape, coordinates_of


@dataclass(frozen=True)
class MeshOperands:
    """A call's arguments on each chip, and the chip whose outputs are being computed.

    A collective works within groups of chips. `cluster_axis` is the axis of the mesh along which a group
    extends, and None makes one group of all the chips.
    """

    shape: MeshShape
    args: tuple[dict[str, Any], ...]  # by chip, row by row
    chip: int = 0

    def group(self, cluster_axis: int | None = None) -> list[int]:
        """Return the chips of this chip's group, in order."""
        chips = range(len(self.args))
        if cluster_axis is None:
            return list(chips)

        def across(chip: int) -> list[int]:
            coordinates = list(coordinates_of(chip, self.shape))
            del coordinates[cluster_axis]
            return coordinates

        return [chip for chip in chips if across(chip) == across(self.chip)]

    def rank(self, cluster_axis: int | None = None) -> int:
        """Return this chip's position in its group."""
        return self.group(cluster_axis).index(self.chip)

    def along(self, name: str, cluster_axis: int | None = None) -> list[Any]:
        """Return the argument `name` as each chip of this chip's group has it."""
        return [self.args[chip][name] for chip in self.group(cluster_axis)]

    def with_tensors(self, convert: Callable[[torch.Tensor], torch.Tensor]) -> MeshOperands:
        return replace(self, args=tree_map_only(torch.Tensor, convert, self.args))

    def stacked(self) -> dict[str, Any]:
        """Return the arguments with each tensor's shards stacked in a new first dimension."""

        def stack(first: Any, *others: Any) -> Any:
            if not isinstance(first, torch.Tensor):
                return first
            if first.is_meta:
                return first.new_empty(len(self.args), *first.shape)
            return torch.stack([first, *others])

        return tree_map(stack, *self.args)
