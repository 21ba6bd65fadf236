"""The controller's part: storing each result as it comes, then the reports and the exit status."""

from __future__ import annotations

import os
import re
import signal
import threading
import traceback
from collections.abc import Generator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import pytest

from opvary.api.plan import Plan
from opvary.errors import UserError
from opvary.plugin.invocation import usage_errors
from opvary.plugin.progress import Progress
from opvary.reports import terminal_summary, write_reports
from opvary.result import SKIPPING, Result, Run, RunInfo, RunWriter

_CASE_ID = re.compile(r"\[(.+?-\d{12})[-\]]")


class Controller:
    def __init__(self, session: pytest.Session, plan: Plan) -> None:
        self._session, self._config, self._plan, self.info = session, session.config, plan, plan.info
        self._variations = {variation.id: variation for variation in plan.variations}
        self._writer: RunWriter | None = None
        self._progress = Progress({})
        self._progress_line: str | None = None
        self._chosen: set[str] = set()
        self._waiting: set[str] = set()
        self._standing = 0  # results of the resumed run that still hold
        self._stacks: list[RunInfo] = []
        self._problems: list[str] = []
        self._fatal: str | None = None
        if threading.current_thread() is threading.main_thread():  # a cancelled CI job also gets its report
            former = signal.signal(signal.SIGTERM, signal.default_int_handler)
            self._config.add_cleanup(partial(signal.signal, signal.SIGTERM, former or signal.SIG_DFL))  # type: ignore[arg-type]

    def pytest_report_header(self) -> str:
        return f"opvary: target {self.info.target} ({self._plan.reason})"

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self._begin([item.nodeid for item in session.items])

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids: list[str]) -> None:
        self._begin(ids)

    def _begin(self, test_ids: list[str]) -> None:
        from opvary.ops.cost import cost

        plan = self._plan
        ids = {found[1] for it in test_ids if (found := _CASE_ID.search(it))} & set(self._variations)
        if self._writer is not None or not (ids or plan.resumed or plan.shard):
            return
        self._chosen, self._waiting = ids, set(ids)
        self._progress = Progress(
            {name: cost(self._variations[name]) for name in ids}, {*plan.reusable, *plan.done}
        )
        with usage_errors():
            self._writer = plan.start_writer(ids)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        message = getattr(report, "opvary", {})
        if "fatal" in message:
            self._stop(message["fatal"])
        if "info" in message:
            self._note_host(msgspec.json.decode(message["info"], type=RunInfo))
        if "result" in message:
            self._store(msgspec.json.decode(message["result"], type=Result))
        elif (
            report.failed
            and not message
            and (found := _CASE_ID.search(report.nodeid))
            and found[1] in self._waiting
        ):
            # A crashed xdist process sends a report without our data.
            cause = f"the pytest process that ran it failed: {report.longreprtext.strip()[-300:]}"
            self._store(Result.of(self._variations[found[1]], self.info.target, "error", cause))

    def _note_host(self, theirs: RunInfo) -> None:
        """The stack that counts is that of the hosts that run the cases."""
        first = self._stacks[0] if self._stacks else theirs
        self._stacks.append(theirs)
        if (theirs.versions, theirs.stack.get("ttnn_hash")) != (first.versions, first.stack.get("ttnn_hash")):
            self._problems.append(f"{theirs.host} has another stack than {first.host}: {theirs.versions}")
        self.info.chip = theirs.chip or self.info.chip
        self.info.versions, self.info.stack, self.info.environment = (
            first.versions,
            first.stack,
            first.environment,
        )
        with suppress(UserError):  # the next result will meet the same full disk
            if self._writer is not None:
                self._writer.save_info()

    def _store(self, result: Result) -> None:
        if self._writer is None or self._fatal:
            return
        try:
            self._writer.append(result)
        except UserError as error:
            self._stop(str(error))
            return
        self._waiting.discard(result.id)
        stands = result == self._plan.done.get(result.id)
        self._standing += stands and result.fingerprint is not None
        line = self._progress.advance(result.id, was_run=not (result.reused or stands))
        self._progress_line = line or self._progress_line

    def pytest_runtest_logfinish(self) -> None:
        """After the case's own mark, so that the mark stays on its line."""
        line, self._progress_line = self._progress_line, None
        if line and (terminal := self._config.pluginmanager.get_plugin("terminalreporter")):
            is_mid_line = terminal._tw.width_of_current_line and not terminal.currentfspath
            terminal.write_line(f"\n{line}" if is_mid_line else line)

    def _stop(self, cause: str) -> None:
        self._fatal = self._fatal or cause
        self._session.shouldfail = cause
        if distributed := self._config.pluginmanager.get_plugin("dsession"):
            distributed.shouldstop = cause

    def _in_order(self, run: Run) -> Run:
        order = {name: place for place, name in enumerate(self._variations)}
        return replace(run, results=sorted(run.results, key=lambda it: order.get(it.id, 0)))

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self._writer is None:
            return
        self._judge_run(session, self._writer.run.results)
        try:
            self._writer.finish(cut_short=bool(self._waiting))
            if not self._writer.keeps_old:
                write_reports(self._in_order(self._writer.run), self._writer.folder)
        except UserError as error:
            self._fatal = self._fatal or str(error)
        except Exception:  # pytest would let it through, and Python would exit as for a failed case
            self._problems.append(f"opvary itself failed:\n{traceback.format_exc()}")
            session.exitstatus = pytest.ExitCode.INTERNAL_ERROR
        if self._fatal:
            session.exitstatus = pytest.ExitCode.USAGE_ERROR

    def _judge_run(self, session: pytest.Session, results: list[Result]) -> None:
        """Fail a run for what no single test shows."""
        plan, strict = self._plan, self._plan.options.strict
        lost = [it.message for it in results if it.has("device_lost")]
        if lost:
            then = "run again" if self._writer and self._writer.keeps_old and not plan.resumed else "--resume"
            self._problems.append(
                f"{len(lost)} cases were not run, since {lost[0]}. See `opvary doctor`, then {then}"
            )
        elif results and not self._waiting and all(it.outcome in SKIPPING for it in results):
            self._problems.append("every case was skipped, so nothing was tested")
        if earlier := [
            it for it in results if it.id not in self._chosen and it.fails(strict=strict) and not it.known
        ]:
            self._problems.append(
                f"{len(earlier)} cases failed before the run was resumed, such as {earlier[0].id}"
            )
        if session.exitstatus in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED):
            is_empty = not results and not (plan.shard and plan.variations and not plan.keyword)
            passed = session.exitstatus if is_empty else pytest.ExitCode.OK
            session.exitstatus = pytest.ExitCode.TESTS_FAILED if self._problems else passed

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_terminal_summary(self, terminalreporter: Any) -> Generator[None, None, None]:
        yield  # pytest's own list of failures may be thousands of lines long, and would bury the answer
        if self._writer is None:
            return
        run, out = self._in_order(self._writer.run), terminalreporter
        out.write_line("")
        out.write_line(terminal_summary(run, out._tw.fullwidth, out.hasmarkup, out.verbosity).rstrip())
        for line in self._plan.known_failures.review(run) if self._plan.known_failures else []:
            out.write_line(line, yellow=True)
        if self._plan.reason != "as asked":
            out.write_line(f"Target: {self.info.target}, since {self._plan.reason}.")
        folder = self._writer.folder
        place = os.path.relpath(folder) if folder.is_relative_to(Path.cwd()) else folder
        if self._plan.resumed and not self._writer.keeps_old:
            finished = sum(it.fingerprint is not None for it in self._plan.done.values())
            out.write_line(f"Resumed: {self._standing:,} of {finished:,} earlier results were found to hold.")
        out.write_line(
            f"No case ran, so the run in {place} is as it was."
            if self._writer.keeps_old
            else f"Stored in {place}"
        )
        for problem in filter(None, [*self._problems, self._fatal]):
            out.write_line(f"opvary: error: {problem}", red=True, bold=True)
