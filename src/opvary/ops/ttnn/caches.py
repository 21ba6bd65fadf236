"""Writing keys and values into a cache. Each reference returns the cache as it should be afterwards."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from opvary.data.tensor import Values
from opvary.ops.call import Unjudged
from opvary.ops.record import Args, ValueRule
from opvary.ops.ttnn.declare import taking, ttnn

# Generated positions stay below this, since attention's work grows with them.
MAX_POSITION = 1024
_PRIME = 7919  # stepping by a prime visits every block once, out of order


def pages_for_each_user(table: str, cache: str) -> ValueRule:
    """Return a rule for a page table in which no two users share a block, while the cache has enough blocks."""

    def rule(args: Args, _: int) -> Values:
        (users, pages), blocks = args[table].shape, args[cache].shape[0]
        ranks = (page * users + user + 1 for user in range(users) for page in range(pages))
        return Values("data", tuple(rank * _PRIME % blocks for rank in ranks))

    return rule


def paged_position(table: str, cache: str) -> ValueRule:
    """Return a rule for positions that lie within each user's own pages."""

    def rule(args: Args, _: int) -> Values:
        blocks, _, places, _ = args[cache].shape
        if args.get(table) is not None:
            users, pages = args[table].shape
            places *= max(min(pages, blocks // users), 1)
        return Values("uniform", (0, min(places, MAX_POSITION)))

    return rule


def _check_distinct(blocks: Tensor) -> None:
    if len(blocks.unique()) < len(blocks):
        raise Unjudged("page_table", "two writes go to one block, and either may win")


def _update(cache: Tensor, token: Tensor, place: int, first_user: int) -> Tensor:
    """Write one token for each user. The cache is [users, heads, sequence, width].

    The token is [1, heads, users, width].
    """
    written = cache.clone()
    written[:, :, place] = token[0, :, first_user : first_user + len(cache)].transpose(0, 1)
    return written


def _fill(cache: Tensor, tokens: Tensor, user: int, place: int) -> Tensor:
    written = cache.clone()
    written[user, :, place : place + tokens.shape[2]] = tokens[0]
    return written


def _paged_update(
    cache_tensor: Tensor, input_tensor: Tensor, update_idxs: Any, update_idxs_tensor: Any, page_table: Any
) -> Tensor:
    """Write one token, [1, users, heads, width], for each user who is not at position -1."""
    written = cache_tensor.clone()
    if written.is_meta:
        return written
    positions = (
        torch.tensor(update_idxs) if update_idxs_tensor is None else update_idxs_tensor.flatten().long()
    )
    users = (positions[: input_tensor.shape[1]] >= 0).nonzero()[:, 0]
    blocks, places = users, positions[users]
    if page_table is not None:
        blocks, places = page_table[users, places // written.shape[2]].long(), places % written.shape[2]
        _check_distinct(blocks)
    written[blocks, :, places] = input_tensor[0, users, : written.shape[1]].to(written.dtype)
    return written


def _paged_fill(
    cache_tensor: Tensor, input_tensor: Tensor, page_table: Tensor, batch_idx_tensor: Any, batch_idx: int
) -> Tensor:
    written = cache_tensor.clone()
    if written.is_meta:
        return written
    users = [batch_idx] if batch_idx_tensor is None else batch_idx_tensor.flatten().tolist()
    pages = [tokens.split(written.shape[2], 1) for tokens in input_tensor]
    blocks = page_table[users, : len(pages[0])].flatten()
    _check_distinct(blocks)
    for block, page in zip(
        blocks.tolist(), (page for user_pages in pages for page in user_pages), strict=True
    ):
        written[block, :, : page.shape[1]] = page
    return written


def _distinct_blocks(args: Args, _: int) -> Values:
    return Values("distinct", (0, args["cache_tensor"].shape[0]))


def _distinct_users(args: Args, _: int) -> Values:
    return Values("distinct", (0, args["page_table"].shape[0]))


for _op, _place in (("update_cache", "update_idx"), ("kv_cache.update_cache_for_token_", "update_index")):
    ttnn(_op, taking(_update, "cache", "input", _place, "batch_offset"), kind="fill", mutates=("cache",))
for _op, _cache, _tokens, _user in (
    ("fill_cache", "cache_tensor", "input_tensor", "batch_idx"),
    ("kv_cache.fill_cache_for_user_", "cache", "input", "batch_index"),
):
    ttnn(_op, taking(_fill, _cache, _tokens, _user, "update_idx"), kind="fill", mutates=(_cache,))
ttnn(
    "experimental.paged_update_cache",
    _paged_update,
    kind="fill",
    mutates=("cache_tensor",),
    values={
        "page_table": pages_for_each_user("page_table", "cache_tensor"),
        "update_idxs_tensor": paged_position("page_table", "cache_tensor"),
    },
)
ttnn(
    "experimental.paged_fill_cache",
    _paged_fill,
    kind="fill",
    mutates=("cache_tensor",),
    values={"page_table": _distinct_blocks, "batch_idx_tensor": _distinct_users},
)
