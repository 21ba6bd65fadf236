"""Moving tensors to the device and back, and reading a call's arguments again after it returns."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import torch

from opvary.data.mesh import MeshShape
from opvary.data.tensor import (
    BLOCK_FLOATS,
    BLOCK_WIDTH,
    HOST_DTYPES,
    TILE,
    Config,
    TensorSpec,
    round_up,
    to_number,
)
from opvary.data.variation import operand_name
from opvary.kernel_api.registry import Decline, buffer_of
from opvary.ops.call import as_tensor
from opvary.runner.worker.tracing import Tracer, unmarked
from opvary.ttnn_api.convert import rebuild
from opvary.ttnn_api.mesh import set_placement
from opvary.verdict.effects import labelled_arguments
from opvary.verdict.metrics import differs, same_bits
from opvary.verdict.observation import Effects

# ttnn's logical ops refuse uint8, so a bool travels as bfloat16 zeros and ones.
_DEVICE_DTYPES = {
    torch.bool: "bfloat16",
    torch.uint8: "uint8",
    torch.int8: "int32",
    torch.int16: "int32",
    torch.int32: "int32",
    torch.int64: "int32",
    torch.float16: "bfloat16",
    torch.bfloat16: "bfloat16",
    torch.float32: "float32",
    torch.float64: "float32",
}
_HOST_DTYPES = {"BFLOAT16": torch.bfloat16} | dict.fromkeys(
    ("FLOAT32", "BFLOAT8_B", "BFLOAT4_B"), torch.float32
)
# ttnn takes a padding value as a float32, which would round int32's maximum up and out of range.
_INTEGER_PADDING = dict.fromkeys(("int16", "int32", "int64"), (-(2**31), 2**31 - 128)) | {"int8": (-128, 127)}
_INTEGER_PADDING |= {"uint8": (0, 2**8 - 1), "uint16": (0, 2**16 - 1), "uint32": (0, 2**31 - 128)}
_SHARD_GRIDS = {"height_sharded": (4, 1), "width_sharded": (1, 4), "block_sharded": (2, 2)}


@dataclass(frozen=True)
class Transfer:
    """Uploads and downloads the tensors of one case. On a mesh, a torch tensor holds the shards, stacked by chip."""

    ttnn: Any
    device: Any
    tracer: Tracer
    block_floats: bool
    dtypes: frozenset[str] = frozenset()  # those that the case names
    mesh: MeshShape | None = None
    keeps_int8: bool = False  # for a ttnn call. A kernel gets int32, which every release of ttnn has.

    def device_dtype(self, dtype: torch.dtype) -> Any:
        """Return the ttnn dtype that holds a torch dtype in this case."""
        if dtype not in _DEVICE_DTYPES:
            raise Decline(f"ttnn has no dtype for {dtype}")
        holder = str(dtype).removeprefix("torch.")
        named = self.dtypes - {"uint16", "uint32"} if holder in self.dtypes else self.dtypes
        held = max((name for name in named if HOST_DTYPES.get(name) == holder), default=None)
        return getattr(self.ttnn, held or _DEVICE_DTYPES[dtype])

    def upload(self, tensor: torch.Tensor, spec: TensorSpec, layout: str) -> Any:
        """Upload a tensor as `spec` describes it. A meta tensor becomes one of its size with arbitrary contents."""
        uploaded = self._upload(tensor, spec, layout)
        if self.mesh:
            set_placement(self.ttnn, uploaded, spec.placement, self.mesh)
        return uploaded

    def _upload(self, tensor: torch.Tensor, spec: TensorSpec, layout: str) -> Any:
        ttnn = self.ttnn
        if tensor.dtype not in _DEVICE_DTYPES:
            raise Decline(f"ttnn has no dtype for {tensor.dtype}")
        is_on_host = "host" in (layout, spec.memory)
        if layout != "host":
            layout = spec.layout or layout
        name = "int8" if self.keeps_int8 and spec.dtype == "int8" else _DEVICE_DTYPES[tensor.dtype]
        # Block floats exist only in tiles. Elsewhere their values, already rounded, travel as bfloat16.
        uses_spec_dtype = spec.dtype in HOST_DTYPES and (layout == "tile" or spec.dtype not in BLOCK_FLOATS)
        dtype = getattr(ttnn, spec.dtype if uses_spec_dtype else name)
        ttnn_layout = ttnn.TILE_LAYOUT if layout == "tile" else ttnn.ROW_MAJOR_LAYOUT
        placement = (
            {} if is_on_host else {"device": self.device, "memory_config": self._memory_config(spec, layout)}
        )
        if spec.padded_shape:
            return self._upload_padded(tensor, spec, layout)
        if layout == "tile" and _padding_shares_exponents(spec) and not tensor.is_meta:
            return self._upload_padded(tensor, replace(spec, padded_shape=_in_whole_tiles(spec)), layout)
        if spec.tile:
            placement["tile"] = ttnn.Tile(list(spec.tile))
        elif tensor.is_meta and placement:
            shape = tensor.shape[1:] if self.mesh else tensor.shape
            return ttnn.empty(list(shape), dtype=dtype, layout=ttnn_layout, **placement)
        host_dtype = getattr(torch, name)  # uint32 travels as the int32 of the same bits
        if tensor.is_meta:
            values = torch.zeros(tensor.shape, dtype=host_dtype)
        else:
            values = tensor.to(host_dtype).contiguous()
        if spec.padding is not None and layout == "tile" and tensor.numel():
            padded_dtype = name if spec.dtype == "int8" else spec.dtype
            placement["pad_value"] = _padding_value(padded_dtype, to_number(spec.padding))
        if self.mesh:
            return self._upload_shards(values, dtype=dtype, layout=ttnn_layout, **placement)
        return ttnn.from_torch(values, dtype=dtype, layout=ttnn_layout, **placement)

    def _upload_shards(
        self, values: torch.Tensor, device: Any = None, memory_config: Any = None, **form: Any
    ) -> Any:
        """Give each chip its own values, which none of ttnn's mesh mappers does for every shape."""
        ttnn = self.ttnn
        shards = [ttnn.from_torch(shard, **form) for shard in values]
        on_host = ttnn.from_host_shards(shards, ttnn.MeshShape(*self.mesh or ()))
        return on_host if device is None else ttnn.to_device(on_host, device, memory_config=memory_config)

    def _upload_padded(self, tensor: torch.Tensor, spec: TensorSpec, layout: str) -> Any:
        """Upload a tensor with more padding than its layout needs, which only a reshape can produce."""
        ttnn, padded = self.ttnn, spec.padded_shape or ()
        padding = _padding_value(spec.dtype, to_number(spec.padding or 0))
        whole = tensor.new_full((len(tensor), *padded) if self.mesh else padded, padding)
        shape = (1,) * (len(padded) - len(spec.shape)) + spec.shape
        if _padding_shares_exponents(spec):
            blocks: tuple[Any, ...] = (
                ...,
                *map(slice, shape[:-1]),
                slice(round_up(shape[-1], BLOCK_WIDTH)),
            )
            whole[blocks] = 0
        filled: tuple[Any, ...] = (..., *map(slice, shape))
        whole[filled] = tensor.reshape(whole[filled].shape)
        placed = self._upload(whole, replace(spec, shape=padded, padded_shape=None), layout)
        return ttnn.reshape(placed, ttnn.Shape(list(spec.shape)), ttnn.Shape(list(padded)))

    def _memory_config(self, spec: TensorSpec, layout: str) -> Any:
        """Return the tensor's memory config, choosing a shard shape if the variation names only a strategy."""
        ttnn = self.ttnn
        if isinstance(spec.memory, Config):
            return rebuild(ttnn, "MemoryConfig", spec.memory)
        if spec.memory is None or spec.memory == "l1":
            return ttnn.L1_MEMORY_CONFIG if spec.memory else ttnn.DRAM_MEMORY_CONFIG
        *outer, height, width = (1, 1, *spec.shape)
        rows = math.prod(outer) * (-(-height // 32) * 32 if layout == "tile" else height)
        wanted = _SHARD_GRIDS[spec.memory]
        shard = [
            max(-(-size // (32 * parts)), 1) * 32 for size, parts in zip((rows, width), wanted, strict=True)
        ]
        down, across = (max(-(-size // each), 1) for size, each in zip((rows, width), shard, strict=True))
        if layout != "tile" and spec.memory == "height_sharded":
            shard[1] = width
        if layout != "tile" and spec.memory == "width_sharded":
            shard[0] = rows
        return ttnn.create_sharded_memory_config(
            shard,
            ttnn.CoreGrid(y=down, x=across),
            getattr(ttnn.ShardStrategy, spec.memory.removesuffix("_sharded").upper()),
            ttnn.ShardOrientation.ROW_MAJOR,
            use_height_and_width_as_shard_shape=True,
        )

    def download(self, output: Any) -> torch.Tensor | None:
        if not isinstance(output, self.ttnn.Tensor):
            return _from_host(output)
        if self.mesh:
            shards = self.ttnn.get_device_tensors(output.cpu())
            values = torch.stack([self.ttnn.to_torch(shard).as_subclass(torch.Tensor) for shard in shards])
            values = values.expand(
                math.prod(self.mesh), *values.shape[1:]
            )  # a host tensor may have one shard
        else:
            values = self.ttnn.to_torch(output).as_subclass(torch.Tensor)
        return values.long() if values.dtype in (torch.uint16, torch.uint32) else values

    def describe(self, output: Any) -> torch.Tensor | None:
        """Return the output's shape and dtype, as a meta tensor."""
        if not isinstance(output, self.ttnn.Tensor):
            return _from_host(output)
        shape = [math.prod(self.mesh), *output.shape] if self.mesh else list(output.shape)
        return torch.empty(shape, dtype=_HOST_DTYPES.get(output.dtype.name, torch.int32), device="meta")

    def check_room_for(self, outputs: list[Any]) -> None:
        """Allocate the outputs, which raises if they do not fit. Without dispatch, ttnn accepts any size."""
        self._allocate(
            [output for output in outputs if isinstance(output, self.ttnn.Tensor) and output.logical_volume()]
        )

    def _allocate(self, tensors: list[Any]) -> list[Any]:
        return [self.ttnn.allocate_tensor_on_device(tensor.spec, self.device) for tensor in tensors]


@dataclass(frozen=True)
class Uploader:
    """Uploads the operands of one call. Operands that the variation marks as one tensor become one."""

    transfer: Transfer
    # Both hold device tensors by operand name. `given` are used as they are, and `reused` get new values.
    given: Mapping[str, Any] = field(default_factory=dict)
    reused: Mapping[str, Any] = field(default_factory=dict)
    _uploaded: dict[tuple[str, str], Any] = field(default_factory=dict)

    def place(self, name: str, value: Any, spec: Any, layout: str) -> Any:
        """Return the argument `name` with its tensors uploaded."""
        if isinstance(value, list):
            items = enumerate(zip(value, spec, strict=True))
            return [self.place(operand_name(name, position), *pair, layout) for position, pair in items]
        if not isinstance(value, torch.Tensor):
            return value
        if name in self.given:
            return self.given[name]
        key = spec.same_as or name, layout
        if key not in self._uploaded:
            self._uploaded[key] = self._in_reused_buffer(name, self.transfer.upload(value, spec, layout))
        return self._uploaded[key]

    def _in_reused_buffer(self, name: str, tensor: Any) -> Any:
        """Return the reused tensor of this name with the values of `tensor`, or `tensor` if they do not fit."""
        ttnn, old = self.transfer.ttnn, self.reused.get(name)
        if not isinstance(old, ttnn.Tensor) or not (buffer_of(old) and buffer_of(tensor)):
            return tensor
        if _format_of(old) != _format_of(tensor) or any(old is used for used in self._uploaded.values()):
            return tensor
        ttnn.copy_host_to_device_tensor(ttnn.from_device(tensor), old)
        return old


def _format_of(tensor: Any) -> tuple[Any, ...]:
    return list(tensor.shape), list(tensor.padded_shape), tensor.dtype, tensor.layout, tensor.memory_config()


def _padding_shares_exponents(spec: TensorSpec) -> bool:
    """Return whether the tensor's padding value, in the rest of each row's last block, would change its own values."""
    is_padded = spec.dtype in BLOCK_FLOATS and bool(spec.padding) and spec.numel > 0
    return is_padded and (1, *spec.shape)[-1] % BLOCK_WIDTH != 0


def _in_whole_tiles(spec: TensorSpec) -> tuple[int, ...]:
    *outer, height, width = (1,) * (2 - len(spec.shape)) + spec.shape
    tile_height, tile_width = spec.tile or (TILE, TILE)
    return (*outer, round_up(height, tile_height), round_up(width, tile_width))


def _padding_value(dtype: str, value: float) -> float:
    """Return a padding value that the dtype holds. For an integer dtype, NaN becomes the maximum."""
    if dtype not in _INTEGER_PADDING:
        return float(value)
    low, high = _INTEGER_PADDING[dtype]
    return high if math.isnan(value) else int(min(max(value, low), high))


def _from_host(output: Any) -> torch.Tensor | None:
    if output is None or isinstance(output, torch.Tensor):
        return unmarked(output)
    if isinstance(output, int | float):
        return as_tensor(output)
    raise TypeError(f"it returned a {type(output).__name__}, not a tensor")


def read_back(
    transfer: Transfer,
    sent: dict[str, Any],
    placed: dict[str, Any],
    outputs: Sequence[Any],
    *,
    written: Collection[str],
    place_again: Callable[[], dict[str, Any]],
) -> Effects:
    """Read the arguments back after a call, and return which were changed, freed or aliased by an output.

    `sent` are the arguments in torch and `placed` the same in ttnn. Those in `written` may hold anything.
    Only an argument that has changed is sent back to the runner.
    """

    def is_tensor(value: Any) -> bool:
        return isinstance(value, transfer.ttnn.Tensor)

    @cache
    def untouched() -> dict[str, Any]:
        return {label: value for label, _, value in labelled_arguments(place_again())}

    effects = Effects(dtypes=[output.dtype.name.lower() if is_tensor(output) else None for output in outputs])
    before = {label: value for label, _, value in labelled_arguments(sent)}
    owners: dict[Any, str] = {}
    destinations = {id(tensor) for _, name, tensor in labelled_arguments(placed) if name in written}
    for label, name, tensor in labelled_arguments(placed):
        if not is_tensor(tensor) or (name not in written and id(tensor) in destinations):
            continue
        if not tensor.is_allocated():
            effects.freed.append(label)
        elif buffer := buffer_of(tensor):
            owners[buffer] = label
            if name in written or before[label].is_meta:
                continue
            after = transfer.download(tensor)
            assert after is not None
            # The round trip itself may alter a value, so also compare with a fresh upload.
            if _differ(after, before[label]) and _differ(after, transfer.download(untouched()[label])):
                effects.changed[label] = after
    for position, output in enumerate(outputs):
        if is_tensor(output) and (buffer := buffer_of(output)):
            if buffer in owners:
                effects.aliases.append((position, owners[buffer]))
            owners.setdefault(buffer, f"output {position}")
    return effects


def _differ(after: Any, before: Any) -> bool:
    before = before.to(after.dtype)
    return not same_bits(after, before) and bool(differs(after, before).any())
