"""Test the verdict itself: run faulty kernels, inject faults into working ones, and count what it catches.

PCC and torch.testing.assert_close judge the same outputs. False alarms are counted on sound results that
were recorded from the simulator. Kernels run on the model unless --target names another.
"""

import argparse
import json
from dataclasses import replace
from pathlib import Path

from opvary.errors import UserError
from opvary.files import bundled
from opvary.runner.options import RunOptions, add_run_options

_PARTS = ("kernels", "injected", "sound")


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--json", action="store_true", help="print the counts as JSON")
    add("--only", choices=_PARTS, action="append", help="run only this part; repeatable")
    about = (
        "run only these faulty kernels: a folder with a kernel and its variations.json, or a folder of such"
    )
    add("--faulty", type=Path, metavar="DIR", help=about)
    add("--record", type=Path, metavar="FILE", help="only record the sound results again, by default on sim")
    add("--sound", type=Path, metavar="FILE", help="use this recording instead of the bundled one")
    add_run_options(parser.add_argument_group("run options").add_argument)


def run(args: argparse.Namespace) -> int:
    from opvary.reports.layout import Terminal, show
    from opvary.runner.runner import Runner
    from opvary.selftest import sound
    from opvary.selftest.injection import injected, subjects
    from opvary.selftest.mistakes import findings, mistakes_in
    from opvary.selftest.tally import Tally

    options = replace(
        RunOptions.from_namespace(args), target=args.target or ("sim" if args.record else "model")
    )
    if options.target == "dry":
        raise UserError("selftest needs values, and dry computes none; use --target model, sim or card")
    if args.record:
        return _record(options, args.record)
    tally = Tally()
    parts = args.only or (["kernels"] if args.faulty else _PARTS)
    mistakes = mistakes_in(args.faulty or bundled("faulty-kernels")) if "kernels" in parts else []
    source, trials = sound.replayed(args.sound or sound.RECORDING) if "sound" in parts else ("", [])
    for trial in trials:
        tally.add_sound(trial)
    with Runner(options) as runner:
        for subject in subjects() if "injected" in parts else ():
            for fault, trial in injected(runner, subject):
                tally.add_injected(fault, trial)
        for finding in findings(runner, mistakes):
            tally.add_mistake(finding)
    terminal = Terminal.for_stdout()
    tally.write(terminal, runner.options.target, source)
    about = {"target": runner.options.target, "sound_source": source}
    show(json.dumps(about | tally.to_json(), indent=2) + "\n" if args.json else terminal.text())
    return 0 if tally.is_good else 1


def _record(options: RunOptions, path: Path) -> int:
    from opvary.runner.device import DeviceLost
    from opvary.runner.runner import Runner
    from opvary.runner.trial import Trial
    from opvary.selftest.sound import record

    def report(trial: Trial) -> None:
        print(trial.result.outcome, trial.result.variation(), trial.result.message, flush=True)

    if options.dtype or options.settings:
        raise UserError(
            "--record takes no --dtype and no compute settings: a recording is of ttnn's defaults"
        )
    if path.is_dir() or not path.parent.is_dir():
        raise UserError(f"{path}: cannot be written: name a file in a folder that exists")
    try:
        with Runner(options) as runner:
            print(f"Wrote {record(runner, path, report)} results to {path}")
    except DeviceLost as error:
        raise UserError(f"the device was lost: {error}") from None
    return 0
