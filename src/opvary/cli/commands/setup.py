"""Install ttnn's compiler (SFPI) and simulator (ttsim).

Without options, both are downloaded from Tenstorrent's releases and verified. With --sfpi or --ttsim,
those local copies are adopted and nothing is downloaded. They go under OPVARY_HOME.
"""

import argparse
from pathlib import Path

from opvary.errors import UserError
from opvary.targets.choice import missing_ttnn, obstacle, warn_of_mismatch
from opvary.targets.fitness import compiler_problem
from opvary.targets.stack import CHIPS, Ttnn, simulator_library


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--sfpi", type=Path, metavar="DIR", help="adopt this unpacked SFPI")
    parser.add_argument("--ttsim", type=Path, metavar="FILE", help="adopt this simulator library")
    parser.add_argument("--ttsim-tag", metavar="TAG", help="the ttsim release to download, or that FILE is")
    parser.add_argument(
        "--arch", choices=CHIPS, help="the simulator's chip (default: FILE's own, or blackhole)"
    )


def run(args: argparse.Namespace) -> int:
    from opvary.targets import install

    ttnn, arch = Ttnn.find(), args.arch or "blackhole"
    if args.sfpi:
        print(f"SFPI: {install.adopt_sfpi(args.sfpi, ttnn)}")
    if args.ttsim:
        library = install.adopt_ttsim(args.ttsim, args.arch, args.ttsim_tag)
        arch = next(name for name, chip in CHIPS.items() if chip.library == library.name)
        print(f"ttsim: {library}, for {arch}")
    if not args.sfpi and not args.ttsim:
        if ttnn is None:
            raise UserError(f"there is nothing to set up yet: {missing_ttnn()}")
        if ttnn.sfpi and (problem := compiler_problem(ttnn.sfpi)):
            raise UserError(problem)
        print(f"SFPI: {ttnn.sfpi or install.download_sfpi(ttnn)}")
        present = None if args.ttsim_tag or obstacle("sim", arch) else simulator_library(arch)
        print(
            f"ttsim: {present or install.download_ttsim(arch, args.ttsim_tag or install.TTSIM_TAG)}, for {arch}"
        )
    warn_of_mismatch(arch)
    print("Run `opvary doctor` to see which targets work.")
    return 0
