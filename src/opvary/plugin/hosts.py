"""Other hosts, through pytest-xdist's `--tx`: checking them before a run, and going on when one is lost."""

from __future__ import annotations

import json
import os
import re
import shlex
import sys
from argparse import Namespace
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import execnet
import pytest

import opvary
from opvary.errors import UserError
from opvary.files import home
from opvary.plugin.invocation import remote_hosts
from opvary.runner.batch import Batch
from opvary.runner.options import RunOptions
from opvary.runner.provenance import describe_run
from opvary.targets.choice import unavailable_reason

# Without these, ssh waits for ever for a host that has lost power.
_SSH_OPTIONS = "-o ConnectTimeout=30 -o ServerAliveInterval=15 -o ServerAliveCountMax=8"
_CHECK_SECONDS = 120
_CONNECTION_ERRORS = (execnet.HostNotFound, execnet.RemoteError, execnet.TimeoutError, OSError, EOFError)
_CHECK_SCRIPT = """
try:
    from opvary.plugin.hosts import describe_host
except ImportError as error:
    channel.send({"missing": str(error)})
else:
    channel.send(describe_host(**channel.receive()))
"""


def describe_host(options: str, opvary_home: str | None, files: list[str]) -> dict[str, Any]:
    """Return why this host cannot run the cases, or else its software. This runs on the other host."""
    uses_home = opvary_home is not None and Path(opvary_home).is_dir()
    if opvary_home and uses_home:
        os.environ["OPVARY_HOME"] = opvary_home
    run_options = RunOptions.from_namespace(Namespace(**json.loads(options) | {"kernels": [], "load": []}))
    if problem := unavailable_reason(run_options.target, run_options.arch, run_options.mesh_shape):
        return {"problem": f"the target {run_options.target} is unavailable there: {problem}"}
    if missing := [file for file in files if not Path(file).is_file()]:
        return {"problem": f"it lacks the stored tensors in {missing[0]}; copy that file to the same path"}
    return {"uses_home": uses_home, "versions": describe_run(run_options).versions}


def check_hosts(config: pytest.Config, batch: Batch) -> None:
    """Complete each remote `--tx` spec, and raise `UserError` if a host cannot run the batch."""
    specs = remote_hosts(config)
    with ThreadPoolExecutor() as pool:
        checked = dict(zip(specs, pool.map(partial(_check_host, batch), specs), strict=True))
    first = checked[specs[0]][1]
    for spec, (_, versions) in checked.items():
        for name in sorted(name for name in versions if versions[name] != first.get(name)):
            raise UserError(
                f"--tx {spec}: it has {name} {versions[name]}, but {specs[0]} has {first.get(name)}; "
                "the results of one run must come from the same software"
            )
    config.option.tx = [checked[spec][0] if spec in checked else spec for spec in config.option.tx]


def _check_host(batch: Batch, given: str) -> tuple[str, dict[str, Any]]:
    """Return the spec with the host's Python and `OPVARY_HOME`, and the versions of the host's software."""
    count, text = re.fullmatch(r"(\d+\*)?(.*)", given, re.DOTALL).groups("")  # type: ignore[union-attr]
    try:
        spec = execnet.XSpec(text)
    except (ValueError, AttributeError) as error:
        raise UserError(f"--tx {given}: {error}") from None
    if spec.socket or spec.via:  # a socket server may take only one connection, and a proxy starts later
        return given, {}
    if spec.ssh:
        text = text.replace(f"ssh={spec.ssh}", f"ssh={spec.ssh} {_SSH_OPTIONS}", 1)
    passed_home = None
    if "OPVARY_HOME" in os.environ and "OPVARY_HOME" not in spec.env:
        home().mkdir(parents=True, exist_ok=True)
        passed_home = str(home())
    question = {
        "options": json.dumps(asdict(batch.options)),
        "opvary_home": passed_home,
        "files": list(map(str, batch.tensor_files())),
    }
    text, answer = _find_python(given, text, question)
    if "problem" in answer:
        raise UserError(f"--tx {given}: {answer['problem']}")
    if answer["versions"]["opvary"] != opvary.__version__:
        raise UserError(
            f"--tx {given}: it has opvary {answer['versions']['opvary']}, and this host {opvary.__version__}"
        )
    if answer["uses_home"]:
        text += f"//env:OPVARY_HOME={passed_home}"
    return count + text, answer["versions"]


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
            channel = group.makegateway(candidate).remote_exec(_CHECK_SCRIPT)
            with suppress(OSError):  # it has already answered that opvary is missing
                channel.send(question)
            answer = channel.receive(_CHECK_SECONDS)
        except execnet.HostNotFound:
            raise UserError(
                f"--tx {given}: ssh cannot log in; check that it can without a password"
            ) from None
        except (EOFError, OSError):
            answer = {"missing": "it cannot be started"}
        except (execnet.RemoteError, execnet.TimeoutError, ValueError) as error:
            raise UserError(f"--tx {given}: {str(error).strip().splitlines()[-1]}") from None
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
            with suppress(*_CONNECTION_ERRORS):
                return clone(node)
        if is_needed and not self._session.sched.tests_finished:
            pytest.exit("every host is lost; finish the run with --resume", pytest.ExitCode.INTERRUPTED)
        self._session.report_line(f"the host of {lost.gateway.id} is lost, so the others run its cases")
        return None
