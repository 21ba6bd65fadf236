"""Leaving nothing behind, however a process ends."""

from __future__ import annotations

import fcntl
import glob
import os
import shutil
import signal
import socket
import tempfile
import threading
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path


class ScratchFolder:
    """A temporary folder. If its process is killed, the next one made in the same place removes it.

    Its process holds a lock on it, which the system releases even after `kill -9` or a power cut.
    """

    def __init__(self, parent: Path | None = None) -> None:
        # A lock on a folder is not seen by other hosts that share the file system.
        suffix = f".{socket.gethostname()[:12]}.tmp"
        draft = Path(tempfile.mkdtemp(prefix="opvary-", dir=parent))
        lock = os.open(draft, os.O_RDONLY)
        with suppress(OSError):  # where nothing can be locked, nothing counts as abandoned either
            fcntl.flock(lock, fcntl.LOCK_SH)
        self.path = draft.rename(f"{draft}{suffix}")
        self._finalizer = weakref.finalize(self, _remove_own_folder, self.path, lock, os.getpid())
        for folder in draft.parent.glob(f"opvary-*{glob.escape(suffix)}"):
            _remove_if_abandoned(folder)

    def __enter__(self) -> Path:
        return self.path

    def __exit__(self, *exception: object) -> None:
        self.remove()

    def remove(self) -> None:
        self._finalizer()


def _remove_own_folder(folder: Path, lock: int, creator: int) -> None:
    if os.getpid() == creator:  # a forked child must leave it to its parent
        shutil.rmtree(folder, ignore_errors=True)
        os.close(lock)


def _remove_if_abandoned(folder: Path) -> None:
    with suppress(OSError), ExitStack() as stack:
        lock = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        stack.callback(os.close, lock)
        if os.fstat(lock).st_uid == os.getuid():
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def termination_as_interrupt() -> Iterator[list[int]]:
    """Make SIGTERM and SIGHUP act as Ctrl-C inside the block, and yield the list of those that arrive."""
    received: list[int] = []
    owner = os.getpid()

    def interrupt(number: int, _: object) -> None:
        if os.getpid() != owner:  # a forked child, such as a data loader's, dies as its parent expects
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        received.append(number)
        raise KeyboardInterrupt

    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGTERM, signal.SIGHUP):
                if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                    stack.callback(signal.signal, number, signal.signal(number, interrupt) or signal.SIG_DFL)
        yield received
