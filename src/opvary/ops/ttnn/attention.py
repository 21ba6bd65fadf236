"""Attention, in prefill and in decode, over whole and paged caches."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from opvary.data.tensor import Values
from opvary.ops.record import Args
from opvary.ops.ttnn.caches import MAX_POSITION, paged_position, pages_for_each_user
from opvary.ops.ttnn.declare import like, ttnn

_Q, _K, _V = "input_tensor_q", "input_tensor_k", "input_tensor_v"
_MASK = Values("choice", (0, 0, 0, -10000))


def _attention(
    q: Tensor, k: Tensor, v: Tensor, scale: float | None, bias: Any, visible: Tensor, sink: Any = None
) -> Tensor:
    """Compute attention over the `visible` keys. Tensors are [batch, heads, sequence, width].

    Neighbouring heads of `q` share one head of `k` and `v`.
    """
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    grouped = q.unflatten(1, (k.shape[1], -1))
    scores = (grouped.flatten(2, 3) @ k.mT.to(q.dtype)).reshape(*q.shape[:3], -1) * scale
    scores = (scores if bias is None else scores + bias).masked_fill(~visible, -math.inf).to(q.dtype)
    if sink is not None:  # one more score for each head, with no value behind it
        scores = torch.cat([scores, (sink * scale).to(q.dtype).expand(*scores.shape[:3], 1)], -1)
    weights = scores.softmax(-1)[..., : k.shape[2]]
    return (weights.reshape(*k.shape[:2], -1, k.shape[2]) @ v.to(q.dtype)).reshape(*q.shape[:3], -1)


def _visible_keys(positions: Tensor, keys: int, *, is_causal: bool, window: int | None) -> Tensor:
    """Return a mask of the keys that a query at each position attends to."""
    distance = positions[..., None] - torch.arange(keys, device=positions.device)
    if is_causal:
        return (distance >= 0) & (distance < (window or math.inf))
    return distance.abs() <= (window // 2 if window else math.inf)


def _prefill(
    input_tensor_q: Tensor,
    input_tensor_k: Tensor,
    input_tensor_v: Tensor,
    attn_mask: Any,
    is_causal: bool,
    scale: float | None,
    sliding_window_size: int | None,
    attention_sink: Any,
    output_concat_heads: bool | None,
) -> Tensor:
    positions = torch.arange(input_tensor_q.shape[2], device=input_tensor_q.device)
    visible = _visible_keys(
        positions, input_tensor_k.shape[2], is_causal=is_causal, window=sliding_window_size
    )
    heads = _attention(
        input_tensor_q, input_tensor_k, input_tensor_v, scale, attn_mask, visible, attention_sink
    )
    return heads.transpose(1, 2).flatten(2)[:, None] if output_concat_heads else heads


def _gather_pages(cache: Tensor, table: Tensor, length: int) -> Tensor:
    """Convert a paged cache, [blocks, heads, block size, width], to [users, heads, sequence, width]."""
    pages = table[:, : math.ceil(length / cache.shape[2])].long()
    return cache[pages].transpose(1, 2).flatten(2, 3)[:, :, :length]


def _chunked(
    input_tensor_q: Tensor,
    input_tensor_k: Tensor,
    input_tensor_v: Tensor,
    page_table_tensor: Tensor,
    chunk_start_idx: int | None,
    chunk_start_idx_tensor: Any,
    scale: float | None,
    sliding_window_size: int | None,
    attention_sink: Any,
) -> Tensor:
    if input_tensor_q.is_meta:
        return input_tensor_q.new_empty(*input_tensor_q.shape[:3], input_tensor_v.shape[-1])
    start = int(chunk_start_idx_tensor) if chunk_start_idx is None else chunk_start_idx
    end = start + input_tensor_q.shape[2]
    k, v = (_gather_pages(cache, page_table_tensor, end) for cache in (input_tensor_k, input_tensor_v))
    visible = _visible_keys(torch.arange(start, end), end, is_causal=True, window=sliding_window_size)
    return _attention(input_tensor_q, k, v, scale, None, visible, attention_sink)


def _current_positions(args: Args) -> Tensor | None:
    """Return each user's position in decode, or None if the call is not causal."""
    if not args["is_causal"]:
        return None
    given = args.get("cur_pos_tensor")
    positions = torch.tensor(args["cur_pos"]) if given is None else given.flatten().long()
    return positions[: args[_Q].shape[1]]


