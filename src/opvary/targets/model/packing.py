"""How the ops of the matrix unit take their operands and hand back their results."""

import torch

from opvary.arithmetic.rounding import round_half_away, to_block_float
from opvary.ops.compute import Compute
from opvary.targets.model.api import NotModelled, require
from opvary.targets.model.tensor import Tensor
from opvary.targets.model.types import DataType, Layout


def packed(values: torch.Tensor, dtype: DataType, layout: Layout = Layout.TILE) -> Tensor:
    """Round `values` to `dtype` as the packer does, with ties away from zero."""
    if dtype.is_block:  # from bfloat16, ties are common, and add half a per cent to the gain
        values = to_block_float(round_half_away(values), dtype.value, ties_away=True)
    return Tensor(round_half_away(values) if dtype == DataType.BFLOAT16 else values, dtype, layout)


def tiled_floats(tensor: Tensor) -> torch.Tensor:
    """Return the values as float32, and refuse a tensor that is not floating-point and tiled."""
    require(tensor.dtype.is_float, f"the op does not take {tensor.dtype.value}")
    require(tensor.layout == Layout.TILE, "the tensor must be in the tile layout")
    return tensor.values.float()


def refuse_low_fidelity(compute: Compute | None) -> None:
    """Raise `NotModelled` for LoFi and HiFi2.

    This is for ops that are computed exactly here, which is close to the device only at a high fidelity.
    """
    if compute is not None and compute.fidelity in ("LoFi", "HiFi2"):
        raise NotModelled(f"the model does not know what {compute.fidelity} does to this op")
