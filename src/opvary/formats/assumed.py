"""Dtypes for files that give none: bfloat16, but for what the op requires otherwise."""

from dataclasses import replace
from typing import Any

from opvary.variation import TensorSpec, Variation

BFLOAT16_MAX = 3.3895313892515355e38

_BY_NAME = {
    **dict.fromkeys(("indices", "index", "offsets", "offset2bag", "bag_size", "repeats", "sorter"), "int64"),
    **dict.fromkeys(("maximum_indices", "lengths", "input_lengths", "target_lengths"), "int64"),
    **dict.fromkeys(("condition", "mask"), "bool"),
    "logsumexp": "float32",
}
# The start of an op's name, the arguments meant, and their dtype.
_BY_OP = (
    (("bitwise_left", "bitwise_right", "__lshift", "__rshift", "gcd", "lcm"), ("self", "other"), "int64"),
    (
        ("bitwise_", "logical_", "__and", "__or", "__xor", "__iand", "__ior", "__ixor"),
        ("self", "other"),
        "bool",
    ),
    (("all.", "any."), ("self",), "bool"),
    (("bincount.", "one_hot."), ("self",), "int64"),
    (("isin.",), ("elements", "test_elements"), "int64"),
    (("nll_loss", "cross_entropy_loss", "multi_margin_loss"), ("target",), "int64"),
    (("view_as_real.", "_fft_c2c.", "_fft_c2r."), ("self",), "complex64"),
    (
        ("view_as_complex.", "_fft_r2c.", "polar.", "complex."),
        ("self", "abs", "angle", "real", "imag"),
        "float32",
    ),
)


def assumed_tensor(op: str, name: str, shape: list[int]) -> TensorSpec:
    """Raises `Invalid` for an impossible shape."""
    stem = op.partition(".")[2]
    by_op = (dtype for starts, names, dtype in _BY_OP if name in names and stem.startswith(starts))
    dtype = next(by_op, _BY_NAME.get(name, "bfloat16"))
    return TensorSpec.from_json({"shape": shape, "dtype": dtype, "assumed": True})


def within_bfloat16(row: Variation) -> Variation:
    """The row with float32's extremes, which are common as mask values, clamped and noted."""
    if row.args.get("dtype") in ("float32", "float64"):
        return row
    args: dict[str, Any] = dict(row.args)
    notes = list(row.notes)
    for name, value in row.args.items():
        if isinstance(value, float) and abs(value) > BFLOAT16_MAX:
            args[name] = max(-BFLOAT16_MAX, min(BFLOAT16_MAX, value))
            notes.append(f"{name} was {value!r}, and is clamped to the range of bfloat16")
    return replace(row, args=args, notes=tuple(notes))
