"""A batch: the cases of one stored run, and which of them must run. Importing this loads no torch.

pytest and the Python API both run a `Batch` case by case, and give each result to a `BatchRecorder`.
"""

from __future__ import annotations

import argparse
import json
import os
import shlex
import uuid
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from opvary.data.result import SKIPPING, Result
from opvary.data.store import (
    EVIDENCE_FOLDER,
    RESULTS_FILE,
    RESUMABLE,
    Run,
    RunInfo,
    RunWriter,
    check_run_folder,
    encode_result,
    load_run,
    new_run_folder,
)
from opvary.data.tensor import InvalidVariation
from opvary.data.variation import Variation, merge, tensors_in
from opvary.errors import UserError
from opvary.progress import ProgressMeter
from opvary.reports.known import KnownFailures
from opvary.runner.options import RunOptions, absolute_if_exists, refuse_options
from opvary.runner.provenance import Fingerprints, describe_run, is_reusable
from opvary.targets.choice import choose_target
from opvary.words import truncated_list

if TYPE_CHECKING:
    from opvary.runner.runner import Runner
    from opvary.runner.supervisor import Supervisor
    from opvary.runner.trial import Trial

# --resume takes these from the stored run, as well as its `RunOptions`.
_SELECTION_OPTIONS = ("keyword", "shard", "known")


