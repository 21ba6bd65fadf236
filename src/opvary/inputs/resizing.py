"""Resizing a variation of any op, and keeping a changed variation valid.

torch decides which sizes are tied and which calls are valid. What follows from the sizes, such as a view's
shape, a shard spec or an output tensor, is refitted. Nothing here runs a case.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain, combinations, islice
from typing import Any

import torch

from opvary.data.tensor import (
    BLOCK_FLOATS,
    FLOAT_DTYPES,
    TILE,
    Config,
    InvalidVariation,
    TensorSpec,
    reshaped,
)
from opvary.data.variation import Variation, tensors_in
from opvary.inputs.build import build_meta
from opvary.inputs.slots import Slot, element_count, slots_of, with_sizes
from opvary.inputs.validation import TorchValidator
from opvary.ops import canonical, record_of
from opvary.ops.placement import MEMORY_NAMES, requested_dtype, requested_layout

_MAX_TIE_CANDIDATES = 64
_SMALL_CASE = 2**14  # elements
_LARGEST_WINDOW = 7
_torch_refusal = TorchValidator()


# Validity


def validated(variation: Variation) -> Variation | None:
    """Return the variation as a new case: canonical, and credited to no model.

    Return None if torch refuses the call or an earlier call, or if the output is empty.
    """
    uncredited = replace(
        variation, calls=1, modules={}, baseline={}, notes=(), models={}, point=None, decode_calls=0
    )
    try:
        case = canonical(uncredited.with_prelude_in_id())
    except InvalidVariation:
        return None
    calls = [case, *(call for call in case.earlier_calls() if record_of(call.op).has_reference)]
    return case if all(_shapes_fit(call) and _torch_refusal(call) is None for call in calls) else None


def _shapes_fit(variation: Variation) -> bool:
    """Return whether the sizes suit the op and give it an output that is not empty."""
    if not record_of(variation.op).sizes_fit(variation.args) or _has_untiled_block_floats(variation):
        return False
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            call = build_meta(variation)
            outputs = call.outputs()
        # A ttnn op's reference may not read every count, such as `groups`, which must not be zero.
        if call.record.terms:
            call.record.terms(call.args)
    except Exception as error:  # with no meta function, only the call with values can tell
        return isinstance(error, NotImplementedError) or "meta" in str(error).lower()
    return any(output is not None and output.numel() for output in outputs)


def _has_untiled_block_floats(variation: Variation) -> bool:
    """Return whether a ttnn call has a row-major block-float tensor.

    ttnn has block floats only in tiles. A kernel is sent such a tensor as bfloat16 instead.
    """
    return record_of(variation.op).takes_placement and any(
        tensor.dtype in BLOCK_FLOATS and tensor.layout == "row_major" for tensor in tensors_in(variation.args)
    )


# Sizes


@dataclass(frozen=True)
class Size:
    """Slots that hold one number and must change together, such as a product's inner dimension.

    It stays valid for any variation that `resize` makes from the one in which it was found.
    """

    slots: tuple[Slot, ...]

    def of(self, variation: Variation) -> int:
        return slots_of(variation)[self.slots[0]]

    @property
    def is_tiled(self) -> bool:
        """Whether it is one of the last two dimensions of some tensor."""
        return any(slot.rank and slot.dim >= -2 for slot in self.slots)

    def __str__(self) -> str:
        return str(self.slots[0])


def free_sizes(variation: Variation) -> list[Size]:
    """Return the sizes that can change independently, found by asking torch which slots are tied."""
    if has_fixed_sizes(variation):
        return []
    values = slots_of(variation)
    sizes: list[Size] = []
    for slot, value in values.items():
        if any(slot in size.slots for size in sizes) or _is_derived(variation, slot, value):
            continue
        equal = [other for other in values if other != slot and values[other] == value]
        for tied in _tie_candidates(variation, slot, equal, value):
            doubled = with_sizes(variation, dict.fromkeys((slot, *tied), 2 * value))
            if _shapes_fit(refit(variation, doubled)):
                sizes.append(Size((slot, *tied)))
                break
    return sizes


def _is_derived(variation: Variation, slot: Slot, value: int) -> bool:
    """Return whether the size is computed from the others, as those of an output tensor are."""
    if not record_of(variation.op).takes_placement:
        return False
    return slots_of(refit(variation, with_sizes(variation, {slot: 2 * value}))).get(slot) == value


def _tie_candidates(
    variation: Variation, slot: Slot, equal: list[Slot], value: int
) -> Iterator[tuple[Slot, ...]]:
    """Yield the subsets of `equal` that may have to change with `slot`, the likeliest first."""
    if value == 1:  # changing one alone would turn the call into a broadcast
        yield tuple(other for other in equal if (other.dim, other.rank) == (slot.dim, slot.rank))
    elif record_of(variation.op).trusts_sizes:
        yield tuple(equal)
        return
    subsets = chain.from_iterable(combinations(equal, count) for count in range(len(equal) + 1))
    yield from islice(subsets, _MAX_TIE_CANDIDATES if value > 1 else 1 + len(equal))
    yield tuple(other for other in equal if other.dim == slot.dim)
    yield tuple(equal)


def resize(variation: Variation, changes: dict[Size, int]) -> Variation | None:
    """Return the variation with these sizes and all that follows from them, or None if torch refuses it."""
    wanted = {slot: value for size, value in changes.items() for slot in size.slots}
    return validated(refit(variation, with_sizes(variation, wanted)))


def small_copy(original: Variation, *, aligned: bool = False) -> Variation | None:
    """Return a copy of at most a few tiles, without earlier calls. It depends on `original` alone.

    A partly filled last tile stays as full as it was, unless `aligned` asks for whole tiles.
    """
    variation = validated(replace(original, prelude=()))
    if variation is None or (element_count(variation) <= _SMALL_CASE and not aligned):
        return variation
    sizes = sorted(free_sizes(variation), key=lambda size: -size.of(original))
    for size in sizes:
        value = size.of(variation)
        if value > TILE or (aligned and size.is_tiled and value > _LARGEST_WINDOW):
            least = TILE + value % TILE if size.is_tiled and not aligned else TILE
            variation = _first_valid_size(variation, size, [least, *_doublings(2 * least, below=value)[:7]])
    for size in sorted(sizes, key=lambda size: size.is_tiled):
        least, limit = (8, 8 * _SMALL_CASE) if size.is_tiled else (2, _SMALL_CASE)
        if element_count(variation) > limit:
            variation = _first_valid_size(variation, size, _doublings(least, below=size.of(variation)))
    return variation


def _doublings(first: int, *, below: int) -> list[int]:
    return [first << step for step in range(8) if first << step < below]


def _first_valid_size(variation: Variation, size: Size, values: list[int]) -> Variation:
    """Return the variation with the first of `values` that torch accepts for `size`, or else unchanged."""
    return next(filter(None, (resize(variation, {size: value}) for value in values)), variation)


# What follows from the sizes


def refit(old: Variation, new: Variation) -> Variation:
    """Update the arguments of `new` that follow from sizes or layouts in which it differs from `old`."""
    new = replace(new, args=new.args | record_of(new.op).dependent_arguments(old.args, new.args))
    args = new.args | _refitted_outputs(old, new)
    prelude = new.prelude
    if len(prelude) == len(old.prelude):
        pairs = zip(old.prelude, prelude, strict=True)
        prelude = tuple(replace(call, args=_reshard_all(was.args, call.args)) for was, call in pairs)
    return replace(new, args=_reshard_all(old.args, args), prelude=prelude)


def _reshard_all(old: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
    return {name: _reshard(old.get(name), value) for name, value in new.items()}


def _refitted_outputs(old: Variation, new: Variation) -> dict[str, Any]:
    """Return the output tensors and output shard specs of `new` that must change with its output."""
    names = [
        name
        for name, value in new.args.items()
        if name in record_of(new.op).output_arguments or (name in MEMORY_NAMES and Sharding.of(value))
    ]
    if not names or (output := output_spec(new)) is None:
        return {}
    old_output = output_spec(old)
    has_changed = old_output is not None and replace(old_output, dtype=output.dtype) != output
    refitted: dict[str, Any] = {}
    for name in names:
        value = new.args[name]
        if isinstance(value, TensorSpec):
            refitted[name] = reshaped(value, output.shape)
        elif has_changed and (sharding := Sharding.of(value)):
            refitted[name] = sharding.memory_for(output)
    return refitted


def _reshard(old: Any, new: Any) -> Any:
    """Cut the sharded tensors of an argument anew, where their shape or layout has changed."""
    if isinstance(new, list) and isinstance(old, list) and len(new) == len(old):
        return list(map(_reshard, old, new))
    if not isinstance(new, TensorSpec) or not isinstance(old, TensorSpec):
        return new
    sharding = Sharding.of(new.memory)
    if sharding is None or (old.shape, old.layout) == (new.shape, new.layout):
        return new
    return replace(new, memory=sharding.memory_for(new))


def meta_outputs(variation: Variation) -> list[torch.Tensor]:
    """Return the outputs on the meta device: none if there is no reference, or the arguments do not fit it."""
    try:
        return [output for output in build_meta(variation).outputs() if output is not None]
    except Exception:
        return []


def output_spec(variation: Variation) -> TensorSpec | None:
    """Describe the single output of a ttnn call. What the call leaves open follows its first operand."""
    preallocated = record_of(variation.op).output_arguments
    args = {name: value for name, value in variation.args.items() if name not in preallocated}
    outputs, first = meta_outputs(replace(variation, args=args)), next(tensors_in(args), None)
    if len(outputs) != 1 or first is None:
        return None
    (output,) = outputs
    is_index = first.dtype in FLOAT_DTYPES and not output.is_floating_point() and output.element_size() > 1
    dtype = requested_dtype(args) or ("uint32" if is_index else first.dtype)
    return TensorSpec(tuple(output.shape), dtype, layout=requested_layout(args) or first.layout)


def is_program_config(value: Any) -> bool:
    """Return whether this is a config that was computed for the call's own sizes and shards."""
    return isinstance(value, Config) and any(field.startswith(("per_core", "block_")) for field in value)


