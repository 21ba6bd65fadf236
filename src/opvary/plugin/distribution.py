"""Running under pytest-xdist. Its processes get all that they need in a message, and share no folder."""

from __future__ import annotations

import json
import re
from argparse import Namespace
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec
import pytest

from opvary.cleanup import ScratchFolder
from opvary.data.result import Result
from opvary.data.variation import Variation, tensors_in
from opvary.plugin.cases import case_label
from opvary.plugin.hosts import CrashRecovery, HostCheck
from opvary.plugin.invocation import is_remote, remote_hosts, runs_only_optests
from opvary.runner.batch import Batch
from opvary.runner.boards import chosen_boards
from opvary.runner.limits import affordable_workers, cores
from opvary.runner.options import RunOptions
from opvary.targets.cards import card_count
from opvary.targets.stack import CHIPS, simulator_library

_MAX_SHIPPED_BYTES = 64 * 2**20


def choose_workers(config: pytest.Config) -> Batch | None:
    """Set xdist's process count: one for each card, or for each core on `sim` and with `-n auto`.

    Returns the batch, if it had to be loaded to decide.
    """
    given, batch = config.option, None
    if not hasattr(given, "numprocesses") or given.collectonly or given.help:
        return None
    if given.tx and not given.numprocesses:
        given.dist = "load" if given.dist == "no" else given.dist
    elif given.target in ("card", "auto", None) and card_count() and given.mesh:
        given.numprocesses = 0  # one worker holds all the mesh's boards
    elif given.target in ("card", "auto", None) and card_count():
        given.cards = given.cards or ("all" if given.numprocesses else None)
        boards = len(chosen_boards(given.cards))
        wanted = given.numprocesses if isinstance(given.numprocesses, int) else boards
        given.numprocesses = min(wanted, boards) if min(wanted, boards) > 1 else 0
    elif given.numprocesses == "auto" and not given.usepdb:
        given.numprocesses = cores()
    elif given.numprocesses is None and _may_default_to_all_cores(config):
        batch = Batch.from_arguments(given)
        workers = _simulator_count(batch) if batch.options.target == "sim" else 1
        given.numprocesses = workers if workers > 1 else 0
    if given.maxschedchunk is None:  # a case takes from milliseconds to minutes, so they go out one by one
        given.maxschedchunk = 1
    return batch


def _may_default_to_all_cores(config: pytest.Config) -> bool:
    """Return whether the target may be `sim`, and nothing that was asked for needs a single process."""
    given = config.option
    if given.usepdb or given.trace or given.in_process or given.capture == "no":
        return False
    if given.target not in ("sim", "auto", None) or not runs_only_optests(config):
        return False
    return any(map(simulator_library, CHIPS))


def _simulator_count(batch: Batch) -> int:
    """Return how many simulators the batch's cases can keep busy on this machine."""
    cases = [variation for variation in batch.variations if not variation.incomplete]
    # pytest applies -k only after the processes have started, so keep any case that has one of its words.
    words = set(re.findall(r"[^\s()]+", batch.keyword.lower())) - {"and", "or"}
    if words and "not" not in words:
        names = (" ".join([case_label(case), case.op, *case.models]).lower() for case in cases)
        cases = [case for case, name in zip(cases, names, strict=True) if any(word in name for word in words)]
    # The outputs are taken to be as large as the inputs.
    return affordable_workers(2 * sum(spec.numel for spec in tensors_in(case.args)) for case in cases)


