"""Tracks the files and environment variables that users' kernels read as they load and run."""

from __future__ import annotations

import hashlib
import os
import sys
import sysconfig
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from importlib.util import source_from_cache
from itertools import chain
from pathlib import Path
from types import FrameType
from typing import Any

from opvary.data.environment import ALL_VARIABLES, VARIABLE
from opvary.files import bundled_folder
from opvary.kernel_api.loading import sources_of

_FILE_EVENTS = frozenset({"open", "os.listdir", "os.scandir"})
_PROCESS_EVENTS = frozenset({"subprocess.Popen", "os.system", "os.posix_spawn", "os.exec"})
_active_trackers: list[ReadTracker] = []


def state_of(path: Path) -> str:
    """Return a hash of a file's contents or of the names in a folder, or "absent"."""
    hashed = hashlib.sha256()
    with suppress(OSError):
        if path.is_dir():
            hashed.update(repr(sorted(set(os.listdir(path)) - {"__pycache__"})).encode())
            return hashed.hexdigest()[:16]
        if path.is_file():  # reading a pipe would empty it
            with path.open("rb") as file:
                while piece := file.read(2**20):
                    hashed.update(piece)
            return hashed.hexdigest()[:16]
    return "absent"


def path_of(name: str, folders: Sequence[Path]) -> Path:
    """Return the path for a name of the form `N:PATH`, which is relative to the Nth kernel folder.

    Such names stay valid when a folder is moved or copied.
    """
    number, _, relative = name.partition(":")
    return {str(n): folder for n, folder in enumerate(folders, 1)}.get(number, Path(os.devnull)) / relative


class ReadTracker:
    """Records which files and environment variables each of the user's source files reads."""

    def __init__(self, folders: Sequence[Path]) -> None:
        self._folders = folders
        self._file_states: dict[tuple[Path, Path], str] = {}  # by the file and the source that opened it
        self._variables: set[tuple[str, Path]] = set()  # each with the source that read it
        self._user_folders = tuple(f"{folder}/" for folder in folders)
        self._bundled = f"{bundled_folder('kernels')}/"
        self._library_folders: tuple[str, ...] = ()
        if folders:
            _install_hooks()

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Record the reads that happen inside the block."""
        packages = [
            getattr(sys.modules.get(name), "__path__", []) for name in ("opvary", "torch", "numpy", "ttnn")
        ]
        folders = [*chain(*packages), *_installation_folders(), "/proc", "/sys", "/dev"]
        self._library_folders = tuple(
            f"{folder}/" for folder in folders
        )  # ttnn may have been imported since last time
        _active_trackers.append(self)
        try:
            yield
        finally:
            _active_trackers.remove(self)

    def reads_of(self, file: Path | None, kernel_files: Collection[Path]) -> dict[str, str]:
        """Return all that this kernel file (or with None, any) has read so far, since it may have kept it.

        A file comes with its state. A variable comes with none, so that its value never leaves the process.
        """
        if not self._file_states and not self._variables:
            return {}
        known = {
            source for path in kernel_files if self._is_user_file(str(path)) for source in sources_of(path)
        }
        if file is not None and not self._is_user_file(str(file)):
            return {}
        own = sources_of(file) if file else known
        variables = {name for name, reader in self._variables if reader in own or reader not in known}
        if ALL_VARIABLES in variables:
            variables = {ALL_VARIABLES}
        return dict.fromkeys(sorted(variables), "") | {
            self._name(path): state
            for (path, reader), state in self._file_states.items()
            # Python opens a module only on its first import.
            if (path not in known if path.suffix == ".py" else reader in own or reader not in known)
        }

    def _name(self, path: Path) -> str:
        """Return the `N:PATH` name of a file, relative to the nearest kernel folder."""
        names = (f"{n}:{os.path.relpath(path, folder)}" for n, folder in enumerate(self._folders, 1))
        return min(names, key=lambda name: name.count("../"))

    def _is_user_file(self, path: str) -> bool:
        return path.startswith(self._user_folders) or not path.startswith(
            ("<", self._bundled, *self._library_folders)
        )

    def note_file(self, given: str, frame: FrameType | None) -> None:
        path = Path(os.path.abspath(given))
        if path.parent.name == "__pycache__":
            with suppress(ValueError):
                path = Path(source_from_cache(str(path)))
        if not self._is_user_file(f"{path}/") or path.is_relative_to(
            Path.cwd()
        ):  # the worker's scratch folder
            return
        if (reader := self._reader(frame)) and (path, reader) not in self._file_states:
            self._file_states[path, reader] = ""  # hashing it opens it again
            self._file_states[path, reader] = state_of(path)

    def note_variable(self, name: str, frame: FrameType | None) -> None:
        if reader := self._reader(frame):
            self._variables.add((name, reader))

    def _reader(self, frame: FrameType | None) -> Path | None:
        """Return the user's source file on whose behalf this frame runs."""
        while frame and not self._is_user_file(frame.f_code.co_filename):
            if frame.f_globals.get("__name__") == "opvary.runner.worker.session":
                return None
            frame = frame.f_back
        return Path(frame.f_code.co_filename) if frame else None


@cache
def _installation_folders() -> list[str]:
    return [sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")]


class _WatchedEnviron(os._Environ):
    """Python has no audit event for reading a variable. `getenv`, `get`, `in` and `copy` all come here."""

    def __getitem__(self, key: Any) -> Any:
        if _active_trackers:
            _active_trackers[-1].note_variable(VARIABLE + os.fsdecode(key), sys._getframe(1))
        return super().__getitem__(key)

    def __iter__(self) -> Iterator[Any]:
        if _active_trackers:
            _active_trackers[-1].note_variable(ALL_VARIABLES, sys._getframe(1))
        return super().__iter__()


@cache
def _install_hooks() -> None:
    """Install the hooks that report reads to the active tracker."""
    sys.addaudithook(_on_audit_event)
    # The objects stay the same, so this also covers `from os import environ`.
    os.environ.__class__ = os.environb.__class__ = _WatchedEnviron


def _on_audit_event(event: str, args: tuple[Any, ...]) -> None:
    if not _active_trackers:
        return
    if event in _PROCESS_EVENTS:
        _active_trackers[-1].note_variable(ALL_VARIABLES, sys._getframe(1))
    if event not in _FILE_EVENTS or not isinstance(args[0], str | bytes | os.PathLike):
        return
    caller = sys._getframe(1)
    if event == "open" and args[2] & (os.O_WRONLY | os.O_TRUNC):
        return
    if event == "open" or "importlib" not in caller.f_code.co_filename:  # an import lists every folder
        _active_trackers[-1].note_file(os.fsdecode(args[0]), caller)
