"""Finding ttnn, its compiler and its simulator on this machine without importing ttnn, and checking that they fit."""

from __future__ import annotations

import hashlib
import importlib.metadata
import importlib.util
import os
import re
import subprocess
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from opvary.cleanup import ScratchFolder
from opvary.data.board_types import BOARD_TYPES
from opvary.data.mesh import MeshShape
from opvary.files import home, write_atomically

SYSTEM_SFPI = Path("/opt/tenstorrent/sfpi")
COMPILER = Path("compiler/bin/riscv-tt-elf-g++")
MATCHING_TTNN, MATCHING_TTSIM = "0.76.0", "1.10.0"  # releases that are known to work together
TTSIM_VERSION_FILE = "tt_metal/ttsim-version"  # in which tt-metal names the simulator that it is tested with
TTNN_GLIBC = (2, 34)  # the oldest glibc that ttnn's wheel supports

# The only mesh whose fabric starts on the simulator: two of the chips in ttsim's library of eight Wormholes.
SIMULATED_MESH, MESH_CHIP, MESH_LIBRARY = (1, 2), "wormhole", "libttsim_wh_x8.so"

_CPU_FLAG = "-mcpu=tt-bh"  # newer SFPI releases refuse to compile without one
_TEST_PROGRAM = 'extern "C" void _start() {}'
_APT_PACKAGES = {"libmpc": "libmpc3", "libmpfr": "libmpfr6", "libgmp": "libgmp10", "libzstd": "libzstd1"}
_PCI_VENDOR = 0x1E52


@dataclass(frozen=True)
class Chip:
    """A chip's simulator library, SoC descriptor file and PCI device id."""

    library: str
    soc_descriptor: str
    pci_id: int


CHIPS = {
    "blackhole": Chip("libttsim_bh.so", "blackhole_140_arch.yaml", 0xB140),
    "wormhole": Chip("libttsim_wh.so", "wormhole_b0_80_arch.yaml", 0x401E),
}


def command_output(*command: str | Path, timeout: float = 30) -> str | None:
    """Run a command and return its standard output, or None if it fails."""
    try:
        process = subprocess.run(command, capture_output=True, text=True, timeout=timeout, check=True)
    except (OSError, subprocess.SubprocessError, UnicodeDecodeError):
        return None
    return process.stdout.strip()


def sfpi_version(folder: Path) -> str | None:
    """Return the version that the SFPI in `folder` reports, or None if it does not run."""
    match = re.search(r"sfpi:(\d[\w.-]*)", command_output(folder / COMPILER, "--version") or "")
    return match[1] if match else None


def file_hash(path: Path) -> str:
    """Return the file's SHA-256, cached until the file changes because ttnn's libraries are large."""
    status = path.stat()
    stamp = f"{path.resolve()} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
    cache_file = home() / "hashes" / hashlib.sha256(stamp.encode()).hexdigest()
    if cache_file.is_file():
        return cache_file.read_text()
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(2**20):
            digest.update(block)
    write_atomically(cache_file, digest.hexdigest())
    return digest.hexdigest()


def default_chip(board: str | None = None, *, is_mesh: bool) -> str:
    """Return the chip to use if none is named."""
    if board:
        return BOARD_TYPES[board].chip
    return MESH_CHIP if is_mesh else "blackhole"


def library_name(arch: str, mesh: MeshShape | None = None) -> str:
    """Return the file name of the simulator for one chip, or for a mesh."""
    return MESH_LIBRARY if mesh else CHIPS[arch].library


def simulator_library(arch: str, mesh: MeshShape | None = None) -> Path | None:
    """Return the library in `TT_METAL_SIMULATOR` or else the installed one, or None if it is missing."""
    library = Path(os.environ.get("TT_METAL_SIMULATOR") or home() / "ttsim" / library_name(arch, mesh))
    return library.absolute() if library.is_file() else None


def simulator_version(library: Path) -> str:
    """Return the simulator's recorded version, or a short hash if it has none."""
    version_file = library.with_suffix(".version")
    return version_file.read_text().strip() if version_file.is_file() else f"sha256:{file_hash(library)[:12]}"


