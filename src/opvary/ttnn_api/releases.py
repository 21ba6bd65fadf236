"""Moving a ttnn call between releases of ttnn.

A variation's arguments and id do not depend on the installed ttnn: an argument is left out if it has the default
of the oldest known release that takes the call. A call is put into that form when it is captured, and back into
the form of the installed ttnn when it is replayed.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from opvary.data.tensor import DTYPE_BYTES, Config, InvalidVariation, TensorSpec
from opvary.data.variation import Variation
from opvary.ttnn_api.arguments import canonical_call, overload_for, resolve, resolve_among
from opvary.ttnn_api.signatures import (
    Overload,
    ParameterType,
    changed_defaults,
    fields_in,
    installed_survey,
    is_config_class,
    overloads_of,
    parse_signature,
    signature_table,
)
from opvary.ttnn_api.surveys import Survey, bundled_surveys

_TYPES_OF_TEXT = ("str", "float", "MemoryConfig", "Index")  # a string of any other type is an enum's member


class NotInRelease(Exception):
    """The call needs something that a release of ttnn lacks."""

    def __init__(self, version: str, lacks: str) -> None:
        super().__init__(f"ttnn {version} has no {lacks}")
        self.version, self.lacks = version, lacks


def _unknown_names(survey: Survey, parameters: Overload, given: Mapping[str, Any]) -> Iterator[str]:
    """Describe each class, field, enum member and dtype among the values that the survey lacks."""
    for name, value in given.items():
        if name in parameters and not parameters[name].is_device:
            yield from _unknown_in_value(survey, parameters[name].types, value)


def _unknown_in_value(survey: Survey, types: Sequence[ParameterType], value: Any) -> Iterator[str]:
    def is_member(enum: str, member: str) -> bool:
        return enum in survey["enums"] and member in survey["enums"][enum]["members"].split()

    if isinstance(value, list):
        item_types = [item for allowed in types for item in allowed.items or [allowed]]
        for item in value:
            yield from _unknown_in_value(survey, item_types, item)
    elif isinstance(value, TensorSpec):
        if value.dtype in DTYPE_BYTES and not is_member("DataType", value.dtype):
            yield f"dtype {value.dtype}"
        if isinstance(value.memory, Config):
            yield from _unknown_in_value(survey, (), value.memory)
    elif isinstance(value, Config):
        is_surveyed = value.type in signature_table()["classes"]  # unlike those that opvary describes itself
        if not is_config_class(value.type) or (is_surveyed and value.type not in survey["classes"]):
            yield f"class {value.type:.60}"
            return
        fields = fields_in(survey, value.type)
        yield from (f"field {name!r:.60} in {value.type}" for name in value if name not in fields)
        yield from _unknown_names(survey, fields, value)
    elif isinstance(value, str):
        names = [allowed.name for allowed in types if allowed.name != "None"]
        if names and not any(name in _TYPES_OF_TEXT or is_member(name, value) for name in names):
            yield f"{names[0]}.{value:.60}"


def _signature_in(survey: Survey, op: str, args: Mapping[str, Any]) -> str:
    """Return the signature with which a release takes a stored call, or raise `NotInRelease`."""
    signatures = survey["ops"].get(op)
    if signatures is None:
        raise NotInRelease(survey["ttnn"], op)
    overloads = [parse_signature(text) for text in signatures]
    for name in args:
        if not any(name in overload for overload in overloads):
            raise NotInRelease(survey["ttnn"], f"argument {name!r} in {op}")
    try:
        overload = resolve_among(op, [overloads], (), args)[0]
    except InvalidVariation as error:
        raise NotInRelease(survey["ttnn"], f"such form of {op}: {error}") from None
    for unknown in _unknown_names(survey, overload, args):
        raise NotInRelease(survey["ttnn"], unknown)
    return str(signatures[overloads.index(overload)])


def _schema_to_store(op: str, args: Mapping[str, Any]) -> str | None:
    """Return the installed ttnn's signature if only that ttnn takes the call, so that other machines can read it."""
    installed, bundled = installed_survey(), bundled_surveys()
    if installed is None or any(installed is survey for survey in bundled):
        return None
    for survey in (*bundled, installed):
        try:
            signature = _signature_in(survey, op, args)
        except NotInRelease:
            continue
        return signature if survey is installed else None
    return None


def captured_call(
    op: str, positional: Sequence[Any], keywords: Mapping[str, Any]
) -> tuple[Overload, dict[str, Any], str | None]:
    """Return the overload that a program called, and the arguments and the schema that a variation stores.

    The installed ttnn decides what the positions and the defaults mean. Raises `InvalidVariation`.
    """
    installed = installed_survey()
    if installed is None or op not in installed["ops"]:
        return *resolve(op, positional, keywords), None
    called, args = resolve_among(op, [list(map(parse_signature, installed["ops"][op]))], positional, keywords)
    if installed is bundled_surveys()[0]:
        return called, args, None
    args = changed_defaults(called, overload_for(op, args)) | args
    schema = _schema_to_store(op, args)
    return called, resolve(op, (), args, schema)[1], schema


def for_installed(
    op: str, args: Mapping[str, Any], declared: str | None
) -> tuple[dict[str, Any], str | None]:
    """Return a stored call's arguments and signature as the installed ttnn takes them, or raise `NotInRelease`."""
    installed = installed_survey()
    if installed is None or op not in installed["ops"]:
        return dict(args), declared
    signature = _signature_in(installed, op, args)
    defaults = changed_defaults(overload_for(op, args, declared), parse_signature(signature))
    return defaults | dict(args), signature


def canonical_on_any_release(variation: Variation) -> Variation:
    """Return a ttnn variation in canonical form, or raise `InvalidVariation`.

    One that stores its `schema` comes from a release that opvary does not bundle. If it names something that this
    machine does not know, it is not invalid but incomplete, and keeps its arguments and its id.
    """
    if variation.schema:
        (overload,) = overloads_of(variation.op, variation.schema)
        for unknown in _unknown_names(signature_table(), overload, variation.args):
            return replace(
                variation, incomplete=f"it was captured on another ttnn release, with the {unknown}"
            )
        return canonical_call(variation)
    call = canonical_call(variation)
    schema = _schema_to_store(call.op, call.args)
    return replace(call, schema=schema) if schema else call


def unknown_to_references(op: str, name: str, value: Any) -> str | None:
    """Describe a class, field or enum member in an argument that no bundled release has, so no reference knows it."""
    if any(installed_survey() is known for known in (None, *bundled_surveys())):
        return None  # `canonical_on_any_release` lets nothing newer through
    overloads = [parse_signature(text) for text in signature_table()["ops"].get(op, ())]
    types = [allowed for overload in overloads if name in overload for allowed in overload[name].types]
    found = [next(_unknown_in_value(survey, types, value), None) for survey in bundled_surveys()]
    return found[-1] if all(found) else None
