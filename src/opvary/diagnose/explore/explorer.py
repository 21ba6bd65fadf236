"""The search: run the schedule, isolate what fails, and keep each distinct fault once."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import count, zip_longest

from opvary.data.result import Result
from opvary.data.variation import Variation
from opvary.diagnose.explore.findings import Discoveries, Discovery
from opvary.diagnose.explore.isolation import Isolator
from opvary.diagnose.explore.schedule import Form, Schedule
from opvary.diagnose.explore.symptoms import INACCURATE
from opvary.diagnose.explore.ulps import UlpSweep
from opvary.diagnose.search_runner import COMPUTED, BudgetSpent, HangTimer, SearchRunner, SearchStopped
from opvary.errors import UserError
from opvary.inputs.build import on_device_dtypes
from opvary.inputs.mutator import KINDS, TTNN_KINDS, Mutant
from opvary.ops import functional_form, record_of
from opvary.runner.device import DeviceLost
from opvary.runner.runner import Runner

INTERRUPTED = "it was interrupted"
_SHARE_FOR_SEARCH = 0.8  # of the budget, once there is something to reduce
_GRACE_SECONDS = 15
_FORMS_PER_ROUND = 20  # of single changes, between two rounds of drawn combinations
_MAX_FRUITLESS_ROUNDS = 20  # in a row that drew no new case


@dataclass
class Exploration:
    """What a search ran and found."""

    findings: list[Discovery] = field(default_factory=list)  # the most serious first
    not_computed: list[Result] = field(default_factory=list)  # refused, declined or skipped, and no fault
    sweeps: list[UlpSweep] = field(default_factory=list)
    outcomes: Counter[str] = field(default_factory=Counter)
    varied: Counter[str] = field(default_factory=Counter)  # how many computed cases had each kind of mutation
    forms: int = 0
    seconds: float = 0.0
    cut_short: str | None = None
    kinds: tuple[str, ...] = KINDS  # of the mutations that these ops can have
    # By op and by what was changed: the first case that one change made imprecise, and that change.
    imprecise: dict[tuple[str, ...], tuple[Result, str]] = field(default_factory=dict)

    @property
    def judged(self) -> int:
        """The number of cases that ran to a verdict."""
        return sum(self.outcomes[outcome] for outcome in (*COMPUTED, "crash", "hang"))

    @property
    def confirmed(self) -> list[Discovery]:
        """The findings that failed again in a fresh worker, one for each variation."""
        return list({finding.variation.id: finding for finding in self.findings if finding.repeats}.values())


def explore(
    runner: Runner,
    seeds: list[Variation],
    budget: float,
    *,
    cases: int | None = None,
    on_finding: Callable[[Discovery], None] = lambda finding: None,
) -> Exploration:
    """Search for `budget` seconds, or until `cases` have run. The seed is that of the runner's options."""
    options = runner.options
    try:
        schedules = _schedules(runner, seeds)
        runner.device.open()
    except DeviceLost as error:
        raise UserError(str(error)) from None
    search_runner = SearchRunner(runner, None if options.case_timeout else HangTimer(options.target))
    exploration = _Explorer(search_runner, schedules, budget, cases, on_finding).run()
    if not any(record_of(op).takes_placement for op in schedules):
        exploration.kinds = tuple(kind for kind in KINDS if kind not in TTNN_KINDS)
    return exploration


def _schedules(runner: Runner, seeds: list[Variation]) -> dict[str, Schedule]:
    """Return a schedule for each functional op that has a kernel, the one with the most seeds first."""
    options, by_op, schedules = runner.options, defaultdict(list), {}
    for seed in seeds:
        by_op[functional_form(seed.op)].append(
            on_device_dtypes(seed, options.dtype) if options.dtype else seed
        )
    for op in sorted(by_op, key=lambda op: (-len(by_op[op]), by_op[op][0].op)):
        if kernel := runner.kernel_for(by_op[op][0].op):
            schedules[op] = Schedule(
                by_op[op], options.seed, settings=kernel.takes_settings, dtype=options.dtype
            )
    if not schedules:
        raise UserError(f"there is no kernel for {', '.join(by_op)}; name its folder with --kernels")
    return schedules


