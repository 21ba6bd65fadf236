"""Run any command so that ttnn opens a chosen target, and record its ttnn calls if asked.

  opvary exec --target sim -- python model.py
  opvary exec --target dry --capture calls.json -- pytest tests/

Every Python process that the command starts is included. The exit status is the command's.
"""

import argparse
import sys
from pathlib import Path

from opvary.capture.native.command import run_command
from opvary.capture.native.tally import Tally
from opvary.errors import UserError
from opvary.formats.variation_file import VariationFile
from opvary.targets import TARGETS
from opvary.targets.choice import choose
from opvary.targets.stack import CHIPS


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--target", choices=("auto", *TARGETS), default="auto", help="auto takes card, else sim, else model")
    add("--arch", choices=tuple(CHIPS), default="blackhole", help="the chip for sim and dry")
    add("--capture", type=Path, metavar="FILE", help="write the command's ttnn calls to this variation file")
    add("--name", metavar="NAME", help="the model's name in that file (default: the file's)")
    add("--compile", action="store_true", help="on dry, also compile each call's device kernels")
    add("words", nargs=argparse.REMAINDER, metavar="-- COMMAND ...")


def run(args: argparse.Namespace) -> int:
    words = args.words[1:] if args.words[:1] == ["--"] else args.words
    if not words:
        raise UserError("give a command, as in: opvary exec --target sim -- python model.py")
    if args.capture and args.capture.is_dir():
        raise UserError(f"{args.capture}: is a folder; --capture takes the file to write")
    target, reason = choose(args.target, args.arch)
    print(f"opvary: target {target} ({reason})", file=sys.stderr)

    def save(tally: Tally) -> VariationFile:
        file = VariationFile(args.name or args.capture.stem, tally.variations(), tally.about())
        file.save(args.capture)
        return file

    ending = run_command(words, target, args.arch, on_calls=args.capture and save, compiles=args.compile)
    if args.capture:
        for remark in ending.tally.remarks():
            print(f"opvary: warning: {remark}", file=sys.stderr)
        if len(ending.tally) or not ending.status:  # a command that failed at once replaces no file
            print(f"{args.capture}: {save(ending.tally).summary()}", file=sys.stderr)
    return ending.status
