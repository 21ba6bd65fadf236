"""Handing ttnn the tensor that an in-place or `out` spelling writes."""

from typing import Any, TypeAlias

import ttnn

Output: TypeAlias = ttnn.Tensor | None


def into(output: Output, dtype: Any, *operands: Any, keyword: str = "output_tensor") -> dict[str, Any]:
    """The keyword for a kernel's last call, whose result has `dtype`. Empty where ttnn cannot write `output`."""
    tensors = [it for it in (output, *operands) if isinstance(it, ttnn.Tensor)]
    if output is None or output.dtype != dtype or any(it.layout != ttnn.TILE_LAYOUT for it in tensors):
        return {}
    return {keyword: output}


def beside(output: Output) -> dict[str, Any]:
    """For a last call that takes no output tensor: its result can still lie in the same kind of memory."""
    return {} if output is None else {"memory_config": output.memory_config()}
