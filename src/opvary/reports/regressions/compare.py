"""What it means when one case has two results."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from opvary.result import FAILING, RIGHT, Result
from opvary.result.size import Size

SOUND = RIGHT | {"accepted"}
# Failures that `accepted` on dry says nothing about.
_NEEDS_EXECUTION = frozenset({"wrong", "crash", "hang", "sim_limit", "error"})

_SLOWER = 1.3
_SLOWER_SECONDS = 0.0005
_NOISE_SIGMAS = 5
_MIN_CASES_FOR_NOISE = 10


@dataclass(frozen=True)
class _Margin:
    """How far metrics must move to count. An error must grow by both its factor and its amount."""

    gain: float
    error_factor: float
    error: float
    decorrelation_factor: float  # of 1 - PCC, which goes as the square of the error
    decorrelation: float


# With the same inputs nothing is random. With other inputs, small tensors scatter.
_SAME_INPUTS = _Margin(0.001, 1.02, 1e-6, 1.04, 1e-7)
_OTHER_INPUTS = _Margin(0.004, 1.5, 0.003, 2.0, 2e-5)


def outcome_change(old: Result, new: Result) -> str | None:
    """`regressions`, `new_probes`, `fixes`, `changed` (neither better nor worse), or None."""
    before, after = old.outcome, new.outcome
    if before == after:
        return _failure_change(old, new) if after in FAILING else None
    if before in RIGHT and _only_a_new_probe_shows(old, new):
        return "new_probes"
    if after in RIGHT and old.probe and old.probe.get("name") not in new.probes:
        return "changed"  # what failed was not tried again
    if "unjudged" in (before, after) and (after in SOUND or before == "accepted"):
        return "changed"  # a first verdict fixes nothing, and dry never had one to lose
    if before in SOUND:
        if after not in SOUND or (before, after) == ("pass", "imprecise"):
            return "regressions"
        return "fixes" if (before, after) == ("imprecise", "pass") else None
    if after in SOUND:
        unproved = after == "accepted" and before in _NEEDS_EXECUTION and old.target != new.target
        return "changed" if unproved or before == "not_run" else "fixes"
    if after in FAILING and before not in FAILING and new.known is None:
        return "regressions"
    return "changed"


def _failure_change(old: Result, new: Result) -> str | None:
    size = Size.of([old])
    if old.probe.get("name") == new.probe.get("name") and not size.matches(new):
        return "regressions" if size.is_exceeded_by(new) else "changed"
    if old.signature != new.signature:
        return "changed"
    both_checked = old.side_effects_checked and new.side_effects_checked
    return "changed" if both_checked and old.further_side_effects != new.further_side_effects else None


def _only_a_new_probe_shows(old: Result, new: Result) -> bool:
    """The old run never tried the probe that decided, and the first probe's metrics are no worse."""
    is_worse = new.outcome not in RIGHT or old.outcome == "pass"
    is_new = bool(new.probe) and new.probe.get("name") not in old.probes
    return is_worse and is_new and not _worse(old, new, _margin(old, new))


def _margin(old: Result, new: Result) -> _Margin:
    same_inputs = old.input_digest == new.input_digest and (old.target == "page") == (new.target == "page")
    return _SAME_INPUTS if same_inputs else _OTHER_INPUTS


def accuracy_change(old: Result, new: Result) -> str | None:
    """`drift`, `improved` or None, for a case that is right in both runs."""
    if old.outcome not in RIGHT or new.outcome not in RIGHT:
        return None
    margin = _margin(old, new)
    if _worse(old, new, margin):
        return "drift"
    has_more_error = old.rel_l2 is not None and (new.rel_l2 or 0) > old.rel_l2  # PCC does not see a gain
    if _worse(new, old, margin) and not has_more_error:
        return "improved"
    # A gain that moved from one side of 1 to the other is no nearer, but the kernel has changed.
    crossed = old.gain is not None and new.gain is not None and abs(new.gain - old.gain) > 2 * margin.gain
    return "drift" if crossed and margin is _SAME_INPUTS else None


def _worse(old: Result, new: Result, margin: _Margin) -> bool:
    if old.gain is not None and new.gain is not None:
        scatter = (old.rel_l2 or 0) / 4 if margin is _OTHER_INPUTS else 0
        if abs(new.gain - 1) - abs(old.gain - 1) > margin.gain + scatter:
            return True
    if old.rel_l2 is not None and new.rel_l2 is not None:
        if new.rel_l2 > max(old.rel_l2 * margin.error_factor, old.rel_l2 + margin.error):
            return True
        if margin is _OTHER_INPUTS:  # PCC adds nothing but its own scatter
            return False
    if old.pcc is None or new.pcc is None:
        return False
    before = 1 - old.pcc
    return 1 - new.pcc > max(before * margin.decorrelation_factor, before + margin.decorrelation)


def slowdowns(pairs: Sequence[tuple[Result, Result]]) -> list[tuple[Result, Result]]:
    """Cases whose warm execution on a card grew by more than these two runs' times scatter."""
    timed = [pair for pair in pairs if all(map(_timed_on_card, pair))]
    growth = [math.log(new.timing["device"]) - math.log(old.timing["device"]) for old, new in timed]
    limit = math.log(_SLOWER)
    if len(timed) >= _MIN_CASES_FOR_NOISE:
        limit = max(limit, _NOISE_SIGMAS * _scatter(growth))
    return [
        (old, new)
        for (old, new), grown in zip(timed, growth, strict=True)
        if grown > limit and new.timing["device"] - old.timing["device"] > _SLOWER_SECONDS
    ]


def _scatter(growth: list[float]) -> float:
    """A robust standard deviation, from the faster side alone: real slowdowns must not pass for noise."""
    middle = min(statistics.median(growth), 0.0)
    faster = [middle - value for value in growth if value <= middle]
    return 1.4826 * statistics.median(faster) if faster else 0.0


def _timed_on_card(result: Result) -> bool:
    measured = result.target == "card" and not result.reused and result.outcome in RIGHT
    return measured and result.timing.get("device", 0) > 0
