"""The products, reductions, losses and data movement of the moreh family, with their gradients.

Most have no documentation beyond their name, so each reference is the torch op of that name.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from opvary.data.tensor import Values
from opvary.ops.call import Unjudged
from opvary.ops.compute import Compute
from opvary.ops.record import SPREAD, Args, Product
from opvary.ops.ttnn.creation import LONGEST_RANGE, full
from opvary.ops.ttnn.declare import X, like, taking, ttnn
from opvary.ops.ttnn.gradients import gradients, only_required
from opvary.ops.ttnn.reduction import reduced_dims


def _defaults(dtype: str) -> Compute:
    return Compute(approximate=True)


def moreh(names: str, reference: Any, compute: Callable[[str], Compute] = _defaults, **facts: Any) -> None:
    """Declare ops of the moreh family. `compute` gives their default compute config."""
    prefixed = " ".join(f"moreh_{name}" for name in names.split())
    ttnn(prefixed, reference, **facts | {"defaults": compute})


def _shaped_like(given: Tensor | None, result: Tensor) -> Tensor:
    """Return the result in the shape of the preallocated output, if they differ only in dimensions of size 1."""
    if given is not None and given.squeeze().shape == result.squeeze().shape:
        return result.reshape(given.shape)
    return result


# Products


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(-1, keepdim=True)


def _is_dot(a: Any, b: Any) -> bool:
    """Return whether both tensors are rows of the shape [1, 1, 1, K], for which a matmul is their dot product."""
    return bool(a.shape == b.shape and tuple(a.shape[:-1]) == (1, 1, 1))


def _lowest_fidelity(left: str, right: str) -> Any:
    """Return an `adjusts_defaults` rule. `moreh_matmul`, alone in its family, runs at LoFi unless it is a dot."""
    return lambda args, compute: (
        compute if _is_dot(args[left], args[right]) else replace(compute, fidelity="LoFi")
    )


def _matmul(
    input: Tensor,
    other: Tensor,
    bias: Tensor | None = None,
    transpose_input: bool = False,
    transpose_other: bool = False,
) -> Tensor:
    if _is_dot(input, other) and not (transpose_input or transpose_other):
        product = _dot(input, other)
    else:
        left, right = input.mT if transpose_input else input, other.mT if transpose_other else other
        product = left @ right.to(input.dtype)
    return product if bias is None else (product + bias).to(input.dtype)


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return _matmul(input, weight, bias, transpose_other=True)


def _product_gradients(function: Any, output_grad: Tensor, a: Tensor, b: Tensor, required: Any) -> Any:
    return only_required(gradients(function, [a, b], output_grad, "output_grad"), required)


def _dot_backward(output_grad: Tensor, input: Tensor, other: Tensor, specs: Args) -> list[Tensor | None]:
    required = [specs[name] is not None for name in ("input_grad", "other_grad")]
    return only_required(gradients(_dot, [input, other], output_grad, "output_grad"), required)


def _linear_backward(
    output_grad: Tensor, input: Tensor, weight: Tensor, bias: Tensor | None, are_required_outputs: list[bool]
) -> list[Tensor | None]:
    if bias is None and any(are_required_outputs[2:]):
        raise Unjudged("bias", "its gradient is required, but it is not given")
    operands = [input, weight] if bias is None else [input, weight, bias]
    return only_required(gradients(_linear, operands, output_grad, "output_grad"), are_required_outputs)


def _declare_product(name: str, reference: Any, product: Product, **facts: Any) -> None:
    def terms(args: Args) -> int:
        return int(args[product.right].shape[product.summed(args)[0]])

    def work(args: Args) -> int:
        return int(args[product.left].numel * math.prod(args[product.right].shape[-2:]) // terms(args))

    moreh(name, reference, kind="product", product=product, terms=terms, work=work, **facts)


def _longest_gradient_sum(args: Args) -> int:
    """Return the most terms that a gradient of a product sums: a row of `output_grad`, or all its rows."""
    *rows, width = args["output_grad"].shape
    return int(max(math.prod(rows), width))


def _declare_product_gradients(name: str, reference: Any, *results: str, **facts: Any) -> None:
    moreh(
        name,
        reference,
        kind="product",
        results=results,
        terms=_longest_gradient_sum,
        linear=("output_grad",),
        ignores=" ".join(f"{result}_memory_config" for result in results),
        **facts,
    )


def _summed_in_other(args: Args) -> tuple[int]:
    is_dot = _is_dot(args["input"], args["other"])
    return (-1 if args["transpose_other"] or (is_dot and not args["transpose_input"]) else -2,)


_DOT_NAMES = ("input_tensor_a", "input_tensor_b")
for _name, _reference, _product in (
    ("matmul", _matmul, Product("input", "other", "bias", summed=_summed_in_other)),
    ("bmm", taking(_matmul, "input", "mat2"), Product("input", "mat2")),
    ("linear", _linear, Product("input", "weight", "bias", summed=lambda _: (-1,))),
):
    _declare_product(
        _name, _reference, _product, adjusts_defaults=_lowest_fidelity(_product.left, _product.right)
    )
_declare_product("dot", taking(_dot, *_DOT_NAMES), Product(*_DOT_NAMES, summed=lambda _: (-1,)))
for _name, _operands in {"matmul": ("input_a", "input_b"), "bmm": ("input", "mat2")}.items():
    _declare_product_gradients(
        f"{_name}_backward",
        taking(partial(_product_gradients, _matmul), "output_grad", *_operands, "are_required_outputs"),
        *(f"{operand}_grad" for operand in _operands),
        adjusts_defaults=_lowest_fidelity(*_operands),
    )
_declare_product_gradients("linear_backward", _linear_backward, "input_grad", "weight_grad", "bias_grad")
_declare_product_gradients("dot_backward", _dot_backward, "input_grad", "other_grad")


# Reductions


def _reduce(function: Any, input: Tensor, dim: Any, keepdim: bool, output: Tensor | None) -> Tensor:
    """Sum or average. The last two dimensions stay, with size 1: see `_kept_tile_dims`."""
    dims = [axis % input.ndim for axis in reduced_dims(input, dim)]
    result = function(input, dims, keepdim=True).to(input.dtype)
    dropped = [] if keepdim else [axis for axis in dims if axis < input.ndim - 2]
    return _shaped_like(output, result.squeeze(dropped))


def _kept_tile_dims(specs: Args, shape: Sequence[int]) -> tuple[str, str] | None:
    """Withhold a pass where the output has a dimension that torch's lacks, since no document promises it."""
    rank = len(specs["input"].shape)
    dims = [specs["dim"]] if isinstance(specs["dim"], int) else specs["dim"] or range(rank)
    if specs["keepdim"] or specs["output"] or len(shape) == rank - len(dims):
        return None
    return "keepdim", "unlike torch, ttnn keeps the last two dimensions, and does not document that"


