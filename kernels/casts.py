"""Casts and copies."""

from typing import Any

import torch
import ttnn

from opvary import Meta, kernel

from ._movement import cast
from ._promotion import Operand, broadcast, filled, stored, truth
from ._writing import Output, into


def _converted(x: ttnn.Tensor, source: torch.dtype, meta: Meta) -> ttnn.Tensor:
    if meta.outputs[0].dtype == torch.bool:
        return truth(x, source)
    return cast(x, meta.dtype) if source == meta.outputs[0].dtype else stored(x, meta)


# Whether a copy blocks means nothing to its values.
@kernel("aten._to_copy.default", "prims.convert_element_type.default")
def to_copy(x: ttnn.Tensor, *options: Any, meta: Meta) -> ttnn.Tensor:
    source, *_ = meta.args.values()
    converted = _converted(x, source.dtype, meta)
    return ttnn.clone(x) if converted is x else converted


@kernel("aten.copy.default", "aten.fill.Tensor")
def copy(
    x: ttnn.Tensor, source: Operand, non_blocking: bool = False, *, meta: Meta, output_tensor: Output = None
) -> ttnn.Tensor:
    _, described, *_ = meta.args.values()
    if not isinstance(source, ttnn.Tensor):
        value = bool(source) if meta.outputs[0].dtype == torch.bool else source
        return filled(meta.shape, value, meta.dtype, x.device(), output_tensor)
    source = _converted(broadcast(source, meta.shape), described.dtype, meta)
    is_writable = into(output_tensor, source.dtype, source)
    return ttnn.copy(source, output_tensor if is_writable else ttnn.empty_like(source))


@kernel("aten._local_scalar_dense.default")
def local_scalar(x: ttnn.Tensor) -> ttnn.Tensor:
    """Reading the one value back is the op, and the harness does that to every output."""
    return ttnn.reshape(x, [])
