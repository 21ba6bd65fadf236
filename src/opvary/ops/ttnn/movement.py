"""Ops that rearrange values, or move them to another memory, layout or dtype."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from opvary.data.tensor import TILE, Values
from opvary.data.variation import tensors_in
from opvary.ops.call import Unjudged
from opvary.ops.record import POSITIVE, Args
from opvary.ops.ttnn.declare import X, like, taking, ttnn


def _identity_of(name: str) -> Any:
    """Make a reference that returns a copy of this argument."""
    return taking(torch.clone, name)


def _crop(x: Tensor, shape: Sequence[int], argument: str) -> Tensor:
    """Crop to `shape`. Raise `Unjudged`, naming `argument`, if the shape reaches into the tile padding."""
    x = x.reshape(*[1] * (len(shape) - x.ndim), *x.shape)
    if x.ndim != len(shape) or any(kept > size for kept, size in zip(shape, x.shape, strict=True)):
        raise Unjudged(argument, "it reaches into the padding of the tiles")
    return x[tuple(map(slice, shape))]


def _reshape(input_tensor: Tensor, shape: Any, logical_shape: Any, padded_shape: Any) -> Tensor:
    """Reshape the tensor. With a padded shape, the call may also turn the last rows or columns into padding."""
    if logical_shape is None or math.prod(logical_shape) == input_tensor.numel():
        return input_tensor.reshape(shape if logical_shape is None else logical_shape)
    if math.prod(padded_shape) == input_tensor.numel():
        input_tensor = input_tensor.reshape(padded_shape)
    elif list(padded_shape[:-2]) != list(input_tensor.shape[:-2]):
        raise Unjudged("padded_shape", "it regroups the padding of the tiles")
    return _crop(input_tensor, logical_shape, "logical_shape")


def _pads_only_storage(specs: Args) -> bool:
    """Return whether `pad` changes only the padded shape, as `output_padded_shape` does on the host."""
    return specs["padding"] is None and specs[X].memory == "host" and not any(specs["input_tensor_start"])


def _pad(
    input_tensor: Tensor,
    padding: Any,
    output_padded_shape: Any,
    input_tensor_start: Any,
    value: float,
    specs: Args,
) -> Tensor:
    if padding is None:
        if _pads_only_storage(specs):
            return input_tensor.clone()
        input_tensor = input_tensor.reshape(
            *[1] * (len(output_padded_shape) - input_tensor.ndim), *input_tensor.shape
        )
        places = zip(input_tensor_start, input_tensor.shape, output_padded_shape, strict=True)
        padding = [(start, whole - start - size) for start, size, whole in places]
    return functional.pad(input_tensor, [side for sides in reversed(padding) for side in sides], value=value)


def _slice(
    input_tensor: Tensor,
    starts: Any,
    ends: Any,
    steps: Any,
    slice_start: Any,
    slice_end: Any,
    slice_step: Any,
) -> Tensor:
    if isinstance(starts, Tensor):
        raise Unjudged("starts", "the bounds are a tensor")
    starts, ends = (slice_start, slice_end) if starts is None else (starts, ends)
    return input_tensor[tuple(map(slice, starts, ends, steps or slice_step or [1] * len(starts)))]


def _getitem(input_tensor: Tensor, slices: Any) -> Tensor:
    def index(item: Any) -> Any:
        if isinstance(item, Mapping):
            return slice(item.get("start"), item.get("stop"), item.get("step"))
        return ... if item == "..." else item

    return input_tensor[tuple(map(index, slices if isinstance(slices, list) else [slices]))]


def _concat(tensors: list[Tensor], dim: int, groups: int) -> Tensor:
    dim %= tensors[0].ndim
    return torch.cat([tensor.unflatten(dim, (groups, -1)) for tensor in tensors], dim + 1).flatten(
        dim, dim + 1
    )


def _unpad(input_tensor: Tensor, output_tensor_end: list[int]) -> Tensor:
    return _crop(
        input_tensor, [last + 1 for last in output_tensor_end[-input_tensor.ndim :]], "output_tensor_end"
    )


def _squeeze(input_tensor: Tensor, dim: Any) -> Tensor:
    return input_tensor.squeeze() if dim is None else input_tensor.squeeze(dim)


def _embedding(input_tensor: Tensor, weight: Tensor) -> Tensor:
    """Look up rows. `padding_idx` and `embeddings_type` only tell ttnn which rows to cache."""
    rows = weight.reshape(weight.shape[-2:])[input_tensor.long()]
    return rows if input_tensor.ndim == 1 else rows.reshape(len(rows), -1, weight.shape[-1])


def _row_indices(args: Args, _: int) -> Values:
    return Values("uniform", (0, 2 if args["embeddings_type"] == "BINARY" else args["weight"].shape[-2]))


def _cast(input_tensor: Tensor, input_dtype: str | None, specs: Args) -> Tensor:
    if input_dtype not in (None, specs[X].dtype):
        raise Unjudged("input_dtype", "it is not the tensor's own")
    return input_tensor.clone()


def _cast_values(args: Args, _: int) -> Values | None:
    """Keep values non-negative for a cast to an unsigned dtype, where a negative one has no defined result."""
    if str(args.get("dtype") or args.get("output_dtype")).startswith("uint"):
        return Values("uniform", (0, 200)) if "int" in args[X].dtype else POSITIVE
    return None


def _unread_padding(specs: Args, shape: Sequence[int]) -> tuple[str, str] | None:
    """Report tile padding as unchecked, for an op that must fill it. Only logical values are read back."""
    padded_shape = specs.get("output_tensor_shape") or shape
    if any(size % TILE for size in (1, 1, *shape)[-2:]) or math.prod(padded_shape) > math.prod(shape):
        return "the tile padding", "it is not read back"
    return None


def _unread_pad_value(default: float | None) -> Callable[[Args, Sequence[int]], tuple[str, str] | None]:
    """Return an `unchecked` rule for an op that fills a tiled output's padding if it is given a `pad_value`."""

    def unchecked(specs: Args, shape: Sequence[int]) -> tuple[str, str] | None:
        layout = specs.get("layout") or next(tensors_in(specs)).layout
        if specs["pad_value"] == default or specs.get("skip_padding_fill") or layout == "row_major":
            return None
        return _unread_padding(specs, shape)

    return unchecked