def _decode(
    input_tensor_q: Tensor,
    input_tensor_k: Tensor,
    input_tensor_v: Tensor,
    page_table_tensor: Any,
    is_causal: bool,
    attn_mask: Any,
    cur_pos: Any,
    cur_pos_tensor: Any,
    scale: float | None,
    sliding_window_size: int | None,
) -> Tensor:
    """Compute one decode step. The query is [1, users, heads, width], and the mask [users, 1, heads, keys]."""
    q, k, v = input_tensor_q.permute(1, 2, 0, 3), input_tensor_k, input_tensor_v
    if q.is_meta:
        return q.new_empty(*input_tensor_q.shape[:3], v.shape[-1])
    positions = _current_positions(
        {_Q: input_tensor_q, "is_causal": is_causal, "cur_pos": cur_pos, "cur_pos_tensor": cur_pos_tensor}
    )
    length = k.shape[2] * (1 if page_table_tensor is None else page_table_tensor.shape[1])
    if positions is None:
        positions = torch.full([len(q)], length - 1)
    length = max(min(int(positions.max()) + 1, length), 1)
    if page_table_tensor is None:
        k, v = (cache[:, :, :length].expand(len(q), -1, -1, -1) for cache in (k, v))
    else:
        k, v = (_gather_pages(cache, page_table_tensor[: len(q)], length) for cache in (k, v))
    visible = _visible_keys(
        positions.clamp_min(0)[:, None, None], length, is_causal=True, window=sliding_window_size
    )
    bias = None if attn_mask is None else attn_mask.transpose(1, 2)[:, : q.shape[1], :, :length]
    return _attention(q, k, v, scale, bias, visible).permute(2, 0, 1, 3)


def _skipped_users(args: Args) -> Tensor | None:
    """Return a mask of the users at position -1, for which ttnn documents that it computes nothing."""
    positions = _current_positions(args)
    return None if positions is None else (positions < 0)[:, None, None]


def _position_values(args: Args, _: int) -> Values:
    return Values("uniform", (0, min(args[_K].shape[2], MAX_POSITION)))


def _work(args: Args) -> int:
    return int(2 * args[_Q].numel * args[_K].shape[-2])


def _paged_work(args: Args) -> int:
    return int(
        2 * args[_Q].numel * min(args[_K].shape[-2] * args["page_table_tensor"].shape[-1], MAX_POSITION)
    )


_FACTS: dict[str, Any] = {
    "kind": "attention",
    "ignores": "program_config share_cache",
    "attention_operands": (_Q, _K, "attn_mask"),
    "defaults": like("scaled_dot_product_attention")["defaults"],
}
_SDPA = "scaled_dot_product_attention"
ttnn(f"transformer.{_SDPA}", _prefill, values={"attn_mask": _MASK}, work=_work, **_FACTS)
ttnn(
    f"transformer.chunked_{_SDPA}",
    _chunked,
    values={
        "page_table_tensor": pages_for_each_user("page_table_tensor", _K),
        "chunk_start_idx_tensor": Values("fill", (0,)),
    },
    work=_paged_work,
    **_FACTS,
)
ttnn(
    f"transformer.{_SDPA}_decode",
    _decode,
    values={"attn_mask": _MASK, "cur_pos_tensor": _position_values},
    unspecified_elements=_skipped_users,
    work=_work,
    **_FACTS,
)
ttnn(
    f"transformer.paged_{_SDPA}_decode",
    _decode,
    values={
        "attn_mask": _MASK,
        "page_table_tensor": pages_for_each_user("page_table_tensor", _K),
        "cur_pos_tensor": paged_position("page_table_tensor", _K),
    },
    unspecified_elements=_skipped_users,
    work=_paged_work,
    **_FACTS,
)
