"""The pytest plugin. Load it from a `conftest.py` or with `-p opvary.plugin`.

It does nothing until `optests/` is run, so it can sit beside any other tests.
"""

from __future__ import annotations

from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING, Any

import pytest

from opvary.files import bundled
from opvary.memory import lasting_objects
from opvary.plugin import distribution
from opvary.plugin.cases import Case, Cases
from opvary.plugin.plan import Plan, add_plan_options, runs_optests, usage_errors
from opvary.plugin.recorder import Recorder
from opvary.runner.options import add_run_options
from opvary.runner.supervisor import Supervisor
from opvary.variation import Variation

if TYPE_CHECKING:
    from opvary.runner.runner import Runner

__all__ = ["Case"]


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("opvary", "running variations on Tenstorrent hardware")

    def add(flag: str, **how: Any) -> None:
        if flag != "--strict":  # pytest has one of its own, which then serves for both
            group.addoption(flag, **how)

    add_run_options(add)
    add_plan_options(group.addoption)


def pytest_load_initial_conftests(early_config: pytest.Config, args: list[str]) -> None:
    if early_config.known_args_namespace.bundled_optests:  # each host has them in a place of its own
        args.append(str(bundled("optests")))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_cmdline_main(config: pytest.Config) -> Generator[None, Any, Any]:
    if runs_optests(config) and not hasattr(config, "workerinput"):
        with usage_errors():
            distribution.choose_workers(config)
    return (yield)


@pytest.hookimpl(tryfirst=True)
def pytest_sessionstart(session: pytest.Session) -> None:
    config = session.config
    if not runs_optests(config):
        return
    is_controller = config.pluginmanager.has_plugin("dsession")
    supervisor = None
    if not (is_controller or config.option.collectonly or config.option.in_process):
        supervisor = Supervisor()  # it imports torch while this process does
        config.add_cleanup(supervisor.close)
    with usage_errors(), lasting_objects():
        plan = distribution.received_plan(config) if hasattr(config, "workerinput") else Plan.of(config)
        if not hasattr(config, "workerinput") and not config.option.collectonly:
            config.pluginmanager.register(Recorder(session, plan), "opvary-recorder")
    if is_controller:
        config.pluginmanager.register(distribution.Distributor(config, plan), "opvary-distributor")
    else:
        config.pluginmanager.register(Cases(config, plan, supervisor), "opvary-cases")


def _cases(config: pytest.Config) -> Cases:
    cases = config.pluginmanager.get_plugin("opvary-cases")
    if not isinstance(cases, Cases):
        pytest.fail("opvary's fixtures are for the tests in a folder named optests", pytrace=False)
    return cases


@pytest.fixture(scope="session")
def runner(pytestconfig: pytest.Config) -> Iterator[Runner]:
    """This process's way to the device."""
    with _cases(pytestconfig).start_runner() as started:
        yield started


@pytest.fixture
def case(request: pytest.FixtureRequest, runner: Runner, variation: Variation) -> Case:
    """The variation, run. It runs here, in setup, so that an `error` is an error to pytest too."""
    return _cases(request.config).run(request.node, runner, variation)
