"""Say which of a model's calls work on the device, or which line of a ttnn program spoils its answer.

  opvary check torchvision:resnet18
  opvary check ttnn:port.py:run
  opvary check -- pytest tests/test_port.py

On the simulator or a card, a ttnn function or a command runs as it is written. Each call is judged on the
program's own tensors, and compared with the torch reference that the program computes.

Any other model is captured, ttnn validates every call on its mock device, and a sample is computed on the best
available target: the matmuls and convolutions that do 99 % of the work, and three variations of each op.
--sample N takes N of each op, the largest first. With --decode, prefill and decode are counted separately.
"""

import argparse
import json
from dataclasses import replace

from opvary.capture import add_capture_options
from opvary.capture.options import refuse_capture_options
from opvary.errors import UserError
from opvary.reports.layout import Terminal, show
from opvary.runner.options import OPTIONS, RUNNER_OPTIONS, RunOptions, add_options, refuse_options, seconds


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "model",
        nargs="?",
        metavar="MODEL",
        help="as for `opvary capture`, a variation file, or -- COMMAND ...",
    )
    amount = parser.add_mutually_exclusive_group().add_argument
    amount("--all", action="store_true", help="compute every variation or call, with no sample and no budget")
    amount("--sample", type=OPTIONS["sample"]["type"], metavar="N", help="compute N variations of each op")
    add(
        "--budget",
        type=seconds,
        metavar="S",
        help="seconds of the simulator for a program, after which the rest is sampled (default: 600)",
    )
    add("--json", action="store_true", help="print the answer as JSON")
    add(
        "--dtype",
        choices=(*OPTIONS["dtype"]["choices"], "keep"),
        help="the dtype of floats (default: bfloat16); keep leaves the model's own",
    )
    add(
        "--strict",
        action="store_true",
        help="also fail on hazards, and on imprecise, unjudged, untested or unrecorded calls",
    )
    parser.set_defaults(command=[])
    add_capture_options(parser)
    add_options(parser, (RUNNER_OPTIONS | {"report_dir"}) - {"dtype"})


def run(args: argparse.Namespace) -> int:
    from opvary.programs.check import VALIDATION_FOLDER, check_model
    from opvary.programs.check_report import write_summary
    from opvary.programs.live.answer import write_live_answer

    if bool(args.model) == bool(args.command):
        raise UserError(
            "give a model or a command, as in `check ttnn:port.py:run` or `check -- python port.py`"
        )
    if args.all:
        refuse_options(args, ["budget"], "with --all, which has no budget")
    if args.command:
        refuse_capture_options(args, "with a command", used=("--name",))
    elif args.model.endswith(".json"):
        refuse_capture_options(args, "with a variation file, which is already captured")
    options = replace(RunOptions.from_namespace(args), dtype=None if args.dtype == "keep" else args.dtype)
    result = check_model(args.model or args.command, args, options, compute_all=args.all, budget=args.budget)
    status = 0 if result.passes(strict=options.strict) else 1
    if args.json:
        print(json.dumps({**result.answer, "target": result.target, "run": str(result.folder)}, indent=2))
        return status
    out = Terminal.for_stdout()
    if result.conclusion:
        write_live_answer(out, result.answer, result.conclusion, result.folder)
    else:
        write_summary(out, result.answer)
        if result.not_validated:
            out.line(f"ttnn validated nothing: {result.not_validated}.", "warn")
        if result.target != "dry" and any(row["target"] == "dry" for row in result.answer["blockers"]):
            validation = result.folder / VALIDATION_FOLDER
            out.line(f"The cases that are blocked on dry are in a run of their own: {validation}")
        if options.quick:
            out.line("With --quick each case ran on its first probe only, which misses many faults.", "warn")
    if status and result.passes(strict=False):
        out.line("--strict fails the check, since a call is a hazard, imprecise or not checked.", "bad")
    out.line(f"Target: {result.target} ({result.target_reason}). Stored in {result.folder}", "dim")
    show(out.text())
    return status
