"""A variation: one call of one op as plain data, with its JSON form and its id."""

from __future__ import annotations

import hashlib
import json
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from opvary.data.tensor import (
    DTYPE_BYTES,
    FLOAT_DTYPES,
    MAX_NESTING,
    Config,
    InvalidVariation,
    TensorSpec,
    check_choice,
    fields_of,
    from_number,
    plain_from_json,
    validated,
)

TTNN = "ttnn"


def namespace_of(op: str) -> str:
    """Return `aten` for `aten.relu.default`, and `ttnn` for `ttnn.experimental.dropout`."""
    return op.partition(".")[0] if "." in op else ""


def short_name(op: str) -> str:
    """Return `relu` for `aten.relu.default` and for `ttnn.relu`."""
    parts = op.split(".")
    if namespace_of(op) in ("", TTNN):
        return parts[-1]
    return parts[1]


@dataclass(frozen=True)
class RecordedDevice:
    chip: str | None = None
    params: dict[str, int | str] = field(default_factory=dict)  # with which it was opened
    mesh: tuple[int, ...] | None = None  # its shape, where it had several chips

    def to_json(self, *, hashed_only: bool = False) -> dict[str, Any]:
        raw = {} if hashed_only else {"chip": self.chip, "params": self.params}
        return {key: value for key, value in {**raw, "mesh": list(self.mesh or ())}.items() if value}

    @classmethod
    def from_json(cls, raw: dict[str, Any]) -> RecordedDevice:
        from opvary.data.json_types import OriginJson

        given = validated(raw, OriginJson, "device")
        for name, value in given.params.items():
            # The numbers are written into repro's scripts, where text would be code.
            if isinstance(value, str) != (name == "dispatch_core_config"):
                raise InvalidVariation(f"the device's param {name!r:.60} cannot be {value!r:.60}")
        return cls(given.chip, given.params, given.mesh if math.prod(given.mesh) > 1 else None)


Label = bool | int | float | str


@dataclass(frozen=True)
class GridPoint:
    """It is not in the id. Each result carries its own, so that any part of a run can show its grid."""

    grid: str  # the grid's title
    at: dict[str, Label]  # by axis
    place: list[int]  # of each of these among its axis's values
    refused: int = 0  # how many of the grid's combinations were left out

    def to_json(self) -> dict[str, Any]:
        raw: dict[str, Any] = {"grid": self.grid, "at": dict(self.at), "place": list(self.place)}
        return raw | {"refused": self.refused} if self.refused else raw

    @classmethod
    def from_json(cls, raw: Any) -> GridPoint:
        from opvary.data.json_types import PointJson

        point = cls(**fields_of(validated(raw, PointJson, "point")))
        if len(point.at) != len(point.place):
            raise InvalidVariation("'point' needs one place for each axis")
        return point


def label_text(label: Label) -> str:
    return str(label).lower() if isinstance(label, bool) else str(label)


def point_text(at: dict[str, Label]) -> str:
    return ", ".join(f"{axis}={label_text(label)}" for axis, label in at.items())


FIDELITIES = ("LoFi", "HiFi2", "HiFi3", "HiFi4")
_encode = json.JSONEncoder(sort_keys=True, separators=(",", ":")).encode


@dataclass(frozen=True)
class Settings:
    """Compute settings. None leaves one at ttnn's default for the op."""

    fidelity: str | None = None
    fp32_accumulate: bool | None = None
    approximate: bool | None = None
    packer_l1_accumulate: bool | None = None

    def __bool__(self) -> bool:
        return bool(self.to_json())

    def over(self, base: Settings) -> Settings:
        return replace(base, **self.to_json())

    def flags(self) -> str:
        """The options that ask for these settings."""
        flags = {
            f"--fidelity {self.fidelity}": self.fidelity,
            "--fp32-accumulate": self.fp32_accumulate,
            "--no-approximate": self.approximate is False,
            "--packer-accumulate": self.packer_l1_accumulate,
        }
        return " ".join(flag for flag, is_asked in flags.items() if is_asked)

    def to_json(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if value is not None}

    @classmethod
    def from_json(cls, raw: dict[str, Any]) -> Settings:
        from opvary.data.json_types import SettingsJson

        given = validated(raw, SettingsJson, "settings")
        if given.fidelity is not None:
            check_choice("fidelity", given.fidelity, FIDELITIES)
        return cls(**fields_of(given))


