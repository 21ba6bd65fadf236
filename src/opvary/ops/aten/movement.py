"""Ops that rearrange values, or make them from nothing. Views need no record, since torch tags them."""

import math
from collections.abc import Callable

from opvary.data.tensor import Values
from opvary.ops.record import Args
from opvary.ops.table import aten


def _resized_view(old: Args, new: Args) -> Args:
    """Return a view's new size after its input was resized, changing only one dimension if possible."""
    name = "size" if "size" in new else "shape"
    wanted, source = list(new[name]), new["self"]
    if -1 in wanted or source.shape == old["self"].shape or wanted != old[name]:
        return {}
    last = max(dim for dim, size in enumerate(source.shape) if size != old["self"].shape[dim])
    inner = math.prod(old["self"].shape[last + 1 :])
    order = sorted(range(len(wanted)), key=lambda dim: (math.prod(wanted[dim:]) <= inner, -dim))
    for dim in order:
        rest = math.prod(wanted) // wanted[dim]
        if source.numel % rest == 0:
            return {name: [*wanted[:dim], source.numel // rest, *wanted[dim + 1 :]]}
    return {name: [source.numel]}


def _resized_split(old: Args, new: Args) -> Args:
    """Return `split_sizes`, scaled to the resized input."""
    total, parts = new["self"].shape[new.get("dim", 0)], new["split_sizes"]
    scaled = [max(part * total // sum(parts), 1) for part in parts[:-1]]
    return {"split_sizes": [*scaled, total - sum(scaled)]}


def clamp_to_dim(name: str, dim: int, spare: int) -> Callable[[Args, Args], Args]:
    """Return a `follows` rule that keeps an argument between -size and size - `spare` of its dimension."""

    def rule(old: Args, new: Args) -> Args:
        size = new["self"].shape[new.get("dim", dim)]
        return {name: max(-size, min(new[name], size - spare))}

    return rule


def _count_pieces(args: Args) -> int:
    count = args.get("chunks", args.get("sections"))
    return int(count or args["self"].shape[args.get("dim", 0)] // max(args.get("split_size", 1), 1))


aten("view", "exact", follows=_resized_view, choices={"dtype": ()})
aten("_unsafe_view reshape", "exact", follows=_resized_view)
aten("split_with_sizes unsafe_split_with_sizes", "exact", follows=_resized_split)
aten("split unsafe_split chunk unsafe_chunk tensor_split unbind", "exact", pieces=_count_pieces)
aten("select", "exact", follows=clamp_to_dim("index", 0, 1))
aten("slice", "exact", follows=clamp_to_dim("start", 0, 1))
aten(
    "as_strided as_strided_scatter", "exact", reads_storage=True, choices={"stride": (), "storage_offset": ()}
)
aten("_reshape_alias", "exact", choices={"stride": ()})
aten("resize clone contiguous lift lift_fresh _local_scalar_dense", "exact")
aten("cat stack hstack vstack repeat tile flip fliplr flipud rot90 roll tril triu diag diag_embed", "exact")
aten(
    "slice_scatter select_scatter diagonal_scatter slice_backward select_backward diagonal_backward", "exact"
)
aten("im2col pixel_shuffle pixel_unshuffle channel_shuffle", "exact")
aten("reflection_pad1d reflection_pad2d reflection_pad3d", "exact")
aten("replication_pad1d replication_pad2d replication_pad3d", "exact")
aten("repeat_interleave", "exact", values={"repeats": Values("uniform", (1, 4))})
aten("constant_pad_nd", "fill")
# Where the forward op copied a value, these add up its copies.
aten("col2im unfold_backward reflection_pad1d_backward reflection_pad2d_backward", "compound")
aten("replication_pad1d_backward replication_pad2d_backward", "compound")
aten("col2im", linear=("self",))

aten("zeros zeros_like new_zeros zero ones ones_like new_ones eye tril_indices triu_indices", "exact")
aten("full full_like new_full fill scalar_tensor", "fill")
aten("arange", "basic", counts=("end",))
aten("iota", "basic")
aten("linspace", "compound")
aten("empty empty_like empty_strided empty_permuted new_empty new_empty_strided", "uninitialized")
aten("from_file save _print warn", is_pure=False)

aten("_to_copy copy clone", only_copies=True)
aten("_unsafe_view", only_reshapes=True)
aten("view_as_complex view_as_real", only_reshapes=True, pairs_elements=True)
aten("copy fill zero", overwrites=True)
