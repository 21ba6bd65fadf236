"""A variation: one call of one op as plain data, with its JSON form and its id."""

from __future__ import annotations

import hashlib
import json
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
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
MAX_PRELUDE = 16  # calls
_MAX_RECORDED_CHIPS = 4096

Label = bool | int | float | str
DISPATCH_PARAM = "dispatch_core_config"  # the device param that holds the dispatch cores' type and axis
DISPATCH_CONFIGS = ("WORKER ROW", "WORKER COL", "ETH ROW", "ETH COL")
FIDELITIES = ("LoFi", "HiFi2", "HiFi3", "HiFi4")
_canonical_json = json.JSONEncoder(sort_keys=True, separators=(",", ":")).encode
# A grid axis with one of these names needs no column of its own if it agrees with the existing column.
_SHARED_COLUMNS = ("dtype", "fidelity", "fp32_accumulate")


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
    """The device on which a ttnn call was recorded."""

    chip: str | None = None
    params: dict[str, int | str] = field(default_factory=dict)  # the parameters that it was opened with
    mesh: tuple[int, ...] | None = None  # its shape, where it had several chips
    grid: tuple[int, int] | None = None  # its compute cores: (columns, rows)
    dram_banks: int | None = None

    def to_json(self, *, hashed_only: bool = False) -> dict[str, Any]:
        board = {"chip": self.chip, "grid": list(self.grid or ()), "dram_banks": self.dram_banks}
        raw = {} if hashed_only else {**board, "params": self.params}
        return {key: value for key, value in {**raw, "mesh": list(self.mesh or ())}.items() if value}

    @classmethod
    def from_json(cls, raw: dict[str, Any]) -> RecordedDevice:
        from opvary.data.json_types import OriginJson

        given = validated(raw, OriginJson, "device")
        for name, value in given.params.items():
            # The numbers are written into repro's scripts, where text would be code.
            expected_type = str if name == DISPATCH_PARAM else int
            if type(value) is not expected_type:
                raise InvalidVariation(f"the device's param {name!r:.60} cannot be {value!r:.60}")
        if math.prod(given.mesh) > _MAX_RECORDED_CHIPS:
            raise InvalidVariation(f"the mesh has more than {_MAX_RECORDED_CHIPS:,} chips")
        mesh = given.mesh if math.prod(given.mesh) > 1 else None
        return cls(given.chip, given.params, mesh, given.grid, given.dram_banks)


@dataclass(frozen=True)
class GridPoint:
    """A variation's position in a grid. It is not part of the id.

    Each result stores its own point, so that the grid can be drawn from any part of a run.
    """

    grid: str  # the grid's title
    at: dict[str, Label]  # the value on each axis
    place: list[int]  # the index of each of those values along its axis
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
        """Return `base` with the settings that are set here overriding its own."""
        return replace(base, **self.to_json())

    def flags(self) -> str:
        """Return the command-line options that request these settings."""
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


@dataclass(frozen=True)
class EarlierCall:
    """One call of a prelude. Without `op`, it is the variation's own call with `args` changed.

    Its tensors have buffers and values of their own, except for the arguments in `shares`, each of which is
    given the variation's operand of that name.
    """

    args: dict[str, Any] = field(default_factory=dict)
    op: str | None = None
    shares: dict[str, str] = field(default_factory=dict)
    schema: str | None = None
    observed: bool = False  # a capture saw it; not in the id, so that a recapture keeps the ids of its calls
    reused: bool = False  # the next call writes its operands into the buffers of this one's

    def to_json(self, *, hashed_only: bool = False) -> dict[str, Any]:
        args = args_to_json(self.args, hashed_only=hashed_only)
        raw: dict[str, Any] = {"op": self.op, "args": args, "shares": self.shares, "reused": self.reused}
        if not hashed_only:
            raw |= {"schema": self.schema, "observed": self.observed}
        return {key: value for key, value in raw.items() if value}

    @classmethod
    def from_json(cls, raw: Any) -> EarlierCall:
        from opvary.data.json_types import EarlierCallJson

        given = validated(raw, EarlierCallJson)
        if given.op == "" or (given.schema and not given.op):
            raise InvalidVariation("'op' is missing")
        fields: dict[str, Any] = fields_of(given) | {"args": args_from_json(given.args)}
        return cls(**fields)

    def __str__(self) -> str:
        shared = {name: f"this call's {operand}" for name, operand in self.shares.items()}
        arguments = Variation("", shared | self.args).describe_args()
        text = f"{self.op}({arguments})" if self.op else f"the same call with {arguments or 'other values'}"
        return f"{text}, whose buffers are used again" if self.reused else text


