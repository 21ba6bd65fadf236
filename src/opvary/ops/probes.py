"""Ready-made probes for the `custom_probes` field of an op's record."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from opvary.ops.record import Args, CustomProbe

UNBOUNDED = 2.0**40  # beyond it, a scalar means "no limit" or "masked"


def scaled(coefficient: str, operand: str, *, rest: str | None = None) -> dict[str, CustomProbe]:
    """Make a probe that rescales `operand`, so that a very large or small coefficient hides no term.

    The op multiplies `operand` by the coefficient, and `rest` by one minus the coefficient.
    """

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
    """Make a probe whose dividend and divisor are near 1e-8. It exposes a kernel that adds an epsilon."""

    def make(args: Args) -> dict[str, Tensor]:
        tensors = {name: args[name] for name in operands}
        if not all(isinstance(value, Tensor) and value.is_floating_point() for value in tensors.values()):
            return {}
        return {name: tensor * 2.0**-27 for name, tensor in tensors.items()}

    return {"divisor": CustomProbe("a divisor near 1e-8", make)}


def sprinkled(
    name: str, purpose: str, operands: str, values: Sequence[float], every: int = 3
) -> dict[str, CustomProbe]:
    """Make a probe that replaces every `every`-th element of the operands, cycling through `values`."""

    def make(args: Args) -> dict[str, Tensor]:
        tensors = [args[operand] for operand in operands.split()]
        if not all(
            isinstance(tensor, Tensor) and tensor.is_floating_point() and tensor.shape == tensors[0].shape
            for tensor in tensors
        ):
            return {}
        chosen = torch.tensor(values, dtype=torch.float64)
        return {operand: _replace_every(every, args[operand], chosen) for operand in operands.split()}

    return {name: CustomProbe(purpose, make, is_finite=all(map(math.isfinite, values)))}


def non_finite(*values: float) -> dict[str, CustomProbe]:
    """Make a probe with NaN or infinities, for an op that exists to handle them. `explore` covers other ops."""
    return sprinkled("non-finite", "NaN and infinities, which this op must handle", "self", values)


def discarded(mask: str, *, if_set: str, if_clear: str | None = None) -> dict[str, CustomProbe]:
    """Make a probe with -inf wherever the mask discards a value. Multiplying by the mask would give NaN.

    `if_set` and `if_clear` name the tensors that are discarded where the mask is true and false.
    """

    def make(args: Args) -> dict[str, Tensor]:
        is_set = args[mask] != 0
        tensors = {}
        for name, places in ((if_set, is_set), (if_clear, ~is_set)):
            if name is None:
                continue
            value = args[name]
            is_float = isinstance(value, Tensor) and value.is_floating_point()
            if is_float and value.shape == torch.broadcast_shapes(value.shape, places.shape):
                tensors[name] = value.masked_fill(places, -math.inf)
        return tensors

    return {"discarded": CustomProbe(f"-inf wherever {mask} discards it", make, is_finite=False)}


def far_limit(operand: str, limit: str) -> dict[str, CustomProbe]:
    """Make a probe with values equal to a huge scalar `limit`, such as -inf, which no other probe reaches."""

    def make(args: Args) -> dict[str, Tensor]:
        value = args[limit]
        if (
            not isinstance(value, float)
            or not abs(value) >= UNBOUNDED
            or not args[operand].is_floating_point()
        ):
            return {}
        return {operand: _replace_every(3, args[operand], torch.tensor([value], dtype=torch.float64))}

    return {"limit": CustomProbe(f"values equal to {limit}", make)}


def members(elements: str, among: str) -> dict[str, CustomProbe]:
    """Make a probe in which half of `elements` occur in `among`. Random values almost never would."""

    def make(args: Args) -> dict[str, Tensor]:
        if not (isinstance(args.get(elements), Tensor) and isinstance(args.get(among), Tensor)):
            return {}
        if args["assume_unique"] or not args[among].numel():
            return {}
        return {elements: _replace_every(2, args[elements], args[among].flatten().roll(1))}

    return {"members": CustomProbe(f"values that are in {among}, the last of them first", make)}


def ignored_if_zero(coefficient: str, operand: str) -> dict[str, CustomProbe]:
    """Make a probe with NaN and inf in an operand that is documented to be ignored if its coefficient is 0."""
    poison = sprinkled("ignored", "", operand, [math.nan, math.inf])["ignored"].make
    purpose = f"NaN and inf in {operand}, which {coefficient}=0 must ignore"
    return {
        "ignored": CustomProbe(
            purpose, lambda args: poison(args) if args[coefficient] == 0 else {}, is_finite=False
        )
    }


def nearly_equal(first: str, second: str) -> dict[str, CustomProbe]:
    """Make probes in which two tensors are equal, and equal but for their last element."""

    def make(args: Args, *, differs: bool) -> dict[str, Tensor]:
        if args[first].shape != args[second].shape or not args[first].numel():
            return {}
        copy = args[first].flatten().clone()
        if differs:
            copy[-1] = copy[-1] == 0
        return {second: copy}

    return {
        "same": CustomProbe("equal tensors", partial(make, differs=False)),
        "last-differs": CustomProbe(
            "tensors that differ only in the last element", partial(make, differs=True)
        ),
    }


def common_offset(*operands: str) -> dict[str, CustomProbe]:
    """Make a probe for an op that subtracts its operands, which cancels if it expands (a - b)² first."""

    def make(args: Args) -> dict[str, Tensor]:
        if not all(args[name].is_floating_point() for name in operands):
            return {}
        return {
            name: args[name].round() + (1536 if args[name].dtype == torch.float32 else 96)
            for name in operands
        }

    return {"far-mean": CustomProbe(f"{' and '.join(operands)} close to one large value", make)}


def _replace_every(step: int, tensor: Tensor, values: Tensor) -> Tensor:
    """Return a flat copy with every `step`-th element replaced, cycling through `values`."""
    flat = tensor.flatten().clone()
    places = torch.arange(0, len(flat), step)
    flat[places] = values.to(flat.dtype)[torch.arange(len(places)) % len(values)]
    return flat