@dataclass
class Batch:
    """The variations and options of one run, where it is stored, and the earlier results that it may keep."""

    options: RunOptions
    variations: list[Variation]
    folder: Path | None = None
    command: str = "run"
    reason: str = ""  # why the target was chosen
    name: str = field(default_factory=lambda: uuid.uuid4().hex)
    keyword: str = ""
    shard: str | None = None
    known: str | None = None
    resumed: Run | None = None
    done: dict[str, Result] = field(default_factory=dict)  # the resumed run's; kept if still valid
    reusable: dict[str, Result] = field(default_factory=dict)
    has_object_variations: bool = False  # some are in no file, so `--resume` cannot find them again
    becomes_latest: bool = False
    available: int | None = None  # how many variations there were, if these are already a selection
    keep: Sequence[Path] = ()  # what the command has already written into the folder
    outgoing_evidence: Path | None = None  # on another host: where evidence waits to be sent to `folder`
    # Copied now, since --in-process later adds the target's variables to this process's own.
    environment: dict[str, str] = field(default_factory=lambda: dict(os.environ), repr=False)

    @classmethod
    def from_arguments(
        cls,
        given: argparse.Namespace,
        extra_variations: Sequence[Any] = (),
        *,
        command: str = "run",
        remote: bool = False,
    ) -> Batch:
        """Build a batch from parsed options, and raise `UserError` for anything that would stop it later.

        `extra_variations` are variations that are in no file. A `remote` batch's cases run on other hosts.
        """
        from opvary.inputs.variation_file import find_variation_files, load_variations
        from opvary.ops import load_definitions

        resumed = _load_resumed(given, command, has_objects=bool(extra_variations)) if given.resume else None
        options, reason = _resolve_options(given, resumed, remote=remote)
        for source in options.definitions:
            load_definitions(source)
        files = find_variation_files(options.variations) if options.variations or not extra_variations else []
        if files and not options.variations and not files[0].is_absolute():
            # Name ./variations, so that --resume finds it from any folder.
            options = replace(options, variations=(str(files[0].parent),))
        variations = merge([*load_variations(files), *map(validate_variation, extra_variations)])
        if not variations:
            raise UserError(
                f'{truncated_list(list(map(str, files)), 3)}: there is nothing to run: "variations" is empty'
            )

        stored = resumed.info.invocation if resumed else {}
        selection: dict[str, Any] = {
            name: getattr(given, name, "") or stored.get(name, "") for name in _SELECTION_OPTIONS
        }
        batch = cls(
            options,
            variations,
            command=command,
            reason=reason,
            resumed=resumed,
            has_object_variations=bool(extra_variations),
            **selection,
        )
        batch._choose_folder(files)
        if resumed is not None:
            batch._adopt_resumed_results(resumed, remote=remote)
        if given.reuse and (options.target != "card" or given.reuse_on_card):
            earlier = load_run(Path(given.reuse)).results
            batch.reusable = {result.id: result for result in earlier if is_reusable(result)}
        elif given.reuse:
            batch.reason += "; nothing is reused on a card without --reuse-on-card"
        batch.known_failures  # noqa: B018  (a bad file stops the run before it begins)
        return batch

    def _choose_folder(self, files: Sequence[Path]) -> None:
        """Set the folder that the run is stored in, and check that it may be written."""
        source_runs = [file.parent.resolve() for file in files if file.name == RESULTS_FILE]
        if self.resumed and self.resumed.path:
            folder = self.resumed.path
        elif self.options.report_dir:
            folder = Path(self.options.report_dir)
            if folder.resolve() in source_runs:
                raise UserError(
                    f"{folder}: this run is an input, and would be lost; choose another --report-dir"
                )
        else:
            # Running some cases of a stored run again must disturb neither `latest` nor the series of runs.
            is_rerun = bool(self.keyword and files) and len(source_runs) == len(files)
            folder = new_run_folder(self.options.target, is_rerun=is_rerun)
            self.becomes_latest = not is_rerun
        self.folder = folder.resolve()
        check_run_folder(self.folder)

    def _adopt_resumed_results(self, resumed: Run, *, remote: bool) -> None:
        """Take over the resumed run's results, unless this batch is a different run."""

        def run_identity(info: RunInfo) -> dict[str, Any]:
            hashes = {name: value for name, value in info.stack.items() if name.endswith("hash")}
            stack = {} if remote else info.versions | hashes
            return {"target": info.target, "shard": info.shard, **info.options, **stack}

        old, current = resumed.info, run_identity(self.info)
        for name, old_value in run_identity(old).items():
            # Each result's fingerprint covers these three, so a change only makes cases run again.
            if name not in ("kernels", "load", "opvary") and current.get(name, old_value) != old_value:
                raise UserError(
                    f"{resumed.path}: cannot be resumed: {name} was {old_value}, and is now {current[name]}"
                )
        ids = {variation.id for variation in self.variations}
        if resumed.results and ids.isdisjoint(result.id for result in resumed.results):
            raise UserError(
                f"{resumed.path}: cannot be resumed: none of its cases is among the variations to run, so all its "
                "results would be lost; name its variation files with --variations"
            )
        self.info.started, self.info.seconds, self.info.chip = old.started, old.seconds, old.chip
        self.done = {result.id: result for result in resumed.results if not result.has("device_lost")}

    @cached_property
    def info(self) -> RunInfo:
        info = describe_run(self.options, self.command)
        info.shard = self.shard or None
        info.available = self.available or len(self.variations)
        given = {
            "keyword": self.keyword,
            "shard": self.shard,
            "known": self.known and absolute_if_exists(self.known),
            "unfiled": self.has_object_variations,
        }
        info.invocation |= {name: value for name, value in given.items() if value}
        return info

    @cached_property
    def known_failures(self) -> KnownFailures | None:
        return KnownFailures.load(self.known) if self.known else None

    @cached_property
    def _fingerprints(self) -> Fingerprints:
        return Fingerprints(self.options, self.info, self.environment)

    def rerun_command(self) -> str:
        """Return the command that runs a case of this batch again, from any folder, once `-k ID` is added."""
        return f"opvary run --variations {shlex.quote(str(self.folder))} {self.info.rerun_options()}"

    def input_files(self) -> list[Path]:
        """Return the files that the batch reads, which it must not replace or remove."""
        known = [Path(self.known)] if self.known else []
        return [*self.options.input_files(), *known, *self.tensor_files()]

    def tensor_files(self) -> set[Path]:
        """Return the files that hold the variations' stored tensors."""
        specs = (spec for variation in self.variations for spec in tensors_in(variation.args))
        sources = (spec.values.source for spec in specs if spec.values)
        return {Path(source.file) for source in sources if source and source.file}

    def select(self, variations: list[Variation]) -> list[Variation]:
        """Return those of these variations that --sample and --shard leave."""
        from opvary.runner.selection import sample, shard

        if self.options.sample:
            variations = sample(variations, self.options.sample)
        if self.shard:
            variations = shard(variations, *map(int, self.shard.split("/")))
        return variations

    def start_runner(self, neighbours: int = 1, supervisor: Supervisor | None = None) -> Runner:
        """Return a runner for this batch. `neighbours` is the number of runners that share the host's cores."""
        from opvary.runner.device import WorkerPool
        from opvary.runner.runner import Runner

        evidence = self.folder and self.folder / EVIDENCE_FOLDER
        pool = WorkerPool(self.name, neighbours, evidence, outgoing_evidence=self.outgoing_evidence)
        return Runner(self.options, pool, supervisor)

    def start_writer(self, ids: Collection[str]) -> RunWriter:
        """Open the run's folder for the cases with these ids."""
        assert self.folder is not None
        self.info.fingerprint = self._fingerprints.of_run
        planned = {*ids, *self._finished_and_unchanged()}
        self.info.planned = len(planned)
        keep = [*self.keep, *self.input_files()]
        writer = RunWriter(self.folder, self.info, resume=self.resumed is not None, keep=keep)
        writer.forget({result.id for result in writer.run.results} - planned)
        if self.becomes_latest:
            writer.become_latest()
        return writer

    def _finished_and_unchanged(self) -> set[str]:
        """Return the cases of the resumed run that stay even if a narrower `-k` now leaves them out."""
        if self.resumed is None:
            return set()
        old = self.resumed.info
        if (old.kernel_files, old.fingerprint) != (self.info.kernel_files, self.info.fingerprint):
            return set()
        is_same_choice = self.keyword == old.invocation.get("keyword", "")
        if is_same_choice and (self.shard or self.options.sample):  # an edited file is divided differently
            return set()
        finished = (
            result
            for variation in self.variations
            if (result := self.done.get(variation.id))
            and result.source.get("prelude") == variation.to_json().get("prelude")
        )
        return {result.id for result in finished if self._fingerprints.are_reads_unchanged(result)}

    def has_earlier_result(self, variation_id: str) -> bool:
        """Return whether the case may not need to run. Only its fingerprint, at its turn, decides that."""
        return variation_id in self.done or variation_id in self.reusable

    def run(self, runner: Runner, variation: Variation, upcoming: Variation | None = None) -> Trial:
        """Run the case, or reuse an earlier result that is still valid, and mark a known failure."""
        from opvary.runner.trial import Trial

        fingerprint = self._fingerprint_of(variation, runner)
        if fingerprint and (earlier := self._earlier_result(variation, fingerprint)):
            trial = Trial(earlier)
        else:
            trial = runner.run(
                variation, None if upcoming and self.has_earlier_result(upcoming.id) else upcoming
            )
        self.info.chip = runner.device.chip or self.info.chip
        known = self.known_failures if trial.result.fails(strict=self.options.strict) else None
        entry = known and known.expecting(trial.result, self.info)
        result = trial.result.changed(
            fingerprint=fingerprint,
            reads=self._fingerprints.with_variable_states(trial.result.reads),
            known=entry.reason if entry else None,
        )
        return replace(trial, result=result)

    def _fingerprint_of(self, variation: Variation, runner: Runner) -> str | None:
        """Return the case's fingerprint, or None if the case cannot run."""
        from opvary.ops import record_of

        kernel = None if variation.incomplete else runner.available_kernel(variation.op)
        if kernel is None:
            return None
        observed = [spec.observed for spec in tensors_in(variation.args)] if self.options.observed else None
        device = variation.device if record_of(variation.op).takes_placement else None
        # A captured prelude is not in the id, and an earlier call of another op has a kernel of its own.
        earlier_kernels = [runner.available_kernel(call.op) for call in variation.prelude if call.op]
        prelude = (
            variation.to_json().get("prelude"),
            [other and other.source_hash for other in earlier_kernels],
        )
        return self._fingerprints.of(variation.id, kernel.source_hash, (observed, device, prelude))

    def _earlier_result(self, variation: Variation, fingerprint: str) -> Result | None:
        """Return an earlier result that is still valid, updated with the models that use the variation now."""
        done = self.done.get(variation.id)
        for old in (done, self.reusable.get(variation.id)):
            if old and self._fingerprints.is_still_valid(old, fingerprint):
                # Through JSON, so that the fields compare equal to those of a stored result.
                stored = encode_result(Result.of(variation, old.target, old.outcome))
                now = msgspec.json.decode(stored, type=Result)
                origin = {name: getattr(now, name) for name in ("args", "models", "calls", "source")}
                return old.changed(reused=old.reused or old is not done, **origin)
        return None


