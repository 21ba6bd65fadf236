"""Installing SFPI and ttsim under `OPVARY_HOME`, from Tenstorrent's releases or from local copies."""

from __future__ import annotations

import filecmp
import hashlib
import http.client
import json
import os
import platform
import shutil
import sys
import tarfile
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rich.progress import DownloadColumn, Progress, TransferSpeedColumn

from opvary.cleanup import ScratchFolder
from opvary.data.mesh import MeshShape, mesh_text
from opvary.errors import UserError
from opvary.files import home, write_atomically
from opvary.targets.choice import missing_ttnn, unavailable_reason, warn_of_mismatch
from opvary.targets.stack import (
    CHIPS,
    COMPILER,
    MATCHING_TTSIM,
    MESH_CHIP,
    MESH_LIBRARY,
    SIMULATED_MESH,
    TTSIM_VERSION_FILE,
    TtnnInstall,
    command_output,
    compiler_problem,
    library_name,
    sfpi_version,
    simulated_chip,
    simulates_several_chips,
    simulator_library,
    simulator_version,
    ttsim_release,
)

_GITHUB_API = "https://api.github.com"
_TIMEOUT_SECONDS = 60


def download_stack(arch: str, ttsim_tag: str | None = None, mesh: MeshShape | None = None) -> None:
    """Download SFPI if it is missing, and the ttsim that suits this ttnn. With a tag, download that ttsim."""
    ttnn = TtnnInstall.find()
    if ttnn is None:
        raise UserError(f"there is nothing to set up yet: {missing_ttnn()}")
    if ttnn.sfpi and (problem := compiler_problem(ttnn.sfpi)):
        raise UserError(problem)
    print(f"SFPI: {ttnn.sfpi or _download_sfpi(ttnn)}")
    if tag := ttsim_tag or _tag_to_download(ttnn, arch, mesh):
        library = _download_ttsim(arch, tag, mesh)
        if not ttsim_tag:
            _choice_marker(library).touch()
        _report_simulator(library, arch, mesh)
    else:
        _report_simulator(simulator_library(arch, mesh), arch, mesh)
    warn_of_mismatch(arch, mesh)


def _tag_to_download(ttnn: TtnnInstall, arch: str, mesh: MeshShape | None) -> str | None:
    """Return the ttsim release to install, or None to keep the present one.

    Only one that an earlier `setup` chose is replaced. One that the user named or built is kept.
    """
    wanted = ttnn.ttsim_version or _look_up_ttsim_version(ttnn)
    library = simulator_library(arch, mesh)
    if library is None or unavailable_reason("sim", arch, mesh):
        return f"v{wanted or MATCHING_TTSIM}"
    is_outdated = wanted and simulator_version(library) != wanted and _choice_marker(library).is_file()
    return f"v{wanted}" if is_outdated else None


def _choice_marker(library: Path) -> Path:
    """Return the file that exists while the library is one that `setup` chose by itself."""
    return library.with_suffix(".chosen")


def _look_up_ttsim_version(ttnn: TtnnInstall) -> str | None:
    """Read the simulator's version from this ttnn's tag in tt-metal's repository, and remember it."""
    url = f"{_github_site()}/tenstorrent/tt-metal/raw/v{ttnn.version}/{TTSIM_VERSION_FILE}"
    try:
        with _open_url(url, "It names the simulator for this ttnn; give one with --ttsim-tag") as response:
            version = ttsim_release(response.read(100).decode(errors="replace"))
    except UserError as error:
        _warn(str(error))
        return None
    if version:
        ttnn.ttsim_record.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(ttnn.ttsim_record, f"v{version}\n")
    return version


def adopt_stack(
    sfpi: Path | None,
    ttsim: Path | None,
    arch: str | None,
    ttsim_tag: str | None,
    mesh: MeshShape | None = None,
) -> None:
    """Install local copies of SFPI, of ttsim or of both, and download nothing."""
    if sfpi:
        ttnn = TtnnInstall.find()
        print(f"SFPI: {_adopt_sfpi(sfpi, ttnn)}")
        if ttnn and ttnn.own_sfpi:
            _warn(f"--sfpi has no effect on this ttnn, which uses its own compiler in {ttnn.own_sfpi}")
    if ttsim:
        library = _adopt_ttsim(ttsim, arch, ttsim_tag, mesh)
        mesh = SIMULATED_MESH if library.name == MESH_LIBRARY else None
        arch = next((name for name, chip in CHIPS.items() if chip.library == library.name), MESH_CHIP)
        _report_simulator(library, arch, mesh)
    warn_of_mismatch(arch or "blackhole", mesh)


