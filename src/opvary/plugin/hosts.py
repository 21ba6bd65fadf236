"""Other hosts, through pytest-xdist's `--tx`: checking them before a run, and going on when one is lost."""

from __future__ import annotations

import json
import os
import re
import shlex
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from typing import Any

import execnet
import pytest

import opvary
from opvary.errors import UserError
from opvary.files import home
from opvary.plugin.invocation import is_remote, usage_errors
from opvary.runner.batch import Batch
from opvary.runner.provenance import describe_host

# Without these, ssh waits for ever for a host that has lost power.
_SSH_OPTIONS = "-o ConnectTimeout=30 -o ServerAliveInterval=15 -o ServerAliveCountMax=8"
_CHECK_SECONDS = 120
_CONNECTION_ERRORS = (execnet.HostNotFound, execnet.RemoteError, execnet.TimeoutError, OSError, EOFError)
_CHECK_SCRIPT = """
try:
    from opvary.runner.provenance import describe_host
except ImportError as error:
    channel.send({"missing": str(error)})
else:
    channel.send(describe_host(**channel.receive()))
"""


class HostCheck:
    """The controller's plugin that refuses a run, before any case, if a host cannot run the batch.

    Creating it checks the hosts that it can reach itself, and completes their `--tx` specs. The others are
    checked as xdist connects: a socket server may take only one connection, and a proxy starts only then.
    """

    def __init__(self, config: pytest.Config, batch: Batch) -> None:
        self._batch = batch
        self._versions: dict[str, dict[str, Any]] = {}  # of each host's software, by its spec
        given = list(config.option.tx)
        if local := [spec for spec in given if not is_remote(spec)]:
            self._accept(local[0], describe_host(**self._question(None)))
        direct = [spec for spec in given if is_remote(spec) and not _is_indirect(_parse(spec)[1])]
        with ThreadPoolExecutor() as pool:
            checked = dict(zip(direct, pool.map(self._ask_directly, direct), strict=True))
        for spec, (_, answer) in checked.items():
            self._accept(spec, answer)
        config.option.tx = [checked[spec][0] if spec in checked else spec for spec in given]

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_setupnodes(self, config: pytest.Config) -> None:
        # xdist has no hook for a connection that fails, and would end in an internal error.
        session: Any = config.pluginmanager.get_plugin("dsession")
        config.add_cleanup(session.nodemanager.teardown_nodes)  # xdist does not, after a refusal
        group = session.nodemanager.group
        group.makegateway = partial(self._connect, group.makegateway)

    def _connect(self, make_gateway: Callable[[Any], Any], spec: Any) -> Any:
        """Connect as xdist asks, and check the host if it could not be checked before."""
        if not _is_indirect(spec):
            return make_gateway(spec)
        given = str(spec).removeprefix("execmodel=main_thread_only//")
        with usage_errors():
            try:
                gateway = make_gateway(spec)
                answer = _ask(gateway, self._question(spec))
            except KeyError as error:
                raise UserError(f"--tx {given}: no --px has the id {error}") from None
            except (*_CONNECTION_ERRORS, ValueError) as error:
                raise UserError(f"--tx {given}: it cannot be reached: {_last_line(error)}") from None
            if "missing" in answer:
                raise UserError(
                    f"--tx {given}: its Python lacks this release of opvary ({answer['missing']})"
                )
            self._accept(given, answer)
        return gateway

    def _ask_directly(self, given: str) -> tuple[str, dict[str, Any]]:
        """Return the spec with the host's Python and `OPVARY_HOME`, and the host's answer."""
        count, spec = _parse(given)
        text, question = str(spec), self._question(spec)
        if spec.ssh:
            text = text.replace(f"ssh={spec.ssh}", f"ssh={spec.ssh} {_SSH_OPTIONS}", 1)
        text, answer = _find_python(given, text, question)
        if answer.get("uses_home"):
            text += f"//env:OPVARY_HOME={question['opvary_home']}"
        return count + text, answer

    def _question(self, spec: Any) -> dict[str, Any]:
        """Return the arguments of `describe_host` for the host of this spec, or for this host if it is None."""
        passed_home = None
        if spec and "OPVARY_HOME" in os.environ and "OPVARY_HOME" not in spec.env:
            home().mkdir(parents=True, exist_ok=True)
            passed_home = str(home())
        return {
            "options": json.dumps(asdict(self._batch.options)),
            "opvary_home": passed_home,
            "files": list(map(str, self._batch.tensor_files())),
        }

    def _accept(self, given: str, answer: dict[str, Any]) -> None:
        """Raise `UserError` if the host has a problem, or other software than the hosts before it."""
        if "problem" in answer:
            raise UserError(f"--tx {given}: {answer['problem']}")
        versions = answer["versions"]
        if versions["opvary"] != opvary.__version__:
            raise UserError(
                f"--tx {given}: it has opvary {versions['opvary']}, and this host {opvary.__version__}"
            )
        for other, expected in self._versions.items():
            for name in sorted(versions.keys() | expected.keys()):
                if versions.get(name) != expected.get(name):
                    raise UserError(
                        f"--tx {given}: it has {name} {versions.get(name)}, but {other} has "
                        f"{expected.get(name)}; the results of one run must come from the same software"
                    )
        self._versions[given] = versions