def _norm(input: Tensor, p: float, dim: Any, keepdim: bool, output: Tensor | None) -> Tensor:
    return _shaped_like(output, torch.linalg.vector_norm(input, p, reduced_dims(input, dim), keepdim))


def _spread_gradient(function: Any, output_grad: Tensor, shape: Sequence[int] | None, dim: Any) -> Tensor:
    """Return the gradient of a sum or a mean whose input has this shape."""
    if shape is None:
        raise Unjudged("input_grad", "no argument gives the input's shape")
    x = output_grad.new_zeros(shape)
    return gradients(lambda x: function(x, reduced_dims(x, dim)), [x], output_grad, "output_grad")[0]


def _sum_backward(output_grad: Tensor, input: Tensor | None, input_grad: Tensor | None, dim: Any) -> Tensor:
    shape = next((tensor.shape for tensor in (input_grad, input) if tensor is not None), None)
    return _spread_gradient(torch.sum, output_grad, shape, dim)


def _mean_backward(output_grad: Tensor, input_grad_shape: Any, input_grad: Tensor | None, dim: Any) -> Tensor:
    shape = input_grad_shape if input_grad is None else input_grad.shape
    return _spread_gradient(torch.mean, output_grad, shape, dim)


def _norm_backward(input: Tensor, output: Tensor, output_grad: Tensor, p: float, dim: Any) -> Tensor:
    """Compute the gradient of a norm from `output`, the norm that the forward pass saved."""
    if not 1 <= p < math.inf:
        raise Unjudged("p", "only finite orders of at least 1 are known")
    kept = input.sum(reduced_dims(input, dim), keepdim=True).shape
    norm = output.reshape(kept)
    slope = input.sign() * (input.abs() / norm).pow(p - 1)
    return (torch.where(norm == 0, 0, slope) * output_grad.reshape(kept)).to(input.dtype)


