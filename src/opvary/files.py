"""Reading files as people save them, and writing them without losing the old contents."""

import codecs
import json
import os
import re
from pathlib import Path
from typing import Any

from opvary.errors import UserError

MAX_FILE_BYTES = 256 * 2**20

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)


def bundled(name: str) -> Path:
    """The `kernels`, `variations` or `optests` folder of this installation or checkout."""
    package = Path(__file__).resolve().parent
    installed = package / "_bundled" / name
    return installed if installed.is_dir() else package.parents[1] / name


def read_text(path: Path, max_bytes: int = MAX_FILE_BYTES) -> str:
    """The file's text with `\\n` line ends, whatever its encoding."""
    try:
        with open(path, "rb") as file:
            too_large = os.fstat(file.fileno()).st_size > max_bytes
            raw = b"" if too_large else file.read(max_bytes + 1)
    except OSError as error:
        raise UserError(f"{path}: cannot be read: {error.strerror}") from None
    if too_large or len(raw) > max_bytes:
        raise UserError(f"{path}: too large: the limit is {max_bytes // 2**20} MiB")
    encoding = _encoding_of(raw)
    try:
        text = raw.decode(encoding)
    except UnicodeDecodeError as error:
        if encoding != "utf-8":
            raise UserError(f"{path}: byte {error.start}: not valid {encoding} text") from None
        text = raw.decode("cp1252", errors="replace")
    if "\0" in text:
        raise UserError(f"{path}: a binary file, not text")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _encoding_of(raw: bytes) -> str:
    for mark, encoding in _MARKS:
        if raw.startswith(mark):
            return encoding
    head = raw[:200]
    for encoding, high, low in (("utf-16-le", head[1::2], head[::2]), ("utf-16-be", head[::2], head[1::2])):
        if high.count(0) > 0.8 * len(high) and 0 not in low:
            return encoding
    return "utf-8"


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
