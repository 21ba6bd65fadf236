"""Kernels with a mistake in their logic, run as a user's would be: whole, on ordinary variations."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from opvary.errors import UserError
from opvary.formats.variation_file import load_variations
from opvary.ops.cost import cost
from opvary.result import RIGHT, TYPICAL, Result
from opvary.runner.runner import Runner
from opvary.selftest.detectors import DETECTORS
from opvary.variation import Variation

QUICK = "opvary --quick"
CHECKS = ("opvary", QUICK, *(name for name in DETECTORS if name != "opvary"))
_VARIATIONS = "variations.json"


@dataclass(frozen=True)
class Mistake:
    folder: Path
    variations: list[Variation]  # the cheapest first


@dataclass(frozen=True)
class Finding:
    name: str
    caught_by: set[str]
    spoilt: list[Result]  # of the sound kernel, where that is not right either


def mistakes_in(source: Path) -> list[Mistake]:
    """The folder itself if it holds variations, or else each of its folders that does."""
    files = list(source.glob(_VARIATIONS)) or sorted(source.glob(f"*/{_VARIATIONS}"))
    if not files:
        raise UserError(f"{source}: neither it nor a folder in it has a kernel with its {_VARIATIONS}")
    return [Mistake(file.parent, sorted(load_variations([file]), key=cost)) for file in files]


def findings(runner: Runner, mistakes: list[Mistake]) -> Iterator[Finding]:
    """A check catches a mistake if, on some variation, it rejects that kernel and accepts the sound one."""
    sound_folders = runner.options.kernels
    sound = {it.id: _alarms(runner, it) for mistake in mistakes for it in mistake.variations}
    for mistake in mistakes:
        runner.use_kernels((*sound_folders, str(mistake.folder)))
        caught: set[str] = set()
        for variation in mistake.variations:
            result, false_alarms = sound[variation.id]
            if result.outcome in RIGHT and set(CHECKS) - caught - false_alarms:
                caught |= _alarms(runner, variation, probing="opvary" not in caught)[1] - false_alarms
        results = (sound[it.id][0] for it in mistake.variations)
        yield Finding(mistake.folder.name, caught, [it for it in results if it.outcome not in RIGHT])
    runner.use_kernels(sound_folders)


def _alarms(runner: Runner, variation: Variation, *, probing: bool = True) -> tuple[Result, set[str]]:
    """The other checks see the first probe, as in a test that draws once. A refusal or a crash is no catch."""
    first = runner.attempt(variation, probe=TYPICAL)
    result = runner.attempt(variation).result if probing and first.result.outcome in RIGHT else first.result
    alarms = {name for name, it in (("opvary", result), (QUICK, first.result)) if it.outcome == "wrong"}
    if first.verdict is not None:
        alarms |= {name for name, is_alarmed in DETECTORS.items() if name != "opvary" and is_alarmed(first)}
    return result, alarms
