"""Faults to inject into a working kernel. Sizes are fixed beforehand, from slight to gross."""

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
class Victim:
    """A working kernel on one call."""

    op: str
    args: Args
    other_args: Args  # the same call with other values
    run: Callable[[Args], Tensor]  # the kernel's first output on such arguments


@dataclass(frozen=True)
class Fault:
    """`inject` takes the right output, of rank 2 or more, and gives the wrong one: None where it cannot occur."""

    kind: str
    name: str
    inject: Callable[[Tensor, Victim], Tensor | None]


def _rms(values: Tensor) -> Tensor:
    return values.double().nan_to_num(0, 0, 0).square().mean().sqrt()


def _floats(change: Callable[[Tensor], Tensor]) -> Callable[[Tensor, Victim], Tensor | None]:
    return lambda right, _: change(right.double()) if right.is_floating_point() else None


def _in(region: Callable[[Tensor], Any], factor: float) -> Callable[[Tensor, Victim], Tensor | None]:
    def inject(right: Tensor, _: Victim) -> Tensor | None:
        place, wrong = region(right), right.double()
        if place is None or (factor and not right.is_floating_point()):
            return None
        wrong = wrong.clone()
        wrong[place] *= factor
        return wrong

    return inject


def _last_columns(right: Tensor) -> Any:
    width = right.shape[-1]
    return (..., slice(width - width % 32, None)) if width > 32 else None


def _last_rows(right: Tensor) -> Any:
    height = right.shape[-2]
    return (..., slice(height - height % 32, None), slice(None)) if height > 32 else None


