"""Turn other tools' files into variation files.

Reads input-variation pages, operator logs and stage tables, clean or pasted; tt-metal's master files and
--trace-params folders; ttnn's graph captures; and torch.profiler's traces. The format is detected from the content.
Every row becomes a variation, is merged with a duplicate, or is kept as incomplete with the reason.
"""

from __future__ import annotations

import argparse
import re
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING

from opvary.data.variation import TTNN, merge, namespace_of
from opvary.errors import UserError
from opvary.files import FileKind, Output, files_in
from opvary.reports.layout import print_to_stderr, printable

if TYPE_CHECKING:
    from opvary.interop.rows import Imported

_REASONS_SHOWN = 3


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("files", nargs="+", type=Path, metavar="FILE", help="a file, or a folder of them")
    add(
        "-o",
        "--output",
        type=Path,
        required=True,
        metavar="DIR",
        help="the folder for the variation files, one per input",
    )
    add(
        "--bind",
        action="append",
        default=[],
        metavar="SYMBOL=N",
        help="a symbolic size, as in s0=32; repeatable",
    )
    parser.add_argument(
        "--one-chip", action="store_true", help="reduce each ttnn call traced on a mesh to one chip's share"
    )


def run(args: argparse.Namespace) -> int:
    bindings = _parse_bindings(args.bind)

    from opvary.inputs.validation import TorchValidator
    from opvary.interop.importing import import_file
    from opvary.interop.ttnn_graph import graph_beside
    from opvary.interop.ttnn_meshes import on_one_chip
    from opvary.interop.ttnn_trace import call_files

    traces = [path for path in args.files if path.is_dir() and call_files(path)]  # each is one input
    files = traces + files_in([path for path in args.files if path not in traces], "*", "files")
    files = [file for file in files if graph_beside(file) not in files]  # it is read with its graph
    if args.output.exists() and not args.output.is_dir():
        raise UserError(f"{args.output}: this is a file; -o takes a folder")
    imports: dict[Path, Imported] = {}
    for file in files:
        try:
            imports[file] = import_file(file, bindings, TorchValidator())
        except UserError as error:  # one bad file must not stop the others
            print_to_stderr(f"opvary: error: {error}")
    if len(imports) == len(files):
        _refuse_unused(bindings, args.one_chip, list(imports.values()))
    taken = {file.resolve() for file in files}
    done: list[Imported] = []
    for file, imported in imports.items():
        if args.one_chip:
            imported.file.variations[:] = merge(map(on_one_chip, imported.file.variations))
        target = _unused_path(args.output, imported.file.model, taken)
        try:
            imported.file.save(Output(target, _earlier_import(imported, target), inputs=files))
        except UserError as error:
            print_to_stderr(f"opvary: error: {error}")
            continue
        done.append(imported)
        _print_import(file, imported, target)
    if len(files) > 1:
        print(f"{len(done)} of {len(files)} files, {_counts_text(done)}")
    return 0 if len(done) == len(files) else 2


def _refuse_unused(bindings: dict[str, int], one_chip: bool, imports: list[Imported]) -> None:
    """Raise `UserError` if `--bind` or `--one-chip` had no effect on any file."""
    if unused := sorted(bindings.keys() - {symbol for imported in imports for symbol in imported.bound}):
        raise UserError(f"--bind {unused[0]}: no page or stage table among these files has that symbol")
    ops = (variation.op for imported in imports for variation in imported.file.variations)
    if one_chip and TTNN not in map(namespace_of, ops):
        raise UserError("--one-chip is for ttnn calls, and these files have none")


def _earlier_import(imported: Imported, target: Path) -> FileKind:
    """Return the kind of file that this import may replace, which excludes captures and hand-written files."""
    name = "an earlier import of this file"
    if imported.kind == "variations":  # its copy has no mark of an import
        return FileKind(name, lambda text: text == imported.file.text(target.resolve().parent))
    return FileKind.json_object(name, "variations", source=imported.kind, model=imported.file.model)


def _print_import(file: Path, imported: Imported, target: Path) -> None:
    print(printable(f"{file} ({imported.kind}) -> {target}"))
    print(f"  {_counts_text([imported])}")
    reasons = Counter(variation.incomplete for variation in imported.file.variations if variation.incomplete)
    for reason, count in reasons.most_common(_REASONS_SHOWN):
        print(printable(f"  {count:6,} {reason}"))
    if len(reasons) > _REASONS_SHOWN:
        print("         and others; each is in the file, under `incomplete`")
    for warning in imported.warnings:
        print_to_stderr(f"opvary: warning: {file}: {warning}")


def _parse_bindings(words: list[str]) -> dict[str, int]:
    bindings = {}
    for word in ",".join(words).split(",") if words else []:
        match = re.fullmatch(r"\s*([A-Za-z_]\w*)\s*=\s*([0-9]{1,18})\s*", word)
        if match is None:
            raise UserError(f"--bind {word!r}: expected a symbol and a whole number, as in s0=32")
        bindings[match[1]] = int(match[2])
    return bindings


def _unused_path(folder: Path, model: str, taken: set[Path]) -> Path:
    """Return an output path that is not in `taken`, and add it, so that no output replaces an input or another."""
    stem = re.sub(r"[/\\\0]", "_", model).lstrip(".")[:200] or "model"
    target, number = folder / f"{stem}.json", 1
    while target.resolve() in taken:
        number += 1
        target = folder / f"{stem}-{number}.json"
    taken.add(target.resolve())
    return target


def _counts_text(files: list[Imported]) -> str:
    rows, complete, merged, incomplete = (
        sum(getattr(file, name) for file in files) for name in ("rows", "complete", "merged", "incomplete")
    )
    return f"{rows} rows: {complete} complete variations, {merged} merged with a duplicate, {incomplete} incomplete"