@dataclass(frozen=True, eq=True)
class Variation:
    """`args` holds JSON values, but for tensors, which are `TensorSpec`s.

    The id is stable only for canonical arguments: see `opvary.ops.canonical`.
    """

    op: str
    args: dict[str, Any]
    calls: int = 1
    modules: dict[str, int] = field(default_factory=dict)  # calls by module
    incomplete: str | None = None  # why no inputs can be built; unknown arguments are then free text
    baseline: dict[str, Any] = field(default_factory=dict)  # what another tool recorded
    notes: tuple[str, ...] = ()
    schema: str | None = None  # for an op that torch itself does not define
    settings: Settings = field(default_factory=Settings)
    before: dict[str, Any] | None = None  # arguments that differ in a call made just before this one
    models: dict[str, int] = field(default_factory=dict)  # calls by model; set when files are read
    device: RecordedDevice = field(default_factory=RecordedDevice)  # of a ttnn call; only a mesh is in the id
    point: GridPoint | None = None  # in the grid that it came from
    decode_calls: int = 0  # those of `calls` that are made after the prompt

    @property
    def name(self) -> str:
        """`relu` for `aten.relu.default` and for `ttnn.relu`."""
        return short_name(self.op)

    @cached_property
    def id(self) -> str:
        """The op's name and twelve digits. Hex would spell words that `-k add` matches."""
        digest = hashlib.sha256(_encode(self.to_json(hashed_only=True)).encode()).digest()
        return f"{self.name}-{int.from_bytes(digest[:8], 'big') % 10**12:012d}"

    def to_json(self, *, hashed_only: bool = False) -> dict[str, Any]:
        raw: dict[str, Any] = {"op": self.op, "args": args_to_json(self.args, hashed_only=hashed_only)}
        if settings := self.settings.to_json():
            raw["settings"] = settings
        if self.before is not None:
            raw["before"] = args_to_json(self.before, hashed_only=hashed_only)
        if device := self.device.to_json(hashed_only=hashed_only):
            raw["device"] = device
        if hashed_only:
            return raw
        if self.point:
            raw["point"] = self.point.to_json()
        if self.calls != 1:
            raw["calls"] = self.calls
        for key in ("modules", "incomplete", "baseline", "notes", "schema", "decode_calls"):
            if value := getattr(self, key):
                raw[key] = list(value) if key == "notes" else value
        return raw

    @classmethod
    def from_json(cls, raw: Any) -> Variation:
        from opvary.data.json_types import VariationJson

        given = validated(raw, VariationJson)
        fields: dict[str, Any] = fields_of(given)
        fields |= {
            "args": args_from_json(given.args),
            "before": given.before and args_from_json(given.before),
            "notes": tuple(map(str, given.notes)),
            "settings": Settings.from_json(given.settings) if given.settings else Settings(),
            "device": RecordedDevice.from_json(given.device) if given.device else RecordedDevice(),
            "point": None if given.point is None else GridPoint.from_json(given.point),
        }
        if isinstance(given.modules, list):
            fields["modules"] = dict.fromkeys(map(str, given.modules), 1)
        return cls(**fields)

    def __str__(self) -> str:
        return f"{self.op}({self.describe_args()})"

    def describe_args(self) -> str:
        return ", ".join(f"{name}={_describe(value)}" for name, value in self.args.items())


def _describe(value: Any) -> str:
    return f"[{', '.join(map(_describe, value))}]" if isinstance(value, list) else str(value)


def args_from_json(raw: dict[str, Any]) -> dict[str, Any]:
    args = {}
    for name, value in raw.items():
        try:
            args[name] = _from_json(value, 0)
        except InvalidVariation as error:
            raise InvalidVariation(f"argument {name!r}: {error}") from None
    return args


