"""Telling a file's format from its content, and reading it."""

import gzip
import re
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from opvary.data.variation import Variation
from opvary.errors import UserError
from opvary.files import read_text
from opvary.inputs.variation_file import VariationFile, parse_variation_file
from opvary.interop import op_list, rows
from opvary.interop.op_list import OpList
from opvary.interop.operator_log import read_operator_log
from opvary.interop.page import read_page
from opvary.interop.profile import read_profile
from opvary.interop.rows import Check, Imported, distinct
from opvary.interop.stage_table import read_stage_table
from opvary.interop.tables import MAX_NESTING, TooDeep
from opvary.interop.ttnn_trace import call_files, read_calls, read_master

MAX_BYTES = 64 * 2**20
_HEAD = 2**20  # a format shows within this many characters
_GAP = r"[^\S\n]{0,40}"
_SHAPE = r"< ?\[[^][]{0,300}\] ?>"
_KEY_END = r"[\"' ]{0,9}:"
# The first format with a sign that matches is the file's.
_SIGNS = {
    "variations": (r'"variations"\s*:', r'\A\s*\{\s*"format"'),
    "ttnn-master": (r'"configurations"\s*:', r'"unique_operations"\s*:'),
    "ttnn-calls": (r'"operation_name"\s*:\s*"ttnn\.',),
    "profile": (r'"traceEvents"\s*:',),
    "operator-log": (
        rf"\bOperator{_GAP}:{_GAP}[\w.]{{1,300}}\s+cnt{_GAP}:",
        rf"\bcnt{_GAP}:{_GAP}\d+{_GAP},{_GAP}\({_GAP}\(",
    ),
    "stage-table": (r"Input\s+Variations[\s|]+ttnn\s+op", rf"\d[\s|]{{1,99}}(?:Tensor ?{_SHAPE}|Scalar) ?,"),
    "input-variations": (
        r"High\s+Level\s+Operations\s+Status[\s|]*(?:Operations|\*\*\*|$)",
        r"ATen\s+Input\s+Variations[\s|]+Status",
        rf"Tensor(?:{_SHAPE})?\s+\w{{1,99}}{_GAP}={_GAP}\?",
    ),
    "coverage": (rf"\b(?:(?:un)?covered_ops|all_generated_ops){_KEY_END}",),
    "root-operators": (rf"\broot_operators{_KEY_END}",),
    "selected-operators": (
        rf"\b(?:et_kernel_metadata|include_all_operators){_KEY_END}",
        r"\boperators:\s+\w+::\S+:\s",
    ),
}
_LISTS: dict[str | None, Callable[[str], OpList | None]] = {
    "coverage": op_list.read_coverage_report,
    "root-operators": op_list.read_root_operators,
    "selected-operators": op_list.read_manifest,
    None: op_list.read_census_or_list,
}
_TABLES = (
    "a variation file, an input-variation page, an operator log, a stage table, or a trace of ttnn or torch"
)
# What `capture` takes for each kind of file that holds a program.
_PROGRAMS = {
    ".pt2": "an exported program; record its calls with `opvary capture {path} -o FILE`",
    ".py": (
        "a script; record its calls with `opvary capture {path}:FUNCTION -o FILE`, or its ttnn calls with "
        "`opvary exec --capture FILE -- python {path}`"
    ),
}
_TOO_DEEP = re.compile(
    rf"(?:[\[({{]\s{{0,9}}(?:[\w\"]{{1,20}}: ?)?){{{4 * MAX_NESTING}}}|(?:- ){{{4 * MAX_NESTING}}}"
)


def _unzipped(path: Path) -> str:
    """torch's profiler writes its trace so, when the name ends in `.gz`."""
    try:
        with gzip.open(path, "rt", encoding="utf-8", errors="replace") as file:
            text = file.read(MAX_BYTES + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"{path}: cannot be read: {error}") from None
    if len(text) > MAX_BYTES:
        raise UserError(f"{path}: too large: the limit is {MAX_BYTES // 2**20} MiB")
    return text


