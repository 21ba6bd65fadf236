"""Install ttnn's compiler (SFPI) and simulator (ttsim).

Without options, both are downloaded from Tenstorrent's releases and verified. With --sfpi or --ttsim,
those local copies are used and nothing is downloaded. They go under OPVARY_HOME.
"""

import argparse
from pathlib import Path

from opvary.data.mesh import parse_mesh
from opvary.errors import UserError
from opvary.runner.options import OPTIONS
from opvary.targets.choice import why_not_simulated
from opvary.targets.stack import CHIPS, MESH_CHIP


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--sfpi", type=Path, metavar="DIR", help="use this unpacked SFPI folder")
    parser.add_argument("--ttsim", type=Path, metavar="FILE", help="use this simulator library")
    parser.add_argument(
        "--ttsim-tag", metavar="TAG", help="the ttsim release to download, or the release of FILE"
    )
    parser.add_argument(
        "--arch", choices=CHIPS, help="the simulator's chip (default: FILE's own, or blackhole)"
    )
    parser.add_argument(
        "--mesh",
        metavar="1x2",
        type=OPTIONS["mesh"]["type"],
        help="install the simulator of this mesh of Wormholes",
    )


def run(args: argparse.Namespace) -> int:
    from opvary.targets.install import adopt_stack, download_stack

    chosen = {"--mesh": args.mesh, "--arch": args.arch, "--ttsim-tag": args.ttsim_tag}
    if args.sfpi and not args.ttsim and (option := next(filter(chosen.get, chosen), None)):
        raise UserError(
            f"{option} chooses a simulator, and --sfpi alone installs none; "
            f"add --ttsim FILE, or run `opvary setup {option} ...` afterwards"
        )
    mesh = parse_mesh(args.mesh) if args.mesh else None
    arch = args.arch or (MESH_CHIP if mesh else None)
    if mesh and (problem := why_not_simulated(str(arch), mesh)):
        raise UserError(problem)
    if args.sfpi or args.ttsim:
        adopt_stack(args.sfpi, args.ttsim, arch, args.ttsim_tag, mesh)
    else:
        download_stack(arch or "blackhole", args.ttsim_tag, mesh)
    print("Run `opvary doctor` to see which targets work.")
    return 0
