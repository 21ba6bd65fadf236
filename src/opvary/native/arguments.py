"""The arguments of a ttnn call: their names, the overload that takes them, and their one spelling."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from opvary.native.signatures import Overload, fields_of, overloads_of, table
from opvary.native.values import checked_slots
from opvary.variation import Config, Invalid, TensorSpec, Variation
from opvary.variation.tensor import BLOCK_FLOATS, is_number, to_number

# ttnn's wrappers take these for every operation. They choose a command queue, and change no result.
_QUEUES = ("queue_id", "cq_id")
_DTYPES = (*BLOCK_FLOATS, "bfloat16", "float32", "int32", "uint32", "uint16", "uint8")


def named(
    op: str, positional: Sequence[Any], keywords: Mapping[str, Any], declared: str | None = None
) -> dict[str, Any]:
    """A call's canonical arguments. Values are as in a variation; a device may be anything. Raises `Invalid`."""
    return resolve(op, positional, keywords, declared)[1]


def overload_for(op: str, args: Mapping[str, Any], declared: str | None = None) -> Overload:
    return resolve(op, (), args, declared)[0]


def positional_names(overload: Overload) -> list[str]:
    """Return the names of the parameters that can be given by position, in order."""
    return [name for name, slot in overload.items() if not slot.keyword_only]


def resolve(
    op: str, positional: Sequence[Any], keywords: Mapping[str, Any], declared: str | None = None
) -> tuple[Overload, dict[str, Any]]:
    """Return the overload that takes the call, and the call's canonical arguments. Raises `Invalid`."""
    overloads = overloads_of(table()["aliases"].get(op, op), declared)
    keywords = {name: value for name, value in keywords.items() if name not in _QUEUES}
    names = dict.fromkeys(name for overload in overloads for name in overload)
    for name in keywords.keys() - names:
        raise Invalid(f"unknown argument {name!r:.60}; {op} takes {', '.join(names)}")
    refusals = []
    for converting in (False, True):
        for overload in overloads:
            places = positional_names(overload)[: len(positional)]
            if len(places) < len(positional) or not keywords.keys() <= overload.keys() - set(places):
                continue
            given = dict(zip(places, positional, strict=True)) | keywords
            try:
                return overload, _with_tensors_checked(
                    checked_slots(overload, given, "argument", converting=converting)
                )
            except Invalid as error:
                refusals.append(str(error))
    if not refusals:
        raise Invalid(
            f"no form of {op} takes {len(positional)} positional arguments and {', '.join(keywords)}"
        )
    # An overload that is merely of another type says less than one that found a value damaged.
    raise Invalid(
        min(reversed(refusals), key=lambda text: "': expected " in text or text.endswith("missing"))
    )


def _with_tensors_checked(args: dict[str, Any]) -> dict[str, Any]:
    def checked(name: str, value: Any) -> Any:
        if isinstance(value, list):
            return [checked(name, item) for item in value]
        if not isinstance(value, TensorSpec):
            return value
        if value.dtype not in _DTYPES:
            raise Invalid(
                f"argument {name!r}: ttnn has no dtype {value.dtype}; choose from {', '.join(_DTYPES)}"
            )
        if value.stride is not None:
            raise Invalid(f"argument {name!r}: a ttnn tensor has no strides")
        if value.same_as is not None and not isinstance(args.get(value.same_as), TensorSpec):
            raise Invalid(f"argument {name!r}: same_as names {value.same_as!r:.60}, which is no tensor here")
        twin = args.get(value.same_as or "")
        is_twin = value.same_as != name and twin and not twin.same_as and _form(twin) == _form(value)
        return replace(value, layout=value.layout or "tile", same_as=value.same_as if is_twin else None)

    return {name: checked(name, value) for name, value in args.items()}


def _form(tensor: TensorSpec) -> tuple[Any, ...]:
    return tensor.shape, tensor.dtype, tensor.layout or "tile", tensor.memory


def canonical_call(variation: Variation) -> Variation:
    op = table()["aliases"].get(variation.op, variation.op)
    args, before = named(op, (), variation.args, variation.schema), variation.before
    if before is not None:
        earlier = named(op, (), args | before, variation.schema)
        defaults = overload_for(op, earlier, variation.schema)
        earlier |= {name: defaults[name].default for name in args if name not in earlier}
        before = {name: value for name, value in earlier.items() if name not in args or value != args[name]}
    return replace(variation, op=op, args=args, before=before)


def filled(value: Any) -> Any:
    """With every field of each config, and with infinities and NaN as floats."""
    if isinstance(value, list):
        return [filled(item) for item in value]
    if isinstance(value, Config):
        fields = fields_of(value.type)
        return Config(
            value.type, **{name: filled(value.get(name, it.default)) for name, it in fields.items()}
        )
    return to_number(value) if is_number(value) else value
