"""Ops that read or write where an index tensor says."""

import math

from opvary.data.tensor import Values
from opvary.ops.probes import scaled
from opvary.ops.record import Args, CustomProbe, ValueRule
from opvary.ops.table import aten


def _index_along_dim(kind: str) -> dict[str, ValueRule]:
    """Return the rule for an `index` into dimension `dim`. `kind` is "uniform" or "distinct"."""
    return {"index": lambda args, _: Values(kind, (0, (args["self"].shape or (1,))[args["dim"]]))}


def _index_list(kind: str) -> dict[str, ValueRule]:
    """Return the rule for a list of `indices`, each an index tensor or a mask."""

    def rule(args: Args, place: int) -> Values | None:
        indices = args["indices"]
        if indices[place].dtype in ("bool", "uint8"):
            return Values("uniform", (0, 1 if indices[place].dtype == "bool" else 2))
        dim = sum(len(index.shape) if index and index.dtype == "bool" else 1 for index in indices[:place])
        # Values that are added may share a place.
        return Values("uniform" if args.get("accumulate") else kind, (0, args["self"].shape[dim]))

    return {"indices": rule}


def _row_indices(args: Args, _: int) -> Values:
    return Values("uniform", (0, args["weight"].shape[0] if "weight" in args else args["num_weights"]))


def _class_indices(args: Args, _: int) -> Values:
    return Values("uniform", (0, args["num_classes"] if args["num_classes"] > 0 else 16))


def _sparse_coordinates(args: Args, _: int) -> Values:
    return Values("uniform", (0, min(args["size"][: args["sparse_dim"]], default=0)))


def _bag_offsets(args: Args, _: int) -> Values:
    """Return offsets that split the indices into bags of equal size."""
    bags, total = args["offsets"].numel, args["indices"].numel
    parts = max(bags - 1 if args.get("include_last_offset") else bags, 1)
    return Values("data", tuple(bag * total // parts for bag in range(bags)))


def _uneven_bags(args: Args) -> Args:
    """Return offsets that make the first bag empty and the last one long. The others hold one index each."""
    offsets, total = args["offsets"].clone(), args["indices"].numel()
    bags = len(offsets) - bool(args["include_last_offset"])
    offsets[:bags] = offsets.new_tensor([min(max(bag - 1, 0), total) for bag in range(bags)])
    return {"offsets": offsets} if bags > 1 else {}


def _repeated_terms(args: Args) -> tuple[float, ...]:
    """Return factors of ±1 for a product, which hundreds of others would overflow."""
    return (1.0, -1.0) if args.get("reduce") in ("prod", "multiply") else ()


aten("gather index_select", "exact", values=_index_along_dim("uniform"))
aten("index _unsafe_index", "exact", values=_index_list("uniform"))
aten("take", "exact", values={"index": lambda args, _: Values("uniform", (0, args["self"].numel))})
aten("take_along_dim masked_select masked_scatter nonzero _unique2", "exact")
aten("searchsorted", "exact", values={"sorted_sequence": Values("sorted", (-3, 3))})
aten("bucketize", "exact", values={"boundaries": Values("sorted", (-3, 3))})
aten("bincount", "compound", values={"self": Values("uniform", (0, 16))})
aten("one_hot", "exact", values={"self": _class_indices})
aten("_sparse_coo_tensor_with_dims_and_tensors", "exact", values={"indices": _sparse_coordinates})

# Writing twice to one place has no defined winner.
aten("scatter", "compound", values=_index_along_dim("distinct"))
aten("scatter.src", "exact")
aten("scatter.value", "fill")
aten("index_copy", "exact", values=_index_along_dim("distinct"))
aten("index_fill", "fill", values=_index_along_dim("distinct"))
_PUTS = "index_put _unsafe_index_put _index_put_impl"
aten(_PUTS, "exact", values=_index_list("distinct"), accumulates_if="accumulate")
aten("index_add scatter_add scatter_reduce", "compound", values=_index_along_dim("uniform"))
aten(
    "max_unpool2d max_unpool3d",
    "exact",
    values={"indices": lambda args, _: Values("distinct", (0, math.prod(args["output_size"])))},
)

aten("embedding", "exact", values={"indices": _row_indices})
aten("embedding_dense_backward", "reduction", values={"indices": _row_indices})
_BAGS: dict[str, ValueRule] = {"indices": _row_indices, "offsets": _bag_offsets}
aten("_embedding_bag _embedding_bag_forward_only", "reduction", values=_BAGS, unspecified={1, 2, 3})
aten(
    "_embedding_bag_per_sample_weights_backward",
    "compound",
    values=_BAGS | {"offset2bag": lambda args, _: Values("sorted", (0, args["grad"].shape[0]))},
)

aten("searchsorted bucketize", compares=True)
aten(f"index _unsafe_index take index_fill {_PUTS}", wraps=True)
aten(
    "embedding embedding_dense_backward _embedding_bag _embedding_bag_forward_only",
    special={"indices": "padding_idx"},
)
aten("embedding_dense_backward", is_sum=True)
aten("scatter_add", is_sum=True, source="src")
aten("index_add", is_sum=True, source="source", custom_probes=scaled("alpha", "source"))
aten(f"index_add scatter_add scatter_reduce {_PUTS}", linear=("self", "source", "src", "values"))
aten("scatter", accumulates_if="reduce")
aten("scatter scatter_reduce", repeated_terms=_repeated_terms)
aten(
    "_embedding_bag _embedding_bag_forward_only",
    custom_probes={"uneven": CustomProbe("empty, short and long bags", _uneven_bags)},
)
