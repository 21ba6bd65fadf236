"""Activations that take parameters, and the gradients of activations."""

from collections.abc import Callable
from typing import Any

import ttnn

from opvary import Decline, Meta, decomposed, kernel
from opvary.ttnn_api.introspection import takes_argument

from ._empty import if_empty
from ._movement import cast, permuted, reshaped, sliced, widen_block_float
from ._promotion import broadcast, promote_operands
from ._writing import Output, memory_kwargs, output_kwargs

# By op: ttnn's function, and its names for the op's scalars.
_ACTIVATIONS = {
    "softplus": (ttnn.softplus, "beta threshold"),
    "leaky_relu": (ttnn.leaky_relu, "negative_slope"),
    "celu": (ttnn.celu, "alpha"),
    "hardshrink": (ttnn.hardshrink, "lambd"),
    "softshrink": (ttnn.softshrink, "lambd"),
    "threshold": (ttnn.threshold, "threshold value"),
    "hardtanh": (ttnn.hardtanh, "min_val max_val"),
}
_GRADIENTS = {
    "silu": (ttnn.silu_bw, ""),
    "hardsigmoid": (ttnn.hardsigmoid_bw, ""),
    "hardswish": (ttnn.hardswish_bw, ""),
    "hardtanh": (ttnn.hardtanh_bw, "min max"),
    "softplus": (ttnn.softplus_bw, "beta threshold"),
    # Its last argument says whether `self` is the result, which has the same sign.
    "leaky_relu": (ttnn.leaky_relu_bw, "negative_slope"),
}


def _scalar_kwargs(names: str, scalars: tuple[float, ...]) -> dict[str, float]:
    """Pair the space-separated `names` with `scalars`, and drop any extra scalars."""
    return dict(zip(names.split(), map(float, scalars), strict=False))


def _activation_kernel(function: Callable[..., Any], names: str) -> Callable[..., ttnn.Tensor]:
    """Return a kernel that calls `function`, passing the op's scalars under `names`."""

    def run(x: ttnn.Tensor, *scalars: float, meta: Meta, output_tensor: Output = None) -> ttnn.Tensor:
        if not meta.outputs[0].is_floating_point():
            raise Decline("ttnn's activations take only floats")
        return function(x, **_scalar_kwargs(names, scalars), **output_kwargs(output_tensor, x.dtype, x))

    return run


def _call_backward(
    function: Callable[..., Any],
    meta: Meta,
    grad: ttnn.Tensor,
    x: ttnn.Tensor,
    output: Output = None,
    **options: Any,
) -> ttnn.Tensor:
    """Call a ttnn backward function on broadcast operands, and return the input's gradient."""
    operands = [broadcast(operand, meta.shape) for operand in promote_operands(meta, meta.dtype, grad, x)]
    if out_kwargs := output_kwargs(output, meta.dtype, *operands, keyword="input_grad"):
        options |= out_kwargs if function in (ttnn.gelu_bw, ttnn.silu_bw) else memory_kwargs(output)
    return function(*operands, **options)[0]


def _gradient_kernel(function: Callable[..., Any], names: str) -> Callable[..., ttnn.Tensor]:
    """Return a kernel that calls a ttnn backward function, passing the op's scalars under `names`."""

    def run(
        grad: ttnn.Tensor, x: ttnn.Tensor, *scalars: float, meta: Meta, output_tensor: Output = None
    ) -> ttnn.Tensor:
        return _call_backward(function, meta, grad, x, output_tensor, **_scalar_kwargs(names, scalars))

    return run


for _name, _row in _ACTIVATIONS.items():
    kernel(f"aten.{_name}.default")(_activation_kernel(*_row))
for _name, _row in _GRADIENTS.items():
    kernel(f"aten.{_name}_backward.default")(_gradient_kernel(*_row))


@kernel("aten.gelu.default")
def gelu(x: ttnn.Tensor, approximate: str, *, output_tensor: Output = None) -> ttnn.Tensor:
    variant = {"variant": ttnn.GeluVariant.Tanh} if approximate == "tanh" else {}
    return ttnn.gelu(x, **variant, **output_kwargs(output_tensor, x.dtype, x))


@kernel("aten.elu.default")
def elu(x: ttnn.Tensor, alpha: float, scale: float, *, output_tensor: Output = None) -> ttnn.Tensor:
    if scale == 1:
        return ttnn.elu(x, alpha=float(alpha), **output_kwargs(output_tensor, x.dtype, x))
    return ttnn.selu(x, scale=float(scale), alpha=float(alpha), **output_kwargs(output_tensor, x.dtype, x))