class Distributor:
    """The controller's plugin, which sends the batch to each xdist process."""

    def __init__(self, config: pytest.Config, batch: Batch) -> None:
        self._batch = batch
        config.pluginmanager.register(CrashRecovery(config), "opvary-crash-recovery")
        if remote_hosts(config):
            config.pluginmanager.register(HostCheck(config, batch), "opvary-host-check")
            args = _without_paths(list(config.invocation_params.args), config)
            config.invocation_params = replace(config.invocation_params, args=args)

    @cached_property
    def _message(self) -> dict[str, Any]:
        batch = self._batch
        return {
            "options": json.dumps(asdict(batch.options)),
            "variations": json.dumps(
                [[variation.to_json(), variation.models] for variation in batch.variations]
            ),
            "reusable": msgspec.json.encode(batch.reusable),
            "done": msgspec.json.encode(batch.done),
            "folder": str(batch.folder),
            "rerun": batch.rerun_command(),
            "batch": {name: getattr(batch, name) for name in ("name", "keyword", "shard", "known")},
        }

    @cached_property
    def _files(self) -> dict[str, bytes]:
        """Users' kernels, op definitions and known failures, by their place on the other host."""
        options = self._batch.options
        files = {
            f"kernels/{number}/{path.relative_to(folder)}": path
            for number, folder in enumerate(options.kernel_folders)
            for path in folder.rglob("*")
            if path.is_file()
            and not any(part.startswith((".", "__pycache__")) for part in path.relative_to(folder).parts)
        }
        files |= {
            f"load/{number}.py": Path(source)
            for number, source in enumerate(options.load)
            if source.endswith(".py")
        }
        files |= {"known": Path(self._batch.known)} if self._batch.known else {}
        if sum(path.stat().st_size for path in files.values()) > _MAX_SHIPPED_BYTES:
            raise pytest.UsageError(
                f"--kernels: over {_MAX_SHIPPED_BYTES // 2**20} MiB, too much to send to a host"
            )
        return {place: path.read_bytes() for place, path in files.items()}

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        spec = node.gateway.spec
        files = {"files": self._files} if is_remote(str(spec)) else {}
        hosts = [
            (other.ssh, other.socket and other.socket.rpartition(":")[0]) for other in node.nodemanager.specs
        ]
        neighbours = hosts.count((spec.ssh, spec.socket and spec.socket.rpartition(":")[0]))
        node.workerinput["opvary"] = {**self._message, **files, "neighbours": neighbours}


def _without_paths(args: list[str], config: pytest.Config) -> tuple[str, ...]:
    """Return the arguments for remote hosts, which run their own copy of `optests/`.

    xdist refuses an argument that is a local path, so each is dropped or joined to its option.
    """
    kept = ["-p", "opvary.plugin", "--bundled-optests", "--import-mode=importlib", "--noconftest"]
    kept.append("--rootdir=/dev")  # it holds no host's copy, so all hosts give a test the same id
    for arg in map(str, args):
        if arg.startswith(("--rootdir=", "--confcutdir=")) or arg in config.args:
            continue
        if arg and not arg.startswith("-") and Path(arg).exists():
            kept[-1] += f"={arg}" if kept[-1].startswith("--") else arg
        else:
            kept.append(arg)
    return tuple(kept)


def received_batch(config: Any) -> Batch:
    """Rebuild, in an xdist process, the batch that the controller sent."""
    message = config.workerinput["opvary"]
    options = RunOptions.from_namespace(Namespace(**json.loads(message["options"])))
    variations = [
        replace(Variation.from_json(raw), models=models) for raw, models in json.loads(message["variations"])
    ]
    batch = Batch(options, variations, Path(message["folder"]), **message["batch"])
    batch.done = msgspec.json.decode(message["done"], type=dict[str, Result])
    batch.reusable = msgspec.json.decode(message["reusable"], type=dict[str, Result])
    if "files" in message:
        _unpack(message["files"], batch, config)
    return batch


def _unpack(files: dict[str, bytes], batch: Batch, config: pytest.Config) -> None:
    """Write the files that the controller sent into a temporary folder, and point the batch at them."""
    scratch = ScratchFolder()
    config.add_cleanup(scratch.remove)
    root = scratch.path
    for place, content in files.items():
        (root / place).parent.mkdir(parents=True, exist_ok=True)
        (root / place).write_bytes(content)
    options = batch.options
    batch.outgoing_evidence = root / "evidence"
    batch.known = batch.known and str(root / "known")
    batch.options = replace(
        options,
        kernels=tuple(str(root / "kernels" / str(number)) for number in range(len(options.kernels))),
        load=tuple(
            str(root / f"load/{number}.py") if source.endswith(".py") else source
            for number, source in enumerate(options.load)
        ),
    )
