"""Values for a tensor whose variation names none."""

from typing import Any

from opvary.native.signatures import is_operand
from opvary.ops import record_of
from opvary.variation import FLOAT_DTYPES, TensorSpec, Values, is_native

_INTEGERS = {"bool": (0, 1), "uint8": (0, 100), "uint16": (0, 100), "uint32": (0, 100)}


def suitable_values(op: str, name: str, place: int, tensor: TensorSpec, args: dict[str, Any]) -> Values:
    """Those of the op's record, else its dtype's. An op with no namespace is ATen's."""
    if values := record_of(op if "." in op else f"aten.{op}").suitable_values(name, place, tensor, args):
        return values
    if tensor.dtype in FLOAT_DTYPES or tensor.dtype.startswith("complex"):
        return Values("normal", (0, 1))
    if is_native(op) and not is_operand(op, name):
        return Values("fill", (0,))  # it may be an index into anything
    return Values("uniform", _INTEGERS.get(tensor.dtype, (-100, 100)))
