"""Ops' schemas, from torch or from ttnn's signatures; an op's variants; and checking a variation."""

from __future__ import annotations

import difflib
import importlib
import importlib.util
import runpy
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

import torch

from opvary.data.tensor import DTYPE_BYTES, InvalidVariation, TensorSpec, check_choice, from_number, is_number
from opvary.data.variation import TTNN, Variation, checked_aliases, namespace_of
from opvary.errors import UserError
from opvary.ops.placement import OUTPUT_NAMES
from opvary.ttnn_api.arguments import check_tensor, overload_for
from opvary.ttnn_api.releases import canonical_on_any_release
from opvary.ttnn_api.signatures import TtnnParameter, overloads_by_release, overloads_of

MEMORY_FORMATS = ("contiguous_format", "preserve_format", "channels_last", "channels_last_3d")
# Schemas store these enums' defaults as C++ integers.
_ENUM_DEFAULTS = {
    "MemoryFormat": dict(enumerate(MEMORY_FORMATS)),
    "ScalarType": {3: "int32", 4: "int64", 6: "float32"},
    "Layout": {0: "strided"},
}
# Where a tensor lives says nothing about the call's result.
_PLACEMENT_KINDS = ("Device", "Generator")
_PLACEMENT_NAMES = ("pin_memory", "non_blocking")
_KIND_NAMES = {"SymInt": "int", "SymBool": "bool", "SymFloat": "float", "number": "Scalar"}
# torch's Layout is another thing than ttnn's.
_TTNN_KINDS = {"MeshDevice": "Device", "Layout": "TensorLayout", "Shape": "int"}
_CACHE_NAMES = ("cache", "cache_tensor", "cache_tensor1", "cache_tensor2")
# Training ops name their preallocated outputs `input_grad`, `param_out`, `rstd` and the like.
_RESULT_SUFFIXES = ("_grad", "_grad_tensor", "_out")
_STATISTIC_NAMES = ("mean", "rstd", "total_norm")
_loaded_files: set[Path] = set()


@dataclass(frozen=True)
class Parameter:
    """One parameter of an op's schema."""

    name: str
    kind: str  # Tensor, Scalar, int, float, bool, str, ScalarType, MemoryFormat, Layout, Device...
    optional: bool
    is_list: bool
    optional_items: bool
    length: int | None  # of `int[2]`, which also takes one number
    has_default: bool
    default: Any  # as in a variation
    keyword_only: bool
    mutated: bool
    takes_tensor: bool  # in any overload of a ttnn op, whatever its `kind` is in the leading one

    @property
    def is_placement(self) -> bool:
        return self.kind in _PLACEMENT_KINDS or self.name in _PLACEMENT_NAMES


@dataclass(frozen=True)
class Schema:
    """An op's parameters, and optionally one variation's arguments for them."""

    op: str
    parameters: dict[str, Parameter]  # in schema order
    specs: dict[str, Any] = field(default_factory=dict, compare=False)  # of one variation: see `schema_for`

    def filled(self, args: dict[str, Any]) -> dict[str, Any]:
        """Return every argument in schema order, with defaults for those that are left out."""
        return {name: args.get(name, parameter.default) for name, parameter in self.parameters.items()}


def load_definitions(source: str) -> None:
    """Import the module or Python file in which a user defines custom ops."""
    try:
        if not source.endswith(".py"):
            importlib.import_module(source)
        elif (path := Path(source).resolve()) not in _loaded_files:
            runpy.run_path(str(path))
            _loaded_files.add(path)
    except Exception as error:
        raise UserError(f"{source}: cannot be loaded: {type(error).__name__}: {error}") from None


def find_op(op: str) -> Any:
    """Return torch's overload for a name such as `aten.add.Tensor`, or None."""
    parts = op.split(".")
    if len(parts) != 3 or not all(part.isidentifier() and part.isascii() for part in parts):
        return None
    namespace, name, overload = parts
    if namespace == "torchvision" and importlib.util.find_spec("torchvision"):
        load_definitions("torchvision")
    try:
        found = getattr(getattr(getattr(torch.ops, namespace), name), overload)
    except (AttributeError, RuntimeError):
        return None
    return found if isinstance(found, torch._ops.OpOverload) else None


@cache
def schema_of(op: str, declared: str | None = None) -> Schema:
    """Return an op's schema: the `declared` one of a custom op, or else torch's or ttnn's."""
    if namespace_of(op) == TTNN:
        return _ttnn_schema(op, declared, None)
    if declared is not None:
        try:
            parsed = torch._C.parse_schema(declared)
        except (RuntimeError, ValueError, IndexError):
            raise InvalidVariation(f"the schema {declared!r:.100} is not a torch schema") from None
    elif (found := find_op(op)) is not None:
        parsed = found._schema
    else:
        raise InvalidVariation(f"unknown op {op!r:.100}{_suggestion(op)}")
    return Schema(op, {argument.name: _torch_parameter(argument) for argument in parsed.arguments})


