"""Reading files as people save them, and writing them without losing anything.

A command writes each of its files through `Output`, which it creates before the work starts.
"""

import hashlib
import io
import json
import os
import re
import shutil
import sys
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import platformdirs

from opvary.errors import UserError

MAX_FILE_BYTES = 256 * 2**20

_RUN_FILES = ("run.json", "results.jsonl")
_STREAMS = ("/dev/stdout", "/dev/stderr", "/dev/fd/")
BLANK_CHECKSUM = "opvary-sum:0000000000000000"
_CHECKSUM = re.compile(r"opvary-sum:[0-9a-f]{16}")


@cache
def bundled_folder(name: str) -> Path:
    """Return the `kernels`, `variations` or `optests` folder of this installation or checkout."""
    package = Path(__file__).resolve().parent
    installed = package / "_bundled" / name
    return installed if installed.is_dir() else package.parents[1] / name


def home() -> Path:
    """Return the folder for opvary's installs and caches: `OPVARY_HOME`, or the user's cache folder."""
    return Path(os.environ.get("OPVARY_HOME") or platformdirs.user_cache_dir("opvary")).expanduser().resolve()


def read_text(path: Path, max_bytes: int = MAX_FILE_BYTES, *, holes: bool = False) -> str:
    """Return the file's text with `\\n` line ends. With `holes`, it may hold NULs, as after a power cut."""
    too_large = UserError(f"{path}: too large: the limit is {max_bytes // 2**20} MiB")
    try:
        with open(path, "rb") as file:
            size = os.fstat(file.fileno()).st_size
            if size > max_bytes:
                raise too_large
            encoding = json.detect_encoding(file.peek(4).replace(b"\0", b" ") if holes else file.peek(4))
            text = io.TextIOWrapper(file, encoding, errors="replace").read(
                -1 if os.path.isfile(path) else max_bytes + 1
            )
    except OSError as error:
        raise UserError(f"{path}: cannot be read: {error.strerror}") from None
    if "\0" in text and not holes:
        raise UserError(f"{path}: a binary file, not text")
    if len(text) > max_bytes:
        raise too_large
    return text


def parse_json(text: str, source: object) -> Any:
    """Parse the JSON value in `text`, which may follow a title or be inside a Markdown fence."""
    opening = re.search(r"^[^\S\n]*[{\[]", text, re.MULTILINE)
    if opening is None:
        raise UserError(f"{source}: {'not JSON' if text.strip() else 'the file is empty'}")
    try:
        value, end = json.JSONDecoder(object_pairs_hook=_dict_of_unique_keys).raw_decode(
            text, opening.end() - 1
        )
        if text[end:].strip().strip("`\x1a"):
            raise json.JSONDecodeError("more text follows the JSON", text, end)
    except json.JSONDecodeError as error:
        looks_truncated = error.pos >= len(text.rstrip()) or not text.rstrip().endswith(("}", "]", "`"))
        hint = "; is the file truncated?" if looks_truncated else ""
        raise UserError(f"{source}: line {error.lineno}, column {error.colno}: {error.msg}{hint}") from None
    except RecursionError:
        raise UserError(f"{source}: nested too deeply") from None
    except ValueError as error:
        raise UserError(f"{source}: {error}") from None
    return value


