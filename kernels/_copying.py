"""ttnn hands back its input where there is nothing to do, as for a repeat by ones. torch makes a copy."""

import functools
from collections.abc import Callable
from typing import Any

import ttnn
from torch.utils._pytree import tree_leaves, tree_map_only

from opvary.kernel_api.registry import buffer_of


def copying(function: Callable[..., Any]) -> Callable[..., Any]:
    """The kernel, with a clone in place of any result that shares an argument's buffer."""

    @functools.wraps(function)
    def run(*args: Any, **keywords: Any) -> Any:
        given = {buffer_of(it) for it in tree_leaves(args) if isinstance(it, ttnn.Tensor)} - {None}
        if (output := keywords.get("output_tensor")) is not None:
            given.discard(buffer_of(output))
        results = function(*args, **keywords)
        return tree_map_only(
            ttnn.Tensor, lambda it: ttnn.clone(it) if buffer_of(it) in given else it, results
        )

    return run