def _from_json(value: Any, depth: int) -> Any:
    if isinstance(value, dict):
        return plain_from_json(value) if "type" in value else TensorSpec.from_json(value)
    if isinstance(value, list):
        if depth == MAX_NESTING:
            raise InvalidVariation("lists are nested too deeply")
        return [item if type(item) is int else _from_json(item, depth + 1) for item in value]
    return from_number(value) if isinstance(value, float) else value


def args_to_json(args: dict[str, Any], *, hashed_only: bool = False) -> dict[str, Any]:
    def convert(value: Any) -> Any:
        if isinstance(value, TensorSpec):
            return value.to_json(hashed_only=hashed_only)
        if isinstance(value, Config):
            return value.to_json()
        return [convert(item) for item in value] if isinstance(value, list) else value

    return {name: convert(value) for name, value in args.items()}


def tensors_in(value: Any) -> Iterator[TensorSpec]:
    """Every tensor in an argument, or in a dict of arguments, in order."""
    if isinstance(value, TensorSpec):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(item)


def dtypes_in(args: dict[str, Any]) -> frozenset[str]:
    """Those of the tensors, and those that arguments name."""
    named = (it for it in args.values() if isinstance(it, str) and it in DTYPE_BYTES)
    return frozenset([*(it.dtype for it in tensors_in(args)), *named])


def merge(variations: Iterable[Variation]) -> list[Variation]:
    """One variation per id, in first-seen order, credited with all its twins' calls."""
    merged: dict[str, Variation] = {}
    for variation in variations:
        first = merged.setdefault(variation.id, variation)
        if first is not variation:
            merged[variation.id] = replace(
                first,
                calls=first.calls + variation.calls,
                decode_calls=first.decode_calls + variation.decode_calls,
                modules=_added(first.modules, variation.modules),
                models=_added(first.models, variation.models),
                baseline=first.baseline or variation.baseline,
                point=first.point or variation.point,
                notes=tuple(dict.fromkeys(first.notes + variation.notes)),
            )
    return list(merged.values())


def by_phase(variations: Sequence[Variation]) -> dict[str, list[Variation]]:
    """Those of prefill and of decode, each with its calls there. Without decode there is one phase, unnamed."""
    if not any(it.decode_calls for it in variations):
        return {"": list(variations)}
    phases = {
        "prefill": [replace(it, calls=it.calls - it.decode_calls) for it in variations],
        "decode": [replace(it, calls=it.decode_calls) for it in variations],
    }
    return {name: [it for it in calls if it.calls > 0] for name, calls in phases.items()}


def _added(first: dict[str, int], second: dict[str, int]) -> dict[str, int]:
    total = Counter(first)
    total.update(second)
    return dict(total)


# An axis of one of these names means what the column does.
_SHARED_COLUMNS = ("dtype", "fidelity", "fp32_accumulate")


def flat_row(variation: Variation, options: Mapping[str, Any]) -> dict[str, Any]:
    """The shape and dtype are the first tensor's. The dtype and settings are those that ran under `options`."""
    first, own = next(tensors_in(variation.args), None), variation.settings
    accumulates = options.get("fp32_accumulate") or None
    return {
        "id": variation.id,
        "op": variation.op,
        "args": variation.describe_args(),
        "shape": first and "x".join(map(str, first.shape)),
        "dtype": first and ((first.dtype in FLOAT_DTYPES and options.get("dtype")) or first.dtype),
        "fidelity": own.fidelity or options.get("fidelity"),
        "fp32_accumulate": accumulates if own.fp32_accumulate is None else own.fp32_accumulate,
        "models": ", ".join(variation.models),
        "calls": variation.calls,
    }


def with_axes(rows: Sequence[dict[str, Any]], variations: Sequence[Variation]) -> list[dict[str, Any]]:
    """With a column for each axis of a grid. One whose name is taken is called `axis_NAME`."""
    points = [it.point.at if it.point else {} for it in variations]
    axes = dict.fromkeys(axis for at in points for axis in at)
    for axis in _SHARED_COLUMNS:
        if all(
            at[axis] in (row[axis], "default", "none")
            for row, at in zip(rows, points, strict=True)
            if axis in at
        ):
            axes.pop(axis, None)
    return [
        row | {f"axis_{axis}" if axis in row else axis: at.get(axis) for axis in axes}
        for row, at in zip(rows, points, strict=True)
    ]
