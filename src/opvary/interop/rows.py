"""Turning the rows of another tool's file into variations: assumed dtypes, symbolic sizes and counts.

Exported tables have no place for dtypes, strides, values or settings. Where a row would read back as a
different variation, a comment below the tables holds the true one. The comment names the row by the id that
the row reads as, so it no longer applies if the row is edited.
"""

import ast
import json
import math
import operator
import re
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from opvary.data.tensor import InvalidVariation, TensorSpec
from opvary.data.variation import Variation, merge
from opvary.inputs.variation_file import VariationFile
from opvary.ops import canonical, is_defined, record_of

# Why torch refuses a complete variation, or None if it accepts it.
Check = Callable[[Variation], str | None]

BFLOAT16_MAX = 3.3895313892515355e38

_DTYPE_BY_ARGUMENT = {
    **dict.fromkeys(("indices", "index", "offsets", "offset2bag", "bag_size", "repeats", "sorter"), "int64"),
    **dict.fromkeys(("maximum_indices", "lengths", "input_lengths", "target_lengths"), "int64"),
    **dict.fromkeys(("condition", "mask"), "bool"),
    "logsumexp": "float32",
}
# The start of an op's name, the arguments meant, and their dtype.
_DTYPE_BY_OP = (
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

SYMBOL = re.compile(r"\b[su]\d+\b")
_MAX_EXPRESSION_LENGTH = 200
_OPERATORS: dict[Any, Any] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Div: operator.truediv,
    ast.Mod: operator.mod,
    ast.Pow: math.pow,  # overflows at once, where integers would fill the memory
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
# As SymPy prints them.
_FUNCTIONS: dict[str, Any] = {"Max": max, "Min": min, "floor": math.floor, "ceiling": math.ceil}
_FUNCTIONS |= {"Mod": operator.mod, "Eq": operator.eq, "Ne": operator.ne}

# The comments that let an exported table read back exactly.
COMMENT = re.compile(r"^[ \t]*<!--[ \t]*opvary[ \t]+(\d{12})[ \t]+(.*)-->", re.MULTILINE)
_SYMBOLIC = r"(?:[su]?\d{1,18}(?: [-+*] [su]?\d{1,18}){0,9})"
_PLAIN = re.compile(
    rf"\?|-?[a-z_]\w{{0,99}}|Proxy\(\w+\)|<{_SYMBOLIC}>|<\[{_SYMBOLIC}(?:, {_SYMBOLIC}){{0,15}}\]>", re.ASCII
)


@dataclass
class ParsedRows:
    """What a reader found: one variation for each row, including duplicates."""

    rows: list[Variation] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Imported:
    """An imported file, with a count of its rows. `rows` is always `complete + incomplete + merged`."""

    kind: str
    file: VariationFile
    rows: int
    warnings: list[str]
    bound: frozenset[str] = frozenset()  # the symbols of `--bind` that the file has

    @property
    def incomplete(self) -> int:
        return sum(1 for variation in self.file.variations if variation.incomplete)

    @property
    def complete(self) -> int:
        return len(self.file.variations) - self.incomplete

    @property
    def merged(self) -> int:
        return self.rows - len(self.file.variations)


def unreadable_row(op: str, text: str, reason: object, **fields: Any) -> Variation:
    """Return an incomplete variation that keeps only the row's text."""
    return Variation(op, {"row": " ".join(text.split())}, incomplete=str(reason), **fields)


def _canonical_or_incomplete(row: Variation) -> Variation:
    """Return the row in canonical form, or else marked as incomplete with the reason."""
    if row.incomplete:
        return row
    if not is_defined(row.op):
        return replace(row, incomplete=f"this torch has no op {row.op}")
    try:
        return canonical(row)
    except InvalidVariation as error:
        return replace(row, incomplete=str(error))


def merge_rows(rows: Iterable[Variation], model: str, check: Check | None) -> list[Variation]:
    """Merge duplicate rows, credit them to `model`, and mark those that `check` refuses as incomplete."""
    variations = []
    for variation in merge(map(_canonical_or_incomplete, rows)):
        reason = variation.incomplete or None
        should_check = not reason and record_of(variation.op).torch_is_reference
        if check and should_check and (refusal := check(variation)):
            reason = f"torch refuses it: {refusal}"
        variations.append(replace(variation, incomplete=reason, models={model: variation.calls}))
    return variations


def assumed_tensor(op: str, name: str, shape: list[int]) -> TensorSpec:
    """Return a tensor whose dtype is guessed from the op and the argument's name.

    Raise `InvalidVariation` for an impossible shape.
    """
    stem = op.partition(".")[2]
    by_op = (dtype for starts, names, dtype in _DTYPE_BY_OP if name in names and stem.startswith(starts))
    dtype = next(by_op, _DTYPE_BY_ARGUMENT.get(name, "bfloat16"))
    return TensorSpec.from_json({"shape": shape, "dtype": dtype, "assumed": True})


def clamp_to_bfloat16(row: Variation) -> Variation:
    """Clamp float32's extremes, which are common as mask values, to bfloat16's range, with a note."""
    if row.args.get("dtype") in ("float32", "float64"):
        return row
    args: dict[str, Any] = dict(row.args)
    notes = list(row.notes)
    for name, value in row.args.items():
        if isinstance(value, float) and abs(value) > BFLOAT16_MAX:
            args[name] = max(-BFLOAT16_MAX, min(BFLOAT16_MAX, value))
            notes.append(f"{name} was {value!r}, and is clamped to the range of bfloat16")
    return replace(row, args=args, notes=tuple(notes))


def resolve(expression: str, bindings: Mapping[str, int]) -> int | None:
    """Evaluate a symbolic size. Return None if it has an unbound symbol or is not a whole number."""
    if re.fullmatch(r"-?[0-9]{1,19}", expression):
        return int(expression)
    if len(expression) > _MAX_EXPRESSION_LENGTH or not re.fullmatch(
        r"[\w ()+*/%<>=!,-]+", expression, re.ASCII
    ):
        return None
    if re.search(r"\b\d+[A-Za-z_]", expression):  # Python's parser would print a warning
        return None
    try:
        value = _evaluate(ast.parse(expression.strip(), mode="eval").body, bindings)
        if value != int(value):
            return None
    except (SyntaxError, KeyError, TypeError, ValueError, ArithmeticError, MemoryError, RecursionError):
        return None
    return value if isinstance(value, bool) else int(value)


def _evaluate(node: ast.expr, bindings: Mapping[str, int]) -> Any:
    match node:
        case ast.Constant(value=int(number)):
            return number
        case ast.Name(id=name):
            return bindings[name]
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            return -_evaluate(operand, bindings)
        case ast.BinOp(left=left, op=op, right=right) | ast.Compare(left=left, ops=[op], comparators=[right]):
            return _OPERATORS[type(op)](_evaluate(left, bindings), _evaluate(right, bindings))
        case ast.Call(func=ast.Name(id=name), args=args):
            return _FUNCTIONS[name](*(_evaluate(arg, bindings) for arg in args))
    raise ValueError


def is_plain(text: str) -> bool:
    """Return whether the text can be put in a table's cell without being taken for a part of the table."""
    return bool(_PLAIN.fullmatch(text))


def correction_comments(written: Sequence[Variation], read_back: Sequence[Variation]) -> str:
    """Return the comments for those variations that read back from a table as something else."""
    pairs = [
        (_canonical_or_incomplete(row), original) for row, original in zip(read_back, written, strict=True)
    ]
    changed = {
        row.id
        for row, original in pairs
        if (row.id, bool(row.incomplete)) != (original.id, bool(original.incomplete))
        or original.prelude  # one that a capture saw is not in the id
    }
    lines = []
    for row, original in pairs:
        if row.id in changed:  # rows with the same id are all listed, since their order tells them apart
            text = json.dumps(replace(original, modules={}, baseline={}, calls=1).to_json())
            for mark in "<>":
                text = text.replace(mark, f"\\u{ord(mark):04x}")
            lines.append(f"<!-- opvary {row.id[-12:]} {text} -->\n")
    return "\n" + "".join(lines) if lines else ""


def apply_corrections(table: ParsedRows, text: str) -> ParsedRows:
    """Replace each row that a comment in `text` names by the variation in that comment."""
    waiting: dict[str, deque[Variation]] = defaultdict(deque)
    for digits, entry in COMMENT.findall(text):
        try:
            variation = Variation.from_json(json.loads(entry))
        except (InvalidVariation, ValueError, RecursionError) as error:
            table.warnings.append(f"the comment on row {digits} is damaged, and is left out: {error}")
        else:
            waiting[digits].append(variation)
    if waiting:
        for place, row in enumerate(table.rows):
            if queue := waiting.get(_canonical_or_incomplete(row).id[-12:]):
                table.rows[place] = replace(queue.popleft(), baseline=row.baseline)
    return table