def _dict_of_unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Build a JSON object, and raise `ValueError` if a key appears twice."""
    mapping = dict(pairs)
    if len(mapping) < len(pairs):
        ((repeated, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {repeated!r} appears twice in one object")
    return mapping


def with_checksum(text: str) -> str:
    """Fill in the text's `BLANK_CHECKSUM`, by which `Output` knows later that the user has edited the file.

    White space does not count, so a formatter or another system's line ends are no edit.
    """
    digest = hashlib.sha256("".join(text.split()).encode(errors="replace")).hexdigest()
    return text.replace(BLANK_CHECKSUM, f"opvary-sum:{digest[:16]}", 1)


def _is_edited(text: str) -> bool:
    """Return whether the text has a checksum that does not match it."""
    return with_checksum(_CHECKSUM.sub(BLANK_CHECKSUM, text, count=1)) != text


@dataclass(frozen=True)
class FileKind:
    """A kind of file that opvary writes. An output may replace only a file of its own kind."""

    name: str  # with its article, as in "a variation file"
    recognises: Callable[[str], bool]

    @classmethod
    def starting(cls, name: str, pattern: str) -> "FileKind":
        """Return the kind whose text starts with a match of this regular expression."""
        return cls(name, lambda text: re.match(pattern, text) is not None)

    @classmethod
    def json_object(cls, name: str, *keys: str, **values: str) -> "FileKind":
        """Return the kind that is a JSON object with these keys, and these values, at its top level."""

        def recognises(text: str) -> bool:
            try:
                value = json.loads(text)
            except (ValueError, RecursionError):
                return False
            return isinstance(value, dict) and value.keys() >= set(keys) and value.items() >= values.items()

        return cls(name, recognises)


class Output:
    """A file that a command will write. Creating it raises `UserError` if writing would lose anything.

    The file must be new, empty or of one of these `kinds`. It must not be one of the command's `inputs`
    under any name, the data of a stored run, or edited since it got its checksum.
    """

    def __init__(self, path: str | Path, *kinds: FileKind, inputs: Iterable[str | Path | None] = ()) -> None:
        self.path = Path(path)
        self._kinds = kinds
        self._inputs = [source for source in inputs if source and os.path.exists(source)]
        self._check()

    def __str__(self) -> str:
        return str(self.path)

    def write(self, content: str | bytes, *, empty: bool = False) -> bool:
        """Replace the file atomically, and return whether it was written.

        `empty` says that the content holds nothing, as a variation file without variations does.
        Such content never replaces a file that has any, and the user is told so.
        """
        has_content = self._check()  # again, since the file may have appeared during the work
        if has_content and (empty or not content):
            print(f"opvary: {self.path} is left as it was: there is nothing to write", file=sys.stderr)
            return False
        write_atomically(self.path, content)
        return True

    def _check(self) -> bool:
        """Raise if the file must not be written. Otherwise return whether it has content."""
        if _is_stream(self.path):
            return False
        target = Path(os.path.realpath(self.path))
        if target.name in _RUN_FILES and os.path.exists(target.with_name(_RUN_FILES[0])):
            raise UserError(f"{self.path}: this file belongs to a stored run; choose another output")
        try:
            folder = next(parent for parent in target.parents if parent.exists())
            if target.is_dir() or not folder.is_dir():
                raise UserError(f"{self.path}: cannot be written: name a file in a folder")
            if not os.access(folder, os.W_OK):
                raise UserError(f"{self.path}: cannot be written: {folder} is not writable")
            if not target.exists():
                return False
            if any(target.samefile(source) for source in self._inputs):
                raise UserError(f"{self.path}: this is an input, and would be lost; choose another output")
            with target.open("rb") as file:
                data = file.read(min(target.stat().st_size, MAX_FILE_BYTES))
        except OSError as error:
            raise UserError(f"{self.path}: cannot be written: {error.strerror}") from None
        text = data.decode(json.detect_encoding(data), errors="replace").lstrip()
        if text and not any(kind.recognises(text) for kind in self._kinds):
            raise UserError(
                f"{self.path}: this is not {self._kinds[0].name}, and would be lost; "
                "choose another output, or remove it"
            )
        if _is_edited(text):
            raise UserError(
                f"{self.path}: this file has been edited since opvary wrote it, and the edits would be lost; "
                "choose another output, or remove it"
            )
        return bool(text)


def _is_stream(path: Path) -> bool:
    """Return whether the path is a pipe, a device or a standard stream, which cannot be replaced."""
    is_special = os.path.exists(path) and not (os.path.isfile(path) or os.path.isdir(path))
    return is_special or str(path).startswith(_STREAMS)


def write_atomically(path: Path, content: str | bytes) -> None:
    """Replace the file atomically, so that a crash or a full disk leaves the old one whole.

    This checks nothing, and is only for files that opvary owns, such as its caches. See `Output`.
    """
    data = content.encode(errors="replace") if isinstance(content, str) else content
    target = Path(os.path.realpath(path))  # a symbolic link stays a link
    temporary = target.parent / f".{target.name[:200]}.{os.getpid()}.part"
    try:
        if _is_stream(path):
            with path.open("ab") as stream:
                stream.write(data)
            return
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            temporary.write_bytes(data)
            if target.is_file():
                shutil.copymode(target, temporary)
            temporary.replace(target)
        finally:
            temporary.unlink(missing_ok=True)
    except OSError as error:
        raise UserError(f"{path}: cannot be written: {error.strerror}") from None


def files_in(paths: Iterable[Path], pattern: str, kind: str) -> list[Path]:
    """Return the files at `paths` without duplicates, expanding each folder to its visible matching files."""
    files = []
    for path in paths:
        matches = sorted(filter(Path.is_file, path.glob(f"[!.]{pattern}"))) if path.is_dir() else [path]
        if not matches:
            raise UserError(f"{path}: there are no {kind} in this folder")
        files += matches
    return list({file.resolve(): file for file in files}.values())
