"""The rungs that a new chip or build climbs, from opening the device to a convolution."""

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
_NEEDS = {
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
    name: str
    needs: tuple[str, ...]
    cases: list[Variation]


@dataclass
class RungResult:
    """`state` is ok, broken, skipped (it needs a broken rung), or untested (none of its cases could run)."""

    rung: str
    state: str
    notes: list[str] = field(default_factory=list)
    results: list[Result] = field(default_factory=list)


def rungs() -> list[Rung]:
    ladder = read_variation_file(Path(__file__).with_name("ladder.json"))
    return [
        Rung(name, needs, [case for case in ladder.variations if name in case.modules])
        for name, needs in _NEEDS.items()
    ]


def climb(runner: Runner, *, keep_going: bool, on_result: Callable[[Result], None]) -> Iterator[RungResult]:
    """A step for every rung, in order."""
    try:
        runner.device.open()
    except DeviceLost as error:
        step = RungResult(OPEN, "broken", [str(error)])
    else:
        step = RungResult(OPEN, "ok")
    yield step
    blockers = {OPEN: OPEN} if step.state == "broken" else {}  # by rung: the broken one that it waits for
    for rung in rungs():
        needed = next((blockers[name] for name in rung.needs if name in blockers), None)
        if needed:
            blockers[rung.name] = needed
            yield RungResult(rung.name, "skipped", [f"it needs: {needed}"])
        elif blockers and not keep_going:
            yield RungResult(rung.name, "skipped")
        else:
            yield (step := _tried(rung, runner, on_result))
            if step.state == "broken":
                blockers[rung.name] = rung.name


def _tried(rung: Rung, runner: Runner, on_result: Callable[[Result], None]) -> RungResult:
    step = RungResult(rung.name, "untested")
    for variation in rung.cases:
        trial = runner.run(variation)
        result = trial.result
        on_result(result)
        step.results.append(result)
        is_fine = result.outcome in ("pass", "accepted")
        if not is_fine:
            step.notes.append(_described(trial))
        if result.outcome in FAILING or result.has("device_lost") or (runner.options.strict and not is_fine):
            step.state = "broken"
        elif step.state == "untested" and (is_fine or result.outcome == "imprecise"):
            step.state = "ok"
        if result.outcome in ("crash", "hang"):  # each more would cost a timeout or a reset
            break
    return step


def _described(trial: Trial) -> str:
    result, pattern = trial.result, pattern_of(trial)
    named = f" ({pattern.name}: {pattern.detail})" if pattern and pattern.name != UNNAMED else ""
    return f"{result.op}({formatting.arguments_text(result)}) is {result.outcome}{named}: {result.message}"
