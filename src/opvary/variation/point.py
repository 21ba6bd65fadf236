"""Where a variation lies in the grid that it came from."""

from __future__ import annotations

from typing import Any

import msgspec

from opvary.variation.tensor import Invalid

Label = bool | int | float | str


class Point(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """It is not in the id. Each result carries its own, so that any part of a run can show its grid."""

    grid: str  # the grid's title
    at: dict[str, Label]  # by axis
    place: list[int]  # of each of these among its axis's values
    refused: int = 0  # how many of the grid's combinations were left out

    def to_json(self) -> dict[str, Any]:
        return msgspec.to_builtins(self)

    @classmethod
    def from_json(cls, raw: Any) -> Point:
        try:
            point = msgspec.convert(raw, cls)
        except msgspec.ValidationError as error:
            raise Invalid(f"'point': {error}") from None
        if not point.at or len(point.at) != len(point.place):
            raise Invalid("'point' needs one place for each axis")
        return point


def label_text(label: Label) -> str:
    return str(label).lower() if isinstance(label, bool) else str(label)


def point_text(at: dict[str, Label]) -> str:
    return ", ".join(f"{axis}={label_text(label)}" for axis, label in at.items())
