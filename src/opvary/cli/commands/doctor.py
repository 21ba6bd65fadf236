"""Say which targets work on this machine, and the next step for each that does not."""

import argparse
import platform

import opvary
from opvary.errors import UserError
from opvary.targets import TARGETS
from opvary.targets.choice import choose, obstacle
from opvary.targets.stack import CHIPS, Ttnn, home, simulator_library, simulator_version


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--arch", choices=CHIPS, default="blackhole", help="the chip for sim and dry")
    parser.add_argument("--quick", action="store_true", help="only look for the files; open no device")


def run(args: argparse.Namespace) -> int:
    ttnn, library = Ttnn.find(), simulator_library(args.arch)
    print(f"opvary {opvary.__version__}, Python {platform.python_version()}, home {home()}")
    print(f"ttnn   {ttnn.version} in {ttnn.package}" if ttnn else "ttnn   not installed")
    print(f"SFPI   {ttnn.sfpi}" if ttnn and ttnn.sfpi else "SFPI   not found")
    print(f"ttsim  {simulator_version(library)} in {library}\n" if library else "ttsim  not found\n")
    is_broken = False
    for target in TARGETS:
        if missing := obstacle(target, args.arch):
            print(f"{target:<6} unavailable: {missing}")
        elif not args.quick and (problem := _trouble(target, args.arch)):
            is_broken = True
            print(f"{target:<6} broken: {problem}\n{'':<6} {_NEXT_STEPS[target]}")
        else:
            print(f"{target:<6} {'is installed' if args.quick else 'works'}", flush=True)
    try:
        print("\n--target auto takes {}, since {}.".format(*choose("auto", args.arch)))
    except UserError as error:
        print(f"\n--target auto stops: {error}.")
    return int(is_broken)


_NEXT_STEPS = {
    "card": "Check `tt-smi -ls`, stop any process that holds the card, then reset it with `tt-smi -r INDEX`.",
    "sim": "Use a simulator and compiler that match this ttnn: `opvary setup --ttsim-tag TAG`.",
    "dry": "Reinstall ttnn, then run `opvary setup`.",
    "model": "Reinstall torch and opvary.",
}


def _trouble(target: str, arch: str) -> str | None:
    from opvary.runner.device import Device, DeviceLost
    from opvary.runner.options import RunOptions

    try:
        with Device(RunOptions(target=target, arch=arch, busy_timeout=30)) as device:
            return device.check_health()
    except (UserError, DeviceLost) as error:
        return str(error)
