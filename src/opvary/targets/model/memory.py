"""Asking for sharded memory. Where a tensor lives changes no value, so nothing is laid out."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum

from opvary.targets.model.api import provide
from opvary.targets.model.types import MemoryConfig


@provide("CoreGrid")
@dataclass(frozen=True, kw_only=True)
class CoreGrid:
    x: int
    y: int

    @property
    def num_cores(self) -> int:
        return self.x * self.y


@provide("ShardStrategy")
class ShardStrategy(Enum):
    HEIGHT = "height_sharded"
    WIDTH = "width_sharded"
    BLOCK = "block_sharded"


provide("ShardOrientation")(Enum("ShardOrientation", "ROW_MAJOR COL_MAJOR"))


@provide("create_sharded_memory_config", on_device=False)
def create_sharded_memory_config(
    shape: Sequence[int],
    core_grid: CoreGrid,
    strategy: ShardStrategy,
    orientation: Enum | None = None,
    use_height_and_width_as_shard_shape: bool = False,
) -> MemoryConfig:
    return MemoryConfig(strategy.value)