def _recognised(path: Path) -> tuple[str | None, str]:
    text = _unzipped(path) if path.suffix == ".gz" else read_text(path, MAX_BYTES)
    head = re.sub(r"(?<!`)`[^`\n]{1,300}`(?!`)", "", text[:_HEAD])  # prose may quote a format
    if not text.strip():
        raise UserError(f"{path}: the file is empty")
    if deep := _TOO_DEEP.search(head):
        line = head.count("\n", 0, deep.start()) + 1
        raise UserError(f"{path}: line {line}: nested too deeply")
    kinds = (kind for kind, signs in _SIGNS.items() if any(re.search(sign, head) for sign in signs))
    return next(kinds, None), text


def _list_in(kind: str | None, text: str) -> OpList | None:
    is_prose = kind is None and op_list.read_census_or_list(text[:_HEAD]) is None
    return None if is_prose else _LISTS[kind](text)


def import_file(
    path: Path, bindings: Mapping[str, int] | None = None, check: Check | None = None
) -> Imported:
    """Any file that has calls with shapes. `check` says why torch refuses a call, if it does."""
    if path.suffix in _PROGRAMS:
        raise UserError(f"{path}: this is {_PROGRAMS[path.suffix].format(path=path)}")
    if path.is_dir() and call_files(path):
        return _imported(path, "ttnn-calls", "", {}, None)
    kind, text = _recognised(path)
    if kind is None or kind in _LISTS:
        found = _list_in(kind, text)
        if found is None:
            raise UserError(f"{path}: not recognised as {_TABLES}")
        raise UserError(
            f"{path}: this {found.kind} names ops but no shapes, so it has no variations; "
            f"give it to `opvary coverage --needs`"
        )
    return _imported(path, kind, text, bindings or {}, check)


def _imported(path: Path, kind: str, text: str, bindings: Mapping[str, int], check: Check | None) -> Imported:
    if kind == "variations":
        own = parse_variation_file(text, path)
        variations = distinct(own.variations, own.model, check)
        return Imported(kind, VariationFile(own.model, variations, own.about), len(own.variations), [])
    shown = rows.COMMENT.sub("", text)
    try:
        if kind == "operator-log":
            table = read_operator_log(text)
        elif kind == "ttnn-master":
            table = read_master(text, path)
        elif kind == "ttnn-calls":
            table = read_calls(call_files(path) if path.is_dir() else [path])
        elif kind == "profile":
            table = read_profile(text, path)
        elif kind == "input-variations":
            table = rows.restore(read_page(shown, bindings), text)
        else:
            table = rows.restore(read_stage_table(shown, path.stem, bindings), text)
    except TooDeep as error:
        raise UserError(f"{path}: {error}") from None
    if not table.rows and not table.warnings:
        table.warnings.append("it has no rows")
    model = _model_name(path)
    file = VariationFile(model, distinct(table.rows, model, check), {"source": kind})
    takes_symbols = kind in ("input-variations", "stage-table")
    bound = frozenset(name for name in bindings if takes_symbols and re.search(rf"\b{name}\b", shown))
    return Imported(kind, file, len(table.rows), table.warnings, bound)


def _model_name(path: Path) -> str:
    """pytorch2.0_ttnn keeps each page as `MODEL/input_variations.md`."""
    name = path.resolve().parent.name if path.stem == "input_variations" else path.stem
    return (name or path.stem).encode(errors="replace").decode()


def read_ops(path: Path) -> OpList | list[Variation]:
    """What a file of any supported format needs: a list of ops, or variations."""
    kind, text = _recognised(path)
    if kind is not None and kind not in _LISTS:
        return _imported(path, kind, text, {}, None).file.variations
    if kind == "selected-operators" and re.search(rf"\binclude_all_operators{_KEY_END}\s*true\b", text, re.I):
        raise UserError(f"{path}: include_all_operators is true, so its list of ops is not complete")
    found = _list_in(kind, text)
    if found is None:
        raise UserError(
            f"{path}: not recognised as a census, a coverage report, a root_operators list, "
            f"an ExecuTorch manifest or a list of ops, nor as {_TABLES}"
        )
    return found


def calls_by_op(variations: Iterable[Variation]) -> dict[str, int]:
    calls: Counter[str] = Counter()
    for variation in variations:
        calls[variation.op] += variation.calls
    return dict(calls)
