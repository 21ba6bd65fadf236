"""The identity of a failure. Two cases fail in the same way if their signatures are equal.

A signature holds no size, metric, probe or message of opvary's, so it is the same for one fault at every
shape, and a reducer can preserve it. Known-failure files quote signatures, so their text must stay stable.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

from opvary.data.reason import (
    CONTEXT_KINDS,
    INDEX_KINDS,
    RANDOM_KINDS,
    REMARK_KINDS,
    TRIGGER_KINDS,
    VALUE_KINDS,
    Reason,
)

# One fault trips different checks at different shapes, so these kinds share a name.
_FAULT_NAMES = {
    **dict.fromkeys(VALUE_KINDS, "values"),
    **dict.fromkeys(INDEX_KINDS, "indices"),
    **dict.fromkeys(RANDOM_KINDS, "random_values"),
    "said": "",  # the quoted text is all there is to it
}
_TRIGGER_NAMES = {"later_call": "earlier_call"}  # one fault, whichever of the two calls is the case
_NOT_DECIDING = CONTEXT_KINDS | REMARK_KINDS
# The fields of a reason that tell one fault from another.
_IDENTIFYING_FIELDS = ("name", "what", "argument", "function", "signal", "error", "text")

_MAX_SCANNED_CHARS = 2000
_MAX_DETAIL = 300
_IN_PLACE_OPERATOR = re.compile(r"\.__i(and|or|xor|lshift|rshift)__$")
_ASSERTION = re.compile(r"TT_(?:FATAL|THROW|ASSERT)\b")
_ASSERTION_FILE = re.compile(_ASSERTION.pattern + r" @ (\S+):\d")
_COLOUR_CODE = re.compile(r"\x1b\[[0-9;]*m")
_FOLDER = re.compile(r"(?<![\w)\]])(?:[\w.+~-]*/)+(?=[\w.+-]+\.[a-z]+\b)")
# Digits inside a name (bfloat16, L1, conv2d) are not a number: they tell faults apart.
NUMBER = r"(?<![\w.])[-+]?(?:0x[0-9a-fA-F]+|\d+(?:,\d{3})*(?:\.\d*)?(?:[eE][-+]?\d+)?)(?:x\d+)*"
_MASKS = (
    (re.compile(r"(?<=\w)-\d{12}\b"), "-#"),  # a variation's id
    (re.compile(NUMBER), "#"),
    (re.compile(r"#(?:\s*,\s*#)*,?(?=\s*[\])}])"), "#"),  # a shape or an index of any rank
)


@dataclass(frozen=True, order=True)
class Signature:
    """As text: `aten.sigmoid: wrong: values`, or `ttnn.softmax: wrong [dirty_padding]`."""

    op: str  # see `op_family`; empty if the fault does not belong to one op
    outcome: str
    fault: str = ""  # the kind of the deciding reason, or the name that several kinds share
    detail: str = ""  # an argument's name, or an error's text with `#` for each number
    context: tuple[str, ...] = ()  # the kinds of the reasons that say when it fails

    @classmethod
    def of(cls, op: str, outcome: str, reasons: Sequence[Reason]) -> Signature:
        """Build the signature of a case from its first reason that is neither context nor a remark."""
        for reason in reasons:
            if reason.kind == "retry_board":  # a faulty board fails whichever op runs on it
                return cls("", outcome, "board", str(reason.figures.get("board")))
        for reason in reasons:
            # The trigger alone identifies it: the same fault gives NaN at one shape and wrong values at another.
            if reason.kind in TRIGGER_KINDS:
                return cls(op_family(op), outcome, context=(_TRIGGER_NAMES.get(reason.kind, reason.kind),))
        context = tuple(sorted({reason.kind for reason in reasons} & CONTEXT_KINDS))
        deciding = next((reason for reason in reasons if reason.kind not in _NOT_DECIDING), None)
        if deciding is None:
            return cls(op_family(op), outcome, context=context)
        family = "" if outcome == "rejected" and _is_op_assertion(deciding) else op_family(op)
        fault = _FAULT_NAMES.get(deciding.kind, deciding.kind)
        return cls(family, outcome, fault, _detail(deciding), context)

    def __str__(self) -> str:
        text = ": ".join(filter(None, (self.op, self.outcome, self.fault, self.detail)))
        return f"{text} [{', '.join(self.context)}]" if self.context else text


def op_family(op: str) -> str:
    """Return the name that an op's overloads and in-place variant share: `aten.add` for `aten.add_.Tensor`."""
    if not op.startswith("ttnn.") and op.count(".") > 1:
        op = op.rpartition(".")[0]
    if op.endswith("__"):
        return _IN_PLACE_OPERATOR.sub(r".__\1__", op)
    return op.removesuffix("_")


def _is_op_assertion(reason: Reason) -> bool:
    """Return whether the reason quotes one of ttnn's own checks, which is one fault whichever op reaches it.

    The checks of the runtime below ttnn, such as the limit of L1, fail for many unrelated causes.
    """
    match = _ASSERTION_FILE.search(str(reason.figures.get("text"))[:_MAX_SCANNED_CHARS])
    return match is not None and "tt_metal/" not in match[1]


def _detail(reason: Reason) -> str:
    """Return the text that tells this fault from others of its kind, with numbers masked."""
    if reason.kind in VALUE_KINDS:  # their `error` is a metric, which is text when it is not finite
        return ""
    texts = [reason.figures.get(name) for name in _IDENTIFYING_FIELDS]
    joined = ": ".join(text.lstrip(": ") for text in texts if text and isinstance(text, str))
    return _masked_line(joined[:_MAX_SCANNED_CHARS])


@lru_cache(maxsize=4096)
def _masked_line(text: str) -> str:
    return mask_numbers(error_line(text))[:_MAX_DETAIL].rstrip()


def error_line(text: str) -> str:
    """Return ttnn's assertion with its explanation, or else the first line of an error's text."""
    lines = text[:_MAX_SCANNED_CHARS].replace("\ninfo:\n", ": ").strip().splitlines() or [""]
    line = next(filter(_ASSERTION.search, lines), lines[0])
    return _without_clutter(line.partition("backtrace:")[0])


def mask_numbers(text: str) -> str:
    """Replace each number, shape and address by `#`, and drop folders, which differ between builds."""
    text = _without_clutter(text)
    for pattern, mask in _MASKS:
        text = pattern.sub(mask, text)
    return text


def _without_clutter(text: str) -> str:
    """Remove colour codes, the folders of paths, and repeated whitespace."""
    return " ".join(_FOLDER.sub("", _COLOUR_CODE.sub("", text)).split())