class BatchRecorder:
    """Stores a batch's results as they arrive, reports progress, and judges the run as a whole."""

    def __init__(self, batch: Batch, ids: Collection[str], meter: ProgressMeter) -> None:
        from opvary.ops.cost import cost

        self._batch, self._meter, self._selected = batch, meter, set(ids)
        # The cost of each case that has no result yet.
        self.waiting = {case.id: cost(case) for case in batch.variations if case.id in self._selected}
        self._cost_left = sum(self.waiting.values())
        self._avoidable_cost = sum(
            work for name, work in self.waiting.items() if batch.has_earlier_result(name)
        )
        self._earlier_seen = self._earlier_run_again = 0
        self._hosts: list[RunInfo] = []
        self.still_valid = 0  # results of the resumed run that are still valid
        self.writer = batch.start_writer(ids)
        meter.begin(f"On {batch.options.target}", self._cost_left)

    @property
    def run(self) -> Run:
        """The run so far, in the order of the variations."""
        order = {variation.id: position for position, variation in enumerate(self._batch.variations)}
        run = self.writer.run
        return replace(run, results=sorted(run.results, key=lambda result: order.get(result.id, 0)))

    def add(self, result: Result) -> None:
        self.writer.append(result)
        is_unchanged = result == self._batch.done.get(result.id)
        self.still_valid += is_unchanged and result.fingerprint is not None
        self._advance(result.id, was_run=not (result.reused or is_unchanged))

    def _advance(self, variation_id: str, *, was_run: bool) -> None:
        """Update the progress meter, assuming that earlier results stay valid at the rate seen so far."""
        work = self.waiting.pop(variation_id, 0)
        self._cost_left -= work
        if self._batch.has_earlier_result(variation_id):
            self._avoidable_cost -= work
            self._earlier_seen += 1
            self._earlier_run_again += was_run
        work = work if was_run else 0
        share_avoided = 1 - self._earlier_run_again / max(self._earlier_seen, 1)
        self._meter.expect(work + self._cost_left - share_avoided * self._avoidable_cost)
        total = len(self._selected)
        self._meter.advance(work, f"{total - len(self.waiting):,} of {total:,} cases")

    def add_host(self, host: RunInfo) -> None:
        """Describe the run by the stack of the hosts that run its cases, which may not be this one."""
        self._hosts.append(host)
        info, first = self._batch.info, self._hosts[0]
        info.chip = host.chip or info.chip
        info.versions, info.stack, info.environment = first.versions, first.stack, first.environment
        with suppress(UserError):  # the next result will meet the same full disk
            self.writer.save_info()

    def finish(self) -> None:
        self.writer.finish(cut_short=bool(self.waiting))

    def problems(self) -> list[str]:
        """Return the reasons to fail the run that no single selected case shows."""
        batch, results = self._batch, self.writer.run.results
        problems = [
            f"{host.host} has different software from {first.host}: {host.versions}"
            for first in self._hosts[:1]
            for host in self._hosts
            if (host.versions, host.stack.get("ttnn_hash")) != (first.versions, first.stack.get("ttnn_hash"))
        ]
        if lost := [result.message for result in results if result.has("device_lost")]:
            next_step = "run again" if self.writer.holds_old_run and not batch.resumed else "--resume"
            problems.append(
                f"{len(lost)} cases were not run, since {lost[0]}. See `opvary doctor`, then {next_step}"
            )
        elif results and not self.waiting and all(result.outcome in SKIPPING for result in results):
            problems.append("every case was skipped, so nothing was tested")
        failed_before = [
            result.id
            for result in results
            if result.id not in self._selected
            and result.fails(strict=batch.options.strict)
            and not result.known
        ]
        if failed_before:
            problems.append(
                f"{len(failed_before)} cases failed before the run was resumed, such as {failed_before[0]}"
            )
        return problems