def _saved_norm(args: Args) -> dict[str, Tensor]:
    norm = _norm(args["input"].double(), args["p"], args["dim"], True, None)
    return {"output": norm.reshape(args["output"].shape)}


def _cumsum_backward(output_grad: Tensor, dim: int) -> Tensor:
    return output_grad.flip(dim).cumsum(dim).flip(dim).to(output_grad.dtype)


for _name in ("sum", "mean"):
    moreh(
        _name,
        taking(partial(_reduce, getattr(torch, _name)), "input", "dim", "keepdim", "output"),
        unchecked=_kept_tile_dims,
        **like(_name, self="input"),
    )
# `keepdim` only says in which shape the incoming gradient is given.
_OF_A_REDUCTION: dict[str, Any] = {
    "ignores": "keepdim",
    "results": ("input_grad",),
    "linear": ("output_grad",),
}
moreh("sum_backward", _sum_backward, kind="fill", **_OF_A_REDUCTION)
moreh("mean_backward", _mean_backward, kind="basic", **_OF_A_REDUCTION)
moreh("norm", _norm, **like("linalg_vector_norm", self="input"))
moreh("norm_backward", _norm_backward, kind="compound", related=_saved_norm, **_OF_A_REDUCTION)
moreh("abs_pow", lambda input, p: input.abs() ** p, kind="function", pointwise=True)
moreh("cumsum", lambda input, dim: input.cumsum(dim).to(input.dtype), **like("cumsum", self="input"))
moreh("cumsum_backward", _cumsum_backward, results=("input_grad",), **like("cumsum", self="output_grad"))


# The negative log-likelihood loss


def _class_weights(target: Tensor, weight: Tensor | None, ignore_index: int, dtype: torch.dtype) -> Tensor:
    """Return the weight of each target's class, or zero where the target is ignored."""
    is_counted = target != ignore_index
    if weight is None:
        return is_counted.to(dtype)
    return (weight.flatten()[target.long() * is_counted] * is_counted).to(dtype)


def _losses(logits: Tensor, target: Tensor, weight: Tensor | None, ignore_index: int) -> Tensor:
    """Return the weighted loss of each target. The classes run along dimension 1."""
    target = target.reshape(logits.shape[:1] + logits.shape[2:])
    classes = (target.long() * (target != ignore_index)).unsqueeze(1)
    return -logits.gather(1, classes).squeeze(1) * _class_weights(target, weight, ignore_index, logits.dtype)


def _nll_loss(
    input_tensor: Tensor,
    target_tensor: Tensor,
    reduction: str,
    weight_tensor: Tensor | None,
    ignore_index: int,
    specs: Args,
) -> list[Tensor | None]:
    """Return the loss, with at least two dimensions, and for a mean also the divisor that the op writes."""
    if reduction not in ("none", "sum", "mean"):
        raise Unjudged("reduction", "it is not none, sum or mean")
    losses, divisor = _losses(input_tensor, target_tensor, weight_tensor, ignore_index), None
    loss = losses if reduction == "none" else losses.sum()
    if reduction == "mean":
        total = _class_weights(target_tensor, weight_tensor, ignore_index, loss.dtype).sum()
        loss, divisor = loss / total, specs["divisor_tensor"] and total.reshape(specs["divisor_tensor"].shape)
    output = specs["output_tensor"]
    return [loss.reshape(output.shape) if output else torch.atleast_2d(loss), divisor]


def _nll_loss_gradient(
    target_tensor: Tensor,
    output_grad_tensor: Tensor,
    weight_tensor: Tensor | None,
    input_grad_tensor: Tensor | None,
    ignore_index: int,
    reduce: Any,
) -> Tensor:
    if input_grad_tensor is None:
        raise Unjudged("input_grad_tensor", "no other argument gives the number of classes")

    def loss(logits: Tensor) -> Any:
        return reduce(_losses(logits, target_tensor, weight_tensor, ignore_index))

    return gradients(loss, [torch.zeros_like(input_grad_tensor)], output_grad_tensor, "output_grad_tensor")[0]


