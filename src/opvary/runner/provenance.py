"""What a run was made with, and whether an old result still holds for it."""

from __future__ import annotations

import hashlib
import importlib.metadata
import importlib.util
import os
import socket
from datetime import datetime, timezone
from functools import cache, cached_property
from pathlib import Path

import opvary
from opvary.registry.reads import path_of, state_of
from opvary.registry.sources import kernel_files, source_hash
from opvary.result import Result, RunInfo
from opvary.runner.boards import hardware, lasting_choice
from opvary.runner.options import RunOptions
from opvary.targets.environment import simulated_header
from opvary.targets.stack import COMPILER, Ttnn, file_hash, sfpi_version, simulator_library, simulator_version

# These say nothing lasting about a case: they may come from the machine's load or memory.
_NEVER_REUSED = ("crash", "hang", "out_of_memory", "not_run", "error")


def describe_run(options: RunOptions) -> RunInfo:
    """`options.target` must be a real target, not `auto`."""
    versions: dict[str, str | None] = {
        "opvary": opvary.__version__,
        "torch": importlib.metadata.version("torch"),
    }
    versions |= dict.fromkeys(("ttnn", "sfpi", "ttsim"))
    stack: dict[str, str | None] = {}
    ttnn = Ttnn.find()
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
    if options.target == "sim" and (library := simulator_library(options.arch)):
        versions["ttsim"], stack["ttsim_hash"] = simulator_version(library), file_hash(library)
        if ttnn and (header := simulated_header(ttnn, options.arch)):
            stack["edited_header_hash"] = _hash(header)
    if options.target == "card":
        versions |= hardware(options.cards)
    loaded = options.definitions[: len(options.load)]
    return RunInfo(
        target=options.target,
        chip=None if options.target == "card" else options.arch,
        versions=versions,
        stack=stack,
        kernel_files=kernel_files(options.kernel_folders)
        | {f"load {n}": source_hash(file)[:16] for n, it in enumerate(loaded, 1) if (file := _file_of(it))},
        options={**options.deciding(), "kernels": list(map(str, options.kernel_folders)), "load": loaded},
        invocation=options.invocation() | (lasting_choice(options.cards) if options.target == "card" else {}),
        environment={
            name: value for name, value in sorted(os.environ.items()) if name.startswith(("TT_", "TTNN_"))
        },
        host=socket.gethostname(),
        started=datetime.now(timezone.utc).isoformat(timespec="seconds"),
    )


def _hash(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()


class Fingerprints:
    """Equal for two results only if the variation, options, kernel, opvary and stack all are."""

    def __init__(self, options: RunOptions, info: RunInfo) -> None:
        self._options, self._info = options, info
        self._state_of = cache(state_of)

    @cached_property
    def _surroundings(self) -> str:
        package = Path(opvary.__file__).parent
        sources = (
            path
            for path in sorted(package.rglob("*.py"))
            if "_bundled" not in path.relative_to(package).parts
        )
        stack = {name: value for name, value in self._info.stack.items() if name.endswith("hash")}
        places = ("TT_METAL_CACHE", "TT_VISIBLE_DEVICES")
        return _hash(
            (
                [hashlib.sha256(path.read_bytes()).hexdigest() for path in sources],
                [source_hash(file) for source in self._options.definitions if (file := _file_of(source))],
                (self._info.target, self._info.versions, stack, self._options.deciding()),
                {name: value for name, value in self._info.environment.items() if name not in places},
            )
        )

    def of(self, variation_id: str, kernel_hash: str, observed: object = None) -> str:
        """`observed` ranges are not in the id, so they are given here when a run uses them."""
        return _hash((self._surroundings, variation_id, kernel_hash, observed))[:24]

    def holds(self, old: Result, fingerprint: str) -> bool:
        return old.fingerprint == fingerprint and self.are_reads_unchanged(old)

    def are_reads_unchanged(self, old: Result) -> bool:
        """Whether the files that its kernel opened are as they were."""
        folders = self._options.kernel_folders if old.reads else []
        return all(self._state_of(path_of(name, folders)) == state for name, state in old.reads.items())


def _file_of(source: str) -> Path | None:
    if source.endswith(".py"):
        return Path(source) if Path(source).is_file() else None
    spec = importlib.util.find_spec(source)
    return Path(spec.origin) if spec and spec.origin else None


def is_reusable(result: Result) -> bool:
    return result.outcome not in _NEVER_REUSED and result.retry in (None, "steady")
