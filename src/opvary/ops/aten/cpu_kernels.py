"""CPU kernels for ops that torch has only on a GPU, so that a call from such a model has a reference.

Importing this module registers them.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten


def _lstm_cell(
    input_gates: Tensor,
    hidden_gates: Tensor,
    cx: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the new hidden and cell states, and the activated gates."""
    gates = sum((bias for bias in (input_bias, hidden_bias) if bias is not None), input_gates + hidden_gates)
    admit, keep, candidate, emit = gates.chunk(4, 1)
    admit, keep, candidate, emit = admit.sigmoid(), keep.sigmoid(), candidate.tanh(), emit.sigmoid()
    cell = keep * cx + admit * candidate
    return emit * cell.tanh(), cell, torch.cat((admit, keep, candidate, emit), 1)


def _batch_norm(x: Tensor, *args: Any) -> tuple[Tensor, ...]:
    return (*aten.native_batch_norm(x, *args), x.new_empty(0, dtype=torch.uint8))


def _batch_norm_backward(x: Tensor, gradient: Tensor, *args: Any) -> Any:
    *statistics, epsilon, _reserve = args
    return aten.native_batch_norm_backward(gradient, x, *statistics, True, epsilon, [True, True, True])


def _flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    return_debug_mask: bool = False,
    *,
    scale: float | None = None,
) -> tuple[Any, ...]:
    """Compute flash attention. Only the first two outputs are meaningful on a CPU."""
    rows, keys, mask = query.shape[-2], key.shape[-2], None
    if is_causal and rows != keys:  # on a GPU, the last query sees the last key
        mask, is_causal = query.new_full((rows, keys), -torch.inf).triu(keys - rows + 1), False
    results = aten._scaled_dot_product_flash_attention_for_cpu(
        query, key, value, dropout_p, is_causal, attn_mask=mask, scale=scale
    )
    unused = [query.new_empty(0) for _ in range(5)]
    return (*results, *unused[:2], rows, keys, *unused[2:])


_KERNELS: dict[str, Callable[..., Any]] = {
    "_thnn_fused_lstm_cell": _lstm_cell,
    "cudnn_batch_norm": _batch_norm,
    "cudnn_batch_norm_backward": _batch_norm_backward,
    "_scaled_dot_product_flash_attention": _flash_attention,
}


_LIBRARY = torch.library.Library("aten", "IMPL")  # torch drops the kernels when this is collected
for _name, _kernel in _KERNELS.items():
    if not torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{_name}", "CPU"):
        _LIBRARY.impl(_name, _kernel, "CPU")
