"""Translating a row of a StableHLO table to the ATen call that computes the same."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from opvary.data.tensor import InvalidVariation
from opvary.data.variation import Variation
from opvary.interop.rows import assumed_tensor

Shape = list[int]
_PRODUCTS = {(1, 1): "dot", (2, 1): "mv", (2, 2): "mm", (3, 3): "bmm"}  # by the operands' ranks
_SECOND_OPERAND = {"dot": "tensor", "mv": "vec", "mm": "mat2", "bmm": "mat2", "matmul": "other"}


@dataclass(frozen=True)
class StableHloRow:
    """One row of a stage table: its operands' shapes, its attributes and its op names."""

    shapes: list[Shape]
    attributes: dict[str, str]
    ttnn_op: str
    torch_name: str  # the op that the row was lowered from

    def operands(self, *counts: int) -> list[Shape]:
        """Return the operands' shapes. Raise `InvalidVariation` unless their number is one of `counts`."""
        if len(self.shapes) not in counts:
            raise InvalidVariation(
                f"it lists {len(self.shapes)} operands, not {' or '.join(map(str, counts))}"
            )
        return self.shapes

    def groups(self, *names: str) -> list[list[int]]:
        """Return the lists in the first of these attributes, such as `[2] x [1]` or `[[0, 0], [1, 1]]`."""
        text = next((self.attributes[name] for name in names if name in self.attributes), None)
        if text is None:
            raise InvalidVariation(f"it does not give {names[0]}")
        if text.count("[") != text.count("]") or not re.fullmatch(r"(?:-?\d{1,18}\b|[][x, ])+", text):
            raise InvalidVariation(f"its {names[0]} is cut short or unreadable")
        lists = re.findall(r"\[([^][]*)\]", text) or [text]
        return [[int(number) for number in re.findall(r"-?\d+", inner)] for inner in lists]

    def numbers(self, *names: str) -> list[int]:
        return [number for group in self.groups(*names) for number in group]

    def number(self, *names: str) -> int:
        numbers = self.numbers(*names)
        if len(numbers) != 1:
            raise InvalidVariation(f"its {names[0]} is not one number")
        return numbers[0]


def _aten_call(op: str, shapes: dict[str, Shape], **rest: Any) -> Variation:
    op = f"aten.{op}" if "." in op else f"aten.{op}.default"
    return Variation(op, {name: assumed_tensor(op, name, shape) for name, shape in shapes.items()} | rest)


def _unary(op: str, row: StableHloRow) -> Variation:
    return _aten_call(op, {"self": row.operands(1)[0]})


def _binary(op: str, row: StableHloRow) -> Variation:
    first, second = row.operands(2)
    return _aten_call(op, {"self": first, "exponent" if op.startswith("pow") else "other": second})


def _compare(row: StableHloRow) -> Variation:
    direction = row.ttnn_op.removeprefix("ttnn.")
    if direction not in ("eq", "ne", "lt", "le", "gt", "ge"):
        raise InvalidVariation("it does not say which comparison")
    return _binary(f"{direction}.Tensor", row)


def _convert(row: StableHloRow) -> Variation:
    cast = _aten_call("_to_copy", {"self": row.operands(1)[0]}, dtype="float32")
    return replace(cast, notes=("the table gives no dtypes; a cast from bfloat16 to float32 is assumed",))


def _clamp(row: StableHloRow) -> Variation:
    shapes = row.operands(1, 2, 3)
    if len(shapes) < 3:  # StableHLO prints operands of one type only once
        if shapes[0] != shapes[-1]:
            raise InvalidVariation("it does not say which shape is which operand's")
        shapes = shapes[:1] * 3
    return _aten_call("clamp.Tensor", {"self": shapes[1], "min": shapes[0], "max": shapes[2]})


def _select(row: StableHloRow) -> Variation:
    shapes = row.operands(2, 3)
    return _aten_call("where.self", {"condition": shapes[0], "self": shapes[1], "other": shapes[-1]})


def _reshape(row: StableHloRow) -> Variation:
    source, result = row.operands(2)
    return _aten_call("view", {"self": source}, size=result)


