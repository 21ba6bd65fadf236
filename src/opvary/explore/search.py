"""The search: run the schedule, reduce what fails, and keep each distinct fault once."""

from __future__ import annotations

from collections import Counter, defaultdict, deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace

from opvary.errors import UserError
from opvary.explore import symptom as kinds
from opvary.explore.bench import RAN, Bench, Seen, Stopped
from opvary.explore.cases import Case
from opvary.explore.findings import Finding, Findings
from opvary.explore.reduction import Reducer
from opvary.explore.schedule import Form, Schedule
from opvary.explore.symptom import Symptom
from opvary.explore.ulps import Sweep
from opvary.ops import functional_form
from opvary.result import Result
from opvary.result.cause import cause_of
from opvary.runner.device import DeviceLost
from opvary.runner.runner import Runner
from opvary.variation import Variation

INTERRUPTED = "it was interrupted"
_SHARE_FOR_SEARCH = 0.8  # of the budget, once there is something to shrink
_GRACE_SECONDS = 15
_MAX_FRUITLESS = 150  # forms in a row that were not new, or that torch refused


@dataclass
class Exploration:
    findings: list[Finding] = field(default_factory=list)  # the gravest first
    refusals: dict[str, tuple[Result, int]] = field(default_factory=dict)  # by cause: the first, and how many
    sweeps: list[Sweep] = field(default_factory=list)
    outcomes: Counter[str] = field(default_factory=Counter)
    varied: Counter[str] = field(default_factory=Counter)  # how many cases that ran had each kind of edit
    forms: int = 0
    seconds: float = 0.0
    cut_short: str | None = None

    @property
    def judged(self) -> int:
        return sum(self.outcomes[outcome] for outcome in (*RAN, "crash", "hang"))


def explore(
    runner: Runner,
    seeds: list[Variation],
    budget: float,
    *,
    cases: int | None = None,
    on_finding: Callable[[Finding], None] = lambda finding: None,
) -> Exploration:
    """Search for `budget` seconds, or until `cases` have run. The seed is that of the runner's options."""
    by_op = defaultdict(list)
    for seed in seeds:
        by_op[functional_form(seed.op)].append(seed)
    schedules = []
    try:
        for group in sorted(by_op.values(), key=lambda group: (-len(group), group[0].op)):
            if kernel := runner.kernel_for(group[0].op):
                schedules.append(Schedule(group, runner.options.seed, settings=kernel.takes_settings))
        if not schedules:
            raise UserError(f"there is no kernel for {', '.join(by_op)}; name its folder with --kernels")
        runner.device.open()
    except DeviceLost as error:
        raise UserError(str(error)) from None
    return _Search(Bench(runner), budget, cases, on_finding).run(schedules)