def _unread_host_padding(specs: Args, _: Sequence[int]) -> tuple[str, str] | None:
    return ("the padding", "it is not read back") if _pads_only_storage(specs) else None


_ZERO_PADDED: dict[str, Any] = {"ignores": "pad_value", "unchecked": _unread_pad_value(default=0)}
_MOVES = {"kind": "fill"}  # exact, unless the call asks for a narrower dtype
ttnn(
    "interleaved_to_sharded",
    _identity_of(X),
    ignores="grid shard_shape shard_scheme shard_orientation keep_l1_aligned",
    places_shards=True,
    **_MOVES,
)
ttnn("sharded_to_interleaved reshard", _identity_of(X), places_shards=True, **_MOVES)
ttnn("to_memory_config", _identity_of("tensor"), places_shards=True, **_MOVES)
ttnn("reallocate", _identity_of("tensor"), consumes=lambda _: ["tensor"], **_MOVES)
ttnn("move", _identity_of(X), consumes=lambda _: [X], **_MOVES)
ttnn("to_layout", _identity_of("tensor"), **_ZERO_PADDED, **_MOVES)
ttnn("clone", _identity_of("input"), may_alias=False, **_MOVES)
ttnn("tilize", _identity_of(X), ignores="use_low_perf tile", layout="tile", **_MOVES)
ttnn("tilize_with_zero_padding", _identity_of(X), layout="tile", unchecked=_unread_padding, **_MOVES)
ttnn(
    "tilize_with_val_padding",
    _identity_of(X),
    ignores="output_tensor_shape pad_value",
    layout="tile",
    unchecked=_unread_padding,
    **_MOVES,
)
ttnn("untilize", _identity_of(X), layout="row_major", **_MOVES)
ttnn("untilize_with_unpadding", _unpad, layout="row_major", **_MOVES)
ttnn("typecast", _cast, is_cast=True, **like("_to_copy") | {"values": {X: _cast_values}})
ttnn(
    "copy",
    taking(lambda source, into: source.to(into.dtype), "input_a", "input_b"),
    mutates=("input_b",),
    **_MOVES,
)

ttnn(
    "reshape",
    _reshape,
    kind="exact",
    ignores="pad_value reshape_tile_mode skip_padding_fill",
    unchecked=_unread_pad_value(default=None),
)
ttnn("view", taking(torch.reshape, X, "shape"), kind="exact")
ttnn("squeeze", _squeeze, kind="exact")
ttnn("unsqueeze", taking(torch.unsqueeze, X, "dim"), kind="exact")
ttnn("unsqueeze_to_4D", taking(lambda x: x.reshape(-1, *(1, 1, 1, *x.shape)[-3:]), "tensor"), kind="exact")
ttnn("permute", taking(torch.permute, X, "dims"), kind="exact", **_ZERO_PADDED)
ttnn("transpose", taking(torch.transpose, X, "dim1", "dim2"), kind="exact", **_ZERO_PADDED)
ttnn("slice", _slice, kind="exact", ignores="pad_value", unchecked=_unread_pad_value(default=None))
ttnn("Tensor.__getitem__", _getitem, kind="exact")
ttnn("split", taking(torch.split, X, "split_size", "dim"), kind="exact")
ttnn("chunk", taking(torch.chunk, X, "chunks", "dim"), kind="exact")
ttnn("concat", _concat, kind="exact")
ttnn("stack", taking(torch.stack, "input_tensors", "dim"), kind="exact")
ttnn("repeat", taking(Tensor.repeat, X, "repeat_dims"), kind="exact")
ttnn("repeat_interleave", taking(torch.repeat_interleave, X, "repeats", "dim"), kind="exact")
ttnn("expand", taking(Tensor.expand, X, "output_shape"), kind="exact")
ttnn(
    "roll",
    taking(lambda x, shifts, dim: x.roll(shifts, () if dim is None else dim), X, "shifts", "dim"),
    kind="exact",
)
ttnn("tril", taking(torch.tril, X, "diagonal"), kind="exact")
ttnn("triu", taking(torch.triu, X, "diagonal"), kind="exact")
ttnn("pad", _pad, kind="fill", unchecked=_unread_host_padding)
ttnn(
    "fill_implicit_tile_padding",
    _identity_of(X),
    ignores="fill_value",
    mutates=(X,),
    unchecked=_unread_padding,
    **_MOVES,
)

ttnn(
    "embedding",
    _embedding,
    kind="fill",
    ignores="padding_idx embeddings_type",
    values={X: _row_indices},
    special={X: "padding_idx"},
)
ttnn(
    "gather",
    taking(lambda x, dim, index: x.gather(dim, index.long()), "input", "dim", "index"),
    **like("gather", self="input", index="index"),
)
ttnn(
    "scatter",
    taking(lambda x, dim, index, src: x.scatter(dim, index.long(), src), "input", "dim", "index", "src"),
    **like("scatter.src", self="input", index="index"),
)
