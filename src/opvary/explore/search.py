"""The search: run the schedule, reduce what fails, and keep each distinct fault once."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import count, zip_longest

from opvary.errors import UserError
from opvary.explore import draws
from opvary.explore.cases import KINDS, NATIVE_KINDS, Case
from opvary.explore.findings import Discoveries, Discovery
from opvary.explore.reduction import Reducer
from opvary.explore.schedule import Form, Schedule
from opvary.explore.ulps import Sweep
from opvary.inputs import on_device_dtypes
from opvary.ops import functional_form
from opvary.result import Result
from opvary.result.cause import cause_of
from opvary.runner.device import DeviceLost
from opvary.runner.runner import Runner
from opvary.search.bench import RAN, Bench, Spent, Stopped
from opvary.search.patience import Patience
from opvary.search.signature import INACCURATE
from opvary.variation import Variation

INTERRUPTED = "it was interrupted"
_SHARE_FOR_SEARCH = 0.8  # of the budget, once there is something to shrink
_GRACE_SECONDS = 15
_FORMS_PER_ROUND = 20  # of single changes, between two rounds of Hypothesis
_MAX_FRUITLESS = 20  # rounds in a row that drew no new case


@dataclass
class Exploration:
    findings: list[Discovery] = field(default_factory=list)  # the gravest first
    refusals: dict[str, tuple[Result, int]] = field(default_factory=dict)  # by cause: the first, and how many
    sweeps: list[Sweep] = field(default_factory=list)
    outcomes: Counter[str] = field(default_factory=Counter)
    varied: Counter[str] = field(default_factory=Counter)  # how many cases that ran had each kind of edit
    forms: int = 0
    seconds: float = 0.0
    cut_short: str | None = None
    kinds: tuple[str, ...] = KINDS  # of the edits that these ops could have
    # By op and by what was changed: the first case that one change made imprecise, and that change.
    imprecise: dict[tuple[str, ...], tuple[Result, str]] = field(default_factory=dict)

    @property
    def judged(self) -> int:
        return sum(self.outcomes[outcome] for outcome in (*RAN, "crash", "hang"))


def explore(
    runner: Runner,
    seeds: list[Variation],
    budget: float,
    *,
    cases: int | None = None,
    on_finding: Callable[[Discovery], None] = lambda finding: None,
) -> Exploration:
    """Search for `budget` seconds, or until `cases` have run. The seed is that of the runner's options."""
    by_op, schedules, options = defaultdict(list), [], runner.options
    for seed in seeds:
        by_op[functional_form(seed.op)].append(
            on_device_dtypes(seed, options.dtype) if options.dtype else seed
        )
    try:
        for group in sorted(by_op.values(), key=lambda group: (-len(group), group[0].op)):
            if kernel := runner.kernel_for(group[0].op):
                schedules.append(
                    Schedule(group, options.seed, settings=kernel.takes_settings, dtype=options.dtype)
                )
        if not schedules:
            raise UserError(f"there is no kernel for {', '.join(by_op)}; name its folder with --kernels")
        runner.device.open()
    except DeviceLost as error:
        raise UserError(str(error)) from None
    kinds = tuple(it for it in KINDS if it not in NATIVE_KINDS or any(seed.is_native for seed in seeds))
    patience = None if options.case_timeout else Patience(options.target)
    return replace(
        _Explorer(Bench(runner, patience), schedules, budget, cases, on_finding).run(), kinds=kinds
    )


