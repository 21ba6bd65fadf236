"""Readers and writers: variation files, and the formats of other tools."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from opvary.formats.variation_file import VariationFile


def read_any(path: Path) -> VariationFile:
    """The variations of a variation file, an input-variation page, an operator log or a stage table.

    This loads torch, for its schemas. Calls are not tried, which changes no id.
    """
    from opvary.formats.recognise import import_file

    return import_file(path).file
