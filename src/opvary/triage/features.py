"""The properties of a case by which a boundary may be drawn. Importing this loads no torch."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from opvary.search.slots import SHAPE_ARGUMENTS
from opvary.variation import FLOAT_DTYPES, Config, TensorSpec, Variation, tensors_in


class Feature(NamedTuple):
    name: str
    is_size: bool = False  # so that being a multiple of something may matter
    obscurity: float = 0.0  # of two features that explain the same, the less obscure is named


Features = dict[Feature, Any]
BOARD = Feature("board")
OUTPUT_ELEMENTS = Feature("number of elements of the output", True, 0.5)
ELEMENTS = Feature("number of elements", True, 0.1)
_MAX_TENSORS = 6
_REPEATED_SIZES = ("N", "C", "HxW")  # group norm's, which only repeat its input's shape


def features_of(
    variation: Variation, output: tuple[int, ...] | None = None, board: str | None = None
) -> Features:
    """The first tensor's features are not named after it, so that different ops share them."""
    found: Features = {} if board is None else {BOARD: board}
    tensors = [
        (name if tensor is value else f"{name}[{place}]", tensor)
        for name, value in variation.args.items()
        for place, tensor in enumerate(tensors_in(value))
    ]
    for place, (name, tensor) in enumerate(tensors[:_MAX_TENSORS]):
        owner, obscurity = (f" of {name}", 0.2) if place else ("", 0.0)
        found.update(_of_shape(tensor.shape, owner, obscurity))
        found.update(_of_storage(tensor, owner, obscurity))
    if output is not None:
        found.update(_of_shape(output, " of the output", 0.4))
    if len(tensors) > 1:
        found[Feature("broadcasting", False, 0.3)] = len({tensor.shape for _, tensor in tensors}) > 1
        found[Feature("mixing of dtypes", False, 0.3)] = len({tensor.dtype for _, tensor in tensors}) > 1
    shape = tensors[0][1].shape if tensors else ()
    for name, value in variation.args.items():
        if name not in _REPEATED_SIZES:
            found.update(_of_argument(name, value, shape))
        if name in ("group", "groups") and type(value) is int and value > 0 and len(shape) > 1:
            found[Feature("channels per group", True, 0.35)] = shape[1] // value
    found.update({Feature(name, False, 0.1): value for name, value in variation.settings.to_json().items()})
    found[Feature("an earlier call")] = variation.before is not None
    return found


def measured_features(variation: Variation, board: str | None = None) -> Features:
    """With the output's shape, which takes torch."""
    from opvary.inputs import build_meta

    try:
        output = next(tuple(it.shape) for it in build_meta(variation).outputs() if it is not None)
    except Exception:  # it depends on the values, or the op is not defined here
        output = None
    return features_of(variation, output, board)


def _of_shape(shape: tuple[int, ...], owner: str, obscurity: float) -> Iterator[tuple[Feature, int]]:
    *outer, height, width = (1, 1, *shape)
    sizes = [
        ("last dimension", width, 0.0),
        ("second-to-last dimension", height, 0.1),
        ("number of elements", math.prod(shape), 0.1),
        ("number of rows", math.prod(outer) * height, 0.5),
        ("number of tiles", math.prod(outer) * -(-height // 32) * -(-width // 32), 0.5),
        ("batch (the product of the outer dimensions)", math.prod(outer), 0.6),
    ]
    sizes += [(f"dimension {dim}", size, 0.3) for dim, size in enumerate(shape[:-2])]
    for name, size, more in sizes:
        name = "channels (dimension 1)" if name == "dimension 1" else name
        yield Feature(name + owner, True, round(obscurity + more, 2)), size
    yield Feature(f"rank{owner}", False, obscurity + 0.3), len(shape)


def _of_storage(tensor: TensorSpec, owner: str, obscurity: float) -> Iterator[tuple[Feature, Any]]:
    values = {
        "dtype": tensor.dtype,
        "kind of dtype": "floating" if tensor.dtype in FLOAT_DTYPES else "integer or bool",
        "layout": tensor.layout or "the kernel's own",
        "memory": _memory_kind(tensor.memory),
        "tile padding": "untouched" if tensor.padding is None else "filled",
        "choice of values": "the default" if tensor.values is None else "the case's own",
    }
    for name, value in values.items():
        yield Feature(name + owner, False, obscurity + 0.1 * (name != "dtype")), value
    if isinstance(tensor.memory, Config):
        yield from _of_shards(tensor.memory, owner, obscurity)


def _memory_kind(memory: Any) -> str:
    return str(memory["memory_layout"]).lower() if isinstance(memory, Config) else memory or "dram"


def _of_shards(memory: Config, owner: str, obscurity: float) -> Iterator[tuple[Feature, Any]]:
    height, width = [1, 1, *memory.get("shard_shape", ())][-2:]
    cores = sum((x1 - x0 + 1) * (y1 - y0 + 1) for x0, y0, x1, y1 in memory.get("grid", ()))
    for name, size in {"shard width": width, "shard height": height, "number of cores": cores}.items():
        if cores:
            yield Feature(name + owner, True, round(obscurity + 0.15, 2)), size
    yield Feature(f"shard orientation{owner}", False, obscurity + 0.3), memory.get("orientation", "ROW_MAJOR")


def _of_argument(name: str, value: Any, shape: tuple[int, ...]) -> Iterator[tuple[Feature, Any]]:
    items = value if isinstance(value, list) else [value]
    if any(isinstance(item, TensorSpec) for item in items):
        yield (
            Feature(f"number of {name}" if items is value else name, False, 0.3),
            (len(items) if items is value else "a tensor"),
        )
    elif isinstance(value, Config) and value.type == "MemoryConfig":
        yield Feature(name, False, 0.1), _memory_kind(value)
        yield from _of_shards(value, f" of {name}", 0.2)
    elif isinstance(value, Config):
        yield Feature(name, False, 0.1), value.type
        for field, item in value.items():
            yield from _of_argument(f"{name}.{field}", item, shape)
    elif name in SHAPE_ARGUMENTS and all(type(item) is int for item in items):
        yield from _of_shape(tuple(items), f" of {name}", 0.3)
    elif name == "dim" and items and all(type(it) is int and -len(shape) <= it < len(shape) for it in items):
        dims = sorted(dim % len(shape) - len(shape) for dim in items)
        yield Feature("dim", False, 0.1), str(dims[0] if len(dims) == 1 else dims)
        yield Feature("size along dim", True, 0.15), math.prod(shape[dim] for dim in dims)
    else:
        yield (
            Feature(name, False, 0.1),
            items[0]
            if len(set(map(str, items))) == 1 and not isinstance(items[0], list | Config)
            else str(value),
        )
