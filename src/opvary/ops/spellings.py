"""In-place, `out` and `_copy` spellings, each mapped to the one functional overload behind it."""

from functools import cache
from typing import Any

import torch

from opvary.ops.schemas import find_op


@cache
def functional_form(op: str) -> str:
    """`aten.add.Tensor` for `aten.add_.Tensor` and `aten.add.out`; `op` itself when there is no other.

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
    wanted = _inputs(found)
    for candidate in dict.fromkeys((view, stem, f"{stem}_functional")):
        packet = getattr(getattr(torch.ops, namespace), candidate, None)
        overloads = [getattr(packet, overload) for overload in packet.overloads()] if packet else []
        plain = [other for other in overloads if not any(arg.is_out for arg in other._schema.arguments)]
        if candidate != stem and candidate == view:
            plain = [other for other in plain if other.is_view]  # index_copy is no copy of index
        # An `out` form leaves out the dtype and device that its functional form takes.
        for other in sorted(plain, key=lambda other: _inputs(other) != wanted):
            if _inputs(other) == wanted or (is_out and _inputs(other, without_options=True) == wanted):
                return f"{namespace}.{candidate}.{other._overloadname}"
    return op


def _inputs(overload: Any, *, without_options: bool = False) -> list[str]:
    options = ("dtype", "layout", "device", "pin_memory") if without_options else ()
    return [
        str(argument.type)
        for argument in overload._schema.arguments
        if not argument.is_out and not (argument.kwarg_only and argument.name in options)
    ]
