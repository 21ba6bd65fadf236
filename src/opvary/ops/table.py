"""Declaring ops, and finding an overload's record."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Mapping
from dataclasses import fields, replace
from functools import cache
from typing import Any, get_args

import torch

from opvary.data.tensor import Values, check_choice, check_keys
from opvary.data.variation import TTNN, namespace_of, short_name
from opvary.ops.compute import Compute, exact_arguments
from opvary.ops.placement import OUTPUT_NAMES
from opvary.ops.record import Indices, Kind, Op
from opvary.ops.schemas import find_op, functional_form, schema_of
from opvary.ttnn_api.signatures import is_known_op, takes_any_integers

# The declared fields, by "namespace.name" or "namespace.name.overload". The second overrides the first.
_FACTS: dict[str, dict[str, Any]] = {}


def op(name: str, /, kind: Kind | None = None, **facts: Any) -> None:
    """Declare an op: `mine.rope.default`, or `mine.rope` for all its overloads.

    kind         decides its accuracy budget; docs/verdict.md lists the kinds
    values       valid values by argument, as in a variation: `{"x": {"uniform": [0.1, 4]}}`
    related      a function from the drawn arguments (a dict) to the tensors that must agree with them,
                 or with each other: `lambda args: {"cos": args["cos"].cos(), "sin": args["cos"].sin()}`
    indices      an output that holds indices into an input: `{"output": 1, "source": "x", "dim": -1}`
    unspecified  the positions of outputs whose contents may be anything
    tied         groups of sizes that are equal: `[[("x", -1), ("cos", -1), ("sin", -1)]]`
    reference    for a ttnn op: a torch function that computes its outputs, and takes ttnn's argument names
    ignores      for a ttnn op: the arguments that change no value. Setting an unlisted one gives `unjudged`

    `opvary.ops.record.Op` has the rest. A later declaration adds to an earlier one. Raises `ValueError`.
    """
    is_ttnn = namespace_of(name) == TTNN
    if name.count(".") not in (1, 2) and not is_ttnn:
        raise ValueError(f"{name!r}: name the op with its namespace, as in mine.swap.default")
    check_keys(facts, [field.name for field in fields(Op)])
    if facts.get("reference") and not is_ttnn:
        raise ValueError(f"{name}: only a ttnn op takes a reference; a torch op is its own reference")
    if kind is not None:
        check_choice("kind", kind, get_args(Kind))
        facts |= {"kind": kind, "is_declared": True}
    if "values" in facts:
        facts["values"] = {
            argument: Values.from_json(rule) if isinstance(rule, dict) else rule
            for argument, rule in facts["values"].items()
        }
    if isinstance(facts.get("indices"), Mapping):
        check_keys(facts["indices"], [field.name for field in fields(Indices)])
        facts["indices"] = Indices(**facts["indices"])
    if not name.startswith("aten."):
        _check_arguments(name, facts)
    _FACTS.setdefault(name, {}).update(facts)
    record_of.cache_clear()


def _check_arguments(name: str, facts: dict[str, Any]) -> None:
    """Raise if the declaration names an argument that the op lacks. It would otherwise be silently ignored."""
    if find_op(name) is None and not is_known_op(name):
        return
    named = [
        *facts.get("values", ()),
        *(argument for group in facts.get("tied", ()) for argument, _ in group),
    ]
    if facts.get("indices"):
        named.append(facts["indices"].source)
    for argument in named:
        check_choice(f"argument of {name}", argument, schema_of(name).parameters)


def aten(names: str, kind: Kind | None = None, **facts: Any) -> None:
    """Declare ATen ops with the same fields. `names` is separated by spaces."""
    for name in names.split():
        if kind and "kind" in _FACTS.get(f"aten.{name}", ()):
            raise ValueError(f"aten.{name} has been given a kind twice")
        op(f"aten.{name}", kind, **facts)


@cache
def record_of(name: str) -> Op:
    """Return an op's record.

    In-place, `out` and `_copy` variants share the record of their functional form, and prims ops share
    ATen's.
    """
    if namespace_of(name) == TTNN:
        record = Op(**_ttnn_facts(name) | _FACTS.get(name, {}))
    else:
        record = Op(**ChainMap(*(_FACTS.get(key, {}) for key in _lookup_keys(name))))
    found = None if record.is_declared else find_op(functional_form(name))
    if found is not None and name.startswith(("aten.", "prims.")) and _is_view(found):
        return replace(record, kind="exact", is_declared=True)
    return replace(record, trusts_sizes=True) if "backward" in name or name.endswith("_bw") else record


def stem_of(name: str) -> str:
    """Return the name that an op's variants share: `add` for `aten.add_.Tensor`."""
    return short_name(functional_form(name)).removesuffix("_functional")


def is_defined(name: str) -> bool:
    """Return False for an op that this torch lacks. Only a worker can tell which ops its ttnn has."""
    return not record_of(name).torch_is_reference or find_op(name) is not None


def _ttnn_facts(name: str) -> dict[str, Any]:
    """Return what holds for every ttnn op, declared or not."""
    return {
        "uses_kernel": False,
        "takes_placement": True,
        "torch_is_reference": False,
        "has_static_shapes": True,
        "reference_rounds_operands": True,
        "output_arguments": OUTPUT_NAMES,
        "may_hold_indices": lambda argument: not takes_any_integers(name, argument),
        "exact_arguments": exact_arguments,
    }


def _is_view(overload: Any) -> bool:
    return bool(overload.is_view) or torch.Tag.inplace_view in overload.tags


def _lookup_keys(name: str) -> list[str]:
    """Return the keys of `_FACTS` that may apply to an overload, the most specific first."""
    keys = [name]
    for variant in (functional_form(name), name):
        namespace, short, *_ = (*variant.split("."), "")
        keys += [variant, f"{namespace}.{short}"]
        if namespace in ("aten", "prims"):
            keys += [f"aten.{stem}" for stem in (short, short.rstrip("_"), short.removesuffix("_functional"))]
    return keys


def default_compute(op_name: str, dtype: str, chip: str = "blackhole") -> Compute:
    """Return the settings that ttnn uses for an ATen op, by its short name, when it is given no config."""
    return record_of(f"aten.{op_name}").defaults_on(chip, dtype)