def _middle_tile(right: Tensor) -> Any:
    *outer, height, width = right.shape
    corner = [size // 64 * 32 for size in (height, width)]
    return (
        (*(size // 2 for size in outer), *(slice(at, at + 32) for at in corner))
        if right.numel() > 1024
        else None
    )


def _middle_channel(right: Tensor) -> Any:
    dim = 1 if right.ndim == 4 else right.ndim - 1
    return (*[slice(None)] * dim, right.shape[dim] // 2) if right.shape[dim] > 1 else None


def _one_element(right: Tensor, _: Victim) -> Tensor:
    wrong = right.double().flatten().clone()
    wrong[len(wrong) // 3] += _rms(right)
    return wrong.reshape(right.shape)


def _faces_transposed(right: Tensor, _: Victim) -> Tensor | None:
    height, width = right.shape[-2:]
    if height % 16 or width % 16:
        return None
    return right.reshape(-1, height // 16, 16, width // 16, 16).transpose(2, 4).reshape(right.shape)


def _clipped(share: float) -> Callable[[Tensor], Tensor]:
    def change(right: Tensor) -> Tensor:
        limit = float(right.nan_to_num(0, 0, 0).abs().max()) * share
        return right.clamp(-limit, limit)

    return change


def _last_operand(victim: Victim) -> str:
    return [name for name, value in victim.args.items() if isinstance(value, Tensor)][-1]


def _stale_buffer(_: Tensor, victim: Victim) -> Tensor | None:
    if sum(isinstance(value, Tensor) for value in victim.args.values()) < 2:
        return None
    name = _last_operand(victim)
    return victim.run(victim.args | {name: victim.other_args[name]})


def _stale_scalar(_: Tensor, victim: Victim) -> Tensor | None:
    names = [name for name, value in victim.args.items() if isinstance(value, float) and name != "eps"]
    return victim.run(victim.args | {names[0]: victim.args[names[0]] * 2}) if names else None


def _reads_padding(right: Tensor, victim: Victim) -> Tensor | None:
    """The zeros that fill up the last tile take part, in an op along the last dimension."""
    if victim.args.get("dim") not in (-1, [-1]):
        return None
    values = victim.args["self"].double()
    plain, padded = (
        torch.atleast_2d(Call(schema_of(victim.op), victim.args | {"self": it}).run())
        for it in (values, torch.nn.functional.pad(values, (0, -values.shape[-1] % 32)))
    )
    return right + (padded[..., : plain.shape[-1]] - plain)


def _lost_terms(_: Tensor, victim: Victim) -> Tensor | None:
    """The last tile of a sum is left out."""
    record = record_of(victim.op)
    if record.product:
        name, dim = record.product.left, 1 if record.product.channels_first else -1
    elif record.kind == "reduction":
        name, dim = "self", -1
    else:
        return None
    operand = victim.args[name].clone()
    if operand.shape[dim] <= 32:
        return None
    operand.movedim(dim, 0)[(operand.shape[dim] - 1) // 32 * 32 :] = 0
    return victim.run(victim.args | {name: operand})


def _lost_bias(_: Tensor, victim: Victim) -> Tensor | None:
    product = record_of(victim.op).product
    name = (product and product.bias) or "bias"
    bias = victim.args.get(name)
    return None if bias is None else victim.run(victim.args | {name: torch.zeros_like(bias)})


def _narrowed(right: Tensor, victim: Victim) -> Tensor | None:
    """float32 passes through bfloat16; what is only moved or selected passes through bfloat8_b."""
    if right.dtype == torch.float32:
        return right.bfloat16()
    return to_bfloat8_b(right) if right.is_floating_point() and record_of(victim.op).kind == "exact" else None


def _index_off(right: Tensor, victim: Victim) -> Tensor | None:
    return torch.where(right >= 32, right - 1, right) if record_of(victim.op).indices else None


def _if_nan(value: float) -> Callable[[Tensor], Tensor]:
    return lambda right: right.masked_fill(right.isnan(), value)


FAULTS = (
    *(Fault("gain", f"times {by}", _floats(lambda it, by=by: it * by)) for by in (1.02, 0.97, 1.1)),  # type: ignore[misc]
    Fault("offset", "plus 2 % of the RMS", _floats(lambda it: it + 0.02 * _rms(it))),
    Fault("offset", "minus 25 % of the RMS", _floats(lambda it: it - 0.25 * _rms(it))),
    Fault("edge tiles", "the partly filled column is zero", _in(_last_columns, 0)),
    Fault("edge tiles", "the partly filled row is 10 % too large", _in(_last_rows, 1.1)),
    Fault("one tile", "it is zero", _in(_middle_tile, 0)),
    Fault("one tile", "it is 10 % too large", _in(_middle_tile, 1.1)),
    Fault("one channel", "it is zero", _in(_middle_channel, 0)),
    Fault("one channel", "it is 10 % too small", _in(_middle_channel, 0.9)),
    Fault("one element", "it is off by the RMS", _one_element),
    Fault("transposed", "the last two dimensions", lambda right, _: right.mT.reshape(right.shape)),
    Fault("transposed", "each 16×16 face", _faces_transposed),
    Fault("shifted", "by one element", lambda right, _: right.flatten().roll(1).reshape(right.shape)),
    Fault("stale", "the output of an earlier call", lambda _, victim: victim.run(victim.other_args)),
    Fault("stale", "the last operand of an earlier call", _stale_buffer),
    Fault("stale", "the scalar of an earlier call", _stale_scalar),
    Fault("zero output", "all of it", lambda right, _: torch.zeros_like(right)),
    Fault("saturation", "at 90 % of the largest value", _floats(_clipped(0.9))),
    Fault("saturation", "at half of the largest value", _floats(_clipped(0.5))),
    Fault("NaN and inf", "NaN turns to inf", _floats(_if_nan(torch.inf))),
    Fault("NaN and inf", "NaN turns to zero", _floats(_if_nan(0))),
    Fault(
        "NaN and inf",
        "the largest value overflows",
        _floats(lambda it: it.masked_fill(it == it.max(), torch.inf)),
    ),
    Fault("reads padding", "its zeros take part", _reads_padding),
    Fault("lost terms", "the last tile of each sum", _lost_terms),
    Fault("lost terms", "the bias", _lost_bias),
    Fault("lost precision", "a narrower dtype on the way", _narrowed),
    Fault("bad indices", "one too low beyond the first tile", _index_off),
)
