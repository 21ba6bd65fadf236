"""The context manager behind `with opvary.check():` and `pytest --check-calls`."""

from __future__ import annotations

import atexit
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from opvary.cleanup import ScratchFolder
from opvary.data.mesh import mesh_text
from opvary.data.store import check_run_folder, new_run_folder
from opvary.errors import UserError
from opvary.files import home
from opvary.programs.live.answer import UNNAMED, is_complete, live_answer, write_live_answer
from opvary.programs.live.conclusion import Ending, conclude, store_run
from opvary.programs.live.judging import is_stand_in
from opvary.programs.live.listener import LiveListener, new_reference_recorder
from opvary.programs.live.log import LogReader
from opvary.programs.live.page import write_check_page
from opvary.programs.live.suspects import Rerunner, RerunnerOnDevice, RerunnerWithCachedPrograms
from opvary.reports.layout import Terminal
from opvary.runner.device import WorkerDevice
from opvary.runner.options import RunOptions
from opvary.targets.choice import unavailable_reason
from opvary.ttnn_api.convert import ttnn_error_text
from opvary.ttnn_api.interceptor import unobserved, when_imported
from opvary.ttnn_api.mesh import close_device, mesh_of_device, open_device

_TEXT_WIDTH = 110


class Check:
    """Checks the ttnn calls of a `with` block, and raises `AssertionError` at its end if there is a culprit.

    It raises too if the port cannot be compared with its reference, for which `opvary check` also exits with 1.

    Afterwards `answer` holds what `opvary check --json` prints, and `str()` gives the text. The run is stored in
    `report_dir`, or under `reports/` if there is a culprit. With `judge_all`, repeated calls are never sampled.
    An exception from the block passes through, after the answer is printed to standard error.

    On a card, suspects are rerun on the program's own device. Only with `keep_program_cache=False` may that
    compile new programs or clear the cache, which reruns at higher settings need.
    """

    def __init__(
        self,
        name: str = UNNAMED,
        *,
        report_dir: str | os.PathLike[str] | None = None,
        judge_all: bool = False,
        keep_program_cache: bool = True,
    ) -> None:
        self.answer: dict[str, Any] = {}
        self.keep_program_cache = keep_program_cache
        self._name, self._judges_all = name, judge_all
        self._report_dir = Path(report_dir) if report_dir else None
        self._text = "The check has not finished."
        self._cleanup: ExitStack | None = None
        self._listener: LiveListener | None = None

    @property
    def culprit(self) -> dict[str, Any] | None:
        """The first call that spoils the answer: its `kind`, `op`, `file`, `line` and `message`."""
        return self.answer.get("culprit")

    @property
    def has_failed(self) -> bool:
        """Whether there is a culprit, or the answer covers only a part of the program."""
        return bool(self.culprit or self.answer.get("partial"))

    @property
    def device(self) -> Any:
        """The device of the latest call, while the check is running."""
        return self._listener.device if self._listener else None

    def __str__(self) -> str:
        return self._text

    def __enter__(self) -> Check:
        if self._cleanup is not None:
            raise UserError("this check is already running")
        if self._report_dir:
            check_run_folder(self._report_dir)
        self._scratch = ScratchFolder()
        folder, self._listener = self._scratch.path, None
        with ExitStack() as cleanup:
            reference = new_reference_recorder(folder)
            cleanup.enter_context(reference[1])
            cleanup_later = cleanup.enter_context(ExitStack())

            def listen(ttnn: Any) -> None:
                listener = LiveListener(ttnn, folder, judges_all=self._judges_all, reference=reference)
                self._listener = cleanup_later.enter_context(listener)

            when_imported(listen, cleanup)
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, error_type: Any, error: BaseException | None, traceback: Any) -> None:
        __tracebackhide__ = True
        self.finish(error)
        if error is not None:
            print(self, file=sys.stderr, end="")
        elif self.has_failed:
            raise AssertionError(self._text)
        elif not is_complete(self.answer):
            print(self.answer["verdict"], file=sys.stderr)

    def cancel(self) -> None:
        """Stop listening, without an answer."""
        if self._cleanup is not None:
            self._cleanup.close()
            self._scratch.remove()
        self._cleanup = self._listener = None

    def finish(self, error: BaseException | None = None) -> None:
        """Stop listening and work out the answer. `error` is what ended the block early."""
        assert self._cleanup is not None
        self._cleanup.close()
        try:
            with unobserved():
                self._conclude(error)
        finally:
            self.cancel()

    def _conclude(self, error: BaseException | None) -> None:
        ending = Ending()
        if isinstance(error, KeyboardInterrupt):
            ending = Ending("it was interrupted", is_interrupted=True)
        elif isinstance(error, AssertionError):  # its text may hold whole tensors
            ending = Ending("it ended at a failed assertion")
        elif error is not None:
            ending = Ending(f"it raised {type(error).__name__}: {ttnn_error_text(error)}".removesuffix(": "))
        with _rerunner(self._listener, keeps_cache=self.keep_program_cache) as rerunner:
            conclusion = conclude(LogReader(self._scratch.path).read(), ending, rerunner)
        options, folder = rerunner.options, self._report_dir
        if folder or conclusion.culprit:
            folder = folder or new_run_folder(options.target)
            store_run(conclusion, self._name, options, folder)
        self.answer = live_answer(self._name, conclusion, options.target)
        self.answer |= {"target": options.target, "run": folder and str(folder)}
        if folder:
            write_check_page(self.answer, conclusion, folder)
        out = Terminal(_TEXT_WIDTH, color=False)
        write_live_answer(out, self.answer, conclusion, folder)
        self._text = out.text()