def _prelude_to_json(prelude: Sequence[EarlierCall], *, hashed_only: bool) -> dict[str, Any]:
    """Return a prelude's field. One that `before` can express is written so, and has one id in either form."""
    calls = [call.to_json(hashed_only=hashed_only) for call in prelude if not (hashed_only and call.observed)]
    if len(calls) == 1 and calls[0].keys() <= {"args"}:
        return {"before": calls[0].get("args", {})}
    return {"prelude": calls} if calls else {}


def _prelude_from_json(before: dict[str, Any] | None, entries: list[Any]) -> tuple[EarlierCall, ...]:
    if before is not None:
        if entries:
            raise InvalidVariation("give 'before' or 'prelude', not both: 'before' is a prelude of one call")
        return (EarlierCall(args_from_json(before)),)
    if len(entries) > MAX_PRELUDE:
        raise InvalidVariation(f"the prelude has {len(entries):,} calls; the limit is {MAX_PRELUDE}")
    prelude = []
    for number, entry in enumerate(entries, 1):
        try:
            prelude.append(EarlierCall.from_json(entry))
        except InvalidVariation as error:
            raise InvalidVariation(f"call {number} of the prelude: {error}") from None
    return tuple(prelude)


@dataclass(frozen=True, eq=True)
class Variation:
    """One call of one op. `args` holds JSON values, with a `TensorSpec` for each tensor.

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
    prelude: tuple[EarlierCall, ...] = ()  # the calls made before this one, in order
    models: dict[str, int] = field(default_factory=dict)  # calls by model; set when files are read
    device: RecordedDevice = field(default_factory=RecordedDevice)  # of a ttnn call; only a mesh is in the id
    point: GridPoint | None = None  # its position, if it came from a grid
    decode_calls: int = 0  # those of `calls` that are made after the prompt

    @property
    def name(self) -> str:
        """`relu` for `aten.relu.default` and for `ttnn.relu`."""
        return short_name(self.op)

    @cached_property
    def id(self) -> str:
        """The op's name and twelve decimal digits. Hex digits could spell words that `-k add` would match."""
        digest = hashlib.sha256(_canonical_json(self.to_json(hashed_only=True)).encode()).digest()
        return f"{self.name}-{int.from_bytes(digest[:8], 'big') % 10**12:012d}"

    def earlier_calls(self) -> list[Variation]:
        """Return each call of the prelude as a variation of its own, with all its arguments."""
        return [self.in_full(call) for call in self.prelude]

    def in_full(self, call: EarlierCall) -> Variation:
        """Return an earlier call as a variation of its own, with this one's settings and device."""
        tensors = named_tensors(self.args)
        args = dict(call.args) if call.op else self.args | call.args
        for name, operand in call.shares.items():
            if operand not in tensors:
                raise InvalidVariation(
                    f"shares names {operand!r:.60}; the tensors of {self.op} are {', '.join(tensors) or 'none'}"
                )
            args[name] = replace(tensors[operand], same_as=None)
        op, schema = (call.op, call.schema) if call.op else (self.op, self.schema)
        return Variation(op, args, schema=schema, settings=self.settings, device=self.device)

    def earlier_call(self, earlier: Variation) -> EarlierCall:
        """Return another call as one of this one's prelude: by the arguments that differ, where that is enough."""
        is_same_op = (earlier.op, earlier.schema) == (self.op, self.schema)
        if not is_same_op or not earlier.args.keys() >= self.args.keys():
            return EarlierCall(earlier.args, earlier.op, schema=earlier.schema)
        return EarlierCall(changed_arguments(earlier.args, self.args))

    def map_arguments(self, convert: Callable[[dict[str, Any]], dict[str, Any]]) -> Variation:
        """Return the variation with its arguments converted, and those that its earlier calls give."""
        prelude = tuple(replace(call, args=convert(call.args)) for call in self.prelude)
        return replace(self, args=convert(self.args), prelude=prelude)

    def with_prelude_in_id(self) -> Variation:
        """Return the variation with an id that tells it from the same call after other calls."""
        return replace(self, prelude=tuple(replace(call, observed=False) for call in self.prelude))

    def to_json(self, *, hashed_only: bool = False) -> dict[str, Any]:
        raw: dict[str, Any] = {"op": self.op, "args": args_to_json(self.args, hashed_only=hashed_only)}
        if settings := self.settings.to_json():
            raw["settings"] = settings
        raw |= _prelude_to_json(self.prelude, hashed_only=hashed_only)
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
            "prelude": _prelude_from_json(fields.pop("before"), given.prelude),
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
    """Yield every tensor in an argument, or in a dict of arguments, in order."""
    if isinstance(value, TensorSpec):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(item)


