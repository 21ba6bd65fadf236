"""Run a whole model through the kernels, with its weights, and say what the errors do to its output.

Each op is fed the device's own earlier outputs. With --goal-pcc, finds the cheapest settings for each
layer that reach the goal, and writes them as a plan.
"""

import argparse
import json
import sys
from contextlib import redirect_stdout
from pathlib import Path

from opvary.capture.options import add_model_options
from opvary.errors import UserError
from opvary.files import write_text
from opvary.result.store import new_run_folder, point_latest_at
from opvary.runner.options import RunOptions, add_run_options, correlation, count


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
        help="an input, through the model's own preprocessing; repeatable",
    )
    add(
        "--prompt",
        action="append",
        default=[],
        metavar="TEXT",
        help="an input, through its tokenizer; repeatable",
    )
    add("--tokens", type=count, default=8, metavar="N", help="how many to generate from a prompt (default 8)")
    add(
        "--inputs-from",
        metavar="FILE.py:FUNCTION",
        help="a function that returns an input, or a list of them",
    )
    add("--weights", choices=("pretrained", "random"), default="pretrained", help="of a library's model")
    add_model_options(add)
    add("--goal-pcc", type=correlation, metavar="X", help="find the cheapest plan that reaches this PCC")
    add("--plan", type=Path, metavar="FILE", help="apply these settings for each layer, and search for none")
    add("--json", action="store_true", help="print the answer as JSON")
    add_run_options(parser.add_argument_group("running").add_argument)


def run(args: argparse.Namespace) -> int:
    from opvary.impact.examples import loaded
    from opvary.impact.page import PAGE_FILE, impact_html
    from opvary.impact.plans import read_plan
    from opvary.impact.progress import metered
    from opvary.impact.study import study
    from opvary.impact.wording import write_answer
    from opvary.ops import load_definitions
    from opvary.reports import write_reports
    from opvary.reports.layout import Terminal, show
    from opvary.targets.choice import choose

    options = RunOptions.from_namespace(args)
    target, reason = choose(options.target, options.arch)
    if target == "dry":
        raise UserError("impact needs values, and dry computes none; choose model, sim or card")
    plan = read_plan(args.plan) if args.plan else None
    for source in options.definitions:
        load_definitions(source)
    folder = Path(options.report_dir) if options.report_dir else new_run_folder(target)
    with redirect_stdout(sys.stderr), loaded(args) as model, metered() as meter:  # models print
        answer, stored = study(model, options, folder, meter, plan, args.goal_pcc)
    as_json = json.dumps(answer.to_json(), indent=1) + "\n"
    write_text(folder / "impact.json", as_json)
    write_text(folder / PAGE_FILE, impact_html(answer, stored))
    write_reports(stored, folder)
    if not options.report_dir:
        point_latest_at(folder)
    out = Terminal.for_stdout()
    write_answer(out, answer)
    out.gap()
    out.line(f"Target: {target} ({reason}). Every layer, and the plot: {folder / PAGE_FILE}", "dim")
    show(as_json if args.json else out.text())
    is_strict_failure = options.strict and (
        answer.host_calls or any(it.outcome != "pass" for it in answer.layers)
    )
    is_goal_missed = args.goal_pcc is not None and not answer.reached
    return int(bool(answer.has_findings or is_strict_failure or is_goal_missed))
