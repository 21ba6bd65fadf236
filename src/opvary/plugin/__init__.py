"""The pytest plugin. Load it from a `conftest.py` or with `-p opvary.plugin`.

It does nothing until `optests/` is run, `--target` or `--check-calls` is given, or a fixture is used.
"""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import pytest

from opvary.data.variation import Variation
from opvary.errors import UserError
from opvary.files import bundled_folder
from opvary.memory import long_lived_objects
from opvary.plugin import distribution
from opvary.plugin.cases import Case, CasesPlugin
from opvary.plugin.controller import Controller
from opvary.plugin.invocation import remote_hosts, runs_optests, usage_errors
from opvary.runner.batch import Batch, validate_variation
from opvary.runner.options import (
    OPTIONS,
    RUNNER_OPTIONS,
    RunOptions,
    option_arguments,
    refuse_card_options,
    refuse_options,
)
from opvary.runner.supervisor import Supervisor
from opvary.targets.choice import choose_target
from opvary.targets.environment import environment

if TYPE_CHECKING:
    from opvary.runner.runner import Runner

__all__ = ["Case"]

_LOADED_BATCH = pytest.StashKey[Batch | None]()


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("opvary", "running variations on Tenstorrent hardware")
    for flag, keywords in option_arguments(OPTIONS):
        if flag != "--strict":  # pytest defines --strict itself, and opvary reads that one
            group.addoption(flag, **keywords)
    group.addoption(
        "--check-calls",
        action="store_true",
        help="judge each test's ttnn calls, and name the one that spoils it",
    )
    group.addoption("--bundled-optests", action="store_true", help=argparse.SUPPRESS)


def pytest_load_initial_conftests(early_config: pytest.Config, args: list[str]) -> None:
    if early_config.known_args_namespace.bundled_optests:  # their path differs between hosts
        args.append(str(bundled_folder("optests")))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_cmdline_main(config: pytest.Config) -> Generator[None, Any, Any]:
    if runs_optests(config) and not hasattr(config, "workerinput"):
        with usage_errors(), long_lived_objects():
            config.stash[_LOADED_BATCH] = distribution.choose_workers(config)
    return (yield)


@pytest.hookimpl(tryfirst=True)
def pytest_sessionstart(session: pytest.Session) -> None:
    config = session.config
    if not hasattr(config, "workerinput"):  # whose target is no longer `auto`
        with usage_errors():
            refuse_card_options(config.option)
    if not runs_optests(config):
        with usage_errors():
            unused = OPTIONS.keys() - RUNNER_OPTIONS - {"known", "strict"}
            refuse_options(config.option, unused, "without optests/, whose cases they choose and store")
            if config.option.target:
                _activate_target(config)
        if config.option.check_calls:
            from opvary.plugin.checking import CheckCalls

            config.pluginmanager.register(CheckCalls(), "opvary-check")
        return
    with usage_errors():
        refuse_options(config.option, ["check_calls"], "with optests/, whose calls are judged already")
    is_controller = config.pluginmanager.has_plugin("dsession")
    supervisor = None
    if not (is_controller or config.option.collectonly or config.option.in_process):
        supervisor = Supervisor()  # it imports torch while this process does
        config.add_cleanup(supervisor.close)
    with usage_errors(), long_lived_objects():
        if hasattr(config, "workerinput"):
            batch = distribution.received_batch(config)
        else:
            loaded = config.stash.get(_LOADED_BATCH, None)
            batch = loaded or Batch.from_arguments(config.option, remote=bool(remote_hosts(config)))
            if not config.option.collectonly:
                config.pluginmanager.register(Controller(session, batch), "opvary-controller")
    config.option.keyword = batch.keyword
    if is_controller:
        with usage_errors():
            config.pluginmanager.register(distribution.Distributor(config, batch), "opvary-distributor")
    else:
        config.pluginmanager.register(CasesPlugin(config, batch, supervisor), "opvary-cases")


