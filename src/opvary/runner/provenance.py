"""Recording what a run was made with, and deciding whether an earlier result is still valid."""

from __future__ import annotations

import hashlib
import hmac
import importlib.metadata
import importlib.util
import json
import os
import secrets
import socket
import tempfile
from argparse import Namespace
from contextlib import suppress
from datetime import datetime, timezone
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import opvary
from opvary.data.environment import ALL_VARIABLES, NOT_STORED, VARIABLE, tt_variables
from opvary.data.result import Result
from opvary.data.store import RunInfo
from opvary.kernel_api.loading import kernel_files, source_hash
from opvary.kernel_api.reads import path_of, state_of
from opvary.runner.boards import cards_option_for_resume, hardware_versions
from opvary.runner.options import RunOptions
from opvary.targets.choice import unavailable_reason
from opvary.targets.environment import simulated_header
from opvary.targets.stack import (
    COMPILER,
    TtnnInstall,
    file_hash,
    home,
    sfpi_version,
    simulator_library,
    simulator_version,
)

# These outcomes may be caused by the machine's load or memory, and not by the case.
_NEVER_REUSED = ("crash", "hang", "out_of_memory", "not_run", "error")
_LOCATION_VARIABLES = ("TT_METAL_CACHE", "TT_VISIBLE_DEVICES")  # these say where a case runs, and not how
_SHELL_VARIABLES = ("_", "OLDPWD", "PWD", "SHLVL")  # the shell changes these by itself
_KEY_FILE, _KEY_BYTES = "environment.key", 32


def describe_run(options: RunOptions, command: str = "unknown") -> RunInfo:
    """Describe a run that this opvary command makes. `options.target` must be a real target, not `auto`."""
    versions: dict[str, str | None] = {
        "opvary": opvary.__version__,
        "torch": importlib.metadata.version("torch"),
    }
    versions |= dict.fromkeys(("ttnn", "sfpi", "ttsim"))
    stack: dict[str, str | None] = {}
    ttnn = TtnnInstall.find()
    if options.target != "model" and ttnn:
        versions["ttnn"] = ttnn.version
        stack = {"ttnn_path": str(ttnn.package), "ttnn_commit": ttnn.commit, "ttnn_hash": ttnn.library_hash()}
        if ttnn.sfpi:
            versions["sfpi"] = sfpi_version(ttnn.sfpi)
            parts = [
                ttnn.sfpi / COMPILER,
                *ttnn.sfpi.glob("compiler/libexec/gcc/*/*/*1*"),
                *ttnn.sfpi.glob("include/*.h"),
            ]
            stack["sfpi_hash"] = _hash(sorted(file_hash(part) for part in parts if part.is_file()))
    if options.target == "sim" and (library := simulator_library(options.arch, options.mesh_shape)):
        versions["ttsim"], stack["ttsim_hash"] = simulator_version(library), file_hash(library)
        if ttnn and (header := simulated_header(ttnn, options.arch)):
            stack["edited_header_hash"] = _hash(header)
    cards = options.cards or ("all" if options.mesh else None)
    if options.target == "card":
        versions |= hardware_versions(cards)
    loaded = options.definitions[: len(options.load)]
    file_hashes = kernel_files(options.kernel_folders)
    for number, source in enumerate(loaded, 1):
        if file := _file_of(source):
            file_hashes[f"load {number}"] = source_hash(file)[:16]
    return RunInfo(
        command=command,
        target=options.target,
        chip=None if options.target == "card" else options.arch,
        versions=versions,
        stack=stack,
        kernel_files=file_hashes,
        options={
            **options.result_affecting(),
            "kernels": list(map(str, options.kernel_folders)),
            "load": loaded,
        },
        invocation=options.invocation()
        | (cards_option_for_resume(cards) if options.target == "card" else {}),
        environment=tt_variables(),
        host=socket.gethostname(),
        started=datetime.now(timezone.utc).isoformat(timespec="milliseconds"),
    )


