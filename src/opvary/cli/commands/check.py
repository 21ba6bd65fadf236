"""Say which of a model's calls work on the device, and what blocks the rest.

Captures the model, has ttnn validate every call on its mock device, and computes a sample on the best
available target: the matmuls and convolutions that do 99 % of the work, and three variations of each op.
--sample N takes N of each op, the largest first. With --decode, prefill and decode are counted separately.
"""

import argparse
import json
from dataclasses import replace

from opvary.capture import add_capture_options
from opvary.capture.options import refuse_capture_options
from opvary.reports.layout import Terminal, show
from opvary.runner.options import OPTIONS, RUNNER_OPTIONS, RunOptions, add_options


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="as for `opvary capture`, or a variation file")
    amount = parser.add_mutually_exclusive_group().add_argument
    amount("--all", action="store_true", help="compute every variation, not a sample")
    amount("--sample", type=OPTIONS["sample"]["type"], metavar="N", help="compute N variations of each op")
    add("--json", action="store_true", help="print the answer as JSON")
    add(
        "--dtype",
        choices=(*OPTIONS["dtype"]["choices"], "keep"),
        help="the dtype of floats (default: bfloat16); keep leaves the model's own",
    )
    add(
        "--strict", action="store_true", help="also fail on imprecise, unjudged, untested or unrecorded calls"
    )
    add_capture_options(parser)
    add_options(parser, (RUNNER_OPTIONS | {"report_dir"}) - {"dtype"})


def run(args: argparse.Namespace) -> int:
    from opvary.programs.check import VALIDATION_FOLDER, check_model
    from opvary.programs.check_report import write_summary

    if args.model.endswith(".json"):
        refuse_capture_options(args, "with a variation file, which is already captured")
    options = replace(RunOptions.from_namespace(args), dtype=None if args.dtype == "keep" else args.dtype)
    result = check_model(args.model, args, options, compute_all=args.all)
    if args.json:
        print(json.dumps({**result.answer, "target": result.target, "run": str(result.folder)}, indent=2))
    else:
        out = Terminal.for_stdout()
        write_summary(out, result.answer)
        if result.not_validated:
            out.line(f"ttnn validated nothing: {result.not_validated}.", "warn")
        if result.target != "dry" and any(row["target"] == "dry" for row in result.answer["blockers"]):
            validation = result.folder / VALIDATION_FOLDER
            out.line(f"The cases that are blocked on dry are in a run of their own: {validation}")
        if options.quick:
            out.line("With --quick each case ran on its first probe only, which misses many faults.", "warn")
        out.line(f"Target: {result.target} ({result.target_reason}). Stored in {result.folder}", "dim")
        show(out.text())
    return 0 if result.passes(strict=options.strict) else 1
