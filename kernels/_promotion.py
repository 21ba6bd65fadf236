"""torch's type promotion and broadcasting, which ttnn's elementwise ops leave to the caller."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import ttnn

from opvary import Decline, Meta

from ._movement import cast
from ._writing import Output, beside, into

Operand = Any  # a ttnn.Tensor, or a Python number where torch got one

_BROADCAST_RANK = 5  # ttnn broadcasts only over this many trailing dimensions
_NARROW_INTEGERS = (torch.uint8, torch.int8, torch.int16)
_WITHOUT_OUTPUT_TENSOR = (ttnn.fmod, ttnn.atan2, ttnn.hypot)
_INT32 = range(-(2**31), 2**31)


def is_float(dtype: Any) -> bool:
    return dtype in (ttnn.bfloat16, ttnn.float32, ttnn.bfloat8_b, ttnn.bfloat4_b)


def number(value: float, dtype: Any) -> float:
    """ttnn picks an overload by the Python type of a scalar, so it must match the tensor's."""
    if isinstance(value, complex):
        raise Decline("ttnn has no complex scalars")
    if is_float(dtype):
        return float(value)
    if int(value) not in _INT32:
        raise Decline(f"{value} does not fit ttnn's 32-bit integers")
    return int(value)


def filled(shape: Sequence[int], value: float, dtype: Any, device: Any, output: Output = None) -> ttnn.Tensor:
    writing = into(output, dtype, keyword="optional_tensor")
    return ttnn.full(
        list(shape), number(value, dtype), dtype=dtype, layout=ttnn.TILE_LAYOUT, device=device, **writing
    )


def broadcast(x: ttnn.Tensor, shape: Sequence[int]) -> ttnn.Tensor:
    """A tensor that really has this shape."""
    own = [1] * (len(shape) - len(x.shape)) + list(x.shape)
    if len(own) != len(x.shape):
        x = ttnn.reshape(x, own)
    if own == list(shape):
        return x
    return ttnn.repeat(x, [wanted if size == 1 else 1 for size, wanted in zip(own, shape, strict=True)])


def computing_dtype(meta: Meta, dtype: torch.dtype) -> Any:
    """ttnn stores uint8, but computes little in it."""
    return ttnn.int32 if dtype == torch.uint8 else meta.device_dtype(dtype)


def stored(x: ttnn.Tensor, meta: Meta) -> ttnn.Tensor:
    """In the output's dtype. Narrow integers are computed in 32 bits, and must wrap as torch's do."""
    dtype = meta.outputs[0].dtype
    if dtype in _NARROW_INTEGERS:
        limits, x = torch.iinfo(dtype), cast(x, ttnn.int32)
        x = ttnn.add(ttnn.bitwise_and(ttnn.subtract(x, limits.min), limits.max - limits.min), limits.min)
    return cast(x, meta.dtype)


def common_dtype(meta: Meta) -> torch.dtype:
    """What torch promotes the op's first two arguments to."""
    first, second, *_ = meta.args.values()
    return torch.result_type(first, second)


def promoted(meta: Meta, dtype: Any, *operands: Operand, casting: bool = True) -> list[Operand]:
    """The operands in one dtype, and in shapes that ttnn can broadcast to the output's."""
    outer = meta.shape[:-_BROADCAST_RANK]

    def convert(operand: Operand) -> Operand:
        if not isinstance(operand, ttnn.Tensor):
            return None if operand is None else number(operand, dtype)
        operand = cast(operand, dtype) if casting else operand
        if all(size == 1 for size in outer):
            return operand
        return broadcast(operand, outer + ([1] * _BROADCAST_RANK + list(operand.shape))[-_BROADCAST_RANK:])

    return [convert(operand) for operand in operands]


def last_call(
    function: Callable[..., Any], meta: Meta, output: Output, dtype: Any, *operands: Operand, **options: Any
) -> ttnn.Tensor:
    """The result in the output's dtype. ttnn writes `output` itself if it computes in that, which is `dtype`."""
    if meta.outputs[0].dtype not in _NARROW_INTEGERS and (writing := into(output, dtype, *operands)):
        options |= beside(output) if function in _WITHOUT_OUTPUT_TENSOR else writing
    return stored(function(*operands, **options), meta)


def promoting_call(
    function: Callable[..., Any],
    meta: Meta,
    output: Output,
    dtype: Any,
    *operands: Operand,
    mixes: bool = False,
    **options: Any,
) -> ttnn.Tensor:
    """`last_call` on operands in `dtype`. If the function `mixes` floats, those reach it in their own."""
    tensors = [it for it in operands if isinstance(it, ttnn.Tensor)]
    are_floats = all(it.is_floating_point() for it in meta.args.values() if isinstance(it, torch.Tensor))
    are_tiled = all(it.layout == ttnn.TILE_LAYOUT for it in tensors)
    if not (mixes and are_floats and are_tiled and len({it.dtype for it in tensors}) > 1):
        return last_call(function, meta, output, dtype, *promoted(meta, dtype, *operands), **options)
    # ttnn's result has the first operand's dtype, unless it is given a tensor to write.
    if not into(output, meta.dtype) and meta.dtype == ttnn.float32 != tensors[0].dtype:
        output = ttnn.empty(meta.shape, dtype=meta.dtype, layout=ttnn.TILE_LAYOUT, device=tensors[0].device())
    return last_call(
        function, meta, output, meta.dtype, *promoted(meta, dtype, *operands, casting=False), **options
    )


def unary(
    function: Callable[..., Any],
    meta: Meta,
    x: ttnn.Tensor,
    *args: Any,
    output: Output = None,
    **options: Any,
) -> ttnn.Tensor:
    """Call a ttnn function in the output's dtype."""
    x = cast(x, computing_dtype(meta, meta.outputs[0].dtype))
    return last_call(function, meta, output, x.dtype, x, *args, **options)


def binary(
    function: Callable[..., Any],
    meta: Meta,
    device: Any,
    x: Operand,
    y: Operand,
    output: Output = None,
    **options: Any,
) -> ttnn.Tensor:
    """Call a ttnn function in the operands' common dtype, or in the output's where that is wider."""
    dtype = computing_dtype(meta, torch.promote_types(common_dtype(meta), meta.outputs[0].dtype))
    if not isinstance(x, ttnn.Tensor):
        x = filled([], x, dtype, device)  # ttnn takes a scalar only in second place
    return promoting_call(function, meta, output, dtype, x, y, **options)


def truth(x: ttnn.Tensor, dtype: torch.dtype) -> ttnn.Tensor:
    """A tensor of this torch dtype as a bool."""
    if dtype == torch.bool:
        return x
    return cast(ttnn.nez(cast(x, ttnn.int32) if dtype == torch.uint8 else x), ttnn.bfloat16)
