"""Faults to inject into a working kernel. Their magnitudes are fixed, and range from slight to gross."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from opvary.arithmetic.rounding import to_bfloat8_b
from opvary.ops import Call, record_of, schema_of

Args = dict[str, Any]


@dataclass(frozen=True)
class WorkingKernel:
    """A working kernel on one call."""

    op: str
    args: Args
    other_args: Args  # the same call with other values
    run: Callable[[Args], Tensor]  # the kernel's first output on such arguments


@dataclass(frozen=True)
class Fault:
    """A fault to inject.

    `inject` turns the right output, of rank 2 or more, into the wrong one. It returns None if the fault
    cannot occur in this call.
    """

    kind: str
    name: str
    inject: Callable[[Tensor, WorkingKernel], Tensor | None]


def _rms(values: Tensor) -> Tensor:
    return values.double().nan_to_num(0, 0, 0).square().mean().sqrt()


def _on_floats(change: Callable[[Tensor], Tensor]) -> Callable[[Tensor, WorkingKernel], Tensor | None]:
    """Return an injector that applies `change` to floating-point outputs only."""
    return lambda right, _: change(right.double()) if right.is_floating_point() else None


def _scale_region(
    region: Callable[[Tensor], Any], factor: float
) -> Callable[[Tensor, WorkingKernel], Tensor | None]:
    """Return an injector that multiplies by `factor` the elements that `region` indexes."""

    def inject(right: Tensor, _: WorkingKernel) -> Tensor | None:
        place, wrong = region(right), right.double()
        if place is None or (factor and not right.is_floating_point()):
            return None
        wrong = wrong.clone()
        wrong[place] *= factor
        return wrong

    return inject


def _last_columns(right: Tensor) -> Any:
    """Return the index of the partly filled last column of tiles, or None if there is only one column."""
    width = right.shape[-1]
    return (..., slice(width - width % 32, None)) if width > 32 else None


def _last_rows(right: Tensor) -> Any:
    """Return the index of the partly filled last row of tiles, or None if there is only one row."""
    height = right.shape[-2]
    return (..., slice(height - height % 32, None), slice(None)) if height > 32 else None


def _middle_tile(right: Tensor) -> Any:
    """Return the index of the middle tile, or None if the output is no larger than one tile."""
    if right.numel() <= 1024:
        return None
    *outer, height, width = right.shape
    corner = [size // 64 * 32 for size in (height, width)]
    return (*(size // 2 for size in outer), *(slice(start, start + 32) for start in corner))


def _middle_channel(right: Tensor) -> Any:
    """Return the index of the middle channel, or None if there is only one."""
    dim = 1 if right.ndim == 4 else right.ndim - 1
    return (*[slice(None)] * dim, right.shape[dim] // 2) if right.shape[dim] > 1 else None


def _offset_one_element(right: Tensor, _: WorkingKernel) -> Tensor:
    wrong = right.double().flatten().clone()
    wrong[len(wrong) // 3] += _rms(right)
    return wrong.reshape(right.shape)


def _faces_transposed(right: Tensor, _: WorkingKernel) -> Tensor | None:
    height, width = right.shape[-2:]
    if height % 16 or width % 16:
        return None
    return right.reshape(-1, height // 16, 16, width // 16, 16).transpose(2, 4).reshape(right.shape)


def _times(factor: float) -> Callable[[Tensor], Tensor]:
    return lambda right: right * factor


def _clip_to_share(share: float) -> Callable[[Tensor], Tensor]:
    def change(right: Tensor) -> Tensor:
        limit = float(right.nan_to_num(0, 0, 0).abs().max()) * share
        return right.clamp(-limit, limit)

    return change


def _last_tensor_name(kernel: WorkingKernel) -> str:
    return [name for name, value in kernel.args.items() if isinstance(value, Tensor)][-1]


def _stale_buffer(_: Tensor, kernel: WorkingKernel) -> Tensor | None:
    """Compute with the last tensor operand of another call."""
    if sum(isinstance(value, Tensor) for value in kernel.args.values()) < 2:
        return None
    name = _last_tensor_name(kernel)
    return kernel.run(kernel.args | {name: kernel.other_args[name]})


def _stale_scalar(_: Tensor, kernel: WorkingKernel) -> Tensor | None:
    """Compute with the first float argument doubled, as if an earlier call had left it."""
    names = [name for name, value in kernel.args.items() if isinstance(value, float) and name != "eps"]
    return kernel.run(kernel.args | {names[0]: kernel.args[names[0]] * 2}) if names else None


def _reads_padding(right: Tensor, kernel: WorkingKernel) -> Tensor | None:
    """Include the last tile's zero padding in an op along the last dimension."""
    if kernel.args.get("dim") not in (-1, [-1]):
        return None
    values = kernel.args["self"].double()
    plain, padded = (
        torch.atleast_2d(Call(schema_of(kernel.op), kernel.args | {"self": operand}).run())
        for operand in (values, torch.nn.functional.pad(values, (0, -values.shape[-1] % 32)))
    )
    return right + (padded[..., : plain.shape[-1]] - plain)


