"""Say which targets work on this machine, and the next step for each that does not."""

import argparse
import platform
from pathlib import Path

import opvary
from opvary.errors import UserError
from opvary.targets import TARGETS
from opvary.targets.choice import choose, obstacle
from opvary.targets.fitness import compiler_problem, mismatch, simulated_chip
from opvary.targets.stack import CHIPS, Ttnn, home, simulator_library, simulator_version


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--arch", choices=CHIPS, help="only this chip for sim and dry (default: both)")
    parser.add_argument("--quick", action="store_true", help="only check the files; open no device")


def run(args: argparse.Namespace) -> int:
    ttnn, chips = Ttnn.find(), [args.arch] if args.arch else list(CHIPS)
    uncompiled = compiler_problem(ttnn.sfpi) if ttnn and ttnn.sfpi else None
    print(f"opvary {opvary.__version__}, Python {platform.python_version()}, home {home()}")
    print(f"ttnn   {ttnn.version} in {ttnn.package}" if ttnn else "ttnn   not installed")
    print(
        f"SFPI   {uncompiled or f'{ttnn.sfpi}, and it compiles'}"
        if ttnn and ttnn.sfpi
        else "SFPI   not found"
    )
    print("\n".join(_simulators(ttnn, chips) or ["ttsim  not found"]) + "\n")
    is_broken = False
    for target in TARGETS:
        for arch in chips if target in ("sim", "dry") else chips[:1]:
            chip = f" ({arch})" if target in ("sim", "dry") else ""
            if missing := obstacle(target, arch):
                print(f"{target:<6} unavailable: {missing}{chip * (arch not in missing)}")
            elif uncompiled and target != "model":
                is_broken = True
                print(f"{target:<6} broken{chip}: SFPI does not compile")
            elif not args.quick and (problem := _trouble(target, arch)):
                is_broken = True
                print(f"{target:<6} broken{chip}: {problem}\n{'':<6} {_next_step(target)}")
            else:
                print(f"{target:<6} {'is installed' if args.quick else 'works'}{chip}", flush=True)
    try:
        print("\n--target auto takes {}, since {}.".format(*choose("auto", chips[0])))
    except UserError as error:
        print(f"\n--target auto stops: {error}.")
    return int(is_broken)


def _simulators(ttnn: Ttnn | None, chips: list[str]) -> list[str]:
    lines = []
    for library in dict.fromkeys(filter(None, map(simulator_library, chips))):
        chip = simulated_chip(library) or "an unknown chip"
        lines.append(f"ttsim  {simulator_version(library)} for {chip} in {library}")
        if ttnn and (warning := mismatch(ttnn, library)):
            lines.append(f"{'':<6} warning: {warning}")
    return lines


def _next_step(target: str) -> str:
    is_x86 = target == "sim" and platform.machine() == "x86_64"
    if is_x86 and "avx2" not in Path("/proc/cpuinfo").read_text().split():
        return "ttsim is built for x86-64-v3, and this processor lacks AVX2. Use another machine."
    return _NEXT_STEPS[target]


_NEXT_STEPS = {
    "card": "Find it with `tt-smi -ls`. When nobody uses it, reset it with `tt-smi -r PCI_ADDRESS`.",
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
