"""`opvary doctor`: what is installed, which targets work, and what to do about those that do not."""

from __future__ import annotations

import platform
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

from opvary import __version__
from opvary.data.mesh import MeshShape, mesh_text
from opvary.errors import UserError
from opvary.targets import TARGETS
from opvary.targets.choice import choose_target, unavailable_reason
from opvary.targets.stack import (
    MESH_CHIP,
    SIMULATED_MESH,
    TtnnInstall,
    compiler_problem,
    home,
    simulated_chip,
    simulates_several_chips,
    simulator_library,
    simulator_version,
    version_mismatch,
)

_INDENT = " " * 7
_TARGETS_PER_CHIP = ("sim", "dry")
_NEXT_STEPS = {
    "card": "Find it with `tt-smi -ls`. When nobody uses it, reset it with `tt-smi -r PCI_ADDRESS`.",
    "sim": "Use a simulator and compiler that match this ttnn: `opvary setup --ttsim-tag TAG`.",
    "dry": "Reinstall ttnn, then run `opvary setup`.",
    "model": "Reinstall torch and opvary.",
}


@dataclass(frozen=True)
class TargetStatus:
    target: str
    arch: str
    state: Literal["works", "is installed", "unavailable", "broken"]
    problem: str = ""
    mesh: MeshShape | None = None

    def __str__(self) -> str:
        chip = f" ({self.arch})" if self.target in _TARGETS_PER_CHIP else ""
        if self.mesh:
            chip = f" ({mesh_text(self.mesh)} mesh of {self.arch})"
        if self.state == "unavailable":
            return f"{self.target:<6} unavailable: {self.problem}{'' if self.arch in self.problem else chip}"
        if self.state == "broken":
            return f"{self.target:<6} broken{chip}: {self.problem}"
        return f"{self.target:<6} {self.state}{chip}"


def check_machine(chips: list[str], *, open_devices: bool) -> bool:
    """Print the stack and the status of each target. Return False if a target is installed and broken."""
    ttnn = TtnnInstall.find()
    sfpi_problem = compiler_problem(ttnn.sfpi) if ttnn and ttnn.sfpi else None
    print(*_describe_stack(ttnn, sfpi_problem), *_describe_simulators(ttnn, chips), "", sep="\n")
    statuses = []
    for target in TARGETS:
        devices: list[tuple[str, MeshShape | None]] = [(arch, None) for arch in chips]
        if target == "sim" and _has_mesh_simulator(chips):
            devices.append((MESH_CHIP, SIMULATED_MESH))
        for arch, mesh in devices if target in _TARGETS_PER_CHIP else devices[:1]:
            statuses.append(
                _status(target, arch, mesh, sfpi_compiles=not sfpi_problem, open_device=open_devices)
            )
            print(statuses[-1], flush=True)
    try:
        target, reason = choose_target("auto", chips[0])
        print(f"\n--target auto takes {target}, since {reason}.")
    except UserError as error:
        print(f"\n--target auto stops: {error}.")
    return all(status.state != "broken" for status in statuses)


def _has_mesh_simulator(chips: list[str]) -> bool:
    library = simulator_library(MESH_CHIP, SIMULATED_MESH)
    return MESH_CHIP in chips and library is not None and simulates_several_chips(library)


def _describe_stack(ttnn: TtnnInstall | None, sfpi_problem: str | None) -> list[str]:
    lines = [f"opvary {__version__}, Python {platform.python_version()}, home {home()}"]
    lines.append(f"ttnn   {ttnn.version} in {ttnn.package}" if ttnn else "ttnn   not installed")
    if ttnn is None or ttnn.sfpi is None:
        return [*lines, "SFPI   not found"]
    sfpi_status = sfpi_problem or f"{ttnn.sfpi}, and it compiles"
    return [*lines, f"SFPI   {sfpi_status}"]


def _describe_simulators(ttnn: TtnnInstall | None, chips: list[str]) -> list[str]:
    lines = []
    libraries = list(map(simulator_library, chips))
    if _has_mesh_simulator(chips):
        libraries.append(simulator_library(MESH_CHIP, SIMULATED_MESH))
    for library in dict.fromkeys(filter(None, libraries)):
        chip = simulated_chip(library) or "an unknown chip"
        chip += " meshes" if chip == MESH_CHIP and simulates_several_chips(library) else ""
        lines.append(f"ttsim  {simulator_version(library)} for {chip} in {library}")
        if ttnn and (warning := version_mismatch(ttnn, library)):
            lines.append(f"{_INDENT}warning: {warning}")
    return lines or ["ttsim  not found"]


def _status(
    target: str, arch: str, mesh: MeshShape | None, *, sfpi_compiles: bool, open_device: bool
) -> TargetStatus:
    status = partial(TargetStatus, target, arch, mesh=mesh)
    if missing := unavailable_reason(target, arch, mesh):
        return status("unavailable", missing)
    if not sfpi_compiles and target != "model":
        return status("broken", "SFPI does not compile")
    if not open_device:
        return status("is installed")
    if problem := _device_problem(target, arch, mesh):
        return status("broken", f"{problem}\n{_INDENT}{_next_step(target)}")
    return status("works")


def _device_problem(target: str, arch: str, mesh: MeshShape | None) -> str | None:
    """Open the target, run a small known case on it, and return what went wrong."""
    from opvary.runner.device import DeviceLost, WorkerDevice
    from opvary.runner.options import RunOptions

    try:
        with WorkerDevice(
            RunOptions(target=target, arch=arch, mesh=mesh_text(mesh) if mesh else None, busy_timeout=30)
        ) as device:
            return device.check_health()
    except (UserError, DeviceLost) as error:
        return str(error)


def _next_step(target: str) -> str:
    """Return advice for a target that is installed but broken."""
    needs_avx2 = target == "sim" and platform.machine() == "x86_64"
    if needs_avx2 and "avx2" not in Path("/proc/cpuinfo").read_text().split():
        return "ttsim is built for x86-64-v3, and this processor lacks AVX2. Use another machine."
    return _NEXT_STEPS[target]