def _activate_target(config: pytest.Config) -> None:
    """Set up this process for `--target`, before the user's tests import `ttnn`."""
    options = RunOptions.from_namespace(config.option)
    target = choose_target(options.target, options.arch, options.mesh_shape)[0]
    options.check_target(target)
    variables = environment(target, options.arch, options.mesh_shape, board=options.board)
    patch = pytest.MonkeyPatch()
    config.add_cleanup(patch.undo)
    patch.setattr(config.option, "target", target)
    for name in os.environ.keys() - variables.keys():
        patch.delenv(name)
    for name, value in variables.items():
        patch.setenv(name, value)
    if target == "model":
        from opvary.targets import model

        if "ttnn" in sys.modules:
            raise UserError("--target model: ttnn has already been imported, as by a conftest.py")
        patch.setitem(sys.modules, "ttnn", model.build(options.arch))


@pytest.fixture(scope="session")
def runner(request: pytest.FixtureRequest) -> Iterator[Runner]:
    """The `Runner` that runs cases on the chosen target, shared by the session."""
    cases = request.config.pluginmanager.get_plugin("opvary-cases")
    options = RunOptions.from_namespace(request.config.option)
    # Only one process can open a card, so if tests open the device, variations must run in this process too.
    if any("opvary_device" in getattr(item, "fixturenames", ()) for item in request.session.items):
        options = replace(options, in_process=True)
    try:
        is_model = choose_target(options.target, options.arch, options.mesh_shape)[0] == "model"
        if is_model and options.in_process and not cases and not request.config.option.target:
            raise UserError("there is no card and no simulator; give --target model, or see `opvary doctor`")
        started = cases.start_runner() if cases else Batch(options, []).start_runner()
    except UserError as error:
        raise pytest.fail.Exception(str(error), pytrace=False) from None
    with started:
        yield started


@pytest.fixture
def case(request: pytest.FixtureRequest, runner: Runner, variation: Variation) -> Case:
    """The result of running the variation. It runs during setup, so that pytest reports an `error` as an error."""
    cases = request.config.pluginmanager.get_plugin("opvary-cases")
    if cases is None:
        return request.getfixturevalue("run_variation")(variation)
    return cases.run(request.node, runner, variation)


@pytest.fixture
def run_variation(pytestconfig: pytest.Config, runner: Runner) -> Callable[[Any], Case]:
    """A function that runs a `Variation` or a variation file's entry, and returns a `Case` to `check()`."""
    batch = Batch(runner.options, [], known=pytestconfig.option.known)
    return lambda variation: Case.of(batch.run(runner, validate_variation(variation)).result, batch)


@pytest.fixture
def device_params(request: pytest.FixtureRequest) -> dict[str, Any]:
    """Keywords for `ttnn.open_device`. As in tt-metal, a test sets them by indirect parametrization."""
    return dict(getattr(request, "param", {}))


@pytest.fixture
def opvary_device(runner: Runner, device_params: dict[str, Any]) -> Iterator[Any]:
    """ttnn's open device, on the chosen target."""
    imported = sys.modules.get("ttnn")
    with ExitStack() as stack:
        try:
            opened = stack.enter_context(runner.device.in_this_process(_open_keywords(device_params)))
        except UserError as error:
            given = f"device_params {device_params}: " if device_params else ""
            raise pytest.fail.Exception(f"{given}{error}", pytrace=False) from None
        if imported:  # the `model` target's worker installs a module of its own, which the tests do not call
            sys.modules["ttnn"] = imported
        yield opened
        opened.clear_program_cache()  # cached programs keep L1, which later tests would miss


def _open_keywords(device_params: dict[str, Any]) -> dict[str, Any]:
    """Convert tt-metal's `device_params`, which name the dispatch cores' type and axis separately."""
    params = {name: value for name, value in device_params.items() if value is not None}
    names = [name for name in ("type", "axis") if f"dispatch_core_{name}" in params]
    if dispatch := {name: params.pop(f"dispatch_core_{name}") for name in names}:
        params["dispatch_core_config"] = sys.modules["ttnn"].DispatchCoreConfig(**dispatch)
    return params


@pytest.fixture
def device(opvary_device: Any) -> Any:
    """An alias of `opvary_device`, under the name that tt-metal's tests use. A `conftest.py` may override it."""
    return opvary_device
