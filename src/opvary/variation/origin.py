"""The device on which a ttnn call was recorded."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

from opvary.variation.tensor import Invalid, check_keys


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
        check_keys(raw, ("chip", "params", "mesh"))
        chip, params, mesh = raw.get("chip"), raw.get("params", {}), raw.get("mesh") or [1]
        if not isinstance(chip, str | None):
            raise Invalid(f"the device's chip cannot be {chip!r:.60}")
        if not isinstance(params, dict):
            raise Invalid('the device\'s params must be as in {"l1_small_size": 16384}')
        for name, value in params.items():
            # The numbers are written into repro's scripts, where text would be code.
            if type(value) is not (str if name == "dispatch_core_config" else int):
                raise Invalid(f"the device's param {name!r:.60} cannot be {value!r:.60}")
        if not isinstance(mesh, list) or not all(type(size) is int and size > 0 for size in mesh):
            raise Invalid("the device's mesh must be a shape, as in [1, 2]")
        return cls(chip, params, tuple(mesh) if math.prod(mesh) > 1 else None)
