"""A process that ends a command when opvary dies, which opvary cannot do itself after SIGKILL.

It waits on a pipe from opvary. The pipe closes however opvary ends.
"""

import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil


class Watchdog:
    """Kills the watched process tree, and deletes `folder`, if this process dies inside the `with` block."""

    def __init__(self, folder: Path) -> None:
        # Run this file by path, so that it imports only psutil, and in a new session, so that Ctrl-C misses it.
        self._process = subprocess.Popen(
            [sys.executable, __file__, str(folder)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            start_new_session=True,
        )

    def __enter__(self) -> "Watchdog":
        return self

    def __exit__(self, *exception: object) -> None:
        self._process.kill()
        self._process.communicate()

    def watch(self, process_id: int) -> None:
        """Tell the watchdog which process to kill, with its descendants."""
        assert self._process.stdin is not None
        self._process.stdin.write(b"%d\n" % process_id)
        self._process.stdin.flush()


def _wait_and_clean_up(folder: str) -> None:
    """Read a process id, wait for standard input to close, then kill that process tree and delete `folder`."""
    with suppress(psutil.Error, ValueError):
        command = psutil.Process(int(sys.stdin.readline()))
        sys.stdin.read()
        command.suspend()  # so that it starts no child while they are listed
        for process in [*command.children(recursive=True), command]:
            with suppress(psutil.Error):
                process.kill()
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    _wait_and_clean_up(sys.argv[1])
