"""`triage.json`, which `opvary triage` leaves in a run's folder and the page shows."""

from pathlib import Path

import msgspec

from opvary.errors import UserError
from opvary.files import parse_json, read_text

TRIAGE_FILE = "triage.json"


class ErrorMap(msgspec.Struct):
    """The error in each tile of an output, which the page draws as a heat map."""

    tiles: list[list[float | None]]  # error as a multiple of the budget
    caption: str = ""
    case: str = ""  # the id of the case that it shows


class TriageGroup(msgspec.Struct):
    """The failures that have one signature, and what triage found out about them."""

    title: str
    outcome: str = ""
    ops: list[str] = []
    ids: list[str] = []
    models: list[str] = []
    calls: int = 0
    facts: list[tuple[str, str]] = []
    heat: ErrorMap | None = None
    signature: str = ""

    @property
    def is_investigated(self) -> bool:
        """Whether its failure was reproduced and reduced on a device."""
        return "Smallest case" in dict(self.facts)


class _Triage(msgspec.Struct):
    groups: list[TriageGroup]


def triage_text(groups: list[TriageGroup]) -> str:
    """Return the contents of `triage.json`."""
    return msgspec.json.format(msgspec.json.encode(_Triage(groups))).decode() + "\n"


def load_triage(folder: Path) -> list[TriageGroup]:
    """Return the groups in rank order, or none if the run has not been triaged."""
    path = folder / TRIAGE_FILE
    if not path.is_file():
        return []
    try:
        return msgspec.convert(parse_json(read_text(path), path), _Triage).groups
    except (msgspec.ValidationError, UnicodeError) as error:
        raise UserError(f"{path}: {error}; run opvary triage again, or remove the file") from None