def _parse(given: str) -> tuple[str, Any]:
    """Split a `--tx` value into its `N*`, which may be empty, and execnet's spec."""
    count, text = re.fullmatch(r"(\d+\*)?(.*)", given, re.DOTALL).groups("")  # type: ignore[union-attr]
    try:
        return count, execnet.XSpec(text)
    except (ValueError, AttributeError) as error:
        raise UserError(f"--tx {given}: {error}") from None


def _is_indirect(spec: Any) -> bool:
    return bool(spec.socket or spec.via)


def _ask(gateway: Any, question: dict[str, Any]) -> dict[str, Any]:
    """Return the host's answer to `describe_host`, or what is `missing` for it to answer."""
    channel = gateway.remote_exec(_CHECK_SCRIPT)
    with suppress(OSError):  # it has already answered that opvary is missing
        channel.send(question)
    answer = channel.receive(_CHECK_SECONDS)
    channel.waitclose(_CHECK_SECONDS)  # the gateway runs one script at a time
    return answer


def _last_line(error: Exception) -> str:
    return str(error).strip().rpartition("\n")[2] or type(error).__name__


def _find_python(given: str, text: str, question: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """Return the spec with a Python that has opvary, and that Python's answer to `describe_host`."""
    spec = execnet.XSpec(text)
    candidates = {spec.python or "python": text}
    if spec.ssh and not spec.python:
        names = (shlex.quote(sys.executable), "python3", "python")
        candidates = {name: f"{text}//python={name}" for name in names}
    failures = []
    for python, candidate in candidates.items():
        group = execnet.Group()
        try:
            answer = _ask(group.makegateway(candidate), question)
        except execnet.HostNotFound:
            raise UserError(
                f"--tx {given}: ssh cannot log in; check that it can without a password"
            ) from None
        except (EOFError, OSError):
            answer = {"missing": "it cannot be started"}
        except (execnet.RemoteError, execnet.TimeoutError, ValueError) as error:
            raise UserError(f"--tx {given}: {_last_line(error)}") from None
        finally:
            group.terminate(timeout=10)
        if "missing" not in answer:
            return candidate, answer
        failures.append(f"{python}: {answer['missing']}")
    raise UserError(
        f"--tx {given}: no Python there has this release of opvary ({'; '.join(failures)}). "
        "Install it, and name its Python by adding //python=PATH"
    )


class CrashRecovery:
    """The controller's plugin that reruns the case of a lost xdist process, and goes on without a lost host."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._nodes: list[Any] = []
        self._finished: set[str] = set()
        self._rerun: set[str] = set()
        # xdist has no hook for a replacement that cannot start, and would end in an internal error.
        session: Any = config.pluginmanager.get_plugin("dsession")
        assert session is not None
        session._clone_node = partial(self._replace, session._clone_node)
        self._session = session

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        self._nodes.append(node)
        send = node.sendcommand

        def send_unless_lost(name: str, **arguments: Any) -> None:
            with suppress(OSError):  # xdist reschedules these cases when it learns of the loss
                send(name, **arguments)

        node.sendcommand = send_unless_lost

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" or (report.when == "setup" and not report.passed):
            self._finished.add(report.nodeid)

    @pytest.hookimpl(optionalhook=True)
    def pytest_handlecrashitem(self, crashitem: str, report: Any, sched: Any) -> None:
        """Run the interrupted case again, but only once, since the case itself may be what kills the process."""
        if crashitem not in self._finished:
            if crashitem in self._rerun or self._config.option.maxworkerrestart in (0, "0"):
                return
            self._rerun.add(crashitem)
            sched.mark_test_pending(crashitem)
        report.outcome = "interrupted"

    @pytest.hookimpl(tryfirst=True)
    def pytest_report_teststatus(self, report: Any) -> tuple[str, str, str] | None:
        return ("", "", "") if report.outcome == "interrupted" else None

    def _replace(self, clone: Callable[[Any], Any], lost: Any) -> Any:
        """Start a process in place of a lost one: on its host or, if the run cannot end without it, on another."""
        others = [node for node in self._nodes if node.gateway.spec is not lost.gateway.spec]
        is_needed = not self._session.sched.collection_is_completed or all(
            node.shutting_down for node in self._nodes
        )
        hosts = {id(node.gateway.spec): node for node in others} if is_needed else {}
        for node in (lost, *hosts.values()):
            with suppress(*_CONNECTION_ERRORS, pytest.UsageError):
                return clone(node)
        if is_needed and not self._session.sched.tests_finished:
            pytest.exit("every host is lost; finish the run with --resume", pytest.ExitCode.INTERRUPTED)
        self._session.report_line(f"the host of {lost.gateway.id} is lost, so the others run its cases")
        return None
