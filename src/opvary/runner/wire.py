"""Messages over a socket pair. Tensors travel as raw bytes, never through a copy in the pickle.

Both ends are opvary's own processes: nothing that a user supplies is unpickled.
"""

from __future__ import annotations

import io
import pickle
import socket
import struct
from typing import Any

import numpy as np
import torch

from opvary.verdict.observation import raw_bytes

_COUNT = struct.Struct("<Q")


def _tensor(data: Any, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    return torch.from_numpy(np.asarray(data)).view(dtype).reshape(shape)


def _empty(shape: tuple[int, ...], stride: tuple[int, ...], dtype: torch.dtype, device: str) -> torch.Tensor:
    return torch.empty_strided(shape, stride, dtype=dtype, device=device)


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return NotImplemented
        if value.is_meta or value.numel() == 0:
            return _empty, (tuple(value.shape), value.stride(), value.dtype, value.device.type)
        return _tensor, (pickle.PickleBuffer(raw_bytes(value)), tuple(value.shape), value.dtype)


def send(channel: socket.socket, message: Any) -> None:
    buffers: list[pickle.PickleBuffer] = []
    head = io.BytesIO()
    _Pickler(head, protocol=5, buffer_callback=buffers.append).dump(message)
    parts = [head.getbuffer(), *(buffer.raw() for buffer in buffers)]
    channel.sendall(struct.pack(f"<{len(parts) + 1}Q", len(parts), *map(len, parts)))
    for part in parts:
        channel.sendall(part)


def receive(channel: socket.socket) -> Any:
    """Raises EOFError when the other end has gone."""
    (count,) = _COUNT.unpack(_read(channel, _COUNT.size).data)
    sizes = struct.unpack(f"<{count}Q", _read(channel, count * _COUNT.size).data)
    head, *buffers = (_read(channel, size) for size in sizes)
    return pickle.loads(head.data, buffers=buffers)


def _read(channel: socket.socket, size: int) -> np.ndarray:
    data = np.empty(size, np.uint8)
    rest = data.data
    while len(rest):
        received = channel.recv_into(rest)
        if not received:
            raise EOFError
        rest = rest[received:]
    return data
