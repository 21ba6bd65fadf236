"""The variation set `opinfo`, which is generated from the installed torch on first use and then cached."""

import hashlib
import importlib.metadata
import importlib.util
import subprocess
import sys
from pathlib import Path

from filelock import FileLock

import opvary
from opvary.errors import UserError
from opvary.files import home

OPINFO = "opinfo"
_GENERATOR = Path(__file__).parents[1] / "capture" / "opinfo.py"


def opinfo_file() -> Path:
    """Return the variation file of torch's `OpInfo` samples, and generate it if it is not cached."""
    version = importlib.metadata.version("torch")
    digest = hashlib.sha256(opvary.__version__.encode() + _GENERATOR.read_bytes()).hexdigest()[:8]
    path = home() / OPINFO / f"torch-{version}-{digest}.json"
    if path.is_file():
        return path
    if importlib.util.find_spec("expecttest") is None:
        raise UserError("opinfo: torch's test library needs expecttest; run: pip install expecttest")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):
            if not path.is_file():
                _generate(path, version)
    except OSError as error:
        raise UserError(
            f"{path}: cannot be written: {error.strerror}; set OPVARY_HOME to another folder"
        ) from None
    return path


def _generate(path: Path, version: str) -> None:
    print(
        f"opvary: recording the OpInfo samples of torch {version}; this takes a few minutes, once",
        file=sys.stderr,
    )
    command = [sys.executable, "-m", "opvary.capture.opinfo", str(path)]
    # From the cache's folder, so that no module in the user's folder shadows one that torch imports.
    process = subprocess.run(command, cwd=path.parent, capture_output=True, text=True, errors="replace")
    if process.returncode:
        cause = process.stderr.strip().rpartition("\n")[2]
        raise UserError(
            f"opinfo: recording the samples of torch {version} failed with status {process.returncode}: {cause}"
        )