def _nll_loss_backward(reduction_mean: bool, divisor_tensor: Tensor | None, *operands: Any) -> Tensor:
    if reduction_mean != (divisor_tensor is not None):
        raise Unjudged("divisor_tensor", "it belongs with a mean, and only with a mean")
    gradient = _nll_loss_gradient(*operands, torch.sum)  # type: ignore[call-arg]
    return gradient if divisor_tensor is None else gradient / divisor_tensor.reshape(())


def _saved_divisor(args: Args) -> dict[str, Tensor]:
    if args["divisor_tensor"] is None:
        return {}
    weights = _class_weights(
        args["target_tensor"], args["weight_tensor"], args["ignore_index"], torch.float64
    )
    return {"divisor_tensor": weights.sum().reshape(args["divisor_tensor"].shape)}


def _classes_of(logits: str) -> dict[str, Any]:
    """Return the record fields for class indices into dimension 1 of the argument `logits`."""
    return {
        "values": {
            "target_tensor": lambda args, _: Values("uniform", (0, args[logits].shape[1])),
            "weight_tensor": SPREAD,
        },
        "special": {"target_tensor": "ignore_index"},
    }


_LOSS_OPERANDS = ("target_tensor", "output_grad_tensor", "weight_tensor", "input_grad_tensor", "ignore_index")
_OF_A_LOSS = {
    "kind": "compound",
    "results": ("input_grad_tensor",),
    "linear": ("output_grad_tensor",),
    **_classes_of("input_grad_tensor"),
}
moreh(
    "nll_loss",
    _nll_loss,
    kind="reduction",
    terms=lambda args: 1 if args["reduction"] == "none" else math.prod(args["target_tensor"].shape),
    results=("output_tensor", "divisor_tensor"),
    mutates=("divisor_tensor",),
    **_classes_of(X),
)
moreh(
    "nll_loss_backward",
    taking(_nll_loss_backward, "reduction_mean", "divisor_tensor", *_LOSS_OPERANDS),
    related=_saved_divisor,
    **_OF_A_LOSS,
)
moreh(
    "nll_loss_unreduced_backward",
    taking(partial(_nll_loss_gradient, reduce=torch.clone), *_LOSS_OPERANDS),
    **_OF_A_LOSS,
)


# Creating and moving values


def _arange(start: float, end: float, step: float, untilize_out: bool, specs: Args) -> Tensor:
    """Return the range as a vector in row-major layout, or as one row of a matrix in tiles."""
    count = math.ceil((end - start) / step)
    if count > LONGEST_RANGE:
        raise Unjudged("end", "the range is too long")
    numbers = torch.arange(count, dtype=torch.float64) * step + start
    output = specs["output"]
    dtype = output.dtype if output else specs["dtype"]
    if "int" in dtype and float(start).is_integer() and float(step).is_integer():
        numbers = numbers.long()
    if output:
        return numbers.reshape(output.shape)
    return numbers if untilize_out else numbers[None]


def _full_like(input: Tensor, fill_value: float, dtype: str | None, specs: Args) -> Tensor:
    return full(list(input.shape), fill_value, dtype or specs["input"].dtype)


def _getitem(input: Tensor, index_tensors: list[Tensor], index_dims: list[int], specs: Args) -> Tensor:
    """Index consecutive dimensions together. A tiled result keeps its rank, with size 1 in all but the last."""
    first = index_dims[0]
    if index_dims != list(range(first, first + len(index_tensors))):
        raise Unjudged("index_dims", "they are not consecutive")
    indices: list[Any] = [*[slice(None)] * first, *(index.flatten().long() for index in index_tensors)]
    picked = input[tuple(indices)]
    if specs["input"].layout == "row_major":
        return picked
    return picked.unflatten(first, [*[1] * (len(index_dims) - 1), -1])


def _positions(args: Args, place: int) -> Values:
    return Values("uniform", (0, args["input"].shape[args["index_dims"][place]]))


moreh("arange", _arange, kind="basic")
moreh("full", full, kind="fill")
moreh("full_like", _full_like, kind="fill")
moreh("getitem", _getitem, kind="exact", values={"index_tensors": _positions}, wraps=True)
moreh(
    "fold",
    taking(functional.fold, "input", "output_size", "kernel_size", "dilation", "padding", "stride"),
    kind="reduction",
    terms=lambda args: math.prod(args["kernel_size"]),
)
