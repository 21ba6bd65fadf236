"""Keeping host copies of a program's tensors on disk, so that memory does not grow with its length."""

from __future__ import annotations

import math
import os
import threading
from collections import OrderedDict
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from opvary.verdict.metrics import raw_bytes
from opvary.verdict.observation import digest

DISK_LIMIT = 4 * 2**30
_REMEMBERED_DIGESTS = 2**14


@dataclass(frozen=True)
class StoredValues:
    """A handle to a tensor's values in a `TensorStore`. Equal values usually share one handle."""

    file: str
    offset: int
    shape: tuple[int, ...]
    dtype: str  # torch's name

    def load(self) -> torch.Tensor:
        dtype, elements = getattr(torch, self.dtype), math.prod(self.shape)
        if not elements:
            return torch.empty(self.shape, dtype=dtype)
        data = np.fromfile(self.file, np.uint8, elements * dtype.itemsize, offset=self.offset)
        return torch.from_numpy(data).view(dtype).reshape(self.shape)


class TensorStore:
    """Appends tensors to a file for each process, up to `limit` bytes. Another process can load them at once."""

    def __init__(self, path: Path, limit: int = DISK_LIMIT) -> None:
        self._path, self._limit = path, limit
        self._size = 0
        self._handles: OrderedDict[str, StoredValues] = OrderedDict()
        self._lock = threading.Lock()

    def put(self, tensor: torch.Tensor, *, is_needed: bool = False) -> StoredValues | None:
        """Store a tensor and return its handle, or None past the limit, unless it `is_needed`."""
        key = digest([tensor])
        with self._lock:
            if key in self._handles:
                self._handles.move_to_end(key)
                return self._handles[key]
            if self._size + tensor.nbytes > self._limit and not is_needed:
                return None
            dtype = str(tensor.dtype).removeprefix("torch.")
            with open(f"{self._path}.{os.getpid()}", "ab") as file:  # a fork has a copy of this store
                handle = StoredValues(file.name, file.tell(), tuple(tensor.shape), dtype)
                if tensor.numel():
                    self._size += file.write(raw_bytes(tensor.detach()).data)
            self._handles[key] = handle
            if len(self._handles) > _REMEMBERED_DIGESTS:
                self._handles.popitem(last=False)
            return handle
