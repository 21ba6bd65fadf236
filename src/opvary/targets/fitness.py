"""Whether the compiler compiles, whose simulator a library is, and whether it suits this ttnn."""

from __future__ import annotations

import re
import subprocess
import tempfile
from pathlib import Path

from opvary.targets.stack import CHIPS, COMPILER, Ttnn, output_of, simulator_version

MATCHING_TTNN, MATCHING_TTSIM = "0.76.0", "1.10.0"
TTNN_GLIBC = (2, 34)
_CPU = "-mcpu=tt-bh"  # newer releases refuse to compile without one
_PROGRAM = 'extern "C" void _start() {}'
_PACKAGES = {"libmpc": "libmpc3", "libmpfr": "libmpfr6", "libgmp": "libgmp10", "libzstd": "libzstd1"}
_PCI_VENDOR = 0x1E52


def compiler_problem(sfpi: Path) -> str | None:
    """Compile a small program, and return what went wrong.

    `g++ --version` proves nothing, since only the programs that it starts need more than libc.
    """
    with tempfile.TemporaryDirectory(prefix="opvary-") as folder:
        command = [str(sfpi.absolute() / COMPILER), _CPU, "-x", "c++", "-", "-nostdlib", "-o", "proof"]
        try:
            done = subprocess.run(
                command, input=_PROGRAM, cwd=folder, capture_output=True, errors="replace", timeout=120
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            return f"{sfpi}: SFPI does not compile: {error}"
    if not done.returncode:
        return None
    missing = _missing_libraries(sfpi, done.stderr)
    if not missing:
        return f"{sfpi}: SFPI does not compile: {' '.join(done.stderr.split())[:300]}"
    packages = " ".join(filter(None, (_PACKAGES.get(name.partition(".")[0]) for name in missing)))
    advice = f"; on Debian or Ubuntu, run `apt install {packages}`" if packages else ""
    return f"{sfpi}: SFPI does not compile, since this machine lacks {', '.join(missing)}{advice}"


def _missing_libraries(sfpi: Path, said: str) -> list[str]:
    """List all the shared libraries that the compiler lacks. The loader's error names only the first."""
    programs = [*sfpi.glob("compiler/libexec/gcc/*/*/cc1plus"), *sfpi.glob("compiler/*/bin/[al][sd]")]
    listed = "\n".join(output_of("ldd", program) or "" for program in programs)
    return sorted(
        {*re.findall(r"(\S+) => not found", listed), *re.findall(r"shared libraries: ([^:\s]+)", said)}
    )


def simulated_chip(library: Path) -> str | None:
    """By the PCI id that it answers with. Where a build does not hold that in one piece, by its messages."""
    content = library.read_bytes()
    ids = {name: (chip.pci_id << 16 | _PCI_VENDOR).to_bytes(4, "little") for name, chip in CHIPS.items()}
    found = [name for name in CHIPS if ids[name] in content]
    found = found or [name for name in CHIPS if name.title().encode() in content]
    return found[0] if len(found) == 1 else None


def mismatch(ttnn: Ttnn, library: Path) -> str | None:
    """A warning, unless the two are known to work together."""
    version = simulator_version(library)
    if (ttnn.version, version) == (MATCHING_TTNN, MATCHING_TTSIM):
        return None
    return (
        f"ttnn {ttnn.version or 'of unknown version'} and ttsim {version} are not known to match, so sound ops "
        f"may stop the simulator. ttnn {MATCHING_TTNN} and ttsim {MATCHING_TTSIM} do: "
        f"`pip install ttnn=={MATCHING_TTNN}`, then `opvary setup --ttsim-tag v{MATCHING_TTSIM}`"
    )
