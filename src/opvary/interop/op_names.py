"""How other tools and older torch releases name ops and kernels."""

import re
import warnings
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch

from opvary.data.tensor import InvalidVariation
from opvary.data.variation import Variation, tensors_in
from opvary.inputs.build import build, build_meta
from opvary.interop.op_list import qualified
from opvary.ops import Call, canonical, find_op, functional_form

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
    except InvalidVariation:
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


# By the number that each has in torch's C++.
DTYPES = dict(enumerate(("uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64")))
DTYPES |= {8: "complex32", 9: "complex64", 10: "complex128", 11: "bool", 15: "bfloat16"}
_CODES = {getattr(torch, name): code for code, name in DTYPES.items()}
_MAX_ON_CPU = 2**24


@dataclass(frozen=True)
class KernelKey:
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]

    def __str__(self) -> str:
        """ExecuTorch's generator lists the returned value, of which it takes the first tensor, last."""
        return "v1/" + "|".join(self.inputs + self.outputs + self.outputs[:1])

    def serves(self, key: str) -> bool:
        """Hand-written keys leave out the returned value, or every output."""
        tensors = tuple(key.partition("/")[2].split("|"))
        ends = (self.outputs + self.outputs[:1], self.outputs, ())
        return any(tensors == self.inputs + end for end in ends)


def kernel_key(variation: Variation) -> KernelKey | None:
    """None where torch cannot tell what the call returns."""
    if variation.incomplete:
        return None
    # The meta device cannot run an op whose output's shape depends on values.
    small = sum(tensor.storage_size for tensor in tensors_in(variation.args)) <= _MAX_ON_CPU
    for builder in (build_meta, build) if small else (build_meta,):
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                return _key(builder(variation))
        except Exception as error:
            if not isinstance(error, NotImplementedError) and "meta" not in str(error).lower():
                break
    return None


def _key(call: Call) -> KernelKey:
    first = next((value for value in call.args.values() if isinstance(value, torch.Tensor)), None)
    inputs = []
    for name, value in call.args.items():
        if call.schema.parameters[name].kind == "Tensor" and isinstance(value, int | float):
            # A number given for a tensor becomes one of rank 0 on export.
            like = torch.tensor(value) if first is None else first
            value = torch.empty((), dtype=torch.result_type(like, value), device="meta")
        inputs += _described(value)
    returned = call.run()
    results = returned if isinstance(returned, tuple) else [returned]
    outputs = [text for value in results for text in _described(value)]
    return KernelKey(tuple(inputs), tuple(outputs))


def _described(value: Any) -> list[str]:
    """A list gives its first tensor; anything but a tensor gives nothing."""
    items = value if isinstance(value, list) else [value]
    tensors = [item for item in items if isinstance(item, torch.Tensor)]
    return [f"{_CODES[tensor.dtype]};{','.join(map(str, _dim_order(tensor)))}" for tensor in tensors[:1]]


def _dim_order(tensor: torch.Tensor) -> list[int]:
    """Channels last, or else in order: ExecuTorch has no views, so it copies any other layout."""
    dims = list(range(tensor.dim()))
    layout = {4: torch.channels_last, 5: torch.channels_last_3d}.get(len(dims))
    if layout is not None and not tensor.is_contiguous() and tensor.is_contiguous(memory_format=layout):
        return [0, *dims[2:], 1]
    return dims
