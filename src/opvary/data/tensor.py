"""The description of a tensor argument, of the values that fill it, and of ttnn's config objects."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import cycle, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from opvary.data.mesh import REPLICATE, Placement

if TYPE_CHECKING:
    import msgspec

DTYPE_BYTES = {
    "bool": 1,
    "uint8": 1,
    "int8": 1,
    "int16": 2,
    "uint16": 2,
    "int32": 4,
    "uint32": 4,
    "int64": 8,
    "bfloat4_b": 1,
    "bfloat8_b": 1,
    "bfloat16": 2,
    "float16": 2,
    "float32": 4,
    "float64": 8,
    "complex32": 4,
    "complex64": 8,
    "complex128": 16,
}
BLOCK_FLOATS = ("bfloat4_b", "bfloat8_b")
BLOCK_WIDTH = 16  # of a block float: the elements of a row that share an exponent
# The ttnn dtypes that torch lacks or barely supports, each with a torch dtype that holds all its values.
HOST_DTYPES = {"bfloat4_b": "bfloat16", "bfloat8_b": "bfloat16", "uint16": "int32", "uint32": "int64"}
FLOAT_DTYPES = frozenset({*BLOCK_FLOATS, "bfloat16", "float16", "float32", "float64"})
LAYOUTS = ("tile", "row_major")
MEMORIES = ("dram", "l1", "height_sharded", "width_sharded", "block_sharded", "host")
TILE = 32  # elements along each side
MAX_RANK = 16
MAX_NESTING = 4
_NON_FINITE = ("nan", "inf", "-inf")
_PAIR_KINDS = ("normal", "uniform", "distinct", "sorted")
_LIST_KINDS = ("data", "choice", "quantiles")
Number = bool | int | float | str  # the string is one of _NON_FINITE
_Struct = TypeVar("_Struct", bound="msgspec.Struct")


class Config(Mapping[str, Any]):
    """An immutable ttnn config. `type` names the class, and the items are its constructor's arguments."""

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
        """Return a copy with these fields replaced."""
        return Config(self.type, **self._fields | fields)

    def to_json(self) -> dict[str, Any]:
        return {"type": self.type, **{name: _to_json(value) for name, value in self.items()}}


def round_up(size: int, step: int) -> int:
    """Return the least multiple of `step` that is at least `size`."""
    return size + -size % step


def _to_json(value: Any) -> Any:
    if isinstance(value, list):
        return [_to_json(item) for item in value]
    return value.to_json() if isinstance(value, Config) else value


@dataclass(frozen=True)
class StoredTensor:
    """One tensor in a file. A variation's id uses the file's hash and not its path, so the file may move."""

    file: str = field(compare=False)
    name: str
    sha256: str = ""

    def to_json(self, *, hashed_only: bool = False) -> dict[str, str]:
        return ({} if hashed_only else {"file": self.file}) | {"name": self.name, "sha256": self.sha256}


def file_digest(path: Path) -> str:
    """Return the SHA-256 of a file, cached until the file changes. Raise `OSError` if it cannot be read."""
    status = path.stat()
    return _cached_digest(path.resolve(), status.st_size, status.st_mtime_ns)


@lru_cache(maxsize=256)
def _cached_digest(path: Path, size: int, mtime_ns: int) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def map_stored_values(raw: Any, change: Callable[[dict[str, Any]], dict[str, Any]]) -> Any:
    """Return a variation's JSON, or any part of it, with `change` applied to each `stored` entry."""
    if isinstance(raw, list):
        return [map_stored_values(item, change) for item in raw]
    if not isinstance(raw, dict):
        return raw
    stored = raw.get("stored")
    if isinstance(stored, dict) and isinstance(stored.get("file"), str):
        return raw | {"stored": change(stored)}
    return {key: map_stored_values(item, change) for key, item in raw.items()}


class InvalidVariation(ValueError):
    """A variation breaks the format. The reader adds the file and the entry."""


def is_number(value: object) -> bool:
    return isinstance(value, int | float) or value in _NON_FINITE


def from_number(value: bool | int | float) -> Number:
    """Return a number as a variation holds it: a non-finite one becomes a string."""
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def to_number(value: Number) -> Any:
    """Return the Python number for a number in a variation. This is the inverse of `from_number`."""
    return float(value) if isinstance(value, str) else value


def check_keys(raw: dict[str, Any], known: Collection[str]) -> None:
    """Raise `InvalidVariation` if `raw` has a key that is not in `known`."""
    for key in raw:
        if key not in known:
            raise InvalidVariation(f"unknown field {key!r}; the fields are {', '.join(sorted(known))}")


def validated(raw: Any, struct: type[_Struct], name: str = "") -> _Struct:
    """Convert a JSON object to `struct`, or raise `InvalidVariation` with the field and the cause.

    `name` is the object's own place, for the message. A field that is null counts as left out.
    """
    import msgspec  # see json_types

    try:
        if isinstance(raw, dict):
            check_keys(raw, struct.__struct_fields__)  # msgspec would not list the known ones
            raw = {key: value for key, value in raw.items() if value is not None}
        return msgspec.convert(raw, struct)
    except (InvalidVariation, msgspec.ValidationError, UnicodeError) as error:
        cause = str(error).replace("`$.", "`")
        raise InvalidVariation(f"{name}: {cause}" if name else cause) from None


