"""Running under pytest-xdist. Its processes get all that they need in a message, and share no folder."""

from __future__ import annotations

import json
import tempfile
from argparse import Namespace
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec
import pytest

from opvary.data.result import Result
from opvary.data.variation import Variation
from opvary.plugin.invocation import remote_hosts
from opvary.runner.batch import Batch
from opvary.runner.boards import chosen_boards
from opvary.runner.limits import cores
from opvary.runner.options import RunOptions
from opvary.targets.cards import card_count

_MAX_SHIPPED_BYTES = 64 * 2**20


def choose_workers(config: pytest.Config) -> None:
    """Set xdist's process count: one for each card or, with `-n auto` on other targets, one for each core."""
    given = config.option
    if not hasattr(given, "numprocesses") or given.collectonly:
        return
    if given.tx and not given.numprocesses:
        given.dist = "load" if given.dist == "no" else given.dist
    elif given.target in ("card", "auto", None) and card_count():
        given.cards = given.cards or ("all" if given.numprocesses else None)
        boards = len(chosen_boards(given.cards))
        wanted = given.numprocesses if isinstance(given.numprocesses, int) else boards
        given.numprocesses = min(wanted, boards) if min(wanted, boards) > 1 else 0
    elif given.numprocesses == "auto":
        given.numprocesses = cores()
    if given.maxschedchunk is None:  # a case takes from milliseconds to minutes, so they go out one by one
        given.maxschedchunk = 1


class Distributor:
    """The controller's plugin, which sends the batch to each xdist process."""

    def __init__(self, config: pytest.Config, batch: Batch) -> None:
        self._batch = batch
        if remote_hosts(config):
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
        is_here = spec.popen and not spec.chdir
        where = {"folder": str(self._batch.folder)} if is_here else {"files": self._files}
        hosts = [
            (other.ssh, other.socket and other.socket.rpartition(":")[0]) for other in node.nodemanager.specs
        ]
        neighbours = hosts.count((spec.ssh, spec.socket and spec.socket.rpartition(":")[0]))
        node.workerinput["opvary"] = {**self._message, **where, "neighbours": neighbours}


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
    batch = Batch(
        options, variations, Path(message["folder"]) if "folder" in message else None, **message["batch"]
    )
    batch.done = msgspec.json.decode(message["done"], type=dict[str, Result])
    batch.reusable = msgspec.json.decode(message["reusable"], type=dict[str, Result])
    if "files" in message:
        _unpack(message["files"], batch, config)
    return batch


def _unpack(files: dict[str, bytes], batch: Batch, config: pytest.Config) -> None:
    """Write the files that the controller sent into a temporary folder, and point the batch at them."""
    scratch = tempfile.TemporaryDirectory(prefix="opvary-")
    config.add_cleanup(scratch.cleanup)
    root = Path(scratch.name)
    for place, content in files.items():
        (root / place).parent.mkdir(parents=True, exist_ok=True)
        (root / place).write_bytes(content)
    options = batch.options
    batch.known = batch.known and str(root / "known")
    batch.options = replace(
        options,
        kernels=tuple(str(root / "kernels" / str(number)) for number in range(len(options.kernels))),
        load=tuple(
            str(root / f"load/{number}.py") if source.endswith(".py") else source
            for number, source in enumerate(options.load)
        ),
    )
