"""Sums, means and maxima over bags of embeddings."""

from typing import Any

import ttnn

from opvary import Meta, kernel

from ._indexing import take_along
from ._movement import cast, joined, reshaped, sliced, tiles
from ._reducing import reduce

_SUM, _MEAN, _MAX = range(3)  # torch's modes


def _membership(offsets: ttnn.Tensor, bags: int, length: int) -> ttnn.Tensor:
    """Return a [bags, length] matrix that is 1 where a position in the indices belongs to a bag."""
    positions = ttnn.arange(0, length, 1, dtype=ttnn.int32, device=offsets.device())
    from_offset = ttnn.ge(tiles(reshaped(positions, [1, length])), reshaped(offsets, [offsets.shape[0], 1]))
    from_offset = cast(from_offset, ttnn.bfloat16)
    if from_offset.shape[0] == bags:  # the last bag runs to the end
        from_offset = joined([from_offset, ttnn.multiply(sliced(from_offset, 0, 0, 1), 0.0)], 0)
    return ttnn.subtract(sliced(from_offset, 0, 0, -1), sliced(from_offset, 0, 1, None))


@kernel("aten._embedding_bag.default", layout={"weight": "row_major"})
def embedding_bag(*values: Any, meta: Meta, compute_config: Any) -> list[ttnn.Tensor]:
    """Reduce each bag of embeddings. torch leaves the op's other three outputs to the backend."""
    args = dict(zip(meta.args, values, strict=True))
    indices, (bags, _) = args["indices"], meta.shape
    length, vectors = indices.shape[0], tiles(take_along(args["weight"], 0, indices))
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
