"""The files of a reproduction, none of which may replace one of the user's."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file

from opvary.errors import UserError
from opvary.files import write_text
from opvary.repro.report import TITLES
from opvary.repro.script import TITLE, Script

_WRITER = "opvary repro"
_HEAD_BYTES = 256


@dataclass(frozen=True)
class Files:
    script: Path
    report: Path
    tensors: Path

    @classmethod
    def claimed(cls, script: Path) -> Files:
        """Each is new, empty, or from an earlier reproduction."""
        files = cls(script, script.with_suffix(".md"), script.with_suffix(".safetensors"))
        marks = {files.script: (TITLE,), files.report: TITLES, files.tensors: (_WRITER,)}
        for path, ours in marks.items():
            if (head := _head(path)) and not any(mark.encode() in head for mark in ours):
                raise UserError(f"{path} was not written by repro, and would be overwritten; give another -o")
        return files

    def write(self, script: Script) -> None:
        write_text(self.script, script.text)
        try:
            if script.apart:
                save_file(script.apart, self.tensors, {"written by": _WRITER})
        except (OSError, SafetensorError) as error:
            raise UserError(
                f"{self.tensors}: the script's tensors cannot be written there: {error}"
            ) from None


def _head(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(_HEAD_BYTES)
    except FileNotFoundError:
        return b""
    except OSError as error:
        raise UserError(f"{path}: cannot be written: {error.strerror}") from None
