"""Test the verdict itself: run faulty kernels, inject faults into working ones, and count what it catches.

PCC and torch.testing.assert_close judge the same outputs. False alarms are counted on sound results that
were recorded from the simulator. Kernels run on the `model` target unless --target names another.
"""

import argparse
import json
from dataclasses import replace
from pathlib import Path

from opvary.errors import UserError
from opvary.files import Output
from opvary.runner.options import PRECISION_OPTIONS, RUNNER_OPTIONS, RunOptions, add_options, refuse_options

_PARTS = ("kernels", "injected", "sound")
_OPTIONS = RUNNER_OPTIONS - {"quick", "no_retry", "compile", "mesh"}


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--json", action="store_true", help="print the counts as JSON")
    add("--only", choices=_PARTS, action="append", help="run only this part; repeatable")
    about = "run only these faulty kernels: a folder with a kernel and variations.json, or a folder of those"
    add("--faulty", type=Path, metavar="DIR", help=about)
    add(
        "--record",
        type=Path,
        metavar="FILE",
        help="record the sound results to FILE instead, by default on sim",
    )
    add("--sound", type=Path, metavar="FILE", help="use this recording instead of the bundled one")
    add_options(parser, _OPTIONS)


def run(args: argparse.Namespace) -> int:
    from opvary.diagnose.selftest import sound
    from opvary.diagnose.selftest.counts import DetectionCounts
    from opvary.diagnose.selftest.faulty_kernels import FAULTY_KERNELS, faulty_kernels_in, run_faulty_kernels
    from opvary.diagnose.selftest.injection import inject_faults, injection_cases
    from opvary.reports.layout import Terminal, show
    from opvary.runner.runner import Runner
    from opvary.targets.choice import choose_target

    options = replace(
        RunOptions.from_namespace(args), target=args.target or ("sim" if args.record else "model")
    )
    if options.target == "dry":
        raise UserError("selftest needs values, and dry computes none; use --target model, sim or card")
    options.check_target(choose_target(options.target, options.arch)[0])
    if args.record:
        refuse_options(args, ("json", "only", "faulty", "sound"), "with --record")
        refuse_options(
            args, (*PRECISION_OPTIONS, "observed", "repeat"), "with --record, which records the defaults"
        )
        return _record(options, Output(args.record, sound.RECORDING_FILE))
    parts = set(args.only or (["kernels"] if args.faulty else _PARTS))
    if "kernels" not in parts:
        refuse_options(args, ["faulty"], "without --only kernels")
    if "sound" not in parts:
        refuse_options(args, ["sound"], "without --only sound")
    if parts == {"sound"}:
        refuse_options(args, _OPTIONS, "with --only sound, which runs nothing")
    counts = DetectionCounts()
    faulty_kernels = faulty_kernels_in(args.faulty or FAULTY_KERNELS) if "kernels" in parts else []
    source, trials = sound.replay_recording(args.sound or sound.RECORDING) if "sound" in parts else ("", [])
    for trial in trials:
        counts.add_sound(trial)
    with Runner(options) as runner:
        for subject in injection_cases() if "injected" in parts else ():
            for fault, trial in inject_faults(runner, subject):
                counts.add_injected(fault, trial)
        for finding in run_faulty_kernels(runner, faulty_kernels):
            counts.add_faulty_kernel(finding)
    terminal = Terminal.for_stdout()
    counts.write(terminal, runner.options.target, source)
    about = {"target": runner.options.target, "sound_source": source}
    show(json.dumps(about | counts.to_json(), indent=2) + "\n" if args.json else terminal.text())
    return 0 if counts.is_good else 1


def _record(options: RunOptions, output: Output) -> int:
    from opvary.diagnose.selftest.sound import record
    from opvary.runner.device import DeviceLost
    from opvary.runner.runner import Runner
    from opvary.runner.trial import Trial

    def report(trial: Trial) -> None:
        print(trial.result.outcome, trial.result.variation(), trial.result.message, flush=True)

    try:
        with Runner(options) as runner:
            print(f"Recorded {record(runner, output, report)} results in {output}")
    except DeviceLost as error:
        raise UserError(f"the device was lost: {error}") from None
    return 0