def _with_dims(op: str, row: StableHloRow) -> Variation:
    return _aten_call(
        op, {"self": row.operands(1, 2)[0]}, dims=row.numbers("dims", "permutation", "dimensions")
    )


def _broadcast(row: StableHloRow) -> Variation:
    if len(row.shapes) != 2:
        raise InvalidVariation("it does not give the shape to broadcast to")
    source, result = row.shapes
    if row.numbers("dims") != list(range(len(result) - len(source), len(result))):
        raise InvalidVariation("it broadcasts along dims that no single ATen call does")
    return _aten_call("expand", {"self": source}, size=result)


def _concatenate(row: StableHloRow) -> Variation:
    tensors = [assumed_tensor("aten.cat.default", "tensors", shape) for shape in row.shapes]
    return _aten_call("cat", {}, tensors=tensors, dim=row.number("dim", "dimension"))


def _slice(row: StableHloRow) -> Variation:
    (shape,) = row.operands(1)
    parts = row.attributes.get("indices", "").replace(" ", "").strip("[]").split(",")
    ranges = [re.fullmatch(r"(\d{1,18}):(\d{1,18})(?::(\d{1,18}))?", part) for part in parts]
    bounds = [(int(match[1]), int(match[2]), int(match[3] or 1)) for match in ranges if match]
    if not len(bounds) == len(parts) == len(shape):
        raise InvalidVariation("it does not give a range for each dim")
    cut = [dim for dim, size in enumerate(shape) if bounds[dim] != (0, size, 1)] or [0]
    if len(cut) > 1:
        raise InvalidVariation("it cuts several dims, and aten.slice cuts one")
    start, end, step = bounds[cut[0]]
    return _aten_call("slice.Tensor", {"self": shape}, dim=cut[0], start=start, end=end, step=step)


def _product(row: StableHloRow) -> Variation:
    left, right = row.operands(2)
    batch = row.groups("batching_dims") if "batching_dims" in row.attributes else [[], []]
    leading = list(range(len(left) - 2))
    inner = [[len(left) - 1], [max(len(right) - 2, 0)]]
    if (
        batch != [leading, leading]
        or row.groups("contracting_dims") != inner
        or len(right) > max(len(left), 2)
    ):
        raise InvalidVariation("it contracts dims that no single ATen product does")
    if len(left) > 2 and len(right) != len(left):
        raise InvalidVariation("its operands differ in rank")
    op = _PRODUCTS.get((len(left), len(right)), "matmul")
    return _aten_call(op, {"self": left, _SECOND_OPERAND[op]: right})


def _convolution(row: StableHloRow) -> Variation:
    image, weight = row.operands(2)
    if "lhs_dilate" in row.attributes:
        raise InvalidVariation(
            "it is a transposed convolution, and the row does not give the weight's layout"
        )
    if row.number("batch_group_count") != 1:
        raise InvalidVariation("it groups the batch, which aten.convolution does not")
    pads = row.groups("pad")
    if any(len(pad) != 2 or pad[0] != pad[1] for pad in pads):
        raise InvalidVariation("its padding is uneven, which aten.convolution's is not")
    return _aten_call(
        "convolution",
        {"input": image, "weight": weight},
        stride=row.numbers("stride"),
        padding=[pad[0] for pad in pads],
        dilation=row.numbers("rhs_dilate"),
        transposed=False,
        output_padding=[0] * len(pads),
        groups=row.number("feature_group_count"),
    )


def _reduce(op: str, row: StableHloRow) -> Variation:
    dims = row.numbers("dim", "dims", "dimensions")
    if not dims:  # ATen reads an empty list as every dim
        raise InvalidVariation("it reduces no dim")
    tensors = {"self": row.operands(1, 2)[0]}
    if op in ("all", "any") and len(dims) == 1:
        return _aten_call(f"{op}.dim", tensors, dim=dims[0])
    if op in ("all", "any"):
        return _aten_call(f"{op}.dims", tensors, dim=dims)
    return _aten_call(op, tensors, dim=row.number("dim") if op == "prod.dim_int" else dims)


def _gather(row: StableHloRow) -> Variation:
    table, indices = row.operands(2)
    if row.torch_name != "aten::embedding" or row.number("index_vector_dim") != len(indices):
        raise InvalidVariation("it does not give the slice sizes")
    return _aten_call("embedding", {"weight": table, "indices": indices})


