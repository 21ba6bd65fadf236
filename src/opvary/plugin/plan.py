"""What one pytest run is to do. The controller works it out, and xdist's processes are sent it."""

from __future__ import annotations

import argparse
import re
import shlex
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import pytest

from opvary.errors import UserError
from opvary.result import Result, Run, load_run
from opvary.result.store import new_run_folder
from opvary.runner.options import RunOptions, anywhere, seconds
from opvary.targets.choice import choose
from opvary.variation import Variation

_SELECTING = ("keyword", "shard", "known")  # with RunOptions, what --resume takes from the stored run


def add_plan_options(add: Callable[..., Any]) -> None:
    add("--resume", metavar="DIR", help="finish this cut run, with the options that it had")
    add("--reuse", metavar="DIR", help="take over this run's results whose inputs have not changed")
    add("--reuse-on-card", action="store_true", help="allow --reuse on a card, which may itself have changed")
    add("--shard", type=_shard, metavar="I/N", help="run part I of N, balanced by cost; I counts from 1")
    add("--known", metavar="FILE", help="expect the failures that this file lists")
    add("--explore", type=seconds, metavar="SECONDS", help="also search each op for faults, for this long")
    add("--bundled-optests", action="store_true", help=argparse.SUPPRESS)


def _shard(text: str) -> str:
    parts = re.fullmatch(r"([0-9]{1,6})/([0-9]{1,6})", text)
    if parts is None or not 1 <= int(parts[1]) <= int(parts[2]):
        raise argparse.ArgumentTypeError(f"{text!r} is not I/N with I from 1 to N")
    return f"{int(parts[1])}/{int(parts[2])}"


def runs_optests(config: pytest.Config) -> bool:
    paths = [(config.invocation_params.dir / str(arg).partition("::")[0]).resolve() for arg in config.args]
    return any("optests" in (path.name, path.parent.name) or (path / "optests").is_dir() for path in paths)


def remote_hosts(config: pytest.Config) -> list[str]:
    """xdist's `--tx` places that may not share this folder."""
    return [spec for spec in getattr(config.option, "tx", []) if "popen" not in spec or "chdir" in spec]


@contextmanager
def usage_errors() -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise pytest.UsageError(str(error)) from None


@dataclass
class Plan:
    options: RunOptions
    variations: list[Variation]
    folder: Path | None  # None on another host
    reason: str = ""  # for the choice of target
    name: str = field(default_factory=lambda: uuid.uuid4().hex)
    keyword: str = ""
    shard: str | None = None
    known: str | None = None
    resumed: Run | None = None
    done: set[str] = field(default_factory=set)
    reusable: dict[str, Result] = field(default_factory=dict)
    rerun: str = ""  # the command that runs these cases again, but for its -k

    @classmethod
    def of(cls, config: pytest.Config) -> Plan:
        from opvary.formats.variation_file import find_variation_files, load_variations
        from opvary.ops import load_definitions
        from opvary.runner.provenance import is_reusable

        given = config.option
        resumed = load_run(Path(given.resume)) if given.resume else None
        options = RunOptions.from_namespace(given)
        if resumed is not None:
            for name in _SELECTING:
                setattr(
                    given,
                    name,
                    getattr(given, name) or resumed.info.invocation.get(name, getattr(given, name)),
                )
            target = None if given.target == "auto" else given.target
            options = RunOptions.restored(resumed, {**vars(given), "target": target}, resuming=True)
        is_elsewhere = options.target != "auto" and remote_hosts(config)
        target, reason = (
            (options.target, "as asked") if is_elsewhere else choose(options.target, options.arch)
        )
        options = replace(options, target=target)
        _check_fit(options, given)
        for source in options.definitions:
            load_definitions(source)
        variations = load_variations(find_variation_files(options.variations))
        plan = cls(options, variations, _folder(options, resumed), reason, resumed=resumed)
        plan.keyword, plan.shard, plan.known = given.keyword, given.shard, given.known
        program = "opvary run" if given.bundled_optests else "pytest optests"
        plan.rerun = (
            f"{program} {shlex.join(replace(options, report_dir=None, sample=None, cards=None).words())}"
        )
        if resumed is not None:
            plan.done = {it.id for it in resumed.results if not it.has("device_lost")}
        if given.reuse and (target != "card" or given.reuse_on_card):
            plan.reusable = {it.id: it for it in load_run(Path(given.reuse)).results if is_reusable(it)}
        elif given.reuse:
            plan.reason += "; nothing is reused on a card without --reuse-on-card"
        return plan

    def selection(self) -> dict[str, str]:
        """What `--resume` needs besides the run options."""
        given = {"keyword": self.keyword, "shard": self.shard, "known": self.known and anywhere(self.known)}
        return {name: value for name, value in given.items() if value}


def _check_fit(options: RunOptions, given: argparse.Namespace) -> None:
    if options.cards and options.target != "card":
        raise UserError(f"--cards needs the target card, not {options.target}")
    if options.compile and options.target != "dry":
        raise UserError(f"--compile is for the target dry; {options.target} does not need it")
    if (
        given.resume
        and options.report_dir
        and Path(options.report_dir).resolve() != Path(given.resume).resolve()
    ):
        raise UserError("--resume writes into the run that it finishes; leave out --report-dir")


def _folder(options: RunOptions, resumed: Run | None) -> Path:
    if resumed is not None and resumed.path is not None:
        return resumed.path.resolve()
    return Path(options.report_dir or new_run_folder(options.target)).resolve()
