"""A failure's second try: where it runs, and what it shows."""

from __future__ import annotations

from collections import Counter
from typing import Any

from opvary.result import Result, because

_FRESH_AT = frozenset(4**power for power in range(16))
# Where a worker is cheap, it still costs as much as 15 small cases.
_CHEAP_FIRST, _CHEAP_EVERY = 32, 16


class Retries:
    """Only a fresh worker shows that earlier cases are to blame, and with real ttnn one costs seconds.

    So of failures that are alike, the 1st, 4th, 16th… get one, and all do once one was not steady.
    Where it is cheap, so do a run's first failures, and every 16th of those that are alike.
    """

    def __init__(self, *, is_fresh_cheap: bool) -> None:
        self._is_fresh_cheap = is_fresh_cheap
        self._seen: Counter[Any] = Counter()
        self._unsteady: set[Any] = set()

    def wants_fresh_worker(self, first: Result) -> bool:
        kind = _kind_of(first)
        self._seen[kind] += 1
        alike = self._seen[kind]
        # The worker is gone already, or earlier cases may hold its memory.
        if first.outcome in ("crash", "hang", "out_of_memory"):
            return True
        if self._is_fresh_cheap and (self._seen.total() <= _CHEAP_FIRST or alike % _CHEAP_EVERY == 0):
            return True
        return alike in _FRESH_AT or kind in self._unsteady

    def compared(self, first: Result, second: Result, earlier: list[str], *, is_fresh: bool) -> Result:
        """The failure stands whatever the second try gives: it did happen."""
        if second.outcome == "not_run":
            return first
        if _are_alike(first, second):
            return first.changed(retry="steady") if is_fresh else first
        self._unsteady.add(_kind_of(first))
        got_further = len(second.probes) > max(len(first.probes), 1)  # it passed the probe that had failed
        if not is_fresh:
            retry, reason = "flaky", because("retry_at_once", outcome=second.outcome)
        elif second.outcome == first.outcome and not (got_further and earlier):
            retry, reason = "flaky", because("retry_other_values", outcome=second.outcome)
        elif second.board != first.board:
            retry = "board"
            reason = because("retry_board", outcome=second.outcome, other=second.board, board=first.board)
        elif earlier:
            retry, reason = (
                "order",
                because("retry_order", outcome=second.outcome, last=earlier[-1], earlier=earlier),
            )
        else:
            retry, reason = "flaky", because("retry_alone", outcome=second.outcome)
        return first.changed(retry=retry, reasons=[*first.reasons, reason])


def _are_alike(first: Result, second: Result) -> bool:
    return (second.outcome, second.deciding.output_digest) == (first.outcome, first.deciding.output_digest)


def _kind_of(result: Result) -> Any:
    return result.board, result.signature