def fields_of(struct: msgspec.Struct) -> dict[str, Any]:
    return {name: getattr(struct, name) for name in struct.__struct_fields__}


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    """Raise `InvalidVariation` if `value` is not one of `choices`."""
    if not isinstance(value, str) or value not in choices:
        raise InvalidVariation(f"unknown {name} {value!r:.60}; choose from {', '.join(choices)}")


def plain_from_json(value: Any, depth: int = 0) -> Any:
    """Convert a JSON value that holds no tensors: a number, text, a list or a config."""
    if not isinstance(value, list | dict):
        return from_number(value) if isinstance(value, float) else value
    if depth > MAX_NESTING:
        raise InvalidVariation("a config is nested too deeply")
    if isinstance(value, list):
        return [plain_from_json(item, depth + 1) for item in value]
    if not isinstance(value.get("type"), str):
        raise InvalidVariation('a config needs a "type", the name of its class')
    fields = {name: plain_from_json(item, depth + 1) for name, item in value.items() if name != "type"}
    return Config(value["type"], **fields)


def _canonical_number(value: Any) -> Number:
    """Validate a number and return its canonical form, so that 100 and 100.0 give the same id."""
    if not is_number(value):
        raise InvalidVariation(f"{value!r:.60} is not a number")
    if isinstance(value, int) and abs(value) >= 2**1024:
        raise InvalidVariation("a number is too large")
    if isinstance(value, bool):
        return int(value)
    is_whole = isinstance(value, float) and value.is_integer() and abs(value) < 2**53 and str(value) != "-0.0"
    return int(value) if is_whole else from_number(value)


@dataclass(frozen=True)
class Values:
    """How a tensor is filled; docs/variations.md lists the kinds."""

    kind: str
    params: tuple[Number, ...] = ()
    source: StoredTensor | None = None  # of the kind `stored`

    def __post_init__(self) -> None:
        object.__setattr__(self, "params", tuple(_canonical_number(param) for param in self.params))

    @classmethod
    def from_json(cls, raw: Any) -> Values:
        if not isinstance(raw, dict) or len(raw) != 1:
            raise InvalidVariation('values must have one key, as in {"fill": 0}')
        ((kind, given),) = raw.items()
        check_choice("kind of values", kind, ("fill", *_PAIR_KINDS, *_LIST_KINDS, "sweep", "stored"))
        if kind == "stored":
            from opvary.data.json_types import StoredJson

            return cls(kind, source=StoredTensor(**fields_of(validated(given, StoredJson, kind))))
        if kind == "fill":
            return cls(kind, (given,))
        if kind == "sweep":
            check_choice("sweep", given, ("bfloat16",))
            return cls(kind)
        if not isinstance(given, list) or (kind == "choice" and not given):
            raise InvalidVariation(f"{kind} takes a list of numbers")
        values = cls(kind, tuple(given))
        if kind == "quantiles":
            numbers = [param for param in values.params if not isinstance(param, str)]
            if len(numbers) < max(len(given), 2) or numbers != sorted(numbers):
                raise InvalidVariation("quantiles takes two or more finite numbers, in rising order")
        if kind in _PAIR_KINDS:
            if len(given) != 2 or any(isinstance(param, str) for param in values.params):
                raise InvalidVariation(f"{kind} takes two finite numbers")
            if kind == "normal" and given[1] < 0:
                raise InvalidVariation(f"normal has a negative standard deviation, {given[1]}")
            if kind != "normal" and given[0] > given[1]:
                raise InvalidVariation(f"{kind} has its low end, {given[0]}, above its high end, {given[1]}")
        return values

    def to_json(self, *, hashed_only: bool = False) -> dict[str, Any]:
        if self.source:
            return {"stored": self.source.to_json(hashed_only=hashed_only)}
        if self.kind == "sweep":
            return {"sweep": "bfloat16"}
        return {self.kind: self.params[0] if self.kind == "fill" else list(self.params)}


