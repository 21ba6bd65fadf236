"""Writing input-variation pages and stage tables, as their own tools lay them out."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from opvary.data.tensor import InvalidVariation, TensorSpec
from opvary.data.variation import Variation
from opvary.groups import group_by
from opvary.interop.op_list import OP, qualified
from opvary.interop.page import read_page
from opvary.interop.rows import correction_comments, is_plain
from opvary.interop.stage_table import read_stage_table
from opvary.interop.tables import markdown_cell, markdown_table
from opvary.ops import Parameter, find_op, schema_of

_SCORE_COLUMNS = ("Input Variations", "Converted", "Removed", "Fallback", "Completed", "Score")
_PAGE_COLUMNS = ("ATen Input Variations", "Status", "Isolated", "PCC", "Host")
_STAGE_HEADER = "||ATen Input Variations|ttnn op|Torch Name|Status|\n| :--- | :--- | :--- | :--- | :--- |\n"
_ENUMS = ("ScalarType", "MemoryFormat", "Layout")
_PAGE_TYPES = {"Scalar": "number", **dict.fromkeys(_ENUMS, "int")}


@dataclass(frozen=True)
class PageRow:
    variation: Variation
    status: str
    isolated: str
    pcc: float | None
    host: int | None


@dataclass(frozen=True)
class StageRow:
    variation: Variation
    stage: int
    ttnn_op: str = ""


def page_text(summary: Sequence[Sequence[object]], rows: Iterable[PageRow], remarks: Sequence[str]) -> str:
    """Return an input-variation page: the remarks, the summary, then a table for each op."""
    text = "# High Level Operations Status\n"
    text += (
        markdown_table(("Operations", *_SCORE_COLUMNS), [list(map(markdown_cell, row)) for row in summary])
        + "***\n"
    )
    written = []
    for op, group in _group_by_op(rows).items():
        lines = [
            (
                _page_call(row.variation),
                row.status,
                row.isolated,
                _format_metric(row.pcc),
                _format_metric(row.host),
            )
            for row in group
        ]
        text += f"### {_safe_op_name(op)}\n{markdown_table(_PAGE_COLUMNS, lines)}"
        written += [row.variation for row in group]
    return _paragraphs(remarks) + text + correction_comments(written, read_page(text, {}).rows)


def stage_table_text(rows: Iterable[StageRow], remarks: Sequence[str]) -> str:
    text = ""
    written = []
    for op, group in _group_by_op(rows).items():
        text += f"\n### {_safe_op_name(op)}\n\n\n{_STAGE_HEADER}"
        for index, row in enumerate(group):
            name = qualified(op) if OP.fullmatch(op) else "unknown::op"
            ttnn_op = row.ttnn_op and _safe_op_name(row.ttnn_op)
            text += f"|{index}|{_stage_call(row.variation)}|{ttnn_op}|{name}|{row.stage}|\n"
        written += [row.variation for row in group]
    return _paragraphs(remarks) + text[1:] + correction_comments(written, read_stage_table(text, "", {}).rows)


def _group_by_op(rows: Iterable[Any]) -> dict[str, list[Any]]:
    return dict(sorted(group_by(rows, lambda row: row.variation.op).items()))


def _paragraphs(remarks: Sequence[str]) -> str:
    return "".join(f"{markdown_cell(remark)}\n\n" for remark in remarks)


def _safe_op_name(name: str) -> str:
    return re.sub(r"[^\w.]", "_", name[:300], flags=re.ASCII) or "_"


def _safe_argument_name(argument: str) -> str:
    return argument if re.fullmatch(r"[A-Za-z_]\w{0,99}", argument, re.ASCII) else "argument"


def _format_metric(value: float | None) -> str:
    """Format a number to six digits, as pytorch2.0_ttnn does, but show 1 only for a perfect correlation."""
    if value is None:
        return "N/A"
    return f"{min(value, 0.999999) if value < 1 - 1e-12 else value:g}"


def _parameters(variation: Variation) -> dict[str, Parameter]:
    try:
        known = variation.schema or find_op(variation.op)
        return schema_of(variation.op, variation.schema).parameters if known else {}
    except InvalidVariation:
        return {}


def _page_call(variation: Variation) -> str:
    """Return the cell of a page that lists a call's arguments."""
    parameters = _parameters(variation)
    parts = []
    for name, value in variation.args.items():
        parameter = parameters.get(name)
        kind, text = _page_type(parameter, value), _format_value(parameter, value, ", ")
        described = text.startswith("<")
        parts.append(
            f"{kind}{text if described else ''} {_safe_argument_name(name)} = {'?' if described else text}"
        )
    return ",<br>".join(map(markdown_cell, parts)) or "()"


def _page_type(parameter: Parameter | None, value: Any) -> str:
    if parameter is None:
        return "Tensor" if isinstance(value, TensorSpec) else "Any"
    kind = _PAGE_TYPES.get(parameter.kind, parameter.kind)
    kind = f"Optional[{kind}]" if parameter.optional_items else kind
    kind = f"List[{kind}]" if parameter.is_list else kind
    return f"Optional[{kind}]" if parameter.optional else kind


def _stage_call(variation: Variation) -> str:
    """Return the cell of a stage table that lists a call's leading tensors, then its other arguments."""
    parameters = _parameters(variation)
    names = list(parameters)
    parts: list[str] = []
    leading = True
    for place, (name, value) in enumerate(variation.args.items()):
        leading = leading and isinstance(value, TensorSpec) and names[place : place + 1] == [name]
        text = _format_value(parameters.get(name), value, "," if leading else ", ")
        parts.append(f"Tensor{text}," if leading else f"{_safe_argument_name(name)}: {text}")
    return "".join(f"{markdown_cell(part)}<br>" for part in parts)


def _format_value(parameter: Parameter | None, value: Any, comma: str) -> str:
    if isinstance(value, TensorSpec):
        return f"<[{comma.join(map(str, value.shape))}]>"
    if isinstance(value, list):
        return f"[{', '.join(_format_value(parameter, item, comma) for item in value)}]"
    if not isinstance(value, str):
        return repr(value)
    if not is_plain(value):  # the comment below the tables has it in full
        return "?"
    kind = parameter.kind if parameter else None
    if kind in _ENUMS and value != "?":
        return f"torch.{value}"
    return f"'{value}'" if kind == "str" else value
