"""The JSON form of a variation's parts, which msgspec validates.

This module is imported only when JSON is read. The rest of the package needs only the standard
library, because `opvary exec` records calls inside the user's own Python.
"""

from typing import Annotated, Any

import msgspec

Count = Annotated[int, msgspec.Meta(ge=0)]
Sizes = tuple[Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)], ...]


class StoredJson(msgspec.Struct):
    file: str
    name: str
    sha256: str = ""


class TensorJson(msgspec.Struct):
    shape: Sizes
    dtype: str
    stride: Sizes | None = None
    values: dict[str, Any] | None = None
    observed: dict[str, Any] | None = None
    assumed: bool = False
    layout: str | None = None
    memory: str | dict[str, Any] | None = None
    padding: Any = None
    padded_shape: Sizes | None = None
    tile: Sizes | None = None
    same_as: str | None = None
    placement: list[Any] | None = None


class OriginJson(msgspec.Struct):
    chip: str | None = None
    params: dict[str, Any] = {}  # RecordedDevice checks the values, so that its error can name the parameter
    mesh: tuple[Annotated[int, msgspec.Meta(gt=0)], ...] = ()
    grid: tuple[Annotated[int, msgspec.Meta(gt=0)], Annotated[int, msgspec.Meta(gt=0)]] | None = None
    dram_banks: Annotated[int, msgspec.Meta(gt=0)] | None = None


class SettingsJson(msgspec.Struct):
    fidelity: str | None = None
    fp32_accumulate: bool | None = None
    approximate: bool | None = None
    packer_l1_accumulate: bool | None = None


class EarlierCallJson(msgspec.Struct):
    op: str | None = None
    args: dict[str, Any] = {}
    shares: dict[str, str] = {}
    schema: str | None = None
    observed: bool = False
    reused: bool = False


class VariationJson(msgspec.Struct):
    op: str
    args: dict[str, Any]
    calls: Count = 1
    modules: dict[str, int] | list[Any] = {}
    incomplete: str | None = None
    baseline: dict[str, Any] = {}
    notes: list[Any] = []
    schema: str | None = None
    settings: dict[str, Any] = {}
    before: dict[str, Any] | None = None
    prelude: list[Any] = []
    device: dict[str, Any] = {}
    point: dict[str, Any] | None = None
    decode_calls: Count = 0


class PointJson(msgspec.Struct):
    grid: str
    at: Annotated[dict[str, bool | int | float | str], msgspec.Meta(min_length=1)]
    place: list[int]
    refused: int = 0
