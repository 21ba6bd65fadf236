"""What happened to a case, or to several, in a few words with their figures."""

import math
import re
from collections.abc import Iterable, Sequence
from itertools import takewhile

from opvary.groups import grouped
from opvary.result.cause import NUMBER, masked, telling_line
from opvary.result.reason import MENDS, WORDING, Reason, say
from opvary.result.record import Result
from opvary.words import count, shortened

_BRIEF = WORDING | {
    "gain": "gain {gain:.4g}",
    "rel_l2": "relative L2 error {error:.2g}",
    "worst": "worst element off by {error:%} of its scale",
    "inexact": "{count} of {total} elements differ",
    "non_finite": "NaN or inf in the wrong place, in {count} of {total} elements",
    "other_indices": "{count} of {total} indices point at other values",
    "tile": "the error is in one tile",
    "line": "the error is in one row or channel",
    "all_zero": "all zero",
    "argument_changed": "the argument {name} was overwritten, in {count} of {total} elements",
    "mend": "{flags} mends it (predicted)",
}
# After the deciding reason, only these say more about the fault.
_HINTS = frozenset({"offset", "ceiling", "flat", "bias", "tile", "line", "refused_helper"})
_NUMBERS = re.compile(f"({NUMBER})")
_MAX_TEXT = 300
_MAX_FORMS = 2


def gist(result: Result) -> str:
    """Such as `gain 1.03` or `all zero`."""
    lead_ins = takewhile(lambda it: WORDING.get(it.kind, "").endswith(": "), result.reasons)
    leading = len(list(lead_ins)) + 1
    first, hints = result.reasons[:leading], [it for it in result.reasons[leading:] if it.kind in _HINTS]
    if is_all_zero(result):
        first, hints = (Reason("all_zero"),), []
    hints += [it for it in result.reasons[leading:] if it.kind == "probe"]
    said = shortened(telling_line(say(first, _BRIEF)), _MAX_TEXT)  # ttnn's words may take many lines
    return "; ".join([said, *(say([it], _BRIEF) for it in hints)])


def is_all_zero(result: Result) -> bool:
    """No other output has both no part of the reference and an error as large as it."""
    seen = result.deciding
    if seen.outcome != "wrong" or seen.gain is None or seen.rel_l2 is None:
        return False
    return abs(seen.gain) < 1e-9 and math.isclose(seen.rel_l2, 1)


def form_of(result: Result) -> str:
    """Equal for results whose gists differ only in their figures. A key, never to be shown."""
    return masked(gist(result))


def gist_of(results: Iterable[Result]) -> str:
    """With the range of each figure, such as `gain 1.02 to 1.05`. The commonest form comes first."""
    forms = sorted(grouped(filter(None, map(gist, results)), masked).values(), key=len, reverse=True)
    said = [_with_ranges(texts) for texts in forms[:_MAX_FORMS]]
    if rest := len(forms) - len(said):
        said.append(count(rest, "other cause"))
    return ", or ".join(said)


def _with_ranges(texts: Sequence[str]) -> str:
    split = [_NUMBERS.split(text) for text in dict.fromkeys(texts)]
    try:
        return "".join(map(_range, zip(*split, strict=True)))
    except ValueError:  # shapes of several ranks, or addresses
        return f"{texts[0]} (in the first; the others have other figures)"


def _range(parts: Sequence[str]) -> str:
    if len(set(parts)) == 1:
        return parts[0]
    low, *_, high = sorted(parts, key=lambda part: float(part.replace(",", "")))
    return f"{low} to {high}"


def alike(results: Iterable[Result]) -> list[list[Result]]:
    """In groups of one outcome and form, the largest first."""
    return sorted(grouped(results, lambda it: (it.outcome, form_of(it))).values(), key=len, reverse=True)


def advice(result: Result) -> str:
    """What mends an imprecise case, and whether that was run or predicted."""
    said = next((say([reason], _BRIEF) for reason in result.reasons if reason.kind in MENDS), None)
    return said or (f"{result.mend} mends it" if result.mend else "no setting is known to mend it")
