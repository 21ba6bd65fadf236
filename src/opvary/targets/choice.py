"""Which targets work on this machine, and what to do about those that do not."""

from __future__ import annotations

import os
import platform
import sys
from functools import cache

from opvary.data.mesh import MeshShape, mesh_text
from opvary.errors import UserError
from opvary.targets.cards import card_count
from opvary.targets.stack import (
    MATCHING_TTNN,
    MESH_CHIP,
    MESH_LIBRARY,
    SIMULATED_MESH,
    TTNN_GLIBC,
    TtnnInstall,
    simulated_chip,
    simulates_several_chips,
    simulator_library,
    version_mismatch,
)


def unavailable_reason(target: str, arch: str = "blackhole", mesh: MeshShape | None = None) -> str | None:
    """Return why the target cannot run and what to do about it, or None if it can run."""
    if target == "model":
        return "it has only one chip, so it takes no --mesh; use --target sim or dry" if mesh else None
    if target == "sim" and mesh and (problem := why_not_simulated(arch, mesh)):
        return problem
    if target == "card" and os.environ.get("TT_VISIBLE_DEVICES") == "":
        return "TT_VISIBLE_DEVICES is empty, which hides every card; name a board in it, or unset it"
    if target == "card" and not card_count():
        return "there is no card under /dev/tenstorrent; install one and load the tt-kmd driver"
    ttnn = TtnnInstall.find()
    if ttnn is None:
        return missing_ttnn()
    if ttnn.sfpi is None:
        version = ttnn.sfpi_release.get("version", "")
        return (
            f"ttnn's compiler, SFPI {version}, is missing; run `opvary setup`, or `opvary setup --sfpi DIR`"
        )
    return _simulator_problem(arch, mesh) if target == "sim" else None


def why_not_simulated(arch: str, mesh: MeshShape) -> str | None:
    """Return why no simulator runs this mesh, or None if one does."""
    if (arch, mesh) == (MESH_CHIP, SIMULATED_MESH):
        return None
    return (
        f"the simulator runs only a {mesh_text(SIMULATED_MESH)} mesh of {MESH_CHIP} chips; "
        f"--target dry validates calls on a {mesh_text(mesh)} mesh of {arch} chips"
    )


def _simulator_problem(arch: str, mesh: MeshShape | None) -> str | None:
    """Return why the simulator for `arch` cannot be used, or None if it can."""
    library, override = simulator_library(arch, mesh), os.environ.get("TT_METAL_SIMULATOR")
    setup = "opvary setup" + (f" --arch {arch}" if arch != "blackhole" else "")
    setup += f" --mesh {mesh_text(mesh)}" if mesh else ""
    if library is None and override:
        return f"TT_METAL_SIMULATOR names {override}, which is not a file; correct it or unset it"
    if library is None:
        simulator = f"the {arch} simulator" + (" for a mesh" if mesh else "")
        return f"{simulator} is missing; run `{setup}`, or `{setup} --ttsim FILE`"
    if mesh and not simulates_several_chips(library):
        remedy = "name that in TT_METAL_SIMULATOR, or unset it" if override else f"run `{setup}`"
        return f"{library} simulates one chip, and a mesh needs {MESH_LIBRARY}; {remedy}"
    if (chip := simulated_chip(library)) in (None, arch):
        return None
    if override:
        return f"TT_METAL_SIMULATOR names the {chip} simulator, not {arch}'s; give --arch {chip}, or unset it"
    return f"{library} simulates {chip}, not {arch}; run `{setup}`"


def missing_ttnn() -> str:
    """Return a message that says why ttnn is missing on this machine, and how to get it."""
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        return "ttnn is not installed, and has wheels only for Linux on x86-64; use such a machine"
    if sys.version_info[:2] not in ((3, 10), (3, 12)):
        return (
            f"ttnn has no wheel for Python {sys.version_info[0]}.{sys.version_info[1]}; "
            "install opvary under Python 3.12 or 3.10"
        )
    library, version = platform.libc_ver()
    if library != "glibc" or tuple(map(int, version.split(".")[:2])) < TTNN_GLIBC:
        return (
            f"ttnn's wheel needs glibc {'.'.join(map(str, TTNN_GLIBC))}, and this machine has {version or 'none'}; "
            "use Ubuntu 22.04 or later, as in a container, or build tt-metal from source"
        )
    return f"ttnn is not installed; run `pip install ttnn=={MATCHING_TTNN}`"


def choose_target(wanted: str, arch: str, mesh: MeshShape | None = None) -> tuple[str, str]:
    """Return the target to use, and the reason for choosing it.

    If a target was named or a card is present, and it cannot be used, raise `UserError` instead of falling
    back.
    """
    if wanted == "auto" and not card_count():
        if (problem := unavailable_reason("sim", arch, mesh)) is None:
            warn_of_mismatch(arch, mesh)
            return "sim", "there is no card"
        if mesh:  # the `model` target has none
            raise UserError(f"there is no card, and {problem}")
        return "model", f"there is no card, and {problem}"
    target = "card" if wanted == "auto" else wanted
    reason = "a card is present" if wanted == "auto" else "as asked"
    if problem := unavailable_reason(target, arch, mesh):
        present = "a card is present, but " if wanted == "auto" else ""
        raise UserError(f"{present}the target {target} is unavailable: {problem}")
    if target == "sim":
        warn_of_mismatch(arch, mesh)
    return target, reason


def warn_of_mismatch(arch: str, mesh: MeshShape | None = None) -> None:
    """Warn once if the installed ttnn and simulator are not known to work together."""
    ttnn, library = TtnnInstall.find(), simulator_library(arch, mesh)
    if ttnn is None or library is None or "PYTEST_XDIST_WORKER" in os.environ:
        return
    if warning := version_mismatch(ttnn, library):
        _warn_once(warning)


@cache
def _warn_once(warning: str) -> None:
    print(f"opvary: warning: {warning}.", file=sys.stderr)
