"""Sums, means and maxima over bags of embeddings."""

from typing import Any

import ttnn

from opvary import Meta, kernel

from ._indexing import taken
from ._movement import cast, joined, reshaped, sliced, tiles
from ._reducing import reduce

_SUM, _MEAN, _MAX = range(3)  # torch's modes


def _membership(offsets: ttnn.Tensor, bags: int, length: int) -> ttnn.Tensor:
    """[bags, length]: whether each place of the indices belongs to each bag."""
    places = ttnn.arange(0, length, 1, dtype=ttnn.int32, device=offsets.device())
    after = ttnn.ge(tiles(reshaped(places, [1, length])), reshaped(offsets, [offsets.shape[0], 1]))
    after = cast(after, ttnn.bfloat16)
    if after.shape[0] == bags:  # the last bag runs to the end
        after = joined([after, ttnn.multiply(sliced(after, 0, 0, 1), 0.0)], 0)
    return ttnn.subtract(sliced(after, 0, 0, -1), sliced(after, 0, 1, None))


@kernel("aten._embedding_bag.default", layout={"weight": "row_major"})
def embedding_bag(*values: Any, meta: Meta, compute_config: Any) -> list[ttnn.Tensor]:
    """torch leaves its other three outputs to the back end."""
    args = dict(zip(meta.args, values, strict=True))
    indices, (bags, _) = args["indices"], meta.shape
    length, vectors = indices.shape[0], tiles(taken(args["weight"], 0, indices))
    members = cast(_membership(args["offsets"], bags, length), vectors.dtype)
    if args["padding_idx"] >= 0:
        counted = ttnn.ne(reshaped(indices, [1, length]), args["padding_idx"])
        members = ttnn.multiply(members, cast(counted, members.dtype))
    if args["per_sample_weights"] is not None:
        members = ttnn.multiply(members, args["per_sample_weights"])
    if args["mode"] == _SUM:
        return [ttnn.matmul(members, vectors, compute_kernel_config=compute_config)]
    sizes = reduce(ttnn.sum, members, -1, True, compute_config)
    if args["mode"] == _MEAN:
        results = ttnn.divide(ttnn.matmul(members, vectors, compute_kernel_config=compute_config), sizes)
    else:
        candidates = ttnn.where(
            reshaped(members, [bags, length, 1]), ttnn.unsqueeze(vectors, 0), float("-inf")
        )
        results = reduce(ttnn.max, candidates, 1, False, compute_config)
    return [ttnn.where(sizes, results, 0.0)]  # an empty bag gives zeros
