"""The parameters of ttnn's operations and config classes, available without importing ttnn.

They are those of every known release together: the bundled ones, and the installed one. A variation's id leaves out
arguments that are at their default in the oldest release that takes them, so the bundled defaults must never change.
"""

from __future__ import annotations

import ast
import difflib
import json
import re
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from opvary.data.tensor import InvalidVariation
from opvary.ttnn_api.surveys import Survey, bundled_surveys, stored_survey

COMPUTE_CONFIG = "WormholeComputeKernelConfig"  # the one class for every chip
INDEXING = "ttnn.Tensor.__getitem__"
SEMAPHORE, SUB_DEVICE = "global_semaphore", "SubDeviceId"
# Registered with ttnn, but no computation: they move tensors to or from the host, or touch files.
TRANSFERS = frozenset(
    f"ttnn.{name}"
    for name in """from_torch as_tensor from_buffer to_torch to_device from_device to_dtype deallocate
    dump_tensor load_tensor allocate_tensor_on_device allocate_tensor_on_host copy_host_to_device_tensor
    copy_host_to_device_tensor_partial copy_device_to_host_tensor pearson_correlation_coefficient
    """.split()  # noqa: SIM905
)
# These are written in Python, so they have no typed signature. ttnn registers only the first.
PYTHON_OPS = {
    INDEXING: "(input_tensor: Tensor, slices: Index)",
    "ttnn.global_avg_pool2d": (
        "(input_tensor: Tensor, *, memory_config: MemoryConfig | None = None, dtype: DataType | None = None)"
    ),
}
# The fields that variations store for classes whose constructor arguments differ from their properties.
RESHAPED_CLASSES = {
    "MemoryConfig": (
        "(*, memory_layout: TensorMemoryLayout, buffer_type: BufferType, grid: CoreRangeSet | None = None,"
        " shard_shape: list[int] | None = None, orientation: ShardOrientation = 'ROW_MAJOR',"
        " distribution: ShardDistributionStrategy = 'ROUND_ROBIN_1D')"
    ),
    "UnaryWithParam": "(*, op_type: UnaryOpType, params: list[int | float] = [])",
    "Tile": "(*, tile_shape: list[int], transpose_tile: bool = False)",
    "slice": "(*, start: int | None = None, stop: int | None = None, step: int | None = None)",
}
# The fields that say how to create an object that belongs to a device. No `cores` means the whole grid, and
# semaphores of one call with the same `shared` are one object. `sub_devices` are those of the loaded manager.
_HANDLE_CLASSES = {
    SEMAPHORE: (
        "(*, cores: CoreRangeSet | None = None, initial_value: int = 0, buffer_type: BufferType = 'L1',"
        " shared: int = 0)"
    ),
    SUB_DEVICE: "(*, index: int = 0, sub_devices: list[CoreRangeSet] = [], local_l1_size: int = 0)",
}
_OPERANDS = re.compile(
    r"(input_)?tensors?(_[abc])?|input(_[abc])?|other|predicate|(true|false)_value|(optional_)?output_tensor"
)
_MAX_SIGNATURE_LENGTH = 10_000
_KEYWORD_MARKER = "_keywords_follow"


@dataclass(frozen=True)
class ParameterType:
    """One of the types that a parameter takes. A list's `items` are the types that its items take."""

    name: str
    items: tuple[ParameterType, ...] = ()

    def __str__(self) -> str:
        return f"a list of {' or '.join(map(str, self.items))}" if self.items else self.name


@dataclass(frozen=True)
class TtnnParameter:
    """A parameter of one overload, or a field of a config."""

    name: str
    types: tuple[ParameterType, ...]
    keyword_only: bool
    is_required: bool
    default: Any

    def takes(self, name: str) -> bool:
        return any(allowed.name == name for allowed in self.types)

    @property
    def is_device(self) -> bool:
        return self.takes("MeshDevice")


Overload = dict[str, TtnnParameter]


_imported: list[Survey | None] = []  # the survey of the ttnn in this process, once it has been read


def installed_survey() -> Survey | None:
    """Return the survey of the installed ttnn, or None without one."""
    return _imported[0] if _imported else stored_survey()


def use_survey(survey: Survey | None) -> None:
    """Take `survey` for that of the installed ttnn, which this process has imported."""
    _imported[:] = [next((bundled for bundled in bundled_surveys() if bundled == survey), survey)]
    for cached in (_known_surveys, signature_table, fields_of):
        cached.cache_clear()


@cache
def _known_surveys() -> list[Survey]:
    """Return the bundled surveys, the oldest first, and then that of the installed ttnn."""
    return [*bundled_surveys(), *filter(None, [installed_survey()])]


@cache
def signature_table() -> Survey:
    """Return the union of the known surveys. Paths under ttnn are those of the installed release."""
    ops = {name: [text] for name, text in PYTHON_OPS.items()}
    aliases: dict[str, str] = {}
    classes: dict[str, Any] = {}
    enums: dict[str, Any] = {}
    for survey in _known_surveys():
        # An op that becomes an alias keeps its name, which is part of the id.
        aliases = {alias: op for alias, op in survey["aliases"].items() if alias not in ops} | aliases
        for name, signatures in survey["ops"].items():
            ops[name] = list(dict.fromkeys([*ops.get(name, ()), *signatures]))
        classes |= {name: {"path": entry["path"]} for name, entry in survey["classes"].items()}
        for name, entry in survey["enums"].items():
            members = [*enums.get(name, entry)["members"].split(), *entry["members"].split()]
            enums[name] = {"path": entry["path"], "members": " ".join(dict.fromkeys(members))}
    return {"aliases": aliases, "enums": enums, "classes": classes, "ops": ops}


