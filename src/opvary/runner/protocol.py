"""The messages between a runner and its worker, and how they travel over a socket pair.

Tensors travel as raw bytes beside the pickle, which avoids a copy. Both ends are opvary's own processes, so
nothing that a user supplies is unpickled.
"""

from __future__ import annotations

import io
import pickle
import socket
import struct
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import torch

from opvary.data.mesh import MeshShape
from opvary.data.variation import RecordedDevice
from opvary.ops.compute import Compute
from opvary.ttnn_api.signatures import compute_argument, is_known_op, overloads_of
from opvary.verdict.metrics import raw_bytes
from opvary.verdict.observation import Observation

_COUNT = struct.Struct("<Q")
_SMALL_PART_BYTES = 2**17


@dataclass(frozen=True)
class WorkerSetup:
    """What a worker needs to load ttnn and the kernels, and to open its device."""

    target: str
    kernel_folders: list[Path] = field(default_factory=list)
    definitions: list[str] = field(default_factory=list)  # modules and files that define custom ops
    device_params: dict[str, int] = field(default_factory=dict)
    threads: int = 1
    arch: str = "blackhole"  # the chip that the `model` target imitates
    is_restart: bool = False  # the runner already knows the kernels
    mesh: MeshShape | None = None


@dataclass(frozen=True)
class KernelInfo:
    """What the runner knows about a kernel, which only the worker imports."""

    decomposed: bool
    takes_settings: bool
    source_hash: str
    is_users: bool = False  # it is, or may reach, a kernel from outside the bundled folder

    @classmethod
    def of_ttnn_op(cls, op: str) -> KernelInfo:
        """Describe a ttnn op, which is called directly and has no kernel."""
        takes_settings = is_known_op(op) and any(map(compute_argument, overloads_of(op)))
        return cls(decomposed=False, takes_settings=takes_settings, source_hash="")


@dataclass(frozen=True)
class JobOperands:
    """One call's arguments. On `dry` its tensors are on torch's meta device, and on a mesh they are stacked by chip."""

    args: dict[str, Any]  # as torch takes them
    specs: dict[str, Any]  # as the variation has them: each tensor's dtype, layout and memory
    declared: list[Any]  # the outputs, on the meta device
    given: dict[str, Any] = field(default_factory=dict)  # `specs`, without those at their defaults
    written: list[str] = field(default_factory=list)  # the arguments that the op writes


@dataclass(frozen=True)
class Job:
    """A request to make one call on the device."""

    op: str
    schema: str | None
    operands: JobOperands
    prelude: tuple[Job, ...] = ()  # the calls to make first. Their tensors stay allocated.
    compute: Compute | None = None  # None leaves ttnn's defaults
    block_floats: bool = False
    compile: bool = False
    record_script: bool = False
    dtypes: frozenset[str] = frozenset()  # every dtype that the variation names
    # The device that a ttnn call was recorded on, with the device params to run it under.
    origin: RecordedDevice = field(default_factory=RecordedDevice)
    board: str | None = None  # the board that the target stands for, or None on a card
    shares: dict[str, str] = field(default_factory=dict)  # in a prelude: as in `EarlierCall`
    reuses_buffers: bool = False  # its operands are written into the buffers of the call before it

    # The context. By default a job starts with an empty program cache, and leaves nothing behind.
    follows: bool = False  # it starts with the program cache and the tensors that the last job kept
    keeps: int = 0  # if not 0, the program cache stays, and so do the tensors of this many calls
    fresh_kernels: bool = False  # it starts with kernels that hold no Python state from earlier calls
    cached_only: bool = False  # ttnn refuses the call unless its programs are in the cache
    clears_cache: bool = False  # the program cache is cleared between the prelude and the call

    @property
    def needs_ring(self) -> bool:
        """Whether the mesh's fabric must form rings, as a collective with that topology needs."""
        is_asked = any(call.operands.specs.get("topology") == "Ring" for call in (*self.prelude, self))
        return is_asked and max(self.origin.mesh or (1,)) > 2


@dataclass(frozen=True)
class Reply(Observation):
    """A worker's observation of one job, with the details that a result records but the judge does not need."""

    ttnn_calls: list[str] = field(default_factory=list)
    host_trips: int = 0
    timing: dict[str, float] = field(default_factory=dict)
    profiled_seconds: float | None = None  # on the chip, by ttnn's real-time profiler
    peak_l1: int | None = None
    script: Any = None  # the calls that were made, when the job asked for them
    log: str = ""
    board: str | None = None
    reads: dict[str, str] = field(default_factory=dict)  # the files and variables that the kernel has read
    emulated: bool = False  # an in-place, `out` or `_copy` variant ran as its functional op
    keeps_state: bool = False  # the kernel has been seen to keep Python state between calls


def _tensor_from_bytes(data: Any, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    return torch.from_numpy(np.asarray(data)).view(dtype).reshape(shape)


def _empty_tensor(
    shape: tuple[int, ...], stride: tuple[int, ...], dtype: torch.dtype, device: str
) -> torch.Tensor:
    return torch.empty_strided(shape, stride, dtype=dtype, device=device)


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return NotImplemented
        if value.is_meta or value.numel() == 0:
            return _empty_tensor, (tuple(value.shape), value.stride(), value.dtype, value.device.type)
        return _tensor_from_bytes, (pickle.PickleBuffer(raw_bytes(value)), tuple(value.shape), value.dtype)


def send(channel: socket.socket, message: Any) -> None:
    buffers: list[pickle.PickleBuffer] = []
    head = io.BytesIO()
    _Pickler(head, protocol=5, buffer_callback=buffers.append).dump(message)
    parts = [head.getbuffer(), *(buffer.raw() for buffer in buffers)]
    parts.insert(0, memoryview(struct.pack(f"<{len(parts) + 1}Q", len(parts), *map(len, parts))))
    # Each write wakes the other process, which costs more than copying the small parts together.
    for is_small, run in groupby(parts, lambda part: len(part) < _SMALL_PART_BYTES):
        for part in [b"".join(run)] if is_small else run:
            channel.sendall(part)


def receive(channel: socket.socket) -> Any:
    """Read one message. Raises `EOFError` if the other end has closed."""
    (count,) = _COUNT.unpack(_read_exactly(channel, _COUNT.size).data)
    sizes = struct.unpack(f"<{count}Q", _read_exactly(channel, count * _COUNT.size).data)
    head, *buffers = (_read_exactly(channel, size) for size in sizes)
    return pickle.loads(head.data, buffers=buffers)


def _read_exactly(channel: socket.socket, size: int) -> np.ndarray:
    data = np.empty(size, np.uint8)
    rest = data.data
    while len(rest):
        received = channel.recv_into(rest)
        if not received:
            raise EOFError
        rest = rest[received:]
    return data
