"""Reading input-variation pages: a summary, then one table of calls for each op."""

import math
import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

from opvary.data.tensor import InvalidVariation, from_number
from opvary.data.variation import Variation
from opvary.interop.op_names import upgrade_op
from opvary.interop.rows import SYMBOL, ParsedRows, assumed_tensor, clamp_to_bfloat16, resolve, unreadable_row
from opvary.interop.tables import sections, split_commas, table_rows, without_markup

_OP = r"[A-Za-z_]\w{0,99}\.\w{1,200}\.\w{1,99}"
_HEADING = re.compile(
    rf"^(?:#+ ?)?({_OP})$|(?<!\S)({_OP})\s+(?=ATen Input Variations)|^### (\S+)$", re.MULTILINE
)
_SUMMARY_ROW = re.compile(rf"(?<!\S)\d+\s+({_OP})\s+(\d{{1,9}})\s+\d+\s+\d+\s+\d+\s")
_ROW = re.compile(
    r"^\d{1,9}\s+(?!N/A)(?=[^\s\d-])|(?<= )\d{1,9} (?=(?:Tensor|List|Optional|number|int|float|bool)[ <\[])",
    re.MULTILINE,
)
_OPENING = re.compile(r"\b(?:Tensor ?<|(?:List|Optional)\[|(?:Tensor|number|int|float|bool|str) \w{1,99} ?=)")
_STATE = r"(Done|Removed|Fallback|None|Unknown|Failed|N/A)"
_PCC = r"(N/A|None|nan|-?\d[\d.]{0,30}(?:e[-+]?\d{1,3})?)"
_RESULT_CELLS = re.compile(
    rf"(?:^|(?<![=,]) ){_STATE}(?: {_STATE}(?: {_PCC}(?: (N/A|-?\d{{1,9}})(?:\.0)?)?)?)?(?= (?!=)|$)"
)
_ARGUMENT = re.compile(r"(?P<type>[A-Za-z][\w\[\].]*)(?: ?(?P<known><.*>))? (?P<name>\w+) ?= ?(?P<value>.+)")
_NUMBER = re.compile(r"[-+]?(?:(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?|inf|nan)", re.ASCII)
_KEYWORDS = {"True": True, "False": False, "None": None}
_MAX_ARGUMENT = 20_000


def read_page(text: str, bindings: Mapping[str, int]) -> ParsedRows:
    """Read a page's rows, and warn if its summary lists more. `bindings` gives the symbolic sizes."""
    text = re.sub(r"\n+", "\n", without_markup(text))
    table = ParsedRows()
    rows_read: Counter[str | None] = Counter()
    for op, section in sections(text, _HEADING):
        for call, results in table_rows(_SUMMARY_ROW.sub("", section), _ROW, _OPENING, _RESULT_CELLS):
            rows_read[op] += 1
            if op is not None:
                table.rows.append(_parse_row(op, call, results, bindings))
            elif "=" in call:
                table.rows.append(unreadable_row("unknown", call, "no heading above the row names its op"))
    listed: Counter[str] = Counter()
    for op, count in _SUMMARY_ROW.findall(text):
        listed[op] += int(count)
    short = [op for op in listed if rows_read[op] < listed[op]]
    if short:
        table.warnings.append(
            f"the summary lists {sum(listed[op] - rows_read[op] for op in short)} rows that the tables lack, "
            f"the first for {short[0]}; is the page cut short?"
        )
    return table


