"""Write a script that shows a failed case with only torch and ttnn, confirm it, and draft the bug report.

RUN is a run's folder, whose options apply unless they are given again, or a variation file such as
`opvary explore` writes. The report goes beside the script, as Markdown, unless the kernel is
at fault and not ttnn. Nothing is sent anywhere.
Exit status: 0 if the script fails as the case does, 1 if not.
"""

from __future__ import annotations

import argparse
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from opvary.errors import UserError
from opvary.reports.layout import Terminal, show
from opvary.result import FAILING, Result, load_run
from opvary.runner.options import RunOptions, add_run_options
from opvary.triage.session import variation_of
from opvary.variation import Variation
from opvary.words import some

_Case = TypeVar("_Case", Result, Variation)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", type=Path, metavar="RUN", help="a run's folder, or a variation file")
    parser.add_argument("id", metavar="ID", help="the case's id, or enough of it")
    parser.add_argument("-o", "--output", type=Path, metavar="FILE", help="the script (default: ID.py)")
    parser.add_argument("--always-report", action="store_true", help="also where the kernel is the suspect")
    add_run_options(parser.add_argument)


def run(args: argparse.Namespace) -> int:
    if args.output and (
        args.output.suffix in (".md", ".safetensors") or (args.output.exists() and not args.output.is_file())
    ):
        raise UserError(f"{args.output}: name the script's file, as in -o fault.py")
    variation, options, outcome = _case(args)
    from opvary.repro import NothingToReproduce, reproduce

    out = Terminal.for_stdout()
    try:
        path = args.output or Path(f"{variation.id}.py")
        done = reproduce(variation, options, path, always_report=args.always_report)
    except NothingToReproduce as reason:
        out.line(f"{variation.id} is not reproduced: {reason}", "warn")
        show(out.text())
        return 1
    result = done.result
    out.line(f"{result.id} on {result.target}: {result.outcome}: {result.message}")
    out.line(f"The script: {done.said}")
    is_same = outcome in (None, result.outcome)
    if not is_same:
        out.line(f"It is not the run's failure, which was {outcome}.", "warn")
    elif not done.confirmed:
        out.line(
            "Not confirmed: the script does not fail as the case does. The fault may be in the kernel's "
            "own Python, or depend on what ran before.",
            "warn",
        )
    elif result.target == "model":
        out.line(
            "Confirmed against the model's stand-in for ttnn, so only predicted. Try sim or a card.", "good"
        )
    else:
        out.line("Confirmed: the script fails in the same way.", "good")
    if done.not_ttnns:
        out.line(f"Suspect the kernel: {done.not_ttnns}. No report against ttnn is drafted.", "warn")
    files = {"Script": done.script, "Its tensors": done.tensors, "Report": done.report}
    show(out.text() + "".join(f"{name}: {file}\n" for name, file in files.items() if file))
    return int(not (done.confirmed and is_same))


def _case(args: argparse.Namespace) -> tuple[Variation, RunOptions, str | None]:
    """With its outcome in the run, if there is a run."""
    if args.run.is_file() and args.run.name not in ("run.json", "results.jsonl"):
        from opvary.formats.variation_file import load_variations
        from opvary.ops import load_definitions

        options = RunOptions.from_namespace(args)
        for source in options.definitions:
            load_definitions(source)
        return replace(_chosen(load_variations([args.run]), args), models={}), options, None
    stored = load_run(args.run)
    result = _chosen(stored.results, args)
    if result.outcome not in (FAILING | {"imprecise"}) - {"error"}:
        raise UserError(f"{result.id}: its outcome is {result.outcome}, so there is no fault to reproduce")
    return variation_of(stored, result), RunOptions.restored(stored, vars(args)), result.outcome


def _chosen(cases: list[_Case], args: argparse.Namespace) -> _Case:
    # pytest's name for a case has its shapes after the id.
    found = [it for it in cases if it.id in args.id] or [it for it in cases if args.id in it.id]
    if not found:
        raise UserError(f"{args.run}: no case has the id {args.id!r}")
    best = [it for it in found if not isinstance(it, Result) or it.outcome in FAILING] or found
    if len(best) > 1:
        raise UserError(
            f"{args.run}: {len(found)} cases match {args.id!r}: {some((it.id for it in best), 5)}"
        )
    return best[0]