@dataclass
class _Explorer:
    bench: Bench
    schedules: list[Schedule]
    budget: float
    cases: int | None
    on_finding: Callable[[Discovery], None]

    def __post_init__(self) -> None:
        self._found, self._done = Discoveries(), Exploration(outcomes=self.bench.outcomes)
        self._reducer = Reducer(self.bench)
        self._tried: set[str] = set()

    def run(self) -> Exploration:
        try:
            with suppress(Stopped):
                with self.bench.limited(seconds=self.budget + _GRACE_SECONDS):
                    for _ in zip_longest(*map(self._turns, self.schedules)):  # overloads take turns
                        pass
                self._finish()
        except KeyboardInterrupt:
            self._done.cut_short = INTERRUPTED
        self._done.cut_short = self._done.cut_short or self.bench.lost
        return replace(self._done, findings=self._found.ranked(), seconds=self.bench.seconds)

    def _turns(self, schedule: Schedule) -> Iterator[None]:
        rounds, fruitless = (f"{self.bench.runner.options.seed}/{it}" for it in count()), 0
        for number, form in enumerate(schedule.forms(), 1):
            self._follow(schedule, form)
            yield
            if number % _FORMS_PER_ROUND == 0 and schedule.working:
                self._hunt(schedule, next(rounds))
                yield
        while schedule.working and fruitless < _MAX_FRUITLESS:
            tried = len(self._tried)
            self._hunt(schedule, next(rounds))
            yield
            fruitless = fruitless + 1 if len(self._tried) == tried else 0

    def _hunt(self, schedule: Schedule, seed: str) -> None:
        def fails(form: Form) -> bool:
            return any(map(self._is_new, self._sights(schedule, form)))

        self._check_budget()
        if form := draws.smallest(schedule.strategy(), fails, seed):
            self._follow(schedule, form)

    def _check_budget(self) -> None:
        is_shrinkable = any(it.symptom.pin is None or it.symptom.inputs is None for it in self._found.all)
        limit = self.budget * (_SHARE_FOR_SEARCH if is_shrinkable else 1)
        if self.bench.lost:
            raise Stopped
        if self._tried and (self.bench.seconds > limit or len(self._tried) == self.cases):
            raise Spent

    def _sights(self, schedule: Schedule, form: Form) -> Iterator[Discovery]:
        """What the form shows, and then what only other values or another state of the device show on it."""
        if any(it.symptom.name == "hang" and it.foretells(form.case) for it in self._found.all):
            return
        result, plain = self._try(form.case, is_form=True)
        plain = [self._reducer.pinned(it) or it for it in plain]
        yield from plain
        if result is None or result.outcome not in RAN:
            return
        if not form.case.edits and form.case.base not in schedule.working:
            schedule.working.append(form.case.base)
        spoilt = {it.symptom.name for it in plain if it.symptom.inputs is None}
        spoilt |= {INACCURATE} if result.outcome == "imprecise" else set()
        if spoilt - {INACCURATE}:
            return  # whatever else is tried on it, this would be the answer
        schedule.sound.add(result.id)
        if form.bare or result.outcome == "accepted":
            return
        variation = result.variation()
        for edit in (*schedule.values_for(form, variation), *schedule.states_for(form, variation)):
            yield from (it for it in self._try(form.case.plus(edit))[1] if it.symptom.name not in spoilt)

    def _try(self, case: Case, *, is_form: bool = False) -> tuple[Result | None, list[Discovery]]:
        variation = case.variation()
        if is_first := variation is not None and variation.id not in self._tried:
            self._check_budget()
        trial, found = self._reducer.see(case)
        if trial is None:
            return None, []
        result = trial.result
        if is_first:
            self._tried.add(result.id)
            self._done.forms += is_form
            self._done.varied.update({edit.kind for edit in case.edits if result.outcome in RAN})
            self._done.sweeps += filter(None, [Sweep.of(trial)])
            if not found and result.outcome not in RAN and not result.has("torch_refuses"):
                first, times = self._done.refusals.get(cause := cause_of(result).text, (result, 0))
                self._done.refusals[cause] = (first, times + 1)
            if is_form and result.outcome == "imprecise":
                self._note_imprecise(case, result)
        return result, found

    def _note_imprecise(self, case: Case, result: Result) -> None:
        """A single change is to blame only where its base passes."""
        noted, op = self._done.imprecise, case.base.op
        if not case.edits:
            noted.setdefault((op,), (result, "as given"))
        elif len(case.edits) == 1 and (op,) not in noted:
            (edit,) = case.edits
            noted.setdefault((op, edit.kind, edit.subject), (result, f"with {edit.label}"))

    def _is_new(self, seen: Discovery) -> bool:
        """For ordinary values: it needs more than the kinds of edits that some finding needs."""
        if not seen.symptom.is_of_form:
            return self._found.is_news(seen) and self._reducer.pinned(seen) is not None
        known = (way.case for it in self._found.all for way in it.ways if not way.symptom.inputs)
        narrowed = (seen.case.only("shape", *(edit.kind for edit in it.edits)) for it in known)
        return not any(self._reducer.moved(seen, case) for case in narrowed)

    def _follow(self, schedule: Schedule, form: Form) -> None:
        for seen in self._sights(schedule, form):
            found = (seen.symptom.is_of_form or self._found.is_news(seen)) and self._reducer.pinned(seen)
            if not found:
                continue
            try:
                found = self._reducer.reduced(found)
                if found.symptom.is_of_form and self._found.is_news(found):
                    found = self._reducer.on_its_own(found, seen.case)
            finally:  # when the time is up, it is kept as it is
                if self._found.is_news(found) and self._found.add(found):
                    self.on_finding(found)

    def _finish(self) -> None:
        """Shrink, then replay in a fresh worker, in the order in which a run will replay the saved file."""
        found = self._found.ranked()
        small, deadline = list(found), self.budget + _GRACE_SECONDS
        with self.bench.limited(seconds=deadline - self.bench.seconds):
            for place, it in enumerate(found):
                small[place] = self._reducer.shrunk(it)
        if found and self.bench.history:
            self.bench.renew()
        for place, large in enumerate(found):
            if large.repeats and (large.symptom.name != "hang" or self.bench.seconds < deadline):
                found[place] = self._reducer.replayed(small[place], large)
        self._found.all = found
