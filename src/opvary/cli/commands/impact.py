"""Run a whole model through the kernels, with its weights, and say what the errors do to its output.

Each op is fed the device's own earlier outputs. With --goal-pcc, finds the cheapest settings for each
layer that reach the goal, and writes them as a plan.
"""

import argparse
import sys
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path

from opvary.capture.options import add_model_options
from opvary.runner.options import (
    DEVICE_OPTIONS,
    KERNEL_OPTIONS,
    PRECISION_OPTIONS,
    RunOptions,
    add_options,
    correlation,
    count,
)

# The other case options control random inputs, and here the model supplies real ones.
_OWN_CASE_OPTIONS = {"max_elements", "min_pcc", "repeat"}


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="torchvision:NAME, timm:NAME, hf:NAME or FILE.py:FUNCTION")
    add(
        "--image",
        action="extend",
        nargs="+",
        default=[],
        type=Path,
        metavar="FILE",
        help="an input image, which goes through the model's preprocessing; repeatable",
    )
    add(
        "--prompt",
        action="append",
        default=[],
        metavar="TEXT",
        help="an input text, which goes through the model's tokenizer; repeatable",
    )
    add("--tokens", type=count, metavar="N", help="how many tokens to generate from a prompt (default 8)")
    add(
        "--inputs-from",
        metavar="FILE.py:FUNCTION",
        help="a function that returns an input, or a list of them",
    )
    add(
        "--weights",
        choices=("pretrained", "random"),
        help="the weights of a library model (default pretrained)",
    )
    add_model_options(add)
    add("--goal-pcc", type=correlation, metavar="X", help="find the cheapest plan that reaches this PCC")
    add(
        "--plan",
        type=Path,
        metavar="FILE",
        help="apply this plan's settings to each layer instead of searching",
    )
    add(
        "--strict",
        action="store_true",
        help="also fail if the answer changes, a layer does not pass, or a call runs on the host",
    )
    add("--json", action="store_true", help="print the answer as JSON")
    add_options(
        parser,
        (DEVICE_OPTIONS - {"mesh"}) | KERNEL_OPTIONS | PRECISION_OPTIONS | _OWN_CASE_OPTIONS | {"report_dir"},
    )


def run(args: argparse.Namespace) -> int:
    from opvary.programs.impact.analysis import analyze
    from opvary.programs.impact.model import ModelOptions
    from opvary.programs.impact.report import PAGE_FILE, write_answer
    from opvary.reports.layout import Terminal, show
    from opvary.targets.choice import choose_target

    model_options = ModelOptions.from_namespace(args)
    options = RunOptions.from_namespace(args)
    target, reason = choose_target(options.target, options.arch)
    with redirect_stdout(sys.stderr):  # what the model prints is not part of the answer
        answer = analyze(model_options, replace(options, target=target), args.plan, args.goal_pcc)
    out = Terminal.for_stdout()
    write_answer(out, answer)
    out.gap()
    out.line(f"Target: {target} ({reason}). Per-layer report and plot: {Path(answer.run, PAGE_FILE)}", "dim")
    show(answer.to_json() if args.json else out.text())
    missed_goal = args.goal_pcc is not None and not answer.reached
    return int(answer.has_findings or missed_goal or (args.strict and answer.has_strict_findings))