def operand_name(argument: str, position: int | None = None) -> str:
    """Return the name by which `same_as` and `shares` refer to a tensor: `other`, or `tensors[0]` in a list."""
    return argument if position is None else f"{argument}[{position}]"


def by_operand_name(args: Mapping[str, Any]) -> dict[str, Any]:
    """Return every argument, or every item of one that is a list, by its operand name."""
    return {
        operand_name(name, position): item
        for name, value in args.items()
        for position, item in (enumerate(value) if isinstance(value, list) else [(None, value)])
    }


def changed_arguments(args: Mapping[str, Any], others: Mapping[str, Any]) -> dict[str, Any]:
    """Return the arguments that `others` lacks or gives another value."""
    return {name: value for name, value in args.items() if name not in others or value != others[name]}


def named_tensors(args: Mapping[str, Any]) -> dict[str, TensorSpec]:
    """Return a call's tensors by their operand names."""
    return {name: item for name, item in by_operand_name(args).items() if isinstance(item, TensorSpec)}


def with_operands(args: Mapping[str, Any], replacements: Mapping[str, Any]) -> dict[str, Any]:
    """Return the arguments with some operands replaced. `replacements` is keyed by operand name."""

    def replaced(name: str, value: Any) -> Any:
        if isinstance(value, list):
            return [replacements.get(operand_name(name, place), item) for place, item in enumerate(value)]
        return replacements.get(name, value)

    return {name: replaced(name, value) for name, value in args.items()}


def aliases_in(specs: Mapping[str, Any]) -> dict[str, str]:
    """Return the name of each operand that has `same_as`, with the name of the operand that it is."""
    return {name: tensor.same_as for name, tensor in named_tensors(specs).items() if tensor.same_as}


def with_aliases(args: Mapping[str, Any], specs: Mapping[str, Any]) -> dict[str, Any]:
    """Return real arguments, torch's or ttnn's, with each operand that has `same_as` replaced by the one it names."""
    aliases = aliases_in(specs)
    operands = by_operand_name(args) if aliases else {}
    return with_operands(args, {name: operands[original] for name, original in aliases.items()})