def _report_simulator(library: Path | None, arch: str, mesh: MeshShape | None) -> None:
    """Print where the simulator was installed, and warn if another one overrides it."""
    print(f"ttsim: {library}, for {arch}" + (f", as a {mesh_text(mesh)} mesh" if mesh else ""))
    if os.environ.get("TT_METAL_SIMULATOR") and simulator_library(arch, mesh) != library:
        _warn("this simulator is not used while TT_METAL_SIMULATOR names another")


def _warn(text: str) -> None:
    print(f"opvary: warning: {text}.", file=sys.stderr)


def _github_site() -> str:
    return os.environ.get("OPVARY_GITHUB_URL", "https://github.com")


def _release_url(project: str, tag: str, asset: str) -> str:
    return f"{_github_site()}/tenstorrent/{project}/releases/download/{tag}/{asset}"


@contextmanager
def _staging_folder() -> Iterator[Path]:
    """Yield a temporary folder under `OPVARY_HOME`, so that a partial install is never used."""
    try:
        home().mkdir(parents=True, exist_ok=True)
        with ScratchFolder(home()) as folder:
            yield folder
    except OSError as error:
        raise UserError(f"cannot install under {home()}: {error}") from None


@contextmanager
def _open_url(url: str, advice: str, token: str | None = None) -> Iterator[http.client.HTTPResponse]:
    """Yield the response from `url`. On failure, raise a `UserError` that ends with `advice`."""
    try:
        request = urllib.request.Request(url)
        if token:
            request.add_unredirected_header("Authorization", f"Bearer {token.strip()}")
        with urllib.request.urlopen(request, timeout=_TIMEOUT_SECONDS) as response:
            yield response
    except (OSError, http.client.HTTPException, ValueError) as error:
        raise UserError(f"{url}: the download failed: {error}. {advice}") from None


def _download(url: str, sha256: str, path: Path, advice: str) -> None:
    """Download `url` to `path` with a progress bar, and verify its checksum."""
    digest = hashlib.sha256()
    columns = (*Progress.get_default_columns(), DownloadColumn(), TransferSpeedColumn())
    with _open_url(url, advice) as response, path.open("wb") as file, Progress(*columns) as progress:
        task = progress.add_task(path.name, total=response.length)
        while block := response.read(2**18):
            file.write(block)
            digest.update(block)
            progress.advance(task, len(block))
    if digest.hexdigest() != sha256:
        raise UserError(f"{url}: wrong checksum: SHA-256 is {digest.hexdigest()}, not {sha256}. Try again")


def _download_sfpi(ttnn: TtnnInstall) -> Path:
    """Install the SFPI release that this ttnn needs, verified against the checksum in ttnn's files."""
    advice = "With a local copy, run `opvary setup --sfpi DIR`."
    machine = platform.machine()
    version, sha256 = ttnn.sfpi_release.get("version"), ttnn.sfpi_release.get(f"{machine}_debian_txz_hash")
    if not version or not sha256:
        raise UserError(f"{ttnn.root}: this ttnn names no SFPI release for {machine}. {advice}")
    with _staging_folder() as folder:
        archive = folder / f"sfpi_{version}_{machine}_debian.txz"
        _download(_release_url("sfpi", version, archive.name), sha256, archive, advice)
        with tarfile.open(archive) as tar:
            tar.extraction_filter = getattr(tarfile, "data_filter", None)
            tar.extractall(folder)
        return _place_sfpi(folder / "sfpi", _validate_sfpi(folder / "sfpi", ttnn))


def _adopt_sfpi(given: Path, ttnn: TtnnInstall | None) -> Path:
    """Install a local copy of SFPI, and return the installed folder."""
    source = given / "sfpi" if (given / "sfpi" / COMPILER).is_file() else given
    version = _validate_sfpi(source, ttnn)
    if home().is_relative_to(source.resolve()):
        raise UserError(f"{source}: OPVARY_HOME is inside this folder; set it to another")
    if (home() / "sfpi" / version) in source.resolve().parents:
        raise UserError(f"{source}: installing it would replace the folder that it is in; move it elsewhere")
    with _staging_folder() as folder:
        shutil.copytree(source, folder / "sfpi", symlinks=True, copy_function=_link_or_copy)
        return _place_sfpi(folder / "sfpi", version)


def _link_or_copy(source: str, destination: str) -> None:
    try:
        os.link(source, destination)
    except OSError:
        shutil.copy2(source, destination)


