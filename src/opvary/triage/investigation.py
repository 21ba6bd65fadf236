"""What a device adds to triage: patterns from real outputs, the smallest case, the boundary and the cure."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from opvary.ops.cost import cost
from opvary.reports import wording
from opvary.result.cause import cause_of
from opvary.runner.runner import Runner
from opvary.runner.trial import Trial
from opvary.search import signature as names
from opvary.search.errors import Errors
from opvary.search.mutation import bulk, checked
from opvary.search.patterns import patterns_of
from opvary.search.shrink import fails_like, shrink
from opvary.triage.boundary import Boundary, find_boundary
from opvary.triage.findings import Finding
from opvary.triage.grouping import Evidence, Group
from opvary.triage.precision import precision_or_bug, second_opinion
from opvary.triage.probing import Probes, other_scalars
from opvary.triage.symptoms import Failure
from opvary.variation import Variation

_OBSERVED = 24  # of the cases of one op that look alike in the stored run
_EXAMPLE_TRIES = 3
_MAP_BULK = 2**12  # a map of a case this large has several tiles
_SHRINK_SHARE = 0.35


def observe(failures: Sequence[Failure], runner: Runner) -> None:
    """Run wrong cases again, for the patterns that only their outputs show. The cheapest speak for the rest."""
    alike: dict[tuple[str, str], list[Failure]] = defaultdict(list)
    for failure in failures:
        if failure.patterns and not failure.unsteady:
            alike[failure.result.op, failure.patterns[0].name].append(failure)
    for cases in alike.values():
        cases.sort(key=lambda it: (cost(it.result.variation()), it.result.id))
        seen = [failure for failure in cases[:_OBSERVED] if _observe(failure, runner)]
        shared = [it for it in seen[0].patterns if all(other.fits(it) for other in seen)] if seen else []
        for failure in cases[_OBSERVED:]:
            if len(seen) < _OBSERVED or not shared:
                _observe(failure, runner)
            else:
                failure.patterns += [replace(it, is_shown=False) for it in shared if it.amount is None]


def _observe(failure: Failure, runner: Runner) -> bool:
    trial = runner.attempt(failure.result.variation())
    patterns = patterns_of(trial) if trial.result.outcome == failure.result.outcome else []
    if patterns:
        failure.patterns = patterns + [
            replace(it, is_shown=False) for it in failure.patterns if it.name == names.GAIN
        ]
    return bool(patterns)


def investigate(
    finding: Finding,
    evidence: Evidence,
    runner: Runner,
    attempts: int,
    witness: Runner | None,
    seconds: float = math.inf,
) -> None:
    """Add what new cases show. `witness` is another target, to compare with. `seconds` limits the search."""
    group, facts = finding.group, finding.facts
    example = _example(group, runner)
    if isinstance(example, str):
        facts["Not reproduced"] = example
        return
    is_stale = example.result.id not in {it.id for it in group.results}
    is_alike = _membership(group)
    if is_stale or not is_alike(example):
        is_alike = fails_like(example)
    if patterns := patterns_of(example):
        pattern = next((it for it in patterns if group.pattern and group.pattern.matches(it)), patterns[0])
        more = "".join(
            f"; also {it.name}: {it.detail}" for it in patterns[:2] if it.is_shown and it is not pattern
        )
        facts["Pattern"] = f"{pattern.name}. In {example.result.id}, {pattern.detail}{more}"
        errors = Errors.of(example)
        finding.heat = errors.heat() if errors else None
        if is_stale:
            finding.group, finding.rule = replace(group, pattern=patterns[0], unsteady="order"), None
    probes = Probes(runner, attempts, is_alike, evidence.proves_a_pass(group), seconds)
    probes.failing.append(example.result)
    attempt = partial(probes.attempt, share=_SHRINK_SHARE)
    smallest = shrink(example, attempt, int(attempts * _SHRINK_SHARE), is_alike).result
    boundary = None if is_stale or group.unsteady else find_boundary(group, evidence, probes, smallest)
    smallest = boundary.smallest if boundary else smallest
    finding.smallest = smallest.variation()
    facts.pop("Boundary", None)
    if boundary:
        finding.rule = boundary.rule if finding.rule or (boundary.failed and boundary.passed) else None
        facts["Boundary"] = _boundary_text(boundary, len(probes.failing) - 1)
    elif finding.smallest.before is not None:
        changed = ", ".join(finding.smallest.before) or "its values"
        facts["Boundary"] = f"it fails after a call that differs in {changed}"
    said = wording.first_line(smallest.message)
    facts["Smallest case"] = f"{smallest.op}({wording.arguments_text(smallest)}): {said}"
    if boundary and boundary.nearest_pass:
        facts["Nearest case that passes"] = str(boundary.nearest_pass)
    if patterns and not is_stale:
        facts["Precision or bug"] = precision_or_bug(example, runner)
    if witness:
        facts[f"On {witness.options.target}"] = second_opinion(example, witness, is_alike)


def _membership(group: Group) -> Callable[[Trial], bool]:
    def is_alike(trial: Trial) -> bool:
        if trial.result.outcome != group.outcome:
            return False
        if group.pattern is None:
            return group.cause is None or cause_of(trial.result) == group.cause
        found = patterns_of(trial)
        if group.pattern.name == names.UNNAMED:
            return bool(found) and found[0].name not in names.SPECIAL
        return any(group.pattern.matches(it) for it in found)

    return is_alike


def _example(group: Group, runner: Runner) -> Trial | str:
    """A cheap case that fails again and shows the group's pattern, or else what happened instead."""

    def suitability(failure: Failure) -> tuple[bool, bool, int]:
        case, pattern = failure.result.variation(), group.pattern
        if pattern is None:
            return False, False, cost(case)
        return (
            not any(it.is_shown and pattern.matches(it) for it in failure.patterns),
            bulk(case) < _MAP_BULK,
            cost(case),
        )

    cases = [it.result.variation() for it in sorted(group.failures, key=suitability)[:_EXAMPLE_TRIES]]
    is_alike, outcomes = _membership(group), []
    for case in cases if group.unsteady != "order" else ():
        if group.pattern and group.results[0].retry is None:  # the run never checked that it fails alone
            runner.device.renew()
        if is_alike(trial := runner.attempt(case)):
            return trial
        if trial.result.outcome == group.outcome and group.pattern:  # its stored figures misled
            return trial
        outcomes.append(f"{case.id} is now {trial.result.outcome}")
    pairs = [pair for case in cases for pair in _after_another_call(case)]
    for case in pairs[: 2 * _EXAMPLE_TRIES] if group.pattern or group.unsteady == "order" else ():
        runner.device.renew()
        if (trial := runner.attempt(case)).result.outcome == group.outcome:
            return trial
    alone = ", ".join(outcomes) or "it passes in a fresh worker"
    return f"on {runner.options.target}, {alone}; `opvary explore` searches further"


def _after_another_call(case: Variation) -> Iterator[Variation]:
    changes = [{name: other} for name, value in case.args.items() for other in other_scalars(value)[:1]]
    yield from filter(None, (checked(replace(case, before=change)) for change in (*changes, {})))


def _boundary_text(boundary: Boundary, new_failures: int) -> str:
    rule, failed, passed = boundary.rule, boundary.failed, boundary.passed
    if rule is None:
        return "no simple rule on sizes and arguments separates the cases; the values may decide"
    if not rule.conditions:
        return f"none: every case that was tried fails, {new_failures} new ones among them"
    exceptions = f", but for {wording.count(rule.exceptions, 'case')} that passed" if rule.exceptions else ""
    if failed and passed:
        return f"{rule}{exceptions}. Confirmed by new cases: {failed} failed and {passed} passed, as foretold"
    return f"{rule}{exceptions}. Not confirmed: {failed} new cases failed and {passed} passed; raise --attempts or --budget"
