"""Running a command so that its ttnn opens a chosen target, and recording its calls."""

from __future__ import annotations

import json
import os
import signal
import subprocess
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from opvary.capture.native.journal import JournalReader
from opvary.capture.native.tally import Tally
from opvary.errors import UserError
from opvary.targets.environment import environment
from opvary.targets.kernel_cache import CacheSlot
from opvary.variation import Variation

_STARTUP = Path(__file__).with_name("startup")
_POLL_SECONDS = 0.5


@dataclass(frozen=True)
class Ending:
    status: int  # as a shell gives it
    tally: Tally
    last: tuple[Variation, str] | None  # the latest call, and its line


def run_command(
    words: Sequence[str],
    target: str,
    arch: str,
    *,
    on_calls: Callable[[Tally], None] | None = None,
    compiles: bool = False,
    stdout: Any = None,
) -> Ending:
    """Calls are recorded if there is `on_calls`, which hears of new ones while the command runs."""
    if on_calls and target == "model":
        raise UserError(
            "only real ttnn's calls can be captured, and the model is a stand-in; use --target dry"
        )
    with ExitStack() as cleanup:
        folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="opvary-")))
        settings: dict[str, Any] = {"target": target, "cache": None, "dispatches": compiles}
        if target != "model":
            slot = CacheSlot(target)
            cleanup.callback(slot.release)
            settings["cache"] = str(slot.path)
        variables = environment(target, arch)
        variables.setdefault("TT_METAL_LOGS_PATH", str(folder))  # or ttnn writes into the current folder
        variables["OPVARY_EXEC"] = json.dumps(settings | {"journal": str(folder) if on_calls else None})
        variables["PYTHONPATH"] = os.pathsep.join(filter(None, [str(_STARTUP), variables.get("PYTHONPATH")]))
        try:
            process = subprocess.Popen(words, env=variables, stdout=stdout)
        except OSError as error:
            raise UserError(f"{words[0]}: cannot be run: {error.strerror}") from None
        cleanup.callback(process.kill)
        journal, known = JournalReader(folder), 0
        with _passing_signals_to(process):
            while process.returncode is None:
                with suppress(subprocess.TimeoutExpired):
                    process.wait(_POLL_SECONDS)
                journal.catch_up()
                if on_calls and len(journal.tally) > known:
                    known = len(journal.tally)
                    on_calls(journal.tally)
        status = process.returncode
        return Ending(status if status >= 0 else 128 - status, journal.tally, journal.last)


@contextmanager
def _passing_signals_to(process: subprocess.Popen[bytes]) -> Iterator[None]:
    """The command gets Ctrl-C from the terminal. A hung ttnn call does not heed it, so a second one kills."""
    interruptions = 0

    def handle(number: int, _: Any) -> None:
        nonlocal interruptions
        interruptions += 1
        if interruptions > 1:
            process.kill()
        elif number != signal.SIGINT:
            process.send_signal(number)

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    earlier = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
