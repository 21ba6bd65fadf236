"""`--check-calls`: check the ttnn calls of each test, from its setup to the end of its body."""

from __future__ import annotations

from collections.abc import Generator
from typing import Any

import pytest

from opvary.programs.live.answer import is_complete
from opvary.programs.live.block import Check
from opvary.words import count

_CHECK = pytest.StashKey[Check]()
_VERDICT = "opvary_verdict"  # a user property, which reaches the controller under xdist
_TITLE = "opvary check"


class CheckCalls:
    """Fails a test that a `with opvary.check()` would, and adds the answer to the report of any test that fails."""

    def __init__(self) -> None:
        self._fixture_values: dict[pytest.FixtureDef[Any], Any] = {}

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: pytest.FixtureDef[Any]) -> Generator[None, Any, Any]:
        self._fixture_values[fixturedef] = value = yield
        return value

    def pytest_fixture_post_finalizer(self, fixturedef: pytest.FixtureDef[Any]) -> None:
        self._fixture_values.pop(fixturedef, None)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None, None, None]:
        # The check starts here, since fixtures may upload, or compute the reference.
        item.stash[_CHECK] = check = Check(item.name).__enter__()
        try:
            return (yield)
        except BaseException as error:
            self._finish(item, check, error)
            raise

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        check = item.stash[_CHECK]
        try:
            yield
        except BaseException as error:
            self._finish(item, check, error)
            raise
        self._finish(item, check, None)
        if check.has_failed:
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
        seen = list(filter(None, verdicts.values()))
        # Those that need attention come last, where they stay on the screen.
        for verdict, needs_attention in sorted(seen, key=lambda pair: pair[1]):
            terminalreporter.line(verdict, yellow=needs_attention)
        if unseen := len(verdicts) - len(seen):
            terminalreporter.line(
                f"No ttnn call was seen, and so nothing was checked, in {count(unseen, 'test')}."
            )

    def _finish(self, item: pytest.Item, check: Check, error: BaseException | None) -> None:
        if isinstance(error, pytest.skip.Exception):
            check.cancel()
            return
        # Only a device that is the test's own has no later user of its program cache.
        scopes = {fixture.scope for fixture, value in self._fixture_values.items() if value is check.device}
        check.keep_program_cache = scopes != {"function"}
        check.finish(error)
        summary = None
        if _saw_calls(check):
            summary = check.answer["verdict"], check.has_failed or not is_complete(check.answer)
        item.user_properties.append((_VERDICT, summary))
        if isinstance(error, KeyboardInterrupt):  # pytest makes no report of this test
            item.config.get_terminal_writer().write(f"\n{check}")


def _saw_calls(check: Check) -> bool:
    return bool(check.culprit or check.answer.get("checked") or check.answer.get("unchecked"))
