"""Ops that torch has renamed since a file was written, and their calls in today's terms."""

import re
from dataclasses import replace
from functools import cache
from typing import Any

import torch

from opvary.ops import canonical, find_op
from opvary.variation import Invalid, Variation

# Removed ops: the one that computes the same today, and the old arguments under their new names.
REPLACED: dict[str, tuple[str, tuple[str, ...]]] = {
    "aten.im2col_backward.default": (
        "aten.col2im.default",
        ("self", "output_size", "kernel_size", "dilation", "padding", "stride"),
    ),
    "aten.col2im_backward.default": (
        "aten.im2col.default",
        ("self", "kernel_size", "dilation", "padding", "stride"),
    ),
}
_OLD_NAMES = {"grad_output": "self", "input_size": "output_size"}
_UPSAMPLE_BACKWARD = re.compile(r"aten\._?upsample_\w+_backward\.vec")
_SCALE_NAMES = {1: ("scales",), 2: ("scales_h", "scales_w"), 3: ("scales_d", "scales_h", "scales_w")}


def old_parameters(op: str) -> tuple[str, ...] | None:
    """The argument names of a removed op that has a known replacement."""
    if op in REPLACED:
        return REPLACED[op][1]
    if _UPSAMPLE_BACKWARD.fullmatch(op):
        corners = () if "nearest" in op else ("align_corners",)
        return ("grad_output", "output_size", "input_size", *corners, "scale_factors")
    return None


def todays_name(op: str) -> str:
    """For a list of names, which has no arguments to choose an overload by."""
    if find_op(op) is not None:
        return op
    if op in REPLACED:
        return REPLACED[op][0]
    if op == "aten.sum.SymInt":
        return "aten.sum.dim_IntList"
    plain = f"{op.rpartition('.')[0]}.default"
    return plain if op.endswith((".SymInt", "_backward.vec")) and find_op(plain) else op


@cache
def sibling_overloads(op: str, *, with_outs: bool = False) -> list[str]:
    """The op's overloads in this torch, without TorchScript's builtins."""
    namespace, name = [*op.split("."), ""][:2]
    if not (namespace + name).isidentifier() or not op.isascii():
        return []
    schemas = torch._C._jit_get_schemas_for_operator(f"{namespace}::{name}")
    return [
        f"{namespace}.{name}.{schema.overload_name or 'default'}"
        for schema in schemas
        if (with_outs or not any(argument.is_out for argument in schema.arguments))
        and torch._C._dispatch_has_kernel(f"{schema.name}.{schema.overload_name}".rstrip("."))
    ]


def in_todays_torch(row: Variation) -> Variation:
    """The same call under a name that this torch has, with a note; else the row as it is."""
    if find_op(row.op) is not None:
        return row
    if row.op in REPLACED:
        args = {_OLD_NAMES.get(name, name): value for name, value in row.args.items()}
        return renamed(row, REPLACED[row.op][0], args)
    if _UPSAMPLE_BACKWARD.fullmatch(row.op):
        return _upsample_backward(row)
    fitting = [op for op in sibling_overloads(row.op) if fits(op, row.args)]
    return renamed(row, fitting[0], row.args) if fitting else row


def renamed(row: Variation, op: str, args: dict[str, Any]) -> Variation:
    return replace(row, op=op, args=args, notes=(*row.notes, f"recorded as {row.op}"))


def fits(op: str, args: dict[str, Any]) -> bool:
    try:
        canonical(Variation(op, args))
    except Invalid:
        return False
    return True


def _upsample_backward(row: Variation) -> Variation:
    """`.vec` took a size or a list of factors; `.default` takes the size, and each factor by name."""
    args = dict(row.args)
    factors = args.pop("scale_factors", None)
    if isinstance(factors, list) and len(factors) in _SCALE_NAMES:
        args |= zip(_SCALE_NAMES[len(factors)], factors, strict=True)
    if args.get("output_size") is None:
        args["output_size"] = list(getattr(args.get("grad_output"), "shape", ())[2:])
    return renamed(row, row.op.removesuffix("vec") + "default", args)
