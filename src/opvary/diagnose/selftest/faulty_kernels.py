"""Run kernels that have a mistake in their logic as a user would, and record which checks catch each."""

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
    """The checks that caught one faulty kernel."""

    name: str
    caught_by: set[str]
    sound_failures: list[Result]  # cases that the sound kernel fails too, which prove nothing


class _ProbeOutcome(NamedTuple):
    result: Result
    alarms: set[str]  # the checks that reject the output


def faulty_kernels_in(source: Path) -> list[FaultyKernel]:
    """Load the faulty kernel in `source`, or else one from each of its subfolders."""
    files = list(source.glob(_VARIATIONS)) or sorted(source.glob(f"*/{_VARIATIONS}"))
    if not files:
        raise UserError(f"{source}: neither it nor a folder in it has a kernel with its {_VARIATIONS}")
    return [FaultyKernel(file.parent, sorted(load_variations([file]), key=cost)) for file in files]


def run_faulty_kernels(runner: Runner, faulty_kernels: list[FaultyKernel]) -> Iterator[Detection]:
    """Yield the checks that catch each faulty kernel.

    A check catches it if, on some variation, the check rejects this kernel and accepts the sound one.
    """
    sound_folders = runner.options.kernels
    sound = {
        case.id: _run_first_probe(runner, case) for faulty in faulty_kernels for case in faulty.variations
    }
    catches = []
    for faulty in faulty_kernels:
        runner.use_kernels((*sound_folders, str(faulty.folder)))
        catches.append(_run_faulty_kernel(runner, faulty, sound))
    runner.use_kernels(sound_folders)
    for faulty, (caught, failing_variation) in zip(faulty_kernels, catches, strict=True):
        results = [sound[case.id].result for case in faulty.variations]
        if failing_variation is not None:
            results.append(runner.attempt(failing_variation).result)
            if results[-1].outcome in RIGHT:
                caught.add("opvary")
        yield Detection(
            faulty.folder.name, caught, [result for result in results if result.outcome not in RIGHT]
        )


def _run_faulty_kernel(
    runner: Runner, faulty: FaultyKernel, sound: dict[str, _ProbeOutcome]
) -> tuple[set[str], Variation | None]:
    """Return the checks that catch it on the first probe, and the first variation wrong on any probe."""
    caught: set[str] = set()
    failing_variation = None
    for variation in faulty.variations:
        result, false_alarms = sound[variation.id]
        if result.outcome not in RIGHT or set(CHECKS[1:]) <= caught | false_alarms:
            continue
        alarms = _run_first_probe(runner, variation).alarms
        caught |= alarms - false_alarms
        if failing_variation is None and (
            QUICK in alarms or runner.attempt(variation).result.outcome == "wrong"
        ):
            failing_variation = variation
    return caught, failing_variation


def _run_first_probe(runner: Runner, variation: Variation) -> _ProbeOutcome:
    """Run only typical values, as an ordinary test does. A refusal or a crash raises no alarm."""
    trial = runner.attempt(variation, probe=TYPICAL)
    alarms = {QUICK} if trial.result.outcome == "wrong" else set()
    if trial.verdict is not None:
        alarms |= {name for name in CHECKS[2:] if DETECTORS[name](trial)}
    return _ProbeOutcome(trial.result, alarms)
