"""ttnn's normalisations, and their gradients."""

from collections.abc import Sequence

import torch

from opvary.ops.compute import Compute
from opvary.targets.model.api import provide, require
from opvary.targets.model.packing import packed, refuse_low_fidelity, tiled_floats
from opvary.targets.model.tensor import Tensor
from opvary.targets.model.types import DataType

_PER_CHANNEL = (1, -1, 1, 1)


def _affine(
    y: torch.Tensor, weight: Tensor | None, bias: Tensor | None, shape: Sequence[int]
) -> torch.Tensor:
    """Apply the optional weight and bias, each reshaped to `shape`."""
    y = y if weight is None else y * weight.values.reshape(shape)
    return y if bias is None else y + bias.values.reshape(shape)


def _provide_row_norm(name: str, subtract_mean: bool) -> None:
    """Register a normalisation over the last dimension."""

    @provide(name)
    def normalise(
        input_tensor: Tensor,
        *,
        epsilon: float = 1e-12,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        residual_input_tensor: Tensor | None = None,
        compute_kernel_config: Compute | None = None,
    ) -> Tensor:
        refuse_low_fidelity(compute_kernel_config)
        x = tiled_floats(input_tensor)
        require(x.ndim > 0 or not subtract_mean, f"{name} does not take a tensor with no dimensions")
        x = x if residual_input_tensor is None else x + tiled_floats(residual_input_tensor)
        x = x - x.mean(-1, keepdim=True) if subtract_mean else x
        y = x * (x.square().mean(-1, keepdim=True) + epsilon).rsqrt()
        return packed(_affine(y, weight, bias, [-1]), input_tensor.dtype)


_provide_row_norm("layer_norm", subtract_mean=True)
_provide_row_norm("rms_norm", subtract_mean=False)


@provide("batch_norm")
def batch_norm(
    input: Tensor,
    *,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    training: bool = False,
    eps: float = 1e-05,
    momentum: float = 0.1,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    compute_kernel_config: Compute | None = None,
) -> Tensor:
    refuse_low_fidelity(compute_kernel_config)
    x = tiled_floats(input)
    require(x.ndim == 4, "batch norm takes four dimensions")
    if training:
        mean = x.mean((0, 2, 3), keepdim=True)
        variance = (x - mean).square().mean((0, 2, 3), keepdim=True)
        # Unlike torch, ttnn keeps the running variance without Bessel's correction.
        for running, batch_value in ((running_mean, mean), (running_var, variance)):
            if running is not None:
                running.overwrite(tiled_floats(running).lerp(batch_value, momentum))
    elif running_mean is None or running_var is None:
        raise RuntimeError("inference needs the running mean and variance")
    else:
        mean, variance = tiled_floats(running_mean), tiled_floats(running_var)
    return packed(_affine((x - mean) * (variance + eps).rsqrt(), weight, bias, _PER_CHANNEL), input.dtype)


@provide("moreh_group_norm")
def group_norm(
    input: Tensor,
    num_groups: int,
    eps: float = 1e-5,
    gamma: Tensor | None = None,
    beta: Tensor | None = None,
    *,
    are_required_outputs: Sequence[bool] = (True, False, False),
    compute_kernel_config: Compute | None = None,
) -> list[Tensor | None]:
    refuse_low_fidelity(compute_kernel_config)
    groups = tiled_floats(input).reshape(1, 1, input.shape[0], num_groups, -1)
    mean = groups.mean(-1, keepdim=True)
    rstd = ((groups - mean).square().mean(-1, keepdim=True) + eps).rsqrt()
    y = _affine(((groups - mean) * rstd).reshape(input.shape), gamma, beta, _PER_CHANNEL)
    results = zip((y, mean[..., 0], rstd[..., 0]), are_required_outputs, strict=True)
    return [packed(values, input.dtype) if wanted else None for values, wanted in results]


def _gradients(
    gradient: Tensor, x: Tensor, mean: Tensor, rstd: Tensor, gamma: Tensor | None, gamma_shape: Sequence[int]
) -> list[torch.Tensor]:
    """Return the gradients of a normalisation's input, weight and bias.

    Each element of `mean` and `rstd` covers one contiguous run of the flattened input.
    """
    require(gradient.dtype == DataType.BFLOAT16, "the gradient of a normalisation takes only bfloat16")
    centre, factor = (tiled_floats(statistic).reshape(-1, 1) for statistic in (mean, rstd))
    normalized = (tiled_floats(x).reshape(len(centre), -1) - centre) * factor
    grad_normalized = _affine(tiled_floats(gradient), gamma, None, gamma_shape).reshape(normalized.shape)
    via_statistics = grad_normalized.mean(1, keepdim=True) + normalized * (grad_normalized * normalized).mean(
        1, keepdim=True
    )
    terms = (tiled_floats(gradient) * normalized.reshape(x.shape), tiled_floats(gradient))
    return [
        ((grad_normalized - via_statistics) * factor).reshape(x.shape),
        *(term.sum_to_size(tuple(gamma_shape)) for term in terms),
    ]


@provide("moreh_group_norm_backward")
def group_norm_backward(
    output_grad: Tensor,
    input: Tensor,
    mean: Tensor,
    rstd: Tensor,
    num_groups: int,
    *,
    are_required_outputs: Sequence[bool] = (True, False, False),
    gamma: Tensor | None = None,
    compute_kernel_config: Compute | None = None,
) -> list[Tensor | None]:
    refuse_low_fidelity(compute_kernel_config)
    grad_input, *affine_grads = _gradients(output_grad, input, mean, rstd, gamma, (1, input.shape[1], 1, 1))
    results = zip(
        (grad_input, *(gradient.reshape(1, 1, 1, -1) for gradient in affine_grads)),
        are_required_outputs,
        strict=True,
    )
    return [packed(values, input.dtype) if wanted else None for values, wanted in results]


@provide("moreh_layer_norm_backward")
def layer_norm_backward(
    output_grad: Tensor,
    input: Tensor,
    mean: Tensor,
    rstd: Tensor,
    normalized_dims: int,
    *,
    gamma: Tensor | None = None,
    input_grad: Tensor | None = None,
    gamma_grad: Tensor | None = None,
    beta_grad: Tensor | None = None,
    compute_kernel_config: Compute | None = None,
) -> list[Tensor | None]:
    refuse_low_fidelity(compute_kernel_config)
    outputs = [input_grad, gamma_grad, beta_grad]
    results = _gradients(output_grad, input, mean, rstd, gamma, list(input.shape)[-normalized_dims:])
    for output, values in zip(outputs, results, strict=True):
        if output is not None:
            output.overwrite(packed(values.reshape(output.shape), output.dtype).values)
    return outputs
