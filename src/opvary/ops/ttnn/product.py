"""Matrix products."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from opvary.data.tensor import BLOCK_FLOATS
from opvary.ops.call import Unjudged
from opvary.ops.compute import Compute, product_defaults
from opvary.ops.placement import requested_dtype
from opvary.ops.record import POSITIVE, Args, Product
from opvary.ops.ttnn.activations import apply_activations, needs_positive
from opvary.ops.ttnn.declare import ttnn

_A, _B = "input_tensor_a", "input_tensor_b"


def _operands(a: Tensor, b: Tensor, transpose_a: bool, transpose_b: bool) -> tuple[Tensor, Tensor]:
    return a.mT if transpose_a and a.ndim > 1 else a, (b.mT if transpose_b and b.ndim > 1 else b).to(a.dtype)


def linear(
    input_tensor_a: Tensor,
    input_tensor_b: Tensor,
    bias: Tensor | None,
    transpose_a: bool,
    transpose_b: bool,
    program_config: Any,
    activation: Any,
) -> Tensor:
    a, b = _operands(input_tensor_a, input_tensor_b, transpose_a, transpose_b)
    fused = program_config.get("fused_activation") if program_config else None
    if fused and activation:
        raise Unjudged("activation", "the program config has one too")
    result = a @ b
    if bias is not None:
        if bias.ndim > 1 and bias.shape[-2] not in (1, *result.shape[-2:-1]):
            raise Unjudged("bias", "it has neither one row nor one for each of the output's")
        result = result + bias.to(a.dtype)
    return apply_activations(apply_activations(result, fused, "program_config"), activation, "activation")


def _addmm(
    input_tensor: Tensor,
    mat1_tensor: Tensor,
    mat2_tensor: Tensor,
    alpha: float,
    beta: float,
    program_config: Any,
) -> Tensor:
    if program_config and program_config.get("fused_activation"):
        raise Unjudged("program_config", "where its activation falls is not known")
    product = alpha * (mat1_tensor @ mat2_tensor.to(mat1_tensor.dtype))
    return product + beta * input_tensor.to(product.dtype) if beta else product


def _minimal_matmul(
    input_tensor: Any, weight_tensor: Tensor, bias_tensor: Any, fused_activation: Any
) -> Tensor:
    if isinstance(input_tensor, list):
        raise Unjudged("input_tensor", "it is in two parts")
    result = linear(input_tensor, weight_tensor, bias_tensor, False, False, None, None)
    return apply_activations(result, fused_activation, "fused_activation")


def _as_aten(args: Args, specs: Args) -> Args | None:
    """Return the call as a batched product for the arithmetic model, or None if that cannot predict it."""
    dtype = requested_dtype(specs) or specs[_A].dtype
    is_float32 = specs[_A].dtype == specs[_B].dtype == "float32"
    if (dtype == "float32") != is_float32 or min(args[_A].ndim, args[_B].ndim) < 2:
        return None
    a, b = _operands(args[_A], args[_B], args["transpose_a"], args["transpose_b"])
    if b.shape[:-2].numel() == 1:
        a = a.flatten(0, -2)
    elif a.shape[:-2] != b.shape[:-2]:
        return None
    aten_args: Args = {_A: a.reshape(-1, *a.shape[-2:]), _B: b.reshape(-1, *b.shape[-2:])}
    config = args["program_config"] or {}
    aten_args["tiles_per_block"] = config.get("in0_block_w")
    aten_args["activation"] = partial(
        apply_activations, activations=[config.get("fused_activation"), args["activation"]], argument=""
    )
    if (bias := args.get("bias")) is None:
        return aten_args
    return (
        aten_args | {"self": bias.flatten(), "alpha": 1, "beta": 1} if bias.numel() == b.shape[-1] else None
    )


def defaults_adjuster(left: str, right: str) -> Any:
    def adjust(args: Args, compute: Compute) -> Compute:
        """Lower the fidelity if a program config or grid is given, and match the accumulator to the output."""
        dtypes = {args[left].dtype, args[right].dtype}
        is_low = dtypes <= set(BLOCK_FLOATS) or args.get("program_config") or args.get("core_grid")
        is_float32 = (requested_dtype(args) or args[left].dtype) == "float32"
        fidelity = "LoFi" if is_low and dtypes != {"float32"} else compute.fidelity
        return replace(
            compute, fidelity=fidelity, fp32_accumulate=is_float32, packer_l1_accumulate=not is_float32
        )

    return adjust


def _declare(names: str, reference: Any, product: Product) -> None:
    left, right = product.left, product.right

    def size(args: Args, name: str, flag: str) -> int:
        return int(args[name].shape[-2 if args.get(flag) and len(args[name].shape) > 1 else -1])

    ttnn(
        names,
        reference,
        ignores="core_grid output_tile config",
        kind="product",
        product=product,
        values=dict.fromkeys((left, right), lambda args, _: POSITIVE if needs_positive(args) else None),
        terms=lambda args: size(args, left, "transpose_a"),
        work=lambda args: args[left].numel * size(args, right, "transpose_b"),
        defaults=product_defaults,
        adjusts_defaults=defaults_adjuster(left, right),
    )


_MATMUL = Product(
    _A, _B, arithmetic="matmul", as_aten=_as_aten, summed=lambda args: (-1 if args["transpose_b"] else -2,)
)
_declare("matmul", linear, _MATMUL)
_declare("linear", linear, replace(_MATMUL, bias="bias"))
_declare(
    "experimental.minimal_matmul", _minimal_matmul, Product("input_tensor", "weight_tensor", "bias_tensor")
)
_declare("addmm", _addmm, Product("mat1_tensor", "mat2_tensor", "input_tensor"))
