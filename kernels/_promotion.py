"""torch's type promotion and broadcasting, which ttnn's elementwise ops leave to the caller."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import ttnn

from opvary import Decline, Meta

from ._movement import cast, is_empty
from ._writing import Output, memory_kwargs, output_kwargs

Operand = Any  # a ttnn.Tensor, or a Python number where torch got one

_BROADCAST_RANK = 5  # ttnn broadcasts only over this many trailing dimensions
_NARROW_INTEGERS = (torch.uint8, torch.int8, torch.int16)
_WITHOUT_OUTPUT_TENSOR = (ttnn.fmod, ttnn.atan2, ttnn.hypot)
_TERNARY = (ttnn.where, ttnn.addcmul, ttnn.addcdiv, ttnn.lerp, ttnn.clamp)  # these refuse empty tensors
_INT32_RANGE = range(-(2**31), 2**31)


def is_float(dtype: Any) -> bool:
    return dtype in (ttnn.bfloat16, ttnn.float32, ttnn.bfloat8_b, ttnn.bfloat4_b)


def to_scalar(value: float, dtype: Any) -> float:
    """Convert `value` to the Python type that matches `dtype`.

    ttnn chooses an overload by the Python type of a scalar, so it must match the tensor's.
    """
    if isinstance(value, complex):
        raise Decline("ttnn has no complex scalars")
    if is_float(dtype):
        return float(value)
    if int(value) not in _INT32_RANGE:
        raise Decline(f"{value} does not fit ttnn's 32-bit integers")
    return int(value)


def full(shape: Sequence[int], value: float, dtype: Any, device: Any, output: Output = None) -> ttnn.Tensor:
    """Return a tiled tensor filled with `value`, written into `output` if ttnn can do that."""
    if is_empty(shape):
        return ttnn.empty(list(shape), dtype=dtype, layout=ttnn.TILE_LAYOUT, device=device)
    out_kwargs = output_kwargs(output, dtype, keyword="optional_tensor")
    return ttnn.full(
        list(shape),
        to_scalar(value, dtype),
        dtype=dtype,
        layout=ttnn.TILE_LAYOUT,
        device=device,
        **out_kwargs,
    )


def broadcast(x: ttnn.Tensor, shape: Sequence[int]) -> ttnn.Tensor:
    """Return `x` repeated until it has `shape`."""
    aligned_shape = [1] * (len(shape) - len(x.shape)) + list(x.shape)
    if len(aligned_shape) != len(x.shape):
        x = ttnn.reshape(x, aligned_shape)
    if aligned_shape == list(shape):
        return x
    return ttnn.repeat(
        x, [wanted if size == 1 else 1 for size, wanted in zip(aligned_shape, shape, strict=True)]
    )


def computing_dtype(meta: Meta, dtype: torch.dtype) -> Any:
    """Return the ttnn dtype to compute in. uint8 becomes int32, since few ttnn ops support it."""
    return ttnn.int32 if dtype == torch.uint8 else meta.device_dtype(dtype)


def to_output_dtype(x: ttnn.Tensor, meta: Meta) -> ttnn.Tensor:
    """Cast `x` to the output's dtype, wrapping narrow integers around as torch does."""
    dtype = meta.outputs[0].dtype
    if dtype in _NARROW_INTEGERS:
        limits, x = torch.iinfo(dtype), cast(x, ttnn.int32)
        x = ttnn.add(ttnn.bitwise_and(ttnn.subtract(x, limits.min), limits.max - limits.min), limits.min)
    return cast(x, meta.dtype)


def from_counts(x: ttnn.Tensor, meta: Meta) -> ttnn.Tensor:
    """Turn the sums in `x` into zeros and ones if the output is boolean, since torch adds bools with `or`."""
    if meta.outputs[0].dtype != torch.bool or is_empty(x.shape):
        return x
    return ttnn.nez(ttnn.to_layout(x, ttnn.TILE_LAYOUT))


def require_floats(meta: Meta, operation: str) -> None:
    """Decline a call whose result is an integer, for an `operation` that ttnn computes only in floats."""
    if not next(output for output in meta.outputs if output is not None).is_floating_point():
        raise Decline(f"ttnn has no {operation} of integers")


def common_dtype(meta: Meta) -> torch.dtype:
    """Return the dtype to which torch promotes the op's first two arguments."""
    first, second, *_ = meta.args.values()
    return torch.result_type(first, second)


