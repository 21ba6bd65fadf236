"""Reading files as people save them, and writing them without losing the old contents."""

import codecs
import io
import json
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from opvary.errors import UserError

MAX_FILE_BYTES = 256 * 2**20

_PIECE = 2**16


def _windows_letter(error: Any) -> tuple[str, int]:
    """A byte that is not UTF-8 is read as Windows reads it, and changes no letter around it."""
    return error.object[error.start : error.end].decode("cp1252", errors="replace"), error.end


codecs.register_error("opvary.windows", _windows_letter)


def bundled(name: str) -> Path:
    """The `kernels`, `faulty-kernels`, `variations` or `optests` folder of this installation or checkout."""
    package = Path(__file__).resolve().parent
    installed = package / "_bundled" / name
    return installed if installed.is_dir() else package.parents[1] / name


def read_text(path: Path, max_bytes: int = MAX_FILE_BYTES, *, holes: bool = False) -> str:
    """The file's text with `\\n` line ends, whatever its encoding. With `holes`, NULs may stand in it."""
    pieces: list[str] = []
    length = 0
    try:
        with open(path, "rb") as file:
            size = os.fstat(file.fileno()).st_size  # a pipe has none, so its length is counted too
            head = file.peek(4).replace(b"\0", b" ") if holes else file.peek(4)
            text = io.TextIOWrapper(file, json.detect_encoding(head), errors="opvary.windows")
            while max(size, length) <= max_bytes:
                if not (piece := text.read(_PIECE)):
                    return "".join(pieces)
                if "\0" in piece and not holes:
                    raise UserError(f"{path}: a binary file, not text")
                pieces.append(piece)
                length += len(piece)
    except OSError as error:
        raise UserError(f"{path}: cannot be read: {error.strerror}") from None
    raise UserError(f"{path}: too large: the limit is {max_bytes // 2**20} MiB")


def parse_json(text: str, source: object) -> Any:
    """The JSON value in `text`, which may stand under a title or inside a Markdown fence."""
    opening = re.search(r"^[^\S\n]*[{\[]", text, re.MULTILINE)
    if opening is None:
        raise UserError(f"{source}: {'not JSON' if text.strip() else 'the file is empty'}")
    try:
        value, end = json.JSONDecoder(object_pairs_hook=_without_repeats).raw_decode(text, opening.end() - 1)
        if text[end:].strip().strip("`\x1a"):
            raise json.JSONDecodeError("more text follows the JSON", text, end)
    except json.JSONDecodeError as error:
        cut = error.pos >= len(text.rstrip()) or "\n" not in text[error.pos :].rstrip()
        hint = "; is the file truncated?" if cut else ""
        raise UserError(f"{source}: line {error.lineno}, column {error.colno}: {error.msg}{hint}") from None
    except RecursionError:
        raise UserError(f"{source}: nested too deeply") from None
    except ValueError as error:
        raise UserError(f"{source}: {error}") from None
    return value


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping = dict(pairs)
    if len(mapping) < len(pairs):
        keys = [key for key, _ in pairs]
        raise ValueError(f"the key {next(k for k in keys if keys.count(k) > 1)!r} stands twice in one object")
    return mapping


def check_writable(path: Path) -> None:
    if path.is_dir() or any(folder.exists() and not folder.is_dir() for folder in path.parents):
        raise UserError(f"{path}: cannot be written: name a file in a folder")


def write_text(path: Path, text: str) -> None:
    """Replace the file in one step: a crash or a full disk leaves the old one whole."""
    draft = path.parent / f".{path.name}.{os.getpid()}.part"
    try:
        if path.exists() and not path.is_file():  # /dev/stdout and pipes must not be replaced
            path.write_text(text, encoding="utf-8", errors="replace")
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            draft.write_text(text, encoding="utf-8", errors="replace", newline="\n")
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise UserError(f"{path}: cannot be written: {error.strerror}") from None


def files_in(paths: Iterable[Path], pattern: str, kind: str) -> list[Path]:
    """Each file once. A folder stands for its files that match, but for the hidden ones."""
    files = []
    for path in paths:
        found = sorted(filter(Path.is_file, path.glob(f"[!.]{pattern}"))) if path.is_dir() else [path]
        if not found:
            raise UserError(f"{path}: there are no {kind} in this folder")
        files += found
    return list({file.resolve(): file for file in files}.values())
