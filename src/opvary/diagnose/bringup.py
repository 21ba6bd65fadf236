"""The bring-up ladder: groups of cases, called rungs, that test a new chip or build in order of dependency."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from opvary.data.result import FAILING, Result
from opvary.data.variation import Variation
from opvary.diagnose.patterns import UNNAMED, pattern_of
from opvary.inputs.variation_file import read_variation_file
from opvary.reports import formatting
from opvary.runner.device import DeviceLost
from opvary.runner.runner import Runner
from opvary.runner.trial import Trial

OPEN = "open the device"
# A rung needs only what its own cases use, so that one fault hides as little as it can.
_PREREQUISITES = {
    "bfloat16 round trips": (OPEN,),
    "float32 round trips": (OPEN,),
    "int32 round trips": (OPEN,),
    "uint8 round trips": (OPEN,),
    "bfloat8_b round trips": (OPEN,),
    "L1 and sharded round trips": ("bfloat16 round trips",),
    "data movement": ("bfloat16 round trips",),
    "elementwise": ("bfloat16 round trips",),
    "elementwise in float32": ("elementwise", "float32 round trips"),
    "elementwise in int32": ("elementwise", "int32 round trips"),
    "reductions": ("bfloat16 round trips",),
    "softmax": ("elementwise", "reductions"),
    "products": ("bfloat16 round trips",),
    "convolution": ("data movement", "products"),
}


@dataclass(frozen=True)
class Rung:
    """A group of cases, and the names of the rungs that must work before it is run."""

    name: str
    needs: tuple[str, ...]
    cases: list[Variation]


@dataclass
class RungResult:
    """How a rung did.

    `state` is ok, broken, skipped (an earlier rung is broken), or untested (none of its cases could run).
    """

    rung: str
    state: str
    notes: list[str] = field(default_factory=list)
    results: list[Result] = field(default_factory=list)


def rungs() -> list[Rung]:
    """Return the rungs in the order in which they run, each with its cases from `ladder.json`."""
    ladder = read_variation_file(Path(__file__).with_name("ladder.json"))
    return [
        Rung(name, needs, [case for case in ladder.variations if name in case.modules])
        for name, needs in _PREREQUISITES.items()
    ]


def climb(runner: Runner, *, keep_going: bool, on_result: Callable[[Result], None]) -> Iterator[RungResult]:
    """Open the device, run the rungs in order, and yield each one's result.

    After a broken rung the rest are skipped. With `keep_going`, only those that depend on it are.
    """
    try:
        runner.device.open()
    except DeviceLost as error:
        rung_result = RungResult(OPEN, "broken", [str(error)])
    else:
        rung_result = RungResult(OPEN, "ok")
    yield rung_result
    blockers = (
        {OPEN: OPEN} if rung_result.state == "broken" else {}
    )  # by rung: the broken one that it waits for
    for rung in rungs():
        blocker = next((blockers[name] for name in rung.needs if name in blockers), None)
        if blocker:
            blockers[rung.name] = blocker
            yield RungResult(rung.name, "skipped", [f"it needs: {blocker}"])
        elif blockers and not keep_going:
            yield RungResult(rung.name, "skipped")
        else:
            rung_result = _run_rung(rung, runner, on_result)
            yield rung_result
            if rung_result.state == "broken":
                blockers[rung.name] = rung.name


def _run_rung(rung: Rung, runner: Runner, on_result: Callable[[Result], None]) -> RungResult:
    rung_result = RungResult(rung.name, "untested")
    for variation in rung.cases:
        trial = runner.run(variation)
        result = trial.result
        on_result(result)
        rung_result.results.append(result)
        passed = result.outcome in ("pass", "accepted")
        if not passed:
            rung_result.notes.append(_describe_failure(trial))
        if result.outcome in FAILING or result.has("device_lost") or (runner.options.strict and not passed):
            rung_result.state = "broken"
        elif rung_result.state == "untested" and (passed or result.outcome == "imprecise"):
            rung_result.state = "ok"
        if result.outcome in ("crash", "hang"):  # every further case could cost a timeout or a reset
            break
    return rung_result


def _describe_failure(trial: Trial) -> str:
    result, pattern = trial.result, pattern_of(trial)
    pattern_note = f" ({pattern.name}: {pattern.detail})" if pattern and pattern.name != UNNAMED else ""
    return f"{result.op}({formatting.arguments_text(result)}) is {result.outcome}{pattern_note}: {result.message}"
