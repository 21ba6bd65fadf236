"""Running a case with its ttnn calls recorded, then writing and confirming its script."""

from __future__ import annotations

import json
import tempfile
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from opvary.errors import UserError
from opvary.files import read_text, write_text
from opvary.ops.cost import cost
from opvary.repro.blame import against_the_kernel
from opvary.repro.confirm import Ending, run_script
from opvary.repro.files import Files
from opvary.repro.report import bug_report
from opvary.repro.script import Script, write_script
from opvary.result import Result, RunInfo
from opvary.runner.device import Crew
from opvary.runner.limits import default_timeout
from opvary.runner.options import RunOptions
from opvary.runner.provenance import describe_run
from opvary.runner.runner import Runner
from opvary.runner.supervisor import Supervisor
from opvary.runner.trial import Trial
from opvary.runner.worker.script import JOURNAL, Event
from opvary.runner.worker.script_source import Unrecordable
from opvary.targets.stack import CHIPS
from opvary.variation import Variation

REPRODUCIBLE = ("wrong", "imprecise", "rejected", "out_of_memory", "crash", "hang")


class NothingToReproduce(Exception):
    """The case does not fail now, or not through calls that a script can make."""


@dataclass(frozen=True)
class Reproduction:
    result: Result  # of the case, run just now
    script: Path
    report: Path | None
    confirmed: bool  # the script failed in the same way
    said: str  # how the script ended
    tensors: Path | None = None  # the file that the script reads, where they are too large for it
    not_ttnns: str | None = None  # why the kernel is the suspect, and not ttnn


@dataclass(frozen=True)
class _Tried:
    script: Script
    info: RunInfo
    said: str
    confirmed: bool


def reproduce(
    variation: Variation,
    options: RunOptions,
    path: Path,
    supervisor: Supervisor | None = None,
    *,
    always_report: bool = True,
) -> Reproduction:
    """Write the script at `path` and the report beside it. Raises `NothingToReproduce`.

    Where the kernel is the suspect, the report is about the kernel, and only written with `always_report`.
    """
    files = Files.claimed(path)
    isolated = replace(options, in_process=False, repeat=1)
    with (
        tempfile.TemporaryDirectory(prefix="opvary-") as evidence,
        Runner(isolated, Crew(evidence=Path(evidence)), supervisor) as runner,
    ):
        trial = runner.attempt(variation, record_script=True)
        events, journal = trial.reply.script, Path(evidence, variation.id, JOURNAL)
        if events is None and journal.is_file():
            events = [tuple(json.loads(line)) for line in read_text(journal).splitlines()]
        tried = _written(variation, trial, events or [], runner, files)
        kernel = runner.kernel_at_hand(variation.op)
    is_users, confirmed = bool(kernel and kernel.is_users), tried.confirmed
    on_its_chip = (
        replace(runner.options, arch=tried.info.chip) if tried.info.chip in CHIPS else runner.options
    )
    doubt = against_the_kernel(trial, on_its_chip, is_users=is_users, confirmed=confirmed)
    # An earlier report against ttnn must not stay beside this script.
    if is_reported := always_report or not doubt or files.report.exists():
        text = bug_report(
            trial, tried.script, path.name, tried.info, tried.said, confirmed=confirmed, doubt=doubt
        )
        write_text(files.report, text)
    tensors = files.tensors if tried.script.apart else None
    return Reproduction(
        trial.result, path, files.report if is_reported else None, confirmed, tried.said, tensors, doubt
    )


def _written(variation: Variation, trial: Trial, events: list[Event], runner: Runner, files: Files) -> _Tried:
    options = runner.options
    result = trial.result
    if result.outcome in ("not_run", "no_kernel", "error", "incomplete"):
        raise UserError(f"{variation.id} cannot be run here: {result.message}")
    if result.outcome not in REPRODUCIBLE:
        why = f": {result.message}" if result.message else ""
        raise NothingToReproduce(f"run by itself on {options.target}, its outcome is {result.outcome}{why}")
    info = describe_run(options)
    info.chip = runner.device.chip
    timeout = options.case_timeout or default_timeout(options.target, cost(variation))
    try:
        write = partial(write_script, trial, events, options, info, timeout)
        short, script = write(trimmed=not variation.is_native), write()
    except Unrecordable as error:
        raise NothingToReproduce(
            f"its outcome is {result.outcome}, but no script can show it: {error}"
        ) from None

    def tried(script: Script) -> Ending:
        files.write(script)
        return run_script(files.script, runner.device, timeout)

    ending = tried(short)
    # Without a call that worked in place, the values would be wrong too. So its figures must be the same.
    if ending.is_like(result, short.said) and short.said in ending.said:
        script = short
    elif short != script:
        ending = tried(script)
    return _Tried(script, info, ending.said, ending.is_like(result, script.said))
