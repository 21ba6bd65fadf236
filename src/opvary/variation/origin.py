"""The device on which a ttnn call was recorded."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

from opvary.variation.tensor import Invalid, validated


@dataclass(frozen=True)
class Origin:
    chip: str | None = None
    params: dict[str, int | str] = field(default_factory=dict)  # with which it was opened
    mesh: tuple[int, ...] | None = None  # its shape, where it had several chips

    def to_json(self, *, hashed_only: bool = False) -> dict[str, Any]:
        raw = {} if hashed_only else {"chip": self.chip, "params": self.params}
        return {key: value for key, value in {**raw, "mesh": list(self.mesh or ())}.items() if value}

    @classmethod
    def from_json(cls, raw: dict[str, Any]) -> Origin:
        from opvary.variation.json_types import OriginJson

        given = validated(raw, OriginJson, "device")
        for name, value in given.params.items():
            # The numbers are written into repro's scripts, where text would be code.
            if isinstance(value, str) != (name == "dispatch_core_config"):
                raise Invalid(f"the device's param {name!r:.60} cannot be {value!r:.60}")
        return cls(given.chip, given.params, given.mesh if math.prod(given.mesh) > 1 else None)
