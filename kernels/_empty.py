"""A decorator for kernels whose ttnn calls refuse, or crash on, a tensor with no elements."""

import functools
from collections.abc import Callable
from typing import Any

import ttnn
from torch.utils._pytree import tree_leaves

from opvary import Meta

from ._movement import is_empty
from ._promotion import full

Kernel = Callable[..., Any]


def if_empty(*values: float) -> Callable[[Kernel], Kernel]:
    """Wrap a kernel that takes `meta`, so that it is not called if its first tensor has no elements.

    The outputs are then filled with `values`, one for each, of which the last applies to all that remain.
    """

    def decorate(function: Kernel) -> Kernel:
        @functools.wraps(function)
        def run(*args: Any, meta: Meta, **keywords: Any) -> Any:
            first = next(arg for arg in tree_leaves(args) if isinstance(arg, ttnn.Tensor))
            if not is_empty(first.shape):
                return function(*args, meta=meta, **keywords)
            fills = [*values, *[values[-1]] * len(meta.outputs)]
            results = [
                None
                if output is None
                else full(output.shape, fill, meta.device_dtype(output.dtype), first.device())
                for output, fill in zip(meta.outputs, fills, strict=False)
            ]
            return results[0] if len(results) == 1 else results

        return run

    return decorate