def is_known_op(op: str) -> bool:
    return op in signature_table()["ops"]


def takes_any_integers(op: str, name: str) -> bool:
    """Return whether the argument may hold any integers, unlike a position, an index or a page table."""
    return _OPERANDS.fullmatch(name) is not None and "embedding" not in op


def is_config_class(name: str) -> bool:
    """Return whether `name` is one of the config classes that a variation can hold."""
    return name in RESHAPED_CLASSES or name in _HANDLE_CLASSES or name in signature_table()["classes"]


@cache
def fields_of(name: str) -> Overload:
    """Return the fields that a config class has in any known release, each with its oldest default."""
    if not is_config_class(name):
        raise InvalidVariation(f"{name!r:.60} is not one of ttnn's config classes")
    if declared := RESHAPED_CLASSES.get(name) or _HANDLE_CLASSES.get(name):
        return parse_signature(declared)
    versions = [fields_in(survey, name) for survey in _known_surveys() if name in survey["classes"]]
    fields = {}
    for field in dict.fromkeys(field for version in versions for field in version):
        found = [version[field] for version in versions if field in version]
        fields[field] = replace(
            found[0],
            types=tuple(dict.fromkeys(allowed for parameter in found for allowed in parameter.types)),
            is_required=len(found) == len(versions) and all(parameter.is_required for parameter in found),
        )
    return fields


def fields_in(survey: Survey | None, name: str) -> Overload:
    """Return the fields of a config class in one survey, or in any if that survey does not describe them."""
    takes = survey["classes"].get(name, {}).get("takes") if survey else None
    return parse_signature(takes) if takes else fields_of(name)


def changed_defaults(source: Overload, destination: Overload) -> dict[str, Any]:
    """Return the defaults of `source` that a call must spell out to mean the same to `destination`."""
    return {
        name: parameter.default
        for name, parameter in source.items()
        if parameter.default is not None
        and name in destination
        and destination[name].default != parameter.default
    }


def overloads_of(op: str, declared: str | None = None) -> list[Overload]:
    """Return the overloads of a ttnn op, or raise `InvalidVariation` if there is no such op.

    `declared` is a signature stored in the variation, because no bundled release takes its call.
    """
    if op in TRANSFERS:
        raise InvalidVariation(f"{op} is a transfer, not a computation on the device")
    if declared is not None:
        if not all(part.isidentifier() and not part.startswith("_") for part in op.split(".")):
            raise InvalidVariation(f"{op!r:.100} is not one of ttnn's operations")
        return [parse_signature(declared)]
    if not is_known_op(op):
        close = difflib.get_close_matches(op[:100], signature_table()["ops"], n=1, cutoff=0.85)
        hint = f"; did you mean {close[0]}?" if close else ""
        raise InvalidVariation(f"{op!r:.100} is not one of ttnn's operations{hint}")
    return [parse_signature(text) for text in signature_table()["ops"][op]]


def overloads_by_release(op: str, declared: str | None = None) -> list[list[Overload]]:
    """Return the overloads of a ttnn op in each known release where they differ, the oldest first."""
    if declared is not None or op in PYTHON_OPS or op in TRANSFERS or not is_known_op(op):
        return [overloads_of(op, declared)]
    releases = dict.fromkeys(tuple(survey["ops"][op]) for survey in _known_surveys() if op in survey["ops"])
    return [list(map(parse_signature, signatures)) for signatures in releases]


def compute_argument(overload: Overload) -> str | None:
    """Return the name of the parameter that takes the compute kernel config, if there is one."""
    return next((name for name, parameter in overload.items() if parameter.takes(COMPUTE_CONFIG)), None)


@cache
def parse_signature(signature: str) -> Overload:
    """Parse a parameter list such as `(x: Tensor, *, dim: int = -1)`, without running any of it."""
    try:
        # ttnn has required parameters after optional ones, which Python allows only among keywords.
        inner = (
            signature[:_MAX_SIGNATURE_LENGTH].removeprefix("(").replace("*,", f"{_KEYWORD_MARKER}: None,", 1)
        )
        (function,) = ast.parse(f"def _(*, _: None, {inner}: ...").body
        arguments = function.args  # type: ignore[attr-defined]
        overload = {}
        keyword_only = False
        for argument, default in zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True):
            if argument.arg == _KEYWORD_MARKER:
                keyword_only = True
            elif argument.arg != "_":
                overload[argument.arg] = TtnnParameter(
                    argument.arg,
                    _parse_types(argument.annotation),
                    keyword_only=keyword_only,
                    is_required=default is None,
                    default=None if default is None else json.loads(json.dumps(ast.literal_eval(default))),
                )
        return overload
    except (SyntaxError, ValueError, TypeError, AttributeError, RecursionError, MemoryError):
        raise InvalidVariation(
            f"the schema {signature!r:.100} is not a list of parameters with types"
        ) from None


def _parse_types(node: Any) -> tuple[ParameterType, ...]:
    """Return the types that an annotation such as `list[int] | None` allows."""
    if isinstance(node, ast.BinOp):
        return _parse_types(node.left) + _parse_types(node.right)
    if isinstance(node, ast.Tuple):
        return sum(map(_parse_types, node.elts), ())
    if isinstance(node, ast.Subscript):
        return (ParameterType("list", _parse_types(node.slice)),)
    if isinstance(node, ast.Name) and node.id == "GlobalSemaphoreArg":  # ttnn's name for one or several
        return ParameterType(SEMAPHORE), ParameterType("list", (ParameterType(SEMAPHORE),))
    return (ParameterType("None" if isinstance(node, ast.Constant) else node.id),)
