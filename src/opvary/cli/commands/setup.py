"""Install ttnn's compiler (SFPI) and simulator (ttsim).

Without options, both are downloaded from Tenstorrent's releases and verified. With --sfpi or --ttsim,
those local copies are used and nothing is downloaded. They go under OPVARY_HOME.
"""

import argparse
from pathlib import Path

from opvary.errors import UserError
from opvary.targets.stack import CHIPS


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--sfpi", type=Path, metavar="DIR", help="use this unpacked SFPI folder")
    parser.add_argument("--ttsim", type=Path, metavar="FILE", help="use this simulator library")
    parser.add_argument(
        "--ttsim-tag", metavar="TAG", help="the ttsim release to download, or the release of FILE"
    )
    parser.add_argument(
        "--arch", choices=CHIPS, help="the simulator's chip (default: FILE's own, or blackhole)"
    )


def run(args: argparse.Namespace) -> int:
    from opvary.targets.install import adopt_stack, download_stack

    if args.sfpi and not args.ttsim and (args.arch or args.ttsim_tag):
        option = "--arch" if args.arch else "--ttsim-tag"
        raise UserError(
            f"{option} chooses a simulator, and --sfpi alone installs none; "
            f"add --ttsim FILE, or run `opvary setup {option} ...` afterwards"
        )
    if args.sfpi or args.ttsim:
        adopt_stack(args.sfpi, args.ttsim, args.arch, args.ttsim_tag)
    else:
        download_stack(args.arch or "blackhole", args.ttsim_tag)
    print("Run `opvary doctor` to see which targets work.")
    return 0
