"""Run any command so that ttnn opens a chosen target, and record its ttnn calls if asked.

  opvary exec --target sim -- python model.py
  opvary exec --target dry --capture calls.json -- pytest tests/

Every Python process that the command starts is included. The exit status is the command's.
"""

import argparse
import sys
from pathlib import Path

from opvary.capture.ttnn_calls.command import run_command
from opvary.capture.ttnn_calls.journal import CallCounter
from opvary.data.mesh import parse_mesh
from opvary.errors import UserError
from opvary.files import Output
from opvary.inputs.variation_file import VARIATION_FILE, VariationFile
from opvary.runner.options import OPTIONS, RunOptions
from opvary.targets import TARGETS
from opvary.targets.choice import choose_target
from opvary.targets.stack import default_chip


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--target",
        choices=("auto", *TARGETS),
        default="auto",
        help="where to run; auto picks the first available of card, sim and model",
    )
    add("--arch", **OPTIONS["arch"])
    add("--board", **OPTIONS["board"]).help = "the board that sim and dry stand for (default p150 or n150)"
    add(
        "--mesh", **OPTIONS["mesh"]
    ).help = "let the command open a mesh of this shape, by default of Wormholes"
    add("--capture", type=Path, metavar="FILE", help="write the command's ttnn calls to this variation file")
    add("--name", metavar="NAME", help="the model's name in that file (default: the file's name)")
    add("--compile", action="store_true", help="on the dry target, also compile each call's device kernels")
    add("words", nargs=argparse.REMAINDER, metavar="-- COMMAND ...")


def run(args: argparse.Namespace) -> int:
    words = args.words[1:] if args.words[:1] == ["--"] else args.words
    if not words:
        raise UserError("give a command, as in: opvary exec --target sim -- python model.py")
    if args.name and not args.capture:
        raise UserError("--name is used only with --capture")
    # Any word of the command may name a file that it reads.
    inputs = [*words, *(word.partition("=")[2] for word in words)]
    output = args.capture and Output(args.capture, VARIATION_FILE, inputs=inputs)
    mesh = parse_mesh(args.mesh) if args.mesh else None
    arch = args.arch or default_chip(args.board, is_mesh=mesh is not None)
    target, reason = choose_target(args.target, arch, mesh)
    RunOptions(board=args.board, compile=args.compile).check_target(target)
    print(f"opvary: target {target} ({reason})", file=sys.stderr)

    def file_of(counter: CallCounter, *, has_ended: bool) -> VariationFile:
        return VariationFile(
            args.name or args.capture.stem, counter.variations(), counter.header(has_ended=has_ended)
        )

    save = (lambda tally: file_of(tally, has_ended=False).save(output)) if output else None
    ending = run_command(words, target, arch, mesh, board=args.board, on_calls=save, compiles=args.compile)
    if output:
        for warning in ending.counter.warnings():
            print(f"opvary: warning: {warning}", file=sys.stderr)
        file = file_of(ending.counter, has_ended=True)
        if file.save(output):
            print(f"{output}: {file.summary()}", file=sys.stderr)
    return ending.status
