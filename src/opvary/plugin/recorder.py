"""The controller's part: storing each result as it comes, then the reports and the exit status."""

from __future__ import annotations

import os
import re
import signal
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
import pytest

from opvary.errors import UserError
from opvary.plugin.cases import fails
from opvary.plugin.plan import Plan, remote_hosts
from opvary.plugin.progress import Progress
from opvary.reports import terminal_summary, write_reports
from opvary.reports.known import KnownFailures
from opvary.result import SKIPPING, Result, Run, RunInfo, RunWriter
from opvary.result.store import point_latest_at

_CASE_ID = re.compile(r"\[(.+?-\d{12})[-\]]")


class Recorder:
    def __init__(self, session: pytest.Session, plan: Plan) -> None:
        from opvary.runner.provenance import describe_run

        self._session, self._config, self._plan = session, session.config, plan
        self._variations = {variation.id: variation for variation in plan.variations}
        self._known = KnownFailures.load(plan.known) if plan.known else None
        self.info = describe_run(plan.options)
        self.info.shard, self.info.invocation = plan.shard, self.info.invocation | plan.selection()
        self._is_remote = bool(remote_hosts(self._config))
        self._results = {it.id: it for it in plan.resumed.results} if plan.resumed else {}
        if plan.resumed:
            self._continue(plan.resumed)
        self._started = time.monotonic() - self.info.seconds
        self._writer: RunWriter | None = None
        self._progress = Progress({})
        self._progress_line: str | None = None
        self._waiting: set[str] = set()
        self._stacks: list[RunInfo] = []
        self._problems: list[str] = []
        self._fatal: str | None = None
        if threading.current_thread() is threading.main_thread():  # a cancelled CI job also gets its report
            former = signal.signal(signal.SIGTERM, signal.default_int_handler)
            self._config.add_cleanup(lambda: _restore_termination(former))

    def _continue(self, resumed: Run) -> None:
        old, new = resumed.info, self.info
        before = {"target": old.target, "shard": old.shard, **old.options}
        now = {"target": new.target, "shard": new.shard, **new.options}
        if not self._is_remote:
            before |= old.versions | {
                name: value for name, value in old.stack.items() if name.endswith("hash")
            }
            now |= new.versions | new.stack
        for name, value in before.items():
            if now.get(name, value) != value:
                raise UserError(
                    f"{resumed.path}: cannot be resumed: {name} was {value}, and is now {now[name]}"
                )
        new.started, new.seconds, new.chip = old.started, old.seconds, old.chip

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
        ids = {found[1] for test_id in test_ids if (found := _CASE_ID.search(test_id))} & set(
            self._variations
        )
        if self._writer is not None or not (ids or plan.resumed or plan.shard):
            return
        assert plan.folder is not None
        self._waiting = ids
        self._progress = Progress({name: cost(self._variations[name]) for name in ids}, plan.reusable)
        self.info.planned = len(ids | plan.done)
        try:
            self._writer = RunWriter(plan.folder, self.info, resume=plan.resumed is not None)
        except UserError as error:
            raise pytest.UsageError(str(error)) from None
        for stale in ("triage.json", "score.md", "index.html"):
            (plan.folder / stale).unlink(missing_ok=True)
        if not plan.options.report_dir and not plan.resumed:
            point_latest_at(plan.folder)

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
        self._results[result.id] = result
        self._waiting.discard(result.id)
        self._progress_line = (
            self._progress.advance(result.id, was_run=not result.reused) or self._progress_line
        )

    def pytest_runtest_logfinish(self) -> None:
        """After the case's own mark, so that the mark stays on its line."""
        line, self._progress_line = self._progress_line, None
        if line and (terminal := self._config.pluginmanager.get_plugin("terminalreporter")):
            terminal.write_line(
                ("\n" if terminal._tw.width_of_current_line and not terminal.currentfspath else "") + line
            )

    def _stop(self, cause: str) -> None:
        self._fatal = self._fatal or cause
        self._session.shouldfail = cause
        if distributed := self._config.pluginmanager.get_plugin("dsession"):
            distributed.shouldstop = cause

    @property
    def _run(self) -> Run:
        order = {name: place for place, name in enumerate(self._variations)}
        return Run(
            self.info, sorted(self._results.values(), key=lambda it: order.get(it.id, 0)), self._plan.folder
        )

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self._writer is None:
            return
        lost = self._judge_run(session)
        self.info.finished = not self._waiting and not lost
        self.info.seconds = round(time.monotonic() - self._started, 3)
        try:
            self._writer.save_info()
            write_reports(self._run, self._writer.folder)
        except UserError as error:
            self._fatal = self._fatal or str(error)
        finally:
            self._writer.close()
        if self._fatal:
            session.exitstatus = pytest.ExitCode.USAGE_ERROR

    def _judge_run(self, session: pytest.Session) -> bool:
        """Fail a run for what no single test shows. Returns whether the device was lost."""
        from opvary.runner.runner import DEVICE_LOST

        results = self._results.values()
        lost = [it.message for it in results if it.message.startswith(DEVICE_LOST)]
        if lost:
            self._problems.append(
                f"{len(lost)} cases were not run, since {lost[0]}. See `opvary doctor`, then --resume"
            )
        elif results and not self._waiting and all(it.outcome in SKIPPING for it in results):
            self._problems.append("every case was skipped, so nothing was tested")
        strict = self._plan.options.strict
        if earlier := [
            it for it in results if it.id in self._plan.done and fails(it, strict=strict) and not it.known
        ]:
            self._problems.append(
                f"{len(earlier)} cases failed before the run was resumed, such as {earlier[0].id}"
            )
        if session.exitstatus in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED):
            is_empty = not results and not (
                self._plan.shard and self._plan.variations and not self._plan.keyword
            )
            passed = session.exitstatus if is_empty else pytest.ExitCode.OK
            session.exitstatus = pytest.ExitCode.TESTS_FAILED if self._problems else passed
        return bool(lost)

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._writer is None:
            return
        run, out = self._run, terminalreporter
        out.write_line("")
        out.write_line(terminal_summary(run, out._tw.fullwidth, out.hasmarkup).rstrip())
        for line in self._known.review(run) if self._known else []:
            out.write_line(line, yellow=True)
        if self._plan.reason != "as asked":
            out.write_line(f"Target: {self.info.target}, since {self._plan.reason}.")
        folder = self._writer.folder
        out.write_line(
            f"Stored in {os.path.relpath(folder) if folder.is_relative_to(Path.cwd()) else folder}"
        )
        for problem in filter(None, [*self._problems, self._fatal]):
            out.write_line(f"opvary: error: {problem}", red=True, bold=True)


def _restore_termination(handler: Any) -> None:
    signal.signal(signal.SIGTERM, handler or signal.SIG_DFL)
