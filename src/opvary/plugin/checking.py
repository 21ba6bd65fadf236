"""`--check-calls`: check the ttnn calls of each test, from its setup to the end of its body."""

from __future__ import annotations

from collections.abc import Generator
from typing import Any

import pytest

from opvary.programs.live.block import Check
from opvary.words import count

_CHECK = pytest.StashKey[Check]()
_VERDICT = "opvary_verdict"  # a user property, which reaches the controller under xdist
_TITLE = "opvary check"


class CheckCalls:
    """Fails a test that has a culprit, and adds the answer to the report of any test that fails."""

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None, None, None]:
        item.stash[_CHECK] = check = Check(
            item.name
        ).__enter__()  # fixtures may upload, or compute the reference
        try:
            return (yield)
        except BaseException as error:
            _finish(item, check, error)
            raise

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        check = item.stash[_CHECK]
        try:
            yield
        except BaseException as error:
            _finish(item, check, error)
            raise
        _finish(item, check, None)
        if check.culprit:
            del item.stash[_CHECK]  # the failure is the answer, so the report needs no section
            pytest.fail(str(check), pytrace=False)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_teardown(self, item: pytest.Item) -> None:
        if _CHECK in item.stash:
            item.stash[_CHECK].cancel()  # with --setup-only, the body never runs
            del item.stash[_CHECK]

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, Any, Any]:
        report = yield
        check = item.stash.get(_CHECK, None)
        if report.failed and check and _saw_calls(check):
            if hasattr(report.longrepr, "addsection"):
                report.longrepr.addsection(_TITLE, str(check))
            else:
                report.sections.append((_TITLE, str(check)))
        return report

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        reports = (report for group in terminalreporter.stats.values() for report in group)
        verdicts = {
            report.nodeid: verdict
            for report in reports
            for name, verdict in getattr(report, "user_properties", ())
            if name == _VERDICT
        }
        terminalreporter.section(_TITLE)
        for verdict in filter(None, verdicts.values()):
            terminalreporter.line(verdict)
        if unseen := list(verdicts.values()).count(""):
            terminalreporter.line(
                f"No ttnn call was seen, and so nothing was checked, in {count(unseen, 'test')}."
            )


def _saw_calls(check: Check) -> bool:
    return bool(check.culprit or check.answer.get("checked") or check.answer.get("unchecked"))


def _finish(item: pytest.Item, check: Check, error: BaseException | None) -> None:
    if isinstance(error, pytest.skip.Exception):
        check.cancel()
        return
    check.finish(error)
    item.user_properties.append((_VERDICT, check.answer["verdict"] if _saw_calls(check) else ""))
    if isinstance(error, KeyboardInterrupt):  # pytest makes no report of this test
        item.config.get_terminal_writer().write(f"\n{check}")
