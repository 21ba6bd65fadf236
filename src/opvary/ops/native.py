"""A ttnn operation as an op like any other: its schema, and the calling of its reference."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, Any

from opvary.native import named, overload_for
from opvary.native.signatures import Slot, overloads_of
from opvary.result import Reason, because

if TYPE_CHECKING:
    from opvary.ops.call import Call

__all__ = ["Unjudged", "named"]

OUTPUT_NAMES = frozenset(
    """output_tensor output_tensors optional_output_tensor optional_output_tensors optional_tensor out output
    preallocated_output""".split()  # noqa: SIM905
)
_CACHE_NAMES = ("cache", "cache_tensor", "cache_tensor1", "cache_tensor2")
_KINDS = {"MeshDevice": "Device", "Layout": "TensorLayout"}  # torch's Layout is another thing


class Unjudged(Exception):
    """Raised by a reference that does not understand an argument. The outcome is `unjudged`."""

    def __init__(self, argument: str, why: str = "") -> None:
        super().__init__(argument, why)
        self.reason: Reason = because("not_understood", argument=argument + (f" ({why})" if why else ""))


class NoReference(Unjudged):
    def __init__(self, op: str) -> None:
        self.reason = because("no_reference", op=op)


def parameter_facts(op: str, declared: str | None, given: dict[str, Any] | None) -> list[dict[str, Any]]:
    """The fields of each `Parameter`, over all overloads. That which takes the `given` arguments leads."""
    overloads = overloads_of(op, declared)
    leading = overloads[0] if given is None else overload_for(op, given, declared)
    slots = {name: slot for overload in reversed(overloads) for name, slot in overload.items()} | leading
    names = dict.fromkeys(name for overload in (leading, *overloads) for name in overload)
    first = next(iter(leading), None)
    facts = []
    for name in names:
        applies = name in leading or given is None
        fields = _facts(slots[name], applies, _is_written(op, slots[name], name == first))
        takes_tensor = any(overload[name].takes("Tensor") for overload in overloads if name in overload)
        facts.append(fields | {"takes_tensor": takes_tensor or fields["kind"] == "Tensor"})
    return facts


def _facts(slot: Slot, applies: bool, is_written: bool) -> dict[str, Any]:
    lists = [it for it in slot.types if it.items]
    names = [it.name for it in (*slot.types, *(item for each in lists for item in each.items))]
    names = [name for name in names if name not in ("None", "list", "Unbound")] or ["Unbound"]
    kind = "Tensor" if "Tensor" in names else "Scalar" if {"int", "float"} <= set(names) else names[0]
    return {
        "name": slot.name,
        "kind": "int" if kind == "Shape" else _KINDS.get(kind, kind),
        "optional": slot.takes("None") or not applies,
        "is_list": bool(lists) or kind == "Shape",
        "optional_items": False,
        "length": None,
        "has_default": not slot.is_required,
        "default": slot.default if applies else None,
        "keyword_only": slot.keyword_only,
        "mutated": is_written and kind == "Tensor",
    }


def _is_written(op: str, slot: Slot, is_first: bool) -> bool:
    if slot.name in OUTPUT_NAMES:  # a backward op's required `output` is the forward's, and only read
        return not slot.is_required
    if slot.name in _CACHE_NAMES:
        return "update" in op or "fill" in op
    return is_first and op.endswith(("_", "_in_place", "_inplace")) and not op.endswith("__")


@cache
def _wanted(reference: Callable[..., Any]) -> tuple[list[str], bool]:
    """The names that it takes, and whether it takes all others too."""
    parameters = inspect.signature(reference).parameters.values()
    names = [it.name for it in parameters if it.kind not in (it.VAR_POSITIONAL, it.VAR_KEYWORD)]
    return names, any(it.kind == it.VAR_KEYWORD for it in parameters)


def run_reference(call: Call) -> Any:
    """What the op's reference makes of the call. Raises `Unjudged`."""
    record, parameters = call.record, call.schema.parameters
    reference: Any = record.reference
    if reference is None:
        raise NoReference(call.schema.op)
    names, takes_all = _wanted(reference)
    for name, value in call.specs.items():
        is_understood = takes_all or name in (
            *names,
            *record.ignores,
            *OUTPUT_NAMES.intersection(call.written),
        )
        if value != parameters[name].default and not is_understood:
            raise Unjudged(name)
    offered = call.args | {"specs": call.specs}
    keywords = {name: offered[name] for name in names if name in offered}
    return reference(**(call.args | keywords if takes_all else keywords))
