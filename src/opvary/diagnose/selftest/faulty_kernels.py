"""Kernels with a mistake in their logic, run as a user's would be: whole, on ordinary variations."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from opvary.data.result import RIGHT, TYPICAL, Result
from opvary.data.variation import Variation
from opvary.diagnose.selftest.detectors import DETECTORS
from opvary.errors import UserError
from opvary.inputs.variation_file import load_variations
from opvary.ops.cost import cost
from opvary.runner.runner import Runner

QUICK = "opvary --quick"
CHECKS = ("opvary", QUICK, *(name for name in DETECTORS if name != "opvary"))
_VARIATIONS = "variations.json"

FAULTY_KERNELS = Path(__file__).with_name("faulty-kernels")


@dataclass(frozen=True)
class FaultyKernel:
    folder: Path
    variations: list[Variation]  # the cheapest first


@dataclass(frozen=True)
class Detection:
    name: str
    caught_by: set[str]
    spoilt: list[Result]  # of the sound kernel, where that is not right either


class _Seen(NamedTuple):
    result: Result
    alarms: set[str]


def faulty_kernels_in(source: Path) -> list[FaultyKernel]:
    """The folder itself if it holds variations, or else each of its folders that does."""
    files = list(source.glob(_VARIATIONS)) or sorted(source.glob(f"*/{_VARIATIONS}"))
    if not files:
        raise UserError(f"{source}: neither it nor a folder in it has a kernel with its {_VARIATIONS}")
    return [FaultyKernel(file.parent, sorted(load_variations([file]), key=cost)) for file in files]


def findings(runner: Runner, mistakes: list[FaultyKernel]) -> Iterator[Detection]:
    """A check catches a mistake if, on some variation, it rejects that kernel and accepts the sound one."""
    sound_folders = runner.options.kernels
    sound = {it.id: _first_probe(runner, it) for mistake in mistakes for it in mistake.variations}
    seen = []
    for mistake in mistakes:
        runner.use_kernels((*sound_folders, str(mistake.folder)))
        seen.append(_caught(runner, mistake, sound))
    runner.use_kernels(sound_folders)
    for mistake, (caught, shown_on) in zip(mistakes, seen, strict=True):
        results = [sound[it.id].result for it in mistake.variations]
        if shown_on is not None:
            results.append(runner.attempt(shown_on).result)
            caught |= {"opvary"} if results[-1].outcome in RIGHT else set()
        yield Detection(mistake.folder.name, caught, [it for it in results if it.outcome not in RIGHT])


def _caught(
    runner: Runner, mistake: FaultyKernel, sound: dict[str, _Seen]
) -> tuple[set[str], Variation | None]:
    """The checks that catch it on the first probe, and the first variation that is wrong on any probe."""
    caught: set[str] = set()
    shown_on = None
    for variation in mistake.variations:
        result, false_alarms = sound[variation.id]
        if result.outcome not in RIGHT or set(CHECKS[1:]) <= caught | false_alarms:
            continue
        alarms = _first_probe(runner, variation).alarms
        caught |= alarms - false_alarms
        if shown_on is None and (QUICK in alarms or runner.attempt(variation).result.outcome == "wrong"):
            shown_on = variation
    return caught, shown_on


def _first_probe(runner: Runner, variation: Variation) -> _Seen:
    """What a test sees that draws once. A refusal or a crash is no catch."""
    trial = runner.attempt(variation, probe=TYPICAL)
    alarms = {QUICK} if trial.result.outcome == "wrong" else set()
    if trial.verdict is not None:
        alarms |= {name for name in CHECKS[2:] if DETECTORS[name](trial)}
    return _Seen(trial.result, alarms)