def _lost_terms(_: Tensor, kernel: WorkingKernel) -> Tensor | None:
    """Leave the last tile out of each sum."""
    record = record_of(kernel.op)
    if record.product:
        name = record.product.left
        dim = 1 if record.product.channels_first else -1
    elif record.kind == "reduction":
        name, dim = "self", -1
    else:
        return None
    operand = kernel.args[name].clone()
    if operand.shape[dim] <= 32:
        return None
    operand.movedim(dim, 0)[(operand.shape[dim] - 1) // 32 * 32 :] = 0
    return kernel.run(kernel.args | {name: operand})


def _lost_bias(_: Tensor, kernel: WorkingKernel) -> Tensor | None:
    product = record_of(kernel.op).product
    name = product.bias if product and product.bias else "bias"
    bias = kernel.args.get(name)
    return None if bias is None else kernel.run(kernel.args | {name: torch.zeros_like(bias)})


def _narrow_dtype(right: Tensor, kernel: WorkingKernel) -> Tensor | None:
    """Round float32 to bfloat16, and an exact op's other floats to bfloat8_b."""
    if right.dtype == torch.float32:
        return right.bfloat16()
    return to_bfloat8_b(right) if right.is_floating_point() and record_of(kernel.op).kind == "exact" else None


def _lower_indices(right: Tensor, kernel: WorkingKernel) -> Tensor | None:
    """Make each index beyond the first tile one too low."""
    return torch.where(right >= 32, right - 1, right) if record_of(kernel.op).indices else None


def _replace_nan(value: float) -> Callable[[Tensor], Tensor]:
    return lambda right: right.masked_fill(right.isnan(), value)


FAULTS = (
    *(Fault("gain", f"times {factor}", _on_floats(_times(factor))) for factor in (1.02, 0.97, 1.1)),
    Fault("offset", "plus 2 % of the RMS", _on_floats(lambda right: right + 0.02 * _rms(right))),
    Fault("offset", "minus 25 % of the RMS", _on_floats(lambda right: right - 0.25 * _rms(right))),
    Fault("edge tiles", "the partly filled column is zero", _scale_region(_last_columns, 0)),
    Fault("edge tiles", "the partly filled row is 10 % too large", _scale_region(_last_rows, 1.1)),
    Fault("one tile", "it is zero", _scale_region(_middle_tile, 0)),
    Fault("one tile", "it is 10 % too large", _scale_region(_middle_tile, 1.1)),
    Fault("one channel", "it is zero", _scale_region(_middle_channel, 0)),
    Fault("one channel", "it is 10 % too small", _scale_region(_middle_channel, 0.9)),
    Fault("one element", "it is off by the RMS", _offset_one_element),
    Fault("transposed", "the last two dimensions", lambda right, _: right.mT.reshape(right.shape)),
    Fault("transposed", "each 16×16 face", _faces_transposed),
    Fault("shifted", "by one element", lambda right, _: right.flatten().roll(1).reshape(right.shape)),
    Fault("stale", "the output of an earlier call", lambda _, kernel: kernel.run(kernel.other_args)),
    Fault("stale", "the last operand of an earlier call", _stale_buffer),
    Fault("stale", "the scalar of an earlier call", _stale_scalar),
    Fault("zero output", "all of it", lambda right, _: torch.zeros_like(right)),
    Fault("saturation", "at 90 % of the largest value", _on_floats(_clip_to_share(0.9))),
    Fault("saturation", "at half of the largest value", _on_floats(_clip_to_share(0.5))),
    Fault("NaN and inf", "NaN turns to inf", _on_floats(_replace_nan(torch.inf))),
    Fault("NaN and inf", "NaN turns to zero", _on_floats(_replace_nan(0))),
    Fault(
        "NaN and inf",
        "the largest value overflows",
        _on_floats(lambda right: right.masked_fill(right == right.max(), torch.inf)),
    ),
    Fault("reads padding", "its zeros take part", _reads_padding),
    Fault("lost terms", "the last tile of each sum", _lost_terms),
    Fault("lost terms", "the bias", _lost_bias),
    Fault("lost precision", "a narrower dtype on the way", _narrow_dtype),
    Fault("bad indices", "one too low beyond the first tile", _lower_indices),
)
