"""Splitting and joining attention's heads, and rotary embeddings."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from opvary.data.tensor import TILE, Values
from opvary.ops.call import Unjudged
from opvary.ops.record import Args
from opvary.ops.ttnn.declare import X, is_sharded, taking, ttnn

_ANGLES = dict.fromkeys(("cos_cache", "sin_cache"), Values("uniform", (-1, 1)))


def _split_heads(fused: Tensor, heads: int, kv_heads: int | None) -> list[Tensor]:
    """Split [..., all heads × width] into a query, a key and a value, each [..., heads, width]."""
    counts = [heads, kv_heads or heads, kv_heads or heads]
    return list(fused.unflatten(-1, (sum(counts), -1)).split(counts, -2))


def _prefill_heads_reference(source: str) -> Any:
    """Make the reference for an op that splits the fused tensor named `source` into heads."""

    def reference(
        x: Tensor, kv: Any, heads: int, kv_heads: int | None, transposes_keys: bool, specs: Args
    ) -> list[Tensor]:
        if is_sharded(specs[source]):
            raise Unjudged(source, "the order of a sharded input's heads is not known")
        fused = x if kv is None else torch.cat([x, kv], -1)
        q, k, v = (
            part.transpose(1, 2)
            for part in _split_heads(fused.reshape(len(x), *fused.shape[-2:]), heads, kv_heads)
        )
        return [q, k.mT if transposes_keys else k, v]

    return reference


def _decode_heads(input_tensor: Tensor, num_heads: int, num_kv_heads: int | None) -> list[Tensor]:
    return _split_heads(input_tensor[0], num_heads, num_kv_heads)


def _concat_heads(x: Tensor) -> Tensor:
    return x.transpose(1, 2).flatten(2)


def _concat_decode_heads(input_tensor: Tensor, num_heads: int) -> Tensor:
    users = input_tensor[None, :, :, :num_heads].flatten(3)
    return functional.pad(users, (0, 0, 0, max(TILE - users.shape[2], 0)))


def _absent_users(args: Args) -> Tensor:
    """Return a mask of the rows that belong to no user. The documented output always has 32 rows."""
    users = args[X].shape[1]
    return torch.arange(max(users, TILE))[:, None] >= users


def _rotate_half(x: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return torch.cat([-second, first], -1)


def _rotary(input_tensor: Tensor, cos_cache: Tensor, sin_cache: Tensor, token_index: int | None) -> Tensor:
    rows = input_tensor.shape[-2]
    places = slice(rows) if token_index is None else slice(token_index, token_index + 1)
    rotated = (
        input_tensor * cos_cache[..., places, :] + _rotate_half(input_tensor) * sin_cache[..., places, :]
    )
    return rotated.to(input_tensor.dtype)


def rotary_llama(
    input_tensor: Tensor, cos_cache: Tensor, sin_cache: Tensor, trans_mat: Tensor, is_decode_mode: bool
) -> Tensor:
    """Compute Llama's rotary embedding, which multiplies each tile by `trans_mat`.

    In decode, each user has one row of angles and its own matrix.
    """
    x = input_tensor
    if is_decode_mode:
        cos, sin = (cache[:, : x.shape[1], :1] for cache in (cos_cache, sin_cache))
        matrix = trans_mat.reshape(-1, 1, TILE, TILE)[: x.shape[1]]
    else:
        cos, sin = (cache[:, :, : x.shape[2]] for cache in (cos_cache, sin_cache))
        matrix = trans_mat.reshape(trans_mat.shape[-2:])[:TILE, :TILE]
    rotated = (x.unflatten(-1, (-1, TILE)) @ matrix.to(x.dtype)).flatten(-2)
    return (x * cos + rotated * sin).to(x.dtype)


def pair_swap(given: Tensor) -> Tensor:
    """Return the `trans_mat` that models use, which turns each pair (a, b) into (-b, a)."""
    *_, height, width = given.shape
    rows, columns = torch.arange(height)[:, None] % TILE, torch.arange(width)
    return ((rows // 2 == columns // 2) * (columns - rows)).expand_as(given)


_COUNTS = ("num_heads", "num_kv_heads")
ttnn(
    "experimental.nlp_create_qkv_heads",
    taking(_prefill_heads_reference("input"), "input", "input_kv", *_COUNTS, "transpose_k_heads", "specs"),
    kind="exact",
)
ttnn(
    "transformer.split_query_key_value_and_split_heads",
    taking(_prefill_heads_reference(X), X, "kv_input_tensor", *_COUNTS, "transpose_key", "specs"),
    kind="exact",
)
ttnn("experimental.nlp_create_qkv_heads_decode", _decode_heads, kind="exact", ignores="overlap_qk_coregrid")
ttnn("experimental.nlp_concat_heads", taking(lambda x: _concat_heads(x)[:, None], X), kind="exact")
ttnn("transformer.concatenate_heads", taking(_concat_heads, X), kind="exact")
ttnn(
    "experimental.nlp_concat_heads_decode",
    _concat_decode_heads,
    kind="exact",
    unspecified_elements=_absent_users,
)
ttnn("experimental.rotate_half", taking(_rotate_half, "input"), kind="exact")
ttnn("experimental.rotary_embedding", _rotary, kind="compound", values=_ANGLES)
ttnn(
    "experimental.rotary_embedding_llama",
    rotary_llama,
    kind="compound",
    values=_ANGLES,
    related=lambda args: {"trans_mat": pair_swap(args["trans_mat"])},
)