class _Search:
    def __init__(
        self, bench: Bench, budget: float, cases: int | None, on_finding: Callable[[Finding], None]
    ) -> None:
        self._bench, self._budget, self._cases, self._on_finding = bench, budget, cases, on_finding
        self._findings, self._done = Findings(), Exploration(outcomes=bench.outcomes)
        self._tried: set[str] = set()

    def run(self, schedules: list[Schedule]) -> Exploration:
        try:
            with suppress(Stopped):
                self._search(schedules)
            with suppress(Stopped):
                self._finish()
        except KeyboardInterrupt:
            self._done.cut_short = INTERRUPTED
        self._done.cut_short = self._done.cut_short or self._bench.lost
        return replace(self._done, findings=self._findings.ranked(), seconds=self._bench.seconds)

    def _search(self, schedules: list[Schedule]) -> None:
        """Overloads take turns, a form at a time."""
        turns = deque((schedule, schedule.forms(), 0) for schedule in schedules)
        while turns:
            schedule, forms, fruitless = turns.popleft()
            self._check_budget()
            if fruitless < _MAX_FRUITLESS and (form := next(forms, None)):
                turns.append((schedule, forms, 0 if self._try_form(schedule, form) else fruitless + 1))

    def _check_budget(self) -> None:
        is_shrinkable = any(it.symptom.pin is None or it.symptom.region is None for it in self._findings.all)
        limit = self._budget * (_SHARE_FOR_SEARCH if is_shrinkable else 1)
        if self._tried and (self._bench.seconds > limit or len(self._tried) == self._cases):
            raise Stopped

    def _reducer(self, elementwise: bool) -> Reducer:
        return Reducer(self._bench, elementwise, lambda: self._bench.seconds < self._budget + _GRACE_SECONDS)

    def _try_form(self, schedule: Schedule, form: Form) -> bool:
        """Whether it was new."""
        case, variation = form.case, form.case.variation()
        if variation is None or variation.id in self._tried:
            return False
        seen, plain = self._try(schedule, case)
        assert seen is not None
        self._done.forms += 1
        if seen.result.outcome not in RAN:
            return True
        if not case.edits:
            schedule.working.append(case.base)
        spoilt = {symptom.group for symptom in plain if symptom.region is None}
        spoilt |= {kinds.INACCURATE} if seen.result.outcome == "imprecise" else set()
        if spoilt - {kinds.INACCURATE} or self._bench.runner.options.target == "dry":
            return True  # whatever else is tried on it, this fault would be the answer
        for edit in (*schedule.values_for(form, variation), *schedule.states_for(form, variation)):
            self._try(schedule, case.plus(edit), spoilt)
        return True

    def _try(
        self, schedule: Schedule, case: Case, spoilt: set[str] | None = None
    ) -> tuple[Seen | None, list[Symptom]]:
        """What was seen, and its symptoms once reduced. `spoilt` are those that the case's form has already."""
        self._check_budget()
        variation = case.variation()
        if variation is None or variation.id in self._tried:
            return None, []
        self._tried.add(variation.id)
        seen = self._bench.see(variation, elementwise=schedule.elementwise, ordinary=not case.has("values"))
        found = seen.symptoms or self._as_refusal(seen.result, is_form=spoilt is None)
        if seen.result.outcome in RAN:
            self._done.varied.update({edit.kind for edit in case.edits})
        if seen.trial and (sweep := Sweep.of(seen.trial)):
            self._done.sweeps.append(sweep)
        reduced = [self._follow(schedule, case, seen, it) for it in found if it.group not in (spoilt or ())]
        return seen, reduced

    def _as_refusal(self, result: Result, *, is_form: bool) -> list[Symptom]:
        """A form that ttnn refuses is a limit, and is only listed. Refusing what it just took is a fault."""
        if result.outcome in RAN or result.message.startswith("torch refuses"):
            return []
        cause = cause_of(result).text
        if (
            result.outcome == "rejected"
            and not is_form
            and result.ttnn_calls
            and self._takes_earlier_call(result)
        ):
            return [Symptom("rejected", cause=cause[:80])]
        first, count = self._done.refusals.get(cause, (result, 0))
        self._done.refusals[cause] = (first, count + 1)
        return []

    def _takes_earlier_call(self, result: Result) -> bool:
        variation = result.variation()
        earlier = replace(variation, args=variation.args | (variation.before or {}), before=None)
        return not variation.before or self._bench.attempt(earlier).result.outcome in RAN

    def _follow(self, schedule: Schedule, case: Case, seen: Seen, symptom: Symptom) -> Symptom:
        if not self._findings.is_news(symptom, case, is_reduced=False) or seen.trial is None:
            return symptom
        reducer = self._reducer(schedule.elementwise)
        finding = reducer.reduced(case, seen.trial, symptom)
        if finding is None:
            return symptom
        is_of_form = finding.symptom.region is None and finding.symptom.group in (
            kinds.WRONG,
            kinds.INACCURATE,
        )
        if is_of_form and not reducer.has_time() and self._findings.may_explain(finding.case):
            return finding.symptom  # there was no time to tell it from that one
        if is_of_form and self._findings.is_news(finding.symptom, finding.case, is_reduced=True):
            finding = reducer.on_its_own(finding, case)
        if self._findings.is_news(finding.symptom, finding.case, is_reduced=True):
            self._findings.add(finding)
            self._on_finding(finding)
        return finding.symptom

    def _finish(self) -> None:
        """Shrink, then replay in a fresh worker, in the order in which a run will replay the saved file."""
        found = self._findings.ranked()
        small = [self._reducer(finding.elementwise).shrunk(finding) for finding in found]
        if found and self._bench.history:
            self._bench.renew()
        self._findings.all = [self._replayed(*pair) for pair in zip(small, found, strict=True)]

    def _replayed(self, small: Finding, large: Finding) -> Finding:
        reducer = self._reducer(large.elementwise)
        if not large.repeats or (large.symptom.group == "hang" and not reducer.has_time()):
            return large
        for finding in [small] if small.trial is large.trial else [small, large]:
            trial = self._bench.attempt(finding.variation, fresh=self._bench.leaks)
            is_refused = finding.symptom.group == trial.result.outcome == "rejected"
            is_same = trial.result.output_digest == (finding.trial.result.output_digest or "")
            if is_refused or is_same or reducer.shows(finding, trial):
                return replace(finding, trial=trial)
        return replace(large, repeats=False)
