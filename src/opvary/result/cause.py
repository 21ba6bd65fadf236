"""Why a case failed, in words that are the same for every case that failed for that reason."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from functools import lru_cache

from opvary.result.reason import MENDS, REFUSED, RELEASED_WORDING, WORDING, say
from opvary.result.record import Result

# Known-failure files quote causes, so a released kind keeps its words here, however messages change.
_STEADY_WORDING = WORDING | RELEASED_WORDING
_MAX_READ = 2000
_MAX_TEXT = 300
_PLACE = re.compile(r"([\w.+-]+\.(?:cpp|hpp|cc|h|c|py))(?::|\", line )\d+(?::\d+)?")
_ASSERTION = re.compile(r"TT_(?:FATAL|THROW|ASSERT)\b")
NUMBER = r"(?<![\w.])[-+]?(?:0x[0-9a-fA-F]+|\d+(?:,\d{3})*(?:\.\d*)?(?:[eE][-+]?\d+)?)(?:x\d+)*"
_CLUTTER = (
    re.compile(r"\x1b\[[0-9;]*m"),
    re.compile(r"(?<![\w)\]])(?:[\w.+~-]*/)+(?=[\w.+-]+\.[a-z]+\b)"),  # folders differ between builds
)
# In order. Names that hold digits (bfloat16, L1, conv2d) are kept: they tell causes apart.
_MASKS = (
    (re.compile(r"(?<=\w)-\d{12}\b"), "-#"),  # a variation's id
    (re.compile(NUMBER), "#"),
    (re.compile(r"#(?:\s*,\s*#)*,?(?=\s*[\])}])"), "#"),  # a shape or an index, whatever its rank
)


@dataclass(frozen=True, order=True)
class Cause:
    place: str  # the file of the assertion that fired, or empty; its line moves from build to build
    text: str  # what was said, with `#` for each number

    def __str__(self) -> str:
        return self.text


def cause_of(result: Result, without: Collection[str] = ()) -> Cause:
    """Equal for two results that differ only in their sizes, figures, addresses and folders."""
    reasons = [it for it in result.reasons if it.kind not in (*MENDS, *REFUSED, "probe", *without)]
    return _cause(say(reasons, _STEADY_WORDING)[:_MAX_READ])


def without_mend(cause: str) -> str:
    """In format 1, the cause of an imprecise case ended with its mend, and known-failure files quote that."""
    return re.sub(r"; (--[^;]* mends it|it passes with --[^;]*)$", "", cause)


def masked(text: str) -> str:
    text = _tidy(text)
    for pattern, mask in _MASKS:
        text = pattern.sub(mask, text)
    return text


def telling_line(message: str) -> str:
    """ttnn explains an assertion after `info:`. Other later lines, such as a retry's, are not the cause."""
    lines = message[:_MAX_READ].replace("\ninfo:\n", ": ").strip().splitlines() or [""]
    return _tidy(next(filter(_ASSERTION.search, lines), lines[0]).partition("backtrace:")[0])


def _tidy(text: str) -> str:
    for clutter in _CLUTTER:
        text = clutter.sub("", text)
    return " ".join(text.split())


@lru_cache(maxsize=4096)
def _cause(message: str) -> Cause:
    text = telling_line(message)
    place = _PLACE.search(text)
    return Cause(place[1] if place else "", masked(text)[:_MAX_TEXT].rstrip())
