"""What one run is to do, under pytest or from Python. Importing this loads no torch."""

from __future__ import annotations

import argparse
import json
import re
import uuid
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from opvary.errors import UserError
from opvary.reports.known import KnownFailures
from opvary.result import Result, Run, RunInfo, RunWriter, load_run
from opvary.result.store import check_run_folder, encode_result, new_run_folder
from opvary.runner.options import RunOptions, anywhere
from opvary.runner.provenance import Fingerprints, describe_run, is_reusable
from opvary.targets.choice import choose
from opvary.variation import Invalid, Variation, merge, tensors_in
from opvary.words import some

if TYPE_CHECKING:
    from opvary.runner.runner import Runner
    from opvary.runner.supervisor import Supervisor
    from opvary.runner.trial import Trial

_SELECTING = ("keyword", "shard", "known")  # with RunOptions, what --resume takes from the stored run


def add_plan_options(add: Callable[..., Any]) -> None:
    add("--resume", metavar="DIR", help="finish this cut run, with the options that it had")
    add("--reuse", metavar="DIR", help="take over this run's results whose inputs have not changed")
    add("--reuse-on-card", action="store_true", help="allow --reuse on a card, which may itself have changed")
    add("--shard", type=_shard, metavar="I/N", help="run part I of N, balanced by cost; I counts from 1")
    add("--known", metavar="FILE", help="expect the failures that this file lists")


def _shard(text: str) -> str:
    parts = re.fullmatch(r"([0-9]{1,6})/([0-9]{1,6})", text)
    if parts is None or not 1 <= int(parts[1]) <= int(parts[2]):
        raise argparse.ArgumentTypeError(f"{text!r} is not I/N with I from 1 to N")
    return f"{int(parts[1])}/{int(parts[2])}"


