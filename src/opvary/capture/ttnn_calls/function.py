"""`ttnn:FILE.py:FUNCTION`. The function runs in a process of its own, which a fault of ttnn may end."""

from __future__ import annotations

import argparse
import json
import os
import sys
import tempfile
import traceback
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

from opvary.capture.options import refuse_capture_options
from opvary.capture.ttnn_calls.command import run_command
from opvary.capture.ttnn_calls.journal import CallCounter
from opvary.errors import UserError
from opvary.inputs.variation_file import VariationFile
from opvary.targets.choice import choose_target
from opvary.ttnn_api.convert import ttnn_error_text


def capture_function(
    spec: str,
    options: argparse.Namespace,
    device_params: dict[str, int],
    meanwhile: Callable[[VariationFile], object] | None = None,
    *,
    target: str = "dry",
) -> VariationFile:
    """Says on standard error what the file lacks. `meanwhile` gets the file as it grows."""
    file, _, name = spec.removeprefix("ttnn:").rpartition(":")
    if not file.endswith(".py"):
        raise UserError(f"{spec}: name a file and its function of the device, as in ttnn:model.py:run")
    refuse_capture_options(
        options, "with a ttnn function, which takes its keywords from --set", used=("--set", "--name")
    )
    path, arch = Path(file), options.arch or "blackhole"
    target = choose_target(target, arch)[0]

    def file_of(tally: CallCounter, *, has_ended: bool) -> VariationFile:
        about = {"source": f"ttnn:{path.name}:{name}", **tally.header(has_ended=has_ended)}
        return VariationFile(options.model_name or f"{path.stem}_{name}", tally.variations(), about)

    with tempfile.NamedTemporaryFile("r", encoding="utf-8") as failure:
        request = json.dumps([file, name, dict(options.model_settings), device_params, failure.name])
        ending = run_command(
            [sys.executable, "-m", __name__, request],
            target,
            arch,
            on_calls=lambda tally: meanwhile and meanwhile(file_of(tally, has_ended=False)),
            stdout=sys.__stderr__,
        )
        why = failure.read() or f"the process of {name} ended with status {ending.status}"
    if ending.status and not len(ending.tally):
        raise UserError(why)
    if ending.status:
        ending.tally.stop_reason = why
    for remark in ending.tally.warnings():
        print(f"opvary: warning: {remark}", file=sys.stderr)
    return file_of(ending.tally, has_ended=True)


def _call(file: str, name: str, keywords: dict[str, Any], device_params: dict[str, int], failure: str) -> int:
    from opvary.capture.models import find_function
    from opvary.capture.seeding import seeded

    folder = Path(file).resolve().parent
    sys.path.insert(0, str(folder))
    try:
        with seeded():
            function, ttnn = find_function(Path(file), name), import_module("ttnn")
            device = ttnn.open_device(**{"device_id": 0, **device_params})
            try:
                function(device, **keywords)
            finally:
                ttnn.close_device(device)
    except (Exception, SystemExit) as error:
        frames = [
            it
            for it in traceback.extract_tb(error.__traceback__)
            if Path(it.filename).resolve().is_relative_to(folder)
        ]
        place = "".join(f" at {Path(it.filename).name}:{it.lineno}" for it in frames[-1:])
        lead = "" if isinstance(error, UserError) else f"{name} raised {type(error).__name__}{place}: "
        Path(failure).write_text(lead + ttnn_error_text(error), encoding="utf-8")
        return 1
    return 0


if __name__ == "__main__":
    _status = _call(*json.loads(sys.argv[1]))
    sys.stdout.flush()
    os._exit(_status)  # ttnn prints pages about leaks at a normal exit
