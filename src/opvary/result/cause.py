"""Being replaced by signature.py."""

import re
from dataclasses import dataclass

from opvary.result.migrate import _NOT_IN_A_CAUSE, _cause_text
from opvary.result.record import Result
from opvary.result.signature import mask_numbers as masked

__all__ = ["Cause", "cause_of", "masked"]


@dataclass(frozen=True, order=True)
class Cause:
    place: str
    text: str

    def __str__(self) -> str:
        return self.text


def cause_of(result: Result) -> Cause:
    text = _cause_text([reason for reason in result.reasons if reason.kind not in _NOT_IN_A_CAUSE])
    place = re.search(r"([\w.+-]+\.(?:cpp|hpp|cc|h|c|py))(?::|\", line )#", text)
    return Cause(place[1] if place else "", text)