def schema_for(variation: Variation) -> Schema:
    """Return the schema of the overload that a variation calls, with all its arguments as `specs`."""
    if namespace_of(variation.op) == TTNN:
        schema = _ttnn_schema(variation.op, variation.schema, variation.args)
    else:
        schema = schema_of(variation.op, variation.schema)
    return replace(schema, specs=schema.filled(variation.args))


def argument_names(variation: Variation) -> list[str]:
    """Return the arguments of the overload that a variation calls. A ttnn op's schema has all overloads'."""
    if namespace_of(variation.op) == TTNN:
        return list(overload_for(variation.op, variation.args, variation.schema))
    return list(schema_of(variation.op, variation.schema).parameters)


def _ttnn_schema(op: str, declared: str | None, given: dict[str, Any] | None) -> Schema:
    """Join the overloads of a ttnn op into one schema, led by the one that takes the `given` arguments.

    With `given`, they are those of the oldest release that takes the call, and otherwise those of every release.
    """
    overloads = overloads_of(op, declared)
    leading = overloads[0] if given is None else overload_for(op, given, declared)
    if given is not None:
        overloads = next(release for release in overloads_by_release(op, declared) if leading in release)
    first, parameters = next(iter(leading), None), {}
    for name in dict.fromkeys(name for overload in (leading, *overloads) for name in overload):
        versions = [overload[name] for overload in (leading, *overloads) if name in overload]
        parameter, applies = versions[0], name in leading or given is None
        kind, is_list = _ttnn_kind(parameter)
        parameters[name] = Parameter(
            name=name,
            kind=kind,
            optional=parameter.takes("None") or not applies,
            is_list=is_list,
            optional_items=False,
            length=None,
            has_default=not parameter.is_required,
            default=parameter.default if applies else None,
            keyword_only=parameter.keyword_only,
            mutated=kind == "Tensor" and _is_written(op, parameter, is_first=name == first),
            takes_tensor=kind == "Tensor" or any(other.takes("Tensor") for other in versions),
        )
    return Schema(op, parameters)


def _ttnn_kind(parameter: TtnnParameter) -> tuple[str, bool]:
    """Return the kind of a ttnn parameter, in torch's terms where it has any, and whether it is a list."""
    item_types = [item for accepted in parameter.types if accepted.items for item in accepted.items]
    names = [accepted.name for accepted in (*parameter.types, *item_types)]
    names = [name for name in names if name not in ("None", "list", "Unbound")] or ["Unbound"]
    if "Tensor" in names:
        return "Tensor", bool(item_types)
    if {"int", "float"} <= set(names):
        return "Scalar", bool(item_types)
    return _TTNN_KINDS.get(names[0], names[0]), bool(item_types) or names[0] == "Shape"


def _is_written(op: str, parameter: TtnnParameter, *, is_first: bool) -> bool:
    """Tell from the names whether a ttnn op writes this argument. Its signature does not say."""
    if parameter.name in OUTPUT_NAMES:  # a backward op's required `output` is the forward's, and only read
        return not parameter.is_required
    if parameter.name.endswith(_RESULT_SUFFIXES) or (parameter.name in _STATISTIC_NAMES and "moreh" in op):
        return not parameter.is_required
    if parameter.name in _CACHE_NAMES:
        return "update" in op or "fill" in op
    return is_first and op.endswith(("_", "_in_place", "_inplace")) and not op.endswith("__")


def _suggestion(op: str) -> str:
    """Return a hint to append to the error for an unknown op."""
    if op.count(".") == 2 and not op.startswith("aten."):
        return "; name the module or file that defines it with --load"
    names = (name.replace("::", ".") for name in torch._C._dispatch_get_all_op_names())
    spelled = [name if name.count(".") == 2 else f"{name}.default" for name in names]
    close = difflib.get_close_matches(op[:100], spelled, n=1, cutoff=0.75)
    return f"; did you mean {close[0]}?" if close else ""


def _torch_parameter(argument: Any) -> Parameter:
    kind = argument.real_type
    flags = []
    for wrapper in ("OptionalType", "ListType", "OptionalType"):
        flags.append(kind.kind() == wrapper)
        kind = kind.getElementType() if flags[-1] else kind
    name = _KIND_NAMES.get(str(kind), str(kind))
    default = argument.default_value
    if default is not None and name in _ENUM_DEFAULTS:
        default = _ENUM_DEFAULTS[name][default]
    return Parameter(
        name=argument.name,
        kind=name,
        optional=flags[0],
        is_list=flags[1],
        optional_items=flags[2],
        length=argument.N,
        has_default=argument.has_default_value(),
        default=from_number(default) if isinstance(default, float) else default,
        keyword_only=argument.kwarg_only,
        takes_tensor=name == "Tensor",
        mutated=argument.alias_info is not None and argument.alias_info.is_write,
    )