def _parse_row(op: str, call: str, results: re.Match[str] | None, bindings: Mapping[str, int]) -> Variation:
    baseline = _parse_baseline(*results.groups()) if results else {}
    args: dict[str, Any] = {}
    unknown: dict[str, str] = {}
    try:
        parts = split_commas(call.removeprefix("()"))
        if results is None:
            raise InvalidVariation("it has no status; is it cut short?")
        for part in parts:
            argument = _ARGUMENT.fullmatch(part) if len(part) < _MAX_ARGUMENT else None
            if argument is None or argument["name"] in args:
                raise InvalidVariation(
                    f"expected 'TYPE NAME = VALUE' once for each argument, not {part!r:.60}"
                )
            reader = ValueReader(op, argument["name"], bindings)
            args[reader.name] = reader.argument(argument["type"], argument["known"], argument["value"])
            if reader.unknown:
                unknown[reader.name] = " ".join(reader.unknown)
    except InvalidVariation as error:
        return unreadable_row(op, call, f"the row cannot be read: {error}", baseline=baseline)
    if unknown:
        return Variation(op, args, baseline=baseline, incomplete=_incomplete_reason(unknown, bindings))
    return clamp_to_bfloat16(upgrade_op(Variation(op, args, baseline=baseline)))


def _parse_baseline(status: str, isolated: str | None, pcc: str | None, host: str | None) -> dict[str, Any]:
    measured = float(pcc) if pcc and _NUMBER.fullmatch(pcc) else math.nan
    return {
        "status": status,
        "isolated": isolated,
        "pcc": measured if math.isfinite(measured) else None,
        "host": int(host) if host and host.isdecimal() else None,
    }


def _incomplete_reason(unknown: dict[str, str], bindings: Mapping[str, int]) -> str:
    symbols = sorted({name for text in unknown.values() for name in SYMBOL.findall(text)} - set(bindings))
    hint = f"; import it with {' '.join(f'--bind {name}=N' for name in symbols)}" if symbols else ""
    return f"the page does not give {', '.join(unknown)}{hint}"


class ValueReader:
    """Reads one argument. Whatever the page leaves open stays as text, and is listed in `unknown`."""

    def __init__(self, op: str, name: str, bindings: Mapping[str, int]) -> None:
        self.op, self.name, self.bindings = op, name, bindings
        self.unknown: list[str] = []

    def argument(self, kind: str, known: str | None, text: str) -> Any:
        """Parse an argument of the type `kind`. `known` is the `<...>` after the type, if there is one."""
        if known:
            return self.value(known)
        if kind == "Optional[Tensor]" and text == "?":
            return None
        if kind in ("str", "Optional[str]", "Device", "Optional[Device]") and text not in ("?", "None"):
            return text.strip("'\"")
        return self.value(text)

    def value(self, text: str) -> Any:
        if text[:1] + text[-1:] == "<>":
            return self._shape_or_symbol(text[1:-1].strip())
        if text[:1] + text[-1:] in ("[]", "()"):
            return [self.value(item) for item in split_commas(text[1:-1])]
        if text in _KEYWORDS:
            return _KEYWORDS[text]
        if len(text) < 40 and _NUMBER.fullmatch(text):
            return int(text) if text.lstrip("+-").isdigit() else from_number(float(text))
        if len(text) > 1 and text[0] == text[-1] == "'":
            return text[1:-1]
        if re.fullmatch(r"torch\.\w+", text):
            return text.removeprefix("torch.")
        number = resolve(text, self.bindings)
        return self._left_open(text) if number is None else number

    def _shape_or_symbol(self, text: str) -> Any:
        """Parse what is between angle brackets: a tensor's shape, or a symbolic number."""
        if text[:1] + text[-1:] != "[]":
            number = resolve(text, self.bindings)
            return self._left_open(f"<{_normalize_spacing(text)}>") if number is None else number
        written = split_commas(text[1:-1])
        sizes = [size for part in written if (size := resolve(part, self.bindings)) is not None]
        if len(sizes) < len(written):
            return self._left_open(f"<[{', '.join(map(_normalize_spacing, written))}]>")
        return assumed_tensor(self.op, self.name, sizes)

    def _left_open(self, text: str) -> str:
        """Record that the page does not give this value, and return its text."""
        self.unknown.append(text)
        return text


def _normalize_spacing(expression: str) -> str:
    """Space an expression in one standard way, so that a row's id does not depend on its spacing."""
    return re.sub(r"(?<=[\w)])([-+]|[<>=!]=|[<>])", r" \1 ", expression.replace(" ", ""))
