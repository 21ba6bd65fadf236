"""Values for a tensor whose variation names none."""

from typing import Any

from opvary.ops import record_of
from opvary.ops.record import POSITIVE
from opvary.variation import FLOAT_DTYPES, TensorSpec, Values
from opvary.variation.tensor import BLOCK_FLOATS

_INTEGERS = {"bool": (0, 1), "uint8": (0, 100), "uint16": (0, 100), "uint32": (0, 100)}
# A block rounds its small values to zero, and cannot hold the infinity that a quotient or a logarithm then is.
_FAR_FROM_ZERO = Values("choice", tuple(sign * step / 32 for sign in (-1, 1) for step in range(16, 128)))
_POSITIVE_IN_FOUR_BITS = Values("uniform", (0.5, 3.5))


def suitable_values(op: str, name: str, place: int, tensor: TensorSpec, args: dict[str, Any]) -> Values:
    """Those of the op's record, else its dtype's. An op with no namespace is ATen's."""
    record = record_of(op if "." in op else f"aten.{op}")
    values = record.suitable_values(name, place, tensor, args)
    if tensor.dtype in BLOCK_FLOATS:
        if values is None and name == record.divisor:
            return _FAR_FROM_ZERO
        if tensor.dtype == "bfloat4_b" and values == POSITIVE:
            return _POSITIVE_IN_FOUR_BITS
    if values:
        return values
    if tensor.dtype in FLOAT_DTYPES or tensor.dtype.startswith("complex"):
        return Values("normal", (0, 1))
    if record.may_hold_indices(name):
        return Values("fill", (0,))  # it may be an index into anything
    return Values("uniform", _INTEGERS.get(tensor.dtype, (-100, 100)))