def validate_variation(given: Any) -> Variation:
    """Validate a `Variation` or an entry of a variation file, and give it the id that it would have in a file."""
    from opvary.ops import canonical

    is_object = isinstance(given, Variation)
    try:
        variation = canonical(
            Variation.from_json(json.loads(json.dumps(given.to_json() if is_object else given)))
        )
    except (InvalidVariation, TypeError) as error:
        raise UserError(f"{given!s:.200}: {error}") from None
    return replace(variation, models=given.models) if is_object else variation


def _load_resumed(given: argparse.Namespace, command: str, *, has_objects: bool) -> Run:
    """Load the run named by `--resume`, and raise `UserError` if this command cannot finish it."""
    run = load_run(Path(given.resume))
    assert run.path is not None
    if (writer := run.info.command) != command:
        name = "another command" if writer == "unknown" else f"`opvary {writer}`"
        advice = f"use `opvary {writer} --resume`" if writer in RESUMABLE else "run that command again"
        raise UserError(f"{run.path}: cannot be resumed: {name} wrote it, not `opvary {command}`; {advice}")
    if given.report_dir and Path(given.report_dir).resolve() != run.path.resolve():
        raise UserError("--resume writes into the run that it finishes; leave out --report-dir")
    if run.info.invocation.get("unfiled") and not has_objects:
        raise UserError(f"{given.resume}: its variations are in no file; give them to opvary.run again")
    return run


def _resolve_options(
    given: argparse.Namespace, resumed: Run | None, *, remote: bool
) -> tuple[RunOptions, str]:
    """Return the options with a real target in place of `auto`, and the reason for that target."""
    if not given.reuse:
        refuse_options(given, ["reuse_on_card"], "without --reuse")
    if resumed is None:
        options = RunOptions.from_namespace(given)
    else:
        target = None if given.target == "auto" else given.target
        options = RunOptions.from_run(resumed, {**vars(given), "target": target}, resuming=True)
    if remote and options.target != "auto":  # this host need not have the target
        target, reason = options.target, "as asked"
    else:
        target, reason = choose_target(options.target, options.arch, options.mesh_shape)
    options.check_target(target)
    return replace(options, target=target), reason