@dataclass(frozen=True)
class TtnnInstall:
    """The ttnn that this Python would import."""

    package: Path

    @classmethod
    def find(cls) -> TtnnInstall | None:
        """Locate ttnn without importing it. Return None if it is not installed."""
        try:
            spec = importlib.util.find_spec("ttnn")
        except ValueError:  # the `model` target has replaced ttnn in this process
            return None
        return cls(Path(spec.origin).resolve().parent) if spec and spec.origin else None

    @property
    def is_wheel(self) -> bool:
        return (self.package / "tt_metal").is_dir()

    @property
    def root(self) -> Path:
        """Where ttnn looks for its kernel sources and its compiler."""
        if given := os.environ.get("TT_METAL_RUNTIME_ROOT"):
            return Path(given).resolve()
        return self.package if self.is_wheel else self.package.parents[1]

    @property
    def version(self) -> str | None:
        local = importlib.metadata.distributions(name="ttnn", path=[str(self.package.parent)])
        distribution = next(iter(local), None) or next(
            iter(importlib.metadata.distributions(name="ttnn")), None
        )
        return distribution.version if distribution else None

    @property
    def commit(self) -> str | None:
        return None if self.is_wheel else command_output("git", "-C", self.package, "rev-parse", "HEAD")

    @cached_property
    def sfpi_release(self) -> dict[str, str]:
        """The version and checksums of the compiler that this ttnn was built for."""
        path = self.root / "tt_metal" / "sfpi-version"
        return dict(re.findall(r"^sfpi_(\w+)='?([^'\n]*)", path.read_text(), re.M)) if path.is_file() else {}

    @property
    def ttsim_record(self) -> Path:
        """Where `opvary setup` keeps this release's `TTSIM_VERSION_FILE`, which the wheel lacks."""
        return home() / "ttsim" / f"for-ttnn-{self.version}"

    @property
    def ttsim_version(self) -> str | None:
        """The ttsim release that this ttnn was tested with, if that is known."""
        if self.is_wheel and self.version == MATCHING_TTNN:
            return MATCHING_TTSIM
        files = (path for path in (self.root / TTSIM_VERSION_FILE, self.ttsim_record) if path.is_file())
        return next((ttsim_release(path.read_text(errors="replace")) for path in files), None)

    @cached_property
    def own_sfpi(self) -> Path | None:
        """The compiler that ttnn finds by itself. A system one of another version does not count."""
        if (self.root / "runtime/sfpi" / COMPILER).is_file():
            return self.root / "runtime/sfpi"
        version = sfpi_version(SYSTEM_SFPI)
        fits = version and (not self.is_wheel or version == self.sfpi_release.get("version", version))
        return SYSTEM_SFPI if fits else None

    @property
    def sfpi(self) -> Path | None:
        """The compiler to use: ttnn's own, or else the one that `opvary setup` installed."""
        installed = home() / "sfpi" / self.sfpi_release.get("version", "unknown")
        return self.own_sfpi or (installed if (installed / COMPILER).is_file() else None)

    def library_hash(self) -> str:
        """Return a hash of ttnn's libraries and of the sources that it compiles at run time.

        The version does not identify a source build, since it stays the same when the code is edited.
        """
        digest = hashlib.sha256()
        libraries = [*self.package.glob("*.so"), *self.root.glob("build/lib/*.so")]
        for library in sorted(libraries):
            digest.update(file_hash(library).encode())
        for top in sorted({self.package, self.root / "tt_metal", self.root / "ttnn" / "cpp"}):
            for folder, folders, names in os.walk(top):
                folders[:] = sorted(set(folders) - {"__pycache__", ".git", "tests", "docs"})
                for name in sorted(names):
                    if name.endswith((".py", ".h", ".hpp", ".cpp", ".cc", ".inl", ".ld", ".yaml")):
                        path = Path(folder, name)
                        digest.update(path.read_bytes() if path.is_file() else b"")
        return digest.hexdigest()


def compiler_problem(sfpi: Path) -> str | None:
    """Compile a small program, and return what went wrong.

    `g++ --version` proves nothing, since only the programs that it starts need more than libc.
    """
    with ScratchFolder() as folder:
        command = [str(sfpi.absolute() / COMPILER), _CPU_FLAG, "-x", "c++", "-", "-nostdlib", "-o", "proof"]
        try:
            process = subprocess.run(
                command, input=_TEST_PROGRAM, cwd=folder, capture_output=True, errors="replace", timeout=120
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            return f"{sfpi}: SFPI does not compile: {error}"
    if not process.returncode:
        return None
    missing = _missing_libraries(sfpi, process.stderr)
    if not missing:
        return f"{sfpi}: SFPI does not compile: {' '.join(process.stderr.split())[:300]}"
    packages = " ".join(filter(None, (_APT_PACKAGES.get(name.partition(".")[0]) for name in missing)))
    advice = f"; on Debian or Ubuntu, run `apt install {packages}`" if packages else ""
    return f"{sfpi}: SFPI does not compile, since this machine lacks {', '.join(missing)}{advice}"


def _missing_libraries(sfpi: Path, stderr: str) -> list[str]:
    """List all the shared libraries that the compiler lacks. The loader's error names only the first."""
    programs = [*sfpi.glob("compiler/libexec/gcc/*/*/cc1plus"), *sfpi.glob("compiler/*/bin/[al][sd]")]
    listed = "\n".join(command_output("ldd", program) or "" for program in programs)
    return sorted(
        {*re.findall(r"(\S+) => not found", listed), *re.findall(r"shared libraries: ([^:\s]+)", stderr)}
    )


def simulated_chip(library: Path) -> str | None:
    """Return the chip that a ttsim library simulates, or None if that is unclear.

    Look for the chip's PCI id in the binary. Some builds do not store it in one piece, so fall back to the
    chip's name.
    """
    content = library.read_bytes()
    ids = {name: (chip.pci_id << 16 | _PCI_VENDOR).to_bytes(4, "little") for name, chip in CHIPS.items()}
    found = [name for name in CHIPS if ids[name] in content]
    found = found or [name for name in CHIPS if name.title().encode() in content]
    return found[0] if len(found) == 1 else None


def simulates_several_chips(library: Path) -> bool:
    """Return whether a ttsim library for Wormhole has the code that routes between chips."""
    return b"chip_id_to_coord" in library.read_bytes()


def version_mismatch(ttnn: TtnnInstall, library: Path) -> str | None:
    """Return a warning, or None if this simulator is the one that this ttnn was tested with."""
    version, wanted = simulator_version(library), ttnn.ttsim_version
    if version == wanted:
        return None
    if wanted:
        advice = f"Run `opvary setup --ttsim-tag v{wanted}` for the one that it was tested with"
    else:
        advice = "`opvary setup` looks up the one that it was tested with"
    return (
        f"ttnn {ttnn.version or 'of unknown version'} and ttsim {version} are not known to match, so correct ops "
        f"may stop the simulator. {advice}"
    )


def ttsim_release(text: str) -> str | None:
    """Return the version in the text of tt-metal's `ttsim-version` file, or None if it holds anything else."""
    match = re.fullmatch(r"v?(\d+\.\d+[\w.-]*)", text.strip())
    return match[1] if match else None