def has_fixed_sizes(variation: Variation) -> bool:
    """Return whether the call has a config, shard spec or output that cannot be refitted to other sizes."""
    args = variation.args
    outputs = [args[name] for name in record_of(variation.op).output_arguments if name in args]
    if any(tensors_in(outputs)) and output_spec(variation) is None:
        return True
    memories = [*args.values(), *(tensor.memory for tensor in tensors_in(args))]
    shard_specs = [memory for memory in memories if isinstance(memory, Config) and "shard_shape" in memory]
    return any(map(is_program_config, args.values())) or not all(map(Sharding.of, shard_specs))


def without_placement(variation: Variation) -> Variation:
    """Drop the program configs and shard specs, so that ttnn chooses them and any size will do."""

    def unshard(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(unshard, value))
        is_sharded = isinstance(value, TensorSpec) and isinstance(value.memory, Config)
        return replace(value, memory=None) if is_sharded else value

    args = {
        name: unshard(value)
        for name, value in variation.args.items()
        if name not in MEMORY_NAMES and not is_program_config(value)
    }
    return replace(variation, args=args)


@dataclass(frozen=True)
class Sharding:
    """A way to shard a tensor of any size, over at most `across` by `down` cores."""

    scheme: str  # HEIGHT, WIDTH or BLOCK
    across: int
    down: int = 1
    orientation: str = "ROW_MAJOR"
    corner: tuple[int, int] = (0, 0)

    @classmethod
    def of(cls, memory: Any) -> Sharding | None:
        """Return the sharding of a memory config, or None unless it has two-dimensional shards in L1."""
        if not isinstance(memory, Config) or "shard_shape" not in memory:
            return None
        scheme = memory["memory_layout"].removesuffix("_SHARDED")
        if scheme not in ("HEIGHT", "WIDTH", "BLOCK") or memory["buffer_type"] != "L1":
            return None
        x, y, last_x, last_y = memory["grid"][0]
        return cls(scheme, last_x - x + 1, last_y - y + 1, memory.get("orientation", "ROW_MAJOR"), (x, y))

    def memory_for(self, tensor: TensorSpec) -> Config:
        """Return the memory config for this tensor, on only the cores that get a shard."""
        *outer, height, width = (1, 1, *tensor.shape)
        row_parts, column_parts = self._parts()
        if tensor.layout == "row_major":  # its shards need not be whole tiles
            row_unit, column_unit = 1, TILE // 2 if column_parts > 1 else 1
        else:
            row_unit = column_unit = TILE
        height = math.prod(outer) * _round_up(height, row_unit)
        shard_height = _round_up(math.ceil(height / row_parts), row_unit)
        shard_width = _round_up(math.ceil(width / column_parts), column_unit)
        return Config(
            "MemoryConfig",
            memory_layout=f"{self.scheme}_SHARDED",
            buffer_type="L1",
            grid=self._grid(math.ceil(height / shard_height), math.ceil(width / shard_width)),
            shard_shape=[shard_height, shard_width],
            orientation=self.orientation,
        )

    def _parts(self) -> tuple[int, int]:
        """Return into how many parts the height and the width may be cut."""
        if self.scheme == "HEIGHT":
            return self.across * self.down, 1
        if self.scheme == "WIDTH":
            return 1, self.across * self.down
        return (self.across, self.down) if self.orientation == "COL_MAJOR" else (self.down, self.across)

    def _grid(self, rows: int, columns: int) -> list[list[int]]:
        """Return the core ranges that hold `rows` by `columns` shards."""
        x, y = self.corner
        if self.scheme == "BLOCK":
            across, down = (rows, columns) if self.orientation == "COL_MAJOR" else (columns, rows)
            return [[x, y, x + across - 1, y + down - 1]]
        full_rows, rest = divmod(rows * columns, self.across)
        ranges = []
        if full_rows:
            ranges.append([x, y, x + self.across - 1, y + full_rows - 1])
        if rest:
            ranges.append([x, y + full_rows, x + rest - 1, y + full_rows])
        return ranges

    def __str__(self) -> str:
        text = f"{self.scheme.lower()} shards on up to {self.across}x{self.down} cores"
        if self.orientation == "COL_MAJOR":
            text += " in column order"
        if any(self.corner):
            text += f" from core {self.corner}"
        return text


def _round_up(size: int, unit: int) -> int:
    return max(math.ceil(size / unit), 1) * unit
