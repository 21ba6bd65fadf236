"""One call of one op, its JSON form and its id."""

from __future__ import annotations

import hashlib
import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from opvary.variation.config import Config
from opvary.variation.names import short_name
from opvary.variation.origin import Origin
from opvary.variation.point import Point
from opvary.variation.tensor import (
    DTYPE_BYTES,
    MAX_NESTING,
    Invalid,
    TensorSpec,
    check_choice,
    fields_of,
    from_number,
    plain_from_json,
    validated,
)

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
        from opvary.variation.json_types import SettingsJson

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
    device: Origin = field(default_factory=Origin)  # of a ttnn call; only a mesh is in the id
    point: Point | None = None  # in the grid that it came from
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
        from opvary.variation.json_types import VariationJson

        given = validated(raw, VariationJson)
        fields: dict[str, Any] = fields_of(given)
        fields |= {
            "args": args_from_json(given.args),
            "before": given.before and args_from_json(given.before),
            "notes": tuple(map(str, given.notes)),
            "settings": Settings.from_json(given.settings) if given.settings else Settings(),
            "device": Origin.from_json(given.device) if given.device else Origin(),
            "point": None if given.point is None else Point.from_json(given.point),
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
        except Invalid as error:
            raise Invalid(f"argument {name!r}: {error}") from None
    return args


def _from_json(value: Any, depth: int) -> Any:
    if isinstance(value, dict):
        return plain_from_json(value) if "type" in value else TensorSpec.from_json(value)
    if isinstance(value, list):
        if depth == MAX_NESTING:
            raise Invalid("lists are nested too deeply")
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
