"""Triage of a run, from its results to its files. Torch is imported only if a device is used."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from opvary.data.failures import group_failures
from opvary.data.result import FAILING, SKIPPING
from opvary.data.store import REPORT_FILES, Run, path_to_replace, record_files
from opvary.data.tensor import InvalidVariation
from opvary.data.triage_file import TRIAGE_FILE, TriageGroup, load_triage, triage_text
from opvary.data.variation import Variation
from opvary.diagnose.triage.findings import TriageFinding
from opvary.errors import UserError
from opvary.files import FileKind, Output
from opvary.inputs.variation_file import VariationFile, read_variation_file
from opvary.reports.write import write_reports
from opvary.runner.options import RunOptions
from opvary.targets import TARGETS
from opvary.targets.choice import unavailable_reason
from opvary.words import truncated_list

_SECOND_TARGETS = {"card": "sim", "sim": "model"}
_NOTHING_TO_RUN = ("no_kernel", "incomplete", "not_run")
_SMALLEST_FILE = "smallest.json"
_SMALLEST_KIND = FileKind.json_object("a file of smallest cases", "variations", model="smallest")


@dataclass(frozen=True)
class TriageLimits:
    """How many groups are investigated, and the new cases and the time that each may take."""

    top: int = 10
    attempts: int = 80
    budget: float = 300


def ranked_findings(run: Run, *, strict: bool = False) -> list[TriageFinding]:
    """Return one finding for each signature, ranked by the models that it blocks and then by their calls.

    Context failures come last.
    """
    groups = group_failures(run.results, FAILING | SKIPPING | {"imprecise"} if strict else FAILING)
    for result in (result for group in groups for result in group.results):
        try:
            result.variation()
            result.failing_variation()
        except InvalidVariation as error:
            raise UserError(f"{run.path}: the result {result.id}: {error}") from None
    several_boards = len({result.board for result in run.results} - {None}) > 1
    findings = [TriageFinding.from_results(group, several_boards=several_boards) for group in groups]
    return sorted(
        findings,
        key=lambda finding: (
            finding.group.needs_context,
            -len(finding.calls_by_model),
            -finding.calls_by_model.total(),
        ),
    )


def why_no_device(options: RunOptions) -> str | None:
    """Return what keeps the run's cases from being run again here, if anything does."""
    if options.target not in TARGETS:
        return f"its target is {options.target}; name one with --target"
    for path in (*options.kernels, *(source for source in options.load if source.endswith(".py"))):
        if not Path(path).exists():
            return f"the run used {path}, which is not here; name its new place with --kernels or --load"
    return unavailable_reason(options.target, options.arch, options.mesh_shape)


def investigate_findings(
    run: Run,
    findings: list[TriageFinding],
    options: RunOptions,
    limits: TriageLimits,
    on_start: Callable[[int, TriageFinding], None],
) -> Iterator[TriageFinding]:
    """Investigate the top findings on the device, and yield every finding as soon as it is ready.

    After Ctrl-C or the loss of the device, the rest have only what the stored results say.
    """
    from opvary.diagnose.search_runner import SearchStopped
    from opvary.diagnose.triage.investigation import investigate
    from opvary.runner.runner import Runner

    with ExitStack() as stack:
        runner = stack.enter_context(Runner(options))
        second_target, second_runner = _SECOND_TARGETS.get(runner.options.target), None
        if (
            second_target
            and not unavailable_reason(second_target, options.arch, options.mesh_shape)
            and not options.in_process
        ):
            second_options = replace(options, target=second_target, cards=None, watcher=False)
            second_runner = stack.enter_context(Runner(second_options))
        top = limits.top
        for rank, finding in enumerate(findings, 1):
            if rank <= top and finding.group.outcome not in _NOTHING_TO_RUN and not finding.is_board_fault:
                try:
                    on_start(rank, finding)
                    investigate(finding, run.results, runner, limits.attempts, limits.budget, second_runner)
                except KeyboardInterrupt:
                    finding.facts["Cut short"], top = "it was interrupted", 0
                except (SearchStopped, UserError) as error:  # the device is lost
                    finding.facts["Cut short"], top = str(error), 0
                except Exception as error:  # a fault of ours must cost one group's details, not the rest
                    finding.facts["Cut short"] = f"opvary failed: {type(error).__name__}: {error}"
            above = enumerate(findings[: rank - 1], 1)
            if related := [f"group {number}" for number, other in above if finding.resembles(other)]:
                finding.facts["Looks like"] = f"{truncated_list(related, 5)}, so they may have one cause"
            yield finding


