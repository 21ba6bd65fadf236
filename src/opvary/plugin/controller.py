"""The controller's part: storing each result as it comes, then the reports and the exit status."""

from __future__ import annotations

import os
import re
import traceback
from collections.abc import Generator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import msgspec
import pytest

from opvary.cleanup import termination_as_interrupt
from opvary.data.result import Result
from opvary.data.store import EVIDENCE_FOLDER, RunInfo
from opvary.errors import UserError
from opvary.files import FileKind, Output, write_atomically
from opvary.plugin.invocation import usage_errors
from opvary.progress import ProgressMeter
from opvary.reports.score import terminal_summary
from opvary.reports.write import write_reports
from opvary.runner.batch import Batch, BatchRecorder

_CASE_ID = re.compile(r"\[(.+?-\d{12})[-\]]")
_JUNIT_FILE = FileKind.starting("a JUnit report", r"(<\?xml[^>]*>\s*)?<testsuite")


class Controller:
    """Passes pytest's events on to a `BatchRecorder`, and its answer back to pytest."""

    def __init__(self, session: pytest.Session, batch: Batch) -> None:
        self._session, self._config, self._batch = session, session.config, batch
        self._variations = {variation.id: variation for variation in batch.variations}
        self._recorder: BatchRecorder | None = None
        self._progress_lines: list[str] = []
        self._problems: list[str] = []
        self._fatal: str | None = None
        if junit_file := getattr(self._config.option, "xmlpath", None):  # pytest would write over anything
            Output(junit_file, _JUNIT_FILE, inputs=batch.input_files())
        signals = ExitStack()
        signals.enter_context(termination_as_interrupt())  # a cancelled CI job also gets its report
        self._config.add_cleanup(signals.close)

    def pytest_report_header(self) -> str:
        return f"opvary: target {self._batch.options.target} ({self._batch.reason})"

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self._begin([item.nodeid for item in session.items])

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids: list[str]) -> None:
        self._begin(ids)

    def _begin(self, test_ids: list[str]) -> None:
        """Start recording, once the tests have been collected."""
        matches = filter(None, map(_CASE_ID.search, test_ids))
        ids = {match[1] for match in matches} & set(self._variations)
        if self._recorder is None and (ids or self._batch.resumed or self._batch.shard):
            with usage_errors():
                self._recorder = BatchRecorder(self._batch, ids, ProgressMeter(self._progress_lines.append))

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        message = getattr(report, "opvary", {})
        if "fatal" in message:
            self._stop(message["fatal"])
        if self._recorder is None or self._fatal:
            return
        if "info" in message:
            self._recorder.add_host(msgspec.json.decode(message["info"], type=RunInfo))
        case_id = _CASE_ID.search(report.nodeid)
        try:
            if "result" in message:
                self._recorder.add(msgspec.json.decode(message["result"], type=Result))
                self._store_evidence(self._recorder.writer.folder, message.get("evidence", "{}"))
            elif report.failed and case_id and case_id[1] in self._recorder.waiting:
                # A crashed xdist process sends a report without our data.
                cause = f"the pytest process that ran it failed: {report.longreprtext.strip()[-300:]}"
                variation = self._variations[case_id[1]]
                self._recorder.add(Result.of(variation, self._batch.options.target, "error", cause))
        except UserError as error:
            self._stop(str(error))

    @staticmethod
    def _store_evidence(run_folder: Path, encoded_files: str) -> None:
        """Write the evidence that another host sent into the run."""
        folder = (run_folder / EVIDENCE_FOLDER).resolve()
        for name, content in msgspec.json.decode(encoded_files, type=dict[str, bytes]).items():
            if (path := (folder / name).resolve()).is_relative_to(folder):
                write_atomically(path, content)

    def pytest_runtest_logfinish(self) -> None:
        """Print progress after the case's own mark, so that the mark stays on its line."""
        terminal = self._config.pluginmanager.get_plugin("terminalreporter")
        if terminal and self._progress_lines:
            line = self._progress_lines.pop()
            is_mid_line = terminal._tw.width_of_current_line and not terminal.currentfspath
            terminal.write_line(f"\n{line}" if is_mid_line else line)

    def _stop(self, cause: str) -> None:
        """End the session because of an error that would affect every case."""
        self._fatal = self._fatal or cause
        self._session.shouldfail = cause
        if distributed := self._config.pluginmanager.get_plugin("dsession"):
            distributed.shouldstop = cause

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        recorder, batch = self._recorder, self._batch
        if recorder is None:
            return
        self._problems = recorder.problems()
        if session.exitstatus in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED):
            if self._problems:
                session.exitstatus = pytest.ExitCode.TESTS_FAILED
            elif recorder.writer.run.results or (batch.shard and not batch.keyword):  # a shard may be empty
                session.exitstatus = pytest.ExitCode.OK
        try:
            recorder.finish()
            if not recorder.writer.holds_old_run:
                write_reports(recorder.run, recorder.writer.folder)
        except UserError as error:
            self._fatal = self._fatal or str(error)
        except Exception:  # pytest would let it through, and Python would exit as for a failed case
            self._problems.append(f"opvary itself failed:\n{traceback.format_exc()}")
            session.exitstatus = pytest.ExitCode.INTERNAL_ERROR
        if self._fatal:
            session.exitstatus = pytest.ExitCode.USAGE_ERROR

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_terminal_summary(self, terminalreporter: Any) -> Generator[None, None, None]:
        yield  # pytest's own list of failures may be thousands of lines long, and would bury the answer
        if self._recorder is None:
            return
        run, writer, batch, out = self._recorder.run, self._recorder.writer, self._batch, terminalreporter
        out.write_line("")
        out.write_line(terminal_summary(run, out._tw.fullwidth, out.hasmarkup, out.verbosity).rstrip())
        for line in batch.known_failures.review(run) if batch.known_failures else []:
            out.write_line(line, yellow=True)
        if batch.reason != "as asked":
            out.write_line(f"Target: {batch.options.target}, since {batch.reason}.")
        place = os.path.relpath(writer.folder) if writer.folder.is_relative_to(Path.cwd()) else writer.folder
        if writer.holds_old_run:
            out.write_line(f"No case ran, so the run in {place} is as it was.")
        else:
            if batch.resumed:
                finished = sum(result.fingerprint is not None for result in batch.done.values())
                held = self._recorder.still_valid
                out.write_line(f"Resumed: {held:,} of {finished:,} earlier results are still valid.")
            out.write_line(f"Stored in {place}")
        for problem in filter(None, [*self._problems, self._fatal]):
            out.write_line(f"opvary: error: {problem}", red=True, bold=True)
