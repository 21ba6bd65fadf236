"""Detecting a file's format from its content, and reading it."""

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
from opvary.interop.rows import Check, Imported, merge_rows
from opvary.interop.stage_table import read_stage_table
from opvary.interop.tables import MAX_NESTING, NestingTooDeep
from opvary.interop.ttnn_graph import graph_beside, read_graph
from opvary.interop.ttnn_trace import call_files, read_calls, read_master

MAX_BYTES = 64 * 2**20
_HEAD_LENGTH = 2**20  # a format shows within this many characters
_GAP = r"[^\S\n]{0,40}"
_SHAPE = r"< ?\[[^][]{0,300}\] ?>"
_KEY_END = r"[\"' ]{0,9}:"
# A file has the first of these formats for which a pattern matches.
_FORMAT_PATTERNS = {
    "variations": (r'"variations"\s*:', r'\A\s*\{\s*"format"'),
    "ttnn-master": (r'"configurations"\s*:', r'"unique_operations"\s*:'),
    "ttnn-calls": (r'"operation_name"\s*:\s*"ttnn\.',),
    "ttnn-graph": (r'"node_type"\s*:\s*"(?:capture|function)_start"', r'"input_tensor_ids"\s*:'),
    "tracy-csv": (r'\bOP CODE"?[,;\t]"?OP TYPE\b',),
    "ttnn-mlir": (r"#ttnn\.(?:ttnn_layout|buffer_type)<", r'"ttnn\.\w+"\(%'),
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
_OP_LIST_READERS: dict[str | None, Callable[[str], OpList | None]] = {
    "coverage": op_list.read_coverage_report,
    "root-operators": op_list.read_root_operators,
    "selected-operators": op_list.read_manifest,
    None: op_list.read_census_or_list,
}
_FORMATS_WITH_SHAPES = (
    "a variation file, an input-variation page, an operator log, a stage table, or a trace of ttnn or torch"
)
# A program is captured, not imported. These say how, by the file's suffix.
_PROGRAM_HINTS = {
    ".pt2": "an exported program; record its calls with `opvary capture {path} -o FILE`",
    ".sqlite": (
        "a database, such as the visualizer's; import the graph capture that it was made from, or record the "
        "program's calls with `opvary exec --capture FILE -- COMMAND`"
    ),
    ".py": (
        "a script; record its calls with `opvary capture {path}:FUNCTION -o FILE`, or its ttnn calls with "
        "`opvary exec --capture FILE -- python {path}`"
    ),
}
_CAPTURE_HINT = "record the program's calls with `opvary exec --capture FILE -- COMMAND` instead"
# These formats are recognised, but do not hold the calls.
_REFUSED_FORMATS = {
    "tracy-csv": f"a tracy ops CSV, which lists device ops and not the ttnn calls that made them; {_CAPTURE_HINT}",
    "ttnn-mlir": (
        "TTNN-dialect MLIR, whose ops are the compiler's and not Python calls; "
        f"emit the model as Python with tt-mlir's EmitPy, and {_CAPTURE_HINT}"
    ),
}
_TOO_DEEP = re.compile(
    rf"(?:[\[({{]\s{{0,9}}(?:[\w\"]{{1,20}}: ?)?){{{4 * MAX_NESTING}}}|(?:- ){{{4 * MAX_NESTING}}}"
)


def _read_gzip(path: Path) -> str:
    """Return the text of a gzip file, which torch's profiler writes if the name ends in `.gz`."""
    try:
        with gzip.open(path, "rt", encoding="utf-8", errors="replace") as file:
            text = file.read(MAX_BYTES + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"{path}: cannot be read: {error}") from None
    if len(text) > MAX_BYTES:
        raise UserError(f"{path}: too large: the limit is {MAX_BYTES // 2**20} MiB")
    return text


def _detect_format(path: Path) -> tuple[str | None, str]:
    """Return the file's format, or None if no pattern matches, and its text."""
    text = _read_gzip(path) if path.suffix == ".gz" else read_text(path, MAX_BYTES)
    head = re.sub(r"(?<!`)`[^`\n]{1,300}`(?!`)", "", text[:_HEAD_LENGTH])  # prose may quote a format
    if not text.strip():
        raise UserError(f"{path}: the file is empty")
    if deep := _TOO_DEEP.search(head):
        line = head.count("\n", 0, deep.start()) + 1
        raise UserError(f"{path}: line {line}: nested too deeply")
    kinds = (
        kind
        for kind, patterns in _FORMAT_PATTERNS.items()
        if any(re.search(pattern, head) for pattern in patterns)
    )
    kind = next(kinds, None)
    if kind in _REFUSED_FORMATS:
        raise UserError(f"{path}: this is {_REFUSED_FORMATS[kind]}")
    return kind, text


def _read_op_list(kind: str | None, text: str) -> OpList | None:
    """Read a list of ops in the format `kind`. Return None if the text is not such a list."""
    is_prose = kind is None and op_list.read_census_or_list(text[:_HEAD_LENGTH]) is None
    return None if is_prose else _OP_LIST_READERS[kind](text)


def import_file(
    path: Path, bindings: Mapping[str, int] | None = None, check: Check | None = None
) -> Imported:
    """Import a file that has calls with shapes, or raise `UserError`.

    `bindings` gives the values of symbolic sizes. `check` returns why torch refuses a call, if it does.
    """
    if path.suffix in _PROGRAM_HINTS:
        raise UserError(f"{path}: this is {_PROGRAM_HINTS[path.suffix].format(path=path)}")
    if path.is_dir() and call_files(path):
        return _import_as(path, "ttnn-calls", "", {}, None)
    kind, text = _detect_format(path)
    if kind is None or kind in _OP_LIST_READERS:
        listed = _read_op_list(kind, text)
        if listed is None:
            raise UserError(f"{path}: not recognised as {_FORMATS_WITH_SHAPES}")
        raise UserError(
            f"{path}: this {listed.kind} names ops but no shapes, so it has no variations; "
            f"give it to `opvary coverage --needs`"
        )
    return _import_as(path, kind, text, bindings or {}, check)


def _import_as(
    path: Path, kind: str, text: str, bindings: Mapping[str, int], check: Check | None
) -> Imported:
    if kind == "variations":
        own = parse_variation_file(text, path)
        variations = merge_rows(own.variations, own.model, check)
        return Imported(kind, VariationFile(own.model, variations, own.about), len(own.variations), [])
    visible = rows.COMMENT.sub("", text)
    try:
        if kind == "operator-log":
            table = read_operator_log(text)
        elif kind == "ttnn-master":
            table = read_master(text, path)
        elif kind == "ttnn-calls":
            table = read_calls(call_files(path) if path.is_dir() else [path])
        elif kind == "ttnn-graph":
            table = read_graph(text, path, MAX_BYTES)
        elif kind == "profile":
            table = read_profile(text, path)
        elif kind == "input-variations":
            table = rows.apply_corrections(read_page(visible, bindings), text)
        else:
            table = rows.apply_corrections(read_stage_table(visible, path.stem, bindings), text)
    except NestingTooDeep as error:
        raise UserError(f"{path}: {error}") from None
    if not table.rows and not table.warnings:
        table.warnings.append("it has no rows")
    model = _model_name(path)
    file = VariationFile(model, merge_rows(table.rows, model, check), {"source": kind})
    takes_symbols = kind in ("input-variations", "stage-table")
    bound = frozenset(name for name in bindings if takes_symbols and re.search(rf"\b{name}\b", visible))
    return Imported(kind, file, len(table.rows), table.warnings, bound)


def _model_name(path: Path) -> str:
    """Return the model's name from the path. pytorch2.0_ttnn keeps pages as `MODEL/input_variations.md`."""
    path = graph_beside(path) or path
    name = path.resolve().parent.name if path.stem == "input_variations" else path.stem
    return (name or path.stem).encode(errors="replace").decode()


def read_ops(path: Path) -> OpList | list[Variation]:
    """Read a file of any supported format as a list of ops or, if it has shapes, as variations."""
    kind, text = _detect_format(path)
    if kind is not None and kind not in _OP_LIST_READERS:
        return _import_as(path, kind, text, {}, None).file.variations
    if kind == "selected-operators" and re.search(rf"\binclude_all_operators{_KEY_END}\s*true\b", text, re.I):
        raise UserError(f"{path}: include_all_operators is true, so its list of ops is not complete")
    listed = _read_op_list(kind, text)
    if listed is None:
        raise UserError(
            f"{path}: not recognised as a census, a coverage report, a root_operators list, "
            f"an ExecuTorch manifest or a list of ops, nor as {_FORMATS_WITH_SHAPES}"
        )
    return listed


def calls_by_op(variations: Iterable[Variation]) -> dict[str, int]:
    calls: Counter[str] = Counter()
    for variation in variations:
        calls[variation.op] += variation.calls
    return dict(calls)
