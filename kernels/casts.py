"""Casts and copies."""

from typing import Any

import torch
import ttnn

from opvary import Meta, kernel

from ._movement import cast
from ._promotion import Operand, broadcast, full, to_bool, to_output_dtype
from ._writing import Output, output_kwargs


def _convert(x: ttnn.Tensor, source: torch.dtype, meta: Meta) -> ttnn.Tensor:
    """Convert `x`, whose torch dtype is `source`, to the output's dtype."""
    if meta.outputs[0].dtype == torch.bool:
        return to_bool(x, source)
    return cast(x, meta.dtype) if source == meta.outputs[0].dtype else to_output_dtype(x, meta)


# Options such as `non_blocking` do not affect the values, so they are ignored.
@kernel("aten._to_copy.default", "prims.convert_element_type.default")
def to_copy(x: ttnn.Tensor, *options: Any, meta: Meta) -> ttnn.Tensor:
    source, *_ = meta.args.values()
    converted = _convert(x, source.dtype, meta)
    return ttnn.clone(x) if converted is x else converted


@kernel("aten.copy.default", "aten.fill.Tensor")
def copy(
    x: ttnn.Tensor, source: Operand, non_blocking: bool = False, *, meta: Meta, output_tensor: Output = None
) -> ttnn.Tensor:
    _, source_meta, *_ = meta.args.values()
    if not isinstance(source, ttnn.Tensor):
        value = bool(source) if meta.outputs[0].dtype == torch.bool else source
        return full(meta.shape, value, meta.dtype, x.device(), output_tensor)
    source = _convert(broadcast(source, meta.shape), source_meta.dtype, meta)
    is_writable = output_kwargs(output_tensor, source.dtype, source)
    return ttnn.copy(source, output_tensor if is_writable else ttnn.empty_like(source))


@kernel("aten._local_scalar_dense.default")
def local_scalar(x: ttnn.Tensor) -> ttnn.Tensor:
    """Return `x` as a scalar tensor. The harness reads every output back, which completes the op."""
    return ttnn.reshape(x, [])
