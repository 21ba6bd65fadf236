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
_REPLACED_OPS: dict[str, tuple[str, tuple[str, ...]]] = {
    "aten.im2col_backward.default": (
        "aten.col2im.default",
        ("self", "output_size", "kernel_size", "dilation", "padding", "stride"),
    ),
    "aten.col2im_backward.default": (
        "aten.im2col.default",
        ("self", "kernel_size", "dilation", "padding", "stride"),
    ),
}
_RENAMED_ARGUMENTS = {"grad_output": "self", "input_size": "output_size"}
_UPSAMPLE_BACKWARD = re.compile(r"aten\._?upsample_\w+_backward\.vec")
_SCALE_NAMES = {1: ("scales",), 2: ("scales_h", "scales_w"), 3: ("scales_d", "scales_h", "scales_w")}

# TorchScript names its builtins' overloads after Python's types.
_BUILTIN_OVERLOAD = re.compile(r"t|left_t|list|str|str_list|Dict_\w+|default_str")

# Dtypes by the number that each has in torch's C++.
DTYPES = dict(enumerate(("uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64")))
DTYPES |= {8: "complex32", 9: "complex64", 10: "complex128", 11: "bool", 15: "bfloat16"}
_DTYPE_CODES = {getattr(torch, name): code for code, name in DTYPES.items()}
_MAX_ON_CPU = 2**24


def old_parameters(op: str) -> tuple[str, ...] | None:
    """Return the argument names of a removed op that has a known replacement, or else None."""
    if op in _REPLACED_OPS:
        return _REPLACED_OPS[op][1]
    if _UPSAMPLE_BACKWARD.fullmatch(op):
        corners = () if "nearest" in op else ("align_corners",)
        return ("grad_output", "output_size", "input_size", *corners, "scale_factors")
    return None


def _current_name(op: str) -> str:
    """Return the name that an op has in the installed torch, judging by its old name alone."""
    if find_op(op) is not None:
        return op
    if op in _REPLACED_OPS:
        return _REPLACED_OPS[op][0]
    if op == "aten.sum.SymInt":
        return "aten.sum.dim_IntList"
    plain = f"{op.rpartition('.')[0]}.default"
    return plain if op.endswith((".SymInt", "_backward.vec")) and find_op(plain) else op


@cache
def sibling_overloads(op: str, *, with_outs: bool = False) -> list[str]:
    """Return the op's overloads in the installed torch, without TorchScript's builtins."""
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


def upgrade_op(row: Variation) -> Variation:
    """Return the call under a name that the installed torch has, with a note, or else unchanged."""
    if find_op(row.op) is not None:
        return row
    if row.op in _REPLACED_OPS:
        args = {_RENAMED_ARGUMENTS.get(name, name): value for name, value in row.args.items()}
        return with_new_op(row, _REPLACED_OPS[row.op][0], args)
    if _UPSAMPLE_BACKWARD.fullmatch(row.op):
        return _upgrade_upsample_backward(row)
    fitting = [op for op in sibling_overloads(row.op) if accepts_arguments(op, row.args)]
    return with_new_op(row, fitting[0], row.args) if fitting else row


def with_new_op(row: Variation, op: str, args: dict[str, Any]) -> Variation:
    """Return the row as a call of `op`, with a note of the op that it was recorded as."""
    return replace(row, op=op, args=args, notes=(*row.notes, f"recorded as {row.op}"))


def accepts_arguments(op: str, args: dict[str, Any]) -> bool:
    try:
        canonical(Variation(op, args))
    except InvalidVariation:
        return False
    return True


def _upgrade_upsample_backward(row: Variation) -> Variation:
    """Convert a `.vec` call, which took a size or a list of factors, to `.default`, which takes the size."""
    args = dict(row.args)
    factors = args.pop("scale_factors", None)
    if isinstance(factors, list) and len(factors) in _SCALE_NAMES:
        args |= zip(_SCALE_NAMES[len(factors)], factors, strict=True)
    if args.get("output_size") is None:
        args["output_size"] = list(getattr(args.get("grad_output"), "shape", ())[2:])
    return with_new_op(row, row.op.removesuffix("vec") + "default", args)


def serving_overloads(op: str, any_overload: bool) -> list[str]:
    """Return the functional overloads that would serve `op`. A bare `aten.add` may mean any of them."""
    op = _current_name(op)
    is_bare = any_overload and op.endswith(".default") and not _is_dispatched(op)
    overloads = sibling_overloads(op) if is_bare else []
    return list(dict.fromkeys(map(functional_form, overloads or [op])))


