"""A decorator for kernels whose result must not alias an argument.

ttnn returns its input when there is nothing to do, as for a repeat by ones, where torch makes a copy.
"""

import functools
from collections.abc import Callable
from typing import Any

import ttnn
from torch.utils._pytree import tree_leaves, tree_map_only

from opvary.kernel_api.registry import buffer_of


def clone_aliased_results(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a kernel so that any result that shares an argument's buffer is cloned."""

    @functools.wraps(function)
    def run(*args: Any, **keywords: Any) -> Any:
        input_buffers = {buffer_of(arg) for arg in tree_leaves(args) if isinstance(arg, ttnn.Tensor)} - {None}
        if (output := keywords.get("output_tensor")) is not None:
            input_buffers.discard(buffer_of(output))
        results = function(*args, **keywords)
        return tree_map_only(
            ttnn.Tensor,
            lambda result: ttnn.clone(result) if buffer_of(result) in input_buffers else result,
            results,
        )

    return run