@kernel("aten.log_sigmoid_forward.default")
def log_sigmoid(x: ttnn.Tensor) -> tuple[ttnn.Tensor, None]:
    """Compute log-sigmoid. The second output is a buffer whose contents torch leaves to the backend."""
    return ttnn.log_sigmoid(x), None


@kernel("aten.glu.default")
def glu(x: ttnn.Tensor, dim: int) -> ttnn.Tensor:
    """Compute GLU. `ttnn.glu` splits only the last of four dimensions, and only at a tile boundary."""
    half = x.shape[dim] // 2
    if half % ttnn.TILE_SIZE:
        return ttnn.multiply(sliced(x, dim, 0, half), ttnn.sigmoid(sliced(x, dim, half, None)))
    order = list(range(len(x.shape)))
    order[dim], order[-1] = order[-1], order[dim]
    x = permuted(x, order)
    *outer, width = x.shape
    height = outer[-1] if outer else 1
    y = ttnn.glu(reshaped(x, [1, x.logical_volume() // (height * width), height, width]))
    y = sliced(y, 2, 0, height)  # ttnn.glu also returns the tile padding's rows
    return permuted(reshaped(y, [*outer, half]), order)


@kernel("aten._prelu_kernel.default")
def prelu(x: ttnn.Tensor, weight: ttnn.Tensor, *, meta: Meta) -> ttnn.Tensor:
    """Compute PReLU. ttnn needs one weight for each channel, so a shared weight is repeated."""
    sizes = [1] * (len(x.shape) - len(weight.shape)) + list(weight.shape)
    if len(sizes) < 2 or weight.logical_volume() != sizes[1]:
        raise Decline("ttnn.prelu takes weights only along the second dimension")
    return ttnn.prelu(
        x, broadcast(reshaped(widen_block_float(cast(weight, meta.dtype)), [sizes[1]]), [x.shape[1]])
    )


@kernel("aten.gelu_backward.default")
def gelu_backward(
    grad: ttnn.Tensor, x: ttnn.Tensor, approximate: str, *, meta: Meta, output_tensor: Output = None
) -> ttnn.Tensor:
    if not takes_argument(ttnn.gelu_bw, "variant"):  # ttnn 0.76
        return _call_backward(ttnn.gelu_bw, meta, grad, x, output_tensor, approximate=approximate)
    variant = ttnn.GeluVariant.Tanh if approximate == "tanh" else ttnn.GeluVariant.Accurate
    return _call_backward(ttnn.gelu_bw, meta, grad, x, output_tensor, variant=variant)


@kernel("aten.threshold_backward.default")
def threshold_backward(
    grad: ttnn.Tensor, x: ttnn.Tensor, threshold: float, *, meta: Meta, output_tensor: Output = None
) -> ttnn.Tensor:
    # ttnn's `min` is the threshold, and `max` the forward op's value, on which no gradient depends.
    return _call_backward(ttnn.threshold_bw, meta, grad, x, output_tensor, min=float(threshold), max=0.0)


@kernel("aten.elu_backward.default")
@if_empty(0)
def elu_backward(
    grad: ttnn.Tensor,
    alpha: float,
    scale: float,
    input_scale: float,
    is_result: bool,
    x: ttnn.Tensor,
    *,
    meta: Meta,
) -> ttnn.Tensor:
    if not is_result and scale == input_scale == 1:
        return _call_backward(ttnn.elu_bw, meta, grad, x, alpha=float(alpha))
    x = widen_block_float(x)
    if is_result:
        slope = ttnn.add(x, float(alpha * scale))
    else:
        slope = ttnn.multiply(ttnn.exp(ttnn.multiply(x, float(input_scale))), float(alpha * scale))
    return ttnn.multiply(
        grad, ttnn.where(ttnn.gtz(x), float(scale), ttnn.multiply(slope, float(input_scale)))
    )


# ttnn's sigmoid_bw and tanh_bw want the forward input, where torch keeps only the output.
decomposed(
    "aten.sigmoid_backward.default",
    "aten.tanh_backward.default",
    "aten.mish_backward.default",
    "aten.glu_backward.default",
    "aten.log_sigmoid_backward.default",
    "aten._prelu_kernel_backward.default",
    "aten.native_dropout_backward.default",
)