def canonical(variation: Variation) -> Variation:
    """Validate a variation, and return it with its arguments in schema order, without defaults and devices.

    An incomplete variation is returned as it is. `opvary.ops.canonical` also does the prelude.
    Raises `InvalidVariation`.
    """
    if variation.incomplete:
        return variation
    if namespace_of(variation.op) == TTNN:
        return canonical_on_any_release(variation)
    schema = schema_of(variation.op, variation.schema)
    return replace(variation, args=checked_aliases(_canonical_args(schema, variation.args)))


def _canonical_args(schema: Schema, given: dict[str, Any]) -> dict[str, Any]:
    for name in given:
        if name not in schema.parameters:
            raise InvalidVariation(
                f"unknown argument {name!r:.60}; {schema.op} takes {', '.join(schema.parameters)}"
            )
    args = {}
    for name, parameter in schema.parameters.items():
        if parameter.is_placement:
            continue
        if name not in given:
            if not parameter.has_default and not parameter.optional:
                raise InvalidVariation(f"argument {name!r} is missing")
            continue
        try:
            value = _checked_value(parameter, given[name])
        except InvalidVariation as error:
            raise InvalidVariation(f"argument {name!r}: {error}") from None
        if parameter.kind == "Layout" and value == "strided" and parameter.optional:
            continue
        if not (parameter.has_default or parameter.optional) or value != parameter.default:
            args[name] = value
    return args


def _checked_value(parameter: Parameter, value: Any) -> Any:
    """Validate an argument against its parameter, and return it in canonical form."""
    if value is None and parameter.optional:
        return None
    if not parameter.is_list:
        return _checked_item(parameter.kind, value)
    if parameter.length and type(value) is int:
        value = [value] * parameter.length
    if not isinstance(value, list):
        raise InvalidVariation(f"expected a list of {parameter.kind}, not {value!s:.60}")
    return [
        None if item is None and parameter.optional_items else _checked_item(parameter.kind, item)
        for item in value
    ]


def _checked_item(kind: str, value: Any) -> Any:
    """Validate a single value, or one item of a list, and return it in canonical form."""
    if type(value) is int and not -(2**63) <= value < 2**63:
        raise InvalidVariation("an integer does not fit in 64 bits")
    if kind == "int" and type(value) is int:
        return value
    if kind == "Tensor" and isinstance(value, TensorSpec):
        if value.memory == "host":
            raise InvalidVariation("only a ttnn call's tensor can be on the host")
        return check_tensor(value)
    if kind in ("Tensor", "Scalar") and is_number(value):
        return from_number(value)
    if kind == "float" and is_number(value):
        return from_number(float(value))
    if kind == "bool" and type(value) in (bool, int) and value in (0, 1):
        return bool(value)
    if kind == "str" and isinstance(value, str):
        return value
    choices = {"ScalarType": DTYPE_BYTES, "MemoryFormat": MEMORY_FORMATS, "Layout": ("strided", "sparse_coo")}
    if kind in choices:
        value = value.removeprefix("torch.") if isinstance(value, str) else value
        check_choice(kind, value, choices[kind])
        return value
    raise InvalidVariation(f"expected {kind}, not {value!s:.60}")


@cache
def functional_form(op: str) -> str:
    """Map an in-place, `out` or `_copy` variant to its functional overload, and any other op to itself.

    Overloads are matched by their arguments, since torch's overload names follow no rule.
    """
    found = find_op(op)
    if found is None:
        return op
    namespace, name, _ = op.split(".")
    is_out = any(argument.is_out for argument in found._schema.arguments)
    stem = name.removesuffix("_") if not name.endswith("__") else name
    if name.startswith("__i") and found._schema.is_mutable:
        stem = "__" + name[3:]
    view = stem.removesuffix("_copy")
    if not is_out and view == name:
        return op
    wanted = _input_types(found)
    for candidate in dict.fromkeys((view, stem, f"{stem}_functional")):
        packet = getattr(getattr(torch.ops, namespace), candidate, None)
        overloads = [getattr(packet, overload) for overload in packet.overloads()] if packet else []
        plain = [other for other in overloads if not any(arg.is_out for arg in other._schema.arguments)]
        if candidate != stem and candidate == view:
            plain = [other for other in plain if other.is_view]  # index_copy is unrelated to index
        # An `out` form leaves out the dtype and device that its functional form takes.
        for other in sorted(plain, key=lambda other: _input_types(other) != wanted):
            if _input_types(other) == wanted or (
                is_out and _input_types(other, without_options=True) == wanted
            ):
                return f"{namespace}.{candidate}.{other._overloadname}"
    return op


def _input_types(overload: Any, *, without_options: bool = False) -> list[str]:
    """Return the types of an overload's inputs. `without_options` omits dtype, layout, device and pinning."""
    options = ("dtype", "layout", "device", "pin_memory") if without_options else ()
    return [
        str(argument.type)
        for argument in overload._schema.arguments
        if not argument.is_out and not (argument.kwarg_only and argument.name in options)
    ]
