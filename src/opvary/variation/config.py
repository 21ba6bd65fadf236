"""One of ttnn's config objects, as plain data."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any


class Config(Mapping[str, Any]):
    """`type` names ttnn's class, and the items are its constructor's arguments. It is never changed."""

    def __init__(self, type: str, /, **fields: Any) -> None:
        self.type, self._fields = type, fields

    def __getitem__(self, name: str) -> Any:
        return self._fields[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._fields)

    def __len__(self) -> int:
        return len(self._fields)

    def __bool__(self) -> bool:
        return True

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Config) and (self.type, self._fields) == (other.type, other._fields)

    def __hash__(self) -> int:
        return hash((self.type, frozenset(self._fields)))

    def __repr__(self) -> str:
        return f"{self.type}({', '.join(f'{name}={value}' for name, value in self.items())})"

    def changed(self, **fields: Any) -> Config:
        return Config(self.type, **self._fields | fields)

    def to_json(self) -> dict[str, Any]:
        return {"type": self.type, **{name: _to_json(value) for name, value in self.items()}}


def _to_json(value: Any) -> Any:
    if isinstance(value, list):
        return [_to_json(item) for item in value]
    return value.to_json() if isinstance(value, Config) else value