class TriageFiles:
    """The files that triage writes. Creating this raises `UserError` if one would replace a user's file."""

    def __init__(self, run: Run, smallest: Path | None = None, *, with_smallest: bool) -> None:
        assert run.path is not None
        self._run, self._folder = run, run.path
        self._triage = Output(run.path / TRIAGE_FILE, REPORT_FILES[TRIAGE_FILE])
        for name in ("index.html", "score.md"):  # so that the work is not done in vain
            Output(run.path / name, REPORT_FILES[name])
        self._is_named_by_user = smallest is not None
        self.smallest: Output | None = None
        if with_smallest:
            path = smallest or path_to_replace(run.path, _SMALLEST_FILE)
            if os.path.realpath(path) in [os.path.realpath(run.path / name) for name in REPORT_FILES]:
                raise UserError(f"{path}: this is one of the run's reports; choose another output")
            self.smallest = Output(path, _SMALLEST_KIND, inputs=run.info.invocation.get("variations", ()))

    def save(self, findings: list[TriageFinding]) -> list[Path]:
        """Write the files and return their paths. What an earlier triage found on a device is never lost.

        If this triage found nothing on a device and the earlier one did, nothing is written. Otherwise a
        group that only the earlier one investigated keeps its entry and its smallest case.
        """
        stored = self._stored_groups()
        earlier = {tuple(group.ids): group for group in stored if group.is_investigated}
        found = any(finding.smallest for finding in findings)
        if (earlier and not found) or (stored and not findings):
            return []
        earlier_cases = self._stored_cases() if earlier else []
        entries = [(finding.record(), _smallest_case(finding)) for finding in findings]
        for position, (record, _) in enumerate(entries):
            if not record.is_investigated and (kept := earlier.get(tuple(record.ids))):
                entries[position] = kept, _case_of(kept, earlier_cases)
        grouped_ids = {name for record, _ in entries for name in record.ids}
        for group in earlier.values():
            if grouped_ids.isdisjoint(group.ids):  # such as the imprecise cases of `--strict`
                entries.append((group, _case_of(group, earlier_cases)))
        self._triage.write(triage_text([record for record, _ in entries]))
        written = [self._triage.path, self._folder / "index.html"]
        if self.smallest and found:
            if not self._is_named_by_user:  # the user may have edited the file during the search
                self.smallest = Output(path_to_replace(self._folder, _SMALLEST_FILE), _SMALLEST_KIND)
            _smallest_file(entries).save(self.smallest)
            record_files(self._folder, self.smallest.path)
            written.append(self.smallest.path)
        write_reports(self._run, self._folder)
        return written

    def _stored_groups(self) -> list[TriageGroup]:
        try:
            return load_triage(self._folder)
        except UserError:  # it is a triage file, but nothing in it can be read
            return []

    def _stored_cases(self) -> list[Variation]:
        """Return the smallest cases that an earlier triage saved."""
        if not (self.smallest and self.smallest.path.is_file() and self.smallest.path.stat().st_size):
            return []
        try:
            return read_variation_file(self.smallest.path).variations
        except UserError:  # its tensors are gone, so its cases cannot run any more
            return []


def _smallest_case(finding: TriageFinding) -> Variation | None:
    """Return the smallest case, credited to no model. It has a note if it holds real values."""
    if finding.smallest is None:
        return None
    from opvary.diagnose.synthetic import real_values_warning

    notes = (real_values_warning(finding.real_arguments),) if finding.real_arguments else ()
    return replace(finding.smallest, notes=notes, baseline={}, modules={}, calls=1)


def _case_of(group: TriageGroup, stored_cases: list[Variation]) -> Variation | None:
    """Find a group's case in an earlier file of smallest cases, where its first note names the group."""
    for case in stored_cases:
        if case.notes and case.notes[0].partition(": ")[2] == group.title:
            return replace(case, notes=case.notes[1:])
    return None


def _smallest_file(entries: list[tuple[TriageGroup, Variation | None]]) -> VariationFile:
    cases, private = [], []
    for rank, (record, case) in enumerate(entries, 1):
        if case:
            cases.append(replace(case, notes=(f"group {rank}: {record.title}", *case.notes)))
            private += [f"Group {rank}: {warning}" for warning in case.notes]
    return VariationFile("smallest", cases, {"notes": ["PRIVATE DATA", *private]} if private else {})
