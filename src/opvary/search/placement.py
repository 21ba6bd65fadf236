"""Shards and output tensors of a ttnn call, which must fit its tensors' sizes."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import torch

from opvary.inputs import build_meta
from opvary.ops.constraints import repaired
from opvary.ops.native import OUTPUT_NAMES
from opvary.ops.placement import MEMORY_NAMES, asked_dtype, asked_layout
from opvary.variation import FLOAT_DTYPES, Config, TensorSpec, Variation, tensors_in
from opvary.variation.tensor import BLOCK_FLOATS, TILE, reshaped


@dataclass(frozen=True)
class Sharding:
    """How to cut a tensor of any size, over at most this many cores."""

    scheme: str  # HEIGHT, WIDTH or BLOCK
    across: int
    down: int = 1
    orientation: str = "ROW_MAJOR"
    corner: tuple[int, int] = (0, 0)

    @classmethod
    def of(cls, memory: Any) -> Sharding | None:
        """None unless it is shards in L1, of two dimensions."""
        if not isinstance(memory, Config) or "shard_shape" not in memory:
            return None
        scheme, (x, y, last_x, last_y) = memory["memory_layout"].removesuffix("_SHARDED"), memory["grid"][0]
        if scheme not in ("HEIGHT", "WIDTH", "BLOCK") or memory["buffer_type"] != "L1":
            return None
        return cls(scheme, last_x - x + 1, last_y - y + 1, memory.get("orientation", "ROW_MAJOR"), (x, y))

    def memory_for(self, tensor: TensorSpec) -> Config:
        """On only the cores that get a shard. Those of a row-major tensor need not be whole tiles."""
        is_tiled, is_turned = tensor.layout != "row_major", self.orientation == "COL_MAJOR"
        *outer, height, width = (1, 1, *tensor.shape)
        sizes = math.prod(outer) * _rounded_up(height, TILE if is_tiled else 1), width
        cores, block = (
            self.across * self.down,
            (self.across, self.down) if is_turned else (self.down, self.across),
        )
        parts = {"HEIGHT": (cores, 1), "WIDTH": (1, cores), "BLOCK": block}[self.scheme]
        units = (TILE, TILE) if is_tiled else (1, 1 if parts[1] == 1 else TILE // 2)
        shard = [
            _rounded_up(-(-size // part), unit) for size, part, unit in zip(sizes, parts, units, strict=True)
        ]
        rows, columns = (-(-size // each) for size, each in zip(sizes, shard, strict=True))
        (x, y), used = self.corner, rows * columns
        if self.scheme == "BLOCK":
            across, down = (rows, columns) if is_turned else (columns, rows)
            grid = [[x, y, x + across - 1, y + down - 1]]
        else:
            whole, rest = divmod(used, self.across)
            grid = [[x, y, x + self.across - 1, y + whole - 1]] if whole else []
            grid += [[x, y + whole, x + rest - 1, y + whole]] if rest else []
        place = {"memory_layout": f"{self.scheme}_SHARDED", "buffer_type": "L1", "grid": grid}
        return Config("MemoryConfig", **place, shard_shape=shard, orientation=self.orientation)

    def __str__(self) -> str:
        turned = " in column order" if self.orientation == "COL_MAJOR" else ""
        start = f" from core {self.corner}" if any(self.corner) else ""
        return f"{self.scheme.lower()} shards on up to {self.across}x{self.down} cores{turned}{start}"


def _rounded_up(size: int, unit: int) -> int:
    return max(-(-size // unit), 1) * unit


def is_program(value: Any) -> bool:
    """A config that is worked out for the call's own sizes and shards, and fits no others."""
    return isinstance(value, Config) and any(field.startswith(("per_core", "block_")) for field in value)


def is_rigid(variation: Variation) -> bool:
    """Resizing it would make a call that is wrong by the caller's fault."""
    memories = [*variation.args.values(), *(it.memory for it in tensors_in(variation.args))]
    shards = [it for it in memories if isinstance(it, Config) and "shard_shape" in it]
    outputs = [
        variation.args[name] for name in OUTPUT_NAMES if variation.is_native and name in variation.args
    ]
    if any(tensors_in(outputs)) and output_of(variation) is None:
        return True
    return any(map(is_program, variation.args.values())) or not all(map(Sharding.of, shards))


def loosened(variation: Variation) -> Variation:
    """Without its programs and shards, so that ttnn chooses those and any size will do."""

    def loose(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(loose, value))
        is_sharded = isinstance(value, TensorSpec) and isinstance(value.memory, Config)
        return replace(value, memory=None) if is_sharded else value

    kept = {
        name: it for name, it in variation.args.items() if name not in MEMORY_NAMES and not is_program(it)
    }
    return replace(variation, args={name: loose(it) for name, it in kept.items()})


def is_placeable(variation: Variation) -> bool:
    """ttnn has block floats only in tiles. An ATen case sends them as bfloat16 instead."""
    tensors = tensors_in(variation.args) if variation.is_native else ()
    return not any(it.dtype in BLOCK_FLOATS and it.layout == "row_major" for it in tensors)


def meta_outputs(variation: Variation) -> list[torch.Tensor]:
    """Empty where there is no reference, or the arguments do not fit it."""
    try:
        return [it for it in build_meta(variation).outputs() if it is not None]
    except Exception:
        return []


def output_of(variation: Variation) -> TensorSpec | None:
    """The one tensor that a ttnn call makes, by its reference, as if it were like the first operand."""
    plain = replace(
        variation, args={name: it for name, it in variation.args.items() if name not in OUTPUT_NAMES}
    )
    outputs, first = meta_outputs(plain), next(tensors_in(plain.args), None)
    if len(outputs) != 1 or first is None:
        return None
    (made,) = outputs
    is_index = first.dtype in FLOAT_DTYPES and not made.is_floating_point() and made.element_size() > 1
    dtype = asked_dtype(plain.args) or ("uint32" if is_index else first.dtype)
    return TensorSpec(tuple(made.shape), dtype, layout=asked_layout(plain.args) or first.layout)


def refitted(old: Variation, new: Variation) -> Variation:
    """`new`, which is `old` with other sizes or layouts, with all that follows from those fitting again."""

    def fitted(before: Any, value: Any) -> Any:
        if isinstance(value, list) and isinstance(before, list) and len(value) == len(before):
            return list(map(fitted, before, value))
        sharding = Sharding.of(value.memory) if isinstance(value, TensorSpec) else None
        if sharding is None or not isinstance(before, TensorSpec):
            return value
        is_same = (before.shape, before.layout) == (value.shape, value.layout)
        return value if is_same else replace(value, memory=sharding.memory_for(value))

    new = repaired(old, new)
    args = dict(new.args)
    of_output = [
        name for name in args if name in OUTPUT_NAMES or (name in MEMORY_NAMES and Sharding.of(args[name]))
    ]
    if new.is_native and of_output and (made := output_of(new)):
        was = output_of(old)
        for name in of_output:
            if isinstance(args[name], TensorSpec):
                args[name] = reshaped(args[name], made.shape)
            elif (sharding := Sharding.of(args[name])) and was and replace(was, dtype=made.dtype) != made:
                args[name] = sharding.memory_for(made)
    return replace(new, args={name: fitted(old.args.get(name), value) for name, value in args.items()})