@contextmanager
def _rerunner(listener: LiveListener | None, *, keeps_cache: bool) -> Iterator[Rerunner]:
    """Yield a rerunner that leaves the program's device alone, where a second one can be opened."""
    if listener is None or listener.device is None:
        yield Rerunner(RunOptions(target="model"), None)
        return
    mesh = mesh_of_device(listener.device)
    options = replace(listener.options, arch=listener.chip, mesh=mesh_text(mesh) if mesh else None)
    ttnn = sys.modules["ttnn"]
    if options.target == "sim" and not unavailable_reason("sim", options.arch, mesh):
        with _environment_for_worker():
            yield Rerunner(options, _shared_worker(options))
    elif is_stand_in(ttnn):
        yield RerunnerOnDevice(options, ttnn, lambda: listener.device)
    elif not listener.is_device_closed:
        kind = RerunnerWithCachedPrograms if keeps_cache else RerunnerOnDevice
        yield kind(options, ttnn, lambda: listener.device)
    elif mesh:  # opening it again would change the program's fabric
        yield Rerunner(options, None)
    else:
        with ExitStack() as cleanup:

            def reopen() -> Any:
                params = options.device_params | {"device_id": listener.device.get_device_ids()[0]}
                device = open_device(ttnn, params, None)
                cleanup.callback(close_device, ttnn, device)
                return device

            yield RerunnerOnDevice(options, ttnn, reopen)


@cache
def _shared_worker(options: RunOptions) -> WorkerDevice:
    """Return one worker for all the checks of a process, since starting one takes seconds."""
    worker = WorkerDevice(options)
    atexit.register(worker.close)
    return worker


@contextmanager
def _environment_for_worker() -> Iterator[None]:
    """Hide the variables that opvary set for this process: its hooks, and its own slot of compiled kernels."""
    names = ["OPVARY_EXEC"]
    if Path(os.environ.get("TT_METAL_CACHE", "/")).is_relative_to(home()):
        names.append("TT_METAL_CACHE")
    hidden = {name: os.environ.pop(name) for name in names if name in os.environ}
    try:
        yield
    finally:
        os.environ.update(hidden)