def promote_operands(meta: Meta, dtype: Any, *operands: Operand, casting: bool = True) -> list[Operand]:
    """Return the operands in `dtype`, and in shapes that ttnn can broadcast to the output's.

    With `casting=False`, tensors keep their dtypes.
    """
    outer = meta.shape[:-_BROADCAST_RANK]

    def convert(operand: Operand) -> Operand:
        if not isinstance(operand, ttnn.Tensor):
            return None if operand is None else to_scalar(operand, dtype)
        operand = cast(operand, dtype) if casting else operand
        if all(size == 1 for size in outer):
            return operand
        return broadcast(operand, outer + ([1] * _BROADCAST_RANK + list(operand.shape))[-_BROADCAST_RANK:])

    return [convert(operand) for operand in operands]


def final_call(
    function: Callable[..., Any], meta: Meta, output: Output, dtype: Any, *operands: Operand, **options: Any
) -> ttnn.Tensor:
    """Make a kernel's last ttnn call, and return the result in the output's dtype.

    `dtype` is the dtype that `function` computes in. If `output` has that dtype, ttnn writes into it
    directly.
    """
    if function in _TERNARY and is_empty(meta.shape):
        return full(
            meta.shape, 0, meta.dtype, next(x for x in operands if isinstance(x, ttnn.Tensor)).device()
        )
    if meta.outputs[0].dtype not in _NARROW_INTEGERS and (
        out_kwargs := output_kwargs(output, dtype, *operands)
    ):
        options |= memory_kwargs(output) if function in _WITHOUT_OUTPUT_TENSOR else out_kwargs
    return to_output_dtype(function(*operands, **options), meta)


def promoting_call(
    function: Callable[..., Any],
    meta: Meta,
    output: Output,
    dtype: Any,
    *operands: Operand,
    allow_mixed: bool = False,
    **options: Any,
) -> ttnn.Tensor:
    """Promote the operands to `dtype`, and pass them to `final_call`.

    With `allow_mixed`, `function` accepts tiled floats of different dtypes, so those are not cast.
    """
    tensors = [operand for operand in operands if isinstance(operand, ttnn.Tensor)]
    are_floats = all(arg.is_floating_point() for arg in meta.args.values() if isinstance(arg, torch.Tensor))
    are_tiled = all(tensor.layout == ttnn.TILE_LAYOUT for tensor in tensors)
    if not (allow_mixed and are_floats and are_tiled and len({tensor.dtype for tensor in tensors}) > 1):
        return final_call(function, meta, output, dtype, *promote_operands(meta, dtype, *operands), **options)
    # ttnn's result has the first operand's dtype, unless it is given a tensor to write.
    if not output_kwargs(output, meta.dtype) and meta.dtype == ttnn.float32 != tensors[0].dtype:
        output = ttnn.empty(meta.shape, dtype=meta.dtype, layout=ttnn.TILE_LAYOUT, device=tensors[0].device())
    return final_call(
        function,
        meta,
        output,
        meta.dtype,
        *promote_operands(meta, dtype, *operands, casting=False),
        **options,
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
    return final_call(function, meta, output, x.dtype, x, *args, **options)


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
        x = full([], x, dtype, device)  # ttnn takes a scalar only in second place
    return promoting_call(function, meta, output, dtype, x, y, **options)


def in_computing_dtype(x: ttnn.Tensor, meta: Meta) -> ttnn.Tensor:
    """Convert a reduction's input to the output's dtype, as torch does first. uint8 becomes int32."""
    source, dtype = meta.args["self"].dtype, meta.outputs[0].dtype
    return to_bool(x, source) if dtype == torch.bool else cast(x, computing_dtype(meta, dtype))


def from_computing_dtype(x: ttnn.Tensor, meta: Meta) -> ttnn.Tensor:
    """Convert a sum or a product of `in_computing_dtype` values to the output's dtype."""
    return to_output_dtype(from_counts(x, meta), meta)


def to_bool(x: ttnn.Tensor, dtype: torch.dtype) -> ttnn.Tensor:
    """Convert `x`, whose torch dtype is `dtype`, to a tensor of zeros and ones."""
    if dtype == torch.bool:
        return x
    return cast(ttnn.nez(cast(x, ttnn.int32) if dtype == torch.uint8 else x), ttnn.bfloat16)
