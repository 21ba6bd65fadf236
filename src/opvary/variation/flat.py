"""A variation as one flat row, for a data frame or a spreadsheet."""

from collections.abc import Mapping, Sequence
from typing import Any

from opvary.variation.call import Variation, tensors_in
from opvary.variation.tensor import FLOAT_DTYPES

# An axis of one of these names means what the column does.
_SHARED_COLUMNS = ("dtype", "fidelity", "fp32_accumulate")


def flat(variation: Variation, options: Mapping[str, Any]) -> dict[str, Any]:
    """The shape and dtype are the first tensor's. The dtype and settings are those that ran under `options`."""
    first, own = next(tensors_in(variation.args), None), variation.settings
    accumulates = options.get("fp32_accumulate") or None
    return {
        "id": variation.id,
        "op": variation.op,
        "args": variation.describe_args(),
        "shape": first and "x".join(map(str, first.shape)),
        "dtype": first and ((first.dtype in FLOAT_DTYPES and options.get("dtype")) or first.dtype),
        "fidelity": own.fidelity or options.get("fidelity"),
        "fp32_accumulate": accumulates if own.fp32_accumulate is None else own.fp32_accumulate,
        "models": ", ".join(variation.models),
        "calls": variation.calls,
    }


def with_axes(rows: Sequence[dict[str, Any]], variations: Sequence[Variation]) -> list[dict[str, Any]]:
    """With a column for each axis of a grid. One whose name is taken is called `axis_NAME`."""
    points = [it.point.at if it.point else {} for it in variations]
    axes = dict.fromkeys(axis for at in points for axis in at)
    for axis in _SHARED_COLUMNS:
        if all(
            at[axis] in (row[axis], "default", "none")
            for row, at in zip(rows, points, strict=True)
            if axis in at
        ):
            axes.pop(axis, None)
    return [
        row | {f"axis_{axis}" if axis in row else axis: at.get(axis) for axis in axes}
        for row, at in zip(rows, points, strict=True)
    ]
