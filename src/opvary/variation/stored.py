"""Values that stand in a safetensors file."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Stored:
    """One tensor of a file. The id knows the file by its contents, so the file may move."""

    file: str = field(compare=False)
    name: str
    sha256: str = ""

    def to_json(self, *, hashed_only: bool = False) -> dict[str, str]:
        return ({} if hashed_only else {"file": self.file}) | {"name": self.name, "sha256": self.sha256}


def file_digest(path: Path) -> str:
    """Raises `OSError`."""
    status = path.stat()
    return _digest(path.resolve(), status.st_size, status.st_mtime_ns)


@lru_cache(maxsize=256)
def _digest(path: Path, size: int, changed: int) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def with_stored(raw: Any, change: Callable[[dict[str, Any]], dict[str, Any]]) -> Any:
    """A variation's JSON, or any part of it, with `change` applied to each of its stored values."""
    if isinstance(raw, list):
        return [with_stored(item, change) for item in raw]
    if not isinstance(raw, dict):
        return raw
    stored = raw.get("stored")
    if isinstance(stored, dict) and isinstance(stored.get("file"), str):
        return raw | {"stored": change(stored)}
    return {key: with_stored(item, change) for key, item in raw.items()}
