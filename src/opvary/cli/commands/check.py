"""Say what in a model works, and what blocks the rest.

Captures the model, has ttnn validate every call on its mock device, and computes a sample on the best
target at hand: the products that do 99 % of the work, and three variations of each op. --sample N takes N of
each op, the heaviest first. With --decode, prefill and decode are sampled and counted apart.
"""

import argparse
import json
import math
import sys
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import Any

from opvary.capture import add_capture_options, capture_model
from opvary.capture.native.function import capture_function
from opvary.errors import UserError
from opvary.reports.layout import Terminal, show
from opvary.result import FAILING, Result
from opvary.result.reason import because
from opvary.result.store import INFO_FILE, check_run_folder, new_run_folder, point_latest_at
from opvary.runner.options import RunOptions, add_run_options
from opvary.variation import Variation, merge
from opvary.variation.tensor import BLOCK_FLOATS

# In multiply-adds: ten minutes of the simulator for one probe, and a few minutes of the model.
_WORK_LIMITS = {"sim": 3e10, "model": 1e12}
_CAPTURE_FILE = "variations.json"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="as for `opvary capture`, or a variation file")
    parser.add_argument("--all", action="store_true", help="compute every variation, not a sample")
    parser.add_argument("--json", action="store_true", help="print the answer as JSON")
    add_capture_options(parser)
    running = parser.add_argument_group("running")

    def add(flag: str, **more: Any) -> None:
        if flag == "--dtype":
            more |= {"choices": (*more["choices"], "keep"), "help": "of floats (default: bfloat16), or keep"}
        running.add_argument(flag, **more)

    add_run_options(add)


def run(args: argparse.Namespace) -> int:
    from opvary.api.running import run_batch
    from opvary.formats.variation_file import read_variation_file
    from opvary.ops import load_definitions
    from opvary.reports import check
    from opvary.runner.kernel_index import kernel_ops
    from opvary.runner.selection import sample_by_work
    from opvary.targets.choice import choose, obstacle

    options = replace(RunOptions.from_namespace(args), dtype=None if args.dtype == "keep" else args.dtype)
    if options.report_dir:
        was_cut_short = Path(options.report_dir, "dry", INFO_FILE).is_file()  # so the capture is ours
        check_run_folder(Path(options.report_dir), *([] if was_cut_short else [_CAPTURE_FILE]))
    target, reason = choose(options.target, options.arch)
    for source in options.definitions:
        load_definitions(source)
    if args.model.endswith(".json"):
        captured = read_variation_file(Path(args.model))
    elif args.model.startswith("ttnn:"):
        captured = capture_function(args.model, args, options.device_params)
    else:  # a capture has no block floats, which the run then makes of bfloat16
        with redirect_stdout(sys.stderr):  # a model may print
            captured = capture_model(args.model, args, None if args.dtype in BLOCK_FLOATS else args.dtype)
    variations = merge(replace(it, models={captured.model: it.calls}) for it in captured.variations)
    if not variations:
        raise UserError(f"{args.model}: it makes no call, so there is nothing to check")
    folder = Path(options.report_dir) if options.report_dir else new_run_folder(target)
    captured.save(folder / _CAPTURE_FILE)
    if not options.report_dir:
        point_latest_at(folder)

    def results_on(where: str, cases: list[Variation], place: Path) -> dict[str, Result]:
        stored = run_batch(cases, replace(options, target=where), place)
        if lost := next((it for it in stored.results if it.has("device_lost")), None):
            raise UserError(f"{lost.message}. See `opvary doctor`; what did run is in {place}")
        return {result.id: result for result in stored.results}

    not_validated = (
        "--in-process can hold only one target" if options.in_process else obstacle("dry", options.arch)
    )
    if target == "dry" or not not_validated:
        validated = results_on("dry", variations, folder if target == "dry" else folder / "dry")
    else:
        validated = _without_kernel(variations, set(kernel_ops(options.kernel_folders)), target)
    computed = {}
    if target != "dry":
        stopped = {
            name for name, it in validated.items() if it.outcome in (*FAILING, "no_kernel", "fallback")
        }
        open_cases = [it for it in variations if it.id not in stopped]
        limit = _WORK_LIMITS.get(target, math.inf)
        chosen = variations if args.all else sample_by_work(open_cases, options.sample, limit)
        computed = results_on(target, chosen, folder)

    findings = [check.finding(it, validated.get(it.id), computed.get(it.id)) for it in variations]
    answer = check.summary(captured.model, findings, captured.about)
    if args.json:
        print(json.dumps({**answer, "target": target, "run": str(folder)}, indent=2))
    else:
        out = Terminal.for_stdout()
        check.write_summary(out, answer)
        if not_validated and target != "dry":
            out.line(f"ttnn validated nothing: {not_validated}.", "warn")
        if options.quick:
            out.line("With --quick each case ran on its first probe only, which misses many faults.", "warn")
        out.line(f"Target: {target} ({reason}). Stored in {folder}", "dim")
        show(out.text())
    untested = answer["untested"]["variations"]
    is_unknown = answer["errors"] or answer["stopped"] or untested == len(variations)
    is_strict_failure = options.strict and (answer["imprecise"] or answer["unjudged"] or untested)
    return int(bool(answer["blockers"] or is_unknown or is_strict_failure))


def _without_kernel(variations: list[Variation], ops: set[str], target: str) -> dict[str, Result]:
    from opvary.ops import functional_form

    return {
        it.id: Result.of(it, target, "no_kernel", reasons=[because("no_kernel", op=it.op)])
        for it in variations
        if not it.incomplete and not it.is_native and not {it.op, functional_form(it.op)} & ops
    }