class _Explorer:
    """The state of one search."""

    def __init__(
        self,
        runner: SearchRunner,
        schedules: dict[str, Schedule],
        budget: float,
        max_cases: int | None,
        on_finding: Callable[[Discovery], None],
    ) -> None:
        self._runner, self._schedules = runner, schedules
        self._budget, self._max_cases, self._on_finding = budget, max_cases, on_finding
        self._isolator = Isolator(runner, {op for op, schedule in schedules.items() if schedule.elementwise})
        self._discoveries = Discoveries()
        self._summary = Exploration(outcomes=runner.outcomes)
        self._tried: set[str] = set()

    def run(self) -> Exploration:
        interrupted = None
        try:
            with suppress(SearchStopped):
                with self._runner.limited(seconds=self._budget + _GRACE_SECONDS):
                    for _ in zip_longest(*map(self._run_schedule, self._schedules.values())):
                        pass
                self._reduce_and_replay()
        except KeyboardInterrupt:
            interrupted = INTERRUPTED
        return replace(
            self._summary,
            findings=self._discoveries.ranked(),
            seconds=self._runner.seconds,
            cut_short=interrupted or self._runner.lost,
        )

    def _run_schedule(self, schedule: Schedule) -> Iterator[None]:
        """Work through one schedule, and yield after each step so that overloads take turns."""
        rounds = count()
        for number, form in enumerate(schedule.forms(), 1):
            self._investigate(schedule, form)
            yield
            if number % _FORMS_PER_ROUND == 0 and schedule.working:
                self._try_combinations(schedule, next(rounds))
                yield
        fruitless = 0
        while schedule.working and fruitless < _MAX_FRUITLESS_ROUNDS:
            tried = len(self._tried)
            self._try_combinations(schedule, next(rounds))
            fruitless = fruitless + 1 if len(self._tried) == tried else 0
            yield

    def _try_combinations(self, schedule: Schedule, round_number: int) -> None:
        """Try one round of drawn combinations, and investigate those that no finding explains."""
        self._check_budget()
        for form in schedule.drawn_forms(round_number):
            if any(map(self._is_unexplained, self._observe_form(schedule, form))):
                self._investigate(schedule, form)

    def _is_unexplained(self, seen: Discovery) -> bool:
        """Return whether no finding so far accounts for `seen`. Checking is cheaper than isolating it."""
        if not seen.symptom.is_wrong_on_ordinary_inputs:
            return self._discoveries.is_new(seen) and self._isolator.pin_element(seen) is not None
        for known in self._discoveries.examples():
            kinds = [mutation.kind for mutation in known.case.mutations]
            if not known.symptom.inputs and self._isolator.retry_with(seen, seen.case.only("shape", *kinds)):
                return False
        return True

    def _investigate(self, schedule: Schedule, form: Form) -> None:
        """Isolate each symptom that the form shows, and keep those that are new."""
        for seen in self._observe_form(schedule, form):
            if not seen.symptom.is_wrong_on_ordinary_inputs and not self._discoveries.is_new(seen):
                continue
            if (found := self._isolator.pin_element(seen)) is None:
                continue
            try:
                found = self._isolator.revert_mutations(found)
                if found.symptom.is_wrong_on_ordinary_inputs and self._discoveries.is_new(found):
                    found = self._isolator.confirm_alone(found, seen.case)
            finally:  # when the time is up, it is kept as it is
                if self._discoveries.is_new(found) and self._discoveries.add(found):
                    self._on_finding(found)

    def _observe_form(self, schedule: Schedule, form: Form) -> Iterator[Discovery]:
        """Yield what the form shows on ordinary values, then what only other values or contexts show."""
        case = form.case
        if any(known.symptom.name == "hang" and known.predicts(case) for known in self._discoveries.all):
            return
        result, seen = self._observe(case, is_form=True)
        seen = [self._isolator.pin_element(found) or found for found in seen]
        yield from seen
        if result is None or result.outcome not in COMPUTED:
            return
        if not case.mutations and case.base not in schedule.working:
            schedule.working.append(case.base)
        errors = {found.symptom.name for found in seen if found.symptom.inputs is None}
        if errors - {INACCURATE}:
            return  # this fault would hide whatever other values might show
        if result.outcome == "imprecise":
            errors.add(INACCURATE)
        schedule.sound.add(result.id)
        if form.bare or result.outcome == "accepted":
            return
        variation = result.variation()
        for mutation in (*schedule.contexts_for(form, variation), *schedule.values_for(form, variation)):
            _, seen = self._observe(case.plus(mutation))
            yield from (found for found in seen if found.symptom.name not in errors)
        if form.thorough and not case.mutations:
            self._check_budget()
            if trigger := self._isolator.probe_context(variation):
                yield from self._observe(case.plus(trigger))[1]

    def _observe(self, case: Mutant, *, is_form: bool = False) -> tuple[Result | None, list[Discovery]]:
        """Run a scheduled case, and count it in the summary the first time."""
        is_first = case.variation is not None and case.variation.id not in self._tried
        if is_first:
            self._check_budget()
        trial, seen = self._isolator.observe(case)
        if trial is None:
            return None, []
        result, summary = trial.result, self._summary
        if is_first:
            self._tried.add(result.id)
            summary.forms += is_form
            if sweep := UlpSweep.of(trial):
                summary.sweeps.append(sweep)
            if result.outcome in COMPUTED:
                summary.varied.update({mutation.kind for mutation in case.mutations})
            elif not seen and not result.has("torch_refuses"):
                summary.not_computed.append(result)
            if is_form and result.outcome == "imprecise":
                self._note_imprecise(case, result)
        return result, seen

    def _note_imprecise(self, case: Mutant, result: Result) -> None:
        """Record an imprecise case. A single change is blamed only if the case passes without it."""
        noted, op = self._summary.imprecise, case.base.op
        if not case.mutations:
            noted.setdefault((op,), (result, "as given"))
        elif len(case.mutations) == 1 and (op,) not in noted:
            (mutation,) = case.mutations
            noted.setdefault((op, mutation.kind, mutation.subject), (result, f"with {mutation.label}"))

    def _check_budget(self) -> None:
        """Raise `SearchStopped` if no new case may start. Some time is kept back for reducing findings."""
        if self._runner.lost:
            raise SearchStopped
        symptoms = [found.symptom for found in self._discoveries.all]
        needs_reducing = any(symptom.element is None or symptom.inputs is None for symptom in symptoms)
        limit = self._budget * (_SHARE_FOR_SEARCH if needs_reducing else 1)
        if self._tried and (self._runner.seconds > limit or len(self._tried) == self._max_cases):
            raise BudgetSpent

    def _reduce_and_replay(self) -> None:
        """Reduce the findings, then replay them in a fresh worker, in the order of the saved file."""
        findings, deadline = self._discoveries.ranked(), self._budget + _GRACE_SECONDS
        reduced = list(findings)
        with self._runner.limited(seconds=deadline - self._runner.seconds):
            for index, found in enumerate(findings):
                reduced[index] = self._isolator.reduce(found)
        if findings and self._runner.history:
            self._runner.renew_worker()
        for index, found in enumerate(findings):
            if found.repeats and (found.symptom.name != "hang" or self._runner.seconds < deadline):
                findings[index] = self._isolator.replay(reduced[index], found)
        self._discoveries.all = findings