def _hash(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()


class Fingerprints:
    """Hashes of everything that can change a result. An earlier result is valid only if they are the same."""

    def __init__(self, options: RunOptions, info: RunInfo, environment: dict[str, str]) -> None:
        """Create the fingerprints of a run. `environment` is the user's, without the target's own variables."""
        self._options, self._info, self._environment = options, info, environment
        self._state_of = cache(self._read_state)

    @cached_property
    def of_run(self) -> str:
        """A hash of what all cases share: opvary, custom ops, the stack, the options and the TT_* variables."""
        package = Path(opvary.__file__).parent
        sources = (
            path
            for path in sorted(package.rglob("*.py"))
            if "_bundled" not in path.relative_to(package).parts
        )
        stack = {name: value for name, value in self._info.stack.items() if name.endswith("hash")}
        variables = {
            name: self._state_of(VARIABLE + name) if value == NOT_STORED else value
            for name, value in self._info.environment.items()
            if name not in _LOCATION_VARIABLES
        }
        return _hash(
            (
                [hashlib.sha256(path.read_bytes()).hexdigest() for path in sources],
                [source_hash(file) for source in self._options.definitions if (file := _file_of(source))],
                (self._info.target, self._info.versions, stack, self._options.result_affecting()),
                variables,
            )
        )[:24]

    def of(self, variation_id: str, kernel_hash: str, unhashed: object = None) -> str:
        """Return a case's fingerprint. `unhashed` is what affects the case and is not part of its id."""
        return _hash((self.of_run, variation_id, kernel_hash, unhashed))[:24]

    def is_still_valid(self, old: Result, fingerprint: str) -> bool:
        return old.fingerprint == fingerprint and self.are_reads_unchanged(old)

    def are_reads_unchanged(self, old: Result) -> bool:
        """Return whether the files and environment variables that its kernel read are as they were."""
        return all(self._state_of(name) == state for name, state in old.reads.items())

    def with_variable_states(self, reads: dict[str, str]) -> dict[str, str]:
        """Add the state of each environment variable, of which a worker reports only the name."""
        return {
            name: self._state_of(name) if name.startswith(VARIABLE) else state
            for name, state in reads.items()
        }

    def _read_state(self, name: str) -> str:
        """Return a hash of the file or environment variable that a kernel read under this name."""
        if not name.startswith(VARIABLE):
            return state_of(path_of(name, self._options.kernel_folders))
        value: object = self._environment.get(name.removeprefix(VARIABLE))
        if name == ALL_VARIABLES:
            value = [
                (variable, text)
                for variable, text in sorted(self._environment.items())
                if variable not in _SHELL_VARIABLES and not variable.startswith("PYTEST_")
            ]
        if value is None:
            return "absent"
        # With a plain hash, a reader of the run could test guesses at a secret.
        return hmac.new(self._key, repr((name, value)).encode(), "sha256").hexdigest()[:16]

    @cached_property
    def _key(self) -> bytes:
        """The HMAC key in OPVARY_HOME. If none can be stored there, a new key, which matches no earlier hash."""
        path, key = home() / _KEY_FILE, secrets.token_bytes(_KEY_BYTES)
        with suppress(OSError):
            if not path.exists():
                path.parent.mkdir(parents=True, exist_ok=True)
                # Only its owner can read a temporary file, and so the key.
                with tempfile.NamedTemporaryFile(dir=path.parent, buffering=0) as draft:
                    draft.write(key)
                    with suppress(FileExistsError):  # another process was first
                        os.link(draft.name, path)
            if len(stored := path.read_bytes()) == _KEY_BYTES:
                return stored
        return key


def _file_of(source: str) -> Path | None:
    """Return the source file of a `--load` argument, which is a path or a module name."""
    if source.endswith(".py"):
        return Path(source) if Path(source).is_file() else None
    spec = importlib.util.find_spec(source)
    return Path(spec.origin) if spec and spec.origin else None


def is_reusable(result: Result) -> bool:
    return result.outcome not in _NEVER_REUSED and result.retry in (None, "steady")


def describe_host(options: str, opvary_home: str | None, files: list[str]) -> dict[str, Any]:
    """Return why this host cannot run the cases, or else its software. This runs on the other host."""
    uses_home = opvary_home is not None and Path(opvary_home).is_dir()
    if opvary_home and uses_home:
        os.environ["OPVARY_HOME"] = opvary_home
    run_options = RunOptions.from_namespace(Namespace(**json.loads(options) | {"kernels": [], "load": []}))
    if problem := unavailable_reason(run_options.target, run_options.arch, run_options.mesh_shape):
        return {"problem": f"the target {run_options.target} is unavailable there: {problem}"}
    if missing := [file for file in files if not Path(file).is_file()]:
        return {"problem": f"it lacks the stored tensors in {missing[0]}; copy that file to the same path"}
    return {"uses_home": uses_home, "versions": describe_run(run_options).versions}