def _is_dispatched(op: str) -> bool:
    return find_op(op) is not None and torch._C._dispatch_has_kernel(qualified(op))


def is_tensor_op(op: str) -> bool:
    """Return False for TorchScript's own ops: `prim::`, and builtins on numbers, strings and containers."""
    if op.startswith("prim."):
        return False
    overload = find_op(op)
    if overload is None:
        return not (op.startswith("aten.") and _BUILTIN_OVERLOAD.fullmatch(op.rpartition(".")[2]))
    if _is_dispatched(op):
        return True
    schema = overload._schema
    returns_tensors = any(str(value.type) in ("Tensor", "List[Tensor]") for value in schema.returns)
    return returns_tensors and not any(str(argument.type).startswith("Dict") for argument in schema.arguments)


@cache
def out_form(op: str) -> str | None:
    """Return the overload that ExecuTorch runs: `aten.view_copy.out` for `aten.view.default`."""
    functional = functional_form(op)
    overload = find_op(functional)
    if overload is None:
        return None
    namespace, name, _ = functional.split(".")
    stem = name.removesuffix("_functional")
    for candidate in dict.fromkeys((f"{name}_copy" if overload.is_view else name, name, stem)):
        for schema in torch._C._jit_get_schemas_for_operator(f"{namespace}::{candidate}"):
            out_op = f"{namespace}.{candidate}.{schema.overload_name or 'default'}"
            if (
                any(argument.is_out for argument in schema.arguments)
                and functional_form(out_op) == functional
            ):
                return out_op
    return None


@dataclass(frozen=True)
class KernelKey:
    """The dtypes and dim orders of a call's tensors, by which ExecuTorch selects a kernel."""

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]

    def __str__(self) -> str:
        """ExecuTorch's generator lists the returned value, of which it takes the first tensor, last."""
        return "v1/" + "|".join(self.inputs + self.outputs + self.outputs[:1])

    def serves(self, key: str) -> bool:
        """Return whether `key` matches. A hand-written key may omit the returned value, or every output."""
        tensors = tuple(key.partition("/")[2].split("|"))
        ends = (self.outputs + self.outputs[:1], self.outputs, ())
        return any(tensors == self.inputs + end for end in ends)


def kernel_key(variation: Variation) -> KernelKey | None:
    """Return the call's kernel key, or None if torch cannot tell what the call returns."""
    if variation.incomplete:
        return None
    # The meta device cannot run an op whose output's shape depends on values.
    small = sum(tensor.storage_size for tensor in tensors_in(variation.args)) <= _MAX_ON_CPU
    for builder in (build_meta, build) if small else (build_meta,):
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                return _kernel_key_of_call(builder(variation))
        except Exception as error:
            if not isinstance(error, NotImplementedError) and "meta" not in str(error).lower():
                break
    return None


def _kernel_key_of_call(call: Call) -> KernelKey:
    first = next((value for value in call.args.values() if isinstance(value, torch.Tensor)), None)
    inputs = []
    for name, value in call.args.items():
        if call.schema.parameters[name].kind == "Tensor" and isinstance(value, int | float):
            # A number given for a tensor becomes one of rank 0 on export.
            like = torch.tensor(value) if first is None else first
            value = torch.empty((), dtype=torch.result_type(like, value), device="meta")
        inputs += _tensor_key(value)
    returned = call.run()
    results = returned if isinstance(returned, tuple) else [returned]
    outputs = [text for value in results for text in _tensor_key(value)]
    return KernelKey(tuple(inputs), tuple(outputs))


def _tensor_key(value: Any) -> list[str]:
    """Return the key of a tensor, or of a list's first tensor, as a list. It is empty for other values."""
    items = value if isinstance(value, list) else [value]
    tensors = [item for item in items if isinstance(item, torch.Tensor)]
    return [
        f"{_DTYPE_CODES[tensor.dtype]};{','.join(map(str, _dim_order(tensor)))}" for tensor in tensors[:1]
    ]


def _dim_order(tensor: torch.Tensor) -> list[int]:
    """Return the dim order: channels last, or else contiguous, since ExecuTorch copies any other layout."""
    dims = list(range(tensor.dim()))
    layout = {4: torch.channels_last, 5: torch.channels_last_3d}.get(len(dims))
    if layout is not None and not tensor.is_contiguous() and tensor.is_contiguous(memory_format=layout):
        return [0, *dims[2:], 1]
    return dims
