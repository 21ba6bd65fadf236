"""Which spellings name one op, and which names are not tensor ops at all. This loads torch."""

import re
from functools import cache

import torch

from opvary.formats.op_list import qualified
from opvary.formats.renames import sibling_overloads, todays_name
from opvary.ops import find_op, functional_form

# TorchScript names its builtins' overloads after Python's types.
_BUILTIN_OVERLOAD = re.compile(r"t|left_t|list|str|str_list|Dict_\w+|default_str")


def spellings(op: str, any_overload: bool) -> list[str]:
    """The functional overloads that would serve `op`. A bare `aten.add` may mean any of them."""
    op = todays_name(op)
    bare = any_overload and op.endswith(".default") and not _is_dispatched(op)
    return list(dict.fromkeys(map(functional_form, (bare and sibling_overloads(op)) or [op])))


def _is_dispatched(op: str) -> bool:
    return find_op(op) is not None and torch._C._dispatch_has_kernel(qualified(op))


def is_tensor_op(op: str) -> bool:
    """False for the interpreter's own ops: `prim::`, and builtins on numbers, strings, lists and dicts."""
    if op.startswith("prim."):
        return False
    found = find_op(op)
    if found is None:
        return not (op.startswith("aten.") and _BUILTIN_OVERLOAD.fullmatch(op.rpartition(".")[2]))
    if _is_dispatched(op):
        return True
    return any(str(value.type) in ("Tensor", "List[Tensor]") for value in found._schema.returns) and not any(
        str(argument.type).startswith("Dict") for argument in found._schema.arguments
    )


@cache
def out_form(op: str) -> str | None:
    """The overload that ExecuTorch runs: `aten.view_copy.out` for `aten.view.default`."""
    functional = functional_form(op)
    found = find_op(functional)
    if found is None:
        return None
    namespace, name, _ = functional.split(".")
    stem = name.removesuffix("_functional")
    for candidate in dict.fromkeys((f"{name}_copy" if found.is_view else name, name, stem)):
        for schema in torch._C._jit_get_schemas_for_operator(f"{namespace}::{candidate}"):
            spelled = f"{namespace}.{candidate}.{schema.overload_name or 'default'}"
            if (
                any(argument.is_out for argument in schema.arguments)
                and functional_form(spelled) == functional
            ):
                return spelled
    return None
