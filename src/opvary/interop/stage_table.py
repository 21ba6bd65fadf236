"""Reading stage tables: numbered rows of operands, ttnn op, Torch name and the stage reached."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from opvary.data.tensor import InvalidVariation
from opvary.data.variation import Variation
from opvary.interop import stablehlo
from opvary.interop.page import ValueReader
from opvary.interop.rows import ParsedRows, assumed_tensor, resolve, unreadable_row
from opvary.interop.tables import sections, split_at_matches, table_rows, without_markup
from opvary.ops import find_op, schema_of

_HEADING = re.compile(
    r"^(?:#+ ?)?((?:stablehlo|chlo|arith|tensor)\.[\w.]{1,99}?)(?:\.md|::\S+)?$"
    r"|^### ([\w.]{1,300})(?:::\S+)?$"
    r"|(?<!\S)(\w{1,99}\.[\w.]{1,300})(?:::\S{1,99})?\s+(?=(?:STABLE HLO|ATen) Input Variations)",
    re.MULTILINE,
)
_OPENING = re.compile(r"\bTensor ?<|\bScalar ?,")
_ROW = re.compile(r"(?<![^\n])\d{1,9}\s+(?=[A-Za-z_])|(?<= )\d{1,9} (?=Tensor ?<|Scalar)")
_END = re.compile(r"(?:^| )(?:(ttnn\.\S+) )?(?:(\w+::\S+) (\d{1,2})(?= |$)|(?<![:,] )(\d)$)")
_OPERAND = re.compile(r" ?(?:Tensor ?< ?\[([^][]*)\] ?>|Scalar) ?,?")
_ATTRIBUTE = re.compile(r"(?:^| )([A-Za-z_]\w{0,99}) ?:(?!:) ?")
_CASTS = ("prims::convert_element_type", "aten::_to_copy")


@dataclass(frozen=True)
class _Line:
    """One parsed line of the table. `row` holds the error if the line could not be read."""

    op: str | None
    text: str
    row: stablehlo.StableHloRow | InvalidVariation
    baseline: dict[str, Any]


def read_stage_table(text: str, file_stem: str, bindings: Mapping[str, int]) -> ParsedRows:
    """Read a stage table. For rows without a heading, the op is inferred from them or from `file_stem`."""
    text = re.sub(r"\n+", "\n", without_markup(text))
    lines = [
        _parse_line(op, row, end, bindings)
        for op, section in sections(text, _HEADING)
        for row, end in table_rows(section, _ROW, _OPENING, _END)
        if op or _OPENING.search(row) or (end and end[2])
    ]
    table = ParsedRows()
    named = re.search(r"(stablehlo|arith|tensor)[-_.]([a-z_.]+)", file_stem)
    fallback = f"{named[1]}.{named[2]}" if named else None
    if fallback not in stablehlo.RULES and not str(fallback).endswith(".constant"):
        fallback = None
        if _are_casts([line.row for line in lines if line.op is None]):
            fallback = "stablehlo.convert"
            table.warnings.append("the table has no heading; its rows are read as stablehlo.convert")
    table.rows = [replace(_to_variation(line, fallback, bindings), baseline=line.baseline) for line in lines]
    return table


def _are_casts(rows: list[stablehlo.StableHloRow | InvalidVariation]) -> bool:
    """Return whether these are rows of `stablehlo.convert`: single operands, at least one from a cast."""
    readable = [row for row in rows if isinstance(row, stablehlo.StableHloRow)]
    plain = all(len(row.shapes) == 1 and not row.attributes and not row.ttnn_op for row in readable)
    return plain and any(row.torch_name in _CASTS for row in readable)


def _parse_line(op: str | None, text: str, end: re.Match[str] | None, bindings: Mapping[str, int]) -> _Line:
    if end is None:
        return _Line(op, text, InvalidVariation("it has no stage; is it cut short?"), {})
    baseline = {"stage": int(end[3] or end[4]), "torch_name": end[2], "ttnn_op": end[1]}
    shapes, place = [], 0
    while operand := _OPERAND.match(text, place):
        written = (operand[1] or "").strip()
        sizes = [resolve(size.strip(), bindings) for size in written.split(",")] if written else []
        if None in sizes:
            return _Line(op, text, InvalidVariation("it has a size that is not known"), baseline)
        shapes.append([size for size in sizes if size is not None])
        place = operand.end()
    rest = text[place:].strip()
    if rest and not _ATTRIBUTE.match(rest):
        return _Line(
            op, text, InvalidVariation(f"expected a tensor or 'NAME: VALUE', not {rest!r:.60}"), baseline
        )
    attributes = {name[1]: value.strip() for name, value in split_at_matches(rest, _ATTRIBUTE)}
    return _Line(op, text, stablehlo.StableHloRow(shapes, attributes, end[1] or "", end[2] or ""), baseline)


def _to_variation(line: _Line, fallback: str | None, bindings: Mapping[str, int]) -> Variation:
    inferred = stablehlo.infer_op(line.row) if isinstance(line.row, stablehlo.StableHloRow) else None
    op = line.op or inferred or fallback
    try:
        if isinstance(line.row, InvalidVariation):
            raise line.row
        if op is None:
            raise InvalidVariation("no heading such as '### stablehlo.add' names its op")
        return _aten_row(op, line.row, bindings) if find_op(op) else stablehlo.as_aten(op, line.row)
    except InvalidVariation as error:
        # Without its spaces, the row has one id however it was laid out.
        return unreadable_row(op or "unknown", line.text.replace(" ", ""), f"the row is not enough: {error}")


def _aten_row(op: str, row: stablehlo.StableHloRow, bindings: Mapping[str, int]) -> Variation:
    """Read a row as opvary exports it: the leading tensors, then the other arguments by name."""
    names = list(schema_of(op).parameters)
    if len(row.shapes) > len(names):
        raise InvalidVariation(f"it lists more operands than {op} takes")
    args: dict[str, Any] = {
        name: assumed_tensor(op, name, shape) for name, shape in zip(names, row.shapes, strict=False)
    }
    for name, text in row.attributes.items():
        reader = ValueReader(op, name, bindings)
        args[name] = reader.value(text)
        if reader.unknown:
            raise InvalidVariation(f"it does not give {name}")
    return Variation(op, args)
