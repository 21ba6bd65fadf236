"""Ops on each element."""

from opvary.targets.model.api import provide
from opvary.targets.model.tensor import Tensor
from opvary.targets.model.types import MemoryConfig


@provide("relu")
def relu(input_tensor: Tensor, *, memory_config: MemoryConfig | None = None) -> Tensor:
    return input_tensor.like(input_tensor.values.relu())