def _empty(row: StableHloRow) -> Variation:
    return _aten_call("empty.memory_format", {}, size=row.operands(1)[0], dtype="bfloat16")


_UNARY = {
    **{name: name for name in ("abs", "ceil", "floor", "log", "rsqrt", "sign", "sqrt", "tan", "tanh")},
    **{"cosine": "cos", "sine": "sin", "negate": "neg", "logistic": "sigmoid", "not": "bitwise_not"},
    **{"exponential": "exp", "exponential_minus_one": "expm1", "log_plus_one": "log1p"},
    **{"round_nearest_even": "round", "is_finite": "isfinite"},
}
_BINARY = {
    **{"add": "add.Tensor", "subtract": "sub.Tensor", "multiply": "mul.Tensor", "divide": "div.Tensor"},
    **{name: name for name in ("maximum", "minimum", "atan2")},
    **{name: f"bitwise_{name}.Tensor" for name in ("and", "or", "xor")},
    "power": "pow.Tensor_Tensor",
    "remainder": "fmod.Tensor",  # StableHLO's remainder has the dividend's sign
    "shift_left": "bitwise_left_shift.Tensor",
    "shift_right_arithmetic": "bitwise_right_shift.Tensor",
}
_REDUCTIONS = {
    **{"add": "sum.dim_IntList", "multiply": "prod.dim_int", "maximum": "amax", "minimum": "amin"},
    **{"and": "all", "or": "any"},
}
RULES: dict[str, Callable[[StableHloRow], Variation]] = {
    **{f"stablehlo.{name}": partial(_unary, op) for name, op in _UNARY.items()},
    **{f"stablehlo.{name}": partial(_binary, op) for name, op in _BINARY.items()},
    **{f"stablehlo.reduce_stablehlo.{name}": partial(_reduce, op) for name, op in _REDUCTIONS.items()},
    "stablehlo.broadcast_in_dim": _broadcast,
    "stablehlo.clamp": _clamp,
    "stablehlo.compare": _compare,
    "stablehlo.concatenate": _concatenate,
    "stablehlo.convert": _convert,
    "stablehlo.convolution": _convolution,
    "stablehlo.dot_general": _product,
    "stablehlo.gather": _gather,
    "stablehlo.reshape": _reshape,
    "stablehlo.reverse": partial(_with_dims, "flip"),
    "stablehlo.select": _select,
    "stablehlo.slice": _slice,
    "stablehlo.transpose": partial(_with_dims, "permute"),
    "tensor.empty": _empty,
}

# What identifies the op of a table that was pasted without its heading, the most reliable first.
_BY_ATTRIBUTE = {"indices": "slice", "contracting_dims": "dot_general", "feature_group_count": "convolution"}
_BY_TTNN_OP = {
    **{name: name for name in (*_UNARY, *_BINARY, "clamp", "reshape", "transpose")},
    **{aten.partition(".")[0]: name for name, aten in (_UNARY | _BINARY).items()},
    **dict.fromkeys(("eq", "ne", "lt", "le", "gt", "ge"), "compare"),
    **{"where": "select", "permute": "transpose", "concat": "concatenate", "embedding": "gather"},
    **{"sum": "reduce_stablehlo.add", "max": "reduce_stablehlo.maximum", "min": "reduce_stablehlo.minimum"},
    "sigmoig": "logistic",  # as tt-torch spells it
}


def infer_op(row: StableHloRow) -> str | None:
    """Return the StableHLO op that the row's attributes or ttnn op imply, or None."""
    by_attribute = (op for name, op in _BY_ATTRIBUTE.items() if name in row.attributes)
    name = next(by_attribute, _BY_TTNN_OP.get(row.ttnn_op.removeprefix("ttnn.")))
    return f"stablehlo.{name}" if name else None


def as_aten(op: str, row: StableHloRow) -> Variation:
    """Return the ATen call for a row of `op`. Raise `InvalidVariation` if the row does not say enough."""
    if op.endswith(".constant"):
        raise InvalidVariation("it does not give the constant's values")
    if op not in RULES:
        raise InvalidVariation(f"no single ATen call follows from what a row of {op} gives")
    return RULES[op](row)