def _validate_sfpi(folder: Path, ttnn: TtnnInstall | None) -> str:
    """Check that `folder` holds a working SFPI, and return the version to install it under.

    That is the version that this ttnn will look for, even if the folder holds another.
    """
    version = sfpi_version(folder)
    if version is None:
        raise UserError(f"{folder}: not an SFPI folder: it has no {COMPILER} that runs")
    if problem := compiler_problem(folder):
        raise UserError(problem)
    needed = ttnn.sfpi_release.get("version", version) if ttnn else version
    if version != needed:  # a near version often works, and a run records the true one
        _warn(
            f"{folder} is SFPI {version}, and this ttnn was built for {needed}. "
            "If kernels do not compile, run `opvary setup --sfpi` with that version"
        )
    return needed


def _place_sfpi(staged: Path, version: str) -> Path:
    """Move a staged SFPI into place, replacing only an empty folder or another SFPI."""
    destination = home() / "sfpi" / version
    destination.parent.mkdir(exist_ok=True)
    if destination.exists():
        is_empty = destination.is_dir() and not any(destination.iterdir())
        if not is_empty and not (destination / COMPILER.parts[0]).is_dir():
            raise UserError(f"{destination}: this is not an SFPI folder, and would be lost; move it away")
        destination.rename(staged.with_name("replaced"))
    return staged.rename(destination)


def _download_ttsim(arch: str, tag: str, mesh: MeshShape | None = None) -> Path:
    """Install a ttsim release, verified against the checksum that GitHub lists for it."""
    advice = "With a local copy, run `opvary setup --ttsim FILE`."
    name = library_name(arch, mesh)
    asset = name.replace(".so", "_aarch64.so") if platform.machine() == "aarch64" else name
    mirror = os.environ.get("OPVARY_GITHUB_API_URL")
    url = f"{mirror or _GITHUB_API}/repos/tenstorrent/ttsim/releases/tags/{tag}"
    # Without a token, GitHub allows 60 calls an hour per address. GITHUB_TOKEN is never sent to a mirror.
    token = os.environ.get("OPVARY_GITHUB_TOKEN") or (None if mirror else os.environ.get("GITHUB_TOKEN"))
    with _open_url(url, advice, token) as response:
        release = json.load(response)
    assets = release.get("assets", []) if isinstance(release, dict) else []
    digest = next((item.get("digest") for item in assets if item.get("name") == asset), None) or ""
    if not digest.startswith("sha256:"):
        raise UserError(f"{url}: this release lists no SHA-256 for {asset}. {advice}")
    with _staging_folder() as folder:
        _download(_release_url("ttsim", tag, asset), digest.removeprefix("sha256:"), folder / name, advice)
        return _place_ttsim(folder / name, tag)


def _adopt_ttsim(
    given: Path, arch: str | None, tag: str | None = None, mesh: MeshShape | None = None
) -> Path:
    """Install a local ttsim library under the name of the chip or the mesh that it simulates.

    Its version is `tag`, or else that of the git checkout in which it was built.
    """
    if not _is_ttsim(given):
        raise UserError(
            f"{given}: not a ttsim library; give the path of {library_name(arch or 'blackhole', mesh)}"
        )
    chip = simulated_chip(given) or arch or "blackhole"
    has_mesh = chip == MESH_CHIP and simulates_several_chips(given)
    if mesh and not has_mesh:
        raise UserError(f"{given}: it simulates no mesh of {MESH_CHIP} chips; give {MESH_LIBRARY}")
    if arch not in (None, chip):
        raise UserError(
            f"{given}: it simulates {chip}, not {arch}; leave --arch out, or give {CHIPS[str(arch)].library}"
        )
    if tag is None and "_out" in given.resolve().parts:
        tag = command_output("git", "-C", given.resolve().parent, "describe", "--tags", "--dirty")
    name = MESH_LIBRARY if has_mesh else CHIPS[chip].library
    with _staging_folder() as folder:
        return _place_ttsim(Path(shutil.copy(given, folder / name)), tag)


def _is_ttsim(path: Path) -> bool:
    content = path.read_bytes() if path.is_file() else b""
    return content.startswith(b"\x7fELF") and b"libttsim_init" in content


def _place_ttsim(staged: Path, tag: str | None) -> Path:
    """Move a staged simulator into place and record its version, replacing only another simulator."""
    destination = home() / "ttsim" / staged.name
    destination.parent.mkdir(exist_ok=True)
    has_content = destination.exists() and destination.stat().st_size > 0
    if has_content and not _is_ttsim(destination):
        raise UserError(f"{destination}: this is not a ttsim library, and would be lost; move it away")
    if not (has_content and filecmp.cmp(staged, destination, shallow=False)):
        destination.with_suffix(".version").unlink(missing_ok=True)
    _choice_marker(destination).unlink(missing_ok=True)
    staged.replace(destination)
    if tag:
        write_atomically(destination.with_suffix(".version"), tag.removeprefix("v") + "\n")
    return destination