@dataclass
class Plan:
    options: RunOptions
    variations: list[Variation]
    folder: Path | None = None  # None on another host
    reason: str = ""  # for the choice of target
    name: str = field(default_factory=lambda: uuid.uuid4().hex)
    keyword: str = ""
    shard: str | None = None
    known: str | None = None
    resumed: Run | None = None
    done: dict[str, Result] = field(default_factory=dict)  # of the resumed run; they stand if they still hold
    reusable: dict[str, Result] = field(default_factory=dict)
    is_unfiled: bool = False  # some variations were given as objects, which `--resume` cannot find again

    @classmethod
    def of(cls, given: argparse.Namespace, more: Sequence[Any] = (), *, remote: bool = False) -> Plan:
        """`more` are variations that stand in no file. A `remote` run's cases run on other hosts."""
        from opvary.formats.variation_file import find_variation_files, load_variations
        from opvary.ops import load_definitions

        resumed = load_run(Path(given.resume)) if given.resume else None
        stored = resumed.info.invocation if resumed else {}
        options = RunOptions.from_namespace(given)
        if resumed is not None:
            target = None if given.target == "auto" else given.target
            options = RunOptions.restored(resumed, {**vars(given), "target": target}, resuming=True)
        is_elsewhere = remote and options.target != "auto"
        target, reason = (
            (options.target, "as asked") if is_elsewhere else choose(options.target, options.arch)
        )
        options = replace(options, target=target)
        _check_fit(options, given)
        if stored.get("unfiled") and not more:
            raise UserError(f"{given.resume}: its variations are in no file; give them to opvary.run again")
        for source in options.definitions:
            load_definitions(source)
        files = find_variation_files(options.variations) if options.variations or not more else []
        variations = merge([*load_variations(files), *map(checked, more)])
        if not variations:
            raise UserError(
                f'{some(list(map(str, files)), 3)}: there is nothing to run: "variations" is empty'
            )
        selection: dict[str, Any] = {it: getattr(given, it, "") or stored.get(it, "") for it in _SELECTING}
        plan = cls(options, variations, reason=reason, resumed=resumed, is_unfiled=bool(more), **selection)
        plan.folder = Path(
            (resumed and resumed.path) or options.report_dir or new_run_folder(target)
        ).resolve()
        check_run_folder(plan.folder)
        if resumed is not None:
            plan._continue(resumed, remote=remote)
        if given.reuse and (target != "card" or given.reuse_on_card):
            plan.reusable = {it.id: it for it in load_run(Path(given.reuse)).results if is_reusable(it)}
        elif given.reuse:
            plan.reason += "; nothing is reused on a card without --reuse-on-card"
        plan.known_failures  # noqa: B018  (a bad file stops the run before it begins)
        return plan

    def _continue(self, resumed: Run, *, remote: bool) -> None:
        def facts(info: RunInfo) -> dict[str, Any]:
            hashes = {name: value for name, value in info.stack.items() if name.endswith("hash")}
            stack = {} if remote else info.versions | hashes
            # Wherever the kernels are now, each result's fingerprint tells whether they are the same.
            options = {name: it for name, it in info.options.items() if name not in ("kernels", "load")}
            return {"target": info.target, "shard": info.shard, **options, **stack}

        old, now = resumed.info, facts(self.info)
        for name, was in facts(old).items():
            if now.get(name, was) != was:
                raise UserError(
                    f"{resumed.path}: cannot be resumed: {name} was {was}, and is now {now[name]}"
                )
        self.info.started, self.info.seconds, self.info.chip = old.started, old.seconds, old.chip
        self.done = {it.id: it for it in resumed.results if not it.has("device_lost")}

    @cached_property
    def info(self) -> RunInfo:
        info = describe_run(self.options)
        info.shard = self.shard or None
        given = {"keyword": self.keyword, "shard": self.shard, "known": self.known and anywhere(self.known)}
        info.invocation |= {name: it for name, it in (given | {"unfiled": self.is_unfiled}).items() if it}
        return info

    @cached_property
    def known_failures(self) -> KnownFailures | None:
        return KnownFailures.load(self.known) if self.known else None

    @cached_property
    def _fingerprints(self) -> Fingerprints:
        return Fingerprints(self.options, self.info)

    def chosen(self, variations: list[Variation]) -> list[Variation]:
        """Those of them that --sample and --shard leave."""
        from opvary.runner.selection import sample, shard

        if self.options.sample:
            variations = sample(variations, self.options.sample)
        if self.shard:
            variations = shard(variations, *map(int, self.shard.split("/")))
        return variations

    def start_runner(self, neighbours: int = 1, supervisor: Supervisor | None = None) -> Runner:
        from opvary.runner.device import Crew
        from opvary.runner.runner import Runner

        crew = Crew(self.name, neighbours, self.folder and self.folder / "evidence")
        return Runner(self.options, crew, supervisor)

    def start_writer(self, ids: Collection[str]) -> RunWriter:
        assert self.folder is not None
        planned = {*ids, *self._left_aside()}
        self.info.planned = len(planned)
        writer = RunWriter(self.folder, self.info, resume=self.resumed is not None)
        writer.forget({it.id for it in writer.run.results} - planned)
        if not self.options.report_dir and not self.resumed:
            writer.become_latest()
        return writer

    def _left_aside(self) -> set[str]:
        """Finished cases that stay even if a narrower `-k` now passes them over."""
        if self.resumed is None or self.resumed.info.kernel_files != self.info.kernel_files:
            return set()
        is_same_choice = self.keyword == self.resumed.info.invocation.get("keyword", "")
        if is_same_choice and (self.shard or self.options.sample):  # an edited file is cut in another way
            return set()
        finished = (self.done[it.id] for it in self.variations if it.id in self.done)
        return {it.id for it in finished if self._fingerprints.are_reads_unchanged(it)}

    def run(self, runner: Runner, variation: Variation, upcoming: Variation | None = None) -> Trial:
        """The case, run or taken over, and marked if its failure is known."""
        from opvary.runner.trial import Trial

        kernel = None if variation.incomplete else runner.kernel_at_hand(variation.op)
        observed = [it.observed for it in tensors_in(variation.args)] if self.options.observed else None
        unhashed = (observed, variation.device) if variation.is_native else observed
        fingerprint = kernel and self._fingerprints.of(variation.id, kernel.source_hash, unhashed)
        done, reusable = self.done.get(variation.id), self.reusable.get(variation.id)
        earlier = (
            it for it in (done, reusable) if it and fingerprint and self._fingerprints.holds(it, fingerprint)
        )
        if old := next(earlier, None):
            now = msgspec.json.decode(
                encode_result(Result.of(variation, old.target, old.outcome)), type=Result
            )
            origin = {name: getattr(now, name) for name in ("args", "models", "calls", "source")}
            trial = Trial(old.changed(reused=old.reused or old is not done, **origin))
        else:
            may_stand = upcoming and (upcoming.id in self.reusable or upcoming.id in self.done)
            trial = runner.run(variation, None if may_stand else upcoming)
        self.info.chip = runner.device.chip or self.info.chip
        known = self.known_failures if trial.result.fails(strict=self.options.strict) else None
        entry = known and known.expecting(trial.result, self.info)
        result = trial.result.changed(fingerprint=fingerprint, known=entry.reason if entry else None)
        return replace(trial, result=result)


def checked(given: Any) -> Variation:
    """A `Variation`, or an entry of a variation file, with the id that it would have in a file."""
    from opvary.ops import canonical

    is_object = isinstance(given, Variation)
    try:
        variation = canonical(
            Variation.from_json(json.loads(json.dumps(given.to_json() if is_object else given)))
        )
    except (Invalid, TypeError) as error:
        raise UserError(f"{given!s:.200}: {error}") from None
    return replace(variation, models=given.models) if is_object else variation


def _check_fit(options: RunOptions, given: argparse.Namespace) -> None:
    if options.cards and options.target != "card":
        raise UserError(f"--cards needs the target card, not {options.target}")
    if options.compile and options.target != "dry":
        raise UserError(f"--compile is for the target dry; {options.target} does not need it")
    if given.resume and Path(options.report_dir or given.resume).resolve() != Path(given.resume).resolve():
        raise UserError("--resume writes into the run that it finishes; leave out --report-dir")
