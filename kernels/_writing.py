"""Helpers for passing ttnn the tensor that an in-place or `out` variant writes."""

from typing import Any, TypeAlias

import ttnn

Output: TypeAlias = ttnn.Tensor | None


def output_kwargs(
    output: Output, dtype: Any, *operands: Any, keyword: str = "output_tensor"
) -> dict[str, Any]:
    """Return the keyword argument that makes a ttnn call write its result into `output`.

    `dtype` is the result's dtype. The dict is empty if there is no `output`, or if ttnn cannot write it.
    """
    tensors = [tensor for tensor in (output, *operands) if isinstance(tensor, ttnn.Tensor)]
    if (
        output is None
        or output.dtype != dtype
        or any(tensor.layout != ttnn.TILE_LAYOUT for tensor in tensors)
    ):
        return {}
    return {keyword: output}


def memory_kwargs(output: Output) -> dict[str, Any]:
    """Return the `memory_config` argument that puts a result in the same kind of memory as `output`.

    This is for ttnn functions that take no output tensor.
    """
    return {} if output is None else {"memory_config": output.memory_config()}
