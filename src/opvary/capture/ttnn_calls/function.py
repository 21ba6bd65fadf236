"""Capturing `ttnn:FILE.py:FUNCTION`. The function runs in its own process, because ttnn may abort."""

from __future__ import annotations

import argparse
import json
import os
import sys
import traceback
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

from opvary.capture.options import refuse_capture_options
from opvary.capture.ttnn_calls import child
from opvary.capture.ttnn_calls.command import Monitor, run_command
from opvary.capture.ttnn_calls.journal import CallCounter
from opvary.cleanup import ScratchFolder
from opvary.data.mesh import parse_mesh
from opvary.errors import UserError
from opvary.inputs.variation_file import VariationFile
from opvary.targets.choice import choose_target
from opvary.targets.clusters import has_rings
from opvary.targets.stack import default_chip
from opvary.ttnn_api.convert import ttnn_error_text
from opvary.ttnn_api.mesh import close_device, open_device

# Kept to the end, where a live check takes the tensors that are still in use for the program's results.
_returned: list[Any] = []


def capture_function(
    spec: str,
    options: argparse.Namespace,
    device_params: dict[str, int],
    meanwhile: Callable[[VariationFile], object] | None = None,
    *,
    target: str = "dry",
    monitor: Monitor | None = None,
) -> VariationFile:
    """Run the function on `target` and return its ttnn calls. Warnings go to standard error.

    `meanwhile` is called with the partial file whenever there are new calls. With a `monitor`, the
    caller reports what the capture lacks.
    """
    file, _, name = spec.removeprefix("ttnn:").rpartition(":")
    if not file.endswith(".py"):
        raise UserError(f"{spec}: name a file and a function that takes the device, as in ttnn:model.py:run")
    refuse_capture_options(
        options, "with a ttnn function, which takes its keywords from --set", used=("--set", "--name")
    )
    mesh = parse_mesh(options.mesh) if options.mesh else None
    path, arch = Path(file), options.arch or default_chip(options.board, is_mesh=mesh is not None)
    target = choose_target(target, arch, mesh)[0]
    # A fabric of rings also carries collectives along a line, but real boards may lack the cables for it.
    is_ring = target == "dry" and mesh is not None and has_rings(mesh)
    device = {"params": device_params, "mesh": mesh, "is_ring": is_ring}

    def variation_file(counter: CallCounter, *, has_ended: bool) -> VariationFile:
        about = {"source": f"ttnn:{path.name}:{name}", **counter.header(has_ended=has_ended)}
        return VariationFile(options.model_name or f"{path.stem}_{name}", counter.variations(), about)

    def report_new_calls(counter: CallCounter) -> None:
        if meanwhile:
            meanwhile(variation_file(counter, has_ended=False))

    with ScratchFolder() as folder:
        error_file = folder / "error.txt"
        error_file.touch()
        request = json.dumps([file, name, dict(options.model_settings), device, str(error_file)])
        result = run_command(
            [sys.executable, "-m", __name__, request],
            target,
            arch,
            mesh,
            board=options.board,
            on_calls=report_new_calls,
            stdout=sys.__stderr__,
            monitor=monitor,
        )
        reason = (
            error_file.read_text(encoding="utf-8")
            or f"the process of {name} ended with status {result.status}"
        )
    if result.status and not len(result.counter):
        raise UserError(reason)
    if result.status:
        result.counter.stop_reason = reason
    for warning in [] if monitor else result.counter.warnings():
        print(f"opvary: warning: {warning}", file=sys.stderr)
    return variation_file(result.counter, has_ended=True)


def _run_function(
    file: str, name: str, keywords: dict[str, Any], opening: dict[str, Any], error_path: str
) -> int:
    """Call the user's function with an open device, and return an exit status. Errors go to `error_path`."""
    from opvary.capture.dispatch import tensors_of
    from opvary.capture.models import find_function
    from opvary.capture.seeding import seeded

    folder = Path(file).resolve().parent
    sys.path.insert(0, str(folder))
    try:
        with seeded():
            function, ttnn = find_function(Path(file), name), import_module("ttnn")
            device = open_device(ttnn, **opening)
            try:
                _returned.extend(tensors_of(function(device, **keywords)))
            finally:
                close_device(ttnn, device)
    except (Exception, SystemExit, KeyboardInterrupt) as error:
        frames = [
            frame
            for frame in traceback.extract_tb(error.__traceback__)
            if Path(frame.filename).resolve().is_relative_to(folder)
        ]
        location = "".join(f" at {Path(frame.filename).name}:{frame.lineno}" for frame in frames[-1:])
        prefix = "" if isinstance(error, UserError) else f"{name} raised {type(error).__name__}{location}: "
        Path(error_path).write_text(prefix + ttnn_error_text(error), encoding="utf-8")
        return 1
    return 0


if __name__ == "__main__":
    _status = _run_function(*json.loads(sys.argv[1]))
    child.finish()
    sys.stdout.flush()
    os._exit(_status)  # ttnn prints pages about leaks at a normal exit
