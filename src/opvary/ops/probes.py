"""Probes that only some ops need, for their records."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from opvary.ops.record import Args, CustomProbe

UNBOUNDED = 2.0**40  # beyond it, a scalar stands for "no limit" or "masked"


def scaled(coefficient: str, operand: str, *, rest: str | None = None) -> dict[str, CustomProbe]:
    """`operand` is multiplied by the coefficient, and `rest` by what that leaves of one."""

    def make(args: Args) -> dict[str, Tensor]:
        factor = args[coefficient]
        if isinstance(factor, Tensor):
            return {}
        return {
            name: args[name] * 2.0 ** -round(math.log2(abs(weight)))
            for name, weight in ((operand, factor), (rest, 1 - factor))
            if name and isinstance(args[name], Tensor) and args[name].is_floating_point()
            if 2**-40 < abs(weight) < 0.5 or 2 < abs(weight) < 2**40
        }

    return {"scaled": CustomProbe(f"{operand} scaled until its term matters beside {coefficient}", make)}


def small_divisor(*operands: str) -> dict[str, CustomProbe]:
    """The divisor, last, and what it divides are as small as Adam's eps. A guard against zero then shows."""

    def make(args: Args) -> dict[str, Tensor]:
        floats = {
            name: it for name in operands if isinstance(it := args[name], Tensor) and it.is_floating_point()
        }
        return {name: it * 2.0**-27 for name, it in floats.items()} if len(floats) == len(operands) else {}

    return {"divisor": CustomProbe("a divisor near 1e-8", make)}


def sprinkled(
    name: str, purpose: str, operands: str, values: Sequence[float], every: int = 3
) -> dict[str, CustomProbe]:
    """These values in turn, in place of every third of the typical ones."""

    def make(args: Args) -> dict[str, Tensor]:
        tensors = [args[operand] for operand in operands.split()]
        if not all(
            isinstance(it, Tensor) and it.is_floating_point() and it.shape == tensors[0].shape
            for it in tensors
        ):
            return {}
        chosen = torch.tensor(values, dtype=torch.float64)
        return {operand: _with_every(every, args[operand], chosen) for operand in operands.split()}

    return {name: CustomProbe(purpose, make, is_finite=all(map(math.isfinite, values)))}


def non_finite(*values: float) -> dict[str, CustomProbe]:
    """For an op whose job they are. For any other, they belong to `explore`."""
    return sprinkled("non-finite", "the NaN and infinities that it is there for", "self", values)


def discarded(mask: str, *, if_set: str, if_clear: str | None = None) -> dict[str, CustomProbe]:
    """Masks are there to discard infinities. A kernel that multiplies by the mask makes NaN of them."""

    def make(args: Args) -> dict[str, Tensor]:
        is_set = args[mask] != 0
        return {
            name: it.masked_fill(places, -math.inf)
            for name, places in ((if_set, is_set), (if_clear, ~is_set))
            if name and isinstance(it := args[name], Tensor) and it.is_floating_point()
            if it.shape == torch.broadcast_shapes(it.shape, places.shape)
        }

    return {"discarded": CustomProbe(f"-inf wherever {mask} discards it", make, is_finite=False)}


def far_limit(operand: str, limit: str) -> dict[str, CustomProbe]:
    """Masks are compared with -inf, or with their dtype's least value, which no other probe reaches."""

    def make(args: Args) -> dict[str, Tensor]:
        value = args[limit]
        if (
            not isinstance(value, float)
            or not abs(value) >= UNBOUNDED
            or not args[operand].is_floating_point()
        ):
            return {}
        return {operand: _with_every(3, args[operand], torch.tensor([value], dtype=torch.float64))}

    return {"limit": CustomProbe(f"values equal to {limit}", make)}


def members(elements: str, among: str) -> dict[str, CustomProbe]:
    """Drawn values hardly ever meet."""

    def make(args: Args) -> dict[str, Tensor]:
        if not (isinstance(args.get(elements), Tensor) and isinstance(args.get(among), Tensor)):
            return {}
        if args["assume_unique"] or not args[among].numel():
            return {}
        return {elements: _with_every(2, args[elements], args[among].flatten().roll(1))}

    return {"members": CustomProbe(f"values that are in {among}, the last of them first", make)}


def _with_every(step: int, tensor: Tensor, values: Tensor) -> Tensor:
    flat = tensor.flatten().clone()
    places = torch.arange(0, len(flat), step)
    flat[places] = values.to(flat.dtype)[torch.arange(len(places)) % len(values)]
    return flat
