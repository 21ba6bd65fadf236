"""Say which targets work on this machine, and the next step for each that does not."""

import argparse

from opvary.diagnose.doctor import check_machine
from opvary.targets.stack import CHIPS


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--arch", choices=CHIPS, help="check sim and dry only for this chip (default: both)")
    parser.add_argument("--quick", action="store_true", help="only check the files; open no device")


def run(args: argparse.Namespace) -> int:
    is_sound = check_machine([args.arch] if args.arch else list(CHIPS), open_devices=not args.quick)
    return 0 if is_sound else 1