def checked_aliases(args: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments without any `same_as` that cannot hold. Raise if one names no tensor.

    A grid or a mutation may change only one tensor of a pair, and the two are then distinct.
    """
    tensors, distinct = named_tensors(args), {}
    for name, original_name in aliases_in(args).items():
        if original_name not in tensors:
            raise InvalidVariation(
                f"argument {name!r}: same_as names {original_name!r:.60}, which is no tensor here"
            )
        alias, original = tensors[name], tensors[original_name]
        fields = ("shape", "dtype", "stride", "layout", "memory", "placement")
        if original.same_as or any(getattr(alias, key) != getattr(original, key) for key in fields):
            distinct[name] = replace(alias, same_as=None)
    return with_operands(args, distinct) if distinct else args


def dtypes_in(args: dict[str, Any]) -> frozenset[str]:
    """Return the dtypes of the tensors, and any dtype that an argument names."""
    named = (value for value in args.values() if isinstance(value, str) and value in DTYPE_BYTES)
    return frozenset([*(tensor.dtype for tensor in tensors_in(args)), *named])


def merge(variations: Iterable[Variation]) -> list[Variation]:
    """Return one variation for each id, in first-seen order, with the calls of its duplicates added up.

    A call that captures saw after different preludes stays a case for each, since either may be the wrong one.
    """
    merged: dict[str, Variation] = {}
    for variation in variations:
        first = merged.setdefault(variation.id, variation)
        if first.prelude and variation.prelude and first.prelude != variation.prelude:
            variation = variation.with_prelude_in_id()
            first = merged.setdefault(variation.id, variation)
        if first is not variation:
            merged[variation.id] = replace(
                first,
                prelude=first.prelude or variation.prelude,
                calls=first.calls + variation.calls,
                decode_calls=first.decode_calls + variation.decode_calls,
                modules=_sum_counts(first.modules, variation.modules),
                models=_sum_counts(first.models, variation.models),
                baseline=first.baseline or variation.baseline,
                point=first.point or variation.point,
                notes=tuple(dict.fromkeys(first.notes + variation.notes)),
            )
    return list(merged.values())


def by_phase(variations: Sequence[Variation]) -> dict[str, list[Variation]]:
    """Split variations into `prefill` and `decode`, each with its number of calls in that phase.

    If no call is made during decode, there is a single phase, named "".
    """
    if not any(variation.decode_calls for variation in variations):
        return {"": list(variations)}
    phases = {
        "prefill": [
            replace(variation, calls=variation.calls - variation.decode_calls) for variation in variations
        ],
        "decode": [replace(variation, calls=variation.decode_calls) for variation in variations],
    }
    return {name: [variation for variation in calls if variation.calls > 0] for name, calls in phases.items()}


def _sum_counts(first: dict[str, int], second: dict[str, int]) -> dict[str, int]:
    total = Counter(first)
    total.update(second)
    return dict(total)


def flat_row(variation: Variation, options: Mapping[str, Any]) -> dict[str, Any]:
    """Return a variation as a flat table row.

    The shape and dtype are those of the first tensor. The dtype and settings are those in effect under the
    run's `options`.
    """
    first, own = next(tensors_in(variation.args), None), variation.settings
    accumulates = options.get("fp32_accumulate") or None
    shape = dtype = None
    if first:
        shape, dtype = "x".join(map(str, first.shape)), first.dtype
        if dtype in FLOAT_DTYPES:
            dtype = options.get("dtype") or dtype
    return {
        "id": variation.id,
        "op": variation.op,
        "args": variation.describe_args(),
        "shape": shape,
        "dtype": dtype,
        "fidelity": own.fidelity or options.get("fidelity"),
        "fp32_accumulate": accumulates if own.fp32_accumulate is None else own.fp32_accumulate,
        "models": ", ".join(variation.models),
        "calls": variation.calls,
    }


def with_axes(rows: Sequence[dict[str, Any]], variations: Sequence[Variation]) -> list[dict[str, Any]]:
    """Return the rows with a column for each grid axis. An axis whose name is taken becomes `axis_NAME`."""
    points = [variation.point.at if variation.point else {} for variation in variations]
    axes = dict.fromkeys(axis for labels in points for axis in labels)
    for axis in _SHARED_COLUMNS:
        if all(
            labels[axis] in (row[axis], "default", "none")
            for row, labels in zip(rows, points, strict=True)
            if axis in labels
        ):
            axes.pop(axis, None)
    return [
        row | {f"axis_{axis}" if axis in row else axis: labels.get(axis) for axis in axes}
        for row, labels in zip(rows, points, strict=True)
    ]