@dataclass(frozen=True)
class TensorSpec:
    """A tensor argument. A stride that is contiguous in effect is dropped."""

    shape: tuple[int, ...]
    dtype: str
    stride: tuple[int, ...] | None = None
    values: Values | None = None
    observed: Values | None = None  # what a capture saw; not in the id, and used only on request
    assumed: bool = False  # the source gave no dtype; not in the id
    layout: str | None = None  # None leaves it to the kernel
    memory: str | Config | None = None  # None is interleaved DRAM
    padding: Number | None = None  # what the tile padding holds before the call
    padded_shape: tuple[int, ...] | None = None  # where it is not what the layout implies
    tile: tuple[int, ...] | None = None  # None is 32 by 32
    same_as: str | None = None  # the operand, such as `other` or `tensors[0]`, that is the same tensor
    placement: Placement | None = None  # on a mesh, where `shape` is one chip's; None is replicated

    def __post_init__(self) -> None:
        if self.placement is not None:
            object.__setattr__(self, "placement", _canonical_placement(self.placement, len(self.shape)))
        if self.stride is not None and _is_contiguous(self.shape, self.stride):
            object.__setattr__(self, "stride", None)
        if self.memory == "dram":
            object.__setattr__(self, "memory", None)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def storage_size(self) -> int:
        """How many elements lie between the first and the last, inclusive."""
        if self.stride is None or self.numel == 0:
            return self.numel
        return 1 + sum((size - 1) * step for size, step in zip(self.shape, self.stride, strict=True))

    @classmethod
    def from_json(cls, raw: dict[str, Any]) -> TensorSpec:
        from opvary.data.json_types import TensorJson

        given = validated(raw, TensorJson)
        fields = fields_of(given)
        check_choice("dtype", given.dtype, DTYPE_BYTES)
        if (rank := max(len(given.shape), len(given.padded_shape or ()))) > MAX_RANK:
            raise InvalidVariation(f"rank {rank} is above the limit of {MAX_RANK}")
        if given.stride is not None and len(given.stride) != len(given.shape):
            raise InvalidVariation(
                f"the shape has {len(given.shape)} sizes but there are {len(given.stride)} strides"
            )
        for key in ("values", "observed"):
            if fields[key] is not None:
                fields[key] = values = Values.from_json(fields[key])
                needed = math.prod(given.shape)
                if values.kind == "data" and len(values.params) != needed:
                    raise InvalidVariation(f"data has {len(values.params)} numbers; the shape needs {needed}")
        if given.layout is not None:
            check_choice("layout", given.layout, LAYOUTS)
        if isinstance(given.memory, str):
            check_choice("memory", given.memory, MEMORIES)
        fields["memory"] = plain_from_json(given.memory)
        if given.padding is not None:
            fields["padding"] = _canonical_number(given.padding)
        if given.placement is not None:
            fields["placement"] = _placement_from_json(given.placement)
        return cls(**fields)

    def to_json(self, *, hashed_only: bool = False) -> dict[str, Any]:
        raw: dict[str, Any] = {"shape": list(self.shape), "dtype": self.dtype}
        if self.stride is not None:
            raw["stride"] = list(self.stride)
        if self.values is not None:
            raw["values"] = self.values.to_json(hashed_only=hashed_only)
        for key in ("layout", "memory", "padding", "padded_shape", "tile", "same_as"):
            if (value := getattr(self, key)) is not None:
                raw[key] = list(value) if isinstance(value, tuple) else value
        if isinstance(self.memory, Config):
            raw["memory"] = self.memory.to_json()
        if self.placement:
            raw["placement"] = [REPLICATE if dim is None else dim for dim in self.placement]
        if self.observed is not None and not hashed_only:
            raw["observed"] = self.observed.to_json()
        if self.assumed and not hashed_only:
            raw["assumed"] = True
        return raw

    def __str__(self) -> str:
        extras = self.to_json(hashed_only=True)
        del extras["shape"], extras["dtype"]
        if isinstance(self.memory, Config):
            extras["memory"] = " ".join(str(value).lower() for value in self.memory.values())
        details = "".join(f" {key}={value!s:.60}" for key, value in extras.items())
        return f"{self.dtype}{list(self.shape)}{details}"


def _placement_from_json(entries: list[Any]) -> Placement:
    for entry in entries:
        if entry != REPLICATE and not (type(entry) is int and -MAX_RANK <= entry < MAX_RANK):
            raise InvalidVariation(
                f'placement has "{REPLICATE}" or a dimension for each axis of the mesh, not {entry!r:.60}'
            )
    return tuple(None if entry == REPLICATE else entry for entry in entries)


def _canonical_placement(placement: Placement, rank: int) -> Placement | None:
    """Return a placement with its dimensions counted from the front, or None if nothing is sharded.

    A dimension may lie past the tensor's rank, since ttnn keeps a placement through a reshape.
    """
    dims = tuple(dim + rank if dim is not None and -rank <= dim < 0 else dim for dim in placement)
    return None if all(dim is None for dim in dims) else dims


def reshaped(tensor: TensorSpec, shape: tuple[int, ...]) -> TensorSpec:
    """Return the tensor with another shape. Dimensions keep their order in memory, and listed values repeat."""
    if shape == tensor.shape:
        return tensor
    stride, values = None, tensor.values
    if tensor.stride is not None:
        steps, next_step = [0] * len(shape), 1
        for old_step, dim in sorted(zip(tensor.stride, range(len(shape)), strict=True)):
            if old_step:
                steps[dim], next_step = next_step, next_step * shape[dim]
        stride = tuple(steps)
    if values is not None and values.kind == "data":
        values = Values("data", tuple(islice(cycle(values.params or (0,)), math.prod(shape))))
    return replace(tensor, shape=shape, stride=stride, values=values, observed=None, padded_shape=None)


def _is_contiguous(shape: tuple[int, ...], stride: tuple[int, ...]) -> bool:
    expected = 1
    for size, step in zip(reversed(shape), reversed(stride), strict=True):
        if size != 1 and step != expected:
            return 0 in shape
        expected *= size
    return True
