"""Grouping failures by signature, and describing a case or a group and the size of its error."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Annotated

import msgspec

from opvary.data.messages import SHORT_MESSAGES, render_message
from opvary.data.reason import ADVICE_KINDS, CONTEXT_KINDS, TRIGGER_KINDS, Reason
from opvary.data.result import FAILING, Result
from opvary.data.signature import NUMBER, Signature, error_line, mask_numbers
from opvary.groups import group_by
from opvary.words import count, shortened

# A reason of these kinds is only a prefix to the reason that follows it.
_INTRODUCTIONS = CONTEXT_KINDS | {"argument_misupdated"}
# After the deciding reason, only these say more about the fault.
_HINTS = frozenset({"offset", "ceiling", "flat", "bias", "tile", "line", "refused_helper"})
_CHIP_KINDS = frozenset({"on_chip", "on_chips", "other_shard"})
_NUMBERS = re.compile(f"({NUMBER})")
_MAX_TEXT = 300
_MAX_SYMPTOMS = 2

# One number, or the two ends of a range.
Span = Annotated[
    tuple[Annotated[float, msgspec.Meta(ge=-1e308, le=1e308)], ...], msgspec.Meta(min_length=1, max_length=2)
]
_LARGE_FACTOR = 1.5  # different inputs alone change a small tensor's error by less than this
_ROUNDING = 1e-5  # a known-failures file records six digits


@dataclass(frozen=True)
class FailureGroup:
    """The results that have one signature."""

    signature: Signature
    results: list[Result]

    @property
    def outcome(self) -> str:
        return self.signature.outcome

    @property
    def needs_context(self) -> bool:
        """Whether its calls are right alone, and wrong with dirty padding, after other calls or the like."""
        return not TRIGGER_KINDS.isdisjoint(self.signature.context)

    @property
    def ops(self) -> list[str]:
        """The overloads and variants that failed, the most frequent first."""
        return [op for op, _ in Counter(result.op for result in self.results).most_common()]

    @property
    def description(self) -> str:
        """What happened, in one line without the op and the outcome, such as `gain 1.02 to 1.05`."""
        return summarize_results(self.results) or "no cause was given"


def group_failures(results: Iterable[Result], outcomes: Collection[str] = FAILING) -> list[FailureGroup]:
    """Group the results that have one of `outcomes` by signature.

    The largest group comes first, except that context failures follow the calls that are wrong alone.
    """
    selected = (result for result in results if result.outcome in outcomes)
    groups = [
        FailureGroup(signature, members)
        for members in group_by(selected, lambda result: result.signature).values()
        if (signature := members[0].signature_parts)
    ]
    return sorted(groups, key=lambda group: (group.needs_context, -len(group.results), group.signature))


def summarize_result(result: Result) -> str:
    """Describe what happened to one case in a few words, such as `gain 1.03` or `all zero`."""
    if trigger := result.context_reason:
        remarks = [reason for reason in result.reasons if reason.kind == "cache_cleared"]
        return "; ".join(shortened(str(reason), _MAX_TEXT) for reason in (trigger, *remarks))
    end = 1
    while end < len(result.reasons) and result.reasons[end - 1].kind in _INTRODUCTIONS:
        end += 1
    deciding, later = result.reasons[:end], result.reasons[end:]
    hints = [reason for reason in later if reason.kind in _HINTS]
    if is_all_zero(result):
        deciding, hints = (Reason("all_zero"),), []
    hints += [reason for reason in later if reason.kind == "probe" or reason.kind in _CHIP_KINDS]
    line = shortened(error_line(render_message(deciding, SHORT_MESSAGES)), _MAX_TEXT)
    return "; ".join([line, *(render_message([hint], SHORT_MESSAGES) for hint in hints)])


def is_all_zero(result: Result) -> bool:
    """Return whether a wrong output is all zeros, the only output with gain 0 and relative L2 error 1."""
    deciding = result.deciding
    if deciding.outcome != "wrong" or deciding.gain is None or deciding.rel_l2 is None:
        return False
    return abs(deciding.gain) < 1e-9 and math.isclose(deciding.rel_l2, 1)


def summarize_results(results: Iterable[Result]) -> str:
    """Describe several cases in one line, with the range of each number and the commonest symptom first."""
    results = list(results)
    if results and all(result.context_reason for result in results):  # a range of calls would mean nothing
        text = summarize_result(context_example(results))
        is_shared = all(summarize_result(result) == text for result in results)
        return text if is_shared else f"{text} (the trigger differs between the cases)"
    summaries = filter(None, map(summarize_result, results))
    symptoms = sorted(group_by(summaries, mask_numbers).values(), key=len, reverse=True)
    parts = [_merge_into_ranges(texts) for texts in symptoms[:_MAX_SYMPTOMS]]
    if remaining := len(symptoms) - len(parts):
        parts.append(count(remaining, "other symptom"))
    return ", or ".join(parts)


def context_example(results: Sequence[Result]) -> Result:
    """Return the context failure that stands for a group: the commonest kind, and a hazard only if all are."""
    triggered = [result for result in results if not result.is_hazard]
    return max(group_by(triggered or results, summarize_result).values(), key=len)[0]


def _merge_into_ranges(texts: Sequence[str]) -> str:
    """Merge texts that differ only in their numbers."""
    pieces = [_NUMBERS.split(text) for text in dict.fromkeys(texts)]
    try:
        return "".join(map(_range_text, zip(*pieces, strict=True)))
    except ValueError:  # shapes of several ranks, or addresses
        return f"{texts[0]} (in the first case; the others have different numbers)"


def _range_text(numbers: Sequence[str]) -> str:
    if len(set(numbers)) == 1:
        return numbers[0]
    low, *_, high = sorted(numbers, key=lambda number: float(number.replace(",", "")))
    return f"{low} to {high}"


def advice(result: Result) -> str:
    """Return which settings an imprecise case passes with, and whether that was run or predicted."""
    reason = next((reason for reason in result.reasons if reason.kind in ADVICE_KINDS), None)
    if reason is None:
        reason = Reason("passes_with", {"flags": result.mend}) if result.mend else Reason("no_advice")
    return render_message([reason], SHORT_MESSAGES)


class FailureSize(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The ranges of the deciding probe's metrics. None is a metric that was not recorded."""

    gain: Span | None = None
    rel_l2: Span | None = None

    @classmethod
    def of(cls, results: Sequence[Result]) -> FailureSize:
        """Return the ranges that cover these results."""
        # The error of a context failure depends on what the device happened to hold.
        deciding = [result.deciding for result in results if not result.context_reason]
        return cls(_span(result.gain for result in deciding), _span(result.rel_l2 for result in deciding))

    def __str__(self) -> str:
        spans = {"gain": self.gain, "relative L2 error": self.rel_l2}
        return ", ".join(
            f"{name} {' to '.join(dict.fromkeys(f'{end:.4g}' for end in sorted(span)))}"
            for name, span in spans.items()
            if span
        )

    def is_exceeded_by(self, result: Result) -> bool:
        """Return whether the result's relative L2 error is much larger."""
        error = result.deciding.rel_l2
        return self.rel_l2 is not None and error is not None and error > max(self.rel_l2) * _LARGE_FACTOR

    def matches(self, result: Result) -> bool:
        """Return whether the result's gain and error are near these ranges."""
        gain, error = result.deciding.gain, result.deciding.rel_l2
        if self.rel_l2 and (error is None or error < min(self.rel_l2) / _LARGE_FACTOR):
            return False
        if self.is_exceeded_by(result):
            return False
        if self.gain is None:
            return True
        low, high = min(self.gain), max(self.gain)
        largest_error = max(abs(low - 1), abs(high - 1), *(self.rel_l2 or ()))
        slack = (_LARGE_FACTOR - 1) * largest_error + _ROUNDING
        return gain is not None and low - slack <= gain <= high + slack


def _span(values: Iterable[float | None]) -> Span | None:
    defined = [value for value in values if value is not None]
    return (min(defined), max(defined)) if defined else None
