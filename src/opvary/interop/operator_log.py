"""Reading operator logs: `Operator: aten.relu.default`, then a `cnt: N, (args, kwargs)` line per call."""

import ast
import re
import warnings
from dataclasses import replace
from typing import Any

from opvary.data.tensor import InvalidVariation, TensorSpec, from_number
from opvary.data.variation import Variation
from opvary.interop.op_names import (
    accepts_arguments,
    old_parameters,
    sibling_overloads,
    upgrade_op,
    with_new_op,
)
from opvary.interop.rows import ParsedRows, unreadable_row
from opvary.interop.tables import normalize_spaces, sections, split_at_matches, split_commas
from opvary.ops import find_op, schema_of

_HEADING = re.compile(r"\bOperator ?: ?(\S+)")
_ROW = re.compile(r"\bcnt ?: ?(?:(\d{1,18}) ?,)?")
_DTYPES = {
    "b8": "bool",
    "u8": "uint8",
    "bf16": "bfloat16",
    **{f"i{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"f{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"c{bits}": f"complex{bits}" for bits in (32, 64, 128)},
}
_DTYPE_ALIASES = {"half": "float16", "float": "float32", "double": "float64", "int": "int32", "long": "int64"}
# CUDA saves a norm's statistics in float32. The CPU wants them in the dtype of the norm's parameters.
_STATISTICS = {
    "native_batch_norm_backward": ("save_mean", "save_invstd"),
    "native_layer_norm_backward": ("mean", "rstd"),
    "native_group_norm_backward": ("mean", "rstd"),
}


def read_operator_log(text: str) -> ParsedRows:
    text = normalize_spaces(text)
    table = ParsedRows()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Python's parser comments on odd literals
        for heading, section in sections(text, _HEADING):
            op = (heading or "unknown").removeprefix("torch.ops.")
            table.rows += _rows_without_count(op, _ROW.split(section, maxsplit=1)[0])
            for start, row in split_at_matches(section, _ROW):
                call, rest = _cut_after_call(row)
                table.rows.append(_parse_row(op, call, int(start[1] or 1)))
                table.rows += _rows_without_count(op, rest)
    return table


def _rows_without_count(op: str, text: str) -> list[Variation]:
    """Return an unreadable row for each line that looks like a call but has no `cnt:`."""
    lines = (line for line in text.split("\n") if "T([" in line)
    return [unreadable_row(op, line, "the row does not start with 'cnt: N,'") for line in lines]


def _cut_after_call(row: str) -> tuple[str, str]:
    """Split a row into its call, which may be wrapped over lines, and whatever follows it."""
    end = re.search(r"\}\s*\)", row)
    if end is None:
        return " ".join(row.split()), ""
    return " ".join(row[: end.end()].split()), row[end.end() :]


def _parse_row(op: str, text: str, calls: int) -> Variation:
    try:
        positional, keywords = _parse_call(text)
    except InvalidVariation as error:
        return unreadable_row(op, text, f"the row cannot be read: {error}", calls=calls)
    row = Variation(op, _name_arguments(op, positional) | keywords, calls)
    if find_op(op) is None and old_parameters(op) is None:
        for other in sibling_overloads(op):
            if accepts_arguments(other, args := _name_arguments(other, positional) | keywords):
                return with_new_op(row, other, args)
    return _with_cpu_statistics(upgrade_op(row))


def _name_arguments(op: str, positional: list[Any]) -> dict[str, Any]:
    names = list(schema_of(op).parameters if find_op(op) else old_parameters(op) or ())
    names += [f"argument_{place + 1}" for place in range(len(names), len(positional))]
    return dict(zip(names, positional, strict=False))


def _parse_call(text: str) -> tuple[list[Any], dict[str, Any]]:
    """Parse `((arguments), {keywords})` without evaluating it."""
    split_commas(text)  # bounds the length and the nesting before Python's parser sees it
    try:
        match ast.parse(text, mode="eval").body:
            case ast.Tuple(elts=[ast.Tuple(elts=items) | ast.List(elts=items), ast.Dict() as named]):
                keywords = {
                    str(_parse_value(key)): _parse_value(value)
                    for key, value in zip(named.keys, named.values, strict=True)
                }
                return [_parse_value(item) for item in items], keywords
    except InvalidVariation:
        raise
    except (SyntaxError, ValueError, OverflowError, MemoryError, RecursionError):
        pass
    raise InvalidVariation("expected ((arguments), {keywords})")


def _parse_value(node: ast.expr | None, depth: int = 0) -> Any:
    match node:
        case ast.Constant(value=bool() | str() | None as value):
            return value
        case ast.List(elts=items) | ast.Tuple(elts=items) if depth < 2:
            return [_parse_value(item, depth + 1) for item in items]
        case ast.Name(id=name) if name in _DTYPES:
            return _DTYPES[name]
        case ast.Attribute(value=ast.Name(id="torch"), attr=name):
            return _DTYPE_ALIASES.get(name, name)
        case ast.Call(func=ast.Name(id="T"), args=args, keywords=keywords):
            fields = dict(zip(("shape", "dtype", "stride"), map(_parse_value, args), strict=False))
            return TensorSpec.from_json(
                fields | {str(word.arg): _parse_value(word.value) for word in keywords}
            )
        case ast.Call(func=ast.Name(id="device") | ast.Attribute(attr="device")):
            return "cpu"
        case ast.Call(func=ast.Name(id="ST")):
            raise InvalidVariation("a sparse tensor cannot be described")
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            return from_number(-_parse_number(operand))
    return from_number(_parse_number(node))


def _parse_number(node: ast.expr | None) -> int | float:
    match node:
        case ast.Constant(value=float() as number):
            return number
        case ast.Constant(value=int() as whole) if whole.bit_length() <= 64:
            return whole
        case ast.Name(id="inf" | "nan" as name):
            return float(name)
    raise InvalidVariation(
        f"column {getattr(node, 'col_offset', 0) + 1} of the call is not a tensor, number or list"
    )


def _with_cpu_statistics(row: Variation) -> Variation:
    """Give a norm's saved statistics the dtype that torch requires on the CPU, with a note."""
    sources = (row.args.get(name) for name in ("weight", "running_mean", "input"))
    source = next((tensor for tensor in sources if isinstance(tensor, TensorSpec)), None)
    for name in _STATISTICS.get(row.name, ()):
        saved = row.args.get(name)
        if source and isinstance(saved, TensorSpec) and saved.dtype != source.dtype:
            note = f"{name} was {saved.dtype}, which torch takes only on CUDA"
            args = row.args | {name: replace(saved, dtype=source.dtype, assumed=True)}
            row = replace(row, args=args, notes=(*row.notes, note))
    return row
