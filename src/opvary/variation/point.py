"""Where a variation lies in the grid that it came from."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from opvary.variation.tensor import Invalid, fields_of, validated

Label = bool | int | float | str


@dataclass(frozen=True)
class Point:
    """It is not in the id. Each result carries its own, so that any part of a run can show its grid."""

    grid: str  # the grid's title
    at: dict[str, Label]  # by axis
    place: list[int]  # of each of these among its axis's values
    refused: int = 0  # how many of the grid's combinations were left out

    def to_json(self) -> dict[str, Any]:
        raw: dict[str, Any] = {"grid": self.grid, "at": dict(self.at), "place": list(self.place)}
        return raw | {"refused": self.refused} if self.refused else raw

    @classmethod
    def from_json(cls, raw: Any) -> Point:
        from opvary.variation.json_types import PointJson

        point = cls(**fields_of(validated(raw, PointJson, "point")))
        if len(point.at) != len(point.place):
            raise Invalid("'point' needs one place for each axis")
        return point


def label_text(label: Label) -> str:
    return str(label).lower() if isinstance(label, bool) else str(label)


def point_text(at: dict[str, Label]) -> str:
    return ", ".join(f"{axis}={label_text(label)}" for axis, label in at.items())
